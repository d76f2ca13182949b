"""The table of a sample's characteristics that opens a paper."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_weights
from smmissing.data.columns import Variable
from smmissing.data.completion import complete_frame
from smmissing.data.recode import recoded
from smmissing.data.ruled import apply_rules
from smmissing.data.rules import Rules
from smmissing.data.screening import require_well_coded
from smmissing.data.source import Source
from smmissing.data.usable_columns import choose_columns
from smmissing.errors import DataError, SizeLimitError
from smmissing.results.formats import format_number
from smmissing.results.imputations import Imputations
from smmissing.results.records import Table
from smmissing.results.summary import Summary

MOST_GROUPS = 20
_OVERALL = "Overall"
_STATISTICS = ["n", "missing", "share", "mean", "sd", "q1", "median", "q3"]


class TableOne(Summary):
    """A table of characteristics. It prints as text, and has the formats of any summary.

    Attributes
    ----------
    statistics : DataFrame
        Indexed by group, variable and level. ``n`` counts the rows that have a value, or the level.
    std_differences : Series
        By variable; empty without groups.
    """

    statistics: pd.DataFrame
    std_differences: pd.Series


class _TableColumn(NamedTuple):
    """A column, with the label of each value if it is shown by level."""

    variable: Variable
    levels: Mapping[float, str]


def table_one(
    data: Any,
    columns: str | Sequence[str] | None = None,
    *,
    by: str | None = None,
    complete: bool = False,
    median: str | Collection[str] = (),
    weights: Any = None,
    rules: Rules = None,
    digits: int = 1,
) -> TableOne:
    """Describe observed, complete or imputed data, by group and with standardised differences.

    Parameters
    ----------
    data : DataFrame or Imputations
        With imputations, each figure is the average over the completed data sets.
    columns : list of str, optional
        By default all but identifiers, free text and dates. Numbers with two values are shown by level.
    by : str, optional
        The column of groups. It may be incomplete or imputed.
    complete : bool
        Keep only the rows that have every one of the columns.
    median : list of str
        Columns to show by their median and quartiles, in place of their mean and standard deviation.
    weights : str or array, optional
        Sampling weights. Counts stay unweighted.
    rules : dict, optional
        As for `glm`. A skipped question is not counted as missing.
    digits : int
        Decimals; small numbers get more.

    Returns
    -------
    TableOne

    Examples
    --------
    >>> import smmissing as smm
    >>> table = smm.table_one(smm.datasets.load("pbc"), ["age", "chol"], by="sex")
    >>> int(table.statistics.loc[("Overall", "chol", ""), "missing"])
    134
    """
    is_imputed = isinstance(data, Imputations)
    if is_imputed and rules is None:
        rules = data.provenance.rules
    sources = (apply_rules(Source(frame), rules) for frame in _frames(data))
    first = apply_rules(Source(next(_frames(data))), rules)
    median = [median] if isinstance(median, str) else list(median)
    described, notes = _choose(first, columns, [by, weights], median)
    grouping = None if by is None else _grouping(first, by)
    total, sizes, count = 0.0, 0.0, 0
    for source in sources:
        statistics, rows = _summarise(source, described, grouping, complete, weights)
        total, sizes, count = total + statistics, sizes + rows, count + 1
    assert isinstance(total, pd.DataFrame) and isinstance(sizes, pd.Series)
    statistics, sizes = total / count, sizes / count
    differences = pd.Series(
        {each.variable.name: _std_difference(statistics, each, list(sizes.index[1:])) for each in described}
        if len(sizes) > 2
        else {},
        dtype=float,
        name="std_difference",
    )
    remarks = ["Percentages are of the rows that have a value."]
    if is_imputed:
        remarks.append(f"Each figure is the average over {count} completed data sets.")
    if complete:
        remarks.append("Only the rows that have every one of these columns are described.")
    if weights is not None:
        remarks.append("All figures but the counts are weighted.")
    if by is not None and (ungrouped := sizes.iloc[0] - sizes.iloc[1:].sum()) > 0.5:
        remarks.append(f"{ungrouped:,.0f} rows lack {by}, and count only under {_OVERALL}.")
    if len(differences):
        averaged = ", averaged over the pairs of groups" * (len(sizes) > 3)
        remarks.append(f"Standardised differences are absolute (Yang and Dalton 2012){averaged}.")
    layout = _layout(statistics, sizes, differences, described, median, digits)
    title = "Characteristics of the sample" + (f", by {by}" if by else "")
    table = TableOne(title, [Table(layout)], [" ".join(remarks), *notes])
    table.statistics, table.std_differences = statistics, differences
    return table


def _frames(data: Any) -> Iterator[Any]:
    if isinstance(data, Imputations):
        yield from (complete_frame(data.data, data.cells(k)) for k in range(data.m))
    else:
        yield data


def _choose(
    source: Source, columns: Any, roles: Sequence[Any], median: Sequence[str]
) -> tuple[list[_TableColumn], list[str]]:
    """Return the columns to describe, and notes on those left out. Those with other `roles` need none."""
    variables, notes = choose_columns(source, columns)
    if columns is None:
        spent = [role for role in roles if isinstance(role, str)]
        variables = [variable for variable in variables if variable.name not in spent]
    else:
        variables = [source.variable(name) for name in ([columns] if isinstance(columns, str) else columns)]
    if not variables:
        raise DataError("There is no column to describe. Name some through columns=.")
    require_well_coded(source, [variable.name for variable in variables])
    numbers = [variable.name for variable in variables if variable.levels is None]
    for name in set(median) - set(numbers):
        raise DataError(f"median names {name!r}, which is not among the table's numeric columns, {numbers}.")
    described = [_TableColumn(v, {} if v.name in median else _labels(v, 2)) for v in variables]
    left_out = [note for note in notes if note.startswith("Neither imputed nor used")]
    return described, [note.replace("Neither imputed nor used", "Left out") for note in left_out]


def _labels(variable: Variable, most_numbers: float) -> dict[float, str]:
    if variable.levels is not None:
        return {float(code): str(level) for code, level in enumerate(variable.levels)}
    distinct = np.unique(variable.values[~variable.missing & ~variable.blank])
    return {value: f"{value:.12g}" for value in distinct} if len(distinct) <= most_numbers else {}


def _grouping(source: Source, by: str) -> _TableColumn:
    variable = source.variable(by)
    variable.require_well_read()
    labels = _labels(variable, np.inf)
    if len(labels) > MOST_GROUPS:
        raise SizeLimitError(
            f"by={by!r} makes {len(labels):,} groups; the limit is {MOST_GROUPS}. Merge some."
        )
    if variable.levels is None or variable.is_boolean or _OVERALL in labels.values():
        labels = {value: f"{by} = {label}" for value, label in labels.items()}
    return _TableColumn(variable, labels)


def _summarise(
    source: Source,
    described: Sequence[_TableColumn],
    grouping: _TableColumn | None,
    complete: bool,
    weights: Any,
) -> tuple[pd.DataFrame, pd.Series]:
    """Return one data set's statistics, and the rows in each group."""

    def read(variable: Variable) -> np.ndarray:
        return np.where(source.variable(variable.name).blank, np.nan, recoded(source, variable))

    names = [each.variable.name for each in (*described, *filter(None, [grouping]))]
    kept = ~source.any_missing(names if complete else [])
    given = read_weights(source, weights, kept)
    given = np.ones(len(source)) if given is None else given
    groups = {_OVERALL: kept & (given > 0)}
    if not groups[_OVERALL].any():
        raise DataError(f"No row has all of {names}. Name fewer columns, or leave out complete=.")
    if grouping is not None:
        codes = read(grouping.variable)
        groups |= {label: groups[_OVERALL] & (codes == code) for code, label in grouping.levels.items()}
    found: dict[tuple[str, str, str], dict[str, float]] = {}
    for variable, levels in described:
        values, missing = read(variable), source.variable(variable.name).missing
        for group, rows in groups.items():
            seen, lacking = rows & ~np.isnan(values), (rows & missing).sum()
            own, shares = values[seen], given[seen] / (given[seen].sum() or 1)
            if not levels:
                found[group, variable.name, ""] = {"n": len(own), "missing": lacking, **_moments(own, shares)}
            for code, label in levels.items():
                share = shares[own == code].sum() if len(own) else np.nan
                found[group, variable.name, label] = {
                    "n": (own == code).sum(),
                    "missing": lacking,
                    "share": share,
                }
    index = pd.MultiIndex.from_tuples(found, names=["group", "variable", "level"])
    statistics = pd.DataFrame(list(found.values()), index, _STATISTICS, dtype=float)
    return statistics, pd.Series({group: rows.sum() for group, rows in groups.items()})


