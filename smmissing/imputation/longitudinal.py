"""Imputing repeated measures, with one row per subject, under each subject's strategy for missing visits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from smmissing.analysis.events import split_at_events
from smmissing.analysis.identification import require_identified
from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.completion import Cells, decode_cells
from smmissing.data.expression import Values
from smmissing.data.visits.events import AfterEvent, Assume, last_observed
from smmissing.data.visits.wide import Lengthener
from smmissing.errors import DataError, IdentificationError
from smmissing.imputation.layout import Hidden, Layout
from smmissing.imputation.setup import Setup, Translation
from smmissing.joint.formula_plan import Models
from smmissing.joint.longitudinal.after_dropout import AfterDropout
from smmissing.joint.longitudinal.plan import RepeatedPlan, plan_repeated
from smmissing.joint.plan import Plan


@dataclass(frozen=True, eq=False, kw_only=True)
class _LongLayout(Layout):
    """`source` has every subject and visit, in the order of `grid`, which has the formula's columns."""

    grid: Layout
    lengthen: Lengthener

    def targets(self, column: str) -> Sequence[str]:
        return self.wide.get(column, [column])

    def cells(self, plan: Plan, values: Values, number: int) -> Cells:
        grid, long = self.grid, self.lengthen(values)
        if grid.hidden is not None and (variable := grid.source.variable(grid.hidden.column)).missing.any():
            long[variable.name] = variable.values.copy()
            long[variable.name][variable.missing] = grid.reveal(Plan(grid.source, ()), long, number)[0]
        cells = {}
        for name in grid.columns:
            own, variable = self.source.variable(name), grid.source.variable(name)
            filled = long.get(name, variable.values)[own.missing]
            if own.levels is not None and variable.levels is not None:
                codes = np.array([*map(own.levels.index, variable.levels), np.nan])
                filled = codes[np.nan_to_num(filled, nan=-1).astype(int)]
            if len(filled):
                cells[name] = filled
        return decode_cells(self.source, cells)

    def reveal(self, plan: Plan, values: Values, number: int) -> NoReturn:
        assert self.hidden is not None
        raise DataError(
            f"The outcome is imputed as {self.hidden.outcome.name!r}, so shift it on that scale: "
            f"delta={{{self.hidden.outcome.name!r}: ...}}."
        )


def set_up_visits(
    analysis: Longitudinal,
    models: Models,
    assume: Assume = "mar",
    reference: Mapping[str, object] | None = None,
    baseline: str | float | None = None,
    after_event: AfterEvent = "keep",
) -> Setup:
    """Plan baseline covariates and then each visit in turn. The options say what follows an event."""
    analysis, modelled, events = split_at_events(analysis, assume, reference, baseline, after_event)
    analysis.require_offset_known("method='mi'")
    require_identified(modelled)
    panel = modelled.grid
    planned = plan_repeated(panel, modelled, models, events.arm, is_fixed=events.departs)
    if events.baseline is not None and planned.hidden is None and not analysis.outcome.expression.is_raw:
        raise DataError(
            f"{analysis.outcome.name!r} has incomplete parts, so {planned.outcome!r} itself is imputed. To "
            f"return it to baseline, make {planned.outcome!r} the outcome."
        )

    # What is imputed: the outcome as the formula transforms it, or else its own column.
    observed, used = (
        each.grid.cells(planned.outcome) if planned.hidden is None else each.outcomes
        for each in (analysis, modelled)
    )
    wide, kept = planned.wide, np.where(np.isnan(used), observed, np.nan)
    finish = AfterDropout(
        {name: visit for names in wide.spread.values() for visit, name in enumerate(names)},
        last_observed(used),
        events,
        kept,
        wide.source.variable(events.baseline).values if isinstance(events.baseline, str) else None,
    )
    if events.departs and analysis.family.linear:
        for visit in (v for v in range(panel.n_visits) if wide.column(planned.outcome, v) is None):
            raise IdentificationError(
                f"{analysis.outcome.name!r} has one value at {panel.name_visit(visit)}, so it has no "
                "variance there. Drop that visit."
            )
    fixed = {planned.outcome: kept.ravel()}
    names = [*(v for v in analysis.incomplete if v != planned.hidden), planned.outcome]
    renamed = {planned.outcome: analysis.outcome.key} if planned.hidden else {}
    return Setup(
        analysis,
        replace(planned.plan, finish=finish),
        _layout(analysis, planned, wide.lengthener(wide.courses, fixed)),
        Translation({}, renamed, wide.lengthener(names, fixed)),
        [*planned.notes, *events.notes],
        events.assumption,
    )


def _layout(analysis: Longitudinal, planned: RepeatedPlan, lengthen: Lengthener) -> Layout:
    panel = analysis.grid
    hidden = None if planned.hidden is None else Hidden(planned.hidden, planned.outcome, analysis.outcome)
    wide, column = planned.wide, planned.hidden or planned.outcome
    spread = {column if name == planned.outcome else name: names for name, names in wide.spread.items()}
    return _LongLayout(
        panel.full_source(),
        panel.subject,
        panel.visit,
        spread,
        {column: analysis.family},
        hidden,
        grid=Layout(panel.source, hidden=hidden, columns=analysis.variables + analysis.auxiliary),
        lengthen=lengthen,
    )
