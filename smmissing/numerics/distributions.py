"""The outcome families. A new one is one more record here, and a line in ``_DEFAULTS``."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from smmissing.errors import DataError
from smmissing.numerics.families import Family
from smmissing.numerics.links import (
    IDENTITY,
    LARGEST_EXPONENT,
    LOG,
    LOGIT,
    bounded_exp,
    power_link,
    resolve_link,
)


def _shaped_as(score: Any, curvature: Any) -> Any:
    # On a few hundred rows, a needless broadcast costs as much as the arithmetic.
    return curvature if np.shape(curvature) == np.shape(score) else np.broadcast_to(curvature, score.shape)


class Gaussian(Family):
    """Normal errors; the dispersion is their variance."""

    name, natural, support, has_dispersion = "gaussian", IDENTITY, "finite", True

    def variance(self, mu: Any) -> Any:
        return np.ones_like(mu)

    def shifted_mean(self, mu: Any, shift: Any) -> Any:
        return mu + shift

    def outside(self, y: Any) -> Any:
        return np.isinf(y)

    def constant(self, y: Any, dispersion: Any = 1.0) -> Any:
        return -0.5 * np.log(2 * np.pi * dispersion)

    def _kernel(self, y: Any, t: Any) -> Any:
        return -0.5 * (y - t) ** 2

    def _derivatives(self, y: Any, t: Any) -> tuple[Any, Any]:
        residual = y - t
        return residual, np.ones_like(residual)

    def _quantile(self, u: Any, mu: Any, dispersion: Any) -> Any:
        return mu + np.sqrt(dispersion) * special.ndtri(u)


class Binomial(Family):
    """One trial, or a proportion under the same quasi-likelihood."""

    name, natural, support, discrete = "binomial", LOGIT, "between 0 and 1", True

    def variance(self, mu: Any) -> Any:
        return mu * (1 - mu)

    def shifted_mean(self, mu: Any, shift: Any) -> Any:
        return mu / (mu + (1 - mu) * bounded_exp(-shift))

    def outside(self, y: Any) -> Any:
        return (y < 0) | (y > 1)

    def constant(self, y: Any, dispersion: Any = 1.0) -> Any:
        return 0.0

    def _kernel(self, y: Any, t: Any) -> Any:
        # The sum of such terms gains nothing from log1p, which takes twice as long.
        return y * t - np.maximum(t, 0) - np.log(1 + np.exp(-np.abs(t)))

    def _derivatives(self, y: Any, t: Any) -> tuple[Any, Any]:
        return self._at_odds(y, bounded_exp(-t))[1:]

    def expansion(self, y: Any, eta: Any, dispersion: Any = 1.0) -> tuple[Any, Any, Any]:
        """Under the logit link, one exponential serves all three."""
        if self.link.name != self.natural.name:
            return super().expansion(y, eta)
        log_odds_against = np.minimum(-eta, LARGEST_EXPONENT)
        mu, score, curvature = self._at_odds(y, np.exp(log_odds_against))
        return y * eta + log_odds_against + np.log(mu), score, curvature

    def _at_odds(self, y: Any, odds_against: Any) -> tuple[Any, Any, Any]:
        mu = 1 / (1 + odds_against)
        score = y - mu
        return mu, score, _shaped_as(score, odds_against * mu * mu)

    def _quantile(self, u: Any, mu: Any, dispersion: Any) -> Any:
        return (u > 1 - mu) * 1.0


class Poisson(Family):
    """Counts whose variance is their mean."""

    name, natural, support, discrete = "poisson", LOG, "zero or more", True

    def variance(self, mu: Any) -> Any:
        return mu

    def shifted_mean(self, mu: Any, shift: Any) -> Any:
        return mu * bounded_exp(shift)

    def outside(self, y: Any) -> Any:
        return y < 0

    def constant(self, y: Any, dispersion: Any = 1.0) -> Any:
        return -special.gammaln(y + 1)

    def _kernel(self, y: Any, t: Any) -> Any:
        return y * t - bounded_exp(t)

    def _derivatives(self, y: Any, t: Any) -> tuple[Any, Any]:
        mu = bounded_exp(t)
        score = y - mu
        return score, _shaped_as(score, mu)

    def _quantile(self, u: Any, mu: Any, dispersion: Any) -> Any:
        z = special.ndtri(u)
        return _count_quantile(u, mu, mu + np.sqrt(mu) * z + (z * z - 1) / 6, special.pdtr)


class Gamma(Family):
    """Positive values; the dispersion is the squared coefficient of variation."""

    name, natural, support, has_dispersion = "gamma", LOG, "positive", True

    def variance(self, mu: Any) -> Any:
        return mu * mu

    def shifted_mean(self, mu: Any, shift: Any) -> Any:
        return mu / _positive(1 - shift * mu)

    def outside(self, y: Any) -> Any:
        return y <= 0

    def constant(self, y: Any, dispersion: Any = 1.0) -> Any:
        shape = 1 / dispersion
        return (shape - 1) * np.log(y) + shape * np.log(shape) - special.gammaln(shape)

    def dispersion_score(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        shape = 1 / dispersion
        return -shape * (self.kernel(y, eta) + np.log(shape * y) + 1 - special.digamma(shape))

    def dispersion_curvature(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        shape = 1 / dispersion
        return self.dispersion_score(y, eta, dispersion) + shape * (shape * special.zeta(2, shape) - 1)

    def _kernel(self, y: Any, t: Any) -> Any:
        return -(y * bounded_exp(-t) + t)

    def _derivatives(self, y: Any, t: Any) -> tuple[Any, Any]:
        ratio = y * bounded_exp(-t)
        return ratio - 1, ratio

    def _quantile(self, u: Any, mu: Any, dispersion: Any) -> Any:
        return mu * dispersion * special.gammaincinv(1 / dispersion, u)


class InverseGaussian(Family):
    """Positive values whose variance grows as the cube of their mean."""

    name, natural, support, has_dispersion = "inverse_gaussian", LOG, "positive", True

    def variance(self, mu: Any) -> Any:
        return mu**3

    def shifted_mean(self, mu: Any, shift: Any) -> Any:
        return mu / np.sqrt(_positive(1 - 2 * shift * mu * mu))

    def outside(self, y: Any) -> Any:
        return y <= 0

    def constant(self, y: Any, dispersion: Any = 1.0) -> Any:
        return -0.5 * np.log(2 * np.pi * dispersion * y**3)

    def _kernel(self, y: Any, t: Any) -> Any:
        return -0.5 * (y * bounded_exp(-t) - 1) ** 2 / y

    def _derivatives(self, y: Any, t: Any) -> tuple[Any, Any]:
        inverse = bounded_exp(-t)
        return (y * inverse - 1) * inverse, (2 * y * inverse - 1) * inverse

    def _quantile(self, u: Any, mu: Any, dispersion: Any) -> Any:
        from scipy.stats import invgauss

        return invgauss.ppf(u, mu * dispersion, scale=1 / dispersion)


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Counts with variance ``mu + alpha * mu ** 2``; ``alpha`` is estimated unless ``fixed``."""

    alpha: float = 1.0
    fixed: bool = False

    name, natural, support, discrete = "negative_binomial", LOG, "zero or more", True

    @property
    def estimates_alpha(self) -> bool:
        return not self.fixed

    def with_alpha(self, alpha: float) -> Family:
        return replace(self, alpha=float(alpha))

    @property
    def statistics(self) -> dict[str, float | str]:
        return {"Alpha" if self.estimates_alpha else "Alpha (fixed)": self.alpha}

    def variance(self, mu: Any) -> Any:
        return mu * (1 + self.alpha * mu)

    def shifted_mean(self, mu: Any, shift: Any) -> Any:
        return mu / _positive((1 + self.alpha * mu) * bounded_exp(-shift) - self.alpha * mu)

    def outside(self, y: Any) -> Any:
        return y < 0

    def constant(self, y: Any, dispersion: Any = 1.0) -> Any:
        size = 1 / self.alpha
        return y * np.log(self.alpha) - special.betaln(y + 1, size) - np.log(y + size)

    def dispersion_score(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        size, mu = 1 / self.alpha, self.mean(eta)
        gap = np.log1p(mu / size) - special.digamma(y + size) + special.digamma(size)
        return size * (gap + (y - mu) / (size + mu))

    def dispersion_curvature(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        size, mu = 1 / self.alpha, self.mean(eta)
        bend = special.zeta(2, y + size) - special.zeta(2, size)
        bend = bend + mu / (size * (size + mu)) + (y - mu) / (size + mu) ** 2
        return self.dispersion_score(y, eta) - size * size * bend

    def dispersion_cross(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        excess = self.alpha * self.mean(eta)
        return self.score(y, eta) * excess / (1 + excess)

    def _kernel(self, y: Any, t: Any) -> Any:
        return y * t - (y + 1 / self.alpha) * np.log1p(self.alpha * bounded_exp(t))

    def _derivatives(self, y: Any, t: Any) -> tuple[Any, Any]:
        mu = bounded_exp(t)
        shrink = 1 / (1 + self.alpha * mu)
        return (y - mu) * shrink, (1 + self.alpha * y) * mu * shrink * shrink

    def _quantile(self, u: Any, mu: Any, dispersion: Any) -> Any:
        size, shape = 1 / self.alpha, mu / (1 + self.alpha * mu)
        cube_root = 1 - 1 / (9 * shape) + special.ndtri(u) / np.sqrt(9 * shape)
        return _count_quantile(
            u,
            mu,
            mu * cube_root**3,
            lambda count, mean: special.betainc(size, count + 1, size / (size + mean)),
        )


def _positive(x: Any) -> Any:
    return np.where(x > 0, x, np.nan)


def _count_quantile(u: Any, mu: Any, guess: Any, cdf: Any) -> Any:
    """The least count whose ``cdf(count, mu)`` reaches ``u``: gallop from a guess, then bisect."""
    shape = np.shape(guess)
    u, mu = np.broadcast_to(u, shape).ravel(), np.broadcast_to(mu, shape).ravel()
    trial = np.rint(np.clip(np.nan_to_num(guess), 0, 2.0**50)).ravel()
    short, enough = np.full(u.shape, -1.0), np.full(u.shape, 2.0**52)
    rows, stride = np.arange(u.size), 1.0
    while rows.size:
        reached = cdf(trial, mu[rows]) >= u[rows]
        enough[rows[reached]], short[rows[~reached]] = trial[reached], trial[~reached]
        low, high = short[rows], enough[rows]
        middle = np.floor((low + high) / 2)
        trial = np.where(reached, np.maximum(high - stride, middle), np.minimum(low + stride, middle))
        rows, trial, stride = rows[high - low > 1], trial[high - low > 1], 2 * stride
    return enough.reshape(shape)


# Default links are statsmodels'.
_DEFAULTS: dict[str, Family] = {
    "gaussian": Gaussian(IDENTITY),
    "binomial": Binomial(LOGIT),
    "poisson": Poisson(LOG),
    "gamma": Gamma(power_link(-1)),
    "inversegaussian": InverseGaussian(power_link(-2)),
    "negativebinomial": NegativeBinomial(LOG),
}


def lookup(family: Any) -> Family:
    """The record for a name (case, spaces and underscores are ignored) or a statsmodels family."""
    if isinstance(family, type) and family.__module__.startswith("statsmodels."):
        family = family()
    key = "".join(filter(str.isalpha, family if isinstance(family, str) else type(family).__name__)).lower()
    if key not in _DEFAULTS:
        names = ", ".join(repr(known.name) for known in _DEFAULTS.values())
        raise DataError(f"Unknown family {family!r}. Give one of {names}, or that family from statsmodels.")
    if isinstance(family, str):
        return _DEFAULTS[key]
    if key == "negativebinomial":
        return NegativeBinomial(resolve_link(family.link), float(family.alpha), fixed=True)
    return replace(_DEFAULTS[key], link=resolve_link(family.link))
