"""Any statistic with an influence function, estimated by the method of a fit."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from smmissing.analysis.linearised import Linearisation, LinearisedFit
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.errors import silenced
from smmissing.methods.weighted import stack
from smmissing.numerics.pooling import Rubin
from smmissing.results.base import Results
from smmissing.results.records import Estimates
from smmissing.results.weighted import WeightedResults
from smmissing.weighting.weigh import weigh

#: Takes an analysis and then the arguments of its ``fit``.
Statistic = Callable[[Any, Rows, Values, np.ndarray, np.ndarray | None], Linearisation]


def estimate_statistic(result: Results, statistic: Statistic) -> Estimates:
    """Compute `statistic` on the complete rows, with their weights, or on each completed data set."""
    analysis, params = result.analysis, result.estimates.params
    assert analysis is not None

    def ordinary(rows: Rows, values: Values, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sampling = analysis.sampling.take(rows)
        found = statistic(analysis, rows, values, sampling.row_weights, start)
        fit = LinearisedFit(found, rows, values, sampling.row_weights)
        return fit.params, fit.covariance("nonrobust", sampling)

    completions, df = result.completions, analysis.sampling.df(np.inf)
    if completions is not None and analysis.incomplete:
        each = [
            ordinary(ALL_ROWS, completions.values(k), a.params) for k, a in enumerate(completions.analyses)
        ]
        rubin = Rubin(np.array([value for value, _ in each]), np.array([cov for _, cov in each]), df)
        return Estimates([""] * len(rubin.mean), rubin.mean, rubin.total, rubin)
    rows = analysis.complete_rows
    if not isinstance(result, WeightedResults):
        value, cov = ordinary(rows, {}, params)
        return Estimates([""] * len(value), value, cov, analysis.sampling.take(rows).df(np.inf))
    source, nothing = copy.copy(analysis.source), dict[str, np.ndarray]()
    source.namespace = source.namespace.frozen()
    with silenced():
        weights = weigh(replace(analysis, source=source), result.options)
        linear = statistic(weights.analysis, rows, nothing, weights.total, params)
        fit = LinearisedFit(linear, rows, nothing, weights.total)
        found = stack(weights, fit, replace(result.options, cov_type="HC0"))
    return Estimates([""] * len(found.params), found.params, found.cov, df)
