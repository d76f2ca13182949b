"""Single imputation by the mean, a regression or a hot deck. All are improper, and are for teaching."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Problem
from smmissing.data.columns import Variable
from smmissing.data.completion import Cells, decode_cells
from smmissing.data.source import Source
from smmissing.errors import IdentificationError
from smmissing.methods.common import covariance_name, describe, result_arguments
from smmissing.methods.mi import CompletedFit, complete_data_df
from smmissing.numerics.matching import Column, Frame, random_donors, regress
from smmissing.parallel import resolve_seed
from smmissing.results.base import Results
from smmissing.results.imputations import Imputations, Provenance
from smmissing.results.records import Estimates

NAMES = {
    "mean": "mean imputation (improper)",
    "regression": "regression imputation (improper)",
    "hotdeck": "hot-deck imputation (improper)",
}
IMPROPER = (
    "Single imputation is improper: it treats guesses as data, so its own standard errors are wrong, and its "
    "estimates may be biased. It is here for teaching and comparison."
)
_REGRESSION_SWEEPS = 10


def impute_once(
    method: str, variables: Sequence[Variable], nominal: Collection[str], rng: Any
) -> tuple[dict[str, np.ndarray], Provenance]:
    """Return the cells of each incomplete variable. Numbers named in `nominal` are treated as levels."""
    columns, levels = [], []
    for variable in variables:
        distinct = np.unique(variable.values[~variable.missing])
        is_nominal = variable.levels is not None or variable.name in nominal
        codes = np.where(variable.missing, np.nan, np.searchsorted(distinct, variable.values))
        columns.append(Column(codes, len(distinct)) if is_nominal else Column(variable.values))
        levels.append(distinct if is_nominal else None)
    seeds, seed = resolve_seed(rng) if method == "hotdeck" else (None, None)
    if method == "hotdeck":
        cells = random_donors(columns, np.random.default_rng(seeds))
    else:
        typical = [c.rarest_first[-1] if c.n_levels else c.values[c.observed].mean() for c in columns]
        cells = [np.full(len(c.missing), float(value)) for c, value in zip(columns, typical, strict=True)]
    if method == "regression" and columns:
        cells = _predictions(Frame(columns, cells))
    filled = {
        variable.name: imputed if distinct is None else distinct[imputed.astype(np.intp)]
        for variable, imputed, distinct in zip(variables, cells, levels, strict=True)
        if len(imputed)
    }
    return filled, Provenance(NAMES[method].capitalize(), notes=[IMPROPER], seed=seed)


def _predictions(frame: Frame) -> list[np.ndarray]:
    """Replace each variable's cells in turn by their linear prediction, or by the likeliest level."""
    incomplete = [k for k, column in enumerate(frame.columns) if len(column.missing)]
    for position in incomplete * (_REGRESSION_SWEEPS if len(incomplete) > 1 else 1):
        column, predictors = frame.columns[position], frame.others([position])
        lacking, products = frame.split(position)
        slopes = np.array([regress(products, predictors, target)[0] for target in frame.spans[position]])
        predicted = lacking[:, predictors] @ slopes.T
        if column.n_levels:
            cells = column.rarest_first[np.c_[predicted, 1 - predicted.sum(axis=1)].argmax(axis=1)] * 1.0
        else:
            # Staying in the observed range keeps logarithms and the outcome's family defined.
            seen = column.values[column.observed]
            cells = np.clip(column.decode(predicted[:, 0]), seen.min(), seen.max())
        frame.store(position, cells, lacking, products)
    return frame.cells


def stored_cells(source: Source, draws: Sequence[dict[str, np.ndarray]], number: int) -> Cells:
    """Return one of `draws` as the user's own values."""
    return decode_cells(source, draws[number])


def _fit(method: str, problem: Problem, cov_type: str, rng: Any = None) -> Results:
    analyse, source = CompletedFit.of(problem, None, cov_type), problem.source
    require_identified(problem)
    variables = [source.variable(name) for name in problem.variables + problem.auxiliary]
    for name in problem.incomplete:
        if np.nanmin(seen := source.variable(name).values) == np.nanmax(seen):
            raise IdentificationError(
                f"{name!r} has one value wherever it is observed. Remove it from the model."
            )
    variables = [v for v in variables if np.nanmin(v.values) < np.nanmax(v.values)]
    # A column behind a two-valued outcome, as in I(status == 2), has no meaningful mean.
    nominal = {*problem.design.nominal, *problem.outcome.variables * (problem.outcome.event is not None)}
    cells, provenance = impute_once(method, variables, nominal, rng)
    values = {name: source.variable(name).values.copy() for name in cells}
    for name, column in values.items():
        column[np.isnan(column)] = cells[name]
    estimates = Estimates(problem.design.names, *analyse(values), complete_data_df(problem))
    covariance = covariance_name(cov_type, problem.weights is not None, problem.groups is not None)
    description = describe(
        problem, NAMES[method], cov_type=covariance, seed=provenance.seed, notes=[IMPROPER]
    )
    result: Any = Results(estimates, description, **result_arguments(problem))
    original = getattr(problem.model, "polars_frame", None)
    result.imputations = Imputations(
        source.frame, 1, partial(stored_cells, source, [cells]), provenance, original
    )
    return result


def fit_mean(problem: Problem, *, cov_type: str = "nonrobust") -> Results:
    """Fill in each variable's mean, or its commonest level, and fit as if nothing had been missing."""
    return _fit("mean", problem, cov_type)


def fit_regression(problem: Problem, *, cov_type: str = "nonrobust") -> Results:
    """Fill in linear predictions from the other variables, and fit as if nothing had been missing."""
    return _fit("regression", problem, cov_type)


def fit_hotdeck(problem: Problem, *, cov_type: str = "nonrobust", rng: Any = None) -> Results:
    """Fill in observed values drawn at random, and fit as if nothing had been missing."""
    return _fit("hotdeck", problem, cov_type, rng)
