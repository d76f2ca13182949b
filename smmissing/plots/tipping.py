"""Tipping-point curves and contours."""

from __future__ import annotations

from collections.abc import Mapping
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from smmissing.plots.canvas import COLOURS, canvas, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ESTIMATE, _SIGNIFICANCE, _SIGN = COLOURS[0], COLOURS[1], COLOURS[6]


def plot_curve(
    table: pd.DataFrame,
    labels: Mapping[str, str],
    term: str,
    null: float,
    alpha: float,
    tips: pd.Series,
    ax: Axes | None,
) -> Figure:
    """Draw the estimate and its interval over one parameter, and mark the tipping values."""
    figure, ax = canvas(ax)
    ((name, label),) = labels.items()
    at, level = table[name], f"{100 * (1 - alpha):g}% interval"
    ax.plot(at, table["estimate"], color=_ESTIMATE, label="estimate")
    ax.fill_between(at, table["conf_low"], table["conf_high"], color=_ESTIMATE, alpha=0.18, lw=0, label=level)
    ax.axhline(null, color="0.4", linewidth=0.8)
    if at.min() <= 0 <= at.max():
        start = np.interp(0, at, table["estimate"])
        ax.plot(0, start, "o", color=_ESTIMATE, clip_on=False, zorder=3, label="no departure")
    for kind, colour, style in (("significance", _SIGNIFICANCE, "--"), ("sign", _SIGN, ":")):
        if not np.isnan(tips[kind]):
            ax.axvline(tips[kind], color=colour, linestyle=style, label=f"{kind} changes at {tips[kind]:.3g}")
    ax.set(xlabel=fill(plain(label), 75), ylabel=fill(plain(term), 45))
    ax.margins(x=0)
    ax.legend(framealpha=0.85, edgecolor="none", fontsize="small")
    return figure


def plot_contours(
    table: pd.DataFrame, labels: Mapping[str, str], term: str, null: float, alpha: float, ax: Axes | None
) -> Figure:
    """Draw the estimate over two parameters, and shade where its interval includes the null value."""
    from matplotlib.colors import to_rgba
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    figure, ax = canvas(ax, 6.4, 5.6)
    x, y = (table[name].unique() for name in labels)
    estimate, low, high = (
        table[column].to_numpy().reshape(len(x), len(y)).T for column in ("estimate", "conf_low", "conf_high")
    )
    # This is -1 and 1 where a limit meets the null value, and smooth, so that a narrow band is not missed.
    distance = (estimate - null) / np.where(estimate > null, estimate - low, high - estimate)
    shade = to_rgba(_SIGNIFICANCE, 0.2)
    ax.contourf(x, y, distance, [-1, 1], colors=[shade])
    levels = [level for level in MaxNLocator(8).tick_values(estimate.min(), estimate.max()) if level != null]
    lines = ax.contour(x, y, estimate, levels, colors=_ESTIMATE, linewidths=0.7, linestyles="solid")
    ax.clabel(lines, fontsize="small")
    for marks, colour, style in (((-1, 1), _SIGNIFICANCE, "--"), ((0,), _SIGN, ":")):
        if inside := [level for level in marks if distance.min() < level < distance.max()]:
            ax.contour(x, y, distance, inside, colors=colour, linestyles=style, linewidths=1.6)
    handles = [
        Line2D([], [], color=_ESTIMATE, linewidth=0.7, label=f"estimate of {plain(term)}"),
        Patch(facecolor=shade, edgecolor=_SIGNIFICANCE, linestyle="--", label=f"p > {alpha:g}"),
        Line2D(
            [], [], color=_SIGN, linestyle=":", label="sign changes" if null == 0 else f"estimate is {null:g}"
        ),
        *ax.plot(0, 0, "o", color=_ESTIMATE, clip_on=False, label="no departure"),
    ]
    across, up = (fill(plain(label), 60) for label in labels.values())
    ax.set(xlabel=across, ylabel=up)
    ax.legend(
        handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize="small"
    )
    return figure
