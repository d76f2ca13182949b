"""Long data on the full grid of subjects and visits, so that an absent row and a row of NaN are the same."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.arguments import read_groups
from smmissing.data.columns import Variable
from smmissing.data.source import Source
from smmissing.data.visits.layout import read_visits
from smmissing.errors import SizeLimitError

MOST_VISITS = 60
_MOST_TABLE_ROWS = 10


@dataclass(frozen=True, eq=False)
class Course:
    """How a column goes over the visits, where its observed values follow a rule.

    With `base` None it depends on the visit alone, and `table` has one row. Otherwise it follows from the
    subject's value of `base`: by looking that up among `keys`, or without them by adding the one row.
    """

    base: str | None
    table: np.ndarray
    keys: np.ndarray | None = None

    def at(self, visit: int, base: np.ndarray) -> np.ndarray:
        """Return the values at one visit, for subjects with the given values of `base`."""
        if self.base is None:
            return np.full(len(base), self.table[0, visit])
        if self.keys is None:
            return base + self.table[0, visit]
        return self.table[np.searchsorted(self.keys, base), visit]

    @property
    def is_constant(self) -> bool:
        return self.base is not None and self.keys is None and not self.table.any()


class Panel:
    """Some columns of long data, with a row for every subject at every visit.

    A visit counts if anyone has the outcome at it, and a subject if any of the columns is observed.

    Parameters
    ----------
    source, groups, time
        The data as supplied.
    outcome : sequence of str
        The columns that only the outcome reads. They are never filled in, unless it has several.
    names : iterable of str
        The other columns. They are filled in wherever their observed values follow a `Course`.
    extra : mapping
        Further numbers for each supplied row, such as an offset, under names that are not columns.

    Attributes
    ----------
    source : Source
        The grid, subject by subject.
    rows : ndarray of shape (subjects, visits)
        The position of each cell in the supplied data, or -1.
    courses : dict
        The rule of each column that has one.
    time : str
        The column of `source` that holds the visit.
    notes : list of str
        For a summary.
    """

    def __init__(
        self,
        source: Source,
        groups: Any,
        time: Any,
        outcome: tuple[str, ...],
        names: Iterable[str],
        extra: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.supplied, self.groups, self._time = source, groups, time
        names = [name for name in dict.fromkeys(names) if name not in outcome]
        self._lay_out(outcome, names)
        variables = [source.variable(name) for name in (*outcome, *names)]
        variables += [Variable(name, values) for name, values in (extra or {}).items()]
        cells = {v.name: np.append(v.values, np.nan)[self.rows] for v in variables}
        self._measured = measured = outcome if len(outcome) == 1 else ()
        self._fill(cells, [v for v in variables if v.name not in measured])
        self.notes = self._describe_filling(cells, variables, len(outcome))
        columns = {v.name: as_column(v, cells[v.name].ravel()) for v in variables}
        self.time = self.visits.name
        while self.time in columns and not isinstance(time, str):
            self.time += "_"
        visit = np.tile(np.arange(self.n_visits), self.n_subjects)
        columns.setdefault(self.time, pd.Categorical.from_codes(visit, [str(v) for v in self.labels], True))
        index = pd.MultiIndex(
            [self.ids, pd.Index(self.labels, tupleize_cols=False)],
            [np.repeat(np.arange(self.n_subjects), self.n_visits), visit],
            verify_integrity=False,
        )
        self.source = rearranged(source, pd.DataFrame(columns, index=index), {v.name: v for v in variables})
        self._learn_courses([name for name in columns if name not in measured])

    def _lay_out(self, outcome: tuple[str, ...], names: list[str]) -> None:
        source, groups, time = self.supplied, self.groups, self._time
        measured = ~source.any_missing(outcome)
        read_visits(source, groups, time, measured)
        subject = read_groups(source, groups, needed=False)
        assert subject is not None
        has_time = read_groups(source, time, needed=False, role="time") != -1
        covariates = [name for name in names if not (isinstance(time, str) and name == time)]
        has_value = ~source.all_missing([*outcome, *covariates]) | (not covariates)
        needed = np.isin(subject, subject[has_value]) & (subject >= 0) & has_time
        visits = read_visits(source, groups, time, needed)
        kept = np.unique(visits.visit[measured])
        if len(kept) > MOST_VISITS:
            raise SizeLimitError(
                f"time {visits.name!r} has {len(kept):,} distinct values, and the limit for this method is "
                f"{MOST_VISITS} visits. Give the scheduled visit, not the day on which it took place."
            )
        self.visits = replace(
            visits, labels=tuple(visits.labels[at] for at in kept), steps=visits.steps[kept]
        )
        grid = visits.grid()
        ids = pd.Index(source.argument(groups, "groups").iloc[grid.max(axis=1)])
        # Sorted, so that random draws do not depend on the order of the rows.
        order = np.argsort(pd.factorize(ids, sort=True)[0])
        self.ids, self.rows = ids[order], grid[np.ix_(order, kept)]

    def _fill(self, cells: dict[str, np.ndarray], variables: list[Variable]) -> None:
        for variable in variables:
            values = cells[variable.name]
            if np.isnan(values).any():
                found = _find_course(variable.name, values, variable.levels is None)
                if found is not None:
                    cells[variable.name] = _filled(values, *found)
        baseline = {v.name: cells[v.name][:, 0] for v in variables if _is_known_constant(cells[v.name])}
        for variable in variables:
            values = cells[variable.name]
            if np.isnan(values).any() and _find_course("", values, variable.levels is None) is None:
                course = _find_table(values, baseline)
                if course is not None and course.base is not None:
                    cells[variable.name] = _filled(values, course, baseline[course.base])

    def _describe_filling(
        self, cells: dict[str, np.ndarray], variables: list[Variable], first: int
    ) -> list[str]:
        """Record values filled in at visits that took place. At missed visits that goes without saying."""
        attended, notes = ~np.isnan(cells[variables[0].name]) & (self.rows >= 0), []
        for variable in variables[first:]:
            if count := (variable.missing[self.rows] & attended & ~np.isnan(cells[variable.name])).sum():
                notes.append(
                    f"In {count} rows with an outcome, {variable.name} was filled in from other rows."
                )
        return notes

    def _learn_courses(self, names: list[str]) -> None:
        """Find the rules again in the coding of `source`, which has dropped any unused level."""
        self.courses: dict[str, Course] = {}
        for name in names:
            found = _find_course(name, self.cells(name), self.source.variable(name).levels is None)
            if found is not None:
                self.courses[name] = found[0]
        baseline = {name: self.cells(name)[:, 0] for name in names if _is_known_constant(self.cells(name))}
        for name in names:
            if name not in self.courses and (course := _find_table(self.cells(name), baseline)):
                self.courses[name] = course

    @property
    def labels(self) -> tuple[Any, ...]:
        return self.visits.labels

    @property
    def n_subjects(self) -> int:
        return len(self.rows)

    @property
    def n_visits(self) -> int:
        return self.rows.shape[1]

    @property
    def subject(self) -> np.ndarray:
        """The subject of each row of `source`."""
        return np.repeat(np.arange(self.n_subjects), self.n_visits)

    @property
    def visit(self) -> np.ndarray:
        """The visit of each row of `source`."""
        return np.tile(np.arange(self.n_visits), self.n_subjects)

    def cells(self, name: str) -> np.ndarray:
        """Return a column with shape (subjects, visits)."""
        return self.source.variable(name).values.reshape(self.rows.shape)

    def by_visit_alone(self, names: Iterable[str]) -> bool:
        """Whether the visit fixes every one of the columns `names`."""
        return all(name in self.courses and self.courses[name].base is None for name in names)

    def name_visit(self, visit: int) -> str:
        return f"{self.visits.name} = {self.labels[visit]}"

    def name_subjects(self, mask: np.ndarray) -> str:
        """Count the subjects in `mask` and give the first few ids, for an error message."""
        count, ids = int(mask.sum()), ", ".join(str(label) for label in self.ids[mask][:5])
        return f"{count} subject{'s' * (count != 1)} ({ids}{', ...' * (count > 5)})"

    def to_series(self, values: np.ndarray, name: str | None = None) -> pd.Series:
        """Spread values on the grid over the length, order and index of the supplied data."""
        spread, present = np.full(len(self.supplied), np.nan), self.rows >= 0
        spread[self.rows[present]] = values.reshape(self.rows.shape)[present]
        return pd.Series(spread, index=self.supplied.index, name=name)

    def full_source(self) -> Source:
        """Return every supplied column in the grid's order, with absent rows added to the frame's end.

        An added row has each column that is constant within subjects or within visits.
        """
        frame, rows, absent = self.supplied.frame, self.rows.copy(), self.rows < 0
        if absent.any():
            rows[absent] = len(frame) + np.arange(absent.sum())
            columns = {
                k: column.array.take(np.r_[: len(frame), self._donors(column)[absent]], allow_fill=True)
                for k, (_, column) in enumerate(frame.items())
            }
            frame = pd.DataFrame(columns).set_axis(frame.columns, axis=1)
        source = Source(frame)
        source.namespace, source.polars = (
            self.supplied.namespace,
            None if absent.any() else self.supplied.polars,
        )
        return source.take(rows.ravel())

    def _donors(self, column: pd.Series) -> np.ndarray:
        """Return for each cell a supplied row that must have the same value, or -1."""
        is_container = column.dtype == object and not column.map(types.is_hashable).all()
        codes = np.full(len(column), -1) if is_container else pd.factorize(column)[0]
        cells = np.append(np.where(codes < 0, np.nan, codes), np.nan)[self.rows]
        for axis in (1, 0):
            if column.name not in self._measured and _common(cells, axis) is not None:
                donors = np.where(np.isnan(cells), -1, self.rows).max(axis=axis, keepdims=True)
                return np.broadcast_to(donors, cells.shape)
        return np.full(cells.shape, -1)


def rearranged(source: Source, frame: pd.DataFrame, origins: Mapping[str, Variable]) -> Source:
    """Return a source for another layout of the data, whose columns keep the bounds of their `origins`."""
    new = Source(frame)
    new.namespace = source.namespace
    for name, origin in origins.items():
        if origin.bounds != (None, None) and name in new:
            new = new.holding(replace(new.variable(name), bounds=origin.bounds))
    return new


def as_column(variable: Variable, values: np.ndarray) -> np.ndarray | pd.Categorical:
    """Return `values`, in the coding of `variable`, as a frame's column."""
    if variable.levels is None:
        return values
    codes = np.where(np.isnan(values), -1, values).astype(np.intp)
    column = pd.Categorical.from_codes(
        codes, pd.Index(variable.levels, tupleize_cols=False), variable.ordered
    )
    # Damaged numbers stay text, so that a formula refuses them here too.
    return column.astype(object) if variable.misread else column


