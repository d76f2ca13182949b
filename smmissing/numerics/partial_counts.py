"""The multinomial likelihood of partly classified counts."""

from __future__ import annotations

import numpy as np
from scipy import sparse


class PartialCounts:
    """Counts of rows, each known to lie in a set of cells.

    The parameters are the square roots of the cell probabilities, left unconstrained by the Poisson form
    of the likelihood, whose maximum has them sum to one. An empty cell is then an ordinary maximum at
    zero rather than a boundary.

    Parameters
    ----------
    codes : ndarray of int, shape (classifications, variables)
        Distinct rows of level codes, -1 where missing.
    counts : ndarray
        How often each occurs; positive.
    shape : tuple of int
        The number of levels of each variable.
    """

    def __init__(self, codes: np.ndarray, counts: np.ndarray, shape: tuple[int, ...]) -> None:
        self.n_cells, self.total = int(np.prod(shape)), float(counts.sum())
        grid = np.arange(self.n_cells).reshape(shape)
        strides = np.array(grid.strides) // grid.itemsize
        corners = codes.clip(0) @ strides
        patterns, pattern = np.unique(codes < 0, axis=0, return_inverse=True)
        by_size: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        for g, lacking in enumerate(patterns):
            offsets = np.ravel(grid[tuple(slice(None) if free else 0 for free in lacking)])
            rows = pattern.ravel() == g
            by_size.setdefault(len(offsets), []).append((counts[rows], corners[rows, None] + offsets))
        # Each block holds counts, and the equally many cells that each may lie in.
        self.blocks = [tuple(map(np.concatenate, zip(*parts, strict=True))) for parts in by_size.values()]
        self.counts = np.concatenate([block for block, _ in self.blocks])
        cells = np.concatenate([cells.ravel() for _, cells in self.blocks])
        ends = np.cumsum(np.concatenate([[0], *(np.full(len(c), c.shape[1]) for _, c in self.blocks)]))
        self.incidence = sparse.csr_array((np.ones(len(cells)), cells, ends), (len(ends) - 1, self.n_cells))

    def start(self) -> np.ndarray:
        return np.full(self.n_cells, self.n_cells**-0.5)

    def loglike(self, theta: np.ndarray) -> float:
        return float(self.counts @ np.log(self.incidence @ theta**2) + self.total * (1 - theta @ theta))

    def slack(self, theta: np.ndarray) -> np.ndarray:
        """How fast the log-likelihood falls as probability moves into each cell."""
        return self.total - self.incidence.T @ (self.counts / (self.incidence @ theta**2))

    def em_step(self, theta: np.ndarray) -> np.ndarray:
        return theta * np.sqrt((1 - self.slack(theta) / self.total).clip(0))

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return -2 * theta * self.slack(theta)

    def information(self, theta: np.ndarray) -> np.ndarray:
        weights = self.counts / (self.incidence @ theta**2) ** 2
        curvature = (self.incidence.T @ self.incidence.multiply(weights[:, None])).toarray()
        return 4 * curvature * np.outer(theta, theta) + np.diag(2 * self.slack(theta))

    def gibbs_step(self, probabilities: np.ndarray, rng: np.random.Generator, prior: float) -> np.ndarray:
        """Share each count among its cells, then draw from the Dirichlet posterior of the full table."""
        completed = np.full(self.n_cells, prior)
        for counts, cells in self.blocks:
            shares = probabilities[cells]
            if cells.shape[1] > 1:
                counts = rng.multinomial(counts.astype(np.int64), shares / shares.sum(axis=1, keepdims=True))
            completed += np.bincount(cells.ravel(), counts.ravel(), self.n_cells)
        gammas = rng.standard_gamma(completed) + 1e-300  # a small prior can underflow to zero
        return gammas / gammas.sum()
