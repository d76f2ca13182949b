"""Bounds on means, with their Imbens-Manski intervals."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from smmissing.results import layout
from smmissing.results.hypotheses import critical_value
from smmissing.results.records import Description, Table

if TYPE_CHECKING:
    from smmissing.results.summary import Summary


def imbens_manski(width: np.ndarray, alpha: float) -> np.ndarray:
    """The c with Phi(c + width) - Phi(-c) = 1 - alpha, for bounds `width` standard errors apart."""
    from scipy.optimize import brentq

    two_sided = critical_value(alpha, np.array([np.inf]))[0]

    def excess(c: float, apart: float) -> float:
        return special.ndtr(-c - apart) + special.ndtr(-c) - alpha

    return np.array([brentq(excess, -special.ndtri(alpha) - 1, two_sided + 1, (apart,)) for apart in width])


class IdentifiedRanges(ABC):
    """Lower and upper bounds on some quantities.

    Attributes
    ----------
    lower, upper : Series
        The bounds.
    mar : Series
        The value if outcomes are missing at random within each group: the observed mean.
    response_rate : Series
        The share of each group whose outcome is observed.

    Examples
    --------
    >>> import smmissing as smm
    >>> trial = smm.datasets.load("btheb").query("month == 8")
    >>> smm.bounds("bdi ~ 1", trial, limits=(0, 63)).conf_int().round(1).to_numpy().tolist()
    [[4.4, 40.5]]
    """

    def __init__(self, frame: pd.DataFrame, response_rate: pd.Series, description: Description) -> None:
        self._frame, self.response_rate, self.description = frame, response_rate, description
        self.lower, self.upper, self.mar = (frame[name].copy() for name in ("lower", "upper", "mar"))
        self.nobs, self.nobs_complete = description.nobs, description.nobs_complete

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals that cover the true value with probability 1 - `alpha`, wherever it lies in its range.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        frame = self._frame
        error = frame[["lower_se", "upper_se"]].max(axis=1)
        critical = imbens_manski(((frame.upper - frame.lower) / error).fillna(0).to_numpy(), alpha)
        if self.description.clusters:
            critical = -special.stdtrit(self.description.clusters - 1, special.ndtr(-critical))
        low, high = frame.lower - critical * frame.lower_se, frame.upper + critical * frame.upper_se
        return pd.DataFrame({0: low.clip(lower=frame.least), 1: high.clip(upper=frame.most)})

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns lower, upper, lower_se, upper_se, mar, conf_low and conf_high.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        limits = self.conf_int(alpha)
        return self._frame.drop(columns=["least", "most"]).assign(conf_low=limits[0], conf_high=limits[1])

    @abstractmethod
    def _details(self) -> Table:
        """The table below the bounds."""

    def summary(self, alpha: float = 0.05) -> Summary:
        """The bounds with their intervals, and what they rest on.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        from smmissing.results.summary import Summary

        headings = {
            "lower_se": "std err, lower",
            "upper_se": "std err, upper",
            "mar": "if MAR",
            "conf_low": f"[{100 * (1 - alpha):g}%",
            "conf_high": "interval]",
        }
        tables = [
            layout.head(self.description),
            Table(self.to_frame(alpha).rename(columns=headings)),
            self._details(),
        ]
        notes = [
            *layout.notes(self.description),
            "Intervals are those of Imbens and Manski: they cover the true value, not the whole range. MAR "
            "is missing at random within each group.",
        ]
        return Summary(layout.title(self.description), tables, notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


class BoundsResults(IdentifiedRanges):
    """The range of each mean and difference that the observed data allow.

    Examples
    --------
    >>> import smmissing as smm
    >>> trial = smm.datasets.load("btheb").query("month == 8")
    >>> smm.bounds("I(bdi < 10) ~ 1", trial).implied(points=3)["value"].round(2).tolist()
    [0.24, 0.46, 0.48, 0.72]
    """

    def __init__(
        self, frame: pd.DataFrame, response_rate: pd.Series, binary: bool, description: Description
    ) -> None:
        super().__init__(frame, response_rate, description)
        self._binary = binary

    def implied(self, points: int = 11) -> pd.DataFrame:
        """What each value between the bounds would say about the missing outcomes.

        Parameters
        ----------
        points : int
            Evenly spaced values for each group; the one that missing at random gives is added.

        Returns
        -------
        DataFrame
            With the columns term, value, missing_mean (the mean of the missing outcomes) and mar (true on
            the added row). For a binary outcome, response_if_1 and response_if_0 are the probabilities of
            being observed when the outcome is 1 and when it is 0.
        """
        parts = []
        for term, rate in self.response_rate.items():
            row = self._frame.loc[term]
            unseen = np.append(np.linspace(row.least, row.most, points), row.mar)
            value = pd.Series(rate * row.mar + (1 - rate) * unseen)
            part = pd.DataFrame({"term": term, "value": value, "missing_mean": unseen})
            if self._binary:
                part["response_if_1"] = rate * row.mar / value
                part["response_if_0"] = rate * (1 - row.mar) / (1 - value)
            parts.append(part.assign(mar=part.index == points).sort_values("missing_mean", kind="stable"))
        return pd.concat(parts, ignore_index=True)

    def plot(self, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw each range, its interval and its value under missing at random, and return the figure.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.bounds import plot_ranges

        return plot_ranges(self.to_frame(alpha), len(self.response_rate), self._axis_label, alpha, ax)

    def plot_implied(self, *, ax: Any = None) -> Any:
        """Draw `implied` across each group's range, and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.bounds import plot_implied

        return plot_implied(self.implied(101), self._axis_label, ax)

    @property
    def _axis_label(self) -> str:
        outcome, event = self.description.outcome, self.description.event
        return f"Proportion with {outcome} = {event or 1}" if self._binary else f"Mean of {outcome}"

    def _details(self) -> Table:
        headings = {
            "missing_mean": "mean of the missing",
            "response_if_1": "P(observed if 1)",
            "response_if_0": "P(observed if 0)",
        }
        implied = self.implied(2)
        implied.insert(1, "at", ["lower bound", "if MAR", "upper bound"] * len(self.response_rate))
        implied = implied.drop(columns="mar").set_index("term").rename_axis(None)
        return Table(implied.rename(columns=headings), "What each value implies")


class TrimmingBounds(IdentifiedRanges):
    """Lee's bounds on a treatment effect. `mar` is the difference between the responders' means."""

    @property
    def trimmed(self) -> float:
        """The share of responders that is trimmed from the arm that has more, over all categories."""
        return float(1 - self.response_rate.min() / self.response_rate.max())

    def _details(self) -> Table:
        rates = self.response_rate
        shares = {"response rate": rates, "share trimmed": self.trimmed * (rates == rates.max())}
        return Table(pd.DataFrame(shares), "Arms")
