"""The one solver: damped Newton steps, for maxima and for roots of estimating equations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

_HALVINGS = 40
# Below this squared distance from the answer, in standard errors, a failed step is rounding noise.
_ROUNDING_FLOOR = 1e-4


@dataclass(frozen=True)
class Solution:
    """Where the solver stopped. It raises nothing itself: callers check ``converged``.

    ``information`` (the Jacobian, for a root), ``gradient`` and ``value`` belong to the last
    point evaluated, ``x - step``. At convergence that step is far below a standard error.
    """

    x: np.ndarray
    value: float
    gradient: np.ndarray
    information: np.ndarray
    step: np.ndarray
    converged: bool
    history: list[float]

    @property
    def iterations(self) -> int:
        """The number of points accepted."""
        return len(self.history)


def ascent_step(information: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The Newton step, made to point uphill where the information is not positive definite."""
    _, step, failed = lapack.dposv(information, gradient)
    if not failed:
        return step
    scale = np.sqrt(np.abs(np.diag(information)))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    return vectors @ (vectors.T @ (gradient / scale) / np.maximum(np.abs(values), 1e-8)) / scale


def maximize(
    objective: Callable[[np.ndarray], tuple[Any, Any, Any]],
    start: np.ndarray,
    *,
    tol: float = 1e-10,
    max_iter: int = 100,
) -> Solution:
    """Maximise a log-likelihood.

    Parameters
    ----------
    objective
        Gives the value, gradient and information (minus the Hessian, or a stand-in for it).
        The last two may be functions of no arguments, called only at accepted points.
        A value of ``-inf`` or NaN marks an invalid point.
    start
        A valid point.
    tol
        Stop when ``gradient @ step``, the squared distance to the maximum in standard errors,
        is below this. That last step is still taken.
    max_iter
        Give up after this many steps.
    """
    x = np.array(start, dtype=float)
    value, gradient, information = objective(x)
    history = [float(value)]
    while True:
        gradient, information = _now(gradient), _now(information)
        if not (np.isfinite(value) and np.isfinite(information).all() and np.isfinite(gradient).all()):
            return Solution(x, value, gradient, information, 0 * x, False, history)
        step = ascent_step(information, gradient) if x.size else x
        distance = gradient @ step
        if distance <= tol:
            return Solution(x + step, value, gradient, information, step, True, history)
        if len(history) > max_iter:
            return Solution(x, value, gradient, information, 0 * x, False, history)
        # Close to the maximum a true gain can be smaller than the value's rounding error.
        noise = 1e-14 * abs(value)
        for halving in range(_HALVINGS):
            trial = objective(x + step)
            if trial[0] > value - (0 if halving else noise) and np.isfinite(trial[0]):
                break
            step = step / 2
        else:
            return Solution(x, value, gradient, information, step, distance < _ROUNDING_FLOOR, history)
        if not trial[0] > value and distance < _ROUNDING_FLOOR:
            return Solution(x + step, value, gradient, information, step, True, history)
        x = x + step
        value, gradient, information = trial
        history.append(float(value))


def find_root(
    equations: Callable[[np.ndarray], tuple[Any, Any]],
    start: np.ndarray,
    *,
    scale: Any = 1.0,
    tol: float = 1e-10,
    max_iter: int = 100,
) -> Solution:
    """Solve estimating equations.

    Parameters
    ----------
    equations
        Gives the summed equations and their Jacobian (or a function of no arguments that gives
        it). NaN marks an invalid point.
    start
        A valid point.
    scale
        Each summed equation's rough standard deviation, such as the root sum of squares of its
        rows, or their covariance matrix; or a function of no arguments that gives either at the
        last point evaluated.
    tol
        Stop when the sum of squared equations, in units of ``scale``, is below this. The last
        step is still taken.
    max_iter
        Give up after this many steps.
    """
    x = np.array(start, dtype=float)
    total, jacobian = equations(x)
    history: list[float] = []
    while True:
        jacobian, standard = _now(jacobian), _standardiser(_now(scale), len(total))
        distance = float(np.sum((standard @ total) ** 2))
        history.append(distance)
        usable = np.isfinite(distance) and np.isfinite(jacobian).all() and len(history) <= max_iter
        if not usable:
            return Solution(x, distance, total, jacobian, 0 * x, False, history)
        # Least squares still moves from a start at which the Jacobian happens to be singular.
        scaled = standard @ jacobian
        columns = np.abs(scaled).max(axis=0)
        columns[columns == 0] = 1.0
        inverse = np.linalg.pinv(scaled / columns, 1e-14) @ standard
        length = np.linalg.norm(inverse @ total)
        step = -(inverse @ total) / columns
        if distance <= tol:
            return Solution(x + step, distance, total, jacobian, step, True, history)
        for _ in range(_HALVINGS):
            trial = equations(x + step)
            # Progress is judged by the length of the step that would remain (Deuflhard's test).
            if np.isfinite(trial[0]).all() and np.linalg.norm(inverse @ trial[0]) < length:
                break
            step = step / 2
        else:
            return Solution(x, distance, total, jacobian, step, distance < _ROUNDING_FLOOR, history)
        x = x + step
        total, jacobian = trial


def _standardiser(scale: Any, size: int) -> np.ndarray:
    """A matrix that gives the equations unit variances, and no correlation if ``scale`` shows any."""
    cov = scale if np.ndim(scale) == 2 else np.diag(np.broadcast_to(scale, size) ** 2.0)
    unit = np.sqrt(np.diag(cov))
    unit = np.where(unit > 0, unit, 1.0)
    if not np.isfinite(cov).all():
        return np.full((size, size), np.nan)
    correlation = cov / np.outer(unit, unit)
    np.fill_diagonal(correlation, 1 + 1e-10)
    return np.linalg.inv(np.linalg.cholesky(correlation)) / unit


def _now(value: Any) -> Any:
    return value() if callable(value) else value
