"""Writing imputed values back into the user's kind of frame."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.data.source import Source

_GRID = 48


def complete_frame(source: Source, cells: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Return a copy of the whole input, with `cells` where each variable is missing in `source`'s rows."""
    frame = source.frame.copy()
    for name, values in cells.items():
        variable = source.variable(name)
        positions = source.rows[variable.missing]
        column = source.column(name).copy()
        if variable.levels is not None:
            labels = np.empty(len(variable.levels), dtype=object)
            labels[:] = variable.levels
            column.iloc[positions] = pd.array(labels[values.astype(np.intp)], dtype=column.dtype)
        elif types.is_string_dtype(column.dtype) and column.dtype != object:
            column.iloc[positions] = values.astype(str)
        else:
            if types.is_integer_dtype(column.dtype) and (values % 1 != 0).any():
                column = column.astype("Float64")
            column.iloc[positions] = pd.array(values, dtype=column.dtype)
        frame[source.label(name)] = column
    return frame


def invert_outcome(
    outcome: Outcome, source: Source, name: str, imputed: np.ndarray, others: Values, rng: np.random.Generator
) -> np.ndarray:
    """Return values of the column `name` at which a transformed outcome equals its `imputed` values.

    Where several do, as for ``I(y > 0)``, a random observed one is taken. Where none does, the nearest.
    `others` holds the outcome's other columns, completed.
    """
    variable = source.variable(name)
    rows, observed = np.flatnonzero(variable.missing), np.sort(variable.values[~variable.missing])
    fixed = {other: values[rows] for other, values in others.items() if other != name}

    def gap(values: np.ndarray) -> np.ndarray:
        return outcome.values(rows, {**fixed, name: values}) - imputed

    positions = (np.arange(_GRID)[:, None] + rng.random(len(rows))) * len(observed) / _GRID
    low, high = observed[0], observed[-1]
    ends = [low, high]
    if variable.levels is None and outcome.event is None and len(np.unique(imputed)) > 2:
        ends += [*(low - (high - low) * np.array([1, 100])), *(high + (high - low) * np.array([1, 100]))]
        ends += [low / 1e6, 1 - (1 - high) / 1e6]
    grid = np.sort(
        np.vstack([observed[positions.astype(np.intp)], np.outer(ends, np.ones(len(rows)))]), axis=0
    )
    gaps, each = np.array([gap(values) for values in grid]), np.arange(len(rows))
    distance = np.nan_to_num(np.abs(gaps), nan=np.inf)
    nearest = np.where(distance == distance.min(axis=0), rng.random(grid.shape), -1).argmax(axis=0)
    with np.errstate(invalid="ignore"):
        crosses = np.sign(gaps[:-1]) * np.sign(gaps[1:]) < 0
    bracket = np.where(crosses, rng.random(crosses.shape), -1).argmax(axis=0)
    left, right, left_sign = grid[bracket, each], grid[bracket + 1, each], np.sign(gaps[bracket, each])
    solvable = crosses.any(axis=0) & (distance.min(axis=0) > 0) & (variable.levels is None)
    for _ in range(70 * solvable.any()):
        middle = (left + right) / 2
        same = np.sign(gap(middle)) == left_sign
        left, right = np.where(same, middle, left), np.where(same, right, middle)
    return np.where(solvable, right, grid[nearest, each])
