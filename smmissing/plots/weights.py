"""Plots of fitted probabilities, weights and balance."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from smmissing.plots.canvas import MISSING, OBSERVED, canvas, plain

_MOST_TERMS = 30


def plot_probabilities(
    probability: np.ndarray,
    upper: np.ndarray,
    *,
    labels: tuple[str, str] = ("Complete", "Incomplete"),
    xlabel: str = "Fitted probability of being complete",
    ax: Any = None,
) -> Any:
    """Mirrored histograms: rows marked `upper` above the axis, the others below. NaN is left out."""
    figure, ax = canvas(ax)
    edges, known = np.linspace(0, 1, 41), ~np.isnan(probability)
    for rows, sign, colour, label in zip((upper, ~upper), (1, -1), (OBSERVED, MISSING), labels, strict=True):
        counts, unknown = np.histogram(probability[rows & known], edges)[0], int((rows & ~known).sum())
        label = f"{plain(label)} ({rows.sum():,}" + f"; {unknown:,} not computable" * (unknown > 0) + ")"
        ax.bar(edges[:-1], sign * counts, 1 / 40, align="edge", color=colour, edgecolor="white", label=label)
    ax.axhline(0, color="black", linewidth=0.8)
    ax.yaxis.set_major_formatter(lambda value, _: f"{abs(value):,g}")
    ax.set(xlim=(0, 1), xlabel=xlabel, ylabel="Rows")
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return figure


def plot_weights(weights: np.ndarray, effective_n: float, *, ax: Any = None) -> Any:
    """A histogram, with a mark for each of the largest weights, which a bar of one row would hide."""
    figure, ax = canvas(ax)
    ax.hist(weights, bins=40, color=OBSERVED, edgecolor="white")
    largest = np.sort(weights)[-10:]
    ax.plot(
        largest,
        np.full(len(largest), 0.04),
        "v",
        color=MISSING,
        transform=ax.get_xaxis_transform(),
        label="Largest weights",
    )
    ax.set(
        xlabel="Weight",
        ylabel="Rows",
        title=f"{len(weights):,} rows, effective sample size {effective_n:,.0f}",
    )
    ax.legend(frameon=False)
    return figure


def plot_balance(table: pd.DataFrame, *, ax: Any = None) -> Any:
    """Standardised differences before and after weighting, for the worst balanced terms."""
    worst = table[["smd_before", "smd_after"]].abs().max(axis=1).to_numpy()
    shown = table.iloc[np.argsort(worst, kind="stable")[-_MOST_TERMS:]]
    figure, ax = canvas(ax, height=1.6 + 0.28 * len(shown))
    at = np.arange(len(shown))
    ax.axvspan(-0.1, 0.1, color="0.93")
    ax.locator_params(axis="x", nbins=6)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.hlines(at, shown["smd_before"], shown["smd_after"], color="0.7", linewidth=1)
    ax.plot(shown["smd_before"], at, "o", color=MISSING, markerfacecolor="white", label="Before weighting")
    ax.plot(shown["smd_after"], at, "o", color=OBSERVED, label="After weighting")
    names = [f"{name[1]} (for {name[0]})" if isinstance(name, tuple) else name for name in shown.index]
    ax.set_yticks(at, [plain(name) for name in names])
    cut = f" (worst {len(shown)} of {len(table)} terms)" if len(shown) < len(table) else ""
    ax.set(xlabel=f"Standardised mean difference{cut}", ylim=(-0.6, max(len(shown), 1) - 0.4))
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return figure
