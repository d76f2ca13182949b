"""Weights under which the rows that have a variable stand for those that lack it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, log_expit, ndtri

from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.numerics.newton import maximize
from smmissing.numerics.scaling import gram

_MOST_LEVELS = 12
_ROWS_FOR_FIT = 10_000
# Prior sds on the log-odds scale, for each degree of polynomial.
_PRIOR_SDS = np.array([1.0, 0.3, 0.2])


@dataclass(frozen=True, eq=False)
class _Predictor:
    """A variable with its columns at each of its `distinct` observed values, each times its prior sd."""

    name: str
    observed_positions: np.ndarray
    missing: np.ndarray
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
        positions = np.searchsorted(distinct[:-1], values).astype(np.min_scalar_type(len(distinct)))
        return cls(variable.name, positions, np.isnan(values), distinct, centred)

    def positions(self, completed: Values) -> np.ndarray:
        """Return each row's place among the distinct values."""
        if self.name not in completed:
            return self.observed_positions
        positions = self.observed_positions.copy()
        positions[self.missing] = np.searchsorted(self.distinct[:-1], completed[self.name][self.missing])
        return positions

    def take(self, rows: np.ndarray) -> _Predictor:
        return replace(self, observed_positions=self.observed_positions[rows], missing=self.missing[rows])


@dataclass(frozen=True, eq=False)
class ResponseOdds:
    """A ridge logistic regression of `is_missing` on completed data.

    It does not read which other values were imputed. That may depend on the variable itself, where it is
    observed, and the weights would then fault an imputation model that is right.
    """

    is_missing: np.ndarray
    weights: np.ndarray
    #: The predictors, each with its part of the log-odds for a table.
    effects: tuple[_Predictor, ...]
    intercept: float

    @classmethod
    def fit(
        cls,
        is_missing: np.ndarray,
        weights: np.ndarray,
        variables: Sequence[Variable],
        outcomes: Collection[str],
        completed: Values,
        rows: Rows = ALL_ROWS,
    ) -> ResponseOdds:
        """Regress on `variables` at `rows`, under sampling `weights`. The `outcomes` get a richer form."""
        sample = slice(None, None, len(weights) // _ROWS_FOR_FIT + 1)
        events, counts = is_missing[sample], weights[sample] / weights.mean()
        predictors = [_Predictor.of(variable, rows, variable.name in outcomes) for variable in variables]
        blocks = [each.table.take(each.positions(completed)[sample], axis=1) for each in predictors]
        design = np.vstack([*blocks, np.full(len(events), 10.0)])

        def objective(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            eta = beta @ design
            chance = expit(eta)
            return (
                counts @ (log_expit(-eta) + events * eta) - beta @ beta / 2,
                design @ (counts * (events - chance)) - beta,
                gram(design.T, counts * chance * (1 - chance)) + np.eye(len(beta)),
            )

        beta = maximize(objective, np.zeros(len(design)), tol=1e-2).x
        parts = np.split(beta, np.cumsum([len(block) for block in blocks], dtype=int))
        effects = (replace(each, table=b @ each.table) for each, b in zip(predictors, parts, strict=False))
        return cls(is_missing, weights, tuple(effects), 10 * beta[-1])

    def on_all_rows(self, completed: Values) -> np.ndarray:
        start = np.full(len(self.weights), self.intercept)
        return np.exp(sum((each.table[each.positions(completed)] for each in self.effects), start))

    def __call__(self, completed: Values) -> np.ndarray:
        """Return each row's odds of being missing, or zero if it is. They add up to the missing rows."""
        odds = self.on_all_rows(completed) * ~self.is_missing
        odds *= self.weights > 0
        # Truncation as in Ionides (2008) keeps any one row from ruling.
        odds = np.minimum(odds, odds.sum() / np.sqrt(np.count_nonzero(odds)))
        return odds * (self.weights @ self.is_missing) / (self.weights @ odds)

    def take(self, rows: np.ndarray) -> ResponseOdds:
        effects = tuple(each.take(rows) for each in self.effects)
        return ResponseOdds(self.is_missing[rows], self.weights[rows], effects, self.intercept)
