"""The likelihood of a right-censored time whose logarithm has a location and a scale."""

from __future__ import annotations

import numpy as np

from smmissing.distributions.intervals import IntervalCensored
from smmissing.numerics.intervals import IntervalTerms, StandardErrors
from smmissing.numerics.survival.risk_sets import CENSORED, EVENT


class LogTimes(IntervalCensored):
    """An event is an exact log time, and a censored row an open interval. The density is that of the time.

    Attributes
    ----------
    codes : ndarray of shape (2, rows)
        Each row's `y` if it is an event, and if it is censored; NaN where its status rules that out.
    """

    def __init__(
        self, log_time: np.ndarray, status: np.ndarray, errors: StandardErrors, name: str, is_centred: bool
    ) -> None:
        low = np.where([status != CENSORED, status != EVENT], log_time, np.nan)
        super().__init__(low.ravel(), (low + np.array([[0], [np.inf]])).ravel(), errors, centred=is_centred)
        self.codes, self.name, self.has_scale = (
            self.pairs.observed.reshape(2, -1),
            name,
            name != "exponential",
        )
        self.unit = self.unit if self.has_scale else 1.0

    def fixed(self) -> tuple[list[int], list[int]]:
        return [], [] if self.has_scale else [0]

    def _terms(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> tuple[IntervalTerms, np.ndarray]:
        """No interval has an upper end, which spares most of the work."""
        low, high = self.ends(y)
        is_exact, none = low == high, np.zeros(len(y))
        error = ((low - self.centre) / self.unit - eta[0]) * np.exp(-shape[0])
        (height, slope, bend), tail = self.errors.log_density(error), self.errors.log_tail(error, -1.0)
        with np.errstate(invalid="ignore", over="ignore"):
            hazard = np.exp(height - tail)
            curvature = np.where(is_exact, -bend, hazard * (hazard + slope))
        total = np.where(is_exact, height - low - (shape[0] + np.log(self.unit)), tail)
        return IntervalTerms(
            error, none, total, np.where(is_exact, slope, -hazard), none, curvature, none, none
        ), is_exact
