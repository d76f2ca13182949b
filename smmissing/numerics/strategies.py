"""The normal distribution of a subject's outcomes after an intercurrent event.

The reference-based strategies and last mean carried forward are those of Carpenter, Roger and Kenward (2013).
Return to baseline is that of Qu and Dai (2022). Arrays have subjects on the first axis, and then visits.

A covariance is held as the inverse of its Cholesky factor, here called `regressions`: row t is the regression
of visit t on the earlier ones, over its residual standard deviation. To follow another arm's covariance from
some visit on is to take that arm's rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class MeanPaths(NamedTuple):
    """Each subject's means in its own arm, in the reference arm, and had its arm returned to baseline.

    `last` is its last visit before the event, or -1.
    """

    own: np.ndarray
    reference: np.ndarray
    returned: np.ndarray
    last: np.ndarray

    def at_last(self, values: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
        last = self.last[:, None]
        return np.where(last < 0, otherwise, np.take_along_axis(values, last, axis=1))


@dataclass(frozen=True)
class Strategy:
    """What subjects do after an event: in words, and as the `mean` of their later outcomes."""

    text: str
    mean: Callable[[MeanPaths], np.ndarray]
    #: Whether they take on the reference arm's covariance, and whether also its means before the event.
    follows_reference: bool = False
    from_the_start: bool = False


MAR, LAST_MEAN, TO_BASELINE, RETRIEVED = (
    "mar",
    "last_mean_carried_forward",
    "return_to_baseline",
    "retrieved_dropout",
)
STRATEGIES = {
    MAR: Strategy("go on like similar subjects in their own arm (missing at random)", lambda p: p.own),
    "jump_to_reference": Strategy(
        "have the mean of {reference} at once (jump to reference)", lambda p: p.reference, True
    ),
    "copy_reference": Strategy(
        "go on as if they had always been in {reference} (copy reference)", lambda p: p.reference, True, True
    ),
    "copy_increments": Strategy(
        "keep what they had gained, and then change as {reference} does (copy increments)",
        lambda p: p.reference + p.at_last(p.own - p.reference, 0.0),
        True,
    ),
    LAST_MEAN: Strategy(
        "stay at the mean that they had reached (last mean carried forward)",
        lambda p: p.at_last(p.own, p.returned),
    ),
    TO_BASELINE: Strategy("go back on average to {baseline} (return to baseline)", lambda p: p.returned),
    RETRIEVED: Strategy(
        "go on like those in their arm who were measured after such an event (retrieved dropouts)",
        lambda p: p.own,
    ),
}


@dataclass(frozen=True, eq=False)
class SubjectEvents:
    """Each subject's `strategy`, the `first` visit that its event affects, and its arm's code from zero."""

    strategy: np.ndarray
    first: np.ndarray
    arms: np.ndarray
    n_visits: int

    def take(self, subjects: np.ndarray) -> SubjectEvents:
        return SubjectEvents(
            self.strategy[subjects], self.first[subjects], self.arms[subjects], self.n_visits
        )

    @property
    def after(self) -> np.ndarray:
        """Marks the visits from the event on."""
        return np.arange(self.n_visits) >= self.first[:, None]

    @property
    def departed(self) -> np.ndarray:
        """Marks those of them at which missing at random does not hold."""
        return self.after & (self.strategy != MAR)[:, None]

    def _having(self, attribute: Callable[[Strategy], bool]) -> np.ndarray:
        names = [name for name, strategy in STRATEGIES.items() if attribute(strategy)]
        return (np.isin(self.strategy, names) & (self.first < self.n_visits))[:, None]

    @property
    def in_reference(self) -> np.ndarray:
        """Marks the visits that follow the reference arm's regression on the earlier ones."""
        always = self._having(lambda strategy: strategy.from_the_start)
        return always | (self.after & self._having(lambda strategy: strategy.follows_reference))

    def means(self, own: np.ndarray, reference: np.ndarray, baseline: np.ndarray | float) -> np.ndarray:
        """Return each subject's means under its strategy, before any `retrieved_offsets`."""
        in_arm = np.unique(self.arms)[:, None] == self.arms
        gap = np.reshape(baseline, (-1, 1)) - own
        returned = own + in_arm.T @ (in_arm @ gap / in_arm.sum(axis=1, keepdims=True))
        paths, means = MeanPaths(own, reference, returned, self.first - 1), own
        changed = self.after | self.in_reference
        for name, strategy in STRATEGIES.items():
            if (is_own := self.strategy == name).any():
                means = np.where(is_own[:, None] & changed, strategy.mean(paths), means)
        return means

    def retrieved_offsets(
        self, residuals: np.ndarray, regressions: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Estimate how far retrieved dropouts lie from their means, in each arm at each visit.

        This is generalised least squares on the `residuals` that are not NaN. With `rng` it is a posterior
        draw.
        """
        offsets, is_retrieved = np.zeros(residuals.shape), self.strategy == RETRIEVED
        for arm in np.unique(self.arms[is_retrieved]):
            rows = is_retrieved & (self.arms == arm)
            seen, after = ~np.isnan(residuals[rows]), self.after[rows]
            sigma = np.linalg.inv(regressions[rows].swapaxes(1, 2) @ regressions[rows])
            precision = np.linalg.inv(_padded(sigma, seen)) * (seen & after)[:, :, None]
            free = (seen & after).any(axis=0)
            information = (precision * after[:, None]).sum(axis=0)[np.ix_(free, free)]
            score = np.einsum("nab,nb->a", precision, np.nan_to_num(residuals[rows]))[free]
            if rng is not None:
                score += np.linalg.cholesky(information) @ rng.standard_normal(len(score))
            offsets[np.ix_(rows, free)] = np.linalg.solve(information, score) * after[:, free]
        return offsets


def _padded(matrices: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Put the identity in place of the rows and columns that are not `used`."""
    return np.where(used[:, :, None] & used[:, None], matrices, np.eye(used.shape[1]))


def expected_residuals(residuals: np.ndarray, regressions: np.ndarray) -> np.ndarray:
    """Replace each NaN by its expectation given the subject's other residuals."""
    missing, filled = np.isnan(residuals), np.nan_to_num(residuals)
    rows = missing.any(axis=1)
    precision = regressions[rows].swapaxes(1, 2) @ regressions[rows]
    pull = precision @ filled[rows, :, None] * missing[rows, :, None]
    filled[rows] -= np.linalg.solve(_padded(precision, missing[rows]), pull)[:, :, 0]
    return filled
