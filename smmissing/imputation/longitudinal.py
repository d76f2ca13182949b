"""Imputing repeated measures, with one row per subject, at random or by reference to another arm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.longitudinal import Longitudinal
from smmissing.analysis.regression import Regression
from smmissing.data.completion import Cells, decode_cells
from smmissing.data.expression import Values
from smmissing.data.visits.panel import Panel
from smmissing.data.visits.wide import Lengthener
from smmissing.errors import DataError
from smmissing.imputation.layout import Hidden, Layout
from smmissing.imputation.setup import Setup, Translation
from smmissing.joint.formula_plan import Models
from smmissing.joint.longitudinal.after_dropout import AfterDropout, Reference
from smmissing.joint.longitudinal.plan import RepeatedPlan, plan_repeated
from smmissing.joint.plan import Plan

ASSUMPTIONS = {
    "mar": "",
    "jump_to_reference": "have the mean of {reference} at once (jump to reference)",
    "copy_reference": "go on as if they had always been in {reference} (copy reference)",
    "copy_increments": "keep what they had gained, and then change as {reference} does (copy increments)",
}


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


def _read_reference(
    panel: Panel, analysis: Regression, assume: str, reference: Mapping[str, Any] | None
) -> Reference | None:
    if assume not in ASSUMPTIONS:
        raise ValueError(f"assume must be one of {', '.join(map(repr, ASSUMPTIONS))}, not {assume!r}.")
    if assume == "mar":
        if reference is not None:
            raise TypeError(
                "reference= needs an assumption that uses it, such as assume='jump_to_reference'."
            )
        return None
    if not isinstance(reference, Mapping) or len(reference) != 1:
        raise TypeError(f"assume={assume!r} needs the reference arm, as in reference={{'arm': 'placebo'}}.")
    if assume != "copy_reference" and not analysis.family.linear:
        raise DataError(
            f"assume={assume!r} is defined for normal outcomes only. Use assume='copy_reference'."
        )
    ((arm, level),) = reference.items()
    if arm not in analysis.design.variables + analysis.auxiliary:
        raise DataError(f"reference names {arm!r}, which is neither a covariate nor an auxiliary. Add it.")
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
    return Reference(assume, arm, codes[levels.index(level)], cells[:, 0])


def set_up_visits(
    analysis: Longitudinal, models: Models, assume: str = "mar", reference: Mapping[str, Any] | None = None
) -> Setup:
    """Plan baseline covariates and then each visit in turn. `assume` says what follows a subject's last."""
    panel, analysis = analysis.on_grid()
    analysis.require_offset_known("method='mi'")
    chosen, assumption = _read_reference(panel, analysis, assume, reference), None
    if chosen is not None and reference is not None:
        panel.visits.require_order(f"assume={assume!r}")
        fate = ASSUMPTIONS[assume].format(reference=f"{chosen.arm} = {reference[chosen.arm]}")
        assumption = f"After dropping out, subjects {fate}. All else is missing at random."
    require_identified(analysis)
    planned = plan_repeated(panel, analysis, models, None if chosen is None else chosen.arm)

    wide, seen = planned.wide, ~np.isnan(analysis.outcome.observed).reshape(panel.rows.shape)
    if planned.hidden is None:
        seen = ~np.isnan(panel.cells(planned.outcome))
    last_seen = np.where(seen, np.arange(panel.n_visits), -1).max(axis=1)
    visit_of = {name: visit for names in wide.spread.values() for visit, name in enumerate(names)}
    plan = replace(planned.plan, finish=AfterDropout(visit_of, last_seen, chosen))

    lengthen = wide.lengthener([*(v for v in analysis.incomplete if v != planned.hidden), planned.outcome])
    translate = Translation({}, {planned.outcome: analysis.outcome.key} if planned.hidden else {}, lengthen)
    return Setup(analysis, plan, _layout(panel, analysis, planned), translate, planned.notes, assumption)


def _layout(panel: Panel, analysis: Longitudinal, planned: RepeatedPlan) -> Layout:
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
        lengthen=wide.lengthener(wide.courses),
    )
