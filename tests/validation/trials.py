"""The type I error of conditional mean imputation with the jackknife, in a trial with mixed strategies.

Run ``python -m tests.validation.trials REPEATS``. The arms have one distribution of outcomes, events and
strategies, so every estimand is zero.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm

STRATEGIES = [
    "mar",
    "jump_to_reference",
    "copy_reference",
    "copy_increments",
    "last_mean_carried_forward",
    "return_to_baseline",
]


def null_trial(rng, n=100):
    """Patients who do badly have more events. A quarter of them go on being measured, and are then worse."""
    correlation = 0.3 + 0.7 * 0.6 ** np.abs(np.subtract.outer(range(4), range(4)))
    y = rng.multivariate_normal([0, -0.4, -0.7, -0.9], correlation, n)
    after = np.cumsum(rng.random((n, 3)) < expit(-1.7 + 0.6 * y[:, :3]), axis=1) > 0
    missing = (after & (rng.random((n, 1)) < 0.75)) | (rng.random((n, 3)) < 0.03)
    columns = {
        "id": np.arange(n).repeat(3),
        "visit": np.tile([1, 2, 3], n),
        "arm": (np.arange(n) % 2).repeat(3),
        "base": y[:, 0].repeat(3),
        "y": np.where(missing, np.nan, y[:, 1:] + 0.5 * after).ravel(),
    }
    events = pd.DataFrame(
        {"id": range(n), "visit": after.argmax(axis=1) + 1, "strategy": rng.choice(STRATEGIES, n)}
    )
    return pd.DataFrame(columns), events[after[:, -1]]


def last_visit(seed):
    data, events = null_trial(np.random.default_rng(seed))
    model = smm.mmrm("y ~ (base + arm) * C(visit)", data, groups="id", time="visit")
    result = model.fit(
        "conditional_mean", assume=events, reference={"arm": 0}, baseline="base", progress=False
    )
    return result.contrasts("arm").iloc[-1]


if __name__ == "__main__":
    fits = pd.DataFrame(map(last_visit, range(int(sys.argv[1]))))
    rate = (fits.p_value < 0.05).mean()
    print(f"Type I error {rate:.2%} (Monte Carlo error {np.sqrt(rate * (1 - rate) / len(fits)):.2%})")
    print(
        f"Mean {fits.estimate.mean():.4f}, sd {fits.estimate.std():.4f}, mean error "
        f"{fits.std_error.mean():.4f}"
    )
