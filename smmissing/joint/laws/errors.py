"""Distributions of a regression's standardised error."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
_GRID_POINTS = 400


class NormalErrors:
    """The standard normal distribution. `weights` is always empty."""

    name = "normal"
    size = 0

    def log_density(self, error: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return -0.5 * error * error - _LOG_ROOT_TWO_PI

    def scores(self, error: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log density, its slope in the error, and its derivatives in `weights`."""
        return self.log_density(error, weights), -error, np.empty((0, len(error)))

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
        self._tail_precisions = 1 / np.square(tail_widths)
        # An even grid in asinh resolves a sharp centre and still reaches far into the tails.
        unit = 2 * np.diff(knots).min()
        centre = knots[np.diff(knots).argmin()]
        ends = np.array([knots[0] - 7 * tail_widths[0], knots[-1] + 7 * tail_widths[1]])
        warped = np.linspace(*np.arcsinh((ends - centre) / unit), _GRID_POINTS)
        self._grid = centre + unit * np.sinh(warped)
        self._log_widths = np.log(unit * np.cosh(warped) * (warped[1] - warped[0]))
        self._combine = self._cardinal_basis()
        self._grid_basis = self._basis(self._grid)
        self._grid_base = self._tails(self._grid)[0] + self._log_widths

    def _cardinal_basis(self) -> np.ndarray:
        """Mix truncated powers so that the weights are the log density at the knots, less its middle value."""
        knots = self.knots
        powers = np.vstack([np.ones_like(knots), self._powers(knots, 0)])
        # A natural spline has no square or cube beyond the last knot.
        linear_tail = np.c_[np.zeros((2, 2)), np.vstack([np.ones_like(knots), knots])]
        solution = np.linalg.solve(
            np.vstack([powers.T, linear_tail]), np.eye(len(knots) + 2)[:, : len(knots)]
        )
        return np.delete(solution[1:].T, len(knots) // 2, axis=0)

    def _powers(self, error: np.ndarray, order: int) -> np.ndarray:
        powers = np.empty((len(self.knots) + 1, len(error)))
        excess = np.maximum(error - self.knots[:, None], 0)
        powers[0] = (error, 1, 0)[order]
        powers[1:] = (
            excess * excess * excess if order == 0 else 3 * excess * excess if order == 1 else 6 * excess
        )
        return powers

    def _basis(self, error: np.ndarray, order: int = 0) -> np.ndarray:
        return self._combine @ self._powers(error, order)

    def _tails(self, error: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        beyond = error - np.clip(error, self.knots[0], self.knots[-1])
        precision = np.where(beyond < 0, *self._tail_precisions)
        return -0.5 * precision * beyond * beyond, -precision * beyond, -precision * (beyond != 0)

    def _masses(self, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the probability of each grid point, and the log of the normalising constant."""
        logs = weights @ self._grid_basis + self._grid_base
        top = logs.max()
        masses = np.exp(logs - top)
        total = masses.sum()
        return masses / total, top + np.log(total)

    def log_density(self, error: np.ndarray, weights: np.ndarray) -> np.ndarray:
        spline = (weights @ self._combine) @ self._powers(error, 0)
        return spline + self._tails(error)[0] - self._masses(weights)[1]

    def scores(self, error: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log density, its slope in the error, and its derivatives in `weights`."""
        masses, log_total = self._masses(weights)
        basis, (tail, tail_slope, _) = self._basis(error), self._tails(error)
        slope = (weights @ self._combine) @ self._powers(error, 1) + tail_slope
        return weights @ basis + tail - log_total, slope, basis - (self._grid_basis @ masses)[:, None]

    def curvatures(self, error: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the second derivatives: in the error, mixed, and (the same for each row) in `weights`."""
        masses = self._masses(weights)[0]
        centred = self._grid_basis - (self._grid_basis @ masses)[:, None]
        bend = weights @ self._basis(error, 2) + self._tails(error)[2]
        return bend, self._basis(error, 1), -(centred * masses) @ centred.T

    def quantile(self, normal: np.ndarray, weights: np.ndarray) -> np.ndarray:
        masses = self._masses(weights)[0]
        return np.interp(ndtr(normal), np.cumsum(masses) - masses / 2, self._grid)

    def start(self) -> np.ndarray:
        heights = -np.sqrt(1 + 2 * self.knots**2)
        middle = len(self.knots) // 2
        return np.delete(heights - heights[middle], middle)
