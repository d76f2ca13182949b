"""Imputation for a time to an event: the covariates, and then the hazard of each way that follow-up ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Regression
from smmissing.analysis.survival import TimeToEvent
from smmissing.data.checks import require_pairs_observed
from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Design, TermCode
from smmissing.data.outcome import Outcome
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.data.subjects import previous_rows
from smmissing.data.terms import default_term
from smmissing.distributions.hazards import PiecewiseHazard
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.errors import DataError, FormulaError
from smmissing.imputation.setup import Setup, regression_setup, set_up
from smmissing.joint.clusters import cluster_values
from smmissing.joint.formula_plan import Models, plan_imputation
from smmissing.joint.plan import Covariate, Node, Plan, add_variables, read_models
from smmissing.numerics.survival.exposure import period_exposures
from smmissing.numerics.survival.risk_sets import CENSORED, EVENT, Spells

_PERIODS, _MOST_DEGREE = 10, 3
_FEWEST_EVENTS, _EVENTS_PER_COEFFICIENT = 3, 8
_FEWEST_FOR_OWN_HAZARD = 100
_ROWS_FOR_TESTS, _TEST_LEVEL = 6000, 0.05


def _stand_in(analysis: TimeToEvent, source: Source, terms: Sequence[TermCode]) -> Regression:
    """Return a Poisson regression of the events, which has the same covariates to impute and to identify."""
    known = [
        each
        if all(source.variable(v) is analysis.source.variable(v) for v in each.variables)
        else each.rebased(source)
        for each in analysis.expressions
    ]
    source, name = source.with_variable("events", 1.0 * (analysis.follow_up.status == EVENT))
    return Regression(
        source=source,
        sampling=analysis.sampling,
        auxiliary=analysis.auxiliary,
        formula=analysis.formula,
        outcome=Outcome(name, source),
        design=Design(list(terms), source, known),
        family=analysis.family,
    )


@require_identified.register
def _require_identified(analysis: TimeToEvent, *, allow_separation: bool = False) -> None:
    require_pairs_observed(analysis.source, analysis.variables)
    if len(analysis.design.terms) > 1:
        known = analysis.take(np.flatnonzero(analysis.follow_up.status >= 0))
        terms = [term.factors for term in analysis.design.terms]
        require_identified(_stand_in(known, known.source, terms), allow_separation=allow_separation)


@set_up.register
def set_up_follow_up(analysis: TimeToEvent, models: Models) -> Setup:
    """Plan the covariates as for any regression, and put hazards in the place of its outcome."""
    require_identified(analysis)
    follow_up, wishes = analysis.follow_up, read_models(analysis.source, models)
    unknown_endings = [name for name in follow_up.ending.variables if name in analysis.incomplete]
    for name in wishes:
        if name in follow_up.time_variables or (name in follow_up.variables and name not in unknown_endings):
            raise FormulaError(f"models names {name!r}, an observed part of the outcome. Remove it.")
    of_covariates = {name: wish for name, wish in wishes.items() if name not in unknown_endings}
    stand_in, at_entry = _with_context(analysis)
    planned = plan_imputation(stand_in, of_covariates)
    *nodes, last = planned.plan.nodes
    expressions = (*planned.plan.expressions, *analysis.class_factors)
    plan, is_open = replace(planned.plan, nodes=tuple(nodes), expressions=expressions), last.may_add_terms
    terms = _without(plan, last.terms, at_entry)
    if analysis.subjects is not None:
        # A mean over a subject's rows would reveal how long they lived, which the hazards count already.
        read = plan.reads([term for node in planned.plan.nodes for term in node.terms])
        means = [name for name in read if name not in stand_in.source and name.startswith("mean_")]
        nodes = [replace(node, terms=_without(plan, node.terms, means)) for node in nodes]
        plan, terms = replace(plan, nodes=tuple(nodes)), _without(plan, terms, means)
        if is_open and any(node.per_cluster for node in nodes):
            plan = _with_later_values(plan, analysis)
    if nodes and unknown_endings:
        # Until the status is known, all ends of follow-up count as one kind of event.
        is_last, stop = analysis.last_row == np.arange(analysis.nobs), follow_up.stop
        has_ended = (follow_up.status > CENSORED) | (is_last & (stop < stop.max()))
        plan = _with_hazard(plan, analysis, "any end", has_ended, terms, is_open=True)
    elif nodes:
        for cause, label in enumerate(follow_up.causes, EVENT):
            label = "the event" if len(follow_up.causes) == 1 else f"{follow_up.ending.code} = {label}"
            plan = _with_hazard(plan, analysis, label, follow_up.status == cause, terms, is_open)
        plan = _with_censoring(plan, analysis, terms) if is_open else plan
    for name in unknown_endings:
        plan = _with_ending(plan, analysis, name, terms, wishes.get(name))
        terms += plan.main_effects([name])[1:]
    return _naming_hazards(regression_setup(analysis, replace(planned, plan=plan, outcome=None)))


def _naming_hazards(setup: Setup) -> Setup:
    """Let the summary show each hazard under its own name, as it does a column."""
    source = setup.layout.source
    for node in setup.plan.nodes:
        if isinstance(node.law, PiecewiseHazard):
            source = source.with_variable(node.name, node.law.observed)[0]
    return replace(setup, layout=replace(setup.layout, source=source))


def _with_context(analysis: TimeToEvent) -> tuple[Regression, list[str]]:
    """Return the regression whose covariates are imputed, and its auxiliaries that describe entry.

    Rows that enter late have been selected by surviving, so covariates are modelled given the time of entry.
    A subject's fixed covariates are modelled given the first values of those that vary.
    """
    source, follow_up, sampling = analysis.source, analysis.follow_up, analysis.sampling
    first, broad, context = analysis.first_row, analysis.broad_strata, {}
    strata: list[TermCode] = [(f"C({each.code})",) for each in broad if len(each.labels) > 1]
    if len(analysis.design.terms) == 1 and len(strata) > 1:
        strata.append(tuple(code for (code,) in strata))
    narrow = [each for each in follow_up.strata if each not in broad]
    for each in narrow:
        if each.observed.min() < 0:
            raise DataError(
                f"The stratum {each.code!r} is missing in {source.name_rows(each.observed < 0)}, and has too "
                f"many levels ({len(each.labels)}) to impute. Fill it in, or drop the rows."
            )
    if follow_up.start is not None:
        context = {"entry_time": Variable("", follow_up.start[first])}
    if analysis.subjects is not None and follow_up.start is not None:
        sampling = Sampling(sampling.size, sampling.weights, analysis.subjects)
        context["row_start"] = Variable("", follow_up.start)
        for name in analysis.covariates + analysis.auxiliary:
            variable = source.variable(name)
            if variable.missing.any() and (own := cluster_values(variable, analysis.subjects)) is not None:
                source = source.with_values(name, own[analysis.subjects])
        context.update({f"first_{each.name}": each.take(first) for each in _markers(analysis)})
    elif narrow:
        stratum = np.unique(follow_up.stratum(ALL_ROWS, {}, narrow), return_inverse=True)[1]
        sampling = Sampling(sampling.size, sampling.weights, stratum)
    source, names = _with_variables(source, context)
    stand_in = _stand_in(analysis, source, [*(term.factors for term in analysis.design.terms), *strata])
    return replace(stand_in, sampling=sampling, auxiliary=(*analysis.auxiliary, *names)), names


def _with_variables(source: Source, variables: Mapping[str, Variable]) -> tuple[Source, list[str]]:
    """Add those of `variables` that are not constant, and return their names."""
    names = []
    for label, variable in variables.items():
        if np.nanmin(variable.values) < np.nanmax(variable.values):
            source, name = source.with_variable(label, variable.values, variable.levels)
            names.append(name)
    return source, names


def _markers(analysis: TimeToEvent) -> list[Variable]:
    """Return the complete covariates and auxiliaries that change within subjects, on the formula's scale."""
    markers, source = [], analysis.source
    for variable in map(source.variable, analysis.covariates + analysis.auxiliary):
        if not variable.missing.any() and (variable.values != variable.values[analysis.first_row]).any():
            code = default_term(variable.name, source, analysis.expressions)
            (term,) = Design([(code,)], source, analysis.expressions).expressions.values()
            markers.append(Variable(variable.name, 1.0 * term.observed.ravel(), term.levels))
    return markers


