"""One user column as a typed variable: float values, NaN where missing."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.io.stata import StataMissingValue

from smmissing.data.limits import Limits
from smmissing.errors import DataError

MISSING_WORDS = {".", "-", "?", "na", "n/a", "#n/a", "nan", "<na>", "null"}
_NUMBER_LIKE = r"\s*[-+<>$€£]?\s*(?:\d[\d.,' ]*|[.,]\d+)(?:[eE][-+]?\d+)?\s*%?\s*"
# A class of whole numbers, such as "3+", ">=4", "1-2" or "5 or more".
_CLASS_LABEL = r"[<>≤≥]=? ?\d+|\d+ ?\+|\d+ ?(?:-|to) ?\d+|\d+ (?:or|and) [a-z]+|[A-Za-z ]+ than \d+"
# pandas reads the zero of a SAS transport file as this number.
_SAS_ZERO = 2.0**-260
# Up to this many whole numbers kept as text are plausibly the codes of a factor.
_MOST_TEXT_CODES = 10


@dataclass(frozen=True, eq=False)
class Variable:
    """A column's values as floats. For a categorical column they are positions in `levels`.

    Attributes
    ----------
    misread : str or None
        Why this column looks damaged; an error unless it is used under ``C()``.
    labels : tuple or None
        Each level as the user's column spells it, if that differs.
    is_text : bool
        Whether the levels were plain values, and not the categories of a pandas column.
    skipped : ndarray or None
        Marks the rows in which the value is known not to exist. They are not missing.
    stays_blank : bool
        Whether those rows are blank for the user. They then hold a typical value here.
    bounds : tuple
        The least and the greatest possible value, as stated by the user.
    limits : Limits or None
        What is known of each missing value.
    """

    name: str
    values: np.ndarray
    levels: tuple[Any, ...] | None = None
    ordered: bool = False
    misread: str | None = None
    labels: tuple[Any, ...] | None = None
    is_text: bool = False
    skipped: np.ndarray | None = None
    stays_blank: bool = False
    bounds: tuple[float | None, float | None] = (None, None)
    limits: Limits | None = None

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values)

    @property
    def is_boolean(self) -> bool:
        return self.levels is not None and all(isinstance(level, bool) for level in self.levels)

    @property
    def answered(self) -> np.ndarray:
        """Marks the rows in which the value exists and is observed."""
        return ~self.missing if self.skipped is None else ~(self.missing | self.skipped)

    @property
    def blank(self) -> np.ndarray:
        """Marks the rows in which the value does not exist, and nothing stands for it."""
        return (
            self.skipped
            if self.stays_blank and self.skipped is not None
            else np.zeros(len(self.values), bool)
        )

    @property
    def provisional(self) -> np.ndarray:
        """The values, with an arbitrary one from its bracket in each row that has only that."""
        if self.limits is None:
            return self.values
        return np.where(self.limits.bracketed & self.missing, self.limits.start, self.values)

    @property
    def censored(self) -> np.ndarray:
        """Marks the rows whose bracket lies where no exact values were observed."""
        if self.limits is None:
            return np.zeros(len(self.values), dtype=bool)
        return self.limits.beyond(self.values[self.answered]) & self.missing

    @property
    def examples(self) -> np.ndarray:
        """The values that exist and are observed, with an arbitrary one from each bracket."""
        values = self.provisional if self.skipped is None else self.provisional[~self.skipped]
        return values[~np.isnan(values)]

    @property
    def is_empty(self) -> bool:
        """Whether no row has a value, or even a bracket."""
        return bool(np.isnan(self.provisional).all())

    def take(self, rows: np.ndarray) -> Variable:
        skipped = None if self.skipped is None else self.skipped[rows]
        limits = None if self.limits is None else self.limits.take(rows)
        return replace(self, values=self.values[rows], skipped=skipped, limits=limits)

    @cached_property
    def emptied(self) -> Variable:
        """The same coding, without rows."""
        return self.take(np.empty(0, dtype=np.intp))

    def decode(self, values: np.ndarray) -> Any:
        """Turn observed `values` back into what the user's column holds."""
        if self.levels is None:
            return values
        codes = values.astype(np.intp)
        if self.is_boolean:
            return np.array(self.levels)[codes]
        return pd.Categorical.from_codes(codes, dtype=self._dtype)

    @cached_property
    def _dtype(self) -> pd.CategoricalDtype:
        return pd.CategoricalDtype(pd.Index(self.levels, tupleize_cols=False), self.ordered)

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
    if isinstance(column.dtype, pd.ArrowDtype) and getattr(column.dtype.pyarrow_dtype, "ordered", False):
        column = column.array.__arrow_array__().to_pandas().set_axis(column.index)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _from_categories(name, column)
    if types.is_bool_dtype(column.dtype):
        return _boolean(name, column)
    if types.is_numeric_dtype(column.dtype) and not types.is_complex_dtype(column.dtype):
        return _numeric(name, column.to_numpy(dtype=float, na_value=np.nan, copy=True), column.index)
    try:
        codes, uniques = pd.factorize(without_stata_codes(column))
    except TypeError as error:
        raise DataError(
            f"Column {name!r} holds lists or other containers. Keep one value per cell."
        ) from error
    return _from_objects(name, column, codes, list(uniques))


