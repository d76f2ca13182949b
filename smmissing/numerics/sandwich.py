"""The one sandwich: covariances of stacked estimating equations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, cast

import numpy as np
from scipy.linalg import matrix_balance

from smmissing.errors import IdentificationError, SizeLimitError
from smmissing.numerics.lazy import LazyRows, scaled_rows
from smmissing.numerics.scaling import gram, times, whiten
from smmissing.numerics.sparse import SparseProduct, spread_rows

MAX_CLUSTER_VALUES = 100_000_000


COV_TYPES = ("nonrobust", "HC0", "HC1", "HC2", "HC3")


@dataclass(frozen=True)
class Block:
    """Estimating equations for one named set of parameters.

    Attributes
    ----------
    name
        The name of this block's parameters.
    scores
        One row per unit and one column per parameter, at the solution.
    jacobian
        The derivative of the summed scores in each block's parameters, by name; those left out
        are zero. For a likelihood, the block's own is *minus* the information.
    rows
        The distinct units that ``scores`` belongs to (increasing positions, or a mask), if not all.
    """

    name: str
    scores: np.ndarray
    jacobian: Mapping[str, np.ndarray]
    rows: np.ndarray | slice | None = None


@dataclass(frozen=True)
class Sandwich:
    """A covariance, and each row's influence, with ``estimate - truth ~ influence.sum(axis=0)``.

    ``influence`` includes the correction for row leverage, but not that for cluster leverage,
    nor any constant factor.
    """

    cov: np.ndarray
    influence: np.ndarray
    n_clusters: int | None = None


def influence(
    blocks: Sequence[Block], target: str | Sequence[str] | None = None, size: int | None = None
) -> np.ndarray:
    """Each row's influence on the ``target`` blocks' parameters; by default the last block's.

    ``size`` is the number of rows, needed only if no block covers them all. The result is a `StandIn`.
    """
    ends = np.cumsum([block.scores.shape[1] for block in blocks])
    spans = {b.name: slice(end - b.scores.shape[1], end) for b, end in zip(blocks, ends, strict=True)}
    jacobian = np.zeros((ends[-1], ends[-1]))
    for block in blocks:
        for name, derivative in block.jacobian.items():
            jacobian[spans[block.name], spans[name]] = derivative
    names = [blocks[-1].name] if target is None else [target] if isinstance(target, str) else target
    inverse = invert(jacobian)
    bread = -np.vstack([inverse[spans[name]] for name in names])
    size = size or max(len(block.scores) for block in blocks)
    pulls = [bread[:, spans[block.name]] for block in blocks]
    places = [
        np.arange(size)[block.rows]
        if isinstance(block.rows, np.ndarray) or len(block.scores) < size
        else None
        for block in blocks
    ]
    if all(isinstance(block.scores, SparseProduct) for block in blocks):
        parts = (block.scores @ pull.T for block, pull in zip(blocks, pulls, strict=True))
        return reduce(
            add,
            (
                own if at is None else spread_rows(own, at, size)
                for own, at in zip(parts, places, strict=True)
            ),
        )

    def compute(rows: slice) -> np.ndarray:
        first, last, _ = rows.indices(size)
        total = np.zeros((len(bread), last - first))
        for block, pull, at in zip(blocks, pulls, places, strict=True):
            own = rows if at is None else slice(*np.searchsorted(at, [first, last]))
            if own is rows or own.stop > own.start:
                total[:, slice(None) if at is None else at[own] - first] += times(block.scores[own], pull.T).T
        return total.T

    return cast("np.ndarray", LazyRows(compute, (size, len(bread))))


def sandwich(
    blocks: Sequence[Block],
    target: str | Sequence[str] | None = None,
    *,
    groups: np.ndarray | None = None,
    leverage: np.ndarray | None = None,
    root: bool = False,
    cluster_factor: bool = False,
    size: int | None = None,
) -> Sandwich:
    """The covariance of the ``target`` blocks' parameters, allowing for all the others.

    Parameters
    ----------
    blocks, target, size
        As for :func:`influence`.
    groups
        Each row's cluster, as integers from zero; codes may be unused.
    leverage
        For HC3, either each row's leverage in the target equations, or
        each cluster's share of their Jacobian, of either sign, as a (clusters, p, p) array
        (:func:`cluster_grams`). Without ``groups``, each row is then a cluster.
    root
        Correct by the square root of the leverage factor, which gives HC2.
    cluster_factor
        Multiply by G/(G-1) when there are ``groups``.
    """
    rows = influence(blocks, target, size)
    if leverage is not None and leverage.ndim == 1:
        # A row that fixes a coefficient by itself has no residual to inflate.
        room = np.where(leverage < 1 - 1e-8, 1 - leverage, 1.0)
        rows = scaled_rows(rows, 1 / (np.sqrt(room) if root else room))
    units = rows if groups is None else cluster_sums(rows, groups)
    count = None if groups is None else int(np.count_nonzero(np.bincount(groups)))
    if count is not None and count < 2:
        raise IdentificationError(
            "A clustered covariance needs at least two clusters; the rows used have one."
        )
    if leverage is not None and leverage.ndim == 3:
        units = (_without_half_own_pull if root else _without_own_pull)(units, leverage)
    factor = count / (count - 1) if count and cluster_factor else 1.0
    return Sandwich(factor * gram(units), rows, count)


def cluster_sums(values: np.ndarray, groups: np.ndarray, size: int = 0) -> np.ndarray:
    """Sum the rows of a matrix by cluster, giving at least ``size`` rows."""
    return np.column_stack([np.bincount(groups, column, size) for column in values.T])


def cluster_grams(
    X: np.ndarray, weights: Any, groups: np.ndarray, size: int = 0, other: np.ndarray | None = None
) -> np.ndarray:
    """Each cluster's ``X.T @ diag(weights) @ X``, or with ``other`` last, for at least ``size`` clusters."""
    from scipy.sparse import csc_array

    X = np.asarray(X)
    shares = empty_shares(max(size, int(groups.max(initial=0)) + 1), X.shape[1])
    right, pointers = np.ascontiguousarray(X if other is None else other), np.arange(len(X) + 1)
    for j, column in enumerate(X.T):
        shares[:, j] = csc_array((weights * column, groups, pointers), shape=(len(shares), len(X))) @ right
    return shares


