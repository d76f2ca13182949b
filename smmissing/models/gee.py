"""Marginal models for repeated outcomes, by generalised estimating equations (Liang and Zeger 1986)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pandas as pd

from smmissing.analysis.fit import SolvedEquations
from smmissing.analysis.identification import require_enough_complete
from smmissing.analysis.longitudinal import LongData, Longitudinal
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.data.intake import FlatIntake
from smmissing.data.rules import Rules
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.data.visits.layout import Visits, read_visits
from smmissing.data.visits.panel import Panel
from smmissing.errors import IdentificationError, SizeLimitError
from smmissing.methods.cc import fit_cc
from smmissing.methods.mi import fit_mi
from smmissing.methods.options import (
    DoublyRobustDropoutOptions,
    FrequentistOptions,
    Method,
)
from smmissing.methods.weighted import fit_dr, fit_ipw
from smmissing.models.base import constructor
from smmissing.models.details.visit_means import VisitMeans
from smmissing.models.longitudinal import (
    LongitudinalModel,
    ShiftedDropoutOptions,
    VisitImputationOptions,
    refuse_arguments,
)
from smmissing.numerics.augmentation import Augmentation
from smmissing.numerics.correlation import STRUCTURES, correlation_matrix
from smmissing.numerics.families import resolve_family
from smmissing.numerics.gee import GEEFit, solve_gee
from smmissing.numerics.sandwich import COV_TYPES, Block, cluster_grams
from smmissing.results.base import Details, Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.records import Description, Extra
from smmissing.results.weighted import WeightedResults, WeightingOptions
from smmissing.weighting.augmentation import augment
from smmissing.weighting.base import TARGET, WeightedEstimate, stacked_covariance
from smmissing.weighting.dropout import Dropout
from smmissing.weighting.dropout_regressions import find_histories, read_working

if TYPE_CHECKING:
    from typing_extensions import Never, Self, Unpack

METHODS = {
    "mi": Method(fit_mi, VisitImputationOptions),
    "cc": Method(fit_cc, FrequentistOptions),
    "ipw": Method(fit_ipw, ShiftedDropoutOptions),
    "dr": Method(fit_dr, DoublyRobustDropoutOptions),
}
MOST_UNSTRUCTURED_VISITS = 40


class GEEDetails(Details):
    """What a GEE adds to its result. Under mi these are averages over the imputations."""

    @property
    def scale(self) -> float:
        """The dispersion; 1 for the binomial, Poisson and negative binomial families."""
        return float(self.result.mean_extra("scale"))

    @property
    def working_correlation(self) -> pd.DataFrame:
        """The estimated working correlation of the visits."""
        analysis = self.result.analysis
        assert isinstance(analysis, GEE)
        labels = list(analysis.visits.labels)
        matrix = correlation_matrix(
            analysis.structure, self.result.mean_extra("correlation"), analysis.visits.steps
        )
        return pd.DataFrame(matrix, index=labels, columns=labels)


@dataclass(frozen=True, eq=False, kw_only=True)
class GEE(Longitudinal):
    """A mean model with a working correlation of the kind `structure`."""

    title = "Generalized estimating equations"
    details = (GEEDetails, VisitMeans)

    structure: str

    def available(self) -> Self:
        data = self.data
        if self.source is data.source:
            # A visit that no one attended is no level, whether or not it has rows.
            levels = [e for e in self.design.expressions.values() if not _is_time(e.variables, data.time)]
            require_enough_complete(
                data.source, self.variables, levels, len(self.names) * (data.available.sum() < 2)
            )
        return super().available()

    def _on(self, source: Source, visits: Visits, offset: np.ndarray | None, panel: Panel | None) -> Self:
        analysis = super()._on(source, visits, offset, panel)
        if self.structure == "ar1":
            visits.require_order("The AR(1) working correlation")
        if self.structure == "unstructured" and len(visits.labels) > MOST_UNSTRUCTURED_VISITS:
            raise SizeLimitError(
                f"time {visits.name!r} has {len(visits.labels):,} distinct values, and the limit for an "
                f"unstructured correlation is {MOST_UNSTRUCTURED_VISITS}. Give the scheduled visit, or use "
                "'exchangeable'."
            )
        return analysis

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> GEESolution:
        """The working covariance covers every row, so those outside `rows` stay in with a weight of zero."""
        if not isinstance(rows, slice) and self.structure != "independence":
            self.require_covariates_known(f"The {self.structure} working correlation")
        every = np.zeros(self.nobs)
        every[rows] = 1.0 if weights is None else weights
        return self.solve(rows, values, every, tol=1e-14 if start is None else 1e-8)

    def solve(
        self,
        rows: Rows,
        values: Values,
        weights: np.ndarray,
        augmented: np.ndarray | None = None,
        tol: float = 1e-14,
    ) -> GEESolution:
        """Solve with a weight for every row, and return the equations of `rows`."""
        X, y, offset = self.arrays(ALL_ROWS, values)
        subject, visit = self.visits.subject, self.visits.visit
        order = source = np.argsort(subject * len(self.visits.labels) + visit, kind="stable")
        if self.structure == "independence" and augmented is None:
            # A missed visit then counts for nothing, so any valid row can hold its place.
            source = np.where(weights[order] > 0, order, weights.argmax())
        fit = solve_gee(
            X[source],
            y[order],
            subject[order],
            (self.visits.steps[visit] if self.structure == "ar1" else visit)[order],
            self.family,
            self.structure,
            offset=None if offset is None else offset[source],
            weights=weights[order],
            augmented=augmented,
            names=self.names,
            tol=tol,
        )
        if self.visits.n_subjects <= len(self.names):
            raise IdentificationError(
                f"The model has {len(self.names)} coefficients but only {self.visits.n_subjects} subjects, "
                "too few to estimate their errors. Use fewer terms, and check that groups= names the subject."
            )
        return GEESolution(self, fit, np.argsort(order)[rows], weights[rows])

    def require_covariates_known(self, purpose: str) -> None:
        self.require_offset_known(purpose)
        for name in self.covariates:
            if (unknown := self.source.variable(name).missing).any():
                raise IdentificationError(
                    f"{purpose} needs the covariates of missed visits too, but {name!r} varies over visits "
                    f"and is unknown in {self.source.name_rows(unknown)}. Use method='mi', or "
                    "method='ipw' with cov_struct='independence'."
                )

    @property
    def cov_types(self) -> tuple[str, ...]:
        return COV_TYPES

    def df(self, sampling: Sampling, cov_type: str) -> float:
        return np.inf if cov_type == "nonrobust" else sampling.df(np.inf)

    @property
    def complete_case_assumption(self) -> str:
        return "Whether a visit is missed does not depend on any outcome, earlier ones included."

    def describe(self, method: str) -> Description:
        name = self.structure.replace("ar1", "AR(1)")
        description = self.describe_family(super().describe(method))
        description = description.adding(helpers={"Working correlation": name})
        return self.describe_lags(description) if self.structure == "ar1" else description


def _is_time(variables: Sequence[str], time: object) -> bool:
    return isinstance(time, str) and tuple(variables) == (time,)


@dataclass(frozen=True, eq=False)
class _GEETerms:
    """Each row's part of the equations at their solution, with the instruments taken as fixed."""

    instruments: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray
    valid = None

    def at(self, theta: np.ndarray) -> _GEETerms:
        return self

    @property
    def scores(self) -> np.ndarray:
        return self.instruments * self.residuals[:, None]

    def total(self, weights: np.ndarray) -> np.ndarray:
        return (weights * self.residuals) @ self.instruments

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return -(self.instruments.T * weights) @ self.slopes

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        return -np.einsum("ij,ij->i", self.slopes @ inverse, self.instruments)

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return cluster_grams(self.instruments, -weights, groups, other=self.slopes)


