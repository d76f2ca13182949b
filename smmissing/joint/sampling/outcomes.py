"""Imputing the outcome so that the analysis model's mean holds, whatever the outcome's shape."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from smmissing.distributions.family import FamilyLaw, law_of_family
from smmissing.distributions.location import Location
from smmissing.distributions.possible_values import PossibleValues
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.numerics.families import Family

_NORMAL_POOL = ndtri((np.arange(1000) + 0.5) / 1000)


def draw_covariate(block: GibbsBlock, rng: np.random.Generator) -> np.ndarray:
    """Return possible draws from a factor's own law, for its missing rows."""
    factor, rows = block.factor, block.factor.missing_rows
    drawn, pending = block.cases.y[rows], np.arange(len(rows))
    # After many tries a row keeps its placeholder, which is an observed value and so a possible one.
    for _ in range(200):
        proposal = factor.possible.snap(block.law.draw(block.eta[:, rows[pending]], block.shape, rng))
        accepted = factor.possible.contains(proposal)
        drawn[pending[accepted]] = proposal[accepted]
        pending = pending[~accepted]
        if not len(pending):
            break
    return drawn


def draw_outcome(block: GibbsBlock, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return draws for an outcome's missing rows, and their means.

    A family that fits is drawn from as it is. Otherwise its likelihood would tilt the coefficients, so they
    are drawn by a Bayesian bootstrap of the analysis equations, and errors come from the observed rows.
    """
    law, rows, possible = block.law, block.factor.missing_rows, block.factor.possible
    family = block.factor.family
    assert family is not None
    if family.linear and isinstance(law, Location) and law.is_plain:
        mean, spread = law.scale.backward(block.eta[0, rows]), law.unit * np.exp(block.shape[0])
        return _possible_draws(mean, np.full(len(rows), spread), _NORMAL_POOL, possible, rng), mean
    if family.name == "binomial" and type(law) is FamilyLaw:
        mean = law.family.mean(law.at(block.eta[:, rows], block.shape)[1])
        return (rng.random(len(rows)) < mean) * 1.0, mean
    mean, spread, pool = _bootstrap(block, family, rng)
    if family.name in ("gamma", "inverse_gaussian"):
        # These families exclude zero, and a lattice or a clip must not produce it.
        least = min(possible.origin, possible.step or possible.origin / 2)
        possible = replace(possible, lower=max(possible.lower, least))
    elif family.name == "binomial":
        possible = replace(possible, upper=1.0)
    return _possible_draws(mean[rows], spread[rows], pool, possible, rng), mean[rows]


def _bootstrap(
    block: GibbsBlock, family: Family, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return every row's mean and spread, and a sorted pool of errors with mean zero."""
    law, cases = block.law, block.cases
    cases = cases._replace(weights=cases.weights * rng.standard_exponential(len(cases.y)))
    seen = np.flatnonzero(cases.weights)
    mean = _analysis_mean(block, family, cases, seen)
    if family.linear and isinstance(law, Location):
        spread = np.exp(law.log_sd(block.eta, block.shape)) * np.ones(len(mean))
    elif isinstance(law, Location):
        spread = mean
    else:
        spread = np.sqrt(
            (law.at(block.eta, block.shape)[0] if isinstance(law, FamilyLaw) else family).variance(mean)
        )
    weights, errors = cases.weights[seen], ((cases.y - mean) / spread)[seen]
    order, size = np.argsort(errors), max(len(seen), 200)
    pool = errors[order][
        np.searchsorted(np.cumsum(weights[order]) / weights.sum(), (np.arange(size) + 0.5) / size)
    ]
    # Fitting shrinks the residuals, and the bootstrap's weights shrink them as much again.
    inflation = np.sqrt(len(seen) / max(len(seen) - 2 * block.factor.width, len(seen) / 2))
    return mean, spread, (pool - pool.mean()) * inflation


def _analysis_mean(block: GibbsBlock, family: Family, cases: Observations, seen: np.ndarray) -> np.ndarray:
    """Solve the analysis equations on the factor's columns, under a prior just strong enough to be finite."""
    has_intercept = block.factor.columns.has_intercept
    law = law_of_family(family, cases.y[seen], centred=has_intercept, adaptive=False)
    if cases.offset is not None:
        cases = cases._replace(offset=np.atleast_2d(cases.offset)[0] * block.law.unit / law.unit)
    regression, width = ConditionalModel.start(law, cases, has_intercept), len(cases.columns)
    precision = 1e-8 * np.eye(len(regression.initial))
    precision[:width, :width] += cases.columns @ cases.columns.T / len(cases.y) / 400
    # Only a negative binomial's shape changes the equations' solution.
    free = (np.arange(len(precision)) < width) | family.estimates_alpha
    regression = replace(
        regression, free=free, prior=Prior(regression.initial[free], precision[np.ix_(free, free)])
    )
    eta = regression.predictors(regression.fit(cases), cases)[0][0]
    return law.scale.backward(eta) if isinstance(law, Location) else family.mean(law.unit * eta)


def _possible_draws(
    mean: np.ndarray, spread: np.ndarray, pool: np.ndarray, possible: PossibleValues, rng: np.random.Generator
) -> np.ndarray:
    """Add errors from the sorted `pool` to `mean`, giving possible values that still have that mean.

    Clipping at a bound would move the mean, so a row near one is first shifted by just enough to offset it.
    """
    centre = mean.copy()
    near = np.flatnonzero(
        (mean + spread * pool[0] < possible.lower) | (mean + spread * pool[-1] > possible.upper)
    )
    if len(near):
        lower, upper = (
            (np.clip((bound - mean[near]) / spread[near], -1e6, 1e6))
            for bound in (possible.lower, possible.upper)
        )
        sums, size, shift = np.r_[0, np.cumsum(pool)], len(pool), np.zeros(len(near))
        for _ in range(25):
            below, within = np.searchsorted(pool, lower - shift), np.searchsorted(pool, upper - shift)
            excess = (
                lower * below
                + upper * (size - within)
                + sums[within]
                - sums[below]
                + shift * (within - below)
            )
            step = np.clip(excess / np.maximum(within - below, 1), -1, 1)
            shift -= step
            if np.abs(step[within > below]).max(initial=0) < 1e-3:
                break
        centre[near] += shift * spread[near]
    drawn = centre + spread * np.interp(rng.random(len(mean)) * len(pool) - 0.5, np.arange(len(pool)), pool)
    drawn = possible.snap(np.clip(drawn, possible.lower, possible.upper), rng.random(len(mean)))
    return np.clip(drawn, possible.lower, possible.upper)
