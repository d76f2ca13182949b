"""Panel data: lags, leads and event times as columns that are computed from the user's own."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_groups
from smmissing.data.columns import Variable, name_rows, read_column
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError

_COMPUTED = re.compile(r"(lag|lead|treated|event_time)\((.+?)((?:, (?:-?\d+|None))*)\)")
_SIGNATURES: dict[str, dict[str, int | None]] = {
    "lag": {"k": 1},
    "lead": {"k": 1},
    "diff": {"k": 1},
    "treated": {},
    "event_time": {"base": -1, "first": None, "last": None},
}


class LaggedColumn(NamedTuple):
    """A variable that holds the unit's `column` at ``time - lag``."""

    column: str
    lag: int


class PanelSource(Source):
    """A source in which names such as ``"lag(x, 1)"`` are columns too.

    Attributes
    ----------
    panel : tuple of str
        The columns of the unit and the time.
    """

    def __init__(self, data: Any, panel: Sequence[str]) -> None:
        super().__init__(data)
        if isinstance(panel, str) or len(panel) != 2 or not all(isinstance(name, str) for name in panel):
            raise DataError(f"panel must name two columns, as in ('firm', 'year'); got {panel!r}.")
        self.panel = tuple(panel)
        is_used = self.frame.notna().any(axis=1).to_numpy()
        units, times = read_groups(self, panel[0], is_used, "The panel's unit"), self._read_times(is_used)
        assert units is not None
        #: The first and the last time.
        self.span = int(times[is_used].min()), int(times[is_used].max())
        self._units, self._times, self._is_used = units, times, is_used
        keys = units * (self.span[1] - self.span[0] + 1) + times - self.span[0]
        self._keys = pd.Index(np.where(is_used, keys, -1 - np.arange(len(keys))))
        if not self._keys.is_unique:
            raise DataError(
                f"The same {panel[0]!r} and {panel[1]!r} occur more than once, in "
                f"{name_rows(self.frame.index, self._keys.duplicated(keep=False))}. Keep one row for each."
            )

    def _read_times(self, is_used: np.ndarray) -> np.ndarray:
        name, column = self.panel[1], self.column(self.panel[1])
        if isinstance(column.dtype, pd.PeriodDtype):
            column = pd.Series(column.array.asi8, column.index).mask(column.isna())
        times = read_column(name, column.astype(object) if column.dtype == "category" else column)
        if (wrong := is_used & ((times.values % 1 != 0) | (times.levels is not None))).any():
            raise DataError(
                f"The panel's time {name!r} is missing or not a whole number in "
                f"{name_rows(self.frame.index, wrong)}. Number the periods, or use a pandas Period."
            )
        return np.where(is_used, times.values, 0).astype(np.int64)

    @property
    def units(self) -> np.ndarray:
        return self._units[self.rows]

    @property
    def times(self) -> np.ndarray:
        return self._times[self.rows]

    def like(self, data: Any) -> Source:
        return PanelSource(data, self.panel) if any(map(self._computed, self._read)) else Source(data)

    def parse(self, code: str) -> ast.expr:
        return _Rewriter(self, code).visit(super().parse(code))

    def _computed(self, name: object) -> tuple[str, str, list[Any]] | None:
        """Return the function, the column and the further arguments that a computed name stands for."""
        match = _COMPUTED.fullmatch(str(name))
        if match is None or name in self.frame.columns or match[2] not in self:
            return None
        return match[1], match[2], [ast.literal_eval(each) for each in match[3].split(", ")[1:]]

    def shift(self, name: str) -> LaggedColumn:
        match self._computed(name):
            case "lag" | "lead" as function, column, [k]:
                return LaggedColumn(column, k if function == "lag" else -k)
        return LaggedColumn(name, 0)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._computed(name) is not None

    def label(self, name: str) -> Any:
        return name if self._computed(name) else super().label(name)

    def column(self, name: str) -> pd.Series:
        if not self._computed(name):
            return super().column(name)
        column, lag = self.shift(name)
        if not lag:
            return pd.Series(self.on(np.arange(len(self.frame))).variable(name).values, self.frame.index)
        return pd.Series(
            self.column(column).array.take(self.positions(lag), allow_fill=True), self.frame.index
        )

    def positions(self, lag: int) -> np.ndarray:
        """Return, for each row of the frame, the position of its unit's row `lag` earlier, or -1."""
        return np.where(self._has_time(lag), self._keys.get_indexer(self._keys - lag), -1)

    def _has_time(self, lag: int) -> np.ndarray:
        return self._is_used & (self._times - lag >= self.span[0]) & (self._times - lag <= self.span[1])

    def in_scope(self, names: Iterable[str]) -> np.ndarray:
        names = list(names)
        scope = [self._has_time(lag)[self.rows] for lag in {0, *(self.shift(name).lag for name in names)}]
        return super().in_scope(names) & np.all(scope, axis=0)

    def variable(self, name: str) -> Variable:
        if name not in self._read and (computed := self._computed(name)):
            function, column, arguments = computed
            whole = self._read[self.variable(column).name]
            if function in ("lag", "lead"):
                values = self._shifted(whole, name)
            else:
                values = self._event_time(whole, *arguments) if arguments else self._since(whole) >= 0
                whole = Variable(name, values)
            self._read[name], self._labels[name] = replace(whole, name=name, values=1.0 * values), name
        return super().variable(name)

    def _shifted(self, whole: Variable, name: str) -> np.ndarray:
        positions = self.positions(self.shift(name).lag)
        if (positions < 0).all():
            raise DataError(
                f"{name} exists in none of the {len(positions)} rows: no unit has two rows that far apart in "
                f"{self.panel[1]!r}. Lags count units of time, so for two-yearly data write lag(x, 2)."
            )
        return np.r_[whole.values, np.nan][positions]

    def _since(self, start: Variable) -> np.ndarray:
        """Return the time since treatment began, which is NaN for a unit that never has a `start`."""
        by_unit = pd.Series(start.values).groupby(self._units)
        first, last = by_unit.transform("min").to_numpy(), by_unit.transform("max").to_numpy()
        is_code = (first == 0) & (self.span[0] > 0)
        if (wrong := (first < last) | (first % 1 > 0) | is_code | (start.levels is not None)).any():
            raise DataError(
                f"{start.name!r} must be the {self.panel[1]!r} in which the unit is first treated, but is "
                f"not in {name_rows(self.frame.index, wrong)}. Give each unit one whole number, or NaN for "
                "never."
            )
        return self._times - first

    def _event_time(self, start: Variable, base: int, first: int | None, last: int | None) -> np.ndarray:
        since = pd.Series(self._since(start)).clip(first, last)
        if not (since == base).any():
            raise DataError(f"No treated unit has the event time {base}. Choose another, with base=.")
        return since.fillna(base).to_numpy()

    def on(self, rows: np.ndarray) -> PanelSource:
        """Return the source on these positions of the frame, which it may have left out."""
        moved = copy.copy(self)
        moved.rows, moved._is_whole, moved._taken = rows, False, {}
        return moved


