"""Accelerated failure time models: a linear model for the logarithm of a censored time."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import pandas as pd

from smmissing.analysis.censored import LatentRegression
from smmissing.analysis.linearised import Linearisation
from smmissing.analysis.survival import TimeToEvent
from smmissing.analysis.survival_checks import ranking_concordance
from smmissing.analysis.survival_curves import CurveRequest
from smmissing.data.design import ALL_ROWS, Design, Rows, TermCode
from smmissing.data.expression import Expression, Values
from smmissing.data.follow_up import FollowUp, read_follow_up, split_formula
from smmissing.data.intake import DataOptions
from smmissing.data.outcome import Outcome
from smmissing.data.sampling import Sampling
from smmissing.distributions.log_times import LogTimes
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.imputation.setup import Setup, set_up
from smmissing.imputation.survival import set_up_follow_up
from smmissing.joint.formula_plan import Models
from smmissing.margins.estimate import get_margeff
from smmissing.margins.population import find_population
from smmissing.margins.statistics import estimate_statistic
from smmissing.methods.options import Method
from smmissing.models.base import ALL_METHODS, StandardModel, constructor
from smmissing.models.details.curves import Curves, Scenarios
from smmissing.models.details.survival import concordance_row
from smmissing.models.survival import take_in
from smmissing.numerics.intervals import EXTREME_VALUE, LOGISTIC, NORMAL
from smmissing.numerics.means import MeanFunction
from smmissing.numerics.survival.concordance import Ranking
from smmissing.numerics.survival.parametric import FailureChances, MedianTime
from smmissing.numerics.survival.risk_sets import EVENT, Timeline
from smmissing.results.base import MarginsRequest
from smmissing.results.records import Description, Estimates
from smmissing.results.weighted import WeightingOptions
from smmissing.weighting.base import InverseWeights
from smmissing.weighting.survival import weigh_follow_up
from smmissing.weighting.weigh import weigh

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

ERRORS = {
    "weibull": EXTREME_VALUE,
    "lognormal": NORMAL,
    "loglogistic": LOGISTIC,
    "exponential": EXTREME_VALUE,
}


class CensoredTime(Outcome):
    """``Surv(time, event)`` as the one number that `LogTimes` takes."""

    def __init__(self, follow_up: FollowUp, law: LogTimes, log_time: Expression) -> None:
        self.name, self.variables, self.expression = follow_up.name, follow_up.variables, log_time
        self._follow_up, self._codes = follow_up, law.codes
        self.observed = self.values()

    def values(self, rows: Rows = ALL_ROWS, values: Values | None = None) -> np.ndarray:
        status = self._follow_up.spells(rows, values).status
        return np.where(
            status < 0, np.nan, np.where(status == EVENT, self._codes[0, rows], self._codes[1, rows])
        )

    def take(self, rows: np.ndarray) -> Self:
        taken = copy.copy(self)
        taken.expression, taken.observed = self.expression.take(rows), self.observed[rows]
        taken._follow_up, taken._codes = self._follow_up.take(rows), self._codes[:, rows]
        return taken


class ParametricCurves(Curves):
    """Curves are predictive margins of the fitted distribution, and may run past the follow-up.

    Examples
    --------
    >>> import smmissing as smm
    >>> pbc = smm.datasets.load("pbc").assign(years=lambda d: d.time / 365.25)
    >>> result = smm.aft("Surv(years, status == 2) ~ age", pbc, "weibull").fit("cc")
    >>> round(float(result.concordance()["estimate"]), 2)
    0.62
    """

    _is_step = False

    @property
    def _analysis(self) -> AcceleratedFailure:
        return cast("AcceleratedFailure", self.result.analysis)

    @property
    def _events(self) -> TimeToEvent:
        return self._analysis.events

    def _last_time(self, scenario: object) -> float:
        return np.inf

    def _used(self) -> Iterator[tuple[Rows, Values]]:
        if self.result.method in ("ml", "bayes"):
            events = self._events
            return iter(
                [(ALL_ROWS, {name: events.source.variable(name).values for name in events.incomplete})]
            )
        return super()._used()

    def _estimate(self, request: CurveRequest, scenarios: Scenarios) -> Estimates:
        analysis = self._analysis
        means = FailureChances(analysis.layout, analysis.law.errors, request.times, request.is_area)
        at = {} if scenarios.labels.empty else scenarios.labels
        asked = MarginsRequest(at, None, None, False, True)
        return get_margeff(self.result, replace(find_population(self.result), means=means), asked).estimates

    def concordance(self, alpha: float = 0.05) -> pd.Series:
        """Harrell's C index: estimate, std_error, conf_low and conf_high. Not under ml or bayes.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        if self.result.method in ("ml", "bayes") and self._analysis.incomplete:
            raise TypeError("The C index needs a value of every covariate in each row. Use method='mi'.")

        def statistic(
            analysis: AcceleratedFailure, rows: Rows, values: Values, weights: np.ndarray, start: Any
        ) -> Linearisation:
            follow_up, design = analysis.events.follow_up, analysis.design
            timeline, slopes = Timeline(follow_up.spells(rows, values)), start[: len(design.names)]
            return ranking_concordance(
                lambda *at: Ranking(timeline.place(follow_up.spells(*at)), -design.matrix(*at) @ slopes),
                rows,
                values,
                weights,
            )

        return concordance_row(estimate_statistic(self.result, statistic), alpha)


