"""The support of a discrete distribution: observed values, and thin tails that reach beyond them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from smmissing.distributions.possible_values import PossibleValues

MOST_CELLS = 30
_LONGEST_TABLE = 10_000
_TAIL_CELLS, _DONORS_PER_CELL, _PARETO_SHAPE = 6, 8, 8.0
# A score out of ten has fewer values, and an end that nothing passes.
_FEWEST_VALUES_FOR_TAILS = 12


class Tail(NamedTuple):
    """A generalised Pareto tail that stands for the `size` values beyond `start`.

    `scale` is negative for a lower tail. `donors` are possible values along it, and `edges` divide them.
    """

    start: float
    scale: float
    size: int
    donors: np.ndarray
    edges: np.ndarray

    def holds(self, values: np.ndarray) -> np.ndarray:
        return (values - self.start) / self.scale > 0

    def depth(self, values: np.ndarray) -> np.ndarray:
        """Return minus the log of the share of the tail that lies beyond `values`."""
        return _PARETO_SHAPE * np.log1p((values - self.start) / self.scale / _PARETO_SHAPE)


class Bins:
    """Observed values, in cells of one value or of several neighbours.

    Parameters
    ----------
    observed : ndarray
        The variable's observed values, less those that `tails` stand for.
    edges : ndarray, optional
        The lowest value of each cell. By default each distinct value is a cell.
    tails : sequence of Tail

    Attributes
    ----------
    counts : ndarray
        The observed rows in each cell, shared out smoothly in the tails.
    basis : ndarray of shape (cells, parameters) or None
        With tails, how the cells' log weights are tied: a tail has only a level and a slope.
    """

    def __init__(
        self, observed: np.ndarray, edges: np.ndarray | None = None, tails: Sequence[Tail] = ()
    ) -> None:
        own = np.unique(observed) if edges is None else edges
        self.edges = np.sort(np.concatenate([own, *(tail.edges for tail in tails)]))
        values = np.concatenate([observed, *(tail.donors for tail in tails)])
        self._distinct = np.unique(values)
        self.is_binned = len(self.edges) < len(self._distinct)
        # The tolerance keeps a cell's mean in its cell when that mean is rounded down.
        self._cuts = self.edges[1:] - 1e-9 * np.diff(self.edges).min()
        self._cell_of_whole: np.ndarray | None = None
        if np.ptp(self.edges) < _LONGEST_TABLE and not (self.edges % 1).any():
            self._cell_of_whole = self.locate(np.arange(self.edges[0], self.edges[-1] + 1))
        cell = self.locate(values)
        self._sizes = np.bincount(cell)
        self.means = np.bincount(cell, values) / self._sizes if self.is_binned else self._distinct
        self._donors = np.sort(values) if self.is_binned else self._distinct
        self._first = np.cumsum(self._sizes) - self._sizes
        self.counts = self._sizes * 1.0
        self.basis = self._tie(tails, self.locate(own)) if tails else None

    def _tie(self, tails: Sequence[Tail], free: np.ndarray) -> np.ndarray:
        """Share out each tail's rows among its cells, and return the basis."""
        columns = list(np.eye(len(self))[free])
        for tail in tails:
            is_in = tail.holds(self.means)
            depth = tail.depth(np.where(is_in, self.means, tail.start))
            masses = np.exp(self.log_widths() - depth * (1 + 1 / _PARETO_SHAPE))[is_in]
            self.counts[is_in] = tail.size * masses / masses.sum()
            columns += [is_in * 1.0, is_in * (depth - 1)]
        return np.column_stack(columns)

    def __len__(self) -> int:
        return len(self.edges)

    def locate(self, y: np.ndarray) -> np.ndarray:
        if self._cell_of_whole is None:
            return self._cuts.searchsorted(y, side="right")
        # A table is ten times as quick as a search.
        steps = np.fmin(y - (self.edges[0] - 1e-9), _LONGEST_TABLE)
        return self._cell_of_whole.take(steps.astype(np.intp), mode="clip")

    def log_widths(self) -> np.ndarray:
        """Return the log of the stretch that each cell covers, from its lowest value to the next cell's."""
        return np.log(np.diff(self.edges, append=self._distinct[-1] + np.diff(self._distinct).min()))

    def donate(self, cell: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one of the values in each of the cells `cell`."""
        if not self.is_binned:
            return self.means[cell]
        return self._donors[self._first[cell] + (rng.random(len(cell)) * self._sizes[cell]).astype(np.intp)]


def cell_edges(observed: np.ndarray) -> np.ndarray | None:
    """Group many values into cells that narrow towards the tails. A common value keeps a cell to itself."""
    distinct, counts = np.unique(observed, return_counts=True)
    if len(distinct) <= min(MOST_CELLS, max(len(observed) // 8, 10)):
        return None
    is_common = counts > len(observed) / 20
    rest = np.repeat(distinct[~is_common], counts[~is_common])
    reach = -ndtri(max(3 / len(rest), 0.002)) if len(rest) > 8 else 0.0
    cuts = ndtr(np.linspace(-reach, reach, int(np.clip(len(rest) // 12, 3, MOST_CELLS - 6))))
    after_common = distinct[1:][is_common[:-1]]
    return np.unique(
        np.r_[distinct[0], rest[(cuts * len(rest)).astype(int)], distinct[is_common], after_common]
    )


def with_tails(observed: np.ndarray, edges: np.ndarray | None, possible: PossibleValues) -> Bins:
    """Return the cells, each thin end replaced by a smooth tail of `possible` values.

    Where a variable's large values are the likeliest to be missing, so is its largest. Imputations that
    stopped at the observed maximum would then steepen every slope.
    """
    if len(np.unique(observed)) < _FEWEST_VALUES_FOR_TAILS:
        return Bins(observed, edges)
    tails = [tail for side in (-1, 1) if (tail := _tail(observed, side, possible))]
    for tail in tails:
        observed = observed[~tail.holds(observed)]
    if edges is not None:
        edges = np.r_[observed.min(), edges[(edges > observed.min()) & (edges <= observed.max())]]
    return Bins(observed, edges, tails)


def _tail(observed: np.ndarray, side: int, possible: PossibleValues) -> Tail | None:
    outward = np.sort(side * observed)
    size = int(np.clip(np.sqrt(len(observed)) / 2, 6, 40))
    # Values that tie with the innermost join the tail, unless they are a point mass.
    inner = np.searchsorted(outward, outward[-size])
    start = outward[inner - (0 < inner > len(outward) - 3 * size)]
    excess = outward[outward > start] - start
    # Ties at the end mark a limit of the scale.
    if len(np.unique(excess)) < 3 or excess[-1] == excess[-3]:
        return None
    scale = np.median(excess) / np.log(2)
    # Values that crowd up to the end show a bound, and one far beyond the rest belongs to no smooth tail.
    if scale < 0.15 * observed.std() or excess[-1] > 15 * scale:
        return None
    farthest = np.log1p((1.4 * excess[-1] / scale + 3) / 2)
    distances = 2 * scale * np.expm1(np.linspace(0, farthest, _TAIL_CELLS * _DONORS_PER_CELL + 1)[1:])
    grid = possible.snap(side * (start + distances))
    grid = np.sort(grid[(side * grid > start) & (grid > possible.lower) & (grid < possible.upper)])
    edges = np.unique(grid[::_DONORS_PER_CELL])
    if len(edges) < 3 or (side * grid).max() <= outward[-1]:
        return None
    return Tail(side * start, side * scale, len(excess), np.unique(grid), edges)
