"""Distributions of a regression's standardised error."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
_GRID_POINTS = 400
# What differentiating a cubic 0, 1 or 2 times multiplies its remaining coefficients by.
_FALLING = [np.array(factors)[:, None] for factors in ([1.0, 1, 1, 1], [1.0, 2, 3], [2.0, 6])]


def _horner(coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Evaluate polynomials whose coefficients, lowest power first, lie along the last axis but one."""
    value = coefficients[..., -1, :] * x
    for power in range(coefficients.shape[-2] - 2, 0, -1):
        value += coefficients[..., power, :]
        value *= x
    return value + coefficients[..., 0, :]


class NormalErrors:
    """The standard normal distribution. `weights` is always empty."""

    name = "normal"
    size = 0

    def log_density(self, error: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return -0.5 * error * error - _LOG_ROOT_TWO_PI

    def slope(self, error: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return -error

    def scores(
        self, error: np.ndarray, weights: np.ndarray, summed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.log_density(error, weights), -error, np.empty((0, len(error)) if summed is None else 0)

    def curvatures(self, error: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the second derivatives: in the error, mixed, and (the same for each row) in `weights`."""
        return np.full(len(error), -1.0), np.empty((0, len(error))), np.empty((0, 0))

    def quantile(self, normal: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return normal

    def start(self) -> np.ndarray:
        return np.empty(0)


class SplineErrors:
    """A density whose logarithm is a natural cubic spline: any skew, tail weight or number of modes.

    Beyond the outer knots a fixed quadratic takes over, so that it is a density for every `weights`.
    """

    name = "flexible"

    def __init__(self, knots: np.ndarray, tail_widths: tuple[float, float]) -> None:
        self.knots, self.size = knots, len(knots) - 1
        # An even grid in asinh resolves a sharp centre and still reaches far into the tails.
        unit = 2 * np.diff(knots).min()
        centre = knots[np.diff(knots).argmin()]
        ends = np.array([knots[0] - 7 * tail_widths[0], knots[-1] + 7 * tail_widths[1]])
        first, last = np.arcsinh((ends - centre) / unit)
        warped = np.linspace(first, last, _GRID_POINTS)
        self._grid = centre + unit * np.sinh(warped)
        self._log_widths = np.log(unit * np.cosh(warped) * (warped[1] - warped[0]))
        self._pieces = self._cardinal_basis()
        self._tails = self._tail_pieces(1 / np.square(tail_widths))
        self._grid_basis = self._basis(self._grid)
        self._grid_base = self._polynomial(self._tails, self._grid) + self._log_widths
        self._last: tuple[bytes, tuple[np.ndarray, np.ndarray]] | None = None

    def _cardinal_basis(self) -> np.ndarray:
        """Return polynomial coefficients, of shape (weights, 4, intervals), lowest power first.

        The weights are the log density at the knots, less its value at the middle one.
        """
        knots, count = self.knots, len(self.knots)
        at_knots = np.c_[np.ones(count), knots, np.maximum(knots[:, None] - knots, 0) ** 3]
        # A natural spline has no square or cube beyond the last knot.
        linear_tail = np.c_[np.zeros((2, 2)), np.vstack([np.ones(count), knots])]
        mix = np.linalg.solve(np.vstack([at_knots, linear_tail]), np.eye(count + 2)[:, :count])
        powers = np.zeros((count + 2, 4, count + 1))
        powers[0, 0] = powers[1, 1] = 1
        for k, knot in enumerate(knots):
            powers[k + 2, :, k + 1 :] = np.array([-(knot**3), 3 * knot**2, -3 * knot, 1])[:, None]
        pieces = np.tensordot(np.delete(mix, count // 2, axis=1).T, powers, 1)
        pieces[:, 2:, -1] = 0
        return pieces

    def _tail_pieces(self, precisions: np.ndarray) -> np.ndarray:
        pieces = np.zeros((4, len(self.knots) + 1))
        for end, precision in zip((0, -1), precisions, strict=True):
            pieces[:3, end] = -precision / 2 * np.array([self.knots[end] ** 2, -2 * self.knots[end], 1])
        return pieces

    def _polynomial(self, pieces: np.ndarray, error: np.ndarray, order: int = 0) -> np.ndarray:
        """Evaluate piecewise cubics, or a derivative of them."""
        pieces = pieces[..., order:, :] * _FALLING[order] if order else pieces
        return _horner(pieces.take(self.knots.searchsorted(error), axis=-1), error)

    def _basis(self, error: np.ndarray, order: int = 0) -> np.ndarray:
        return self._polynomial(self._pieces, error, order)

    def _normalised(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density's pieces and each grid point's probability. The last answer is kept."""
        last, key = self._last, weights.tobytes()
        if last is None or last[0] != key:
            logs = weights @ self._grid_basis + self._grid_base
            top = logs.max()
            masses = np.exp(logs - top)
            pieces = (weights @ self._pieces.reshape(self.size, -1)).reshape(4, -1) + self._tails
            # Weights whose tail still rises at the end of the grid cannot be normalised on it.
            pieces[0] -= top + np.log(masses.sum()) if max(masses[0], masses[-1]) < 1e-4 else np.inf
            self._last = last = key, (pieces, masses / masses.sum())
        return last[1]

    def log_density(self, error: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._polynomial(self._normalised(weights)[0], error)

    def slope(self, error: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._polynomial(self._normalised(weights)[0], error, 1)

    def scores(
        self, error: np.ndarray, weights: np.ndarray, summed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log density, its slope, and its derivatives in `weights`.

        Those are by row, or in total weighted by `summed`.
        """
        (pieces, masses), interval = self._normalised(weights), self.knots.searchsorted(error)
        local, expected = pieces.take(interval, axis=1), self._grid_basis @ masses
        density, slope = _horner(local, error), _horner(local[1:] * _FALLING[1], error)
        if summed is None:
            return density, slope, self._basis(error) - expected[:, None]
        moments, term = np.empty((4, len(self.knots) + 1)), summed
        for power in range(4):
            moments[power], term = np.bincount(interval, term, moments.shape[1]), term * error
        return (
            density,
            slope,
            self._pieces.reshape(self.size, -1) @ moments.ravel() - expected * moments[0].sum(),
        )

    def curvatures(self, error: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the second derivatives: in the error, mixed, and (the same for each row) in `weights`."""
        pieces, masses = self._normalised(weights)
        centred = self._grid_basis - (self._grid_basis @ masses)[:, None]
        return self._polynomial(pieces, error, 2), self._basis(error, 1), -(centred * masses) @ centred.T

    def quantile(self, normal: np.ndarray, weights: np.ndarray) -> np.ndarray:
        masses = self._normalised(weights)[1]
        return np.interp(ndtr(normal), np.cumsum(masses) - masses / 2, self._grid)

    def start(self) -> np.ndarray:
        heights = -np.sqrt(1 + 2 * self.knots**2)
        middle = len(self.knots) // 2
        return np.delete(heights - heights[middle], middle)
