"""Imputations stacked in one frame or side by side, as other software exchanges them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.completion import Cells, complete_frame
from smmissing.data.source import Source
from smmissing.errors import DataError, SizeLimitError

MOST_CELLS = 500_000_000
# As mice, Stata, SAS and SPSS name them.
_NUMBERS, _IDS = (".imp", "_mi_m", "_Imputation_", "Imputation_"), (".id", "_mi_id")
_BOOKKEEPING = (*_IDS, "_mi_miss")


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


def _find(source: Source, usual: Sequence[str]) -> str | None:
    return next((name for name in usual if name in source), None)


def read_long(
    long: Any, imputation: str | None, row: str | None
) -> tuple[pd.DataFrame, list[Cells], list[str]]:
    """Return the incomplete data, each imputation's cells, and notes."""
    source = Source(long)
    imputation, row = imputation or _find(source, _NUMBERS), row or _find(source, _IDS)
    if imputation is None:
        raise DataError(
            "No column has a usual name for the imputation's number. Name it through imputation=."
        )
    numbers = source.variable(imputation)
    if row is None:
        ids = pd.Series(numbers.values).groupby(numbers.values, dropna=False).cumcount().to_numpy()
    else:
        ids = pd.factorize(source.column(row))[0]
    if (unknown := numbers.missing | (ids < 0)).any():
        names = " or ".join(map(repr, filter(None, [imputation, row])))
        raise DataError(f"{names} is missing in {source.name_rows(unknown)}. Fill them in.")
    labels = (
        numbers.values if numbers.levels is None else _numbered(numbers.levels)[numbers.values.astype(int)]
    )
    distinct, blocks = np.unique(labels, return_inverse=True)
    size, unit = ids.max() + 1, "row" if row is None else f"value of {row!r}"
    if len(source) != size * len(distinct) or len(np.unique(blocks * size + ids)) != len(source):
        raise DataError(
            f"Each value of {imputation!r} must have each {unit} once, but there are "
            f"{len(source)} rows for {len(distinct)} data sets and {size} ids. "
            "From Stata, run 'mi convert flong' first."
        )
    has_original = distinct[0] == 0
    if len(distinct) == has_original:
        raise DataError(f"{imputation!r} is 0 in every row, so there are no imputations.")
    positions = np.lexsort((ids, blocks)).reshape(len(distinct), size)
    positions = positions[:, np.argsort(positions[0])]
    # An identifier that is more than a row number is kept, since it may be needed to merge.
    is_count = row is not None and set(source.column(row)) == set(range(1, size + 1))
    spent = (imputation, *_BOOKKEEPING, *[row] * is_count)
    frame = source.frame.drop(columns=[label for label in source.frame if label in spent])
    data, cells = frame.iloc[positions[0]].copy(), list[dict[Hashable, pd.Series]]()
    cells += [{} for _ in positions[has_original * 1 :]]
    note = "There was no imputation 0, so the cells that differ between data sets count as imputed."
    notes = [note] * (not has_original)
    for at, label in enumerate(frame.columns):
        column = frame.iloc[:, at]
        codes = _codes(column)[positions]
        differs = (codes != codes[0]).any(axis=0)
        if has_original and (changed := differs & (codes[0] >= 0)).any():
            raise DataError(
                f"Column {label!r} differs between the data sets in {changed.sum()} rows where "
                f"imputation 0 has a value. Check that row= identifies the rows, or drop the column."
            )
        if (
            uneven := (codes[int(has_original) :] < 0).any(axis=0)
            & (codes[int(has_original) :] >= 0).any(axis=0)
        ).any():
            notes.append(f"{label!r} is blank in only some of the data sets, in {uneven.sum()} rows.")
        rows = np.flatnonzero(differs)
        if len(rows):
            source.column(str(label))  # An imputed column needs a label of its own.
            data.isetitem(at, blanked := data.iloc[:, at].mask(differs))
            column = _able_to_hold(column, blanked)
            for each, block in zip(cells, positions[has_original * 1 :], strict=True):
                each[label] = column.iloc[block[rows]].set_axis(rows)
    return data, list(cells), notes


def _numbered(levels: Sequence[Any]) -> np.ndarray:
    """Number the labels of imputations. SPSS labels its 0 as "Original data"."""
    numbers = pd.to_numeric(pd.Series(levels, dtype=object).astype(str), errors="coerce").to_numpy(
        dtype=float
    )
    is_original = np.array([str(level).lower().startswith("original") for level in levels])
    others = np.nanmax(np.r_[numbers, 0]) + 1 + np.arange(len(levels))
    return np.where(is_original, 0, np.where(np.isnan(numbers), others, numbers))


def read_columns(data: Any, columns: Mapping[str, Sequence[str]]) -> tuple[pd.DataFrame, list[Cells]]:
    """Return the incomplete data and each imputation's cells, from a list of columns for each variable."""
    source = Source(data)
    if (
        not isinstance(columns, Mapping)
        or not columns
        or any(isinstance(each, str) for each in columns.values())
    ):
        raise TypeError("columns must be a dict of lists, such as {'math': ['pv1', 'pv2', 'pv3']}.")
    if len(set(counts := {name: len(each) for name, each in columns.items()}.values())) > 1 or not all(
        counts
    ):
        raise DataError(f"Every variable needs one column for each imputation, but they have {list(counts)}.")
    listed = [source.label(each) for copies in columns.values() for each in copies]
    if len(set(listed)) < len(listed):
        raise DataError(f"{max(listed, key=listed.count)!r} is listed twice. Give each column once.")
    frame, cells = (
        source.frame.drop(columns=listed),
        [dict[Hashable, pd.Series]() for _ in range(max(counts))],
    )
    for name, copies in columns.items():
        parts = [source.column(each) for each in [*copies, *[name] * (name in frame)]]
        stacked = pd.concat(parts, ignore_index=True)
        codes = _codes(stacked).reshape(len(parts), -1)
        observed = codes[-1] if name in frame else np.full(len(frame), -1)
        if (changed := (observed >= 0) & ((codes != observed) & (codes >= 0)).any(axis=0)).any():
            raise DataError(
                f"Column {name!r} is observed in {source.name_rows(changed)} where {list(copies)} have other "
                "values. Give the variable a name of its own."
            )
        if name not in frame:
            frame[name] = stacked.reindex(np.full(len(frame), -1)).array
        stacked = _able_to_hold(stacked, frame[name])
        rows = np.flatnonzero((observed < 0) & (codes >= 0).any(axis=0))
        for number, each in enumerate(cells if len(rows) else ()):
            each[name] = stacked.iloc[number * len(frame) + rows].set_axis(rows)
    return frame, list(cells)


def _able_to_hold(values: pd.Series, incomplete: pd.Series) -> pd.Series:
    """Whole numbers become floats if the column that they fill did, to hold its NaN."""
    return values.astype(float) if values.dtype.kind in "iu" and incomplete.dtype.kind == "f" else values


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
