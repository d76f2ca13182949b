"""The forest plot of one model under several methods."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from smmissing.plots.canvas import COLOURS, canvas, plain


def plot_forest(
    estimate: pd.DataFrame, low: pd.DataFrame, high: pd.DataFrame, *, label: str, ratios: bool, ax: Any = None
) -> Any:
    """Draw frames that have a row per term and a column per method; `ratios` go on a log axis."""
    from matplotlib.ticker import LogLocator, NullFormatter

    terms, methods = estimate.shape
    figure, ax = canvas(ax, 7, 1.4 + terms * (0.15 + 0.09 * methods))
    marks = []
    for column, colour, marker in zip(range(methods), cycle(COLOURS), cycle("osD^v"), strict=False):
        height = np.arange(terms) + 0.8 * ((column + 0.5) / methods - 0.5)
        ax.hlines(height, low.iloc[:, column], high.iloc[:, column], color=colour, linewidth=1.4)
        marks += ax.plot(estimate.iloc[:, column], height, marker, color=colour, markersize=4)
    for row in range(0, terms, 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    ax.axvline(float(ratios), color="0.4", linewidth=0.8, linestyle="--")
    if ratios:
        ax.set_xscale("log")
        decades = np.ptp(np.log10(ax.get_xlim()))
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 4 else (1,)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_yticks(range(terms), [plain(term) for term in estimate.index])
    ax.set(ylim=(terms - 0.5, -0.5), xlabel=plain(label))
    ax.tick_params(axis="y", length=0)
    names = [plain(name) for name in estimate.columns]
    ax.legend(marks, names, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=min(methods, 6), frameon=False)
    return figure
