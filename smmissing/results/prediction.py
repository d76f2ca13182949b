"""Predicted means with their standard errors and intervals."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from smmissing.numerics.families import Family
from smmissing.numerics.links import Link
from smmissing.results.hypotheses import critical_value
from smmissing.results.records import Estimates, Extra


class LinearInputs(NamedTuple):
    """Rows to predict for. `link` is None for predictions on its own scale.

    Where `eta` is only linearised in the parameters, `exact` gives the predictions at some positions for many
    draws of them.
    """

    index: pd.Index  # type: ignore[assignment]
    exog: np.ndarray
    eta: np.ndarray
    link: Link | None
    exact: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


class Prediction:
    """Predictions for some rows; NaN where an input is missing.

    Intervals are built on the link scale and mapped back, so they stay in the mean's range.

    Attributes
    ----------
    predicted, se, df : Series
        The prediction, its delta-method standard error and its degrees of freedom.
        ``predicted_mean`` and ``se_mean`` are the same, under statsmodels' other names.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("cc")
    >>> result.get_prediction({"Wind": [10], "Temp": [80]}).conf_int().round(1).to_numpy().tolist()
    [[41.6, 49.6]]
    """

    def __init__(self, estimates: Estimates, inputs: LinearInputs) -> None:
        index, exog, eta, link, _ = inputs
        self._index, self._link = index, link
        self._known = ~np.isnan(eta)
        exog = exog if self._known.all() else exog[self._known]
        self._eta = eta[self._known]
        self._error = np.sqrt(estimates.variances(exog))
        self._df = estimates.df_rule.each(exog)
        slope = 1.0 if link is None else np.abs(link.derivative(self._eta))
        self.predicted = self.predicted_mean = self._by_row(self._mean(self._eta))
        self.se = self.se_mean = self._by_row(slope * self._error)
        self.df = self._by_row(self._df)

    def _mean(self, eta: np.ndarray) -> np.ndarray:
        return eta if self._link is None else self._link.mean(eta)

    def _by_row(self, values: np.ndarray) -> pd.Series:
        full = np.full(len(self._index), np.nan)
        full[self._known] = values
        return pd.Series(full, index=self._index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The lower (column 0) and upper (column 1) confidence limits of each mean.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        half = critical_value(alpha, self._df) * self._error
        with np.errstate(all="ignore"):
            centre, first, second = (self._mean(self._eta + shift) for shift in (0.0, -half, half))
        rising = self._link is None or self._link.derivative(self._eta) >= 0
        lower, upper = np.where(rising, first, second), np.where(rising, second, first)
        # An inverse link has a pole at zero: an interval that crosses it is unbounded on that side.
        lower = np.where(lower <= centre, lower, np.where(centre > 0, 0.0, -np.inf))
        upper = np.where(upper >= centre, upper, np.inf)
        limits = [self._by_row(limit).to_numpy() for limit in (lower, upper)]
        return pd.DataFrame(dict(enumerate(limits)), index=self._index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """A frame with the columns mean, mean_se, mean_ci_lower and mean_ci_upper.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        frame = self.conf_int(alpha).set_axis(["mean_ci_lower", "mean_ci_upper"], axis=1)
        frame.insert(0, "mean", self.predicted.to_numpy())
        frame.insert(1, "mean_se", self.se.to_numpy())
        return frame


class Predictor(ABC):
    """Turns rows of data into predictions. By default these are a `family`'s mean at a linear predictor."""

    family: Family | None = None

    @abstractmethod
    def linear(self, data: Any) -> tuple[pd.Index, np.ndarray, np.ndarray | float]:
        """Return the index, design and offset of `data`, or of the model's own rows when it is None.

        The design has NaN in rows where an input is missing. A subclass may take further keywords.
        """

    def given(self, extras: Sequence[Mapping[str, Extra]]) -> Predictor:
        """Return the predictor for a fit with these further estimates."""
        return self

    def inputs(self, params: np.ndarray, data: Any, which: str, **given: Any) -> LinearInputs:
        self.require_which(which)
        index, exog, offset = self.linear(data, **given)
        link = self.family.link if self.family is not None and which == "mean" else None
        return LinearInputs(index, exog, exog @ params + offset, link)

    @staticmethod
    def require_which(which: str) -> None:
        if which not in ("mean", "linear"):
            raise ValueError(f"which must be 'mean' or 'linear'; got {which!r}.")

    def by_row(self, values: pd.Series, which: str) -> pd.Series | pd.DataFrame:
        """Arrange the values of a `Prediction` as `predict` does."""
        return values

    def predict(self, estimates: Estimates, data: Any, which: str, **given: Any) -> pd.Series | pd.DataFrame:
        """Return the predictions alone."""
        index, _, eta, link, _ = self.inputs(estimates.params, data, which, **given)
        if link is not None:
            known = ~np.isnan(eta)
            eta[known] = link.mean(eta[known])
        return pd.Series(eta, index=index)

    def prediction(self, estimates: Estimates, data: Any, which: str, **given: Any) -> Prediction:
        """Return them with standard errors and intervals."""
        return Prediction(estimates, self.inputs(estimates.params, data, which, **given))
