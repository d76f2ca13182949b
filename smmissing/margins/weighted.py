"""Margins under ipw and dr: further estimating equations, stacked below the regression's own."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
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


@dataclass(eq=False)
class _Cases:
    """The coefficients are solved already, so all that depends on them is computed once."""

    target: _WithMargins
    cases: Cases
    rows: np.ndarray
    values: Mapping[str, np.ndarray]
    #: The last weights, and the quantities and the Jacobian that they gave.
    _found: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @property
    def valid(self) -> np.ndarray | None:
        return self.cases.valid

    def at(self, theta: np.ndarray) -> _Terms:
        return _Terms(self, self.regression, theta[len(self.target.regression.theta) :])

    @cached_property
    def regression(self) -> Terms:
        return self.cases.at(self.target.regression.theta)

    def parts(self) -> Iterator[WeightedRows]:
        """The valid cases, a few at a time. In place of weights they have their positions, from one."""
        positions = np.arange(1, len(self.rows) + 1)
        marks = positions if self.valid is None else positions * self.valid
        return self.target.request.chunks([WeightedRows(self.rows, self.values, marks)])

    def evaluate(self, part: WeightedRows, reduce: Reduce | None) -> tuple[np.ndarray, np.ndarray]:
        return self.target.request.evaluate(part.rows, part.values, self.target.regression.params, reduce)

    def found(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the quantities in their units, and the Jacobian under any `weights` that are given."""
        if self._found is None or not (weights is None or np.array_equal(weights, self._found[0])):
            weights = np.zeros(len(self.rows)) if weights is None else weights
            self._found = weights, *self._compute(weights)
        return self._found[1:]

    def _compute(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        target, p, count = self.target, len(self.target.regression.theta), len(self.target.unit)
        values, jacobian = np.zeros((count, len(self.rows))), np.zeros((p + count, p + count))
        jacobian[:p, :p] = self.regression.jacobian(weights)
        for part in self.parts():
            at = slice(None) if len(part.rows) == len(self.rows) else part.weights - 1
            values[:, at], gradient = self.evaluate(part, summing(weights[at]))
            jacobian[p:, :p] += gradient @ target.regression.transform / target.unit[:, None]
            jacobian[p:, p:] -= weights[at].sum() * np.eye(count)
        target.request.require_finite(values.sum(axis=1))
        values /= target.unit[:, None]
        return values, jacobian


@dataclass(frozen=True, eq=False)
class _Terms:
    cases: _Cases
    regression: Terms
    means: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        own, values = self.regression.scores.T, self.cases.found()[0]
        scores = np.empty((len(own) + len(values), values.shape[1]))
        scores[: len(own)] = own
        np.subtract(values, self.means[:, None], out=scores[len(own) :])
        if self.cases.valid is not None:
            scores[:, ~self.cases.valid] = 0.0
        return scores.T

    def total(self, weights: np.ndarray) -> np.ndarray:
        (values, jacobian), p = self.cases.found(weights), len(self.cases.target.regression.theta)
        return np.r_[np.zeros(p), values @ weights + jacobian[p:, p:] @ self.means]

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return self.cases.found(weights)[1]

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        """The regression's alone, so that asking for more margins changes none of them."""
        p = len(self.cases.target.regression.theta)
        return self.regression.leverage(inverse[:p, :p])

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        target, p, count = self.cases.target, len(self.cases.target.regression.theta), int(groups.max()) + 1
        shares = empty_shares(count, p + len(self.means))
        shares[:, :p, :p] = self.regression.shares(weights, groups)
        for part in self.cases.parts():
            own = weights[part.weights - 1]
            present, codes = np.unique(groups[part.weights - 1], return_inverse=True)
            gradient = self.cases.evaluate(part, _summing_by(codes, own))[1].transpose(2, 0, 1)
            shares[present, p:, :p] += gradient @ target.regression.transform / target.unit[:, None]
            shares[present, p:, p:] -= np.bincount(codes, own)[:, None, None] * np.eye(len(self.means))
        return shares


def _summing_by(groups: np.ndarray, weights: np.ndarray) -> Reduce:
    return lambda columns, factor: cluster_sums((columns * (factor * weights)).T, groups).T
