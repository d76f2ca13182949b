"""Structures for the covariance of a subject's outcomes over visits, with their derivatives.

When each arm has its own covariance, an arm's visits are one block of a block-diagonal matrix.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np


class CovarianceStructure(ABC):
    """A family of covariance matrices. Row `a` is the visit at position ``steps[a]`` in ``blocks[a]``."""

    def __init__(self, blocks: np.ndarray, steps: np.ndarray) -> None:
        self.same_block = blocks[:, None] == blocks

    @abstractmethod
    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """The covariance at the parameters `theta`."""

    @abstractmethod
    def nearest(self, sigma: np.ndarray) -> np.ndarray:
        """Moment estimates of the parameters from any covariance."""

    @abstractmethod
    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """The derivative of `matrix` in each parameter, along the first axis."""

    @abstractmethod
    def curvature(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray | float:
        """The Hessian of ``sum(weights * matrix(theta))``."""

    @abstractmethod
    def unknown_pair(self, together: np.ndarray) -> tuple[int, int] | None:
        """Two visits whose covariance no data bear on, given how many subjects attended each pair."""


class UnstructuredCovariance(CovarianceStructure):
    """The parameters are the entries on and above the diagonal."""

    def __init__(self, blocks: np.ndarray, steps: np.ndarray) -> None:
        super().__init__(blocks, steps)
        self._entries = a, b = np.nonzero(np.triu(self.same_block))
        self._derivatives = np.zeros((len(a), len(blocks), len(blocks)))
        self._derivatives[np.arange(len(a)), a, b] = self._derivatives[np.arange(len(a)), b, a] = 1.0

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        sigma = np.zeros(self.same_block.shape)
        sigma[self._entries] = sigma.T[self._entries] = theta
        return sigma

    def nearest(self, sigma: np.ndarray) -> np.ndarray:
        return sigma[self._entries]

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        return self._derivatives

    def curvature(self, theta: np.ndarray, weights: np.ndarray) -> float:
        return 0.0

    def unknown_pair(self, together: np.ndarray) -> tuple[int, int] | None:
        return _first(self.same_block & (together == 0))


class LaggedCovariance(CovarianceStructure):
    """The parameters are log standard deviations, and then correlations that depend only on the lag.

    With `by_lag` each lag has its own correlation (Toeplitz). Otherwise there is one (exchangeable), which
    `decays` as its power (first-order autoregressive).
    """

    def __init__(
        self,
        blocks: np.ndarray,
        steps: np.ndarray,
        *,
        heterogeneous: bool = False,
        by_lag: bool = False,
        decays: bool = False,
    ) -> None:
        super().__init__(blocks, steps)
        lags = np.abs(steps[:, None] - steps)
        self._members = np.eye(len(blocks)) if heterogeneous else (np.unique(blocks)[:, None] == blocks) * 1.0
        # How often each standard deviation is a factor of each entry.
        self._factors = self._members[:, :, None] + self._members[:, None, :]
        is_pair = self.same_block & (lags > 0)
        kinds = blocks[:, None] * (lags.max() + 1) + lags * by_lag
        self._pairs = is_pair & (kinds == np.unique(kinds[is_pair])[:, None, None])
        self._powers = np.maximum(lags * decays, 1)

    def _parts(self, theta: np.ndarray, order: int) -> np.ndarray:
        """For each correlation, the derivative of that `order` of the entries which it governs."""
        sd, rho = np.exp(theta[: len(self._members)] @ self._members), theta[len(self._members) :]
        multiple = np.prod([self._powers - k for k in range(order)], axis=0)
        powers = rho[:, None, None] ** np.maximum(self._powers - order, 0)
        return np.outer(sd, sd) * self._pairs * multiple * powers

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        variances = np.exp(2 * theta[: len(self._members)] @ self._members)
        return np.diag(variances) + self._parts(theta, 0).sum(axis=0)

    def nearest(self, sigma: np.ndarray) -> np.ndarray:
        variances, rho = np.diag(sigma), []
        correlation = sigma / np.sqrt(np.outer(variances, variances))
        for pairs in self._pairs:
            power = self._powers[pairs].min()
            mean = correlation[pairs & (self._powers == power)].mean()
            rho.append(np.sign(mean) * abs(mean) ** (1 / power))
        return np.r_[np.log(self._members @ variances / self._members.sum(axis=1)) / 2, rho]

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([self._factors * self.matrix(theta), self._parts(theta, 1)])

    def curvature(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        by_sd = np.tensordot(self._factors * weights, self.derivatives(theta), ([1, 2], [1, 2]))
        by_rho = np.diag((self._parts(theta, 2) * weights).sum(axis=(1, 2)))
        return np.block([[by_sd], [by_sd[:, len(by_sd) :].T, by_rho]])

    def unknown_pair(self, together: np.ndarray) -> tuple[int, int] | None:
        needed = [*self._pairs, *(np.diag(members) > 0 for members in self._members)]
        return next((_first(pairs) for pairs in needed if not together[pairs].any()), None)


def _first(pairs: np.ndarray) -> tuple[int, int] | None:
    return next(((int(a), int(b)) for a, b in np.argwhere(pairs)), None)


#: Each takes the blocks and the steps.
COVARIANCE_STRUCTURES: dict[str, Callable[[np.ndarray, np.ndarray], CovarianceStructure]] = {
    "unstructured": UnstructuredCovariance,
    "heterogeneous_toeplitz": partial(LaggedCovariance, heterogeneous=True, by_lag=True),
    "heterogeneous_ar1": partial(LaggedCovariance, heterogeneous=True, decays=True),
    "heterogeneous_exchangeable": partial(LaggedCovariance, heterogeneous=True),
    "toeplitz": partial(LaggedCovariance, by_lag=True),
    "ar1": partial(LaggedCovariance, decays=True),
    "exchangeable": LaggedCovariance,
}
