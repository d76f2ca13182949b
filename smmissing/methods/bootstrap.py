"""``cov_type="bootstrap"``, around any frequentist method."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from smmissing.analysis.base import Analysis
from smmissing.data.sampling import Sampling
from smmissing.errors import (
    DataError,
    IdentificationError,
    SizeLimitError,
    SmmissingError,
    silenced,
)
from smmissing.methods.options import Method
from smmissing.numerics.pooling import BootstrapImputed
from smmissing.parallel import Seed, map_seeded, resolve_seed
from smmissing.results.base import Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.pooled import PooledResults
from smmissing.results.records import Estimates

RESAMPLES, RESAMPLES_IMPUTED, IMPUTATIONS_EACH = 500, 200, 2
FEWEST_RESAMPLES, MOST_RESAMPLES = 10, 100_000
#: When more resamples than this fail, the rest do not show how the estimate varies.
MOST_FAILED = 0.1
Replicate = Callable[[np.ndarray, Sampling, np.random.Generator], np.ndarray]


def bootstrap(
    method: Method,
    analysis: Analysis,
    *,
    resamples: int | None = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Results:
    """Return the method's fit, with the covariance of its estimates over resamples.

    Under multiple imputation each resample is imputed anew, and the estimates are the mean over all of those.
    """
    _check(resamples, options)
    seed, takes = resolve_seed(rng)[1], method.allowed({})
    whole = {"rng": seed, "n_jobs": n_jobs, "progress": progress, "m": 20}
    result = method.fit(
        analysis, **{name: value for name, value in whole.items() if name in takes}, **options
    )
    imputed = result if isinstance(result, ImputedResults) and result.unpooled.run is not None else None
    units, is_imputed = analysis.resampling, imputed is not None
    replicate: Replicate
    if imputed is not None and analysis.has_every_row:
        replicate = partial(imputed.unpooled.on_resample, imputed.departure, IMPUTATIONS_EACH)
    else:
        cheapest = {"m": IMPUTATIONS_EACH, "progress": False}
        options = {**options, **{name: value for name, value in cheapest.items() if name in takes}}
        replicate = partial(_refit, method, analysis, options, list(result.estimates.names), is_imputed)

    count = resamples or (RESAMPLES_IMPUTED if is_imputed else RESAMPLES)
    # The fit itself has used the first streams of this seed.
    streams = np.random.SeedSequence([seed, 1])
    replicates, notes = over_resamples(replicate, units, count, streams, n_jobs, progress)
    return _with_replicates(result, replicates, units, seed, notes)


def over_resamples(
    replicate: Replicate,
    units: Sampling,
    count: int,
    streams: np.random.SeedSequence,
    n_jobs: int | None,
    progress: bool | None,
) -> tuple[np.ndarray, list[str]]:
    """Return what `replicate` gives on `count` resamples, and a note on any that failed."""
    _check(count, {})
    batches = [min(10, count - first) for first in range(0, count, 10)]
    work = partial(_run_batch, replicate, units)
    outputs = map_seeded(work, batches, streams, n_jobs=n_jobs, progress=progress, label="resampling")
    return _successes([each for output in outputs for each in output])


def _check(resamples: int | None, options: dict[str, Any]) -> None:
    if "m" in options:
        raise TypeError(
            f"With cov_type='bootstrap' each resample is imputed {IMPUTATIONS_EACH} times, which is the most "
            "efficient number, so there is no option 'm'. Set resamples= instead."
        )
    if resamples is None:
        return
    if not isinstance(resamples, Integral):
        raise TypeError(f"resamples must be a whole number, not {resamples!r}.")
    if resamples < FEWEST_RESAMPLES:
        raise DataError(
            f"resamples must be at least {FEWEST_RESAMPLES}, not {resamples}. A few hundred are usual."
        )
    if resamples > MOST_RESAMPLES:
        raise SizeLimitError(f"resamples is {resamples:,}; the limit is {MOST_RESAMPLES:,}.")


def _run_batch(
    replicate: Replicate, units: Sampling, count: int, rng: np.random.Generator
) -> list[np.ndarray | str]:
    """Return the estimates from each of `count` resamples, or the reason why there are none."""
    outputs: list[np.ndarray | str] = []
    for _ in range(count):
        try:
            # The fit to the whole data has given whatever warning applies.
            with silenced(), np.errstate(all="ignore"):
                params = replicate(*units.resample(rng), rng)
            outputs.append(params if np.isfinite(params).all() else "An estimate was not finite.")
        except (SmmissingError, np.linalg.LinAlgError) as error:
            outputs.append(str(error))
    return outputs


def _refit(
    method: Method,
    analysis: Analysis,
    options: dict[str, Any],
    names: list[str],
    is_imputed: bool,
    rows: np.ndarray,
    sampling: Sampling,
    rng: np.random.Generator,
) -> np.ndarray:
    seeded = {"rng": rng} if "rng" in method.allowed({}) else {}
    result = method.fit(analysis.resample(rows, sampling), **options, **seeded)
    if list(result.estimates.names) != names:
        raise IdentificationError("A resample lacked a level, and so had other coefficients.")
    return (
        result.rubin.params if is_imputed and isinstance(result, PooledResults) else result.estimates.params
    )


def _successes(outputs: list[np.ndarray | str]) -> tuple[np.ndarray, list[str]]:
    reasons = [output for output in outputs if isinstance(output, str)]
    failed = f"{len(reasons)} of {len(outputs)} bootstrap resamples could not be fitted"
    if len(reasons) > MOST_FAILED * len(outputs):
        raise IdentificationError(
            f"{failed}; the limit is {MOST_FAILED:.0%}, past which the rest would misstate the errors. "
            f"Merge rare levels, or use the default cov_type. The first failure: {reasons[0]}"
        )
    notes = [f"{failed} and were left out. The first failure: {reason}" for reason in reasons[:1]]
    return np.array([output for output in outputs if not isinstance(output, str)]), notes


def _with_replicates(
    result: Results, replicates: np.ndarray, units: Sampling, seed: int, notes: list[str]
) -> Results:
    names, given = list(result.estimates.names), result.description
    statistics = {**given.statistics, "Resamples": len(replicates)}
    kind = (
        "survey bootstrap"
        if units.has_own_variance
        else "bootstrap"
        if given.clusters is None
        else "cluster bootstrap"
    )
    # Resampling k units understates a variance by (k - 1) / k, which matters when clusters are few.
    inflation = 1.0 if units.has_own_variance else units.n_units / max(units.n_units - 1, 1)
    df = units.df(units.size - len(names))
    if replicates.ndim == 2:
        cov = np.atleast_2d(np.cov(replicates, rowvar=False)) * inflation
        estimates = Estimates(names, result.estimates.params, cov, max(min(df, len(replicates) - 1), 1))
        changed = copy.copy(result)
        index = pd.RangeIndex(len(replicates), name="resample")
    else:
        rule = _Capped(replicates, max(df, 1))
        estimates = Estimates(names, rule.mean, rule.total * inflation, rule)
        changed = Results(estimates, given, **result.parts)
        changed.imputations, changed.completions = result.imputations, result.completions
        statistics = {"Resamples": len(replicates), "Imputations of each": IMPUTATIONS_EACH}
        index = pd.MultiIndex.from_product(map(range, replicates.shape[:2]), names=["resample", "imputation"])
    changed.estimates, changed.replicates = (
        estimates,
        pd.DataFrame(replicates.reshape(len(index), -1), index, names),
    )
    changed.description = replace(
        given, cov_type=kind, seed=seed, statistics=statistics, notes=[*given.notes, *notes]
    )
    return changed


@dataclass(frozen=True, eq=False)
class _Capped(BootstrapImputed):
    """More resamples cannot give more degrees of freedom than the data have."""

    df_complete: float

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        return np.minimum(super().each(contrasts), self.df_complete)
