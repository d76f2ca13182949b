"""A model's predictive performance, with its optimism by the bootstrap (Harrell, Lee and Mark 1996)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, singledispatch
from itertools import islice
from typing import Any, cast

import numpy as np
import pandas as pd

from smmissing.analysis.base import Analysis
from smmissing.analysis.data_sets import separate_fits
from smmissing.analysis.statistics import FittedRows, fitted_rows
from smmissing.data.sampling import Sampling
from smmissing.errors import DataError
from smmissing.methods.bootstrap import IMPUTATIONS_EACH, over_resamples
from smmissing.methods.options import FrequentistOptions, Method
from smmissing.models.aft import AcceleratedFailure
from smmissing.models.base import AnalysisModel
from smmissing.models.cox import Cox
from smmissing.models.glm import GLM
from smmissing.numerics.discrimination import area_under_curve, grouped_means
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.survival.concordance import Ranking
from smmissing.numerics.survival.cox import fit_cox
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.base import Results
from smmissing.results.combined import CombinedResults
from smmissing.results.performance import Performance

#: Completed data sets on which each resample's model is tested.
_TEST_SETS, _GROUPS = 5, 10
_Tested = tuple[Analysis, FittedRows]


@singledispatch
def measures(analysis: Analysis | None, data: FittedRows, params: np.ndarray) -> Mapping[str, float]:
    """Return how well the coefficients `params` predict some rows."""
    raise TypeError(
        "performance() is for generalised linear models and survival models, without fixed effects."
    )


@measures.register
def _of_glm(analysis: GLM, data: FittedRows, params: np.ndarray) -> Mapping[str, float]:
    X, y, offset = analysis.arrays(data.rows, data.values)
    family, weights, linear = analysis.family, data.weights, X @ params
    eta = linear if offset is None else linear + offset
    squares = np.average((y - family.link.mean(eta)) ** 2, weights=weights)
    if family.name != "binomial":
        spread = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
        found = {"R-squared": 1 - squares / spread, "Root mean squared error": np.sqrt(squares)}
    elif np.isin(y, (0, 1)).all():
        found = {"AUC": area_under_curve(y, eta, weights), "Brier score": squares}
    else:
        raise DataError(
            f"performance() needs an outcome of 0 or 1 in each row, unlike {analysis.outcome.name!r}."
        )
    ones = np.ones((len(y), 1))
    return found | {
        "Calibration intercept": fit_glm(ones, y, family, weights, eta).params[0],
        "Calibration slope": fit_glm(np.column_stack([ones, linear]), y, family, weights, offset).params[1],
    }


@measures.register
def _of_cox(analysis: Cox, data: FittedRows, params: np.ndarray) -> Mapping[str, float]:
    risk = analysis.design.matrix(data.rows, data.values)[:, 1:] @ params
    placed = analysis.place(data.rows, data.values, data.weights)
    Z = ((risk - risk.mean()) / risk.std())[None]
    refit = fit_cox(placed, Z, data.weights, analysis.is_efron, None, lambda _: "the linear predictor")
    return {
        "C index": Ranking(placed, risk).concordance(data.weights),
        "Calibration slope": refit.theta[0] / risk.std(),
    }


@measures.register
def _of_aft(analysis: AcceleratedFailure, data: FittedRows, params: np.ndarray) -> Mapping[str, float]:
    X, placed = (
        analysis.design.matrix(data.rows, data.values),
        analysis.events.place(data.rows, data.values, data.weights),
    )
    return {"C index": Ranking(placed, -X @ params[: X.shape[1]]).concordance(data.weights)}


def _tested(result: Results) -> list[_Tested]:
    fits = separate_fits(result)
    size = result.m // len(fits) if isinstance(result, CombinedResults) else None
    return [(fit.analysis, data) for fit in fits if fit.analysis for data in islice(fitted_rows(fit), size)]


def _measured(sets: Sequence[_Tested], params: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame([measures(analysis, data, params) for analysis, data in sets])


def _calibration(sets: Sequence[_Tested], params: np.ndarray) -> pd.DataFrame:
    """Return the mean outcome by tenth of the prediction, pooled by Rubin's rules."""
    found, edges = [], None
    for analysis, data in sets:
        assert isinstance(analysis, GLM)
        X, y, offset = analysis.arrays(data.rows, data.values)
        predicted = analysis.family.link.mean(X @ params + (0 if offset is None else offset))
        if edges is None:
            edges = np.unique(np.quantile(predicted, np.arange(1, _GROUPS) / _GROUPS))
        found.append(grouped_means(y, predicted, data.weights, edges))
    predicted, observed, within = (pd.DataFrame(part) for part in np.swapaxes(found, 0, 1))
    variance = within.mean() + (1 + 1 / len(sets)) * observed.var().fillna(0)
    columns = {"predicted": predicted.mean(), "observed": observed.mean(), "std_error": np.sqrt(variance)}
    return pd.DataFrame(columns).dropna().reset_index(drop=True)


def _on_resample(
    method: Method,
    options: Mapping[str, Any],
    analysis: Analysis,
    tests: list[_Tested],
    rows: np.ndarray,
    sampling: Sampling,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a resample's model's performance on that resample, and on the original data."""
    cheapest = {"rng": rng, "m": IMPUTATIONS_EACH, "progress": False}
    own = {name: value for name, value in cheapest.items() if name in method.allowed(options)}
    fit = method.fit(analysis.resample(rows, sampling), **{**options, **own})
    return np.array([_measured(sets, fit.estimates.params).mean() for sets in (_tested(fit), tests)])


def performance(
    result: Results, resamples: int, rng: Seed, n_jobs: int | None, progress: bool | None
) -> Performance:
    """Do the work of `Results.performance`."""
    analysis, params = result.analysis, result.estimates.params
    sets = _tested(result)
    if not sets:
        raise TypeError("performance() needs a regression with a value in every row. Fit it by method='mi'.")
    each = _measured(sets, params)
    calibration = _calibration(sets, params) if isinstance(analysis, GLM) else None
    description = replace(result.description, notes=[])
    if not resamples:
        return Performance(each, calibration, description)
    model, request = result.model, result.request
    if not isinstance(model, AnalysisModel) or request is None:
        raise TypeError(
            "The bootstrap must repeat the imputation, which this fit did not make. Give resamples=0."
        )
    options = {k: v for k, v in request.options.items() if k not in FrequentistOptions.__annotations__}
    analysis, (seeds, seed) = cast("Analysis", analysis), resolve_seed(rng)
    replicate = partial(_on_resample, model.method(request.method), options, analysis, sets[:_TEST_SETS])
    replicates, notes = over_resamples(replicate, analysis.resampling, resamples, seeds, n_jobs, progress)
    # The test sets are only some of the imputations, so their own departure from the rest is taken out.
    replicates[:, 1] += (each.mean() - each[:_TEST_SETS].mean()).to_numpy()
    return Performance(each, calibration, replace(description, seed=seed, notes=notes), replicates)
