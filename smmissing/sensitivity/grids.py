"""Default grids: scaled to the data, and widened until the conclusion tips or a limit is reached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from smmissing.errors import SmmissingError
from smmissing.sensitivity.refits import Axis
from smmissing.sensitivity.surface import Inference, Point, Surface, nearest_root

_ROUND = np.array([1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8])
# A grid reaches this far past a tipping value. Rounding its step down takes back at most a quarter.
_BEYOND = 1.45
_RETREATS = 4


def round_down(value: float) -> float:
    """Return the largest round number that is at most `value`."""
    power = 10.0 ** np.floor(np.log10(value) + 1e-9)
    return float(f"{_ROUND[_ROUND * power <= value * (1 + 1e-8)].max() * power:.3g}")


def tipping_values(
    curve: Callable[[np.ndarray], Inference],
    low: float,
    high: float,
    alpha: float,
    sides: Sequence[int] = (-1, 1),
) -> tuple[float, float]:
    """Return where, nearest to zero, significance and the sign change; NaN for what does not.

    `sides` are the interval's limits to follow: -1 for the lower and 1 for the upper.
    """

    def limit(side: int, at: np.ndarray) -> np.ndarray:
        inference = curve(at)
        return inference.effect + side * inference.half_width(alpha)

    sign = nearest_root(lambda at: curve(at).effect, low, high)
    # Each limit is followed by itself: a short stretch between them could hide from a search for both.
    limits = [nearest_root(partial(limit, side), low, high) for side in sides]
    return min((root for root in limits if not np.isnan(root)), key=abs, default=np.nan), sign


class GridSearch:
    """Exact fits along one axis, from zero outwards, until they enclose its tipping values.

    Attributes
    ----------
    curve : Surface
    notes : list of str
        Why the search stopped short, if it did.
    """

    def __init__(self, fit: Callable[[Point], np.ndarray], axis: Axis, alpha: float, first: int = 1) -> None:
        self.curve, self._axis, self._alpha = Surface(fit, [axis.pace], [[0.0]], axis.is_rough), axis, alpha
        self._nodes, self._walls = self.curve.nodes[0], {-1: axis.limit, 1: axis.limit}
        self._failures: dict[int, str] = {}
        start = self._exact(0.0)
        if not (self._extend(first, axis.step) or self._extend(-first, axis.step)):
            raise self._error
        rises = (self._exact(self._nodes[1]).effect - start.effect) * self._nodes[1] > 0
        to_null, sign = (-1 if rises == (start.effect > 0) else 1), np.sign(start.effect)
        self.sides = [to_null]
        self.notes: list[str] = []
        self._widen(to_null, lambda at: sign * at.effect)
        if start.margin(alpha) <= 0:
            self.sides.append(-to_null)
            self._widen(-to_null, lambda at: at.half_width(alpha) - sign * at.effect)

    def _exact(self, amount: float) -> Inference:
        return Inference.unpack(self.curve.fit((amount,)))

    def reach(self, side: int) -> float:
        """Return the distance of the farthest node on one side."""
        return max(side * node for node in self._nodes)

    def _extend(self, side: int, distance: float) -> bool:
        """Add a node at `distance`, or nearer if the model cannot be fitted there."""
        for _ in range(_RETREATS):
            try:
                self._exact(side * distance)
            except SmmissingError as error:
                self._error, self._failures[side] = error, f"at {side * distance:.3g} the fit failed. {error}"
                self._walls[side] = self.reach(side)
                distance = (distance + self.reach(side)) / 2 if self.reach(side) else distance / 4
            else:
                self._nodes.append(side * distance)
                return True
        return False

    def _widen(self, side: int, distance_to_go: Callable[[Inference], np.ndarray]) -> None:
        """Go out on one side until `distance_to_go` is negative, aiming by a secant."""
        pace, at_zero = self._axis.pace, distance_to_go(self._exact(0.0))
        while distance_to_go(self._exact(side * self.reach(side))) > 0:
            if self.reach(side) >= self._walls[side]:
                if side in self._failures:
                    self.notes.append(f"The grid was widened no further, because {self._failures[side]}")
                else:
                    self.notes.append(f"The grid was widened to its limit, {side * self._axis.limit:.3g}.")
                return
            known = side * self.reach(side) or self._nodes[1]
            distances = np.linspace(0, self._walls[side], 201)[1:]
            paces = pace(np.r_[0, known, side * distances])
            slope = (distance_to_go(self._exact(known)) - at_zero) / (paces[1] - paces[0])
            enough = distances[at_zero + slope * (paces[2:] - paces[0]) < 0]
            wanted = max(_BEYOND * enough[0], 1.6 * self.reach(side)) if len(enough) else np.inf
            self._extend(side, wanted if wanted < 0.8 * self._walls[side] else self._walls[side])

    def _tips(self, side: int) -> tuple[float, float]:
        low, high = sorted((0.0, side * self.reach(side)))
        return tipping_values(self.curve, low, high, self._alpha)

    def grid(self, points: int) -> np.ndarray:
        """Return evenly spaced values, zero among them, that cover the tipping values."""
        needed, room = {-1: 0.0, 1: 0.0}, {-1: 0.0, 1: 0.0}
        for side in self.sides:
            significance, sign = np.abs(self._tips(side))
            farthest = sign if side == self.sides[0] else significance
            room[side] = float(np.fmin(_BEYOND * farthest, self.reach(side)))
            needed[side] = float(
                np.nan_to_num(np.fmax(significance, sign) if np.isnan(farthest) else farthest)
            )
        if not any(room.values()):
            room = {side: self.reach(side) for side in room}
        below = round((points - 1) * room[-1] / (room[-1] + room[1]))
        below = int(np.clip(below, room[-1] > 0, points - 1 - (room[1] > 0)))
        counts = {-1: below, 1: points - 1 - below}
        step = max(room[side] / counts[side] for side in room if counts[side])
        step = min(step, *(self.reach(side) / counts[side] for side in room if counts[side]))
        digit = 10.0 ** np.floor(np.log10(step) - 1)
        for rounded in (round_down(step), np.floor(step / digit) * digit):
            if all(rounded * counts[side] >= 1.01 * needed[side] for side in room):
                step = rounded
                break
        grid = np.array([float(f"{step * k:.12g}") for k in range(-below, points - below)])
        # Even spacing gives way where it would leave out a tipping value.
        if -grid[0] < needed[-1]:
            grid[0] = -room[-1]
        if grid[-1] < needed[1]:
            grid[-1] = room[1]
        return grid

    def half_width(self) -> float:
        """Return how far, each way, a two-dimensional grid should reach."""
        significance = np.fmin.reduce([abs(self._tips(side)[0]) for side in self.sides])
        return float(
            np.fmin(2 * significance, max(map(self.reach, self.sides)) * _BEYOND).clip(max=self._axis.limit)
        )
