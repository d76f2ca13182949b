"""The average effect of a binary treatment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from smmissing.data.design import ALL_ROWS, Design, TermCode, parse_formula
from smmissing.data.expression import Expression
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.outcome import Outcome, compile_formula, require_in_range
from smmissing.data.source import Source
from smmissing.data.subset import columns_of
from smmissing.data.terms import default_term
from smmissing.data.visits.previous import read_terms
from smmissing.errors import DataError, FormulaError
from smmissing.imputation.pooling import check_m
from smmissing.imputation.setup import Setup, regression_setup, set_up
from smmissing.joint.formula_plan import AnalysisPlan, Models, plan_imputation
from smmissing.joint.plan import Node
from smmissing.methods.cc import ordinary_fit
from smmissing.methods.mi import fit_mi
from smmissing.methods.options import FrequentistOptions, ImputationOptions, Method
from smmissing.models.base import AnalysisModel, Subject, constructor
from smmissing.models.details.effects import EffectDetails
from smmissing.numerics.families import resolve_family
from smmissing.numerics.scaling import whiten
from smmissing.parallel import Seed
from smmissing.results.base import MarginsRequest, Results, refuse_margins
from smmissing.results.imputed import ImputedResults
from smmissing.results.records import Description
from smmissing.weighting.stages import right_hand_side
from smmissing.weighting.treatment import EffectEstimator

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
        return ["ATT" if self.on_treated else "ATE", "mean[0]", "mean[1]"]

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
        return cov_type if self.sampling.groups is None else f"cluster {cov_type}"

    def describe(self, method: str) -> Description:
        untreated, treated = self.treatment.expression.levels or (0, 1)
        helpers = {
            "Treatment": f"{self.treatment.name} = {treated} (mean[1]) against {untreated} (mean[0])",
            "Treatment model": f"logit, {right_hand_side(self.treatment_model)}",
        }
        if self.is_augmented:
            helpers["Outcome model"] = f"{right_hand_side(self.outcome_model)}, in each arm"
        elif not self.normalize:
            helpers["Weights"] = "not normalised (Horvitz-Thompson)"
        weighting = "the treatment model is right"
        if self.response_model is not None:
            helpers["Response model"] = f"logit, {right_hand_side(self.response_model)}"
            weighting = "the treatment and response models are right"
        assumption = "There is no unmeasured confounding, "
        if self.is_imputed:
            assumption += "values are missing at random and the imputation models hold, "
        elif self.response_model is not None:
            assumption += "outcomes are missing at random, "
        return replace(
            self.describe_family(super().describe(self.method)),
            title=self.title + " on the treated" * self.on_treated,
            helpers=helpers,
            assumption=f"{assumption}and {weighting}{' or the outcome model is' * self.is_augmented}.",
            statistics={"Treated": int((self.treatment.observed == 1).sum())},
            exponentiated=None,
        )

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
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Results:
    """Weight for a missing outcome where that is enough, and otherwise impute."""
    cov_type, estimand = analysis.read_cov_type(cov_type), str(estimand).upper()
    check_m(m)
    if estimator not in ("dr", "ipw"):
        raise ValueError(f"estimator must be 'dr' or 'ipw', not {estimator!r}.")
    if estimand not in ("ATE", "ATT"):
        raise ValueError(f"estimand must be 'ATE' or 'ATT', not {estimand!r}.")
    analysis, written = _with_response(analysis, response)
    needed = analysis.covariates + (() if written is None else written.variables)
    imputes = method == "mi" or bool(analysis.source.any_missing(needed).any())
    if not np.isnan(analysis.outcome.observed).any():
        written = None
    elif written is None and not imputes:
        written = _default_response(analysis)
    analysis = replace(
        analysis,
        method=method,
        is_imputed=imputes,
        is_augmented=(estimator if method == "mi" else method) == "dr",
        response_model=written,
        on_treated=estimand == "ATT",
        normalize=normalize,
        truncate=truncate,
    )
    if imputes:
        return fit_mi(analysis, cov_type=cov_type, m=m, rng=rng, n_jobs=n_jobs, progress=progress, **options)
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


def _crossed(analysis: TreatmentEffect, terms: list[TermCode]) -> list[TermCode]:
    """Return the product of the treatment with each of `terms` that does not read it."""
    expressions, own = analysis.design.expressions, set(analysis.treatment.variables)
    reads = {code: set(expression.variables) for code, expression in expressions.items()}
    return [(analysis.treatment.name, *t) for t in terms if t and not any(own & reads[c] for c in t)]


def _default_response(analysis: TreatmentEffect) -> Design:
    """The treatment, both formulas' terms and the complete auxiliaries; by arm if each has enough events."""
    source, terms = analysis.source, [term.factors for term in analysis.design.terms]
    complete = [name for name in analysis.auxiliary if not source.variable(name).missing.any()]
    extra = [(default_term(name, source, ()),) for name in complete]
    design = analysis.nuisance_design(terms + extra)
    counts = np.bincount(
        (2 * analysis.treatment.observed + np.isnan(analysis.outcome.observed)).astype(int), minlength=4
    )
    if counts.min() < _ROWS_PER_COEFFICIENT * len(design.names):
        return design
    return analysis.nuisance_design(
        [*terms, *extra, *_crossed(analysis, terms), *((analysis.treatment.name, *t) for t in extra)]
    )


