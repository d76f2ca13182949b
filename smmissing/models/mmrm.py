"""The mixed model for repeated measures: a linear model with an unstructured covariance over visits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from smmissing.analysis.fit import Fit
from smmissing.analysis.longitudinal import LongData, Longitudinal
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.data.intake import Intake
from smmissing.data.outcome import compile_formula
from smmissing.data.sampling import Sampling
from smmissing.data.visits.layout import read_visits
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.methods.mi import fit_mi
from smmissing.methods.options import FrequentistOptions, Method, VisitImputationOptions
from smmissing.models.base import Subject, constructor
from smmissing.models.details.mmrm import VisitMeans
from smmissing.models.longitudinal import LongitudinalModel
from smmissing.numerics.em import FlatLikelihoodError, NoMaximumError
from smmissing.numerics.repeated import RepeatedDesign, RepeatedFit
from smmissing.results.base import MarginsRequest, Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.likelihood import LikelihoodFit, LikelihoodResults, fingerprint
from smmissing.results.records import Description, DfRule, Estimates, Extra

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_VISITS = 40
MOST_VISIT_COLUMNS = 6000


@dataclass(frozen=True, eq=False)
class MMRMFit(Fit):
    solution: RepeatedFit

    @property
    def params(self) -> np.ndarray:
        return self.solution.beta

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        return self.solution.cov

    @property
    def extras(self) -> Mapping[str, Extra]:
        return {"sigma": self.solution.sigma}

    @property
    def df(self) -> DfRule:
        return self.solution.satterthwaite


@dataclass(frozen=True, eq=False, kw_only=True)
class MMRM(Longitudinal):
    """Normal outcomes with an unstructured covariance over visits, by REML or else by ML."""

    title = "Mixed model for repeated measures"
    details = (VisitMeans,)

    reml: bool = True

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> MMRMFit:
        """Fit the rows, or name the visits that prevent it."""
        X, endog, _ = self.arrays(rows, values)
        repeated = RepeatedDesign(X, self.visits.subject[rows], self.visits.visit[rows], self.names)
        labels, name = self.visits.labels, self.visits.name
        together = repeated.seen.T.astype(float) @ repeated.seen
        first, second = np.unravel_index(together.argmin(), together.shape)
        if not together.min():
            raise IdentificationError(
                f"No subject is observed at both {name} = {labels[first]} ({together[first, first]:.0f} "
                f"rows) and {name} = {labels[second]} ({together[second, second]:.0f} rows), so their "
                "covariance is unknown. Merge or drop visits, and check that groups= names the subject."
            )
        try:
            return MMRMFit(repeated.fit(endog, reml=self.reml))
        except (FlatLikelihoodError, NoMaximumError) as error:
            where = " and ".join(str(labels[at]) for at in sorted({first, second}))
            raise IdentificationError(
                f"The covariance of the {len(labels)} visits cannot be estimated: it tends to a singular "
                f"matrix. The fewest subjects, {together.min():.0f}, are observed at {name} = {where}. Merge "
                "or drop sparse visits, and drop any visit whose outcome is constant, copied from another, "
                "or also a covariate (the baseline)."
            ) from error

    @property
    def cov_types(self) -> tuple[str, ...]:
        return ("nonrobust",)

    def describe(self, method: str) -> Description:
        how = "by REML" if method == "mi" else "with Satterthwaite df"
        helpers = {"Covariance over visits": f"unstructured in {self.visits.name}, {how}"}
        return super().describe(method).adding(helpers=helpers)

    def require_within_limits(self) -> None:
        n_visits, n_columns = len(self.visits.labels), len(self.names)
        if n_visits > MOST_VISITS:
            raise SizeLimitError(
                f"time {self.visits.name!r} has {n_visits:,} distinct values, and the limit is {MOST_VISITS} "
                "visits. Give the scheduled visit, not the day on which it took place."
            )
        if n_visits * n_columns > MOST_VISIT_COLUMNS:
            raise SizeLimitError(
                f"The model has {n_columns:,} coefficients and {n_visits} visits, and the limit on their "
                f"product is {MOST_VISIT_COLUMNS:,}. Merge levels, and leave the subject out of the formula."
            )


def _maximize(analysis: MMRM, *, reml: bool) -> LikelihoodResults:
    analysis = replace(analysis.available(), reml=reml)
    fit, visits, names = analysis.fit(ALL_ROWS, {}, None), analysis.visits, analysis.names
    description = replace(
        analysis.describe("reml" if reml else "ml"),
        cov_type="model-based",
        assumption="missed visits are missing at random given the covariates and the subject's "
        "observed outcomes.",
    )
    n_params = len(visits.labels) * (len(visits.labels) + 1) // 2 + (0 if reml else len(names))
    refusal = "restricted likelihoods of different formulas are not comparable, unlike those of method='ml'"
    counts = np.bincount(visits.visit).astype(float)
    data = fingerprint({analysis.outcome.name: analysis.outcome.observed, "the visits": counts})
    result = LikelihoodResults(
        Estimates(names, fit.params, fit.solution.cov, fit.df),
        description,
        LikelihoodFit(fit.solution.history, n_params, visits.n_subjects, data, refusal if reml else None),
        **analysis.result_parts,
    )
    result.extras = [fit.extras]
    return result


METHODS = {
    "reml": Method(partial(_maximize, reml=True), FrequentistOptions),
    "ml": Method(partial(_maximize, reml=False), FrequentistOptions),
    "mi": Method(fit_mi, VisitImputationOptions),
}


class MMRMModel(LongitudinalModel[MMRM]):
    """Long data with a formula. Made by `mmrm`."""

    @overload
    def fit(
        self, method: Literal["reml", "ml"] = "reml", **options: Unpack[FrequentistOptions]
    ) -> LikelihoodResults: ...
    @overload
    def fit(self, method: Literal["mi"], **options: Unpack[VisitImputationOptions]) -> ImputedResults: ...
    def fit(self, method: str = "reml", **options: Any) -> Results:
        """Fit the model. The model and the data stay as they are.

        Parameters
        ----------
        method : {"reml", "ml", "mi"}
            Restricted or ordinary maximum likelihood, both with Satterthwaite degrees of freedom, or multiple
            imputation, which also keeps subjects who lack a covariate.
        **options
            For "mi", those of `smmissing.gee`: ``m``, ``models``, ``delta``, ``assume``, ``reference``,
            ``rng``, ``n_jobs`` and ``progress``. Each method takes ``cov_type="bootstrap"``.

        Returns
        -------
        Results
            With the attributes of `VisitMeans`.
        """
        return self.run(method, options)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        raise TypeError(
            "A model for repeated measures has means() and contrasts() in place of get_margeff()."
        )

    def subject(self, result: Results) -> Subject:
        naive = partial(self.run, "reml", {}) if result.method == "mi" else None
        return replace(super().subject(result), naive=naive)


@constructor
def mmrm(
    formula: str, data: Any, *, groups: Any, time: Any, auxiliary: str | Sequence[str] | None = None
) -> MMRMModel:
    """Set up a mixed model for repeated measures: normal outcomes with an unstructured covariance.

    Parameters
    ----------
    formula : str
        The mean model, such as ``"y ~ baseline + arm * C(visit)"``.
    data : DataFrame
        One row for each subject and visit, in any order. A missed visit may be a NaN or an absent row.
    groups : str, Series or array
        The subject.
    time : str, Series or array
        The scheduled visit, with up to 40 distinct values.
    auxiliary : list of str, optional
        Columns outside the formula that predict dropout or the missing values. Only "mi" reads them.

    Returns
    -------
    Model
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> trial = smm.datasets.load("btheb")
    >>> result = smm.mmrm("bdi ~ bdi_pre + treatment * C(month)", trial, groups="id", time="month").fit()
    >>> len(result.contrasts("treatment"))
    4
    """
    intake = Intake(data, auxiliary=auxiliary)
    long = LongData(formula, intake.source, groups, time)
    if not long.available.any():
        raise DataError(
            f"None of the {len(long.source)} rows has the outcome and every covariate. Remove a covariate, "
            "or copy baseline values to each of a subject's rows."
        )
    visits, rows = read_visits(long.source, groups, time, long.available), long.available_source
    outcome, design = compile_formula(formula, rows)
    analysis = MMRM(source=rows, formula=formula, outcome=outcome, design=design, data=long, visits=visits)
    analysis.require_within_limits()
    return MMRMModel(analysis, intake, METHODS)
