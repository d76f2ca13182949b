"""The likelihood of a linear model whose repeated outcomes are jointly normal.

The coefficients are profiled out, so the parameters are those of the covariance structure. With W
a subject's inverse covariance (zero at missed visits), everything is a sum over subjects of products
of W and U = W [X, y], and each pattern of visits is reduced to its cross-product first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from smmissing.errors import IdentificationError
from smmissing.numerics.compress import compress, sort_by_pattern
from smmissing.numerics.em import Maximum, maximize
from smmissing.numerics.scaling import whiten
from smmissing.numerics.visit_covariance import CovarianceStructure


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
    structure : CovarianceStructure
    reml : bool
    """

    def __init__(
        self, values: np.ndarray, seen: np.ndarray, structure: CovarianceStructure, reml: bool
    ) -> None:
        self.structure, self.reml, self.n_visits = structure, reml, seen.shape[1]
        data = compress(sort_by_pattern(values.reshape(len(values), -1), ~seen, None), None)
        self.values = data.rows.reshape(-1, *values.shape[1:])
        self.pattern, self.totals, self.seen = data.pattern, data.totals, ~data.missing
        self._both_seen = self.seen[:, :, None] & self.seen[:, None, :]
        ends = np.searchsorted(self.pattern, np.arange(len(self.totals) + 1))
        self._sum_by_pattern = sparse.csr_array((np.ones(ends[-1]), np.arange(ends[-1]), ends))
        self._subjects = self.totals @ (self.seen @ structure.same_block)
        self._last: _State | None = None

    def start(self) -> np.ndarray:
        squares = (self.values[:, :, -1] ** 2).sum(axis=0) / np.maximum(self.totals @ self.seen, 1)
        return self.structure.nearest(np.diag(np.maximum(squares, 1e-6 * squares.max())))

    def loglike(self, theta: np.ndarray) -> float:
        return self.state(theta).llf

    def em_step(self, theta: np.ndarray) -> np.ndarray:
        """This is an exact EM step if the covariance is unstructured, and otherwise near one."""
        sigma = self.structure.matrix(theta)
        return self.structure.nearest(sigma + 2 * sigma @ self._slope(theta) @ sigma / self._subjects)

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return self._chain_rule(theta, self._slope(theta))[:, 0]

    def information(self, theta: np.ndarray) -> np.ndarray:
        state, visits = self.state(theta), self.n_visits
        inverses = state.inverses.reshape(len(self.totals), -1)
        spread = self._spread(state)
        outer = self._sum_by_pattern @ (spread @ spread.transpose(0, 2, 1)).reshape(len(spread), -1)
        moments = (inverses.T @ (outer - 0.5 * self.totals[:, None] * inverses)).reshape((visits,) * 4)
        information = self._chain_rule(theta, self._chain_rule(theta, moments.transpose(0, 2, 1, 3)).T)
        shifts = self._chain_rule(theta, np.tensordot(state.residuals, state.whitened, (0, 0)))
        information -= shifts @ shifts.T + self.structure.curvature(theta, self._slope(theta))
        if self.reml:
            slopes = self.variance_slopes(theta).reshape(len(theta), -1)
            information -= 0.5 * slopes @ slopes.T
        return information

    def variance_slopes(self, theta: np.ndarray) -> np.ndarray:
        """P_j such that root @ P_j @ root.T is the derivative of beta's covariance in parameter j."""
        whitened = self.state(theta).whitened
        flat, width = whitened.reshape(len(whitened), -1), whitened.shape[2]
        products = (flat.T @ flat).reshape(whitened.shape[1:] * 2).transpose(0, 2, 1, 3)
        return self._chain_rule(theta, products).reshape(-1, width, width)

    def second_order_term(self, theta: np.ndarray, cov: np.ndarray) -> np.ndarray:
        """Kenward and Roger's sum of ``cov[j, k] * Q_jk``, on the whitened columns."""
        state, derivatives = self.state(theta), self.structure.derivatives(theta)
        products = np.tensordot(derivatives, np.tensordot(cov, derivatives, 1), (0, 0))
        middle = np.tensordot(state.inverses, products, ([1, 2], [1, 2]))
        return np.tensordot(state.whitened, middle[self.pattern] @ state.whitened, ([0, 1], [0, 1]))

    def state(self, theta: np.ndarray) -> _State:
        if self._last is not None and np.array_equal(theta, self._last.theta):
            return self._last
        sigma = self.structure.matrix(theta)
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

    def _chain_rule(self, theta: np.ndarray, array: np.ndarray) -> np.ndarray:
        """Turn derivatives in the covariance matrix (the leading axes) into a row for each parameter."""
        size = self.n_visits**2
        return self.structure.derivatives(theta).reshape(-1, size) @ array.reshape(size, -1)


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
class KenwardRoger(Satterthwaite):
    """Kenward and Roger's (1997) degrees of freedom. For a single contrast they are Satterthwaite's."""

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        """Match two moments of the Wald statistic to a scaled F. The scale goes into the covariance."""
        basis, q = np.linalg.qr((contrasts @ self.root).T)[0], len(contrasts)
        slopes = basis.T @ self.slopes @ basis
        a1, a2 = (np.einsum("jaa->j", slopes) ** 2).sum(), (slopes**2).sum()
        b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        mean, variance = 1 / (1 - a2 / q), 2 / q * (1 + c1 * b) / ((1 - c2 * b) ** 2 * (1 - c3 * b))
        df = 4 + (q + 2) / (q * variance / (2 * mean**2) - 1)
        scale = df / (mean * (df - 2))
        if not (df > 0 and scale > 0):
            raise IdentificationError(
                f"There are too few subjects for a Kenward-Roger test of {q} constraints. Test fewer at once."
            )
        return cov / scale, float(df)


