"""Cox regression, for cause-specific and for subdistribution hazards."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from smmissing.analysis.fit import SolvedEquations
from smmissing.analysis.regression import FormulaPredictor, Regression
from smmissing.analysis.survival import Hazard, TimeToEvent
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.data.follow_up import STRATUM, read_follow_up, split_formula
from smmissing.data.intake import DataOptions
from smmissing.errors import FormulaError
from smmissing.models.base import StandardModel, constructor
from smmissing.models.details.survival import CoxDetails
from smmissing.models.survival import take_in
from smmissing.numerics.means import LinkMean, MeanFunction
from smmissing.numerics.survival.cox import Baseline, Residuals
from smmissing.numerics.survival.risk_sets import PlacedSpells
from smmissing.results.base import MarginsRequest, Results
from smmissing.results.prediction import Predictor
from smmissing.results.records import Description, Extra, TermPositions

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A row moves its own risk sets, which biases calibration by about 2 * strata / sqrt(rows) standard errors.
_MOST_STRATA_PER_ROOT_ROW = 0.2


@dataclass(frozen=True, eq=False, kw_only=True)
class Cox(TimeToEvent):
    """The partial likelihood's score."""

    title = "Cox regression"
    details = (CoxDetails,)

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> PartialLikelihood:
        weights = self.sampling.take(rows).row_weights if weights is None else weights
        has_many_strata = self.n_strata > max(_MOST_STRATA_PER_ROOT_ROW * np.sqrt(self.nobs), 1)
        kind = PartialLikelihood if values and has_many_strata else CoxSolution
        return kind(self.hazard(rows, values, weights, start))

    def maximum(self, rows: Rows, values: Values) -> float:
        """Where `rows` stack several imputations, each has risk sets of its own."""
        stratum = self.follow_up.stratum(rows, values)
        copies = np.arange(len(stratum)) // self.nobs
        return super().maximum(rows, {**values, STRATUM: stratum * (copies[-1] + 1) + copies})

    def spans(self, other: Regression) -> bool:
        def settings(each: Regression) -> tuple[object, ...]:
            assert isinstance(each, Cox)
            strata = {classes.code for classes in each.follow_up.strata}
            return each.follow_up.times, strata, each.is_efron, each.is_subdistribution

        return settings(self) == settings(other) and super().spans(other)

    @property
    def cov_types(self) -> tuple[str, ...]:
        # The subdistribution's partial likelihood is weighted, so its information is no variance.
        return ("HC3", "HC0", "HC1", *("nonrobust",) * (not self.is_subdistribution))

    @property
    def terms(self) -> TermPositions:
        return {
            t.name: slice(t.columns.start - 1, t.columns.stop - 1) for t in self.design.terms if t.factors
        }

    @property
    def means(self) -> MeanFunction:
        means = LinkMean(self.family, len(self.design.names))
        means.layout = means.layout[:, 1:]
        return means

    @property
    def predictor(self) -> Predictor:
        return RelativeHazards(self.design, self.source, self.family)

    def describe(self, method: str) -> Description:
        description = (
            super().describe(method).adding(statistics={"Ties": "Efron" if self.is_efron else "Breslow"})
        )
        if self.is_subdistribution:
            return replace(description, title="Fine-Gray regression", exponentiated="subhazard ratio")
        return replace(description, exponentiated="hazard ratio")


class RelativeHazards(FormulaPredictor):
    """Predicts the hazard relative to a row whose terms are all zero."""

    def linear(self, data: Any = None, **given: Any) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        index, exog, offset = super().linear(data, **given)
        return index, exog[:, 1:], offset


@dataclass(frozen=True, eq=False)
class _CoxCases:
    """Rows scored against the risk sets of the fitted rows. Without `placed`, they are those rows."""

    solution: _Profile
    placed: PlacedSpells | None = None
    Z: np.ndarray | None = None
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> Residuals:
        baseline = self.solution.at(theta)
        return (
            baseline.residuals
            if self.placed is None or self.Z is None
            else baseline.residuals_of(self.placed, self.Z)
        )


@dataclass(eq=False)
class _Profile:
    """The baseline hazard as a function of the coefficients. It remembers its last answer."""

    last: Baseline

    def at(self, theta: np.ndarray) -> Baseline:
        if not np.array_equal(theta, self.last.theta):
            self.last = self.last.at(theta)
        return self.last


