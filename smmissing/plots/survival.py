"""Survival curves with numbers at risk, and coefficients over time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import cycle
from textwrap import fill, shorten
from typing import Any

import numpy as np
import pandas as pd

from smmissing.plots.canvas import COLOURS, canvas, plain

_LINE = 13  # The height of a line of the table, in points.
_STYLES = ("-", "--", ":", "-.")


def plot_curves(
    curves: Mapping[str, pd.DataFrame],
    at_risk: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    labels: tuple[str, str],
    is_step: bool,
    ax: Any,
) -> Any:
    """Draw each curve, indexed by time, with its pointwise intervals. `labels` are those of the two axes."""
    from matplotlib.ticker import MaxNLocator

    end = max(curve.index.max() for curve in curves.values())
    ticks = np.array(
        [tick for tick in MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(0, end) if 0 <= tick <= end]
    )
    counts = at_risk(ticks)
    figure, ax = canvas(ax, 6.4, 4.2 + _LINE / 72 * (len(counts) + 1))
    colours = dict(zip(curves, cycle(COLOURS)))
    for number, (name, curve) in enumerate(curves.items()):
        style = _STYLES[number // len(COLOURS) % len(_STYLES)]
        drawn = "steps-post" if is_step else "default"
        ax.plot(curve["estimate"], color=colours[name], linestyle=style, drawstyle=drawn, label=plain(name))
        limits = curve.index, curve["conf_low"], curve["conf_high"]
        ax.fill_between(*limits, step="post" if is_step else None, color=colours[name], alpha=0.15, lw=0)
    ax.set(xlabel=plain(labels[0]), ylabel=plain(labels[1]), xlim=(0, end), xticks=ticks)
    is_falling = all(curve["estimate"].iloc[0] > 0.5 for curve in curves.values())
    ax.set_ylim(0, 1.02 if is_falling else min(ax.get_ylim()[1], 1.02))
    if len(curves) > 1:
        ax.legend(framealpha=0.85, edgecolor="none", fontsize="small", loc="best")

    def write(text: str, time: float, line: int, shift: float = 0, **style: Any) -> None:
        place = {"xytext": (shift, -34 - _LINE * (line + 1)), "textcoords": "offset points"}
        ax.annotate(text, (time, 0), xycoords=("data", "axes fraction"), fontsize="small", **place, **style)

    write("Number at risk", 0, 0, -12, weight="bold")
    margin = 8 + 3 * max(len(f"{row[0]:.0f}") for row in counts.values())
    for line, (name, row) in enumerate(counts.items(), 1):
        colour = colours.get(name, "black")
        write(plain(shorten(name, 30, placeholder="...")), 0, line, -margin, ha="right", color=colour)
        for tick, count in zip(ticks, row, strict=True):
            write(f"{count:.0f}", tick, line, ha="center", color=colour)
    return figure


def plot_effects(
    curves: Mapping[str, pd.DataFrame],
    constants: Mapping[str, float],
    event_times: np.ndarray,
    time_label: str,
    ax: Any,
) -> Any:
    """Draw each coefficient over time, against its constant estimate. Marks on the axis are events."""
    if len(curves) == 1:
        figure, ax = canvas(ax)
        panels = [ax]
    elif ax is not None:
        raise ValueError("One axes holds one coefficient. Name it, or leave out ax=.")
    else:
        from matplotlib import pyplot

        across = 2 if len(curves) in (2, 4) else 3
        down = -(-len(curves) // across)
        figure = pyplot.figure(figsize=(3.3 * across, 2.6 * down + 0.3), layout="constrained")
        panels = [figure.add_subplot(down, across, k + 1) for k in range(len(curves))]
    marks = np.sort(event_times)[:: len(event_times) // 500 + 1]
    for panel, (name, curve) in zip(panels, curves.items(), strict=True):
        panel.plot(curve["estimate"], color=COLOURS[0], label="changing with time")
        panel.fill_between(
            curve.index, curve["conf_low"], curve["conf_high"], color=COLOURS[0], alpha=0.15, lw=0
        )
        panel.axhline(constants[name], color=COLOURS[1], linestyle="--", label="proportional")
        panel.axhline(0, color="0.6", linewidth=0.6)
        panel.plot(marks, 0 * marks, "|", color="0.3", alpha=0.4, transform=panel.get_xaxis_transform())
        panel.set(xlabel=plain(time_label), ylabel="log hazard ratio")
        panel.set_title(fill(plain(name), 36), fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(framealpha=0.85, edgecolor="none", fontsize="small")
    return figure
