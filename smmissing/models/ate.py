"""The average effects of a treatment with two or more levels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from smmissing.analysis.identification import require_complete_rows
from smmissing.data.departure import departs
from smmissing.data.design import ALL_ROWS, Design
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.subset import columns_of
from smmissing.data.terms import default_term
from smmissing.data.visits.previous import read_terms
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.imputation.pooling import check_m
from smmissing.imputation.setup import set_up
from smmissing.imputation.treatment import set_up_treatment
from smmissing.joint.formula_plan import Models
from smmissing.methods.cc import ordinary_fit
from smmissing.methods.mi import fit_mi
from smmissing.methods.options import FrequentistOptions, ImputationOptions, Method
from smmissing.models.base import AnalysisModel, Subject, constructor
from smmissing.models.details.effects import EffectDetails
from smmissing.numerics.families import resolve_family
from smmissing.numerics.scaling import whiten
from smmissing.numerics.treatment import ESTIMANDS, TREATMENT
from smmissing.parallel import Seed
from smmissing.results.base import MarginsRequest, Results, refuse_margins
from smmissing.results.imputed import ImputedResults
from smmissing.results.records import Description
from smmissing.weighting.learners import CrossFitting, LearnerOptions
from smmissing.weighting.stages import right_hand_side
from smmissing.weighting.treatment import EffectEstimator

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_ROWS_PER_COEFFICIENT = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class TreatmentEffect(EffectEstimator):
    """The estimator as an analysis. `method` is the name by which the user asked for it."""

    title = "Average treatment effect"
    details = (EffectDetails,)

    method: str = "dr"
    is_imputed: bool = False

    @property
    def names(self) -> Sequence[str]:
        if self.treatment.is_binary:
            return [self.estimand, "mean[0]", "mean[1]"]
        labels = self.treatment.labels
        return [
            *(f"{self.estimand}[{label}]" for label in labels[1:]),
            *(f"mean[{label}]" for label in labels),
        ]

    def available(self) -> Self:
        known = self.complete if self.subset is None else self.complete & (self.subset.observed == 1)
        return replace(self.take(np.flatnonzero(known)), subset=None)

    @property
    def terms(self) -> None:
        return None

    @property
    def predictor(self) -> None:
        return None

    @property
    def cov_types(self) -> tuple[str, ...]:
        return "HC3", "HC0"

    def covariance_name(self, cov_type: str) -> str:
        is_clustered = self.sampling.groups is not None and self.sampling.has_leverage
        return f"cluster {cov_type}" if is_clustered else super().covariance_name(cov_type)

    def describe(self, method: str) -> Description:
        treatment, fitting = self.treatment, self.cross_fitting
        counts = {"Treated": int((treatment.observed == 1).sum())} if treatment.is_binary else {}
        return replace(
            self.describe_family(super().describe(self.method)),
            title=self.title + ESTIMANDS[self.estimand].title,
            helpers=self._models_in_words(),
            assumption=self._assumption(),
            statistics={**counts, **({} if fitting is None else fitting.statistics)},
            seed=None if fitting is None else fitting.seed,
            exponentiated=None,
        )

    def _models_in_words(self) -> dict[str, str]:
        treatment, fitting = self.treatment, self.cross_fitting

        def model(role: str, kind: str, design: Design) -> str:
            terms = right_hand_side(design)
            return fitting.text(role, terms) if fitting and role in self.learned else kind + terms

        first, *others = treatment.levels
        compared = (
            f"{others[0]} (mean[1]) against {first} (mean[0])"
            if treatment.is_binary
            else f"{', '.join(map(str, others))}, each against {first}"
        )
        kind = "logit, " if treatment.is_binary else "multinomial logit, "
        texts = {
            "Treatment": f"{treatment.name} = {compared}",
            TREATMENT: model("treatment", kind, self.treatment_model),
        }
        if self.is_augmented:
            design = self.confounders if "outcome" in self.learned else self.outcome_model
            texts["Outcome model"] = f"{model('outcome', '', design)}, in each arm"
        elif not self.normalize:
            texts["Weights"] = "not normalised (Horvitz-Thompson)"
        if self.response_model is not None:
            texts["Response model"] = model("response", "logit, ", self.response_model)
        for name, amount in self.delta.items():
            texts["Added to the log-odds of being observed"] = f"{amount} times {name}"
        return texts

    def _assumption(self) -> str:
        missing, models = "", "the treatment model is right"
        if self.response_model is not None:
            missing, models = (
                "outcomes are missing at random, ",
                "the treatment and response models are right",
            )
        if self.is_imputed:
            missing = "values are missing at random and the imputation models hold, "
        elif self.delta:
            missing = "observing an outcome depends on its value by exactly the stated amount, "
        elif self.method == "cc":
            missing = "values are missing completely at random, "
        if self.learned:
            models = "every nuisance model is close to the truth"
        elif self.is_augmented and not self.delta and self.estimand != "ATO":
            models += " or the outcome model is"
        return f"There is no unmeasured confounding, {missing}and {models}."

    def require_full_rank(self) -> None:
        for checked in (self.treatment_model, *[self.outcome_model] * (not self.settings[0])):
            matrix = checked.matrix()
            complete = matrix[~np.isnan(matrix).any(axis=1)]
            if len(complete) >= 0.9 * len(matrix) and (
                len(complete) == len(matrix) or complete.any(axis=0).all()
            ):
                whiten(complete, names=checked.names)


def _fit(
    method: str,
    analysis: TreatmentEffect,
    *,
    estimator: str = "dr",
    estimand: str = "ATE",
    normalize: bool = True,
    response: str | None = None,
    truncate: float | None = None,
    cov_type: str | None = None,
    m: int | None = None,
    models: Models = None,
    delta: Mapping[str, object] | None = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **learning: Unpack[LearnerOptions],
) -> Results:
    """Weight for a missing outcome where that is enough, and otherwise impute."""
    cov_type, estimand = analysis.read_cov_type(cov_type), str(estimand).upper()
    check_m(m)
    if estimator not in ("dr", "ipw"):
        raise ValueError(f"estimator must be 'dr' or 'ipw', not {estimator!r}.")
    if estimand not in ESTIMANDS or (estimand == "ATT" and not analysis.treatment.is_binary):
        raise ValueError(f"estimand must be 'ATE', 'ATO' or, for two treatments, 'ATT'; not {estimand!r}.")
    if method == "cc":
        require_complete_rows(analysis)
        analysis = analysis.available()
    analysis, written = _with_response(analysis, response)
    needed = analysis.covariates + (() if written is None else written.variables)
    imputes = method == "mi" or bool(analysis.source.any_missing(needed).any())
    analysis = replace(
        analysis,
        method=method,
        is_imputed=imputes,
        is_augmented="ipw" not in (method, estimator),
        estimand=estimand,
        normalize=normalize,
        truncate=truncate,
    )
    if any(value is not None for value in learning.values()):
        if not analysis.is_augmented:
            raise TypeError("Weighting alone gives no valid errors with learners. Use estimator='dr'.")
        fitting = CrossFitting.read(analysis, ("treatment", "outcome", "response"), rng, **learning)
        fitting = replace(fitting, repeats=learning.get("repeats") or 1) if imputes else fitting
        analysis, rng = (
            replace(analysis, cross_fitting=fitting, learned=tuple(fitting.learners)),
            fitting.seed,
        )
    weights_outcome = not imputes or (method != "mi" and "response" in analysis.learned)
    if np.isnan(analysis.outcome.observed).any() and (written or weights_outcome):
        analysis = replace(analysis, response_model=written or _default_response(analysis))
    if method != "mi":
        analysis, delta = replace(analysis, delta=_selection(analysis, delta, imputes)), None
    if imputes:
        return fit_mi(
            analysis,
            cov_type=cov_type,
            m=m,
            models=models,
            delta=delta,
            rng=rng,
            n_jobs=n_jobs,
            progress=progress,
        )
    return ordinary_fit(analysis, ALL_ROWS, {}, cov_type, analysis.describe(method))


def _with_response(analysis: TreatmentEffect, response: str | None) -> tuple[TreatmentEffect, Design | None]:
    """Compile the user's response model, whose own columns become auxiliaries of any imputation."""
    if response is None:
        return analysis, None
    terms = read_terms(response, "response")
    read = columns_of(terms, analysis.source)
    for name in read:
        if name in analysis.outcome.variables and name not in analysis.design.variables:
            raise FormulaError(
                f"The response model reads the outcome's column {name!r}. Remove it; to let missingness "
                "depend on the outcome, use method='mi' with delta=."
            )
    auxiliary = tuple(
        name for name in dict.fromkeys(analysis.auxiliary + read) if name not in analysis.variables
    )
    return replace(analysis, auxiliary=auxiliary), analysis.nuisance_design(terms)


