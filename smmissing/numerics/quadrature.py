"""Fixed points and weights for expectations over independent standard normal variables."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from scipy import special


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
