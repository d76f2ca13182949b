"""Plots of predictions: their calibration, and their course along a variable."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from smmissing.plots.canvas import COLOURS, canvas, plain


def plot_calibration(groups: pd.DataFrame, outcome: str, is_binary: bool, alpha: float, ax: Any) -> Any:
    """One point for each row of `groups`, with its interval, beside the line of equality."""
    figure, ax = canvas(ax, 4.8, 4.8)
    half = -special.ndtri(alpha / 2) * groups.std_error.to_numpy()
    limits = groups.observed.to_numpy() + np.outer([-1, 1], half)
    ax.axline([groups.predicted.mean()] * 2, slope=1, color="0.5", linestyle=":", label="Perfect calibration")
    ax.vlines(groups.predicted, *(limits.clip(0, 1) if is_binary else limits), color=COLOURS[0])
    label = f"Tenths of the predictions, with {100 * (1 - alpha):g}% intervals"
    ax.plot(groups.predicted, groups.observed, "o", color=COLOURS[0], label=label)
    predicted, observed = ("probability of", "proportion with") if is_binary else ("mean of", "mean of")
    span = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.set(xlabel=plain(f"Predicted {predicted} {outcome}"), ylabel=plain(f"Observed {observed} {outcome}"))
    ax.set(xlim=span, ylim=span)
    ax.legend(loc="upper left", frameon=False)
    return figure


def plot_curves(frame: pd.DataFrame, variable: str, label: str, is_numeric: bool, ax: Any) -> Any:
    """A line with its band, or points with their intervals, for each `curve` in `frame`."""
    figure, ax = canvas(ax)
    curves = frame.groupby("curve", sort=False)
    for colour, (number, (name, rows)) in zip(cycle(COLOURS), enumerate(curves)):
        style = {"color": colour, "label": plain(name)}
        if is_numeric:
            x = rows.value.to_numpy(float)
            ax.fill_between(x, rows.conf_low, rows.conf_high, color=colour, alpha=0.2, linewidth=0)
            ax.plot(x, rows.estimate, **style)
        else:
            x = np.arange(len(rows)) + 0.4 * (number - (len(curves) - 1) / 2) / len(curves)
            ax.vlines(x, rows.conf_low, rows.conf_high, color=colour)
            ax.plot(x, rows.estimate, "o", **style)
            ax.set_xticks(range(len(rows)), map(plain, rows.value))
    ax.set(xlabel=plain(variable), ylabel=plain(label))
    if len(curves) > 1:
        ax.legend(frameon=False)
    return figure
