"""Regression on fixed effects without dummies: the within transformation in several dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from smmissing.errors import ConvergenceError, IdentificationError
from smmissing.numerics.scaling import column_names, gram

_TOLERANCE, _ROUNDING = 1e-11, 1e-14
_MOST_LEVERAGE = 0.95
_MOST_GRADIENT_STEPS, _MOST_NEWTON_STEPS = 20_000, 60


def informative_rows(codes: Sequence[np.ndarray], counts: np.ndarray | None = None) -> np.ndarray:
    """Mark the rows left once singletons, and levels whose `counts` are all zero, are dropped in turn."""
    kept = np.ones(len(codes[0]), dtype=bool)
    while True:
        before = np.count_nonzero(kept)
        for levels in codes:
            sizes = np.bincount(levels, kept)
            is_idle = sizes == 1
            if counts is not None:
                is_idle |= (sizes > 0) & (np.bincount(levels, counts * kept) == 0)
            if is_idle.any():
                kept &= ~is_idle[levels]
        if np.count_nonzero(kept) == before or len(codes) == 1:
            return kept


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each level of `inner` lies within one level of `outer`."""
    owner = np.zeros(inner.max() + 1, dtype=outer.dtype)
    owner[inner] = outer
    return bool((owner[inner] == outer).all())


