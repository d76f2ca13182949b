"""Models for the probability of being observed, and the inverse-probability weights that they give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from smmissing.errors import IdentificationError
from smmissing.numerics.families import resolve_family
from smmissing.numerics.lazy import scaled_rows
from smmissing.numerics.links import LOGIT, bounded_exp
from smmissing.numerics.newton import maximize
from smmissing.numerics.regression import GLMFit, fit_glm
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import Whitening, gram, quadratic_forms, row_blocks
from smmissing.numerics.separation import SeparationError

# A normal prior with this precision on each whitened slope (sd 2.5) makes a separated model finite.
WEAK_PRIOR = 1 / 2.5**2
# Past this, a linear approximation overstates the effect of leaving a row out.
_LEAST_ROOM = 0.2


@dataclass(frozen=True)
class Step:
    """A fitted model for staying in, among the rows at risk.

    Attributes
    ----------
    rows : ndarray or slice
        The rows that the model covers. For others it gives a probability of one.
    probability : ndarray
        Of staying, on `rows`; NaN where it depends on an unseen value.
    gradient : ndarray
        The derivative of minus the log probability in the last block's parameters, on `rows`.
    blocks : tuple of Block
        For the sandwich.
    gamma, transform : ndarray
        The whitened coefficients, and the matrix that takes them to those of the design.
    separating : tuple of int
        The columns that separated the model, if any.
    certain : int
        How many rows were given a probability of one because every row like them stays.
    stranded : ndarray
        Positions of rows that leave while no row like them stays. If any, the fit has a weak prior.
    ridge : ndarray or float
        The prior precision of `gamma`.
    inflation : ndarray or float
        On `rows`, the factor by which a row's weight would grow if the fit left that row out.
    """

    rows: Any
    probability: np.ndarray
    gradient: np.ndarray
    blocks: tuple[Block, ...]
    gamma: np.ndarray
    transform: np.ndarray
    separating: tuple[int, ...] = ()
    certain: int = 0
    stranded: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    ridge: np.ndarray | float = 0.0
    inflation: np.ndarray | float = 1.0

    @property
    def name(self) -> str:
        return self.blocks[-1].name


def logistic_step(
    name: str,
    X: np.ndarray,
    stays: np.ndarray,
    weights: np.ndarray | None = None,
    at_risk: np.ndarray | None = None,
    ridge: np.ndarray | None = None,
) -> tuple[Step, GLMFit]:
    """Fit a logistic model for `stays` on the rows `at_risk`, some of which stay and some not.

    Every argument has a value for every row. Redundant columns are dropped, and separation is repaired.
    `ridge` has a penalty in rows for each column, if they are whitened on the rows at risk.
    """
    positions = np.arange(len(stays)) if at_risk is None else np.flatnonzero(at_risk)
    size, stranded, share = len(positions), positions[:0], stays[positions].mean()
    penalty = 0.0 if ridge is None else np.diag(ridge * share * (1 - share))
    separating: tuple[int, ...] = ()
    binomial = resolve_family("binomial")
    while True:
        rows = slice(None) if len(positions) == len(stays) else positions
        y, w = stays[rows].astype(float), None if weights is None else weights[rows]
        # The prior is centred on equal probabilities for all.
        level = LOGIT.apply(np.average(y, weights=w)) if len(stranded) and np.ptp(X[rows, 0]) == 0 else 0.0
        offset = np.full(len(y), level) if level else None
        own = X if isinstance(rows, slice) else X[rows]
        known = None if ridge is None or len(y) < size else Whitening.needless(len(ridge))
        try:
            fit = fit_glm(own, y, binomial, w, offset, penalty=penalty, drop_aliased=True, whitening=known)
            break
        except SeparationError as error:
            separating += tuple(j for j in error.columns if j not in separating)
            stranded = positions[error.rows & (y == 0)]
            penalty = WEAK_PRIOR if len(stranded) else 0.0
            positions = positions if len(stranded) else positions[~error.rows]
    probability = LOGIT.mean(fit.eta)
    residual = y - probability if w is None else w * (y - probability)
    block = Block(name, scaled_rows(fit.Z, residual), {name: -fit.information}, rows)
    gamma = fit.gamma + level * fit.Z.mean(axis=0) if level else fit.gamma
    gradient, transform = scaled_rows(fit.Z, probability - 1), fit.whitening.transform
    step = Step(rows, probability, gradient, (block,), gamma, transform, separating, size - len(y), stranded)
    return replace(step, ridge=np.diag(penalty) if np.ndim(penalty) else penalty), fit


def tilt_step(step: Step, fit: GLMFit, shift: np.ndarray) -> Step:
    """Refit a `logistic_step` with `shift` added to each row's log-odds of staying (Scharfstein et al. 1999).

    The shift is needed only for rows that stay. The equations ``sum((R / p - 1) p0 z) = 0``, where ``p0`` is
    the probability without the shift, are the logistic score when the shift is zero.
    """
    Z, stays, plain = fit.Z, fit.y == 1, step.probability
    weights = plain if fit.weights is None else plain * fit.weights
    # With a prior the first score is not zero at its solution.
    left_over = step.blocks[0].scores.sum(axis=0)
    moved = _balance(f"{step.name}, with delta", step, fit, shift[step.rows], weights, left_over, step.ridge)
    (block,), excess = moved.blocks, weights * np.where(stays, 1 / moved.probability - 1, -1.0)
    block = replace(block, jacobian={**block.jacobian, step.name: gram(Z, excess * (1 - plain))})
    return replace(moved, blocks=(*step.blocks, block))


def calibration_step(step: Step, fit: GLMFit, shift: np.ndarray | None = None) -> Step:
    """Refit a `logistic_step` so that the weighted stayers match all rows in each column (Tan 2020).

    The equations are ``sum((R / p - 1) z) = 0``, less the penalty. `shift` is as for `tilt_step`. Each row's
    score is divided by one minus its leverage, as in a jackknife, which allows for columns that are many.
    """
    weights, ridge = np.ones(len(fit.y)) if fit.weights is None else fit.weights, step.ridge / fit.y.mean()
    own = None if shift is None else shift[step.rows]
    step = _balance(step.name, step, fit, own, weights, ridge * fit.gamma, ridge)
    (block,), stays = step.blocks, fit.y == 1
    probability = np.where(stays, step.probability, 1.0)
    spread = quadratic_forms(fit.Z, np.linalg.inv(-block.jacobian[step.name]))
    room = np.maximum(1 - weights * (1 / probability - 1) * spread, _LEAST_ROOM)
    block = replace(block, scores=scaled_rows(block.scores, 1 / room))
    return replace(step, blocks=(block,), inflation=probability + (1 - probability) / room)


def _balance(
    name: str,
    step: Step,
    fit: GLMFit,
    shift: np.ndarray | None,
    weights: np.ndarray,
    left_over: np.ndarray,
    ridge: np.ndarray | float,
) -> Step:
    """Move `fit` until ``sum(weights (R / p - 1) z)`` equals `left_over` plus `ridge` times the move."""
    Z, stays = fit.Z, fit.y == 1
    start = fit.eta if shift is None else fit.eta + np.where(stays, shift, 0.0)

    def objective(move: np.ndarray) -> tuple[Any, Any, Any]:
        value, gradient = -(left_over + ridge * move / 2) @ move, -left_over - ridge * move
        information = ridge * np.eye(len(move))
        for rows in row_blocks(Z):
            own, eta = weights[rows], start[rows] + Z[rows] @ move
            odds = np.where(stays[rows], bounded_exp(-eta), 0.0)
            value -= own @ np.where(stays[rows], odds, eta)
            gradient += (own * (odds - ~stays[rows])) @ Z[rows]
            information += gram(Z[rows], own * odds)
        return value, gradient, information

    first = np.zeros(Z.shape[1]) if shift is None else -np.linalg.lstsq(Z[stays], shift[stays], rcond=None)[0]
    solution = maximize(objective, first, tol=1e-13)
    if not solution.converged:
        raise IdentificationError(
            f"No weights make the {stays.sum()} observed rows stand for the other {(~stays).sum()}. Use "
            f"{'a smaller delta, ' * (shift is not None)}a simpler response model, or method='mi'."
        )
    probability = LOGIT.mean(start + Z @ solution.x)
    excess = weights * np.where(stays, 1 / np.where(stays, probability, 1) - 1, -1.0)
    gradient = scaled_rows(Z, np.where(stays, probability - 1, 0.0))
    return replace(
        step,
        probability=probability if shift is None else np.where(stays, probability, np.nan),
        gradient=gradient,
        blocks=(Block(name, scaled_rows(Z, excess), {name: -solution.information}, step.rows),),
        gamma=step.gamma + solution.x,
    )


def count_unrepresented(probability: np.ndarray) -> int:
    """How many of the least likely rows there are among which, nine times in ten, none would be seen."""
    lowest = np.sort(probability[probability < 0.1])
    return int(np.searchsorted(np.cumsum(lowest), 0.1))


@dataclass(frozen=True)
class Weights:
    """Cumulative inverse probabilities: ``after[k]`` follows ``k`` steps, and is zero once a row leaves.

    Weights above `cap` are set to it, and the cap is treated as known.
    """

    steps: Sequence[Step]
    after: Sequence[np.ndarray]
    cap: float = np.inf

    @classmethod
    def accumulate(cls, size: int, steps: Sequence[Step], remaining: Sequence[np.ndarray]) -> Weights:
        """`remaining[k]` marks the rows that are still in after step ``k``."""
        after = [np.ones(size)]
        for step, still_in in zip(steps, remaining, strict=True):
            weights = after[-1].copy()
            weights[step.rows] /= step.probability
            after.append(np.where(still_in, weights, 0.0))
        return cls(steps, after)

    def left_out(self, k: int) -> np.ndarray:
        """Return ``after[k]`` as it would be if each row had no say in its own weight."""
        weights = self.after[k].copy()
        for step in self.steps[:k]:
            weights[step.rows] *= step.inflation
        return np.minimum(weights, self.cap)

    def truncated(self, cap: float) -> Weights:
        return replace(self, after=[np.minimum(weights, cap) for weights in self.after], cap=cap)

    @property
    def blocks(self) -> list[Block]:
        return [block for step in self.steps for block in step.blocks]

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """Each row's position among those of each step; -1 if it is not one of them."""
        places = [np.full(len(self.after[0]), -1) for _ in self.steps]
        for step, own in zip(self.steps, places, strict=True):
            own[step.rows] = np.arange(len(step.probability))
        return places

    def jacobian(self, k: int, terms: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The derivative of ``after[k][rows] @ terms`` in each step's parameters; `terms` has no NaN."""
        weights = self.after[k][rows]
        free = np.where(weights < self.cap, weights, 0.0)
        found = {}
        for step, places in zip(self.steps[:k], self._places, strict=False):
            at = places[rows]
            parts = [gram(terms[i], free[i] * (at[i] >= 0), step.gradient[at[i]]) for i in row_blocks(terms)]
            found[step.name] = np.sum(parts, axis=0)
        return found
