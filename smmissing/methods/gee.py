"""Marginal models for repeated outcomes: on the available rows, weighted, and doubly robust."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from smmissing.analysis.longitudinal import require_offset_known
from smmissing.analysis.regression import Problem
from smmissing.data.design import TermCode
from smmissing.data.outcome import compile_formula
from smmissing.data.subset import columns_of, restrict
from smmissing.data.visits.layout import Visits, read_visits
from smmissing.data.visits.panel import Panel
from smmissing.data.visits.previous import read_terms
from smmissing.errors import IdentificationError, SizeLimitError
from smmissing.methods.common import describe, require_complete_rows
from smmissing.methods.ipw import require_cov_type
from smmissing.models.details.gee import DropoutWeighting, GEEResults, WeightedGEEResults
from smmissing.numerics.augmentation import Augmentation
from smmissing.numerics.gee import GEEFit, solve_gee
from smmissing.results.records import Description, Estimates
from smmissing.results.weighted import ResponseFit
from smmissing.weighting.dropout import Dropout, fit_dropout, require_dropout_only
from smmissing.weighting.dropout_regressions import find_histories, read_working

if TYPE_CHECKING:
    from smmissing.models.gee import GEE

MOST_UNSTRUCTURED_VISITS = 40


def require_structure_possible(structure: str, visits: Visits) -> None:
    """Refuse a working correlation that the visits cannot support."""
    if structure == "ar1":
        visits.require_order("The AR(1) working correlation")
    if structure == "unstructured" and len(visits.labels) > MOST_UNSTRUCTURED_VISITS:
        raise SizeLimitError(
            f"time {visits.name!r} has {len(visits.labels):,} distinct values, and the limit for an "
            f"unstructured correlation is {MOST_UNSTRUCTURED_VISITS}. Give the scheduled visit, or use "
            "'exchangeable'."
        )


def describe_gee(
    model: GEE, problem: Problem, fit: GEEFit, visits: Visits, method: str, **fields: Any
) -> tuple[Description, dict[str, Any]]:
    """The description of a fit, and the keyword arguments of its result."""
    correlation, data = fit.correlation, model.data
    text = model.cov_struct.replace("ar1", "AR(1)")
    if model.cov_struct in ("exchangeable", "ar1"):
        text += f", {correlation.value:.3f}"
    bounded = ["The working correlation was shrunk to be positive definite."] * correlation.was_bounded
    scale = {"Scale": fit.dispersion} if problem.family.has_dispersion else {}
    fields = {
        "title": "Generalized estimating equations",
        "nobs_supplied": len(data.source),
        "nobs_complete": int(data.available.sum()),
        "clusters": None,
        **fields,
        "helpers": {"Working correlation": text, **fields.get("helpers", {})},
        "notes": [*fields.get("notes", ()), *bounded],
        "statistics": {
            "Subjects": len(correlation.sizes),
            "Visits": len(visits.labels),
            **scale,
            **fields.get("statistics", {}),
        },
    }
    arguments = {
        "correlation": (model.cov_struct, correlation.value),
        "scale": fit.dispersion,
        "visits": visits.labels,
    }
    return describe(problem, method, **fields), {**arguments, **data.result_arguments(problem)}


def fit_cc(model: GEE, *, cov_type: str = "HC0") -> GEEResults:
    """Fit an ordinary GEE to the rows that have the outcome and every covariate.

    Parameters
    ----------
    cov_type : {"HC0", "HC1", "HC2", "HC3", "nonrobust"}
        The sandwich by subject, plain or with a small-sample correction, or the model-based covariance.
    """
    data, source = model.data, model.data.source
    used, names = data.available, data.outcome_columns + data.covariates
    # A visit that no one attended is no level, whether or not it has rows.
    levels = [e for e in model.design.expressions.values() if not _is_time(e.variables, data.time)]
    require_complete_rows(source, names, levels, len(model.design.names) * (used.sum() < 2))
    visits = read_visits(source, data.groups, data.time, used)
    require_structure_possible(model.cov_struct, visits)
    rows = restrict(source, used, names)
    outcome, design = compile_formula(data.formula, rows)
    subject, visit = visits.subject[used], visits.visit[used]
    order = np.argsort(subject * len(visits.labels) + visit, kind="stable")
    offset = None if data.offset is None else data.offset[used][order]
    arrays = design.matrix(order), outcome.observed[order], subject[order], visit[order]
    fit = solve_gee(*arrays, data.family, model.cov_struct, offset=offset, names=design.names)
    dropped = int((~source.any_missing(data.outcome_columns) & ~used).sum())
    description, arguments = describe_gee(
        model,
        Problem(data.formula, rows, outcome, design, data.family),
        fit,
        visits,
        "cc",
        cov_type="model-based" if cov_type == "nonrobust" else f"cluster {cov_type}",
        assumption="Whether a visit is missed does not depend on any outcome, earlier ones included.",
        notes=[f"{dropped} rows with an outcome lack a covariate, and were left out."] * (dropped > 0),
    )
    return GEEResults(Estimates(design.names, fit.params, fit.covariance(cov_type)), description, **arguments)


def _is_time(variables: Sequence[str], time: Any) -> bool:
    return isinstance(time, str) and tuple(variables) == (time,)


def fit_ipw(
    model: GEE, *, response: str | None = None, cov_type: str = "HC3", truncate: float | None = None
) -> WeightedGEEResults:
    """Weight each observed visit by one over the probability of staying until it.

    Parameters
    ----------
    response : str, optional
        The right-hand side of one logistic model for staying in, in which ``previous(v)`` is v at the visit
        before. The default has the visit, the previous outcome, the formula's terms and the auxiliaries.
    cov_type : {"HC3", "HC0"}
        The stacked sandwich by subject, with or without a correction for leverage.
    truncate : float, optional
        Cap the weights at this quantile, such as 0.99, or at this value if it is above one.
    """
    panel, problem, dropout = _weigh(model, "ipw", response, cov_type, truncate)
    if model.cov_struct != "independence":
        _require_covariates_known(panel, problem, f"The {model.cov_struct} working correlation")
    fit = _solve(model, panel, problem, dropout)
    in_log_weights = (fit.instruments * fit.residuals[:, None]).reshape(*panel.rows.shape, -1)
    cov = fit.covariance(cov_type, dropout.blocks(), dropout.jacobian(in_log_weights))
    assumption = "the dropout model is right"
    return _results(model, panel, problem, dropout, fit, cov, "ipw", cov_type, assumption, {})


def fit_dr(
    model: GEE,
    *,
    response: str | None = None,
    working: str | Mapping[str, str] | None = None,
    cov_type: str = "HC3",
    truncate: float | None = None,
) -> WeightedGEEResults:
    """Add outcome regressions to the weighted equations, so that either they or the weights may be wrong.

    Parameters
    ----------
    response, cov_type, truncate
        As for ``ipw``.
    working : str or dict, optional
        The right-hand side, with ``previous(v)``, of the regressions at each visit. The default has the
        formula's terms, the auxiliaries and every earlier outcome.
    """
    terms = read_working(working, model.data.outcome_columns)
    panel, problem, dropout = _weigh(model, "dr", response, cov_type, truncate, terms or ())
    _require_covariates_known(panel, problem, "method='dr'")
    histories = find_histories(panel, problem, dropout, terms)
    y = np.nan_to_num(problem.outcome.observed).reshape(panel.rows.shape)
    augmentation = Augmentation(y, dropout.weights, histories.columns, histories.family)
    fit = _solve(model, panel, problem, dropout, augmentation.outcomes.ravel())
    instruments = fit.instruments.reshape(*panel.rows.shape, -1)
    jacobian = dropout.jacobian(augmentation.in_log_weights(instruments))
    cov = fit.covariance(cov_type, dropout.blocks(), jacobian, augmentation.correction(instruments))
    dropout.notes += histories.notes
    helpers = {"Working models": histories.text} if dropout.models else {}
    assumption = "the dropout model or the working models are right"
    return _results(model, panel, problem, dropout, fit, cov, "dr", cov_type, assumption, helpers)


def _weigh(
    model: GEE,
    method: str,
    response: str | None,
    cov_type: str,
    truncate: float | None,
    others: Sequence[TermCode] = (),
) -> tuple[Panel, Problem, Dropout]:
    require_cov_type(cov_type)
    terms = None if response is None else read_terms(response, "response")
    panel, problem = model.data.on_grid(columns_of([*(terms or ()), *others], model.data.source))
    require_structure_possible(model.cov_struct, panel.visits)
    seen, design = require_dropout_only(panel, problem, method), problem.design
    require_complete_rows(panel.source, problem.variables, design.expressions.values(), len(design.names))
    return panel, problem, fit_dropout(panel, problem, seen, terms, truncate)


def _require_covariates_known(panel: Panel, problem: Problem, purpose: str) -> None:
    require_offset_known(panel, problem, purpose)
    for name in problem.design.variables:
        if (unknown := panel.source.variable(name).missing).any():
            raise IdentificationError(
                f"{purpose} needs the covariates of missed visits too, but {name!r} varies over visits and "
                f"is unknown in {panel.source.name_rows(unknown)}. Use method='mi', or method='ipw' with "
                "cov_struct='independence'."
            )


def _solve(
    model: GEE, panel: Panel, problem: Problem, dropout: Dropout, augmented: np.ndarray | None = None
) -> GEEFit:
    X, offset, weights = problem.design.matrix(), problem.offset, dropout.weights.ravel()
    if model.cov_struct == "independence" and augmented is None:
        # A missed visit then counts for nothing, so any valid row can hold its place.
        donors = np.where(weights > 0, np.arange(len(weights)), weights.argmax())
        X, offset = X[donors], None if offset is None else offset[donors]
    arrays = X, problem.outcome.observed, panel.subject, panel.visit
    return solve_gee(
        *arrays,
        problem.family,
        model.cov_struct,
        offset=offset,
        weights=weights,
        augmented=augmented,
        names=problem.design.names,
    )


def _results(
    model: GEE,
    panel: Panel,
    problem: Problem,
    dropout: Dropout,
    fit: GEEFit,
    cov: np.ndarray,
    method: str,
    cov_type: str,
    assumption: str,
    helpers: Mapping[str, str],
) -> WeightedGEEResults:
    results, designs, ones = {}, {}, np.ones(dropout.seen.size)
    for staying in dropout.models:
        design, label, everyone = staying.design, staying.step.name, np.ones(len(staying.cells), dtype=bool)
        response = ResponseFit(
            problem.outcome.name, staying.text, design.names, staying.step, everyone, design
        )
        results[label] = response.results(weighted=False, groups=None)
        designs[label] = design, np.bincount(staying.cells, minlength=len(ones)) > 0
    before = np.column_stack([np.ones(panel.n_subjects), dropout.weights[:, :-1]])
    after = [before.ravel(), dropout.weights.ravel()]
    weighting = DropoutWeighting(
        panel.source, after, dropout.probability.ravel(), ones, results, designs, panel
    )
    assumption = f"Dropout depends only on what was seen before it (missing at random), and {assumption}."
    description, arguments = describe_gee(
        model,
        problem,
        fit,
        panel.visits,
        method,
        nobs=int(dropout.seen.sum()),
        cov_type=f"cluster {cov_type}",
        helpers={**{staying.step.name: staying.text for staying in dropout.models}, **helpers},
        assumption=assumption if dropout.models else "None: no visit is missed.",
        notes=[*panel.notes, *dropout.notes],
        statistics=weighting.statistics,
    )
    df = panel.n_subjects - 1 if cov_type == "HC3" else np.inf
    estimates = Estimates(problem.design.names, fit.params, cov, df)
    return WeightedGEEResults(estimates, description, weighting, **arguments)
