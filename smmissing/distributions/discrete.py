"""Log-linear models on a finite set of values: multinomial, ordinal and density-ratio."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

from smmissing.distributions.base import Information, Law, Scores, whole_jumps
from smmissing.distributions.bins import Bins


class Discrete(Law):
    """``P(cell k) ∝ exp(a[k] + statistics[k] @ eta)``, with a free baseline `a`.

    Indicator statistics give the multinomial logit, and a score gives adjacent-category logits. The value
    itself gives the density-ratio model, which contains Poisson and binomial
    regression.

    Parameters
    ----------
    cells : Bins
    statistics : ndarray of shape (cells, predictors)
    predictors : tuple of str
    name : str
    """

    def __init__(self, cells: Bins, statistics: np.ndarray, predictors: tuple[str, ...], name: str) -> None:
        self.cells, self.statistics, self.predictors, self.name = cells, statistics, predictors, name
        self.support = cells.means
        # The shape is a departure from the observed frequencies, so a prior centred on zero is neutral.
        self._baseline = np.log(cells.counts / cells.counts.sum())
        self._slopes = np.column_stack([statistics, self._baseline])
        self._reach = float(np.abs(statistics).sum(axis=1).max())
        self._triangle = np.tri(len(cells))
        self.shape_names = tuple(f"baseline[{k}]" for k in range(len(self._tied(self._baseline))))

    @classmethod
    def multinomial(cls, observed: np.ndarray, labels: tuple[str, ...] | None = None) -> Discrete:
        cells = Bins(observed)
        labels = labels or tuple(f"{value:g}" for value in cells.means)
        return cls(cells, np.eye(len(cells))[:, 1:], labels[1:], "multinomial")

    def fixed(self) -> tuple[list[int], list[int]]:
        commonest = np.arange(len(self.cells)) == self.cells.counts.argmax()
        return list(range(len(self.predictors))), [int(self._tied(commonest).argmax())]

    def _tied(self, by_cell: np.ndarray) -> np.ndarray:
        """Turn derivatives in the cells' log weights, along the last axis but one, into the shape's."""
        return by_cell if self.cells.basis is None else self.cells.basis.T @ by_cell

    def _logits(self, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        # One product adds the baseline too.
        slopes, extended = self._slopes.copy(), np.empty((len(eta) + 1, eta.shape[1]))
        slopes[:, -1] += shape if self.cells.basis is None else self.cells.basis @ shape
        extended[:-1], extended[-1] = eta, 1
        logits = slopes @ extended
        # Rows are shifted only if their exponentials could overflow.
        if not self._reach * np.abs(eta).max(initial=0) + np.abs(slopes[:, -1]).max() < 600:
            logits -= logits.max(axis=0)
        return logits

    def probabilities(self, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return each cell's probability, with shape (cells, rows)."""
        masses = np.exp(self._logits(eta, shape))
        return masses / masses.sum(axis=0)

    def _evaluate(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the log density, each row's flat position, and unnormalised masses with their sums."""
        logits = self._logits(eta, shape)
        position = self.cells.locate(y) * len(y) + np.arange(len(y))
        own = logits.take(position)
        masses = np.exp(logits, out=logits)
        total = self._triangle[-1] @ masses
        return own - np.log(total), position, masses, total

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._evaluate(y, eta, shape)[0]

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        log_density, position, residual, total = self._evaluate(y, eta, shape)
        residual *= -1 / total
        residual.put(position, residual.take(position) + 1)
        return Scores(log_density, self.statistics.T @ residual, self._tied(residual))

    def summed_scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray) -> Scores:
        log_density, position, masses, total = self._evaluate(y, eta, shape)
        cell = position // len(y)
        in_eta = self.statistics.T.take(cell, axis=1) - self.statistics.T @ masses / total
        in_cells = np.bincount(cell, weights, len(masses)) - masses @ (weights / total)
        return Scores(log_density, in_eta, self._tied(in_cells))

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        probabilities = self.probabilities(eta, shape)
        weighted = probabilities * weights
        cross = (self.statistics.T[:, :, None] - (self.statistics.T @ probabilities)[:, None]) * weighted
        in_shape = np.diag(weighted.sum(axis=1)) - weighted @ probabilities.T
        return Information(self.statistics.T @ cross, self._tied(cross), self._tied(self._tied(in_shape).T))

    def curvature(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, k: int) -> np.ndarray:
        total, first, second = self.statistics[:, k] ** np.arange(3)[:, None] @ np.exp(
            self._logits(eta, shape)
        )
        return second / total - np.square(first / total)

    def _cell(self, uniform: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        cumulative = self._triangle @ np.exp(self._logits(eta, shape))
        return (cumulative[:-1] < uniform * cumulative[-1]).sum(axis=0, dtype=np.int16).astype(np.intp)

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self.cells.means[self._cell(ndtr(normal), eta, shape)]

    def draw(self, eta: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.cells.donate(self._cell(rng.random(len(eta[0])), eta, shape), rng)

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(self.predictors)), np.zeros(len(self.shape_names))

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        count = len(self.cells)
        moved = self.cells.locate(y) + whole_jumps(len(y), size * count / 4, rng)
        return self.cells.donate(moved % count, rng), 0.0
