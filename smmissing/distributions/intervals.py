"""Regressions of a latent variable that is seen only to lie in an interval."""

from __future__ import annotations

import copy

import numpy as np
from scipy.special import ndtr

from smmissing.distributions.base import Information, Law, Scores, jumps, whole_jumps
from smmissing.distributions.pairs import Pairs
from smmissing.numerics.intervals import IntervalTerms, StandardErrors, interval_terms, log_probability


def _errors_at(errors: StandardErrors, normal: np.ndarray) -> np.ndarray:
    return errors.quantile(np.clip(ndtr(normal), 1e-300, 1 - 1e-16))


def _neighbours(support: np.ndarray, y: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    moved = np.searchsorted(support, y) + whole_jumps(len(y), size * len(support) / 4, rng)
    return support[moved % len(support)]


class Cumulative(Law):
    """``P(y <= support[k]) = F(shape[k] - eta)``: McCullagh's (1980) model for ordered categories."""

    support: np.ndarray

    def __init__(self, support: np.ndarray, errors: StandardErrors) -> None:
        self.support, self.errors, self.name = support, errors, f"ordinal, {errors.name} errors"
        self.shape_names = tuple(f"cutpoint {k}" for k in range(1, len(support)))

    def fixed(self) -> tuple[list[int], list[int]]:
        return [0], []

    def _ends(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, ...]:
        level = np.searchsorted(self.support, y).clip(max=len(shape))
        cuts = (
            np.r_[-np.inf, shape, np.inf] if (np.diff(shape) > 0).all() else np.full(len(shape) + 2, np.nan)
        )
        return level, cuts[level] - eta[0], cuts[level + 1] - eta[0]

    def _by_cutpoint(self, level: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
        """Put each row's two numbers at the cutpoints on either side of its level."""
        spread, rows = np.zeros((len(self.support) + 1, len(level))), np.arange(len(level))
        spread[level, rows], spread[level + 1, rows] = below, above
        return spread[1:-1]

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return log_probability(self.errors, *self._ends(y, eta, shape)[1:])

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        level, low, high = self._ends(y, eta, shape)
        terms = interval_terms(self.errors, low, high)
        in_cutpoints = self._by_cutpoint(level, terms.in_low, terms.in_high)
        return Scores(terms.log_probability, -(terms.in_low + terms.in_high)[None], in_cutpoints)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        level, low, high = self._ends(y, eta, shape)
        parts = [weights * part for part in interval_terms(self.errors, low, high)[-3:]]
        below, above = parts[0] + parts[1], parts[1] + parts[2]
        low_low, low_high, high_high = (np.bincount(level, part, len(self.support)) for part in parts)
        in_shape = (
            np.diag(low_low[1:] + high_high[:-1]) + np.diag(low_high[1:-1], 1) + np.diag(low_high[1:-1], -1)
        )
        return Information(
            (below + above)[None, None], self._by_cutpoint(level, -below, -above)[None], in_shape
        )

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self.support[np.searchsorted(shape, eta[0] + _errors_at(self.errors, normal))]

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = (
            np.bincount(np.searchsorted(self.support, y), weights, len(self.support)) + weights.mean() / 2
        )
        return np.zeros(1), self.errors.quantile(np.cumsum(counts)[:-1] / counts.sum())

    def walk(self, y: np.ndarray, size: float, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        return _neighbours(self.support, y, size, rng), 0.0


class IntervalCensored(Law):
    """``(latent - centre) / unit = eta + exp(shape) * error``, seen between each row's `low` and `high`.

    Equal ends are an exact value, and an open end is infinite. A value of `y` is a code of `pairs`, or else
    an exact value. Where the intervals are brackets that divide up the whole line, draws are brackets too.
    """

    shape_names = ("log scale",)
    _known: tuple[np.ndarray, np.ndarray] | None = None

    def __init__(self, low: np.ndarray, high: np.ndarray, errors: StandardErrors, *, centred: bool) -> None:
        ends = np.where(np.isfinite([low, high]), [low, high], np.nan)
        inner = (np.fmin(*ends) + np.fmax(*ends)) / 2
        self.centre, self.unit = float(np.nanmean(inner)) * centred, float(np.nanstd(ends)) or 1.0
        # An open interval stands for values about half an sd beyond its end.
        self.pairs = pairs = Pairs(low, high, inner + self.unit / 2 * (1.0 * np.isinf(high) - np.isinf(low)))
        self.errors, self.name = errors, f"{errors.name} errors, censored"
        if np.array_equal(np.r_[-np.inf, pairs.second], np.r_[pairs.first, np.inf]):
            self.support = pairs.codes

    def ends(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the interval that each value stands for."""
        if self._known is not None:
            return self._known[0][y], self._known[1][y]
        at = self.pairs.positions(y)
        return np.where(at < 0, y, self.pairs.first[at]), np.where(at < 0, y, self.pairs.second[at])

    def looked_up(self, y: np.ndarray) -> tuple[IntervalCensored, np.ndarray]:
        """Return a law of positions in `y`, which has their intervals ready, and those positions."""
        known = copy.copy(self)
        known._known = self.ends(y)
        return known, np.arange(len(y))

    def _terms(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> tuple[IntervalTerms, np.ndarray]:
        """An exact value's density is carried by its lower end."""
        low, high = self.ends(y)
        is_exact = low == high
        low, high = (((end - self.centre) / self.unit - eta[0]) * np.exp(-shape[0]) for end in (low, high))
        terms = np.zeros((len(IntervalTerms._fields), len(y)))
        censored, exact = np.flatnonzero(~is_exact), np.flatnonzero(is_exact)
        terms[:, censored] = interval_terms(self.errors, low[censored], high[censored])
        found = IntervalTerms(*terms)
        height, found.in_low[exact], curvature = self.errors.log_density(low[exact])
        found.low[exact], found.low_low[exact] = low[exact], -curvature
        found.log_probability[exact] = height - shape[0] - np.log(self.unit)
        return found, is_exact

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._terms(y, eta, shape)[0].log_probability

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        terms, is_exact = self._terms(y, eta, shape)
        in_eta = -(terms.in_low + terms.in_high) * np.exp(-shape[0])
        in_scale = -(terms.in_low * terms.low + terms.in_high * terms.high) - is_exact
        return Scores(terms.log_probability, in_eta[None], in_scale[None])

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        terms, precision = self._terms(y, eta, shape)[0], np.exp(-shape[0])
        by_low = terms.low_low * terms.low + terms.low_high * terms.high - terms.in_low
        by_high = terms.low_high * terms.low + terms.high_high * terms.high - terms.in_high
        in_eta = (terms.low_low + 2 * terms.low_high + terms.high_high) * precision**2 * weights
        in_scale = weights @ (by_low * terms.low + by_high * terms.high)
        cross = (by_low + by_high) * precision * weights
        return Information(in_eta[None, None], cross[None, None], np.array([[in_scale]]))

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        latent = self.centre + self.unit * (eta[0] + np.exp(shape[0]) * _errors_at(self.errors, normal))
        return latent if self.support is None else self.support[np.searchsorted(self.pairs.second, latent)]

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.array([(np.average(y, weights=weights) - self.centre) / self.unit]), np.zeros(1)

    def walk(self, y: np.ndarray, size: float, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        if self.support is not None:
            return _neighbours(self.support, y, size, rng), 0.0
        return y + jumps(len(y), size * self.unit, rng), 0.0
