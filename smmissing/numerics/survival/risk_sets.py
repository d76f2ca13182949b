"""Who is at risk at each event time, and sums over them in linear time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from smmissing.errors import ConvergenceError

#: Statuses. Competing events have codes from 2.
CENSORED, EVENT = 0, 1
# Running sums add and remove rows. Within this range of log hazards they lose at most six digits.
_LAYER_WIDTH = 14.0
_MOST_LAYERS = 60


class HazardOverflowError(ConvergenceError):
    """The relative hazards are too far apart to be summed."""


class Spells(NamedTuple):
    """Intervals (start, stop] of follow-up. `start` is None if all are at risk from the origin."""

    start: np.ndarray | None
    stop: np.ndarray
    status: np.ndarray
    stratum: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Spells:
        start = None if self.start is None else self.start[rows]
        return Spells(start, self.stop[rows], self.status[rows], self.stratum[rows])


def sum_by(codes: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Sum each row of `values` by `codes`, giving shape (len(values), size)."""
    sums = np.empty((len(values), size))
    for total, row in zip(sums, values, strict=True):
        total[:] = np.bincount(codes, row, size)
    return sums


def running(values: np.ndarray) -> np.ndarray:
    """Return cumulative sums along the last axis, after a leading zero."""
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, out=sums[..., 1:])
    return sums


def _sorted_distinct(keys: np.ndarray) -> np.ndarray:
    """`numpy.unique` hashes whole numbers before it sorts them, which is slow when most are distinct."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]


def bisect(ordered: np.ndarray, keys: np.ndarray, side: Literal["left", "right"] = "left") -> np.ndarray:
    """Do the work of `numpy.searchsorted`, which in a long array is several times quicker for sorted keys."""
    if len(ordered) < 256 or len(keys) < 256:
        return np.searchsorted(ordered, keys, side)
    order, found = np.argsort(keys), np.empty(len(keys), dtype=np.intp)
    found[order] = np.searchsorted(ordered, keys[order], side)
    return found


class Timeline:
    """The distinct times at which `cause` occurs, stratum after stratum. Each is a slot.

    Attributes
    ----------
    times, strata : ndarray
        The time and the stratum of each slot.
    """

    def __init__(self, spells: Spells, cause: int = EVENT) -> None:
        self.cause, events = cause, np.flatnonzero(spells.status == cause)
        self._distinct = np.unique(spells.stop[events])
        self._keys = np.arange(1, len(self._distinct) + 1)
        if spells.stratum.any():
            self._keys = _sorted_distinct(self._key(spells.stratum[events], spells.stop[events], "right"))
        self.strata, ranks = np.divmod(self._keys, len(self._distinct) + 1)
        self.times = self._distinct[ranks - 1]

    def __len__(self) -> int:
        return len(self.times)

    def _key(self, stratum: np.ndarray, time: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
        return stratum * (len(self._distinct) + 1) + bisect(self._distinct, time, side)

    def slots_until(
        self, stratum: np.ndarray, time: np.ndarray, side: Literal["left", "right"] = "right"
    ) -> np.ndarray:
        """Count the slots up to each time in its stratum, those of earlier strata included."""
        keys = self._key(stratum, time, side)
        return bisect(self._keys, keys, "right") if self.strata.any() or stratum.any() else keys

    def opening(self, stratum: np.ndarray) -> np.ndarray:
        """Return the first slot of each stratum."""
        return np.searchsorted(self.strata, np.arange(stratum.max(initial=0) + 1))[stratum]

    def place(self, spells: Spells) -> PlacedSpells:
        stratum, start = spells.stratum, spells.start
        first = self.opening(stratum) if start is None else self.slots_until(stratum, start)
        last = self.slots_until(stratum, spells.stop)
        return PlacedSpells(self, spells, [RiskSpan(slice(None), first, last)])


class SubdistributionTimeline(Timeline):
    """After a competing event a row stays at risk, by its chance of being uncensored (Fine and Gray 1999)."""

    def __init__(self, spells: Spells, weights: np.ndarray) -> None:
        super().__init__(spells)
        self._censoring = Timeline(spells, CENSORED)
        placed = self._censoring.place(spells)
        lost = np.bincount(placed.event_slots, weights[placed.events], len(self._censoring))
        at_risk = RiskSets(placed, np.zeros(len(weights))).total(weights[None])[0]
        self._log_uncensored = running(np.log(np.maximum(1 - lost / at_risk, 1e-12)))

    def _uncensored(self, stratum: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return the Kaplan-Meier chance of not being censored before `time`."""
        now, origin = self._censoring.slots_until(stratum, time, "left"), self._censoring.opening(stratum)
        return np.exp(self._log_uncensored[now] - self._log_uncensored[origin])

    def place(self, spells: Spells) -> PlacedSpells:
        (own,), rows = super().place(spells).stretches, np.flatnonzero(spells.status > EVENT)
        stratum = spells.stratum[rows]
        by_row = 1 / self._uncensored(stratum, spells.stop[rows])
        by_slot = self._uncensored(self.strata, self.times)
        return PlacedSpells(
            self, spells, [own, RiskSpan(rows, own.last[rows], self.opening(stratum + 1), by_row, by_slot)]
        )


