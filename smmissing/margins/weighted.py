"""Margins under ipw and dr: further estimating equations, stacked below the regression's own."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from smmissing.analysis.fit import Cases, SolvedEquations, Terms
from smmissing.errors import silenced
from smmissing.margins.rows import Reduce, Request, WeightedRows, average, summing
from smmissing.methods.weighted import stack
from smmissing.numerics.sandwich import cluster_sums, empty_shares
from smmissing.results.weighted import WeightedResults
from smmissing.weighting.weigh import weigh


def stack_margins(result: WeightedResults, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and then the margins, with their stacked sandwich.

    A result is too small to hold the scores of its nuisance models, so these are fitted again.
    """
    assert result.analysis is not None
    source = copy.copy(result.analysis.source)
    source.namespace = source.namespace.frozen()
    with silenced():
        weights = weigh(replace(result.analysis, source=source), result.options)
        regression = weights.solve()
        if result.method == "dr":
            regression.theta = np.linalg.solve(regression.transform, result.estimates.params)
        rows = np.flatnonzero(weights.analysis.complete)
        found = stack(weights, _WithMargins(regression, request, rows), result.options)
    return found.params, found.cov


class _WithMargins(SolvedEquations):
    """The regression's score, and then each row's quantities less their means, in multiples of `unit`."""

    def __init__(self, regression: SolvedEquations, request: Request, rows: np.ndarray) -> None:
        cases, sizes = WeightedRows(rows, {}, regression.weights), []
        value, *_ = average(
            request, [cases], regression.params, lambda _, values: sizes.append(np.abs(values).mean(axis=1))
        )
        self.unit = np.mean(sizes, axis=0)
        self.unit[self.unit == 0] = 1.0
        self.regression, self.request, self.weights = regression, request, regression.weights
        self.theta = np.r_[regression.theta, value / self.unit]
        self.transform = block_diag(regression.transform, np.diag(self.unit))
        self.fitted = _Cases(self, regression.fitted, rows, {})

    @property
    def spread(self) -> np.ndarray:
        return block_diag(self.regression.spread, self.weights @ self.weights * np.eye(len(self.unit)))

    def cases(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> _Cases:
        return _Cases(self, self.regression.cases(rows, values), rows, values)


@dataclass(frozen=True, eq=False)
class _Cases:
    target: _WithMargins
    regression: Cases
    rows: np.ndarray
    values: Mapping[str, np.ndarray]

    @property
    def valid(self) -> np.ndarray | None:
        return self.regression.valid

    def at(self, theta: np.ndarray) -> _Terms:
        p = len(self.target.regression.theta)
        return _Terms(self, self.regression.at(theta[:p]), theta[:p], theta[p:])


@dataclass(frozen=True, eq=False)
class _Terms:
    cases: _Cases
    regression: Terms
    gamma: np.ndarray
    means: np.ndarray
    #: Each part's quantities, where `jacobian` has found them already.
    _values: dict[int, np.ndarray] = field(default_factory=dict)

    @cached_property
    def _parts(self) -> list[WeightedRows]:
        """The valid cases, a few at a time. In place of weights they have their positions, from one."""
        cases, positions = self.cases, np.arange(1, len(self.cases.rows) + 1)
        whole = WeightedRows(
            cases.rows, cases.values, positions if cases.valid is None else positions * cases.valid
        )
        return list(cases.target.request.chunks([whole]))

    def _evaluate(self, part: WeightedRows, reduce: Reduce | None = None) -> tuple[np.ndarray, np.ndarray]:
        target = self.cases.target
        return target.request.evaluate(
            part.rows, part.values, target.regression.transform @ self.gamma, reduce
        )

    @cached_property
    def _own(self) -> np.ndarray:
        target = self.cases.target
        own = np.zeros((len(self.means), len(self.cases.rows)))
        for number, part in enumerate(self._parts):
            values = self._values.pop(number) if number in self._values else self._evaluate(part)[0]
            own[:, part.weights - 1] = values / target.unit[:, None] - self.means[:, None]
        target.request.require_finite(own)
        return own

    @property
    def scores(self) -> np.ndarray:
        return np.vstack([self.regression.scores.T, self._own]).T

    def total(self, weights: np.ndarray) -> np.ndarray:
        return np.r_[self.regression.total(weights), self._own @ weights]

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        target, p = self.cases.target, len(self.gamma)
        jacobian = block_diag(self.regression.jacobian(weights), np.zeros((len(self.means),) * 2))
        for number, part in enumerate(self._parts):
            own = weights[part.weights - 1]
            self._values[number], gradient = self._evaluate(part, summing(own))
            jacobian[p:, :p] += gradient @ target.regression.transform / target.unit[:, None]
            jacobian[p:, p:] -= own.sum() * np.eye(len(self.means))
        return jacobian

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        """The regression's alone, so that asking for more margins changes none of them."""
        return self.regression.leverage(inverse[: len(self.gamma), : len(self.gamma)])

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        target, p, count = self.cases.target, len(self.gamma), int(groups.max()) + 1
        shares = empty_shares(count, p + len(self.means))
        shares[:, :p, :p] = self.regression.shares(weights, groups)
        for part in self._parts:
            own = weights[part.weights - 1]
            present, codes = np.unique(groups[part.weights - 1], return_inverse=True)
            gradient = self._evaluate(part, _summing_by(codes, own))[1].transpose(2, 0, 1)
            shares[present, p:, :p] += gradient @ target.regression.transform / target.unit[:, None]
            shares[present, p:, p:] -= np.bincount(codes, own)[:, None, None] * np.eye(len(self.means))
        return shares


def _summing_by(groups: np.ndarray, weights: np.ndarray) -> Reduce:
    return lambda columns, factor: cluster_sums((columns * (factor * weights)).T, groups).T
