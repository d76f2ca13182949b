"""Rubin's rules for analyses that the user ran on each imputed data set."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from smmissing.errors import DataError
from smmissing.results.foreign import ReadFit, read_fit
from smmissing.results.hypotheses import Constraints
from smmissing.results.pooled import PooledResults, require_several
from smmissing.results.records import Description

POOLING_ASSUMPTION = (
    "The imputations reflect the uncertainty about the missing values, and their model has every relation "
    "that this analysis estimates. Pooling cannot check either."
)


class _PooledSeparately(PooledResults):
    """Pooled from variances alone, so that nothing is known of how the estimates move together."""

    def _constraints(self, hypothesis: Any) -> Constraints:
        contrasts, values = super()._constraints(hypothesis)
        if contrasts.any(axis=0).sum() > 1:
            raise DataError(
                "A hypothesis about several estimates needs their covariances, and only variances were "
                "pooled. Give smm.pool each imputation's covariance matrix. (lifelines keeps no robust one.)"
            )
        return contrasts, values


def _read_bare(estimates: Any, covariance: Any) -> ReadFit:
    labels = list(estimates.index) if isinstance(estimates, pd.Series) else None
    if labels and isinstance(covariance, pd.Series | pd.DataFrame) and set(covariance.index) == set(labels):
        covariance = covariance.loc[labels] if covariance.ndim == 1 else covariance.loc[labels, labels]
    params = np.asarray(estimates, dtype=float).ravel()
    cov = np.asarray(covariance, dtype=float)
    cov = np.diag(cov.ravel()) if cov.ndim < 2 else cov
    if cov.shape != (len(params), len(params)):
        raise DataError(
            f"An imputation has {len(params)} estimates, but its covariance has shape {np.shape(covariance)}."
        )
    default = ["estimate"] if len(params) == 1 else [f"x{at + 1}" for at in range(len(params))]
    names = [str(label) for label in labels or default]
    return ReadFit(
        names,
        params,
        cov,
        Description(title="Estimates", method="mi"),
        has_covariances=np.ndim(covariance) != 1,
    )


def _per_imputation(values: Any) -> list[Any]:
    if isinstance(values, pd.DataFrame):
        return [row for _, row in values.iterrows()]
    if isinstance(values, Mapping):
        return list(values.values())
    if not isinstance(values, Iterable):
        raise TypeError(f"pool needs a list with one entry per imputation; got one {type(values).__name__}.")
    return list(values)


def _in_order_of(first: ReadFit, fit: ReadFit, number: int) -> ReadFit:
    """`fit` with its coefficients in the order of `first`, once it is known to estimate the same things."""
    if sorted(fit.names) != sorted(first.names):
        raise DataError(
            f"Fits 1 and {number} have different terms: only one of them has "
            f"{sorted(set(fit.names) ^ set(first.names))}. Fit one formula to every imputation, and merge "
            "levels that some imputations lack."
        )
    if fit.description.title != first.description.title:
        raise DataError(
            f"Fit 1 is {first.description.title} but fit {number} is {fit.description.title}. "
            "Fit one model to every imputation."
        )
    for spline, knots in first.knots.items():
        if not np.array_equal(knots, fit.knots.get(spline, knots)):
            raise DataError(
                f"{spline} has other knots in fit {number} than in fit 1, so their coefficients mean "
                "different things. Fix knots=, lower_bound= and upper_bound= in the formula, or give the "
                "imputations as the data of a model such as smm.glm, which fixes them for you."
            )
    if fit.names == first.names:
        return fit
    order = [fit.names.index(name) for name in first.names]
    return replace(fit, names=first.names, params=fit.params[order], cov=fit.cov[np.ix_(order, order)])


def _usable(fits: Sequence[ReadFit], number_required: int) -> np.ndarray:
    """Which coefficients have an estimate and a variance in every fit. The first `number_required` must."""
    good = np.array([np.isfinite(fit.params + np.diag(fit.cov)) & (np.diag(fit.cov) >= 0) for fit in fits])
    for number, column in np.argwhere(~good[:, :number_required])[:1]:
        raise DataError(
            f"{fits[0].names[column]!r} has no finite estimate or no valid variance in "
            f"{(~good[:, column]).sum()} of {len(fits)} fits, first in fit {number + 1}. Mend those fits; "
            "leaving them out would bias the result."
        )
    return np.asarray(good.all(axis=0))


def _require_equal_rank(names: Sequence[str], covs: np.ndarray) -> None:
    """Refuse coefficients that only some fits could estimate. The others have an arbitrary value."""
    unit = np.sqrt(np.diagonal(covs, axis1=1, axis2=2).max(axis=0)) + np.finfo(float).tiny ** 0.25
    values, vectors = np.linalg.eigh(np.nan_to_num(covs / np.outer(unit, unit)))
    is_lost = (np.abs(values) < 1e-12) & (values.max(axis=0) > 1e-7)
    for number, axis in np.argwhere(is_lost)[:1]:
        loadings = np.abs(vectors[number, :, axis])
        lost = [name for name, size in zip(names, loadings, strict=True) if size > 0.1 * loadings.max()]
        raise DataError(
            f"{', '.join(lost)} cannot be estimated in {is_lost.any(axis=1).sum()} of the {len(covs)} fits, "
            f"first in fit {number + 1}: a level is empty there, or terms are collinear. Merge rare levels, "
            "or leave the term out."
        )


def read_alike(results: Sequence[Any]) -> list[ReadFit]:
    """Read fits, or pairs of estimates and covariances, that must estimate the same things."""
    fits = [_read_bare(*entry) if isinstance(entry, tuple) else read_fit(entry) for entry in results]
    return [_in_order_of(fits[0], fit, number) for number, fit in enumerate(fits, start=1)]


def _describe(fits: Sequence[ReadFit], df_complete: float, left_out: Sequence[str]) -> Description:
    first = fits[0].description
    notes = list(dict.fromkeys(note for fit in fits for note in fit.description.notes))
    counts = [fit.description.nobs for fit in fits if fit.description.nobs]
    if len(set(counts)) > 1:
        notes.append(f"The fits used from {min(counts)} to {max(counts)} rows.")
    if left_out:
        notes.append(f"Left out, as some fits have no variance for them: {', '.join(left_out)}.")
    return replace(
        first,
        method="mi",
        nobs=min(counts, default=None),
        nobs_complete=None,
        seed=None,
        notes=notes,
        statistics={"Complete-data df": f"{df_complete:.10g}"},
        assumption=POOLING_ASSUMPTION,
    )


def pool(
    results: Any,
    covariances: Any = None,
    *,
    names: Sequence[str] | None = None,
    df_complete: float | None = None,
) -> PooledResults:
    """Combine one analysis of several imputed data sets by Rubin's rules.

    Parameters
    ----------
    results : iterable
        One entry per imputation: a fit of statsmodels (or its marginal effects), linearmodels, lifelines,
        pyfixest or smmissing, or a pair ``(estimates, covariance)``. With `covariances`, the estimates alone:
        numbers, arrays or Series.
    covariances : iterable, optional
        Each imputation's covariance matrix, or its variances (squared standard errors).
    names : list of str, optional
        Names for the estimates.
    df_complete : float, optional
        The degrees of freedom that the analysis would have with nothing missing. The default is the
        clusters less one if there are any, the events less the coefficients for a Cox model, else the
        residual df; for bare estimates it is infinite.

    Returns
    -------
    PooledResults

    Examples
    --------
    >>> import smmissing as smm
    >>> pooled = smm.pool([1.0, 1.2, 1.4], [0.04, 0.05, 0.06])
    >>> round(float(pooled.bse["estimate"]), 4)
    0.3215
    """
    entries = _per_imputation(results)
    require_several(len(entries))
    if covariances is not None:
        covariances = _per_imputation(covariances)
        if len(covariances) != len(entries):
            raise DataError(f"There are {len(entries)} sets of estimates but {len(covariances)} covariances.")
        entries = list(zip(entries, covariances, strict=True))
    if any(isinstance(entry, PooledResults) for entry in entries):
        raise DataError("These results are pooled already. Pool the fits to the completed data sets.")
    if any(isinstance(entry, float | np.ndarray | pd.Series) for entry in entries):
        raise TypeError("Bare estimates need their variances: smm.pool(estimates, covariances).")
    fits = read_alike(entries)

    labels = fits[0].names if names is None else list(names)
    if len(labels) != len(fits[0].names):
        raise DataError(f"There are {len(fits[0].names)} estimates but {len(labels)} names.")
    # A mixed model's variance parameters have no standard error when they reach zero.
    keep = _usable(fits, getattr(entries[0], "k_fe", len(labels)))
    left_out = [name for name, kept in zip(labels, keep, strict=True) if not kept]
    df = min(fit.df for fit in fits) if df_complete is None else df_complete
    if not df > 0:
        raise DataError(f"The complete-data df must be positive; got {df}. Set df_complete.")
    labels = [name for name in labels if name not in left_out]
    covs = np.array([fit.cov[np.ix_(keep, keep)] for fit in fits])
    if not isinstance(entries[0], tuple):
        required = slice(getattr(entries[0], "k_fe", None))
        _require_equal_rank(labels[required], covs[:, required, required])
    return (PooledResults if all(fit.has_covariances for fit in fits) else _PooledSeparately)(
        labels,
        np.array([fit.params[keep] for fit in fits]),
        covs,
        df,
        _describe(fits, df, left_out),
        terms=fits[0].terms if names is None and not left_out else None,
    )
