"""Successes out of a known number of trials."""

from __future__ import annotations

from typing import NoReturn

import numpy as np
from scipy.special import betaln

from smmissing.distributions.base import Information, Law, Scores
from smmissing.distributions.pairs import Pairs
from smmissing.numerics.families import Family


class BinomialTrials(Law):
    """The binomial likelihood of the codes of `pairs`. Trials are not modelled, so nothing can be drawn."""

    def __init__(self, successes: np.ndarray, trials: np.ndarray, family: Family) -> None:
        self.pairs = Pairs(successes, trials, successes / np.maximum(trials, 1))
        self.family, self.name = family, f"binomial counts, {family.link.name} link"
        successes, trials = self.pairs.first, self.pairs.second
        self._shares = successes / np.maximum(trials, 1)
        self._log_choices = -np.log1p(trials) - betaln(successes + 1, trials - successes + 1)

    def _parts(self, y: np.ndarray) -> tuple[np.ndarray, ...]:
        at = self.pairs.locate(y)[0]
        return self._shares[at], self.pairs.second[at], self._log_choices[at]

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        share, trials, constant = self._parts(y)
        return trials * self.family.kernel(share, eta[0]) + constant

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        share, trials, _ = self._parts(y)
        in_eta = trials * self.family.score(share, eta[0])
        return Scores(self.log_density(y, eta, shape), in_eta[None], np.empty((0, len(y))))

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        share, trials, _ = self._parts(y)
        in_eta = weights * trials * self.family.curvature(share, eta[0])
        return Information(in_eta[None, None], np.empty((1, 0, len(y))), np.empty((0, 0)))

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        share = np.clip(np.average(y, weights=weights), 1e-3, 1 - 1e-3)
        return np.array([self.family.link.apply(share)]), np.empty(0)

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> NoReturn:
        raise NotImplementedError

    def walk(self, y: np.ndarray, size: float, rng: np.random.Generator) -> NoReturn:
        raise NotImplementedError
