"""Estimating equations known only as a function: numerical derivatives, and their solution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smmissing.errors import ConvergenceError, IdentificationError
from smmissing.numerics.newton import find_root
from smmissing.numerics.sandwich import cluster_sums, empty_shares
from smmissing.numerics.scaling import column_names

#: Takes the parameters, and gives one row per case and one column per equation.
Evaluate = Callable[[np.ndarray], np.ndarray]
# A difference step moves the equations by about this share of their size.
_CHANGE = 3e-5


@dataclass(frozen=True, eq=False)
class FunctionTerms:
    """Equations at `theta`, differentiated by central differences of size `steps`.

    Each case's own Jacobian is never stored, so memory stays at cases times equations.
    """

    evaluate: Evaluate
    theta: np.ndarray
    steps: np.ndarray

    @cached_property
    def scores(self) -> np.ndarray:
        return self.evaluate(self.theta)

    def slope(self, j: int) -> np.ndarray:
        """The derivative of `scores` in parameter `j`."""
        ahead, behind = self.theta.copy(), self.theta.copy()
        ahead[j] += self.steps[j]
        behind[j] -= self.steps[j]
        return (self.evaluate(ahead) - self.evaluate(behind)) / (ahead[j] - behind[j])

    def total(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.scores

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return np.column_stack([weights @ self.slope(j) for j in range(len(self.theta))])

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        return sum((self.slope(j) @ row for j, row in enumerate(inverse)), np.zeros(len(self.scores)))

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        shares = empty_shares(groups.max() + 1, len(self.theta))
        for j in range(len(self.theta)):
            shares[:, :, j] = cluster_sums(self.slope(j) * weights[:, None], groups)
        return shares

    def spread(self, weights: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        """The covariance of `total`, with a floor for an equation that is the same in every row."""
        centred = (self.scores - self.scores.mean(axis=0)) * weights[:, None]
        return centred.T @ centred + np.diag((np.abs(jacobian) @ self.steps) ** 2 / len(weights))


def difference_steps(evaluate: Evaluate, theta: np.ndarray) -> np.ndarray:
    """Find each parameter's step from its effect on the equations, so that units do not matter."""
    scores = evaluate(theta)
    varies = np.ptp(scores, axis=0) > 0
    size = np.sqrt(np.mean(scores[:, varies] ** 2, axis=0))
    steps = _CHANGE * np.where(theta, np.abs(theta), 1.0)
    for j, fallback in enumerate(steps.copy()):
        for _ in range(12):
            moved = evaluate(theta + steps[j] * (np.arange(len(theta)) == j)) - scores
            change = (np.sqrt(np.mean(moved[:, varies] ** 2, axis=0)) / size).max(initial=0.0) / _CHANGE
            if 0.1 < change < 10:
                break
            steps[j] /= np.clip(change, 1e-4, 1e4) if np.isfinite(change) else 1e4
        else:
            # It moves only equations that are the same in every row, such as one that defines a ratio.
            steps[j] = max(fallback, _CHANGE * np.abs(theta).max() * (theta[j] == 0))
    return np.maximum(steps, 1e-10 * np.abs(theta))


def solve_equations(
    evaluate: Evaluate, start: np.ndarray, weights: np.ndarray, names: Sequence[str], *, is_near: bool = False
) -> tuple[FunctionTerms, np.ndarray]:
    """Solve the weighted equations. Return them at the root, with their Jacobian."""
    theta = start
    latest: list[np.ndarray] = []

    def equations(at: np.ndarray) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
        terms = FunctionTerms(evaluate, at, steps)

        def jacobian() -> np.ndarray:
            matrix = terms.jacobian(weights)
            latest[:] = [terms.spread(weights, matrix)]
            return matrix

        return terms.total(weights), jacobian

    with np.errstate(all="ignore"):
        # Steps that suit a poor start may not suit the root.
        for _ in range(1 if is_near else 2):
            steps = difference_steps(evaluate, theta)
            solution = find_root(equations, theta, scale=lambda: latest[0], tol=1e-13)
            theta = solution.x
    if np.isfinite(solution.information).all():
        _require_determined(solution.information * steps, names)
    if not solution.converged:
        raise ConvergenceError(
            f"The equations have no root near start on these {len(weights)} rows; the search stopped at "
            f"{dict(zip(names, theta.round(4).tolist(), strict=True))}. "
            "Check that they are right and smooth, or give a better start."
        )
    coarse = FunctionTerms(evaluate, theta, 30 * steps).jacobian(weights)
    _require_smooth(solution.information * steps, coarse * steps, names)
    return FunctionTerms(evaluate, theta, steps), solution.information


def _require_smooth(fine: np.ndarray, coarse: np.ndarray, names: Sequence[str]) -> None:
    """Refuse a Jacobian that changes with the size of the difference step."""
    changed = np.abs(coarse - fine) > 0.05 * np.abs(fine).max(axis=1, keepdims=True)
    if rough := np.flatnonzero(changed.any(axis=0)).tolist():
        raise IdentificationError(
            f"The equations are not smooth in {column_names(rough, names)}, so the sandwich does not apply. "
            "Replace a step such as (y <= theta) by a smooth function."
        )


def _require_determined(jacobian: np.ndarray, names: Sequence[str]) -> None:
    for axis in (1, 0):
        largest = np.abs(jacobian).max(axis=axis, keepdims=True)
        jacobian = jacobian / np.where(largest > 0, largest, 1.0)
    _, singular, directions = np.linalg.svd(jacobian)
    if singular[-1] <= 1e-10 * singular[0]:
        loose = np.flatnonzero(np.abs(directions[-1]) > 1e-3).tolist()
        raise IdentificationError(
            f"The equations do not determine {column_names(loose, names)}: their Jacobian is singular. Check "
            "for a repeated equation, collinear or uncentred columns, or a start at which the slope is zero."
        )
