"""Complete-case analysis."""

from __future__ import annotations

import numpy as np

from smmissing.analysis.regression import Problem
from smmissing.methods.common import (
    alpha_statistic,
    covariance_name,
    describe,
    fit_complete_rows,
    require_complete_rows,
    result_arguments,
)
from smmissing.results.base import Results
from smmissing.results.records import Estimates


def fit_cc(problem: Problem, *, cov_type: str = "nonrobust") -> Results:
    """Fit the model to the complete rows alone.

    Parameters
    ----------
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3"}
        Sampling weights make the default HC0. With groups the covariance is clustered.
    """
    design = problem.design
    require_complete_rows(problem.source, problem.variables, design.expressions.values(), len(design.names))
    fit = fit_complete_rows(problem, problem.weights)
    groups = None if problem.groups is None else problem.groups[problem.complete]
    clusters = None if groups is None else int(np.count_nonzero(np.bincount(groups)))
    cov = fit.covariance(cov_type, groups)
    df = (fit.df_resid if clusters is None else clusters - 1) if problem.family.linear else np.inf
    statistics = alpha_statistic(fit.family)
    if problem.family.has_dispersion:
        statistics["Dispersion"] = fit.dispersion
    description = describe(
        problem,
        "cc",
        cov_type=covariance_name(cov_type, problem.weights is not None, groups is not None),
        nobs=len(fit.y),
        clusters=clusters,
        statistics=statistics,
        assumption="Given the covariates, whether a row is complete does not depend on its outcome.",
    )
    return Results(Estimates(design.names, fit.params, cov, df), description, **result_arguments(problem))
