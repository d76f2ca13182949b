"""Mean outcomes by dropout pattern."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from smmissing.plots.canvas import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ACROSS, _MOST_TICKS = 3, 8
_BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.7, "pad": 0.5}


def plot_dropout_patterns(
    outcomes: Mapping[str, np.ndarray], last: Mapping[str, np.ndarray], visits: pd.Index, name: str
) -> Figure:
    """Draw a panel for each arm, with a line for the subjects who share a `last` observed visit."""
    from matplotlib import colormaps, pyplot

    across = min(len(outcomes), _MOST_ACROSS)
    down = -(-len(outcomes) // across)
    size = (max(6.4, 3.4 * across), 0.6 + 3.2 * down)
    figure, axes = pyplot.subplots(
        down, across, figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    at = visits.to_numpy(dtype=float) if pd.api.types.is_numeric_dtype(visits) else np.arange(len(visits))
    colours, ticks = (
        colormaps["viridis"](np.linspace(0.85, 0, len(visits))),
        slice(None, None, -(-len(at) // _MOST_TICKS)),
    )
    for ax, title in zip(axes.flat, outcomes, strict=False):
        for visit in np.unique(last[title][last[title] >= 0]):
            members = last[title] == visit
            means = pd.DataFrame(outcomes[title][members]).mean().dropna()
            ax.plot(at[means.index], means, "o-", color=colours[visit], markersize=4)
            end = at[visit], means.iloc[-1]
            ax.annotate(
                f"n={members.sum():,}",
                end,
                (5, 3),
                textcoords="offset points",
                fontsize="small",
                bbox=_BACKING,
            )
        ax.set(
            title=plain(title),
            xlabel=plain(visits.name),
            xlim=(at[0] - np.ptp(at) / 20 - 1e-3, at[-1] + np.ptp(at) / 5 + 1e-3),
        )
        ax.set_xticks(at[ticks], [plain(label) for label in visits[ticks]])
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes.flat[len(outcomes) :]:
        ax.set_visible(False)
    figure.supylabel(f"Mean {plain(name)}", fontsize="medium")
    return figure
