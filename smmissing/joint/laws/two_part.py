"""A heap at one end of the range, such as zero costs, beside a continuous law for the other values."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import expit, log_expit, ndtr, ndtri

from smmissing.joint.laws.base import Information, Scores
from smmissing.joint.laws.location import Location
from smmissing.joint.laws.scales import Scale


class TwoPart(Location):
    """`heap` with log-odds ``eta[-1]``, and otherwise the `Location` law, whose scale must exclude it."""

    def __init__(self, heap: float, scale: Scale, errors: Any = None, varying_spread: bool = False) -> None:
        super().__init__(scale, errors, varying_spread)
        self.heap, self._rest = heap, Location(scale, errors, varying_spread)
        self.predictors += (f"log-odds of {heap:g}",)
        self.name, self.is_plain = f"logistic for {heap:g}, and otherwise {self.name}", False
        self._stand_in = float(scale.backward(np.zeros(1))[0])

    def varied(self, errors: Any = None, varying_spread: bool = False) -> TwoPart:
        return TwoPart(self.heap, self.scale, errors, varying_spread)

    def _split(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mark the rows off the heap, and give the others a value at which the rest can be evaluated."""
        is_rest = y != self.heap
        return is_rest, np.where(is_rest, y, self._stand_in)

    @staticmethod
    def _joined(is_rest: np.ndarray, log_density: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return log_expit(eta[-1]) + np.where(is_rest, log_density - eta[-1], 0)

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        is_rest, y = self._split(y)
        return self._joined(is_rest, self._rest.log_density(y, eta, shape), eta)

    def summed_scores(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray | None
    ) -> Scores:
        is_rest, y = self._split(y)
        rest = self._rest.summed_scores(y, eta, shape, None if weights is None else weights * is_rest)
        return Scores(
            self._joined(is_rest, rest.log_density, eta),
            np.vstack([rest.eta * is_rest, ~is_rest - expit(eta[-1])]),
            rest.shape * is_rest if weights is None else rest.shape,
        )

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        is_rest, y = self._split(y)
        rest = self._rest.information(y, eta, shape, weights * is_rest)
        in_eta, cross = np.zeros((len(eta), len(eta), len(y))), np.zeros((len(eta), len(shape), len(y)))
        in_eta[:-1, :-1], cross[:-1] = rest.eta, rest.cross
        in_eta[-1, -1] = weights * expit(eta[-1]) * expit(-eta[-1])
        return Information(in_eta, cross, rest.shape)

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        side = 1 if self.heap <= self.scale.lower else -1
        # The chance of a value further from the heap, as a share of those that are off it.
        beyond = ndtr(-side * normal) / expit(-eta[-1])
        rest = self._rest.quantile(-side * ndtri(np.minimum(beyond, 1 - 1e-12)), eta, shape)
        return np.where(beyond < 1, rest, self.heap)

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        intercepts, shape = self._rest.start(y, weights)
        on_heap = weights @ (y == self.heap)
        return np.r_[intercepts, np.log((on_heap + 0.5) / (weights.sum() - on_heap + 0.5))], shape

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Fresh draws take rows on and off the heap; a walk moves only those that are off it."""
        is_rest, y = self._split(y)
        moved, hastings = self._rest.walk(y, size, rng)
        return np.where(is_rest, moved, self.heap), np.where(is_rest, hastings, 0)
