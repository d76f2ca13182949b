"""Average treatment effects by weighting and by augmented weighting, imputing incomplete confounders."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from smmissing.analysis.regression import Problem
from smmissing.data.design import Design, TermCode
from smmissing.data.subset import columns_of
from smmissing.data.terms import default_term
from smmissing.data.visits.previous import read_terms
from smmissing.errors import FormulaError
from smmissing.imputation.layout import Layout
from smmissing.imputation.pooling import check_m, pool_imputations
from smmissing.imputation.shifts import Delta
from smmissing.joint.formula_plan import AnalysisPlan, Models, plan_imputation
from smmissing.joint.plan import Node
from smmissing.methods.common import describe
from smmissing.methods.ipw import require_cov_type
from smmissing.methods.mi import CompletedFit
from smmissing.models.details.effects import EffectResults, PooledEffectResults
from smmissing.results.records import Estimates
from smmissing.weighting.stages import right_hand_side
from smmissing.weighting.treatment import EffectFit

if TYPE_CHECKING:
    from smmissing.models.ate import ATE

_ROWS_PER_COEFFICIENT = 10


def fit_dr(
    model: ATE,
    *,
    estimand: str = "ATE",
    response: str | None = None,
    cov_type: str = "HC3",
    truncate: float | None = None,
    m: int | None = None,
    models: Models = None,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Any:
    """Augment the weighted means with an outcome model in each arm, so that either may be wrong.

    Parameters
    ----------
    estimand : {"ATE", "ATT"}
        The effect in everyone, or in the treated.
    response : str, optional
        The right-hand side of a logistic model for the outcome being observed. The default has the
        treatment, the terms of both formulas and the complete auxiliaries.
    cov_type : {"HC3", "HC0"}
        The stacked sandwich, with or without a correction for leverage.
    truncate : float, optional
        Cap the weights at this quantile, such as 0.99, or at this value if it is above one.
    m, models, rng, n_jobs, progress
        For the imputation of an incomplete treatment or confounder.
    """
    options = {"m": m, "rng": rng, "n_jobs": n_jobs, "progress": progress}
    return _fit(model, "dr", estimand, response, cov_type, truncate, True, models, options)


def fit_ipw(
    model: ATE,
    *,
    estimand: str = "ATE",
    normalize: bool = True,
    response: str | None = None,
    cov_type: str = "HC3",
    truncate: float | None = None,
    m: int | None = None,
    models: Models = None,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Any:
    """Weight each row by one over the probability of its treatment and of having the outcome.

    The options are those of `fit_dr`. With ``normalize=False`` it is Horvitz and Thompson's estimator.
    """
    options = {"m": m, "rng": rng, "n_jobs": n_jobs, "progress": progress}
    return _fit(model, "ipw", estimand, response, cov_type, truncate, normalize, models, options)


def fit_mi(
    model: ATE,
    *,
    estimator: str = "dr",
    estimand: str = "ATE",
    cov_type: str = "HC3",
    truncate: float | None = None,
    m: int | None = None,
    models: Models = None,
    delta: Delta = None,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Any:
    """Impute every missing value, the outcome's too, and pool the `estimator`, "dr" or "ipw".

    `delta` shifts the imputed values. The other options are those of `fit_dr`.
    """
    if estimator not in ("dr", "ipw"):
        raise ValueError(f"estimator must be 'dr' or 'ipw', not {estimator!r}.")
    options = {"m": m, "delta": delta, "rng": rng, "n_jobs": n_jobs, "progress": progress}
    return _fit(model, estimator, estimand, None, cov_type, truncate, True, models, options)


def _fit(
    model: ATE,
    method: str,
    estimand: str,
    response: str | None,
    cov_type: str,
    truncate: float | None,
    normalize: bool,
    models: Models,
    options: dict[str, Any],
) -> Any:
    require_cov_type(cov_type)
    check_m(options["m"])
    estimand = str(estimand).upper()
    if estimand not in ("ATE", "ATT"):
        raise ValueError(f"estimand must be 'ATE' or 'ATT', not {estimand!r}.")
    problem, written = _with_response(model, response)
    source, lacks_outcome = problem.source, np.isnan(problem.outcome.observed).any()
    needed = problem.design.variables + (() if written is None else written.variables)
    always_imputes = "delta" in options
    imputes = always_imputes or bool(source.any_missing(needed).any())
    response_model = written if lacks_outcome else None
    if lacks_outcome and written is None and not imputes:
        response_model = _default_response(model, problem)
    planned = _plan(model, problem, models) if imputes else None
    completed = CompletedFit.of(problem, planned, "HC0")
    estimator = EffectFit(
        problem.outcome,
        model.treatment,
        problem.family,
        model.treatment_model,
        model.outcome_model if method == "dr" else None,
        response_model,
        model.settings,
        problem.weights,
        problem.groups,
        estimand == "ATT",
        normalize,
        cov_type,
        truncate,
        completed.outcome_target,
        completed.known,
    )
    names, description = (
        [estimand, "mean[0]", "mean[1]"],
        _describe(model, problem, estimator, method, imputes),
    )
    df = np.inf if problem.groups is None else float(problem.groups.max())
    arguments: dict[str, Any] = {"estimator": estimator, "source": source, "model": model}
    if planned is not None:
        description = replace(description, method="mi" if always_imputes else method, notes=planned.notes)
        parts = planned.plan, estimator, names, min(df, problem.nobs - 2), description
        results = partial(PooledEffectResults, **arguments)
        return pool_imputations(*parts, layout=Layout.of(problem, planned), results=results, **options)
    weighed = estimator.weigh({})
    params, cov, notes = estimator.estimate({}, weighed)
    weights = np.minimum(weighed.weights.values, weighed.weights.cap)
    statistics = {
        "Propensity": f"{weighed.propensity.min():.3g} to {weighed.propensity.max():.3g}",
        "Largest weight": f"{weights.max():.3g}",
    }
    description = replace(description, notes=notes, statistics={**description.statistics, **statistics})
    return EffectResults(
        Estimates(names, params, cov, df if cov_type == "HC3" else np.inf), description, **arguments
    )


def _with_response(model: ATE, response: str | None) -> tuple[Problem, Design | None]:
    """Compile the user's response model, whose own columns become auxiliaries of any imputation."""
    problem = model.problem
    if response is None:
        return problem, None
    terms = read_terms(response, "response")
    read = columns_of(terms, problem.source)
    for name in read:
        if name in problem.outcome.variables and name not in problem.design.variables:
            raise FormulaError(
                f"The response model reads the outcome's column {name!r}. Remove it; to let missingness "
                "depend on the outcome, use method='mi' with delta=."
            )
    auxiliary = tuple(
        name for name in dict.fromkeys(problem.auxiliary + read) if name not in problem.variables
    )
    return replace(problem, auxiliary=auxiliary), problem.helper_design(terms)


