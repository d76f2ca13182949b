"""Normal scores, and ridge penalties that adapt to the evidence for each group of columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

_MOST_KNOTS = 200
_UPDATES = 12


@dataclass(frozen=True, eq=False)
class NormalScores:
    """A variable's ranks as standard normal quantiles (van der Waerden), constant beyond its range."""

    values: np.ndarray
    scores: np.ndarray

    @classmethod
    def learn(cls, observed: np.ndarray) -> NormalScores:
        finite = observed[np.isfinite(observed)]
        values, counts = np.unique(np.clip(observed, finite.min(), finite.max()), return_counts=True)
        ranks = (np.cumsum(counts) - counts / 2) / len(observed)
        if len(values) > _MOST_KNOTS:
            wanted = ndtr(np.linspace(ndtri(ranks[0]), ndtri(ranks[-1]), _MOST_KNOTS))
            knots = np.unique(np.interp(wanted, ranks, np.arange(len(values))).round().astype(int))
            values, ranks = values[knots], ranks[knots]
        return cls(values, ndtri(ranks))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.values, self.scores)


def adaptive_ridge(
    products: np.ndarray, cross: np.ndarray, size: int, groups: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's ridge penalty, and its chi-square per degree of freedom.

    Each group's coefficients have a Cauchy prior, fitted by the approximate EM of Gelman, Jakulin, Pittau and
    Su (2008). The penalty of a clear effect is then relaxed further, because shrinking it would bias a
    weighted estimate. A penalty is in rows: a coefficient is multiplied by about ``size / (size + penalty)``.

    Parameters
    ----------
    products, cross
        The sums of products of centred and standardised columns, with themselves and with such targets.
    groups
        Each column's group.
    variances
        Each group's squared prior scale, in units of the residual variance. It may be infinite.
    """
    widths, spread = np.bincount(groups), variances
    for _ in range(_UPDATES):
        penalty = 1 / spread[groups] + 1e-8
        inverse = np.linalg.inv(products + np.diag(penalty))
        slopes, sampling = inverse @ cross, np.diag(inverse)
        # The penalised sum of squares stays above zero even when there are more columns than rows.
        residual = np.maximum(size - np.sum(slopes * cross, axis=0), 1e-10 * size) / max(size - 1, 1)
        squares = np.mean(slopes**2 / residual, axis=1)
        spread = (variances + np.bincount(groups, squares + sampling)) / (1 + widths)
    null = np.maximum(sampling - inverse**2 @ penalty, 1e-300)
    chi_square = np.bincount(groups, squares) / np.bincount(groups, null)
    return 1 / spread / np.maximum(1, chi_square / 2), chi_square


def ridge_basis(products: np.ndarray, penalty: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the change of basis that whitens the columns and keeps `penalty` diagonal, and that penalty."""
    root = np.linalg.inv(np.linalg.cholesky(products + np.diag(penalty + 1e-8)))
    shares, axes = np.linalg.eigh(root @ products @ root.T)
    kept = shares > 1e-4
    shares = np.minimum(shares[kept], 1)
    return root.T @ axes[:, kept] * np.sqrt(size / shares), size * (1 - shares) / shares
