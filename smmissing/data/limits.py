"""What is known of a value that is missing: its bracket, or a condition that it meets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.constants import golden_ratio

_FEWEST_INSIDE = 5


@dataclass(frozen=True, eq=False)
class Requirement:
    """In `rows`, the condition `holds` of the variable `name` and the observed `others`."""

    name: str
    holds: Callable[[Mapping[str, np.ndarray]], np.ndarray]
    rows: np.ndarray
    others: Mapping[str, np.ndarray]

    def take(self, rows: np.ndarray) -> Requirement:
        return replace(self, rows=self.rows[rows], others={k: v[rows] for k, v in self.others.items()})

    def allows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        allowed, bound = np.ones(values.shape, dtype=bool), self.rows[rows] & np.isfinite(values)
        if bound.any():
            others = {name: column[rows[bound]] for name, column in self.others.items()}
            allowed[bound] = self.holds({**others, self.name: values[bound]})
        return allowed


@dataclass(frozen=True, eq=False)
class Limits:
    """The values that each row's missing cell may take.

    Attributes
    ----------
    lower, upper : ndarray
        Infinite where an end is open.
    start : ndarray
        A value within the limits in each row that they restrict, and NaN in the others.
    requirements : tuple of Requirement
        What recorded answers imply about a filter question.
    """

    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray
    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def unrestricted(cls, size: int) -> Limits:
        return cls(np.full(size, -np.inf), np.full(size, np.inf), np.full(size, np.nan))

    @property
    def restricted(self) -> np.ndarray:
        """Marks the rows in which a missing value is partly known."""
        return ~np.isnan(self.start)

    @property
    def bracketed(self) -> np.ndarray:
        """Marks the rows in which a missing value has a lower or an upper limit."""
        return self.restricted & (np.isfinite(self.lower) | np.isfinite(self.upper))

    def beyond(self, observed: np.ndarray) -> np.ndarray:
        """Mark the rows whose bracket holds next to no `observed` value, as that of a top code does."""
        return self.bracketed & (_inside(self.lower, self.upper, np.sort(observed))[1] < _FEWEST_INSIDE)

    def contains(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Mark the `values` that are possible at the positions `rows`. The two are broadcast."""
        values, rows = np.broadcast_arrays(values, rows)
        inside = (values >= self.lower[rows]) & (values <= self.upper[rows])
        for requirement in self.requirements:
            inside &= requirement.allows(values, rows)
        return inside

    def take(self, rows: np.ndarray) -> Limits:
        requirements = tuple(requirement.take(rows) for requirement in self.requirements)
        return Limits(self.lower[rows], self.upper[rows], self.start[rows], requirements)


def evenly_spread(count: int) -> np.ndarray:
    """Return numbers inside the unit interval, in no order, that cover it evenly."""
    # Multiples of the golden ratio spread evenly over the unit interval, in any number.
    return (0.5 + golden_ratio * np.arange(count)) % 1


def values_within(lower: np.ndarray, upper: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return a value in each bracket: an observed one if it holds a few, or else one from an even spread."""
    share, seen = evenly_spread(len(lower)), np.sort(observed)
    known = np.r_[seen, lower[np.isfinite(lower)], upper[np.isfinite(upper)]]
    tail = -np.log(share) * (known.std() or abs(known[0]) or 1.0)
    low = np.where(np.isinf(lower) & (known.min() >= 0), 0.0, lower)
    with np.errstate(invalid="ignore"):
        values = np.select(
            [np.isinf(low), np.isinf(upper)], [upper - tail, low + tail], low + share * (upper - low)
        )
    if not len(seen):
        return values
    if (seen % 1 == 0).all():
        whole = np.clip(np.round(values), np.ceil(lower), np.floor(upper))
        values = np.where(whole >= lower, whole, values)
    first, count = _inside(lower, upper, seen)
    return np.where(
        count >= _FEWEST_INSIDE, seen.take(first + (share * count).astype(np.intp), mode="clip"), values
    )


def _inside(lower: np.ndarray, upper: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first position and the count of sorted values in each bracket, less an open one's end."""
    first = np.where(np.isinf(upper), np.searchsorted(seen, lower, "right"), np.searchsorted(seen, lower))
    last = np.where(np.isinf(lower), np.searchsorted(seen, upper), np.searchsorted(seen, upper, "right"))
    return first, last - first
