"""Designs with many indicator columns, and the matrices derived from them, without multiplying them out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from smmissing.numerics.lazy import StandIn

# A product with no more columns than this is cheaper to hold as an array.
_THIN = 16


@dataclass(frozen=True, eq=False)
class SparseProduct(StandIn):
    """A stand-in for the array ``S @ transform``, where most entries of ``S`` are zero.

    Matrix products, sums, and the scaling or choice of rows cost time in proportion to the entries that are
    stored.

    Attributes
    ----------
    dense, at : ndarray
        The full columns of ``S``, with shape (columns, rows), and their positions in it.
    values, positions : ndarray
        Each row's other entries and their columns, both with shape (entries, rows).
    width : int
        The number of columns of ``S``.
    transform : ndarray or None
        None stands for the identity.
    """

    dense: np.ndarray
    at: np.ndarray
    values: np.ndarray
    positions: np.ndarray
    width: int
    transform: np.ndarray | None = None

    @classmethod
    def of_entries(cls, values: np.ndarray, positions: np.ndarray, width: int) -> SparseProduct:
        return cls(values[:0], np.zeros(0, dtype=int), values, positions, width)

    @classmethod
    def of_columns(cls, columns: np.ndarray) -> SparseProduct:
        none = columns[:0]
        return cls(columns, np.arange(len(columns)), none, none.astype(int), len(columns))

    def __len__(self) -> int:
        return self.dense.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width if self.transform is None else self.transform.shape[1]

    @cached_property
    def _entries(self) -> Any:
        from scipy.sparse import csr_array

        starts = len(self.values) * np.arange(len(self) + 1)
        return csr_array((self.values.T.ravel(), self.positions.T.ravel(), starts), (len(self), self.width))

    @property
    def _matrix(self) -> np.ndarray:
        return np.eye(self.width) if self.transform is None else self.transform

    def _lift(self, right: np.ndarray) -> np.ndarray:
        return right if self.transform is None else self.transform @ right

    def _lower(self, left: np.ndarray) -> np.ndarray:
        return left if self.transform is None else left @ self.transform

    def _times(self, right: np.ndarray) -> np.ndarray:
        """``S @ right``."""
        product = self._entries @ right
        product += self.dense.T @ right[self.at]
        return product

    def _after(self, left: np.ndarray) -> np.ndarray:
        """``left @ S``."""
        product = (self._entries.T @ left.T).T
        product[..., self.at] += left @ self.dense.T
        return product

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._times(self._matrix)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], int):
            return (self @ np.eye(1, self.shape[1], key[1] % self.shape[1])[0])[key[0]]
        if not (isinstance(key, slice) or (isinstance(key, np.ndarray) and key.ndim == 1)):
            return np.asarray(self)[key]
        return replace(
            self, dense=self.dense[:, key], values=self.values[:, key], positions=self.positions[:, key]
        )

    def _shortcut(self, ufunc: np.ufunc, first: Any, second: Any) -> Any:
        if ufunc is np.matmul and first is self:
            right = self._lift(np.asarray(second))
            is_thin = right.ndim == 1 or right.shape[1] <= _THIN
            return self._times(right) if is_thin else replace(self, transform=right)
        if ufunc is np.matmul:
            return self._lower(self._after(np.asarray(first)))
        if ufunc in (np.multiply, np.divide) and first is self and np.shape(second) == (len(self), 1):
            return replace(self, dense=ufunc(self.dense, second.T), values=ufunc(self.values, second.T))
        if ufunc is np.add and isinstance(first, SparseProduct) and isinstance(second, SparseProduct):
            return replace(
                side_by_side([first, second]), transform=np.vstack([first._matrix, second._matrix])
            )
        return None

    def gram(self, weights: np.ndarray | None, other: SparseProduct) -> np.ndarray:
        """``self.T @ diag(weights) @ other``."""
        own = self if weights is None else self * weights[:, None]
        products = (own._entries.T @ other._entries).toarray()
        products[:, other.at] += own._entries.T @ other.dense.T
        products[own.at] += other._after(own.dense)
        return own._lower(other._lower(products).T).T

    def quadratic_forms(self, matrix: np.ndarray) -> np.ndarray:
        """``row @ matrix @ row`` for each row."""
        inner = self._lift(self._lift(matrix).T)
        inner = inner + inner.T
        pulled = self.dense.T @ inner[np.ix_(self.at, self.at)] / 2 + self._entries @ inner[:, self.at]
        forms = np.einsum("ij,ji->i", pulled, self.dense)
        for values, positions in zip(self.values, self.positions, strict=True):
            forms += values * np.einsum("ji,ji->i", inner[positions, self.positions], self.values) / 2
        return forms


def side_by_side(parts: Sequence[SparseProduct]) -> SparseProduct:
    """Join the sparse factors of `parts`, which have the same rows."""
    starts = np.cumsum([0, *(part.width for part in parts)])
    return SparseProduct(
        np.concatenate([part.dense for part in parts]),
        np.concatenate([part.at + start for part, start in zip(parts, starts, strict=False)]),
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.positions + start for part, start in zip(parts, starts, strict=False)]),
        int(starts[-1]),
    )


def spread_rows(matrix: Any, rows: np.ndarray | slice, size: int) -> Any:
    """Return `size` rows, which are those of `matrix` at `rows` and zero elsewhere."""

    def spread(columns: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(columns), size), dtype=columns.dtype)
        for target, column in zip(whole, columns, strict=True):
            target[rows] = column
        return whole

    if not isinstance(matrix, SparseProduct):
        return spread(matrix.T).T
    return replace(
        matrix, dense=spread(matrix.dense), values=spread(matrix.values), positions=spread(matrix.positions)
    )
