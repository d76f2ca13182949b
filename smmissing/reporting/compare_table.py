"""The table that `smmissing.compare` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from smmissing.errors import FormulaError
from smmissing.reporting.compare_footer import Footer
from smmissing.results.base import Results
from smmissing.results.formats import format_number, format_pvalue
from smmissing.results.hypotheses import find_name
from smmissing.results.layout import METHOD_NAMES
from smmissing.results.records import Table
from smmissing.results.summary import Summary


@dataclass(frozen=True)
class Style:
    """How estimates are shown; see `smmissing.compare`."""

    exponentiate: bool
    show: tuple[str, ...]
    stars: tuple[float, ...]
    alpha: float
    digits: int
    decimals: int | None = None

    def __post_init__(self) -> None:
        if not set(self.show) <= {"se", "ci", "p"}:
            raise ValueError(f"show must be 'se', 'ci', 'p' or a list of them; got {self.show}.")

    def number(self, value: float, spread: float = np.nan) -> str:
        if self.decimals is None or np.isnan(value):
            return format_number(value, self.digits, spread)
        return f"{round(value, self.decimals) + 0.0:.{self.decimals}f}"

    def cells(self, row: pd.Series) -> list[str]:
        """The estimate and the lines below it, from one row of a tidy frame."""
        spread = max(row["std_error"], (row["conf_high"] - row["conf_low"]) / 4)
        estimate, error, low, high = (
            self.number(row[name], spread) for name in ("estimate", "std_error", "conf_low", "conf_high")
        )
        pvalue = row.get("p_value", float("nan"))
        below = {"se": f"({error})", "ci": f"[{low}, {high}]", "p": format_pvalue(pvalue)}
        return [estimate + "*" * sum(pvalue < level for level in self.stars), *(below[k] for k in self.show)]

    def legend(self, ratio: str) -> str:
        errors = "delta-method standard errors" if self.exponentiate else "standard errors"
        below = {
            "se": f"{errors} in parentheses",
            "ci": f"{100 * (1 - self.alpha):g}% intervals in brackets",
            "p": "p-values below",
        }
        text = "; ".join([ratio if self.exponentiate else "Estimates", *(below[key] for key in self.show)])
        marks = ", ".join(f"{'*' * count} p < {level:g}" for count, level in enumerate(self.stars, start=1))
        return f"{text}. {marks}".strip()


def _choose(results: Sequence[Results], terms: Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    """The coefficients to show, each with its label."""
    names = list(dict.fromkeys(name for result in results for name in result.estimates.names))
    if terms is None:
        return {name: name for name in names}
    chosen = {}
    for term in [terms] if isinstance(terms, str) else terms:
        if (at := find_name(term, names)) is not None:
            chosen[names[at]] = terms[term] if isinstance(terms, Mapping) else names[at]
            continue
        members = [
            name
            for result in results
            if (at := find_name(term, list(result.terms))) is not None
            for name in np.array(result.estimates.names)[list(result.terms.values())[at]].tolist()
        ]
        if not members:
            raise FormulaError(f"No result has the term {term!r}. Choose from: {', '.join(names)}.")
        label = terms[term] if isinstance(terms, Mapping) else term
        chosen.update({name: name.replace(term, label, 1) for name in members})
    return chosen


class Comparison(Summary):
    """Results side by side. It prints as text, and has the formats of a summary, from LaTeX to Word.

    Attributes
    ----------
    results : dict
        The result of each column that was fitted; ``comparison["mi"]`` is one of them.
    errors : dict
        The reason for each column that was not.
    table : DataFrame
        The cells as they are shown.

    Examples
    --------
    >>> import smmissing as smm
    >>> table = smm.compare(smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")), ["cc", "ipw"])
    >>> table.params.loc["Wind"].round(1).tolist()
    [-3.1, -2.8]
    """

    def __init__(
        self,
        columns: Mapping[str, Results | str],
        style: Style,
        terms: Sequence[str] | Mapping[str, str] | None,
        title: str | None,
        footer: Footer | None = None,
    ) -> None:
        self.results = {label: fit for label, fit in columns.items() if isinstance(fit, Results)}
        self.errors = {label: why for label, why in columns.items() if isinstance(why, str)}
        self._labels, self._style = list(columns), style
        footer, fits = footer or Footer(), list(self.results.values())
        indicated = {label: _choose(fits, own) for label, own in footer.indicate.items()}
        hidden = {name for own in indicated.values() for name in own}
        self._terms = {name: label for name, label in _choose(fits, terms).items() if name not in hidden}
        self._tidy = {
            label: result.to_frame(style.alpha, exponentiate=style.exponentiate)
            for label, result in self.results.items()
        }
        estimates = self._estimate_rows()
        facts = footer.frame(self.results, self._labels, indicated, style.number)
        self.table = pd.concat([estimates, facts])
        super().__init__(title, [Table(self.table, rules=[len(estimates)])], self._notes())

    def __getitem__(self, label: str) -> Results:
        if label in self.errors:
            raise KeyError(f"{label} could not be fitted: {self.errors[label]}")
        return self.results[label]

    def _estimate_rows(self) -> pd.DataFrame:
        """Coefficients of different columns that have one label share a row."""
        blank, rows = [""] * (1 + len(self._style.show)), list(dict.fromkeys(self._terms.values()))
        index = [line for label in rows for line in (label, *blank[1:])]
        cells = {
            label: ["not fitted", "(see note)", *[""] * len(index)][: len(index)] for label in self.errors
        }
        for label in self._tidy:
            shown = self._shown(label)
            lines = (self._style.cells(shown.loc[row]) if row in shown.index else blank for row in rows)
            cells[label] = [cell for line in lines for cell in line]
        return pd.DataFrame(cells, index=index)[self._labels]

    def _shown(self, label: str) -> pd.DataFrame:
        """Return one column's tidy frame, for the chosen terms under their labels."""
        tidy = self._tidy[label]
        shown = tidy.loc[[name for name in self._terms if name in tidy.index]].rename(index=self._terms)
        if not shown.index.is_unique:
            twice = shown.index[shown.index.duplicated()][0]
            raise ValueError(f"terms gives two coefficients of {label!r} the label {twice!r}. Rename one.")
        return shown

    @property
    def _ratio(self) -> str:
        kinds = {result.description.exponentiated for result in self.results.values()}
        kind = kinds.pop() if len(kinds) == 1 else None
        return kind.capitalize() if kind else "Exponentiated coefficient"

    def _notes(self) -> list[str]:
        notes = [self._style.legend(self._ratio + "s")]
        outcomes = {(fit.description.outcome, fit.description.event) for fit in self.results.values()}
        if len(outcomes) == 1:
            outcome, event = outcomes.pop()
            notes += [f"Outcome: {outcome}{f' (event: {event})' if event else ''}."] if outcome else []
        methods = {label: METHOD_NAMES.get(fit.method, fit.method) for label, fit in self.results.items()}
        if names := [
            f"{label}: {name}" for label, name in methods.items() if name.lower() not in label.lower()
        ]:
            notes.append("; ".join(names) + ".")
        return notes + [f"{label} was not fitted: {why}" for label, why in self.errors.items()]

    def _wide(self, column: str) -> pd.DataFrame:
        frame = pd.DataFrame({label: self._shown(label)[column] for label in self._tidy})
        return frame.reindex(index=list(dict.fromkeys(self._terms.values())), columns=self._labels)

    @property
    def params(self) -> pd.DataFrame:
        """The estimates as shown, a column for each result."""
        return self._wide("estimate")

    @property
    def bse(self) -> pd.DataFrame:
        """Their standard errors."""
        return self._wide("std_error")

    def to_frame(self) -> pd.DataFrame:
        """The numbers, with a row for each method and term.

        A method that was not fitted has one row, with its reason in the column ``error``.
        """
        parts = {label: pd.DataFrame({"error": [why]}) for label, why in self.errors.items()}
        for label, result in self.results.items():
            shown = self._shown(label)
            counts = {name: getattr(result, name) for name in ("nobs_supplied", "nobs_complete", "nobs")}
            parts[label] = shown.reset_index().assign(**{k: n for k, n in counts.items() if n is not None})
        frame = pd.concat([parts[label].assign(method=label) for label in self._labels], ignore_index=True)
        return frame[["method", *sorted(frame.columns.drop("method"), key=lambda name: name == "error")]]

    def plot(self, ax: Any = None, *, intercept: bool = False) -> Any:
        """Draw a forest plot of the estimates and their intervals, and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
        intercept : bool
            Include the intercept, which is otherwise left out unless it is the only term.
        """
        from smmissing.plots.forest import plot_forest

        frames = [self._wide(name)[list(self.results)] for name in ("estimate", "conf_low", "conf_high")]
        keep = intercept or len(self._terms) == 1 or frames[0].index != self._terms.get("Intercept")
        estimate, low, high = (frame if keep is True else frame[keep] for frame in frames)
        ratios = self._style.exponentiate
        label = f"{self._ratio if ratios else 'Estimate'} with {100 * (1 - self._style.alpha):g}% interval"
        return plot_forest(estimate, low, high, label=label, ratios=ratios, ax=ax)
