"""Writing imputed values back into the user's kind of frame."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.data.recipes import Skip, fill_gaps
from smmissing.data.source import Source

#: For each column's label, its imputed values, indexed by their positions in the frame.
Cells = Mapping[Hashable, pd.Series]
_GRID = 48


def decode_cells(source: Source, values: Values) -> Cells:
    """Turn each variable's `values`, one for each row of `source` that lacks it, into the column's dtype.

    The cells that rules derive from these are added.
    """
    cells = {}
    for name, imputed in _under_rules(source, values).items():
        variable, known = source.variable(name), ~np.isnan(imputed)
        if not known.any():
            continue
        positions, imputed, dtype = (
            source.rows[variable.missing][known],
            imputed[known],
            source.column(name).dtype,
        )
        dtype = dtype.subtype if isinstance(dtype, pd.SparseDtype) else dtype
        if variable.levels is not None:
            labels = np.empty(len(variable.levels), dtype=object)
            labels[:] = variable.labels or variable.levels
            decoded: Any = pd.array(labels, dtype=dtype).take(imputed.astype(np.intp))
        elif types.is_string_dtype(dtype) and not types.is_object_dtype(dtype):
            decoded = imputed.astype(str)
        elif types.is_object_dtype(dtype) and types.infer_dtype(source.column(name)) == "decimal":
            decoded = [Decimal(f"{value:.15g}") for value in imputed]
        else:
            decoded = imputed
            if str(dtype).startswith("decimal"):
                dtype = "double[pyarrow]"
            elif types.is_integer_dtype(dtype) and not _fits(imputed, dtype.numpy_dtype):
                dtype = "double[pyarrow]" if isinstance(dtype, pd.ArrowDtype) else "Float64"
        cells[source.label(name)] = pd.Series(decoded, index=positions, dtype=dtype)
    return cells


def _under_rules(source: Source, cells: Values) -> Values:
    ruled = {
        name: recipe for name, recipe in source.recipes.items() if not cells.keys().isdisjoint(recipe.inputs)
    }
    completed = {name: source.variable(name).values.copy() for name in source.inputs(ruled)}
    for name in completed.keys() & cells.keys():
        completed[name][source.variable(name).missing] = cells[name]
    settled = dict(cells)
    for name, recipe in ruled.items():
        variable = source.variable(name)
        values = fill_gaps(recipe, variable.values, completed)
        if isinstance(recipe, Skip) and variable.stays_blank:
            rows = np.flatnonzero(variable.missing & ~np.isnan(values))
            values[rows[~recipe.applies({key: completed[key][rows] for key in recipe.inputs})]] = np.nan
        settled[name] = values[variable.missing]
    return settled


def _fits(values: np.ndarray, integers: np.dtype) -> bool:
    limits = np.iinfo(integers)
    return bool(((values % 1 == 0) & (values >= limits.min) & (values <= limits.max)).all())


def complete_frame(frame: pd.DataFrame, cells: Cells) -> pd.DataFrame:
    """Return a copy of `frame` with `cells` filled in."""
    frame = frame.copy()
    for label, imputed in cells.items():
        column = frame[label].astype(imputed.dtype).array.copy()
        column[imputed.index.to_numpy()] = imputed.array
        frame.isetitem(frame.columns.get_loc(label), pd.Series(column, frame.index, imputed.dtype))
    return frame


def outcome_function(
    outcome: Outcome, source: Source, name: str, others: Values
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the outcome as a function of the missing values of column `name`, given `others`."""
    rows = np.flatnonzero(source.variable(name).missing)
    fixed = {other: values[rows] for other, values in others.items() if other != name}
    return lambda values: outcome.values(rows, {**fixed, name: values})


def invert_outcome(
    function: Callable[[np.ndarray], np.ndarray],
    imputed: np.ndarray,
    observed: np.ndarray,
    is_continuous: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return values of a column at which the outcome, a `function` of it, equals its `imputed` values.

    Where several do, as for ``I(y > 0)``, a random `observed` one is taken. Where none does, the nearest.
    """
    observed, each = np.sort(observed), np.arange(len(imputed))
    positions = (np.arange(_GRID)[:, None] + rng.random(len(each))) * len(observed) / _GRID
    low, high = observed[0], observed[-1]
    # A rare value, which the random grid may pass over, can be the only one that gives an outcome.
    distinct = np.unique(observed)
    ends = (
        list(distinct)
        if len(distinct) <= _GRID or (not is_continuous and len(distinct) < 500)
        else [low, high]
    )
    if is_continuous:
        ends += [*(low - (high - low) * np.array([1, 100])), *(high + (high - low) * np.array([1, 100]))]
        ends += [0.0, low / 1e6, 1 - (1 - high) / 1e6]
    grid = np.vstack([observed[positions.astype(np.intp)], np.outer(ends, np.ones(len(each)))])
    order = grid.argsort(axis=0, kind="stable")
    # Among equally good values the random grid wins, since it follows the observed distribution.
    preference = np.where(order < _GRID, 1.0, 0.0) + rng.random(grid.shape)
    grid = np.take_along_axis(grid, order, axis=0)
    with np.errstate(invalid="ignore"):
        gaps = np.array([function(values) - imputed for values in grid])
        crosses = np.sign(gaps[:-1]) * np.sign(gaps[1:]) < 0
    distance = np.where(np.isfinite(gaps), np.abs(gaps), np.inf)
    nearest = np.where(distance == distance.min(axis=0), preference, -1).argmax(axis=0)
    bracket = np.where(crosses, preference[1:] + preference[:-1], -1).argmax(axis=0)
    left, right, left_sign = grid[bracket, each], grid[bracket + 1, each], np.sign(gaps[bracket, each])
    solvable = crosses.any(axis=0) & (distance.min(axis=0) > 0) & is_continuous
    for _ in range(70 * solvable.any()):
        middle = (left + right) / 2
        same = np.sign(function(middle) - imputed) == left_sign
        left, right = np.where(same, middle, left), np.where(same, right, middle)
    return np.where(solvable, right, grid[nearest, each])
