"""Whitening of a design matrix, so that no answer depends on the units or origin of a column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from smmissing.errors import IdentificationError
from smmissing.numerics.lazy import BLOCK, LazyRows, runs
from smmissing.numerics.sparse import SparseProduct

# A combination of columns this small, relative to its terms, is rounding error.
_ROUNDING = 2e-13


class CollinearityError(IdentificationError):
    """Some columns are exact combinations of others; ``columns`` has the positions involved."""

    columns: tuple[int, ...] = ()


@dataclass(frozen=True)
class Whitening:
    """A change of basis ``Z = X @ transform`` whose columns are orthogonal with mean square one.

    Coefficients map as ``beta = transform @ gamma`` and ``gamma = inverse @ beta``. Each column
    of ``null_space`` is a combination of ``X`` that is zero; its last member is in ``aliased``,
    has a zero coefficient, and makes ``Z`` one column narrower.
    """

    transform: np.ndarray
    inverse: np.ndarray
    aliased: tuple[int, ...]
    null_space: np.ndarray
    #: Whether the cross-products of ``X`` itself keep enough digits.
    is_well_conditioned: bool = False

    @classmethod
    def needless(cls, width: int) -> Whitening:
        """That of columns which are white already."""
        identity = np.eye(width)
        return cls(identity, identity, (), identity[:, :0], True)

    def apply(self, X: np.ndarray) -> np.ndarray:
        """The whitened design, stored by columns. A sparse one stays so, if that costs no accuracy."""
        if self.transform is self.inverse:
            return X
        Z = times(X, self.transform)
        return Z if self.is_well_conditioned else np.asarray(Z)

    def covariance(self, whitened: np.ndarray) -> np.ndarray:
        """A covariance of ``gamma``, as that of ``beta``."""
        cov = self.transform @ whitened @ self.transform.T
        return (cov + cov.T) / 2


def row_blocks(X: np.ndarray) -> list[slice]:
    """Cut the rows of ``X`` into runs whose temporary arrays stay in the processor's cache."""
    return [slice(None)] if isinstance(X, SparseProduct) else runs(*X.shape)


