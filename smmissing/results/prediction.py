"""Predicted means with their standard errors and intervals."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from smmissing.results.hypotheses import critical_value
from smmissing.results.records import Estimates


class Prediction:
    """Predictions for some rows; NaN where an input is missing.

    Intervals are built on the link scale and mapped back, so they stay in the mean's range.

    Attributes
    ----------
    predicted, se, df : Series
        The prediction, its delta-method standard error and its degrees of freedom.
        ``predicted_mean`` and ``se_mean`` are the same, under statsmodels' other names.
    """

    def __init__(
        self, estimates: Estimates, index: pd.Index, exog: np.ndarray, eta: np.ndarray, family: Any
    ) -> None:
        """`family` is None for predictions on the link scale."""
        self._index, self._family = index, family
        self._known = ~np.isnan(eta)
        exog = exog if self._known.all() else exog[self._known]
        self._eta = eta[self._known]
        self._error = np.sqrt(estimates.variances(exog))
        self._df = estimates.df_rule.each(exog)
        slope = 1.0 if family is None else np.abs(family.link.derivative(self._eta))
        self.predicted = self.predicted_mean = self._by_row(self._mean(self._eta))
        self.se = self.se_mean = self._by_row(slope * self._error)
        self.df = self._by_row(self._df)

    def _mean(self, eta: np.ndarray) -> np.ndarray:
        return eta if self._family is None else self._family.mean(eta)

    def _by_row(self, values: np.ndarray) -> pd.Series:
        full = np.full(len(self._index), np.nan)
        full[self._known] = values
        return pd.Series(full, index=self._index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The lower (column 0) and upper (column 1) confidence limits of each mean."""
        half = critical_value(alpha, self._df) * self._error
        with np.errstate(all="ignore"):
            centre, first, second = (self._mean(self._eta + shift) for shift in (0.0, -half, half))
        rising = self._family is None or self._family.link.derivative(self._eta) >= 0
        lower, upper = np.where(rising, first, second), np.where(rising, second, first)
        # An inverse link has a pole at zero: an interval that crosses it is unbounded on that side.
        lower = np.where(lower <= centre, lower, np.where(centre > 0, 0.0, -np.inf))
        upper = np.where(upper >= centre, upper, np.inf)
        limits = [self._by_row(limit).to_numpy() for limit in (lower, upper)]
        return pd.DataFrame(dict(enumerate(limits)), index=self._index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """A frame with the columns mean, mean_se, mean_ci_lower and mean_ci_upper."""
        frame = self.conf_int(alpha).set_axis(["mean_ci_lower", "mean_ci_upper"], axis=1)
        frame.insert(0, "mean", self.predicted.to_numpy())
        frame.insert(1, "mean_se", self.se.to_numpy())
        return frame
