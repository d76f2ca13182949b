"""What a formula says about a variable: the scale on which it enters, and the values it may take."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from smmissing.data.design import quote
from smmissing.data.expression import Expression
from smmissing.data.source import Source


def is_nominal(name: str, expressions: Iterable[Expression]) -> bool:
    """Whether a factor uses the column `name` as categories, as ``C(name)`` does."""
    return any(e.is_column and e.levels is not None and e.columns == (name,) for e in expressions)


def default_term(name: str, source: Source, expressions: Iterable[Expression]) -> str:
    """Return the code by which a variable enters a default response or imputation model.

    A formula that has ``C(stage)`` or only ``np.log(chol)`` shows the scale on which the user thinks.
    """
    own = [expression for expression in expressions if expression.columns == (name,)]
    if source.variable(name).levels is not None and not source.variable(name).misread:
        return quote(name)
    if source.variable(name).misread or is_nominal(name, own):
        return f"C({quote(name)})"
    if not any(expression.is_column for expression in own):
        values = source.variable(name).values
        for expression in own:
            if (
                expression.levels is None
                and len(expression.observed) == 1
                and is_monotone(expression, values)
            ):
                return expression.name
    return quote(name)


def is_monotone(expression: Expression, values: np.ndarray) -> bool:
    """Whether a numeric factor only rises, or only falls, with the `values` of its column."""
    rows = np.flatnonzero(~np.isnan(values))[:2000]
    if not len(rows):
        return False
    steps = np.diff(expression.observed[0, rows[np.unique(values[rows], return_index=True)[1]]])
    return bool((steps > 0).all() or (steps < 0).all())


def domain(name: str, source: Source, expressions: Iterable[Expression]) -> tuple[float, float]:
    """Return the interval, around a variable's observed values, on which its numeric terms are defined."""
    own = [
        e
        for e in expressions
        if e.variables == (name,) and not e.is_raw and e.levels is None and e.is_rowwise
    ]
    if not own or source.variable(name).levels is not None:
        return -np.inf, np.inf
    values = source.variable(name).provisional
    low, high = np.nanmin(values), np.nanmax(values)
    reach = 20 * (high - low)
    return _edge(name, own, low, low - reach), _edge(name, own, high, high + reach)


def _edge(name: str, expressions: list[Expression], inside: float, outside: float) -> float:
    """Narrow down the first point from `inside` to `outside` at which a term is undefined."""
    scale = abs(outside - inside)
    for _ in range(6):
        points = np.linspace(inside, outside, 257)
        undefined = np.any([e.is_undefined(e.evaluate({name: points})) for e in expressions], axis=0)
        if not undefined.any():
            return float(np.copysign(np.inf, outside - inside))
        first = max(int(undefined.argmax()), 1)
        inside, outside = points[first - 1], points[first]
    # Domains end at round numbers, most often zero.
    return round(float(inside), 11 - int(np.log10(scale))) + 0.0
