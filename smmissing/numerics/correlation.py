"""Working correlations of a subject's outcomes. Each is estimated by moments and applied as its inverse."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse

# The least eigenvalue that a working correlation may have.
_FLOOR = 0.01


class Correlation(ABC):
    """A working correlation on rows that are sorted by subject and then by visit.

    Attributes
    ----------
    weights : ndarray
        Each row's weight, zero if it has no residual. A pair of rows has the weight of the later one.
    value : float or ndarray
        The latest estimate.
    was_bounded : bool
        Whether that had to be moved to make the matrix positive definite.
    """

    def __init__(self, subject: np.ndarray, visit: np.ndarray, weights: np.ndarray) -> None:
        self.subject, self.visit, self.weights = subject, visit, weights
        self.sizes = np.bincount(subject)
        self.starts = np.cumsum(self.sizes) - self.sizes
        pointers = np.r_[self.starts, len(subject)]
        self.by_subject = sparse.csr_array((np.ones(len(subject)), np.arange(len(subject)), pointers))
        self.value: float | np.ndarray = 0.0
        self.was_bounded = False

    @abstractmethod
    def update(self, residuals: np.ndarray, n_coefficients: int) -> None:
        """Estimate from residuals of unit variance, which are zero where the weight is."""

    @abstractmethod
    def solve(self, columns: np.ndarray) -> np.ndarray:
        """Multiply each subject's rows by the inverse of its correlation matrix."""

    def _bounded(self, estimate: float, lowest: float) -> float:
        value = float(np.clip(estimate, lowest * (1 - _FLOOR), 1 - _FLOOR / 10))
        self.was_bounded = bool(value != estimate)
        return value


class Independence(Correlation):
    def update(self, residuals: np.ndarray, n_coefficients: int) -> None:
        self.value = 0.0

    def solve(self, columns: np.ndarray) -> np.ndarray:
        return columns


class Exchangeable(Correlation):
    def update(self, residuals: np.ndarray, n_coefficients: int) -> None:
        running = np.cumsum(residuals) - residuals
        earlier = running - running[self.starts][self.subject]
        pairs = self.weights @ (np.arange(len(residuals)) - self.starts[self.subject])
        estimate = (self.weights * residuals) @ earlier / max(pairs - n_coefficients, 1.0)
        self.value = self._bounded(estimate, -1 / max(self.sizes.max() - 1, 1))

    def solve(self, columns: np.ndarray) -> np.ndarray:
        shares = self.value / (1 + (self.sizes - 1) * self.value)
        common = (self.by_subject @ columns) * shares[:, None]
        return (columns - np.repeat(common, self.sizes, axis=0)) / (1 - self.value)


class Autoregressive(Correlation):
    """The correlation of neighbouring visits, raised to the number of visits that lie between two."""

    def _gaps(self) -> np.ndarray:
        """The distance from each row to the next, which is zero at the end of a subject."""
        return np.diff(self.visit) * (np.diff(self.subject) == 0)

    def update(self, residuals: np.ndarray, n_coefficients: int) -> None:
        weights = self.weights[1:] * (self._gaps() == 1)
        early, late = residuals[:-1], residuals[1:]
        squares = weights @ (early**2 + late**2) / 2
        self.value = self._bounded(weights @ (early * late) / squares if squares else 0.0, -1.0)

    def solve(self, columns: np.ndarray) -> np.ndarray:
        gaps = self._gaps()
        link = np.r_[0.0, self.value ** np.arange(1, gaps.max(initial=0) + 1)][gaps][:, None]
        solved = columns.copy()
        solved[1:] = (columns[1:] - link * columns[:-1]) / (1 - link**2)
        solved[:-1] -= link * solved[1:]
        return solved


class Unstructured(Correlation):
    def __init__(self, subject: np.ndarray, visit: np.ndarray, weights: np.ndarray) -> None:
        super().__init__(subject, visit, weights)
        self._present = self._spread(np.ones(len(subject)))
        codes = self._present.astype(np.int64) @ (1 << np.arange(self._present.shape[1]))
        _, first, self._pattern = np.unique(codes, return_index=True, return_inverse=True)
        seen = self._present[first] > 0
        self._both_seen = seen[:, :, None] & seen[:, None, :]

    def _spread(self, values: np.ndarray) -> np.ndarray:
        grid = np.zeros((len(self.sizes), self.visit.max() + 1, *values.shape[1:]))
        grid[self.subject, self.visit] = values
        return grid

    def update(self, residuals: np.ndarray, n_coefficients: int) -> None:
        grid, weights = self._spread(residuals), self._spread(self.weights)
        moments = np.triu(grid.T @ (grid * weights) / np.maximum(self._present.T @ weights, 1.0))
        values, vectors = np.linalg.eigh(_normalised(moments + np.triu(moments, 1).T))
        self.was_bounded = bool(values[0] < _FLOOR)
        self.value = _normalised(vectors * np.maximum(values, _FLOOR) @ vectors.T)

    def solve(self, columns: np.ndarray) -> np.ndarray:
        inverses = np.linalg.inv(np.where(self._both_seen, self.value, np.eye(self._present.shape[1])))
        grid, size = self._spread(columns), max(2**20 // inverses[0].size, 1)
        for start in range(0, len(grid), size):
            part = slice(start, start + size)
            grid[part] = inverses[self._pattern[part]] @ grid[part]
        return grid[self.subject, self.visit]


def _normalised(covariance: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.maximum(np.diag(covariance), 1e-12))
    return covariance / np.outer(spread, spread)


STRUCTURES: dict[str, type[Correlation]] = {
    "independence": Independence,
    "exchangeable": Exchangeable,
    "ar1": Autoregressive,
    "unstructured": Unstructured,
}


def correlation_matrix(structure: str, value: float | np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The correlation of the visits at the positions `steps`, from a `Correlation`'s value."""
    lags = np.abs(steps[:, None] - steps)
    return value**lags if structure == "ar1" else np.where(lags == 0, 1.0, value)
