"""Maximising a joint model's likelihood from one start."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from smmissing.data.sampling import Sampling
from smmissing.errors import SizeLimitError
from smmissing.joint.integration.likelihood import ACCURACY, IntegratedLikelihood
from smmissing.joint.integration.linear_normal import ClosedLikelihood, closed_form
from smmissing.joint.integration.nodes import first_sections
from smmissing.joint.integration.unknowns import Unknowns
from smmissing.joint.likelihood.model import JointModel
from smmissing.joint.likelihood.undetermined import Guard, UndeterminedError, blame, explain, guards_of
from smmissing.joint.sampling.parameters import inverse_root
from smmissing.numerics import em, newton
from smmissing.numerics.sandwich import jackknifed_meat
from smmissing.numerics.scaling import gram

MOST_PARAMETERS = 3000
# Ratios of a weak prior's precision to the data's: worth a closer look, and proof that the data set no limit.
_SUSPECT, _UNLIMITED = 0.04, 1.0
# Variances: over what complete data would give, and of a standardised linear predictor.
_MOST_INFLATION, _MOST_VARIANCE = 1e4, 1e4
_STEEPEST_SELECTION = 25.0
_MOST_EM_STEPS = 8
_MOST_RENEWALS, _SETTLED = 4, 0.3  # the second in standard errors
_FEW_NODES_PER_ROW, _LITTLE_WORK = 40, 5e6  # the second in nodes times parameters
Likelihood = ClosedLikelihood | IntegratedLikelihood


class _Objective:
    """The log-likelihood plus some guards, in the coordinates of the model's basis."""

    def __init__(self, model: JointModel, likelihood: Likelihood, guards: Iterable[Guard]) -> None:
        self.model, self.likelihood, self.basis = model, likelihood, model.basis
        self.mean, self.precision = np.zeros(len(self.basis)), np.zeros(self.basis.shape)
        for guard in guards:
            self.mean[guard.at], self.precision[np.ix_(guard.at, guard.at)] = guard.mean, guard.precision
        self._slopes = model.selection_slopes

    def coordinates(self, theta: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.basis, theta)

    def loglike(self, point: np.ndarray) -> float:
        theta = self.basis @ point
        return self.likelihood.loglike(theta) - (theta - self.mean) @ self.precision @ (theta - self.mean) / 2

    def gradient(self, point: np.ndarray) -> np.ndarray:
        theta = self.basis @ point
        if np.abs(point[self._slopes]).max(initial=0) > _STEEPEST_SELECTION:
            direction = np.zeros(len(point))
            direction[self._slopes] = point[self._slopes]
            raise self.failure(point, direction, is_rising=True)
        return (self.likelihood.gradient(theta) - self.precision @ (theta - self.mean)) @ self.basis

    def information(self, point: np.ndarray) -> np.ndarray:
        return self.basis.T @ (self.likelihood.information(self.basis @ point) + self.precision) @ self.basis

    def em_step(self, point: np.ndarray) -> np.ndarray:
        return self.coordinates(self.likelihood.em_step(self.basis @ point))

    def approach(
        self, point: np.ndarray, tol: float, steps: int
    ) -> tuple[np.ndarray, list[float], np.ndarray]:
        """Take Newton steps. Return the last point evaluated, the values so far, and the covariance there."""
        solution = newton.maximize(
            lambda x: (self.loglike(x), lambda: self.gradient(x), lambda: self.information(x)),
            point,
            tol=tol,
            max_iter=steps,
        )
        values, vectors = np.linalg.eigh(np.nan_to_num(solution.information, posinf=0, neginf=0))
        root = self.basis @ vectors / np.sqrt(np.abs(values) + 1e-12)
        return solution.x - solution.step * solution.converged, solution.history[1:], root @ root.T

    def failure(self, point: np.ndarray, direction: np.ndarray, is_rising: bool) -> UndeterminedError:
        error = UndeterminedError(explain(self.model, self.basis @ point, direction, is_rising))
        error.llf = self.likelihood.loglike(self.basis @ point) - self.likelihood.jump
        error.is_rising, error.culprit = is_rising, int(blame(self.model, direction).argmax())
        return error


