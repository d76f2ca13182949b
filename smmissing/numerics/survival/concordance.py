"""Harrell's concordance index in O(n log n)."""

from __future__ import annotations

import numpy as np

from smmissing.numerics.survival.risk_sets import PlacedSpells, running


def weight_below(
    values: np.ndarray, weights: np.ndarray, first: np.ndarray, last: np.ndarray, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each range of positions from `first` to before `last`, sum the weights of values below its limit.

    A value at the limit counts half. The ranges' whole weights are returned too. All ranges descend a wavelet
    matrix together (Claude, Navarro and Ordóñez 2015), one bit of the values' ranks at a time.
    """
    whole = running(weights)
    distinct, ranks = np.unique(values, return_inverse=True)
    bounds = np.array([np.searchsorted(distinct, limits), np.searchsorted(distinct, limits, "right")])
    ends, below = np.array([[first] * 2, [last] * 2]), np.zeros(bounds.shape)
    for bit in reversed(range(len(distinct).bit_length())):
        is_low, goes_high = (ranks >> bit) & 1 == 0, (bounds >> bit) & 1 == 1
        lows, mass = np.r_[0, np.cumsum(is_low)], running(weights * is_low)
        below += goes_high * (mass[ends[1]] - mass[ends[0]])
        ends = np.where(goes_high, lows[-1] + ends - lows[ends], lows[ends])
        order = np.argsort(~is_low, kind="stable")
        ranks, weights = ranks[order], weights[order]
    return below.mean(axis=0), whole[last] - whole[first]


class Ranking:
    """Rows with a risk score. A pair is comparable if one has its event while the other goes on at risk."""

    def __init__(self, placed: PlacedSpells, score: np.ndarray) -> None:
        own, *after_competing = placed.stretches
        self.placed, self.score, self.first, self.last = placed, score.round(10), own.first, own.last.copy()
        self.last[placed.events] -= placed.is_on_time
        # Under the subdistribution hazard a competing event is no event, ever (Wolbers et al. 2009).
        for stretch in after_competing:
            self.last[stretch.rows] = stretch.last

    def concordance(self, weights: np.ndarray) -> float:
        concordant, comparable = self.against(self, weights) @ weights
        return float(concordant / comparable)

    def against(self, others: Ranking, weights: np.ndarray) -> np.ndarray:
        """Return the weight of `others` that is concordant, and that is comparable, with each row.

        The shape is (2, rows). A pair counts from both of its sides.
        """
        events, slots = others.placed.events, others.placed.event_slots
        spans = np.searchsorted(slots, self.first), np.searchsorted(slots, self.last)
        counts = np.array(weight_below(-others.score[events], weights[events], *spans, -self.score))
        events, slots = self.placed.events, self.placed.event_slots
        for sign, edge in ((1, others.last), (-1, others.first)):
            if edge.any():
                order = np.argsort(edge)
                spans = np.searchsorted(edge[order], slots, "right"), np.full(len(slots), len(edge))
                found = weight_below(others.score[order], weights[order], *spans, self.score[events])
                counts[:, events] += sign * np.array(found)
        return counts