def _crossed(model: ATE, terms: list[TermCode]) -> list[TermCode]:
    """Return the product of the treatment with each of `terms` that does not read it."""
    expressions, own = model.problem.design.expressions, set(model.treatment.variables)
    reads = {code: set(expression.variables) for code, expression in expressions.items()}
    return [(model.treatment.name, *t) for t in terms if t and not any(own & reads[c] for c in t)]


def _default_response(model: ATE, problem: Problem) -> Design:
    """The treatment, both formulas' terms and the complete auxiliaries; by arm if each has enough events."""
    source, terms = problem.source, [term.factors for term in problem.design.terms]
    complete = [name for name in problem.auxiliary if not source.variable(name).missing.any()]
    extra = [(default_term(name, source, ()),) for name in complete]
    design = problem.helper_design(terms + extra)
    counts = np.bincount(
        (2 * model.treatment.observed + np.isnan(problem.outcome.observed)).astype(int), minlength=4
    )
    if counts.min() < _ROWS_PER_COEFFICIENT * len(design.names):
        return design
    return problem.helper_design(
        [*terms, *extra, *_crossed(model, terms), *((model.treatment.name, *t) for t in extra)]
    )


def _plan(model: ATE, problem: Problem, models: Models) -> AnalysisPlan:
    """Return a chain of the confounders, the treatment, and the outcome given both and their product."""
    source, treatment = problem.source, model.treatment
    terms = [term.factors for term in problem.design.terms]
    crossed = _crossed(model, terms)
    arms = treatment.observed[~np.isnan(problem.outcome.observed)]
    if min((arms == 0).sum(), (arms == 1).sum()) < 3 * len(problem.design.names):
        incomplete = [term.factors for term in problem.design.terms_of(problem.incomplete)]
        crossed = _crossed(model, incomplete)
    planned = plan_imputation(replace(problem, design=problem.helper_design(terms + crossed)), models)
    plan, name = planned.plan, treatment.variables[0]
    covariates = [node for node in plan.nodes[:-1] if node.name != name]
    is_column = treatment.expression.is_raw and planned.outcome is not None
    if (
        not is_column
        or plan.groups is not None
        or any(
            not node.has_default_terms and (node.name == name or name in plan.reads(node.terms))
            for node in plan.nodes[:-1]
        )
    ):
        return planned
    # With the treatment after the confounders, the chain contains the treatment model too.
    nodes = [replace(n, terms=tuple(t for t in n.terms if name not in plan.reads([t]))) for n in covariates]
    own = [term.factors for term in model.treatment_model.terms]
    covered = (name, *model.treatment_model.variables)
    others = [v for v in problem.design.variables + problem.auxiliary if v not in covered]
    others = [
        v for v in others if np.nanmin(source.variable(v).values) < np.nanmax(source.variable(v).values)
    ]
    nodes.append(Node(name, tuple(dict.fromkeys([*own, *plan.main_effects(others)])), "plain"))
    return replace(planned, plan=replace(plan, nodes=(*nodes, plan.nodes[-1])))


def _describe(model: ATE, problem: Problem, estimator: EffectFit, method: str, imputes: bool) -> Any:
    untreated, treated = model.treatment.expression.levels or (0, 1)
    helpers = {
        "Treatment": f"{model.treatment.name} = {treated} (mean[1]) against {untreated} (mean[0])",
        "Treatment model": f"logit, {right_hand_side(model.treatment_model)}",
    }
    if estimator.outcome_model is not None:
        helpers["Outcome model"] = f"{right_hand_side(estimator.outcome_model)}, in each arm"
    elif not estimator.normalize:
        helpers["Weights"] = "not normalised (Horvitz-Thompson)"
    weighting = "the treatment model is right"
    if estimator.response_model is not None:
        helpers["Response model"] = f"logit, {right_hand_side(estimator.response_model)}"
        weighting = "the treatment and response models are right"
    assumption = "There is no unmeasured confounding, "
    if imputes:
        assumption += "values are missing at random and the imputation models hold, "
    elif estimator.response_model is not None:
        assumption += "outcomes are missing at random, "
    return describe(
        problem,
        method,
        title="Average treatment effect" + " on the treated" * estimator.on_treated,
        cov_type=estimator.cov_type if problem.groups is None else f"cluster {estimator.cov_type}",
        helpers=helpers,
        assumption=f"{assumption}and {weighting}{' or the outcome model is' * (method == 'dr')}.",
        statistics={"Treated": int((model.treatment.observed == 1).sum())},
        exponentiated=None,
    )
