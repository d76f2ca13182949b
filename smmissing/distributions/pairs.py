"""Outcomes of two columns, such as successes and trials, as the single number that a `Law` takes."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pandas as pd


class Pairs:
    """A code for each distinct pair of values, which is also a usable summary of that pair.

    Parameters
    ----------
    first, second : ndarray
        The pair in each row; NaN where it is missing.
    summary : ndarray
        A number that stands for it as a predictor, such as a proportion or a midpoint. Pairs that share one
        get codes that differ only in their last digits.

    Attributes
    ----------
    observed : ndarray
        Each row's code, or NaN.
    codes, first, second : ndarray
        The distinct codes in increasing order, with their pairs.
    """

    def __init__(self, first: np.ndarray, second: np.ndarray, summary: np.ndarray) -> None:
        seen = np.flatnonzero(~(np.isnan(first) | np.isnan(second)))

        def changes(values: np.ndarray) -> np.ndarray:
            ordered = values[order]
            return np.r_[True, ordered[1:] != ordered[:-1]]

        order = seen[np.argsort(summary[seen])]
        if ((is_new := changes(first) | changes(second)) & ~changes(summary)).any():
            order = seen[np.lexsort((second[seen], first[seen], summary[seen]))]
            is_new = changes(first) | changes(second)
        distinct = order[is_new]
        steps = 4 * np.spacing(np.abs(summary[seen]).max()) * np.arange(len(distinct))
        self.codes = np.maximum.accumulate(summary[distinct] - steps) + steps
        self.first, self.second = first[distinct], second[distinct]
        self.observed = np.full(len(first), np.nan)
        self.observed[order] = self.codes[np.cumsum(is_new) - 1]

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.codes)

    def positions(self, y: np.ndarray) -> np.ndarray:
        """Return each value's position among the codes, or -1. Hashing is far quicker than bisection."""
        return self._index.get_indexer(pd.Index(y))

    def locate(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the position of the next code from each value, and whether it is that value."""
        at = np.searchsorted(self.codes, y).clip(max=len(self.codes) - 1)
        return at, self.codes[at] == y
