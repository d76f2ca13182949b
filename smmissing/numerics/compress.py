"""Replace the rows of each missingness pattern by a few with the same cross-product.

A normal likelihood sees a pattern's rows only through their count and cross-product. Keeping a square
root of the cross-product, rather than the matrix itself, lets one row-wise computation serve a pattern
of a million rows and a pattern of one, in memory that never exceeds the data's.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpstrf


@dataclass(frozen=True)
class PatternRows:
    """Rows sorted by pattern, and patterns by their number of missing values."""

    missing: np.ndarray  # (patterns, variables)
    totals: np.ndarray  # summed weight of each pattern
    rows: np.ndarray  # (rows, columns), zero where missing
    pattern: np.ndarray  # the pattern of each of `rows`
    order: np.ndarray  # positions of the original rows, sorted by pattern


def sort_by_pattern(values: np.ndarray, missing: np.ndarray, weights: np.ndarray | None) -> PatternRows:
    """Group the rows of `values` by their row of `missing`."""
    packed = np.packbits(missing, axis=1)
    order = np.lexsort((*packed.T, missing.sum(axis=1, dtype=np.int16)))
    packed = packed[order]
    first = np.r_[True, (packed[1:] != packed[:-1]).any(axis=1)]
    pattern = np.cumsum(first) - 1
    rows = values.take(order, axis=0)
    rows[np.isnan(rows)] = 0.0
    totals = np.bincount(pattern, None if weights is None else weights[order]).astype(float)
    return PatternRows(missing[order[first]], totals, rows, pattern, order)


def compress(grouped: PatternRows, weights: np.ndarray | None) -> PatternRows:
    """Keep each pattern's weighted cross-product, in at most twice as many rows as there are columns."""
    rows = grouped.rows if weights is None else grouped.rows * np.sqrt(weights[grouped.order])[:, None]
    sizes = np.bincount(grouped.pattern)
    ends = np.cumsum(sizes)
    large = sizes > 2 * rows.shape[1]
    kept = ~large[grouped.pattern]
    pieces, labels = [rows[kept]], [grouped.pattern[kept]]
    for g in np.flatnonzero(large):
        block = rows[ends[g] - sizes[g] : ends[g]]
        pieces.append(_square_root(block.T @ block))
        labels.append(np.full(len(pieces[-1]), g))
    pattern = np.concatenate(labels)
    by_pattern = np.argsort(pattern, kind="stable")
    rows = np.concatenate(pieces)[by_pattern]
    return PatternRows(grouped.missing, grouped.totals, rows, pattern[by_pattern], grouped.order)


def _square_root(cross: np.ndarray) -> np.ndarray:
    """R with R'R = cross, and as many rows as its rank (at least one)."""
    norms = np.sqrt(np.diag(cross))
    divisor = np.where(norms > 0, norms, 1.0)
    upper, pivots, rank, _ = dpstrf(cross / np.outer(divisor, divisor))
    return np.triu(upper)[: max(rank, 1), np.argsort(pivots)] * norms
