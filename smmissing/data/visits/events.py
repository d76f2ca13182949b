"""Each subject's intercurrent event, from the option ``assume``."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.source import Source, as_frame
from smmissing.data.visits.panel import Panel
from smmissing.errors import DataError
from smmissing.numerics.strategies import MAR, STRATEGIES

#: A strategy, the name of a column of strategies, or a table of subject, visit and strategy.
Assume: TypeAlias = str | pd.DataFrame
AfterEvent = Literal["keep", "discard"]
_CHOICES = ", ".join(map(repr, STRATEGIES))


def last_observed(values: np.ndarray) -> np.ndarray:
    """Return each subject's last visit with a value, or -1."""
    return np.where(np.isnan(values), -1, np.arange(values.shape[1])).max(axis=1)


def read_events(
    assume: Assume, panel: Panel, ids: pd.Series, dropout: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each subject's strategy, and the first visit that it governs: past the last if there is none.

    `ids` has the user's id for each supplied row, and is categorical in a resample, which lacks some of them.
    An event without a visit falls at the subject's `dropout`.
    """
    if not isinstance(assume, str):
        return _from_table(assume, panel, ids, dropout)
    if assume in STRATEGIES:
        return np.full(panel.n_subjects, assume), dropout
    if assume not in panel.supplied:
        raise ValueError(f"assume must be one of {_CHOICES}, a column of those, or a table; not {assume!r}.")
    return _from_column(assume, panel, dropout)


def _strategies(source: Source, name: str) -> np.ndarray:
    """Return a column as strategies, with empty text where it is blank."""
    codes, labels = pd.factorize(source.column(name))
    names = np.array([*(str(label).strip() for label in labels), ""])[codes]
    if (unknown := ~np.isin(names, ["", *STRATEGIES])).any():
        raise DataError(
            f"{name!r} has the strategy {str(names[unknown][0])!r} or the like in "
            f"{source.name_rows(unknown)}. Use one of {_CHOICES}, or leave it blank."
        )
    return names


def _from_column(name: str, panel: Panel, dropout: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cells, has_row = np.append(_strategies(panel.supplied, name), "")[panel.rows], panel.rows >= 0
    # Where "mar" fills the rows before another strategy, it marks no event.
    departs = ~np.isin(cells, ["", MAR])
    marked = np.where(departs.any(axis=1, keepdims=True), departs, cells == MAR)
    first = np.where(marked.any(axis=1), marked.argmax(axis=1), panel.n_visits)
    strategy = np.column_stack([cells, np.full(len(cells), MAR)])[np.arange(len(cells)), first]
    after = np.arange(panel.n_visits) >= first[:, None]
    if (unsteady := (after & has_row & (cells != strategy[:, None])).any(axis=1)).any():
        raise DataError(
            f"{name!r} stops or changes its strategy for {panel.name_subjects(unsteady)}. Fill it in on "
            "every row from the event on, or give assume a table of subject, visit and strategy."
        )
    if not (~after & has_row)[marked.any(axis=1)].any():
        return strategy, dropout
    is_blank_before = (~after & has_row & (cells == MAR)).sum() == 0
    return strategy, first if is_blank_before else np.where(strategy == MAR, panel.n_visits, first)


def _from_table(
    given: pd.DataFrame, panel: Panel, ids: pd.Series, dropout: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    frame, strategy = as_frame(given), np.full(panel.n_subjects, MAR)
    subject, time = str(ids.name), panel.visits.name
    if not {subject, time, "strategy"} <= set(frame.columns):
        raise DataError(
            f"A table of events needs the columns {subject!r}, {time!r} and 'strategy', but has "
            f"{list(frame.columns)}. Leave {time!r} blank for an event at dropout."
        )
    if frame.empty:
        return strategy, np.full(panel.n_subjects, panel.n_visits)
    table, listed = Source(frame), pd.Index(frame[subject].to_numpy(dtype=object))
    names, known = _strategies(table, "strategy"), ids.astype("category").cat.categories
    for fault, mask, remedy in (
        ("no strategy", names == "", f"Use one of {_CHOICES}."),
        (f"a repeated {subject}", listed.duplicated(keep=False), "Keep each subject's first event."),
        (f"a subject whose {subject} is not in the data", ~listed.isin(known), "Check its type."),
    ):
        if mask.any():
            raise DataError(f"The table of events has {fault} in {table.name_rows(mask)}. {remedy}")
    row = listed.get_indexer(ids.to_numpy(dtype=object)[panel.rows.max(axis=1)])
    first = np.append(_positions(table, time, panel), panel.n_visits)[row]
    return np.append(names, MAR)[row], np.where(first < 0, dropout, first)


def _positions(table: Source, time: str, panel: Panel) -> np.ndarray:
    """Return each event's visit, or -1 if it is blank. A time between two visits counts for the later."""
    column, labels = table.column(time), pd.Index(panel.labels)
    given = column.notna().to_numpy()
    positions, times = np.full(len(column), -1), pd.Index(column[given].tolist())
    if types.is_numeric_dtype(labels) and types.is_numeric_dtype(times):
        positions[given] = labels.searchsorted(times)
    else:
        positions[given] = labels.get_indexer(times)
    if (unknown := given & (positions < 0)).any():
        raise DataError(
            f"The table of events has a {time} that is none of {list(labels)} in {table.name_rows(unknown)}. "
            "Give the first visit that each event affects."
        )
    return positions