def _plan(analysis: TreatmentEffect, models: Models) -> AnalysisPlan:
    """Model the confounders, then the treatment, then the outcome given both and their product."""
    source, treatment = analysis.source, analysis.treatment
    terms = [term.factors for term in analysis.design.terms]
    crossed = _crossed(analysis, terms)
    arms = treatment.observed[~np.isnan(analysis.outcome.observed)]
    if min((arms == 0).sum(), (arms == 1).sum()) < 3 * len(analysis.design.names):
        incomplete = [term.factors for term in analysis.design.terms_of(analysis.incomplete)]
        crossed = _crossed(analysis, incomplete)
    planned = plan_imputation(replace(analysis, design=analysis.nuisance_design(terms + crossed)), models)
    plan, name = planned.plan, treatment.variables[0]
    covariates = [node for node in plan.nodes[:-1] if node.name != name]
    is_column = treatment.expression.is_raw and planned.outcome is not None
    if (
        not is_column
        or plan.groups is not None
        or any(
            not node.has_default_terms and (node.name == name or name in plan.reads(node.terms))
            for node in plan.nodes[:-1]
        )
    ):
        return planned
    # With the treatment after the confounders, the sequence contains the treatment model too.
    nodes = [replace(n, terms=tuple(t for t in n.terms if name not in plan.reads([t]))) for n in covariates]
    own = [term.factors for term in analysis.treatment_model.terms]
    covered = (name, *analysis.treatment_model.variables)
    others = [v for v in analysis.design.variables + analysis.auxiliary if v not in covered]
    others = [
        v for v in others if np.nanmin(source.variable(v).values) < np.nanmax(source.variable(v).values)
    ]
    nodes.append(Node(name, tuple(dict.fromkeys([*own, *plan.main_effects(others)])), "plain"))
    return replace(planned, plan=replace(plan, nodes=(*nodes, plan.nodes[-1])))


@set_up.register
def _set_up(analysis: TreatmentEffect, models: Models) -> Setup:
    setup = regression_setup(analysis, _plan(analysis, models))
    reason = "With response=, outcomes are weighted for and cannot be shifted. Use method='mi'."
    return setup if analysis.response_model is None else replace(setup, no_shift=reason)


class EffectOptions(FrequentistOptions, total=False):
    estimand: str
    truncate: float | None
    response: str | None
    m: int | None
    models: Models


class WeightedEffectOptions(EffectOptions, total=False):
    normalize: bool


class ImputedEffectOptions(ImputationOptions, total=False):
    estimator: str
    estimand: str
    truncate: float | None


