"""Weights under which the rows that have a variable stand for those that lack it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from scipy.special import expit, log_expit, ndtri

from smmissing.data.columns import Variable
from smmissing.numerics.newton import maximize
from smmissing.numerics.scaling import gram

_MOST_LEVELS = 12
_ROWS_FOR_FIT = 20_000
# Prior sds of the log-odds for each degree of polynomial.
_PRIOR_SDS = np.array([1.0, 0.3, 0.2])


def predictor_basis(variable: Variable, is_outcome: bool) -> np.ndarray:
    """Return a variable's columns in a response model, each times its prior sd, and zero where it is missing.

    Numbers enter by polynomials of their normal scores, on which outliers have no hold.
    """
    seen = ~variable.missing
    _, codes, counts = np.unique(variable.values[seen], return_inverse=True, return_counts=True)
    if len(counts) <= 3 or (variable.levels is not None and not variable.ordered):
        own = (codes == np.argsort(-counts, kind="stable")[:_MOST_LEVELS, None]) * _PRIOR_SDS[0]
    else:
        z = ndtri((np.cumsum(counts) - counts / 2) / len(codes))[codes].clip(-2.5, 2.5)
        hermite = np.array([z, (z * z - 1) / 2**0.5, z * (z * z - 3) / 6**0.5])
        own = (hermite * _PRIOR_SDS[:, None])[: 2 + is_outcome]
    columns = np.zeros((len(own), len(seen)))
    columns[:, seen] = own - own.mean(axis=1, keepdims=True)
    return columns


def odds_of_missing(
    is_missing: np.ndarray, predictors: Sequence[Variable], outcomes: Collection[str], weights: np.ndarray
) -> np.ndarray:
    """Return each row's odds of being missing, or zero if it is, from a ridge logistic regression.

    Under the sampling `weights`, the odds add up to the missing rows.
    """
    columns = np.vstack(
        [np.full(len(weights), 10.0), *(predictor_basis(v, v.name in outcomes) for v in predictors)]
    )
    sample = slice(None, None, len(weights) // _ROWS_FOR_FIT + 1)
    design, events, counts = columns[:, sample], is_missing[sample], weights[sample] / weights.mean()

    def objective(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        eta = beta @ design
        chance = expit(eta)
        return (
            counts @ (log_expit(-eta) + events * eta) - beta @ beta / 2,
            design @ (counts * (events - chance)) - beta,
            gram(design.T, counts * chance * (1 - chance)) + np.eye(len(beta)),
        )

    odds = np.exp(maximize(objective, np.zeros(len(columns)), tol=1e-2).x @ columns) * ~is_missing
    # Truncation as in Ionides (2008) keeps any one row from ruling.
    odds = np.minimum(odds, odds.sum() / np.sqrt(np.count_nonzero(odds)))
    return odds * (weights @ is_missing) / (weights @ odds)
