"""Each row's effects and margins with their gradients, and their weighted averages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from smmissing.data.counterfactual import Filled
from smmissing.data.design import Design
from smmissing.data.expression import Values
from smmissing.data.sampling import Sampling
from smmissing.errors import DataError
from smmissing.margins.quantities import Quantity, Setting
from smmissing.numerics.means import MeanFunction, Means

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
    """What to compute for each row: each of `asked`, for each category of `means`.

    `log_variable` makes slopes semi-elasticities. With `over`, each of its levels has those quantities times
    its indicator, and then the indicator itself.
    """

    design: Design
    means: MeanFunction
    offset: np.ndarray | None
    asked: Sequence[Quantity]
    log_variable: bool = False
    over: Design | None = None

    @cached_property
    def quantities(self) -> list[Quantity]:
        prefixes = [f"{label}: " * bool(label) for label in self.means.categories]
        own = [replace(each, name=prefix + each.name) for each in self.asked for prefix in prefixes]
        return own if self.over is None else [*own, Quantity("share", "")] * len(self.over.names)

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
        if self.over is None:
            return self._evaluate(rows, values, beta, reduce)
        parts, gradients = [], []
        for inside in self.over.matrix(rows, values).T:
            own, slopes = self._evaluate(rows, values, beta, reduce and partial(_within, reduce, inside))
            parts += [own * inside, np.broadcast_to(inside, own[:1].shape)]
            gradients += [slopes, 0 * slopes[:1]]
        return np.concatenate(parts), np.concatenate(gradients)

    def _evaluate(
        self, rows: np.ndarray, values: Values, beta: np.ndarray, reduce: Reduce | None
    ) -> tuple[np.ndarray, np.ndarray]:
        filled = Filled(self.design, rows, values)
        offset = 0.0 if self.offset is None else self.offset[rows]
        pairs = []
        with np.errstate(all="ignore"):
            for at, quantities in groupby(self.asked, lambda quantity: quantity.at):
                scenario = _Scenario(self, filled.setting(at), offset, beta, reduce)
                pairs += [scenario.compute(quantity) for quantity in quantities]
        return np.concatenate([value for value, _ in pairs]), np.concatenate([slope for _, slope in pairs])

    def require_finite(self, values: np.ndarray) -> None:
        for quantity, row in zip(self.quantities, values, strict=True):
            if not np.isfinite(row).all():
                raise DataError(
                    f"{quantity.name!r} is undefined in some rows: a term has no value or no slope there, "
                    "as a square root has none at zero, or the predicted mean is not positive. Leave the "
                    "variable out with variables=, compare chosen values with at=, or use the log link."
                )


def _within(reduce: Reduce, inside: np.ndarray, columns: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return reduce(columns, factor * inside)


class _Scenario:
    """Rows at one choice of ``at``. Answers have a value and a gradient for each category."""

    def __init__(
        self,
        request: Request,
        filled: Filled,
        offset: np.ndarray | float,
        beta: np.ndarray,
        reduce: Reduce | None,
    ) -> None:
        self.request, self.filled, self.reduce = request, filled, reduce
        self.X = filled.columns(request.design.terms)
        self.coefficients, self.shape = request.means.split(beta)
        self.eta = self.coefficients @ self.X + offset
        self.means = request.means(self.eta, self.shape)
        self._reference: tuple[Setting, tuple[np.ndarray, np.ndarray]] | None = None

    def compute(self, quantity: Quantity) -> tuple[np.ndarray, np.ndarray]:
        if not quantity.terms:
            return self.means.value, self._gradient(self.means)
        columns = np.r_[tuple(term.columns for term in quantity.terms)]
        if quantity.settings is None:
            return self._slope(quantity, columns)
        if len(quantity.settings) == 1:
            return self._level(quantity, columns, quantity.settings[0])
        low, high = quantity.settings
        if self._reference is None or self._reference[0] is not low:
            self._reference = low, self._level(quantity, columns, low)
        start, end = self._reference[1], self._level(quantity, columns, high)
        return end[0] - start[0], end[1] - start[1]

    def _slope(self, quantity: Quantity, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        name = quantity.variable
        change = self.filled.slopes(quantity.terms, name, quantity.smooth, quantity.spread)
        if self.request.log_variable:
            change *= self.filled.inputs[name]
        speed = self.coefficients[..., columns] @ change
        value = (self.means.in_eta * speed).sum(axis=1)
        if self.reduce is None:
            return value, np.zeros(0)
        bend = self.request.means.along(self.eta, self.shape, speed)
        return value, self._gradient(bend, (columns, change, self.means.in_eta))

    def _level(
        self, quantity: Quantity, columns: np.ndarray, setting: Setting
    ) -> tuple[np.ndarray, np.ndarray]:
        change = self.filled.setting(*setting).columns(quantity.terms) - self.X[columns]
        means = self.request.means(self.eta + self.coefficients[..., columns] @ change, self.shape)
        return means.value, self._gradient(means, (columns, change, means.in_eta))

    def _gradient(
        self, slopes: Means, moved: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    ) -> np.ndarray:
        """Sum `slopes` in the parameters. `moved` has columns that changed, their change, and its slopes."""
        if self.reduce is None:
            return np.zeros(0)
        gradients = []
        for category, (in_eta, in_shape) in enumerate(zip(slopes.in_eta, slopes.in_shape, strict=True)):
            in_coefficients = np.array([self.reduce(self.X, slope) for slope in in_eta])
            if moved is not None:
                in_coefficients[:, moved[0]] += [self.reduce(moved[1], slope) for slope in moved[2][category]]
            in_shape = (
                self.reduce(in_shape, np.ones(self.filled.size)) if len(in_shape) else in_coefficients[0, :0]
            )
            gradients.append(self.request.means.join(in_coefficients, in_shape))
        return np.array(gradients)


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
        self._sampling, self._design = sampling.row_weights, sampling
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
        """The variance over samples, under the design."""
        sums, total, count = self._sums, self._sums[-1].sum(), int(np.count_nonzero(self._sums[-1]))
        influence = (sums[:-1] - np.outer(sums[:-1].sum(axis=1) / total, sums[-1])) / total
        return self._design.meat(influence.T) * (
            count / max(count - 1, 1) if self._design.is_independent else 1
        )
