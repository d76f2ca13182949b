"""Coefficients against the quantile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from smmissing.plots.canvas import OBSERVED, plain


def plot_quantiles(frames: Mapping[str, pd.DataFrame], ax: Any = None) -> Any:
    """Draw one panel for each term's tidy frame, which is indexed by quantile."""
    if ax is None:
        from matplotlib import pyplot

        columns = min(len(frames), 3)
        rows = -(-len(frames) // columns)
        figure = pyplot.figure(figsize=(3.2 * columns, 2.6 * rows), layout="constrained")
        ax = [figure.add_subplot(rows, columns, k + 1) for k in range(len(frames))]
    axes = np.ravel(ax)
    if len(axes) != len(frames):
        raise ValueError(f"ax must hold one Axes for each of the {len(frames)} terms; got {len(axes)}.")
    for own, (name, frame) in zip(axes, frames.items(), strict=True):
        own.fill_between(frame.index, frame.conf_low, frame.conf_high, color=OBSERVED, alpha=0.2)
        own.plot(frame.index, frame.estimate, "o-", color=OBSERVED, markersize=4)
        own.axhline(0, color="0.4", linewidth=0.8, linestyle="--")
        own.set(title=plain(name), xlabel="Quantile", ylabel="Coefficient", xlim=(0, 1))
        own.spines[["top", "right"]].set_visible(False)
    return axes[0].figure
