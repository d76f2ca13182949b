"""Generalised estimating equations on arrays.

The equations are the sum over subjects of ``D' inv(V) W (y - mu)``. V covers all of a subject's rows, and the
weights W multiply only the residuals: weighting inside V, as for variance weights, is biased under dropout.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smmissing.errors import ConvergenceError, DataError, IdentificationError, SizeLimitError
from smmissing.numerics.correlation import STRUCTURES, Correlation
from smmissing.numerics.families import Family
from smmissing.numerics.newton import find_root
from smmissing.numerics.regression import COV_TYPES, fit_glm
from smmissing.numerics.sandwich import MAX_CLUSTER_VALUES, Block, sandwich
from smmissing.numerics.scaling import Whitening


def require_known_cov_type(cov_type: str) -> None:
    if cov_type not in COV_TYPES:
        raise DataError(f"cov_type must be one of {', '.join(COV_TYPES)}; got {cov_type!r}.")


@dataclass(frozen=True)
class GEEFit:
    """A solution, with what its covariance needs. All but `params` are for whitened coefficients.

    Attributes
    ----------
    instruments, slopes : ndarray of shape (rows, coefficients)
        ``inv(V) D`` at unit dispersion, and ``W D``.
    residuals : ndarray
        ``W (y - mu)``.
    """

    params: np.ndarray
    whitening: Whitening
    correlation: Correlation
    dispersion: float
    instruments: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """Each subject's share of the equations."""
        return self.correlation.by_subject @ (self.instruments * self.residuals[:, None])

    def covariance(
        self,
        cov_type: str,
        others: Sequence[Block] = (),
        jacobian: Mapping[str, np.ndarray] | None = None,
        correction: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """The covariance of `params`, given the `others` in the stack and the `jacobian` in them.

        `correction` is added to the scores, for parameters whose influence is already known.
        """
        require_known_cov_type(cov_type)
        information, count = self.instruments.T @ self.slopes, len(self.correlation.sizes)
        if cov_type == "nonrobust":
            return self.whitening.covariance(self.dispersion * np.linalg.inv(information))
        if count <= len(information):
            raise IdentificationError(
                f"The model has {len(information)} coefficients but only {count} subjects, too few for a "
                "robust covariance. Use fewer terms, and check that groups= names the subject."
            )
        own = Block("gee", self.scores + correction, {"gee": -information, **(jacobian or {})})
        leverage = self._shares() if cov_type in ("HC2", "HC3") else None
        cov = sandwich([*others, own], leverage=leverage, root=cov_type == "HC2").cov
        return self.whitening.covariance(
            cov * (count / (count - len(information)) if cov_type == "HC1" else 1)
        )

    def _shares(self) -> np.ndarray:
        """Each subject's share of the information."""
        count, width = len(self.correlation.sizes), self.slopes.shape[1]
        if count * width**2 > MAX_CLUSTER_VALUES:
            raise SizeLimitError(
                f"The leverage correction for {count:,} subjects and {width} coefficients needs "
                f"{count * width**2:,} values; the limit is {MAX_CLUSTER_VALUES:,}. Use cov_type='HC0'."
            )
        shares = np.empty((count, width, width))
        for k, column in enumerate(self.instruments.T):
            shares[:, k] = self.correlation.by_subject @ (column[:, None] * self.slopes)
        return shares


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
            whitening.transform @ gamma,
            whitening,
            correlation,
            float(dispersion) if family.has_dispersion else 1.0,
            instruments,
            Z * (slope * factor)[:, None],
            factor * (target - mean),
        )

    def equations(gamma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fit = evaluate(gamma)
        if fit is None:
            return np.full(width, np.nan), np.eye(width)
        return fit.residuals @ fit.instruments, -fit.instruments.T @ fit.slopes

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