@dataclass(frozen=True, eq=False)
class Peak:
    """A maximum. `cov` inverts the observed information, with the `guards` that had to stay.

    `error` is that of integration, in standard errors of the analysis coefficients.
    """

    theta: np.ndarray
    llf: float
    cov: np.ndarray
    history: np.ndarray
    error: float
    guards: list[Guard]
    likelihood: Likelihood


def likelihood_of(model: JointModel, theta: np.ndarray) -> Likelihood:
    """Return the model's unpenalised likelihood, ready to be evaluated near `theta`."""
    if len(theta) > MOST_PARAMETERS:
        raise SizeLimitError(
            f"The joint model has {len(theta):,} parameters; the limit for its likelihood is "
            f"{MOST_PARAMETERS:,}. Use method='mi', or give the covariates fewer terms through models=."
        )
    factors = tuple(replace(f, regression=f.regression.without_prior()) for f in model.sequential.factors)
    sequential = replace(model.sequential, factors=factors)
    # A selection model's likelihood is nearly flat, which magnifies errors of integration.
    accuracy = ACCURACY / 10 if len(model.selection_slopes) else ACCURACY
    return closed_form(sequential) or IntegratedLikelihood(sequential, theta, accuracy)


def is_affordable(model: JointModel) -> bool:
    """Whether quadrature would take no more than a few times as long as simulating the missing values."""
    if closed_form(model.sequential) is not None:
        return True
    with np.errstate(all="ignore"):
        sections = first_sections(Unknowns(model.sequential, model.state.params), ACCURACY)
    nodes = sum(len(section.level) * len(section.rules[0]) for section in sections)
    return nodes <= _FEW_NODES_PER_ROW * model.sequential.nobs or nodes * len(model.start) <= _LITTLE_WORK


def climb(model: JointModel) -> Peak:
    """Return the maximum that is reached from the model's start."""
    with np.errstate(all="ignore"):
        likelihood, guards = likelihood_of(model, model.start), guards_of(model)
        objective = _Objective(model, likelihood, guards)
        point = objective.coordinates(model.start)
        history = [objective.loglike(point)]
        for _ in range(_MOST_EM_STEPS):
            trial = objective.em_step(point)
            if not (value := objective.loglike(trial)) > history[-1]:
                break
            point = trial
            history.append(value)
            if value - history[-2] < 0.3 + len(point) / 10:
                break
        point, values, cov = objective.approach(point, 0.3 + len(point) / 5, 30)
        history += values
        # The prior for a level that is never seen with a covariate is part of the model.
        kept = [guard for guard in guards if model.sequential.factors[guard.position].unseen]
        guards = [guard for guard in guards if not model.sequential.factors[guard.position].unseen]
        if suspects := [guard for guard in guards if guard.pull(cov) > _SUSPECT]:
            # Each free step towards an infinite maximum divides the curvature by e.
            cov = _Objective(model, likelihood, kept).approach(point, 1e-6, 5)[2]
            kept += [guard for guard in suspects if guard.pull(cov) > _UNLIMITED]
        while True:
            try:
                return _finish(_Objective(model, likelihood, kept), point, kept, list(history))
            except UndeterminedError as error:
                # A nuisance parameter may also diverge slowly, which shows only when the fit fails.
                unused = [g for g in guards if error.culprit in g.at and all(g is not k for k in kept)]
                if not unused:
                    raise
                kept += unused


