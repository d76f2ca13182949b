"""Heckman's model with imputed covariates. The unselected outcomes are never filled in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.fit import Cases, SolvedEquations
from smmissing.data.checks import require_pairs_observed
from smmissing.data.design import Design, Rows, parse_formula
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome, compile_formula
from smmissing.data.sampling import Sampling
from smmissing.data.screening import require_imputable
from smmissing.data.source import Source
from smmissing.data.subset import columns_of
from smmissing.imputation.layout import Layout
from smmissing.imputation.setup import Setup, set_up
from smmissing.joint.formula_plan import Models
from smmissing.joint.plan import Node, Plan, add_variables, read_models
from smmissing.margins.population import Population
from smmissing.margins.rows import WeightedRows
from smmissing.models.details.heckman import HeckmanDetails
from smmissing.models.heckman_estimators import ESTIMATORS, SelectedSample
from smmissing.numerics.equations import FunctionTerms
from smmissing.numerics.families import resolve_family
from smmissing.numerics.heckman import HeckmanLikelihood, mills
from smmissing.numerics.links import PROBIT
from smmissing.numerics.means import LinkMean
from smmissing.results.records import Completions, Description, Estimate, TermPositions

if TYPE_CHECKING:
    from typing_extensions import Self

COV_TYPES = ("nonrobust", "HC0", "HC1")


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectionAnalysis(Analysis):
    """Both equations. `outcome` and `design` are known on the selected rows, from which they learn."""

    title = "Heckman selection model"
    details = (HeckmanDetails,)

    outcome: Outcome
    design: Design
    selection_design: Design
    selected: np.ndarray
    estimator: str = "ml"
    description: Description | None = None

    @classmethod
    def compile(cls, formula: str, selection: str, source: Source, indicator: np.ndarray) -> Self:
        among_selected, (left, right) = source, parse_formula(formula)
        for name in columns_of(left + right, source):
            values = np.where(indicator == 1, source.variable(name).values, np.nan)
            among_selected = among_selected.with_values(name, values)
        outcome, design = compile_formula(formula, among_selected)
        selectors = Design(parse_formula(selection)[1], source)
        return cls(
            source=source, outcome=outcome, design=design, selection_design=selectors, selected=indicator == 1
        )

    @property
    def names(self) -> Sequence[str]:
        return self.design.names

    @property
    def terms(self) -> TermPositions:
        return self.design.term_slices

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.selection_design.variables + self.design.variables))

    @property
    def covariates(self) -> tuple[str, ...]:
        return self.variables

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        parts = {name: getattr(self, name).take(rows) for name in ("outcome", "design", "selection_design")}
        return replace(super().take(rows, sampling), selected=self.selected[rows], **parts)

    def sample(self, rows: Rows, values: Values) -> SelectedSample:
        """A selected row whose outcome is missing informs the selection equation only."""
        y = self.outcome.observed[rows]
        usable = ~np.isnan(y)
        at = np.arange(self.nobs)[rows][usable]
        exog = self.design.matrix(at, {name: column[usable] for name, column in values.items()})
        arrays = self.selection_design.matrix(rows, values), self.selected[rows], usable, exog, y[usable]
        names = self.selection_design.names, self.names, self.outcome.name
        return SelectedSample(*arrays, self.sampling.take(rows), *names)

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> SelectionScores:
        return SelectionScores(self, rows, values)

    def estimate(
        self, rows: Rows, values: Values, cov_type: str, start: np.ndarray | None = None
    ) -> Estimate:
        fit, p = ESTIMATORS[self.estimator](self.sample(rows, values), cov_type).fit, len(self.names)
        return Estimate(fit.params[:p], fit.cov[:p, :p], fit.extras)

    @property
    def cov_types(self) -> tuple[str, ...]:
        return COV_TYPES

    def read_cov_type(self, cov_type: str | None, allowed: Sequence[str] | None = None) -> str:
        return super().read_cov_type(cov_type or "nonrobust", allowed)

    def describe(self, method: str) -> Description:
        given = self.description
        assert given is not None
        return replace(
            given,
            nobs=self.nobs,
            clusters=self.sampling.n_clusters,
            statistics={"Rows selected": int(self.selected.sum()), "Estimator": self.estimator},
            assumption=f"{given.assumption} Covariates are missing at random.",
        )

    def population(self, completions: Completions) -> Population:
        """Return the rows that margins are averaged over."""
        own = {name: self.source.variable(name).values for name in self.design.variables}

        def samples() -> Iterator[list[WeightedRows]]:
            for number in range(len(completions.analyses)):
                imputed = completions.values(number)
                values = {name: imputed.get(name, column) for name, column in own.items()}
                yield [WeightedRows(np.arange(self.nobs), values, self.sampling.row_weights)]

        means = LinkMean(resolve_family("gaussian"), len(self.names))
        text = f"all {self.nobs} rows of each completed data set, selected or not"
        return Population(self.design, means, None, self.sampling, samples, text, completions=completions)


@dataclass(frozen=True, eq=False)
class _SelectionCases:
    sample: SelectedSample
    is_likelihood: bool
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> FunctionTerms:
        scores = self._of_likelihood if self.is_likelihood else self._of_two_steps
        return FunctionTerms(scores, theta, 1e-6 * (1 + np.abs(theta)))

    def _of_likelihood(self, theta: np.ndarray) -> np.ndarray:
        own = self.sample
        ones = np.ones(len(own.selected))
        return HeckmanLikelihood(own.endog, own.exog, own.selectors, own.selected, own.usable, ones).scores(
            theta
        )

    def _of_two_steps(self, theta: np.ndarray) -> np.ndarray:
        own, split = self.sample, self.sample.exog.shape[1] + 1
        index, signs = own.selectors @ theta[split:], np.where(own.selected, 1.0, -1.0)
        exog, second = np.column_stack([own.exog, mills(index[own.usable])]), np.zeros((len(index), split))
        second[own.usable] = exog * (own.endog - exog @ theta[:split])[:, None]
        return np.hstack([second, own.selectors * (signs * mills(signs * index))[:, None]])


class SelectionScores(SolvedEquations):
    """Both equations' row scores, to which imputations are calibrated."""

    def __init__(self, analysis: SelectionAnalysis, rows: Rows, values: Values) -> None:
        sample, p = analysis.sample(rows, values), len(analysis.names)
        fit, likelihood = ESTIMATORS[analysis.estimator](sample, "nonrobust")[::2]
        self._analysis, self._is_likelihood, self.theta = analysis, likelihood is not None, fit.params
        if self._is_likelihood:
            self.theta = np.r_[np.delete(fit.params, p), np.log(fit.sigma), np.arctanh(fit.rho)]
        self.transform, self.weights = np.eye(p, len(self.theta)), sample.sampling.row_weights
        self.fitted = _SelectionCases(sample, self._is_likelihood)

    def cases(self, rows: np.ndarray, values: Values) -> Cases:
        return _SelectionCases(self._analysis.sample(rows, values), self._is_likelihood)


