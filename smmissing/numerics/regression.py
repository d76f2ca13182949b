"""Generalised linear models on arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from smmissing.errors import ConvergenceError
from smmissing.numerics.families import Family
from smmissing.numerics.newton import Solution, maximize
from smmissing.numerics.scaling import Whitening, gram, whiten
from smmissing.numerics.separation import check_separation
from smmissing.numerics.sparse import SparseProduct

# A negative binomial with this alpha is a Poisson for every purpose.
SMALLEST_ALPHA = 1e-8
_ROWS_PER_BLOCK = 8192
# For these the natural link is the canonical one, so observed and expected information agree.
_CANONICAL = ("gaussian", "binomial", "poisson")


@dataclass(frozen=True)
class GLMFit:
    """A fitted GLM. It holds the whitened design ``Z``, so keep its numbers and let it go.

    ``gamma`` and ``information`` (observed, weighted, at unit dispersion, penalty included) are
    on the scale of ``Z``. ``family`` carries the estimated ``alpha`` of a negative binomial.
    """

    family: Family
    whitening: Whitening
    Z: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    gamma: np.ndarray
    eta: np.ndarray
    information: np.ndarray

    @property
    def params(self) -> np.ndarray:
        """The coefficients of ``X``."""
        return self.whitening.transform @ self.gamma

    @property
    def df_resid(self) -> int:
        """Rows less coefficients."""
        return len(self.y) - len(self.gamma)

    @property
    def dispersion(self) -> float:
        """Pearson's estimate, as in statsmodels (weights scaled to mean one); else 1."""
        if not self.family.has_dispersion:
            return 1.0
        mu = self.family.mean(self.eta)
        pearson = np.average((self.y - mu) ** 2 / self.family.variance(mu), weights=self.weights)
        return float(pearson * len(self.y) / max(self.df_resid, 1))

    @property
    def expected_information(self) -> np.ndarray:
        """Fisher's information about ``gamma``, weighted, at unit dispersion."""
        canonical = self.family.link == self.family.natural and self.family.name in _CANONICAL
        weights = 1.0 if self.weights is None else self.weights
        return self.information if canonical else gram(self.Z, weights * self.family.fisher(self.eta))


def fit_glm(
    X: np.ndarray,
    y: np.ndarray,
    family: Family,
    weights: np.ndarray | None = None,
    offset: np.ndarray | None = None,
    start: np.ndarray | None = None,
    *,
    penalty: float | np.ndarray = 0.0,
    names: Sequence[str] | None = None,
    drop_aliased: bool = False,
    tol: float = 1e-12,
    whitening: Whitening | None = None,
) -> GLMFit:
    """Fit a GLM by maximum likelihood.

    Parameters
    ----------
    X, y, family, offset
        The model, with no missing values.
    weights
        Positive multipliers of each row's log density.
    start
        Coefficients to start from.
    penalty
        The precision of a normal prior centred on zero: a matrix for the coefficients of ``X``,
        or a number for the whitened ones, which makes it free of units.
    names
        Column names for error messages.
    drop_aliased
        Give zero coefficients to columns that depend on earlier ones, instead of an error.
    tol
        The squared distance, in standard errors, from which one last step is taken. From a warm
        start, ``1e-2`` needs two Hessians and leaves an error far below Monte Carlo noise.
    whitening
        That of ``X``, if it is already known.

    Raises
    ------
    CollinearityError, SeparationError, ConvergenceError
    """
    whitening = whitening or whiten(X, names=names, drop_aliased=drop_aliased)
    Z, transform = whitening.apply(X), whitening.transform
    ridge = (
        transform.T @ penalty @ transform if np.ndim(penalty) else np.diag(np.full(Z.shape[1], penalty * 1.0))
    )
    likelihood = _Likelihood(Z, y, family, weights, offset, ridge)
    # Stop early enough that a separated model's information can still be inverted.
    solution = likelihood.solve(None if start is None else whitening.inverse @ start, max(tol, 1e-7))
    if family.discrete and (not solution.converged or np.abs(Z @ solution.step).max() > 5e-3):
        if tol > 1e-7 and np.abs(Z @ solution.step).max() > 2e-2:
            solution = likelihood.solve(solution.x, 1e-7)
        if not ridge.any():
            gap = np.abs(y - family.mean(likelihood.eta(solution.x)))
            edge = (y == 0) | ((y == 1) & (family.name == "binomial"))
            check_separation(np.asarray(X), y, edge & (gap < 1e-4), whitening, names)
    if solution.converged and solution.gradient @ solution.step > tol:
        solution = likelihood.solve(solution.x, tol)
    if solution.converged and family.estimates_alpha:
        likelihood, solution = _estimate_alpha(likelihood, solution, tol)
    if not solution.converged:
        raise ConvergenceError(
            f"The {family.name} model with the {family.link.name} link found no maximum at which every "
            f"fitted mean is valid. {_remedy(family)}"
        )
    information = solution.information * likelihood.unit
    return GLMFit(
        likelihood.family, whitening, Z, y, weights, solution.x, likelihood.eta(solution.x), information
    )