def _moments(values: np.ndarray, shares: np.ndarray) -> dict[str, float]:
    """With equal `shares`, these are the usual sample mean, sd and interpolated quartiles."""
    if len(values) < 2:
        return dict.fromkeys(["mean", "q1", "median", "q3"], values[0]) if len(values) else {}
    mean, order = shares @ values, values.argsort(kind="stable")
    positions = shares[order].cumsum() - shares[order] / 2
    quartiles = np.interp(
        positions[0] + np.ptp(positions) * np.array([0.25, 0.5, 0.75]), positions, values[order]
    )
    sd = np.sqrt(shares @ (values - mean) ** 2 / (1 - shares @ shares))
    return {"mean": mean, "sd": sd, **dict(zip(["q1", "median", "q3"], quartiles, strict=True))}


def _std_difference(statistics: pd.DataFrame, described: _TableColumn, groups: Sequence[str]) -> float:
    """The Mahalanobis distance of two groups' means or shares, under the average of their covariances."""
    own, moments = statistics.xs(described.variable.name, level="variable"), []
    for group in groups:
        rows = own.xs(group, level="group")
        if described.levels:
            shares = rows["share"].to_numpy()
            moments.append((shares, np.diag(shares) - np.outer(shares, shares)))
        else:
            moments.append((rows["mean"].to_numpy(), rows[["sd"]].to_numpy() ** 2))
    distances = []
    for (first, first_cov), (second, second_cov) in combinations(moments, 2):
        gap, cov = first - second, (first_cov + second_cov) / 2
        if np.isfinite(cov).all():
            scaled = np.linalg.pinv(cov, rcond=1e-10, hermitian=True) @ gap
            # Groups that do not overlap at all differ along a direction in which neither varies.
            is_apart = np.abs(cov @ scaled - gap).max() > 1e-8 * (np.abs(first).max() + np.abs(second).max())
            distances.append(np.inf if is_apart else np.sqrt(max(gap @ scaled, 0)))
    return float(np.mean(distances)) if distances else np.nan


