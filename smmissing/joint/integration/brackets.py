"""Integrating a missing value over its row's own bracket."""

from __future__ import annotations

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from smmissing.distributions.base import Law
from smmissing.distributions.location import Location
from smmissing.joint.ruled_variables import log_chance_between

_FARTHEST = 12.0


def scores_within(
    law: Law, normal: np.ndarray, lower: np.ndarray, upper: np.ndarray, eta: np.ndarray, shape: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Map standard normal scores to those whose quantiles lie in each bracket; and give its log probability.

    The integrand then stays smooth, however narrow the bracket (Genz 1992).
    """
    low, high = (
        _score_of(law, lower, eta, shape, is_upper=False),
        _score_of(law, upper, eta, shape, is_upper=True),
    )
    log_chance, sign = log_chance_between(low, high), np.where(low > 0, -1.0, 1.0)
    below = np.logaddexp(log_ndtr(np.where(low > 0, -high, low)), log_chance + log_ndtr(sign * normal))
    return sign * ndtri_exp(np.minimum(below, -1e-16)), log_chance


def _score_of(law: Law, limit: np.ndarray, eta: np.ndarray, shape: np.ndarray, is_upper: bool) -> np.ndarray:
    """Return the normal score at which the distribution's quantile passes each `limit`."""
    far = np.inf if is_upper else -np.inf
    if isinstance(law, Location) and law.has_normal_errors and not law.point_masses:
        return np.where(np.isnan(scores := law.standardise(limit, eta, shape)[0]), far, scores)
    scores, step = np.zeros(len(limit)), _FARTHEST
    for _ in range(36):
        quantiles, step = law.quantile(scores, eta, shape), step / 2
        scores += np.where(quantiles <= limit if is_upper else quantiles < limit, step, -step)
    return np.where(np.isfinite(limit), scores, far)
