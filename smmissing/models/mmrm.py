"""The mixed model for repeated measures: a linear model with an unstructured covariance over visits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.arguments import read_names
from smmissing.data.completion import polars_frame
from smmissing.data.design import parse_formula
from smmissing.data.outcome import compile_formula
from smmissing.data.source import Source
from smmissing.data.subset import LinearPredictor, columns_of, restrict
from smmissing.data.visits.layout import read_visits
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.models.details.mmrm import MMRMLikelihoodResults
from smmissing.models.longitudinal import LongitudinalModel
from smmissing.numerics.em import FlatLikelihoodError, NoMaximumError
from smmissing.numerics.families import resolve_family
from smmissing.numerics.repeated import RepeatedDesign, RepeatedFit
from smmissing.results.likelihood import LikelihoodFit, fingerprint
from smmissing.results.records import Description, Estimates

METHODS = {
    "reml": "models.mmrm:fit_reml",
    "ml": "models.mmrm:fit_ml",
    "mi": "imputation.longitudinal:fit_mmrm",
}
MOST_VISITS = 40
MOST_VISIT_COLUMNS = 6000


class MMRM(LongitudinalModel):
    """Long data with a formula, ready to be fitted. Made by `mmrm`.

    Attributes
    ----------
    source : Source
        Every row supplied.
    used : ndarray
        Marks the rows that have the outcome and every covariate. `rows`, `outcome`, `design`, `subject` and
        `visit` hold these alone, so that a row of NaN and an absent row give the same fit.
    """

    methods = METHODS

    def __init__(
        self, formula: str, data: Any, *, groups: Any, time: Any, auxiliary: str | Sequence[str] | None = None
    ) -> None:
        self.formula, self.source = formula, data if isinstance(data, Source) else Source(data)
        self.polars_frame = polars_frame(data)
        source = self.source
        outcome_columns, covariates = (columns_of(side, source) for side in parse_formula(formula))
        measured = ~source.any_missing(outcome_columns)
        self.used = measured & ~source.any_missing(covariates)
        if not self.used.any():
            raise DataError(
                f"None of the {len(source)} rows has the outcome and every covariate. Remove a covariate, or "
                "copy baseline values to each of a subject's rows."
            )
        self.dropped = int((measured & ~self.used).sum())
        self.incomplete = [name for name in covariates if source.variable(name).missing[measured].any()]
        self.visits = read_visits(source, groups, time, self.used)
        self.subject, self.visit = self.visits.subject[self.used], self.visits.visit[self.used]
        self.rows = restrict(source, self.used, outcome_columns + covariates)
        self.outcome, self.design = compile_formula(formula, self.rows)
        self.endog_names, self.exog_names = self.outcome.name, list(self.design.names)
        self._require_within_limits()
        own = outcome_columns + covariates
        extra = tuple(name for name in read_names(source, auxiliary, "auxiliary") if name not in own)
        self.data = Longitudinal(formula, source, groups, time, resolve_family("gaussian"), extra, model=self)

    def _like(self, source: Source, **arguments: Any) -> MMRM:
        return MMRM(self.formula, source, **arguments)

    def _require_within_limits(self) -> None:
        n_visits, n_columns = len(self.visits.labels), len(self.exog_names)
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

    def fit_arrays(self, repeated: RepeatedDesign, endog: np.ndarray, *, reml: bool = True) -> RepeatedFit:
        """Fit one outcome vector, or name the visits that prevent it."""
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
            return repeated.fit(endog, reml=reml)
        except (FlatLikelihoodError, NoMaximumError) as error:
            where = " and ".join(str(labels[at]) for at in sorted({first, second}))
            raise IdentificationError(
                f"The covariance of the {len(labels)} visits cannot be estimated: it tends to a singular "
                f"matrix. The fewest subjects, {together.min():.0f}, are observed at {name} = {where}. Merge "
                "or drop sparse visits, and drop any visit whose outcome is constant, copied from another, "
                "or also a covariate (the baseline)."
            ) from error

    def fit(self, method: str = "reml", **options: Any) -> Any:
        """Fit the model. The model and the data stay as they are.

        Parameters
        ----------
        method : {"reml", "ml", "mi"}
            Restricted or ordinary maximum likelihood, both with Satterthwaite degrees of freedom, or multiple
            imputation, which also keeps subjects who lack a covariate.
        **options
            For "mi", as listed in the manual.

        Returns
        -------
        MMRMLikelihoodResults or PooledMMRMResults
        """
        return self._fit(method, options)


def _fit(model: MMRM, reml: bool) -> MMRMLikelihoodResults:
    endog, visits = model.outcome.observed, model.visits
    repeated = RepeatedDesign(model.design.matrix(), model.subject, model.visit, model.exog_names)
    fit = model.fit_arrays(repeated, endog, reml=reml)
    assumption = (
        "missed visits are missing at random given the covariates and the subject's observed outcomes."
    )
    notes = []
    if model.dropped:
        notes.append(
            f"{model.dropped} rows with an outcome were left out because they lack "
            f"{', '.join(model.incomplete)}. That is unbiased only if lacking a covariate is unrelated to "
            "the outcome, given the covariates. method='mi' keeps these rows."
        )
    description = Description(
        title="Mixed model for repeated measures",
        method="reml" if reml else "ml",
        formula=model.formula,
        outcome=model.endog_names,
        event=None if model.outcome.event is None else str(model.outcome.event),
        cov_type="model-based",
        nobs=len(endog),
        nobs_supplied=len(model.source),
        nobs_complete=len(endog),
        helpers={"Covariance over visits": f"unstructured in {visits.name}, with Satterthwaite df"},
        assumption=assumption,
        notes=notes,
        statistics={"Subjects": visits.n_subjects, "Visits": len(visits.labels)},
    )
    n_params = len(visits.labels) * (len(visits.labels) + 1) // 2 + (0 if reml else len(fit.beta))
    refusal = "restricted likelihoods of different formulas are not comparable, unlike those of method='ml'"
    data = fingerprint({model.endog_names: endog, "the visits": np.bincount(model.visit).astype(float)})
    return MMRMLikelihoodResults(
        Estimates(model.exog_names, fit.beta, fit.cov, fit.satterthwaite),
        description,
        LikelihoodFit(fit.history, n_params, visits.n_subjects, data, refusal if reml else None),
        sigma=fit.sigma,
        model=model,
        terms=model.design.term_slices,
        predictor=LinearPredictor(model.design, model.source.frame),
    )


def fit_reml(model: MMRM) -> MMRMLikelihoodResults:
    """Fit by restricted maximum likelihood."""
    return _fit(model, reml=True)


def fit_ml(model: MMRM) -> MMRMLikelihoodResults:
    """Fit by maximum likelihood."""
    return _fit(model, reml=False)


def mmrm(
    formula: str, data: Any, *, groups: Any, time: Any, auxiliary: str | Sequence[str] | None = None
) -> MMRM:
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
    MMRM
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> trial = smm.datasets.load("btheb")
    >>> result = smm.mmrm("bdi ~ bdi_pre + treatment * C(month)", trial, groups="id", time="month").fit()
    >>> len(result.contrasts("treatment"))
    4
    """
    return MMRM(formula, data, groups=groups, time=time, auxiliary=auxiliary)