def _layout(
    statistics: pd.DataFrame,
    sizes: pd.Series,
    differences: pd.Series,
    described: Sequence[_TableColumn],
    median: Collection[str],
    digits: int,
) -> pd.DataFrame:
    found = statistics.to_dict("index")
    lines: list[tuple[str, list[str]]] = [("n", [f"{size:,.0f}" for size in sizes])]
    beside = [""]

    def add(label: str, name: str, level: str, form: str, difference: float = np.nan) -> None:
        cells = []
        for group, size in sizes.items():
            row = found[group, name, level]
            text = {key: format_number(value, digits) for key, value in row.items()}
            text |= {"n": f"{row['n']:,.0f}", "share": f"{100 * row['share']:.1f}%"}
            text["missing"] = f"{row['missing']:,.0f} ({row['missing'] / (size or 1):.1%})"
            is_empty = np.isnan(row["share"]) and np.isnan(row["mean"]) and "missing" not in form
            cells.append("" if is_empty else form.format(**text).removesuffix(" ()"))
        lines.append((label, cells))
        beside.append("" if np.isnan(difference) else f"{difference:.3f}")

    for variable, levels in described:
        name, labels = variable.name, list(levels.values())
        difference = differences.get(name, np.nan)
        if name in median:
            add(f"{name}, median [quartiles]", name, "", "{median} [{q1}, {q3}]", difference)
        elif not levels:
            add(f"{name}, mean (SD)", name, "", "{mean} ({sd})", difference)
        for rank, label in enumerate(labels[-1:] if len(labels) == 2 else labels):
            add(f"{name} = {label}", name, label, "{n} ({share})", np.nan if rank else difference)
        if found[_OVERALL, name, level := labels[0] if labels else ""]["missing"]:
            add(f"{name}, missing", name, level, "{missing}")
    table = pd.DataFrame([cells for _, cells in lines], [label for label, _ in lines], sizes.index)
    return table.assign(**{"Std. diff.": beside}) if len(differences) else table
