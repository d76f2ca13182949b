"""Quantile regression on arrays (Koenker 2005)."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from smmissing.errors import ConvergenceError
from smmissing.numerics.scaling import gram

_MOST_STEPS, _GAP = 200, 1e-12
# Below this many rows, setting most of them aside saves nothing.
_ROWS_TO_REDUCE = 3000


def fit_quantile(X: np.ndarray, y: np.ndarray, q: float, start: np.ndarray | None = None) -> np.ndarray:
    """Minimise the check loss exactly. The columns of `X` should be whitened; weights multiply the rows.

    In large data, rows that are clearly above or below a rough fit are merged into two, and the answer is
    accepted once none of them has changed sides (Portnoy and Koenker 1997).
    """
    n, p = X.shape
    size = int(np.sqrt(p) * n ** (2 / 3))
    if n < max(_ROWS_TO_REDUCE, 4 * size):
        return _interior_point(X, y, q)
    lengths = np.sqrt(np.einsum("ij,ij->i", X, X)) + 1e-300
    if start is None:
        # Rows of high leverage all stay in, so that a rare level is not lost.
        chances = np.minimum(size * lengths**2 / (lengths @ lengths) / 2 + size / n / 2, 1)
        sample = np.flatnonzero(np.random.default_rng(0).random(n) < chances)
        start = _interior_point(X[sample] / chances[sample, None], y[sample] / chances[sample], q)
    distances = (y - X @ start) / lengths
    is_free = np.zeros(n, dtype=bool)
    while size < n / 2:
        is_free |= np.abs(distances) <= np.partition(np.abs(distances), size)[size]
        for _ in range(4):
            sides = np.array([~is_free & (distances > 0), ~is_free & (distances < 0)], dtype=float)
            params = _interior_point(np.vstack([X[is_free], sides @ X]), np.r_[y[is_free], sides @ y], q)
            has_crossed = ~is_free & ((y - X @ params) * distances < 0)
            if not has_crossed.any():
                return params
            if has_crossed.sum() > size / 4:
                break
            is_free |= has_crossed
        size *= 2
    return _interior_point(X, y, q)


def _longest(values: np.ndarray, changes: np.ndarray, others: np.ndarray, their_changes: np.ndarray) -> float:
    """Return the longest step, up to one, that keeps both vectors positive."""
    return 0.9995 / max(-(changes / values).min(), -(their_changes / others).min(), 0.9995)


def _interior_point(X: np.ndarray, y: np.ndarray, q: float) -> np.ndarray:
    """Mehrotra's predictor-corrector method on the dual: maximise y'a, with X'a = (1 - q) X'1, 0 < a < 1.

    The residuals are ``above - below``, and those two are the multipliers of the bounds on ``a``.
    """
    X, n = np.asfortranarray(X), len(y)
    params = np.linalg.lstsq(X.T @ X, y @ X, rcond=None)[0]
    residuals = y - X @ params
    scale = np.median(np.abs(residuals)) or np.abs(residuals).mean()
    if scale <= 1e-14 * np.abs(y).mean():
        return params
    above, below = np.maximum(residuals, 0) + scale / 4, np.maximum(-residuals, 0) + scale / 4
    dual, slack = np.full(n, 1 - q), np.full(n, q)
    for _ in range(_MOST_STEPS):
        gap = dual @ below + slack @ above
        if gap < _GAP * n * scale:
            return params
        low, high = below / dual, above / slack
        weights = 1 / (low + high)
        normal = gram(X, weights)
        normal[np.diag_indices_from(normal)] *= 1 + 1e-14
        for_below, for_above = -below, -above
        for is_corrector in (False, True):
            target = for_below - for_above
            step = np.linalg.solve(normal, (weights * target) @ X)
            d_dual = weights * (target - X @ step)
            d_below, d_above = for_below - low * d_dual, for_above + high * d_dual
            inner, outer = _longest(dual, d_dual, slack, -d_dual), _longest(below, d_below, above, d_above)
            if not is_corrector:
                reached = (dual + inner * d_dual) @ (below + outer * d_below)
                reached += (slack - inner * d_dual) @ (above + outer * d_above)
                barrier = (reached / gap) ** 2 * reached / (2 * n)
                for_below = (barrier - d_dual * d_below) / dual - below
                for_above = (barrier + d_dual * d_above) / slack - above
        dual, slack = dual + inner * d_dual, slack - inner * d_dual
        params, below, above = params + outer * step, below + outer * d_below, above + outer * d_above
    raise ConvergenceError(f"The fit of quantile {q:g} did not converge on these {n} rows. Use fewer terms.")


def density_bandwidth(residuals: np.ndarray, q: float, weights: np.ndarray) -> float:
    """Return a normal kernel's sd for the density at zero, by Hall and Sheather's (1988) rule.

    Their window of probabilities is widened while ties fill it. Zero means that ties fill it all.
    """
    z, size = ndtri(q), weights.sum() ** 2 / (weights @ weights)
    window = (ndtri(0.975) ** 2 * 1.5 * np.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1) / size) ** (1 / 3)
    centre, tiny = np.mean(residuals < 0), 1e-7 * np.abs(residuals).mean()
    while window < 2:
        low, high = np.quantile(residuals, np.clip([centre - window, centre + window], 0, 1))
        if high - low > tiny:
            return float(high - low) / 2
        window *= 2
    return 0.0
