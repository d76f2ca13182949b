"""Forward selection of curves and products, as in adaptive regression splines (Friedman 1991)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.numerics.chained.basis import Frame, Term, cross_products, least_squares, ridge, with_ridge

_MOST_TERMS, _ROWS_PER_TERM = 40, 20
# How many features may be multiplied, and how many products and curves then compete.
_MOST_FACTORS, _MOST_CANDIDATES = 60, 120


def choose_terms(
    frame: Frame, predictors: Sequence[int], forced: np.ndarray, targets: np.ndarray, rows_worth: float
) -> list[Term]:
    """Return the curves and products of `predictors` that best add to the design `forced`.

    `targets` has shape (targets, rows). `rows_worth` is how many rows of a continuous variable would hold as
    much information. Omitting a term biases an analysis, while a needless one only adds noise, so the bar
    for entry is low.
    """
    most = int(min(_MOST_TERMS, rows_worth / _ROWS_PER_TERM))
    if not most or not predictors:
        return []
    curves: list[Term] = [((j, k),) for j in predictors for k in frame.columns[j].curves]
    factors: list[Term] = [((j, k),) for j in predictors for k in frame.columns[j].factors]
    factors = _strongest(frame, factors, targets - targets.mean(axis=1, keepdims=True), _MOST_FACTORS)
    chosen: list[Term] = []
    # The second pass may multiply a chosen product by a third feature.
    for _ in range(2):
        design = np.vstack([forced, frame.design(chosen)])
        residuals = targets - least_squares(design, targets) @ design
        parents = [*factors, *(term for term in chosen if len(term) == 2)]
        candidates = [
            *chosen,
            *_strongest(frame, curves, residuals, _MOST_CANDIDATES),
            *_promising_products(frame, parents, factors, residuals),
        ]
        candidates = list(dict.fromkeys(candidates))
        chosen = [candidates[k] for k in _forward(forced, frame.design(candidates), targets, most)]
        if not any(len(term) == 2 for term in chosen):
            break
    return chosen


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(1e-12))


def _strongest(frame: Frame, terms: list[Term], targets: np.ndarray, count: int) -> list[Term]:
    if len(terms) <= count:
        return terms
    strength = np.square(_unit(frame.design(terms)) @ _unit(targets).T).sum(axis=1)
    return [terms[k] for k in np.sort(np.argsort(-strength, kind="stable")[:count])]


def _promising_products(
    frame: Frame, parents: list[Term], factors: list[Term], residuals: np.ndarray
) -> list[Term]:
    """Screen every product of a parent and a factor by its correlation with the residuals."""
    left, right = frame.design(parents), frame.design(factors)
    strength = sum(np.square((left * each) @ right.T) for each in _unit(residuals))
    strength /= np.square(left) @ np.square(right).T + 1e-9
    owners = np.array([term[0][0] for term in factors])
    strength[: len(factors)][owners[:, None] >= owners] = 0
    best = np.argsort(-strength.ravel(), kind="stable")[: min(_MOST_CANDIDATES, np.count_nonzero(strength))]
    return [tuple(sorted(parents[k // len(factors)] + factors[k % len(factors)])) for k in best]


def _forward(forced: np.ndarray, candidates: np.ndarray, targets: np.ndarray, most: int) -> list[int]:
    """Add the best candidate in turn, while its score statistic is well above that of noise."""
    (size, rows), count = forced.shape, len(targets)
    products = cross_products(np.vstack([forced, candidates, targets]))
    # This floor keeps out a candidate that is nearly collinear with those already in.
    floor = 1e-3 * products.diagonal()[size:-count] + 0.25
    swept = np.linalg.solve(with_ridge(products[:size, :size], ridge(size, rows)), products[:size, size:])
    products = products[size:, size:] - products[size:, :size] @ swept
    chosen: list[int] = []
    while len(chosen) < min(most, len(candidates)):
        squares = products.diagonal().clip(0)
        explained = (products[:-count, -count:] ** 2 / (squares[-count:] + 0.25)).sum(axis=1)
        statistics = rows * explained / (squares[:-count] + floor)
        best = int(statistics.argmax())
        if statistics[best] < count + 1.5 * np.sqrt(count):
            break
        chosen.append(best)
        products -= np.outer(products[best], products[best] / (squares[best] + floor[best] / 1000))
    return chosen
