"""Measures of how well predictions match outcomes (Steyerberg 2019)."""

from __future__ import annotations

import numpy as np


def area_under_curve(y: np.ndarray, score: np.ndarray, weights: np.ndarray) -> float:
    """Return the chance that an event outscores a non-event; a tie counts half."""
    ranks = np.unique(score, return_inverse=True)[1]
    events, others = np.bincount(ranks, weights * y), np.bincount(ranks, weights * (1 - y))
    return float(events @ (np.cumsum(others) - others / 2) / (events.sum() * others.sum()))


def grouped_means(y: np.ndarray, predicted: np.ndarray, weights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the mean prediction, the mean outcome and its variance, between each pair of `edges`."""
    group = np.searchsorted(edges, predicted)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, weights * values, len(edges) + 1) / totals

    totals = np.bincount(group, weights, len(edges) + 1)
    with np.errstate(invalid="ignore"):
        observed = mean(y)
        return np.array([mean(predicted), observed, mean(weights * (y - observed[group]) ** 2) / totals])
