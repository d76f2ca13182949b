"""The equations that a weighted analysis solves: their protocol, and a GLM's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from smmissing.analysis.regression import Problem
from smmissing.methods.common import fit_complete_rows
from smmissing.numerics.families import Family
from smmissing.numerics.sandwich import cluster_grams, empty_shares
from smmissing.numerics.scaling import Whitening, gram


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


class Target(Protocol):
    """Estimating equations, solved with some weights on the complete rows.

    The reported parameters are ``transform @ theta``.
    """

    @property
    def theta(self) -> np.ndarray: ...

    @property
    def transform(self) -> np.ndarray: ...

    @property
    def spread(self) -> np.ndarray:
        """The rough covariance of the summed equations, by which a solution is judged."""

    @property
    def complete(self) -> Cases: ...

    def cases(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> Cases:
        """The given positions, which may repeat, with `values` in place of those variables."""


class Leverage:
    """Adds up each row's or each cluster's leverage for HC3. With no `inverse` Jacobian it does nothing."""

    def __init__(self, inverse: np.ndarray | None, groups: np.ndarray | None, size: int) -> None:
        self.inverse, self.groups = inverse, groups
        self.values: np.ndarray | None = None
        if inverse is not None:
            self.values = np.zeros(size) if groups is None else empty_shares(groups.max() + 1, len(inverse))

    def add(self, terms: Terms, rows: np.ndarray, weights: np.ndarray) -> None:
        """Count `terms`, whose cases are `rows` repeated; `weights` has shape (repeats, rows)."""
        if self.inverse is None or self.values is None:
            return
        if self.groups is None:
            self.values[rows] += (weights * terms.leverage(self.inverse).reshape(weights.shape)).sum(axis=0)
        else:
            present, codes = np.unique(self.groups[rows], return_inverse=True)
            self.values[present] += terms.shares(weights.ravel(), np.tile(codes, len(weights)))


@dataclass(frozen=True, eq=False)
class GLMTerms:
    Z: np.ndarray
    score: np.ndarray
    curvature: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return self.Z * self.score[:, None]

    def total(self, weights: np.ndarray) -> np.ndarray:
        return (weights * self.score) @ self.Z

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return -gram(self.Z, weights * self.curvature)

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        return -self.curvature * np.einsum("ji,ji->i", inverse @ self.Z.T, self.Z.T)

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return cluster_grams(self.Z, -weights * self.curvature, groups)


@dataclass(frozen=True, eq=False)
class GLMCases:
    family: Family
    Z: np.ndarray
    y: np.ndarray
    offset: np.ndarray | None
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> GLMTerms:
        eta = self.Z @ theta if self.offset is None else self.Z @ theta + self.offset
        score, curvature = self.family.derivatives(self.y, eta)
        if self.valid is not None:
            score, curvature = np.where(self.valid, score, 0.0), np.where(self.valid, curvature, 0.0)
        return GLMTerms(self.Z, score, curvature)


@dataclass(frozen=True, eq=False)
class GLMTarget:
    """A GLM's score in whitened coefficients."""

    problem: Problem
    whitening: Whitening
    theta: np.ndarray
    complete: GLMCases
    weights: np.ndarray

    @classmethod
    def solve(cls, problem: Problem, weights: np.ndarray) -> GLMTarget:
        """Fit the complete rows; `weights` has a value for every row."""
        fit = fit_complete_rows(problem, weights)
        offset = None if problem.offset is None else problem.offset[problem.complete]
        return cls(problem, fit.whitening, fit.gamma, GLMCases(fit.family, fit.Z, fit.y, offset), weights)

    @property
    def transform(self) -> np.ndarray:
        return self.whitening.transform

    @property
    def spread(self) -> np.ndarray:
        terms = self.complete.at(self.theta)
        # The floor is for an exact fit, whose scores are rounding error.
        squares = terms.score**2 + (1e-7 * terms.curvature) ** 2 * (self.theta[1:] @ self.theta[1:])
        return gram(terms.Z, self.weights[self.problem.complete] ** 2 * squares)

    def cases(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> GLMCases:
        problem = self.problem
        Z, y = self.whitening.apply(problem.design.matrix(rows, values)), problem.outcome.values(rows, values)
        offset = None if problem.offset is None else problem.offset[rows]
        valid = np.isfinite(Z[:, -1] + y)
        if not self.complete.family.always_valid:
            # Under a link such as the inverse, the mean is infinite at some far value of a covariate.
            low, high = self._plausible
            means = self._natural_means(Z, offset)
            valid &= (means >= low) & (means <= high)
        if valid.all():
            return replace(self.complete, Z=Z, y=y, offset=offset)
        Z[~valid] = 0.0
        return replace(self.complete, Z=Z, y=np.where(valid, y, 1.0), offset=offset, valid=valid)

    def _natural_means(self, Z: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
        family = self.complete.family
        with np.errstate(all="ignore"):
            return family.natural.apply(family.mean(Z @ self.theta + (0.0 if offset is None else offset)))

    @cached_property
    def _plausible(self) -> tuple[float, float]:
        """The complete rows' range of fitted means on the family's natural scale, a little widened."""
        means = self._natural_means(self.complete.Z, self.complete.offset)
        margin = max(np.ptp(means) / 8, 1e-9 * np.abs(means).max())
        return means.min() - margin, means.max() + margin
