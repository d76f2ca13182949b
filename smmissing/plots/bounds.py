"""Plots of no-assumption bounds."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from smmissing.plots.canvas import COLOURS, canvas, plain


def plot_ranges(frame: pd.DataFrame, n_means: int, label: str, alpha: float, ax: Any = None) -> Any:
    """One line for each row of `frame`; those after the first `n_means` are differences."""
    figure, ax = canvas(ax, 7, 1.4 + 0.45 * len(frame))
    y = np.arange(len(frame))
    ax.hlines(y, frame["conf_low"], frame["conf_high"], color="0.2", label=f"{100 * (1 - alpha):g}% interval")
    ax.hlines(y, frame["lower"], frame["upper"], color=COLOURS[0], linewidth=9, label="Bounds")
    ax.plot(frame["mar"], y, "o", color="white", markeredgecolor="black", label="If missing at random")
    if len(frame) > n_means:
        ax.vlines(0, n_means - 0.5, len(frame) - 0.4, color="0.5", linestyle=":")
    ax.set_yticks(y, [plain(name) for name in frame.index])
    ax.set(ylim=(len(frame) - 0.4, -0.6), xlabel=plain(label))
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    return figure


def plot_implied(implied: pd.DataFrame, label: str, ax: Any = None) -> Any:
    """Response probabilities, or else the mean of the missing outcomes, against the true mean."""
    figure, ax = canvas(ax, 7, 4.2)
    binary = "response_if_1" in implied
    curves = {"response_if_1": ("-", "outcome 1"), "response_if_0": ("--", "outcome 0")}
    curves = curves if binary else {"missing_mean": ("-", "missing outcomes")}
    for colour, (term, rows) in zip(cycle(COLOURS), implied.groupby("term", sort=False)):
        group = "" if term == "mean" else f"{str(term)[len('mean[') : -1]}: "
        for column, (style, name) in curves.items():
            ax.plot(rows["value"], rows[column], style, color=colour, label=plain(group + name))
    mar = implied[implied["mar"]]
    ax.plot(
        mar["value"], mar[next(iter(curves))], "o", color="white", mec="black", label="If missing at random"
    )
    ax.set(
        xlabel=plain(label),
        ylabel="Probability of being observed" if binary else "Mean of the missing outcomes",
    )
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
