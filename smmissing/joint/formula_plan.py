"""The plan of a sequential model that contains a regression formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.checks import require_pairs_observed
from smmissing.data.fixed_effects import FixedEffect
from smmissing.data.outcome import CategoricalOutcome
from smmissing.data.screening import require_imputable
from smmissing.distributions.base import Law
from smmissing.errors import DataError, FormulaError
from smmissing.joint.clusters import compares_within_levels, varying_slopes, with_clusters
from smmissing.joint.plan import Covariate, Node, Plan, add_variables, read_models, with_evidence
from smmissing.joint.ruled_variables import distribution_for, is_ruled, modelling_order
from smmissing.joint.sampling_weights import weights_predict_missingness
from smmissing.joint.ties import find_ties, older_shifts

Models = Mapping[str, str | Covariate] | None


@dataclass(frozen=True, eq=False)
class AnalysisPlan:
    """A plan, and how the formula's outcome stands in it.

    Attributes
    ----------
    outcome : str or None
        The target that is the outcome itself. None if the outcome is computed from imputed columns.
    hidden : str or None
        The incomplete column behind a transformed outcome, such as y for ``np.log(y)``. It is no target.
    """

    plan: Plan
    outcome: str | None
    hidden: str | None
    notes: tuple[str, ...] = ()


def _pivot(analysis: Regression) -> str | None:
    """Return the column whose absence is exactly the outcome's, so that the outcome can stand in for it."""
    lacking, source = np.isnan(analysis.outcome.observed), analysis.source
    # Skips and brackets are facts about a column, which the outcome that is made from it would lose.
    if any(is_ruled(source.variable(name)) for name in analysis.outcome.variables):
        return None
    tied = {name for tie in find_ties(analysis.source, analysis.variables) for name in tie.names}
    if not analysis.outcome.expression.is_raw and not tied.isdisjoint(analysis.outcome.variables):
        return None
    for name in reversed(analysis.outcome.variables):
        if (
            name not in analysis.design.variables
            and (analysis.source.variable(name).missing == lacking).all()
        ):
            return name
    return None


def _start(analysis: Regression, models: Models) -> tuple[AnalysisPlan, dict[str, Covariate], list[str]]:
    """Return an empty plan, the user's wishes, and the auxiliaries with the outcome's other columns."""
    source, outcome = analysis.source, analysis.outcome
    wishes, pivot = read_models(source, models), None if outcome.is_pair else _pivot(analysis)
    unknown = [name for name in wishes if name not in analysis.variables + analysis.auxiliary]
    if unknown:
        raise FormulaError(
            f"models names {unknown[0]!r}, which is neither in the formula nor an auxiliary. Remove it."
        )
    require_pairs_observed(source, analysis.variables)
    covariates = analysis.design.variables + analysis.auxiliary
    unmodelled = [name for name in analysis.design.variables if not wishes.get(name, Covariate()).terms]
    require_imputable(source, covariates, unmodelled, analysis.design.nominal)
    target, hidden, is_missing = pivot, None, np.isnan(outcome.observed).any()
    is_column = pivot is not None and np.array_equal(
        source.variable(pivot).values, outcome.observed, equal_nan=True
    )
    if not is_column and (pivot is not None or not is_missing):
        source, target = source.with_variable("outcome", analysis.coded_outcome)
        source = source.holding(replace(source.variable(target), bounds=outcome.bounds(source)))
        hidden = pivot if is_missing else None
    # A column that an observed outcome is made of would only restate it.
    others = [
        v for v in outcome.variables if is_missing and v != pivot and v not in analysis.design.variables
    ]
    varying = [v for v in analysis.auxiliary if np.ptp(source.variable(v).examples) > 0]
    notes = tuple(
        f"The auxiliary {v!r} is constant and was left out." for v in analysis.auxiliary if v not in varying
    )
    levels = [outcome.expression] * (is_column and isinstance(outcome, CategoricalOutcome))
    plan = Plan(source, (), (*analysis.design.expressions.values(), *levels), analysis.sampling.weights)
    return AnalysisPlan(plan, target, hidden, notes), wishes, others * (pivot is not None) + varying


def _is_time_to_event(analysis: Regression) -> bool:
    """Whether a rate model has at most one event in a row, so that its exposure may end with the event.

    That time is then part of the outcome, and the Poisson likelihood is its own (Holford 1980).
    """
    is_rate = analysis.family.name == "poisson" and analysis.family.link.name == "log"
    return is_rate and not (np.nan_to_num(analysis.outcome.observed) > 1).any()


def _add_covariates(
    plan: Plan,
    analysis: Regression,
    names: Sequence[str],
    wishes: Mapping[str, Covariate],
    cluster_level: Sequence[str] = (),
) -> Plan:
    given = [name for name in names if not plan.is_incomplete(name)]
    if analysis.offset is not None and np.ptp(analysis.offset) > 0 and not _is_time_to_event(analysis):
        source, name = plan.source.with_variable("offset", analysis.offset)
        plan, given = replace(plan, source=source), [*given, name]
    targets = [name for name in names if plan.is_incomplete(name)]
    forbidden = [name for name in analysis.outcome.variables if name not in names]
    for name in older_shifts(plan.ties):
        plan = add_variables(plan, [name], given, {name: wishes.get(name, Covariate(law="plain"))})
        # One row of a cluster cannot tell an intercept from the error.
        plan = replace(plan, nodes=(*plan.nodes[:-1], replace(plan.nodes[-1], random_intercepts=False)))
        given, targets = [*given, name], [other for other in targets if other != name]
    return add_variables(plan, targets, given, wishes, forbidden=forbidden, cluster_level=cluster_level)


