"""A Metropolis-Hastings move for all the missing values of a row at once.

Variables that all but determine each other, such as a filter question and its follow-up, or a weight and a
body mass index, cannot move one at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sequential import SequentialModel

# Two normal variables lose this much at a correlation of 0.5.
_HINDERED = 0.33


class JointUpdater:
    """Draws a row's missing values in order from their own models, and lets its observed values judge.

    It covers the rows that lack both one of the targets at `positions` and another that reads it.
    """

    def __init__(
        self,
        model: SequentialModel,
        positions: Sequence[int],
        blocks: Sequence[GibbsBlock],
        values: Mapping[str, np.ndarray],
        matrices: Mapping[int, np.ndarray],
    ) -> None:
        self._blocks, self._values, self._matrices = blocks, values, matrices
        missing = {k: np.isnan(model.factors[k].observed) for k in positions}
        pairs = [missing[k] & missing[j] for k in positions for j in model.children[k] if j in missing]
        self.rows = np.flatnonzero(np.any(pairs, axis=0)) if pairs else np.empty(0, dtype=np.intp)
        self._missing = {k: mask[self.rows] for k, mask in missing.items() if mask[self.rows].any()}
        touched = {*self._missing, *(j for k in self._missing for j in model.children[k])}
        self._judges = {
            k: model.counted(k)[self.rows] & ~self._missing.get(k, np.False_) for k in sorted(touched)
        }
        self._layouts = list(dict.fromkeys(model.factors[k].columns for k in self._judges))

    def update(self, rng: np.random.Generator, adapt: bool) -> None:
        """Move the rows, if single moves are hindered. With `adapt`, find out whether they are."""
        rows, tunings = self.rows, [self._blocks[k].tuning for k in self._missing]
        if not any(tuning.hindrance > _HINDERED or (adapt and not tuning.hindrance) for tuning in tunings):
            return
        values = {name: column[rows] for name, column in self._values.items()}
        before = {columns: self._matrices[id(columns)].take(rows, axis=1) for columns in self._layouts}
        after = {columns: matrix.copy() for columns, matrix in before.items()}
        gain, proposed = np.zeros(len(rows)), []
        for position, is_judge in self._judges.items():
            block = self._blocks[position]
            factor, y = block.factor, block.cases.y[rows]
            change = after[factor.columns][: factor.width] - before[factor.columns][: factor.width]
            eta = block.eta.take(rows, axis=1) + block.regression.unpack(block.params)[0] @ change
            if position in self._missing:
                if adapt:
                    held = block.law.log_density(y, eta, block.shape) - block.log_density[rows]
                    loss = np.nan_to_num(-held[self._missing[position]], nan=20.0).clip(-20, 20).mean()
                    block.tuning.hindrance = max(block.tuning.hindrance, float(loss), 1e-9)
                fresh = factor.possible.snap(block.law.draw(eta, block.shape, rng))
                is_allowed = factor.allows(fresh, rows)
                gain[self._missing[position] & ~is_allowed] = -np.inf
                y = values[factor.target] = np.where(self._missing[position] & is_allowed, fresh, y)
                for columns, matrix in after.items():
                    if (part := columns.part(factor.target)).terms:
                        matrix[part.positions] = columns.build_part(part, rows, values)
            density = block.law.log_density(y, eta, block.shape)
            gain += np.where(
                is_judge, density - block.log_density[rows], np.where(np.isfinite(density), 0, np.nan)
            )
            proposed.append((block, y, eta, density))
        accepted = np.flatnonzero(gain > -rng.standard_exponential(len(rows)))
        moved = rows[accepted]
        for block, y, eta, density in proposed:
            block.eta[:, moved], block.log_density[moved] = eta[:, accepted], density[accepted]
            if block.factor.target in self._values:
                block.cases.y[moved] = y[accepted]
        for columns, matrix in after.items():
            self._matrices[id(columns)][:, moved] = matrix[:, accepted]
