"""Hiding observed values in the pattern of the missing ones, to see whether a fit recovers its estimates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.spatial import KDTree

from smmissing.errors import DataError, IdentificationError, SizeLimitError, SmmissingError
from smmissing.methods.options import FrequentistOptions
from smmissing.models.base import AnalysisModel
from smmissing.parallel import Seed, map_seeded, resolve_seed
from smmissing.reporting.compare import compare
from smmissing.results.base import Results
from smmissing.results.check import Check
from smmissing.storage.models import StoredModel, columns_read, with_names

FEWEST_REPEATS, MOST_REPEATS = 5, 1000
_DONORS, _MOST_LEVELS, _IMPUTATIONS = 20, 30, 5
#: The largest share of a column's observed values that is hidden.
_MOST_HIDDEN = 0.5


def _predictors(frame: pd.DataFrame) -> np.ndarray:
    """Return an intercept, indicators of categories, and normal scores of numbers with their squares."""
    parts = [np.ones((len(frame), 1))]
    for _, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            scores = special.ndtri(column.rank().to_numpy(float) / (len(frame) + 1))
            parts.append(np.column_stack([scores, scores**2]))
        elif column.nunique() <= _MOST_LEVELS:
            parts.append(pd.get_dummies(column).to_numpy(float))
    return np.hstack(parts)


@dataclass(frozen=True, eq=False)
class Amputation:
    """Gives each row, besides its own gaps, those of a row with similar chances of missing values.

    The chances are predicted from the complete columns alone, so the new gaps are missing at random.

    Attributes
    ----------
    lacks : DataFrame
        Marks the gaps in the incomplete columns.
    donors : ndarray
        For each row, the rows whose gaps it may take.
    rate : float
        The chance that it does.
    """

    lacks: pd.DataFrame
    donors: np.ndarray
    rate: float

    @classmethod
    def of(cls, frame: pd.DataFrame, rng: np.random.Generator) -> Amputation:
        lacks = frame.isna() | frame.isin([""])
        used = np.flatnonzero(~lacks.all(axis=1))
        is_complete = ~lacks.iloc[used].any()
        if is_complete.all():
            raise DataError("No value that this fit reads is missing, so there is nothing to check.")
        lacks, X = lacks.loc[:, ~is_complete], _predictors(frame.iloc[used].loc[:, is_complete])
        gaps = lacks.to_numpy()[used]
        chances = X @ np.linalg.lstsq(X, gaps - gaps.mean(axis=0), rcond=None)[0]
        # Three principal components keep the search quick, and the jitter breaks ties.
        chances = chances @ np.linalg.svd(chances, full_matrices=False)[2][:3].T
        chances += rng.normal(0, 1e-6, chances.shape)
        count = min(_DONORS, len(used) - 1)
        donors = np.repeat(np.arange(len(frame))[:, None], count, axis=1)
        donors[used] = used[KDTree(chances).query(chances, count + 1)[1][:, 1:]]
        return cls(lacks, donors, min(1.0, _MOST_HIDDEN / gaps.mean(axis=0).max()))

    def apply(self, frame: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        rows, hidden = np.arange(len(frame)), frame.copy()
        donor = self.donors[rows, rng.integers(self.donors.shape[1], size=len(frame))]
        donor = np.where(rng.random(len(frame)) < self.rate, donor, rows)
        for label, lacks in self.lacks.items():
            hidden[label] = frame[label].mask(lacks.to_numpy()[donor])
        return hidden

    @property
    def chances(self) -> np.ndarray:
        """The chance of being hidden, for each observed value of the incomplete columns."""
        gaps = self.lacks.to_numpy()
        return np.concatenate([self.rate * own[self.donors[~own]].mean(axis=1) for own in gaps.T])


def _refit(
    stored: StoredModel,
    amputation: Amputation,
    method: str,
    options: Mapping[str, Any],
    _: int,
    rng: np.random.Generator,
) -> pd.Series | str:
    """Return the estimates after one amputation, or the reason why there are none."""
    try:
        model = replace(stored, data=amputation.apply(stored.data, rng)).build()
        quick = {"rng": rng, "m": _IMPUTATIONS, "progress": False}
        own = {name: value for name, value in quick.items() if name in model.method(method).allowed(options)}
        return with_names(stored.names, partial(model.run, method, {**options, **own})).params
    except SmmissingError as error:
        return str(error)


def check(result: Results, repeats: int, rng: Seed, n_jobs: int | None, progress: bool | None) -> Check:
    """Do the work of `Results.check`."""
    model, request = getattr(result, "model", None), result.request
    if not isinstance(model, AnalysisModel) or request is None:
        raise TypeError("check() repeats a fit, so it needs the result of a model's fit to incomplete data.")
    if request.options.get("delta") is not None or request.options.get("selection"):
        raise TypeError("check() hides values at random, so it cannot test a fit with delta or selection.")
    if repeats < FEWEST_REPEATS:
        raise ValueError(f"repeats must be at least {FEWEST_REPEATS}, not {repeats}.")
    if repeats > MOST_REPEATS:
        raise SizeLimitError(f"repeats is {repeats:,}; the limit is {MOST_REPEATS:,}.")
    (seeds, seed), stored = resolve_seed(rng), StoredModel.of(model, columns_read(model, result))
    amputation = Amputation.of(stored.data, np.random.default_rng(seeds.spawn(1)[0]))
    options = {k: v for k, v in request.options.items() if k not in FrequentistOptions.__annotations__}
    work = partial(_refit, stored, amputation, request.method, options)
    outputs = map_seeded(work, range(repeats), seeds, n_jobs=n_jobs, progress=progress, label="checking")
    refits = [
        each for each in outputs if not isinstance(each, str) and each.index.equals(result.params.index)
    ]
    if len(refits) < 0.75 * repeats:
        reason = next((each for each in outputs if isinstance(each, str)), "A level was lost.")
        raise IdentificationError(
            f"With more values hidden, {repeats - len(refits)} of {repeats} fits failed, so these data are "
            f"too few to check. The first failure: {reason}"
        )
    moves, chances = pd.DataFrame(refits) - result.params, amputation.chances
    # A value that moves the estimate by d, and is hidden with chance p, adds p (1 - p) d^2 to the variance
    # over amputations, and p^2 d^2 to the sampling variance of their mean, however many there are.
    lasting = (chances**2).sum() / (chances * (1 - chances)).sum()
    noise = np.sqrt(moves.var() * (lasting + 1 / len(moves)) + getattr(result, "mcse", 0.0) ** 2)
    methods = [name for name in ("cc", "ipw", "dr", "mi") if name in model.methods and name != result.method]
    seeded: dict[str, Any] = {"rng": seed} if "mi" in methods else {}
    others = with_names(stored.names, partial(compare, model, methods, **seeded)) if methods else None
    return Check(
        result,
        moves.reset_index(drop=True),
        noise,
        float(chances.mean()),
        pd.DataFrame() if others is None else others.params,
        seed,
    )
