"""Changing some cells of a column, with as little change to its type as they allow."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.columns import tidy_label, without_stata_codes


def blanked(column: pd.Series, rows: np.ndarray) -> pd.Series:
    """Return `column` without the values of the marked rows."""
    if not rows.any():
        return column
    return (column.astype("boolean") if column.dtype == bool else column).mask(rows)


def filled(column: pd.Series, rows: np.ndarray, value: Any) -> pd.Series:
    """Return `column` with `value` in the marked rows. A new category comes first."""
    if not rows.any():
        return column
    if isinstance(column.dtype, pd.CategoricalDtype):
        known = {tidy_label(label): label for label in column.cat.categories}
        return column.cat.set_categories([*[value] * (value not in known), *known.values()]).mask(
            rows, known.get(value, value)
        )
    cells = column.to_numpy(dtype=object, copy=True)
    cells[rows] = value
    result = pd.Series(cells, column.index, dtype=object)
    if types.is_string_dtype(column.dtype) and not isinstance(value, str):
        return result
    if isinstance(value, str) or not types.is_integer_dtype(column.dtype) or np.all(np.mod(value, 1) == 0):
        return (
            result
            if isinstance(value, str) and types.is_numeric_dtype(column.dtype)
            else result.astype(column.dtype)
        )
    return result.astype("Float64")


def without_codes(column: pd.Series, codes: Sequence[Any]) -> pd.Series:
    """Blank the `codes`. If they were all that made text or categories of numbers, return the numbers."""
    positions, cells = pd.factorize(without_stata_codes(column))
    labels = pd.Series([tidy_label(cell) for cell in cells], dtype=object)
    numbers = pd.to_numeric(labels, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    is_code = labels.isin([tidy_label(code) for code in codes]).to_numpy(dtype=bool, copy=True)
    for code in codes:
        if isinstance(code, Real):
            # A file may hold the code as text, or in single precision.
            is_code |= (numbers == float(code)) | (numbers == float(np.float32(float(code))))
    is_word = np.isnan(numbers) & (labels != "").to_numpy()
    if (is_code & is_word).any() and not (is_word & ~is_code).any():
        return pd.Series(np.append(np.where(is_code, np.nan, numbers), np.nan)[positions], column.index)
    return blanked(column, np.append(is_code, False)[positions])


def as_polars(original: Any, frame: pd.DataFrame, labels: Iterable[Hashable]) -> Any:
    """Return the polars frame `original` with some columns from `frame`, in their old types if possible."""
    import polars

    columns = []
    for label in labels:
        column: Any = polars.from_pandas(frame[label])
        dtype = original.schema.get(label, column.dtype)
        if not column.dtype.is_numeric() and column.dtype != polars.Boolean:
            column = column.cast(polars.String)
        cast = (
            column
            if column.dtype.is_numeric() and not dtype.is_numeric()
            else column.cast(dtype, strict=False)
        )
        is_lossy = cast.null_count() > column.null_count() or (
            dtype.is_integer() and not cast.eq_missing(column).all()
        )
        columns.append(column if is_lossy else cast)
    return original.with_columns(columns)
