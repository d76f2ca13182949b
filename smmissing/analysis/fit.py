"""What fitting an analysis to data without gaps gives: estimates, and the equations that they solve."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, cast

import numpy as np

from smmissing.data.expression import Values
from smmissing.data.sampling import Sampling
from smmissing.errors import IdentificationError
from smmissing.numerics.lazy import scaled_rows
from smmissing.numerics.sandwich import Block, empty_shares, invert
from smmissing.numerics.scaling import gram
from smmissing.results.records import Description, DfRule, Extra

#: The scores of some rows, with other values for their variables.
RowScores = Callable[[np.ndarray, Values], np.ndarray]


class Fit(ABC):
    """An analysis fitted to rows with no missing value. This is all that cc and mi need."""

    @property
    @abstractmethod
    def params(self) -> np.ndarray:
        """The estimates, in the order of the analysis's names."""

    @abstractmethod
    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        """Return the covariance of `params`. `sampling` is the design of the fitted rows."""

    @property
    def extras(self) -> Mapping[str, Extra]:
        """Further estimates, as plain data, for the model's `Details` to show."""
        return {}

    @property
    def df(self) -> DfRule | None:
        """Degrees of freedom that differ by contrast, if the fit has such a rule."""
        return None

    def describe(self, description: Description) -> Description:
        """Add what the summary should say about this fit."""
        return description


