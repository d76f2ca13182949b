"""Print the tables of docs/validation.md from the study's results, and draw its figure."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from .cells import CELLS

FIGURE = Path(__file__).parents[2] / "docs" / "validation.png"
HEADINGS = {"holds": "Assumptions hold", "fails": "Must fail", "comparison": "For comparison"}
MOST_BIAS, BAND = 0.15, (93, 97)


def is_within_band(rows):
    return rows.bias.abs().max() < MOST_BIAS and rows.coverage.between(*BAND).all()


def _span(values, digits):
    return "–".join(dict.fromkeys(f"{value:.{digits}f}" for value in (values.min(), values.max())))  # noqa: RUF001


def _line(cell, rows):
    mark = "**" * (cell.expected == "holds" and not is_within_band(rows))
    lost = f" ({rows.raised.iloc[0]} refused)" * bool(rows.raised.iloc[0])
    figures = f"{max(rows.bias, key=abs):.2f}", _span(rows.se_ratio, 2), _span(rows.coverage, 1)
    return " | ".join(
        ["", cell.design.name, f"{cell.n:,}", f"{mark}{cell.method}{mark}{lost}", *figures, ""]
    ).strip()


def print_tables(results):
    by_cell = dict(list(results.groupby("cell")))
    for expected, heading in HEADINGS.items():
        print(f"\n### {heading}\n\n| Design | n | Method | Bias | SE ratio | Coverage |\n{'|---' * 6}|")
        for name, cell in CELLS.items():
            if cell.expected == expected and name in by_cell:
                print(_line(cell, by_cell[name]))
    print("\n### Designs\n\n| Design | Data |\n|---|---|")
    for design in {cell.design.name: cell.design for cell in CELLS.values()}.values():
        print(f"| {design.name} | {design.description} |")


def draw(results):
    """One point for each coefficient of each cell: the band close up, and the whole range."""
    expected = results.cell.map(lambda name: CELLS[name].expected)
    figure, (near, far) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    for ax, kinds in ((near, ["holds"]), (far, ["fails", "holds"])):
        ax.fill_between([-MOST_BIAS, MOST_BIAS], *BAND, color="0.9", label="Target")
        for kind in kinds:
            rows, colour = results[expected == kind], {"holds": "#0072B2", "fails": "#D55E00"}[kind]
            ax.scatter(rows.bias, rows.coverage, 12, colour, alpha=0.6, linewidths=0, label=HEADINGS[kind])
        ax.set(xlabel="Bias, in true standard errors", ylabel="Coverage of 95% intervals (%)")
        ax.spines[["top", "right"]].set_visible(False)
    near.set(xlim=(-0.3, 0.3), yticks=np.arange(90, 100))
    far.legend(frameon=False, loc="lower left")
    figure.savefig(FIGURE, dpi=110)


if __name__ == "__main__":
    from .study import RESULTS

    published = pd.read_csv(RESULTS)
    print_tables(published)
    draw(published)
