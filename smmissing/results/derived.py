"""Functions of the parameters, such as correlations and odds ratios, with errors and intervals."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from smmissing.results.base import Results
from smmissing.results.hypotheses import critical_value, ratio, two_sided_pvalue
from smmissing.results.posterior import PosteriorResults, credible_limits

Function = Callable[[np.ndarray], np.ndarray]


class NormalScale(NamedTuple):
    """Where an estimate is nearly normal. `slope` is the derivative of `back`, in terms of the estimate."""

    forward: Function
    back: Function
    slope: Function
    tested: bool


FISHER = NormalScale(np.arctanh, np.tanh, lambda r: 1 - r**2, True)
LOG = NormalScale(np.log, np.exp, lambda x: x, True)
LOGIT = NormalScale(special.logit, special.expit, lambda p: p * (1 - p), False)


def scaled_frame(estimate: np.ndarray, error: np.ndarray, scale: NormalScale, alpha: float) -> pd.DataFrame:
    """Normal intervals, and tests of zero, made on `scale` and mapped back."""
    centre, spread = scale.forward(estimate), ratio(error, scale.slope(estimate))
    normal = np.full(len(estimate), np.inf)
    half = critical_value(alpha, normal) * spread
    statistic = ratio(centre, spread)
    tests = {"statistic": statistic, "p_value": two_sided_pvalue(statistic, normal)} if scale.tested else {}
    with np.errstate(over="ignore"):
        limits = {"conf_low": scale.back(centre - half), "conf_high": scale.back(centre + half)}
    return pd.DataFrame({"estimate": estimate, "std_error": error, **tests, **limits})


def derive(
    result: Results, value: Function, jacobian: Function, scale: NormalScale, alpha: float
) -> pd.DataFrame:
    """Summarise ``value(params)``: over the draws of a posterior, or else by the delta method.

    `value` takes parameters along its last axis. A posterior's ratio is given by its median, since its mean
    may not exist.
    """
    if isinstance(result, PosteriorResults):
        draws = value(result.draws.to_numpy())
        low, high = credible_limits(draws, alpha).T
        estimate = np.median(draws, axis=0) if scale is LOG else draws.mean(axis=0)
        error = estimate * np.log(draws).std(axis=0, ddof=1) if scale is LOG else draws.std(axis=0, ddof=1)
        return pd.DataFrame({"estimate": estimate, "std_error": error, "conf_low": low, "conf_high": high})
    params = result.estimates.params
    return scaled_frame(value(params), np.sqrt(result.estimates.variances(jacobian(params))), scale, alpha)
