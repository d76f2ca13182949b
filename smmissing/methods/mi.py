"""Multiple imputation that is compatible with the analysis formula."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from smmissing.data.completion import invert_outcome
from smmissing.data.design import Design
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.data.problem import Predictor, Problem
from smmissing.errors import DataError
from smmissing.joint.analysis import AnalysisPlan, Models, plan_imputation
from smmissing.joint.chain import Chain
from smmissing.joint.impute import Run, draw_imputations
from smmissing.methods.identification import require_identified
from smmissing.numerics.families import Family
from smmissing.numerics.pooling import Rubin
from smmissing.numerics.regression import COV_TYPES, fit_glm
from smmissing.parallel import resolve_seed
from smmissing.results.imputations import Imputations
from smmissing.results.pooled import PooledResults, require_several
from smmissing.results.records import Description

#: The default m makes each standard error's Monte Carlo error about this share of it, or less.
MONTE_CARLO_TARGET = 0.05
Estimate = tuple[np.ndarray, np.ndarray]


@dataclass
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
    def of(cls, problem: Problem, planned: AnalysisPlan, cov_type: str) -> CompletedFit:
        targets = {node.name for node in planned.plan.nodes if planned.plan.is_incomplete(node.name)}
        carried = [name for name in problem.incomplete if name not in targets and name != planned.hidden]
        known = {name: planned.plan.source.variable(name).values for name in carried}
        rows = problem.weights, problem.groups, problem.offset
        return cls(problem.design, problem.outcome, problem.family, *rows, cov_type, planned.outcome, known)

    def arrays(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Return the completed design and outcome."""
        values = {**self.known, **values}
        y = (
            values[self.outcome_target]
            if self.outcome_target in values
            else self.outcome.values(values=values)
        )
        return self.design.matrix(values=values), y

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
        )
        return fit.params, fit.covariance(self.cov_type, self.groups)


def imputations_needed(estimates: list[Estimate]) -> int:
    """Return how many imputations bring every standard error's Monte Carlo error down to the target."""
    rubin = Rubin(*map(np.array, zip(*estimates, strict=True)))
    errors = rubin.mcse_bse / np.sqrt(np.diag(rubin.total) + np.finfo(float).tiny)
    ratio = errors.max() / MONTE_CARLO_TARGET
    return rubin.m if ratio <= 1.05 else int(np.ceil(rubin.m * ratio**2))


def check_m(m: int | None) -> None:
    if m is not None:
        if not isinstance(m, Integral):
            raise TypeError(f"m must be a whole number, not {m!r}.")
        require_several(m)


def describe_chain(chain: Chain, planned: AnalysisPlan, outcome: str) -> dict[str, str]:
    """Return a line of the summary for each factor."""
    lines = {}
    for factor in chain.factors:
        name = outcome if factor.target == planned.outcome else factor.target
        clusters = (
            "; one value per cluster"
            if factor.per_cluster
            else "; random intercepts" * (chain.groups is not None)
        )
        lines[f"Model for {name}"] = factor.describe() + clusters
    return lines


def raw_cells(problem: Problem, planned: AnalysisPlan, run: Run, number: int) -> dict[str, np.ndarray]:
    """Return one imputation's values for the user's own columns, in the rows where each is missing."""
    source, filled = problem.source, run.chain.fill(run.draws[number].state.cells)
    names = [
        name for name in dict.fromkeys([*problem.variables, *problem.auxiliary, *filled]) if name in source
    ]
    values = {name: filled.get(name, planned.plan.source.variable(name).values) for name in names}
    cells = {name: column[source.variable(name).missing] for name, column in values.items()}
    if planned.hidden is not None and planned.outcome is not None:
        imputed, rng = run.draws[number].state.cells[planned.outcome], np.random.default_rng(number)
        cells[planned.hidden] = invert_outcome(problem.outcome, source, planned.hidden, imputed, values, rng)
    return {name: column for name, column in cells.items() if len(column) and not np.isnan(column).any()}


def fit_mi(
    problem: Problem,
    *,
    m: int | None = None,
    models: Models = None,
    cov_type: str = "nonrobust",
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> PooledResults:
    """Impute under a joint model that contains the formula, fit each completed data set, and pool."""
    check_m(m)
    if cov_type not in COV_TYPES:
        raise DataError(f"cov_type must be one of {', '.join(COV_TYPES)}; got {cov_type!r}.")
    planned = plan_imputation(problem, models)
    require_identified(problem)
    seeds, seed = resolve_seed(rng)
    analyse = CompletedFit.of(problem, planned, cov_type)
    run = draw_imputations(
        planned.plan, seeds, m=m, analyse=analyse, needed=imputations_needed, n_jobs=n_jobs, progress=progress
    )
    params, covs = map(np.array, zip(*(draw.analysis for draw in run.draws), strict=True))
    df = problem.nobs - len(problem.design.names) if problem.groups is None else problem.groups.max()
    description = Description(
        title="GLM",
        method="mi",
        helpers=describe_chain(run.chain, planned, problem.outcome.name),
        seed=seed,
        notes=run.notes,
        statistics={"Spacing": run.spacing},
    )
    imputations = Imputations(problem.source, len(params), partial(raw_cells, problem, planned, run))
    return PooledResults(
        problem.design.names,
        params,
        covs,
        df,
        description,
        imputations=imputations,
        model=problem.model,
        terms=problem.design.term_slices,
        predictor=Predictor(problem),
    )
