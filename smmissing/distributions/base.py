"""What the sequential model needs to know about a conditional distribution."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np


class Scores(NamedTuple):
    """Each row's log density, and its derivatives of shape (predictors, rows) and (shape, rows).

    `curvature` is each row's information in its one predictor, where that came at no further cost.
    """

    log_density: np.ndarray
    eta: np.ndarray
    shape: np.ndarray
    curvature: np.ndarray | None = None


class Information(NamedTuple):
    """Minus the weighted second derivatives.

    The shapes are (predictors, predictors, rows), (predictors, shape, rows) and, summed over the rows,
    (shape, shape).
    """

    eta: np.ndarray
    cross: np.ndarray
    shape: np.ndarray


class Law(ABC):
    """A density of `y`, given linear predictors `eta` of shape (predictors, rows) and a vector `shape`.

    Parameters are on standardised scales, so that one weak prior suits data in any units.
    """

    #: What the summary prints.
    name: str
    #: A name for each linear predictor, and for each shape parameter.
    predictors: tuple[str, ...] = ("mean",)
    shape_names: tuple[str, ...] = ()
    #: The values that it can take, if they are finite in number.
    support: np.ndarray | None = None
    #: Whether it takes whole numbers without end.
    is_count: bool = False
    #: The values of a continuous distribution that have a probability of their own.
    point_masses: tuple[float, ...] = ()
    #: One unit of the first predictor, on the scale of the user's linear predictor.
    unit: float = 1.0

    @abstractmethod
    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return each row's log density, with all constants; NaN or -inf where `y` is impossible."""

    @abstractmethod
    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        """Return the log density and its first derivatives."""

    def summed_scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray) -> Scores:
        """Return `scores` with the shape's derivatives summed under `weights`, which may be far cheaper."""
        scores = self.scores(y, eta, shape)
        return scores._replace(shape=scores.shape @ weights)

    @abstractmethod
    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        """Return the observed information."""

    def curvature(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, k: int) -> np.ndarray:
        """Return each row's information in predictor `k` alone."""
        return self.information(y, eta, shape, np.ones(len(y))).eta[k, k]

    @abstractmethod
    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return the value whose quantile is that of the standard normal variate `normal`."""

    def quantile_within(
        self, part: np.ndarray, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return quantiles within each row's `part`, and its log chance. The last part is continuous."""
        is_mass, mass = part < len(self.point_masses), np.take(self.point_masses, part, mode="clip")
        values, log_chance = self._off_point_masses(normal, eta, shape)
        on_mass = self.log_density(mass, eta, shape)
        return np.where(is_mass, mass, values), np.where(is_mass, on_mass, log_chance)

    def _off_point_masses(
        self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        raise NotImplementedError

    @abstractmethod
    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return intercepts and a shape that fit `y` roughly, without covariates."""

    def fixed(self) -> tuple[list[int], list[int]]:
        """Return the predictors whose intercept, and the shape parameters, that the rest make redundant."""
        return [], []

    def draw(self, eta: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.quantile(rng.standard_normal(len(eta[0])), eta, shape)

    @abstractmethod
    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Propose values near `y`, and return them with the log of the proposal's Hastings ratio.

        `size` is a typical step, as a share of the variable's spread.
        """


def jumps(count: int, size: float, rng: np.random.Generator) -> np.ndarray:
    """Return symmetric steps of widely mixed lengths, since rows differ in how tightly they are pinned."""
    mix = rng.random(count)
    # One step in eight is long, to cross between separate modes.
    return rng.standard_normal(count) * np.where(
        mix < 0.875, size * np.exp(2.3 * mix - 1.5), max(2.5, 4 * size)
    )


def whole_jumps(count: int, size: float, rng: np.random.Generator) -> np.ndarray:
    """Return symmetric steps that are whole numbers other than zero."""
    steps = jumps(count, size, rng)
    return (np.sign(steps) * np.ceil(np.abs(steps))).astype(np.intp)


def count_walk(
    y: np.ndarray, least: float, spread: float, size: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Add to a point drawn evenly within each count's unit, or multiply it, which travels along a tail."""
    steps, point = jumps(len(y), size, rng), y - least + rng.random(len(y))
    is_additive = rng.random(len(y)) < 0.6
    moved = np.where(is_additive, point + spread * steps, point * np.exp(steps))
    return least + np.floor(moved), np.where(is_additive, 0, steps)
