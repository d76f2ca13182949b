"""A first look at what is missing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.data.design import parse_formula
from smmissing.data.findings import Finding
from smmissing.data.names import columns_read
from smmissing.data.ruled import apply_rules
from smmissing.data.rules import Rule, Rules
from smmissing.data.sample import read_sampling
from smmissing.data.sampling import Sampling
from smmissing.data.screening import all_findings, suggested_rules
from smmissing.data.source import Source
from smmissing.data.survey import Survey
from smmissing.errors import DataError
from smmissing.explore.describe_columns import DescribedColumn, compare_rows, read, suggest_auxiliaries
from smmissing.explore.describe_visits import VisitGrid, read_labels

if TYPE_CHECKING:
    from smmissing.results.summary import Summary


class Missingness:
    """What is missing in a frame. It prints as a report; every table is also a data frame.

    Attributes
    ----------
    nobs, nobs_complete, n_missing : int
        Rows, rows with nothing missing, and missing cells.
    n_absent : int
        In long data, the visits that have no row.
    percent_missing : float
        Of all cells.
    variables : DataFrame
        The observed and missing counts, and the percent missing, of each variable. Under `only_if` it also
        counts the rows that are ``skipped``, which are neither. Weights add ``weighted_percent``.
    incomplete : list of str
        The variables with missing values, most often observed first.
    by_group : dict
        A description of each level of ``by``.
    remarks : list of str
        Why some columns' values could not be used.

    Examples
    --------
    >>> import smmissing as smm
    >>> found = smm.describe(smm.datasets.load("airquality"))
    >>> found.nobs_complete
    111
    >>> figure = found.plot_patterns()
    """

    _source: Source | None = None
    _sampling: Sampling | None = None

    def __init__(
        self,
        columns: Sequence[DescribedColumn],
        others: Sequence[DescribedColumn],
        visits: VisitGrid | None,
        source: Source | None = None,
        sampling: Sampling | None = None,
    ) -> None:
        self._source, self._sampling = source, sampling
        self._columns, self._others, self._visits = list(columns), list(others), visits
        self._repeated = [] if visits is None else [column.name for column in visits.repeated(columns)]
        self._mask = np.array([column.missing for column in columns])
        self.by: str | None = None
        self.by_group: dict[Any, Missingness] = {}
        self.remarks = [column.remark for column in columns if column.remark]
        self.n_absent = 0 if visits is None else visits.absent
        self.nobs = self._mask.shape[1]
        missing = self._mask.sum(axis=1)
        self._per_row = self._mask.sum(axis=0)
        self.nobs_complete = int((self._per_row == 0).sum())
        self.n_missing = int(missing.sum())
        self.percent_missing = 100 * self.n_missing / self._mask.size
        self.variables = pd.DataFrame(
            {"observed": self.nobs - missing, "missing": missing, "percent": 100 * missing / self.nobs},
            index=[column.name for column in columns],
        )
        skipped = np.array([0 if column.skipped is None else column.skipped.sum() for column in columns])
        if skipped.any():
            self.variables["observed"] -= skipped
            self.variables.insert(1, "skipped", skipped)
        if sampling is not None:
            shares = [np.average(mask, weights=sampling.row_weights) for mask in self._mask]
            self.variables["weighted_percent"] = 100 * np.array(shares)
        self._ranked = np.argsort(missing, kind="stable")
        self._incomplete = self._ranked[missing[self._ranked] > 0]
        self.incomplete = list(self.variables.index[self._incomplete])

    def _take(self, rows: np.ndarray) -> Missingness:
        part = Missingness(
            [column.take(rows) for column in self._columns],
            [column.take(rows) for column in self._others],
            self._visits and self._visits.take(rows),
            sampling=None if self._sampling is None else self._sampling.take(rows),
        )
        part._repeated = self._repeated
        return part

    @property
    def rows(self) -> pd.DataFrame:
        """The rows with each number of missing values."""
        counts = pd.Series(self._per_row, name="missing").value_counts().sort_index()
        return pd.DataFrame({"rows": counts, "percent": 100 * counts / self.nobs})

    @cached_property
    def patterns(self) -> pd.DataFrame:
        """Each pattern of the incomplete variables (True is missing) with its rows, commonest first."""
        mask = self._mask[self._incomplete]
        pattern = np.zeros(self.nobs, dtype=np.int64)
        for start in range(0, len(mask), 24):
            for variable in mask[start : start + 24]:
                pattern = 2 * pattern + variable
            pattern = pd.factorize(pattern, sort=True)[0]
        counts = np.bincount(pattern)
        example = np.empty(len(counts), dtype=np.intp)
        example[pattern] = np.arange(self.nobs)
        order = np.argsort(-counts, kind="stable")
        sizes = pd.DataFrame({"rows": counts[order], "percent": 100 * counts[order] / self.nobs})
        return pd.concat([pd.DataFrame(mask[:, example[order]].T, columns=self.incomplete), sizes], axis=1)

    @property
    def monotone(self) -> bool:
        """Whether the variables can be ordered so that a row that lacks one lacks all later ones."""
        mask = self._mask[self._incomplete]
        return not (mask[:-1] & ~mask[1:]).any()

    @property
    def order(self) -> list[str] | None:
        """All variables in that order, or None when the pattern is not monotone."""
        return list(self.variables.index[self._ranked]) if self.monotone else None

    @cached_property
    def coverage(self) -> pd.DataFrame:
        """The share of rows in which each pair of variables is observed."""
        both = np.zeros((len(self._mask),) * 2)
        for start in range(0, self.nobs, 20_000):
            seen = (~self._mask[:, start : start + 20_000]).astype(np.float32)
            both += seen @ seen.T
        return pd.DataFrame(both / self.nobs, index=self.variables.index, columns=self.variables.index)

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """Complete against incomplete rows on each variable; differences are incomplete minus complete."""
        return compare_rows(self._columns + self._others, self._per_row == 0, self._sampling)

    @cached_property
    def auxiliaries(self) -> pd.DataFrame:
        """Each useful auxiliary and the variable it helps with.

        ``corr_value`` and ``corr_missing`` are its absolute correlations with that variable and with its
        being missing; ``available`` is the share of the rows lacking the variable that have the auxiliary.
        """
        return suggest_auxiliaries(self._columns, self._others or self._columns)

    @property
    def auxiliary(self) -> list[str]:
        """The suggested auxiliary variables, strongest first, to pass as ``auxiliary=``."""
        return list(self.auxiliaries["auxiliary"].unique())

    @cached_property
    def _findings(self) -> list[Finding]:
        if self._source is None:
            return []
        usable = [column.name for column in self._columns + self._others if column.variable is not None]
        return all_findings(self._source, usable, [c.name for c in self._columns if c.variable is not None])

    @property
    def findings(self) -> pd.DataFrame:
        """Codes for missing, skip patterns and computed columns, each with the ``rule`` that would state it.

        Those that are ``certain`` stop a fit that reads their columns, until a rule accounts for them.
        """
        rows = [(each.column, each.text, each.rule, each.is_certain) for each in self._findings]
        return pd.DataFrame(rows, columns=["column", "finding", "rule", "certain"])

    @property
    def rules(self) -> dict[str, tuple[Rule, ...]]:
        """The given rules and those of the certain `findings`, to check and then pass as ``rules=``."""
        if self._source is None:
            return {}
        certain = [each for each in self._findings if each.is_certain]
        return {**self._source.rules, **suggested_rules(self._source, certain)}

    @property
    def percent_by_group(self) -> pd.DataFrame:
        """The percent missing of each variable at each level of ``by``."""
        return pd.DataFrame({label: part.variables["percent"] for label, part in self.by_group.items()})

    def _over_visits(
        self, table: Callable[[VisitGrid, list[DescribedColumn]], pd.DataFrame], axis: Any
    ) -> pd.DataFrame:
        parts = {}
        for label, part in (self.by_group or {None: self}).items():
            assert part._visits is not None
            parts[label] = table(part._visits, [c for c in part._columns if c.name in self._repeated])
        if not self.by_group:
            return parts[None]
        order = pd.MultiIndex.from_product([self._repeated, list(parts)])
        return pd.concat(parts, axis=axis).swaplevel(axis=axis).reindex(order, axis=axis)

    @cached_property
    def visits(self) -> pd.DataFrame | None:
        """The percent missing at each visit of each repeated variable (and group); needs ``time``."""
        return None if self._visits is None else self._over_visits(VisitGrid.percent_missing, 1)

    @cached_property
    def follow_up(self) -> pd.DataFrame | None:
        """Subjects who are complete, dropped out, have gaps or were never seen; needs ``groups``."""
        if self._visits is None or self._visits.subject is None:
            return None
        return self._over_visits(VisitGrid.follow_up, 0)

    def plot_patterns(self, ax: Any = None, *, most: int = 25) -> Any:
        """Draw the `most` commonest patterns, with one more column for the rest, and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        most : int
            The number of patterns to show.
        """
        from smmissing.plots.patterns import plot_patterns

        if not self.incomplete:
            cells, names = np.zeros((1, len(self._mask)), dtype=bool), list(self.variables.index)
        else:
            cells, names = self.patterns.iloc[:, :-2].to_numpy(bool), self.incomplete
        return plot_patterns(cells, self.patterns.iloc[:, -2].to_numpy(), names, most=most, ax=ax)

    def plot_visits(self, ax: Any = None) -> Any:
        """Draw the percent missing over visits (or, without ``time``, over ``by``), and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.patterns import plot_visits

        if self.visits is None and not self.by_group:
            raise TypeError("plot_visits needs the visits: call describe(data, time=..., groups=...).")
        percent = self.percent_by_group.T.rename_axis(self.by) if self.visits is None else self.visits
        percent = percent.loc[:, percent.any()] if percent.any(axis=None) else percent
        names = [", ".join(map(str, name)) if isinstance(name, tuple) else name for name in percent.columns]
        return plot_visits(percent.set_axis(names, axis=1), ax=ax)

    def to_frame(self) -> pd.DataFrame:
        """The counts by variable."""
        return self.variables.copy()

    def summary(self) -> Summary:
        """All tables, with the long ones cut to their first rows."""
        from smmissing.explore.describe_layout import summarise

        return summarise(self)

    def as_text(self) -> str:
        """The summary as plain text."""
        return self.summary().as_text()

    def as_html(self) -> str:
        """The summary as an HTML fragment."""
        return self.summary().as_html()

    def as_latex(self) -> str:
        """The summary as LaTeX."""
        return self.summary().as_latex()

    def as_markdown(self) -> str:
        """The summary as Markdown."""
        return self.summary().as_markdown()

    __repr__ = as_text
    _repr_html_ = as_html


