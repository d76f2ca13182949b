"""The left-hand side of a formula, as one number per row."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from smmissing.data.design import ALL_ROWS, Design, Rows, TermCode, parse_formula
from smmissing.data.expression import Expression, Values
from smmissing.data.source import Source
from smmissing.data.terms import is_monotone
from smmissing.errors import DataError, FormulaError, IdentificationError, SizeLimitError
from smmissing.numerics.families import Family

if TYPE_CHECKING:
    from typing_extensions import Self

MOST_OUTCOME_LEVELS = 50
OutcomeT = TypeVar("OutcomeT", bound="Outcome")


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

    event: Any = None
    #: Whether it is two columns that are modelled apart when either is missing.
    is_pair = False

    def __init__(self, code: str, source: Source) -> None:
        self.expression = Expression(code, source)
        self.name, self.variables = code, self.expression.variables
        self._raw = {name: source.variable(name).values for name in self.variables}
        self._read_levels(source)
        self.observed = self._as_number(self.expression.observed)

    @classmethod
    def of(cls, left: Sequence[TermCode], formula: str, source: Source) -> Self:
        """Compile the terms on the left of `formula`."""
        if len(left) > 1 or len(left[0]) != 1:
            raise FormulaError(
                f"The formula {formula!r} must have one outcome. Write a sum or a difference inside I(). "
                "Two columns of successes and failures need family='binomial'."
            )
        return cls(left[0][0], source)

    def _read_levels(self, source: Source) -> None:
        code = self.name
        levels = self.expression.levels
        if levels is not None and len(levels) != 2:
            raise DataError(
                f"The outcome {code!r} has {len(levels)} levels, {list(levels[:6])}, in {len(source)} rows. "
                f"It must be numeric or have two levels: write I({code} == {levels[-1]!r}) for one against "
                "the rest, or use smm.ordinal or smm.multinomial."
            )
        if levels is None and len(self.expression.observed) != 1:
            raise FormulaError(f"The outcome {code!r} has several columns. Give one.")
        self.event = None if levels is None else levels[1]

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

    def on(self, source: Source) -> np.ndarray:
        """Return the outcome of other data."""
        return self._as_number(self.expression.evaluate_source(source))

    def bounds(self, source: Source) -> tuple[float | None, float | None]:
        """Return the limits that follow from those of its one column, if it rises or falls with that."""
        variable, expression = source.variable(self.variables[0]), self.expression
        if len(self.variables) > 1 or expression.levels is not None or variable.bounds == (None, None):
            return None, None
        if not is_monotone(expression, variable.values):
            return None, None
        seen = variable.values[variable.answered]
        points = np.array([*variable.bounds, seen.min(), seen.max()], dtype=float)
        mapped = expression.evaluate({variable.name: points})[0]
        low, high = (float(end) if np.isfinite(end) else None for end in mapped[:2])
        return (low, high) if mapped[2] < mapped[3] else (high, low)

    def take(self, rows: np.ndarray) -> Self:
        taken = copy.copy(self)
        taken.expression, taken.observed = self.expression.take(rows), self.observed[rows]
        taken._raw = {name: values[rows] for name, values in self._raw.items()}
        return taken


class CategoricalOutcome(Outcome):
    """An outcome of several levels.

    Attributes
    ----------
    labels : tuple of str
    support : ndarray
        The increasing values that stand for the levels: a column's own where they can, so that it is imputed
        as it is.
    """

    def _read_levels(self, source: Source) -> None:
        if self.expression.levels is None:
            self._require_few(len(np.unique(self.expression.observed[np.isfinite(self.expression.observed)])))
            self.expression = Expression(f"C({self.name})", source)
        levels, codes = self.expression.levels or (), self.expression.observed
        self._require_few(len(levels))
        present, first = np.unique(codes[codes >= 0], return_index=True)
        if len(present) < 2:
            raise IdentificationError(
                f"The outcome {self.name!r} has one level in all {(codes >= 0).sum()} rows where it is "
                "observed, so there is nothing to explain. Check its coding, or use more rows."
            )
        own = self._raw[self.variables[0]][codes >= 0][first]
        self.support = own if self.expression.is_raw and (np.diff(own) > 0).all() else present * 1.0
        self.labels = tuple(map(str, levels))

    def _require_few(self, count: int) -> None:
        if count > MOST_OUTCOME_LEVELS:
            raise SizeLimitError(
                f"The outcome {self.name!r} has {count:,} levels; the limit is {MOST_OUTCOME_LEVELS}. Merge "
                "levels, or treat it as a number with smm.glm."
            )

    def _as_number(self, encoded: np.ndarray) -> np.ndarray:
        return np.append(self.support, np.nan)[encoded]

    def require_order(self, source: Source) -> None:
        """Refuse text whose order is only the alphabet's."""
        levels, variable = self.expression.levels or (), source.variable(self.expression.columns[0])
        is_stated = variable.ordered or "levels" in self.name or not self.expression.is_column
        if (
            len(levels) > 2
            and isinstance(levels[0], str)
            and not is_stated
            and list(levels) == sorted(levels)
        ):
            raise DataError(
                f"The levels {list(levels[:8])} of {self.name!r} have no stated order. Give it with "
                f"pd.Categorical(data[{variable.name!r}], categories=[...], ordered=True)."
            )


