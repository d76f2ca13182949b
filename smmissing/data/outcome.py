"""The left-hand side of a formula, as one number per row."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from smmissing.data.design import ALL_ROWS, Design, Rows, parse_formula
from smmissing.data.expression import Expression, Values
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.numerics.families import Family


class Outcome:
    """The outcome. A two-level one is coded 1 for its second level, the `event`.

    Attributes
    ----------
    name : str
    variables : tuple of str
        The raw columns that it reads.
    observed : ndarray
        Its values, NaN where any of those columns is missing.
    event : object or None
        The level coded 1, if the outcome is not numeric.
    """

    def __init__(self, code: str, source: Source) -> None:
        self.expression = Expression(code, source)
        self.name, self.variables = code, self.expression.variables
        self._raw = {name: source.variable(name).values for name in self.variables}
        levels = self.expression.levels
        if levels is not None and len(levels) != 2:
            raise DataError(
                f"The outcome {code!r} has {len(levels)} levels, {list(levels[:6])}, in {len(source)} rows. "
                f"It must be numeric or have two levels: write I({code} == {levels[-1]!r}) for one against "
                "the rest."
            )
        if levels is None and len(self.expression.observed) != 1:
            raise FormulaError(f"The outcome {code!r} has several columns. Give one.")
        self.event: Any = None if levels is None else levels[1]
        self.observed = self._as_number(self.expression.observed)

    @property
    def key(self) -> str:
        """The name under which `values` may be given the outcome itself, in place of its columns."""
        return f"~{self.name}"

    def _as_number(self, encoded: np.ndarray) -> np.ndarray:
        return encoded[0] if self.event is None else np.where(encoded < 0, np.nan, encoded)

    def values(self, rows: Rows = ALL_ROWS, values: Values | None = None) -> np.ndarray:
        """Return the outcome on `rows`, with `values` replacing variables as in `Design.matrix`."""
        if values and self.key in values:
            return values[self.key]
        if not values or not any(name in values for name in self.variables):
            return self.observed[rows]
        inputs = {name: values[name] if name in values else raw[rows] for name, raw in self._raw.items()}
        return self._as_number(self.expression.evaluate(inputs))

    def take(self, rows: np.ndarray) -> Outcome:
        taken = copy.copy(self)
        taken.expression, taken.observed = self.expression.take(rows), self.observed[rows]
        taken._raw = {name: values[rows] for name, values in self._raw.items()}
        return taken


def require_in_range(outcome: Outcome, family: Family, source: Source) -> None:
    """Refuse an outcome that its family cannot have produced, or that never varies."""
    outside = family.outside(outcome.observed)
    if outside.any():
        seen = np.unique(outcome.observed[~np.isnan(outcome.observed)])
        remedy = "Correct these values, or choose another family."
        if family.name == "binomial":
            remedy = f"Name the event, as in I({outcome.name} == {seen[-1]:g}), or recode it to 0 and 1."
        raise DataError(
            f"The {family.name} family needs an outcome that is {family.support}, but {outcome.name!r} is "
            f"{outcome.observed[outside][0]:g} or the like in {source.name_rows(outside)}. {remedy}"
        )
    present = ~np.isnan(outcome.observed)
    if np.ptp(outcome.observed[present]) == 0:
        raise IdentificationError(
            f"The outcome {outcome.name!r} has one value in all {present.sum()} rows where it is observed, "
            "so there is nothing to explain. Check its coding, or use more rows."
        )


def compile_formula(formula: str, source: Source) -> tuple[Outcome, Design]:
    """Compile both sides of ``outcome ~ terms``."""
    left, right = parse_formula(formula)
    if not left:
        raise FormulaError(f"The formula {formula!r} has no outcome. Write it as 'y ~ x + z'.")
    if len(left) > 1 or len(left[0]) != 1:
        raise FormulaError(
            f"The formula {formula!r} must have one outcome. Write a sum or a difference inside I(). For "
            "counts of successes and failures, give one row per trial."
        )
    if left[0] in right:
        raise FormulaError(
            f"The outcome {left[0][0]!r} is also a term of {formula!r}. Remove it from the right."
        )
    return Outcome(left[0][0], source), Design(right, source)
