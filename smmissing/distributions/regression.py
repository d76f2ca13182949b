"""A distribution with a linear model for each of its predictors: its likelihood and derivatives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from smmissing.distributions.base import Law, Scores
from smmissing.errors import ConvergenceError
from smmissing.numerics.newton import Solution, maximize
from smmissing.numerics.scaling import gram

_CELLS_PER_CHUNK = 2**21


class Observations(NamedTuple):
    """Rows to fit. `columns` has shape (columns, rows); `offset` adds to the first predictor, or to each."""

    y: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> Observations:
        offset = None if self.offset is None else self.offset[..., rows]
        return Observations(self.y[rows], self.columns[:, rows], self.weights[rows], offset)


@dataclass(frozen=True, eq=False)
class Prior:
    """A normal prior on a regression's free parameters.

    Gibbs steps for a normal model use a flat prior on the log variance instead, and add `squares` to the
    standardised residual sum of squares, which keeps an exact fit's variance above zero.
    """

    mean: np.ndarray
    precision: np.ndarray
    squares: float = 1e-8

    def evaluate(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density, up to a constant, and its gradient."""
        distance = params - self.mean
        gradient = -(self.precision @ distance)
        return 0.5 * float(distance @ gradient), gradient


@dataclass(frozen=True, eq=False)
class ConditionalModel:
    """A distribution's coefficients, one row per predictor, followed by its shape.

    Methods take and return only the `free` entries of that vector. The others keep their `template` values.
    """

    law: Law
    width: int
    template: np.ndarray
    free: np.ndarray
    prior: Prior | None = None

    @classmethod
    def start(cls, law: Law, cases: Observations, has_intercept: bool) -> ConditionalModel:
        """Return the regression whose template fits `cases` with no slopes. An intercept is column 0."""
        intercepts, shape = law.start(cases.y, cases.weights)
        width = len(cases.columns)
        coefficients = np.zeros((len(intercepts), width))
        free = np.ones(coefficients.size + len(shape), dtype=bool)
        redundant_intercepts, redundant_shapes = law.fixed()
        free[[coefficients.size + k for k in redundant_shapes]] = False
        level = intercepts[0] - (0 if cases.offset is None else np.atleast_2d(cases.offset)[0].mean())
        if has_intercept:
            coefficients[:, 0] = level, *intercepts[1:]
            free[[k * width for k in redundant_intercepts]] = False
        else:
            coefficients[0] = np.linalg.lstsq(cases.columns.T, np.full(len(cases.y), level), rcond=None)[0]
        return cls(law, width, np.r_[coefficients.ravel(), shape], free)

    @cached_property
    def n_coefficients(self) -> int:
        return len(self.law.predictors) * self.width

    @property
    def initial(self) -> np.ndarray:
        return self.template[self.free]

    def expand(self, params: np.ndarray) -> np.ndarray:
        full = self.template.copy()
        full[self.free] = params
        return full

    def unpack(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients, of shape (predictors, columns), and the shape."""
        full = params if len(params) == len(self.template) else self.expand(params)
        return full[: self.n_coefficients].reshape(-1, self.width), full[self.n_coefficients :]

    def without_prior(self) -> ConditionalModel:
        return replace(self, prior=None)

    def predictors(self, params: np.ndarray, cases: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Return the linear predictors, of shape (predictors, rows), and the shape."""
        coefficients, shape = self.unpack(params)
        eta = coefficients @ cases.columns
        if cases.offset is not None:
            eta[: len(cases.offset) if cases.offset.ndim == 2 else 1] += cases.offset
        return eta, shape

    def log_density(self, params: np.ndarray, cases: Observations) -> np.ndarray:
        """Return each row's log density, unweighted."""
        return self.law.log_density(cases.y, *self.predictors(params, cases))

    def scores(self, params: np.ndarray, cases: Observations) -> np.ndarray:
        """Return each row's unweighted score, with shape (parameters, rows)."""
        scores = self.law.scores(cases.y, *self.predictors(params, cases))
        by_coefficient = (scores.eta[:, None] * cases.columns).reshape(self.n_coefficients, len(cases.y))
        stacked = np.vstack([by_coefficient, scores.shape])
        return stacked if self.free.all() else stacked[self.free]

    def total(self, params: np.ndarray, scores: Scores, cases: Observations) -> tuple[float, np.ndarray]:
        """Return what `evaluate` does, from a distribution's `summed_scores`."""
        by_coefficient = (scores.eta * cases.weights) @ cases.columns.T
        gradient = np.concatenate([by_coefficient.ravel(), scores.shape])[self.free]
        value = float(scores.log_density @ cases.weights)
        if self.prior is None:
            return value, gradient
        log_prior, pull = self.prior.evaluate(params)
        return value + log_prior, gradient + pull

    def evaluate(self, params: np.ndarray, cases: Observations) -> tuple[float, np.ndarray]:
        """Return the weighted log-likelihood and its gradient, with the prior if there is one."""
        scores = self.law.summed_scores(cases.y, *self.predictors(params, cases), cases.weights)
        return self.total(params, scores, cases)

    @cached_property
    def _free_columns(self) -> list[np.ndarray]:
        """For each predictor, the columns whose coefficients are free."""
        return [np.flatnonzero(own) for own in self.free[: self.n_coefficients].reshape(-1, self.width)]

    def information(self, params: np.ndarray, cases: Observations) -> np.ndarray:
        """Return minus the Hessian of `evaluate`."""
        count, total = len(self.law.predictors), np.zeros((len(params), len(params)))
        bounds = list(accumulate(map(len, self._free_columns), initial=0))
        split, shapes = bounds[-1], np.flatnonzero(self.free[self.n_coefficients :])
        step = max(_CELLS_PER_CHUNK // (count * (count + len(self.law.shape_names) + self.width)), 256)
        for first in range(0, len(cases.y), step):
            chunk = cases.take(slice(first, first + step))
            second = self.law.information(chunk.y, *self.predictors(params, chunk), chunk.weights)
            # The free columns are usually all, or all but the first, and then need no copy.
            columns = [
                chunk.columns[self.width - len(own) :]
                if own[:1].sum() + len(own) == self.width
                else chunk.columns[own]
                for own in self._free_columns
            ]
            for a, own in enumerate(columns):
                rows = slice(bounds[a], bounds[a + 1])
                total[rows, split:] += (own @ second.cross[a].T)[:, shapes]
                total[rows, rows] += gram(own.T, second.eta[a, a])
                if a + 1 < count:
                    weighted = np.concatenate([second.eta[a, b] * columns[b] for b in range(a + 1, count)])
                    total[rows, rows.stop : split] += own @ weighted.T
            total[split:, split:] += second.shape[shapes][:, shapes]
        total = np.triu(total) + np.triu(total, 1).T
        return total if self.prior is None else total + self.prior.precision

    def fit(self, cases: Observations, start: np.ndarray | None = None, tol: float = 1e-2) -> np.ndarray:
        """Return the parameters at the `maximum`, which must be found."""
        solution = self.maximum(cases, start, tol)
        if not solution.converged:
            raise ConvergenceError(f"A nuisance model ({self.law.name}) did not converge. Use fewer terms.")
        return solution.x

    def maximum(self, cases: Observations, start: np.ndarray | None = None, tol: float = 1e-2) -> Solution:
        """Climb `evaluate`, to within `tol` squared standard errors of its maximum before a last step."""

        def objective(params: np.ndarray) -> tuple[float, np.ndarray, Callable[[], np.ndarray]]:
            return *self.evaluate(params, cases), lambda: self.information(params, cases)

        with np.errstate(all="ignore"):
            return maximize(objective, self.initial if start is None else start, tol=tol, max_iter=50)
