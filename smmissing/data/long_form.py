"""Imputations stacked in one frame, as other software exchanges them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.completion import Cells, complete_frame
from smmissing.data.source import Source
from smmissing.errors import DataError, SizeLimitError

MOST_CELLS = 500_000_000


def write_long(
    data: pd.DataFrame, cells: Sequence[Cells], imputation: str, row: str, original: bool
) -> pd.DataFrame:
    """Stack the completed data sets, after the incomplete one if `original`."""
    for name, argument in ((imputation, "imputation"), (row, "row")):
        if name in data.columns or imputation == row:
            raise DataError(f"A column is already called {name!r}. Give another name through {argument}=.")
    if data.size * len(cells) > MOST_CELLS:
        raise SizeLimitError(
            f"The long form would have {data.size * len(cells):,} cells; the limit is {MOST_CELLS:,}. "
            "Loop over the imputations, and write each to a file."
        )
    frames = [complete_frame(data, each) for each in cells]
    if original:
        # Blank text counts as missing here, but would not in other software.
        blanks = {
            label: imputed.reindex(np.full(len(imputed), -1)).set_axis(imputed.index)
            for label, imputed in cells[0].items()
        }
        frames.insert(0, complete_frame(data, blanks))
    long = pd.concat(frames)
    long.insert(0, row, np.tile(np.arange(1, len(data) + 1), len(frames)))
    long.insert(0, imputation, np.repeat(np.arange(not original, len(cells) + 1), len(data)))
    return long


def read_long(long: Any, imputation: str, row: str) -> tuple[pd.DataFrame, list[Cells], list[str]]:
    """Return the incomplete data, each imputation's cells, and notes."""
    source = Source(long)
    numbers = source.variable(imputation)
    ids, _ = pd.factorize(source.column(row))
    if (unknown := numbers.missing | (ids < 0)).any():
        raise DataError(f"{imputation!r} or {row!r} is missing in {source.name_rows(unknown)}. Fill them in.")
    labels = (
        numbers.values if numbers.levels is None else pd.to_numeric(source.column(imputation).astype(str))
    )
    distinct, blocks = np.unique(labels, return_inverse=True)
    size = ids.max() + 1
    if len(source) != size * len(distinct) or len(np.unique(blocks * size + ids)) != len(source):
        raise DataError(
            f"Each value of {imputation!r} must have each value of {row!r} once, but there are "
            f"{len(source)} rows for {len(distinct)} data sets and {size} ids. "
            "From Stata, run 'mi convert flong' first."
        )
    has_original = distinct[0] == 0
    if len(distinct) == has_original:
        raise DataError(f"{imputation!r} is 0 in every row, so there are no imputations.")
    positions = np.lexsort((ids, blocks)).reshape(len(distinct), size)
    positions = positions[:, np.argsort(positions[0])]
    frame = source.frame.drop(columns=[imputation, row])
    data, cells = frame.iloc[positions[0]].copy(), list[dict[Hashable, pd.Series]]()
    cells += [{} for _ in positions[has_original * 1 :]]
    for at, label in enumerate(frame.columns):
        column = frame.iloc[:, at]
        codes = _codes(column)[positions]
        differs = (codes != codes[0]).any(axis=0)
        if has_original and (changed := differs & (codes[0] >= 0)).any():
            raise DataError(
                f"Column {label!r} differs between the data sets in {changed.sum()} rows where "
                f"imputation 0 has a value. Check that {row!r} identifies the rows, or drop the column."
            )
        rows = np.flatnonzero(differs)
        if len(rows):
            source.column(str(label))  # An imputed column needs a label of its own.
            for each, block in zip(cells, positions[has_original * 1 :], strict=True):
                each[label] = column.iloc[block[rows]].set_axis(rows)
            data.isetitem(at, data.iloc[:, at].mask(differs))
    note = "There was no imputation 0, so the cells that differ between data sets count as imputed."
    return data, list(cells), [note] * (not has_original)


def _codes(column: pd.Series) -> np.ndarray:
    """Number a column's distinct values, with -1 for missing or blank ones."""
    try:
        codes, values = pd.factorize(column)
    except TypeError:
        codes, values = pd.factorize(column.map(repr))
    if values.dtype.kind in "iufb":
        return codes
    blank = [isinstance(value, str) and not value.strip() for value in values]
    return np.where(np.array([*blank, True])[codes], -1, codes)
