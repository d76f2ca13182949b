"""Analyses of repeated outcomes, whose missed visits may be rows of NaN or no rows at all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.analysis.regression import FormulaPredictor, Regression
from smmissing.data.arguments import read_groups, read_offset
from smmissing.data.design import parse_formula
from smmissing.data.expression import Expression
from smmissing.data.outcome import compile_formula
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.data.subset import columns_of, restrict
from smmissing.data.visits.layout import Visits, read_visits
from smmissing.data.visits.panel import Panel, rearranged
from smmissing.errors import IdentificationError
from smmissing.results.prediction import Predictor
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True, eq=False)
class LongData:
    """The rows as they were supplied, with the arguments that name each one's subject and visit.

    A resample numbers its subjects anew, so `original_ids` has the id that each row had in the user's data.
    """

    formula: str
    source: Source
    groups: Any
    time: Any
    offset_arguments: Mapping[str, Any] = field(default_factory=dict)
    original_ids: pd.Series | None = None

    @property
    def ids(self) -> pd.Series:
        if self.original_ids is not None:
            return self.original_ids
        name = self.groups if isinstance(self.groups, str) else "groups"
        return self.source.argument(self.groups, "groups").rename(name)

    @cached_property
    def outcome_columns(self) -> tuple[str, ...]:
        return columns_of(parse_formula(self.formula)[0], self.source)

    @cached_property
    def covariates(self) -> tuple[str, ...]:
        return columns_of(parse_formula(self.formula)[1], self.source)

    @property
    def own_columns(self) -> tuple[str, ...]:
        """The outcome's columns that are not covariates too, as the baseline of a change may be."""
        return tuple(v for v in self.outcome_columns if v not in self.covariates) or self.outcome_columns

    @cached_property
    def measured(self) -> np.ndarray:
        """Marks the rows that have the outcome."""
        return ~self.source.any_missing(self.outcome_columns)

    @cached_property
    def available(self) -> np.ndarray:
        """Marks the rows that have the outcome and every covariate."""
        return self.measured & ~self.source.any_missing(self.covariates)

    @cached_property
    def available_source(self) -> Source:
        return restrict(self.source, self.available, self.outcome_columns + self.covariates)

    @cached_property
    def offset(self) -> np.ndarray | None:
        offset, exposure = (self.offset_arguments.get(role) for role in ("offset", "exposure"))
        return read_offset(self.source, offset, exposure, self.measured)

    @cached_property
    def subjects(self) -> np.ndarray:
        """Each row's subject, or -1."""
        subjects = read_groups(self.source, self.groups, needed=False)
        assert subjects is not None
        return subjects

    def resample(self, rows: np.ndarray, groups: np.ndarray | None) -> LongData:
        """Return the data at some positions among the rows that have a subject."""
        rows = np.flatnonzero(self.subjects >= 0)[rows]
        source = self._with_frame(self.source.frame.iloc[rows].reset_index(drop=True))
        source.namespace = self.source.namespace.frozen()
        arguments = {
            role: given
            if given is None or isinstance(given, str)
            else self.source.argument(given, role).array[rows]
            for role, given in {"time": self.time, **self.offset_arguments}.items()
        }
        return LongData(
            self.formula,
            source,
            groups,
            arguments.pop("time"),
            arguments,
            self.ids.astype("category").iloc[rows],
        )

    def without_outcomes(self, rows: np.ndarray) -> LongData:
        """Return the data as if the outcome had not been measured in the given rows."""
        frame, hidden = self.source.frame.copy(deep=False), np.isin(np.arange(len(self.source)), rows)
        for label in map(self.source.label, self.own_columns):
            # Of an outcome with several columns, one that is constant within subjects is their baseline.
            if len(self.own_columns) == 1 or frame[label].groupby(self.subjects).nunique().max() > 1:
                frame[label] = frame[label].mask(hidden)
        return replace(self, source=self._with_frame(frame))

    def _with_frame(self, frame: pd.DataFrame) -> Source:
        source = rearranged(
            self.source, frame, {name: self.source.variable(name) for name in self.source.rules}
        )
        source.rules = self.source.rules
        return source


