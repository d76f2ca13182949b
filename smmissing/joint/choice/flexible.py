"""The parts of a flexible regression that are set before it is fitted: its scale and its errors' knots."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, ndtri

from smmissing.distributions.errors import SplineErrors
from smmissing.distributions.regression import Observations
from smmissing.distributions.scales import Scale
from smmissing.joint.choice.criterion import penalty
from smmissing.joint.choice.score_tests import standardised

_GAPS, _LONG_TAIL = 24, 3.2  # the second in sds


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
        + penalty(count) * (is_finite - (lowers == 0)[:, None])
    )
    # A long tail that selection has thinned looks bounded, and a bound would cut off its missing values.
    is_long = np.abs(extremes[[0, -1]] - y.mean()) > _LONG_TAIL * spread
    fit[np.isfinite(lowers) & (lowers != 0) & is_long[0]] = fit[:, np.isfinite(uppers) & is_long[1]] = -np.inf
    low, high = np.unravel_index(fit.argmax(), fit.shape)
    return Scale(float(lowers[low]), float(uppers[high])).standardised(y)


def spline_errors(errors: np.ndarray, weights: np.ndarray, scale: Scale) -> SplineErrors:
    """Return a spline density whose knots suit these standardised errors, more of them in a larger sample."""
    count = weights.sum()
    order = np.argsort(errors)
    reach = -ndtri(np.clip(3 / count, 0.001, 0.1))
    size = int(np.clip(1.75 * np.log(count) - 2.5, 4, 12))
    levels = ndtr(np.linspace(-reach, reach, size))
    knots = np.interp(levels, (np.cumsum(weights[order]) - weights[order] / 2) / count, errors[order])
    # Knots that nearly coincide would let the density spike on tied errors.
    spacing = 0.08 * max(np.subtract(*np.quantile(errors, [0.75, 0.25])), 0.2) * np.arange(len(knots))
    knots = np.maximum.accumulate(knots - spacing) + spacing
    widths = np.maximum([knots[0] - errors.min(), errors.max() - knots[-1]], np.diff(knots)[[0, -1]])
    # A long tail on a log scale is a power law on the variable's own, so only skewed errors get one.
    skewness = standardised(errors, weights) ** 3 @ weights / count
    is_long = scale.is_linear or (scale.upper == np.inf and skewness > 1)
    return SplineErrors(knots, tuple(np.maximum(widths, 2.5 if is_long else 1.0)))


def effective(cases: Observations) -> Observations:
    """Keep the rows that have weight, and scale the weights to sum to the effective sample size."""
    cases = cases if (cases.weights > 0).all() else cases.take(np.flatnonzero(cases.weights))
    weights = cases.weights
    return cases._replace(weights=weights * weights.sum() / (weights @ weights))
