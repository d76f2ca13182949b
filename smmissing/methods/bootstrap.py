"""``cov_type="bootstrap"``, around any frequentist method."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from smmissing.analysis.regression import Problem
from smmissing.errors import DataError, IdentificationError, SizeLimitError, SmmissingError, SmmissingWarning
from smmissing.imputation.pooling import Analysis
from smmissing.imputation.shifts import Departure
from smmissing.joint.sampling.impute import advance
from smmissing.joint.sampling.parameters import Tuning
from smmissing.joint.sampling.sampler import State
from smmissing.numerics.pooling import BootstrapImputed
from smmissing.parallel import map_seeded, resolve_seed
from smmissing.results.base import Results
from smmissing.results.records import Estimates

RESAMPLES, RESAMPLES_IMPUTED, IMPUTATIONS_EACH = 500, 200, 2
FEWEST_RESAMPLES, MOST_RESAMPLES = 10, 100_000
#: When more resamples than this fail, the rest do not show how the estimate varies.
MOST_FAILED = 0.1
Resample = Callable[[Any, np.ndarray, np.ndarray | None], Any]
Replicate = Callable[[np.ndarray, np.ndarray | None, np.random.Generator], np.ndarray]


@dataclass(frozen=True, eq=False)
class Units:
    """What is drawn with replacement: rows, or else whole clusters."""

    nobs: int
    groups: np.ndarray | None

    def __len__(self) -> int:
        return self.nobs if self.groups is None else len(np.unique(self.groups))

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the rows of a resample, and their cluster codes. A cluster drawn twice counts as two."""
        if self.groups is None:
            return np.sort(rng.integers(self.nobs, size=self.nobs)), None
        order, sizes = np.argsort(self.groups, kind="stable"), np.unique(self.groups, return_counts=True)[1]
        chosen = np.sort(rng.integers(len(sizes), size=len(sizes)))
        groups = np.repeat(np.arange(len(sizes)), sizes[chosen])
        moves = np.cumsum(sizes)[chosen] - np.cumsum(sizes[chosen])
        return order[np.arange(len(groups)) + moves[groups]], groups


def resample_problem(problem: Problem, rows: np.ndarray, groups: np.ndarray | None) -> Problem:
    """Return the problem on a resample."""
    taken = problem.take(rows)
    taken.source.namespace = problem.source.namespace.frozen()
    return replace(taken, groups=groups)


