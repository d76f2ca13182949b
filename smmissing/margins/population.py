"""The rows that a result's margins are averaged over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from smmissing.analysis.regression import Predictor, Problem
from smmissing.data.counterfactual import Filled, values_on, variable_of
from smmissing.data.design import Design
from smmissing.data.source import Source
from smmissing.data.visits.layout import read_visits
from smmissing.margins.rows import WeightedRows
from smmissing.models.details.heckman import HeckmanResults
from smmissing.models.details.mmrm import VisitMeans
from smmissing.numerics.families import Family, resolve_family
from smmissing.results import layout


@dataclass(frozen=True, eq=False)
class Population:
    """A design's rows with their sampling `weights`, and how their missing covariates are dealt with.

    Attributes
    ----------
    samples : callable
        Yields the whole population, once for each imputation or else just once.
    kind : str
        "known" if the cases and their weights are taken as given; "reweighted" if the weights are random.
    """

    design: Design
    family: Family
    offset: np.ndarray | None
    weights: np.ndarray
    groups: np.ndarray | None
    samples: Callable[[], Iterable[Iterable[WeightedRows]]]
    kind: Literal["known", "reweighted", "stacked", "imputed", "integrated"]
    text: str

    def means(self, names: Iterable[str]) -> dict[str, float]:
        """Return the mean of each of some numeric variables."""
        sums, total = dict.fromkeys(names, 0.0), 0.0
        for cases in (cases for sample in self.samples() for cases in sample):
            total += cases.weights.sum()
            for name in sums:
                own = variable_of(self.design, name).values
                sums[name] += (
                    cases.values[name] if name in cases.values else own[cases.rows]
                ) @ cases.weights
        return {name: float(value / total) for name, value in sums.items()}


def find_population(result: Any) -> Population:
    """Return the population of a fit of `smmissing.glm`, `smmissing.gee` or `smmissing.heckman`."""
    if isinstance(result, HeckmanResults):
        return _of_heckman(result.model)
    if isinstance(result, VisitMeans):
        raise TypeError(
            "A model for repeated measures has means() and contrasts() in place of get_margeff()."
        )
    if not isinstance(result.predictor, Predictor):
        raise TypeError(
            f"get_margeff is for fits of smm.glm, smm.gee and smm.heckman; this result "
            f"({layout.title(result.description)}) has no regression to take effects from."
        )
    problem, design = result.predictor.problem, result.predictor.problem.design
    weights = np.ones(design.nobs) if problem.weights is None else problem.weights
    known = np.ones(design.nobs, dtype=bool)
    for name in design.variables:
        known &= ~variable_of(design, name).missing
    is_gee = hasattr(result.model, "cov_struct")
    if is_gee and result.method == "cc":
        problem = _on_available_rows(problem, result.model.data)
    population = partial(Population, design, problem.family, problem.offset, weights, problem.groups)
    everyone = f"all {design.nobs} {'scheduled visits' if is_gee else 'rows'}"
    if hasattr(result, "analyses"):
        text = everyone + " of each completed data set" * (not known.all())
        return population(partial(_imputed, result, design, weights), "imputed", text)
    if problem.offset is not None:
        known &= ~np.isnan(problem.offset)
    if known.all():
        is_partial = is_gee and result.method == "cc"
        return population(
            _once(weights), "known", f"the {design.nobs} available rows" if is_partial else everyone
        )
    if result.method in ("ml", "bayes"):
        text = f"{everyone}, with missing covariates integrated over under the fitted model"
        return population(lambda: [_integrated(result, weights)], "integrated", text)
    if result.method in ("ipw", "dr"):
        inverse = weights * result._weighting.after[-1]
        text = f"{everyone}, by {'augmented ' * (result.method == 'dr')}inverse probability weights"
        return population(_once(inverse), "reweighted" if is_gee else "stacked", text)
    if hasattr(result, "imputations"):
        values = values_on(design, Source(result.imputations[0]).take(problem.source.rows))
        cases = WeightedRows(np.arange(design.nobs), values, weights)
        return population(lambda: [[cases]], "known", f"{everyone} of the completed data")
    text = (
        f"the {known.sum()} of {design.nobs} rows whose covariates are observed. They stand for the rest "
        "only if covariates are missing completely at random; the other methods average over every row"
    )
    return population(_once(weights * known), "known", text)


def _on_available_rows(problem: Problem, data: Any) -> Problem:
    """Return the problem of an ordinary GEE with its offset and subjects."""
    used = data.available
    subjects = read_visits(data.source, data.groups, data.time, used).subject[used]
    return replace(problem, offset=None if data.offset is None else data.offset[used], groups=subjects)


def _once(weights: np.ndarray) -> Callable[[], list[list[WeightedRows]]]:
    rows = np.flatnonzero(weights)
    return lambda: [[WeightedRows(rows, {}, weights[rows])]]


def _integrated(result: Any, weights: np.ndarray) -> Iterator[WeightedRows]:
    """Yield the fitted model's completions. Its own weights may have another scale."""
    own = result._joint.chain.weights
    scale = 1.0 if own is None else weights.sum() / own.sum()
    for rows, values, shares in result._completed():
        yield WeightedRows(rows, values, shares * scale)


def _imputed(result: Any, design: Design, weights: np.ndarray) -> Iterator[list[WeightedRows]]:
    analyse, rows = result.analysis.analyse, np.arange(design.nobs)
    lacking = [name for name in design.variables if variable_of(design, name).missing.any()]
    for number in range(len(result.analyses)):
        values = {}
        if lacking:
            values = result.analysis.values(result.departure, number)
            is_wide = hasattr(analyse, "completed")
            values = analyse.completed.lengthen(values) if is_wide else {**analyse.known, **values}
        yield [WeightedRows(rows, {name: values[name] for name in lacking}, weights)]


def _of_heckman(model: Any) -> Population:
    """Take selected and unselected rows alike. The design lacks the latter, so all come as values."""
    values = values_on(model.design, model.source.take(np.flatnonzero(model.used)))
    rows = np.flatnonzero(~np.isnan(sum(values.values(), np.zeros(model.nobs))))
    design = model.design
    cases = WeightedRows(np.arange(model.nobs), values, model.weights).take(rows)
    cases = cases.take(
        np.isfinite(Filled(design, cases.rows, cases.values).columns(design.terms)).all(axis=0)
    )
    count = len(cases.rows)
    text = f"all {count} rows" if count == model.nobs else f"the {count} rows whose covariates are known"
    return Population(
        design,
        resolve_family("gaussian"),
        None,
        model.weights,
        model.groups,
        lambda: [[cases]],
        "known",
        f"{text}, selected or not. The outcome is the one that would be seen without selection",
    )
