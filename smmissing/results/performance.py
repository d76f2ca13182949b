"""What `Results.performance` found."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.results import layout
from smmissing.results.records import Description, Table

if TYPE_CHECKING:
    from smmissing.results.summary import Summary


class Performance:
    """How well a model predicts.

    Attributes
    ----------
    each : DataFrame
        The measures of the final coefficients in each completed data set.
    apparent, optimism, corrected : Series
        Their mean; how much better a resample's model does on that resample than on the data; and the
        difference, which estimates the performance on new rows. The last two need resamples.
    calibration : DataFrame or None
        The mean prediction and outcome in each tenth of the predictions.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("cc")
    >>> result.performance(resamples=0).to_frame().columns.tolist()
    ['apparent']
    """

    def __init__(
        self,
        each: pd.DataFrame,
        calibration: pd.DataFrame | None,
        description: Description,
        replicates: np.ndarray | None = None,
    ) -> None:
        self.each, self.calibration, self.description = each, calibration, description
        self.apparent, self._replicates = each.mean(), replicates
        gains = np.nan if replicates is None else (replicates[:, 0] - replicates[:, 1]).mean(axis=0)
        self.optimism = pd.Series(gains, each.columns)
        self.corrected = self.apparent - self.optimism

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns apparent, optimism, corrected, conf_low and conf_high; without resamples, the first.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        frame = self.apparent.to_frame("apparent")
        if self._replicates is None:
            return frame
        gains = self._replicates[:, 0] - self._replicates[:, 1]
        high, low = self.apparent.to_numpy() - np.quantile(gains, [alpha / 2, 1 - alpha / 2], axis=0)
        return frame.assign(optimism=self.optimism, corrected=self.corrected, conf_low=low, conf_high=high)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The measures, and how they were found.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        from smmissing.results.summary import Summary

        frame = self.to_frame(alpha).round(6) + 0.0
        notes = ["The apparent performance is that on the data that were fitted, and flatters the model."]
        if len(self.each) > 1:
            notes.append(
                f"It is the mean over {len(self.each)} completed data sets, at the pooled estimates."
            )
        if self._replicates is not None:
            notes.append(
                f"Its optimism is from {len(self._replicates)} bootstrap resamples (seed "
                f"{self.description.seed}), in each of which the missing values were handled anew (Harrell, "
                "Lee and Mark 1996). The interval is the apparent value less percentiles of the optimism."
            )
        notes += ["The measures are for new rows that have every predictor.", *self.description.notes]
        headings = {"conf_low": f"[{alpha / 2:g}", "conf_high": f"{1 - alpha / 2:g}]"}
        title = f"Performance. {layout.title(self.description)}"
        return Summary(title, [Table(frame.rename(columns=headings))], notes)

    def plot(self, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw the mean outcome against the mean prediction in each tenth, and return the figure.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.predictions import plot_calibration

        if self.calibration is None:
            raise TypeError("A calibration plot needs a model that predicts the outcome's mean.")
        is_binary = self.description.family == "binomial"
        return plot_calibration(self.calibration, self.description.outcome or "outcome", is_binary, alpha, ax)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
