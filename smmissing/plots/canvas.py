"""What every plot shares: it takes `ax`, and returns the figure."""

from __future__ import annotations

from typing import Any

#: Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
OBSERVED, MISSING = COLOURS[:2]


def canvas(ax: Any, width: float = 6.4, height: float = 4.2) -> tuple[Any, Any]:
    """The figure and axes to draw on: `ax` if given, else a new figure of this size in inches."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax.figure, ax


def plain(label: object) -> str:
    """A user's name as a label that matplotlib will not read as mathematics."""
    return str(label).replace("$", r"\$")