def _default_response(analysis: TreatmentEffect) -> Design:
    """The treatment, both formulas' terms and the complete auxiliaries; by arm if each has enough events."""
    source, terms = analysis.source, [term.factors for term in analysis.design.terms]
    complete = [name for name in analysis.auxiliary if not source.variable(name).missing.any()]
    extra = [(default_term(name, source, ()),) for name in complete]
    design, is_in, lacks = (
        analysis.nuisance_design(terms + extra),
        analysis.arms({}),
        np.isnan(analysis.outcome.observed),
    )
    fewest = min(is_in[rows].sum(axis=0).min() for rows in (lacks, ~lacks))
    if "response" in analysis.learned or fewest < _ROWS_PER_COEFFICIENT * len(design.names):
        return design
    return analysis.nuisance_design(
        [*terms, *extra, *analysis.crossed(terms), *((analysis.treatment.name, *t) for t in extra)]
    )


def _selection(
    analysis: TreatmentEffect, delta: Mapping[str, object] | None, imputes: bool
) -> Mapping[str, object]:
    """Check the option ``delta`` of the methods that weight."""
    name = analysis.outcome.name
    if not delta:
        return {}
    if imputes or "response" in analysis.learned or analysis.outcome.observed.size == analysis.complete.sum():
        raise IdentificationError(
            f"This delta moves a logistic model for observing {name!r}, so only that may be incomplete, and "
            "no learner may model it. Use method='mi', which shifts the imputed values."
        )
    if not isinstance(delta, Mapping) or list(delta) != [name]:
        raise DataError(f"Only the outcome is weighted for, so write delta={{{name!r}: ...}}, not {delta!r}.")
    return delta if departs(delta) else {}