class GEESolution(SolvedEquations):
    """`positions` are those of the fitted rows among the solver's, which are sorted by subject and visit."""

    has_cluster_factor = False
    fitted: _GEETerms

    def __init__(self, analysis: GEE, fit: GEEFit, positions: np.ndarray, weights: np.ndarray) -> None:
        self._analysis, self._fit = analysis, fit
        self.theta, self.transform, self.weights = fit.gamma, fit.whitening.transform, weights
        self.fitted = _GEETerms(fit.instruments[positions], fit.slopes[positions], fit.residuals[positions])

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        if cov_type == "nonrobust":
            return self.reported(self._fit.dispersion * self.model_covariance())
        return super().covariance(cov_type, sampling)

    @property
    def extras(self) -> Mapping[str, Extra]:
        return {"scale": self._fit.dispersion, "correlation": self._fit.correlation.value}

    def describe(self, description: Description) -> Description:
        correlation, text = self._fit.correlation, description.helpers["Working correlation"]
        if self._analysis.structure in ("exchangeable", "ar1"):
            text += f", {correlation.value:.3f}"
        return description.adding(
            helpers={"Working correlation": text},
            notes=["The working correlation was shrunk to be positive definite."] * correlation.was_bounded,
            statistics={"Scale": self._fit.dispersion} if self._analysis.family.has_dispersion else {},
        )


@augment.register
def _augment_visits(
    analysis: GEE, dropout: Dropout, weighted: SolvedEquations, options: WeightingOptions, cov_type: str
) -> WeightedEstimate:
    """Solve the unweighted equations on outcomes that sequential regressions have augmented."""
    analysis.require_covariates_known("method='dr'")
    terms, shape = read_working(options.working, analysis.data.outcome_columns), dropout.seen.shape
    histories = find_histories(dropout.panel, analysis, dropout, terms)
    y = np.nan_to_num(analysis.outcome.observed).reshape(shape)
    augmentation = Augmentation(y, dropout.weights, histories.columns, histories.family)
    fit = analysis.solve(ALL_ROWS, {}, dropout.inverse, augmentation.outcomes.ravel())
    fit.weights = np.ones(analysis.nobs)

    instruments = fit.fitted.instruments.reshape(*shape, -1)
    own, leverage = fit.equations(analysis.sampling, cov_type == "HC3")
    scores = np.asarray(own.scores)
    scores[:: shape[1]] += augmentation.correction(instruments)
    jacobian = {
        TARGET: own.jacobian[own.name],
        **dropout.through_log_weights(augmentation.in_log_weights(instruments)),
    }
    cov = stacked_covariance(dropout, fit, [Block(TARGET, scores, jacobian)], leverage)
    helpers = {"Working models": histories.text} if dropout.models else {}
    needed = "the dropout model or the working models are"
    return WeightedEstimate(fit.params, cov, needed, helpers, histories.notes, fit)


