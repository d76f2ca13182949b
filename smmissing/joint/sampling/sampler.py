"""Data augmentation: draw each factor's parameters, then each variable's missing values, in turn."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.distributions.regression import Observations
from smmissing.joint.sampling.effects import Effects
from smmissing.joint.sampling.initial_values import InitialValues
from smmissing.joint.sampling.joint_values import JointUpdater
from smmissing.joint.sampling.level_shifts import level_shifts
from smmissing.joint.sampling.missing_values import CellUpdater
from smmissing.joint.sampling.outcomes import draw_covariate
from smmissing.joint.sampling.parameters import GibbsBlock, Tuning
from smmissing.joint.sampling.random_intercepts import random_intercepts, settle_intercepts
from smmissing.joint.sampling.tied_values import TiedUpdater
from smmissing.joint.sequential import SequentialModel
from smmissing.joint.ties import older_shifts

Moves = Sequence[Callable[[np.random.Generator], None]]
_HOPELESS = 1e-8


@dataclass
class State:
    """All that is needed to go on sampling: small, and safe to send between processes.

    Attributes
    ----------
    params, tunings : list
        One for each factor.
    cells : dict
        For each incomplete target, its current values in the rows that lack it.
    effects : dict
        Random intercepts, by position of the factor.
    is_settled : bool
        False when the parameters come from a sample of the rows and the cells are placeholders.
    """

    params: list[np.ndarray]
    tunings: list[Tuning]
    cells: dict[str, np.ndarray]
    effects: dict[int, Effects] = field(default_factory=dict)
    is_settled: bool = True

    def copy(self) -> State:
        """Return a state that shares nothing that a sampler changes in place."""
        tunings = [copy.copy(tuning) for tuning in self.tunings]
        return State(
            list(self.params), tunings, dict(self.cells), copy.deepcopy(self.effects), self.is_settled
        )

    def offsets(
        self, model: SequentialModel, position: int, rows: Rows, values: Values | None = None
    ) -> np.ndarray | None:
        """Return a factor's offset on `rows`, with its random effects. `values` replace the cells."""
        offset = model.factors[position].offset
        if position not in self.effects:
            return None if offset is None else offset[rows]
        total = self.effects[position].on_rows(model)[:, rows]
        if slopes := self.row_slopes(model, position, rows):
            columns = model.factors[position].columns.build(rows, values or model.fill(self.cells, rows))
            total[0] += sum(own * columns[k] for k, own in slopes.items())
        total[0] += 0 if offset is None else offset[rows]
        return total

    def row_slopes(self, model: SequentialModel, position: int, rows: Rows) -> dict[int, np.ndarray]:
        return self.effects[position].row_slopes(model, position, rows) if position in self.effects else {}


class Sampler:
    """A Markov chain on a model's parameters and missing values. Use it under ``np.errstate(all="ignore")``.

    A target that no factor reads is integrated out: its missing cells hold placeholders until `draw_leaf`.
    """

    def __init__(self, model: SequentialModel, state: State) -> None:
        self.model, state = model, state.copy()
        self.values = model.fill(state.cells)
        self.matrices: dict[int, np.ndarray] = {}
        self.blocks: list[GibbsBlock] = []
        for position, factor in enumerate(model.factors):
            if id(factor.columns) not in self.matrices:
                self.matrices[id(factor.columns)] = factor.columns.build(ALL_ROWS, self.values)
            columns = self.matrices[id(factor.columns)][: factor.width]
            y = self.values.get(factor.target, factor.observed)
            cases = Observations(y, columns, model.fitting_weights(position), factor.offset)
            self.blocks.append(
                GibbsBlock(factor, cases, state.params[position], state.tunings[position], self.values)
            )
        self.updaters: dict[int, CellUpdater | TiedUpdater] = {
            position: CellUpdater(self, position)
            for position, factor in enumerate(model.factors)
            if model.is_sampled(position) and len(factor.missing_rows) and position not in model.tied
        }
        #: The variables whose values in one row can move without regard to other rows.
        self.free = [
            k
            for k in self.updaters
            if not (
                model.factors[k].per_cluster or any(model.factors[j].random_slopes for j in model.children[k])
            )
        ]
        self._joint = JointUpdater(self, self.free)
        starts = () if model.groups is None else older_shifts(model.ties)
        initial = [InitialValues(model, name, self.blocks) for name in starts]
        for tie in model.ties:
            updater = TiedUpdater(tie, model, self.blocks, self.values, initial)
            self.updaters[model.position(tie.names[0])] = updater
        self.intercepts = random_intercepts(model, self.blocks, state.effects, initial)
        self._level_shifts = level_shifts(model, self.blocks, self.intercepts, self.values, initial)

    def row_slopes(self, position: int, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Return a factor's random slopes on `rows`, by column."""
        if position in self.intercepts:
            return self.intercepts[position].effects.row_slopes(self.model, position, rows)
        return {k: slopes[rows] for k, slopes in self.model.factors[position].row_slopes.items()}

    def state(self) -> State:
        effects = {position: intercepts.effects for position, intercepts in self.intercepts.items()}
        params, tunings = [block.params for block in self.blocks], [block.tuning for block in self.blocks]
        return State(params, tunings, self.cells(), effects).copy()

    def cells(self) -> dict[str, np.ndarray]:
        return {
            f.target: self.values[f.target][f.missing_rows]
            for f in self.model.factors
            if f.target in self.values
        }

    def update_cells(
        self,
        rng: np.random.Generator,
        adapt: bool = False,
        also: Moves = (),
        only: Sequence[int] | None = None,
    ) -> None:
        """Update each variable's missing values, then each row's together, then make the moves in `also`.

        `only` limits the first of those to the variables at some positions.
        """
        for position in self.updaters if only is None else only:
            self.updaters[position].update(rng, adapt)
        self._joint.update(rng, adapt)
        for move in also:
            move(rng)

    def sweep(self, rng: np.random.Generator, adapt: bool = False, also: Moves = ()) -> None:
        """Update everything once. With `adapt`, proposals are tuned too, which only warm-up may do."""
        for position, block in enumerate(self.blocks):
            if position in self.intercepts:
                self.intercepts[position].draw(rng, adapt)
            # A block that the others have left many sds behind accepts no step, not even towards its mode.
            if block.draw(rng, adapt) < _HOPELESS and adapt:
                block.settle()
        self.update_cells(rng, adapt, [*also, *self._level_shifts])

    def settle(self, rng: np.random.Generator) -> None:
        """Move every factor to its posterior for the current completed data, and tune its proposals."""
        settle_intercepts(self.intercepts.values(), rng)
        for block in self.blocks:
            if block.is_conjugate:
                block.draw(rng, adapt=True)
                continue
            block.settle()
            for _ in range(0 if self.model.nobs > 100 * len(block.params) else 4):
                block.draw(rng, adapt=True)

    def draw_leaf(self, position: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the missing values of a target that no factor reads."""
        block = self.blocks[position]
        factor, rows = block.factor, block.factor.missing_rows
        drawn = draw_covariate(block, rng)
        if factor.per_cluster:
            assert self.model.groups is not None
            _, first, unit = np.unique(self.model.groups[rows], True, True)
            return drawn[first][unit]
        return drawn
