"""Complete-case analysis, also called listwise deletion."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.identification import require_complete_rows, sound_advice
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.results.base import Results
from smmissing.results.records import Description, Estimates


def fit_cc(analysis: Analysis, *, cov_type: str | None = None) -> Results:
    """Fit the model to the complete rows alone."""
    analysis = analysis.available()
    if analysis.subset is not None:
        analysis = replace(analysis.take(np.flatnonzero(analysis.subset.observed == 1)), subset=None)
    with sound_advice(analysis):
        require_complete_rows(analysis)
    description = replace(analysis.describe("cc"), assumption=analysis.complete_case_assumption)
    return ordinary_fit(analysis, analysis.complete_rows, {}, analysis.read_cov_type(cov_type), description)


def ordinary_fit(
    analysis: Analysis, rows: Rows, values: Values, cov_type: str, description: Description
) -> Results:
    """Fit `rows`, with `values` in their gaps, as if they were all the data."""
    sampling = analysis.sampling.take(rows)
    fit = analysis.fit(rows, values, sampling.weights)
    cov, df = fit.covariance(cov_type, sampling), fit.df or analysis.df(sampling, cov_type)
    description = replace(
        description,
        cov_type=analysis.covariance_name(cov_type),
        nobs=sampling.size,
        clusters=description.clusters and sampling.n_clusters,
    )
    result = Results(
        Estimates(analysis.names, fit.params, cov, df), fit.describe(description), **analysis.result_parts
    )
    result.extras = [fit.extras]
    return result