class Projection:
    """Weighted least squares on sets of dummies, each given by its level codes.

    The set with most levels is eliminated exactly. The others are solved for by conjugate gradients on their
    Schur complement, which needs only cross-tabulations (Abowd, Creecy and Kramarz 2002).
    """

    def __init__(self, codes: Sequence[np.ndarray], weights: np.ndarray | None = None) -> None:
        self.codes, self.weights = codes, weights
        #: The weight in each level of each set.
        self.totals = [np.bincount(levels, weights).astype(float) for levels in codes]
        self._inverses = [np.divide(1, t, out=np.zeros(len(t)), where=t > 0) for t in self.totals]
        self.largest = int(np.argmax([np.count_nonzero(total) for total in self.totals]))
        self._rest = [k for k in range(len(codes)) if k != self.largest]
        if self._rest:
            self._cross = sparse.hstack([self._table(self.largest, k) for k in self._rest], format="csr")
            tables = [[self._table(j, k) for k in self._rest] for j in self._rest]
            self._among_rest = sparse.bmat(tables, format="csr")

    def _table(self, j: int, k: int) -> sparse.csr_matrix:
        if j == k:
            return sparse.diags(self.totals[j], format="csr")
        weights = np.ones(len(self.codes[j])) if self.weights is None else self.weights
        return sparse.csr_matrix((weights, (self.codes[j], self.codes[k])))

    def _weighted(self, column: np.ndarray) -> np.ndarray:
        return column if self.weights is None else column * self.weights

    @cached_property
    def leverages(self) -> np.ndarray:
        """Each row's leverage: exact for one set or a balanced panel, and else right in total."""
        shares = [
            self._weighted(each[levels]) for each, levels in zip(self._inverses, self.codes, strict=True)
        ]
        leverages = own = shares[self.largest]
        for k in (k for k in self._rest if not is_nested(self.codes[self.largest], self.codes[k])):
            further = (1 - own) * shares[k]
            leverages = leverages + further * (np.count_nonzero(self.totals[k]) - 1) / (
                further.sum() + 1e-300
            )
        return np.minimum(leverages, np.maximum(own, _MOST_LEVERAGE))

    def split(self, column: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the residuals of `column`, and its effects in each set."""
        first, inverse = self.codes[self.largest], self._inverses[self.largest]
        means = np.bincount(first, self._weighted(column)) * inverse
        residuals = column - means[first]
        if not self._rest:
            return residuals, [means]
        weighted = self._weighted(residuals)
        sums = np.concatenate([np.bincount(self.codes[k], weighted) for k in self._rest])
        small = _TOLERANCE**2 * (weighted @ residuals) + _ROUNDING**2 * (means**2 @ self.totals[self.largest])
        solution = self._solve(sums, small)
        explained = (self._cross @ solution) * inverse
        residuals += explained[first]
        effects = np.split(solution, np.cumsum([len(self.totals[k]) for k in self._rest])[:-1])
        for k, own in zip(self._rest, effects, strict=True):
            residuals -= own[self.codes[k]]
        effects.insert(self.largest, means - explained)
        return residuals, effects

    def residuals(self, matrix: np.ndarray) -> np.ndarray:
        """Return the columns of `matrix` less their fit on the dummies."""
        return np.array([self.split(column)[0] for column in matrix.T]).T

    def _solve(self, sums: np.ndarray, small: float) -> np.ndarray:
        """SciPy's conjugate gradients take their tolerance under different names in supported versions."""
        scale, inverse = np.concatenate([self._inverses[k] for k in self._rest]), self._inverses[self.largest]
        solution, direction, transposed = np.zeros(len(sums)), scale * sums, self._cross.T
        size = sums @ direction
        for _ in range(_MOST_GRADIENT_STEPS):
            if size <= small:
                return solution
            image = self._among_rest @ direction - transposed @ (inverse * (self._cross @ direction))
            step = size / (direction @ image)
            solution, sums = solution + step * direction, sums - step * image
            before, size = size, sums @ (scale * sums)
            direction = scale * sums + size / before * direction
        raise ConvergenceError(
            "The fixed effects could not be solved for, since too few rows link their levels. Absorb fewer "
            "or coarser effects."
        )


def require_variation(
    raw: np.ndarray, within: np.ndarray, weights: np.ndarray | None, names: Sequence[str]
) -> None:
    """Refuse columns that the effects explain, alone or together. `within` holds their residuals."""
    products = gram(within, weights)
    squares, level = np.diag(products), np.einsum("ij,ij->j", raw, raw)
    centred = level - raw.sum(axis=0) ** 2 / len(raw)
    if lost := np.flatnonzero(squares <= 1e-16 * centred + 1e-24 * level).tolist():
        raise IdentificationError(
            f"The fixed effects leave no variation in {column_names(lost, names)} in the {len(raw)} rows "
            "used. Remove the term, or keep only its product with a variable that does vary."
        )
    values, vectors = np.linalg.eigh(products / np.sqrt(np.outer(squares, squares)))
    if values[0] < 1e-13:
        tied = np.flatnonzero(np.abs(vectors[:, 0]) > 1e-4).tolist()
        raise IdentificationError(
            f"{column_names(tied, names)} are exactly collinear with each other and the fixed effects in the "
            f"{len(raw)} rows used. Remove one of them."
        )


class PoissonFit(NamedTuple):
    """Slopes and linear predictor, with the columns' residuals under the last working weights."""

    params: np.ndarray
    eta: np.ndarray
    within: np.ndarray
    projection: Projection


def fit_poisson(
    X: np.ndarray,
    y: np.ndarray,
    offset: np.ndarray | float,
    codes: Sequence[np.ndarray],
    weights: np.ndarray,
    names: Sequence[str],
    tol: float,
) -> PoissonFit:
    """Fit by reweighted least squares on demeaned columns (Correia, Guimarães and Zylkin 2020).

    Levels whose counts are all zero must have zero `weights`.
    """
    within = Projection(codes, weights).residuals(X)
    require_variation(X, within, weights, names)
    spread = gram(within, weights) / weights.sum()
    eta, params, before = np.log((y + np.average(y, weights=weights)) / 2), np.zeros(X.shape[1]), -np.inf
    step = params
    for _ in range(_MOST_NEWTON_STEPS):
        mean = np.exp(eta)
        projection, working = Projection(codes, weights * mean), eta + y / mean - 1
        within, residuals = projection.residuals(within), projection.split(working - offset)[0]
        weighted = within.T * (weights * mean)
        step = np.linalg.lstsq(weighted @ within, weighted @ residuals, rcond=0)[0] - params
        move = np.where(weights > 0, working - residuals + within @ (params + step) - eta, 0.0)
        is_near = (
            before > -np.inf and max(step @ spread @ step, (weights * mean) @ move**2 / (weights @ y)) < tol
        )
        for share in 0.5 ** np.arange(30):
            with np.errstate(over="ignore", invalid="ignore"):
                value = weights @ (y * (eta + share * move) - np.exp(eta + share * move))
            if is_near or value >= before - 1e-13 * abs(before):
                break
        eta, params, before = eta + share * move, params + share * step, value
        if is_near:
            return PoissonFit(params, eta, within, projection)
    drifting = [int(np.argmax(np.abs(step) * np.sqrt(np.diag(spread))))]
    raise IdentificationError(
        f"The coefficient of {column_names(drifting, names)} runs off to infinity: with the fixed effects it "
        "predicts some zero counts exactly (separation). Remove the term, or those rows."
    )