@dataclass(frozen=True, eq=False)
class RepeatedFit:
    """A maximum of the likelihood. `to_beta` and `scale` take its coefficients and outcome to the data's."""

    likelihood: RepeatedLikelihood
    best: Maximum
    least_squares: np.ndarray
    to_beta: np.ndarray
    scale: float
    nobs: int

    @property
    def beta(self) -> np.ndarray:
        return self.to_beta @ (self.least_squares + self.scale * self.likelihood.state(self.best.theta).beta)

    @property
    def sigma(self) -> np.ndarray:
        return self.scale**2 * self.likelihood.structure.matrix(self.best.theta)

    @property
    def history(self) -> np.ndarray:
        """The log-likelihood after each step."""
        jacobian = self.nobs * np.log(self.scale)
        if self.likelihood.reml:
            jacobian -= np.log(np.abs(np.diag(self.to_beta)) * self.scale).sum()
        return self.best.history - jacobian

    @cached_property
    def _root(self) -> np.ndarray:
        return self.scale * self.to_beta @ self.likelihood.state(self.best.theta).root

    @cached_property
    def _slopes(self) -> np.ndarray:
        slopes = self.likelihood.variance_slopes(self.best.theta)
        return np.tensordot(np.linalg.cholesky(self.best.cov), slopes, (0, 0))

    def satterthwaite(self) -> tuple[np.ndarray, Satterthwaite]:
        """The coefficients' usual covariance, and its degrees of freedom."""
        return self._root @ self._root.T, Satterthwaite(self._root, self._slopes)

    def kenward_roger(self) -> tuple[np.ndarray, Satterthwaite]:
        """Their covariance inflated for estimating `sigma`, and its degrees of freedom.

        This is the first-order form, which does not depend on how the structure is parametrised.
        """
        added = self.likelihood.second_order_term(self.best.theta, self.best.cov)
        added -= np.tensordot(self._slopes, self._slopes, ([0, 2], [0, 1]))
        cov = self._root @ (np.eye(len(added)) + added + added.T) @ self._root.T
        return cov, KenwardRoger(self._root, self._slopes)


def fit_repeated(
    exog: np.ndarray,
    endog: np.ndarray,
    subject: np.ndarray,
    visit: np.ndarray,
    structure: CovarianceStructure,
    *,
    reml: bool = True,
    names: Sequence[str] | None = None,
    near: np.ndarray | None = None,
) -> RepeatedFit:
    """Maximise the likelihood on the whitened design and standardised least-squares residuals.

    `subject` and `visit` are integer codes for the rows, with no pair repeated. `near` is the covariance from
    similar data.
    """
    whitening = whiten(exog, names=names)
    basis = whitening.apply(exog)
    least_squares = np.linalg.solve(basis.T @ basis, endog @ basis)
    residuals = endog - basis @ least_squares
    scale = float(np.sqrt(np.mean(residuals**2)))
    if scale <= 1e-13 * np.abs(endog).max():
        raise IdentificationError(
            f"The formula fits the outcome exactly in all {len(endog)} rows, which leaves no variance to "
            "estimate. Use fewer terms, and none that is a copy of the outcome."
        )
    seen = np.zeros((subject.max() + 1, len(structure.same_block)), dtype=bool)
    values = np.zeros((*seen.shape, basis.shape[1] + 1))
    seen[subject, visit], values[subject, visit] = True, np.column_stack([basis, residuals / scale])
    likelihood = RepeatedLikelihood(values, seen, structure, reml)
    if near is None:
        best = maximize(likelihood, likelihood.start(), em_steps=5)
    else:
        best = maximize(likelihood, structure.nearest(near / scale**2), em_steps=0)
    return RepeatedFit(likelihood, best, least_squares, whitening.transform, scale, len(endog))
