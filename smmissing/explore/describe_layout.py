"""What goes where when a description of missing values is shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from smmissing.results.formats import format_number
from smmissing.results.records import Table
from smmissing.results.summary import Summary

if TYPE_CHECKING:
    from smmissing.explore.describe import Missingness

_MOST_ROWS = 10
_MOST_NAMED = 6
_MOST_COVERAGE = 12


def _percent(value: float) -> str:
    if np.isnan(value):
        return ""
    return "<0.1" if 0 < value < 0.05 else f"{min(value, 99.9) if value < 100 else value:.1f}"


def _with_percent(frame: pd.DataFrame) -> pd.DataFrame:
    shown = {name: frame[name].map(_percent) for name in ("percent", "weighted_percent") if name in frame}
    return frame.assign(**shown).rename(columns={"percent": "%", "weighted_percent": "weighted %"})


def _some(names: list[str]) -> str:
    extra = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {extra} more" if extra > 0 else "")


def _overview(found: Missingness) -> pd.Series:
    return pd.Series(
        {
            "Rows": found.nobs,
            "Complete rows": f"{found.nobs_complete} ({_percent(100 * found.nobs_complete / found.nobs)}%)",
            "Variables": len(found.variables),
            "Incomplete variables": len(found.incomplete),
            "Missing values": f"{found.n_missing} ({_percent(found.percent_missing)}%)",
            "Patterns": len(found.patterns),
            "Monotone": "yes" if found.monotone else "no",
        }
    )


def _patterns(found: Missingness) -> Table:
    top, names = found.patterns.head(_MOST_ROWS), found.incomplete
    labels = [_some(list(np.compress(row, names))) or "(none)" for row in top.iloc[:, :-2].to_numpy(bool)]
    frame = _with_percent(top.iloc[:, -2:]).set_axis(pd.Index(labels, name="missing"))
    cut = len(found.patterns) > _MOST_ROWS
    return Table(frame, f"The {_MOST_ROWS} commonest patterns" if cut else "Patterns")


def _coverage(found: Missingness) -> Table:
    names = found.incomplete
    coverage = 100 * found.coverage.loc[names, names]
    if len(names) <= _MOST_COVERAGE:
        lower = coverage.where(np.tri(len(names), dtype=bool)).map(_percent)
        numbers = [f"({at})" for at in range(1, len(names) + 1)]
        lower.index, lower.columns = (
            [f"{at} {name}" for at, name in zip(numbers, names, strict=True)],
            numbers,
        )
        return Table(lower, "Rows with both variables observed (%)")
    pairs = coverage.where(np.tri(len(names), k=-1, dtype=bool)).unstack().nsmallest(_MOST_ROWS)
    return Table(pairs.map(_percent).to_frame("%"), "The pairs that are least often observed together")


def comparison_table(comparison: pd.DataFrame) -> Table:
    """The display form of ``Missingness.comparison``."""
    frame = pd.DataFrame(
        {
            "complete": comparison["mean_complete"].map(lambda mean: format_number(mean, 3)),
            "incomplete": comparison["mean_incomplete"].map(lambda mean: format_number(mean, 3)),
            "n incomplete": comparison["n_incomplete"],
            "std. difference": comparison["std_difference"].map("{:.2f}".format, na_action="ignore"),
        }
    )
    if "se_difference" in comparison:
        frame["SE of difference"] = comparison["se_difference"].map(lambda error: format_number(error, 3))
        return Table(frame, "Weighted means and proportions in complete and incomplete rows")
    return Table(frame, "Means and proportions in complete and incomplete rows")


def _auxiliaries(found: Missingness) -> Table:
    best = found.auxiliaries.drop_duplicates("auxiliary").head(_MOST_ROWS).set_index("auxiliary")
    frame = pd.DataFrame(
        {
            "helps with": best["variable"],
            "corr. with it": best["corr_value"].map("{:.2f}".format),
            "with its absence": best["corr_missing"].map("{:.2f}".format),
            "available %": (100 * best["available"]).map(_percent),
        }
    )
    return Table(frame.rename_axis(None), "Suggested auxiliary variables")


def _by_group(found: Missingness) -> list[Table]:
    groups, by = found.by_group, found.by
    differences = {label: part.comparison["std_difference"] for label, part in groups.items()}
    return [
        Table(pd.DataFrame({label: _overview(part) for label, part in groups.items()}), f"By {by}"),
        Table(found.percent_by_group.loc[found.incomplete].map(_percent), f"Missing (%) by {by}"),
        Table(
            pd.DataFrame(differences, index=found.comparison.index).map(
                lambda value: "" if np.isnan(value) else f"{value:.2f}"
            ),
            f"Standardised differences by {by}",
        ),
    ]


def _notes(found: Missingness) -> list[str]:
    names = found.incomplete
    notes = [] if names or found.n_absent else ["Nothing is missing."]
    if found.n_absent:
        notes.append(
            f"{found.n_absent} visits have no row. Only the tables by visit and follow-up count them."
        )
    if found.order and len(names) > 1:
        notes.append(f"Monotone: a row that lacks one of these lacks all that follow: {', '.join(names)}.")
    empty = [name for name in names if found.variables.loc[name, "observed"] == 0]
    if empty:
        notes.append(f"No row is complete, as these are wholly empty: {_some(empty)}.")
    seen = [name for name in found.variables.index if name not in empty]
    apart = np.argwhere(np.triu(found.coverage.loc[seen, seen].to_numpy() == 0))
    if len(apart):
        notes.append(f"Never observed together: {_some([f'{seen[i]} with {seen[j]}' for i, j in apart])}.")
    if len(found.comparison):
        notes.append(
            "Differences between complete and incomplete rows speak against missing completely at random. "
            "No table can show that data are missing at random."
        )
    for _, finding in found.findings.iterrows():
        rule = f" The rule for it would be {finding['rule']}." * (finding["rule"] is not None)
        notes.append(finding["finding"] + rule)
    return notes + found.remarks


def count_tables(found: Missingness) -> list[Table]:
    """The missing values by variable and by pattern."""
    variables = _with_percent(found.variables.loc[found.incomplete[::-1]])
    return [Table(variables, "Incomplete variables"), _patterns(found)] if found.incomplete else []


def visit_tables(found: Missingness) -> list[Table]:
    """The missing values of long data, by visit and by subject."""
    tables = []
    if found.visits is not None and found.visits.shape[1]:
        tables.append(Table(found.visits.T.map(_percent), f"Missing (%) by {found.visits.index.name}"))
    if found.follow_up is not None:
        tables.append(Table(found.follow_up, "Subjects by follow-up"))
    return tables


def summarise(found: Missingness) -> Summary:
    """Every table of a description, with the long ones cut to their first rows."""
    tables = [Table(_overview(found).to_frame(), header=False)]
    if found.incomplete:
        tables += [
            *count_tables(found),
            Table(_with_percent(found.rows), "Rows by number of missing values"),
            *([_coverage(found)] if len(found.incomplete) > 1 else []),
            comparison_table(found.comparison),
            _auxiliaries(found),
        ]
    if found.by_group:
        tables += _by_group(found)
    return Summary("Missing values", tables + visit_tables(found), _notes(found))
