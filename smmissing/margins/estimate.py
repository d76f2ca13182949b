"""``get_margeff``: margins of any fit, with standard errors that allow for what is missing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from smmissing.data.counterfactual import Filled
from smmissing.data.design import Design, quote
from smmissing.errors import DataError, silenced
from smmissing.margins.joint import joint_covariance
from smmissing.margins.population import Population
from smmissing.margins.quantities import (
    both_levels,
    effects,
    is_binary,
    is_categorical,
    margins,
    read_scenarios,
    require_few,
)
from smmissing.margins.rows import Request, Spread, WeightedRows, average
from smmissing.margins.weighted import stack_margins
from smmissing.numerics.means import LogMean
from smmissing.numerics.pooling import Rubin
from smmissing.results.base import MarginsRequest, ResultParts, Results
from smmissing.results.functions import LinearisedDf, transformed
from smmissing.results.margins import Margins, Ratios
from smmissing.results.pooled import PooledResults
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Description, Estimate, Estimates

LABELS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}
_CURVATURE_CASES, _DRAWS_AT_ONCE = 500, 100


class Linearised(NamedTuple):
    """Margins as ``value + slope @ (change in the coefficients)``, plus noise of covariance `residual`."""

    value: np.ndarray
    slope: np.ndarray
    residual: np.ndarray

    @classmethod
    def of(cls, estimates: np.ndarray, cov: np.ndarray, beta: np.ndarray) -> Linearised:
        """Move joint estimates of the coefficients and then the margins to the coefficients `beta`."""
        p = len(beta)
        unit = np.sqrt(np.diag(cov)[:p])[:, None] + np.finfo(float).tiny ** 0.25
        slope = (np.linalg.lstsq(cov[:p, :p] / unit / unit.T, cov[:p, p:] / unit, rcond=None)[0] / unit).T
        residual = cov[p:, p:] - slope @ cov[:p, :p] @ slope.T
        return cls(estimates[p:] + slope @ (beta - estimates[:p]), slope, residual)


def get_margeff(result: Results, population: Population, asked: MarginsRequest) -> Results:
    """Do the work of `Results.get_margeff`."""
    if asked.contrast not in ("difference", "ratio"):
        raise ValueError(f"contrast must be 'difference' or 'ratio', not {asked.contrast!r}.")
    request, label, notes = _read_request(population, asked)
    names, is_ratio = [quantity.name for quantity in request.quantities], asked.contrast == "ratio"
    if is_ratio:
        request, label = replace(request, asked=both_levels(request.asked)), "ratio"
    if asked.over is None and not is_ratio:
        return _averages(result, population, request, asked, label, notes)

    if asked.over is not None:
        over = _read_over(result, asked.over)
        request = replace(request, over=over)
        levels = [level for expression in over.expressions.values() for level in expression.levels or ()]
        require_few(len(levels) * len(names))
        names = [f"{name} | {asked.over}={level}" for level in levels for name in names]
    found = _averages(result, population, request, asked, label, notes)
    function = partial(_finished, request, is_ratio)
    found = transformed(found, function, names, found.description, details=(Margins,))
    if not is_ratio:
        return found
    if isinstance(found, PosteriorResults):
        return transformed(found, np.exp, names, found.description, details=(Margins,))
    logs = found.estimates
    ratios = np.exp(logs.params)
    estimates = Estimates(
        names, ratios, logs.cov * np.outer(ratios, ratios), LinearisedDf(logs.df_rule, np.diag(ratios))
    )
    return Results(estimates, found.description, details=(Margins, Ratios))


def _read_over(result: Results, name: str) -> Design:
    """Return an indicator for each level of a column."""
    analysis = result.analysis
    if analysis is None:
        raise TypeError("This model's margins take no over=.")
    if name not in analysis.source and not analysis.has_every_row:
        raise DataError(f"For repeated outcomes, over={name!r} must be a variable of the formula.")
    lacking = analysis.source.variable(name).missing
    if lacking.any() and name not in analysis.covariates:
        raise DataError(
            f"over={name!r} is missing in {analysis.source.name_rows(lacking)}. Put it in the formula, so "
            "that the method allows for its gaps."
        )
    return Design([(f"C({quote(name)})",)], analysis.source)


def _finished(request: Request, is_ratio: bool, averages: np.ndarray) -> np.ndarray:
    """Divide each subgroup's totals by its share, and take the log ratio of each pair of means."""
    lead = averages.shape[:-1]
    if request.over is not None:
        averages = averages.reshape(*lead, len(request.over.names), -1)
        averages = averages[..., :-1] / averages[..., -1:]
    if is_ratio:
        averages = np.diff(np.log(averages.reshape(*lead, -1, 2, len(request.means.categories))), axis=-2)
    return averages.reshape(*lead, -1)


