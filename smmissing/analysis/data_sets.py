"""The data behind a result, which for supplied imputations are those of a fit to each."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from smmissing.data.expression import Values
from smmissing.results.base import Results
from smmissing.results.combined import CombinedResults

if TYPE_CHECKING:
    from smmissing.analysis.regression import Regression
    from smmissing.models.base import AnalysisModel

#: The methods that fit the complete rows alone.
COMPLETE_ROW_METHODS = ("cc", "ipw", "dr")


def separate_fits(result: Results) -> Sequence[Results]:
    """Return the fit to each supplied data set, or else the result itself. Their rows may differ."""
    return result.fits if isinstance(result, CombinedResults) else [result]


def completed_sets(result: Results, most: int = sys.maxsize) -> Iterator[tuple[Results, Values]]:
    """Yield about `most` data sets, each as its fit and the values in its gaps. No fit is left out."""
    fits = separate_fits(result)
    if isinstance(result, CombinedResults):
        most = min(most, result.m)
    for fit in fits:
        if (completions := fit.completions) is None:
            yield fit, {}
        else:
            for number in range(min(len(completions.analyses), -(-most // len(fits)))):
                yield fit, completions.values(number)


def observed_outcome(result: Results) -> pd.Series:
    """Return the outcome on each row of the data; NaN where it is missing, or was supplied as imputed."""
    first, *others = (_outcome(cast("Regression", fit.analysis)) for fit in separate_fits(result))
    return first.where(np.all([first.notna(), *(first == each for each in others)], axis=0))


def _outcome(analysis: Regression) -> pd.Series:
    if analysis.has_every_row:
        return analysis.source.to_series(analysis.outcome.observed)
    source = analysis.source.like(cast("AnalysisModel", analysis.model).source.frame)
    return source.to_series(analysis.outcome.on(source))


def were_fitted(result: Results) -> np.ndarray:
    """Mark the rows of the data that entered the fit, in any of its data sets."""
    return np.asarray(np.any([_were_fitted(fit) for fit in separate_fits(result)], axis=0))


def _were_fitted(fit: Results) -> np.ndarray:
    analysis, fills_gaps = cast("Regression", fit.analysis), fit.method not in COMPLETE_ROW_METHODS
    if not analysis.has_every_row:
        is_available = _outcome(analysis).notna().to_numpy() & fit.predict().notna().to_numpy()
        return np.asarray(is_available | fills_gaps)
    used = analysis.complete | fills_gaps
    if analysis.subset is not None:
        used &= analysis.subset.observed != 0
    return np.asarray(analysis.source.to_series(used) == 1)
