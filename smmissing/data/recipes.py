"""Columns that follow from others in every completed data set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Values = Mapping[str, np.ndarray]


class Computation(Protocol):
    """Compiled code, such as an `Expression`."""

    name: str
    variables: tuple[str, ...]

    def evaluate(self, values: Values) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Condition:
    """True where all of its `parts` are."""

    parts: tuple[Computation, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for part in self.parts for name in part.variables))

    @property
    def code(self) -> str:
        """The condition as a factor of a formula."""
        return f"I({' & '.join(f'({part.name})' for part in self.parts)})"

    def holds(self, values: Values) -> np.ndarray:
        return np.logical_and.reduce([part.evaluate(values) == 1 for part in self.parts])

    def fails(self, values: Values) -> np.ndarray:
        return ~self.holds(values)


@dataclass(frozen=True, eq=False)
class Skip:
    """The column `name` where its condition holds, and `otherwise` elsewhere.

    Where the condition is unknown, the imputed value is the answer that would be given if it held. If the
    column stays blank, `otherwise` is a typical answer, which keeps it usable as a predictor.
    """

    name: str
    condition: Condition
    otherwise: float

    @property
    def filters(self) -> tuple[str, ...]:
        return self.condition.inputs

    @property
    def inputs(self) -> tuple[str, ...]:
        return *self.filters, self.name

    def applies(self, values: Values) -> np.ndarray:
        return self.condition.holds(values)

    def __call__(self, values: Values) -> np.ndarray:
        return np.where(self.applies(values), values[self.name], self.otherwise)


@dataclass(frozen=True, eq=False)
class Passive:
    """A derived column. If it has few values, the sorted results `keys` stand for its own `codes`."""

    computation: Computation
    keys: np.ndarray | None = None
    codes: np.ndarray | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.computation.variables

    def __call__(self, values: Values) -> np.ndarray:
        results = self.computation.evaluate(values).ravel()
        if self.keys is None or self.codes is None:
            return np.where(np.isfinite(results), results, np.nan)
        nearest = np.searchsorted(self.keys, results).clip(max=len(self.keys) - 1)
        return np.where(self.keys[nearest] == results, self.codes[nearest], np.nan)


#: Gives a column, in the coding of its variable, from values without gaps of the raw columns `inputs`.
Recipe = Skip | Passive


def fill_gaps(recipe: Recipe, column: np.ndarray, values: Values) -> np.ndarray:
    """Return `column` with its gaps computed, in the rows where `values` has all the recipe's inputs."""
    rows = np.isnan(column) & ~np.any([np.isnan(values[name]) for name in recipe.inputs], axis=0)
    filled = column.copy()
    if rows.any():
        filled[rows] = recipe({name: values[name][rows] for name in recipe.inputs})
    return filled