def _averages(
    result: Results,
    population: Population,
    request: Request,
    asked: MarginsRequest,
    label: str,
    notes: list[str],
) -> Results:
    unconditional = (
        asked.unconditional or population.weighted is not None or population.sampling.has_own_variance
    )
    notes.append(
        "The standard errors include the sampling of the covariates."
        if unconditional
        else "The standard errors take the observed covariates as fixed."
    )
    description = _describe(result.description, population, label, notes)
    names, groups = [q.name for q in request.quantities], [q.group for q in request.quantities]
    terms = {g: slice(groups.index(g), groups.index(g) + groups.count(g)) for g in dict.fromkeys(groups)}
    shared = ResultParts(terms=terms, details=(Margins,))
    estimates, p = result.estimates, len(result.estimates.names)
    if population.completions is not None:
        rubin = _over_imputations(request, population, population.completions.analyses, unconditional)
        if isinstance(result, PooledResults):
            own = rubin.params[:, p:], rubin.covs[:, p:, p:], result.rubin.df_complete
            return PooledResults(names, *own, description, **shared)
        found = Linearised.of(rubin.mean, rubin.total, estimates.params)
    elif population.weighted is not None:
        found = Linearised.of(*stack_margins(population.weighted, request), estimates.params)
    else:
        found = _over_cases(result, request, population, unconditional)
    if isinstance(result, PosteriorResults):
        with silenced():
            # The fit has given that warning. The summary still shows the margins' own diagnostics.
            draws = _posterior(result, request, population, found)
            return PosteriorResults(names, draws, description, priors={}, **shared)
    cov = found.slope @ estimates.cov @ found.slope.T + found.residual
    df = float(estimates.df_rule.each(found.slope).min())
    return Results(Estimates(names, found.value, (cov + cov.T) / 2, df), description, **shared)


def _read_request(population: Population, asked: MarginsRequest) -> tuple[Request, str, list[str]]:
    """Return what to compute, the heading of the estimates, and notes on their meaning."""
    at, method, variables, is_ratio = asked.at, asked.method, asked.variables, asked.contrast == "ratio"
    dummy = asked.dummy or is_ratio
    if is_ratio and method not in (None, "dydx"):
        raise ValueError("contrast='ratio' compares means, so it takes no method=.")
    design, notes = population.design, []
    if method is not None and method not in LABELS:
        raise ValueError(f"method must be one of {', '.join(map(repr, LABELS))}, not {method!r}.")
    columns = dict(enumerate(design.names))
    held = {
        key if isinstance(key, str) else columns.get(key, str(key)): x
        for key, x in (asked.atexog or {}).items()
    }
    if isinstance(at, Mapping | pd.DataFrame):
        scenarios = read_scenarios(
            design, at.assign(**held) if isinstance(at, pd.DataFrame) else {**at, **held}
        )
    elif isinstance(at, str) and at in ("overall", "mean", "median", "zero"):
        numeric = [name for name in design.variables if at != "overall" and not is_categorical(design, name)]
        centres = (
            population.centres(numeric, at == "median")
            if numeric and at != "zero"
            else dict.fromkeys(numeric, 0.0)
        )
        common, found = (read_scenarios(design, each) for each in (centres, held))
        scenarios = {
            label * (len(found) > 1): {**next(iter(common.values())), **own} for label, own in found.items()
        }
        where = "zero" if at == "zero" else f"their {at}s"
        notes += [f"Numeric variables are at {where}; factors are as observed."] * bool(numeric)
        notes += [f"Held at {next(iter(found))}."] * (len(found) == 1 and bool(held))
    else:
        raise ValueError(
            f"at must be 'overall', 'mean', 'median', 'zero' or a dict such as {{'age': [40, 60]}}, not "
            f"{at!r}."
        )
    notes += ["Each row keeps its own offset or exposure."] * (population.offset is not None)
    if not isinstance(at, str) and method is None and variables is None and not is_ratio:
        return Request(design, population.means, population.offset, margins(scenarios)), "margin", notes
    # In the order of the coefficients.
    ordered = [
        v for term in design.terms for code in term.factors for v in design.expressions[code].variables
    ]
    chosen = (
        list(dict.fromkeys(ordered))
        if variables is None
        else [variables]
        if isinstance(variables, str)
        else variables
    )
    quantities, method = effects(design, chosen, scenarios, dummy), method or "dydx"
    if is_ratio:
        notes.append(
            "Each ratio is of the mean outcome with everyone at one level to that at the reference level."
        )
    elif any(quantity.settings for quantity in quantities):
        scale = "log mean" if method[0] == "e" else "mean"
        notes.append(
            f"For a factor or a step, the effect is the change in the {scale} from its reference level."
        )
    binary = dict.fromkeys(q.variable for q in quantities if q.variable and is_binary(design, q.variable))
    if binary and not population.means.is_linear:
        notes.append(f"For {', '.join(binary)} this is a slope; dummy=True gives the change from 0 to 1.")
    function = LogMean(population.means) if method[0] == "e" else population.means
    return Request(design, function, population.offset, quantities, method[2] == "e"), LABELS[method], notes