def without_stata_codes(column: pd.Series) -> pd.Series:
    """Blank the cells that ``read_stata(convert_missing=True)`` gives for ``.`` and ``.a`` to ``.z``."""
    if types.is_object_dtype(column.dtype) and types.infer_dtype(column).startswith(("mixed", "unknown")):
        return column.mask(np.array([isinstance(cell, StataMissingValue) for cell in column], dtype=bool))
    return column


def tidy_label(label: Any) -> Any:
    """Return a label without what no reader sees: its encoding, outer spaces and Unicode form."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, bytes):
        label = label.decode("utf-8", "backslashreplace")
    if not isinstance(label, str):
        return label
    visible = label.replace("\xa0", " ").replace("\ufeff", "").replace("\u200b", "")
    return unicodedata.normalize("NFC", visible).strip()


def _boolean(name: str, column: pd.Series) -> Variable:
    return Variable(name, column.to_numpy(dtype=float, na_value=np.nan, copy=True), (False, True))


def _numeric(name: str, values: np.ndarray, index: pd.Index) -> Variable:
    infinite = np.isinf(values)
    if infinite.any():
        raise DataError(
            f"Column {name!r} is infinite in {name_rows(index, infinite)}. Infinity is not a missing value: "
            "correct these cells, or set them to NaN."
        )
    values[values == _SAS_ZERO] = 0.0
    return Variable(name, values)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value


def _spread(codes: np.ndarray, per_level: Any) -> np.ndarray:
    """Give each row its level's number; code -1 picks the appended NaN."""
    return np.append(np.asarray(per_level, dtype=float), np.nan)[codes]


def _from_objects(name: str, column: pd.Series, codes: np.ndarray, cells: list[Any]) -> Variable:
    uniques = [tidy_label(cell) for cell in cells]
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
    variable = _from_levels(name, np.append(np.argsort(order), -1)[codes], [cells[i] for i in order], False)
    spelt = text.mask([isinstance(cell, str) for cell in cells], pd.Series(cells, dtype=object))
    misread = _misread(name, spelt, filled, parsed, codes, column.index)
    return replace(variable, misread=misread or variable.misread, is_text=True)


def _from_categories(name: str, column: pd.Series) -> Variable:
    variable = _from_levels(
        name, column.cat.codes.to_numpy(), list(column.cat.categories), column.cat.ordered
    )
    levels = variable.levels or ()
    words = [code for code, level in enumerate(levels) if isinstance(level, str)]
    # The readers of Stata and SPSS files make a category of any number that has a labelled value.
    if 0 < len(words) < len(levels) - max(_MOST_TEXT_CODES, len(words)):
        shown = ", ".join(repr(levels[code]) for code in words[:5])
        misread = (
            f"Column {name!r} holds numbers, but was read as {len(levels)} categories because of the label "
            f"{shown} in {name_rows(column.index, np.isin(variable.values, words))}. If that means missing, "
            f"pass rules={{{name!r}: smm.missing_codes({shown})}}. Otherwise read the file again with "
            f"convert_categoricals=False. If these are categories, write C({name}) in the formula."
        )
        return replace(variable, misread=misread)
    return variable


