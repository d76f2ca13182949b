"""Models for the probability of being observed, and the inverse-probability weights that they give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from smmissing.errors import IdentificationError
from smmissing.numerics.families import resolve_family
from smmissing.numerics.links import LOGIT, bounded_exp
from smmissing.numerics.newton import maximize
from smmissing.numerics.regression import GLMFit, fit_glm
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import gram
from smmissing.numerics.separation import SeparationError

# A normal prior with this precision on each whitened slope (sd 2.5) makes a separated model finite.
WEAK_PRIOR = 1 / 2.5**2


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
    while True:
        rows = slice(None) if len(positions) == len(stays) else positions
        y, w = stays[rows].astype(float), None if weights is None else weights[rows]
        # The prior is centred on equal probabilities for all.
        level = LOGIT.apply(np.average(y, weights=w)) if len(stranded) and np.ptp(X[rows, 0]) == 0 else 0.0
        offset = np.full(len(y), level) if level else None
        try:
            fit = fit_glm(
                X[rows], y, resolve_family("binomial"), w, offset, penalty=penalty, drop_aliased=True
            )
            break
        except SeparationError as error:
            separating += tuple(j for j in error.columns if j not in separating)
            stranded = positions[error.rows & (y == 0)]
            penalty = WEAK_PRIOR if len(stranded) else 0.0
            positions = positions if len(stranded) else positions[~error.rows]
    probability = LOGIT.mean(fit.eta)
    residual = y - probability if w is None else w * (y - probability)
    block = Block(name, fit.Z * residual[:, None], {name: -fit.information}, rows)
    gamma = fit.gamma + level * fit.Z.mean(axis=0) if level else fit.gamma
    gradient, transform = fit.Z * (probability - 1)[:, None], fit.whitening.transform
    step = Step(rows, probability, gradient, (block,), gamma, transform, separating, size - len(y), stranded)
    return replace(step, ridge=np.diag(penalty) if np.ndim(penalty) else penalty), fit


def tilt_step(step: Step, fit: GLMFit, shift: np.ndarray) -> Step:
    """Refit a `logistic_step` with `shift` added to each row's log-odds of staying (Scharfstein et al. 1999).

    The shift is needed only for rows that stay. The equations ``sum((R / p - 1) p0 z) = 0``, where ``p0`` is
    the probability without the shift, are the logistic score when the shift is zero.
    """
    Z, stays, plain = fit.Z, fit.y == 1, step.probability
    weights = plain if fit.weights is None else plain * fit.weights
    shift, name = np.where(stays, shift[step.rows], 0.0), f"{step.name}, with delta"
    # With a prior the first score is not zero at its solution.
    left_over, ridge = step.blocks[0].scores.sum(axis=0), step.ridge

    def objective(move: np.ndarray) -> tuple[Any, Any, Any]:
        eta = fit.eta + Z @ move
        odds = np.where(stays, bounded_exp(-eta - shift), 0.0)
        value = -weights @ np.where(stays, odds, eta) - (left_over + ridge * move / 2) @ move
        gradient = (weights * (odds - ~stays)) @ Z - left_over - ridge * move
        return value, gradient, gram(Z, weights * odds) + ridge * np.eye(len(move))

    start = -np.linalg.lstsq(Z[stays], shift[stays], rcond=None)[0]
    solution = maximize(objective, start, tol=1e-13)
    if not solution.converged:
        raise IdentificationError(
            f"With this delta, no weights make the {stays.sum()} observed rows stand for the other "
            f"{(~stays).sum()}. Use a smaller delta or a simpler response model, or method='mi'."
        )
    probability = np.where(stays, LOGIT.mean(fit.eta + Z @ solution.x + shift), np.nan)
    excess = weights * np.where(stays, 1 / probability - 1, -1.0)
    jacobian = {name: -solution.information, step.name: gram(Z, excess * (1 - plain))}
    return replace(
        step,
        probability=probability,
        gradient=Z * np.where(stays, probability - 1, 0.0)[:, None],
        blocks=(*step.blocks, Block(name, Z * excess[:, None], jacobian, step.rows)),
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

    def truncated(self, cap: float) -> Weights:
        return replace(self, after=[np.minimum(weights, cap) for weights in self.after], cap=cap)

    @property
    def blocks(self) -> list[Block]:
        return [block for step in self.steps for block in step.blocks]

    def jacobian(self, k: int, terms: np.ndarray) -> dict[str, np.ndarray]:
        """The derivative of ``after[k] @ terms`` in each step's parameters; `terms` has no NaN."""
        free = np.where(self.after[k] < self.cap, self.after[k], 0.0)
        return {step.name: gram(terms[step.rows], free[step.rows], step.gradient) for step in self.steps[:k]}
