"""Metropolis-Hastings moves for one variable's missing values, on all of its rows at once."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from smmissing.joint.sampling.level_effects import Effects
    from smmissing.joint.sampling.sampler import Sampler


class CellUpdater:
    """Proposes values from the variable's own model, or near the current ones, and lets its children judge.

    Only the design columns that read the variable are rebuilt, and only on the rows that lack it.
    """

    def __init__(self, sampler: Sampler, position: int) -> None:
        model = sampler.model
        # A cycle would keep each finished chain's arrays alive until a garbage collection.
        self._sampler, self._own = weakref.proxy(sampler), sampler.blocks[position]
        factor = self._own.factor
        self._name, self.rows = factor.target, factor.missing_rows
        self._child_positions = model.children[position]
        self._children = [sampler.blocks[k] for k in self._child_positions]
        counted = [model.counted(k)[self.rows] for k in self._child_positions]
        self._counted = [None if mask.all() else mask.astype(float) for mask in counted]
        # Children often share columns, so each distinct set is rebuilt once.
        self._columns = list(
            {id(child.factor.columns): child.factor.columns for child in self._children}.values()
        )
        self._parts = [columns.part(self._name) for columns in self._columns]
        self._which = [self._columns.index(child.factor.columns) for child in self._children]
        self._read = [
            self._parts[which].positions[self._parts[which].positions < child.factor.width]
            for which, child in zip(self._which, self._children, strict=True)
        ]
        self._inputs = {name for part in self._parts for name in part.variables if name in sampler.values}
        # Fresh values serve every row of a plain normal or few-valued variable about equally well.
        law = factor.law
        self._is_gentle = (law.name == "normal") if law.support is None else len(law.support) <= 6
        # A cluster-level variable has one unit per cluster; otherwise each row is its own unit.
        self._unit: np.ndarray | slice = slice(None)
        self._leaders = self.rows
        if factor.per_cluster:
            assert model.groups is not None
            self._clusters, first, self._unit = np.unique(model.groups[self.rows], True, True)
            self._leaders = self.rows[first]

    def update(self, rng: np.random.Generator, adapt: bool) -> None:
        own, tuning = self._own, self._own.tuning
        self._gather()
        for _ in range(tuning.rounds):
            fresh = self._try(own.law.draw(self._own_eta, own.shape, rng), None, rng)
            # Even when most rows take fresh values, a row that belongs far out in a tail has to walk there.
            if tuning.walks_always or (adapt and len(self.rows) < 2000) or rng.random() < 0.35:
                walked = self._try(*own.law.walk(self._value, tuning.walk_size, rng), rng)
                if adapt and not fresh.all():
                    tuning.walk_size = min(
                        tuning.walk_size * np.exp(1.5 * (walked[~fresh].mean() - 0.45)), 2.0
                    )
        if adapt:
            tuning.freshness = float(fresh.mean())
            tuning.rounds = 1 if fresh.mean() > 0.35 else 2
            tuning.walks_always = fresh.mean() < 0.75 or not self._is_gentle
        self._scatter()

    def _gather(self) -> None:
        rows, own, sampler = self.rows, self._own, self._sampler
        self._value, self._own_eta = own.cases.y[self._leaders], own.eta.take(self._leaders, axis=1)
        self._own_density = own.log_density[self._leaders]
        self._values = {name: sampler.values[name][rows] for name in self._inputs}
        self._blocks = [
            np.array([sampler.matrices[id(columns)][k][rows] for k in part.positions])
            for columns, part in zip(self._columns, self._parts, strict=True)
        ]
        self._slopes = [
            child.regression.unpack(child.params)[0][:, read]
            for child, read in zip(self._children, self._read, strict=True)
        ]
        # Each random slope of a column that reads the variable: its child, its place in `_read`, its values.
        self._varying = [
            (k, int(np.searchsorted(self._read[k], column)), slopes)
            for k, position in enumerate(self._child_positions)
            for column, slopes in sampler.row_slopes(position, rows).items()
            if column in self._read[k]
        ]
        self._y = [child.cases.y[rows] for child in self._children]
        self._etas = [child.eta.take(rows, axis=1) for child in self._children]
        self._densities = [child.log_density[rows] for child in self._children]

    def _scatter(self) -> None:
        rows, sampler = self.rows, self._sampler
        self._own.cases.y[rows] = self._value[self._unit]
        self._own.log_density[rows] = self._own_density[self._unit]
        for k, at, slopes in self._varying:
            cases = self._children[k].cases
            assert cases.offset is not None
            cases.offset[0, rows] += slopes * (
                self._blocks[self._which[k]][at] - cases.columns[self._read[k][at], rows]
            )
        for columns, part, block in zip(self._columns, self._parts, self._blocks, strict=True):
            for position, column in zip(part.positions, block, strict=True):
                sampler.matrices[id(columns)][position][rows] = column
        for child, eta, density in zip(self._children, self._etas, self._densities, strict=True):
            for whole, changed in zip(child.eta, eta, strict=True):
                whole[rows] = changed
            child.log_density[rows] = density
        if self._own.factor.per_cluster:
            for position in self._child_positions:
                if position in sampler.intercepts:
                    sampler.intercepts[position].refresh()
        del self._values, self._blocks, self._y, self._etas, self._densities

    def _try(
        self, proposal: np.ndarray, hastings: np.ndarray | float | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Accept or reject each unit's `proposal`. Without `hastings`, it is a fresh draw."""
        own, unit, possible = self._own, self._unit, self._own.factor.possible
        proposal = possible.snap(proposal)
        own_density = own.law.log_density(proposal, self._own_eta, own.shape)
        is_possible = np.isfinite(own_density) & own.factor.allows(proposal, self._leaders)
        proposal = np.where(is_possible, proposal, self._value)
        gain = np.zeros(len(proposal)) if hastings is None else own_density - self._own_density + hastings

        self._values[self._name] = proposal[unit]
        blocks = [
            c.build_part(p, self.rows, self._values) for c, p in zip(self._columns, self._parts, strict=True)
        ]
        moves = [new - old for new, old in zip(blocks, self._blocks, strict=True)]
        changes = [
            np.dot(s, moves[which][: s.shape[1]]) for s, which in zip(self._slopes, self._which, strict=True)
        ]
        for k, at, slopes in self._varying:
            changes[k][0] += slopes * moves[self._which[k]][at]
        absorbed = self._absorb(changes, gain) if own.factor.per_cluster and rng.random() < 0.5 else []
        etas = [eta + change for eta, change in zip(self._etas, changes, strict=True)]
        densities = []
        for k, child in enumerate(self._children):
            densities.append(child.law.log_density(self._y[k], etas[k], child.shape))
            difference, counted = densities[k] - self._densities[k], self._counted[k]
            difference = difference if counted is None else difference * counted
            gain += difference if isinstance(unit, slice) else np.bincount(unit, difference)

        accept = (gain > -rng.standard_exponential(len(gain))) & is_possible
        self._value = np.where(accept, proposal, self._value)
        self._own_density = np.where(accept, own_density, self._own_density)
        by_row = accept[unit]
        for kept, new in ((self._blocks, blocks), (self._etas, etas), (self._densities, densities)):
            kept[:] = [np.where(by_row, fresh, old) for fresh, old in zip(new, kept, strict=True)]
        for effects, shift in absorbed:
            effects.values[:, self._clusters] -= np.where(accept, shift, 0)
        return accept

    def _absorb(self, changes: list[np.ndarray], gain: np.ndarray) -> list[tuple[Effects, np.ndarray]]:
        """Let random intercepts take up a cluster-level change, which a large cluster would else veto."""
        assert isinstance(self._unit, np.ndarray)
        absorbed, sizes = [], np.bincount(self._unit)
        for position, change in zip(self._child_positions, changes, strict=True):
            if position in self._sampler.intercepts:
                effects = self._sampler.intercepts[position].effects
                shift = np.array([np.bincount(self._unit, row) / sizes for row in change[: len(effects.sd)]])
                change[: len(shift)] -= shift[:, self._unit]
                absorbed.append((effects, shift))
        for position in self._sampler.intercepts.keys() & self._child_positions:
            gain += self._sampler.intercepts[position].prior_gain(self._clusters, absorbed)
        return absorbed
