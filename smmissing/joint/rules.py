"""Ladders of ever finer integration rules, for integrands that have been roughly standardised."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from smmissing.numerics.quadrature import gauss_hermite, sobol_normal

Kind = Literal["hermite", "grid", "sobol"]
#: The most dimensions for product rules: of a smooth integrand, and of one with several peaks or jumps.
MOST_SMOOTH, MOST_ROUGH = 4, 2
_HERMITE_ORDERS = {0: (1,), 1: (5, 9, 15), 2: (4, 7, 11), 3: (3, 5, 8, 12), 4: (3, 5, 7)}
_GRID_SIZES = {1: (25, 49, 97, 193, 385, 769, 1537), 2: (15, 25, 49, 97)}
_REACH = {1: 6.5, 2: 5.5}
_VARIANTS = 251


def log_normal(points: np.ndarray) -> np.ndarray:
    """Return the standard normal log density of points along the last axis, less its constant."""
    return -0.5 * np.einsum("...d,...d->...", points, points)


@dataclass(frozen=True, eq=False)
class Rule:
    """Points of shape (size, dimensions), and the log of the volume that each stands for.

    Volumes include the normal density's constant. A grid has a `spacing`.
    """

    kind: Kind
    points: np.ndarray
    log_volumes: np.ndarray
    spacing: float = 0.0

    def __len__(self) -> int:
        return len(self.points)

    def for_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's points. Grids shift and Sobol points turn by row, so that their errors cancel."""
        if self.kind == "hermite":
            return np.broadcast_to(self.points, (len(rows), *self.points.shape))
        shifts, axes = (table[rows % _VARIANTS] for table in _variants(self.points.shape[1]))
        if self.kind == "grid":
            return self.points + self.spacing * shifts[:, None]
        return self.points.T[axes].transpose(0, 2, 1) * np.sign(shifts)[:, None]


@lru_cache(maxsize=64)
def _variants(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    even = (np.arange(_VARIANTS) + 0.25) / _VARIANTS - 0.5
    shifts = rng.permuted(np.tile(even, (dimensions, 1)), axis=1).T
    return shifts, rng.permuted(np.tile(np.arange(dimensions), (_VARIANTS, 1)), axis=1)


def _weighted(kind: Kind, points: np.ndarray, weights: np.ndarray) -> Rule:
    return Rule(kind, points, np.log(weights) - log_normal(points))


def _grid(size: int, dimensions: int) -> Rule:
    axis, spacing = np.linspace(-_REACH[dimensions], _REACH[dimensions], size, retstep=True)
    points = np.stack(np.meshgrid(*[axis] * dimensions), axis=-1).reshape(-1, dimensions)
    points = points[np.linalg.norm(points, axis=1) <= axis[-1] * 1.01]
    log_volume = dimensions * np.log(spacing / np.sqrt(2 * np.pi))
    return Rule("grid", points, np.full(len(points), log_volume), float(spacing))


@lru_cache(maxsize=128)
def ladder(dimensions: int, is_rough: bool) -> tuple[Rule, ...]:
    """Return the rules to try in turn. The last serves only to check the one before it."""
    if dimensions > (MOST_ROUGH if is_rough else MOST_SMOOTH):
        first = max(128, 2 ** int(np.ceil(np.log2(16 * dimensions))))
        return tuple(_weighted("sobol", *sobol_normal(first * k, dimensions)) for k in (1, 4, 16))
    grids = [_grid(size, dimensions) for size in _GRID_SIZES.get(dimensions, ())]
    if is_rough:
        return tuple(grids)
    orders = _HERMITE_ORDERS[dimensions]
    return (*(_weighted("hermite", *gauss_hermite(k, dimensions, 1e-10)) for k in orders), *grids[1:])