@dataclass(frozen=True, eq=False, kw_only=True)
class AcceleratedFailure(LatentRegression):
    """The log time is a linear predictor plus an error. `events` has the same rows as hazards see them."""

    title = "Accelerated failure time"
    details = (ParametricCurves,)
    has_residuals = False

    law: LogTimes
    timing: TimeToEvent

    @cached_property
    def events(self) -> TimeToEvent:
        return replace(
            self.timing,
            source=self.source,
            sampling=self.sampling,
            auxiliary=self.auxiliary,
            design=self.design,
        )

    @property
    def names(self) -> Sequence[str]:
        return super().names if self.law.has_scale else self.design.names

    @property
    def reporting(self) -> tuple[np.ndarray, np.ndarray]:
        matrix, shift = super().reporting
        return matrix[: len(self.names)], shift[: len(self.names)]

    @property
    def layout(self) -> np.ndarray:
        """Takes the parameters to the coefficients and the log scale."""
        return np.eye(len(self.design.names) + 1, len(self.names))

    @property
    def means(self) -> MeanFunction:
        return MedianTime(self.layout, self.law.errors)

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return *super().expressions, *self.timing.class_factors

    @property
    def own_terms(self) -> tuple[TermCode, ...]:
        return *super().own_terms, *((each.name,) for each in self.timing.class_factors)

    def on_rows(self, used: np.ndarray, sampling: Sampling) -> Self:
        analysis = super().on_rows(used, sampling)
        analysis.timing.follow_up.require_valid(analysis.source)
        return analysis

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        taken = super().take(rows, sampling)
        return replace(taken, timing=self.timing.take(rows, taken.sampling))

    def detached(self) -> Self:
        return replace(super().detached(), timing=self.timing.detached())

    @property
    def complete_case_assumption(self) -> str:
        return self.timing.complete_case_assumption

    def describe(self, method: str) -> Description:
        description = super().describe(method).adding(statistics=self.events.describe(method).statistics)
        return replace(description, family=self.law.name, exponentiated="time ratio")


@set_up.register
def _set_up(analysis: AcceleratedFailure, models: Models) -> Setup:
    """Covariates are imputed under free-form hazards, unless the user has named every model.

    A parametric distribution seldom fits real times, and its misfit would pass into the imputed values.
    """
    if not np.isnan(analysis.outcome.observed).any():
        setup = set_up.dispatch(LatentRegression)(analysis, models)
        if not setup.plan.nodes[-1].may_add_terms:
            return setup
    return replace(set_up_follow_up(analysis.events, models), analysis=analysis)


@weigh.register
def _weigh(analysis: AcceleratedFailure, options: WeightingOptions) -> InverseWeights:
    return weigh_follow_up(analysis, analysis.events, options)


class AFTModel(StandardModel[AcceleratedFailure]):
    """A parametric survival model. Its likelihood has no place for a time of unknown status."""

    def method(self, name: str) -> Method:
        analysis = self.analysis()
        if name in ("ml", "bayes") and (unknown := np.isnan(analysis.outcome.observed)).any():
            raise IdentificationError(
                f"The event is missing in {analysis.source.name_rows(unknown)}. Under method={name!r} that "
                "would need a model of the censoring too. Use method='mi', 'ipw' or 'dr'."
            )
        return super().method(name)


@constructor
def aft(
    formula: str,
    data: Any,
    distribution: Literal["weibull", "lognormal", "loglogistic", "exponential"] = "weibull",
    **arguments: Unpack[DataOptions],
) -> AFTModel:
    """Set up a parametric survival model whose covariates or event indicator may be missing.

    Parameters
    ----------
    formula : str
        ``Surv(time, event) ~ terms``. Times are positive. The event is 1 or True, and 0 is censoring.
    data : DataFrame
    distribution : {"weibull", "lognormal", "loglogistic", "exponential"}
    **arguments
        ``auxiliary``, ``weights``, ``groups`` and the like, as for `smmissing.glm`.

    Returns
    -------
    Model
        It has all six methods. Results have log time ratios, and then ``"log(scale)"`` unless the times are
        exponential. Predictions and margins are of the median time. Results also have ``survival``,
        ``cumulative_incidence``, ``rmst``, ``concordance`` and plots of the curves.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.aft("Surv(time, status == 2) ~ age + np.log(copper)", smm.datasets.load("pbc"))
    >>> list(model.fit("ml").params.index)
    ['Intercept', 'age', 'np.log(copper)', 'log(scale)']
    """
    if distribution not in ERRORS:
        raise ValueError(f"distribution must be one of {', '.join(map(repr, ERRORS))}, not {distribution!r}.")
    name, strata, terms = split_formula(formula)
    intake = take_in(data, None, arguments)[0]
    source = intake.source
    follow_up = read_follow_up(name, (), source, None, None)
    if strata or follow_up.start is not None:
        raise FormulaError(
            "aft takes Surv(time, event), without strata. For those, and for late entry, use smm.cox."
        )
    follow_up.take(known := np.flatnonzero(~np.isnan(follow_up.stop))).require_valid(source.take(known))
    if (follow_up.stop == 0).any():
        raise DataError(
            f"The time {follow_up.times[0]!r} is zero in {source.name_rows(follow_up.stop == 0)}, where its "
            "logarithm is needed. Give these a small positive time, such as half a unit, or use smm.cox."
        )
    log_time = Expression(f"np.log({follow_up.times[0]})", source)
    law = LogTimes(log_time.observed[0], follow_up.status, ERRORS[distribution], distribution, () in terms)
    timing = TimeToEvent.of(formula, source, follow_up, terms)
    analysis = AcceleratedFailure(
        source=source,
        formula=formula,
        outcome=CensoredTime(follow_up, law, log_time),
        design=Design(terms, source, timing.expressions),
        law=law,
        centre=law.centre,
        timing=timing,
    )
    return AFTModel(analysis, intake, ALL_METHODS)
