"""The posterior of a mixed model given data without gaps, with the random effects integrated out.

The coefficients have a flat prior. Each entry of a standardised root is Cauchy, or half-Cauchy on the
diagonal, in units of the errors' SD (Gelman 2006; Polson and Scott 2012).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from smmissing.numerics.families import Family
from smmissing.numerics.mixed.fitting import Standardised, find_maximum
from smmissing.numerics.mixed.likelihoods import Integrated, Restricted, Roots
from smmissing.numerics.scaling import whiten

PRIOR_SCALE = 2.5
_PROPOSAL_DF, _PROPOSAL_WIDTH, _WARM_UP = 6, 1.15, 5


class Draws(NamedTuple):
    """One row for each draw. `effects` has each level's conditional modes at the median draw."""

    beta: np.ndarray
    components: np.ndarray
    effects: list[np.ndarray]


def _sample(
    likelihood: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    roots: Roots,
    size: int,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Run an independence sampler about the mode (Tierney 1994). The parameters end with the roots."""
    is_root = np.arange(len(start)) >= len(start) - roots.size
    # On the log scale a diagonal has its mode away from zero, even where the likelihood's is at zero.
    is_logged = is_root & (np.r_[np.zeros(len(start) - roots.size), roots.start] != 0)

    def natural(x: np.ndarray) -> np.ndarray:
        return np.where(is_logged, np.exp(np.clip(x, -30, 30)), x)

    def posterior(x: np.ndarray) -> tuple[float, np.ndarray]:
        params = natural(x)
        value, gradient = likelihood(params)
        value += x[is_logged].sum() - np.log1p((params[is_root] / PRIOR_SCALE) ** 2).sum()
        gradient = gradient - is_root * 2 * params / (PRIOR_SCALE**2 + params**2)
        return value, np.where(is_logged, gradient * params + 1, gradient)

    mode, root = find_maximum(posterior, np.where(is_logged, np.log(np.abs(start) + 1e-9), start), size)
    steps = rng.standard_normal((count + _WARM_UP, root.shape[1]))
    steps *= np.sqrt(_PROPOSAL_DF / rng.chisquare(_PROPOSAL_DF, (len(steps), 1)))
    proposals = mode + _PROPOSAL_WIDTH * steps @ root.T
    weights = (_PROPOSAL_DF + root.shape[1]) / 2 * np.log1p((steps**2).sum(axis=1) / _PROPOSAL_DF)
    current, best, kept = mode, posterior(mode)[0], []
    for proposal, weight in zip(proposals, weights, strict=True):
        try:
            weight += posterior(proposal)[0]
        except np.linalg.LinAlgError:  # So far in the tail that the equations are singular.
            weight = -np.inf
        if np.isfinite(weight) and weight - best > -rng.standard_exponential():
            current, best = proposal, weight
        kept.append(current)
    return natural(np.array(kept[_WARM_UP:]))


def sample_linear(
    X: np.ndarray, y: np.ndarray, random: Standardised, count: int, rng: np.random.Generator
) -> Draws:
    """REML's criterion is the roots' marginal likelihood. The rest is then drawn exactly (Harville 1974)."""
    whitening = whiten(X)
    X = whitening.apply(X)
    ordinary = np.linalg.solve(X.T @ X, y @ X)
    likelihood, draws = Restricted(X, y - X @ ordinary, random.levels), []
    thetas = _sample(likelihood, random.roots.start, random.roots, random.levels[0].count, count, rng)
    for theta in thetas:
        found = likelihood.profile(theta)
        scale = found.scale * likelihood.df / rng.chisquare(likelihood.df)
        beta = found.beta + np.linalg.cholesky(scale * found.unscaled) @ rng.standard_normal(len(ordinary))
        draws.append((whitening.transform @ (ordinary + beta), random.components(theta, scale)))
    found = likelihood.profile(np.median(thetas, axis=0))
    effects = random.effects([np.r_[-found.beta, 1.0] @ each.effects for each in found.solved])
    return Draws(np.array([beta for beta, _ in draws]), np.array([own for _, own in draws]), effects)


def sample_generalized(
    X: np.ndarray,
    y: np.ndarray,
    offset: np.ndarray | float,
    family: Family,
    random: Standardised,
    start: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> Draws:
    """The coefficients and the roots are proposed together, from near the coefficients `start`."""
    whitening, p = whiten(X), X.shape[1]
    likelihood = Integrated(whitening.apply(X), y, offset, family, random.levels)
    first = np.r_[whitening.inverse @ start, random.roots.start]
    draws = _sample(likelihood, first, random.roots, len(y), count, rng)
    effects = [each.effects[:, 0] for each in likelihood.modes(np.median(draws, axis=0)).solved]
    components = np.array([random.components(theta) for theta in draws[:, p:]])
    return Draws(draws[:, :p] @ whitening.transform.T, components, random.effects(effects))