set_up.register(TreatmentEffect, set_up_treatment)


class EstimandOptions(FrequentistOptions, total=False):
    estimand: str
    truncate: float | None


class CompleteEffectOptions(EstimandOptions, LearnerOptions, total=False):
    estimator: str


class ImputedEffectOptions(CompleteEffectOptions, ImputationOptions):
    pass


class ResponseOptions(EstimandOptions, ImputationOptions, total=False):
    response: str | None


class EffectOptions(ResponseOptions, LearnerOptions):
    pass


class WeightedEffectOptions(ResponseOptions, total=False):
    normalize: bool


METHODS = {
    "dr": Method(partial(_fit, "dr"), EffectOptions),
    "ipw": Method(partial(_fit, "ipw"), WeightedEffectOptions),
    "mi": Method(partial(_fit, "mi"), ImputedEffectOptions),
    "cc": Method(partial(_fit, "cc"), CompleteEffectOptions),
}


class EffectModel(AnalysisModel[TreatmentEffect]):
    """An outcome formula and a treatment formula with their data. Made by `ate`."""

    @overload
    def fit(self, method: Literal["dr"] = "dr", **options: Unpack[EffectOptions]) -> Results: ...
    @overload
    def fit(self, method: Literal["ipw"], **options: Unpack[WeightedEffectOptions]) -> Results: ...
    @overload
    def fit(self, method: Literal["mi"], **options: Unpack[ImputedEffectOptions]) -> ImputedResults: ...
    @overload
    def fit(self, method: Literal["cc"], **options: Unpack[CompleteEffectOptions]) -> Results: ...
    def fit(self, method: str = "dr", **options: object) -> Results:
        """Estimate the effect. An incomplete treatment or confounder is multiply imputed.

        Parameters
        ----------
        method : {"dr", "ipw", "mi", "cc"}
            Augmented inverse-probability weighting, weighting alone, or either of them after imputing the
            outcome too, or on the complete rows alone.
        **options
            Those below, each for the methods in its brackets. Any other is a ``TypeError``.

        Other Parameters
        ----------------
        estimand : {"ATE", "ATT", "ATO"}
            The effect in everyone, in the treated, or with overlap weights.
        cov_type : {"HC3", "HC0", "bootstrap"}
            The stacked sandwich, with or without a correction for leverage.
        response : str
            [dr, ipw] The right-hand side of a logistic model for the outcome being observed. The default has
            the treatment, the terms of both formulas and the complete auxiliaries.
        normalize : bool
            [ipw] False gives Horvitz and Thompson's estimator.
        estimator : {"dr", "ipw"}
            [mi, cc] What is fitted to the data once they have no gaps.
        delta : dict
            [mi] Shifts of the imputed values. [dr, ipw] A multiple of the outcome, added to the log-odds of
            observing it.
        learners : dict
            [dr, mi, cc] scikit-learn estimators in place of the ``"treatment"``, ``"outcome"`` or
            ``"response"`` model. They are cross-fitted.
        folds, repeats : int
            [with `learners`] By default 5 folds, drawn 3 times. `folds` may be each row's fold instead.
        truncate, m, models, rng, n_jobs, progress, resamples
            As for `smmissing.glm`.

        Returns
        -------
        Results
            With the attributes of `EffectDetails`.
        """
        return self.run(method, options)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        refuse_margins(result)

    def subject(self, result: Results) -> Subject:
        analysis = result.analysis
        assert isinstance(analysis, TreatmentEffect)
        same = {"estimand": analysis.estimand, "estimator": "dr" if analysis.is_augmented else "ipw"}
        naive = None if result.method == "cc" else partial(self.run, "cc", same)
        return replace(super().subject(result), naive=naive)


