"""Drawing a factor's parameters when some coefficients have priors of any shape, bounded ones included."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.joint.likelihood.priors import Stated
from smmissing.joint.sampling.parameters import GibbsBlock, inverse_root

_WIDTH = 8.0  # of a typical first bracket, in posterior sds
_MOST_SHRINKS = 30


class SlicedBlock:
    """Moves the stated coefficients by slice sampling (Neal 2003), and lets the block move the rest.

    The block's Hamiltonian steps are confined to directions that leave those coefficients as they are, so
    they never need the priors' densities.
    """

    def __init__(self, block: GibbsBlock, stated: Sequence[Stated], directions: np.ndarray | None) -> None:
        self.block, self.stated = block, stated
        self._rows, self._shifts = (
            np.array([own.row for own in stated]),
            np.array([own.shift for own in stated]),
        )
        block.is_conjugate = False
        self.directions = self.tune() if directions is None else directions

    def tune(self) -> np.ndarray:
        """Learn the posterior's shape at the current point, and move into the priors' support."""
        block, count = self.block, len(self.stated)
        root = inverse_root(block.regression.information(block.params, block.cases))
        axes, triangle = np.linalg.qr((self._rows @ root).T, mode="complete")
        joint = root @ axes[:, :count]
        block.tuning.root = np.hstack([0 * joint, root @ axes[:, count:]])
        # Each of these changes one coefficient by one unit, and the rest of the stated ones not at all.
        single = joint @ np.linalg.inv(triangle[:count].T)
        values = self._rows @ block.params + self._shifts
        for k, own in enumerate(self.stated):
            if not np.isfinite(own.excess(values[k])):
                inside = np.clip(values[k], *own.distribution.ppf([1e-3, 1 - 1e-3]))
                block.set(block.params + single[:, k] * (inside - values[k]))
        # Joint directions suit correlated coefficients, and single ones suit bounds.
        self.directions = np.array(
            [joint.T, (single / np.linalg.norm(np.linalg.inv(triangle[:count].T), axis=0)).T]
        )
        return self.directions

    def draw(self, rng: np.random.Generator, adapt: bool) -> None:
        self.block.draw(rng, adapt)
        for direction in self.directions[rng.integers(2)]:
            self._slice(direction, rng)

    def _slice(self, direction: np.ndarray, rng: np.random.Generator) -> None:
        block, regression, cases = self.block, self.block.regression, self.block.cases
        assert regression.prior is not None
        # An occasional wide bracket crosses a long tail, or the gap between two modes.
        width = _WIDTH * (10 if rng.random() < 0.15 else 1)
        low, steps = -width * rng.random(), [0.0]
        high = low + width
        # The points that a shrinking bracket would try are known beforehand, so each prior is called once.
        for uniform in rng.random(_MOST_SHRINKS).tolist():
            steps.append(step := low + uniform * (high - low))
            low, high = (step, high) if step < 0 else (low, step)
        trials = block.params + np.outer(steps, direction)
        values = trials @ self._rows.T + self._shifts
        excess = np.sum(
            [own.excess(column) for own, column in zip(self.stated, values.T, strict=True)], axis=0
        )
        level = excess[0] + regression.prior.evaluate(block.params)[0] + block.log_density @ cases.weights
        level -= rng.standard_exponential()
        for k in np.flatnonzero(np.isfinite(excess[1:])) + 1:
            fit = regression.log_density(trials[k], cases) @ cases.weights
            if excess[k] + regression.prior.evaluate(trials[k])[0] + fit > level:
                block.set(trials[k])
                return
