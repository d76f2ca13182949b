"""Multiple imputation that is compatible with the analysis formula."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Problem
from smmissing.data.departure import departs
from smmissing.data.design import Design
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.errors import DataError
from smmissing.imputation.layout import Layout
from smmissing.imputation.pooling import pool_imputations
from smmissing.imputation.shifts import Delta
from smmissing.joint.formula_plan import AnalysisPlan, Models, plan_imputation
from smmissing.methods.common import covariance_name, describe, result_arguments
from smmissing.numerics.families import Family
from smmissing.numerics.regression import COV_TYPES, fit_glm
from smmissing.numerics.scaling import Whitening, whiten
from smmissing.parallel import resolve_seed
from smmissing.results.imputed import ImputedResults

Estimate = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class CompletedFit:
    """Fits the analysis model to completed values. It holds no frame, so it is cheap to send to a worker."""

    design: Design
    outcome: Outcome
    family: Family
    weights: np.ndarray | None
    groups: np.ndarray | None
    offset: np.ndarray | None
    cov_type: str
    #: The target that is the outcome itself, and values that are known without being imputed.
    outcome_target: str | None
    known: Values

    @classmethod
    def of(cls, problem: Problem, planned: AnalysisPlan | None, cov_type: str) -> CompletedFit:
        if cov_type not in COV_TYPES:
            raise DataError(f"cov_type must be one of {', '.join(COV_TYPES)} or bootstrap; got {cov_type!r}.")
        parts = (
            problem.design,
            problem.outcome,
            problem.family,
            problem.weights,
            problem.groups,
            problem.offset,
        )
        if planned is None:
            return cls(*parts, cov_type, None, {})
        targets = {node.name for node in planned.plan.nodes if planned.plan.is_incomplete(node.name)}
        carried = [name for name in problem.incomplete if name not in targets and name != planned.hidden]
        known = {name: planned.plan.source.variable(name).values for name in carried}
        return cls(*parts, cov_type, planned.outcome, known)

    def take(self, rows: np.ndarray, groups: np.ndarray | None) -> CompletedFit:
        """Return the fit for a resample, of which only the estimates are used."""
        weights, offset = (None if array is None else array[rows] for array in (self.weights, self.offset))
        known = {name: values[rows] for name, values in self.known.items()}
        design, outcome = self.design.take(rows), self.outcome.take(rows)
        return CompletedFit(
            design, outcome, self.family, weights, groups, offset, "nonrobust", self.outcome_target, known
        )

    def is_linear_in(self, target: str) -> bool:
        """Whether the estimates are linear, and their covariance quadratic, in a target's values."""
        return self.family.linear and target == self.outcome_target

    def arrays(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Return the completed design and outcome."""
        values = {**self.known, **values}
        y = (
            values[self.outcome_target]
            if self.outcome_target in values
            else self.outcome.values(values=values)
        )
        return self.design.matrix(values=values), y

    @cached_property
    def _fixed_whitening(self) -> Whitening:
        return whiten(self.design.matrix(values=self.known), names=self.design.names)

    def __call__(self, values: Values, previous: Estimate | None = None) -> Estimate:
        start, tolerance = (None, 1e-12) if previous is None else (previous[0], 1e-3)
        fit = fit_glm(
            *self.arrays(values),
            self.family,
            self.weights,
            self.offset,
            start,
            names=self.design.names,
            tol=tolerance,
            whitening=self._fixed_whitening if values.keys().isdisjoint(self.design.variables) else None,
        )
        return fit.params, fit.covariance(self.cov_type, self.groups)


def complete_data_df(problem: Problem) -> int:
    """Return the clusters less one, or else the residual degrees of freedom."""
    return problem.nobs - len(problem.design.names) if problem.groups is None else int(problem.groups.max())


def impute_and_fit(
    problem: Problem, models: Models, cov_type: str, rounds_hidden: bool = False, **options: Any
) -> ImputedResults:
    """Do the work of `fit_mi`, imputing auxiliaries even if the formula's own columns are complete."""
    planned = plan_imputation(problem, models)
    analyse = CompletedFit.of(problem, planned, cov_type)
    require_identified(problem)
    covariance = covariance_name(cov_type, problem.weights is not None, problem.groups is not None)
    return pool_imputations(
        planned.plan,
        analyse,
        problem.design.names,
        complete_data_df(problem),
        describe(problem, "mi", cov_type=covariance, notes=planned.notes),
        layout=replace(Layout.of(problem, planned), rounds_hidden=rounds_hidden),
        **result_arguments(problem),
        **options,
    )


def _fit_with_empty_rows(
    model: Any, models: Models, cov_type: str, options: dict[str, Any]
) -> ImputedResults:
    return impute_and_fit(model.problem({"models": models, "delta": 1}), models, cov_type, **options)


def fit_mi(
    problem: Problem,
    *,
    m: int | None = None,
    models: Models = None,
    delta: Delta = None,
    cov_type: str = "nonrobust",
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> ImputedResults:
    """Impute under a joint model that contains the formula, fit each completed data set, and pool."""
    options: dict[str, Any] = {"m": m, "rng": resolve_seed(rng)[1], "n_jobs": n_jobs, "progress": progress}
    # Under a shift, the model counts some rows that are merely empty under missing at random.
    model, refit = problem.model, None
    counted, plain = (model.rows_used({"models": models, "delta": shift}).sum() for shift in (1, 0))
    if counted > plain and not departs(delta):
        refit, delta = partial(_fit_with_empty_rows, model, models, cov_type, options), None
    if not problem.incomplete:
        models = {name: wish for name, wish in (models or {}).items() if name not in problem.auxiliary}
        problem = replace(problem, auxiliary=())
    result = impute_and_fit(problem, models, cov_type, delta=delta, **options)
    result.refit_with_empty_rows = refit
    return result
