"""Generalised estimating equations on arrays.

The equations are the sum over subjects of ``D' inv(V) W (y - mu)``. V covers all of a subject's rows, and the
weights W multiply only the residuals: weighting inside V, as for variance weights, is biased under dropout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smmissing.errors import ConvergenceError
from smmissing.numerics.correlation import STRUCTURES, Correlation
from smmissing.numerics.families import Family
from smmissing.numerics.newton import find_root
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.scaling import Whitening


@dataclass(frozen=True)
class GEEFit:
    """A solution, with what its covariance needs. All of it is for the whitened coefficients `gamma`.

    Attributes
    ----------
    instruments, slopes : ndarray of shape (rows, coefficients)
        ``inv(V) D`` at unit dispersion, and ``D``.
    residuals : ndarray
        ``y - mu``, not weighted.
    """

    gamma: np.ndarray
    whitening: Whitening
    correlation: Correlation
    dispersion: float
    instruments: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray

    @property
    def params(self) -> np.ndarray:
        return self.whitening.transform @ self.gamma


def solve_gee(
    X: np.ndarray,
    y: np.ndarray,
    subject: np.ndarray,
    visit: np.ndarray,
    family: Family,
    structure: str,
    *,
    offset: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    augmented: np.ndarray | None = None,
    names: Sequence[str] | None = None,
    tol: float = 1e-14,
) -> GEEFit:
    """Solve the equations, estimating the working correlation as they go.

    Parameters
    ----------
    X, y, subject, visit, offset
        Rows sorted by subject and then by visit. `y` is not read where the weight is zero.
    weights
        Inverse probabilities of being observed.
    augmented
        An outcome for every row, which then stands unweighted in the equations. The weighted `y` still gives
        the starting point, the dispersion and the correlation.
    tol
        The squared distance from the solution, in standard errors, at which to stop.
    """
    weights = np.ones(len(y)) if weights is None else weights
    seen = slice(None) if weights.all() else weights > 0
    start = fit_glm(
        X[seen],
        y[seen],
        family,
        weights[seen],
        None if offset is None else offset[seen],
        names=names,
        tol=1e-4,
    )
    family, whitening, width = start.family, start.whitening, len(start.gamma)
    Z, y = X @ whitening.transform, np.where(weights > 0, y, 0.0)
    correlation = STRUCTURES[structure](subject, visit, weights)
    target, factor = (y, weights) if augmented is None else (augmented, np.ones(len(y)))

    def evaluate(gamma: np.ndarray) -> GEEFit | None:
        eta = Z @ gamma + (0.0 if offset is None else offset)
        mean, slope = family.mean(eta), family.link.derivative(eta)
        spread = np.sqrt(family.variance(mean))
        pearson = (y - mean) / spread * (weights > 0)
        dispersion = weights @ pearson**2 / max(weights.sum() - width, 1.0)
        if not np.isfinite(dispersion):
            return None
        correlation.update(pearson / np.sqrt(dispersion or 1.0), width)
        instruments = correlation.solve(Z * (slope / spread)[:, None]) / spread[:, None]
        return GEEFit(
            gamma,
            whitening,
            correlation,
            float(dispersion) if family.has_dispersion else 1.0,
            instruments,
            Z * slope[:, None],
            target - mean,
        )

    def equations(gamma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fit = evaluate(gamma)
        if fit is None:
            return np.full(width, np.nan), np.eye(width)
        return (factor * fit.residuals) @ fit.instruments, -(fit.instruments.T * factor) @ fit.slopes

    with np.errstate(all="ignore"):
        unit = np.sqrt(np.diag(start.information) * start.dispersion)
        solution = find_root(equations, start.gamma, scale=unit, tol=tol, max_iter=300)
        fit = evaluate(solution.x) if solution.converged else None
    if fit is None:
        raise ConvergenceError(
            f"The estimating equations with the {structure} working correlation have no solution at which "
            "every fitted mean is valid. Try cov_struct='independence', fewer terms, or another link."
        )
    return fit
