"""Eliminating random effects from the mixed-model equations, by blocks (Henderson 1975).

Effects have the covariance ``root @ root.T`` at each level, and row i has the error variance 1 / weight.
Together those make V. Small matrices keep their clusters on the last axis, where arithmetic on them is fast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from smmissing.numerics.absorption import is_nested


@dataclass(frozen=True, eq=False)
class Level:
    """Each row's cluster, coded from zero without gaps, and the columns (q, rows) whose effects vary."""

    codes: np.ndarray
    columns: np.ndarray

    @property
    def count(self) -> int:
        return int(self.codes.max()) + 1

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Return each cluster's ``Z.T @ values``, shape (q, columns, clusters), for (columns, rows)."""
        return np.array([[np.bincount(self.codes, z * each) for each in values] for z in self.columns])

    def on_rows(self, effects: np.ndarray) -> np.ndarray:
        """Return what `effects` (q, clusters) add to each row."""
        return (self.columns * effects.take(self.codes, axis=1)).sum(axis=0)


class Solved(NamedTuple):
    """One level's part of the solution, for each column w of the system.

    Attributes
    ----------
    effects, scores : ndarray, shape (q, columns, clusters)
        The predicted effects if w were the outcome, and ``Z.T @ inv(V) @ w``.
    trace : ndarray
        The derivative of log det V in the level's covariance.
    cov : ndarray or None
        For nested levels: the conditional covariance of a cluster's effects and of those above it.
    """

    effects: np.ndarray
    scores: np.ndarray
    trace: np.ndarray
    cov: np.ndarray | None = None


class Elimination(NamedTuple):
    """log det V less that of the errors, ``W.T @ inv(V) @ W``, and the back substitution."""

    log_determinant: float
    gram: np.ndarray
    solve: Callable[[], list[Solved]]


def are_nested(codes: Sequence[np.ndarray]) -> bool:
    """Whether the clusters of each level lie within those of the next."""
    return all(is_nested(inner, outer) for inner, outer in pairwise(codes))


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("abg,bcg->acg", left, right)


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(0, 1)


