"""The one criterion by which conditional models compete: a weighted log-likelihood, less a penalty."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smmissing.distributions.discrete import Discrete
from smmissing.distributions.location import Location
from smmissing.distributions.regression import Observations
from smmissing.joint.sequential import Factor


def penalty(count: float) -> float:
    """Return the log-likelihood that a parameter must earn in `count` rows.

    It is two thirds of Schwarz's (1978): a needless parameter costs time, but a missed one costs bias.
    """
    return float(np.log(max(count, 50)) / 3)


@dataclass(frozen=True, eq=False)
class Fitted:
    """A factor on all rows, with its fit to some of them."""

    factor: Factor
    cases: Observations
    params: np.ndarray
    converged: bool = True

    @cached_property
    def merit(self) -> float:
        fit = self.factor.regression.log_density(self.params, self.cases) @ self.cases.weights
        law = self.factor.law
        regression = self.factor.regression
        size = regression.free[: regression.n_coefficients].sum()
        # Far from zero a logarithm is nearly linear, and that tie goes to the variable's own scale.
        size += (
            max(law.scale.fitted_bounds, 0.1 * (not law.scale.is_linear)) if isinstance(law, Location) else 0
        )
        each = penalty(self.cases.weights.sum())
        # A parameter of shape has only Akaike's penalty, unless it could hide a covariate's far tail,
        # as the covariate's own cells would, or flexible errors in the outcome.
        is_strict = isinstance(law, Discrete if self.factor.family is None else Location)
        cost = each * size + (each if is_strict else 1) * regression.free[regression.n_coefficients :].sum()
        return float(fit - cost) if self.converged and np.isfinite(fit) else -np.inf

    def merit_beside(self, other: Fitted) -> float:
        """Return the merit on the measure of `other`: a cell's probability may be spread over its width."""
        law, cases = self.factor.law, other.off_point_masses.cases
        if not isinstance(law, Discrete) or isinstance(other.factor.law, Discrete):
            return self.merit
        return self.merit - law.cells.log_widths()[law.cells.locate(cases.y)] @ cases.weights

    def predictors(self) -> tuple[np.ndarray, np.ndarray]:
        return self.factor.regression.predictors(self.params, self.cases)

    @property
    def off_point_masses(self) -> Fitted:
        """The same fit, on the rows in the continuous part of the distribution."""
        if not (masses := self.factor.law.point_masses):
            return self
        cases = self.cases.take(np.flatnonzero(~np.isin(self.cases.y, masses)))
        return Fitted(self.factor, cases, self.params, self.converged)


def better(old: Fitted, new: Fitted) -> Fitted:
    return new if new.merit_beside(old) > old.merit_beside(new) else old
