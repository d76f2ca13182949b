"""Informative censoring: a step in the hazard at censoring, by multiple imputation (Jackson et al. 2014)."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from numbers import Real
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from smmissing.analysis.survival import TimeToEvent
from smmissing.data.arguments import read_numbers, read_subgroup
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Expression, Values
from smmissing.data.follow_up import STATUS, STOP
from smmissing.errors import DataError
from smmissing.imputation.pooling import check_m
from smmissing.margins.statistics import fitted_data
from smmissing.models.base import Model
from smmissing.numerics.survival.risk_sets import CENSORED, EVENT, Spells, running
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.base import Results
from smmissing.results.pooled import PooledResults
from smmissing.results.records import Estimate
from smmissing.results.tipping import TippingResults
from smmissing.sensitivity.quantities import Term, track
from smmissing.sensitivity.refits import Axis, Refits, split_by
from smmissing.sensitivity.surface import Point
from smmissing.sensitivity.tipping import trace_tipping

IMPUTATIONS = 50
# At this log hazard ratio nearly every censored row fails at once, or never.
_MOST_LOG_RATIO = 6.0


def _pace(log_ratios: np.ndarray) -> np.ndarray:
    return np.tanh(log_ratios / 4) + 1e-3 * log_ratios


@dataclass(frozen=True, eq=False)
class _Future:
    """One imputation's hazards after censoring, with random numbers that every hazard ratio shares.

    Attributes
    ----------
    rows : ndarray
        The censored rows, which are followed on to the times `until`.
    members : ndarray of shape (axes, rows)
    waits : list
        For each cause: its event times, its cumulative hazard over them, and for each row the first and last
        of those times and the baseline hazard that it would survive at a ratio of one.
    """

    values: Values
    spells: Spells
    rows: np.ndarray
    until: np.ndarray
    members: np.ndarray
    waits: list[tuple[np.ndarray, ...]]

    def at(self, point: Point) -> Values:
        """Return the completed data with the censored rows followed up."""
        stop, status, ends = self.spells.stop.copy(), self.spells.status.copy(), self.until.copy()
        for cause, (times, hazard, first, last, wait) in enumerate(self.waits, EVENT):
            # Only the hazard of the event of interest changes.
            wait = wait * np.exp(-np.array(point) @ self.members * (cause == EVENT))
            slot = np.maximum(np.searchsorted(hazard, hazard[first] + wait) - 1, first)
            time = np.where(slot < last, np.append(times, np.inf)[slot], np.inf)
            is_sooner = (time < ends) | ((time == ends) & (status[self.rows] == CENSORED))
            ends[is_sooner], status[self.rows[is_sooner]] = time[is_sooner], cause
        stop[self.rows] = ends
        return {**self.values, STOP: stop, STATUS: status}


@dataclass(frozen=True, eq=False)
class _FollowedUp:
    """The completed data sets at one point."""

    analyses: Sequence[Estimate]
    futures: Sequence[_Future]
    point: Point

    def values(self, number: int) -> Values:
        return self.futures[number].at(self.point)


def _draw_future(
    analysis: TimeToEvent,
    values: Values,
    subgroups: Sequence[Expression | None],
    until: np.ndarray,
    rng: np.random.Generator,
) -> _Future:
    """Draw the hazards by a Bayesian bootstrap, which unlike the ordinary one keeps every event time."""
    sampling, spells = analysis.sampling, analysis.follow_up.spells(ALL_ROWS, values)
    units = np.arange(sampling.size) if sampling.groups is None else sampling.groups
    weights = sampling.row_weights * rng.standard_exponential(units.max() + 1)[units]
    members = np.ones((len(subgroups), analysis.nobs), dtype=bool)
    for own, subgroup in zip(members, subgroups, strict=True):
        if subgroup is not None:
            own &= (
                subgroup.evaluate(
                    {v: values.get(v, analysis.source.variable(v).values) for v in subgroup.variables}
                )
                == 1
            )
    is_last = analysis.last_row == np.arange(analysis.nobs)
    rows = np.flatnonzero(is_last & (spells.status == CENSORED) & (spells.stop < until) & members.any(axis=0))
    waits, by_cause = [], replace(analysis, is_subdistribution=False)
    for cause in range(EVENT, spells.status.max() + 1):
        baseline = by_cause.hazard(ALL_ROWS, values, weights, None, cause).baseline
        timeline, eta, stratum = baseline.timeline, baseline.risk.eta, spells.stratum[rows]
        centre = np.median(eta)
        rises = baseline.by_slot(baseline.jumps[None])[0] * np.exp(
            np.minimum(centre - baseline.risk.level, 20)
        )
        if not len(baseline.theta):
            rises = -np.log1p(-np.minimum(rises, 1 - 1e-12))
        wait = rng.standard_exponential(len(rows)) * np.exp(np.minimum(centre - eta[rows], 300))
        span = (timeline.slots_until(stratum, time[rows]) for time in (spells.stop, until))
        waits.append((timeline.times, running(rises), *span, wait))
    # No one is followed past the last time that their stratum has seen.
    ends = np.zeros(spells.stratum.max() + 1)
    np.maximum.at(ends, spells.stratum, spells.stop)
    return _Future(
        values, spells, rows, np.minimum(until, ends[spells.stratum])[rows], members[:, rows], waits
    )


class _AfterCensoring(Refits):
    """Pools the fits to the followed-up data at each log hazard ratio."""

    def __init__(
        self,
        start: Results,
        analysis: TimeToEvent,
        futures: Sequence[_Future],
        term: Term,
        axes: Sequence[Axis],
        null: float | None,
    ) -> None:
        self._start, self._analysis, self._futures = start, analysis, futures
        baseline = self._refit((0.0,) * len(axes))
        super().__init__(baseline, track(term, baseline, null), axes)

    def _refit(self, point: Point) -> Results:
        analysis, near = self._analysis, self._start.estimates.params
        cov_type = (self._start.cov_type or "").removeprefix("cluster ")
        cov_type = analysis.read_cov_type(cov_type if cov_type in analysis.cov_types else None)
        fits = [analysis.estimate(ALL_ROWS, future.at(point), cov_type, near) for future in self._futures]
        params, covs = np.array([fit.params for fit in fits]), np.array([fit.cov for fit in fits])
        df = analysis.df(analysis.sampling, cov_type)
        result = PooledResults(
            analysis.names, params, covs, df, self._start.description, **analysis.result_parts
        )
        result.completions = _FollowedUp(fits, self._futures, point)
        return result

    def likely_side(self) -> int:
        return 1 if (self((self.axes[0].step,))[0] - self((0.0,))[0]) * self((0.0,))[0] < 0 else -1


def censoring_tipping_point(
    model: Model | Results,
    term: Term,
    *,
    subgroup: str | Sequence[str] | None = None,
    by: str | None = None,
    until: Any = None,
    m: int | None = None,
    rng: Seed = None,
    null: float | None = None,
    grid: ArrayLike | None = None,
    points: int = 25,
    alpha: float = 0.05,
    exact: bool = False,
) -> TippingResults:
    """Trace an estimate as censored subjects' hazards depart from those of subjects who were followed on.

    The parameter is the log of the ratio by which a subject's hazard changes when they are censored. Their
    later times are imputed from the fitted hazards under that ratio, and the fits are pooled.

    Parameters
    ----------
    model : model or result
        Of `smmissing.cox` or `smmissing.kaplan_meier`. A result must be of mi or cc.
    term : str or function
        As for `smmissing.tipping_point`, such as ``"arm"`` or
        ``lambda fit: fit.rmst(5, contrast="difference")``.
    subgroup : str, or two of them, optional
        The subjects whose hazard changes, such as ``"arm == 'active'"``. By default, all that are censored.
    by : str, optional
        A column with two values, short for those two subgroups.
    until : number or column, optional
        When each subject's follow-up was planned to end. Censoring at that time is taken as harmless. By
        default it is the last time in the data, so that all earlier censoring is in doubt.
    m : int, optional
        The number of imputations: by default 50, or as many as the result has if that is more.
    rng : int or Generator, optional
        The seed.
    null, grid, points, alpha, exact
        As for `smmissing.tipping_point`.

    Returns
    -------
    TippingResults

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.cox("Surv(time, status == 2) ~ age + edema", smm.datasets.load("pbc"))
    >>> tipping = smm.censoring_tipping_point(model, "age", subgroup="age < 50", m=10, rng=0)
    >>> bool(0 < tipping.significance < tipping.sign)
    True
    """
    check_m(m)
    seed = resolve_seed(rng)[1]
    own = model.analysis if isinstance(model, Results) else getattr(model, "whole", None)
    if not isinstance(own, TimeToEvent) or (isinstance(model, Results) and model.method not in ("mi", "cc")):
        raise TypeError(
            "censoring_tipping_point takes a model of smm.cox or smm.kaplan_meier, or its fit by mi or cc."
        )
    start = (
        copy.copy(model)
        if isinstance(model, Results)
        else model.run("mi", {"m": m or IMPUTATIONS, "rng": seed})
    )
    analysis = cast("TimeToEvent", start.analysis)
    if analysis.subset is not None:
        raise DataError("The subset is unknown in some rows. Choose the rows by fully observed columns.")
    completed = [data.values for data in fitted_data(start)]
    if start.completions is None and analysis.incomplete:
        analysis = analysis.take(np.flatnonzero(analysis.complete))
    chosen = _choose_subgroups(analysis, subgroup, by)
    subgroups = [None if rows is None else _read_subgroup(analysis, rows) for rows in chosen]
    ends, generator = _read_until(analysis, until), np.random.default_rng([seed, 1])
    count = m or max(IMPUTATIONS, len(completed))
    futures = [
        _draw_future(analysis, values, subgroups, ends, generator)
        for values in islice(cycle(completed), count)
    ]
    axes = []
    for rows, members in zip(chosen, futures[0].members, strict=True):
        where = "" if rows is None else f" where {rows}"
        if not members.any():
            raise DataError(f"No row is censored early{where}, so its hazard afterwards changes nothing.")
        name = "log_ratio" + f"[{rows}]" * (len(chosen) > 1)
        label = f"Log hazard ratio after censoring{where}"
        axes.append(Axis(analysis.follow_up.times[-1], rows, name, label, 1.0, _MOST_LOG_RATIO, _pace))
    assumption = "Apart from this change of hazard, censoring is independent of the event, given the terms."
    given = start.description
    if start.analysis is not None and start.analysis.incomplete:
        start.description = replace(given, seed=seed, assumption=f"{assumption} {given.assumption}")
    else:
        start.description = replace(
            given, seed=seed, assumption=assumption, notes=analysis.describe("mi").notes
        )
    return trace_tipping(
        _AfterCensoring(start, analysis, futures, term, axes, null), grid, points, alpha, exact
    )


def _choose_subgroups(
    analysis: TimeToEvent, subgroup: str | Sequence[str] | None, by: str | None
) -> Sequence[str | None]:
    if by is not None:
        if subgroup is not None:
            raise TypeError("Give by or subgroup, not both.")
        return split_by(analysis.source, by)
    if subgroup is None or isinstance(subgroup, str):
        return [subgroup]
    if len(subgroup) not in (1, 2):
        raise TypeError("Give one subgroup, or two.")
    return subgroup


def _read_subgroup(analysis: TimeToEvent, condition: str) -> Expression:
    """A subgroup may read columns that the fit imputes, but no other incomplete ones."""
    expression = Expression(condition, analysis.source)
    if expression.levels != (False, True) or not set(expression.variables) & set(analysis.incomplete):
        read_subgroup(analysis.source, condition)
    elif unknown := [
        v
        for v in expression.variables
        if v not in analysis.incomplete and analysis.source.variable(v).missing.any()
    ]:
        raise DataError(
            f"The subgroup {condition!r} reads {unknown[0]!r}, which is incomplete and not in the formula."
        )
    return expression


def _read_until(analysis: TimeToEvent, until: Any) -> np.ndarray:
    if until is None or isinstance(until, Real):
        return np.full(analysis.nobs, analysis.follow_up.stop.max() if until is None else float(until))
    return read_numbers(analysis.source, until, "until")
