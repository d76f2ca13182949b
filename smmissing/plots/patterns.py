"""Plots of which values are missing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from smmissing.plots.canvas import COLOURS, MISSING, canvas, plain

_PRESENT = "#DCE9F2"


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def plot_patterns(
    patterns: np.ndarray, counts: np.ndarray, names: Sequence[str], *, most: int, ax: Any = None
) -> Any:
    """Draw the `most` first of `patterns` (true is missing), and shade one column for all the others."""
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.patches import Patch

    missing = np.array([counts[column].sum() for column in patterns.T])
    cells, sizes = patterns[:most].T.astype(float), list(counts[:most])
    labels = [f"{count:,}" for count in sizes]
    if len(patterns) > most:
        rest = counts[most:].sum()
        cells = np.column_stack([cells, (missing - cells @ sizes) / rest])
        labels.append(f"{rest:,} in others")
    rows, columns = cells.shape
    figure, ax = canvas(ax, max(5.5, 2.8 + 0.26 * columns), 1.9 + 0.22 * rows)
    shades = LinearSegmentedColormap.from_list("missing", [_PRESENT, MISSING])
    ax.pcolormesh(cells, cmap=shades, vmin=0, vmax=1, edgecolors="white", linewidth=1)
    ax.set_xticks(np.arange(columns) + 0.5, labels, rotation=90 if columns > 6 else 0)
    ax.set_yticks(np.arange(rows) + 0.5, [plain(name) for name in names])
    ax.set(ylim=(rows, 0), xlabel=f"Rows ({len(patterns):,} patterns)")
    shares = ax.secondary_yaxis("right")
    shares.set_yticks(np.arange(rows) + 0.5, [_percent(count / counts.sum()) for count in missing])
    shares.set_ylabel("Missing")
    for axes in (ax, shares):
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    keys = [Patch(color=_PRESENT, label="observed"), Patch(color=MISSING, label="missing")]
    ax.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return figure


def plot_visits(percent: pd.DataFrame, *, ax: Any = None) -> Any:
    """Draw the percent missing: a row of the frame per visit, a line per column; many become a heat map."""
    numeric = pd.api.types.is_numeric_dtype(percent.index)
    names, visits = [plain(name) for name in percent.columns], [plain(visit) for visit in percent.index]
    step = -(-len(visits) // 12)
    if len(names) > len(COLOURS):
        figure, ax = canvas(ax, 7, 1.2 + 0.22 * len(names))
        image = ax.imshow(percent.T, aspect="auto", cmap="Oranges", vmin=0, interpolation="nearest")
        figure.colorbar(image, ax=ax, label="Missing (%)")
        ax.set_yticks(range(len(names)), names)
        places = np.arange(len(visits))
    else:
        figure, ax = canvas(ax)
        places = percent.index.to_numpy() if numeric else np.arange(len(visits))
        lines = []
        for values, colour, marker in zip(percent.to_numpy().T, COLOURS, cycle("osD^v"), strict=False):
            lines += ax.plot(places, values, marker=marker, color=colour, markersize=4, clip_on=False)
        ax.set(ylim=(0, None), ylabel="Missing (%)")
        ax.legend(lines, names, frameon=False)
    ax.set_xticks(places[::step], visits[::step])
    if max(map(len, visits)) > 6:
        ax.tick_params(axis="x", labelrotation=45)
    ax.set_xlabel(plain(percent.index.name))
    return figure
