"""An analysis model bound to its rows: what every method is written against."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
import pandas as pd

from smmissing.analysis.fit import Cases, Fit, SolvedEquations, SubpopulationEquations, require_spare_rows
from smmissing.data.design import ALL_ROWS, Rows, TermCode
from smmissing.data.expression import Expression, Values
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.data.survey import Replicated
from smmissing.errors import DataError
from smmissing.numerics.equations import Evaluate, FunctionTerms, solve_equations
from smmissing.results.base import Details, ResultParts
from smmissing.results.prediction import Predictor
from smmissing.results.records import Description, Estimate, TermPositions

if TYPE_CHECKING:
    from typing_extensions import Self

    from smmissing.models.base import AnalysisModel

# Clusters times squared coefficients. Past this a default leverage correction would cost more than the fit.
_MOST_LEVERAGE_VALUES = 20_000_000
_OUTSIDE_PANEL = "{:,} rows were left out because a lag or lead falls outside the panel's times."


@dataclass(frozen=True, eq=False, kw_only=True)
class Analysis(ABC):
    """What the user would fit if nothing were missing, on the rows that one fit uses.

    A subclass gives its `names` and `variables`, and either `equations` with `start`, or its own `fit`.

    Attributes
    ----------
    auxiliary : tuple of str
        Further columns, for the response and imputation models alone.
    subset : Expression or None
        The condition of a subpopulation, if it reads missing values. Otherwise the rows are only its members.
    model : Model or None
        The model that results refer to.
    """

    title: ClassVar[str]
    #: Whether every unit that could lack a value has a row. A missed visit may have none.
    has_every_row: ClassVar[bool] = True
    #: What this model's results add to those of their method.
    details: ClassVar[tuple[type[Details], ...]] = ()

    source: Source
    sampling: Sampling = field(default_factory=lambda: Sampling(0))
    auxiliary: tuple[str, ...] = ()
    subset: Expression | None = None
    model: AnalysisModel | None = None

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The names of the parameters."""

    @property
    @abstractmethod
    def variables(self) -> tuple[str, ...]:
        """The columns that a complete row has."""

    def equations(self, rows: Rows, values: Values) -> Evaluate:
        """Return each row's estimating functions, as a function of the parameters.

        `values` replaces variables, one value for each of `rows`.
        """
        raise NotImplementedError

    def start(self, rows: Rows, values: Values) -> np.ndarray:
        """Return parameters from which to solve `equations`."""
        return np.zeros(len(self.names))

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> Fit:
        """Fit `rows`, which have no gaps once `values` fill them. `weights` has a value for each of them.

        `start` holds estimates from similar data. With it, an error far below Monte Carlo noise is allowed.
        """
        weights = self.sampling.take(rows).row_weights if weights is None else weights
        require_spare_rows(len(self.names), len(weights))
        theta = self.start(rows, values) if start is None else start
        solved = solve_equations(
            self.equations(rows, values), theta, weights, self.names, is_near=start is not None
        )
        return NumericalSolution(self, *solved, weights)

    def estimate(
        self, rows: Rows, values: Values, cov_type: str, start: np.ndarray | None = None
    ) -> Estimate:
        """Return the numbers of an ordinary fit, which are small enough to keep for each imputation."""
        rows, values = self.in_subset(rows, values)
        sampling = self.sampling.take(rows)
        fit = self.fit(rows, values, sampling.weights, start)
        if not isinstance(sampling, Replicated):
            return Estimate(fit.params, fit.covariance(cov_type, sampling), fit.extras, fit.df)
        positions, refits = np.arange(self.nobs)[rows], []
        for kept, design in sampling.replicates():
            own = {name: column[kept] for name, column in values.items()}
            refits.append(
                self.take(positions[kept], design).fit(ALL_ROWS, own, design.weights, fit.params).params
            )
        return Estimate(fit.params, sampling.combine(np.array(refits) - fit.params), fit.extras)

    def fit_completed(self, values: Values, start: np.ndarray | None = None) -> Fit:
        """Fit a completed data set, in which `values` has every row."""
        rows, own = self.in_subset(ALL_ROWS, values)
        fit = self.fit(rows, own, self.sampling.take(rows).weights, start)
        has_scores = isinstance(fit, SolvedEquations) and type(fit).cases is not SolvedEquations.cases
        if self.subset is not None and has_scores:
            return SubpopulationEquations(cast("SolvedEquations", fit), self.members)
        return fit

    def members(self, rows: Rows, values: Values) -> np.ndarray:
        """Mark those of `rows` that are in the subpopulation, with `values` in place of variables."""
        if self.subset is None:
            return np.ones(self.nobs, dtype=bool)[rows]
        own = {
            v: values[v] if v in values else self.source.variable(v).values[rows]
            for v in self.subset.variables
        }
        return self.subset.evaluate(own) == 1

    def in_subset(self, rows: Rows, values: Values) -> tuple[Rows, Values]:
        """Return those rows alone, with their values."""
        if self.subset is None:
            return rows, values
        kept = np.flatnonzero(self.members(rows, values))
        return np.arange(self.nobs)[rows][kept], {name: column[kept] for name, column in values.items()}

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the analysis names. Where one is derived, `variables` has its inputs instead."""
        return tuple(dict.fromkeys(c for e in self.expressions for c in e.columns)) or self.variables

    @property
    def nobs(self) -> int:
        return len(self.source)

    @cached_property
    def incomplete(self) -> tuple[str, ...]:
        """Those of `variables`, and of the subset's, that have missing values."""
        names = dict.fromkeys(self.variables + (() if self.subset is None else self.subset.variables))
        return tuple(name for name in names if self.source.variable(name).missing.any())

    @cached_property
    def complete(self) -> np.ndarray:
        """Marks the rows that have all of `variables`."""
        return ~self.source.any_missing(self.incomplete)

    @property
    def complete_rows(self) -> Rows:
        return ALL_ROWS if self.complete.all() else np.flatnonzero(self.complete)

    @property
    def outcome_name(self) -> str:
        """What heads a table's column."""
        return self.title.split()[-1].lower()

    @property
    def covariates(self) -> tuple[str, ...]:
        """The variables that are conditioned on, and not explained."""
        return ()

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """The compiled factors of `own_terms`, which show each variable's scale and domain."""
        return ()

    @property
    def own_terms(self) -> tuple[TermCode, ...]:
        """The terms, the outcome among them, that default response and working models reuse."""
        return ()

    @property
    def fewest_cases(self) -> int:
        """How many cases must be scored at once to repay the work that is the same for any number."""
        return 8 * len(self.names)

    def is_linear_in(self, variable: str) -> bool:
        """Whether the estimates are linear, and their covariance quadratic, in a variable's values."""
        return False

    def on_rows(self, used: np.ndarray, sampling: Sampling) -> Self:
        """Return the analysis of the marked rows of the user's data."""
        return replace(self, sampling=sampling) if used.all() else self.take(np.flatnonzero(used), sampling)

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        """Return the analysis of the given positions, which may repeat. Names, levels and knots stay."""
        subset, sampling = self.subset and self.subset.take(rows), sampling or self.sampling.take(rows)
        return replace(self, source=self.source.take(rows), sampling=sampling, subset=subset)

    def available(self) -> Self:
        """Return the form of the analysis whose complete rows cc fits."""
        return self

    @property
    def resampling(self) -> Sampling:
        """The design from which the bootstrap draws."""
        return self.sampling

    def resample(self, rows: np.ndarray, sampling: Sampling) -> Self:
        """Return the analysis of a draw from `resampling`."""
        taken = self.take(rows, sampling)
        taken.source.namespace = self.source.namespace.frozen()
        return taken

    def detached(self) -> Self:
        """Return the analysis without its model and the unread columns, to be sent to a worker."""
        return replace(self, source=self.source.narrowed(), model=None)

    @property
    def cov_types(self) -> tuple[str, ...]:
        """The covariances of an ordinary fit. HC2 for clusters needs a symmetric Jacobian."""
        return ("HC0", "HC1", "HC2", "HC3") if self.sampling.groups is None else ("HC0", "HC1", "HC3")

    def read_cov_type(self, cov_type: str | None, allowed: Sequence[str] | None = None) -> str:
        """Check the option ``cov_type``. The default is HC3 where it is defined, and else HC0."""
        allowed = [name for name in allowed or self.cov_types if name in self.cov_types]
        if not self.sampling.has_leverage:
            allowed = [name for name in allowed if name not in ("HC2", "HC3")]
        if cov_type is None:
            is_dear = (self.sampling.n_clusters or 0) * len(self.names) ** 2 > _MOST_LEVERAGE_VALUES
            return next((name for name in ("HC3", "HC0")[is_dear:] if name in allowed), allowed[0])
        if cov_type not in allowed:
            raise DataError(f"cov_type must be one of {', '.join(allowed)} or bootstrap; got {cov_type!r}.")
        return cov_type

    def covariance_name(self, cov_type: str) -> str:
        return self.sampling.covariance_name(cov_type)

    def df(self, sampling: Sampling, cov_type: str) -> float:
        """Return the degrees of freedom of an ordinary fit to rows with this design."""
        return sampling.df(np.inf)

    @property
    def complete_case_assumption(self) -> str:
        return "The equations have mean zero among the complete rows."

    def describe(self, method: str) -> Description:
        """Return what any summary of this analysis says."""
        source = self.source if self.model is None else self.model.source
        outside = int(source.in_scope(()).sum() - source.in_scope(self.variables).sum())
        return Description(
            title=self.title,
            method=method,
            nobs=self.nobs,
            nobs_supplied=len(self.source.frame),
            nobs_complete=int(self.complete.sum()),
            clusters=None if self.sampling.has_own_variance else self.sampling.n_clusters,
            statistics=self.sampling.statistics,
            helpers={}
            if self.model is None or not self.model.intake.condition
            else {"Subpopulation": self.model.intake.condition},
            notes=[_OUTSIDE_PANEL.format(outside)] if outside else [],
        )

    @property
    def terms(self) -> TermPositions | None:
        """The parameters that are tested together. By default each stands alone."""
        return None

    @property
    def extra_levels(self) -> Mapping[str, pd.Index]:
        """The labels along the last axis of those of a fit's extras that have a value for each cluster."""
        return {}

    @property
    def predictor(self) -> Predictor | None:
        return None

    @property
    def result_parts(self) -> ResultParts:
        return ResultParts(
            model=self.model, analysis=self, terms=self.terms, predictor=self.predictor, details=self.details
        )


