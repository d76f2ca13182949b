"""Intercurrent events (ICH E9(R1)): which outcomes the analysis uses, and which the imputation model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict, TypeVar

import numpy as np

from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.visits.events import AfterEvent, Assume, last_observed, read_events
from smmissing.errors import DataError, IdentificationError
from smmissing.numerics.strategies import LAST_MEAN, MAR, RETRIEVED, STRATEGIES, TO_BASELINE, SubjectEvents

LongitudinalT = TypeVar("LongitudinalT", bound=Longitudinal)
_FOR_ANY_FAMILY = (MAR, "copy_reference")
_FEWEST_RETRIEVED = 2


class EventOptions(TypedDict, total=False):
    assume: Assume
    reference: Mapping[str, object] | None
    baseline: str | float | None
    after_event: AfterEvent


@dataclass(frozen=True, eq=False)
class Events:
    """The subjects' events, with the options that their strategies read.

    Attributes
    ----------
    arm : str or None
        The column that holds the arm.
    arms, reference : ndarray, float
        Its value for each subject, and in the reference arm.
    baseline : str, float or None
        The column or the number to which subjects return.
    assumption : str or None
        None if everything is missing at random.
    """

    subjects: SubjectEvents
    arm: str | None
    arms: np.ndarray
    reference: float
    baseline: str | float | None
    assumption: str | None = None
    notes: Sequence[str] = ()

    @property
    def departs(self) -> bool:
        return bool((self.subjects.strategy != MAR).any())


def split_at_events(
    analysis: LongitudinalT,
    assume: Assume,
    reference: Mapping[str, object] | None,
    baseline: str | float | None,
    after_event: AfterEvent,
) -> tuple[LongitudinalT, LongitudinalT, Events]:
    """Return the analysis on its grid, the same with only the outcomes to be modelled, and the events."""
    if after_event not in ("keep", "discard"):
        raise ValueError(f"after_event must be 'keep' or 'discard', not {after_event!r}.")
    panel, analysis = analysis.on_grid()
    seen, dropout = ~np.isnan(analysis.outcomes), last_observed(analysis.outcomes) + 1
    strategy, first = read_events(assume, panel, analysis.data.ids, dropout)
    if isinstance(assume, str) and assume == MAR and reference is not None:
        raise TypeError("reference= needs an assumption that uses it, such as assume='jump_to_reference'.")
    arm, arms, level = _read_reference(analysis, reference, set(strategy))
    subjects = SubjectEvents(strategy, first, np.unique(arms, return_inverse=True)[1], panel.n_visits)
    events = Events(subjects, arm, arms, level, _read_baseline(analysis, baseline, subjects))
    hidden = seen & (subjects.after if after_event == "discard" else subjects.departed)
    if events.departs or hidden.any():
        panel.visits.require_order("assume=")
    kept = hidden & (after_event == "keep")
    _require_normal(analysis, set(strategy), kept)
    _require_retrieved(analysis, subjects, kept)
    modelled = _without(analysis, hidden)
    fate = "kept in the analysis, but left out of" if kept.any() else "set to missing, in the analysis and in"
    note = f"{hidden.sum()} outcomes after an intercurrent event were {fate} the imputation model's fit."
    assumption = _in_words(events, reference or {}, bool((first == dropout).all()))
    events = replace(events, assumption=assumption, notes=[note] * bool(hidden.any()))
    return analysis if kept.any() else modelled, modelled, events


def _without(analysis: LongitudinalT, hidden: np.ndarray) -> LongitudinalT:
    if not hidden.any():
        return analysis
    panel, remaining = analysis.grid, ~np.isnan(analysis.outcomes) & ~hidden
    for visit in np.flatnonzero(~remaining.any(axis=0)).tolist():
        raise IdentificationError(
            f"All {hidden[:, visit].sum()} outcomes at {panel.name_visit(visit)} follow an intercurrent "
            "event, which leaves none for the imputation model. Check the events' visits."
        )
    return replace(analysis, data=analysis.data.without_outcomes(panel.rows[hidden])).on_grid()[1]


def _require_in_model(analysis: Longitudinal, name: str, option: str) -> None:
    if name not in analysis.design.variables + analysis.auxiliary:
        raise DataError(f"{option} names {name!r}, which is neither a covariate nor an auxiliary. Add it.")


def _read_reference(
    analysis: Longitudinal, reference: Mapping[str, object] | None, strategies: set[str]
) -> tuple[str | None, np.ndarray, float]:
    panel, needing = analysis.grid, sorted(strategies - {MAR, LAST_MEAN})
    if reference is None and not needing:
        return None, np.zeros(panel.n_subjects), 0.0
    if not isinstance(reference, Mapping) or len(reference) != 1:
        who = f"assume={str(needing[0])!r}" if needing else "reference="
        raise TypeError(f"{who} needs the reference arm, as in reference={{'arm': 'placebo'}}.")
    ((arm, level),) = reference.items()
    _require_in_model(analysis, arm, "reference")
    cells, variable = panel.cells(arm), panel.source.variable(arm)
    if (unsteady := (cells != cells[:, :1]).any(axis=1)).any():
        raise DataError(
            f"The arm {arm!r} is missing or changes for {panel.name_subjects(unsteady)}. Give the arm to "
            "which each subject was assigned."
        )
    codes = np.unique(cells[:, 0])
    levels = list(variable.levels or codes.tolist())
    if level not in levels:
        raise DataError(f"{arm!r} has no level {level!r}. Use one of {levels[:12]}.")
    return arm, cells[:, 0], codes[levels.index(level)]


def _read_baseline(
    analysis: Longitudinal, baseline: str | float | None, subjects: SubjectEvents
) -> str | float | None:
    panel, strategy = analysis.grid, subjects.strategy
    returning = (strategy == TO_BASELINE) | ((strategy == LAST_MEAN) & (subjects.first == 0))
    if not returning.any():
        return None
    if baseline is None:
        raise DataError(
            f"{panel.name_subjects(returning)} return to baseline, or have no later mean to carry forward. "
            "Give baseline=: the column with the outcome at baseline, or 0 if the outcome is a change."
        )
    if not isinstance(baseline, str):
        return float(baseline)
    _require_in_model(analysis, baseline, "baseline")
    course = panel.courses.get(baseline)
    if course is None or not course.is_constant or panel.source.variable(baseline).levels is not None:
        raise DataError(f"baseline={baseline!r} must be numeric, with one value for each subject.")
    return baseline


def _require_normal(analysis: Longitudinal, strategies: set[str], kept: np.ndarray) -> None:
    if analysis.family.linear:
        return
    for name in sorted(strategies.difference(_FOR_ANY_FAMILY)):
        raise DataError(
            f"assume={str(name)!r} is defined for normal outcomes only. Use assume='copy_reference'."
        )
    if kept.any():
        raise DataError(
            f"{analysis.grid.name_subjects(kept.sum(axis=1) > 0)} were measured after their event. Only "
            "normal outcomes can be imputed given such values. Use after_event='discard', or move those "
            "events."
        )


def _require_retrieved(analysis: Longitudinal, subjects: SubjectEvents, kept: np.ndarray) -> None:
    panel, after = analysis.grid, subjects.after & (subjects.strategy == RETRIEVED)[:, None]
    for arm in np.unique(subjects.arms):
        own = after & (subjects.arms == arm)[:, None]
        count, lost = (own & kept).sum(axis=0), own & ~kept
        for visit in np.flatnonzero(lost.any(axis=0) & (count < _FEWEST_RETRIEVED)).tolist():
            raise IdentificationError(
                f"At {panel.name_visit(visit)}, {panel.name_subjects(lost[:, visit])} of one arm are to be "
                f"imputed from retrieved dropouts, but that arm has {count[visit]} measured after the event, "
                f"and needs {_FEWEST_RETRIEVED}. Give these subjects another strategy."
            )


def _in_words(events: Events, reference: Mapping[str, object], is_at_dropout: bool) -> str | None:
    if not events.departs:
        return None
    subjects, start = events.subjects, events.baseline
    names = {
        "reference": " ".join(f"{arm} = {level}" for arm, level in reference.items()),
        "baseline": f"their arm's mean {start}" if isinstance(start, str) else f"{start or 0:g}",
    }
    has_event, is_mixed = subjects.first < subjects.n_visits, len(set(subjects.strategy)) > 1
    counts = {name: int(((subjects.strategy == name) & has_event).sum()) for name in STRATEGIES}
    fates = [
        f"{f'{count} ' * is_mixed}subjects {STRATEGIES[name].text.format(**names)}"
        for name, count in counts.items()
        if name != MAR and name in subjects.strategy
    ]
    when = "dropping out" if is_at_dropout else "an intercurrent event"
    return f"After {when}, {'; '.join(fates)}. All else is missing at random."
