"""Means, covariances and correlations of incomplete variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from smmissing.data.arguments import read_names
from smmissing.data.checks import require_pairs_observed
from smmissing.data.intake import FlatIntake
from smmissing.data.rules import Rules
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.methods.options import ChainOptions, Method
from smmissing.models.base import Model, Subject, constructor
from smmissing.models.details.moments import MomentDetails
from smmissing.numerics.em import FlatLikelihoodError, Maximum, NoMaximumError, maximize
from smmissing.numerics.gibbs import run_chains
from smmissing.numerics.saturated import SaturatedNormal
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.base import Results
from smmissing.results.likelihood import LikelihoodFit, LikelihoodResults, fingerprint
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Description, Estimates

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_VARIABLES = 80


def require_few_variables(count: int, remedy: str) -> None:
    if count > MOST_VARIABLES:
        raise SizeLimitError(f"There are {count:,} variables, and the limit is {MOST_VARIABLES}. {remedy}")


class NormalSample:
    """Named columns, standardised, without their wholly empty rows."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = list(columns)
        values = np.array(list(columns.values()))
        self.counts = (~np.isnan(values)).sum(axis=1)
        for name, column, count in zip(columns, values, self.counts, strict=True):
            if np.nanmin(column) == np.nanmax(column):
                raise IdentificationError(
                    f"Column {name!r} has one value, {np.nanmin(column):g}, in all its {count} observed "
                    "rows, so it has no variance. Leave it out."
                )
        self.centre, self.scale = np.nanmean(values, axis=1), np.nanstd(values, axis=1)
        values = values[:, ~np.isnan(values).all(axis=0)]
        self.nobs, self.nobs_complete = values.shape[1], int((~np.isnan(values).any(axis=0)).sum())
        self.standardised = np.ascontiguousarray((values.T - self.centre) / self.scale)

    def maximize(self) -> tuple[SaturatedNormal, Maximum]:
        """Find the maximum, or name the columns that prevent one."""
        system = SaturatedNormal(self.standardised)
        try:
            best = maximize(system, system.start())
        except (FlatLikelihoodError, NoMaximumError) as error:
            self._require_variation()
            self._require_full_rank(system, error.theta, 1e-4 if isinstance(error, NoMaximumError) else 1e-7)
            rarest = int(self.counts.argmin())
            raise IdentificationError(
                "The data do not determine every covariance: too few rows, or too few distinct values, show "
                f"the columns together. The sparsest is {self.columns[rarest]!r}, with {self.counts[rarest]} "
                "observed rows. Use fewer columns."
            ) from error
        self._require_full_rank(system, best.theta, 1e-11)
        return system, best

    def _require_variation(self) -> None:
        for name, column in zip(self.columns, self.standardised.T, strict=True):
            rows = self.standardised[~np.isnan(column)]
            constant = np.fmin.reduce(rows) == np.fmax.reduce(rows)
            if constant.any():
                raise IdentificationError(
                    f"{self.columns[constant.argmax()]!r} has one value in the {len(rows)} rows that have "
                    f"{name!r}, so the data cannot say how the two are related. Leave one of them out."
                )

    def _require_full_rank(self, system: SaturatedNormal, theta: np.ndarray, smallest: float) -> None:
        values, vectors = np.linalg.eigh(system.mean_and_cov(theta)[1])
        if values[0] < smallest:
            involved = np.abs(vectors[:, 0]) > 0.02
            together = int((~np.isnan(self.standardised[:, involved]).any(axis=1)).sum())
            raise IdentificationError(
                f"Columns {np.array(self.columns)[involved].tolist()} are collinear in the {together} rows "
                "that have them all, so their covariance matrix is singular. Leave one of them out."
            )


