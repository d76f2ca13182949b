"""Analyses that are written as ``outcome ~ terms``."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from smmissing.analysis.base import Analysis
from smmissing.analysis.statistics import FitStatistics
from smmissing.data.arguments import read_offset
from smmissing.data.centring import Moments, Recentred, centred_quantities, recentred
from smmissing.data.design import Design, Rows, TermCode
from smmissing.data.expression import Expression, Values
from smmissing.data.outcome import Outcome, compile_formula, require_in_range
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.distributions.base import Law
from smmissing.errors import DataError, IdentificationError
from smmissing.numerics.families import Family, resolve_family
from smmissing.numerics.means import LinkMean, MeanFunction
from smmissing.numerics.scaling import spans
from smmissing.results.base import ResultParts
from smmissing.results.prediction import Predictor
from smmissing.results.records import Description, TermPositions

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Analysis):
    """An outcome explained by a design, with one coefficient for each column.

    Attributes
    ----------
    family : Family
        The outcome's distribution in the imputation model. Its link gives predictions and margins.
    offset : ndarray or None
        The offset plus the log of the exposure.
    offset_arguments : mapping
        ``offset`` and ``exposure`` as the user gave them, for predictions on new data.
    moments : mapping
        The constants of ``center()`` and ``standardize()``, where the observed values' would be wrong.
    """

    outcome_kind: ClassVar[type[Outcome]] = Outcome
    #: Whether the outcome less its prediction means anything.
    has_residuals: ClassVar[bool] = True

    formula: str
    outcome: Outcome
    design: Design
    family: Family = field(default_factory=partial(resolve_family, "gaussian"))
    offset: np.ndarray | None = None
    offset_arguments: Mapping[str, Any] = field(default_factory=dict)
    moments: Moments = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.moments and not any(isinstance(each, Recentred) for each in self.expressions):
            outcome, *known = (recentred(each, self.source, self.moments) for each in self.expressions)
            terms = [term.factors for term in self.design.terms]
            object.__setattr__(self, "design", Design(terms, self.source, known))
            if outcome is not self.outcome.expression:
                own = copy.copy(self.outcome)
                own.expression, own.observed = outcome, outcome.observed[0]
                object.__setattr__(self, "outcome", own)

    @property
    def centred(self) -> dict[str, Expression]:
        """The incomplete quantities whose `moments` the coefficients depend on."""
        is_plain = isinstance(self.distribution, Family) and self.outcome.event is None
        own = self.expressions if is_plain else self.design.expressions.values()
        return {} if self.predictor is None else centred_quantities(own, self.source)

    @classmethod
    def compile(cls, formula: str, source: Source, **fields: Any) -> Self:
        """Compile `formula` on all the rows of `source`. `fields` are the subclass's own settings."""
        outcome, design = compile_formula(formula, source, cls.outcome_kind)
        analysis = cls(source=source, formula=formula, outcome=outcome, design=design, **fields)
        require_in_range(outcome, analysis.family, source)
        if analysis.offset_arguments.get("exposure") is not None and analysis.family.link.name != "log":
            raise DataError(
                f"exposure needs the log link, not {analysis.family.link.name}. Use offset= instead."
            )
        return analysis

    @property
    def names(self) -> Sequence[str]:
        return self.design.names

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.outcome.variables + self.design.variables))

    @property
    def outcome_name(self) -> str:
        return self.outcome.variables[0] if self.outcome.name.startswith("Q(") else self.outcome.name

    @property
    def covariates(self) -> tuple[str, ...]:
        return self.design.variables

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.outcome.expression, *self.design.expressions.values()

    @property
    def own_terms(self) -> tuple[TermCode, ...]:
        return (self.outcome.expression.name,), *(term.factors for term in self.design.terms if term.factors)

    @property
    def distribution(self) -> Family | Law:
        """The model of `coded_outcome` under mi, ml and bayes. The data may overrule a family, but no law."""
        return self.family

    @property
    def coded_outcome(self) -> np.ndarray:
        return self.outcome.observed

    @property
    def has_scale(self) -> bool:
        """Whether the linear predictor is in the outcome's units, or the outcome has a free variance."""
        return self.family.has_dispersion

    @property
    def means(self) -> MeanFunction:
        """What margins are taken of."""
        return LinkMean(self.family, len(self.design.names))

    @property
    def scores_are_linear(self) -> bool:
        """Whether the scores are linear in the outcome's column, so that dr needs only its mean."""
        return False

    def arrays(
        self, rows: Rows, values: Values, *, compact: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the design, the outcome and the offset on `rows`, with `values` in place of variables.

        `compact` asks for the design as `Design.compact` gives it.
        """
        offset = None if self.offset is None else self.offset[rows]
        return (
            (self.design.compact if compact else self.design.matrix)(rows, values),
            self.outcome.values(rows, values),
            offset,
        )

    def nuisance_design(self, terms: str | Iterable[TermCode]) -> Design:
        """Compile another right-hand side on these rows, reusing the formula's own factors."""
        return Design(terms if isinstance(terms, str) else list(terms), self.source, self.expressions)

    def with_terms(self, terms: Iterable[TermCode]) -> Self:
        return replace(self, design=self.nuisance_design(terms))

    def spans(self, other: Regression) -> bool:
        """Whether this regression can match another of the same data, judged on the rows that both have."""
        _, mine, theirs = np.intersect1d(self.source.rows, other.source.rows, return_indices=True)
        outcomes = self.outcome.observed[mine], other.outcome.observed[theirs]
        offsets = [
            0.0 if each.offset is None else each.offset[at] for each, at in ((self, mine), (other, theirs))
        ]
        extra = np.broadcast_to(offsets[1] - offsets[0], len(mine))
        is_same = np.array_equal(*outcomes, equal_nan=True)
        return is_same and spans(
            self.design.matrix(mine), np.column_stack([other.design.matrix(theirs), extra])
        )

    def fit_statistics(
        self, rows: Rows, values: Values, weights: np.ndarray, params: np.ndarray
    ) -> Mapping[str, float]:
        """Return those of "llf", "rsquared" and "prsquared" that the model has, outside its `extras`."""
        return {}

    def maximum(self, rows: Rows, values: Values) -> float:
        """Return the greatest log-likelihood of some rows."""
        fit, weights = self.fit(rows, values, None), np.ones(self.nobs)[rows]
        llf = fit.extras.get("llf") or self.fit_statistics(rows, values, weights, fit.params).get("llf")
        if not isinstance(llf, float):
            raise IdentificationError(f"{self.title} has no likelihood. Use wald_test.")
        return llf

    @property
    def result_parts(self) -> ResultParts:
        parts = super().result_parts
        parts["details"] = (*self.details, *[FitStatistics] * (self.terms is not None))
        return parts

    def on_rows(self, used: np.ndarray, sampling: Sampling) -> Self:
        given = self.offset_arguments
        offset = read_offset(self.source, given.get("offset"), given.get("exposure"), used)
        return Analysis.on_rows(replace(self, offset=offset), used, sampling)

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        return replace(
            super().take(rows, sampling),
            outcome=self.outcome.take(rows),
            design=self.design.take(rows),
            offset=None if self.offset is None else self.offset[rows],
        )

    @property
    def complete_case_assumption(self) -> str:
        return "Given the covariates, whether a row is complete does not depend on its outcome."

    @property
    def row_name(self) -> str:
        """What margins call the rows that they average over."""
        return "rows"

    def describe(self, method: str) -> Description:
        event = None if self.outcome.event is None else str(self.outcome.event)
        return replace(super().describe(method), formula=self.formula, outcome=self.outcome_name, event=event)

    def describe_family(self, description: Description) -> Description:
        """Add the family, the link and the name of an exponentiated coefficient."""
        family = self.family
        ratio = ("rate ratio" if family.discrete else "mean ratio") if family.link.name == "log" else None
        if family.name == "binomial":
            ratio = {"logit": "odds ratio", "log": "risk ratio", "cloglog": "hazard ratio"}.get(
                family.link.name
            )
        return replace(
            description, family=family.name.replace("_", " "), link=family.link.name, exponentiated=ratio
        )

    @property
    def terms(self) -> TermPositions | None:
        return self.design.term_slices

    @property
    def predictor(self) -> Predictor | None:
        return FormulaPredictor(self.design, self.source, self.family, self.offset_arguments)


@dataclass(frozen=True, eq=False)
class FormulaPredictor(Predictor):
    """Predicts for new data, or for the frame of `source`. `is_on_source` says that `design` has its rows."""

    design: Design
    source: Source
    family: Family | None = None
    offset_arguments: Mapping[str, Any] = field(default_factory=dict)
    is_on_source: bool = True

    def linear(
        self, data: Any = None, *, offset: Any = None, exposure: Any = None
    ) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        source = self.source.like(self.source.frame if data is None else data)
        if data is None and self.is_on_source:
            exog = np.full((len(source), len(self.design.names)), np.nan)
            exog[self.source.rows] = self.design.matrix()
        else:
            exog = self.design.on(source)
        arguments = {"offset": offset, "exposure": exposure}
        for role, fitted in self.offset_arguments.items():
            if arguments[role] is not None or fitted is None:
                continue
            if data is not None and not (isinstance(fitted, str) and fitted in source):
                raise DataError(f"The model has an {role}, and the new data do not. Pass {role}= to predict.")
            arguments[role] = fitted
        for role, value in arguments.items():
            if value is not None and role not in self.offset_arguments:
                raise TypeError(f"This model's predictions take no {role}.")
            if isinstance(value, (int, float)):
                arguments[role] = np.full(len(source), value)
        total = read_offset(source, arguments["offset"], arguments["exposure"], needed=False)
        return source.index, exog, np.zeros(len(source)) if total is None else total
