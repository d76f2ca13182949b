"""Which start-stop rows belong to one subject."""

from __future__ import annotations

import numpy as np
import pandas as pd

from smmissing.data.follow_up import FollowUp
from smmissing.data.source import Source
from smmissing.errors import DataError
from smmissing.numerics.survival.risk_sets import CENSORED


def find_subjects(
    follow_up: FollowUp, source: Source, stated: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray | None:
    """Return subject codes from zero, or None if each row is a subject.

    Unless subjects are `stated`, they are the `groups`, if the rows of most groups follow one another.
    """
    codes = groups if stated is None else stated
    if codes is None or (stated is None and follow_up.start is None):
        return None
    start = np.zeros(len(codes)) if follow_up.start is None else follow_up.start
    order = np.lexsort((follow_up.stop, start, codes))
    is_sequel, overlaps = np.diff(codes[order]) == 0, np.zeros(len(codes), dtype=bool)
    overlaps[order[1:]] = is_sequel & (start[order[1:]] < follow_up.stop[order[:-1]])
    if stated is None and 2 * len(np.unique(codes[overlaps])) >= (np.bincount(codes) > 1).sum():
        return None
    if overlaps.any():
        raise DataError(
            f"Intervals overlap: {source.name_rows(overlaps)} start before the same subject's previous row "
            "stops, so that the subject would be at risk twice. Correct the times. If groups are clusters of "
            "several subjects, name the column that identifies a subject as subject=."
        )
    return np.asarray(pd.factorize(codes)[0]) if is_sequel.any() else None


def first_rows(subjects: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return, for each row, the row of its subject that has the least `time`."""
    order = np.lexsort((time, subjects))
    return order[np.searchsorted(subjects[order], subjects)]


def previous_rows(subjects: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return, for each row, its subject's row before it. A first row is its own."""
    order, previous = np.lexsort((time, subjects)), np.arange(len(time))
    is_sequel = np.diff(subjects[order]) == 0
    previous[order[1:][is_sequel]] = order[:-1][is_sequel]
    return previous


def require_subjects(follow_up: FollowUp) -> None:
    """Refuse rows that are evidently pieces of subjects who have not been identified."""
    if follow_up.start is None:
        return
    starts = pd.Series(follow_up.start[follow_up.start > follow_up.start.min()]).value_counts()
    stops = pd.Series(follow_up.stop[follow_up.status == CENSORED]).value_counts()
    continued = np.minimum(starts, stops.reindex(starts.index, fill_value=0)).sum()
    if continued >= max(0.99 * starts.sum(), 20):
        raise DataError(
            f"{continued} rows start just when a censored row stops, so subjects have several rows. Missing "
            "values and curves belong to subjects: name the column that identifies them as subject=."
        )
