"""Rules for integrating over standard normal variables, and ladders of ever finer ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from scipy import special

Kind = Literal["hermite", "grid", "sobol"]
#: Kinds of integrand: near a polynomial times a normal density; with one peak but fine detail, as the
#: scores of a spline density have; with several peaks; and with jumps.
TEXTURES = SMOOTH, DETAILED, ROUGH, STEPPED = range(4)
_HERMITE_ORDERS = {0: (1,), 1: (5, 9, 15), 2: (4, 7, 11), 3: (3, 5, 8, 12), 4: (3, 5, 7)}
# Each grid's points on an axis, and its reach.
_GRIDS = {
    1: ((8, 4.5), (13, 5.5), *((size, 6.5) for size in (25, 49, 97, 193, 385, 769, 1537, 3073))),
    2: ((8, 4.5), (11, 5.0), *((size, 5.5) for size in (15, 25, 49, 97, 193))),
}
_VARIANTS = 251


@lru_cache(maxsize=64)
def gauss_hermite(order: int, dimensions: int = 1, prune: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """The product rule with ``order`` nodes on each axis, less those with weight under ``prune``.

    Returns read-only nodes of shape (points, dimensions), and weights that sum to one.
    """
    axis, mass = np.polynomial.hermite_e.hermegauss(order)
    nodes, weights = np.zeros((1, 0)), np.ones(1)
    for _ in range(dimensions):
        nodes = np.column_stack([np.repeat(nodes, order, axis=0), np.tile(axis, len(nodes))])
        weights = np.outer(weights, mass / mass.sum()).ravel()
        nodes, weights = nodes[weights >= prune], weights[weights >= prune]
    return _read_only(nodes, weights / weights.sum())


@lru_cache(maxsize=64)
def sobol_normal(points: int, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Scrambled Sobol points, always the same, with exactly zero mean and unit covariance.

    ``points`` is a power of two, more than twice ``dimensions``. Returns as :func:`gauss_hermite`.
    """
    from scipy.stats import qmc

    half = special.ndtri(qmc.Sobol(dimensions, seed=0).random(points // 2) + 2.0**-31)
    nodes = np.vstack([half, -half])
    values, vectors = np.linalg.eigh(nodes.T @ nodes / points)
    return _read_only(nodes @ (vectors / np.sqrt(values)) @ vectors.T, np.full(points, 1 / points))


def _read_only(nodes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    nodes.flags.writeable = weights.flags.writeable = False
    return nodes, weights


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

    @property
    def weights(self) -> np.ndarray:
        """Each point's probability under the standard normal distribution."""
        return np.exp(self.log_volumes + log_normal(self.points))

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


def hermite_rule(order: int, dimensions: int = 1, prune: float = 0.0) -> Rule:
    points, weights = gauss_hermite(order, dimensions, prune)
    return Rule("hermite", points, np.log(weights) - log_normal(points))


def sobol_rule(size: int, dimensions: int) -> Rule:
    points, weights = sobol_normal(size, dimensions)
    return Rule("sobol", points, np.log(weights) - log_normal(points))


def grid_rule(size: int, reach: float, dimensions: int) -> Rule:
    axis, spacing = np.linspace(-reach, reach, size, retstep=True)
    points = np.stack(np.meshgrid(*[axis] * dimensions), axis=-1).reshape(-1, dimensions)
    points = points[np.linalg.norm(points, axis=1) <= reach + spacing / 3]
    log_volume = dimensions * np.log(spacing / np.sqrt(2 * np.pi))
    return Rule("grid", points, np.full(len(points), log_volume), float(spacing))


@lru_cache(maxsize=128)
def ladder(dimensions: int, texture: int) -> tuple[Rule, ...]:
    """Return the rules to try in turn. The last serves only to check the one before it."""
    grids = tuple(grid_rule(size, reach, dimensions) for size, reach in _GRIDS.get(dimensions, ()))
    if texture == SMOOTH and dimensions in _HERMITE_ORDERS:
        return (
            *(hermite_rule(order, dimensions, 1e-10) for order in _HERMITE_ORDERS[dimensions]),
            *grids[3:],
        )
    if dimensions == 1 or (grids and texture != STEPPED):
        return grids[{DETAILED: 0, ROUGH: 2, STEPPED: 5}[texture] :]
    first = max(128, 2 ** int(np.ceil(np.log2(16 * dimensions))))
    multiples = (4, 16, 64, 256) if texture == ROUGH and dimensions < 5 else (1, 4, 16)
    return tuple(sobol_rule(first * k, dimensions) for k in multiples)
