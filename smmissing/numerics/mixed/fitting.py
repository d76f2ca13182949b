"""Maximising a mixed model's likelihood, and the errors and degrees of freedom of what is found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize

from smmissing.errors import IdentificationError
from smmissing.numerics.families import Family
from smmissing.numerics.mixed.elimination import Level, NestedSystem
from smmissing.numerics.mixed.likelihoods import Integrated, Restricted, Roots
from smmissing.numerics.newton import maximize
from smmissing.numerics.repeated import Satterthwaite
from smmissing.numerics.scaling import whiten

#: A level is singular if some combination of its standardised effects has an SD below this.
_SINGULAR = 1e-4
#: On a link's scale, an SD past this means that the clusters all but decide the outcome.
_LARGEST_SD = 30.0


@dataclass(frozen=True, eq=False)
class MixedSolution:
    """A fit in the data's own units.

    Attributes
    ----------
    components : ndarray
        The lower triangle of each level's covariance by rows, and then the error variance.
    cov : ndarray
        The covariance of `beta` followed by `components`.
    effects : list of ndarray
        Each level's conditional modes, shape (q, clusters).
    """

    beta: np.ndarray
    components: np.ndarray
    cov: np.ndarray
    df: Satterthwaite
    effects: list[np.ndarray]
    is_singular: np.ndarray
    llf: float


def _jacobian(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    steps = np.diag(1e-4 * np.maximum(np.abs(x), 0.02))
    return np.column_stack([(function(x + h) - function(x - h)) / (2 * h.sum()) for h in steps])


def find_maximum(
    likelihood: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximiser and a root of its covariance. Quasi-Newton steps come near; Newton's finish."""
    first = likelihood(start)[0]

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = likelihood(x)
        return ((first - value) / size, -gradient / size) if np.isfinite(value) else (1e3, 0 * x)

    def information(x: np.ndarray) -> np.ndarray:
        hessian = _jacobian(lambda at: likelihood(at)[1], x)
        return -(hessian + hessian.T) / 2

    near = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-9 / size, "gtol": 1e-9}).x
    solution = maximize(lambda x: (*likelihood(x), partial(information, x)), near, tol=1e-7, max_iter=50)
    if not solution.converged:
        raise IdentificationError(
            "The mixed model's likelihood has no maximum. Check that the outcome varies within clusters, and "
            "use fewer random effects."
        )
    unit = np.sqrt(np.abs(np.diag(solution.information))) + 1e-150
    values, vectors = np.linalg.eigh(solution.information / np.outer(unit, unit))
    # In a singular fit, some changes to a root leave its covariance as it is.
    return solution.x, vectors[:, values > 1e-6] / np.sqrt(values[values > 1e-6]) / unit[:, None]


def _snapped(theta: np.ndarray) -> np.ndarray:
    """Make a zero exact, so that rounding noise is not reported as a variance or a correlation."""
    return np.where(np.abs(theta) < _SINGULAR / 100, 0.0, theta)


