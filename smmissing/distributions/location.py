"""Regression of a continuous variable, perhaps transformed, with an additive error."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from smmissing.distributions.base import Information, Law, Scores, jumps
from smmissing.distributions.errors import NormalErrors, SplineErrors
from smmissing.distributions.scales import Scale

# The log sd levels off this far from its centre, so no fit can collapse on, or explode at, an extreme row.
_REACH = 2.5


class Location(Law):
    """``scale(y) = eta[0] + sd * error``, where log sd is ``shape[0]``, plus about ``eta[1]`` if it varies.

    Parameters
    ----------
    scale : Scale
    errors : NormalErrors or SplineErrors, optional
    varying_spread : bool
        Whether a second linear predictor models the log of the error's spread.
    """

    def __init__(
        self, scale: Scale, errors: NormalErrors | SplineErrors | None = None, varying_spread: bool = False
    ) -> None:
        self.scale, self.errors, self.varying_spread = scale, errors or NormalErrors(), varying_spread
        self.unit = scale.spread
        self.predictors = ("mean", "log sd") if varying_spread else ("mean",)
        self.shape_names = ("log sd", *(f"log density at knot {k + 1}" for k in range(self.errors.size)))
        self.has_normal_errors = type(self.errors) is NormalErrors
        #: Whether Gibbs steps and closed forms apply.
        self.is_plain = self.has_normal_errors and not varying_spread
        self.name = "normal" if self.has_normal_errors else f"{self.errors.name} errors"
        self.name += " of varying spread" * varying_spread + f" on {scale.name}" * (not scale.is_linear)

    def varied(
        self, errors: NormalErrors | SplineErrors | None = None, varying_spread: bool = False
    ) -> Location:
        """Return the distribution on the same scale, with other errors and spread."""
        return Location(self.scale, errors, varying_spread)

    def fixed(self) -> tuple[list[int], list[int]]:
        # A spline density has its own location and spread.
        flexible = [0] if self.errors.size else []
        return flexible + [1] * self.varying_spread, flexible

    def log_sd(self, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return shape[0] + _REACH * np.tanh(eta[1] / _REACH) if self.varying_spread else shape[0]

    def standardise(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the standardised error, one over the sd, and the log Jacobian from `y` to that error."""
        transformed, log_jacobian = self.scale.forward(y)
        log_sd = self.log_sd(eta, shape)
        precision = np.exp(-log_sd)
        return (transformed - eta[0]) * precision, precision, log_jacobian - log_sd

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        error, _, log_jacobian = self.standardise(y, eta, shape)
        return self.errors.log_density(error, shape[1:]) + log_jacobian

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        return self.summed_scores(y, eta, shape, None)

    def summed_scores(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray | None
    ) -> Scores:
        error, precision, log_jacobian = self.standardise(y, eta, shape)
        density, slope, in_weights = self.errors.scores(error, shape[1:], weights)
        in_mean, in_log_sd = slope * -precision, -1 - slope * error
        in_eta = in_mean[None]
        if self.varying_spread:
            in_eta = np.array([in_mean, in_log_sd * (1 - np.tanh(eta[1] / _REACH) ** 2)])
        first = in_log_sd if weights is None else in_log_sd @ weights
        return Scores(density + log_jacobian, in_eta, np.concatenate([first[None], in_weights]))

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        error, precision, _ = self.standardise(y, eta, shape)
        slope = self.errors.slope(error, shape[1:])
        bend, mixed, in_weights = self.errors.curvatures(error, shape[1:])
        twist = -(bend * error + slope)
        # Rows are the mean and the log sd; columns are those two, then the error's weights.
        second = weights * np.array(
            [
                np.vstack([-bend * precision**2, twist * precision, mixed * precision]),
                np.vstack([twist * precision, twist * error, mixed * error]),
            ]
        )
        in_shape = np.empty((len(shape), len(shape)))
        in_shape[0] = in_shape[:, 0] = second[1, 1:].sum(axis=1)
        in_shape[1:, 1:] = -weights.sum() * in_weights
        if not self.varying_spread:
            return Information(second[:1, :1], second[:1, 1:], in_shape)
        level = np.tanh(eta[1] / _REACH)
        second[1] *= 1 - level**2
        in_eta = second[:, :2] * np.array([np.ones(len(y)), 1 - level**2])
        in_eta[1, 1] -= weights * (slope * error + 1) * 2 * level * (1 - level**2) / _REACH
        return Information(in_eta, second[:, 1:], in_shape)

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        error = self.errors.quantile(normal, shape[1:])
        return self.scale.backward(eta[0] + np.exp(self.log_sd(eta, shape)) * error)

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(self.predictors)), np.r_[0.0, self.errors.start()]

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        transformed, log_jacobian = self.scale.forward(y)
        steps = jumps(len(y), size, rng)
        # Under a square, a value far out in one tail has a twin in the other, which only a mirror reaches.
        log_stretch = np.where(rng.random(len(y)) < 0.12, 0.3 * rng.standard_normal(len(y)), 0)
        moved = self.scale.backward(
            np.where(log_stretch, -transformed * np.exp(log_stretch), transformed + steps)
        )
        hastings = log_stretch + log_jacobian - self.scale.forward(moved)[1]
        if self.scale.is_linear:
            return moved, hastings
        # A child that is linear in y pins a large value far more tightly than a step in its logarithm.
        is_additive = rng.random(len(y)) < 0.4
        return np.where(is_additive, y + self._typical_step * steps, moved), np.where(
            is_additive, 0, hastings
        )

    @cached_property
    def _typical_step(self) -> float:
        return float(np.ptp(self.scale.backward(np.array([0.0, 1.0]))))
