"""The subject-by-visit layout of long data."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.arguments import read_groups
from smmissing.data.columns import read_column
from smmissing.data.source import Source
from smmissing.errors import DataError

# One number inside fixed text: "week 10", "V2", "-1". A hyphen after a letter is not a minus sign.
_NUMBERED = re.compile(r"(\D*?)((?:(?<!\w)-)?\d+(?:\.\d+)?)(\D*)")


@dataclass(frozen=True, eq=False)
class Visits:
    """Which subject and visit each row belongs to.

    Attributes
    ----------
    subject, visit : ndarray
        Codes from 0 without gaps, and -1 on rows that are not needed. No pair repeats.
    labels : tuple
        The visits, in time order if `ordered`.
    name : str
        The column that holds them.
    steps : ndarray
        Each visit's position in the schedule, which counts those that no one attended.
    """

    subject: np.ndarray
    visit: np.ndarray
    labels: tuple[Any, ...]
    name: str
    ordered: bool
    steps: np.ndarray

    @property
    def n_subjects(self) -> int:
        return int(self.subject.max()) + 1

    def grid(self) -> np.ndarray:
        """Each subject's row at each visit, or -1 where there is none."""
        rows = np.flatnonzero(self.subject >= 0)
        grid = np.full((self.n_subjects, len(self.labels)), -1)
        grid[self.subject[rows], self.visit[rows]] = rows
        return grid

    def require_order(self, purpose: str) -> None:
        """Refuse labels whose order in time would be a guess."""
        if not self.ordered:
            raise DataError(
                f"{purpose} needs the order of the visits, which the labels {list(self.labels[:8])} of "
                f"{self.name!r} do not give. Use numbers, or pd.Categorical(..., categories=[...], "
                "ordered=True)."
            )


def read_visits(source: Source, groups: Any, time: Any, needed: np.ndarray | bool = True) -> Visits:
    """Read the layout of the `needed` rows. A subject with two rows for one visit is an error."""
    subject = read_groups(source, groups, needed)
    if subject is None or time is None:
        raise TypeError("groups= (the subject) and time= (the visit) are both required.")
    name = time if isinstance(time, str) else "time"
    rank, labels, ordered = _rank_visits(name, source.argument(time, "time"), subject)
    used = np.broadcast_to(needed, subject.shape)
    if (unknown := used & (rank < 0)).any():
        raise DataError(
            f"time {name!r} is missing in {source.name_rows(unknown)}. Fill it in, or drop the rows."
        )
    known = (subject >= 0) & (rank >= 0)
    repeated = known & pd.Index(subject * len(labels) + rank).where(known, -1).duplicated(keep=False)
    if repeated.any():
        first = int(repeated.argmax())
        raise DataError(
            f"{source.name_rows(repeated)} repeat a subject and a visit, such as subject "
            f"{source.argument(groups, 'groups').iloc[first]} at {name} = {labels[rank[first]]}. Keep one "
            "row for each subject and visit; if ids restart in each site or arm, combine the two into one id."
        )
    (subject, _), (visit, kept) = (_close_gaps(codes, used) for codes in (subject, rank))
    return Visits(subject, visit, tuple(labels[at] for at in kept), name, ordered, kept - kept[0])


def _close_gaps(codes: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    present = np.bincount(codes[used]) > 0
    closed = np.full(len(codes), -1)
    closed[used] = (np.cumsum(present) - 1)[codes[used]]
    return closed, np.flatnonzero(present)


def _rank_visits(name: str, column: pd.Series, subject: np.ndarray) -> tuple[np.ndarray, list[Any], bool]:
    """Each row's position among the sorted labels, the labels, and whether their order is known."""
    if types.infer_dtype(column) in ("datetime64", "datetime", "date", "timedelta64", "timedelta", "period"):
        codes, dates = pd.factorize(column, sort=True)
        return codes, list(dates), True
    variable = read_column(name, column)
    if variable.levels is None:
        codes, numbers = pd.factorize(variable.values, sort=True)
        return codes, [int(x) if x.is_integer() else x for x in numbers.tolist()], True
    labels = list(variable.levels)
    codes = np.where(variable.missing, -1, variable.values).astype(np.intp)
    text = [str(label) for label in labels]
    matches = [match for label in text if (match := _NUMBERED.fullmatch(label.strip()))]
    times = [float(match[2]) for match in matches]
    is_alphabetical = text == sorted(text)
    if variable.is_boolean or len(labels) == 1 or (variable.ordered and not is_alphabetical):
        return codes, labels, True
    # File readers put categories in alphabetical order, or as they come, so numbers in the labels outrank
    # that.
    if len(set(times)) == len(labels) and len(set(map(_wording, matches))) == 1:
        order = np.argsort(times)
        return np.append(np.argsort(order), -1)[codes], [labels[at] for at in order], True
    if is_alphabetical:
        return codes, labels, variable.ordered and not _is_shuffled(matches)
    steps = pd.Series(codes[codes >= 0]).groupby(subject[codes >= 0]).diff()
    is_as_they_came = (np.diff(pd.unique(codes[codes >= 0])) > 0).all() and (steps < 0).any()
    return codes, labels, not (is_as_they_came or _is_shuffled(matches))


def _is_shuffled(numbered: list[re.Match[str]]) -> bool:
    """Whether labels of one wording, among others such as "Baseline", are out of their numbers' order."""
    times: dict[tuple[str, str], list[float]] = {}
    for match in numbered:
        times.setdefault(_wording(match), []).append(float(match[2]))
    return any(each != sorted(each) for each in times.values())


def _wording(match: re.Match[str]) -> tuple[str, str]:
    return match[1].strip().lower(), match[3].strip().lower().rstrip("s")
