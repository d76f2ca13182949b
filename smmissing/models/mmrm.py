"""The mixed model for repeated measures: a linear model with a covariance over visits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pandas as pd

from smmissing.analysis.events import EventOptions
from smmissing.analysis.longitudinal import LongData, Longitudinal
from smmissing.analysis.mmrm import COVARIANCE_LABEL, NormalVisits, structure_name
from smmissing.data.design import ALL_ROWS
from smmissing.data.intake import FlatIntake
from smmissing.data.outcome import compile_formula
from smmissing.data.rules import Rules
from smmissing.data.visits.layout import read_visits
from smmissing.errors import DataError
from smmissing.methods.conditional_mean import AT_RANDOM, Delta, fit_conditional_mean
from smmissing.methods.mi import fit_mi
from smmissing.methods.options import FrequentistOptions, Method
from smmissing.methods.weighted import fit_ipw
from smmissing.models.base import Subject, constructor
from smmissing.models.details.labels import flattened
from smmissing.models.details.visit_means import VisitMeans
from smmissing.models.gee import GEE
from smmissing.models.longitudinal import (
    LongitudinalModel,
    ShiftedDropoutOptions,
    VisitImputationOptions,
    refuse_arguments,
)
from smmissing.numerics.repeated import RepeatedFit
from smmissing.results.base import Details, MarginsRequest, Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.likelihood import LikelihoodFit, LikelihoodResults, fingerprint
from smmissing.results.records import Estimates, Table
from smmissing.results.weighted import WeightedResults

if TYPE_CHECKING:
    from typing_extensions import Never, Unpack

_INFERENCE = {
    "satterthwaite": (RepeatedFit.satterthwaite, "model-based", "Satterthwaite"),
    "kenward_roger": (RepeatedFit.kenward_roger, "Kenward-Roger", "Kenward-Roger"),
}


class VisitCovariance(Details):
    """The estimated covariance over visits."""

    @property
    def cov_struct(self) -> str:
        """The structure that was fitted: under mi, to most of the completed data sets."""
        return str(pd.Series([each["structure"] for each in self.result.extras]).mode()[0])

    @property
    def cov_visits(self) -> pd.DataFrame:
        """The covariance of a subject's outcomes given the covariates, averaged over any imputations.

        With ``cov_by`` it has a block of rows for each level.
        """
        analysis = self.result.analysis
        assert isinstance(analysis, NormalVisits)
        labels = pd.Index(analysis.visits.labels, name=analysis.visits.name)
        blocks = [pd.DataFrame(sigma, labels, labels) for sigma in self.result.mean_extra("sigma")]
        arms = np.ravel(self.result.extras[0]["arms"]).tolist()
        return blocks[0] if analysis.cov_by is None else pd.concat(blocks, keys=arms, names=[analysis.cov_by])

    def _tables(self, alpha: float) -> Sequence[Table]:
        return [Table(flattened(self.cov_visits).rename(columns=str), COVARIANCE_LABEL)]

    def _notes(self) -> Sequence[str]:
        analysis = self.result.analysis
        assert isinstance(analysis, NormalVisits)
        counts = Counter(str(each["structure"]) for each in self.result.extras)
        if self.result.completions is None or len(analysis.structures) == 1:
            return []
        used = ", ".join(f"{structure_name(name)} in {count}" for name, count in counts.items())
        return [f"Note: The covariance was {used} of the completed data sets."]


@dataclass(frozen=True, eq=False, kw_only=True)
class MMRM(NormalVisits):
    title = "Mixed model for repeated measures"
    details = (VisitMeans, VisitCovariance)


class RemlOptions(FrequentistOptions, total=False):
    df: Literal["satterthwaite", "kenward_roger"]


class ConditionalMeanOptions(EventOptions, total=False):
    delta: Delta
    n_jobs: int | None
    progress: bool | None


def _maximize(reml: bool, analysis: MMRM, *, df: str = "satterthwaite") -> LikelihoodResults:
    if df not in _INFERENCE:
        raise ValueError(f"df must be one of {', '.join(map(repr, _INFERENCE))}, not {df!r}.")
    analysis = replace(analysis.available(), reml=reml)
    fit, visits, names = analysis.fit(ALL_ROWS, {}, None), analysis.visits, analysis.names
    inference, cov_type, df_name = _INFERENCE[df]
    description = fit.describe(analysis.describe("reml" if reml else "ml"))
    description = replace(
        description.adding(helpers={"Degrees of freedom": df_name}), cov_type=cov_type, assumption=AT_RANDOM
    )
    n_params = len(fit.solution.best.theta) + (0 if reml else len(names))
    refusal = "restricted likelihoods of different formulas are not comparable, unlike those of method='ml'"
    counts = np.bincount(visits.visit).astype(float)
    data = fingerprint({analysis.outcome.name: analysis.outcome.observed, "the visits": counts})
    result = LikelihoodResults(
        Estimates(names, fit.params, *inference(fit.solution)),
        description,
        LikelihoodFit(fit.solution.history, n_params, visits.n_subjects, data, refusal if reml else None),
        **analysis.result_parts,
    )
    result.extras = [fit.extras]
    return result


def _weight(analysis: MMRM, *, cov_type: str | None = None, **options: object) -> WeightedResults:
    """Weights have no place in a likelihood, so they go into the equations of generalised least squares."""
    shared = {field.name: getattr(analysis, field.name) for field in fields(Longitudinal)}
    result = fit_ipw(GEE(**shared, structure="unstructured"), cov_type=cov_type, **options)
    result.analysis, result.details = analysis.on_grid()[1], (VisitMeans,)
    return result


METHODS = {
    "reml": Method(partial(_maximize, True), RemlOptions),
    "ml": Method(partial(_maximize, False), FrequentistOptions),
    "mi": Method(fit_mi, VisitImputationOptions),
    "conditional_mean": Method(fit_conditional_mean, ConditionalMeanOptions),
    "ipw": Method(_weight, ShiftedDropoutOptions),
}


class MMRMModel(LongitudinalModel[MMRM]):
    """Long data with a formula. Made by `mmrm`."""

    @overload
    def fit(self, method: Literal["reml"] = "reml", **options: Unpack[RemlOptions]) -> LikelihoodResults: ...
    @overload
    def fit(self, method: Literal["ml"], **options: Unpack[FrequentistOptions]) -> LikelihoodResults: ...
    @overload
    def fit(self, method: Literal["mi"], **options: Unpack[VisitImputationOptions]) -> ImputedResults: ...
    @overload
    def fit(
        self, method: Literal["conditional_mean"], **options: Unpack[ConditionalMeanOptions]
    ) -> Results: ...
    @overload
    def fit(self, method: Literal["ipw"], **options: Unpack[ShiftedDropoutOptions]) -> WeightedResults: ...
    def fit(self, method: str = "reml", **options: object) -> Results:
        """Fit the model. The model and the data stay as they are.

        Parameters
        ----------
        method : {"reml", "ml", "mi", "conditional_mean", "ipw"}
            Restricted or ordinary maximum likelihood; multiple imputation, which also keeps subjects who lack
            a covariate; conditional mean imputation with the jackknife; or the dropout weights of
            `smmissing.gee`, with an unstructured working correlation.
        **options
            Those below, each for the methods in its brackets. Any other is a ``TypeError``.

        Other Parameters
        ----------------
        df : {"satterthwaite", "kenward_roger"}
            [reml] Kenward and Roger's method also inflates the standard errors.
        assume : str or DataFrame
            [mi, conditional_mean] What follows dropout: ``"mar"``, ``"jump_to_reference"``,
            ``"copy_reference"``, ``"copy_increments"``, ``"last_mean_carried_forward"`` or
            ``"return_to_baseline"``. Or a column with each subject's own strategy, or a table of intercurrent
            events with the subject, the first visit affected and ``strategy``, which may also be
            ``"retrieved_dropout"``.
        reference : dict
            [with `assume`] The column that holds the arm, with the reference level: ``{"arm": "placebo"}``.
        baseline : str or float
            [with `assume`] The column with the outcome at baseline, or 0 if the outcome is a change.
        after_event : {"keep", "discard"}
            [with `assume`] Whether outcomes measured after an event stay in the analysis, or are imputed too.
        delta : dict
            [mi, conditional_mean] A shift of the imputed values. [ipw] A multiple of the outcome, added to
            the log-odds of staying in.
        cov_type, m, models, response, truncate, rng, n_jobs, progress, resamples
            As for `smmissing.gee`. All but conditional_mean take ``cov_type="bootstrap"``.

        Returns
        -------
        Results
            With the attributes of `VisitMeans` and, except under ipw, of `VisitCovariance`.
        """
        return self.run(method, options)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        raise TypeError(
            "A model for repeated measures has means() and contrasts() in place of get_margeff()."
        )

    def subject(self, result: Results) -> Subject:
        naive = partial(self.run, "reml", {}) if result.method not in ("reml", "ml") else None
        return replace(super().subject(result), naive=naive)


@constructor
def mmrm(
    formula: str,
    data: Any,
    *,
    groups: Any,
    time: Any,
    cov_struct: str | Sequence[str] = "unstructured",
    cov_by: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    rules: Rules = None,
    **others: Never,
) -> MMRMModel:
    """Set up a mixed model for repeated measures: normal outcomes with a covariance over visits.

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
    cov_struct : str or list of str
        ``"unstructured"``, ``"toeplitz"``, ``"ar1"`` or ``"exchangeable"``. The last three have one variance,
        or one for each visit as ``"heterogeneous_toeplitz"`` and so on. Of a list, the first that can be
        estimated is used.
    cov_by : str, optional
        A covariate, such as the arm, each of whose levels has its own covariance.
    auxiliary : list of str, optional
        Columns outside the formula that predict dropout or the missing values. REML and ML do not read them.
    rules : dict, optional
        Facts about columns, such as `smmissing.between` or `smmissing.missing_codes`.
    **others
        Refused, with the reason: the model has no ``weights``, ``design`` or ``subset``.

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
    refuse_arguments("mmrm", others)
    intake = FlatIntake(data, auxiliary=auxiliary, rules=rules)
    long = LongData(formula, intake.source, groups, time)
    if not long.available.any():
        raise DataError(
            f"None of the {len(long.source)} rows has the outcome and every covariate. Remove a covariate, "
            "or copy baseline values to each of a subject's rows."
        )
    visits, rows = read_visits(long.source, groups, time, long.available), long.available_source
    outcome, design = compile_formula(formula, rows)
    analysis = MMRM(
        source=rows,
        formula=formula,
        outcome=outcome,
        design=design,
        data=long,
        visits=visits,
        structures=tuple(np.ravel(cov_struct).tolist()),
        cov_by=cov_by,
    )
    return MMRMModel(analysis.checked(), intake, METHODS)