@constructor
def ate(
    outcome_formula: str,
    treatment_formula: str,
    data: Any,
    family: Any = "gaussian",
    **arguments: Unpack[DataOptions],
) -> EffectModel:
    """Set up the estimation of an average treatment effect, with any variable possibly incomplete.

    Parameters
    ----------
    outcome_formula : str
        The outcome given the confounders. It is fitted in each arm, so it need not name the treatment.
    treatment_formula : str
        The treatment given the confounders, for a logistic or multinomial model. The treatment is 0 and 1,
        boolean, or has levels of which the first is the control.
    data : DataFrame
    family : str or statsmodels family
        Of the outcome model, as for `smmissing.glm`.
    auxiliary : list of str, optional
        Columns that predict missingness or the missing values, and are not adjusted for.
    weights : str, Series or array, optional
        Sampling weights.
    groups : str, Series or array, optional
        Cluster identifiers.

    Returns
    -------
    Model
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.ate("wt82_71 ~ age + wt71", "qsmk ~ age + sex + wt71", smm.datasets.load("nhefs"))
    >>> list(model.fit().params.index)
    ['ATE', 'mean[0]', 'mean[1]']
    """
    intake = Intake(data, **arguments)
    analysis = TreatmentEffect.of(outcome_formula, treatment_formula, intake.source, resolve_family(family))
    model = EffectModel(analysis, intake, METHODS)
    model.analysis().require_full_rank()
    return model
