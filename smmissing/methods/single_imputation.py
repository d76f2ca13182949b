"""Single imputation by the mean, a regression or a hot deck. All are improper, and are for teaching."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Regression
from smmissing.data.columns import Variable
from smmissing.data.completion import Cells, decode_cells
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.data.source import Source
from smmissing.errors import IdentificationError
from smmissing.methods.cc import ordinary_fit
from smmissing.numerics.matching import Column, Frame, random_donors, regress
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.base import Results
from smmissing.results.imputations import Imputations, Provenance
from smmissing.results.records import Estimate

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
    method: str, variables: Sequence[Variable], nominal: Collection[str], rng: Seed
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


@dataclass(frozen=True, eq=False)
class _Filled:
    """The one completed data set."""

    analyses: Sequence[Estimate]
    filled: Values

    def values(self, number: int) -> Values:
        return self.filled


def _fit(method: str, analysis: Regression, cov_type: str | None, rng: Seed = None) -> Results:
    cov_type, source = analysis.read_cov_type(cov_type), analysis.source
    require_identified(analysis)
    variables = [source.variable(name) for name in analysis.variables + analysis.auxiliary]
    for name in analysis.incomplete:
        if np.nanmin(seen := source.variable(name).values) == np.nanmax(seen):
            raise IdentificationError(
                f"{name!r} has one value wherever it is observed. Remove it from the model."
            )
    variables = [v for v in variables if np.nanmin(v.values) < np.nanmax(v.values)]
    # A column behind a two-valued outcome, as in I(status == 2), has no meaningful mean.
    nominal = {*analysis.design.nominal, *analysis.outcome.variables * (analysis.outcome.event is not None)}
    cells, provenance = impute_once(method, variables, nominal, rng)
    values = {name: source.variable(name).values.copy() for name in cells}
    for name, column in values.items():
        column[np.isnan(column)] = cells[name]
    description = replace(analysis.describe(NAMES[method]), seed=provenance.seed, notes=[IMPROPER])
    result = ordinary_fit(analysis, ALL_ROWS, values, cov_type, description)
    result.completions = _Filled([Estimate(result.estimates.params, result.estimates.cov)], values)
    filled = partial(stored_cells, source, [cells])
    result.imputations = Imputations(source.frame, 1, filled, provenance, source.polars)
    return result


def fit_mean(analysis: Regression, *, cov_type: str | None = None) -> Results:
    """Fill in each variable's mean, or its commonest level, and fit as if nothing had been missing."""
    return _fit("mean", analysis, cov_type)


def fit_regression(analysis: Regression, *, cov_type: str | None = None) -> Results:
    """Fill in linear predictions from the other variables, and fit as if nothing had been missing."""
    return _fit("regression", analysis, cov_type)


def fit_hotdeck(analysis: Regression, *, cov_type: str | None = None, rng: Seed = None) -> Results:
    """Fill in observed values drawn at random, and fit as if nothing had been missing."""
    return _fit("hotdeck", analysis, cov_type, rng)
