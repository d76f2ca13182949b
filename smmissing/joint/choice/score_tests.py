"""Score tests, which find the additions to a conditional model that are worth fitting."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr

from smmissing.data.design import TermCode
from smmissing.data.splines import curve
from smmissing.joint.choice.criterion import penalty

_MOST_IN_PRODUCTS = 9
_FEWEST_FOR_SPLINE = 20
_ROWS_PER_COLUMN = 10


class Piece(NamedTuple):
    """A predictor from which further terms can be made: a numeric term, or one level of a factor."""

    code: str
    variable: str
    values: np.ndarray
    is_indicator: bool


class Candidate(NamedTuple):
    term: TermCode
    columns: np.ndarray


def candidate_terms(pieces: Sequence[Piece], signal: np.ndarray) -> list[Candidate]:
    """Return squares and splines of the numeric pieces, and products of those most related to `signal`."""
    varying = [piece for piece in pieces if np.ptp(piece.values) > 0]
    standard = [(piece.values - piece.values.mean()) / piece.values.std() for piece in varying]
    candidates = []
    for piece, z in zip(varying, standard, strict=True):
        distinct = 2 if piece.is_indicator else len(np.unique(z[:500]))
        if distinct > 2:
            candidates.append(Candidate((f"I(standardize({piece.code}) ** 2)",), (z * z)[None]))
        if distinct >= _FEWEST_FOR_SPLINE and len(bends := curve(z).T) > 1:
            candidates.append(Candidate((f"curve({piece.code})",), bends))
    strongest = np.sort(np.argsort([-abs(z @ signal) for z in standard], kind="stable")[:_MOST_IN_PRODUCTS])
    for a, b in combinations(strongest, 2):
        if varying[a].variable != varying[b].variable:
            sides = [p.code if p.is_indicator else f"center({p.code})" for p in (varying[a], varying[b])]
            candidates.append(Candidate((f"I({sides[0]} * {sides[1]})",), (standard[a] * standard[b])[None]))
    return candidates


def residualised(extra: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weighted = columns * weights
    gram = weighted @ columns.T
    gram[np.diag_indices_from(gram)] *= 1 + 1e-10
    gram[np.diag_indices_from(gram)] += 1e-10
    return extra - np.linalg.solve(gram, weighted @ extra.T).T @ columns


def needed_terms(
    candidates: Sequence[Candidate],
    columns: np.ndarray,
    scores: np.ndarray,
    curvature: np.ndarray,
    weights: np.ndarray,
) -> list[Candidate]:
    """Pick, one at a time, the candidates that the rows' `scores` in a linear predictor call for.

    The tests are robust, so skewed or unequal errors do not pass for a curve.
    """
    chosen: list[Candidate] = []
    if not candidates:
        return chosen
    bounds = np.cumsum([0, *(len(candidate.columns) for candidate in candidates)])
    information = weights * curvature
    extra = np.vstack([candidate.columns for candidate in candidates])
    size = np.square(extra) @ information
    width = len(columns)
    while width + 4 < weights.sum() / _ROWS_PER_COLUMN and len(chosen) < 4:
        extra = residualised(extra, columns, information)
        is_new = np.square(extra) @ information > 1e-8 * size
        by_row = extra * (weights * scores)
        totals, variances = by_row.sum(axis=1), np.einsum("ij,ij->i", by_row, by_row)
        statistics = (totals**2 / np.where(is_new, variances, np.inf))[bounds[:-1]]
        for k in np.flatnonzero(np.diff(bounds) > 1):
            rows = np.arange(bounds[k], bounds[k + 1])[is_new[bounds[k] : bounds[k + 1]]]
            scaled = by_row[rows] / np.sqrt(variances[rows, None])
            total = scaled.sum(axis=1)
            statistics[k] = total @ np.linalg.solve(scaled @ scaled.T + 1e-9 * np.eye(len(rows)), total)
        # The best of many gains about the log of their number by chance (Chen and Chen 2008).
        gains = statistics / 2 - penalty(weights.sum()) * np.diff(bounds) - np.log(len(candidates) + 1)
        if not gains[best := int(gains.argmax())] > 0:
            break
        chosen.append(candidates[best])
        columns = extra[bounds[best] : bounds[best + 1]]
        width += len(columns)
        # One linearised step stands in for refitting with the new term.
        scores = curvature * residualised((scores / curvature)[None], columns, information)[0]
    return chosen


def standardised(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum()
    centred = values - (values @ shares)[..., None]
    return centred / np.sqrt(np.square(centred) @ shares + 1e-24)[..., None]


def is_not_normal(errors: np.ndarray, weights: np.ndarray) -> bool:
    """Test standardised errors for skewness, kurtosis and several modes."""
    count, z = weights.sum(), standardised(errors, weights)
    square = z * z
    skewness, kurtosis = square * z @ weights / count, square * square @ weights / count - 3
    cells = np.bincount(np.minimum(ndtr(z) * 12, 11).astype(np.intp), weights, 12)
    statistics = [
        count * skewness**2 / 6,
        count * kurtosis**2 / 24,
        np.square(cells - count / 12).sum() / (count / 12),
    ]
    return bool((chdtrc([1, 1, 10], statistics) < 0.02).any())


def spread_predictors(columns: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Mark the columns that the error's spread depends on, from the rows' `scores` in the log sd."""
    # One row far out in a long tail must not earn a spread of its own.
    tested = standardised(standardised(columns, weights).clip(-3, 3), weights)
    centred = weights * (scores - scores @ weights / weights.sum())
    # Koenker's (1981) studentised form holds for errors of any shape.
    variances = np.square(tested) @ weights * (centred @ centred / weights.sum())
    gains = np.square(tested @ centred) / np.where(variances > 1e-12, 2 * variances, np.inf)
    cost = penalty(weights.sum())
    return (gains > cost) & (gains.max() > cost + np.log(len(columns) + 1))
