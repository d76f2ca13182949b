"""The mean potential outcome in each arm, by weighting and augmented weighting, with a stacked sandwich.

Each arm solves ``sum(s (w (y - m) + g (m - mean))) = 0``. Here s is the sampling weight, w the balancing
weight (Li, Morgan and Zaslavsky 2018), and g marks the target population. The prediction m is zero for
Horvitz and Thompson's estimator, the mean itself for normalised weights, and otherwise the arm's outcome
model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from smmissing.errors import ConvergenceError
from smmissing.numerics.families import Family
from smmissing.numerics.newton import maximize
from smmissing.numerics.regression import GLMFit, fit_glm
from smmissing.numerics.response import Step
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import gram, whiten
from smmissing.numerics.separation import SeparationError

TREATMENT = "Treatment model"
# A normal prior with sd 5 on whitened coefficients keeps a separated outcome model finite.
_PENALTY = 0.04
# This keeps a separated multinomial model's information invertible, and moves no other fit.
_RIDGE = 1e-8


@dataclass(frozen=True)
class Propensities:
    """Each row's probability of each arm, and the logistic model that gave them unless a learner did.

    On its `rows`, the model has the log-odds ``basis @ gamma[k]`` for each arm k of `modelled`.
    `transform` takes the flattened `gamma` to the coefficients of the design, for each arm against the first.
    """

    values: np.ndarray
    blocks: Sequence[Block] = ()
    rows: np.ndarray | slice = field(default_factory=lambda: slice(None))
    basis: np.ndarray = field(default_factory=lambda: np.empty(0))
    modelled: Sequence[int] = ()
    gamma: np.ndarray = field(default_factory=lambda: np.empty(0))
    transform: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def binary(cls, control: Step, basis: np.ndarray, size: int) -> Propensities:
        """`control` is the model for being untreated."""
        untreated = np.ones(size)
        untreated[control.rows] = control.probability
        values = np.column_stack([untreated, 1 - untreated])
        return cls(values, control.blocks, control.rows, basis, [0], control.gamma, -control.transform)

    @classmethod
    def multinomial(cls, X: np.ndarray, is_in: np.ndarray, weights: np.ndarray) -> Propensities:
        whitening, others = whiten(X, drop_aliased=True), range(1, is_in.shape[1])
        Z = whitening.apply(X)

        def logs(gamma: np.ndarray) -> np.ndarray:
            return log_softmax(
                np.column_stack([np.zeros(len(Z)), Z @ gamma.reshape(len(others), -1).T]), axis=1
            )

        def scores(p: np.ndarray) -> np.ndarray:
            return np.hstack([Z * (weights * (is_in[:, k] - p[:, k]))[:, None] for k in others])

        def information(p: np.ndarray) -> np.ndarray:
            whole = np.block(
                [[gram(Z, weights * p[:, j] * ((j == k) - p[:, k])) for k in others] for j in others]
            )
            return whole + _RIDGE * np.eye(len(whole))

        def objective(gamma: np.ndarray) -> tuple[float, np.ndarray, Callable[[], np.ndarray]]:
            log_p = logs(gamma)
            value, p = weights @ log_p[is_in] - _RIDGE * gamma @ gamma / 2, np.exp(log_p)
            return value, scores(p).sum(axis=0) - _RIDGE * gamma, lambda: information(p)

        solution = maximize(objective, np.zeros(len(others) * Z.shape[1]))
        if not solution.converged:
            raise ConvergenceError(
                "The treatment model has no maximum. Use fewer terms, or merge treatments."
            )
        p, transform = np.exp(logs(solution.x)), np.kron(np.eye(len(others)), whitening.transform)
        block = Block(TREATMENT, scores(p), {TREATMENT: -information(p)})
        return cls(p, [block], slice(None), Z, others, solution.x, transform)

    def jacobian(self, terms: np.ndarray, slopes: np.ndarray) -> dict[str, np.ndarray]:
        """The derivative of summed `terms`, whose logarithms have `slopes` in each arm's log-odds."""
        parts = [gram(terms[self.rows], slopes[self.rows, k], self.basis) for k in self.modelled]
        return {TREATMENT: np.hstack(parts)} if parts else {}


class TargetPopulation(NamedTuple):
    """Each row's weight `h` in it, the `marker` g, and their logarithms' slopes in each arm's log-odds.

    g is the derivative of h in the propensity of the row's own arm. Its expectation is h, and with it an
    error in the propensities has no first-order effect.
    """

    h: np.ndarray
    h_slopes: np.ndarray
    marker: np.ndarray
    marker_slopes: np.ndarray


def _everyone(e: np.ndarray, is_in: np.ndarray) -> TargetPopulation:
    return TargetPopulation(np.ones(len(e)), 0 * e, np.ones(len(e)), 0 * e)


def _treated(e: np.ndarray, is_in: np.ndarray) -> TargetPopulation:
    return TargetPopulation(e[:, 1], np.array([0, 1]) - e, is_in[:, 1] * 1.0, 0 * e)


