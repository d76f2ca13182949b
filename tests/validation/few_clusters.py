"""Coverage of glm(groups=) with ten clusters of unequal size and a cluster-level covariate.

python -m tests.validation.few_clusters [repeats] [method ...]
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm

SIZES = [8, 12, 15, 20, 25, 30, 40, 50, 70, 110]
TRUTH = pd.Series({"Intercept": 0.0, "x": 0.5, "w": 0.4, "z": 0.3})


def simulate(rng):
    """The slope of z varies by cluster. x is missing by z alone, so that complete cases are right too."""
    cluster = np.repeat(np.arange(len(SIZES)), SIZES)
    n, (w, level, slope, shift) = len(cluster), rng.normal(size=(4, len(SIZES)))[:, cluster]
    z = rng.normal(size=n)
    x = 0.4 * z + 0.5 * shift + rng.normal(size=n)
    y = np.c_[np.ones(n), x, w, z] @ TRUTH + 0.5 * level + 0.2 * slope * z + rng.normal(size=n)
    x[rng.random(n) < expit(-1 + 0.6 * z)] = np.nan
    return pd.DataFrame({"cluster": cluster, "w": w, "z": z, "x": x, "y": y})


def study(method, repeats):
    rows = []
    for seed in range(repeats):
        model = smm.ols("y ~ x + w + z", simulate(np.random.default_rng(seed)), groups="cluster")
        result = model.fit(method, **({"m": 10, "rng": seed} if method == "mi" else {}))
        limits = result.conf_int()
        joint = result.wald_test((np.eye(4)[1:], TRUTH.to_numpy()[1:])).pvalue > 0.05
        rows.append({**((limits[0] < TRUTH) & (limits[1] > TRUTH)), "all slopes": joint})
    return pd.DataFrame(rows, dtype=float).mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for method in sys.argv[2:] or ["cc", "ipw", "dr", "ml", "mi"]:
        start = time.process_time()
        covered = study(method, int(sys.argv[1]) if sys.argv[1:] else 1000)
        print(method, covered.round(3).to_dict(), f"{time.process_time() - start:.0f} s", flush=True)
