"""The user's frame, read one column at a time."""

from __future__ import annotations

import ast
import copy
import difflib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.columns import Variable, name_rows, read_column
from smmissing.data.namespace import Namespace
from smmissing.data.recipes import Condition, Recipe
from smmissing.data.rules import Between, Rule
from smmissing.errors import DataError


def as_frame(data: Any) -> pd.DataFrame:
    """Return a pandas frame that later changes to the user's columns do not reach."""
    if type(data).__module__.startswith("polars.dataframe"):
        # Unlike an Enum, a polars Categorical has its levels in the order in which the rows brought them.
        frame, unordered = (
            data.to_pandas(),
            [k for k, v in data.schema.items() if str(v).startswith("Categorical")],
        )
        return frame.assign(
            **{k: frame[k].cat.reorder_categories(sorted(frame[k].cat.categories)) for k in unordered}
        )
    if hasattr(data, "to_pandas"):
        return pd.DataFrame(data.to_pandas())
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)
    if isinstance(data, (dict, pd.Series)):
        return pd.DataFrame(data)
    raise DataError(f"data must be a data frame with named columns, not {type(data).__name__}.")


class Source:
    """Typed columns of a frame, on all of its rows or on some.

    Attributes
    ----------
    frame : DataFrame
        The whole input.
    rows : ndarray
        Positions in `frame` of the rows that this source holds.
    polars : polars.DataFrame or None
        The input, if completed data are to be polars frames like it.
    rules, rule_inputs : mapping
        By column, the rules that `frame` has been brought into line with, and the columns that they read.
    recipes : mapping
        How each derived or skipped column that still has gaps follows from raw columns.
    evidence : mapping
        For each variable that records whether a follow-up question was answered, its filter's condition.
    """

    def __init__(self, data: Any) -> None:
        self.frame = as_frame(data)
        self.polars = data if type(data).__module__.startswith("polars.dataframe") else None
        if self.frame.empty:
            raise DataError("data has no rows or no columns.")
        self.rows = np.arange(len(self.frame))
        self.namespace = Namespace()
        self.rules: Mapping[str, tuple[Rule, ...]] = {}
        self.rule_inputs: Mapping[str, Sequence[str]] = {}
        self.recipes: Mapping[str, Recipe] = {}
        self.evidence: Mapping[str, Condition] = {}
        self._is_whole = True
        self._read: dict[str, Variable] = {}
        self._taken: dict[str, Variable] = {}
        # Python normalises identifiers (a micro sign becomes mu), so a formula may spell a name either way.
        self._labels = {unicodedata.normalize("NFKC", str(label)): label for label in self.frame.columns}
        self._labels.update({str(label): label for label in self.frame.columns})

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: object) -> bool:
        return str(name) in self._labels

    @property
    def index(self) -> pd.Index:
        return self.frame.index if self._is_whole else self.frame.index[self.rows]

    def parse(self, code: str) -> ast.expr:
        """Return the syntax tree of a factor's code."""
        return ast.parse(code.strip(), mode="eval").body

    def like(self, data: Any) -> Source:
        """Return other data, to be read as these are."""
        return Source(data)

    def in_scope(self, names: Iterable[str]) -> np.ndarray:
        """Mark the rows on which all of `names` exist, observed or not."""
        return np.ones(len(self), dtype=bool)

    def name_rows(self, mask: np.ndarray) -> str:
        """Count the rows in `mask` and give the first few labels, for an error message."""
        return name_rows(self.index, mask)

    def label(self, name: str) -> Any:
        """Return the frame's own label for the column `name`."""
        if name not in self:
            raise DataError(f"The data have no column {name!r}. {self.suggest(name)}")
        return self._labels[str(name)]

    def suggest(self, name: str) -> str:
        """Say what the user may have meant by a column that is not there."""
        columns = [str(label) for label in self.frame.columns]
        if any(name in column and set(column) & set(";\t|") for column in columns):
            return "The columns were not split: read the file again with the right sep=."
        if dotted := [column for column in columns if column.startswith((f"{name}.", f"{name}-"))]:
            return f"In a formula, write the column {dotted[0]} as Q({dotted[0]!r})."
        if any(column.strip() == name for column in columns):
            return "Its name has spaces around it: remove them with data.rename(columns=str.strip)."
        by_case = {column.casefold(): column for column in columns}
        if close := difflib.get_close_matches(str(name).casefold(), by_case, n=1, cutoff=0.5):
            return f"Did you mean {by_case[close[0]]!r}?"
        if any(column.startswith("Unnamed: ") for column in columns[1:]) or len(columns) == 1:
            return f"The columns are {columns[:6]}: if the file has title rows, read it again with skiprows=."
        return f"The columns are {columns[:12]}{' and more' * (len(columns) > 12)}."

    def column(self, name: str) -> pd.Series:
        """Return the raw column, over the whole frame."""
        column = self.frame[self.label(name)]
        if isinstance(column, pd.DataFrame):
            raise DataError(f"{column.shape[1]} columns are called {name!r}. Rename or drop all but one.")
        return column

    def variable(self, name: str) -> Variable:
        """Return the typed column, on this source's rows."""
        name = str(self.label(name))
        if name not in self._read:
            self._read[name] = read_column(name, self.column(name))
        if self._is_whole:
            return self._read[name]
        if name not in self._taken:
            self._taken[name] = self._read[name].take(self.rows)
        return self._taken[name]

    def numbers_with_infinity(self, name: str) -> np.ndarray:
        """Return a numeric column in which infinity is meant, as an open end is."""
        column = self.column(name)
        is_infinite = column.isin([-np.inf, np.inf]).to_numpy(dtype=bool)
        variable = read_column(name, column.mask(is_infinite))
        variable.require_well_read()
        if variable.levels is not None and not variable.missing.all():
            raise DataError(
                f"Column {name!r} holds categories or text in {len(column)} rows. Convert it to numbers."
            )
        values = variable.values.copy()
        values[is_infinite] = column[is_infinite].to_numpy(dtype=float)
        return values[self.rows]

    def inputs(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the raw columns from which `names` follow: themselves, unless they have a recipe."""
        own = (self.recipes[name].inputs if name in self.recipes else [name] for name in names)
        return tuple(dict.fromkeys(name for inputs in own for name in inputs))

    def require_raw(self, name: str, option: str) -> None:
        """Refuse an `option` about the imputation of a column that is derived, and so not imputed."""
        if name not in (inputs := self.inputs([name])):
            raise DataError(
                f"{option} names {name!r}, which is not imputed but derived from {', '.join(inputs)}. Name "
                "those columns instead."
            )

    @property
    def limit_columns(self) -> tuple[str, ...]:
        """The columns that rules name as another's limits."""
        brackets = [rule for own in self.rules.values() for rule in own if isinstance(rule, Between)]
        return tuple(end for rule in brackets for end in (rule.lower, rule.upper) if isinstance(end, str))

    def any_missing(self, names: Iterable[str]) -> np.ndarray:
        """Mark the rows that lack at least one of `names`."""
        mask = np.zeros(len(self), dtype=bool)
        for name in names:
            mask |= self.variable(name).missing
        return mask

    def all_missing(self, names: Iterable[str]) -> np.ndarray:
        """Mark the rows that lack every one of `names`."""
        mask = np.ones(len(self), dtype=bool)
        for name in names:
            mask &= self.variable(name).missing
        return mask

    def take(self, rows: np.ndarray) -> Source:
        """Return the same columns on the given positions, which may repeat."""
        taken = copy.copy(self)
        taken.rows, taken._is_whole, taken._taken = self.rows[rows], False, {}
        return taken

    def whole(self) -> Source:
        """Return the same columns on all the rows of the frame."""
        whole = copy.copy(self)
        whole.rows, whole._is_whole, whole._taken = np.arange(len(self.frame)), True, {}
        return whole

    def narrowed(self) -> Source:
        """Return the source with only the columns that have been read."""
        narrowed, labels = (
            copy.copy(self),
            {self._labels[name] for name in (*self._read, *self.limit_columns)},
        )
        narrowed.frame, narrowed.polars = self.frame.loc[:, [c in labels for c in self.frame.columns]], None
        return narrowed

    def with_column(self, name: str, column: pd.Series) -> Source:
        """Return the source of a frame that has `column` under `name`, in place of any other."""
        changed, label = copy.copy(self), self._labels.get(name, name)
        changed.frame = self.frame.copy(deep=False)
        changed.frame[label] = column.array
        changed._labels = {**self._labels, name: label}
        changed._read = {key: variable for key, variable in self._read.items() if key != name}
        changed._taken = {}
        return changed

    def with_variable(
        self, name: str, values: np.ndarray, levels: tuple[Any, ...] | None = None
    ) -> tuple[Source, str]:
        """Return a source that also holds `values`, and the name, free of clashes, that formulas can use."""
        while name in self:
            name += "_"
        return self.holding(Variable(name, values, levels)), name

    def with_values(self, name: str, values: np.ndarray) -> Source:
        """Return a source in which the variable `name` has other values, in the same coding."""
        return self.holding(replace(self.variable(name), values=values))

    def holding(self, variable: Variable) -> Source:
        """Return a source with `variable`, which is on these rows, in place of any other of its name."""
        changed, name = copy.copy(self), variable.name
        changed._labels = {name: name, **self._labels}
        # Rows outside this source take any row's rules, and no value.
        inside = np.nan_to_num(self.to_series(np.arange(len(self))).to_numpy()).astype(np.intp)
        whole = replace(variable.take(inside), values=self.to_series(variable.values).to_numpy())
        changed._read = {**self._read, name: whole}
        changed._taken = {**self._taken, name: variable}
        return changed

    def to_series(self, values: np.ndarray, name: str | None = None, fill: float = np.nan) -> pd.Series:
        """Spread per-row `values` over the input's length, order and index."""
        spread = np.full(len(self.frame), fill)
        spread[self.rows] = values
        return pd.Series(spread, index=self.frame.index, name=name)

    def argument(self, value: Any, role: str) -> pd.Series:
        """Read a column name, a Series aligned by label, or an array of full length, on these rows."""
        if isinstance(value, str):
            column = self.column(value)
        elif isinstance(value, pd.Series):
            column = self._aligned(value, role)
        elif np.shape(value) == (len(self.frame),):
            column = pd.Series(np.asarray(value), index=self.frame.index)
        else:
            raise DataError(
                f"{role} has shape {np.shape(value)}, but the data have {len(self.frame)} rows. "
                "Give a column name, or one value for every row, incomplete rows included."
            )
        return column if self._is_whole else column.iloc[self.rows]

    def _aligned(self, series: pd.Series, role: str) -> pd.Series:
        index = self.frame.index
        if series.index.equals(index):
            return series
        if not (series.index.is_unique and index.is_unique):
            raise DataError(
                f"{role} is in another order than the data, and repeated index labels prevent aligning it. "
                "Make it a column of the data and give its name."
            )
        positions = series.index.get_indexer(index)
        if (positions < 0).any():
            raise DataError(
                f"{role} has no value for {name_rows(index, positions < 0)}. "
                "Give a Series with the data's index, or a column name."
            )
        return series.iloc[positions]
