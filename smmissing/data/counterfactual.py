"""Rows of a design whose variables can be set to other values, or differentiated."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from smmissing.data.columns import Variable
from smmissing.data.design import Design, Term, multiply_out
from smmissing.data.expression import Expression, Values
from smmissing.data.recode import recoded_where_known
from smmissing.data.source import Source

_PROBES = 2000


def variable_of(design: Design, name: str) -> Variable:
    """Return a raw column as `design` codes it."""
    expression = next(e for e in design.expressions.values() if name in e.variables)
    return Variable(name, design.raw[name], expression.kinds[name].levels)


def values_on(design: Design, source: Source) -> dict[str, np.ndarray]:
    """Return other rows' variables in the coding of `design`; NaN for a level that it has not seen."""
    return {name: recoded_where_known(source, variable_of(design, name)) for name in design.variables}


def is_step(design: Design, expression: Expression, name: str) -> bool:
    """Whether a factor is flat in the numeric column `name`, apart from jumps."""
    if expression.levels is not None or expression.is_raw or not expression.is_rowwise:
        return expression.levels is not None
    rows = np.flatnonzero(~np.any([np.isnan(design.raw[each]) for each in expression.variables], axis=0))
    rows = rows[:: len(rows) // _PROBES + 1]
    inputs = {variable: design.raw[variable][rows] for variable in expression.variables}
    nudge = 1e-6 * np.nanstd(design.raw[name])
    first, second = (expression.evaluate({**inputs, name: inputs[name] + k * nudge}) for k in (1, 2))
    return bool((first == second).all(axis=0).mean() > 0.998)


class Filled:
    """Some rows of a design, which may repeat, with `values` in place of its missing ones."""

    def __init__(self, design: Design, rows: np.ndarray, values: Values) -> None:
        self.design, self.size = design, len(rows)
        self.inputs = design.inputs(rows, values)
        changed = {name: self.inputs[name] for name in design.changed_by(values)}
        self.factors = {code: design.factor(e, rows, changed) for code, e in design.expressions.items()}
        self._unset = self.factors

    def setting(self, values: Mapping[str, float], factors: Mapping[str, float] | None = None) -> Filled:
        """Return the rows with some variables, and then some single-column factors, held at one value."""
        changed = copy.copy(self)
        changed.inputs = {
            **self.inputs,
            **{name: np.full(self.size, value) for name, value in values.items()},
        }
        changed.factors = dict(self.factors)
        for code, expression in self.design.expressions.items():
            if factors and code in factors:
                changed.factors[code] = np.full_like(self.factors[code], factors[code])
            elif any(name in values for name in expression.variables):
                changed.factors[code] = expression.evaluate(changed.inputs)
        return changed

    def columns(self, terms: Sequence[Term]) -> np.ndarray:
        """Return the columns of `terms`, with shape (columns, rows)."""
        return multiply_out(terms, self.factors, self.size)

    def slopes(self, terms: Sequence[Term], name: str, smooth: Sequence[str], spread: float) -> np.ndarray:
        """Return the derivative of `columns` in a variable of sd `spread`, through its `smooth` factors."""
        slopes = {code: self._slope(self.design.expressions[code], name, spread) for code in smooth}
        return np.vstack(
            [
                sum(
                    multiply_out([term], {**self.factors, code: slopes[code]}, self.size)
                    for code in term.factors
                    if code in slopes
                )
                for term in terms
            ]
        )

    def _slope(self, expression: Expression, name: str, spread: float) -> np.ndarray:
        if expression.is_raw:
            return np.ones((1, self.size))
        x = self.inputs[name]
        # The step shrinks near zero, where logarithms and roots bend fastest.
        slope = self._difference(expression, name, 1e-5 * np.clip(np.abs(x), 1e-4 * spread, spread), spread)
        if not np.isfinite(slope).all():
            closer = self._difference(expression, name, 1e-5 * np.minimum(np.abs(x), 1e-4 * spread), spread)
            slope = np.where(np.isfinite(slope), slope, closer)
        return slope

    def _difference(self, expression: Expression, name: str, step: np.ndarray, spread: float) -> np.ndarray:
        x, centre = self.inputs[name], self.factors[expression.name]
        above, below = x + step, x - step
        up = (expression.evaluate({**self.inputs, name: above}) - centre) / (above - x)
        down = (centre - expression.evaluate({**self.inputs, name: below})) / (x - below)
        # A row that lies on a jump, as in (x > 2) * x, takes the slope of the side that it belongs to.
        gentler = np.where(np.abs(up) < np.abs(down), up, down)
        typical = np.std(self._unset[expression.name][:, :_PROBES], axis=1, keepdims=True) / spread
        jumps = np.abs(up - down) > 1e3 * np.fmax(np.abs(gentler), typical)
        return np.where(jumps, gentler, (up + down) / 2)
