"""Generalised linear models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from smmissing.analysis.fit import RowScores, SolvedEquations
from smmissing.analysis.regression import Regression
from smmissing.data.design import Rows, parse_formula
from smmissing.data.expression import Values
from smmissing.data.fixed_effects import split_effects
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.outcome import CountsOutcome
from smmissing.data.sampling import Sampling
from smmissing.distributions.trials import BinomialTrials
from smmissing.methods.options import FrequentistOptions, Method
from smmissing.methods.single_imputation import fit_hotdeck, fit_mean, fit_regression
from smmissing.models.absorbed import absorbed_model
from smmissing.models.base import ALL_METHODS, StandardModel, constructor
from smmissing.numerics.absorption import Projection
from smmissing.numerics.families import Family, resolve_family
from smmissing.numerics.lazy import scaled_rows
from smmissing.numerics.links import PROBIT
from smmissing.numerics.regression import GLMFit, fit_glm
from smmissing.numerics.sandwich import COV_TYPES, Block, cluster_grams, invert
from smmissing.numerics.scaling import Whitening, gram, quadratic_forms, whiten
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Unpack

METHODS = {
    **ALL_METHODS,
    "mean": Method(fit_mean, FrequentistOptions),
    "regression": Method(fit_regression, FrequentistOptions),
    "hotdeck": Method(fit_hotdeck, FrequentistOptions),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class GLM(Regression):
    """The score equations of a family with its link."""

    title = "Generalized linear model"

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> GLMSolution:
        (X, y, offset), trials = self.arrays(rows, values, compact=True), self.trials(rows, values)
        is_fixed = start is not None and isinstance(rows, slice) and values.keys().isdisjoint(self.covariates)
        fit = fit_glm(
            X,
            y,
            self.family,
            weights if trials is None else trials * (1.0 if weights is None else weights),
            offset,
            start,
            names=self.names,
            tol=1e-12 if start is None else 1e-3,
            whitening=self._whitening if is_fixed else None,
        )
        return GLMSolution(self, fit, offset, weights, trials)

    def trials(self, rows: Rows, values: Values) -> np.ndarray | None:
        """Return each row's number of trials, if the outcome is a share of them."""
        return None

    @cached_property
    def _whitening(self) -> Whitening:
        """Shared by the imputations of an outcome whose covariates are complete."""
        return whiten(self.design.compact(), names=self.names)

    @property
    def scores_are_linear(self) -> bool:
        return self.outcome.expression.is_raw and self.outcome.variables[0] not in self.covariates

    def is_linear_in(self, variable: str) -> bool:
        is_column = self.scores_are_linear and variable == self.outcome.variables[0]
        return self.family.linear and (is_column or variable == self.outcome.key)

    def fit_statistics(
        self, rows: Rows, values: Values, weights: np.ndarray, params: np.ndarray
    ) -> Mapping[str, float]:
        X, y, offset = self.arrays(rows, values, compact=True)
        if self.family.linear:
            y = y if offset is None else y - offset
            squares = weights @ (y - X @ params) ** 2
            total = weights @ (y - np.average(y, weights=weights) * self.design.has_intercept) ** 2
            llf = -len(y) / 2 * (np.log(2 * np.pi * squares / len(y)) + 1)
            return {"rsquared": float(1 - squares / total), "llf": float(llf)}
        llf = self.fit(rows, values, weights, params).llf
        if not self.family.discrete:
            return {"llf": llf}
        return {"llf": llf, "prsquared": 1 - llf / self.with_terms([()]).fit(rows, values, weights).llf}

    def maximum(self, rows: Rows, values: Values) -> float:
        return super().maximum(rows, values) if self.family.linear else self.fit(rows, values, None).llf

    @property
    def cov_types(self) -> tuple[str, ...]:
        return COV_TYPES

    def df(self, sampling: Sampling, cov_type: str) -> float:
        return sampling.df(sampling.size - len(self.names) if self.family.linear else np.inf)

    def describe(self, method: str) -> Description:
        description = self.describe_family(super().describe(method))
        return replace(description, title="Linear model") if self.family.linear else description


@dataclass(frozen=True, eq=False, kw_only=True)
class BinomialCounts(GLM):
    """A binomial GLM of ``successes + failures``. A row is one unit of the sandwich, whatever its trials."""

    outcome_kind = CountsOutcome

    outcome: CountsOutcome

    def trials(self, rows: Rows, values: Values) -> np.ndarray:
        return self.outcome.counts(rows, values)[1]

    @property
    def scores_are_linear(self) -> bool:
        return False

    @cached_property
    def distribution(self) -> BinomialTrials:
        return BinomialTrials(*self.outcome.counts(), self.family)

    @property
    def coded_outcome(self) -> np.ndarray:
        return self.distribution.pairs.observed


@dataclass(frozen=True, eq=False)
class GLMTerms:
    Z: np.ndarray
    score: np.ndarray
    curvature: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return self.Z * self.score[:, None]

    def total(self, weights: np.ndarray) -> np.ndarray:
        return (weights * self.score) @ self.Z

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return -gram(self.Z, weights * self.curvature)

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        return -self.curvature * quadratic_forms(self.Z, inverse)

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return cluster_grams(self.Z, -weights * self.curvature, groups)


