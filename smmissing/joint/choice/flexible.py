"""Fitting a continuous variable's richer laws: a transformed scale, flexible errors, a varying spread."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, ndtri

from smmissing.distributions.errors import (
    FixedErrors,
    LogGammaErrors,
    NormalErrors,
    SplineErrors,
    StudentErrors,
)
from smmissing.distributions.regression import Observations
from smmissing.distributions.scales import Scale
from smmissing.joint.choice.score_tests import ENOUGH_FOR_TESTS, is_not_normal, penalty, standardised

_GAPS, _LONG_TAIL = 24, 3.2  # the second in sds
_HEAVY_TAILED: list[FixedErrors] = [StudentErrors(df) for df in (3, 4, 6, 9)]
_LEFT_SKEWED: list[FixedErrors] = [LogGammaErrors(shape) for shape in (0.5, 1, 2, 4)]
# Enough for a skew and a tail weight beside the mean and the spread.
_COARSE_KNOTS = 5
#: The share of a bound's cost that a bound at zero is spared, since it was not fitted.
ZERO_REBATE = 0.7


def best_scale(cases: Observations, extremes: np.ndarray) -> Scale:
    """Return the member of Johnson's system under which a normal regression fits `cases` best.

    `extremes` holds the sorted distinct observed values, all of which the scale must contain.
    """
    y, columns, weights, _ = cases
    spread, count = y.std(), weights.sum()
    # A bound that hugs the extreme value would rule out a missing value just beyond it.
    reach = min(2, len(extremes) - 1)
    closest = np.array([extremes[reach] - extremes[0], extremes[-1] - extremes[-1 - reach]]) / 2
    gaps = np.geomspace(np.clip(closest, 1e-9 * spread, 5 * spread), 10 * spread, _GAPS)
    lowers, uppers = np.r_[-np.inf, extremes[0] - gaps[:, 0]], np.r_[np.inf, extremes[-1] + gaps[:, 1]]
    if extremes[0] > 0:
        lowers[np.abs(lowers).argmin()] = 0.0
    logs = np.zeros((2, _GAPS + 1, len(y)))
    logs[0, 1:], logs[1, 1:] = (
        np.log((y - lowers[1:, None]) / spread),
        np.log((uppers[1:, None] - y) / spread),
    )
    stacked = np.vstack([logs[0], logs[1], (y - y.mean()) / spread]) * np.sqrt(weights)
    design = (columns * np.sqrt(weights)).T
    residuals = stacked.T - design @ np.linalg.lstsq(design, stacked.T, rcond=1e-9)[0]
    products, half = residuals.T @ residuals, _GAPS + 1
    own = np.diag(products)
    squares = own[:half, None] + own[half:-1] - 2 * products[:half, half:-1]
    squares[0, 0] = own[-1]
    widths = (uppers - lowers[:, None]) / spread
    is_finite = np.isfinite(lowers)[:, None] * 1 + np.isfinite(uppers)
    fit = count * (np.log(np.where(is_finite == 2, widths, 1)) - np.log(np.maximum(squares, 1e-12)) / 2)
    fit -= (
        (logs[0] @ weights)[:, None]
        + logs[1] @ weights
        + penalty(count) * (is_finite - ZERO_REBATE * (lowers == 0)[:, None])
    )
    # A long tail that selection has thinned looks bounded, and a bound would cut off its missing values.
    is_long = np.abs(extremes[[0, -1]] - y.mean()) > _LONG_TAIL * spread
    fit[np.isfinite(lowers) & (lowers != 0) & is_long[0]] = fit[:, np.isfinite(uppers) & is_long[1]] = -np.inf
    low, high = np.unravel_index(fit.argmax(), fit.shape)
    return Scale(float(lowers[low]), float(uppers[high])).standardised(y)


def spline_errors(
    errors: np.ndarray, weights: np.ndarray, scale: Scale, is_coarse: bool = False
) -> SplineErrors:
    """Return a spline density whose knots suit these standardised errors, more of them in a larger sample."""
    count = weights.sum()
    order = np.argsort(errors)
    reach = -ndtri(np.clip(3 / count, 0.001, 0.1))
    size = _COARSE_KNOTS if is_coarse else int(np.clip(1.75 * np.log(count) - 2.5, 4, 12))
    levels = ndtr(np.linspace(-reach, reach, size))
    knots = np.interp(levels, (np.cumsum(weights[order]) - weights[order] / 2) / count, errors[order])
    # Knots that nearly coincide would let the density spike on tied errors.
    spacing = 0.08 * max(np.subtract(*np.quantile(errors, [0.75, 0.25])), 0.2) * np.arange(len(knots))
    knots = np.maximum.accumulate(knots - spacing) + spacing
    widths = np.maximum([knots[0] - errors.min(), errors.max() - knots[-1]], np.diff(knots)[[0, -1]])
    # A long tail on a log scale is a power law on the variable's own, so it is given only to skewed errors.
    skewness = standardised(errors, weights) ** 3 @ weights / count
    is_long = scale.is_linear or (scale.upper == np.inf and skewness > 1)
    # A coarse spline is spared some of its cost: it is near enough to the normal to do no harm.
    return SplineErrors(knots, tuple(np.maximum(widths, 2.5 if is_long else 1.0)), charge=-0.7 * is_coarse)


def _fixed_errors(errors: np.ndarray, weights: np.ndarray, scale: Scale) -> FixedErrors | None:
    """Return the fixed density that suits these errors best, if any suits them better than the normal."""
    # A long right tail on a log scale would be absurd on the variable's own.
    densities = _HEAVY_TAILED if scale.is_linear else _LEFT_SKEWED
    standard, none = standardised(errors, weights), np.empty(0)
    fits = [density.log_density(standard, none) @ weights for density in densities]
    is_better = max(fits) > NormalErrors().log_density(standard, none) @ weights
    return densities[np.argmax(fits)] if is_better else None


def rival_errors(
    errors: np.ndarray, weights: np.ndarray, scale: Scale, is_covariate: bool, is_lenient: bool
) -> list[FixedErrors | SplineErrors]:
    """Return the densities worth fitting in place of the normal. With `is_lenient`, a hint is enough."""
    rivals: list[FixedErrors | SplineErrors] = []
    is_rejected = is_not_normal(errors, weights)
    if is_covariate and (is_rejected or is_lenient) and (fixed := _fixed_errors(errors, weights, scale)):
        rivals.append(fixed)
    is_small = is_covariate and scale.is_linear and weights.sum() < ENOUGH_FOR_TESTS
    if is_small and is_not_normal(errors, weights, is_lenient):
        rivals.append(spline_errors(errors, weights, scale, is_coarse=True))
    if is_rejected:
        rivals.append(spline_errors(errors, weights, scale))
    return rivals


def effective(cases: Observations) -> Observations:
    """Keep the rows that have weight, and scale the weights to sum to the effective sample size."""
    cases = cases if (cases.weights > 0).all() else cases.take(np.flatnonzero(cases.weights))
    weights = cases.weights
    return cases._replace(weights=weights * weights.sum() / (weights @ weights))