class CountsOutcome(Outcome):
    """Successes and failures, as the share of successes. A row with no trials counts for nothing."""

    is_pair = True
    _parts: list[Outcome]

    @classmethod
    def of(cls, left: Sequence[TermCode], formula: str, source: Source) -> Self:
        parts = [Outcome.of([term], formula, source) for term in left]
        for part in parts:
            if (wrong := (part.observed < 0) | (part.observed % 1 > 0)).any():
                raise DataError(
                    f"{part.name!r} is negative or fractional in {source.name_rows(wrong)}. Give counts of "
                    "successes and of failures."
                )
        successes, failures = (f"1.0 * {part.name}" for part in parts)
        outcome = cls(f"I({successes} / (({successes} + {failures}).clip(1)))", source)
        outcome.name, outcome._parts = " + ".join(part.name for part in parts), parts
        return outcome

    def counts(self, rows: Rows = ALL_ROWS, values: Values | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the successes and the trials."""
        successes, failures = (part.values(rows, values) for part in self._parts)
        return successes, successes + failures

    def take(self, rows: np.ndarray) -> Self:
        taken = super().take(rows)
        taken._parts = [part.take(rows) for part in self._parts]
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
    if not present.any():
        raise DataError(
            f"The outcome {outcome.name!r} has only brackets in its {len(source)} rows. Fit them with "
            "smm.tobit('Interval(lo, hi) ~ ...', data)."
        )
    if np.ptp(outcome.observed[present]) == 0:
        raise IdentificationError(
            f"The outcome {outcome.name!r} has one value in all {present.sum()} rows where it is observed, "
            "so there is nothing to explain. Check its coding, or use more rows."
        )


@overload
def compile_formula(formula: str, source: Source) -> tuple[Outcome, Design]: ...
@overload
def compile_formula(formula: str, source: Source, kind: type[OutcomeT]) -> tuple[OutcomeT, Design]: ...
def compile_formula(formula: str, source: Source, kind: type[Outcome] = Outcome) -> tuple[Outcome, Design]:
    """Compile both sides of ``outcome ~ terms``."""
    left, right = parse_formula(formula)
    if not left:
        raise FormulaError(f"The formula {formula!r} has no outcome. Write it as 'y ~ x + z'.")
    if left[0] in right:
        raise FormulaError(
            f"The outcome {left[0][0]!r} is also a term of {formula!r}. Remove it from the right."
        )
    return kind.of(left, formula, source), Design(right, source)
