"""The two formulas of a treatment effect, compiled together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.design import Design, TermCode, parse_formula
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome, compile_formula, require_in_range
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError
from smmissing.numerics.families import Family

if TYPE_CHECKING:
    from typing_extensions import Self

MOST_ARMS = 20


class Treatment(Outcome):
    """The left side of the treatment formula. Its values are codes from zero for the `levels`."""

    def _read_levels(self, source: Source) -> None:
        expression = self.expression
        seen = expression.observed[..., ~expression.is_undefined(expression.observed)]
        self.levels, values = expression.levels or (0, 1), np.unique(seen).tolist()
        if values != list(range(len(self.levels))) or not 2 <= len(values) <= MOST_ARMS:
            shown = list(expression.levels or values)[:6] if len(values) > 1 else "all the same"
            raise DataError(
                f"The treatment {self.name!r} must be 0 and 1, or have from two levels to {MOST_ARMS}, but "
                f"its values in {seen.shape[-1]} rows are {shown}. Name the treated, as in I({self.name} == "
                f"...), or write C({self.name}) to compare each value with the first."
            )
        if expression.recipes:
            raise DataError(
                f"The treatment {self.name!r} is derived from incomplete columns. Write the computation in "
                "the formula, inside I(), or complete the data first with smm.impute(data, rules=...)."
            )
        self.event = None if expression.levels is None else self.levels[1]

    @property
    def is_binary(self) -> bool:
        return len(self.levels) == 2

    @property
    def labels(self) -> list[str]:
        return ["untreated", "treated"] if self.is_binary else list(map(str, self.levels))


@dataclass(frozen=True, eq=False, kw_only=True)
class TreatmentRegression(Regression):
    """An outcome given a `treatment` and the terms of both the user's formulas.

    Attributes
    ----------
    outcome_model : Design
        To be fitted in each arm.
    confounders : Design
        The terms of both formulas that do not read the treatment.
    settings : tuple of dict
        The values of the treatment's column in each arm, if the outcome model reads it.
    response_model : Design or None
        None if the outcome is complete, or is imputed.
    """

    treatment: Treatment
    treatment_model: Design
    outcome_model: Design
    confounders: Design
    settings: tuple[dict[str, float], ...]
    response_model: Design | None = None

    @classmethod
    def of(cls, outcome_formula: str, treatment_formula: str, source: Source, family: Family) -> Self:
        outcome, written = compile_formula(outcome_formula, source)
        require_in_range(outcome, family, source)
        treatment, assignment = _compile_treatment(treatment_formula, source, outcome, written)
        in_arm = _without_treatment(written, treatment)
        known = [treatment.expression, *written.expressions.values(), *assignment.expressions.values()]
        terms = _distinct([(), (treatment.name,), *in_arm, *(term.factors for term in assignment.terms)])
        design, outcome_model = Design(terms, source, known), Design(in_arm, source, known)
        treated = design.terms_of(treatment.variables)
        return cls(
            source=source,
            formula=outcome_formula,
            outcome=outcome,
            design=design,
            family=family,
            treatment=treatment,
            treatment_model=assignment,
            outcome_model=outcome_model,
            confounders=Design([term.factors for term in design.terms if term not in treated], source, known),
            settings=_settings(treatment, outcome_model, source),
        )

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        return replace(
            super().take(rows, sampling),
            treatment=self.treatment.take(rows),
            treatment_model=self.treatment_model.take(rows),
            outcome_model=self.outcome_model.take(rows),
            confounders=self.confounders.take(rows),
            response_model=self.response_model and self.response_model.take(rows),
        )

    def outcomes(self, values: Values) -> np.ndarray:
        return self.outcome.values(values=values) if self.response_model is None else self.outcome.observed

    def arms(self, values: Values) -> np.ndarray:
        """Mark each row's arm, with shape (rows, arms)."""
        return self.treatment.values(values=values)[:, None] == np.arange(len(self.treatment.levels))

    def crossed(self, terms: Sequence[TermCode]) -> list[TermCode]:
        """Return the product of the treatment with each of `terms` that does not read it."""
        expressions, own = self.design.expressions, set(self.treatment.variables)
        reads = {code: set(expression.variables) for code, expression in expressions.items()}
        return [(self.treatment.name, *t) for t in terms if t and not any(own & reads[c] for c in t)]


def _settings(treatment: Treatment, outcome_model: Design, source: Source) -> tuple[dict[str, float], ...]:
    read = [name for name in treatment.variables if name in outcome_model.variables]
    settings: tuple[dict[str, float], ...] = tuple({} for _ in treatment.levels)
    for name in read:
        for arm, setting in enumerate(settings):
            values = source.variable(name).values[treatment.observed == arm]
            if np.ptp(values) > 0:
                raise FormulaError(
                    f"The outcome formula reads {name!r}, which defines the treatment "
                    f"{treatment.name!r} and varies within an arm. Remove it: the outcome model is "
                    "fitted in each arm."
                )
            setting[name] = values[0]
    return settings


def _compile_treatment(
    formula: str, source: Source, outcome: Outcome, written: Design
) -> tuple[Treatment, Design]:
    left = parse_formula(formula)[0]
    if len(left) != 1 or len(left[0]) != 1:
        raise FormulaError(f"The treatment formula {formula!r} must have the form 'treatment ~ x + z'.")
    treatment, assignment = compile_formula(formula, source, Treatment)
    results = [
        name for name in outcome.variables if name not in written.variables and len(outcome.variables) == 1
    ]
    for name in (*results, *treatment.variables):
        if name in assignment.variables or (name in results and name in treatment.variables):
            raise FormulaError(
                f"The treatment formula reads {name!r} as a confounder or as both sides. Remove it."
            )
    return treatment, assignment


def _without_treatment(written: Design, treatment: Outcome) -> list[TermCode]:
    """Return the outcome model's terms within one arm, where a factor that is the treatment is constant."""
    is_column = treatment.expression.is_raw
    constant = {
        code
        for code, expression in written.expressions.items()
        if code == treatment.name or (is_column and expression.variables == treatment.variables)
    }
    return _distinct([(), *(tuple(c for c in term.factors if c not in constant) for term in written.terms)])


def _distinct(terms: Sequence[TermCode]) -> list[TermCode]:
    return list({frozenset(term): term for term in terms}.values())
