"""Which columns of a frame an imputation without a formula can use."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.arguments import read_names
from smmissing.data.columns import MISSING_WORDS, Variable
from smmissing.data.source import Source
from smmissing.errors import DataError, SizeLimitError

#: Levels of a column that is taken unasked, and of one that is named.
MOST_AUTOMATIC_LEVELS, MOST_LEVELS = 100, 500
_FEWEST_IDS = 12
_IDS = "identifiers or free text"
_ID_NAME = r"(?i:(.*[ _.])?(id|seqn|index|rownames)([ _.].*)?)|.*[a-z](Id|ID)|Unnamed: \d+"
_TEMPORAL = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period", "interval")


def choose_columns(
    source: Source, columns: str | Iterable[str] | None, needed: Iterable[str] = (), groups: Any = None
) -> tuple[list[Variable], list[str]]:
    """Return the variables to impute and to predict from, and a note for each kind of column left out.

    They include those `needed` and whatever their rules read, but not the column that names the `groups`.
    """
    if columns is None:
        names, notes = _usable(source, groups)
    else:
        listed = [columns] if isinstance(columns, str) else list(columns)
        read_names(source, [name for name in listed if not _is_ruled(source, name)], "columns")
        names, notes = [source.variable(name).name for name in listed], []
    names = [*(name for name in names if not (isinstance(groups, str) and name == groups)), *needed]
    names += [each for name in names if name in source.recipes for each in source.recipes[name].inputs]
    variables = [source.variable(name) for name in dict.fromkeys(names)]
    for variable in variables:
        if len(variable.levels or ()) > MOST_LEVELS and not variable.ordered:
            raise SizeLimitError(
                f"{variable.name!r} has {len(variable.levels or ()):,} levels; the limit is {MOST_LEVELS}. "
                "Merge levels, leave it out of columns, or pass it as groups=."
            )
    return variables, notes


def _is_ruled(source: Source, name: str) -> bool:
    """Whether rules say what the column is, so that it may even be empty."""
    return name in source.rules and (name in source.recipes or source.variable(name).limits is not None)


def _usable(source: Source, groups: Any) -> tuple[list[str], list[str]]:
    names, left_out = [], dict[str, list[str]]()
    spent = {*source.limit_columns, *source.evidence, *[groups] * isinstance(groups, str)}
    repeated = set(source.frame.columns[source.frame.columns.duplicated()])
    for label in dict.fromkeys(source.frame.columns):
        if str(label) in spent:
            continue
        reason = "shared by several columns" if label in repeated else _why_unusable(source, str(label))
        if reason:
            left_out.setdefault(reason, []).append(str(label))
        else:
            names.append(str(label))
    notes = [
        f"Neither imputed nor used, being {reason}: {', '.join(own)}." for reason, own in left_out.items()
    ]
    ids = [name for name in left_out.get(_IDS, []) if re.fullmatch(_ID_NAME, name) and groups is None]
    if clusters := [name for name in ids if source.column(name).dropna().duplicated().any()]:
        notes.append(
            f"{clusters[0]!r} repeats, but rows are imputed as if independent. For clustered data, give "
            f"groups={clusters[0]!r}, or reshape to one row for each subject."
        )
    return names, notes


def _why_unusable(source: Source, name: str) -> str | None:
    if _is_ruled(source, name):
        return None
    column = source.column(name)
    kind = types.infer_dtype(column)
    if kind in _TEMPORAL or column.dtype.kind in "mM":
        return "dates or times (make them numbers to use them)"
    if kind in ("complex",) or not all(map(types.is_hashable, column.head(100))):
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
    if variable.misread and not (re.fullmatch(_ID_NAME, name) or _is_factor(variable, len(source))):
        raise DataError(
            variable.misread.split(" If these")[0] + " If these are categories, convert them with "
            f"data[{name!r}].astype('category'); or leave the column out through columns=."
        )
    if len(variable.levels) > max(len(observed) / 2, _FEWEST_IDS - 1):
        return _IDS
    if len(variable.levels) > MOST_AUTOMATIC_LEVELS and not variable.ordered:
        return f"categories with over {MOST_AUTOMATIC_LEVELS} levels (name them in columns= to use them)"
    return None


def _is_factor(variable: Variable, size: int) -> bool:
    """Whether a column that looks damaged loses nothing as categories: 4, 6, 8 cylinders or "rotary"."""
    labels = pd.Series(variable.levels, dtype=object).astype(str)
    has_numbers = pd.to_numeric(labels, errors="coerce").notna().any()
    has_code = labels.str.strip().str.lower().isin(MISSING_WORDS).any()
    return len(labels) == size or (len(labels) < _FEWEST_IDS and has_numbers and not has_code)


def _is_numeric_id(name: str, variable: Variable, observed: np.ndarray) -> bool:
    """Only the name can tell: consecutive numbers may be years, and a needless predictor is harmless."""
    is_whole = len(observed) >= _FEWEST_IDS and not variable.missing.any() and (observed % 1 == 0).all()
    return bool(is_whole and re.fullmatch(_ID_NAME, name) and len(np.unique(observed)) > 2)


def outcome_columns(formula: str | None, source: Source) -> tuple[str, ...]:
    """Return the columns that a formula's left-hand side names, without reading their values."""
    left, tilde, _ = (formula or "").partition("~")
    words = re.findall(r"""Q\(\s*["'](.+?)["']\s*\)|([^\W\d]\w*)(?![\w(])""", left if tilde else "")
    return tuple(str(source.label(quoted or bare)) for quoted, bare in words if (quoted or bare) in source)
