"""What the ties among a variable's observed values say of its kind."""

from __future__ import annotations

from typing import Any

import numpy as np

from smmissing.distributions.bins import MOST_CELLS


def commonest(observed: np.ndarray) -> Any:
    distinct, counts = np.unique(observed, return_counts=True)
    return distinct[counts.argmax()]


def is_count(observed: np.ndarray) -> bool:
    return bool(observed.min() >= 0 and not (observed % 1).any())


def is_open_count(observed: np.ndarray) -> bool:
    """Whether the values are counts that thin out at the top, as a score with a last value does not."""
    return is_count(observed) and not is_well_filled((observed == observed.max()).sum(), len(observed))


def is_lumpy(observed: np.ndarray) -> bool:
    """Whether a numeric variable has few values, or ties that no density could give."""
    counts = np.sort(np.unique(observed, return_counts=True)[1])
    if len(counts) <= min(MOST_CELLS, len(observed) / 4):
        return True
    typical = counts[int(0.85 * (len(counts) - 1))]
    return bool(counts[-1] >= max(6, 0.03 * len(observed), min(4 * typical, 0.15 * len(observed))))


def has_point_mass_at_end(observed: np.ndarray) -> bool:
    """Whether the least or the greatest value is very common, beside many that are not."""
    mass = commonest(observed)
    rest = observed[observed != mass]
    is_at_end = mass in (observed.min(), observed.max())
    return is_at_end and is_lumpy(observed) and len(np.unique(rest)) > 10 and not is_lumpy(rest)


def is_crowded(values: np.ndarray) -> bool:
    """Whether many rows share the few values at one end, on each of which a spline density could spike."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(max(counts[:3].sum(), counts[-3:].sum()) >= max(12, 0.075 * len(values)))


def is_well_filled(count: Any, size: int) -> Any:
    """Whether so many rows share an extreme value that it ends the scale, which nothing may pass."""
    return count > max(0.03 * size, 2)
