"""The rows that a result's margins are averaged over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.design import ALL_ROWS, Design
from smmissing.data.sampling import Sampling
from smmissing.margins.rows import WeightedRows
from smmissing.methods.joint import JointFit
from smmissing.numerics.means import MeanFunction
from smmissing.results.base import Results, refuse_margins
from smmissing.results.records import Completions
from smmissing.results.weighted import WeightedResults


@dataclass(frozen=True, eq=False)
class Population:
    """A design's rows, and how their missing covariates are dealt with.

    Attributes
    ----------
    samples : callable
        Yields the whole population, once for each imputation or else just once.
    completions, joint, weighted
        Whichever of these filled in or stood for the rows that lack a covariate.
    """

    design: Design
    means: MeanFunction
    offset: np.ndarray | None
    sampling: Sampling
    samples: Callable[[], Iterable[Iterable[WeightedRows]]]
    text: str
    completions: Completions | None = None
    joint: JointFit | None = None
    weighted: WeightedResults | None = None

    def centres(self, names: Iterable[str], median: bool) -> dict[str, float]:
        """Return the mean or the median of each of some numeric variables."""
        parts, centres = [cases for sample in self.samples() for cases in sample], {}
        weights = np.concatenate([cases.weights for cases in parts])
        for name in names:
            x = np.concatenate([self.design.inputs(each.rows, each.values)[name] for each in parts])
            order = np.flatnonzero(weights)[np.argsort(x[weights != 0])]
            x, shares = x[order], np.cumsum(weights[order]) / weights.sum()
            middle = x[np.searchsorted(shares, [0.5 - 1e-12, 0.5 + 1e-12])]
            centres[name] = float(middle.mean() if median else np.average(x, weights=weights[order]))
        return centres


def find_population(result: Results) -> Population:
    """Return the population of a regression's fit."""
    analysis = result.analysis
    if not isinstance(analysis, Regression):
        refuse_margins(result)
    design, weights = analysis.design.as_written(), analysis.sampling.row_weights
    known = ~analysis.source.any_missing(analysis.covariates)
    population = partial(Population, design, analysis.means, analysis.offset, analysis.sampling)
    everyone = f"all {design.nobs} {analysis.row_name}"

    if (completions := result.completions) is not None:
        samples = partial(_imputed, completions, analysis)
        if len(completions.analyses) == 1:
            return population(samples, f"{everyone} of the completed data")
        text = everyone + " of each completed data set" * (not known.all())
        return population(samples, text, completions=completions)
    if analysis.offset is not None:
        known &= ~np.isnan(analysis.offset)
    if known.all():
        return population(_once(weights), everyone)
    if (joint := getattr(result, "joint", None)) is not None:
        text = f"{everyone}, with missing covariates integrated over under the fitted model"
        return population(lambda: [_integrated(joint, weights)], text, joint=joint)
    if isinstance(result, WeightedResults):
        text = f"{everyone}, by {'augmented ' * (result.method == 'dr')}inverse probability weights"
        return population(_once(weights * result.weighting.inverse), text, weighted=result)
    text = (
        f"the {known.sum()} of {design.nobs} rows whose covariates are observed. They stand for the rest "
        "only if covariates are missing completely at random; the other methods average over every row"
    )
    return population(_once(weights * known), text)


def _once(weights: np.ndarray) -> Callable[[], list[list[WeightedRows]]]:
    rows = np.flatnonzero(weights)
    return lambda: [[WeightedRows(rows, {}, weights[rows])]]


def _integrated(joint: JointFit, weights: np.ndarray) -> Iterator[WeightedRows]:
    """Yield the fitted model's completions. Its own weights may have another scale."""
    own = joint.model.sequential.weights
    scale = 1.0 if own is None else weights.sum() / own.sum()
    for rows, values, shares in joint.completed():
        yield WeightedRows(rows, values, shares * scale)


def _imputed(completions: Completions, analysis: Regression) -> Iterator[list[WeightedRows]]:
    for number in range(len(completions.analyses)):
        values = completions.values(number)
        filled = {name: values[name] for name in analysis.covariates if name in values}
        yield [
            WeightedRows(
                np.arange(analysis.nobs),
                filled,
                analysis.sampling.row_weights * analysis.members(ALL_ROWS, values),
            )
        ]