METHODS = {
    "dr": Method(partial(_fit, "dr"), EffectOptions),
    "ipw": Method(partial(_fit, "ipw"), WeightedEffectOptions),
    "mi": Method(partial(_fit, "mi"), ImputedEffectOptions),
}


class EffectModel(AnalysisModel[TreatmentEffect]):
    """An outcome formula and a treatment formula with their data. Made by `ate`."""

    @overload
    def fit(self, method: Literal["dr"] = "dr", **options: Unpack[EffectOptions]) -> Results: ...
    @overload
    def fit(self, method: Literal["ipw"], **options: Unpack[WeightedEffectOptions]) -> Results: ...
    @overload
    def fit(self, method: Literal["mi"], **options: Unpack[ImputedEffectOptions]) -> ImputedResults: ...
    def fit(self, method: str = "dr", **options: Any) -> Results:
        """Estimate the effect. An incomplete treatment or confounder is multiply imputed.

        Parameters
        ----------
        method : {"dr", "ipw", "mi"}
            Augmented inverse-probability weighting, weighting alone, or either of them after imputing the
            outcome too.
        **options
            Those below, each for the methods in its brackets. Any other is a ``TypeError``.

        Other Parameters
        ----------------
        estimand : {"ATE", "ATT"}
            The effect in everyone, or in the treated.
        cov_type : {"HC3", "HC0", "bootstrap"}
            The stacked sandwich, with or without a correction for leverage.
        response : str
            [dr, ipw] The right-hand side of a logistic model for the outcome being observed. The default has
            the treatment, the terms of both formulas and the complete auxiliaries.
        normalize : bool
            [ipw] False gives Horvitz and Thompson's estimator.
        estimator : {"dr", "ipw"}
            [mi] What is fitted to each completed data set.
        delta : dict
            [mi] Shifts of the imputed values.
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
        analysis = self.analysis()
        complete = analysis.take(np.flatnonzero(analysis.complete))
        naive = partial(_fit, result.method, complete, estimand=result.estimates.names[0])
        return replace(super().subject(result), naive=naive)


def _settings(
    treatment: Outcome, outcome_model: Design, source: Source
) -> tuple[dict[str, float], dict[str, float]]:
    read = [name for name in treatment.variables if name in outcome_model.variables]
    settings: tuple[dict[str, float], dict[str, float]] = {}, {}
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
) -> tuple[Outcome, Design]:
    left = parse_formula(formula)[0]
    if len(left) != 1 or len(left[0]) != 1:
        raise FormulaError(f"The treatment formula {formula!r} must have the form 'treatment ~ x + z'.")
    expression = Expression(left[0][0], source)
    seen = expression.observed[..., ~expression.is_undefined(expression.observed)]
    values = np.unique(seen).astype(float).tolist()
    if values != [0, 1]:
        shown = list(expression.levels or values) if len(values) > 1 else "one"
        raise DataError(
            f"The treatment {expression.name!r} must have two levels, or be 0 and 1, but its values in "
            f"{seen.shape[-1]} rows are {shown[:6]}. Name the treated, as in I({expression.name} == ...)."
        )
    treatment, assignment = compile_formula(formula, source)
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
        The treatment given the confounders, for a logistic model. The treatment is 0 and 1, boolean, or has
        two levels of which the second is the treated.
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
    intake, family = Intake(data, **arguments), resolve_family(family)
    source = intake.source
    outcome, written = compile_formula(outcome_formula, source)
    require_in_range(outcome, family, source)
    treatment, assignment = _compile_treatment(treatment_formula, source, outcome, written)
    in_arm = _without_treatment(written, treatment)
    known = [treatment.expression, *written.expressions.values(), *assignment.expressions.values()]
    terms = _distinct([(), (treatment.name,), *in_arm, *(term.factors for term in assignment.terms)])
    design, outcome_model = Design(terms, source, known), Design(in_arm, source, known)
    treated = design.terms_of(treatment.variables)
    analysis = TreatmentEffect(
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
    model = EffectModel(analysis, intake, METHODS)
    model.analysis().require_full_rank()
    return model