class Standardised:
    """Levels whose columns are whitened, so that one start suits data in any units."""

    def __init__(self, levels: Sequence[Level], names: Sequence[Sequence[str]]) -> None:
        pairs = zip(levels, names, strict=True)
        self._transforms = [whiten(level.columns.T, names=own).transform for level, own in pairs]
        self.levels = [Level(v.codes, t.T @ v.columns) for v, t in zip(levels, self._transforms, strict=True)]
        self.roots = Roots(levels)

    def components(self, theta: np.ndarray, scale: float = 1.0) -> np.ndarray:
        roots = [t @ root for t, root in zip(self._transforms, self.roots.unpack(theta), strict=True)]
        return scale * np.r_[self.roots.pack([root @ root.T for root in roots]), 1.0]

    def effects(self, effects: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [transform @ each for transform, each in zip(self._transforms, effects, strict=True)]

    def is_singular(self, theta: np.ndarray) -> np.ndarray:
        return np.array([np.linalg.norm(root, -2) < _SINGULAR for root in self.roots.unpack(theta)])


class ConfoundedLevelError(IdentificationError):
    """The fixed effects account for all that the level at `position` could explain."""

    position = 0


def _require_room(likelihood: Restricted) -> None:
    at_zero = likelihood.profile(np.zeros(likelihood.roots.size))
    for position, level in enumerate(at_zero.solved):
        scores = level.scores[:, :-1]
        left = level.trace - np.tensordot(at_zero.unscaled @ scores, scores, ((1, 2), (1, 2)))
        if np.linalg.eigvalsh(left)[0] < 1e-9 * np.trace(level.trace):
            error = ConfoundedLevelError("A random effect is also a fixed effect.")
            error.position = position
            raise error


def _satterthwaite(transform: np.ndarray, cov: np.ndarray, slopes: np.ndarray) -> Satterthwaite:
    """`slopes` has the changes in `cov` along independent errors of the variance parameters."""
    root = np.linalg.cholesky(cov)
    inverse = np.linalg.inv(root)
    return Satterthwaite(transform @ root, inverse @ slopes.reshape(-1, *cov.shape) @ inverse.T)


def fit_linear(X: np.ndarray, y: np.ndarray, random: Standardised, names: Sequence[str]) -> MixedSolution:
    """Fit by REML, with Satterthwaite's degrees of freedom (Giesbrecht and Burns 1985)."""
    whitening, p = whiten(X, names=names), X.shape[1]
    X = whitening.apply(X)
    ordinary = np.linalg.solve(X.T @ X, y @ X)
    residuals = y - X @ ordinary
    if np.linalg.norm(residuals) <= 1e-12 * np.linalg.norm(y):
        raise IdentificationError(
            "The fixed effects fit the outcome exactly, so no variance is left to divide."
        )
    likelihood = Restricted(X, residuals, random.levels)
    _require_room(likelihood)
    theta, root = find_maximum(likelihood, random.roots.start, random.levels[0].count)
    theta = _snapped(theta)

    def variances(at: np.ndarray) -> np.ndarray:
        profile = likelihood.profile(at)
        return np.r_[profile.scale * profile.unscaled.ravel(), random.components(at, profile.scale)]

    # Given the roots, the log of the error variance has an independent error of variance 2 / df.
    slopes = np.c_[_jacobian(variances, theta) @ root, variances(theta) * np.sqrt(2 / likelihood.df)]
    found, spread = likelihood.profile(theta), slopes[p * p :]
    cov = np.zeros((p + len(spread),) * 2)
    cov[:p, :p], cov[p:, p:] = whitening.covariance(found.scale * found.unscaled), spread @ spread.T
    return MixedSolution(
        whitening.transform @ (ordinary + found.beta),
        random.components(theta, found.scale),
        cov,
        _satterthwaite(whitening.transform, found.scale * found.unscaled, slopes[: p * p].T),
        random.effects([np.r_[-found.beta, 1.0] @ each.effects for each in found.solved]),
        random.is_singular(theta),
        float(found.value + np.linalg.slogdet(whitening.transform)[1]),
    )


def fit_generalized(
    X: np.ndarray,
    y: np.ndarray,
    offset: np.ndarray | float,
    family: Family,
    random: Standardised,
    start: np.ndarray,
) -> MixedSolution:
    """Fit by maximum likelihood from the coefficients `start`, with errors from the whole Hessian.

    The degrees of freedom are Satterthwaite's for the working linear model at the modes.
    """
    whitening, p = whiten(X), X.shape[1]
    X, roots = whitening.apply(X), random.roots
    _require_room(Restricted(X, y, random.levels))
    likelihood = Integrated(X, y, offset, family, random.levels)
    params, root = find_maximum(likelihood, np.r_[whitening.inverse @ start, roots.start], len(y))
    theta, modes = _snapped(params[p:]), likelihood.modes(params)
    if np.abs(theta).max() > _LARGEST_SD:
        raise IdentificationError(
            "The clusters all but decide the outcome, so the variance of their effects has no estimate. "
            "Analyse one row for each cluster, or use smm.glm with groups=."
        )
    system = NestedSystem(random.levels, X.T, modes.weights)

    def working(at: np.ndarray) -> np.ndarray:
        return np.linalg.inv(system.eliminate(roots.unpack(at)).gram).ravel()

    spread = np.vstack([whitening.transform @ root[:p], _jacobian(random.components, theta) @ root[p:]])
    return MixedSolution(
        whitening.transform @ params[:p],
        random.components(theta),
        spread @ spread.T,
        _satterthwaite(
            whitening.transform, working(theta).reshape(p, p), (_jacobian(working, theta) @ root[p:]).T
        ),
        random.effects([each.effects[:, 0] for each in modes.solved]),
        random.is_singular(theta),
        likelihood(params)[0],
    )
