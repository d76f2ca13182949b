"""The likelihood of a censored time under a Cox model, for imputing covariates (Bartlett et al. 2015)."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from smmissing.distributions.base import Information, Law, Scores
from smmissing.numerics.links import bounded_exp


class PiecewiseHazard(Law):
    """A crude hazard, times a free constant for each period of time, times exp(eta).

    A value of `y` is a position in the tables. It is always observed, and never drawn.

    Parameters
    ----------
    exposures : ndarray of shape (periods, rows)
        The crude hazard that each row accrues in each period.
    period : ndarray
        The period of each row's event, or -1.
    degree : int
        The degree of a polynomial in the period, each of whose terms has a linear predictor. With zero,
        hazards are proportional.

    Attributes
    ----------
    observed : ndarray
        Each row's `y`. It rises with the row's martingale residual, and so can serve as a predictor.
    """

    def __init__(self, exposures: np.ndarray, period: np.ndarray, degree: int = 0) -> None:
        order = np.lexsort((-exposures.sum(axis=0), period >= 0))
        self.observed = np.argsort(order).astype(float)
        self._exposures = np.ascontiguousarray(exposures[:, order])
        self._events = (period[order] == np.arange(len(exposures))[:, None]).astype(np.int8)
        self._period = period[order]
        degree = min(degree, len(exposures) - 1)
        self._loadings = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(exposures)), degree)
        self.name = "Cox" + " with effects that change over time" * bool(degree)
        self.predictors = ("mean", *(f"trend {k}" for k in range(1, degree + 1)))
        self.shape_names = tuple(f"period {k + 1}" for k in range(len(exposures)))

    def fixed(self) -> tuple[list[int], list[int]]:
        return list(range(1, len(self.predictors))), [len(self.shape_names) // 2]

    def _parts(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the log density, and the expected events of shape (periods, rows)."""
        at = y.astype(np.intp)
        period, exposures = self._period[at], self._exposures.take(at, axis=1)
        if len(eta) == 1:
            expected = exposures * bounded_exp(eta[0]) * bounded_exp(shape)[:, None]
            own = eta[0] + shape[period]
        else:
            expected = exposures * bounded_exp(self._loadings @ eta + shape[:, None])
            own = (self._loadings.T.take(period, axis=1) * eta).sum(axis=0) + shape[period]
        return own * (period >= 0) - expected.sum(axis=0), expected

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._parts(y, eta, shape)[0]

    def scores(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> Scores:
        log_density, expected = self._parts(y, eta, shape)
        residuals = self._events.take(y.astype(np.intp), axis=1) - expected
        return Scores(log_density, self._loadings.T @ residuals, residuals)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        expected, loadings = self._parts(y, eta, shape)[1] * weights, self._loadings.T
        in_eta = (loadings[:, None] * loadings) @ expected
        return Information(in_eta, loadings[:, :, None] * expected, np.diag(expected.sum(axis=1)))

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(self.predictors)), np.zeros(len(self.shape_names))

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> NoReturn:
        raise NotImplementedError

    def walk(self, y: np.ndarray, size: float, rng: np.random.Generator) -> NoReturn:
        raise NotImplementedError
