"""Coverage with cross-fitted learners, where confounding and missingness are not linear.

Run ``python -m tests.validation.learners REPEATS``.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

import smmissing as smm

CLASSIFIER = make_pipeline(SplineTransformer(5), LogisticRegression(C=3, solver="newton-cholesky"))
REGRESSOR = make_pipeline(SplineTransformer(7), Ridge(0.05))
LEARNERS = {"treatment": CLASSIFIER, "outcome": REGRESSOR, "response": CLASSIFIER}


def curved_study(n, seed):
    """The average effect is 1."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-2, 2, (2, n))
    a = rng.random(n) < expit(0.5 * x**2 - 0.7 + 0.6 * np.sin(2 * z))
    full = x**2 + np.sin(2 * z) + a * (1 + np.sin(x)) + rng.normal(size=n)
    seen = rng.random(n) < expit(1.6 - 0.4 * x**2 + 0.5 * np.cos(2 * z) + 0.3 * a)
    return pd.DataFrame({"x": x, "z": z, "a": a * 1, "full": full, "y": np.where(seen, full, np.nan)})


def one_study(seed):
    model = smm.ate("y ~ x + z", "a ~ x + z", curved_study(1000, seed))
    fits = {"linear": model.fit(), "learners": model.fit(learners=LEARNERS, repeats=1, rng=seed)}
    return pd.DataFrame({name: fit.to_frame().loc["ATE"] for name, fit in fits.items()}).T


if __name__ == "__main__":
    fits = pd.concat(map(one_study, range(int(sys.argv[1]))))
    fits["covers"] = (fits.conf_low < 1) & (fits.conf_high > 1)
    print(fits.groupby(level=0).agg({"estimate": ["mean", "std"], "std_error": "mean", "covers": "mean"}))