def _misread(
    name: str, text: pd.Series, filled: np.ndarray, parsed: np.ndarray, codes: np.ndarray, index: pd.Index
) -> str | None:
    number_like = parsed | text.str.fullmatch(_NUMBER_LIKE).to_numpy(dtype=bool)
    words = filled & ~number_like & ~text.str.strip().str.lower().isin(MISSING_WORDS).to_numpy()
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
    is_few = parsed.sum() <= _MOST_TEXT_CODES and not (pd.to_numeric(text[parsed]) % 1).any()
    if is_few and text[culprits].str.strip().str.fullmatch(_CLASS_LABEL).all():
        return None
    tokens = ", ".join(repr(token) for token in text[culprits][:3])
    rows = name_rows(index, np.append(culprits, False)[codes])
    if text[culprits].str.contains(r"\d").any():
        advice = "Read the file again with decimal=',' or thousands=, or correct these cells."
    else:
        codes_shown = ", ".join(repr(token.strip()) for token in text[culprits][:10])
        advice = f"If that means missing, pass rules={{{name!r}: smm.missing_codes({codes_shown})}}."
    fault = f"Column {name!r} looks numeric but was read as text, because of {tokens} in {rows}."
    return f"{fault} {advice} {remedy}"


def _from_levels(name: str, codes: np.ndarray, cells: list[Any], ordered: bool) -> Variable:
    """Merge levels that look the same, and drop blank and unused ones, which would become empty columns."""
    counts, tidy = np.bincount(codes[codes >= 0], minlength=len(cells)), [tidy_label(cell) for cell in cells]
    spellings: dict[Any, list[int]] = {}
    for code, level in enumerate(tidy):
        if counts[code] and not _is_blank(level):
            spellings.setdefault(level, []).append(code)
    positions = np.full(len(cells), np.nan)
    for position, same in enumerate(spellings.values()):
        positions[same] = position
    labels = tuple(cells[max(same, key=counts.__getitem__)] for same in spellings.values())
    levels, sizes = tuple(spellings), [int(counts[same].sum()) for same in spellings.values()]
    misread = _stray_level(name, dict(zip(levels, sizes, strict=True)))
    return Variable(
        name, _spread(codes, positions), levels, ordered, misread, None if labels == levels else labels
    )


def _stray_level(name: str, sizes: dict[Any, int]) -> str | None:
    """Describe two levels that differ only by case, a final stop, or the width or style of a character.

    Case is meant in short codes such as the genotypes AA, Aa and aa, unless one level alone breaks the style.
    """
    groups: dict[str, list[str]] = {}
    for level in sizes:
        if isinstance(level, str):
            plain = unicodedata.normalize("NFKC", level)
            groups.setdefault(re.sub(r"(?<=[^\W\d])\.$", "", plain).casefold(), []).append(level)
    twins = {
        key: group
        for key, group in groups.items()
        if len(group) > 1 and max(map(sizes.__getitem__, group)) >= 5
    }
    for key, group in twins.items():
        is_word = re.search(r"[^\W\d]{3}|^no$", key) and not re.search("[a-z][A-Z]", " ".join(group))
        if (
            is_word
            or len(set(map(str.casefold, group))) > 1
            or (len(twins) == 1 < len(groups) and len(group) == 2)
        ):
            common, stray = sorted(group, key=sizes.__getitem__, reverse=True)[:2]
            how, first = "case or a final stop", ""
            if not unicodedata.is_normalized("NFKC", common + stray):
                how, first = "the form of a character", ".str.normalize('NFKC')"
            return (
                f"Column {name!r} has the levels {common!r} ({sizes[common]} rows) and {stray!r} "
                f"({sizes[stray]}), which differ only by {how}. To merge such levels, use "
                f"data[{name!r}]{first}.str.strip(' .').str.lower(). If these are different categories, "
                f"write C({name}) in the formula."
            )
    return None
