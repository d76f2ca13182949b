"""Metropolis-Hastings moves for all the missing values of a row at once.

Variables that all but determine each other, such as a filter question and its follow-up, or a weight and a
body mass index, cannot move one at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from smmissing.distributions.location import Location
from smmissing.joint.sampling.tied_values import Reevaluated

if TYPE_CHECKING:
    from smmissing.joint.sampling.sampler import Sampler

# Two normal variables lose this much at a correlation of 0.5.
_HINDERED = 0.33
_TIGHT = 0.5  # a partial correlation
_STUCK = 0.35  # a share of fresh values accepted
_MOST_ON_RIDGE, _ROWS_FOR_INFORMATION = 8, 2000

#: Gives a factor's new values, from its position, its present values and its new linear predictors.
Proposal = Callable[[int, np.ndarray, np.ndarray], np.ndarray]


class RowMove:
    """Proposes values for the `missing` cells of some `rows`, and accepts or rejects each row's together."""

    def __init__(self, sampler: Sampler, rows: np.ndarray, missing: Mapping[int, np.ndarray]) -> None:
        model, self.rows = sampler.model, rows
        self._blocks, self._values, self._matrices = sampler.blocks, sampler.values, sampler.matrices
        self._missing = {k: mask[rows] for k, mask in missing.items() if mask[rows].any()}
        touched = {*self._missing, *(j for k in self._missing for j in model.children[k])}
        self._judges = {k: model.counted(k)[rows] for k in sorted(touched)}
        self._layouts = list(dict.fromkeys(model.factors[k].columns for k in self._judges))

    def _try(self, propose: Proposal, rng: np.random.Generator) -> None:
        rows = self.rows
        values = {name: column[rows] for name, column in self._values.items()}
        before = {columns: self._matrices[id(columns)].take(rows, axis=1) for columns in self._layouts}
        after = {columns: matrix.copy() for columns, matrix in before.items()}
        gain, proposed, stale = np.zeros(len(rows)), [], {columns: list[str]() for columns in after}
        for position, is_judge in self._judges.items():
            block = self._blocks[position]
            factor, y, layout = block.factor, block.cases.y[rows], block.factor.columns
            if stale[layout] and (part := layout.part(*stale[layout])).terms:
                after[layout][part.positions] = layout.build_part(part, rows, values)
            stale[layout] = []
            change = after[layout][: factor.width] - before[layout][: factor.width]
            eta = block.eta.take(rows, axis=1) + block.regression.unpack(block.params)[0] @ change
            if position in self._missing:
                fresh = factor.possible.snap(propose(position, y, eta))
                is_allowed = factor.allows(fresh, rows)
                gain[self._missing[position] & ~is_allowed] = -np.inf
                y = values[factor.target] = np.where(self._missing[position] & is_allowed, fresh, y)
                for names in stale.values():
                    names.append(factor.target)
            density = block.law.log_density(y, eta, block.shape)
            # A density that does not judge must still be finite.
            gain += np.where(is_judge, density - block.log_density[rows], 0 * density)
            proposed.append((block, y, eta, density))
        accepted = np.flatnonzero(gain > -rng.standard_exponential(len(rows)))
        moved = rows[accepted]
        for block, y, eta, density in proposed:
            block.eta[:, moved], block.log_density[moved] = eta[:, accepted], density[accepted]
            if block.factor.target in self._values:
                block.cases.y[moved] = y[accepted]
        for layout, matrix in after.items():
            if stale[layout] and (part := layout.part(*stale[layout])).terms:
                matrix[part.positions] = layout.build_part(part, rows, values)
            self._matrices[id(layout)][:, moved] = matrix[:, accepted]


