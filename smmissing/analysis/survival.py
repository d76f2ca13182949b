"""Analyses of a censored time to an event."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.analysis.regression import Regression
from smmissing.data.design import ALL_ROWS, Design, Rows, TermCode
from smmissing.data.expression import Expression, Values
from smmissing.data.follow_up import STATUS, STRATUM, Classes, FollowUp
from smmissing.data.outcome import Outcome
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.data.subjects import find_subjects, first_rows, require_subjects
from smmissing.errors import FormulaError, IdentificationError
from smmissing.numerics.families import resolve_family
from smmissing.numerics.scaling import Whitening, whiten
from smmissing.numerics.survival.cox import Baseline, Residuals, fit_cox, name_direction
from smmissing.numerics.survival.risk_sets import (
    CENSORED,
    EVENT,
    PlacedSpells,
    Spells,
    SubdistributionTimeline,
    Timeline,
)
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Self

# With fewer rows than this to a stratum, as in matched sets, no stratum's own hazard can be estimated.
_FEWEST_IN_STRATUM = 20
_MOST_STRATA_AS_TERMS = 50


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeToEvent(Regression):
    """Proportional hazards within strata. The `outcome` marks events; the design's intercept is not fitted.

    Attributes
    ----------
    subjects : ndarray or None
        Subject codes, if a subject may have several rows.
    """

    title = "Time to event"
    has_residuals = False

    follow_up: FollowUp
    subjects: np.ndarray | None = None
    is_efron: bool = False
    is_subdistribution: bool = False

    @classmethod
    def of(
        cls, formula: str, source: Source, follow_up: FollowUp, terms: Sequence[TermCode], **fields: Any
    ) -> Self:
        """Code `terms` as if they had an intercept, since the baseline hazard stands for one."""
        analysis = cls(
            source=source,
            formula=formula,
            outcome=Outcome(f"I(({follow_up.ending.code}) == {follow_up.causes[0]!r})", source),
            design=Design([(), *filter(None, terms)], source),
            family=resolve_family("poisson"),
            follow_up=follow_up,
            **fields,
        )
        # A stop that is computed, as an age at exit is, may share columns with the terms.
        for name in set(analysis.covariates) & {*follow_up.ending.variables, follow_up.times[-1]}:
            raise FormulaError(
                f"{name!r} is part of the outcome {follow_up.name!r}, and so cannot explain it. For an "
                "effect that changes with time, split the follow-up into Surv(start, stop, event) rows."
            )
        return analysis

    @property
    def names(self) -> Sequence[str]:
        return self.design.names[1:]

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.follow_up.variables + self.covariates))

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.design.variables + self.follow_up.strata_variables))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(super().columns + self.variables))

    @property
    def outcome_name(self) -> str:
        return self.follow_up.name

    @cached_property
    def broad_strata(self) -> tuple[Classes, ...]:
        """The stratifying factors whose levels are few and large enough to be terms of a nuisance model."""
        most = np.clip(self.nobs / _FEWEST_IN_STRATUM, 6, _MOST_STRATA_AS_TERMS)
        are_groups = len(self.design.names) == 1
        return tuple(each for each in self.follow_up.strata if are_groups or len(each.labels) <= most)

    @cached_property
    def class_factors(self) -> tuple[Expression, ...]:
        """The event and the broad strata, as categories."""
        varying = [c for c in (self.follow_up.ending, *self.broad_strata) if len(c.labels) > 1]
        return tuple(Expression(f"C({classes.code})", self.source) for classes in varying)

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return *super().expressions, *self.class_factors

    @property
    def own_terms(self) -> tuple[TermCode, ...]:
        own = [(e.name,) for e in self.class_factors] + [t.factors for t in self.design.terms if t.factors]
        return tuple(dict.fromkeys(own))

    @property
    def fewest_cases(self) -> int:
        """Scoring any cases takes a pass over all the event times."""
        return max(super().fewest_cases, self.nobs // 2)

    def on_rows(self, used: np.ndarray, sampling: Sampling) -> Self:
        stated = None if self.subjects is None else self.subjects[used]
        analysis = Regression.on_rows(replace(self, subjects=None), used, sampling)
        analysis.follow_up.require_valid(analysis.source)
        subjects = find_subjects(analysis.follow_up, analysis.source, stated, sampling.groups)
        return replace(analysis, subjects=subjects)

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        taken, subjects = super().take(rows, sampling), self.subjects
        if subjects is not None:
            # A subject whose cluster is drawn twice becomes two subjects.
            groups = taken.sampling.groups
            subjects = pd.factorize(subjects[rows] + (0 if groups is None else groups * len(subjects)))[0]
        return replace(taken, follow_up=self.follow_up.take(rows), subjects=subjects)

    @cached_property
    def first_row(self) -> np.ndarray:
        """For each row, the first of its subject's."""
        if self.subjects is not None:
            return first_rows(self.subjects, self.follow_up.stop)
        if self.sampling.groups is None:
            require_subjects(self.follow_up)
        return np.arange(self.nobs)

    @cached_property
    def last_row(self) -> np.ndarray:
        """For each row, the last of its subject's."""
        return self.first_row if self.subjects is None else first_rows(self.subjects, -self.follow_up.stop)

    @cached_property
    def is_lost(self) -> np.ndarray:
        """Marks each subject's last row, if it is censored while others are still followed."""
        stop, is_last = self.follow_up.stop, self.last_row == np.arange(self.nobs)
        return is_last & (self.follow_up.status == CENSORED) & (stop < stop.max())

    @cached_property
    def _stratum_sizes(self) -> np.ndarray:
        """The size of each row's stratum, where that is known."""
        stratum = self.follow_up.stratum(ALL_ROWS, {})
        return np.bincount(stratum[stratum >= 0])[stratum[stratum >= 0]]

    @cached_property
    def n_strata(self) -> int:
        return round(np.sum(1 / self._stratum_sizes)) if self.follow_up.strata else 1

    @cached_property
    def is_narrowly_stratified(self) -> bool:
        is_broad = len(self.broad_strata) == len(self.follow_up.strata)
        return not is_broad and bool(np.median(self._stratum_sizes) < _FEWEST_IN_STRATUM)

    def pooled_spells(self) -> Spells:
        """Return the follow-up within those strata that are fully observed, unless they are narrow."""
        follow_up = self.follow_up
        strata = self.broad_strata if self.is_narrowly_stratified else follow_up.strata
        stratum = follow_up.stratum(ALL_ROWS, {}, [each for each in strata if each.observed.min() >= 0])
        return follow_up.spells()._replace(stratum=stratum)

    def hazard(
        self,
        rows: Rows,
        values: Values,
        weights: np.ndarray,
        start: np.ndarray | None = None,
        cause: int = EVENT,
    ) -> Hazard:
        """Fit the hazard of one cause. The arguments are those of `fit`."""
        X, spells = self.design.matrix(rows, values), self.follow_up.spells(rows, values)
        if cause == EVENT:
            self.follow_up.require_events(spells.status)
        n_events, names = int((spells.status == cause).sum()), self.design.names[1:]
        if n_events <= len(names):
            raise IdentificationError(
                f"The model has {len(names)} coefficients but only {n_events} events in the {len(X)} rows "
                "used, which leaves nothing to estimate their errors from. Use fewer terms."
            )
        placed = self.place(rows, values, weights, cause)
        whitening = whiten(X, names=self.design.names)
        Z = whitening.apply(X).T[1:]
        if not names:
            return Hazard(self, Baseline(placed, Z, weights, np.zeros(0), self.is_efron), whitening)

        def named(direction: np.ndarray) -> str:
            return name_direction(whitening.transform[1:, 1:] @ direction, X[:, 1:].std(axis=0), names)

        near = None if start is None else whitening.inverse[1:, 1:] @ start
        return Hazard(self, fit_cox(placed, Z, weights, self.is_efron, near, named), whitening)

    def place(self, rows: Rows, values: Values, weights: np.ndarray, cause: int = EVENT) -> PlacedSpells:
        """Return `rows` on the timeline of their own events."""
        follow_up = self.follow_up
        is_whole = isinstance(rows, slice) and cause == EVENT and not self.is_subdistribution
        if is_whole and values.keys().isdisjoint(
            (STATUS, STRATUM, *follow_up.variables, *follow_up.strata_variables)
        ):
            return self._placed
        spells = follow_up.spells(rows, values)
        timeline = (
            SubdistributionTimeline(spells, weights) if self.is_subdistribution else Timeline(spells, cause)
        )
        return timeline.place(spells)

    @cached_property
    def _placed(self) -> PlacedSpells:
        """Shared by the imputations of covariates."""
        spells = self.follow_up.spells(ALL_ROWS)
        return Timeline(spells).place(spells)

    @property
    def complete_case_assumption(self) -> str:
        return "Given the covariates, whether a row is complete does not depend on its time or event."

    def describe(self, method: str) -> Description:
        follow_up, notes = self.follow_up, []
        status = follow_up.status[self.complete if method == "cc" else ALL_ROWS]
        statistics: dict[str, float | str] = {"Events": int((status == EVENT).sum())}
        if len(follow_up.causes) > 1:
            statistics["Competing events"] = int((status > EVENT).sum())
            notes.append(self._competing_note(follow_up.causes[0], follow_up.causes[1:]))
        if (status < 0).any():
            statistics["Unknown status"] = int((status < 0).sum())
        return replace(super().describe(method), event=None).adding(statistics=statistics, notes=notes)

    def _competing_note(self, cause: Hashable, others: tuple[Hashable, ...]) -> str:
        text = f"The event is {self.follow_up.ending.code} = {cause}; competing with it: "
        text += f"{', '.join(map(str, others))}."
        if CENSORED not in self.follow_up.status_of:
            text += f" No row is censored: if {others[0]} means censored, pass censored={others[0]!r}."
        return text


@dataclass(frozen=True, eq=False)
class Hazard:
    """One cause's fitted hazard, which can be evaluated on any of the analysis's rows."""

    analysis: TimeToEvent
    baseline: Baseline
    whitening: Whitening

    @property
    def transform(self) -> np.ndarray:
        """Turns the baseline's ``theta`` into the coefficients."""
        return self.whitening.transform[1:, 1:]

    @cached_property
    def inverse_information(self) -> np.ndarray:
        return np.linalg.inv(self.baseline.information())

    @property
    def spells(self) -> Spells:
        return self.baseline.risk.placed.spells

    def columns(self, rows: Rows, values: Values) -> np.ndarray:
        """Return the whitened design, with shape (columns, rows)."""
        return self.whitening.apply(self.analysis.design.matrix(rows, values)).T[1:]

    def place(self, rows: Rows, values: Values) -> PlacedSpells:
        return self.baseline.timeline.place(self.analysis.follow_up.spells(rows, values))

    def residuals(self, rows: Rows, values: Values) -> Residuals:
        """A row whose terms are undefined is put at the mean."""
        return self.baseline.residuals_of(
            self.place(rows, values), np.nan_to_num(self.columns(rows, values), posinf=0, neginf=0)
        )
