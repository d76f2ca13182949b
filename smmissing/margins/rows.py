"""Each row's effects and margins with their gradients, and their weighted averages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from smmissing.data.counterfactual import Filled
from smmissing.data.design import Design
from smmissing.data.expression import Values
from smmissing.data.sampling import Sampling
from smmissing.errors import DataError
from smmissing.margins.quantities import Quantity
from smmissing.numerics.families import Family

_VALUES_AT_ONCE = 2**19
#: Sums a (columns, rows) array over its rows, each times a number.
Reduce = Callable[[np.ndarray, np.ndarray], np.ndarray]


class WeightedRows(NamedTuple):
    """Positions in the design, which may repeat, with values for their missing variables."""

    rows: np.ndarray
    values: Values
    weights: np.ndarray

    def take(self, at: Any) -> WeightedRows:
        return WeightedRows(
            self.rows[at], {name: column[at] for name, column in self.values.items()}, self.weights[at]
        )


@dataclass(frozen=True, eq=False)
class Request:
    """What to compute for each row. `log_mean` and `log_variable` make effects elasticities."""

    design: Design
    family: Family
    offset: np.ndarray | None
    quantities: Sequence[Quantity]
    log_mean: bool = False
    log_variable: bool = False

    def curve(self, eta: np.ndarray, order: int) -> np.ndarray:
        """Return the mean or its logarithm, or else the first or second derivative of that in `eta`."""
        link = self.family.link
        value = (link.mean, link.derivative, link.second_derivative)[order](eta)
        if self.log_mean or not (self.family.always_valid or link.name == "identity"):
            mean = link.mean(eta)
            value = np.where(mean > 0, value, np.nan)
            if self.log_mean and order == 0:
                return np.log(value)
            if self.log_mean:
                return value / mean - (order == 2) * (link.derivative(eta) / mean) ** 2
        return np.broadcast_to(value, eta.shape)

    def chunks(self, cases: Iterable[WeightedRows]) -> Iterator[WeightedRows]:
        """Split the cases that have a weight into parts that stay in the processor's cache."""
        size = max(_VALUES_AT_ONCE // (len(self.design.names) + len(self.quantities)), 256)
        for part in cases:
            kept = np.flatnonzero(part.weights)
            yield from (part.take(kept[first : first + size]) for first in range(0, len(kept), size))

    def evaluate(
        self, rows: np.ndarray, values: Values, beta: np.ndarray, reduce: Reduce | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each quantity in each row, and with `reduce` the sums of their gradients in `beta`.

        Without `reduce`, `beta` may hold many draws: the values then have shape (quantities, draws, rows).
        """
        filled = Filled(self.design, rows, values)
        offset = 0.0 if self.offset is None else self.offset[rows]
        pairs = []
        with np.errstate(all="ignore"):
            for at, quantities in groupby(self.quantities, lambda quantity: quantity.at):
                scenario = _Scenario(self, filled.setting(at), offset, beta, reduce)
                pairs += [scenario.compute(quantity) for quantity in quantities]
        return np.array([value for value, _ in pairs]), np.array([gradient for _, gradient in pairs])

    def require_finite(self, values: np.ndarray) -> None:
        for quantity, row in zip(self.quantities, values, strict=True):
            if not np.isfinite(row).all():
                raise DataError(
                    f"{quantity.name!r} is undefined in some rows: a term has no value or no slope there, "
                    "as a square root has none at zero, or the predicted mean is not positive. Leave the "
                    "variable out with variables=, compare chosen values with at=, or use the log link."
                )


class _Scenario:
    """Rows at one choice of ``at``."""

    def __init__(
        self, request: Request, filled: Filled, offset: Any, beta: np.ndarray, reduce: Reduce | None
    ) -> None:
        self.request, self.filled, self.beta, self.reduce = request, filled, beta, reduce
        self.X = filled.columns(request.design.terms)
        self.eta = beta @ self.X + offset
        self.slope, self.bend = request.curve(self.eta, 1), request.curve(self.eta, 2)
        self._reference: tuple[Any, Any] = None, None

    def compute(self, quantity: Quantity) -> tuple[np.ndarray, Any]:
        if not quantity.terms:
            return self.request.curve(self.eta, 0), self.reduce(self.X, self.slope) if self.reduce else 0.0
        columns = np.r_[tuple(term.columns for term in quantity.terms)]
        if quantity.settings is None:
            return self._slope(quantity, columns)
        low, high = quantity.settings
        if self._reference[0] is not low:
            self._reference = low, self._level(quantity, columns, low)
        (start, start_gradient), (end, end_gradient) = (
            self._reference[1],
            self._level(quantity, columns, high),
        )
        return end - start, end_gradient - start_gradient

    def _slope(self, quantity: Quantity, columns: np.ndarray) -> tuple[np.ndarray, Any]:
        name = quantity.variable
        change = self.filled.slopes(quantity.terms, name, quantity.smooth, quantity.spread)
        if self.request.log_variable:
            change *= self.filled.inputs[name]
        speed = self.beta[..., columns] @ change
        return self.slope * speed, self._gradient(self.bend * speed, columns, change, self.slope)

    def _level(self, quantity: Quantity, columns: np.ndarray, setting: Any) -> tuple[np.ndarray, Any]:
        change = self.filled.setting(*setting).columns(quantity.terms) - self.X[columns]
        eta = self.eta + self.beta[..., columns] @ change
        if self.reduce is None:
            return self.request.curve(eta, 0), 0.0
        slope = self.request.curve(eta, 1)
        return self.request.curve(eta, 0), self._gradient(slope, columns, change, slope)

    def _gradient(
        self, on_all: np.ndarray, columns: np.ndarray, change: np.ndarray, on_own: np.ndarray
    ) -> Any:
        if self.reduce is None:
            return 0.0
        gradient = self.reduce(self.X, on_all)
        gradient[columns] += self.reduce(change, on_own)
        return gradient


def summing(weights: np.ndarray) -> Reduce:
    return lambda columns, factor: columns @ (factor * weights)


class Average(NamedTuple):
    """Weighted means with their gradient in the coefficients. `total` is the sum of the weights."""

    value: np.ndarray
    gradient: np.ndarray
    total: float


def average(
    request: Request,
    cases: Iterable[WeightedRows],
    beta: np.ndarray,
    watch: Callable[[WeightedRows, np.ndarray], None] | None = None,
) -> Average:
    """Average the quantities over `cases`. `watch` is shown each part, with its rows' values."""
    value, gradient, total = np.zeros(len(request.quantities)), np.zeros((1, len(beta))), 0.0
    for part in request.chunks(cases):
        values, slopes = request.evaluate(part.rows, part.values, beta, summing(part.weights))
        value, gradient, total = value + values @ part.weights, gradient + slopes, total + part.weights.sum()
        request.require_finite(value)
        if watch:
            watch(part, values)
    return Average(value / total, gradient / total, total)


class Spread:
    """Watches an `average`, to tell how it varies with the rows sampled and with their unseen values."""

    def __init__(self, count: int, sampling: Sampling) -> None:
        self._sampling, self._groups = sampling.row_weights, sampling.groups
        self._sums, self._squares = np.zeros((count + 1, sampling.size)), np.zeros((count, count))
        self._centre: np.ndarray | None = None

    def __call__(self, cases: WeightedRows, values: np.ndarray) -> None:
        if self._centre is None:
            self._centre = values[:, :1]
        centred = values - self._centre
        weighted = centred * cases.weights
        for sums, row in zip(self._sums, [*weighted, cases.weights], strict=True):
            np.add.at(sums, cases.rows, row)
        self._squares += (weighted * self._sampling[cases.rows]) @ centred.T

    def unseen(self) -> np.ndarray:
        """The variance that is left given each row's observed values; its cases must weigh `sampling`."""
        return (self._squares - self._sums[:-1] @ self._sums[:-1].T) / self._sums[-1].sum() ** 2

    def sampled(self) -> np.ndarray:
        """The variance over samples of rows, or of clusters."""
        sums = self._sums
        if self._groups is not None:
            sums = np.array([np.bincount(self._groups, row) for row in sums])
        total, count = sums[-1].sum(), np.count_nonzero(sums[-1])
        influence = (sums[:-1] - np.outer(sums[:-1].sum(axis=1) / total, sums[-1])) / total
        return influence @ influence.T * count / max(count - 1, 1)
