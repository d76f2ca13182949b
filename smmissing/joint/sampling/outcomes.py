"""Imputing the outcome so that the analysis model's mean holds, whatever the outcome's shape."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from smmissing.distributions.base import Law
from smmissing.distributions.family import FamilyLaw, law_of_family
from smmissing.distributions.location import Location
from smmissing.distributions.possible_values import PossibleValues
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.joint.sampling.parameters import GibbsBlock

_NORMAL_POOL = ndtri((np.arange(1000) + 0.5) / 1000)


def draw_covariate(block: GibbsBlock, rng: np.random.Generator) -> np.ndarray:
    """Return possible draws from a factor's own distribution, for its missing rows."""
    factor, rows = block.factor, block.factor.missing_rows
    drawn, pending = block.cases.y[rows], np.arange(len(rows))
    for _ in range(200):
        proposal = factor.possible.snap(block.law.draw(block.eta[:, rows[pending]], block.shape, rng))
        drawn[pending] = proposal
        pending = pending[~factor.possible.contains(proposal)]
        if not len(pending):
            break
    # Where the possible values are that far out in a tail, their distribution lies against the nearer bound.
    return np.clip(drawn, factor.possible.lower, factor.possible.upper)


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """A draw of the analysis's coefficients on a factor's columns, with sorted standardised errors."""

    regression: ConditionalModel
    params: np.ndarray
    errors: np.ndarray

    def moments(self, block: GibbsBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the spread in each of the block's rows."""
        family, own, law = block.factor.family, self.regression.law, block.law
        assert family is not None
        eta = self.regression.predictors(self.params, _in_units(block, own))[0][0]
        mean = own.scale.backward(eta) if isinstance(own, Location) else family.mean(own.unit * eta)
        if not isinstance(law, Location):
            fitted = law.at(block.eta, block.shape)[0] if isinstance(law, FamilyLaw) else family
            return mean, np.sqrt(fitted.variance(mean))
        return mean, np.exp(law.log_sd(block.eta, block.shape)) * np.ones(
            len(mean)
        ) if family.linear else mean


def _in_units(block: GibbsBlock, law: Law) -> Observations:
    """Return the block's rows, with their offset in the units of `law`."""
    cases = block.cases
    if cases.offset is None:
        return cases
    return cases._replace(offset=np.atleast_2d(cases.offset)[0] * block.law.unit / law.unit)


def _follows_family(block: GibbsBlock) -> bool:
    law, family = block.law, block.factor.family
    assert family is not None
    if family.linear:
        return isinstance(law, Location) and law.is_plain
    return family.name == "binomial" and type(law) is FamilyLaw


def fit_outcome_model(block: GibbsBlock, rng: np.random.Generator) -> OutcomeModel | None:
    """Return what to draw an outcome from, or None if its own factor will do.

    Another likelihood than the family's has other coefficients. So they are drawn by a Bayesian bootstrap
    (Rubin 1981) of the analysis equations, and the errors come from the observed rows.
    """
    family, has_intercept = block.factor.family, block.factor.columns.has_intercept
    if family is None or _follows_family(block):
        return None
    seen, width = np.flatnonzero(block.cases.weights), block.factor.width
    law = law_of_family(family, block.cases.y[seen], centred=has_intercept, adaptive=False)
    cases = _in_units(block, law)
    cases = cases._replace(weights=cases.weights * rng.standard_exponential(len(cases.y)))
    regression = ConditionalModel.start(law, cases, has_intercept)
    # The prior is just strong enough to keep the coefficients finite.
    precision = 1e-8 * np.eye(len(regression.initial))
    precision[:width, :width] += cases.columns @ cases.columns.T / len(cases.y) / 400
    # Only a negative binomial's shape changes the equations' solution.
    free = (np.arange(len(precision)) < width) | family.estimates_alpha
    regression = replace(
        regression, free=free, prior=Prior(regression.initial[free], precision[np.ix_(free, free)])
    )
    model = OutcomeModel(regression, regression.fit(cases.take(seen)), _NORMAL_POOL)
    mean, spread = model.moments(block)
    weights, errors = cases.weights[seen], ((cases.y - mean) / spread)[seen]
    order, size = np.argsort(errors), max(len(seen), 200)
    pool = errors[order][
        np.searchsorted(np.cumsum(weights[order]) / weights.sum(), (np.arange(size) + 0.5) / size)
    ]
    # Fitting shrinks the residuals, and the bootstrap's weights shrink them as much again.
    inflation = np.sqrt(len(seen) / max(len(seen) - 2 * width, len(seen) / 2))
    return replace(model, errors=(pool - pool.mean()) * inflation)


def draw_outcome(
    block: GibbsBlock, rng: np.random.Generator, model: OutcomeModel | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws for an outcome's missing rows, and their means. A `model` is fitted unless it is given."""
    model = model or fit_outcome_model(block, rng)
    law, rows, possible = block.law, block.factor.missing_rows, block.factor.possible
    family = block.factor.family
    assert family is not None
    if model is None and isinstance(law, Location):
        mean, spread = law.scale.backward(block.eta[0, rows]), law.unit * np.exp(block.shape[0])
        return _possible_draws(mean, np.full(len(rows), spread), _NORMAL_POOL, possible, rng), mean
    if model is None:
        assert isinstance(law, FamilyLaw)
        mean = law.family.mean(law.at(block.eta[:, rows], block.shape)[1])
        return (rng.random(len(rows)) < mean) * 1.0, mean
    mean, spread = model.moments(block)
    if family.name in ("gamma", "inverse_gaussian"):
        # These families exclude zero, and a lattice or a clip must not produce it.
        least = min(possible.origin, possible.step or possible.origin / 2)
        possible = replace(possible, lower=max(possible.lower, least))
    elif family.name == "binomial":
        possible = replace(possible, upper=1.0)
    return _possible_draws(mean[rows], spread[rows], model.errors, possible, rng), mean[rows]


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