def times(X: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``X @ matrix``, stored by columns."""
    return X @ matrix if isinstance(X, SparseProduct) else (matrix.T @ X.T).T


def gram(X: np.ndarray, weights: Any = None, Y: np.ndarray | None = None) -> np.ndarray:
    """``X.T @ diag(weights) @ Y`` without a weighted copy of ``X``; ``Y`` defaults to ``X``."""
    other = X if Y is None else Y
    if isinstance(X, SparseProduct):
        if isinstance(other, SparseProduct):
            return X.gram(weights, other)
        return (other.T @ (X if weights is None else X * weights[:, None])).T
    if isinstance(other, SparseProduct):
        return gram(other, weights, X).T
    if weights is None:
        if isinstance(X, LazyRows) and Y is None:
            return sum(gram(X[rows]) for rows in row_blocks(X))
        return X.T @ other
    if isinstance(X, np.ndarray) and X.size <= BLOCK:
        return (X.T * weights) @ other
    # A matrix times its own transpose takes half the work, which a wide one repays.
    halves = Y is None and X.shape[1] > 48 and weights.min(initial=0) >= 0
    total = np.zeros((X.shape[1], other.shape[1]))
    for rows in row_blocks(X):
        own = X[rows]
        weighted = own.T * (np.sqrt(weights[rows]) if halves else weights[rows])
        total += weighted @ (weighted.T if halves else own if Y is None else Y[rows])
    return total


def quadratic_forms(X: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``row @ matrix @ row`` for each row of ``X``."""
    if isinstance(X, SparseProduct):
        return X.quadratic_forms(matrix)
    forms = np.empty(len(X))
    for rows in row_blocks(X):
        np.einsum("ji,ji->i", matrix @ X[rows].T, X[rows].T, out=forms[rows])
    return forms


def column_names(columns: Sequence[int], names: Sequence[str] | None) -> str:
    """The columns as text for a message, the first eight at most."""
    shown = [repr(names[j]) if names is not None else f"column {j}" for j in columns[:8]]
    return ", ".join(shown) + (f" and {len(columns) - 8} more" if len(columns) > 8 else "")


def whiten(X: np.ndarray, *, names: Sequence[str] | None = None, drop_aliased: bool = False) -> Whitening:
    """Find the whitening of ``X``.

    The transform is triangular, so ``Z`` is unchanged when a column is rescaled or gains a
    multiple of an earlier one. Exact collinearity raises :class:`CollinearityError`, using
    ``names``, unless ``drop_aliased``.
    """
    n, p = X.shape
    products = gram(X)
    norms = np.sqrt(np.diag(products))
    norms[norms == 0] = 1.0
    factor, failed = lapack.dpotrf(products / np.outer(norms, norms)) if p else (products, 0)
    kept, null_space = list(range(p)), np.zeros((p, 0))
    is_well_conditioned = not (failed or np.diag(factor).min(initial=1.0) < 1e-3)
    if not is_well_conditioned:
        # The cross-products have lost too many digits to tell near from exact collinearity.
        factor, kept, null_space = _reveal_rank(X, norms)
    aliased = tuple(sorted(set(range(p)) - set(kept)))
    if aliased and not drop_aliased:
        raise _collinearity(null_space, n, names)
    root_n = np.sqrt(max(n, 1))
    transform = np.zeros((p, len(kept)))
    if kept:
        transform[kept] = (
            lapack.dtrtri(factor[:, kept] if aliased else factor)[0] * root_n / norms[kept, None]
        )
    inverse = factor * norms / root_n
    return Whitening(transform, inverse, aliased, null_space / norms[:, None], is_well_conditioned)


def _reveal_rank(X: np.ndarray, norms: np.ndarray) -> tuple[np.ndarray, list[int], np.ndarray]:
    """A QR factor of the unit-length columns, built left to right and skipping dependent ones."""
    p = X.shape[1]
    reduced, size = np.zeros((0, p)), max(8192, 8 * p)
    for start in range(0, len(X), size):
        reduced = np.asarray(np.linalg.qr(np.vstack([reduced, X[start : start + size] / norms]), mode="r"))
    basis, factor = np.zeros((len(reduced), p)), np.zeros((p, p))
    kept: list[int] = []
    relations = []
    for j, column in enumerate(reduced.T):
        rank = len(kept)
        for _ in range(2):
            overlap = basis[:, :rank].T @ column
            factor[:rank, j] += overlap
            column = column - basis[:, :rank] @ overlap
        length = np.linalg.norm(column)
        multiples = solve_triangular(factor[:rank, kept], factor[:rank, j]) if rank else np.zeros(0)
        if length > _ROUNDING * (1 + np.abs(multiples).sum()):
            basis[:, rank], factor[rank, j] = column / length, length
            kept.append(j)
        else:
            relation = np.zeros(p)
            relation[kept], relation[j] = np.where(np.abs(multiples) > 1e-10, -multiples, 0), 1.0
            relations.append(relation)
    return factor[: len(kept)], kept, np.reshape(relations, (-1, p)).T


def _collinearity(null_space: np.ndarray, n: int, names: Sequence[str] | None) -> CollinearityError:
    p = len(null_space)
    first = np.flatnonzero(null_space[:, 0]).tolist()
    if n < p:
        message = f"The model has {p} coefficients but only {n} usable rows. Use fewer terms."
    elif len(first) == 1:
        message = (
            f"{column_names(first, names)} is zero in all {n} rows used. Remove it, or merge that level."
        )
    else:
        message = (
            f"{column_names(first, names)} are exactly collinear in the {n} rows used, "
            "so their effects cannot be told apart. Remove one of them."
        )
    error = CollinearityError(message)
    error.columns = tuple(np.flatnonzero(null_space.any(axis=1)).tolist())
    return error


def spans(X: np.ndarray, Y: np.ndarray) -> bool:
    """Whether every column of `Y` is a combination of those of `X`, on the rows without NaN."""
    both = np.hstack([X, Y])
    both = both[~np.isnan(both).any(axis=1)]
    mine, theirs = np.hsplit(both / (np.linalg.norm(both, axis=0) + np.finfo(float).tiny), [X.shape[1]])
    return bool(np.linalg.norm(theirs - mine @ np.linalg.lstsq(mine, theirs, rcond=None)[0]) < 1e-6)
