"""The mean and sd that an incomplete quantity has in the whole sample, as a fit estimates them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.centring import Moments
from smmissing.data.expression import Expression
from smmissing.data.recode import recoded_where_known
from smmissing.data.source import Source
from smmissing.errors import FormulaError
from smmissing.margins.population import find_population
from smmissing.margins.rows import WeightedRows
from smmissing.results.base import Results
from smmissing.results.weighted import WeightedResults


def whole_sample_moments(result: Results, quantities: Mapping[str, Expression]) -> Moments:
    """Return the moments of `quantities`. Sampling weights play no part, as they would not with full data."""
    analysis = result.analysis
    assert isinstance(analysis, Regression)
    moments = {}
    for code, quantity in quantities.items():
        values, weights = [], []
        for rows, filled, shares in _samples(result, analysis, quantity):
            own = {
                v: filled[v] if v in filled else analysis.source.variable(v).values[rows]
                for v in quantity.variables
            }
            values.append(quantity.evaluate(own)[0])
            weights.append(shares / analysis.sampling.row_weights[rows])
        x, shares = np.concatenate(values), np.concatenate(weights)
        x, shares = x[shares > 0], shares[shares > 0]
        mean = np.average(x, weights=shares)
        moments[code] = float(mean), float(np.sqrt(np.average((x - mean) ** 2, weights=shares)))
    return moments


def _samples(result: Results, analysis: Regression, quantity: Expression) -> Iterator[WeightedRows]:
    source, sampling, everyone = analysis.source, analysis.sampling.row_weights, np.arange(analysis.nobs)
    if isinstance(result, WeightedResults) or result.method == "cc":
        rows = np.flatnonzero(analysis.complete)
        inverse = result.weighting.inverse[rows] if isinstance(result, WeightedResults) else 1.0
        yield WeightedRows(rows, {}, sampling[rows] * inverse)
    elif set(quantity.variables) <= set(analysis.covariates):
        yield from (part for sample in find_population(result).samples() for part in sample)
    elif result.imputations is not None and analysis.has_every_row:
        for frame in result.imputations:
            completed = Source(frame).take(source.rows)
            values = {
                name: recoded_where_known(completed, source.variable(name)) for name in quantity.variables
            }
            yield WeightedRows(everyone, values, sampling)
    else:
        raise FormulaError(
            f"The outcome {analysis.outcome.name!r} is incomplete, and this method does not estimate the "
            "mean and sd by which to centre it. Write them as numbers, as in I((y - 50) / 10)."
        )
