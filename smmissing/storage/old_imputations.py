"""The completed data of a 0.3.0 fit, from the draws that its pickle holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from smmissing.data.completion import Cells, decode_cells
from smmissing.data.outcome import Outcome
from smmissing.data.source import Source
from smmissing.errors import DataError, silenced
from smmissing.imputation.layout import Hidden, Layout
from smmissing.joint.plan import Plan
from smmissing.joint.sampling.shift import Shift, shift_cells
from smmissing.results.records import Estimate
from smmissing.storage.models import with_names
from smmissing.storage.old_objects import names_of, source_of

Values = dict[str, np.ndarray]


def _lengthen(old: Any, targets: Values) -> Values:
    """Return columns with a row for each visit, from those with a row for each subject."""
    wide = {**old._known, **targets}

    def at_visit(course: Any, visit: int) -> Any:
        if course.base is None:
            return np.full(old._size, course.table[0, visit])
        if course.keys is None:
            return wide[course.base] + course.table[0, visit]
        return course.table[np.searchsorted(course.keys, wide[course.base]), visit]

    return {
        name: np.column_stack([at_visit(course, visit) for visit, course in enumerate(courses)]).ravel()
        for name, courses in old._courses.items()
    }


def _layout(old: Any) -> Layout:
    """Return the layout of data with one row for each row of the plan."""
    source, hidden = source_of(old.source), None
    if old.hidden is not None:
        outcome = with_names(names_of(old.source), lambda: Outcome(old.hidden.outcome.name, source))
        hidden = Hidden(old.hidden.column, old.hidden.target, outcome)
    return Layout(source, hidden=hidden, columns=old.columns, rounds_hidden=old.rounds_hidden)


@dataclass(frozen=True, eq=False)
class OldDraws:
    """The imputations of an old ``Analysis``, under an old ``Departure``."""

    old: Any
    departure: Any
    analyses: tuple[Estimate, ...] = ()

    @property
    def _is_long(self) -> bool:
        return bool(self.old.layout.kind == "_LongLayout")

    @cached_property
    def _rows(self) -> Layout:
        return _layout(self.old.layout.grid if self._is_long else self.old.layout)

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self._rows.source if self._is_long else source_of(self.old.plan.source), ())

    @cached_property
    def _supplied(self) -> Source:
        return source_of(self.old.layout.source)

    def _targets(self, number: int) -> Values:
        run, targets = self.old.run, Values()
        if run is None:
            return targets
        factors, draw = run.chains[number % len(run.chains)].factors, run.draws[number]
        for factor in factors:
            if factor.target in draw.state.cells:
                targets[factor.target] = filled = factor.observed.copy()
                filled[np.isnan(factor.observed)] = draw.state.cells[factor.target]
        for quantity, shift in self.departure.shifts:
            position = [factor.target for factor in factors].index(shift.target)
            missing = np.isnan(factors[position].observed)
            rng = np.random.default_rng([self.old.seed, number, position, int(shift.level) % 2**32])
            cells = targets[shift.target][missing]
            if quantity.through_outcome:
                raw, outcome = self._rows.reveal(self._plan, targets, number)
                cells += outcome(self._shifted(factors[position], draw, shift, raw, rng)) - outcome(raw)
            else:
                cells = self._shifted(factors[position], draw, shift, cells, rng)
            targets[shift.target][missing] = cells
        return targets

    def _shifted(self, factor: Any, draw: Any, shift: Any, cells: np.ndarray, rng: Any) -> np.ndarray:
        if shift.scale == "log-odds" and shift.target not in draw.means:
            raise DataError(
                f"Version 0.3.0 did not store imputations of {shift.target!r} under a shift of its log-odds."
            )
        own = SimpleNamespace(
            per_cluster=factor.per_cluster,
            missing_rows=np.flatnonzero(np.isnan(factor.observed)),
            is_whole=not (factor.observed % 1 > 0).any(),
        )
        chain: Any = SimpleNamespace(
            factors=[own], position=lambda _: 0, groups=self.old.run.chains[0].groups
        )
        return shift_cells(
            chain, draw, Shift(shift.target, shift.scale, shift.amount, shift.level), cells, rng
        )

    def values(self, number: int) -> Values:
        """Return the analysis's incomplete variables."""
        values, analyse, hidden = self._targets(number), self.old.analyse, self._rows.hidden
        if self._is_long:
            values = _lengthen(analyse.completed.lengthen, values)
        values = {**getattr(analyse, "known", {}), **values}
        if hidden is not None and hidden.target in values:
            values[hidden.outcome.key] = values.pop(hidden.target)
        return values

    def cells(self, number: int) -> Cells:
        """Return the user's missing cells."""
        with silenced():
            if not self._is_long:
                return self._rows.cells(self._plan, self._targets(number), number)
            grid, long = self._rows, _lengthen(self.old.layout.lengthen, self._targets(number))
            if grid.hidden is not None and (column := grid.source.variable(grid.hidden.column)).missing.any():
                revealed = column.values.copy()
                revealed[column.missing] = grid.reveal(self._plan, long, number)[0]
                long[column.name] = revealed
            cells = {}
            for name in grid.columns:
                own, variable = self._supplied.variable(name), grid.source.variable(name)
                cells[name] = long.get(name, variable.values)[own.missing]
                if own.levels is not None and variable.levels is not None:
                    codes = np.array([*map(own.levels.index, variable.levels), np.nan])
                    cells[name] = codes[np.nan_to_num(cells[name], nan=-1).astype(int)]
            return decode_cells(self._supplied, {name: each for name, each in cells.items() if len(each)})
