"""The sequential model for repeated measures: baseline covariates, and then one visit after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.checks import require_pairs_observed
from smmissing.data.columns import Variable
from smmissing.data.screening import require_imputable
from smmissing.data.visits.panel import Panel
from smmissing.data.visits.wide import Wide
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.joint.formula_plan import Models
from smmissing.joint.longitudinal.visit_terms import VisitTerms
from smmissing.joint.plan import Covariate, Node, Plan, add_variables, read_models


@dataclass(frozen=True, eq=False)
class RepeatedPlan:
    """A plan on wide data.

    Attributes
    ----------
    outcome : str
        The variable of `wide` that is imputed for the outcome: a column, or a stand-in for a transformed one.
    hidden : str or None
        The column behind such a stand-in.
    """

    plan: Plan
    wide: Wide
    outcome: str
    hidden: str | None
    notes: Sequence[str]


def plan_repeated(
    panel: Panel, analysis: Regression, models: Models, arm: str | None, *, is_fixed: bool
) -> RepeatedPlan:
    """Return the plan for mi. Strategies other than missing at random need one that `is_fixed` as linear."""
    require_pairs_observed(analysis.source, analysis.variables)
    require_imputable(analysis.source, analysis.design.variables + analysis.auxiliary, targets=())
    planner = _Planner(panel, analysis, read_models(analysis.source, models), arm, is_fixed)
    planner.add_baseline()
    for visit in range(panel.n_visits):
        planner.add_covariates(visit)
        planner.add_outcome(visit)
    repairs = planner.terms.repairs
    notes = [f"{text} at {panel.visits.name} = {', '.join(visits)}." for text, visits in repairs.items()]
    return RepeatedPlan(planner.plan, planner.wide, planner.outcome.name, planner.hidden, notes)


def _choose_outcome(panel: Panel, analysis: Regression) -> tuple[Variable, str | None]:
    """Return what is imputed for the outcome, and the column that it hides if it is not one."""
    outcome, source = analysis.outcome, analysis.source
    varying = [v for v in outcome.variables if v not in panel.courses and v not in analysis.design.variables]
    if not varying:
        raise FormulaError(
            f"The outcome {outcome.name!r} reads no column of its own that varies over visits."
        )
    raw = source.variable(varying[-1])
    if np.array_equal(raw.values, outcome.observed, equal_nan=True):
        return Variable(raw.name, raw.values, bounds=raw.bounds), None
    if (raw.missing == np.isnan(outcome.observed)).all():
        return Variable(source.with_variable("outcome", outcome.observed)[1], outcome.observed), raw.name
    if not analysis.family.linear or raw.levels is not None or outcome.event is not None:
        raise DataError(
            f"The columns of the outcome {outcome.name!r} are missing in different rows. Compute it as a "
            "column, and name its parts in auxiliary=."
        )
    # A change from a missing baseline is unknown, but the later measurement is not.
    return raw, None


class _Planner:
    def __init__(
        self,
        panel: Panel,
        analysis: Regression,
        wishes: Mapping[str, Covariate],
        arm: str | None,
        is_fixed: bool,
    ) -> None:
        self.panel, self.analysis, self.wishes, self.is_fixed = panel, analysis, wishes, is_fixed
        self.outcome, self.hidden = _choose_outcome(panel, analysis)
        source, own = analysis.source, self.hidden or self.outcome.name
        parts = [v for v in analysis.outcome.variables if v != own and v not in analysis.design.variables]
        extra = [v for v in (*parts, *analysis.auxiliary) if v not in panel.courses or panel.courses[v].base]
        self.covariates = [*analysis.design.variables, *extra]
        self._check_wishes(own)
        self.wide = Wide(panel, [*map(source.variable, self.covariates), self.outcome])
        self.terms = VisitTerms(panel, analysis, self.wide, self.outcome, parts + ([arm] if arm else []), arm)
        self.plan = Plan(self.wide.source, (), self.terms.expressions)

    def _check_wishes(self, own: str) -> None:
        for name, wish in self.wishes.items():
            if name not in (*self.covariates, own):
                raise FormulaError(
                    f"models names {name!r}, which is neither in the formula nor an auxiliary."
                )
            if name not in self.panel.courses and (wish.terms or (name == own and wish.law != "auto")):
                raise FormulaError(
                    f"models gives a model for {name!r}, which varies over visits and so is modelled on the "
                    f"earlier ones. Give it only {'' if name == own else 'law= or '}bounds=, through "
                    "smmissing.covariate."
                )

    def _varying(self, visit: int) -> list[str]:
        """The wide columns of the covariates that follow no rule, at one visit."""
        columns = (self.wide.column(name, visit) for name in self.covariates if name in self.wide.spread)
        return [column for column in columns if column is not None]

    def add_baseline(self) -> None:
        baseline, visits = self.wide.baseline, range(self.panel.n_visits)
        complete = [v for visit in visits for v in self._varying(visit) if not self.plan.is_incomplete(v)]
        given = [v for v in baseline if not self.plan.is_incomplete(v)]
        given += complete[: self.panel.n_subjects // 20]
        targets = [v for v in baseline if self.plan.is_incomplete(v)]
        wishes = {name: wish for name, wish in self.wishes.items() if name in baseline}
        later = [name for names in self.wide.spread.values() for name in names if name not in complete]
        self.plan = add_variables(self.plan, targets, given, wishes, forbidden=later)

    def add_covariates(self, visit: int) -> None:
        """Model each incomplete covariate at this visit on the baseline and on the two visits before."""
        wishes = {}
        for name in (name for name in self.covariates if name in self.wide.spread):
            course, cells = self.wide.courses[name][visit], self.panel.cells(name)[:, visit]
            if course.base is not None:
                wishes[course.base] = self.wishes.get(name, Covariate())
            elif np.isnan(cells).all() and name not in self.analysis.auxiliary:
                raise IdentificationError(
                    f"{name!r} varies over visits, but is observed in none of the {len(cells)} rows at "
                    f"{self.panel.name_visit(visit)}. Fill it in, drop that visit, or remove it from the "
                    "formula."
                )
            elif np.isnan(cells).any() and not np.isnan(cells).all():
                self.terms.repair(f"Missing values of {name} were set to its one observed value", visit)
        targets = [name for name in wishes if self.plan.is_incomplete(name)]
        given = self.wide.baseline + [name for name in wishes if name not in targets]
        for earlier in range(visit - 1, max(visit - 3, -1), -1):
            outcome = self.wide.column(self.outcome.name, earlier)
            given += self._varying(earlier) + ([outcome] if outcome else [])
        self.plan = add_variables(self.plan, targets, given, wishes)

    def add_outcome(self, visit: int) -> None:
        name, family = self.wide.column(self.outcome.name, visit), self.analysis.family
        seen = ~self.outcome.missing[visit :: self.panel.n_visits]
        if name is None:
            if not seen.all():
                self.terms.require_enough(int(seen.sum()), 8, visit)
                self.terms.repair("Missing outcomes were set to the one value that was observed", visit)
            return
        informs = self.is_fixed or any(self.plan.is_incomplete(node.name) for node in self.plan.nodes)
        if seen.all() and not informs:
            return
        terms = self.terms.choose(visit, seen)
        offset = None if self.analysis.offset is None else self.analysis.offset[visit :: self.panel.n_visits]
        bounds = self.wishes.get(self.outcome.name, Covariate()).bounds
        is_open = not (self.is_fixed and family.linear)
        node = Node(name, terms, family, False, is_open, is_open, bounds, offset)
        self.plan = replace(self.plan, source=self.terms.source).then(node)
