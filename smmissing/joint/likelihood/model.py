"""The joint model that ml and bayes share: covariates, the analysis model, auxiliaries and selection."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from smmissing.analysis.likelihood import LikelihoodRegression
from smmissing.analysis.regression import Regression
from smmissing.data.sampling import Sampling
from smmissing.distributions.base import Law
from smmissing.distributions.family import law_of_family
from smmissing.distributions.possible_values import PossibleValues
from smmissing.errors import DataError
from smmissing.joint.build import Builder
from smmissing.joint.choice.warmup import Choice, warm_up
from smmissing.joint.clusters import crowded_factor
from smmissing.joint.formula_plan import AnalysisPlan, Models, plan_likelihood
from smmissing.joint.integration.likelihood import spans_of
from smmissing.joint.integration.unknowns import stand_ins
from smmissing.joint.likelihood.readout import Readout, read_factor
from smmissing.joint.likelihood.selection_models import (
    ByCoefficient,
    Formulas,
    Selection,
    build_selections,
    hold,
)
from smmissing.joint.plan import Node, Plan
from smmissing.joint.sampling.parameters import Tuning, inverse_root
from smmissing.joint.sampling.sampler import State
from smmissing.joint.sequential import Factor, SequentialModel
from smmissing.numerics.families import Family

_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class JointModel:
    """A sequential model on the analysis's rows, in the order `order`, with a state near its posterior.

    Attributes
    ----------
    position : int
        The position of the analysis model.
    selections : tuple of Selection
        They describe the last factors. The plan holds the others.
    """

    analysis: Regression
    order: np.ndarray
    plan: Plan
    sequential: SequentialModel
    state: State
    position: int
    selections: tuple[Selection, ...] = ()
    notes: tuple[str, ...] = ()

    @cached_property
    def spans(self) -> list[slice]:
        return spans_of(self.sequential)

    @property
    def start(self) -> np.ndarray:
        return np.concatenate(self.state.params)

    @property
    def sampling(self) -> Sampling:
        return self.analysis.sampling.take(self.order)

    @cached_property
    def titles(self) -> list[str]:
        """What each factor is a model for, in the user's words."""
        titles = [node.name for node in self.plan.nodes]
        titles[self.position] = self.analysis.outcome.name
        return titles + [f"observing {selection.variable}" for selection in self.selections]

    @cached_property
    def coefficients(self) -> Readout:
        """The analysis coefficients, as a function of that factor's parameters."""
        factor, names = self.sequential.factors[self.position], list(self.analysis.names)
        if isinstance(self.analysis, LikelihoodRegression):
            affine = self.analysis.parametrize(factor.regression, factor.columns.to_original())
            return Readout(names, *affine, np.zeros(len(names), dtype=bool))
        return read_factor(factor).select(names)

    @cached_property
    def selection_slopes(self) -> np.ndarray:
        """The positions of the free selection coefficients of unseen values."""
        marks = np.zeros(self.spans[-1].stop, dtype=bool)
        for selection in self.selections:
            free = self.sequential.factors[selection.position].regression.free
            marks[self.spans[selection.position]] = selection.unseen[free]
        return np.flatnonzero(marks)

    def split(self, theta: np.ndarray) -> list[np.ndarray]:
        return [theta[span] for span in self.spans]

    def at(self, theta: np.ndarray) -> JointModel:
        """Return the model with `theta` as its starting point."""
        return replace(self, state=replace(self.state, params=self.split(theta)))

    def adopt(self, other: JointModel, theta: np.ndarray) -> list[np.ndarray]:
        """Return this model's parameters at `theta` of `other`, which holds more coefficients fixed."""
        pairs = zip(other.sequential.factors, self.sequential.factors, other.split(theta), strict=True)
        return [held.regression.expand(params)[free.regression.free] for held, free, params in pairs]

    def with_factor(self, position: int, factor: Factor, params: np.ndarray) -> JointModel:
        state = replace(self.state, params=list(self.state.params))
        state.params[position] = params
        return replace(self, sequential=self.sequential.with_factor(position, factor), state=state)

    def holding(self, position: int, values: dict[int, float]) -> JointModel:
        """Return the model with some of a factor's columns given fixed coefficients, in the user's units."""
        old = self.sequential.factors[position]
        factor = hold(old, values)
        full = old.regression.expand(self.state.params[position])
        return self.with_factor(position, factor, full[factor.regression.free])

    def with_fixed(self, fixed: ByCoefficient | None) -> JointModel:
        """Return the model with the selection coefficients of the ``fixed`` option held."""
        model = self
        for selection, values in Selection.match(self.selections, fixed, "fixed"):
            model = model.holding(selection.position, selection.check_fixed(values))
        return model

    def with_analysis(self, terms: tuple[tuple[str, ...], ...]) -> JointModel:
        """Return the model with other terms in the formula, and every other factor as it is."""
        nodes, old = list(self.plan.nodes), self.sequential.factors[self.position]
        node = nodes[self.position] = replace(nodes[self.position], terms=terms)
        builder = Builder(replace(self.plan, nodes=tuple(nodes)))
        law = _own_law(self.analysis, node, builder.targets[node.name].observed)
        factor = replace(builder.factor(node, builder.columns(terms), law), possible=old.possible)
        model = replace(self, analysis=replace(self.analysis, design=self.analysis.nuisance_design(terms)))
        return model.with_factor(self.position, factor, factor.regression.initial)

    def mean_squares(self, position: int) -> np.ndarray:
        """Return the mean cross-product of a factor's columns, with stand-ins for missing values."""
        factor, count = self.sequential.factors[position], self.sequential.nobs
        total = np.zeros((factor.width, factor.width))
        for rows in np.array_split(np.arange(count), -(-count // _ROWS_AT_ONCE)):
            columns = factor.cases(
                rows, stand_ins(self.sequential, rows, factor.parents), np.empty(0)
            ).columns
            columns = columns[:, np.isfinite(columns.sum(axis=0))]
            total += columns @ columns.T
        return total / count

    @cached_property
    def basis(self) -> np.ndarray:
        """Directions in which parameters are far from collinear, even for ``year + I(year ** 2)``."""
        basis = np.eye(self.spans[-1].stop)
        for position, (factor, span) in enumerate(zip(self.sequential.factors, self.spans, strict=True)):
            uses = Counter(name for term in factor.terms for name in term.variables)
            if max(uses.values(), default=0) > 1 or not factor.columns.has_intercept:
                free = factor.regression.free[: factor.width]
                first = slice(span.start, span.start + int(free.sum()))
                squares = self.mean_squares(position)[np.ix_(free, free)]
                # Only the analysis model is known to have independent columns.
                squares += np.eye(len(squares)) * (1e-15 if position == self.position else 1e-8)
                basis[first, first] = inverse_root(squares)
        return basis


def canonical_order(analysis: Regression) -> np.ndarray:
    """Return an order of the rows that depends neither on how they came, nor on units or origins."""
    columns = [analysis.source.variable(name).values for name in analysis.variables + analysis.auxiliary]
    columns += [array for array in (analysis.sampling.weights, analysis.offset) if array is not None]
    key = np.zeros(analysis.nobs)
    for k, column in enumerate(columns):
        low, high = np.fmin.reduce(column), np.fmax.reduce(column)
        if high > low:
            key += np.fmax((column - low) / (high - low), -0.618) * np.log(k + np.pi)
    return np.argsort(key, kind="stable")


def _stated_bounds(node: Node, factor: Factor) -> Factor:
    """Drop the bounds and rounding that imputation learns from the data: they are no part of a likelihood."""
    lower, upper = node.bounds
    stated = PossibleValues(-np.inf if lower is None else lower, np.inf if upper is None else upper)
    return replace(factor, possible=stated)


@dataclass(frozen=True)
class Misfit:
    """Why the formula and the family cannot be used to weigh missing values, as a sentence."""

    reason: str


def _fractional(analysis: Regression, has_selection: bool) -> Misfit | None:
    """Find an outcome to which its family gives no likelihood, where one is needed."""
    if not (isinstance(analysis.distribution, Family) and analysis.family.discrete and analysis.incomplete):
        return None
    is_fraction = np.nan_to_num(analysis.outcome.observed) % 1 != 0
    is_used = has_selection or analysis.auxiliary or set(analysis.incomplete) & set(analysis.design.variables)
    if not (is_used and is_fraction.any()):
        return None
    return Misfit(
        f"{analysis.outcome.name!r} is not a whole number in {analysis.source.name_rows(is_fraction)}, so "
        f"the {analysis.family.name} family gives it no likelihood."
    )


def _own_law(analysis: Regression, node: Node, observed: np.ndarray) -> Law:
    if isinstance(node.law, Law):
        return node.law
    return law_of_family(analysis.family, observed, centred=() in node.terms, adaptive=False)


def is_named(plan: Plan, models: Models) -> bool:
    """Whether the user has stated every model, and so must get exactly those."""
    return models is not None and not any(node.may_change_law for node in plan.nodes)


def choose_model(analysis: Regression, models: Models) -> JointModel | Misfit:
    """Return the joint model, unless the outcome clearly departs from it and the user has left a choice."""
    order = canonical_order(analysis)
    planned = plan_likelihood(analysis.take(order), models)
    plan = planned.plan
    if is_named(plan, models) or not analysis.incomplete:
        return build_model(analysis, models, None, None)
    if misfit := _fractional(analysis, has_selection=False):
        return misfit
    if len(plan.nodes) > 1 and (factor := crowded_factor(analysis.design)):
        return Misfit(f"{factor!r} has too many levels for the covariates' models to estimate one by one.")
    position = [node.name for node in plan.nodes].index(str(planned.outcome))
    node, nodes = plan.nodes[position], list(plan.nodes)
    is_family = isinstance(node.law, Family)
    nodes[position] = replace(node, may_add_terms=True, may_change_law=is_family, may_leave_family=is_family)
    choice = warm_up(replace(plan, nodes=tuple(nodes)), np.random.default_rng(0))
    chosen = choice.model.factors[position]
    law = _own_law(analysis, node, chosen.observed[~np.isnan(chosen.observed)])
    if {term.factors for term in chosen.terms} != set(node.terms):
        return Misfit(
            f"The data indicate that {analysis.outcome.name!r} depends on more than the formula's terms."
        )
    if (chosen.law.name, chosen.law.shape_names) != (law.name, law.shape_names):
        if len(nodes) == 1:  # Then only the outcome's mean matters.
            return build_model(analysis, models, None, None)
        return Misfit(
            f"The data indicate that the distribution of {analysis.outcome.name!r} is not {law.name}."
        )
    return _assemble(analysis, order, planned, choice, None)


def build_model(
    analysis: Regression, models: Models, selection: Formulas | None, fixed: ByCoefficient | None
) -> JointModel:
    """Return the joint model with the formula as it is. Its choice is the same for every fit to the data."""
    if analysis.outcome.is_pair and selection:
        raise DataError(
            f"A selection model cannot be used with the counts {analysis.outcome.name!r}. Use method='mi' "
            "with delta=."
        )
    if misfit := _fractional(analysis, bool(selection)):
        raise DataError(f"{misfit.reason} Use method='mi' or another family.")
    order = canonical_order(analysis)
    planned = plan_likelihood(analysis.take(order), models)
    # Selection is left out of the choice, so that a coefficient fixed at zero gives the ordinary fit.
    choice = warm_up(planned.plan, np.random.default_rng(0))
    return _assemble(analysis, order, planned, choice, selection).with_fixed(fixed)


def _assemble(
    analysis: Regression, order: np.ndarray, planned: AnalysisPlan, choice: Choice, selection: Formulas | None
) -> JointModel:
    assert planned.outcome is not None
    selections, extra = build_selections(planned, analysis.outcome, selection)
    plan, sequential, state = planned.plan, choice.model, choice.state
    sequential = replace(sequential, factors=(*map(_stated_bounds, plan.nodes, sequential.factors), *extra))
    state.params += [factor.regression.initial for factor in extra]
    state.tunings += [Tuning() for _ in extra]
    position = sequential.position(planned.outcome)
    return JointModel(analysis, order, plan, sequential, state, position, selections, planned.notes)
