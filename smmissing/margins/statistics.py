"""Any statistic with an influence function, estimated by the method of a fit."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.data_sets import separate_fits
from smmissing.analysis.linearised import Linearisation, LinearisedFit
from smmissing.analysis.statistics import FittedRows, fitted_rows
from smmissing.analysis.survival import TimeToEvent
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.errors import silenced
from smmissing.methods.weighted import stack
from smmissing.numerics.pooling import Rubin
from smmissing.results.base import Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.records import Estimates
from smmissing.results.weighted import WeightedResults
from smmissing.weighting.survival import risk_set_weights
from smmissing.weighting.weigh import weigh

#: Takes an analysis and then the arguments of its ``fit``.
Statistic = Callable[[Any, Rows, Values, np.ndarray, np.ndarray | None], Linearisation]


def fitted_data(result: Results) -> Iterator[FittedRows]:
    """Yield the data sets of `fitted_rows`, or just one if they are all the same."""
    assert result.analysis is not None
    are_alike = isinstance(result, ImputedResults) and not result.analysis.incomplete
    return islice(fitted_rows(result), 1 if are_alike else None)


def pooled_over_fits(result: Results, estimate: Callable[[Results], Estimates]) -> Estimates:
    """Return what `estimate` makes of a fit; for supplied imputations, pooled over the fit to each."""
    first, *others = found = [estimate(fit) for fit in separate_fits(result)]
    if not others:
        return first
    assert result.analysis is not None
    params, covs = np.array([each.params for each in found]), np.array([each.cov for each in found])
    rubin = Rubin(params, covs, result.analysis.sampling.df(np.inf))
    return Estimates(first.names, rubin.mean, rubin.total, rubin)


def estimate_statistic(result: Results, statistic: Statistic) -> Estimates:
    """Compute `statistic` on the complete rows, with their weights, or on each completed data set."""
    return pooled_over_fits(result, lambda fit: _of_one_fit(fit, statistic))


def _of_one_fit(result: Results, statistic: Statistic) -> Estimates:
    analysis, values, covs = result.analysis, [], []
    assert analysis is not None
    if isinstance(result, WeightedResults):
        return _weighted(result, analysis, statistic)
    for rows, filled, _, params in fitted_data(result):
        sampling = analysis.sampling.take(rows)
        found = statistic(analysis, rows, filled, sampling.row_weights, params)
        values.append(found.value)
        covs.append(
            LinearisedFit(found, rows, filled, sampling.row_weights).covariance("nonrobust", sampling)
        )
    names, df = [""] * len(values[0]), sampling.df(np.inf)
    if len(values) == 1:
        return Estimates(names, values[0], covs[0], df)
    rubin = Rubin(np.array(values), np.array(covs), df)
    return Estimates(names, rubin.mean, rubin.total, rubin)


def _weighted(result: WeightedResults, analysis: Analysis, statistic: Statistic) -> Estimates:
    """A result is too small to hold the scores of its nuisance models, so these are fitted again."""
    ((rows, values, _, params),), source = fitted_data(result), copy.copy(analysis.source)
    source.namespace = source.namespace.frozen()
    with silenced():
        weights = weigh(replace(analysis, source=source), result.options)
        total = weights.total
        if isinstance(analysis, TimeToEvent):
            total = risk_set_weights(analysis, weights, result.options)
        fit = LinearisedFit(statistic(analysis, rows, values, total, params), rows, values, total)
        found = stack(weights, fit, replace(result.options, cov_type="HC0"))
    return Estimates([""] * len(found.params), found.params, found.cov, analysis.sampling.df(np.inf))
