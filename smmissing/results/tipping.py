"""The result of a tipping-point analysis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from smmissing.results import layout
from smmissing.results.base import Results
from smmissing.results.formats import format_number, format_pvalue
from smmissing.results.records import Table
from smmissing.results.wording import labelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from smmissing.results.summary import Summary

_MOST_ROWS_SHOWN = 30


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TippingResults:
    """An estimate over a grid of departures from a fit's assumption. Made by `smmissing.tipping_point`.

    Attributes
    ----------
    table : DataFrame
        A row for each point of the grid: the parameters, the estimate, its error, df, p-value and interval.
    tipping : DataFrame
        For each parameter alone, the values nearest to zero at which ``significance`` and ``sign`` change.
        NaN if they do not change within the grid's range.
    boundary : DataFrame or None
        In two dimensions, those values of the first parameter at each value of the second. Its
        significance is that of an effect in the direction of the estimate.
    labels : mapping
        Each parameter's column in `table`, and its meaning.
    baseline : Results
        The fit with no departure.
    at_zero : Series
        The term's estimate and interval in that fit.
    null : float
        The value that the estimate is tested against.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind", smm.datasets.load("airquality")).fit("mi", m=3, rng=0)
    >>> smm.tipping_point(result, "Wind", "Ozone", grid=[0, 10, 20]).tipping.columns.tolist()
    ['significance', 'sign']
    """

    term: str
    null: float
    alpha: float
    labels: Mapping[str, str]
    table: pd.DataFrame
    tipping: pd.DataFrame
    boundary: pd.DataFrame | None
    baseline: Results
    at_zero: pd.Series
    notes: Sequence[str] = ()

    @property
    def significance(self) -> float | pd.Series:
        """Where the interval's limit meets the null value: a number, or in two dimensions the `boundary`."""
        return (
            float(self.tipping["significance"].iloc[0])
            if self.boundary is None
            else self.boundary["significance"]
        )

    @property
    def sign(self) -> float | pd.Series:
        """Where the estimate meets the null value: a number, or in two dimensions the `boundary`."""
        return float(self.tipping["sign"].iloc[0]) if self.boundary is None else self.boundary["sign"]

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of `table`."""
        return self.table.copy()

    def _verdicts(self, name: str) -> str:
        significance, sign = self.tipping.loc[name]
        span = f"from {min(self.table[name].min(), 0):.3g} to {max(self.table[name].max(), 0):.3g}"
        change = "lost" if self.at_zero["p_value"] < self.alpha else "gained"
        crossing = "changes sign" if self.null == 0 else f"passes {self.null:g}"
        first = (
            f"is not {change} anywhere {span}"
            if np.isnan(significance)
            else f"is {change} at {significance:.4g}"
        )
        second = f"never {crossing} {span}" if np.isnan(sign) else f"{crossing} at {sign:.4g}"
        alone = ", with the other at zero" * (len(self.labels) > 1)
        return f"{self.labels[name]}{alone}: significance {first}; the estimate {second}."

    def summary(self) -> Summary:
        """Return the tipping values in words, with the curve or the boundary as a table."""
        from smmissing.results.summary import Summary

        zero, description = self.at_zero, self.baseline.description
        estimate, low, high = (
            format_number(zero[key], error=zero["std_error"]) for key in ("estimate", "conf_low", "conf_high")
        )
        facts = {
            "Term:": self.term,
            "With no departure:": f"{estimate} ({100 * (1 - self.alpha):g}% interval {low} to {high})",
            "p-value:": format_pvalue(zero["p_value"]),
            "Imputations:": getattr(self.baseline, "m", None),
            "Seed:": description.seed,
        }
        head = pd.DataFrame([(label, str(value)) for label, value in facts.items() if value is not None])
        name = next(iter(self.labels))
        shown = self.table.set_index(name) if self.boundary is None else self.boundary
        shown = shown.iloc[:: -(-len(shown) // _MOST_ROWS_SHOWN)]
        at = pd.DataFrame({shown.index.name: [f"{value:.4g}" for value in shown.index]})
        if self.boundary is None:
            title, body = None, layout.coefficients(shown, self.alpha).frame
        else:
            title = f"{name} at which each changes"
            body = shown.map(lambda value: "" if np.isnan(value) else f"{value:.4g}")
        tables = [
            Table(head, header=False, index=False),
            Table(at.join(body.reset_index(drop=True)), title, index=False),
        ]
        models = {"Formula": description.formula, **layout.nuisance_models(description)}
        models.pop("Shift of the imputed values", None)
        is_coefficient = np.isclose(self.baseline.params.get(self.term, np.nan), zero["estimate"], atol=0)
        is_log_ratio = bool(is_coefficient and description.exponentiated)
        notes = [
            *map(self._verdicts, self.labels),
            *[f"Estimates are on the scale of the log {description.exponentiated}."] * is_log_ratio,
            *labelled({**models, "Assumption with no departure": description.assumption}),
            "The data cannot say how large the departure is; judge whether the tipping values are plausible.",
            *(f"Note: {note}" for note in (*description.notes, *self.notes)),
        ]
        method = layout.METHOD_NAMES.get(description.method, description.method)
        return Summary(f"Tipping point: {method}", tables, notes)

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Draw the estimate and its interval, or in two dimensions its contours. Returns the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.tipping import plot_contours, plot_curve

        if self.boundary is None:
            return plot_curve(
                self.table, self.labels, self.term, self.null, self.alpha, self.tipping.iloc[0], ax
            )
        return plot_contours(self.table, self.labels, self.term, self.null, self.alpha, ax)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
