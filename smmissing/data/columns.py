"""One user column as a typed variable: float values, NaN where missing."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.errors import DataError, DataWarning, warn

_MISSING_WORDS = {".", "-", "?", "na", "n/a", "#n/a", "nan", "<na>", "null"}
_NUMBER_LIKE = r"\s*[-+<>$€£]?\s*(?:\d[\d.,' ]*|[.,]\d+)(?:[eE][-+]?\d+)?\s*%?\s*"
_SENTINELS = np.array(
    [
        sign * float(digits)
        for sign in (-1, 1)
        for n in range(2, 8)
        for digits in ("9" * n, "9" * (n - 1) + "8", "8" * n)
    ]
    + [-9.0, -8.0, -1.0]
)
# Up to this many whole numbers kept as text are plausibly the codes of a factor.
_MOST_TEXT_CODES = 10


@dataclass(frozen=True, eq=False)
class Variable:
    """A column's values as floats. For a categorical column they are positions in `levels`."""

    name: str
    values: np.ndarray
    levels: tuple[Any, ...] | None = None
    ordered: bool = False
    #: Why this text column looks like damaged numbers; an error unless it is used under ``C()``.
    misread: str | None = None

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values)

    @property
    def is_boolean(self) -> bool:
        return self.levels is not None and all(isinstance(level, bool) for level in self.levels)

    def take(self, rows: np.ndarray) -> Variable:
        return replace(self, values=self.values[rows])

    def decode(self, values: np.ndarray) -> Any:
        """Turn observed `values` back into what the user's column holds."""
        if self.levels is None:
            return values
        codes = values.astype(np.intp)
        if self.is_boolean:
            return np.array(self.levels)[codes]
        return pd.Categorical.from_codes(codes, pd.Index(self.levels, tupleize_cols=False), self.ordered)

    def require_well_read(self) -> None:
        if self.misread:
            raise DataError(self.misread)


def name_rows(index: pd.Index, mask: np.ndarray) -> str:
    """Count the rows in `mask` and give the first few labels, for an error message."""
    count = int(mask.sum())
    labels = ", ".join(str(label) for label in index[np.flatnonzero(mask)[:5]])
    return f"{count} row{'s' * (count != 1)} (index {labels}{', ...' * (count > 5)})"


def read_column(name: str, column: pd.Series) -> Variable:
    """Normalise any dtype to numbers or levels, refusing what cannot be either."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _from_levels(
            name, column.cat.codes.to_numpy(), list(column.cat.categories), column.cat.ordered
        )
    if types.is_bool_dtype(column.dtype):
        return _boolean(name, column)
    if types.is_numeric_dtype(column.dtype) and not types.is_complex_dtype(column.dtype):
        return _numeric(name, column.to_numpy(dtype=float, na_value=np.nan, copy=True), column.index)
    try:
        codes, uniques = pd.factorize(column)
    except TypeError as error:
        raise DataError(
            f"Column {name!r} holds lists or other containers. Keep one value per cell."
        ) from error
    return _from_objects(name, column, codes, list(uniques))


def _boolean(name: str, column: pd.Series) -> Variable:
    return Variable(name, column.to_numpy(dtype=float, na_value=np.nan, copy=True), (False, True))


def _numeric(name: str, values: np.ndarray, index: pd.Index) -> Variable:
    infinite = np.isinf(values)
    if infinite.any():
        raise DataError(
            f"Column {name!r} is infinite in {name_rows(index, infinite)}. Infinity is not a missing value: "
            "correct these cells, or set them to NaN."
        )
    _warn_of_sentinels(name, values)
    return Variable(name, values)


def _warn_of_sentinels(name: str, values: np.ndarray) -> None:
    """Warn when an extreme such as -999 repeats, far from every other value."""
    for extreme in (np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)):
        if extreme not in _SENTINELS:
            continue
        count = int((values == extreme).sum())
        codes = _SENTINELS[(np.abs(_SENTINELS) > 10) | (extreme == _SENTINELS)]
        others = values[~np.isnan(values) & ~np.isin(values, codes)]
        if count < 2 or len(others) < 2 or others.min() == others.max():
            continue
        gap = np.abs(others - extreme).min()
        impossible_sign = extreme < -10 and others.min() >= 0
        if gap > (1 if abs(extreme) > 10 else 3) * np.ptp(others) or impossible_sign:
            warn(
                f"Column {name!r} holds {extreme:.0f} in {count} rows, far outside its other values "
                f"({others.min():g} to {others.max():g}). It is used as a number. If it is a code for "
                f"missing, recode it first: data[{name!r}].replace({extreme:.0f}, np.nan).",
                DataWarning,
            )


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _spread(codes: np.ndarray, per_level: Any) -> np.ndarray:
    """Give each row its level's number; code -1 picks the appended NaN."""
    return np.append(np.asarray(per_level, dtype=float), np.nan)[codes]