class JointUpdater(RowMove):
    """Draws a row's missing values in order from their own models, and lets its observed values judge.

    It covers the rows that lack both one of the targets at `positions` and another that reads it.
    """

    def __init__(self, sampler: Sampler, positions: Sequence[int]) -> None:
        model = sampler.model
        missing = {k: np.isnan(model.factors[k].observed) for k in positions}
        pairs = np.zeros(model.nobs, dtype=bool)
        for k in positions:
            if later := [missing[j] for j in model.children[k] if j in missing]:
                pairs |= missing[k] & np.any(later, axis=0)
        super().__init__(sampler, np.flatnonzero(pairs), missing)
        for k, mask in self._missing.items():
            self._judges[k] &= ~mask

    def update(self, rng: np.random.Generator, adapt: bool) -> None:
        """Move the rows, if single moves are hindered. With `adapt`, find out whether they are."""

        def draw(position: int, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
            block = self._blocks[position]
            if adapt:
                held = block.law.log_density(y, eta, block.shape) - block.log_density[self.rows]
                loss = np.nan_to_num(-held[self._missing[position]], nan=20.0).clip(-20, 20).mean()
                block.tuning.hindrance = max(block.tuning.hindrance, float(loss), 1e-9)
            return block.law.draw(eta, block.shape, rng)

        tunings = [self._blocks[k].tuning for k in self._missing]
        if any(tuning.hindrance > _HINDERED or (adapt and not tuning.hindrance) for tuning in tunings):
            self._try(draw, rng)


class RidgeWalk(RowMove):
    """A random walk of the numbers at `positions`, along the ridge that a row's observed values leave them.

    Shares that add up to a known total lie on such a ridge. The steps have the covariance that the missing
    numbers would have if they were normal with this `precision`.
    """

    def __init__(self, sampler: Sampler, positions: Sequence[int], precision: np.ndarray) -> None:
        missing = {k: np.isnan(sampler.model.factors[k].observed) for k in positions}
        lacks = np.array(list(missing.values()))
        super().__init__(sampler, np.flatnonzero(lacks.sum(axis=0) > 1), missing)
        patterns, self._pattern = np.unique(lacks[:, self.rows].T, axis=0, return_inverse=True)
        within = np.where(patterns[:, None] & patterns[:, :, None], precision, np.diag(np.diag(precision)))
        self._positions, self._roots = list(positions), np.linalg.inv(np.linalg.cholesky(within))

    def __call__(self, rng: np.random.Generator) -> None:
        for _ in range(2):
            noise = rng.standard_normal((len(self.rows), len(self._positions)))
            # Rows differ widely in their spread.
            noise *= np.exp(rng.uniform(-0.7, 1.2, (len(self.rows), 1)))
            steps = np.einsum("rij,ri->jr", self._roots[self._pattern.ravel()], noise)
            self._try(partial(_stepped, dict(zip(self._positions, steps, strict=True))), rng)


def _stepped(steps: dict[int, np.ndarray], position: int, y: np.ndarray, _: np.ndarray) -> np.ndarray:
    return y + steps[position]


def ridge_walks(sampler: Sampler) -> list[RidgeWalk]:
    """Return a walk for the numbers that seldom take fresh values, and those that are tied to them."""
    model = sampler.model
    numbers = [k for k in sampler.free if type(model.factors[k].law) is Location]
    stuck = [k for k in numbers if sampler.blocks[k].tuning.freshness < _STUCK]
    numbers = sorted([*stuck, *(k for k in numbers if k not in stuck)][: _MOST_ON_RIDGE * bool(stuck)])
    if len(numbers) < 2:
        return []
    rows = np.arange(0, model.nobs, model.nobs // _ROWS_FOR_INFORMATION + 1)
    scores = np.nan_to_num([_value_scores(sampler, k, rows) for k in numbers], posinf=0, neginf=0)
    # A few rows in a spike of some density must not set the steps for all.
    lengths = np.linalg.norm(scores / (np.abs(scores).mean(axis=1, keepdims=True) + 1e-300), axis=0)
    scores /= np.maximum(lengths / (np.quantile(lengths, 0.9) + 1e-300), 1)
    precision = scores @ scores.T / len(rows) + np.diag(
        [0.1 / model.factors[k].examples.var() for k in numbers]
    )
    precision[np.diag_indices_from(precision)] *= 1 + 1e-12
    sizes = np.sqrt(np.diag(precision))
    tight = np.flatnonzero((np.abs(precision) > _TIGHT * np.outer(sizes, sizes)).sum(axis=0) > 1)
    walks = (
        [RidgeWalk(sampler, [numbers[k] for k in tight], precision[np.ix_(tight, tight)])]
        if len(tight)
        else []
    )
    return [walk for walk in walks if len(walk.rows)]


def _value_scores(sampler: Sampler, position: int, rows: np.ndarray) -> np.ndarray:
    """Return the derivative of each row's joint log density in one variable's value."""
    model, factor = sampler.model, sampler.model.factors[position]
    values, step = (
        {name: column[rows] for name, column in sampler.values.items()},
        1e-7 * factor.examples.std(),
    )
    values[factor.target] += step
    readers = (position, *model.children[position])
    return (
        np.sum(
            [Reevaluated(sampler.blocks[k], model.counted(k), rows, values).gain() for k in readers], axis=0
        )
        / step
    )