def bootstrap(
    fit: Callable[..., Any],
    takes: Sequence[str],
    data: Any,
    *,
    resample: Resample = resample_problem,
    resamples: int | None = None,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Return ``fit(data, **options)``, with the covariance of its estimates over resamples.

    Under multiple imputation each resample is imputed anew, and the estimates are the mean over all of those.

    Parameters
    ----------
    takes : sequence of str
        The options that `fit` has.
    data : object
        Has ``nobs`` and ``groups``.
    resample : callable
        Takes `data`, the rows of a resample and their cluster codes, and returns data for `fit`.
    """
    _check(resamples, options)
    seed = resolve_seed(rng)[1]
    whole = {"rng": seed, "n_jobs": n_jobs, "progress": progress, "m": 20}
    result = fit(data, **{name: value for name, value in whole.items() if name in takes}, **options)
    analysis = getattr(result, "analysis", None)
    is_imputed = isinstance(analysis, Analysis) and analysis.run is not None
    replicate: Replicate
    if isinstance(analysis, Analysis) and is_imputed and hasattr(analysis.analyse, "take"):
        units = Units(len(analysis.plan.source), data.groups if analysis.layout.unit is None else None)
        replicate = partial(_impute_resample, analysis, result.departure)
    else:
        units = Units(data.nobs, data.groups)
        cheapest = {"m": IMPUTATIONS_EACH, "progress": False}
        options = {**options, **{name: value for name, value in cheapest.items() if name in takes}}
        names = list(result.estimates.names)
        replicate = partial(_refit, fit, "rng" in takes, resample, data, options, names, is_imputed)

    count = resamples or (RESAMPLES_IMPUTED if is_imputed else RESAMPLES)
    # The fit itself has used the first streams of this seed.
    streams = np.random.SeedSequence([seed, 1])
    batches = [min(10, count - first) for first in range(0, count, 10)]
    work = partial(_run_batch, replicate, units)
    outputs = map_seeded(work, batches, streams, n_jobs=n_jobs, progress=progress, label="resampling")
    replicates, notes = _successes([each for output in outputs for each in output])
    return _with_replicates(result, replicates, units, seed, notes)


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
    replicate: Replicate, units: Units, count: int, rng: np.random.Generator
) -> list[np.ndarray | str]:
    """Return the estimates from each of `count` resamples, or the reason why there are none."""
    outputs: list[np.ndarray | str] = []
    for _ in range(count):
        try:
            # The fit to the whole data has given whatever warning applies.
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore", SmmissingWarning)
                params = replicate(*units.draw(rng), rng)
            outputs.append(params if np.isfinite(params).all() else "An estimate was not finite.")
        except (SmmissingError, np.linalg.LinAlgError) as error:
            outputs.append(str(error))
    return outputs


def _refit(
    fit: Callable[..., Any],
    is_random: bool,
    resample: Resample,
    data: Any,
    options: dict[str, Any],
    names: list[str],
    is_imputed: bool,
    rows: np.ndarray,
    groups: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    result = fit(resample(data, rows, groups), **options, **({"rng": rng} if is_random else {}))
    if list(result.estimates.names) != names:
        raise IdentificationError("A resample lacked a level, and so had other coefficients.")
    return result.rubin.params if is_imputed else result.estimates.params


def _impute_resample(
    analysis: Analysis,
    departure: Departure,
    rows: np.ndarray,
    groups: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Impute a resample under the laws chosen for the whole data, starting from one of its imputations."""
    run = analysis.run
    assert run is not None
    origin = int(rng.integers(len(run.draws)))
    source, start = run.chain_of(origin), run.draws[origin].state
    chain = replace(source.take(rows), groups=None if source.groups is None else groups)
    filled = source.fill(start.cells, rows)
    cells = {f.target: filled[f.target][f.missing_rows] for f in chain.factors if f.target in filled}
    state = State(start.params, [Tuning() for _ in start.params], cells, is_settled=False)
    draws = advance(run.spacing, run.spacing, IMPUTATIONS_EACH, None, (chain, state), rng)[1]
    whole: Any = analysis.analyse
    analyse, departure = whole.take(rows, groups), departure.take(rows)
    seed = int(rng.integers(2**53))
    values = (departure.apply(chain, draw, seed, number) for number, draw in enumerate(draws))
    return np.array([analyse(each, analysis.unshifted[0])[0] for each in values])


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


def _with_replicates(result: Any, replicates: np.ndarray, units: Units, seed: int, notes: list[str]) -> Any:
    names, given = list(result.estimates.names), result.description
    statistics = {**given.statistics, "Resamples": len(replicates)}
    kind = "bootstrap" if given.clusters is None else "cluster bootstrap"
    # Resampling k units understates a variance by (k - 1) / k, which matters when clusters are few.
    inflation = len(units) / max(len(units) - 1, 1)
    df = len(units) - (len(names) if units.groups is None else 1)
    if replicates.ndim == 2:
        cov = np.atleast_2d(np.cov(replicates, rowvar=False)) * inflation
        estimates = Estimates(names, result.estimates.params, cov, max(min(df, len(replicates) - 1), 1))
        changed = copy.copy(result)
        index = pd.RangeIndex(len(replicates), name="resample")
    else:
        rule = _Capped(replicates, max(df, 1))
        estimates = Estimates(names, rule.mean, rule.total * inflation, rule)
        changed = Results(
            estimates, given, model=result.model, terms=result.terms, predictor=result.predictor
        )
        changed.imputations, changed.analysis = result.imputations, result.analysis
        changed.analyses, changed.departure = result.analyses, result.departure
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