def _sandwiched(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return (np.kron(outer, outer) @ inner.reshape(outer.size, -1)).reshape(inner.shape)


def _conditional(gram: np.ndarray, root: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the log determinant, each cluster's conditional covariance H, and I - gram @ H."""
    identity = np.eye(len(root))[:, :, None]
    inverse, log_determinant = identity + _sandwiched(root.T, gram), 0.0
    for k in range(len(root)):  # Gauss-Jordan, which needs no pivoting on a positive definite matrix.
        pivot, column = inverse[k, k].copy(), inverse[:, k].copy()
        log_determinant += np.log(pivot).sum()
        inverse[:, k] = identity[:, k]
        row = inverse[k] / pivot
        inverse -= column[:, None] * row
        inverse[k] = row
    cov = _sandwiched(root, inverse)
    return log_determinant, cov, identity - _times(gram, cov)


class NestedSystem:
    """Cross-products of `levels`, innermost first, and of `columns` (r, rows). Later work is by cluster."""

    def __init__(self, levels: Sequence[Level], columns: np.ndarray, weights: np.ndarray | float) -> None:
        stacked = np.vstack([*(level.columns for level in levels), columns]) * weights
        self._starts = np.cumsum([0, *(len(level.columns) for level in levels)])
        self._products = [level.totals(stacked[at:]) for level, at in zip(levels, self._starts, strict=False)]
        self._gram, self._parents = stacked[self._starts[-1] :] @ columns.T, []
        for inner, outer in pairwise(levels):
            self._parents.append(np.empty(inner.count, dtype=int))
            self._parents[-1][inner.codes] = outer.codes

    def eliminate(self, roots: Sequence[np.ndarray]) -> Elimination:
        products, gram, r = list(self._products), self._gram, len(self._gram)
        total, steps = 0.0, []
        for k, root in enumerate(roots):
            q = len(root)
            own, rest = products[k][:, :q], products[k][:, q:]
            log_determinant, cov, left = _conditional(own, root)
            moved, above = _times(cov, rest), np.arange(own.shape[-1])
            for j in range(k + 1, len(roots)):
                above, (first, last) = (
                    self._parents[j - 1][above],
                    self._starts[j : j + 2] - self._starts[k + 1],
                )
                parts = _times(_transposed(rest[:, first:last]), moved[:, first:])
                products[j] = products[j] - [[np.bincount(above, each) for each in row] for row in parts]
            gram = gram - sum(rest[a, -r:] @ moved[a, -r:].T for a in range(q))
            total += log_determinant
            steps.append((own, rest[:, :-r], rest[:, -r:], cov, left))

        def solve() -> list[Solved]:
            solved: list[Solved] = []
            effects = joint = np.empty(0)
            for k, (own, upper, columns, cov, left) in reversed(list(enumerate(steps))):
                trace = np.einsum("abg,bcg->ac", left, own)
                if not solved:
                    effects, joint = _times(cov, columns), cov
                else:
                    effects, joint = effects[..., self._parents[k]], joint[..., self._parents[k]]
                    columns, pull, shared = (
                        columns - _times(upper, effects),
                        _times(cov, upper),
                        _times(left, upper),
                    )
                    trace -= np.einsum("abg,cbg->ac", _times(shared, joint), shared)
                    cross = -_times(pull, joint)
                    first = np.hstack([cov - _times(cross, _transposed(pull)), cross])
                    joint = np.vstack([first, np.hstack([_transposed(cross), joint])])
                    effects = np.vstack([_times(cov, columns), effects])
                solved.insert(0, Solved(effects[: len(own)], _times(left, columns), trace, joint))
            return solved

        return Elimination(total, gram, solve)


def _indicators(level: Level) -> sparse.csr_matrix:
    at = np.arange(len(level.codes)), level.codes
    return sparse.hstack([sparse.csr_matrix((z, at)) for z in level.columns], format="csr")


def _block_diagonal(matrices: np.ndarray) -> sparse.csr_matrix:
    return sparse.bmat([[sparse.diags(each) for each in row] for row in matrices], format="csr")


class CrossedSystem:
    """The first of `levels` is eliminated by cluster, and the others together as one dense block."""

    def __init__(self, levels: Sequence[Level], columns: np.ndarray) -> None:
        first, rest = _indicators(levels[0]), sparse.hstack(list(map(_indicators, levels[1:])), format="csr")
        self._shapes = [(len(level.columns), level.count) for level in levels]
        self._own, self._shared = levels[0].totals(levels[0].columns), (first.T @ rest).tocsr()
        self._first, self._rest = first.T @ columns.T, rest.T @ columns.T
        self._dense, self._gram = (rest.T @ rest).toarray(), columns @ columns.T

    def eliminate(self, roots: Sequence[np.ndarray]) -> Elimination:
        log_determinant, own_cov, own_left = _conditional(self._own, roots[0])
        cov, shared = _block_diagonal(own_cov), self._shared
        dense = self._dense - (shared.T @ (cov @ shared)).toarray()
        rest = self._rest - shared.T @ (cov @ self._first)
        blocks = [sparse.kron(root, sparse.eye(n)) for root, (_, n) in zip(roots, self._shapes, strict=True)]
        root = sparse.block_diag(blocks[1:], format="csr")
        factor = linalg.cho_factor(np.eye(len(dense)) + root.T @ (root.T @ dense).T, check_finite=False)
        upper = root @ linalg.cho_solve(factor, root.T @ rest, check_finite=False)
        gram = self._gram - self._first.T @ (cov @ self._first) - rest.T @ upper

        def solve() -> list[Solved]:
            inverse = np.triu(linalg.lapack.dpotri(factor[0])[0])
            joint = root @ (root @ (inverse + np.triu(inverse, 1).T)).T
            left, columns = _block_diagonal(own_left), self._first - shared @ upper
            (q, count), spread = self._shapes[0], left @ shared
            parts = [spread[a * count : (a + 1) * count] for a in range(q)]
            explained = [[(a.T @ b).multiply(joint).sum() for b in parts] for a in parts]
            found = [
                (cov @ columns, left @ columns, np.einsum("abg,bcg->ac", own_left, self._own) - explained)
            ]
            scores, product, start = rest - dense @ upper, dense @ joint, 0
            for q, count in self._shapes[1:]:
                at = slice(start, start := start + q * count)
                trace = np.einsum("agbg->ab", dense[at, at].reshape(q, count, q, count))
                found.append(
                    (upper[at], scores[at], trace - product[at].reshape(q, -1) @ dense[at].reshape(q, -1).T)
                )
            return [
                Solved(
                    effects.reshape(*shape, -1).swapaxes(1, 2), own.reshape(*shape, -1).swapaxes(1, 2), trace
                )
                for (effects, own, trace), shape in zip(found, self._shapes, strict=True)
            ]

        return Elimination(log_determinant + 2 * np.log(np.diag(factor[0])).sum(), gram, solve)