@dataclass(frozen=True, eq=False)
class _FunctionCases:
    evaluate: Evaluate
    steps: np.ndarray
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> FunctionTerms:
        valid = self.valid
        if valid is None:
            return FunctionTerms(self.evaluate, theta, self.steps)
        return FunctionTerms(lambda at: np.where(valid[:, None], self.evaluate(at), 0.0), theta, self.steps)


class NumericalSolution(SolvedEquations):
    """The root of an analysis's `equations`, which are differentiated numerically."""

    def __init__(
        self, analysis: Analysis, terms: FunctionTerms, jacobian: np.ndarray, weights: np.ndarray
    ) -> None:
        self._analysis, self._terms, self._jacobian = analysis, terms, jacobian
        self.theta, self.transform, self.weights = terms.theta, np.eye(len(terms.theta)), weights
        self.fitted = _FunctionCases(terms.evaluate, terms.steps)

    @property
    def spread(self) -> np.ndarray:
        return self._terms.spread(self.weights, self._jacobian)

    def cases(self, rows: np.ndarray, values: Values) -> Cases:
        evaluate = self._analysis.equations(rows, values)
        valid = np.asarray(np.isfinite(evaluate(self.theta)).all(axis=1))
        return _FunctionCases(evaluate, self._terms.steps, None if valid.all() else valid)
