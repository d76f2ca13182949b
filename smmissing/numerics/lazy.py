"""Matrices of row scores that are computed a few rows at a time, so that large data need no room for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

#: Blocks of this many values stay in the processor's cache.
BLOCK = 1 << 16


def runs(n_rows: int, width: int) -> list[slice]:
    """Cut rows into blocks. Those of a wide matrix stay long enough to repay its square products."""
    size = max(BLOCK // max(width, 1), 1024, 8 * width)
    return [slice(start, start + size) for start in range(0, n_rows, size)]


class StandIn(NDArrayOperatorsMixin):
    """A read-only matrix that makes its array for any operation for which it has no quicker way."""

    ndim = 2

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if options.get("out", [None])[0] is self:
            del options["out"]  # An operation in place gives a new object, as it does for a number.
        is_plain = method == "__call__" and not options and len(inputs) == 2
        if is_plain and (result := self._shortcut(ufunc, *inputs)) is not None:
            return result
        arrays = (np.asarray(each) if isinstance(each, StandIn) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def _shortcut(self, ufunc: np.ufunc, first: Any, second: Any) -> Any:
        """Return the result of an operation on this matrix, or None if it needs the array."""
        return None


@dataclass(frozen=True, eq=False)
class LazyRows(StandIn):
    """A matrix whose rows `compute` gives for a slice, or for any other index that is asked of it."""

    compute: Callable[[Any], np.ndarray]
    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        whole = np.empty(self.shape, order="F")
        for rows in runs(*self.shape):
            whole[rows] = self.compute(rows)
        return whole

    def __getitem__(self, key: Any) -> np.ndarray:
        return np.asarray(self)[key] if isinstance(key, tuple | int) else self.compute(key)


def scaled_rows(X: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return a stand-in for ``X * factors[:, None]``."""
    if isinstance(X, StandIn) and not isinstance(X, LazyRows):
        return X * factors[:, None]
    return cast("np.ndarray", LazyRows(lambda rows: X[rows] * factors[rows, None], (len(X), X.shape[1])))