class PartialLikelihood(SolvedEquations):
    """A row's score is its score residual."""

    has_cluster_factor = False

    def __init__(self, hazard: Hazard) -> None:
        self._hazard, self._profile = hazard, _Profile(hazard.baseline)
        self.theta, self.transform = hazard.baseline.theta, hazard.transform
        self.fitted, self.weights = _CoxCases(self._profile), hazard.baseline.weights

    def model_covariance(self) -> np.ndarray:
        return self._hazard.inverse_information

    @property
    def extras(self) -> Mapping[str, Extra]:
        return (
            {} if self._hazard.analysis.is_subdistribution else {"llf": self._hazard.baseline.log_likelihood}
        )


class CoxSolution(PartialLikelihood):
    """Other values are scored against the fitted rows' risk sets and baseline hazard."""

    def cases(self, rows: np.ndarray, values: Values) -> _CoxCases:
        Z = self._hazard.columns(rows, values)
        valid = np.isfinite(Z).all(axis=0)
        if valid.all():
            return _CoxCases(self._profile, self._hazard.place(rows, values), Z)
        # A row that is never at risk has a score of zero.
        spells = self._hazard.analysis.follow_up.spells(rows, values)
        start = np.where(valid, -np.inf if spells.start is None else spells.start, spells.stop)
        placed = self._hazard.baseline.timeline.place(
            spells._replace(start=start, status=spells.status * valid)
        )
        return _CoxCases(self._profile, placed, np.where(valid, Z, 0), valid)


class CoxModel(StandardModel[Cox]):
    """A Cox model, whose margins say what they are margins of."""

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        margins = super().margins(result, request)
        note = (
            "The mean is the hazard relative to a row whose terms are all zero. For effects on the chance of "
            "an event, use survival(times, at=, contrast=)."
        )
        margins.description = margins.description.adding(notes=[note])
        return margins


@constructor
def cox(
    formula: str,
    data: Any,
    ties: Literal["efron", "breslow"] = "efron",
    *,
    cause: Hashable | None = None,
    censored: Hashable | None = None,
    subdistribution: bool = False,
    subject: Any = None,
    **arguments: Unpack[DataOptions],
) -> CoxModel:
    """Set up a Cox model whose covariates, strata or event indicator may be missing.

    Parameters
    ----------
    formula : str
        ``Surv(time, event) ~ terms``, or ``Surv(start, stop, event)`` for late entry and for covariates that
        change. The event is 1 or True, and 0 is censoring. A term ``strata(s)`` gives each level of s its own
        baseline hazard. No time may be missing.
    data : DataFrame
    ties : {"efron", "breslow"}
    cause : optional
        The value of the event that is of interest. The others, apart from censoring, compete with it.
    censored : optional
        The value of the event that means censored, if it is not 0.
    subdistribution : bool
        Model the subdistribution hazard of `cause` (Fine and Gray 1999), and not its cause-specific hazard.
    subject : str, Series or array, optional
        Identifies the subject of start-stop rows. It is the default for ``groups``. It is not needed if
        ``groups`` are the subjects.
    **arguments
        ``auxiliary``, ``weights``, ``groups`` and the like, as for `smmissing.glm`.

    Returns
    -------
    Model
        Its methods are mi, cc, ipw and dr. Results have log hazard ratios, and also ``survival``,
        ``cumulative_incidence``, ``rmst``, ``test_proportional_hazards``, ``concordance`` and their plots.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.cox("Surv(time, status == 2) ~ age + np.log(copper)", smm.datasets.load("pbc"))
    >>> model.fit("cc").to_frame(exponentiate=True)["estimate"].round(2).tolist()
    [1.04, 2.61]
    """
    if ties not in ("efron", "breslow"):
        raise ValueError(f"ties must be 'efron' or 'breslow', not {ties!r}.")
    outcome, strata, terms = split_formula(formula)
    if not any(terms):
        raise FormulaError(
            f"The formula {formula!r} has no covariate. For curves alone, use smm.kaplan_meier."
        )
    intake, subjects = take_in(data, subject, arguments)
    follow_up = read_follow_up(outcome, strata, intake.source, cause, censored)
    if subdistribution and (cause is None or follow_up.start is not None):
        raise FormulaError(
            "subdistribution=True needs cause=, and Surv(time, event) with one row per subject from time "
            "zero. With late entry or changing covariates, model the cause-specific hazard."
        )
    settings = {"subjects": subjects, "is_efron": ties == "efron", "is_subdistribution": subdistribution}
    return CoxModel(Cox.of(formula, intake.source, follow_up, terms, **settings), intake)
