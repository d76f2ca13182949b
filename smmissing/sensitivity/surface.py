"""An estimate as a smooth function of one or two sensitivity parameters, from a few exact fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from smmissing.results.hypotheses import critical_value

#: Exact fits along each of one or of two axes, beyond which a surface is refined no further.
MOST_NODES = {1: 33, 2: 11}
Point = tuple[float, ...]


class Inference(NamedTuple):
    """Estimates, less their null value, with standard errors and degrees of freedom."""

    effect: np.ndarray
    error: np.ndarray
    df: np.ndarray

    @classmethod
    def unpack(cls, parts: np.ndarray) -> Inference:
        """Invert `pack`, along the last axis."""
        effect, variance, spread, rest = np.moveaxis(parts, -1, 0)
        variance = np.maximum(variance, np.finfo(float).tiny)
        with np.errstate(divide="ignore", over="ignore"):
            return cls(effect, np.sqrt(variance), 1 / np.clip((spread / variance) ** 2 + rest, 0, 1))

    def half_width(self, alpha: float) -> np.ndarray:
        return critical_value(alpha, np.ravel(self.df)).reshape(np.shape(self.df)) * self.error

    def margin(self, alpha: float) -> np.ndarray:
        """How far the interval is from the null value: positive when it excludes it."""
        return np.abs(self.effect) - self.half_width(alpha)


def pack(effect: float, variance: float, df: float, spread: float) -> np.ndarray:
    """Return the parts to interpolate. For a linear model under mi, all but a sliver of the df are quadratic.

    `spread` is the variance between imputations over sqrt(m - 1), which sets most of the df; or else 0.
    """
    return np.array([effect, variance, spread, 1 / df - (spread / variance) ** 2])


@lru_cache(maxsize=16)
def _cardinal_splines(nodes: tuple[float, ...], is_rough: bool) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that gives each node's weight in the interpolated values."""
    from scipy.interpolate import make_interp_spline

    # One cubic through noisy values at close nodes swings widely, where a natural spline does not.
    ends = "natural" if is_rough and len(nodes) > 3 else None
    return make_interp_spline(nodes, np.eye(len(nodes)), min(len(nodes) - 1, 3), bc_type=ends)


@dataclass
class Surface:
    """A cubic spline through exact fits on a grid of nodes.

    Attributes
    ----------
    fit : callable
        Gives the packed parts at a point, and remembers them.
    paces : sequence of callable
        For each axis, an increasing function of the parameter in which the estimate is nearly linear.
    nodes : list of list
        For each axis, its nodes in the order in which they were added.
    is_rough : bool
        Whether the fits carry noise of their own.
    """

    fit: Callable[[Point], np.ndarray]
    paces: Sequence[Callable[[np.ndarray], np.ndarray]]
    nodes: list[list[float]]
    is_rough: bool = False

    def __call__(self, *grids: np.ndarray) -> Inference:
        """Evaluate at every combination of the `grids`, one for each axis."""
        nodes = [sorted(axis) for axis in self.nodes]
        parts = np.reshape([self.fit(point) for point in product(*nodes)], (*map(len, nodes), -1))
        for axis, (at, pace, grid) in enumerate(zip(nodes, self.paces, grids, strict=True)):
            paces = pace(np.concatenate([at, grid]))
            weights = _cardinal_splines(tuple(paces[: len(at)]), self.is_rough)(paces[len(at) :])
            parts = (weights @ parts.swapaxes(axis, -2)).swapaxes(axis, -2)
        return Inference.unpack(parts)

    def refine(
        self, grids: Sequence[np.ndarray], alpha: float, tolerance: Callable[[], float], fewest: int
    ) -> float:
        """Add nodes until each axis's newest one has moved the interval by little. Return by how much.

        The change is in standard errors. It overstates the error that remains, as that node is then in use.
        Each axis gets at least `fewest` nodes.
        """
        spans = [np.linspace(grid.min(), grid.max(), 65 if np.ptp(grid) else 1) for grid in grids]
        most = [max(MOST_NODES[len(grids)], len(nodes) + 4) for nodes in self.nodes]
        while True:
            changes = [self._change(axis, spans, alpha, fewest) for axis in range(len(grids))]
            rough = [
                k for k, change in enumerate(changes) if change > tolerance() and len(self.nodes[k]) < most[k]
            ]
            if not rough:
                return max(changes)
            for axis in rough:
                pace = self.paces[axis]
                distance = np.abs(pace(spans[axis])[:, None] - pace(np.array(self.nodes[axis]))).min(axis=1)
                self.nodes[axis].append(float(spans[axis][distance.argmax()]))

    def _change(self, axis: int, spans: Sequence[np.ndarray], alpha: float, fewest: int) -> float:
        if len(spans[axis]) == 1:
            return 0.0
        nodes = self.nodes[axis]
        if len(nodes) < fewest:
            return np.inf
        # Without an end node the spline would extrapolate, which says nothing of its error in between.
        newest = next(node for node in reversed(nodes) if min(nodes) < node < max(nodes))
        fewer = [[node for node in each if k != axis or node != newest] for k, each in enumerate(self.nodes)]
        coarse = [span[::4] for span in spans]
        after, before = self(*coarse), replace(self, nodes=fewer)(*coarse)
        moved = np.abs(after.effect - before.effect) + np.abs(
            after.half_width(alpha) - before.half_width(alpha)
        )
        return float((moved / after.error).max())


def nearest_root(function: Callable[[np.ndarray], np.ndarray], low: float, high: float) -> float:
    """Return the change of sign in the range that is nearest to zero, or NaN."""
    if low == high:
        return np.nan
    for count in (65, 33):
        points = np.linspace(low, high, count)
        values = function(points)
        changes = np.flatnonzero((values[:-1] > 0) != (values[1:] > 0))
        if not len(changes):
            return np.nan
        at = changes[np.abs(points[changes] + points[changes + 1]).argmin()]
        low, high = points[at], points[at + 1]
    return float(low + (high - low) * values[at] / (values[at] - values[at + 1]))