@dataclass(frozen=True, eq=False, kw_only=True)
class Longitudinal(Regression):
    """A regression of repeated outcomes. A method first takes its `available` rows, or puts it `on_grid`.

    Attributes
    ----------
    visits : Visits
        The subject and visit of each row of either form.
    panel : Panel or None
        The grid, in that form.
    """

    has_every_row = False

    data: LongData
    visits: Visits
    panel: Panel | None = None

    def _on(self, source: Source, visits: Visits, offset: np.ndarray | None, panel: Panel | None) -> Self:
        outcome, design = (
            (self.outcome, self.design) if source is self.source else compile_formula(self.formula, source)
        )
        return replace(
            self,
            source=source,
            outcome=outcome,
            design=design,
            offset=offset,
            sampling=Sampling(len(source), groups=visits.subject),
            visits=visits,
            panel=panel,
        )

    def available(self) -> Self:
        """Return the analysis of the available rows, as if no other had been supplied."""
        data, used = self.data, self.data.available
        visits = read_visits(data.source, data.groups, data.time, used)
        visits = replace(visits, subject=visits.subject[used], visit=visits.visit[used])
        return self._on(
            data.available_source, visits, None if data.offset is None else data.offset[used], None
        )

    def on_grid(self, further: Iterable[str] = ()) -> tuple[Panel, Self]:
        """Return the grid, and the analysis with a row for each of its cells. `further` adds columns."""
        data = self.data
        names = [*data.outcome_columns, *data.covariates, *self.auxiliary, *further]
        key = data.source.with_variable("offset", np.zeros(len(data.source)))[1]
        extra = {} if data.offset is None else {key: data.offset}
        panel = Panel(data.source, data.groups, data.time, data.own_columns, names, extra)
        visits = replace(panel.visits, subject=panel.subject, visit=panel.visit)
        offset = panel.source.variable(key).values if extra else None
        return panel, self._on(panel.source, visits, offset, panel)

    @property
    def centred(self) -> dict[str, Expression]:
        """A missed visit may have no row, so a value that only such visits lack makes nothing incomplete."""
        lacks = ~self.data.available & self.data.measured
        return super().centred if lacks.any() else {}

    @property
    def grid(self) -> Panel:
        """The `panel` of an analysis that is on one."""
        assert self.panel is not None
        return self.panel

    @property
    def outcomes(self) -> np.ndarray:
        """The observed outcomes on the grid, with shape (subjects, visits)."""
        return self.outcome.observed.reshape(-1, len(self.visits.labels))

    def require_offset_known(self, purpose: str) -> None:
        """Refuse an offset that is unknown at a missed visit."""
        if self.offset is not None and (unknown := np.isnan(self.offset)).any():
            raise IdentificationError(
                f"{purpose} needs the offset or exposure of every visit, but it is unknown in "
                f"{self.source.name_rows(unknown)}. Give missed visits a row with the planned value, or use "
                "method='ipw' with cov_struct='independence'."
            )

    @property
    def resampling(self) -> Sampling:
        subjects = self.data.subjects[self.data.subjects >= 0]
        return Sampling(len(subjects), groups=subjects)

    def resample(self, rows: np.ndarray, sampling: Sampling) -> Self:
        return replace(self, data=self.data.resample(rows, sampling.groups))

    def detached(self) -> Self:
        data = replace(self.data, source=self.data.source.narrowed())
        return replace(super().detached(), data=data, panel=None)

    def covariance_name(self, cov_type: str) -> str:
        return "model-based" if cov_type == "nonrobust" else f"cluster {cov_type}"

    @property
    def row_name(self) -> str:
        return "available rows" if self.panel is None else "scheduled visits"

    def describe_lags(self, description: Description) -> Description:
        """Say so if a covariance that depends on the lag spans a visit at which no outcome was measured."""
        note = f"Lags count the values of {self.visits.name} at which no one has an outcome too."
        return description.adding(notes=[note] * bool((np.diff(self.visits.steps) > 1).any()))

    def describe(self, method: str) -> Description:
        data, notes = self.data, [] if self.panel is None else self.panel.notes
        if self.panel is None and (dropped := data.measured & ~data.available).any():
            lacking = [name for name in data.covariates if data.source.variable(name).missing[dropped].any()]
            notes = [
                f"{dropped.sum()} rows with an outcome were left out because they lack {', '.join(lacking)}. "
                "That is unbiased only if lacking a covariate is unrelated to the outcome, given the "
                "covariates. method='mi' keeps these rows."
            ]
        return replace(
            super().describe(method),
            nobs=int(self.complete.sum()) if method in ("ipw", "dr") else self.nobs,
            nobs_supplied=len(data.source),
            nobs_complete=int(data.available.sum()),
            clusters=None,
            notes=notes,
            statistics={"Subjects": self.visits.n_subjects, "Visits": len(self.visits.labels)},
        )

    @property
    def predictor(self) -> Predictor:
        return FormulaPredictor(self.design, self.data.source, self.family, self.offset_arguments, False)
