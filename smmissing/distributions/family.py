"""Generalised linear models as conditional distributions."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, xlogy

from smmissing.distributions.base import Information, Law, Scores, count_walk, jumps
from smmissing.distributions.location import Location
from smmissing.distributions.scales import Scale
from smmissing.numerics.families import Family, resolve_family


class FamilyLaw(Law):
    """A family with its link. The shape is the log of its dispersion or estimated alpha, if it has one.

    Parameters
    ----------
    family : Family
    observed : ndarray
        The outcome's observed values. They fix the unit of the predictor under a link that has units.
    """

    def __init__(self, family: Family, observed: np.ndarray) -> None:
        self.family, self.name = family, f"{family.name.replace('_', ' ')}, {family.link.name} link"
        self.shape_names = ("log dispersion",) * family.has_dispersion + (
            "log alpha",
        ) * family.estimates_alpha
        self._spread = float(observed.std())
        if family.name == "binomial":
            self.support = np.array([0.0, 1.0])
        else:
            self.is_count, size = family.discrete, float(np.abs(observed).mean())
            if family.link.name != "log":
                self.unit = size / abs(float(family.link.derivative(family.link.apply(size))))

    def at(self, eta: np.ndarray, shape: np.ndarray) -> tuple[Family, np.ndarray, float]:
        """Return the family, the linear predictor in the family's own units, and the dispersion."""
        family = (
            self.family.with_alpha(np.exp(np.clip(shape[0], -25, 25)))
            if self.family.estimates_alpha
            else self.family
        )
        return (
            family,
            eta[0] if self.unit == 1 else self.unit * eta[0],
            np.exp(shape[0]) if family.has_dispersion else 1.0,
        )

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        family, linear, dispersion = self.at(eta, shape)
        return family.log_density(y, linear, dispersion)

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        family, linear, dispersion = self.at(eta, shape)
        in_shape = (
            family.dispersion_score(y, linear, dispersion)[None] if len(shape) else np.empty((0, len(y)))
        )
        log_density, in_eta, curvature = family.expansion(y, linear, dispersion)
        if self.unit != 1 or dispersion != 1:
            in_eta, curvature = in_eta * (self.unit / dispersion), curvature * (self.unit**2 / dispersion)
        return Scores(log_density, in_eta[None], in_shape, curvature)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        family, linear, dispersion = self.at(eta, shape)
        in_eta = (weights * family.curvature(y, linear) * (self.unit**2 / dispersion))[None, None]
        if not len(shape):
            return Information(in_eta, np.empty((1, 0, len(y))), np.empty((0, 0)))
        cross = weights * family.dispersion_cross(y, linear, dispersion) * self.unit
        in_shape = weights @ family.dispersion_curvature(y, linear, dispersion)
        return Information(in_eta, cross[None, None], np.array([[in_shape]]))

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        family, linear, dispersion = self.at(eta, shape)
        return family.quantile(np.clip(ndtr(normal), 1e-300, 1 - 1e-16), linear, dispersion)

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.average(np.abs(y), weights=weights)
        mean = np.clip(mean, 1e-3, 1 - 1e-3) if self.support is not None else mean
        shape = (
            np.log([self._spread**2 / self.family.variance(mean)]) if self.family.has_dispersion else [-1.0]
        )
        return np.array([self.family.link.apply(mean) / self.unit]), np.array(shape[: len(self.shape_names)])

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        if self.support is not None:
            return self.support.sum() - y, 0.0
        if self.is_count:
            return count_walk(y, 0.0, self._spread, size, rng)
        return y + jumps(len(y), size * self._spread, rng), 0.0


class Logistic(FamilyLaw):
    """Logistic regression for the greater of a variable's two `values`."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(resolve_family("binomial"), values)
        self.name, self.support = "logistic", values
        self._values = values

    def _events(self, y: np.ndarray) -> np.ndarray:
        return (y == self._values[1]).astype(float)

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return super().log_density(self._events(y), eta, shape)

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        return super().scores(self._events(y), eta, shape)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        return super().information(self._events(y), eta, shape, weights)

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._values[super().quantile(normal, eta, shape).astype(np.intp)]

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().start(self._events(y), weights)

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        return self._values[(y != self._values[1]).astype(np.intp)], 0.0


class QuasiLaw(FamilyLaw):
    """Nelder and Pregibon's extended quasi-likelihood: a discrete family's deviance over a free dispersion.

    It weighs imputed covariates rightly when the outcome is a proportion, an amount, or less variable than
    its family. It is no density, so the outcome itself is never drawn from it.
    """

    def __init__(self, family: Family, observed: np.ndarray) -> None:
        if family.name == "negative_binomial":
            family = type(resolve_family("poisson"))(family.link)
        super().__init__(family, observed)
        self.name, self.shape_names, self.support = f"quasi-{self.name}", ("log dispersion",), None

    def _half_deviance(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        saturated = xlogy(y, y) + (xlogy(1 - y, 1 - y) if self.family.name == "binomial" else -y)
        return (saturated - self.family.kernel(y, self.unit * eta[0])) * np.exp(-shape[0])

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return -self._half_deviance(y, eta, shape) - shape[0] / 2

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        half = self._half_deviance(y, eta, shape)
        in_eta = self.family.score(y, self.unit * eta) * self.unit * np.exp(-shape[0])
        return Scores(-half - shape[0] / 2, in_eta, half[None] - 0.5)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        score, curvature = self.family.derivatives(y, self.unit * eta)
        scaled = weights * self.unit * np.exp(-shape[0])
        in_shape = np.array([[weights @ self._half_deviance(y, eta, shape)]])
        return Information((curvature * scaled * self.unit)[None], (score * scaled)[None], in_shape)

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        variance = self.family.variance(np.average(y, weights=weights))
        return super().start(y, weights)[0], np.log([self._spread**2 / variance])


def law_of_family(family: Family, observed: np.ndarray, *, centred: bool, adaptive: bool) -> Law:
    """Return the distribution of an outcome.

    With `adaptive`, the outcome's values may overrule its family, but never its link. `centred` says that
    the design has an intercept, which can absorb the outcome's mean.
    """
    if family.linear:
        return Location(Scale(centre=float(observed.mean()) * centred, spread=float(observed.std())))
    if adaptive and family.discrete and (observed % 1 != 0).any():
        return QuasiLaw(family, observed)
    if adaptive and family.name == "negative_binomial":
        family = type(resolve_family("negative_binomial"))(family.link)
    return FamilyLaw(family, observed)
