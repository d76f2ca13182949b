"""Which columns of a frame an imputation without a formula can use."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.arguments import read_names
from smmissing.data.columns import Variable
from smmissing.data.source import Source
from smmissing.errors import DataError, SizeLimitError

#: Levels of a column that is taken unasked, and of one that is named.
MOST_AUTOMATIC_LEVELS, MOST_LEVELS = 100, 500
_FEWEST_IDS = 12
_IDS = "identifiers or free text"
_ID_NAME = r"(?i:(.*[ _.])?(id|seqn|index)([ _.].*)?)|.*[a-z](Id|ID)|Unnamed: \d+"
_TEMPORAL = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period", "interval")


def choose_columns(source: Source, columns: str | Iterable[str] | None) -> tuple[list[Variable], list[str]]:
    """Return the variables to impute and to predict from, and a note for each kind of column left out."""
    if columns is not None:
        variables = [source.variable(name) for name in read_names(source, columns, "columns")]
        for variable in variables:
            if len(variable.levels or ()) > MOST_LEVELS:
                raise SizeLimitError(
                    f"{variable.name!r} has {len(variable.levels or ()):,} levels; the limit is "
                    f"{MOST_LEVELS}. Merge levels, or leave it out of columns."
                )
        return variables, []
    variables, left_out = [], dict[str, list[str]]()
    repeated = set(source.frame.columns[source.frame.columns.duplicated()])
    for label in dict.fromkeys(source.frame.columns):
        reason = "shared by several columns" if label in repeated else _why_unusable(source, str(label))
        if reason:
            left_out.setdefault(reason, []).append(str(label))
        else:
            variables.append(source.variable(str(label)))
    notes = [
        f"Neither imputed nor used, being {reason}: {', '.join(names)}." for reason, names in left_out.items()
    ]
    ids = [name for name in left_out.get(_IDS, []) if re.fullmatch(_ID_NAME, name)]
    if clusters := [name for name in ids if source.column(name).dropna().duplicated().any()]:
        notes.append(
            f"{clusters[0]!r} repeats, but rows are imputed as if independent. For clustered data, give a "
            "formula and groups=, or reshape to one row for each subject."
        )
    return variables, notes


def _why_unusable(source: Source, name: str) -> str | None:
    column = source.column(name)
    kind = types.infer_dtype(column)
    if kind in _TEMPORAL or column.dtype.kind in "mM":
        return "dates or times (make them numbers to use them)"
    if kind in ("complex", "bytes") or not all(map(types.is_hashable, column.head(100))):
        return "neither numbers nor levels"
    if not types.is_numeric_dtype(column.dtype) and not isinstance(column.dtype, pd.CategoricalDtype):
        # Reading an identifier as a variable would be slow, and might warn of its spellings.
        seen = column.dropna()
        if (
            kind == "string"
            and len(seen) >= _FEWEST_IDS
            and seen.is_unique
            and seen.str.contains("[A-Za-z]{2}").mean() > 0.5
        ):
            return _IDS
    variable = source.variable(name)
    observed = variable.values[~variable.missing]
    if not len(observed):
        return "empty"
    if variable.levels is None:
        return _IDS if _is_numeric_id(name, variable, observed) else None
    if variable.misread and not re.fullmatch(_ID_NAME, name) and len(variable.levels) < len(source):
        raise DataError(
            variable.misread.split(" If these")[0] + " If these are categories, convert them with "
            f"data[{name!r}].astype('category'); or leave the column out through columns=."
        )
    if len(variable.levels) > max(len(observed) / 2, _FEWEST_IDS - 1):
        return _IDS
    if len(variable.levels) > MOST_AUTOMATIC_LEVELS and not variable.ordered:
        return f"categories with over {MOST_AUTOMATIC_LEVELS} levels (name them in columns= to use them)"
    return None


def _is_numeric_id(name: str, variable: Variable, observed: np.ndarray) -> bool:
    if len(observed) < _FEWEST_IDS or (observed % 1 != 0).any():
        return False
    if re.fullmatch(_ID_NAME, name) and not variable.missing.any():
        return len(np.unique(observed)) > 2
    return (
        not variable.missing.any() and np.ptp(observed) == len(observed) - 1 == len(np.unique(observed)) - 1
    )
