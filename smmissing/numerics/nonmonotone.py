"""Response probabilities for non-monotone data (Sun and Tchetgen Tchetgen, 2018).

Each incomplete pattern's probability is logistic in what that pattern shows, and the probability of being
complete is what remains.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from smmissing.errors import ConvergenceError
from smmissing.numerics.links import LOGIT
from smmissing.numerics.newton import maximize
from smmissing.numerics.response import Step
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import gram, row_blocks, times, whiten

# Keeps coefficients finite where a pattern never occurs in some level, and is otherwise negligible.
_RIDGE = 1e-6


def pattern_step(
    name: str,
    designs: Sequence[tuple[np.ndarray, np.ndarray]],
    members: Sequence[np.ndarray],
    complete: np.ndarray,
    weights: np.ndarray,
    ridges: Sequence[np.ndarray] | None = None,
) -> tuple[Step, np.ndarray]:
    """Fit all patterns' models by maximum likelihood.

    Parameters
    ----------
    designs
        For each pattern, its design on its own rows and on the complete rows.
    members, complete
        The positions of each pattern's rows, and of the complete rows.
    weights
        Every row's sampling weight.
    ridges
        Each design's penalties, as for `logistic_step`.

    Returns
    -------
    step : Step
        On the complete rows.
    ceiling : ndarray
        For every row, an upper bound on its probability of being complete.
    """
    bases = [whiten(np.vstack(pair), drop_aliased=True) for pair in designs]
    own = [basis.apply(pair[0]) for basis, pair in zip(bases, designs, strict=True)]
    shared = [basis.apply(pair[1]) for basis, pair in zip(bases, designs, strict=True)]
    cuts, w = np.cumsum([Z.shape[1] for Z in own])[:-1], weights[complete]
    ridge = np.full(sum(Z.shape[1] for Z in own), _RIDGE)
    if ridges is not None:
        shares = [len(rows) / (len(rows) + len(complete)) for rows in members]
        ridge += np.concatenate([part * p * (1 - p) for part, p in zip(ridges, shares, strict=True)])

    def chances(designs: list[np.ndarray], gamma: np.ndarray) -> list[np.ndarray]:
        return [LOGIT.mean(Z @ part) for Z, part in zip(designs, np.split(gamma, cuts), strict=True)]

    def gradient_of(rivals: list[np.ndarray], rest: np.ndarray) -> np.ndarray:
        return np.vstack([Z.T * (p * (1 - p) / rest) for Z, p in zip(shared, rivals, strict=True)]).T

    def objective(gamma: np.ndarray) -> tuple[Any, Any, Any]:
        rivals, mine = chances(shared, gamma), chances(own, gamma)
        rest = 1 - np.sum(rivals, axis=0)
        if rest.min() <= 0:
            return -np.inf, None, None
        value = w @ np.log(rest) + sum(
            weights[rows] @ np.log(p) for rows, p in zip(members, mine, strict=True)
        )
        slopes, pulls, bends = gradient_of(rivals, rest), [], []
        for rows, Z, p, other, q in zip(members, own, mine, shared, rivals, strict=True):
            pulls.append((weights[rows] * (1 - p)) @ Z)
            bends.append(
                gram(Z, weights[rows] * p * (1 - p)) + gram(other, w * q * (1 - q) * (1 - 2 * q) / rest)
            )
        information = block_diag(*bends) + gram(slopes, w) + np.diag(ridge)
        return (
            value - ridge * gamma @ gamma / 2,
            np.concatenate(pulls) - w @ slopes - ridge * gamma,
            information,
        )

    start = [
        LOGIT.apply(weights[rows].sum() / weights.sum()) * np.vstack([Z, other]).mean(axis=0)
        for rows, Z, other in zip(members, own, shared, strict=True)
    ]
    solution = maximize(objective, np.concatenate(start), max_iter=200)
    if not solution.converged:
        raise ConvergenceError(
            f"The models for {len(members)} missingness patterns found no maximum. Give a simpler response "
            "model with an intercept, or use method='mi'."
        )
    rivals = chances(shared, solution.x)
    probability = 1 - np.sum(rivals, axis=0)
    gradient = gradient_of(rivals, probability)
    scores, ceiling = np.zeros((len(weights), len(solution.x)), order="F"), np.ones(len(weights))
    scores[complete], ceiling[complete] = -gradient * w[:, None], probability
    for rows, Z, p, part in zip(
        members, own, chances(own, solution.x), np.split(scores, cuts, axis=1), strict=True
    ):
        part[rows], ceiling[rows] = Z * (weights[rows] * (1 - p))[:, None], 1 - p
    block = Block(name, scores, {name: -solution.information})
    transform = block_diag(*(basis.transform for basis in bases))
    return Step(complete, probability, gradient, (block,), solution.x, transform), ceiling


def dependence(Z: np.ndarray, indicators: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the largest absolute z statistic of each of `indicators` with one of `values`, given `Z`.

    It is the generalised covariance measure (Shah and Peters 2020), on the rows where `values` are not NaN,
    or zero when the correlation is too small to matter. Both arguments have shape (columns, rows).
    """
    seen = ~np.isnan(values[0])
    count, origin = len(indicators), np.r_[indicators[:, seen.argmax()], values[:, seen.argmax()]]

    def centred(rows: slice) -> np.ndarray:
        return np.where(seen[rows], np.vstack([indicators[:, rows], values[:, rows]]) - origin[:, None], 0.0)

    blocks = row_blocks(Z)
    cross = sum(centred(rows) @ Z[rows] for rows in blocks)
    slopes = np.linalg.lstsq(gram(Z, 1.0 * seen), np.transpose(cross), rcond=1e-12)[0]
    totals, sizes = np.zeros((2, len(origin)))
    products, variances = np.zeros((2, count, len(values)))
    for rows in blocks:
        both = centred(rows)
        residuals = (both - times(Z[rows], slopes).T) * seen[rows]
        squares = residuals**2
        totals += np.einsum("jr,jr->j", both, both)
        sizes += squares.sum(axis=1)
        products += residuals[:count] @ residuals[count:].T
        variances += squares[:count] @ squares[count:].T
    precisions = np.where(sizes > 1e-12 * totals, 1 / (sizes + 1e-300), 0.0)
    scale = np.outer(precisions[:count], precisions[count:])
    correlations = np.abs(products) * np.sqrt(scale)
    # The usual variance is a floor, since that of a rare indicator's products is poorly estimated.
    variances = np.maximum(variances * scale, 1 / seen.sum())
    return np.where(correlations > 0.02, correlations / np.sqrt(variances), 0.0).max(axis=1)