class MVN(Model):
    """Incomplete numeric columns, ready to be fitted as multivariate normal. Made by `mvn`."""

    def __init__(self, data: Any, columns: str | Sequence[str] | None = None, rules: Rules = None) -> None:
        intake = FlatIntake(data, rules=rules)
        self.source = source = intake.source
        everything = [name for name in source.frame.columns if name not in source.limit_columns]
        self.columns = list(read_names(source, everything if columns is None else columns, "columns"))
        require_few_variables(len(self.columns), "Choose some with columns=.")
        intake.admit(self.columns)
        variables = [source.variable(name) for name in self.columns]
        for variable in variables:
            if variable.levels is not None and not variable.is_boolean:
                raise DataError(
                    f"Column {variable.name!r} holds categories or text in {(~variable.missing).sum()} rows. "
                    "Choose numeric columns with columns=, or use smm.table for categories."
                )
        require_pairs_observed(source, self.columns)
        values = {variable.name: variable.values for variable in variables}
        self.sample, self.nobs_supplied, self.digest = NormalSample(values), len(source), fingerprint(values)
        a, b = np.triu_indices(len(self.columns))
        self.methods = {"ml": Method(fit_ml), "bayes": Method(fit_bayes, ChainOptions)}
        self.endog_names = ", ".join(self.columns)
        self.exog_names = [f"mean[{name}]" for name in self.columns]
        self.exog_names += [f"cov[{self.columns[i]}, {self.columns[j]}]" for i, j in zip(a, b, strict=True)]
        # The moments of the data are origin + units * those of the standardised columns.
        self.origin = np.r_[self.sample.centre, np.zeros(len(a))]
        self.units = np.r_[self.sample.scale, self.sample.scale[a] * self.sample.scale[b]]

    def subject(self, result: Results) -> Subject:
        complete = self.source.frame[~self.source.any_missing(self.columns)]
        return Subject(self.source, self.columns, (), lambda: MVN(complete, self.columns).fit())

    @overload
    def fit(self, method: Literal["ml"] = "ml") -> LikelihoodResults: ...
    @overload
    def fit(self, method: Literal["bayes"], **options: Unpack[ChainOptions]) -> PosteriorResults: ...
    def fit(self, method: str = "ml", **options: Any) -> Results:
        """Estimate the means and covariances.

        Parameters
        ----------
        method : {"ml", "bayes"}
            EM with observed-information errors, or Gibbs sampling.
        **options
            For bayes: ``draws`` per chain, ``chains``, ``rng``, ``n_jobs`` and ``progress``.

        Returns
        -------
        Results
            With the attributes of `MomentDetails`.
        """
        return self.run(method, options)


def _describe(model: MVN, method: str, **fields: Any) -> Description:
    return Description(
        title="Multivariate normal",
        method=method,
        nobs=model.sample.nobs,
        nobs_supplied=model.nobs_supplied,
        nobs_complete=model.sample.nobs_complete,
        assumption="values are missing at random given the observed ones, and jointly normal.",
        **fields,
    )


def fit_ml(model: MVN) -> LikelihoodResults:
    """Maximise the likelihood, and carry the observed information over to the moments."""
    sample = model.sample
    system, best = sample.maximize()
    jacobian = model.units[:, None] * system.moments_jacobian(best.theta)
    params = model.origin + model.units * system.moments(best.theta)
    return LikelihoodResults(
        Estimates(model.exog_names, params, jacobian @ best.cov @ jacobian.T),
        _describe(model, "ml", cov_type="observed information"),
        LikelihoodFit(
            best.history - sample.counts @ np.log(sample.scale), len(params), sample.nobs, model.digest
        ),
        model=model,
        details=(MomentDetails,),
    )


def fit_bayes(
    model: MVN,
    *,
    draws: int = 1000,
    chains: int = 4,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> PosteriorResults:
    """Sample by data augmentation, from starts spread twice as widely as the likelihood."""
    system, best = model.sample.maximize()
    seeds, seed = resolve_seed(rng)
    spread = 2 * np.linalg.cholesky(best.cov)
    sample = run_chains(
        partial(system.gibbs_step, prior_scale=system.mean_and_cov(best.theta)[1]),
        lambda stream: system.moments(best.theta + spread @ stream.normal(size=len(spread))),
        seeds,
        draws=draws,
        chains=chains,
        n_jobs=n_jobs,
        progress=progress,
    )
    prior = f"inverse Wishart with {len(model.columns)} df, scaled by one row's worth of the ML estimate"
    return PosteriorResults(
        model.exog_names,
        model.origin + model.units * sample.draws,
        _describe(model, "bayes", seed=seed, statistics={"Thinning": sample.thinning}),
        priors={"the means": "flat", "the covariance": prior},
        mixing=sample.mixing,
        model=model,
        details=(MomentDetails,),
    )


@constructor
def mvn(data: Any, columns: str | Sequence[str] | None = None, *, rules: Rules = None) -> MVN:
    """Set up the estimation of means, covariances and correlations, for any pattern of missing values.

    Parameters
    ----------
    data : DataFrame
    columns : list of str, optional
        Up to 80 numeric or boolean columns. The default is all of them.
    rules : dict, optional
        Facts about columns: see `only_if`, `derived`, `between` and `missing_codes`.

    Returns
    -------
    MVN
        Call its ``fit(method="ml")`` or ``fit(method="bayes")``. The parameters are named ``mean[a]`` and
        ``cov[a, b]``.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.mvn(smm.datasets.load("airquality"), ["Ozone", "Solar_R", "Wind", "Temp"]).fit()
    >>> print(result.mean["Ozone"].round(2))
    41.87
    """
    return MVN(data, columns, rules)
