"""Maximise a likelihood by EM, finished by Newton steps. No accepted step lowers it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.linalg import lapack

from smmissing.errors import ConvergenceError, IdentificationError
from smmissing.numerics import newton

_ROUNDS = 4
_TOLERANCE = 1e-12  # squared distance from the maximum, in standard errors
_FLAT = 1e-10  # smallest usable eigenvalue of the information, scaled to a unit diagonal
_SUSPECT = 1e-5  # an eigenvalue small enough to need a closer look
_EM_HANDOVER = 1e-4  # gain in log-likelihood below which Newton steps take over


class Likelihood(Protocol):
    """What the driver needs. A method ``em_step(theta)`` is used too, where there is one."""

    def loglike(self, theta: np.ndarray) -> float: ...

    def gradient(self, theta: np.ndarray) -> np.ndarray: ...

    def information(self, theta: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Maximum:
    """A local maximum, the inverse of the observed information there, and the log-likelihood by step."""

    theta: np.ndarray
    llf: float
    cov: np.ndarray
    history: np.ndarray


class FlatLikelihoodError(IdentificationError):
    """At `theta` the likelihood has no curvature along `direction`, a unit vector in scaled parameters."""

    theta: np.ndarray
    direction: np.ndarray


class NoMaximumError(ConvergenceError):
    """The likelihood was still rising at `theta`."""

    theta: np.ndarray


def maximize(likelihood: Likelihood, start: np.ndarray, *, em_steps: int = 15) -> Maximum:
    """Climb from `start` to a local maximum.

    Parameters
    ----------
    likelihood : Likelihood
        `information` is minus the Hessian. Outside the parameter space, `loglike` returns NaN or minus
        infinity, or raises ``LinAlgError``.
    start : ndarray
    em_steps : int
        The most EM steps before Newton steps are tried, and again whenever they stall.

    Raises
    ------
    FlatLikelihoodError
        The gradient vanishes where the information is not positive definite.
    NoMaximumError
        No maximum was found inside the parameter space.
    """
    theta = np.asarray(start, dtype=float)
    history = [likelihood.loglike(theta)]
    # Trial points may lie far outside the region where the likelihood can be evaluated.
    with np.errstate(all="ignore"):
        for _ in range(_ROUNDS):
            before = history[-1]
            theta = _run_em(likelihood, theta, history, em_steps)
            solution = newton.maximize(_NewtonObjective(likelihood), theta, tol=_TOLERANCE, max_iter=40)
            history += [llf for llf in np.maximum.accumulate(solution.history) if llf > history[-1]]
            theta = solution.x
            if not solution.converged:
                if history[-1] > before:
                    continue
                break
            theta, curvature = _settle(likelihood, theta)
            if curvature.exceeds(_FLAT):
                return Maximum(theta, history[-1], curvature.inverse(), np.array(history))
            theta = _leave_saddle(likelihood, theta, curvature, history[-1])
    rising = NoMaximumError(
        "The likelihood has no maximum inside the parameter space: it keeps rising towards a boundary. "
        "Simplify the model, or drop variables that are rarely observed."
    )
    rising.theta = theta
    raise rising


def _loglike(likelihood: Likelihood, theta: np.ndarray) -> float:
    try:
        llf = likelihood.loglike(theta)
    except np.linalg.LinAlgError:
        return -np.inf
    return llf if np.isfinite(llf) else -np.inf


def _run_em(likelihood: Any, theta: np.ndarray, history: list[float], steps: int) -> np.ndarray:
    for _ in range(steps if hasattr(likelihood, "em_step") else 0):
        try:
            trial = likelihood.em_step(theta)
        except np.linalg.LinAlgError:
            break
        llf = _loglike(likelihood, trial)
        if llf <= history[-1]:
            break
        theta = trial
        history.append(llf)
        if llf - history[-2] < _EM_HANDOVER:
            break
    return theta


class _NewtonObjective:
    """Feeds the solver. The information is dear, so an old one stands in while it converges quickly."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, self.distance = likelihood, 0.0
        self.gradient = self.information = np.zeros(0)

    def __call__(self, theta: np.ndarray) -> tuple[float, Any, Any]:
        return (
            _loglike(self.likelihood, theta),
            lambda: self._gradient(theta),
            lambda: self._information(theta),
        )

    def _gradient(self, theta: np.ndarray) -> np.ndarray:
        self.gradient = self.likelihood.gradient(theta)
        return self.gradient

    def _information(self, theta: np.ndarray) -> np.ndarray:
        previous = self.distance
        if not (previous and self._measure() < previous / 20):
            self.information = self.likelihood.information(theta)
            self._measure()
        return self.information

    def _measure(self) -> float:
        usable = np.isfinite(self.information).all()
        self.distance = self.gradient @ newton.ascent_step(self.information, self.gradient) if usable else 0.0
        return self.distance


class _Curvature:
    """The information, scaled to a unit diagonal."""

    def __init__(self, information: np.ndarray) -> None:
        diagonal = np.abs(np.diag(information))
        # The floor keeps a diagonal entry that is only rounding error from being scaled up to one.
        self.scale = 1 / np.sqrt(np.maximum(diagonal, 1e-3 * np.median(diagonal) or 1.0))
        self.scaled = information * np.outer(self.scale, self.scale)

    def exceeds(self, eigenvalue: float) -> bool:
        return not lapack.dpotrf(self.scaled - eigenvalue * np.eye(len(self.scale)))[1]

    def inverse(self) -> np.ndarray:
        upper = lapack.dpotri(lapack.dpotrf(self.scaled)[0])[0]
        return (upper + np.triu(upper, 1).T) * np.outer(self.scale, self.scale)


def _settle(likelihood: Likelihood, theta: np.ndarray) -> tuple[np.ndarray, _Curvature]:
    """Step exactly onto a suspected ridge: just beside a bent one, the information looks regular."""
    curvature = _Curvature(likelihood.information(theta))
    for _ in range(2):
        if curvature.exceeds(_SUSPECT):
            break
        values, vectors = np.linalg.eigh(curvature.scaled)
        firm, slope = vectors[:, values > _SUSPECT], curvature.scale * likelihood.gradient(theta)
        theta = theta + curvature.scale * (firm @ (slope @ firm / values[values > _SUSPECT]))
        curvature = _Curvature(likelihood.information(theta))
    return theta, curvature


def _leave_saddle(likelihood: Likelihood, theta: np.ndarray, curvature: _Curvature, llf: float) -> np.ndarray:
    """Move along the direction of least curvature, if the likelihood rises there."""
    direction = np.linalg.eigh(curvature.scaled)[1][:, 0]
    for length in (0.1, -0.1):
        trial = theta + length * curvature.scale * direction
        if _loglike(likelihood, trial) > llf + 1e-7:
            return trial
    flat = FlatLikelihoodError(
        "The likelihood is flat at its maximum, so the data do not determine every parameter. "
        "Simplify the model, or drop variables that are rarely observed together."
    )
    flat.theta, flat.direction = theta, direction
    raise flat
