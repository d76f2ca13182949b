"""The probability that a standard error term falls in an interval, with its derivatives in the two ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from smmissing.numerics.links import bounded_exp

# Stands in for an open end, so that a zero density times a power of it is zero and not NaN.
_FAR = 1e100


@dataclass(frozen=True)
class StandardErrors:
    """A distribution of errors with no parameters.

    Attributes
    ----------
    log_tail : callable
        Takes values and signs. Gives the log probability below each value where its sign is 1, else above.
    log_density : callable
        Gives the log density with its first two derivatives.
    """

    name: str
    log_tail: Callable[[np.ndarray, np.ndarray | float], np.ndarray]
    log_density: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray | float]]
    quantile: Callable[[np.ndarray], np.ndarray]

    def cdf(self, z: np.ndarray) -> np.ndarray:
        return np.exp(self.log_tail(z, 1.0))

    def density(self, z: np.ndarray) -> np.ndarray:
        return np.exp(self.log_density(z)[0])


def _normal_tail(z: np.ndarray, sign: np.ndarray | float) -> np.ndarray:
    return special.log_ndtr(sign * z)


def _normal_density(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    return -0.5 * (z * z + np.log(2 * np.pi)), -z, -1.0


def _logistic_tail(z: np.ndarray, sign: np.ndarray | float) -> np.ndarray:
    return np.minimum(sign * z, 0) - np.log1p(np.exp(-np.minimum(np.abs(z), 700)))


def _logistic_density(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size = np.abs(z)
    odds = np.exp(-np.minimum(size, 700))
    slope = np.copysign((1 - odds) / (1 + odds), -z)
    return -size - 2 * np.log1p(odds), slope, (slope * slope - 1) / 2


def _extreme_tail(z: np.ndarray, sign: np.ndarray | float) -> np.ndarray:
    if np.max(sign, initial=-1.0) < 0:
        return -bounded_exp(z)
    below = np.where(z < -30, z, np.log(-np.expm1(-bounded_exp(np.maximum(z, -30)))))
    return np.where(np.asarray(sign) > 0, below, -bounded_exp(z))


def _extreme_density(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    hazard = bounded_exp(z)
    return np.minimum(z, 300) - hazard, 1 - hazard, -hazard


def _extreme_quantile(u: np.ndarray) -> np.ndarray:
    return np.log(-np.log1p(-u))


NORMAL = StandardErrors("normal", _normal_tail, _normal_density, special.ndtri)
LOGISTIC = StandardErrors("logistic", _logistic_tail, _logistic_density, special.logit)
#: Of the minimum: the log of a unit exponential variable.
EXTREME_VALUE = StandardErrors("extreme value", _extreme_tail, _extreme_density, _extreme_quantile)


class IntervalTerms(NamedTuple):
    """A log probability; its slopes in the `low` and `high` ends; and minus its second derivatives."""

    low: np.ndarray
    high: np.ndarray
    log_probability: np.ndarray
    in_low: np.ndarray
    in_high: np.ndarray
    low_low: np.ndarray
    low_high: np.ndarray
    high_high: np.ndarray


def log_probability(errors: StandardErrors, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return log P(low < error <= high), from the nearer tail, which keeps the digits. NaN if reversed."""
    low, high = np.maximum(low, -_FAR), np.minimum(high, _FAR)
    is_upper = low > 0
    sign = 1.0 - 2.0 * is_upper
    near = errors.log_tail(np.where(is_upper, low, high), sign)
    far = errors.log_tail(np.where(is_upper, high, low), sign)
    with np.errstate(divide="ignore", invalid="ignore"):
        return near + np.log(-np.expm1(np.maximum(far - near, -700)))


def interval_terms(errors: StandardErrors, low: np.ndarray, high: np.ndarray) -> IntervalTerms:
    low, high = np.maximum(low, -_FAR), np.minimum(high, _FAR)
    total = log_probability(errors, low, high)
    (at_low, low_slope, _), (at_high, high_slope, _) = errors.log_density(low), errors.log_density(high)
    with np.errstate(invalid="ignore", over="ignore"):
        in_low, in_high = -np.exp(at_low - total), np.exp(at_high - total)
        curvatures = in_low * (in_low - low_slope), in_low * in_high, in_high * (in_high - high_slope)
    return IntervalTerms(low, high, total, in_low, in_high, *curvatures)
