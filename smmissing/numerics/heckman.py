"""The likelihood of Heckman's sample-selection model."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy import special

_LOG_ROOT_2PI = 0.5 * np.log(2 * np.pi)


def mills(index: np.ndarray) -> np.ndarray:
    """The normal density over its distribution function, without underflow in either tail."""
    return np.sqrt(2 / np.pi) / special.erfcx(-index / np.sqrt(2))


@dataclass(frozen=True)
class _Indices:
    theta: np.ndarray
    residual: np.ndarray  # in units of sigma
    selection: np.ndarray  # z'gamma in the rows that have an outcome
    index: np.ndarray  # the probit index of those rows given their residual
    other_index: np.ndarray  # signed z'gamma in the other rows


class HeckmanLikelihood:
    """y = x'beta + sigma u is seen where z'gamma + v > 0, with (u, v) standard normal, correlated by rho.

    The parameters are beta, gamma, log sigma and atanh rho.

    Parameters
    ----------
    endog, exog : ndarray
        The outcome equation, on the rows marked by `usable`.
    selectors : ndarray
        The selection design, on all rows.
    selected, usable : ndarray of bool
        A row that is selected but not usable informs the selection equation only.
    weights : ndarray
    """

    def __init__(
        self,
        endog: np.ndarray,
        exog: np.ndarray,
        selectors: np.ndarray,
        selected: np.ndarray,
        usable: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        self.endog, self.exog, self.usable = endog, exog, usable
        self.selectors, self.weights = selectors[usable], weights[usable]
        self.others = selectors[~usable] * np.where(selected[~usable], 1.0, -1.0)[:, None]
        self.other_weights = weights[~usable]
        self.gamma = slice(exog.shape[1], -2)
        ones = np.ones((len(endog), 1))
        # The likelihood sees the parameters through four indices, each linear in its own design.
        self._designs = (exog, self.selectors, ones, ones)
        self._last: _Indices | None = None

    def loglike(self, theta: np.ndarray) -> float:
        state = self._state(theta)
        rows = special.log_ndtr(state.index) - 0.5 * state.residual**2 - theta[-2] - _LOG_ROOT_2PI
        return float(self.weights @ rows + self.other_weights @ special.log_ndtr(state.other_index))

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        slopes, other_slopes = self._slopes(theta)
        gradient = np.concatenate(
            [slope @ design for slope, design in zip(slopes, self._designs, strict=True)]
        )
        gradient[self.gamma] += other_slopes @ self.others
        return gradient

    def scores(self, theta: np.ndarray) -> np.ndarray:
        """Each row's score times its weight."""
        slopes, other_slopes = self._slopes(theta)
        scores = np.zeros((len(self.usable), len(theta)))
        scores[self.usable] = np.hstack([s[:, None] * d for s, d in zip(slopes, self._designs, strict=True)])
        scores[~self.usable, self.gamma] = other_slopes[:, None] * self.others
        return scores

    def information(self, theta: np.ndarray) -> np.ndarray:
        state, sigma, sinh, cosh = (
            self._state(theta),
            np.exp(theta[-2]),
            np.sinh(theta[-1]),
            np.cosh(theta[-1]),
        )
        ratio, residual, first = mills(state.index), state.residual, self._index_slopes(theta)
        bend = ratio * (ratio + state.index)
        # What the normal density, and the index's own second derivatives, add for each pair of indices.
        second = {
            (0, 0): 1 / sigma**2,
            (0, 2): (2 * residual - ratio * sinh) / sigma,
            (0, 3): ratio * cosh / sigma,
            (1, 3): -ratio * sinh,
            (2, 2): residual * (2 * residual - ratio * sinh),
            (2, 3): ratio * residual * cosh,
            (3, 3): -ratio * state.index,
        }
        blocks: dict[tuple[int, int], np.ndarray] = {}
        for a, b in combinations_with_replacement(range(4), 2):
            curvature = self.weights * (bend * first[a] * first[b] + second.get((a, b), 0.0))
            blocks[a, b] = self._designs[a].T @ (curvature[:, None] * self._designs[b])
            blocks[b, a] = blocks[a, b].T
        ratio = mills(state.other_index)
        blocks[1, 1] += (
            self.others.T * (self.other_weights * ratio * (ratio + state.other_index))
        ) @ self.others
        return np.block([[blocks[a, b] for b in range(4)] for a in range(4)])

    def _state(self, theta: np.ndarray) -> _Indices:
        if self._last is None or not np.array_equal(theta, self._last.theta):
            residual = (self.endog - self.exog @ theta[: self.gamma.start]) * np.exp(-theta[-2])
            selection = self.selectors @ theta[self.gamma]
            index = selection * np.cosh(theta[-1]) + residual * np.sinh(theta[-1])
            self._last = _Indices(theta.copy(), residual, selection, index, self.others @ theta[self.gamma])
        return self._last

    def _index_slopes(self, theta: np.ndarray) -> list[np.ndarray]:
        state, sinh, cosh = self._state(theta), np.sinh(theta[-1]), np.cosh(theta[-1])
        by_rho = state.selection * sinh + state.residual * cosh
        return [-sinh * np.exp(-theta[-2]), cosh, -state.residual * sinh, by_rho]

    def _slopes(self, theta: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        state = self._state(theta)
        density = (state.residual * np.exp(-theta[-2]), 0.0, state.residual**2 - 1, 0.0)
        ratio, first = mills(state.index), self._index_slopes(theta)
        slopes = [self.weights * (ratio * slope + own) for slope, own in zip(first, density, strict=True)]
        return slopes, self.other_weights * mills(state.other_index)
