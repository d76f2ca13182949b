"""Observed against imputed distributions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from smmissing.plots.canvas import MISSING, OBSERVED, plain

_MOST_SHOWN = 20
_POINTS = 200


def plot_distributions(
    columns: Mapping[Hashable, tuple[np.ndarray, np.ndarray, tuple[Any, ...] | None]], ax: Any = None
) -> Any:
    """Draw a panel for each column's observed values, imputed ones (m, cells) and levels."""
    from matplotlib import pyplot
    from matplotlib.lines import Line2D

    is_new = ax is None
    if is_new:
        across = min(len(columns), 3 if len(columns) != 4 else 2)
        down = -(-len(columns) // across)
        figure = pyplot.figure(figsize=(1 + 3.2 * across, 0.6 + 2.5 * down), layout="constrained")
        ax = [figure.add_subplot(down, across, at + 1) for at in range(len(columns))]
    panels = np.ravel(ax)
    if len(panels) != len(columns):
        raise ValueError(f"Give one Axes for each of the {len(columns)} columns, not {len(panels)}.")
    for panel, (label, (observed, imputed, levels)) in zip(panels, columns.items(), strict=True):
        if levels is None:
            _numbers(panel, observed, imputed)
        else:
            _levels(panel, observed, imputed, levels)
        panel.set_title(f"{plain(label)} ({imputed.shape[1]:,} imputed)", loc="left", fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
    handles = [
        Line2D([], [], color=OBSERVED, linewidth=2, label="observed"),
        Line2D([], [], color=MISSING, linewidth=2, label="imputed"),
        Line2D([], [], color=MISSING, linewidth=0.6, alpha=0.5, label="single imputations"),
    ]
    if is_new:
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    else:
        panels[0].legend(handles=handles, frameon=False)
    return panels[0].figure


def _numbers(panel: Any, observed: np.ndarray, imputed: np.ndarray) -> None:
    """Distribution functions need no bandwidth, and show spikes, bounds and whole numbers as they are."""
    shares = np.linspace(0, 1, _POINTS + 1)
    curves = [(values, MISSING, 0.6, 0.25) for values in imputed[:_MOST_SHOWN]]
    for values, colour, width, opacity in [*curves, (imputed, MISSING, 2, 1), (observed, OBSERVED, 2, 1)]:
        quantiles = np.quantile(values, shares, method="inverted_cdf")
        panel.step(quantiles, shares, where="post", color=colour, linewidth=width, alpha=opacity)
    panel.set_ylabel("Cumulative share")


def _levels(panel: Any, observed: np.ndarray, imputed: np.ndarray, levels: tuple[Any, ...]) -> None:
    def shares(codes: np.ndarray) -> np.ndarray:
        return np.bincount(codes.ravel().astype(np.intp), minlength=len(levels)) / codes.size

    at = np.arange(len(levels))
    panel.bar(at - 0.2, shares(observed), 0.38, color=OBSERVED)
    panel.bar(at + 0.2, shares(imputed), 0.38, color=MISSING, alpha=0.75)
    for codes in imputed[:_MOST_SHOWN]:
        panel.hlines(shares(codes), at + 0.05, at + 0.35, color=MISSING, linewidth=0.6, alpha=0.6)
    labels = [plain(level) for level in levels]
    panel.set_xticks(at, labels, rotation=90 * (sum(map(len, labels)) > 28))
    panel.set_ylabel("Share")