def _common(values: np.ndarray, axis: int, tolerance: float = 0.0) -> np.ndarray | None:
    """Return the one value that is observed along `axis`, NaN if none is, or None if they differ."""
    high, low = np.fmax.reduce(values, axis), np.fmin.reduce(values, axis)
    return None if (high - low > tolerance).any() else high


def _is_known_constant(values: np.ndarray) -> bool:
    return bool((values == values[:, :1]).all())


def _filled(values: np.ndarray, course: Course, base: np.ndarray) -> np.ndarray:
    implied = np.column_stack([course.at(visit, base) for visit in range(values.shape[1])])
    return np.where(np.isnan(values), implied, values)


def _find_course(name: str, values: np.ndarray, is_numeric: bool) -> tuple[Course, np.ndarray] | None:
    """Return the rule that needs no other column, with each subject's value at the first visit."""
    by_visit, by_subject = _common(values, 0), _common(values, 1)
    if by_subject is not None:
        return Course(name, np.zeros((1, values.shape[1]))), by_subject
    if by_visit is not None and not np.isnan(by_visit).any():
        return Course(None, by_visit[None]), values[:, 0]
    seen = ~np.isnan(values)
    # Steps that were fitted to the only values that could contradict them would prove nothing.
    if not is_numeric or seen.sum() < seen.any(axis=1).sum() + 2 * values.shape[1]:
        return None
    steps, base = np.r_[0.0, np.full(values.shape[1] - 1, np.nan)], values[:, 0]
    for visit in 2 * list(range(1, values.shape[1])):
        if np.isnan(steps[visit]):
            steps[visit] = np.fmax.reduce(values[:, visit] - base)
            base = np.where(np.isnan(base), values[:, visit] - steps[visit], base)
    if np.isnan(steps).any():
        return None
    tolerance = 1e-9 * np.abs(steps).max() + 1e-14 * np.nanmax(np.abs(values))
    return None if _common(values - steps, 1, tolerance) is None else (Course(name, steps[None]), base)


def _find_table(values: np.ndarray, baseline: Mapping[str, np.ndarray]) -> Course | None:
    """Return the rule of a column that the visit and one baseline category fix, such as arm times week."""
    for name, base in baseline.items():
        keys = pd.unique(base)
        if len(keys) > min(_MOST_TABLE_ROWS, len(base) / 5):
            continue
        keys, table = np.sort(keys), []
        for key in keys:
            row = _common(values[base == key], 0)
            if row is None or np.isnan(row).any():
                break
            table.append(row)
        else:
            return Course(name, np.array(table), keys)
    return None