def _overlap(e: np.ndarray, is_in: np.ndarray) -> TargetPopulation:
    """The generalised overlap weights of Li and Li (2019); for two arms, h is e (1 - e)."""
    inverse = 1 / np.maximum(e, 1e-100)
    h = 1 / inverse.sum(axis=1)
    shares = inverse * h[:, None]
    return TargetPopulation(h, shares - e, shares[is_in] ** 2, 2 * (shares - is_in))


class Estimand(NamedTuple):
    """`needed` picks the arms that every row of the population must have a chance of."""

    title: str
    population: Callable[[np.ndarray, np.ndarray], TargetPopulation]
    needed: slice


ESTIMANDS = {
    "ATE": Estimand("", _everyone, slice(None)),
    "ATT": Estimand(" on the treated", _treated, slice(1)),
    "ATO": Estimand(" in the overlap population", _overlap, slice(0)),
}


@dataclass(frozen=True)
class ArmWeights:
    """Balancing weights, with the models that gave them. `is_in` marks each row's arm."""

    is_in: np.ndarray
    propensities: Propensities
    target: TargetPopulation
    #: One over the probability of having the outcome; zero where it is missing.
    responding: np.ndarray
    response: Step | None = None
    cap: float = np.inf

    @property
    def for_treatment(self) -> np.ndarray:
        return self.target.h / self.propensities.values[self.is_in]

    @property
    def values(self) -> np.ndarray:
        return np.minimum(self.for_treatment * self.responding, self.cap)


class ArmPrediction(NamedTuple):
    """An arm's outcome model on every row: its `mean` and, unless a learner gave that, its equations.

    `given_auxiliaries` is a learner's mean given whatever else the response model reads.
    """

    mean: np.ndarray
    block: Block | None = None
    gradient: np.ndarray | None = None
    given_auxiliaries: np.ndarray | None = None


def regress_in_arm(
    name: str, X: np.ndarray, y: np.ndarray, rows: np.ndarray, family: Family, weights: np.ndarray | None
) -> tuple[ArmPrediction, GLMFit, bool]:
    """Fit the outcome on `rows` and predict it on all. Also return the fit, and whether it was separated."""
    arguments = X[rows], y[rows], family, None if weights is None else weights[rows]
    try:
        fit, was_separated = fit_glm(*arguments, drop_aliased=True), False
    except SeparationError:
        fit, was_separated = fit_glm(*arguments, drop_aliased=True, penalty=_PENALTY), True
    basis = fit.whitening.apply(X)
    eta, score = (
        basis @ fit.gamma,
        fit.family.score(fit.y, fit.eta) * (1.0 if fit.weights is None else fit.weights),
    )
    block = Block(name, fit.Z * score[:, None], {name: -fit.information}, rows)
    return (
        ArmPrediction(fit.family.mean(eta), block, basis * fit.family.link.derivative(eta)[:, None]),
        fit,
        was_separated,
    )


class ArmMeans(NamedTuple):
    """The means, their stacked equations, and each row's share of each mean's Jacobian."""

    means: np.ndarray
    blocks: list[Block]
    shares: np.ndarray


def solve_means(
    y: np.ndarray,
    weights: ArmWeights,
    predictions: Sequence[ArmPrediction],
    s: np.ndarray,
    *,
    normalize: bool,
) -> ArmMeans:
    """Solve each arm's equation with the sampling weights `s`. Without `predictions` it only weights."""
    propensities, response, target, y = (
        weights.propensities,
        weights.response,
        weights.target,
        np.nan_to_num(y),
    )
    blocks, jacobian = [*propensities.blocks, *(response.blocks if response else ())], {}
    means, values, n_arms = np.zeros(weights.is_in.shape[1]), weights.values, weights.is_in.shape[1]
    weighted, filled, averaged, shares = np.zeros((4, len(y), n_arms))
    for arm, is_in in enumerate(weights.is_in.T):
        w, g, m = s * values * is_in, s * target.marker, np.zeros(len(y))
        richer = None
        if predictions:
            m, block, gradient, richer = predictions[arm]
            if block is not None and gradient is not None:
                blocks.append(block)
                jacobian[block.name] = np.outer(np.eye(n_arms)[arm], (g - w) @ gradient)
        elif normalize:
            m, g = m + w @ y / w.sum(), w
        richer = m if richer is None else richer
        weighted[:, arm], filled[:, arm] = w * (y - richer), s * weights.for_treatment * is_in * (richer - m)
        means[arm] = (weighted[:, arm].sum() + filled[:, arm].sum() + g @ m) / g.sum()
        averaged[:, arm], shares[:, arm] = g * (m - means[arm]), g
    free = weighted * (values < weights.cap)[:, None]
    slopes = target.h_slopes - weights.is_in + propensities.values
    jacobian |= propensities.jacobian(free + filled, slopes)
    for name, derivative in propensities.jacobian(averaged, target.marker_slopes).items():
        jacobian[name] += derivative
    if response is not None:
        jacobian[response.name] = free[response.rows].T @ response.gradient
    blocks.append(
        Block("means", weighted + filled + averaged, {"means": -np.diag(shares.sum(axis=0)), **jacobian})
    )
    return ArmMeans(means, blocks, shares)