def _from_objects(name: str, column: pd.Series, codes: np.ndarray, uniques: list[Any]) -> Variable:
    present = [value for value in uniques if not _is_blank(value)]
    kind = types.infer_dtype(present)
    if kind in ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period", "complex"):
        raise DataError(
            f"Column {name!r} holds {kind} values in {name_rows(column.index, codes >= 0)}. Make it a number "
            f"first, such as days since the start: (data[{name!r}] - data[{name!r}].min()).dt.days."
        )
    if kind == "boolean":
        truth = [np.nan if _is_blank(value) else value for value in uniques]
        return Variable(name, _spread(codes, truth), (False, True))
    text = pd.Series(uniques, dtype=object).map(str).astype(object)
    filled = np.array([not _is_blank(value) for value in uniques], dtype=bool)
    numbers = pd.to_numeric(text.str.strip(), errors="coerce").to_numpy(dtype=float)
    parsed = ~np.isnan(numbers)
    if kind != "string" and (parsed == filled).all():
        exact = [float(value) if ok else np.nan for value, ok in zip(uniques, filled, strict=True)]
        return _numeric(name, _spread(codes, exact), column.index)
    # Whole numbers kept as text may be codes; with a decimal point they are amounts.
    if (parsed == filled).all() and ((numbers[parsed] % 1 != 0).any() or text.str.contains(r"\.").any()):
        return _numeric(name, _spread(codes, numbers), column.index)

    order = sorted(range(len(uniques)), key=text.tolist().__getitem__)
    variable = _from_levels(name, np.append(np.argsort(order), -1)[codes], [uniques[i] for i in order], False)
    return replace(variable, misread=_misread(name, text, filled, parsed, codes, column.index))


def _misread(
    name: str, text: pd.Series, filled: np.ndarray, parsed: np.ndarray, codes: np.ndarray, index: pd.Index
) -> str | None:
    number_like = parsed | text.str.fullmatch(_NUMBER_LIKE).to_numpy(dtype=bool)
    words = filled & ~number_like & ~text.str.strip().str.lower().isin(_MISSING_WORDS).to_numpy()
    if number_like.sum() <= words.sum():
        return None
    culprits = filled & ~parsed
    remedy = f"If these are categories, write C({name}) in the formula."
    if not culprits.any():
        if parsed.sum() <= _MOST_TEXT_CODES:
            return None
        return (
            f"Column {name!r} holds numbers as text, such as {text[parsed].iloc[0]!r}, in "
            f"{name_rows(index, codes >= 0)}. Convert it with pd.to_numeric. {remedy}"
        )
    tokens = ", ".join(repr(token) for token in text[culprits][:3])
    rows = name_rows(index, np.append(culprits, False)[codes])
    return (
        f"Column {name!r} looks numeric but was read as text, because of {tokens} in {rows}. Read the file "
        f"again with na_values=, decimal=',' or thousands=, or correct these cells. {remedy}"
    )


def _from_levels(name: str, codes: np.ndarray, levels: list[Any], ordered: bool) -> Variable:
    """Drop blank and unused levels, which would otherwise become empty columns or the reference."""
    used = np.bincount(codes[codes >= 0], minlength=len(levels)) > 0
    keep = used & np.array([not _is_blank(level) for level in levels], dtype=bool)
    kept = [level for level, wanted in zip(levels, keep, strict=True) if wanted]
    kept = [level.item() if isinstance(level, np.generic) else level for level in kept]
    _warn_of_suspect_levels(name, [level for level in kept if isinstance(level, str)])
    return Variable(name, _spread(codes, np.where(keep, np.cumsum(keep) - 1, np.nan)), tuple(kept), ordered)


def _warn_of_suspect_levels(name: str, levels: list[str]) -> None:
    spellings: dict[str, list[str]] = {}
    for level in levels:
        printable = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", level)))
        spellings.setdefault(re.sub(r"(?<=[^\W\d])\.$", "", printable.strip()).casefold(), []).append(level)
    if twins := [group for group in spellings.values() if len(group) > 1]:
        warn(
            f"Column {name!r} has levels that differ only by case, outer spaces, a final stop or encoding: "
            f"{'; '.join(map(ascii, twins[:5]))}. They are kept apart. To merge them, use "
            f"data[{name!r}].str.normalize('NFKC').str.strip(' .').str.lower().",
            DataWarning,
        )
    codes = [group[0] for key, group in spellings.items() if key in _MISSING_WORDS - {"-"}]
    # Among numbers the same token gives an error instead, which says more.
    if codes and not any(re.fullmatch(_NUMBER_LIKE, level) for level in levels):
        warn(
            f"Column {name!r} has the level {codes[0]!r}, which is used as a category. If it means missing, "
            f"recode it first: data[{name!r}].replace({codes[0]!r}, None).",
            DataWarning,
        )
