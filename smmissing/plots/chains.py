"""Trace plots of posterior draws."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from smmissing.plots.canvas import plain


def plot_chains(draws: Mapping[str, np.ndarray], ax: Any = None) -> Any:
    """Draw a panel for each title's array of shape (chains, draws), and return the figure."""
    if ax is None:
        import matplotlib.pyplot as plt

        columns = 1 if len(draws) <= 3 else 2
        rows = -(-len(draws) // columns)
        figure = plt.figure(figsize=(4 + 3 * columns, 0.6 + 1.6 * rows), layout="constrained")
        ax = [figure.add_subplot(rows, columns, at + 1) for at in range(len(draws))]
        figure.supxlabel("Draw, one colour for each chain", fontsize="medium")
    panels = np.ravel(ax)
    if len(panels) != len(draws):
        raise ValueError(f"Give one Axes for each of the {len(draws)} parameters, not {len(panels)}.")
    for panel, (title, chains) in zip(panels, draws.items(), strict=True):
        panel.plot(chains.T, linewidth=1.2 if chains.shape[1] < 100 else 0.5, alpha=0.7)
        panel.set_title(plain(title), loc="left", fontsize="medium")
        panel.margins(x=0)
        panel.spines[["top", "right"]].set_visible(False)
    return panels[0].figure
