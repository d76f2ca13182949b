"""The multivariate normal with free means and covariances, as a recursive system."""

from __future__ import annotations

import numpy as np
from scipy.linalg import solve_triangular

from smmissing.numerics.gaussian import GaussianSystem, wishart_factors


class SaturatedNormal(GaussianSystem):
    """Each variable regressed on a constant and all before it.

    Its "moments" are the means followed by the upper triangle of the covariance, row by row.
    """

    def __init__(self, variables: np.ndarray) -> None:
        n, k = variables.shape
        super().__init__(np.ones((n, 1)), variables, np.tri(k, k + 1, dtype=bool))
        self.upper = np.triu_indices(k)

    def mean_and_cov(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coefficients, log_sd = self.unpack(theta)
        effects = self._effects(coefficients)
        return effects @ coefficients[:, 0], (effects * np.exp(2 * log_sd)) @ effects.T

    def moments(self, theta: np.ndarray) -> np.ndarray:
        mean, cov = self.mean_and_cov(theta)
        return np.concatenate([mean, cov[self.upper]])

    def moments_jacobian(self, theta: np.ndarray) -> np.ndarray:
        coefficients, log_sd = self.unpack(theta)
        effects, (mean, cov), (a, b) = self._effects(coefficients), self.mean_and_cov(theta), self.upper
        equation, column = np.nonzero(self.mask)
        shifts, shared = effects[:, equation], np.c_[np.zeros(len(cov)), cov][:, column]
        return np.block(
            [
                [shifts * np.r_[1.0, mean][column], np.zeros(cov.shape)],
                [
                    shifts[a] * shared[b] + shifts[b] * shared[a],
                    2 * effects[a] * effects[b] * np.exp(2 * log_sd),
                ],
            ]
        )

    def little(self, theta: np.ndarray) -> tuple[float, int]:
        """Little's statistic and its degrees of freedom.

        The distance of a pattern's observed means from the overall ones, in their own covariance, equals
        the distance of its conditional means in the full covariance.
        """
        filled, pattern = self.conditional_means(theta)
        sums = np.array([np.bincount(pattern, column) for column in filled.T])
        distances = (self._quadratic(theta) @ sums * sums).sum(axis=0) / self.data.totals
        return float(distances.sum()), int((~self.data.missing).sum()) - self.n_variables

    def gibbs_step(
        self, moments: np.ndarray, rng: np.random.Generator, prior_scale: np.ndarray
    ) -> np.ndarray:
        """Draw the missing values, then the moments.

        The prior is flat in the means and inverse Wishart, with as many df as variables, in the covariance.
        """
        k = self.n_variables
        cov = np.empty((k, k))
        cov[self.upper] = cov.T[self.upper] = moments[k:]
        centring = np.eye(k, k + 1, 1)
        centring[:, 0] = -moments[:k]
        cross = self.draw_cross_product(centring.T @ np.linalg.solve(cov, centring), rng)
        mean = cross[0, 1:] / self.total
        lower = np.linalg.cholesky(cross[1:, 1:] - np.outer(mean, cross[0, 1:]) + prior_scale)
        root = np.linalg.solve(wishart_factors(np.array([self.total - 1 + k]), k, rng)[0], lower.T).T
        mean = mean + root @ rng.normal(size=k) / np.sqrt(self.total)
        return np.concatenate([mean, (root @ root.T)[self.upper]])

    def _effects(self, coefficients: np.ndarray) -> np.ndarray:
        """The total effect of each residual on each variable."""
        identity = np.eye(self.n_variables)
        return solve_triangular(identity - coefficients[:, 1:], identity, lower=True)
