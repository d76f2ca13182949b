"""Statistics that are given with their influence functions, as estimating equations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smmissing.analysis.fit import SolvedEquations
from smmissing.data.design import Rows
from smmissing.data.expression import Values


class Linearisation(NamedTuple):
    """Estimates whose error is about the weighted sum of ``influence(rows, values)`` over the fitted rows.

    `model_cov` is a covariance to prefer when rows are independent and count equally.
    """

    value: np.ndarray
    influence: Callable[[Rows, Values], np.ndarray]
    model_cov: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class _Deviations:
    """Each row's influence, less its share of the distance of `theta` from the estimates."""

    influence: np.ndarray
    value: np.ndarray
    share: float
    theta: np.ndarray
    valid = None

    def at(self, theta: np.ndarray) -> _Deviations:
        return _Deviations(self.influence, self.value, self.share, theta)

    @property
    def _shift(self) -> np.ndarray:
        return self.share * (self.theta - self.value)

    @property
    def scores(self) -> np.ndarray:
        return self.influence - self._shift if self._shift.any() else self.influence

    def total(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.influence - weights.sum() * self._shift

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return -self.share * weights.sum() * np.eye(len(self.value))

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        return np.full(len(self.influence), -self.share * np.diag(inverse).mean())

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return -self.share * np.bincount(groups, weights)[:, None, None] * np.eye(len(self.value))


class LinearisedFit(SolvedEquations):
    """Weighting gives these equations a stacked sandwich, and augmenting them gives a one-step estimate."""

    has_cluster_factor = False
    fitted: _Deviations

    def __init__(self, found: Linearisation, rows: Rows, values: Values, weights: np.ndarray) -> None:
        self._found, self.weights = found, weights
        self.theta, self.transform = found.value, np.eye(len(found.value))
        self.fitted = self.cases(rows, values)

    def cases(self, rows: Rows, values: Values) -> _Deviations:
        return _Deviations(
            self._found.influence(rows, values), self.theta, 1 / self.weights.sum(), self.theta
        )

    def model_covariance(self) -> np.ndarray:
        return self.spread if self._found.model_cov is None else self._found.model_cov
