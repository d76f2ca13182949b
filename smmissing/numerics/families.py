"""Outcome distributions, as cheap kernels in the linear predictor ``eta``.

A family is written once, in ``t``: its mean on its own natural scale (identity, log or logit).
The chain rule carries that to any link, and costs nothing when the link is the natural one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from smmissing.numerics.links import Link


@dataclass(frozen=True)
class Family(ABC):
    """A distribution with a link. All methods broadcast over their array arguments.

    ``score``, ``curvature`` and ``fisher`` are at unit dispersion: divide by the dispersion.
    The ``dispersion_*`` derivatives are in the log of the dispersion, or of ``alpha`` for the
    negative binomial. :mod:`smmissing.numerics.distributions` has the families.
    """

    link: Link

    name: ClassVar[str]
    natural: ClassVar[Link]
    support: ClassVar[str]
    has_dispersion: ClassVar[bool] = False
    discrete: ClassVar[bool] = False

    @property
    def estimates_alpha(self) -> bool:
        """Whether this is a negative binomial whose ``alpha`` is to be estimated."""
        return False

    @property
    def linear(self) -> bool:
        """Whether this is the normal linear model."""
        return self.name == "gaussian" and self.link.name == "identity"

    @property
    def always_valid(self) -> bool:
        """Whether every value of ``eta`` gives a possible mean."""
        if self.natural.name == "logit":
            return self.link.name in ("logit", "probit", "cloglog", "loglog", "cauchy")
        return self.link.name in (self.natural.name, "log")

    def with_alpha(self, alpha: float) -> Family:
        """The negative binomial with another ``alpha``."""
        raise TypeError(f"The {self.name} family has no alpha.")

    def mean(self, eta: Any) -> Any:
        """The outcome's mean."""
        return self.link.mean(eta)

    @property
    def statistics(self) -> dict[str, float | str]:
        """What a summary says of the family's own parameters."""
        return {}

    @abstractmethod
    def variance(self, mu: Any) -> Any:
        """The outcome's variance at unit dispersion."""

    @abstractmethod
    def outside(self, y: Any) -> Any:
        """Mark the values that the outcome cannot take (``support`` says which); never NaN."""

    @abstractmethod
    def shifted_mean(self, mu: Any, shift: Any) -> Any:
        """The mean after adding ``shift`` to the canonical parameter; NaN if no such law exists.

        That multiplies the density by ``exp(shift * y / dispersion)``.
        """

    def kernel(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        """The log density without the terms free of ``eta``; ``-inf`` where the mean is invalid."""
        if self.link.name == self.natural.name:
            value = self._kernel(y, eta)
        else:
            with np.errstate(all="ignore"):
                value = self._kernel(y, self._natural(eta))
            value = np.where(np.isnan(value), -np.inf, value)
        return value / dispersion if self.has_dispersion else value

    def log_density(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        """The log density, with all constants."""
        return self.kernel(y, eta, dispersion) + self.constant(y, dispersion)

    @abstractmethod
    def constant(self, y: Any, dispersion: Any = 1.0) -> Any:
        """The terms of the log density that are free of ``eta``."""

    def derivatives(self, y: Any, eta: Any) -> tuple[Any, Any]:
        """``score`` and ``curvature`` together, for less than the cost of both."""
        if self.link.name == self.natural.name:
            return self._derivatives(y, eta)
        with np.errstate(all="ignore"):
            t = self._natural(eta)
            score, curvature = self._derivatives(y, t)
            first, second = self._slopes(eta, t)
            return score * first, curvature * first * first - score * second

    def expansion(self, y: Any, eta: Any, dispersion: Any = 1.0) -> tuple[Any, Any, Any]:
        """``log_density``, ``score`` and ``curvature`` together."""
        return self.log_density(y, eta, dispersion), *self.derivatives(y, eta)

    def score(self, y: Any, eta: Any) -> Any:
        """The log density's derivative in ``eta``."""
        return self.derivatives(y, eta)[0]

    def curvature(self, y: Any, eta: Any) -> Any:
        """Minus the log density's second derivative in ``eta``."""
        return self.derivatives(y, eta)[1]

    def fisher(self, eta: Any) -> Any:
        """The expected curvature."""
        # The curvature is linear in y.
        return self.curvature(self.mean(eta), eta)

    def quantile(self, u: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        """The outcome at cumulative probability ``u``."""
        return self._quantile(u, self.mean(eta), dispersion)

    def dispersion_score(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        """The log density's derivative in the log dispersion."""
        return -self.kernel(y, eta, dispersion) - 0.5

    def dispersion_curvature(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        """Minus the log density's second derivative in the log dispersion."""
        return -self.kernel(y, eta, dispersion)

    def dispersion_cross(self, y: Any, eta: Any, dispersion: Any = 1.0) -> Any:
        """Minus the log density's mixed derivative in ``eta`` and the log dispersion."""
        return self.score(y, eta) / dispersion

    @abstractmethod
    def _kernel(self, y: Any, t: Any) -> Any: ...

    @abstractmethod
    def _derivatives(self, y: Any, t: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def _quantile(self, u: Any, mu: Any, dispersion: Any) -> Any: ...

    def _natural(self, eta: Any) -> Any:
        if self.link.log_odds and self.natural.name == "logit":
            return self.link.log_odds(eta)
        return self.natural.apply(self.link.mean(eta))

    def _slopes(self, eta: Any, t: Any) -> tuple[Any, Any]:
        if self.link.log_odds_slopes and self.natural.name == "logit":
            return self.link.log_odds_slopes(eta)
        spread = self.natural.derivative(t)
        first = self.link.derivative(eta) / spread
        return first, (
            self.link.second_derivative(eta) - self.natural.second_derivative(t) * first**2
        ) / spread


def resolve_family(family: Any) -> Family:
    """The record for a family's name, a statsmodels family, or a record."""
    from smmissing.numerics import distributions

    return family if isinstance(family, Family) else distributions.lookup(family)
