"""Models for counts. Those with long tails start at the least observed count, as a length of stay does."""

from __future__ import annotations

import numpy as np
from scipy.special import log_ndtr

from smmissing.distributions.base import Information, Law, Scores, count_walk
from smmissing.distributions.family import FamilyLaw
from smmissing.numerics.families import resolve_family


class _Excess(FamilyLaw):
    """A family of counts, for the excess over `least`."""

    def __init__(self, name: str, family: str, observed: np.ndarray, least: float) -> None:
        super().__init__(resolve_family(family), observed - least)
        self.name, self._least = name + f" above {least:g}" * bool(least), least

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return np.where(y < self._least, -np.inf, super().log_density(np.abs(y - self._least), eta, shape))

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        return super().scores(y - self._least, eta, shape)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        return super().information(y - self._least, eta, shape, weights)

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._least + super().quantile(normal, eta, shape)

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().start(y - self._least, weights)

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        return count_walk(y, self._least, self._spread, size, rng)


class PoissonCount(_Excess):
    """Poisson regression."""

    def __init__(self, observed: np.ndarray, least: float = 0.0) -> None:
        super().__init__("Poisson", "poisson", observed, least)

    def draw(self, eta: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._least + rng.poisson(np.exp(np.minimum(eta[0], 30)))


class NegativeBinomialCount(_Excess):
    """Negative binomial regression for the excess over the least count."""

    def __init__(self, observed: np.ndarray) -> None:
        super().__init__("negative binomial", "negative_binomial", observed, float(observed.min()))

    def draw(self, eta: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        alpha = np.exp(np.clip(shape[0], -25, 25))
        return self._least + rng.poisson(np.minimum(rng.gamma(1 / alpha, alpha * np.exp(eta[0])), 1e15))


class LognormalCount(Law):
    """The excess over the least count is the whole part of a lognormal value, with log sd ``shape[0]``."""

    name, shape_names, is_count = "lognormal count", ("log sigma",), True

    def __init__(self, observed: np.ndarray) -> None:
        self._least, self._spread = float(observed.min()), float(observed.std())

    def _interval(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log probability, and the two normal scores between which the count arises."""
        excess = np.maximum(y - self._least + np.array([[0.0], [1.0]]), 1e-100)
        ends = (np.log(excess) - eta[0]) * np.exp(-shape[0])
        # Mirrored into the lower tail, the difference of two probabilities keeps its digits.
        low, high = log_ndtr(np.where(ends[0] > 0, -ends[::-1], ends))
        with np.errstate(divide="ignore"):
            return high + np.log(-np.expm1(low - high)), ends

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._interval(y, eta, shape)[0]

    def _moments(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, count: int) -> list[np.ndarray]:
        """Return the log probability, then each ``t**k * phi(t)``'s change between the ends, over it."""
        log_density, ends = self._interval(y, eta, shape)
        heights = np.exp(-(ends**2) / 2 - log_density) / np.sqrt(2 * np.pi)
        return [log_density, *(np.diff(ends**k * heights, axis=0)[0] for k in range(count))]

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        log_density, m0, m1 = self._moments(y, eta, shape, 2)
        return Scores(log_density, -m0[None] * np.exp(-shape[0]), -m1[None])

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        _, m0, m1, m2, m3 = self._moments(y, eta, shape, 4)
        precision = np.exp(-shape[0])
        in_eta, cross = weights * precision**2 * (m1 + m0**2), weights * precision * (m2 - m0 + m0 * m1)
        return Information(in_eta[None, None], cross[None, None], np.array([[weights @ (m3 - m1 + m1**2)]]))

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._least + np.floor(np.exp(eta[0] + np.exp(shape[0]) * normal))

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.array([np.average(np.log(y - self._least + 0.5), weights=weights)]), np.zeros(1)

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        return count_walk(y, self._least, self._spread, size, rng)
