"""Inverse-probability weighting, and doubly robust estimation by augmenting it (AIPW)."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.fit import SolvedEquations
from smmissing.results.records import Estimates
from smmissing.results.weighted import WeightedResults, WeightingOptions
from smmissing.weighting.augmentation import augment
from smmissing.weighting.base import InverseWeights, WeightedEstimate, weighted_estimate
from smmissing.weighting.weigh import weigh

COV_TYPES = ("HC3", "HC0")


def fit_ipw(analysis: Analysis, *, cov_type: str | None = None, **options: Any) -> WeightedResults:
    """Weight each complete row by one over its probability of being complete."""
    return _fit(analysis, WeightingOptions("ipw", cov_type=cov_type, **options))


def fit_dr(analysis: Analysis, *, cov_type: str | None = None, **options: Any) -> WeightedResults:
    """Solve the weighted equations, plus a term that uses the incomplete rows through working models."""
    return _fit(analysis, WeightingOptions("dr", cov_type=cov_type, **options))


def stack(weights: InverseWeights, fit: SolvedEquations, options: WeightingOptions) -> WeightedEstimate:
    """Return the estimates of ipw or dr with their stacked sandwich, from the weighted `fit`."""
    cov_type = weights.analysis.read_cov_type(options.cov_type, COV_TYPES)
    if options.method == "dr":
        return augment(weights.analysis, weights, fit, options, cov_type)
    return weighted_estimate(weights, fit, cov_type)


def _fit(analysis: Analysis, options: WeightingOptions) -> WeightedResults:
    analysis.read_cov_type(options.cov_type, COV_TYPES)
    weights = weigh(analysis, options)
    analysis, fit = weights.analysis, weights.solve()
    estimate, diagnostics = stack(weights, fit, options), weights.diagnostics()
    fit, sampling = estimate.fit or fit, analysis.sampling
    cov_type = analysis.read_cov_type(options.cov_type, COV_TYPES)

    description = fit.describe(analysis.describe(options.method)).adding(
        helpers={**weights.texts, **estimate.helpers},
        notes=[*weights.notes, *estimate.notes],
        statistics=diagnostics.statistics,
    )
    assumption = f"{weights.mechanism}, and {estimate.needed} right."
    description = replace(
        description,
        cov_type=f"cluster {cov_type}"
        if sampling.groups is not None and sampling.has_leverage
        else sampling.covariance_name(cov_type),
        assumption=assumption if weights.texts else "None: no value is missing.",
    )
    spare_rows = int(analysis.complete.sum()) - len(analysis.names)
    df = sampling.df(spare_rows if cov_type == "HC3" else np.inf)
    estimates = Estimates(analysis.names, estimate.params, estimate.cov, df)
    result = WeightedResults(estimates, description, diagnostics, deepcopy(options), **analysis.result_parts)
    result.extras = [fit.extras]
    return result