@dataclass(frozen=True, eq=False)
class GLMCases:
    family: Family
    Z: np.ndarray
    y: np.ndarray
    offset: np.ndarray | None
    trials: np.ndarray | None = None
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> GLMTerms:
        eta = self.Z @ theta if self.offset is None else self.Z @ theta + self.offset
        score, curvature = self.family.derivatives(self.y, eta)
        if self.trials is not None:
            score, curvature = score * self.trials, curvature * self.trials
        if self.valid is not None:
            score, curvature = np.where(self.valid, score, 0.0), np.where(self.valid, curvature, 0.0)
        return GLMTerms(self.Z, score, curvature)


class GLMSolution(SolvedEquations):
    """A GLM's score in whitened coefficients."""

    fitted: GLMCases

    def __init__(
        self,
        analysis: GLM,
        fit: GLMFit,
        offset: np.ndarray | None,
        weights: np.ndarray | None,
        trials: np.ndarray | None,
    ) -> None:
        self._analysis, self._fit = analysis, fit
        self.theta, self.transform = fit.gamma, fit.whitening.transform
        self.fitted = GLMCases(fit.family, fit.Z, fit.y, offset, trials)
        self.weights = np.ones(len(fit.y)) if weights is None else weights

    @property
    def llf(self) -> float:
        """The log-likelihood, at Pearson's dispersion as in statsmodels."""
        fit, trials = self._fit, self.fitted.trials
        if trials is None:
            return float(self.weights @ fit.family.log_density(fit.y, fit.eta, fit.dispersion))
        law = BinomialTrials(np.rint(fit.y * trials), trials, fit.family)
        return float(self.weights @ law.log_density(law.pairs.observed, fit.eta[None], np.empty(0)))

    def model_covariance(self) -> np.ndarray:
        return self._fit.dispersion * np.linalg.inv(self._fit.expected_information)

    def equations(self, sampling: Sampling, with_leverage: bool) -> tuple[Block, np.ndarray | None]:
        """The bread is the observed information, while hat values use the expected one, as in R."""
        fit, groups, leverage = self._fit, sampling.groups, None
        weights = self.weights if fit.weights is None else fit.weights
        scores = scaled_rows(fit.Z, weights * fit.family.score(fit.y, fit.eta))
        if with_leverage:
            fisher = weights * fit.family.fisher(fit.eta)
            if groups is None:
                leverage = fisher * quadratic_forms(fit.Z, invert(fit.expected_information))
            else:
                leverage = cluster_grams(fit.Z, fisher, groups)
        return Block("glm", scores, {"glm": -fit.information}), leverage

    def describe(self, description: Description) -> Description:
        family = self._fit.family
        is_shown = family.has_dispersion and description.method == "cc"
        dispersion = {"Dispersion": self._fit.dispersion} if is_shown else {}
        return description.adding(statistics={**family.statistics, **dispersion})

    @property
    def spread(self) -> np.ndarray:
        terms = self.fitted.at(self.theta)
        # The floor is for an exact fit, whose scores are rounding error.
        squares = terms.score**2 + (1e-7 * terms.curvature) ** 2 * (self.theta[1:] @ self.theta[1:])
        return gram(terms.Z, self.weights**2 * squares)

    def cases(self, rows: np.ndarray, values: Values) -> GLMCases:
        X, y, offset = self._analysis.arrays(rows, values, compact=True)
        Z, trials = self._fit.whitening.apply(X), self._analysis.trials(rows, values)
        valid = np.isfinite(Z[:, -1] + y)
        if not self.fitted.family.always_valid:
            # Under a link such as the inverse, the mean is infinite at some far value of a covariate.
            low, high = self._plausible
            means = self._natural_means(Z, offset)
            valid &= (means >= low) & (means <= high)
        if valid.all():
            return replace(self.fitted, Z=Z, y=y, offset=offset, trials=trials)
        Z = np.where(valid[:, None], Z, 0.0)
        return replace(self.fitted, Z=Z, y=np.where(valid, y, 1.0), offset=offset, trials=trials, valid=valid)

    def profiled(self, levels: Sequence[np.ndarray], to_influence: np.ndarray) -> RowScores:
        """The dummies take one Newton step, which is exact for a linear model with one set of them."""
        old = self.fitted.at(self.theta)
        information, pull = self.weights * np.abs(old.curvature) + 1e-300, self.weights * old.score
        leverage = Projection(levels, information).leverages.clip(1e-12, 1 - 1e-9)
        # What the other rows know of a row's effects, and how far that row has drawn their means to itself.
        rest, drawn = information * (1 / leverage - 1), (old.Z @ to_influence) / (1 / leverage - 1)[:, None]

        def scores(rows: np.ndarray, values: Values) -> np.ndarray:
            new = self.cases(rows, values).at(self.theta)
            curvature = np.abs(new.curvature)
            share = new.score * rest[rows] + curvature * pull[rows]
            share /= rest[rows] + self.weights[rows] * curvature
            is_shared = leverage[rows, None] < 1 - 1e-6
            return (new.Z @ to_influence + drawn[rows]) * share[:, None] * is_shared

        return scores

    def _natural_means(self, Z: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
        family = self.fitted.family
        with np.errstate(all="ignore"):
            return family.natural.apply(family.mean(Z @ self.theta + (0.0 if offset is None else offset)))

    @cached_property
    def _plausible(self) -> tuple[float, float]:
        """The complete rows' range of fitted means on the family's natural scale, a little widened."""
        means = self._natural_means(self.fitted.Z, self.fitted.offset)
        margin = max(np.ptp(means) / 8, 1e-9 * np.abs(means).max())
        return means.min() - margin, means.max() + margin


class GLMOptions(DataOptions, total=False):
    offset: Any
    exposure: Any


@constructor
def glm(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    offset: Any = None,
    exposure: Any = None,
    **arguments: Unpack[DataOptions],
) -> StandardModel[GLM]:
    """Set up a generalised linear model whose outcome or covariates may be missing.

    Parameters
    ----------
    formula : str
        A patsy formula. It sees the columns, ``np``, patsy's built-ins and the caller's names. A
        binomial outcome may be two columns of counts: ``successes + failures ~ x``. Fixed effects,
        for a linear or Poisson model, follow a bar: ``y ~ x | firm + state:year``.
    data : DataFrame
        A pandas or polars frame. Only the columns that are named are read.
    family : str or statsmodels family
        ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"gamma"``, ``"inverse_gaussian"`` or
        ``"negative_binomial"``, or an instance with any of its links.
    auxiliary : list of str, optional
        Columns outside the formula that predict missingness or the missing values.
    weights : str, Series or array, optional
        Sampling weights. Their scale does not matter.
    groups : str, Series or array, optional
        Cluster identifiers; or a list of two such, for two-way clusters.
    design : Survey, optional
        From `smmissing.survey`, in place of `weights` and `groups`.
    subset : str, optional
        The condition of a subpopulation, such as ``"age >= 20"``. Under mi it may read an incomplete column.
    panel : tuple of str, optional
        The columns of the unit and the time. The formula may then use ``lag(x, k)``, ``lead(x, k)``,
        ``diff(x)``, ``treated(start)`` and ``event_time(start)``.
    rules : dict, optional
        Facts about columns: see `only_if`, `derived`, `between` and `missing_codes`.
    offset, exposure : str, Series or array, optional
        Added to the linear predictor; the exposure as its logarithm.

    Returns
    -------
    Model
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.glm("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality"))
    >>> model.fit(method="cc").nobs
    111
    """
    intake = Intake(data, **arguments)
    offsets = {"offset": offset, "exposure": exposure}
    if split_effects(formula)[1] is not None:
        return absorbed_model(formula, intake, resolve_family(family), offsets)
    family, is_pair = resolve_family(family), len(parse_formula(formula)[0]) == 2
    kind = BinomialCounts if is_pair and family.name == "binomial" else GLM
    analysis = kind.compile(formula, intake.source, family=family, offset_arguments=offsets)
    model = StandardModel(analysis, intake, METHODS)
    return model


def ols(formula: str, data: Any, **arguments: Unpack[GLMOptions]) -> StandardModel[GLM]:
    """Set up a linear regression: `glm` with the gaussian family.

    Parameters
    ----------
    formula, data, **arguments
        As for `glm`.

    Returns
    -------
    Model

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.ols("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality"))
    >>> model.fit(method="cc").description.link
    'identity'
    """
    return glm(formula, data, "gaussian", **arguments)


def logit(formula: str, data: Any, **arguments: Unpack[GLMOptions]) -> StandardModel[GLM]:
    """Set up a logistic regression: `glm` with the binomial family.

    Parameters
    ----------
    formula, data, **arguments
        As for `glm`.

    Returns
    -------
    Model

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.logit("I(Ozone > 30) ~ Solar_R + Wind", smm.datasets.load("airquality"))
    >>> model.fit(method="cc").description.link
    'logit'
    """
    return glm(formula, data, "binomial", **arguments)


def probit(formula: str, data: Any, **arguments: Unpack[GLMOptions]) -> StandardModel[GLM]:
    """Set up a probit regression: `glm` with the binomial family and the probit link.

    Parameters
    ----------
    formula, data, **arguments
        As for `glm`.

    Returns
    -------
    Model

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.probit("I(Ozone > 30) ~ Solar_R + Wind", smm.datasets.load("airquality"))
    >>> model.fit(method="cc").description.link
    'probit'
    """
    return glm(formula, data, replace(resolve_family("binomial"), link=PROBIT), **arguments)


def poisson(formula: str, data: Any, **arguments: Unpack[GLMOptions]) -> StandardModel[GLM]:
    """Set up a Poisson regression: `glm` with that family.

    Parameters
    ----------
    formula, data, **arguments
        As for `glm`.

    Returns
    -------
    Model

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.poisson("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality"))
    >>> model.fit(method="cc").description.link
    'log'
    """
    return glm(formula, data, "poisson", **arguments)
