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
from smmissing.data.ruled import require_flat
from smmissing.data.source import Source
from smmissing.errors import IdentificationError
from smmissing.methods.cc import ordinary_fit
from smmissing.numerics.chained.basis import Column, Frame, least_squares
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
    seeds, seed = resolve_seed(rng) if method == "hotdeck" else (None, None)
    generator, columns, values = np.random.default_rng(seeds), [], []
    gaps = [np.flatnonzero(variable.missing) for variable in variables]
    is_nominal = [variable.levels is not None or variable.name in nominal for variable in variables]
    for variable, rows, has_levels in zip(variables, gaps, is_nominal, strict=True):
        columns.append(column := Column(seen := variable.values[~variable.missing], has_levels))
        values.append(variable.values.copy())
        typical = column.rarest_first[-1] if has_levels else column.centre
        values[-1][rows] = generator.choice(seen, len(rows)) if method == "hotdeck" else typical
    frame, incomplete = Frame(columns, values), [k for k, rows in enumerate(gaps) if len(rows)]
    if method == "regression":
        for k in incomplete * (_REGRESSION_SWEEPS if len(incomplete) > 1 else 1):
            frame.store(k, gaps[k], _predictions(frame, k, variables[k].missing, is_nominal[k]))
    filled = {variables[k].name: frame.values[k][gaps[k]] for k in incomplete}
    return filled, Provenance(NAMES[method].capitalize(), notes=[IMPROPER], seed=seed)


def _predictions(frame: Frame, position: int, missing: np.ndarray, is_nominal: bool) -> np.ndarray:
    """Return a variable's linear prediction from the others in its missing rows, or the likeliest level."""
    column, seen = frame.columns[position], frame.values[position][~missing]
    design = frame.design(frame.main_terms(k for k in range(len(frame.columns)) if k != position))
    targets = seen == column.distinct[:, None] if is_nominal else column.standardised(seen)
    predicted = least_squares(design[:, ~missing], targets.astype(np.float32)) @ design[:, missing]
    if is_nominal:
        return column.distinct[predicted.argmax(axis=0)]
    # Staying in the observed range keeps logarithms and the outcome's family defined.
    return np.clip(column.centre + column.spread * predicted.astype(float), seen.min(), seen.max())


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
    require_flat(source, analysis.variables + analysis.auxiliary)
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
