"""Maximise a likelihood by EM, finished by Newton steps. No accepted step lowers it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from smmissing.errors import ConvergenceError, IdentificationError

_TOLERANCE = 1e-12  # squared distance from the maximum, in standard errors
_FLAT = 1e-10  # smallest usable eigenvalue of the information, scaled to a unit diagonal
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


class _Path:
    """The current point, which only ever moves uphill."""

    def __init__(self, likelihood: Likelihood, start: np.ndarray) -> None:
        self.likelihood, self.theta = likelihood, start
        self.history = [likelihood.loglike(start)]

    def move(self, propose: Callable[[np.ndarray], np.ndarray]) -> bool:
        # A trial point may lie far outside the region where the likelihood can be evaluated.
        try:
            with np.errstate(all="ignore"):
                theta = propose(self.theta)
                llf = self.likelihood.loglike(theta)
        except np.linalg.LinAlgError:
            return False
        if not self.history[-1] <= llf < np.inf:
            return False
        self.theta = theta
        self.history.append(llf)
        return True

    def add(self, step: np.ndarray) -> bool:
        return self.move(lambda theta: theta + step)

    def run_em(self, steps: int) -> bool:
        em_step = getattr(self.likelihood, "em_step", None)
        before = self.history[-1]
        for _ in range(steps):
            if em_step is None or not self.move(em_step) or np.diff(self.history[-2:]) < _EM_HANDOVER:
                break
        return self.history[-1] > before


class _Curvature:
    """Solves with the information; where that is not positive definite, with its eigenvalues made so."""

    def __init__(self, information: np.ndarray) -> None:
        diagonal = np.abs(np.diag(information))
        # The floor keeps a diagonal entry that is only rounding error from being scaled up to one.
        self.scale = 1 / np.sqrt(np.maximum(diagonal, 1e-3 * np.median(diagonal) or 1.0))
        scaled = information * np.outer(self.scale, self.scale)
        self.weakest: np.ndarray | None = None
        try:
            np.linalg.cholesky(scaled - _FLAT * np.eye(len(scaled)))
        except np.linalg.LinAlgError:
            values, vectors = np.linalg.eigh(scaled)
            self.weakest = vectors[:, 0]
            scaled = (vectors * np.maximum(np.abs(values), 1e-6)) @ vectors.T
        self.factor = cho_factor(scaled)

    def solve(self, right: np.ndarray) -> np.ndarray:
        return (self.scale * cho_solve(self.factor, (self.scale * right.T).T).T).T


def maximize(
    likelihood: Likelihood, start: np.ndarray, *, em_steps: int = 15, newton_steps: int = 100
) -> Maximum:
    """Climb from `start` to a local maximum.

    Parameters
    ----------
    likelihood : Likelihood
        `information` is minus the Hessian. Outside the parameter space, `loglike` returns NaN or minus
        infinity, or raises ``LinAlgError``.
    start : ndarray
    em_steps : int
        The most EM steps before Newton steps are tried, and again whenever they stall.
    newton_steps : int
        The most evaluations of the information.

    Raises
    ------
    FlatLikelihoodError
        The gradient vanishes where the information is not positive definite.
    NoMaximumError
        No maximum was found inside the parameter space.
    """
    path = _Path(likelihood, np.asarray(start, dtype=float))
    path.run_em(em_steps)
    for _ in range(newton_steps):
        gradient, information = likelihood.gradient(path.theta), likelihood.information(path.theta)
        if not (np.isfinite(gradient).all() and np.isfinite(information).all()):
            break
        curvature = _Curvature(information)
        step = curvature.solve(gradient)
        distance = step @ gradient
        # Below this, rounding in the log-likelihood hides any gain.
        resolution = max(_TOLERANCE, 1e-13 * abs(path.history[-1]))
        moved = distance > resolution and any(path.add(step / 2**halving) for halving in range(20))
        if not moved and distance < max(1e-6, resolution):
            if curvature.weakest is None:
                cov = curvature.solve(np.eye(len(step)))
                return Maximum(path.theta + step, path.history[-1], (cov + cov.T) / 2, np.array(path.history))
            # Leave a saddle along its rising direction; on a ridge there is none.
            escape = 0.1 * curvature.scale * curvature.weakest
            if not (path.add(escape) or path.add(-escape)) or np.diff(path.history[-2:]) < 1e-7:
                flat = FlatLikelihoodError(
                    "The likelihood is flat at its maximum, so the data do not determine every parameter. "
                    "Simplify the model, or drop variables that are rarely observed together."
                )
                flat.theta, flat.direction = path.theta, curvature.weakest
                raise flat
        elif moved and curvature.weakest is None:
            _reuse(curvature, path, distance)
        elif not (path.run_em(em_steps) or moved):
            break
    rising = NoMaximumError(
        "The likelihood has no maximum inside the parameter space: it keeps rising towards a boundary. "
        "Simplify the model, or drop variables that are rarely observed."
    )
    rising.theta = path.theta
    raise rising


def _reuse(curvature: _Curvature, path: _Path, distance: float) -> None:
    """Keep stepping with the same information, which is dear, for as long as that converges quickly."""
    while distance > _TOLERANCE:
        gradient = path.likelihood.gradient(path.theta)
        step = curvature.solve(gradient)
        previous, distance = distance, step @ gradient
        if distance > previous / 10 or not path.add(step):
            return