class RiskSpan(NamedTuple):
    """Some `rows`, each at risk in the slots from `first` to before `last`, with weight by_row * by_slot."""

    rows: np.ndarray | slice
    first: np.ndarray
    last: np.ndarray
    by_row: np.ndarray | float = 1.0
    by_slot: np.ndarray | float = 1.0

    def total(self, values: np.ndarray, n_slots: int) -> np.ndarray:
        """Sum `values`, of shape (k, rows), over the rows at risk in each slot."""
        changes = sum_by(self.last, values, n_slots + 1)
        if self.first.any():
            changes -= sum_by(self.first, values, n_slots + 1)
        np.cumsum(changes[:, :0:-1], axis=1, out=changes[:, :0:-1])
        return changes[:, 1:]


@dataclass(frozen=True, eq=False)
class PlacedSpells:
    """Spells on a timeline, which may have been made from other spells."""

    timeline: Timeline
    spells: Spells
    stretches: list[RiskSpan]

    @property
    def has_event(self) -> np.ndarray:
        return self.spells.status == self.timeline.cause

    @cached_property
    def events(self) -> np.ndarray:
        """The rows that end in the timeline's cause, in the order of their slots."""
        rows = np.flatnonzero(self.has_event)
        return rows[np.argsort(self.stretches[0].last[rows])]

    @cached_property
    def event_slots(self) -> np.ndarray:
        """Each event's slot. A time that is not on the timeline takes a neighbour in its stratum."""
        opening = self.timeline.opening(self.spells.stratum[self.events])
        return np.maximum(self.stretches[0].last[self.events] - 1, opening).clip(max=len(self.timeline) - 1)

    @cached_property
    def is_on_time(self) -> np.ndarray:
        """Marks the events whose slot has their own time and stratum."""
        slots, rows, timeline = self.event_slots, self.events, self.timeline
        is_same = timeline.times[slots] == self.spells.stop[rows]
        return is_same & (timeline.strata[slots] == self.spells.stratum[rows])


class RiskSets:
    """Placed rows with relative hazards exp(eta), in each slot measured in units of exp(level).

    Rows of very different hazards are summed in separate layers, so nothing overflows or cancels. Too many
    layers raise `HazardOverflowError`. Give `level` to use the units of other rows.
    """

    def __init__(self, placed: PlacedSpells, eta: np.ndarray, level: np.ndarray | None = None) -> None:
        self.placed, self.eta, self._size = placed, eta, len(placed.timeline)
        layers = [layer for stretch in placed.stretches for layer in _split(stretch, eta)]
        tops = [np.full(self._size, top) for top, _ in layers]
        # In a slot where a layer has nobody, its running sum holds only rounding error.
        for top, (_, layer) in zip(tops, layers, strict=True) if len(layers) > 1 else ():
            top[layer.total(np.ones((1, len(layer.last))), self._size)[0] == 0] = -np.inf
        self.level = np.max(tops, axis=0) if level is None else level
        self._layers = [
            layer._replace(by_slot=layer.by_slot * np.exp(np.minimum(top - self.level, 100)))
            for top, (_, layer) in zip(tops, layers, strict=True)
        ]

    @cached_property
    def at_event(self) -> np.ndarray:
        """The relative hazard of each row that has an event, in that event's slot."""
        placed = self.placed
        return (
            np.exp(np.minimum(self.eta[placed.events] - self.level[placed.event_slots], 100))
            * placed.is_on_time
        )

    def total(self, values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Sum hazard times weights times `values`, of shape (k, rows), over each slot's risk set."""
        weights = np.broadcast_to(weights, len(self.eta))
        parts = []
        for layer in self._layers:
            parts.append(
                layer.total(values[:, layer.rows] * (layer.by_row * weights[layer.rows]), self._size)
            )
            parts[-1] *= layer.by_slot
        return sum(parts[1:], parts[0])

    def accrue(self, increments: np.ndarray) -> np.ndarray:
        """Sum `increments`, of shape (k, slots), over each row's time at risk, times its hazard."""
        accrued = np.zeros((len(increments), len(self.eta)))
        for layer in self._layers:
            sums = running(increments * layer.by_slot)
            own = sums.take(layer.last, axis=1)
            if layer.first.any():
                own -= sums.take(layer.first, axis=1)
            own *= layer.by_row
            accrued[:, layer.rows] += own
        return accrued


def _split(stretch: RiskSpan, eta: np.ndarray) -> list[tuple[float, RiskSpan]]:
    """Return layers of similar `eta` with their greatest value, and exp(eta - that value) in `by_row`."""
    own = eta[stretch.rows]
    if not len(own):
        return []
    if np.ptp(own) <= _LAYER_WIDTH:
        return [(own.max(), stretch._replace(by_row=stretch.by_row * np.exp(own - own.max())))]
    depths = np.floor((own.max() - own) / _LAYER_WIDTH)
    if len(distinct := np.unique(depths)) > _MOST_LAYERS or not np.isfinite(depths).all():
        raise HazardOverflowError(
            "The hazards overflow: the rows' log hazard ratios lie thousands apart. Look for miscoded "
            "values, or transform a skewed covariate."
        )
    rows, by_row = np.arange(len(eta))[stretch.rows], np.broadcast_to(stretch.by_row, len(own))
    layers = []
    for members in (np.flatnonzero(depths == depth) for depth in distinct):
        top, first, last = own[members].max(), stretch.first[members], stretch.last[members]
        relative = by_row[members] * np.exp(own[members] - top)
        layers.append((top, RiskSpan(rows[members], first, last, relative, stretch.by_slot)))
    return layers
