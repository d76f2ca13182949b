"""A model with its data, and the choice of a method by which to fit it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar, cast, overload

import numpy as np
import pandas as pd

from smmissing.analysis.base import Analysis
from smmissing.analysis.regression import Regression
from smmissing.analysis.statistics import fitted_rows
from smmissing.data.departure import departs
from smmissing.data.design import parse_formula
from smmissing.data.intake import Intake
from smmissing.data.names import columns_read
from smmissing.data.namespace import Portable
from smmissing.data.source import Source
from smmissing.data.survey import Replicated
from smmissing.errors import DataError, IdentificationError, silenced
from smmissing.margins.estimate import get_margeff
from smmissing.margins.moments import whole_sample_moments
from smmissing.margins.population import find_population
from smmissing.methods.bayes import fit_bayes
from smmissing.methods.bootstrap import bootstrap
from smmissing.methods.cc import fit_cc
from smmissing.methods.learned import LearnedOptions, fit_dr_or_learned
from smmissing.methods.mi import fit_mi
from smmissing.methods.ml import fit_ml
from smmissing.methods.options import (
    BayesOptions,
    FrequentistOptions,
    ImputationOptions,
    LikelihoodOptions,
    Method,
    WeightOptions,
)
from smmissing.methods.replicates import replicate
from smmissing.methods.weighted import fit_ipw
from smmissing.parallel import resolve_seed
from smmissing.results.base import FittedModel, MarginsRequest, Results
from smmissing.results.imputations import Imputations
from smmissing.results.imputed import ImputedResults
from smmissing.results.likelihood import LikelihoodResults
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import FitRequest
from smmissing.results.weighted import WeightedResults

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: The methods of any analysis with row scores, and those that need a likelihood too.
SCORE_METHODS = {
    "mi": Method(fit_mi, ImputationOptions),
    "cc": Method(fit_cc, FrequentistOptions),
    "ipw": Method(fit_ipw, WeightOptions),
    "dr": Method(fit_dr_or_learned, LearnedOptions),
}
ALL_METHODS = {
    **SCORE_METHODS,
    "ml": Method(fit_ml, LikelihoodOptions),
    "bayes": Method(fit_bayes, BayesOptions),
}

_REFUSALS = {
    "ml": "it has no likelihood for incomplete covariates to enter",
    "bayes": "it has no likelihood for incomplete covariates to enter",
    "ipw": "it has no row scores to weight",
    "dr": "the expected scores that a doubly robust fit needs are not implemented for it",
}
#: With fewer degrees of freedom than this, the clusters must outnumber the coefficients.
FEWEST_DF = 9
_NUISANCE_FORMULAS = ("response", "working", "models", "selection")

AnalysisT = TypeVar("AnalysisT", bound=Analysis)
ModelT = TypeVar("ModelT", bound="Model")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, eq=False)
class Call:
    """The public function that made a model, with every argument but a frame of data."""

    function: str
    arguments: Mapping[str, Any]


def constructor(function: Callable[Arguments, ModelT]) -> Callable[Arguments, ModelT]:
    """Mark a public function that makes a model, so that a stored result can make that model again.

    Given `Imputations` as its data, the function makes the model of each completed data set.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def construct(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> ModelT:
        given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
        if isinstance(data := given.get("data"), Imputations):
            from smmissing.models.imputed_data import ImputedModel

            signature.bind(*arguments, **keywords)
            make = partial(_with_data, construct, given)
            model = cast("ModelT", ImputedModel(make, data))
        else:
            model = function(*arguments, **keywords)
            del given["data"]
        model.call = Call(function.__name__, Portable(given))
        return model

    return construct


def _with_data(function: Callable[..., Model], given: Mapping[str, Any], data: Any) -> Model:
    return function(**{**given, "data": data})


@dataclass(frozen=True, eq=False)
class Subject:
    """What a report says of the data behind a fit.

    `naive` makes the fit that ignores missing values, on the rows that `naive_label` names. `visits` has the
    arguments ``time`` and ``groups`` of repeated measures, and `sampled` has ``weights`` and ``design``.
    """

    source: Source
    variables: Sequence[str]
    auxiliary: Sequence[str] = ()
    naive: Callable[[], Results] | None = None
    naive_label: str = "Complete cases"
    is_weighted: bool = False
    visits: Mapping[str, Any] = field(default_factory=dict)
    sampled: Mapping[str, Any] = field(default_factory=dict)


class Model(FittedModel):
    """Data with a model for them, ready to be fitted by any of its `methods`."""

    methods: Mapping[str, Method]
    source: Source
    call: Call

    def method(self, name: str) -> Method:
        """Return the method called `name`, or say why this model has none."""
        if name not in self.methods:
            reason = f" This model cannot use it: {_REFUSALS[name]}." if name in _REFUSALS else ""
            raise ValueError(
                f"method must be one of {', '.join(map(repr, self.methods))}, not {name!r}."
                + reason * ("mi" in self.methods)
            )
        return self.methods[name]

    def run(self, name: str, options: Mapping[str, Any]) -> Results:
        """Check the options, and fit by the method `name`."""
        method = self.method(name)
        method.require_options(name, options)
        result = self._fit(method, options)
        result.request = FitRequest(name, options)
        return result

    def _fit(self, method: Method, options: Mapping[str, Any]) -> Results:
        return method.fit(self, **options)

    def subject(self, result: Results) -> Subject | None:
        """Return what a report of `result` needs, if the model keeps its rows."""
        return None


class AnalysisModel(Model, Generic[AnalysisT]):
    """An `Analysis` of the user's data. Each fit takes the rows that have something to say to it."""

    def __init__(
        self, whole: AnalysisT, intake: Intake, methods: Mapping[str, Method] = SCORE_METHODS
    ) -> None:
        super().__init__(whole.outcome_name, whole.names)
        self.source, self.intake, self.methods = intake.source, intake, methods
        intake.admit(whole.columns, whole.expressions)
        self.whole = replace(
            whole, auxiliary=intake.auxiliary(whole.variables), subset=intake.subset, model=self
        )
        self._not_blank = ~self.source.all_missing(self.whole.variables + self.whole.auxiliary)
        self._analysis = self.on_rows(self._not_blank)

    def __repr__(self) -> str:
        fit = self._analysis.describe("")
        return f"<smmissing {fit.title}: {fit.formula}; {fit.nobs} rows, {fit.nobs_complete} complete>"

    def on_rows(self, needed: np.ndarray) -> AnalysisT:
        return self.whole.on_rows(*self.intake.sample(needed & self.source.in_scope(self.whole.variables)))

    def analysis(self, options: Mapping[str, Any] | None = None) -> AnalysisT:
        """Return the analysis on the rows that a fit with these options would use."""
        used = self.rows_needed(options)
        return self._analysis if (used == self._not_blank).all() else self.on_rows(used)

    def rows_needed(self, options: Mapping[str, Any] | None) -> np.ndarray:
        """Mark the rows that have something to say to a fit with these options.

        A row with no value in any column that the fit reads is left out, as a blank line should be.
        """
        used, source = self._not_blank, self.source
        if used.all() or not options:
            return used
        for option in _NUISANCE_FORMULAS:
            given = options.get(option)
            for text in given.values() if isinstance(given, Mapping) else [given]:
                if isinstance(text, str):
                    codes = {code for term in parse_formula(text)[1] for code in term}
                    used = used | ~source.all_missing(v for c in codes for v in columns_read(c, source))
        # Not at random, an empty row is evidence, unless a column that all others have shows it is blank.
        if options.get("selection") or departs(options.get("delta")):
            names = self.whole.covariates + self.whole.auxiliary
            if all(source.variable(name).missing[used].any() for name in names):
                used = np.ones(len(source), dtype=bool)
        return used

    def run(self, name: str, options: Mapping[str, Any]) -> Results:
        if "cov_kwds" in options or options.get("cov_type") == "cluster":
            return self._run_clustered(name, **options)
        if (subset := self.whole.subset) is not None and name not in ("mi", "cc"):
            raise IdentificationError(
                f"The subset {subset.name!r} is unknown in {self.source.name_rows(subset.observed < 0)}, "
                f"which method={name!r} cannot allow for. Use method='mi', which imputes who belongs to it."
            )
        self._require_enough_clusters()
        result = super().run(name, options)
        if subset is not None and result.completions is not None:
            # All rows inform the imputations, but the sample size of the analysis is its members'.
            sizes = [len(data.weights) for data in fitted_rows(result)]
            result.description = replace(result.description, nobs=round(float(np.mean(sizes)))).adding(
                notes=[f"The subpopulation has from {min(sizes):,} to {max(sizes):,} rows in an imputation."]
            )
        return result

    def _run_clustered(
        self,
        name: str,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Results:
        """Take statsmodels' way of asking for clusters. Its "cluster" is the plain clustered sandwich."""
        model = self
        if cov_kwds is not None:
            if cov_type != "cluster" or list(cov_kwds) != ["groups"] or not self.whole.has_every_row:
                raise TypeError(
                    "cov_kwds takes only {'groups': ...}, with cov_type='cluster', for a model of rows."
                )
            groups = cov_kwds["groups"]
            if np.ndim(groups) == 2:
                groups = [column for _, column in pd.DataFrame(groups).items()]
                groups = (
                    groups if isinstance(cov_kwds["groups"], pd.DataFrame) else [g.to_numpy() for g in groups]
                )
            model, intake = copy.copy(self), copy.copy(self.intake)
            intake.groups = groups
            AnalysisModel.__init__(model, self.whole, intake, self.methods)
            model.call = Call(self.call.function, Portable(self.call.arguments, groups=groups))
        if model._analysis.resampling.groups is None:
            raise DataError(
                "cov_type='cluster' needs clusters. Give the model groups=, or give cov_kwds={'groups': ...}."
            )
        return model.run(name, {**options, "cov_type": "HC0"})

    def _require_enough_clusters(self) -> None:
        """A handful of clusters that cannot even span the coefficients gives errors of any size."""
        sampling, count = self._analysis.sampling, len(self.exog_names)
        if (df := sampling.df(np.inf)) < min(count, FEWEST_DF) and not sampling.has_own_variance:
            named = f" {self.intake.groups!r}" * isinstance(self.intake.groups, str | list)
            raise IdentificationError(
                f"groups{named[:60]} makes {df + 1} clusters, too few to estimate the errors of {count} "
                "coefficients. If its labels repeat across strata, use design=smm.survey(strata=..., "
                "psu=...). Otherwise make it a term of the formula."
            )

    def _fit(self, method: Method, options: Mapping[str, Any]) -> Results:
        analysis, is_bootstrap = self.analysis(options), method.is_bootstrap(options)
        options = {
            name: value for name, value in options.items() if not (is_bootstrap and name == "cov_type")
        }
        if isinstance(analysis, Regression) and (quantities := analysis.centred):
            if "rng" in method.allowed({}):
                options["rng"] = resolve_seed(options.get("rng"))[1]
            # A first fit estimates the constants. A shift of imputed values leaves them where they were.
            allowed = set(method.allowed({})) - ({"delta"} if "m" in method.allowed({}) else set())
            with silenced():
                first = method.fit(
                    analysis, **{name: value for name, value in options.items() if name in allowed}
                )
            analysis = replace(analysis, moments=whole_sample_moments(first, quantities))
        if is_bootstrap:
            return bootstrap(method, analysis, **options)
        if isinstance(analysis.sampling, Replicated):
            return replicate(method, analysis, analysis.sampling, **options)
        return method.fit(analysis, **options)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        return get_margeff(result, find_population(result), request)

    def subject(self, result: Results) -> Subject:
        analysis, kind = self._analysis, (result.cov_type or "").removeprefix("cluster ")
        # The two columns of a report should differ in their method alone.
        same = {"cov_type": kind} if kind in analysis.cov_types else {}
        naive = None if result.method == "cc" else partial(self.run, "cc", same)
        is_weighted = analysis.sampling.weights is not None
        auxiliary = [name for name in analysis.auxiliary if name not in self.intake.design_variables]
        sampled = {"weights": self.intake.weights, "design": self.intake.design}
        return Subject(
            self.source, analysis.variables, auxiliary, naive, is_weighted=is_weighted, sampled=sampled
        )


class StandardModel(AnalysisModel[AnalysisT]):
    """A model whose methods have their usual options."""

    @overload
    def fit(self, method: Literal["mi"] = "mi", **options: Unpack[ImputationOptions]) -> ImputedResults: ...
    @overload
    def fit(self, method: Literal["cc"], **options: Unpack[FrequentistOptions]) -> Results: ...
    @overload
    def fit(self, method: Literal["ipw"], **options: Unpack[WeightOptions]) -> WeightedResults: ...
    @overload
    def fit(self, method: Literal["dr"], **options: Unpack[LearnedOptions]) -> WeightedResults: ...
    @overload
    def fit(self, method: Literal["ml"], **options: Unpack[LikelihoodOptions]) -> LikelihoodResults: ...
    @overload
    def fit(self, method: Literal["bayes"], **options: Unpack[BayesOptions]) -> PosteriorResults: ...
    @overload
    def fit(self, method: str, **options: Any) -> Results: ...
    def fit(self, method: str = "mi", **options: Any) -> Results:
        """Fit the model. The model and the data stay as they are.

        Parameters
        ----------
        method : {"mi", "cc", "ipw", "dr", "ml", "bayes"}
            Multiple imputation, complete cases, inverse-probability weighting, doubly robust estimation,
            maximum likelihood or Bayes. The last two need a likelihood. For teaching, `smmissing.glm` also
            has three improper single imputations: ``"mean"``, ``"regression"`` and ``"hotdeck"``.
        **options
            Those below, each for the methods in its brackets. Any other is a ``TypeError``.

        Other Parameters
        ----------------
        cov_type : {"HC3", "HC2", "HC1", "HC0", "nonrobust", "bootstrap"}
            [all but bayes] The default is HC3; under ml, HC0 unless there are up to 200 clusters.
            ipw and dr take only those two.
        resamples : int
            [with the bootstrap] By default 500, or 200 under mi.
        m : int
            [mi] The number of imputations. By default, enough for a Monte Carlo error of 5% in each SE.
        models : dict
            [mi, ml, bayes] ``{variable: right-hand side or smmissing.covariate(...)}``.
        delta : dict
            [mi] A shift of each named variable's imputed values. [ipw, dr] A multiple of each variable, added
            to the log-odds of being observed. An amount is a number, ``{subgroup: number}`` or a column.
        response : str or dict
            [ipw, dr] The right-hand side of a logistic model for being complete, or
            ``{variable: right-hand side}`` for a sequence of them on monotone data.
        by_pattern : bool
            [ipw, dr] Model each pattern's probability on the variables seen in it. By default this is done
            when being complete clearly depends on a partly observed variable.
        truncate : float
            [ipw, dr] Cap the weights at this quantile, such as 0.99, or at this value if it is above one.
        working : dict
            [dr] ``{variable: right-hand side}`` for each incomplete variable, given what is observed.
        learners : dict
            [dr] scikit-learn estimators for ``"response"`` and ``"working"``, cross-fitted over ``folds`` (5)
            in ``repeats`` (3) draws.
        selection : dict
            [ml, bayes] ``{variable: right-hand side}`` for the log-odds that it is observed, which may read
            the variable itself.
        fixed : dict
            [ml, bayes] ``{variable: {coefficient: value}}``, to hold selection coefficients.
        priors, selection_priors : dict
            [bayes] SciPy distributions, by coefficient.
        draws, chains : int
            [bayes] By default 1,000 draws from each of 4 chains.
        rng : int or Generator
            [mi, bayes, the bootstrap] The seed.
        n_jobs : int
            [mi, bayes, the bootstrap] joblib workers. The numbers do not depend on it.
        progress : bool
            [mi, bayes, the bootstrap] Show a progress bar.

        Returns
        -------
        Results
            The class is the method's own.

        Examples
        --------
        >>> import smmissing as smm
        >>> smm.ols("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality")).fit("mi", m=5, rng=0).m
        5
        """
        return self.run(method, options)
