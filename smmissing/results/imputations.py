"""Completed data sets, stored as their imputed cells alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.completion import complete_frame
from smmissing.data.source import Source


class Imputations(Sequence[pd.DataFrame]):
    """A sequence of independent completed frames, each made when it is asked for.

    Parameters
    ----------
    source : Source
    m : int
    cells : callable
        Gives, for one imputation's number, each variable's values in the rows where it is missing.
    """

    def __init__(self, source: Source, m: int, cells: Callable[[int], Mapping[str, np.ndarray]]) -> None:
        self._source, self._m, self._cells = source, m, cells

    def __len__(self) -> int:
        return self._m

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return [self[k] for k in range(self._m)[which]]
        return complete_frame(self._source, self._cells(range(self._m)[which]))
