"""Variables that are shifts of one series, such as x and lag(x), and so hold the same values."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from smmissing.data.panel import PanelSource
from smmissing.data.source import Source


@dataclass(frozen=True, eq=False)
class Tie:
    """The incomplete shifts of one series, newest first.

    A value is modelled once, in the first row that reads it. The models of older shifts therefore describe
    only the start of a run of rows: its initial conditions.

    Attributes
    ----------
    keys : ndarray of shape (shifts, rows)
        Cells with the same key hold the same value.
    phases : ndarray of shape (shifts, rows)
        No row reads two values of the same phase.
    """

    names: tuple[str, ...]
    keys: np.ndarray
    phases: np.ndarray

    @cached_property
    def leaders(self) -> np.ndarray:
        """For each cell, the flat position of the one in which its value is modelled."""
        _, first, inverse = np.unique(self.keys.ravel(), return_index=True, return_inverse=True)
        return first[inverse].reshape(self.keys.shape)

    @cached_property
    def leads(self) -> np.ndarray:
        return self.leaders == np.arange(self.keys.size).reshape(self.keys.shape)

    def align(self, values: MutableMapping[str, np.ndarray]) -> None:
        """Give every cell its leader's value."""
        if all(name in values for name in self.names):
            shared = np.concatenate([values[name] for name in self.names])[self.leaders]
            values.update(zip(self.names, shared, strict=True))

    def take(self, rows: np.ndarray) -> Tie:
        return replace(self, keys=_by_copy(self.keys[:, rows], rows), phases=self.phases[:, rows])


def _by_copy(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Give each copy of a unit in a resample a series of its own."""
    copies = pd.Series(rows).groupby(rows).cumcount().to_numpy()
    return keys * (copies.max() + 1) + copies


def find_ties(source: Source, names: Iterable[str]) -> tuple[Tie, ...]:
    """Return a tie for each series of which `names` has several incomplete shifts."""
    if not isinstance(source, PanelSource):
        return ()
    series: dict[str, dict[int, str]] = {}
    for name in names:
        if source.variable(name).missing.any():
            column, lag = source.shift(name)
            series.setdefault(column, {})[lag] = name
    ties = []
    for shifts in (shifts for shifts in series.values() if len(shifts) > 1):
        lags = np.sort(list(shifts))
        times = source.times - lags[:, None] - source.span[0]
        keys = _by_copy(source.units * (source.span[1] - source.span[0] + 1) + times, source.rows)
        ties.append(Tie(tuple(shifts[lag] for lag in lags), keys, times % (np.ptp(lags) + 1)))
    return tuple(ties)


def older_shifts(ties: Iterable[Tie]) -> list[str]:
    """Return the variables that earlier rows mostly determine, oldest first. They are modelled first."""
    ranked = [(-age, name) for tie in ties for age, name in enumerate(tie.names) if age]
    return [name for _, name in sorted(ranked)]


def complete_lags(source: Source, outcome: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return those of `names` that are complete, and are earlier values of a series in the `outcome`."""
    if not isinstance(source, PanelSource):
        return []
    newest = dict(sorted(map(source.shift, outcome), reverse=True))
    shifts = {name: source.shift(name) for name in names if not source.variable(name).missing.any()}
    return [name for name, (series, lag) in shifts.items() if lag > newest.get(series, lag)]


def with_first_values(source: Source, names: Iterable[str]) -> tuple[Source, list[str]]:
    """Add each unit's first value of `names`, as initial conditions, and return the new variables' names."""
    added = []
    for name in names:
        assert isinstance(source, PanelSource)
        first = pd.Series(source.times).groupby(source.units).transform("idxmin").to_numpy()
        variable = source.variable(name)
        if np.ptp(variable.values[first]) > 0:
            source, own = source.with_variable(f"first_{name}", variable.values[first], variable.levels)
            added.append(own)
    return source, added