def _names(source: Source, columns: str | Sequence[str]) -> list[str]:
    if isinstance(columns, str) and columns not in source and "~" in columns:
        terms = (term for side in parse_formula(columns) for term in side)
        columns = [name for term in terms for code in term for name in columns_read(code, source)]
    names = [columns] if isinstance(columns, str) else columns
    return list(dict.fromkeys(str(source.label(name)) for name in names))


def _split(found: Missingness, source: Source, by: str, visits: VisitGrid | None, empty: np.ndarray) -> None:
    codes, labels = read_labels(source, by, "by")
    if visits is not None and visits.subject is not None:
        changing = pd.Series(codes).groupby(visits.subject).transform("nunique").to_numpy() > 1
        if changing.any():
            raise DataError(
                f"by={by!r} changes within subjects, in {source.name_rows(changing)}. "
                "Give each subject one value, or leave out groups."
            )
    found.by = by
    found.by_group = {label: found._take(np.flatnonzero(codes == code)) for code, label in enumerate(labels)}
    if (unknown := (codes < 0) & ~empty).any():
        found.by_group["(missing)"] = found._take(np.flatnonzero(unknown))


def describe(
    data: Any,
    columns: str | Sequence[str] | None = None,
    *,
    by: str | None = None,
    time: str | None = None,
    groups: str | None = None,
    rules: Rules = None,
    weights: Any = None,
    design: Survey | None = None,
) -> Missingness:
    """Count and compare what is missing.

    Parameters
    ----------
    data : DataFrame
        A pandas or polars frame. Blank text counts as missing.
    columns : list of str, or a formula, optional
        The variables of the analysis; the default is all. The other columns are searched for auxiliaries.
    by : str, optional
        A column by whose levels everything is also given, such as the treatment arm.
    time : str, optional
        The visit column of long data.
    groups : str, optional
        The subject column of long data. With it, an absent row counts as a missed visit.
    rules : dict, optional
        Facts about columns, as for `glm`. A skipped value is not counted as missing, and a code is.
    weights, design : optional
        Sampling weights or a survey design, as for `glm`. They give weighted shares missing, and weighted
        means whose differences have standard errors.

    Returns
    -------
    Missingness

    Examples
    --------
    >>> import smmissing as smm
    >>> found = smm.describe(smm.datasets.load("airquality"))
    >>> found.nobs_complete, found.incomplete, found.monotone
    (111, ['Solar_R', 'Ozone'], False)
    """
    if groups is not None and time is None:
        raise TypeError(
            "groups names the subjects of long data, and needs time. To split the tables, use by."
        )
    source = apply_rules(Source(data), rules)
    roles = (
        *_names(source, [name for name in (by, time, groups) if name is not None]),
        *source.limit_columns,
    )
    roles += (weights,) if isinstance(weights, str) else ()
    free = [name for name in _names(source, list(source.frame.columns)) if name not in roles]
    names = free if columns is None else _names(source, columns)
    if not names:
        raise DataError("There is no column to describe. Name at least one, apart from by, time and groups.")
    return describe_source(
        source, names, free, by=by, time=time, groups=groups, weights=weights, design=design
    )


def describe_source(
    source: Source,
    names: Sequence[str],
    free: Sequence[str],
    *,
    by: str | None = None,
    time: str | None = None,
    groups: str | None = None,
    weights: Any = None,
    design: Survey | None = None,
) -> Missingness:
    """Describe the columns `names` of a whole frame, and search those in `free` for auxiliaries."""
    chosen = [read(source, name) for name in names]
    others = [read(source, name) for name in free if name not in names]
    empty = np.logical_and.reduce([column.missing for column in chosen])
    visits = None if time is None else VisitGrid.read(source, time, groups, empty)
    sampling = None
    if weights is not None or design is not None:
        sampling = read_sampling(source, ~empty, weights, None, design)
        sampling = replace(sampling, weights=np.nan_to_num(sampling.row_weights))
    found = Missingness(
        chosen, [column for column in others if column.variable is not None], visits, source, sampling
    )
    if not (exists := source.in_scope(names)).all():
        return found._take(np.flatnonzero(exists))
    if by is not None:
        _split(found, source, by, visits, empty & source.frame.isna().all(axis=1).to_numpy())
    return found