class GEEModel(LongitudinalModel[GEE]):
    """A marginal model with its long data. Made by `gee`."""

    @overload
    def fit(
        self, method: Literal["mi"] = "mi", **options: Unpack[VisitImputationOptions]
    ) -> ImputedResults: ...
    @overload
    def fit(self, method: Literal["cc"], **options: Unpack[FrequentistOptions]) -> Results: ...
    @overload
    def fit(self, method: Literal["ipw"], **options: Unpack[ShiftedDropoutOptions]) -> WeightedResults: ...
    @overload
    def fit(
        self, method: Literal["dr"], **options: Unpack[DoublyRobustDropoutOptions]
    ) -> WeightedResults: ...
    def fit(self, method: str = "mi", **options: object) -> Results:
        """Fit the model. The model and the data stay as they are.

        Parameters
        ----------
        method : {"mi", "cc", "ipw", "dr"}
            Multiple imputation, the available rows, dropout weights, or doubly robust estimation.
        **options
            Those below, each for the methods in its brackets. Any other is a ``TypeError``.

        Other Parameters
        ----------------
        cov_type : {"HC3", "HC2", "HC1", "HC0", "nonrobust", "bootstrap"}
            The sandwich by subject, by default with a correction for leverage. ipw and dr take HC3 and HC0.
        delta : dict
            [mi] A shift of the imputed values. [ipw] A multiple of the outcome at a visit, added to the
            log-odds of staying in until then.
        m, models, rng, n_jobs, progress, resamples, truncate
            As for `smmissing.glm`. `models` describes baseline covariates.
        assume, reference, baseline, after_event
            [mi] What follows an intercurrent event, as for `smmissing.mmrm`.
        response : str
            [ipw, dr] The right-hand side of one logistic model for staying in, in which ``previous(v)`` is v
            at the visit before.
        working : str or dict
            [dr] The right-hand side, with ``previous(v)``, of the regressions at each visit.

        Returns
        -------
        Results
            With the attributes of `GEEDetails` and `VisitMeans`.
        """
        return self.run(method, options)


def _structure(cov_struct: object) -> str:
    name = (cov_struct if isinstance(cov_struct, str) else type(cov_struct).__name__).lower()
    name = "ar1" if name in ("autoregressive", "ar(1)") else name
    if name not in STRUCTURES:
        raise ValueError(f"cov_struct must be one of {', '.join(map(repr, STRUCTURES))}, not {cov_struct!r}.")
    return name


@constructor
def gee(
    formula: str,
    data: Any,
    *,
    groups: Any,
    time: Any,
    family: Any = "gaussian",
    cov_struct: object = "independence",
    auxiliary: str | Sequence[str] | None = None,
    rules: Rules = None,
    offset: Any = None,
    exposure: Any = None,
    **others: Never,
) -> GEEModel:
    """Set up a model for the mean of repeated outcomes, some of which may be missing.

    Parameters
    ----------
    formula : str
        The mean model, such as ``"y ~ baseline + arm * C(visit)"``.
    data : DataFrame
        One row for each subject and visit, in any order. A missed visit may be a NaN or an absent row.
    groups : str, Series or array
        The subject.
    time : str, Series or array
        The scheduled visit.
    family : str or statsmodels family
        As for `smmissing.glm`.
    cov_struct : {"independence", "exchangeable", "ar1", "unstructured"}
        The working correlation. statsmodels' classes of these kinds are accepted too.
    auxiliary : list of str, optional
        Columns outside the formula that predict dropout or the missing values.
    offset, exposure : str, Series or array, optional
        Added to the linear predictor; the exposure as its logarithm.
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
    >>> model = smm.gee("bdi ~ bdi_pre + treatment + month", trial, groups="id", time="month")
    >>> model.fit(method="ipw").nobs
    280
    """
    refuse_arguments("gee", others)
    intake, offsets = (
        FlatIntake(data, auxiliary=auxiliary, rules=rules),
        {"offset": offset, "exposure": exposure},
    )
    long = LongData(formula, intake.source, groups, time, offsets)
    analysis = GEE.compile(
        formula,
        intake.source,
        family=resolve_family(family),
        structure=_structure(cov_struct),
        offset_arguments=offsets,
        data=long,
        visits=read_visits(intake.source, groups, time, long.measured),
    )
    return GEEModel(analysis, intake, METHODS)
