"""The means of two potential outcomes, by weighting and by augmented weighting, with their stacked sandwich.

Each arm solves ``sum(s (w (y - m) + g (m - mean))) = 0``. Here s is the sampling weight, w the
inverse-probability weight, and g marks the target population. The prediction m is zero for Horvitz and
Thompson's estimator, the mean itself for normalised weights, and otherwise the arm's outcome model.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from smmissing.numerics.families import Family
from smmissing.numerics.regression import GLMFit, fit_glm
from smmissing.numerics.response import Step
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import gram
from smmissing.numerics.separation import SeparationError

#: Takes the two means to their difference and themselves.
EFFECT_AND_MEANS = np.array([[-1.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
# A normal prior with sd 5 on whitened coefficients keeps a separated outcome model finite.
_PENALTY = 0.04


@dataclass(frozen=True)
class ArmWeights:
    """Inverse-probability weights, zero where the outcome is missing.

    Attributes
    ----------
    blocks : list of Block
        The treatment model and the response model.
    gradients : dict
        For each of them, its rows and the derivative of their log weights.
    """

    values: np.ndarray
    blocks: list[Block]
    gradients: dict[str, tuple[np.ndarray | slice, np.ndarray]]
    cap: float = np.inf

    @classmethod
    def of(
        cls,
        treated: np.ndarray,
        control: Step,
        basis: np.ndarray,
        on_treated: bool,
        seen: np.ndarray,
        response: Step | None,
    ) -> ArmWeights:
        """`control` models being untreated, on the whitened design `basis`; `response`, being `seen`."""
        p, is_treated, values = control.probability, treated[control.rows], np.ones(len(treated))
        if on_treated:
            # A control who is like no treated row stands for none.
            values = treated * 1.0
            values[control.rows] = np.divide(1 - p, p, out=np.ones(len(p)), where=~is_treated)
            slope = is_treated - 1.0
        else:
            values[control.rows] = 1 / np.where(is_treated, 1 - p, p)
            slope = p - ~is_treated
        blocks, gradients = list(control.blocks), {control.name: (control.rows, basis * slope[:, None])}
        if response is not None:
            values[response.rows] /= response.probability
            blocks += response.blocks
            gradients[response.name] = response.rows, response.gradient
        return cls(values * seen, blocks, gradients)


@dataclass(frozen=True)
class ArmRegression:
    """An arm's outcome model, fitted on `rows`, with its whitened design and mean on every row."""

    fit: GLMFit
    rows: np.ndarray
    basis: np.ndarray
    was_separated: bool

    @classmethod
    def of(
        cls, X: np.ndarray, y: np.ndarray, rows: np.ndarray, family: Family, weights: np.ndarray | None
    ) -> ArmRegression:
        arguments = X[rows], y[rows], family, None if weights is None else weights[rows]
        try:
            fit, was_separated = fit_glm(*arguments, drop_aliased=True), False
        except SeparationError:
            fit, was_separated = fit_glm(*arguments, drop_aliased=True, penalty=_PENALTY), True
        return cls(fit, rows, fit.whitening.apply(X), was_separated)

    def block(self, name: str) -> Block:
        fit = self.fit
        score = fit.family.score(fit.y, fit.eta) * (1.0 if fit.weights is None else fit.weights)
        return Block(name, fit.Z * score[:, None], {name: -fit.information}, self.rows)


def solve_means(
    y: np.ndarray,
    treated: np.ndarray,
    weights: ArmWeights,
    target: np.ndarray,
    predictions: list[ArmRegression] | None,
    *,
    normalize: bool,
    sampling: np.ndarray | None,
) -> tuple[np.ndarray, list[Block], np.ndarray]:
    """Return the two means, their stacked equations, and each row's share of each mean's Jacobian."""
    s, y = np.ones(len(y)) if sampling is None else sampling, np.nan_to_num(y)
    blocks, means, jacobian = list(weights.blocks), np.zeros(2), {}
    scores, weighted, shares = np.empty((3, len(y), 2))
    for arm in (0, 1):
        w, g = s * np.minimum(weights.values, weights.cap) * (treated == arm), s * target
        if predictions is not None:
            model, name = predictions[arm], f"outcome {arm}"
            eta = model.basis @ model.fit.gamma
            m = model.fit.family.mean(eta)
            blocks.append(model.block(name))
            jacobian[name] = np.outer(
                np.eye(2)[arm], ((g - w) * model.fit.family.link.derivative(eta)) @ model.basis
            )
        elif normalize:
            m, g = np.full(len(y), w @ y / w.sum()), w
        else:
            m = np.zeros(len(y))
        weighted[:, arm], shares[:, arm] = w * (y - m), g
        means[arm] = (weighted[:, arm].sum() + g @ m) / g.sum()
        scores[:, arm] = weighted[:, arm] + g * (m - means[arm])
    free = weights.values < weights.cap
    jacobian |= {
        name: gram(weighted[rows], free[rows], slope) for name, (rows, slope) in weights.gradients.items()
    }
    blocks.append(Block("means", scores, {"means": -np.diag(shares.sum(axis=0)), **jacobian}))
    return means, blocks, shares
