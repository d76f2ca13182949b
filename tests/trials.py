"""Simulated trials with dropout, shared by the tests of repeated measures."""

import numpy as np
import pandas as pd
from scipy.special import expit

VISITS = np.arange(4)
#: The coefficients of ``y ~ x + arm * visit``.
TRUTH = pd.Series({"Intercept": 0.0, "x": 0.5, "arm": 0.0, "visit": -0.2, "arm:visit": 0.5})
FORMULA = "y ~ x + arm * visit"
LAYOUT = {"groups": "id", "time": "visit"}


def trial(n, seed=0, family="gaussian", dependence=0.8):
    """Long data whose dropout depends on the last outcome. ``full`` has the outcome with nothing missing."""
    from scipy import stats

    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=(n, 1)), rng.integers(2, size=(n, 1))
    eta = 0.5 * x - 0.2 * VISITS + 0.5 * arm * VISITS
    correlation = 0.3 + 0.7 * 0.6 ** np.abs(VISITS[:, None] - VISITS)
    errors = rng.multivariate_normal(np.zeros(4), correlation, n)
    if family == "gaussian":
        full = signal = eta + errors
    elif family == "binomial":
        full = (stats.norm.cdf(errors) < expit(eta)) * 1.0
        signal = 2 * full - 1
    else:
        full = rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, (n, 1))) * 1.0
        signal = np.log1p(full) - 0.5
    stays = rng.random((n, 3)) < expit(1.8 - dependence * signal[:, :3])
    seen = np.cumprod(np.column_stack([np.ones(n), stays]), axis=1) > 0
    columns = {
        "id": np.arange(n)[:, None],
        "visit": VISITS,
        "x": x,
        "arm": arm,
        "y": np.where(seen, full, np.nan),
        "full": full,
    }
    return pd.DataFrame({name: np.broadcast_to(values, (n, 4)).ravel() for name, values in columns.items()})


def errors_in_se(result, truth=TRUTH):
    return ((result.params - truth) / result.bse).abs()
