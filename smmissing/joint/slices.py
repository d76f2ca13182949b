"""Drawing a factor's parameters when some coefficients have priors of any shape, bounded ones included."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.joint.parameters import Block, inverse_root
from smmissing.joint.priors import Stated

_WIDTH = 8.0  # of a typical first bracket, in posterior sds
_MOST_SHRINKS = 100


class SlicedBlock:
    """Moves the stated coefficients by slice sampling (Neal 2003), and lets the block move the rest.

    The block's Hamiltonian steps are confined to directions that leave those coefficients as they are, so
    they never need the priors' densities.
    """

    def __init__(self, block: Block, stated: Sequence[Stated], directions: np.ndarray | None) -> None:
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
        prior = regression.prior

        def height(params: np.ndarray, log_density: np.ndarray | None = None) -> float:
            values = self._rows @ params + self._shifts
            total = sum(own.excess(value) for own, value in zip(self.stated, values, strict=True))
            if not np.isfinite(total):
                return -np.inf
            log_density = regression.log_density(params, cases) if log_density is None else log_density
            return float(total + prior.evaluate(params)[0] + log_density @ cases.weights)

        level = height(block.params, block.log_density) - rng.standard_exponential()
        # An occasional wide bracket crosses a long tail, or the gap between two modes.
        width = _WIDTH * (10 if rng.random() < 0.15 else 1)
        low = -width * rng.random()
        high = low + width
        for _ in range(_MOST_SHRINKS):
            step = rng.uniform(low, high)
            if height(block.params + step * direction) > level:
                block.set(block.params + step * direction)
                return
            low, high = (step, high) if step < 0 else (low, step)