def _describe(fit: Description, population: Population, label: str, notes: Sequence[str]) -> Description:
    return replace(
        fit,
        title="Predictive margins" if label == "margin" else "Average marginal effects",
        helpers={"Averaged over": f"{population.text}."},
        notes=[*fit.notes, *notes],
        statistics={},
        exponentiated=None,
        heading=label,
    )


def _over_imputations(
    request: Request, population: Population, analyses: Sequence[Estimate], unconditional: bool
) -> Rubin:
    """Pool the coefficients and then the margins, on the outcome's scale."""
    estimates, covs = [], []
    for cases, (beta, cov, *_) in zip(population.samples(), analyses, strict=True):
        spread = Spread(len(request.quantities), population.sampling) if unconditional else None
        value, gradient, _ = average(request, cases, beta, spread)
        jacobian = np.vstack([np.eye(len(beta)), gradient])
        estimates.append(np.r_[beta, value])
        covs.append(jacobian @ cov @ jacobian.T + (block_diag(0 * cov, spread.sampled()) if spread else 0.0))
    return Rubin(np.array(estimates), np.array(covs))


def _over_cases(result: Results, request: Request, population: Population, unconditional: bool) -> Linearised:
    beta, count = result.estimates.params, len(request.quantities)
    (cases,) = population.samples()
    if population.joint is None:
        spread = Spread(count, population.sampling) if unconditional else None
        value, gradient, _ = average(request, cases, beta, spread)
        return Linearised(value, gradient, spread.sampled() if spread else np.zeros((count, count)))
    spread = Spread(count, population.sampling)
    value, gradient, _ = average(request, cases, beta, spread)
    found = Linearised.of(
        np.r_[beta, value], joint_covariance(population.joint, beta, request, gradient), beta
    )
    # The unseen values vary about their expectations, and once more if the rows are a sample.
    extra = 2 * spread.unseen() + spread.sampled() if unconditional else spread.unseen()
    return found._replace(residual=found.residual + extra)


def _posterior(
    result: PosteriorResults, request: Request, population: Population, found: Linearised
) -> np.ndarray:
    """Return draws of the margins. What a straight line misses is small, and is averaged over few rows."""
    beta, draws = result.estimates.params, result.draws.to_numpy()
    values = found.value + (draws - beta) @ found.slope.T
    if not request.means.is_linear:
        cases = _thinned(population)
        value, gradient, total = average(request, [cases], beta)
        values -= value + (draws - beta) @ gradient.T
        for first in range(0, len(draws), _DRAWS_AT_ONCE):
            part = slice(first, first + _DRAWS_AT_ONCE)
            values[part] += (
                request.evaluate(cases.rows, cases.values, draws[part])[0] @ cases.weights
            ).T / total
        request.require_finite(values.T)
    unit = values.std(axis=0) + np.finfo(float).tiny ** 0.25
    variances, axes = np.linalg.eigh(found.residual / np.outer(unit, unit))
    noise = np.random.default_rng(0).standard_normal(values.shape)
    values += (noise - noise.mean(axis=0)) @ (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T * unit
    return values.reshape(len(result.chains), -1, len(unit))


def _thinned(population: Population) -> WeightedRows:
    """Return a systematic sample of the population, with probabilities proportional to its weights."""
    parts, design = next(iter(population.samples())), population.design
    step, passed, chosen = population.sampling.size / _CURVATURE_CASES, 0.0, []
    for part in parts:
        ends = passed + np.r_[0.0, np.cumsum(part.weights)]
        is_small = design.nobs <= _CURVATURE_CASES and not part.values
        counts = part.weights / step if is_small else np.diff(np.floor(ends / step + 0.5))
        chosen.append(part._replace(weights=counts).take(np.flatnonzero(counts)))
        passed = ends[-1]
    names = dict.fromkeys(name for part in chosen for name in part.values)
    inputs = [Filled(design, part.rows, part.values).inputs for part in chosen if len(part.rows)]
    return WeightedRows(
        np.concatenate([part.rows for part in chosen]),
        {name: np.concatenate([each[name] for each in inputs]) for name in names},
        np.concatenate([part.weights for part in chosen]),
    )