class Terms(Protocol):
    """Estimating functions of some cases, at one value of the parameters."""

    @property
    def scores(self) -> np.ndarray:
        """One row per case and one column per equation."""

    def total(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of `scores`."""

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        """The derivative of `total`."""

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        """The trace of `inverse` times each case's own Jacobian."""

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Each cluster's part of `jacobian`."""


class Cases(Protocol):
    """Rows with a value for every variable. Those that are not `valid` have zero terms."""

    @property
    def valid(self) -> np.ndarray | None: ...

    def at(self, theta: np.ndarray) -> Terms: ...


class Leverage:
    """Adds up each row's or each cluster's leverage for HC3. With no `inverse` Jacobian it does nothing."""

    def __init__(self, inverse: np.ndarray | None, sampling: Sampling) -> None:
        self.inverse, self.groups = inverse, sampling.groups
        self.values: np.ndarray | None = None
        if inverse is not None:
            count = sampling.n_units
            self.values = np.zeros(count) if self.groups is None else empty_shares(count, len(inverse))

    def add(self, terms: Terms, rows: np.ndarray, weights: np.ndarray) -> None:
        """Count `terms`, whose cases are `rows` repeated; `weights` has shape (repeats, rows)."""
        if self.inverse is None or self.values is None:
            return
        if self.groups is None:
            self.values[rows] += (weights * terms.leverage(self.inverse).reshape(weights.shape)).sum(axis=0)
        else:
            present, codes = np.unique(self.groups[rows], return_inverse=True)
            self.values[present] -= terms.shares(weights.ravel(), np.tile(codes, len(weights)))


class SolvedEquations(Fit):
    """A fit that solves a sum of row scores. Weighting, augmentation and calibration work on those.

    Attributes
    ----------
    theta : ndarray
        The solution, in well-scaled working parameters. The estimates are ``transform @ theta``.
    fitted : Cases
        The rows that were fitted.
    weights : ndarray
        Their weights.
    """

    theta: np.ndarray
    transform: np.ndarray
    fitted: Cases
    weights: np.ndarray
    #: Whether a plain clustered sandwich is multiplied by G / (G - 1), as in Stata and statsmodels' GLM.
    has_cluster_factor: ClassVar[bool] = True
    #: Whether a row's score reads the few other rows of its level, as it does with absorbed effects.
    reads_other_rows: bool = False

    @property
    def params(self) -> np.ndarray:
        return self.transform @ self.theta

    def cases(self, rows: np.ndarray, values: Values) -> Cases:
        """Return the analysis's `rows`, which may repeat, with `values` in place of those variables."""
        raise NotImplementedError

    def profiled(self, levels: Sequence[np.ndarray], to_influence: np.ndarray) -> RowScores | None:
        """Return rows' influences on some slopes, when each set of dummies in `levels` follows their values.

        `to_influence` turns scores into those influences. None if the model has no such form.
        """
        return None

    @property
    def spread(self) -> np.ndarray:
        """The rough covariance of the summed equations, by which a solution is judged."""
        return gram(self.fitted.at(self.theta).scores, self.weights**2)

    def model_covariance(self) -> np.ndarray:
        """Return the covariance of `theta` if the model is true: the inverse of the information."""
        return -invert(self.fitted.at(self.theta).jacobian(self.weights))

    def equations(self, sampling: Sampling, with_leverage: bool) -> tuple[Block, np.ndarray | None]:
        """Return the weighted scores with their Jacobian, and if asked each unit's leverage."""
        terms = self.fitted.at(self.theta)
        jacobian = terms.jacobian(self.weights)
        leverage = Leverage(invert(jacobian) if with_leverage else None, sampling)
        leverage.add(terms, np.arange(sampling.size), self.weights[None])
        return Block("fit", scaled_rows(terms.scores, self.weights), {"fit": jacobian}), leverage.values

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        """With weights or clusters even "nonrobust" is a sandwich, since the model does not describe them."""
        require_spare_rows(len(self.theta), sampling.size)
        if cov_type == "nonrobust" and sampling.is_simple:
            return self.reported(self.model_covariance())
        block, leverage = self.equations(sampling, cov_type in ("HC2", "HC3"))
        cov = sampling.covariance(
            [block], leverage=leverage, root=cov_type == "HC2", cluster_factor=self.has_cluster_factor
        )
        if sampling.has_own_variance:
            return self.reported(cov)
        if leverage is None and sampling.groups is not None and self.has_cluster_factor:
            cov *= (sampling.size - 1) / (sampling.size - self.n_parameters(sampling))
        elif cov_type == "HC1":
            cov *= sampling.n_units / (sampling.n_units - self.n_parameters(sampling))
        return self.reported(cov)

    def n_parameters(self, sampling: Sampling) -> int:
        """Return the K of the small-sample factors, which may count parameters that are not reported."""
        return len(self.theta)

    def reported(self, cov: np.ndarray) -> np.ndarray:
        """Carry a covariance of `theta` over to `params`."""
        cov = self.transform @ cov @ self.transform.T
        return (cov + cov.T) / 2


@dataclass(frozen=True, eq=False)
class _Members:
    """Cases whose scores are zero outside a subpopulation."""

    cases: Cases
    is_member: np.ndarray
    theta: np.ndarray | None = None

    @property
    def valid(self) -> np.ndarray | None:
        return self.cases.valid

    def at(self, theta: np.ndarray) -> _Members:
        return replace(self, theta=theta)

    @property
    def scores(self) -> np.ndarray:
        assert self.theta is not None
        return np.where(self.is_member[:, None], self.cases.at(self.theta).scores, 0.0)


class SubpopulationEquations(SolvedEquations):
    """The scores of a fit to some rows, on any rows: `members` marks those of them that count."""

    def __init__(self, inner: SolvedEquations, members: Callable[[np.ndarray, Values], np.ndarray]) -> None:
        self._inner, self._members = inner, members
        self.theta, self.transform, self.fitted, self.weights = (
            inner.theta,
            inner.transform,
            inner.fitted,
            inner.weights,
        )

    def cases(self, rows: np.ndarray, values: Values) -> Cases:
        return cast("Cases", _Members(self._inner.cases(rows, values), self._members(rows, values)))


def require_spare_rows(n_params: int, n_rows: int) -> None:
    if n_rows <= n_params:
        raise IdentificationError(
            f"The model has {n_params} coefficients but only {n_rows} usable rows, which leaves nothing to "
            "estimate their errors from. Use fewer terms."
        )
