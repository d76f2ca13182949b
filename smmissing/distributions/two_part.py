"""Two-part models: a point mass at one end, such as zero costs, beside a model for the other values."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import expit, log_expit, ndtr, ndtri

from smmissing.distributions.base import Information, Law, Scores
from smmissing.distributions.location import Location
from smmissing.distributions.scales import Scale


class PointMass(Law):
    """`mass` with log-odds ``eta[-1]``, and otherwise `rest`, under which `stand_in` is possible."""

    def __init__(self, mass: float, rest: Law, stand_in: float) -> None:
        self.mass, self._rest, self._stand_in = mass, rest, stand_in
        self.predictors, self.shape_names = (*rest.predictors, f"log-odds of {mass:g}"), rest.shape_names
        self.name, self.is_count = f"logistic for {mass:g}, and otherwise {rest.name}", rest.is_count

    def _split(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mark the rows off the point mass, and give the others a value that the rest allows."""
        is_rest = y != self.mass
        return is_rest, np.where(is_rest, y, self._stand_in)

    @staticmethod
    def _joined(is_rest: np.ndarray, log_density: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return log_expit(eta[-1]) + np.where(is_rest, log_density - eta[-1], 0)

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        is_rest, y = self._split(y)
        return self._joined(is_rest, self._rest.log_density(y, eta, shape), eta)

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        return self.summed_scores(y, eta, shape, None)

    def summed_scores(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray | None
    ) -> Scores:
        is_rest, y = self._split(y)
        if weights is None:
            rest = self._rest.scores(y, eta, shape)
        else:
            rest = self._rest.summed_scores(y, eta, shape, weights * is_rest)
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
        side = 1 if self.mass < self._stand_in else -1
        # The chance of a value further from the point mass, as a share of those that are off it.
        beyond = ndtr(-side * normal) / expit(-eta[-1])
        rest = self._rest.quantile(-side * ndtri(np.minimum(beyond, 1 - 1e-12)), eta, shape)
        return np.where(beyond < 1, rest, self.mass)

    def _off_point_masses(
        self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        return self._rest.quantile(normal, eta, shape), log_expit(-eta[-1])

    def draw(self, eta: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.where(rng.random(len(eta[0])) < expit(eta[-1]), self.mass, self._rest.draw(eta, shape, rng))

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_rest, y = self._split(y)
        intercepts, shape = self._rest.start(y, weights * is_rest + 1e-9)
        on_mass = weights @ ~is_rest
        return np.r_[intercepts, np.log((on_mass + 0.5) / (weights.sum() - on_mass + 0.5))], shape

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Fresh draws take rows on and off the point mass; a walk moves only those that are off it."""
        is_rest, y = self._split(y)
        moved, hastings = self._rest.walk(y, size, rng)
        moved = np.where(moved == self.mass, y, moved)
        return np.where(is_rest, moved, self.mass), np.where(is_rest, hastings, 0)


class TwoPart(PointMass, Location):
    """A point mass beside a `Location` model, whose errors and spread can be varied like any other's."""

    def __init__(self, mass: float, scale: Scale, errors: Any = None, varying_spread: bool = False) -> None:
        Location.__init__(self, scale, errors, varying_spread)
        super().__init__(mass, Location(scale, errors, varying_spread), float(scale.backward(np.zeros(1))[0]))
        self.point_masses, self.is_plain = (mass,), False

    def varied(self, errors: Any = None, varying_spread: bool = False) -> TwoPart:
        return TwoPart(self.mass, self.scale, errors, varying_spread)