@set_up.register
def _set_up_selection(analysis: SelectionAnalysis, models: Models) -> Setup:
    """Model the covariates, then selection, and then the selected outcomes.

    Those depend on the selection equation's terms too, through the inverse Mills ratio.
    """
    source, auxiliary, wishes = analysis.source, analysis.auxiliary, read_models(analysis.source, models)
    require_pairs_observed(source, analysis.variables)
    require_imputable(source, analysis.selection_design.variables + auxiliary)
    source, selected = source.with_variable("selected", 1.0 * analysis.selected)
    layout = Layout(source, columns=analysis.variables + auxiliary)
    source, outcome = source.with_variable("outcome", analysis.outcome.observed)
    first, second = ([term.factors for term in d.terms] for d in (analysis.selection_design, analysis.design))
    known = Design([*first, *second], source, analysis.selection_design.expressions.values())
    sampling = analysis.sampling
    groups = sampling.groups if sampling.n_units + 5 < sampling.size else None
    plan, names = (
        Plan(source, (), tuple(known.expressions.values()), sampling.weights, groups),
        analysis.variables,
    )
    if targets := [name for name in names + auxiliary if plan.is_incomplete(name)]:
        plan = add_variables(
            plan, targets, [name for name in names + auxiliary if name not in targets], wishes
        )
        further, probit = plan.main_effects(auxiliary), replace(resolve_family("binomial"), link=PROBIT)
        both = tuple({frozenset(term): term for term in (*further, *second, *first)}.values())
        plan = plan.then(
            Node(selected, tuple(dict.fromkeys([*further, *first])), probit, may_add_terms=True),
            Node(outcome, both, resolve_family("gaussian"), may_add_terms=True, may_change_law=True),
        )
    no_shift = "Imputed covariates cannot be shifted in a Heckman model."
    return Setup(analysis, plan, layout, no_shift=no_shift)
