"""Missingness over the visits of long data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from smmissing.data.source import Source
from smmissing.errors import DataError, SizeLimitError
from smmissing.explore.describe_columns import DescribedColumn

MOST_GROUPS = 200


def read_labels(source: Source, name: str, role: str) -> tuple[np.ndarray, pd.Index]:
    """Each row's position among a column's sorted values, or -1 where it is missing or blank."""
    column = source.column(name)
    codes, labels = pd.factorize(column, sort=True)
    blank = np.array([isinstance(label, str) and not label.strip() for label in labels], dtype=bool)
    if role != "groups" and len(labels) > MOST_GROUPS:
        raise SizeLimitError(
            f"{role}={name!r} has {len(labels)} values; the limit is {MOST_GROUPS}. Bin it with pd.cut."
        )
    codes = np.append(np.where(blank, -1, np.cumsum(~blank) - 1), -1)[codes]
    return codes, pd.Index(list(labels[~blank]), name=name)


@dataclass(frozen=True, eq=False)
class VisitGrid:
    """Each row's visit and, if known, subject. Both are -1 in wholly empty rows."""

    labels: pd.Index
    visit: np.ndarray
    subject: np.ndarray | None

    @classmethod
    def read(cls, source: Source, time: str, groups: str | None, empty: np.ndarray) -> VisitGrid:
        visit, labels = read_labels(source, time, "time")
        subject = None if groups is None else read_labels(source, groups, "groups")[0]
        for name, codes in ((time, visit), (groups, subject)):
            if codes is not None and (unknown := (codes < 0) & ~empty).any():
                raise DataError(
                    f"{name!r} is missing in {source.name_rows(unknown)}. Fill it in, or drop them."
                )
        if subject is not None:
            visit = np.where(subject < 0, -1, visit)
            repeated = pd.Series(subject * len(labels) + visit).duplicated().to_numpy() & (visit >= 0)
            if repeated.any():
                raise DataError(
                    f"{groups!r} and {time!r} repeat in {source.name_rows(repeated)}. "
                    "Keep one row for each subject and visit."
                )
        return cls(labels, visit, subject)

    def take(self, rows: np.ndarray) -> VisitGrid:
        return replace(
            self, visit=self.visit[rows], subject=None if self.subject is None else self.subject[rows]
        )

    @property
    def absent(self) -> int:
        """How many visits of known subjects have no row."""
        if self.subject is None:
            return 0
        subjects = self.subject[self.visit >= 0]
        return len(pd.unique(subjects)) * len(self.labels) - len(subjects)

    def repeated(self, columns: Sequence[DescribedColumn]) -> list[DescribedColumn]:
        """The columns that are measured at each visit, not once for each subject."""
        if self.subject is None:
            return list(columns)
        order = np.argsort(self.subject, kind="stable")
        order = order[self.visit[order] >= 0]
        same = np.diff(self.subject[order]) == 0

        def varies(column: DescribedColumn) -> bool:
            values = column.missing if column.variable is None else column.variable.values
            return bool((same & (np.diff(np.nan_to_num(values[order], nan=np.pi).astype(float)) != 0)).any())

        return [column for column in columns if varies(column)]

    def _seen(self, column: DescribedColumn) -> np.ndarray:
        """Subjects by visits: whether the column was observed. An absent row counts as missed."""
        assert self.subject is not None
        rows = self.visit >= 0
        subject, distinct = pd.factorize(self.subject[rows])
        seen = np.zeros((len(distinct), len(self.labels)), dtype=bool)
        seen[subject, self.visit[rows]] = ~column.missing[rows]
        return seen

    def percent_missing(self, columns: Sequence[DescribedColumn]) -> pd.DataFrame:
        """Visits by variables."""
        rows = self.visit >= 0
        percent = {}
        for column in columns:
            if self.subject is None:
                share = pd.Series(column.missing[rows]).groupby(self.visit[rows]).mean()
            else:
                share = pd.Series((~self._seen(column)).mean(axis=0))
            percent[column.name] = 100 * share.reindex(range(len(self.labels))).to_numpy()
        return pd.DataFrame(percent, index=self.labels)

    def follow_up(self, columns: Sequence[DescribedColumn]) -> pd.DataFrame:
        """For each variable, the subjects seen at all visits, until they left, with gaps, and never."""
        counts = {}
        for column in columns:
            seen = self._seen(column)
            always, never = seen.all(axis=1).sum(), (~seen.any(axis=1)).sum()
            gaps = (seen[:, 1:] & ~seen[:, :-1]).any(axis=1).sum()
            counts[column.name] = [always, len(seen) - always - never - gaps, gaps, never]
        kinds = ["complete", "dropout", "intermittent", "never observed"]
        return pd.DataFrame.from_dict(counts, orient="index", columns=kinds)