def _remedy(family: Family) -> str:
    """Advise a model that estimates the same effect, where there is one."""
    if family.name == "binomial" and family.link.name == "log":
        return "For risk ratios use family='poisson', whose default robust errors are valid (Zou 2004)."
    if family.name == "binomial" and family.link.name == "identity":
        return "For risk differences use family='gaussian', whose default robust errors are valid."
    if family.link != family.natural:
        return f"Try the {family.natural.name} link."
    return "Look for outlying values, or use fewer terms."


@dataclass
class _Likelihood:
    """The log-likelihood of the whitened coefficients, divided by ``unit`` to free it of units."""

    Z: np.ndarray
    y: np.ndarray
    family: Family
    weights: np.ndarray | None
    offset: np.ndarray | None
    ridge: np.ndarray
    unit: float = 1.0

    def __post_init__(self) -> None:
        self.unit = 1.0 if self.weights is None else float(self.weights.mean())
        if self.family.has_dispersion:
            self.unit *= float(np.var(self.y) / self.family.variance(self.centre)) or 1.0

    @cached_property
    def centre(self) -> float:
        return float(np.average(self.y, weights=self.weights))

    def eta(self, gamma: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        eta = self.Z[rows] @ gamma
        return eta if self.offset is None else eta + self.offset[rows]

    def __call__(self, gamma: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        gradient, information = -self.ridge @ gamma, self.ridge.copy()
        value = gamma @ gradient / 2
        size = len(self.y) if isinstance(self.Z, SparseProduct) else _ROWS_PER_BLOCK
        for first in range(0, len(self.y), size):
            rows = slice(first, first + size)
            eta, y = self.eta(gamma, rows), self.y[rows]
            kernel = self.family.kernel(y, eta)
            value += kernel.sum() if self.weights is None else kernel @ self.weights[rows]
            if not np.isfinite(value):
                return -np.inf, gradient, information
            score, curvature = self.family.derivatives(y, eta)
            if self.weights is not None:
                score, curvature = score * self.weights[rows], curvature * self.weights[rows]
            gradient += score @ self.Z[rows]
            if not self.family.linear:
                information += gram(self.Z[rows], curvature)
        if self.family.linear:
            information += self._products
        return value / self.unit, gradient / self.unit, information / self.unit

    @cached_property
    def _products(self) -> np.ndarray:
        """The information of a linear model, which is the same at any coefficients."""
        return gram(self.Z, self.weights)

    def solve(self, start: np.ndarray | None, tol: float) -> Solution:
        """Maximise from the first valid starting point."""
        with np.errstate(all="ignore"):
            for gamma in self._starts(start):
                solution = maximize(self, gamma, tol=tol)
                if solution.converged or (solution.iterations > 1 and gamma is not start):
                    break
        return solution

    def _starts(self, given: np.ndarray | None) -> Iterator[np.ndarray]:
        if given is not None:
            yield given
        n, p = self.Z.shape
        if n > 5000 * p and not self.family.linear:
            # A fit to a thinned sample saves half of the passes over a large one.
            weights, offset = (None if a is None else a[::23] for a in (self.weights, self.offset))
            thinned = _Likelihood(
                np.asfortranarray(self.Z[::23]), self.y[::23], self.family, weights, offset, 1e-2 * np.eye(p)
            )
            yield thinned.solve(None, 1.0).x
        centre = 0.5 if self.family.name == "binomial" else self.centre
        shift = 0.0 if self.offset is None else self.offset
        for mu in (self.y if self.family.linear else (self.y + centre) / 2, np.full(n, self.centre)):
            yield (self.family.link.apply(mu) - shift) @ self.Z / n
        yield np.zeros(p)


def _estimate_alpha(likelihood: _Likelihood, solution: Solution, tol: float) -> tuple[_Likelihood, Solution]:
    """Alternate between alpha and the coefficients, which is quick because they are orthogonal."""
    y, family = likelihood.y, likelihood.family
    weights = np.ones(len(y)) if likelihood.weights is None else likelihood.weights / likelihood.unit

    def objective(log_alpha: np.ndarray) -> tuple[Any, Any, Any]:
        trial = family.with_alpha(np.exp(np.clip(log_alpha[0], -25, 25)))
        score, curvature = trial.dispersion_score(y, eta), trial.dispersion_curvature(y, eta)
        return (
            weights @ trial.log_density(y, eta),
            np.array([weights @ score]),
            np.array([[weights @ curvature]]),
        )

    for _ in range(50):
        before, eta = solution.x, likelihood.eta(solution.x)
        mu = family.mean(eta)
        alpha = weights @ ((y - mu) ** 2 - y) / (weights @ mu**2)
        if alpha > SMALLEST_ALPHA:
            alpha = np.exp(maximize(objective, np.log([alpha]), tol=max(tol, 1e-8)).x[0])
        likelihood = replace(likelihood, family=family.with_alpha(max(alpha, SMALLEST_ALPHA)))
        solution = likelihood.solve(before, tol)
        if (solution.x - before) @ solution.information @ (solution.x - before) < max(tol, 1e-10):
            break
    return likelihood, solution