def empty_shares(clusters: int, p: int) -> np.ndarray:
    """Zeros for each cluster's share of a Jacobian."""
    if clusters * p * p > MAX_CLUSTER_VALUES:
        raise SizeLimitError(
            f"The leverage correction for {clusters} clusters and {p} coefficients needs "
            f"{clusters * p * p:,} values; the limit is {MAX_CLUSTER_VALUES:,}. Use cov_type='HC0'."
        )
    return np.zeros((clusters, p, p))


def jackknifed_meat(influence: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Cluster HC3 for a likelihood whose information is not known by cluster.

    A cluster's share of it is taken to be its share of the outer product of the rows' scores.
    """
    whitening = whiten(influence, drop_aliased=True)
    rows = whitening.apply(influence)
    return gram(
        _without_own_pull(cluster_sums(rows, groups), cluster_grams(rows, 1.0, groups)) @ whitening.inverse
    )


def _without_own_pull(units: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Multiply each cluster's influence by the inverse of one minus its leverage matrix."""
    inverse = invert(total := shares.sum(axis=0))
    # The influences themselves give no scale: those on a cluster's own dummy are mere rounding errors.
    sizes = np.abs(inverse) @ np.sqrt(np.einsum("gij,gij->ij", shares, shares))
    spread = matrix_balance(sizes, permute=False, separate=True)[1][0]
    inverse, identity = inverse / spread[:, None], np.eye(len(total))
    corrected, size = units / spread, max(2**20 // total.size, 1)
    for start in range(0, len(units), size):
        part = corrected[start : start + size, :, None]
        pull = inverse @ shares[start : start + len(part)] * spread
        room = (identity - pull).transpose(0, 2, 1)
        # The ridge leaves uncorrected any direction that one cluster fixes by itself.
        part += np.linalg.solve(room @ (identity - pull) + 1e-11 * identity, room @ (pull @ part))
    return corrected * spread


def _without_half_own_pull(units: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The same with the inverse square root, which needs positive semidefinite shares."""
    basis = np.linalg.cholesky(invert(shares.sum(axis=0)))
    pulls, axes = np.linalg.eigh(basis.T @ shares[: len(units)] @ basis)
    along = np.einsum("gji,gj->gi", axes, units @ np.linalg.inv(basis).T)
    along /= np.sqrt(np.where(pulls < 1 - 1e-8, 1 - pulls, 1.0))
    return np.einsum("gij,gj->gi", axes, along) @ basis.T


def invert(matrix: np.ndarray) -> np.ndarray:
    """The inverse of a Jacobian, or an error that says what its lack means."""
    try:
        return np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        raise IdentificationError(
            "The estimating equations do not determine every parameter: their Jacobian is singular."
        ) from None
