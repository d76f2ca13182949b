"""Weights under which the rows that have a variable stand for those that lack it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, ndtri

from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.numerics.newton import maximize

_MOST_LEVELS = 12
_ROWS_FOR_FIT = 10_000
# Prior sds on the log-odds scale, for each degree of polynomial.
_PRIOR_SDS = np.array([1.0, 0.3, 0.2])


@dataclass(frozen=True, eq=False)
class _Predictor:
    """A variable with its columns at each of its `distinct` observed values, each times its prior sd."""

    name: str
    positions: np.ndarray
    missing_rows: np.ndarray
    distinct: np.ndarray
    table: np.ndarray

    @classmethod
    def of(cls, variable: Variable, rows: Rows, is_outcome: bool) -> _Predictor:
        """Numbers enter by polynomials of their normal scores, on which outliers have no hold."""
        distinct, counts = np.unique(variable.examples, return_counts=True)
        if len(distinct) > _ROWS_FOR_FIT:
            # Narrow bins, each named by its largest value, serve as well and take far less memory.
            starts = np.arange(0, len(distinct), len(distinct) // _ROWS_FOR_FIT + 1)
            distinct, counts = np.maximum.reduceat(distinct, starts), np.add.reduceat(counts, starts)
        if len(counts) <= 3 or (variable.levels is not None and not variable.ordered):
            commonest = np.argsort(-counts, kind="stable")[:_MOST_LEVELS, None]
            table = (np.arange(len(counts)) == commonest) * _PRIOR_SDS[0]
        else:
            z = ndtri((np.cumsum(counts) - counts / 2) / counts.sum())
            # Only the line goes on into the tails, where too few rows could check a curve.
            inner = z.clip(-2.5, 2.5)
            hermite = np.array([z, (inner**2 - 1) / 2**0.5, inner * (inner**2 - 3) / 6**0.5])
            table = (hermite * _PRIOR_SDS[:, None])[: 2 + is_outcome]
        values, centred = variable.values[rows], table - (table @ counts / counts.sum())[:, None]
        positions = distinct[:-1].searchsorted(values).astype(np.min_scalar_type(len(distinct)))
        return cls(variable.name, positions, np.flatnonzero(np.isnan(values)), distinct, centred)

    def imputed_positions(self, completed: Values) -> np.ndarray:
        """Return the places of the imputed values among the distinct ones."""
        return self.distinct[:-1].searchsorted(completed[self.name][self.missing_rows])

    def columns(self, completed: Values, rows: slice) -> np.ndarray:
        positions = self.positions.copy()
        if self.name in completed:
            positions[self.missing_rows] = self.imputed_positions(completed)
        return self.table.take(positions[rows], axis=1)

    def take(self, rows: np.ndarray) -> _Predictor:
        lacks = np.isin(rows, self.missing_rows)
        return replace(self, positions=self.positions[rows], missing_rows=np.flatnonzero(lacks))


@dataclass(frozen=True, eq=False)
class ResponseOdds:
    """Ridge logistic regressions on completed data, one for each row of `is_missing`.

    They do not read which other values were imputed. That may depend on the variable itself, where it is
    observed, and the weights would then fault an imputation model that is right.
    """

    is_missing: np.ndarray
    weights: Sequence[np.ndarray]
    #: The part of the log-odds that the observed values give.
    known: np.ndarray
    #: The incomplete predictors, each with its parts of the log-odds for a table.
    imputed: tuple[_Predictor, ...]

    def on_all_rows(self, completed: Values) -> np.ndarray:
        log_odds = self.known.copy()
        for each in self.imputed:
            log_odds[:, each.missing_rows] += each.table.take(each.imputed_positions(completed), axis=1)
        return np.exp(log_odds, out=log_odds)

    def __call__(self, completed: Values) -> np.ndarray:
        """Return each row's odds of being missing, or zero if it is. They add up to the missing rows."""
        by_set = self.on_all_rows(completed)
        for odds, is_missing, weights in zip(by_set, self.is_missing, self.weights, strict=True):
            odds *= ~is_missing & (weights > 0)
            # Truncation as in Ionides (2008) keeps any one row from ruling.
            np.minimum(odds, odds.sum() / np.sqrt(np.count_nonzero(odds)), out=odds)
            odds *= (weights @ is_missing) / (weights @ odds)
        return by_set

    def take(self, rows: np.ndarray) -> ResponseOdds:
        weights, imputed = [each[rows] for each in self.weights], (each.take(rows) for each in self.imputed)
        return ResponseOdds(self.is_missing[:, rows], weights, self.known[:, rows], tuple(imputed))


class Response(NamedTuple):
    """The rows that lack something, the rows' sampling weights, and the variables that may predict it."""

    is_missing: np.ndarray
    weights: np.ndarray
    predictors: Collection[str]


class OddsFitter:
    """Fits `ResponseOdds` on some `rows` of the variables. The `outcomes` get a richer form."""

    def __init__(
        self, variable: Callable[[str], Variable], outcomes: Collection[str], rows: Rows = ALL_ROWS
    ) -> None:
        self._predictor = cache(lambda name: _Predictor.of(variable(name), rows, name in outcomes))

    def fit(self, responses: Sequence[Response], completed: Values) -> ResponseOdds:
        is_missing = np.array([response.is_missing for response in responses])
        sample = slice(None, None, is_missing.shape[1] // _ROWS_FOR_FIT + 1)
        names = dict.fromkeys(name for response in responses for name in response.predictors)
        predictors = [self._predictor(name) for name in names]
        blocks = [each.columns(completed, sample) for each in predictors]
        design = np.vstack([*blocks, np.full(is_missing[0, sample].shape, 10.0)])
        sizes, products, coefficients = [len(block) for block in blocks], design @ design.T, []
        for events, weights, own in responses:
            is_used = np.repeat([*(name in own for name in names), True], [*sizes, 1])
            coefficients.append(
                _ridge_logit(design, products, is_used, events[sample], weights[sample] / weights.mean())
            )
        *parts, intercepts = np.split(np.array(coefficients), np.cumsum(sizes, dtype=int), axis=1)
        known, imputed = np.repeat(10 * intercepts, is_missing.shape[1], axis=1), []
        for each, part in zip(predictors, parts, strict=True):
            effect = (table := part @ each.table).take(each.positions, axis=1)
            if each.name in completed:
                effect[:, each.missing_rows] = 0
                imputed.append(replace(each, table=table))
            known += effect
        return ResponseOdds(is_missing, [response.weights for response in responses], known, tuple(imputed))


def _ridge_logit(
    design: np.ndarray, products: np.ndarray, is_used: np.ndarray, events: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return the coefficients, zero where unused. Scaled cross-`products` stand in for the information."""
    products, ridge = products * np.outer(is_used, is_used), np.eye(len(design))

    def objective(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        eta = beta @ design
        chance = expit(eta)
        return (
            counts @ (log_expit(-eta) + events * eta) - beta @ beta / 2,
            design @ (counts * (events - chance)) * is_used - beta,
            products * (counts @ (chance * (1 - chance)) / len(counts)) + ridge,
        )

    start = np.zeros(len(design))
    start[-1] = logit((counts @ events + 0.5) / (counts.sum() + 1)) / design[-1, 0]
    return maximize(objective, start, tol=3e-3).x