def _finish(objective: _Objective, start: np.ndarray, guards: list[Guard], history: list[float]) -> Peak:
    likelihood, basis, point = objective.likelihood, objective.basis, start
    for _ in range(_MOST_RENEWALS):
        try:
            top = em.maximize(objective, point, em_steps=0)
        except em.FlatLikelihoodError as flat:
            raise objective.failure(flat.theta, flat.direction, _has_run_off(flat.theta - start)) from None
        except em.NoMaximumError as rising:
            raise objective.failure(rising.theta, rising.theta - start, is_rising=True) from None
        _require_determined(objective, top, _has_run_off(top.theta - start))
        history += list(top.history)
        # The step that fresh nodes call for both measures and removes the error of the old ones.
        likelihood.renew(basis @ top.theta)
        step = top.cov @ objective.gradient(top.theta)
        point = max(top.theta + step, top.theta, key=objective.loglike)
        moves = np.abs(step) / np.sqrt(np.diag(top.cov))
        if moves.max() < _SETTLED:
            break
    llf = likelihood.loglike(basis @ point) - likelihood.jump
    steps = np.array(history) - likelihood.jump
    error = likelihood.error and max(
        likelihood.error, moves[objective.model.spans[objective.model.position]].max()
    )
    cov = basis @ top.cov @ basis.T
    return Peak(basis @ point, llf, cov, np.r_[steps[steps < llf], llf], float(error), guards, likelihood)


def _has_run_off(move: np.ndarray) -> bool:
    return bool(np.abs(move).max() > 8)


def _require_determined(objective: _Objective, top: em.Maximum, is_rising: bool) -> None:
    """Refuse a maximum whose curvature is only the error of integration, or the tail of an asymptote."""
    model, likelihood, basis = objective.model, objective.likelihood, objective.basis
    if not isinstance(likelihood, IntegratedLikelihood):
        return
    span = model.spans[model.position]
    at = np.r_[
        span.start : span.start + model.sequential.factors[model.position].width, model.selection_slopes
    ]
    # A guard may settle an analysis coefficient, which the results then say, but never a selection slope.
    rows = top.cov[at] @ basis.T
    guarded = rows @ objective.precision @ rows.T
    cov = top.cov[np.ix_(at, at)] - guarded
    for slope in at[(np.diag(guarded) > np.diag(cov) / 2) & (at >= span.stop)]:
        raise objective.failure(top.theta, top.cov[slope], is_rising)
    complete = (basis.T @ likelihood.complete_information(basis @ top.theta) @ basis)[np.ix_(at, at)]
    root = np.linalg.inv(inverse_root(complete))
    for scale, limit in ((np.eye(len(at)), _MOST_VARIANCE), (root, _MOST_INFLATION)):
        values, vectors = np.linalg.eigh(scale @ cov @ scale.T)
        if values[-1] > limit:
            direction = np.zeros(len(basis))
            direction[at] = np.linalg.solve(scale, vectors[:, -1])
            raise objective.failure(top.theta, direction, is_rising)


def robust_covariance(
    likelihood: Likelihood,
    theta: np.ndarray,
    cov: np.ndarray,
    prior: np.ndarray,
    sampling: Sampling,
    with_leverage: bool = False,
) -> np.ndarray:
    """Return the sandwich around the model-based `cov`. The `prior` precision counts as further rows."""
    influence, meat = np.zeros((sampling.size * (not sampling.is_independent), len(theta))), 0 * cov
    with np.errstate(all="ignore"):
        for rows, scores in likelihood.row_scores(theta):
            if sampling.is_independent:
                meat += gram(scores @ cov)
            else:
                influence[rows] += scores @ cov
    if with_leverage and sampling.groups is not None:
        meat = jackknifed_meat(influence, sampling.groups)
    elif not sampling.is_independent:
        meat = sampling.meat(influence)
    return meat + cov @ prior @ cov


def guard_precision(peak: Peak) -> np.ndarray:
    precision = np.zeros(peak.cov.shape)
    for guard in peak.guards:
        precision[np.ix_(guard.at, guard.at)] = guard.precision
    return precision
