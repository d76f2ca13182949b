"""The user's own estimating equations by complete cases, weighting, augmentation and imputation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from smmissing.analysis.equations import Leverage
from smmissing.data.checks import require_pairs_observed
from smmissing.data.equations import System
from smmissing.errors import DataError, IdentificationError
from smmissing.methods.common import covariance_name, require_complete_rows
from smmissing.methods.dr import augmented_estimate
from smmissing.methods.ipw import WeightedEstimate, require_cov_type, total_weights, weighted_estimate
from smmissing.numerics.equations import Evaluate, FunctionTerms, solve_equations
from smmissing.numerics.sandwich import Block, invert, robust_sandwich
from smmissing.results.base import Results
from smmissing.results.records import Description, Estimates
from smmissing.results.weighted import WeightedResults
from smmissing.weighting.response import Response, fit_response
from smmissing.weighting.stages import Study
from smmissing.weighting.working_sequence import fit_working


@dataclass(frozen=True, eq=False)
class FunctionCases:
    evaluate: Evaluate
    steps: np.ndarray
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> FunctionTerms:
        valid = self.valid
        if valid is None:
            return FunctionTerms(self.evaluate, theta, self.steps)
        return FunctionTerms(lambda at: np.where(valid[:, None], self.evaluate(at), 0.0), theta, self.steps)


@dataclass(frozen=True, eq=False)
class FunctionTarget:
    """The user's equations, as ipw and dr see them."""

    system: System
    theta: np.ndarray
    transform: np.ndarray
    spread: np.ndarray
    complete: FunctionCases

    @classmethod
    def solve(cls, system: System, weights: np.ndarray) -> FunctionTarget:
        weights = weights[system.complete]
        terms, jacobian = _solve(system, np.flatnonzero(system.complete), {}, weights)
        cases = FunctionCases(terms.evaluate, terms.steps)
        return cls(system, terms.theta, np.eye(len(terms.theta)), terms.spread(weights, jacobian), cases)

    def cases(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> FunctionCases:
        evaluate = partial(self.system.evaluate, self.system.frame(rows, values))
        valid = np.isfinite(evaluate(self.theta)).all(axis=1)
        return FunctionCases(evaluate, self.complete.steps, None if valid.all() else valid)


def _solve(
    system: System,
    rows: Any,
    values: Mapping[str, np.ndarray],
    weights: np.ndarray,
    near: np.ndarray | None = None,
) -> tuple[FunctionTerms, np.ndarray]:
    frame = system.frame(rows, values)
    if len(frame) <= len(system.names):
        raise IdentificationError(
            f"There are {len(system.names)} parameters but only {len(frame)} usable rows."
        )
    if near is None:
        system.require_usable(frame)
    start = system.start if near is None else near
    return solve_equations(
        partial(system.evaluate, frame), start, weights, system.names, is_near=near is not None
    )


def _analyse(
    system: System, cov_type: str, rows: Any, values: Mapping[str, np.ndarray], previous: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """The estimate and its sandwich on `rows`, which have no gaps once `values` fill them."""
    weights = (np.ones(system.nobs) if system.weights is None else system.weights)[rows]
    groups = None if system.groups is None else system.groups[rows]
    terms, jacobian = _solve(system, rows, values, weights, None if previous is None else previous[0])
    leverage = Leverage(invert(jacobian) if cov_type in ("HC2", "HC3") else None, groups, len(weights))
    leverage.add(terms, np.arange(len(weights)), weights[None])
    block = Block("equations", terms.scores * weights[:, None], {"equations": jacobian})
    return terms.theta, robust_sandwich(block, cov_type, groups, leverage.values).cov


def _require_robust(system: System, cov_type: str) -> None:
    allowed = ("HC0", "HC1", "HC2", "HC3") if system.groups is None else ("HC0", "HC1", "HC3")
    if cov_type not in allowed:
        raise DataError(
            f"For these equations cov_type must be one of {', '.join(allowed)}; got {cov_type!r}."
        )


def _require_complete(system: System) -> Study:
    study = Study(
        system.source, system.variables, system.auxiliary, weights=system.weights, groups=system.groups
    )
    factors = [study.main_effect(v) for v in system.variables if system.source.variable(v).levels is not None]
    expressions = study.design([(), *factors]).expressions.values()
    require_complete_rows(system.source, system.variables, expressions, len(system.names))
    return study


def _describe(system: System, method: str, rows: Any = slice(None), **fields: Any) -> Description:
    name = getattr(system.code["function"], "__name__", "function").strip("<>")
    return Description(
        title="Estimating equations",
        method=method,
        formula=f"{name}({', '.join(system.variables)})",
        nobs=len(system.complete[rows]),
        nobs_supplied=len(system.source.frame),
        nobs_complete=int(system.complete.sum()),
        clusters=None if system.groups is None else len(np.unique(system.groups[rows])),
        **fields,
    )


def fit_cc(system: System, *, cov_type: str = "HC0") -> Results:
    """Solve the equations on the complete rows."""
    _require_robust(system, cov_type)
    _require_complete(system)
    rows = np.flatnonzero(system.complete)
    description = _describe(
        system,
        "cc",
        rows,
        cov_type=covariance_name(cov_type, True, system.groups is not None),
        assumption="The equations have mean zero among the complete rows.",
    )
    return Results(
        Estimates(system.names, *_analyse(system, cov_type, rows, {})), description, model=system.model
    )


def fit_ipw(
    system: System,
    *,
    response: str | Mapping[str, str] | None = None,
    cov_type: str = "HC3",
    by_pattern: bool | None = None,
    truncate: float | None = None,
    delta: Mapping[str, Any] | None = None,
) -> WeightedResults:
    """Solve the inverse-probability weighted equations. The options are those of a GLM."""
    model, target = _weigh(system, response, cov_type, by_pattern=by_pattern, truncate=truncate, delta=delta)
    return _weighted_results(system, weighted_estimate(model, target, cov_type))


def fit_dr(
    system: System,
    *,
    response: str | Mapping[str, str] | None = None,
    working: Mapping[str, str] | None = None,
    cov_type: str = "HC3",
    by_pattern: bool | None = None,
    truncate: float | None = None,
    delta: Mapping[str, Any] | None = None,
) -> WeightedResults:
    """Solve the augmented equations. The options are those of a GLM."""
    model, target = _weigh(system, response, cov_type, by_pattern=by_pattern, truncate=truncate, delta=delta)
    return _weighted_results(system, augmented_estimate(model, fit_working(model, working), target, cov_type))


def _weigh(system: System, response: Any, cov_type: str, **options: Any) -> tuple[Response, FunctionTarget]:
    require_cov_type(cov_type)
    model = fit_response(_require_complete(system), response, **options)
    return model, FunctionTarget.solve(system, total_weights(model))


def _weighted_results(system: System, estimate: WeightedEstimate) -> WeightedResults:
    weighting = estimate.weighting()
    description = _describe(system, estimate.method, **estimate.fields(weighting))
    return WeightedResults(estimate.estimates(system.names), description, weighting, model=system.model)


def fit_mi(
    system: System,
    *,
    m: int | None = None,
    models: Mapping[str, Any] | None = None,
    delta: Any = None,
    cov_type: str = "HC0",
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Results:
    """Impute each incomplete variable from all the others, solve each completed data set, and pool."""
    from smmissing.imputation.layout import Layout
    from smmissing.imputation.pooling import pool_imputations
    from smmissing.joint.plan import Plan, add_variables, read_models

    _require_robust(system, cov_type)
    source, wishes = system.source, read_models(system.source, models)
    plan = Plan(source, (), weights=system.weights, groups=system.groups)
    names = (
        () if system.complete.all() else tuple(dict.fromkeys([*system.variables, *system.auxiliary, *wishes]))
    )
    require_pairs_observed(source, system.variables)
    targets = [name for name in names if plan.is_incomplete(name)]
    plan = add_variables(plan, targets, [name for name in names if name not in targets], wishes)
    description = _describe(
        system,
        "mi",
        cov_type=covariance_name(cov_type, True, system.groups is not None),
        assumption="Values are missing at random, and the imputation models have every relation used here.",
    )
    df = description.clusters - 1 if description.clusters else system.nobs - len(system.names)
    return pool_imputations(
        plan,
        partial(_analyse, system, cov_type, slice(None)),
        system.names,
        df,
        description,
        layout=Layout(source),
        m=m,
        delta=delta,
        rng=rng,
        n_jobs=n_jobs,
        progress=progress,
        model=system.model,
    )