def plan_imputation(
    analysis: Regression, models: Models, effects: Sequence[FixedEffect] = ()
) -> AnalysisPlan:
    """Return the chain for mi: covariates and auxiliaries, then the outcome given all of them."""
    start, wishes, auxiliary = _start(analysis, models)
    plan, notes = start.plan, start.notes
    if analysis.sampling.weights is not None and weights_predict_missingness(analysis):
        source, name = plan.source.with_variable("log_weight", np.log(analysis.sampling.weights))
        plan, auxiliary = replace(plan, source=source), [*auxiliary, name]
        notes += ("The sampling weights predict missingness, so their logarithm is used as an auxiliary.",)
    plan, terms, covariates, further, cluster_level, unshrunk = with_clusters(
        plan, analysis, auxiliary, effects
    )
    plan = _add_covariates(plan, analysis, covariates, wishes, cluster_level)

    terms = tuple(dict.fromkeys(terms + plan.main_effects([*auxiliary, *further])[1:]))
    if start.outcome is None:
        raw = [name for name in analysis.outcome.variables if name not in covariates]
        raw.sort(key=lambda name: modelling_order(plan.source, name))
        for k, name in enumerate(raw):
            wish, given = wishes.get(name, Covariate()), terms + plan.main_effects(raw[:k])[1:]
            law = distribution_for(plan.source.variable(name), wish.law)
            plan = plan.then(
                Node(name, given, law, False, True, law == "auto", wish.bounds, unshrunk=unshrunk)
            )
        return replace(start, plan=with_evidence(plan), notes=notes)
    own = [wishes[name] for name in analysis.outcome.variables if name in wishes and name not in covariates]
    if own and (own[0].terms or own[0].law != "auto"):
        raise FormulaError(
            f"models describes the outcome {analysis.outcome.name!r}, whose model is the formula and the "
            "family. Give it only bounds, and name further predictors in auxiliary=."
        )
    # When the user has written out every model, the joint distribution is theirs, family included.
    is_open = np.isnan(analysis.outcome.observed).any() or any(node.may_change_law for node in plan.nodes)
    bounds = own[0].bounds if own and start.outcome in analysis.outcome.variables else (None, None)
    if isinstance(analysis.distribution, Law):
        node = Node(
            start.outcome, terms, analysis.distribution, False, bool(is_open), False, bounds, analysis.offset
        )
        return replace(start, plan=plan.then(replace(node, unshrunk=unshrunk)), notes=notes)
    node = Node(
        start.outcome,
        terms,
        analysis.family,
        False,
        bool(is_open),
        bool(is_open),
        bounds,
        analysis.offset,
        unshrunk=unshrunk,
    )
    if is_within := compares_within_levels(plan, analysis, effects):
        node = replace(node, may_change_law=node.may_change_law and not analysis.family.linear)
        plan = replace(plan, nodes=tuple(replace(each, keeps_normal_errors=True) for each in plan.nodes))
    node = replace(node, random_slopes=varying_slopes(plan, analysis, terms, is_within) if is_open else ())
    # Random intercepts on another scale than the family's could not be used to impute the outcome.
    if is_open and plan.nodes and (plan.groups is None or not np.isnan(analysis.outcome.observed).any()):
        node = replace(node, may_leave_family=True)
    return replace(start, plan=plan.then(node), notes=notes)


def plan_likelihood(analysis: Regression, models: Models) -> AnalysisPlan:
    """Return the chain for ml and bayes: covariates, the analysis model as written, then auxiliaries."""
    start, wishes, auxiliary = _start(analysis, models)
    for tie in find_ties(analysis.source, analysis.variables + analysis.auxiliary):
        raise DataError(
            f"{' and '.join(tie.names)} hold the same missing values in different rows, but this method "
            "treats each row by itself. Use method='mi'."
        )
    if start.outcome is None and analysis.outcome.is_pair:
        if auxiliary:
            raise DataError(
                "With auxiliaries, this method would have to model the missing trials of "
                f"{analysis.outcome.name!r}. Use method='mi', or leave out auxiliary=."
            )
        source, name = start.plan.source.with_variable("outcome", analysis.coded_outcome)
        start = replace(start, plan=replace(start.plan, source=source), outcome=name)
    ruled = [v for v in map(analysis.source.variable, analysis.outcome.variables) if is_ruled(v)]
    if start.outcome is None and ruled:
        if not (analysis.outcome.expression.is_raw and analysis.family.linear and ruled[0].skipped is None):
            raise DataError(
                f"This method cannot give the outcome {analysis.outcome.name!r} a likelihood under the rule "
                f"for {ruled[0].name!r}. Use method='mi', or smmissing.tobit for brackets."
            )
        start = replace(start, outcome=ruled[0].name)
    if start.outcome is None:
        raise DataError(
            f"The columns of the outcome {analysis.outcome.name!r} are missing in different rows, which this "
            "method cannot use. Use method='mi', or smmissing.mvn for a difference of means."
        )
    plan = _add_covariates(start.plan, analysis, analysis.design.variables, wishes)
    terms = tuple(term.factors for term in analysis.design.terms)
    plan = plan.then(Node(start.outcome, terms, analysis.distribution, offset=analysis.offset))
    given = [*analysis.design.variables, start.outcome]
    return replace(start, plan=add_variables(plan, auxiliary if analysis.incomplete else [], given, wishes))
