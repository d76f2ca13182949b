"""The one quantity that a tipping-point analysis follows from fit to fit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from smmissing.errors import DataError, FormulaError
from smmissing.results.base import Results
from smmissing.results.pooled import PooledResults

#: A linear hypothesis, or a function that takes a fit to one row of a tidy frame.
Term = str | np.ndarray | Callable[[Results], Results | pd.DataFrame | pd.Series]


class Reading(NamedTuple):
    """An estimate, with its variance and df. `between` is its variance between any imputations."""

    estimate: float
    variance: float
    df: float
    between: float = 0.0


class Tracked(ABC):
    """A quantity of a fit, and its `null` value. A ratio is read as its logarithm."""

    label: str
    null: float
    is_ratio = False
    #: Its one row of multiples of the coefficients, if it is known to be linear in them.
    contrast: np.ndarray | None = None

    @abstractmethod
    def read(self, result: Results) -> Reading: ...


class _Hypothesis(Tracked):
    contrast: np.ndarray

    def __init__(self, term: str | np.ndarray, baseline: Results, null: float | None) -> None:
        self.contrast, values = baseline._constraints(term)
        if len(values) != 1:
            raise FormulaError(f"{term!r} stands for {len(values)} coefficients. Name one, or one contrast.")
        if null is not None and values[0]:
            raise TypeError(f"{term!r} has its own null value. Give that or null=, not both.")
        self.label, self.null = str(term), float(values[0] if null is None else null)

    def read(self, result: Results) -> Reading:
        estimates, row = result.estimates, self.contrast
        between = (row @ result.rubin.between @ row.T).item() if isinstance(result, PooledResults) else 0.0
        return Reading(
            (row @ estimates.params).item(),
            estimates.variances(row)[0],
            estimates.df_rule.each(row)[0],
            between,
        )


class _FunctionOfFit(Tracked):
    def __init__(
        self,
        function: Callable[[Results], Results | pd.DataFrame | pd.Series],
        baseline: Results,
        null: float | None,
    ) -> None:
        self._function = function
        row = self._row(baseline)
        estimate, low, high = row["estimate"], row["conf_low"], row["conf_high"]
        self.is_ratio = not abs(low + high - 2 * estimate) <= 1e-8 * (high - low)
        if self.is_ratio and not np.isclose(low * high, estimate**2, rtol=1e-8, atol=0):
            raise DataError(
                "The term's interval is symmetric neither about the estimate nor about its logarithm. "
                "Follow a difference or a ratio."
            )
        if self.is_ratio and null is not None and not null > 0:
            raise DataError(f"The term is a ratio, so null must be positive, not {null}.")
        self.label = ", ".join(map(str, row.name if isinstance(row.name, tuple) else [row.name]))
        self.null = 0.0 if null is None else float(np.log(null) if self.is_ratio else null)

    def _row(self, result: Results) -> pd.Series:
        found = self._function(result)
        frame = found.to_frame() if isinstance(found, Results) else found
        if isinstance(frame, pd.DataFrame) and len(frame) != 1:
            raise FormulaError(
                f"The term gives {len(frame)} rows, {list(frame.index[:6])}. Choose one of them with .loc."
            )
        row = frame.iloc[0] if isinstance(frame, pd.DataFrame) else frame
        if not isinstance(row, pd.Series) or {"estimate", "std_error", "conf_low", "conf_high"} - set(
            row.index
        ):
            raise TypeError(
                "A function as the term must return a whole row of results, with its estimate, std_error and "
                "interval, as in lambda fit: fit.contrasts('arm').loc[12]."
            )
        return row

    def read(self, result: Results) -> Reading:
        row = self._row(result)
        estimate, variance = row["estimate"], row["std_error"] ** 2
        if self.is_ratio:
            estimate, variance = np.log(estimate), variance / estimate**2
        # The row need not say how much of its variance is between imputations, but the coefficients bound it.
        share = result.fmi.max() if isinstance(result, PooledResults) else 0.0
        return Reading(estimate, variance, row.get("df", np.inf), share * variance)


def track(term: Term, baseline: Results, null: float | None = None) -> Tracked:
    """Read the argument `term` against the fit that the analysis starts from."""
    return _FunctionOfFit(term, baseline, null) if callable(term) else _Hypothesis(term, baseline, null)
