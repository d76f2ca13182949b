"""Predictive margins along one variable, for a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.counterfactual import variable_of
from smmissing.data.design import Design
from smmissing.margins.population import find_population
from smmissing.margins.quantities import is_categorical, readers_of
from smmissing.plots.predictions import plot_curves
from smmissing.results.base import Results

_POINTS, _MOST_CURVES = 25, 7


def _values(design: Design, name: str, count: int) -> tuple[list[Any], bool]:
    """Return a variable's levels or `count` values in its observed range, and whether it is a number."""
    readers_of(design, name)
    variable = variable_of(design, name)
    if variable.levels is not None:
        return list(variable.levels), False
    seen = variable.values[~variable.missing]
    distinct = np.unique(seen)
    if is_categorical(design, name) or len(distinct) <= _MOST_CURVES:
        return [int(x) if x.is_integer() else x for x in distinct.tolist()], False
    if count < _MOST_CURVES:
        return list({float(f"{x:.3g}"): 0 for x in np.quantile(seen, np.linspace(0.1, 0.9, count))}), True
    low, high = np.quantile(seen, [0.01, 0.99])
    return np.linspace(low, high, count).tolist(), True


def plot_margins(
    result: Results, variable: str, by: str | None, at: Mapping[str, Sequence[Any]], alpha: float, ax: Any
) -> Any:
    """Do the work of `Results.plot_margins`."""
    population = find_population(result)
    along, is_numeric = _values(population.design, variable, _POINTS)
    grid = {} if by is None else {by: _values(population.design, by, 3)[0]}
    grid |= {name: list(dict.fromkeys(np.atleast_1d(values).tolist())) for name, values in at.items()}
    along = grid.pop(variable, along)
    frame = result.get_margeff(at={**grid, variable: along}).to_frame(alpha)
    link, categories = population.means.link, population.means.categories
    # Limits on the link's scale stay within the outcome's range.
    with np.errstate(all="ignore"):
        eta = link.apply(frame.estimate.to_numpy())
        half = (frame.conf_high - frame.conf_low).to_numpy() / 2 / link.derivative(eta)
        frame = frame.assign(conf_low=link.mean(eta - half), conf_high=link.mean(eta + half))
    outcome, labels = result.description.outcome, []
    for *held, value, category in product(*grid.values(), along, categories):
        parts = [
            f"{name} = {f'{x:g}' if isinstance(x, float) else x}" for name, x in zip(grid, held, strict=True)
        ]
        labels.append((", ".join(parts + [f"{outcome} = {category}"] * bool(category)), value))
    frame = frame.reset_index(drop=True).join(pd.DataFrame(labels, columns=["curve", "value"]))
    is_chance = len(categories) > 1 or result.description.family == "binomial"
    label = (
        f"Predicted {'probability' if is_chance else 'mean'} of {outcome} ({100 * (1 - alpha):g}% interval)"
    )
    return plot_curves(frame, variable, label, is_numeric, ax)
