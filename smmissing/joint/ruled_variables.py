"""What the rules of the data change in the sequential model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr

from smmissing.data.columns import Variable
from smmissing.data.recipes import Skip, Values
from smmissing.data.source import Source
from smmissing.distributions.ties import is_count

_ROWS_FOR_CHOICE = 2000


def filters_of(source: Source, name: str) -> tuple[str, ...]:
    """Return the variables that say whether `name` has a value. Their models come before its own."""
    recipe = source.recipes.get(name)
    return recipe.filters if isinstance(recipe, Skip) else ()


def modelling_order(source: Source, name: str) -> tuple[int, int]:
    """Return a key that sorts variables best observed first, and each after its filters."""
    inputs = source.inputs([name])
    return max(int(source.variable(each).missing.sum()) for each in inputs), len(inputs)


def informative(source: Source, name: str, parents: Sequence[str]) -> list[str]:
    """Return `parents` less those that are constant wherever `name` has a value, as its filter may be."""
    target = source.variable(name)
    if target.skipped is None:
        return list(parents)
    columns = {parent: source.variable(parent).values[target.answered] for parent in parents}
    return [
        k
        for k, v in columns.items()
        if np.fmin.reduce(v, initial=np.inf) != np.fmax.reduce(v, initial=-np.inf)
    ]


def modelled_values(variable: Variable) -> np.ndarray:
    """Return what a variable's own model sees: a typical value in each skipped row, which it ignores."""
    if variable.skipped is None:
        return variable.values
    examples = np.sort(variable.examples)
    return np.where(variable.skipped, examples[len(examples) // 2], variable.values)


def is_ruled(variable: Variable) -> bool:
    """Whether some of its rows are skipped, or known only by their limits."""
    is_skipped = variable.skipped is not None and variable.skipped.any()
    return bool(is_skipped or (variable.limits is not None and variable.limits.restricted.any()))


def open_rows(source: Source, name: str, completed: Values) -> np.ndarray:
    """Mark the rows in which `name` exists, given the `completed` filters, and has no limits of its own."""
    variable, recipe = source.variable(name), source.recipes.get(name)
    rows = np.ones(len(source), dtype=bool) if variable.skipped is None else ~variable.skipped
    if isinstance(recipe, Skip) and variable.skipped is not None:
        rows &= recipe.applies({**{k: source.variable(k).values for k in recipe.filters}, **completed})
    return rows if variable.limits is None else rows & ~variable.limits.restricted


def distribution_for(variable: Variable, asked: str) -> str:
    """Return `asked`, or a parametric distribution if brackets reach where no exact value shows the shape."""
    if asked != "auto" or variable.limits is None or not variable.censored.any():
        return asked
    examples, exact = variable.examples, variable.values[variable.answered]
    if len(exact) and examples.min() == 0 and (is_count(examples) or np.mean(exact == 0) > 0.05):
        return "negative_binomial" if is_count(examples) and examples.max() < 1000 else "two_part"
    if examples.min() <= 0:
        return "normal"
    rows = np.flatnonzero(variable.answered | variable.limits.bracketed)
    rows = rows[:: len(rows) // _ROWS_FOR_CHOICE + 1]
    is_exact, values = ~variable.missing[rows], variable.provisional[rows]
    lower = np.where(is_exact, values * (1 - 1e-4), variable.limits.lower[rows])
    upper = np.where(is_exact, values * (1 + 1e-4), variable.limits.upper[rows])
    with np.errstate(all="ignore"):
        logged = _grouped_fit(np.log(lower.clip(0)), np.log(upper), np.log(values))
        return "lognormal" if logged > _grouped_fit(lower, upper, values) else "normal"


def _grouped_fit(lower: np.ndarray, upper: np.ndarray, values: np.ndarray) -> float:
    """Return the greatest log-likelihood of a normal distribution for interval-censored values."""
    ends = (np.array([lower, upper]) - values.mean()) / values.std()

    def deviance(theta: np.ndarray) -> float:
        return -float(log_chance_between(*(ends - theta[0]) / np.exp(theta[1])).sum())

    return -float(
        minimize(deviance, [0.1, 0.1], method="Nelder-Mead", options={"fatol": 0.01, "xatol": 0.01}).fun
    )


def log_chance_between(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the log of a standard normal's probability between two limits, accurate in either tail."""
    low, high = log_ndtr(np.where(lower > 0, [-upper, -lower], [lower, upper]))
    return np.asarray(high + np.log(-np.expm1(low - high)))
