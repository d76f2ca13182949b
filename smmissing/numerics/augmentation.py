"""Doubly robust outcomes under dropout, from a sequence of regressions (Bang and Robins 2005).

For the outcome at visit t, let m[k] be its expectation given what was known just before visit k, and m[t + 1]
the outcome itself. Each m[k] is the regression of m[k + 1] among the subjects seen at visit k. With W[k]
their weights, the augmented outcome is ``m[0] + sum of W[k] (m[k + 1] - m[k])``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smmissing.numerics.families import Family
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.scaling import whiten

# A normal prior with sd 5 on whitened coefficients keeps a separated regression finite.
_PENALTY = 0.04


@dataclass(frozen=True)
class _Step:
    """One regression: its fitted means for every subject, and its coefficients' pull on them."""

    visit: int
    mean: np.ndarray
    slope: np.ndarray
    information: np.ndarray
    residuals: np.ndarray


class Augmentation:
    """Augmented outcomes, with their derivatives in the weights and in the regressions.

    Parameters
    ----------
    y, weights : ndarray of shape (subjects, visits)
        Both zero after dropout.
    histories : sequence of ndarray
        For each visit, the predictors that were known just before it; zero for subjects who had left.
        None for leading visits that no one missed.
    family : Family
        For the regressions, with its canonical link.

    Attributes
    ----------
    outcomes : ndarray of shape (subjects, visits)
    """

    def __init__(
        self, y: np.ndarray, weights: np.ndarray, histories: Sequence[np.ndarray | None], family: Family
    ) -> None:
        self._weights, self._family, self._seen = weights, family, weights > 0
        self._bases = {
            k: whiten(history[self._seen[:, k]], drop_aliased=True).apply(history)
            for k, history in enumerate(histories)
            if history is not None
        }
        self._steps = [self._regress(y[:, t], t) for t in range(y.shape[1])]
        self.outcomes = y.copy()
        for t, steps in enumerate(self._steps):
            if steps:
                self.outcomes[:, t] = steps[0].mean + sum(weights[:, s.visit] * s.residuals for s in steps)

    def _regress(self, target: np.ndarray, visit: int) -> list[_Step]:
        steps = []
        for k in sorted((k for k in self._bases if k <= visit), reverse=True):
            basis, seen = self._bases[k], self._seen[:, k]
            fit = fit_glm(basis[seen], target[seen], self._family, penalty=_PENALTY * self._family.discrete)
            eta = basis @ fit.params
            mean, inverse = self._family.mean(eta), fit.whitening.inverse
            information = inverse.T @ fit.information @ inverse
            steps.append(
                _Step(k, mean, self._family.link.derivative(eta), information, (target - mean) * seen)
            )
            target = mean
        return steps[::-1]

    def in_log_weights(self, instruments: np.ndarray) -> np.ndarray:
        """The derivative of each subject's equations in its log weights: (subjects, visits, equations)."""
        derivative = np.zeros(instruments.shape)
        for t, steps in enumerate(self._steps):
            for step in steps:
                derivative[:, step.visit] += instruments[:, t] * step.residuals[:, None]
        return derivative * self._weights[:, :, None]

    def correction(self, instruments: np.ndarray) -> np.ndarray:
        """Each subject's effect, through the regressions, on the equations ``sum(instruments * outcomes)``.

        The stacked Jacobian is triangular, so this substitutes through it one regression at a time, and never
        holds the scores of them all.
        """
        total = np.zeros((len(instruments), instruments.shape[2]))
        for t, steps in enumerate(self._steps):
            earlier: np.ndarray | float = 1.0
            pull: np.ndarray | float = 0.0
            for step in steps:
                basis, weights = self._bases[step.visit], self._weights[:, step.visit]
                in_mean = instruments[:, t] * (earlier - weights)[:, None] + pull
                adjoint = np.linalg.solve(step.information, (basis.T * step.slope) @ in_mean)
                pull, earlier = basis @ adjoint * self._seen[:, step.visit, None], weights
                total += pull * step.residuals[:, None]
        return total
