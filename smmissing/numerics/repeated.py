"""The likelihood of a linear model whose repeated outcomes have an unstructured covariance.

The coefficients are profiled out, so the parameters are the upper triangle of the covariance. With W
a subject's inverse covariance (zero at missed visits), everything is a sum over subjects of products
of W and U = W [X, y], and each pattern of visits is reduced to its cross-product first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from smmissing.errors import IdentificationError
from smmissing.numerics.compress import compress, sort_by_pattern
from smmissing.numerics.em import maximize
from smmissing.numerics.scaling import whiten


@dataclass(frozen=True)
class _State:
    theta: np.ndarray
    inverses: np.ndarray  # W by pattern
    whitened: np.ndarray  # W X by subject, for columns X whose coefficients have unit covariance
    residuals: np.ndarray  # W (y - X beta) by subject
    beta: np.ndarray
    root: np.ndarray  # root @ root.T is the covariance of beta
    llf: float


class RepeatedLikelihood:
    """The profile or restricted log-likelihood of the covariance.

    Parameters
    ----------
    values : ndarray, shape (subjects, visits, columns + 1)
        The design and then the outcome; zero at missed visits.
    seen : ndarray of bool, shape (subjects, visits)
    reml : bool
    """

    def __init__(self, values: np.ndarray, seen: np.ndarray, reml: bool) -> None:
        self.reml, self.n_visits = reml, seen.shape[1]
        data = compress(sort_by_pattern(values.reshape(len(values), -1), ~seen, None), None)
        self.values = data.rows.reshape(-1, *values.shape[1:])
        self.pattern, self.totals, self.seen = data.pattern, data.totals, ~data.missing
        self._both_seen = self.seen[:, :, None] & self.seen[:, None, :]
        ends = np.searchsorted(self.pattern, np.arange(len(self.totals) + 1))
        self._sum_by_pattern = sparse.csr_array((np.ones(ends[-1]), np.arange(ends[-1]), ends))
        self._upper = np.triu_indices(self.n_visits)
        self._last: _State | None = None

    def covariance(self, theta: np.ndarray) -> np.ndarray:
        sigma = np.empty((self.n_visits, self.n_visits))
        sigma[self._upper] = sigma.T[self._upper] = theta
        return sigma

    def start(self) -> np.ndarray:
        squares = (self.values[:, :, -1] ** 2).sum(axis=0) / (self.totals @ self.seen)
        return np.diag(np.maximum(squares, 1e-6 * squares.max()))[self._upper]

    def loglike(self, theta: np.ndarray) -> float:
        return self.state(theta).llf

    def em_step(self, theta: np.ndarray) -> np.ndarray:
        sigma = self.covariance(theta)
        return (sigma + 2 * sigma @ self._slope(theta) @ sigma / self.totals.sum())[self._upper]

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return self._fold(self._slope(theta))

    def information(self, theta: np.ndarray) -> np.ndarray:
        state, visits = self.state(theta), self.n_visits
        inverses = state.inverses.reshape(len(self.totals), -1)
        spread = self._spread(state)
        outer = self._sum_by_pattern @ (spread @ spread.transpose(0, 2, 1)).reshape(len(spread), -1)
        moments = (inverses.T @ (outer - 0.5 * self.totals[:, None] * inverses)).reshape((visits,) * 4)
        information = self._fold(np.moveaxis(self._fold(moments.transpose(0, 2, 1, 3)), 0, -1))
        shifts = self._fold(np.tensordot(state.residuals, state.whitened, (0, 0)))
        information -= shifts @ shifts.T
        if self.reml:
            slopes = self.variance_slopes(theta).reshape(len(theta), -1)
            information -= 0.5 * slopes @ slopes.T
        return information

    def variance_slopes(self, theta: np.ndarray) -> np.ndarray:
        """P_j such that root @ P_j @ root.T is the derivative of beta's covariance in parameter j."""
        whitened = self.state(theta).whitened
        flat = whitened.reshape(len(whitened), -1)
        return self._fold((flat.T @ flat).reshape(whitened.shape[1:] * 2).transpose(0, 2, 1, 3))

    def state(self, theta: np.ndarray) -> _State:
        if self._last is not None and np.array_equal(theta, self._last.theta):
            return self._last
        sigma = self.covariance(theta)
        np.linalg.cholesky(sigma)  # raises outside the parameter space, which no single pattern need span
        padded = np.where(self._both_seen, sigma, np.eye(self.n_visits))
        log_det = 2 * self.totals @ np.log(np.einsum("gaa->ga", np.linalg.cholesky(padded))).sum(axis=1)
        inverses = np.linalg.inv(padded) * self._both_seen
        weighted = (inverses[self.pattern] @ self.values).reshape(-1, self.values.shape[2])
        lower = np.linalg.cholesky(self.values.reshape(weighted.shape).T @ weighted)
        root = solve_triangular(lower[:-1, :-1], np.eye(len(lower) - 1), lower=True, check_finite=False).T
        beta = root @ lower[-1, :-1]
        count = self.totals @ self.seen.sum(axis=1)
        if self.reml:
            count -= len(beta)
            log_det += 2 * np.log(np.diag(lower)[:-1]).sum()
        llf = -0.5 * (count * np.log(2 * np.pi) + log_det + lower[-1, -1] ** 2)
        whitened = (weighted[:, :-1] @ root).reshape(len(self.values), self.n_visits, -1)
        residuals = (weighted @ np.r_[-beta, 1.0]).reshape(-1, self.n_visits)
        self._last = _State(theta.copy(), inverses, whitened, residuals, beta, root, float(llf))
        return self._last

    def _spread(self, state: _State) -> np.ndarray:
        """Columns whose outer products sum to W E[rr'] W; REML counts the uncertainty of beta too."""
        residuals = state.residuals[:, :, None]
        return np.concatenate([state.whitened, residuals], axis=2) if self.reml else residuals

    def _slope(self, theta: np.ndarray) -> np.ndarray:
        """The derivative of the log-likelihood in the covariance matrix."""
        state = self.state(theta)
        spread = self._spread(state)
        expected = np.tensordot(self.totals, state.inverses, 1)
        return 0.5 * (np.tensordot(spread, spread, ([0, 2], [0, 2])) - expected)

    def _fold(self, array: np.ndarray) -> np.ndarray:
        """Turn derivatives in a matrix (the first two axes) into derivatives in its upper triangle."""
        a, b = self._upper
        return ((array[a, b] + array[b, a]).T * np.where(a == b, 0.5, 1.0)).T


