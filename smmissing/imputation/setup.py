"""What an analysis needs imputed: the plan of the sequential model, and the way back from its targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.fit import Fit
from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Regression
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.data.panel import PanelSource
from smmissing.data.sampling import Sampling
from smmissing.data.screening import require_imputable
from smmissing.data.visits.wide import Lengthener
from smmissing.imputation.layout import Hidden, Layout
from smmissing.imputation.panel import PanelLayout
from smmissing.joint.formula_plan import AnalysisPlan, Models, plan_imputation
from smmissing.joint.plan import Plan, add_variables, read_models
from smmissing.results.records import Estimate


@dataclass(frozen=True, eq=False)
class Translation:
    """Turns a plan's completed targets into the analysis's variables.

    Attributes
    ----------
    known : mapping
        Incomplete variables that need no imputing, such as those known from a cluster's other rows.
    renamed : mapping
        The analysis's name for a target that stands in for a transformed outcome.
    lengthen : Lengthener or None
        For a plan with one row per subject.
    """

    known: Values = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    lengthen: Lengthener | None = None

    def __call__(self, targets: Values) -> dict[str, np.ndarray]:
        targets = targets if self.lengthen is None else self.lengthen(targets)
        return {**self.known, **{self.renamed.get(name, name): each for name, each in targets.items()}}

    def take(self, rows: np.ndarray) -> Translation:
        return replace(self, known={name: values[rows] for name, values in self.known.items()})


@dataclass(frozen=True, eq=False)
class Setup:
    """How to impute for `analysis`, which is in the form that each completed data set is fitted in."""

    analysis: Analysis
    plan: Plan
    layout: Layout
    translate: Translation = field(default_factory=Translation)
    notes: Sequence[str] = ()
    assumption: str | None = None
    #: Why the imputed values cannot be shifted, if they cannot.
    no_shift: str | None = None

    @property
    def complete_outcomes(self) -> tuple[str, ...]:
        """The complete variables that the analysis explains, if the plan has the same rows."""
        analysis = self.analysis
        known = (*analysis.covariates, *analysis.incomplete)
        has_outcomes = analysis.covariates and len(self.plan.source) == analysis.nobs
        own = (name for name in analysis.variables if name not in known and name in self.plan.source)
        return tuple(own) if has_outcomes else ()


@dataclass(frozen=True, eq=False)
class CompletedFit:
    """Fits an analysis to a plan's completed targets, in any worker."""

    analysis: Analysis
    translate: Translation
    cov_type: str

    def fit(self, targets: Values, start: np.ndarray | None = None) -> Fit:
        return self.analysis.fit_completed(self.translate(targets), start)

    def take(self, rows: np.ndarray, sampling: Sampling) -> CompletedFit:
        return CompletedFit(self.analysis.take(rows, sampling), self.translate.take(rows), self.cov_type)

    def __call__(self, targets: Values, start: np.ndarray | None = None) -> Estimate:
        return self.analysis.estimate(ALL_ROWS, self.translate(targets), self.cov_type, start)


@singledispatch
def set_up(analysis: Analysis, models: Models, **options: object) -> Setup:
    """Plan the imputation. With no outcome to go by, each incomplete variable is modelled on the others.

    `options` are those of mi that only some analyses have.
    """
    require_identified(analysis)
    source, sampling = analysis.source, analysis.sampling
    plan, wishes = Plan(source, (), (), sampling.weights, sampling.groups), read_models(source, models)
    names = dict.fromkeys([*analysis.variables, *analysis.auxiliary, *wishes] if analysis.incomplete else ())
    targets = [name for name in names if plan.is_incomplete(name)]
    require_imputable(source, list(names), [name for name in analysis.incomplete if name not in wishes])
    plan = add_variables(plan, targets, [name for name in names if name not in targets], wishes)
    assumption = "Values are missing at random, and the imputation models have every relation used here."
    return Setup(analysis, plan, Layout(source), assumption=assumption)


@set_up.register
def _set_up_regression(analysis: Regression, models: Models) -> Setup:
    require_identified(analysis)
    return regression_setup(analysis, plan_imputation(analysis, models))


def regression_setup(analysis: Regression, planned: AnalysisPlan) -> Setup:
    """Return the setup of a plan that contains a regression of the analysis's outcome."""
    plan, hidden = planned.plan, None
    if planned.hidden is not None and planned.outcome is not None:
        hidden = Hidden(planned.hidden, planned.outcome, analysis.outcome)
    targets = {node.name for node in plan.nodes if plan.is_incomplete(node.name)}
    carried = [name for name in analysis.incomplete if name not in targets and name != planned.hidden]
    translate = Translation(
        {name: plan.source.variable(name).values for name in carried},
        {} if hidden is None else {hidden.target: analysis.outcome.key},
    )
    kind = PanelLayout if isinstance(analysis.source, PanelSource) else Layout
    layout = kind(analysis.source, hidden=hidden, columns=analysis.variables + analysis.auxiliary)
    return Setup(analysis, plan, layout, translate, planned.notes)
