"""Linear, logistic and Poisson models with random effects."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, overload

import smmissing.imputation.multilevel  # noqa: F401  It registers how this model is imputed.
from smmissing.analysis.mixed import Multilevel
from smmissing.analysis.regression import FormulaPredictor
from smmissing.data.design import parse_formula
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.random_terms import read_random_terms, split_random
from smmissing.errors import DataError, FormulaError
from smmissing.methods.multilevel_bayes import MultilevelBayesOptions, fit_multilevel_bayes
from smmissing.methods.options import FrequentistOptions, ImputationOptions, Method
from smmissing.models.base import SCORE_METHODS, AnalysisModel, constructor
from smmissing.models.details.mixed import LATENT_VARIANCES, MixedPredictor, RandomEffects
from smmissing.numerics.families import resolve_family
from smmissing.results.base import MarginsRequest, Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.posterior import PosteriorResults

if TYPE_CHECKING:
    from typing_extensions import Unpack

METHODS = {name: SCORE_METHODS[name] for name in ("mi", "cc")} | {
    "bayes": Method(fit_multilevel_bayes, MultilevelBayesOptions)
}
_UNWEIGHTED = "its likelihood is a sum over clusters, so a row has no score of its own to weight"
_REFUSALS = {
    "ipw": _UNWEIGHTED,
    "dr": _UNWEIGHTED,
    "ml": "a cluster's missing covariates would have to be integrated out all at once (with only the outcome "
    "missing, 'cc' is the likelihood fit)",
}
_NOT_TAKEN = {
    "groups": "its clusters are those of the formula, as in (1 | school)",
    "weights": "it would need a weight for each level. Use smm.glm with weights= and groups=",
    "design": "it would need a weight for each level. Use smm.glm with design=",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixed(Multilevel):
    title = "Mixed model"
    details = (RandomEffects,)

    @property
    def predictor(self) -> MixedPredictor:
        return MixedPredictor(
            self, FormulaPredictor(self.design, self.source, self.family, self.offset_arguments)
        )


class MixedModel(AnalysisModel[Mixed]):
    """Refuses, with the reason, what works row by row."""

    @overload
    def fit(self, method: Literal["mi"] = "mi", **options: Unpack[ImputationOptions]) -> ImputedResults: ...
    @overload
    def fit(self, method: Literal["cc"], **options: Unpack[FrequentistOptions]) -> Results: ...
    @overload
    def fit(
        self, method: Literal["bayes"], **options: Unpack[MultilevelBayesOptions]
    ) -> PosteriorResults: ...
    @overload
    def fit(self, method: str, **options: Any) -> Results: ...
    def fit(self, method: str = "mi", **options: Any) -> Results:
        """Fit by ``"mi"``, ``"cc"`` or ``"bayes"``.

        The options are those of `glm`, except that ``cov_type`` is ``"nonrobust"`` or ``"bootstrap"``, and
        that bayes has neither ``priors`` nor ``selection``.
        """
        return self.run(method, options)

    def method(self, name: str) -> Method:
        if name in _REFUSALS:
            raise ValueError(
                f"A mixed model cannot use method={name!r}: {_REFUSALS[name]}. Use one of "
                f"{', '.join(map(repr, self.methods))}."
            )
        return super().method(name)

    def run(self, name: str, options: Any) -> Results:
        if "cov_kwds" in options or options.get("cov_type") == "cluster":
            raise TypeError(
                "A mixed model's errors already follow its clusters. For errors that do not rest on the "
                "model, use cov_type='bootstrap', which draws whole clusters."
            )
        return super().run(name, options)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        if not self.whole.family.linear:
            raise TypeError(
                "This model's coefficients hold within a cluster, and its margins would have to be averaged "
                "over the random effects. Use get_prediction() at chosen values, which is, or the margins of "
                "smm.glm with groups=."
            )
        return super().margins(result, request)


@constructor
def mixed(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    offset: Any = None,
    exposure: Any = None,
    **arguments: Unpack[DataOptions],
) -> MixedModel:
    """Set up a multilevel model whose outcome or covariates may be missing, at any level.

    A linear model is fitted by REML, and the others by maximum likelihood. Results also have ``cov_re``,
    ``scale``, ``icc``, ``variance_components()``, ``random_effects`` and ``is_singular``. ``predict`` takes
    ``effects="population"`` (the default), ``"cluster"`` or ``"zero"``.

    Parameters
    ----------
    formula : str
        As in lme4: ``"y ~ x + (1 + x | school)"``. Nested levels are ``(1 | school/room)``, uncorrelated
        effects ``(1 + x || school)``, and crossed ones, for a linear model, ``(1 | pupil) + (1 | item)``.
    data : DataFrame
    family : str or statsmodels family
        ``"gaussian"``, ``"binomial"`` (logit, probit or cloglog) or ``"poisson"``.
    offset, exposure : str or array, optional
    **arguments
        ``auxiliary``, ``subset``, ``panel`` and ``rules``, as for `glm`.

    Returns
    -------
    Model
        Its ``fit`` has the methods mi, cc and bayes.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.mixed("bdi ~ bdi_pre + treatment + month + (1 | id)", smm.datasets.load("btheb"))
    >>> round(model.fit("cc").icc, 2)
    0.68
    """
    for name, reason in _NOT_TAKEN.items():
        if arguments.get(name) is not None:
            raise TypeError(f"A mixed model takes no {name}=: {reason}.")
    family, (fixed, texts) = resolve_family(family), split_random(formula)
    is_binary = family.name == "binomial" and family.link.name in LATENT_VARIANCES
    if not (family.linear or is_binary or (family.name, family.link.name) == ("poisson", "log")):
        raise DataError(
            f"A mixed model is linear, binomial or Poisson, not {family.name} with the {family.link.name} "
            "link. For overdispersed counts, give each row a random intercept of its own."
        )
    if is_binary and len(parse_formula(fixed)[0]) > 1:
        raise FormulaError(
            "A mixed model takes no counts of successes and failures. Give each trial a 0/1 row."
        )
    intake, offsets = Intake(data, **arguments), {"offset": offset, "exposure": exposure}
    analysis = Mixed.compile(fixed, intake.source, family=family, offset_arguments=offsets)
    random = read_random_terms(texts, intake.source, analysis.design.expressions.values())
    if any(analysis.outcome.expression.name in term.design.expressions for term in random):
        raise FormulaError(f"The outcome {analysis.outcome.name!r} cannot have a random slope. Remove it.")
    random.sort(
        key=lambda term: (-term.clusters.codes.max(), -len(term.clusters.columns), term.clusters.name)
    )
    return MixedModel(replace(analysis, formula=formula, random=tuple(random)), intake, METHODS)