@dataclass(frozen=True)
class Satterthwaite:
    """Degrees of freedom from how the coefficients' covariance moves with the covariance parameters."""

    root: np.ndarray  # root @ root.T is the coefficients' covariance
    slopes: np.ndarray  # P_j, for covariance parameters made uncorrelated with unit variance

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        """One value for each row of `contrasts`."""
        rows = contrasts @ self.root
        spread = np.sum([(rows @ slope * rows).sum(axis=1) ** 2 for slope in self.slopes], axis=0)
        twice_squared = 2 * (rows**2).sum(axis=1) ** 2
        return np.divide(twice_squared, spread, out=np.full(len(rows), np.inf), where=spread > 0)

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        """`cov` as it is, and the denominator df of the F test (Fai and Cornelius 1996)."""
        directions = np.linalg.svd(contrasts @ self.root, full_matrices=False)[0]
        df = self.each(directions.T @ contrasts)
        if df.min() <= 2:
            return cov, float(df.min())
        mean = (df / (df - 2)).sum()
        return cov, float(2 * mean / (mean - len(df)))


@dataclass(frozen=True)
class RepeatedFit:
    """Estimates on the scale of the data."""

    beta: np.ndarray
    cov: np.ndarray
    sigma: np.ndarray
    satterthwaite: Satterthwaite
    llf: float
    history: np.ndarray


class RepeatedDesign:
    """A design laid out by subject and visit, ready to be fitted to any outcome.

    `subject` and `visit` are integer codes for the rows of `exog`, with no pair repeated.
    """

    def __init__(
        self, exog: np.ndarray, subject: np.ndarray, visit: np.ndarray, names: Sequence[str] | None = None
    ) -> None:
        whitening = whiten(exog, names=names)
        self.to_beta, self.basis = whitening.transform, whitening.apply(exog)
        self.cells = subject, visit
        self.seen = np.zeros((subject.max() + 1, visit.max() + 1), dtype=bool)
        self.seen[self.cells] = True

    def fit(self, endog: np.ndarray, *, reml: bool = True) -> RepeatedFit:
        """Work on the whitened design and standardised least-squares residuals, then map back."""
        least_squares = np.linalg.solve(self.basis.T @ self.basis, endog @ self.basis)
        residuals = endog - self.basis @ least_squares
        scale = np.sqrt(np.mean(residuals**2))
        if scale <= 1e-13 * np.abs(endog).max():
            raise IdentificationError(
                f"The formula fits the outcome exactly in all {len(endog)} rows, which leaves no variance to "
                "estimate. Use fewer terms, and none that is a copy of the outcome."
            )
        values = np.zeros((*self.seen.shape, len(self.to_beta) + 1))
        values[(*self.cells, slice(-1))] = self.basis
        values[(*self.cells, -1)] = residuals / scale
        likelihood = RepeatedLikelihood(values, self.seen, reml)
        best = maximize(likelihood, likelihood.start(), em_steps=5)
        state = likelihood.state(best.theta)
        root = scale * self.to_beta @ state.root
        slopes = np.tensordot(np.linalg.cholesky(best.cov), likelihood.variance_slopes(best.theta), (0, 0))
        jacobian = len(endog) * np.log(scale)
        if reml:
            jacobian -= np.log(np.abs(np.diag(self.to_beta)) * scale).sum()
        return RepeatedFit(
            beta=self.to_beta @ (least_squares + scale * state.beta),
            cov=root @ root.T,
            sigma=scale**2 * likelihood.covariance(best.theta),
            satterthwaite=Satterthwaite(root, slopes),
            llf=best.llf - jacobian,
            history=best.history - jacobian,
        )