class _Rewriter(ast.NodeTransformer):
    """Pushes shifts down to columns: ``lag(np.log(x))`` becomes ``np.log(Q("lag(x, 1)"))``."""

    def __init__(self, source: PanelSource, code: str, lag: int = 0) -> None:
        self.source, self.code, self.lag = source, code, lag

    def _column(self, name: str) -> ast.expr:
        column, lag = self.source.shift(name)
        if lag := lag + self.lag:
            column = f"lag({column}, {lag})" if lag > 0 else f"lead({column}, {-lag})"
        return ast.Call(ast.Name("Q", ast.Load()), [ast.Constant(column)], [])

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._column(node.id) if self.lag and node.id in self.source else node

    def _settings(self, function: str, node: ast.Call) -> list[Any]:
        settings = dict(_SIGNATURES[function])
        given = dict(zip(settings, node.args[1:], strict=False)) | {
            str(k.arg): k.value for k in node.keywords
        }
        scope = self.source.namespace.find(
            n.id for v in given.values() for n in ast.walk(v) if isinstance(n, ast.Name)
        )
        values = {name: eval(ast.unparse(value), scope) for name, value in given.items()}
        are_whole = all(isinstance(value, int | np.integer) for value in values.values())
        if not (0 < len(node.args) <= len(settings) + 1 and values.keys() <= settings.keys() and are_whole):
            usage = "".join(f", {name}={value}" for name, value in settings.items())
            raise FormulaError(f"In {self.code!r}, write {function}(x{usage}), with whole numbers.")
        return list((settings | values).values())

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name):
            return self.generic_visit(node)
        function = node.func.id
        if function == "Q":
            return self._column(ast.literal_eval(node.args[0])) if self.lag else node
        if function not in _SIGNATURES:
            if self.lag and hasattr(
                self.source.namespace.find([function]).get(function), "__patsy_stateful_transform__"
            ):
                raise FormulaError(f"In {self.code!r}, put the shift inside, as in {function}(lag(x)).")
            node.args = [self.visit(argument) for argument in node.args]
            node.keywords = [self.visit(keyword) for keyword in node.keywords]
            return node
        settings = self._settings(function, node)

        def shifted(by: int) -> ast.expr:
            return _Rewriter(self.source, self.code, self.lag + by).visit(copy.deepcopy(node.args[0]))

        if function == "diff":
            return ast.BinOp(shifted(0), ast.Sub(), shifted(settings[0]))
        if function in ("lag", "lead"):
            return shifted(settings[0] if function == "lag" else -settings[0])
        match node.args[0]:
            case ast.Name(start) | ast.Call(ast.Name("Q"), [ast.Constant(str(start))]):
                column = self._column(
                    f"{function}({', '.join(map(str, [self.source.label(start), *settings]))})"
                )
                coded = (
                    f"C({ast.unparse(column)}, Treatment({settings[0]}))" if settings else ast.unparse(column)
                )
                return ast.parse(coded, mode="eval").body
        raise FormulaError(
            f"In {self.code!r}, {function} needs the column that holds each unit's first treated time."
        )
