"""Fits at chosen values of one or two sensitivity parameters, whatever those stand for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from smmissing.data.design import quote
from smmissing.data.source import Source
from smmissing.errors import DataError
from smmissing.results.base import Results
from smmissing.results.pooled import PooledResults
from smmissing.sensitivity.quantities import Tracked
from smmissing.sensitivity.surface import Point, pack


@dataclass(frozen=True, eq=False)
class Axis:
    """One sensitivity parameter.

    Attributes
    ----------
    name : str
        A short name, for a table's column.
    label : str
        The parameter in words.
    step, limit : float
        A first value to try, and the largest that a default grid reaches.
    pace : callable
        An increasing function of the parameter in which estimates are nearly linear.
    is_rough : bool
        Whether imputed values change in jumps.
    is_quadratic : bool
        Whether three fits are known to give the whole curve of a linear contrast.
    """

    variable: str
    subgroup: str | None
    name: str
    label: str
    step: float
    limit: float
    pace: Callable[[np.ndarray], np.ndarray] = np.asarray
    is_rough: bool = False
    is_quadratic: bool = False


class Refits(ABC):
    """Makes each fit once. Calling it gives the packed inference on `tracked` at a point.

    Attributes
    ----------
    baseline : Results
        The fit with every parameter at zero.
    monte_carlo : float
        The largest Monte Carlo error of an interval's limit so far, in standard errors.
    """

    def __init__(self, baseline: Results, tracked: Tracked, axes: Sequence[Axis]) -> None:
        self.baseline, self.tracked, self.axes, self.monte_carlo = baseline, tracked, axes, 0.0
        self.parts = {(0.0,) * len(axes): self._pack(baseline)}

    @abstractmethod
    def _refit(self, point: Point) -> Results:
        """Return the fit with the parameters at `point`."""

    def __call__(self, point: Point) -> np.ndarray:
        point = tuple(map(float, point))
        if point not in self.parts:
            self.parts[point] = self._pack(self._refit(point))
        return self.parts[point]

    def _pack(self, result: Results) -> np.ndarray:
        (estimate, variance, df, between), spread = self.tracked.read(result), 0.0
        if not variance > 0:
            raise DataError("The term has no sampling variance, so nothing about it can tip.")
        if isinstance(result, PooledResults):
            spread = (1 + 1 / result.m) * between / np.sqrt(result.m - 1)
            # The estimate's own error, and that of about two standard errors.
            error = np.sqrt(between / result.m / variance + 2 * (spread / variance) ** 2)
            self.monte_carlo = max(self.monte_carlo, float(error))
        return pack(
            estimate - self.tracked.null, variance, df, 0.0 if self.tracked.contrast is None else spread
        )

    def likely_side(self) -> int:
        """Guess which way one parameter moves the estimate towards its null value."""
        return 1


def split_by(source: Source, column: str) -> list[str]:
    """Return an expression for each of a column's two values."""
    variable = source.variable(column)
    values = np.unique(variable.values[~variable.missing])
    if len(values) != 2:
        raise DataError(
            f"by needs a column with two values, but {column!r} has {len(values)}. Choose two sets of rows "
            f"instead, as in subgroup=[\"{quote(column)} == 'a'\", \"{quote(column)} != 'a'\"]."
        )
    labels = [int(v) if v % 1 == 0 else float(v) for v in values]
    return [
        f"{quote(column)} == {(v if variable.levels is None else variable.levels[int(v)])!r}" for v in labels
    ]