def _with_later_values(plan: Plan, analysis: TimeToEvent) -> Plan:
    """Append a model of each marker given its last value, since its course tells of the fixed covariates."""
    assert analysis.subjects is not None and analysis.follow_up.start is not None
    previous, markers = previous_rows(analysis.subjects, analysis.follow_up.stop), _markers(analysis)
    before = {f"previous_{each.name}": each.take(previous) for each in markers}
    source, given = _with_variables(plan.source, {**before, "start": Variable("", analysis.follow_up.start)})
    variables = analysis.covariates + analysis.auxiliary
    given += [name for name in variables if name not in [each.name for each in markers]]
    for each in markers:
        later = replace(each, values=np.where(previous == np.arange(len(previous)), np.nan, each.values))
        source, targets = _with_variables(source, {f"later {each.name}": later})
        plan = replace(plan, source=source)
        plan = plan.then(
            *(Node(name, plan.main_effects(given), "plain", random_intercepts=False) for name in targets)
        )
        given.append(each.name)
    return plan


def _without(plan: Plan, terms: Sequence[TermCode], names: Sequence[str]) -> tuple[TermCode, ...]:
    return tuple(term for term in terms if set(names).isdisjoint(plan.reads([term])))


def _tables(analysis: TimeToEvent, has_ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    spells: Spells = analysis.pooled_spells()._replace(status=has_ended * EVENT)
    # A small stratum's own hazard is so noisy a clock that it attenuates every effect.
    is_small = np.median(np.bincount(spells.stratum)[spells.stratum]) < _FEWEST_FOR_OWN_HAZARD
    if is_small and len(analysis.design.names) > 1:
        spells = spells._replace(stratum=np.zeros_like(spells.stratum))
    return period_exposures(spells, analysis.sampling.row_weights, _PERIODS)


def _with_hazard(
    plan: Plan,
    analysis: TimeToEvent,
    label: str,
    has_ended: np.ndarray,
    terms: tuple[TermCode, ...],
    is_open: bool,
) -> Plan:
    """Append the hazard of one way to end. If it `is_open`, effects may change over time and gain terms."""
    if has_ended.sum() < _FEWEST_EVENTS:
        return plan
    # An incomplete stratum is a covariate whose effect is free to change.
    has_strata = any(each.observed.min() < 0 for each in analysis.follow_up.strata)
    tables = _tables(analysis, has_ended)
    design = Design(terms, plan.source, plan.expressions)
    affordable = int(has_ended.sum() // (_EVENTS_PER_COEFFICIENT * len(design.names))) - 1
    degree = int(np.clip(affordable, 1, _MOST_DEGREE)) if has_strata else 0
    while is_open and not has_strata and degree < min(affordable, _MOST_DEGREE, len(tables[0]) - 1):
        added = np.arange(len(design.names)) + (degree + 1) * len(design.names)
        if not _is_needed(PiecewiseHazard(*tables, degree + 1), design, added):
            break
        degree += 1
    law = PiecewiseHazard(*tables, degree)
    source, name = plan.source.with_variable(f"hazard of {label}", law.observed)
    node = Node(name, terms, law, may_add_terms=is_open, random_intercepts=analysis.subjects is None)
    return replace(plan, source=source).then(node)


def _with_censoring(plan: Plan, analysis: TimeToEvent, terms: tuple[TermCode, ...]) -> Plan:
    """Append the hazard of censoring if it depends on an incomplete covariate, of which it then tells."""
    design, is_lost = Design(terms, plan.source, plan.expressions), analysis.is_lost
    if is_lost.sum() < 2 * len(design.names) + _FEWEST_EVENTS:
        return plan
    columns = [term.columns for term in design.terms if any(map(plan.is_incomplete, term.variables))]
    if columns and _is_needed(PiecewiseHazard(*_tables(analysis, is_lost)), design, np.r_[tuple(columns)]):
        return _with_hazard(plan, analysis, "censoring", is_lost, terms, True)
    return plan


def _is_needed(law: PiecewiseHazard, design: Design, tested: np.ndarray) -> bool:
    """Test some coefficients on the complete rows. If those mislead, the price is only a larger model."""
    X = design.matrix()
    rows = np.flatnonzero(~np.isnan(X).any(axis=1))
    if len(rows) < 3 * X.shape[1] * len(law.predictors):
        return False
    rows = rows[np.argsort(law.observed[rows])][:: len(rows) // _ROWS_FOR_TESTS + 1]
    X = X[rows].T
    X[1:] = (X[1:] - X[1:].mean(axis=1, keepdims=True)) / (X[1:].std(axis=1, keepdims=True) + 1e-300)
    cases = Observations(law.observed[rows], X, np.ones(len(rows)))
    model = ConditionalModel.start(law, cases, has_intercept=True)
    model = replace(model, prior=Prior(model.initial, np.eye(len(model.initial)) / 4))
    params, is_tested = model.fit(cases), np.zeros(len(model.free), dtype=bool)
    is_tested[tested] = True
    is_tested = is_tested[model.free]
    cov = np.linalg.inv(model.information(params, cases))[np.ix_(is_tested, is_tested)]
    return bool(
        chdtrc(is_tested.sum(), params[is_tested] @ np.linalg.solve(cov, params[is_tested])) < _TEST_LEVEL
    )


def _with_ending(
    plan: Plan, analysis: TimeToEvent, name: str, terms: tuple[TermCode, ...], wish: Covariate | None
) -> Plan:
    """Append a model for how a row ended, given when. Under Cox models for all causes it is multinomial."""
    if wish is not None and wish.terms:
        return add_variables(plan, [name], [], {name: wish})
    stop, source = analysis.follow_up.stop, plan.source
    distinct, position, counts = np.unique(stop, return_inverse=True, return_counts=True)
    rank = ((np.cumsum(counts) - counts / 2) / len(stop))[position]
    # Follow-up often ends for many rows at once, when no event is likely.
    common_end = distinct[counts.argmax() if counts.max() > len(stop) / 10 else -1]
    context = {
        "time_rank": rank,
        "time_rank_squared": (rank - 0.5) ** 2 * (len(distinct) > 3),
        "is_last_row": analysis.last_row == np.arange(len(stop)),
        "at_common_end": (stop == common_end) * ((stop == common_end).sum() > 1 and len(distinct) > 3),
    }
    source, names = _with_variables(
        source, {label: Variable("", 1.0 * each) for label, each in context.items()}
    )
    terms += tuple((own,) for own in names)
    node = Node(name, terms, may_add_terms=True, random_intercepts=analysis.subjects is None)
    return replace(plan, source=source).then(node)
