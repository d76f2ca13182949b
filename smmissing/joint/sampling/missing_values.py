"""Metropolis-Hastings moves for one variable's missing values, on all of its rows at once."""

from __future__ import annotations

import weakref
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from smmissing.joint.columns import SharedTerms

if TYPE_CHECKING:
    from smmissing.joint.sampling.effects import Effects
    from smmissing.joint.sampling.sampler import Sampler

# This many proposals cost about as much as the calls that they are made in.

_FREE_PROPOSALS, _MOST_TRIES = 1200, 12


def _repeated(values: np.ndarray, times: int) -> np.ndarray:
    return values if times == 1 else np.concatenate([values] * times, axis=-1)


def _pick(gains: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat position of one try in each column, and its log acceptance ratio (Liu et al. 2000)."""
    top = np.maximum(gains.max(axis=0), 0)
    weights = np.exp(gains - top)
    sums = np.cumsum(weights, axis=0)
    picked = (sums[:-1] < rng.random(len(top)) * sums[-1]).sum(axis=0) * len(top) + np.arange(len(top))
    return picked, np.log(sums[-1] / (sums[-1] - weights.take(picked) + np.exp(-top)))


class CellUpdater:
    """Proposes values from the variable's own model, or near the current ones, and lets its children judge.

    Only the design columns that read the variable are rebuilt, and only on the rows that lack it. One array
    holds all that a proposal changes there: those columns, and the children's predictors and log densities.
    """

    def __init__(self, sampler: Sampler, position: int) -> None:
        model = sampler.model
        # A cycle would keep each finished chain's arrays alive until a garbage collection.
        self._sampler, self._own = weakref.proxy(sampler), sampler.blocks[position]
        factor = self._own.factor
        self._name, self.rows = factor.target, factor.missing_rows
        self._child_positions = model.children[position]
        self._children = [sampler.blocks[k] for k in self._child_positions]
        counted = np.array([model.counted(k)[self.rows] for k in self._child_positions])
        self._counted = None if counted.all() else counted
        self._terms = terms = SharedTerms([child.factor.columns for child in self._children], self._name)
        self._read = [terms.within(child.factor.columns, child.factor.width) for child in self._children]
        bounds = list(accumulate((len(child.eta) for child in self._children), initial=len(terms)))
        self._spans = [slice(*pair) for pair in pairwise(bounds)]
        self._columns, self._etas = slice(len(terms)), slice(len(terms), bounds[-1])
        self._densities = slice(bounds[-1], None)
        self._slopes = np.zeros((bounds[-1], len(terms)))
        self._inputs = (terms.variables & sampler.values.keys()) - {self._name}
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
        is_hard = tuning.freshness < 0.75 and isinstance(self._unit, slice)
        tries = max(min(_FREE_PROPOSALS // len(self.rows), _MOST_TRIES) * is_hard, 1)
        for _ in range(1 if tries > 2 else tuning.rounds):
            proposals = own.law.draw(_repeated(self._own_eta, tries), own.shape, rng)
            fresh, gains = self._try(proposals, None, rng)
            # Even when most rows take fresh values, a row that belongs far out in a tail has to walk there.
            if tuning.walks_always or (adapt and len(self.rows) < 2000) or rng.random() < 0.35:
                walked = self._try(*own.law.walk(self._value, tuning.walk_size, rng), rng)[0]
                if adapt and not fresh.all():
                    tuning.walk_size = min(
                        tuning.walk_size * np.exp(1.5 * (walked[~fresh].mean() - 0.45)), 2.0
                    )
        if adapt:
            tuning.freshness = float(np.exp(np.minimum(gains, 0)).mean())
            tuning.rounds = 1 if tuning.freshness > 0.35 else 2
            tuning.walks_always = tuning.freshness < 0.75 or not self._is_gentle
        self._scatter()

    def _gather(self) -> None:
        rows, own, sampler = self.rows, self._own, self._sampler
        self._value, self._own_eta = own.cases.y[self._leaders], own.eta.take(self._leaders, axis=1)
        self._own_density = own.log_density[self._leaders]
        self._values = {name: sampler.values[name][rows] for name in self._inputs}
        self._y = [child.cases.y[rows] for child in self._children]
        self._state = np.concatenate(
            [
                self._terms.read(sampler.matrices, rows),
                *(child.eta.take(rows, axis=1) for child in self._children),
                *(child.log_density[rows][None] for child in self._children),
            ]
        )
        # Each random slope of a column that reads the variable: its child, its column, and its values.
        self._varying = []
        for k, (child, read) in enumerate(zip(self._children, self._read, strict=True)):
            slopes = child.regression.unpack(child.params)[0].take(read.positions, axis=1)
            self._slopes[self._spans[k], read.shared] = slopes / read.scale
            for column, own_slopes in sampler.row_slopes(self._child_positions[k], rows).items():
                for at in np.flatnonzero(read.positions == column):
                    self._varying.append((k, read.shared[at], own_slopes / read.scale[at]))
        self._start = self._state[self._columns]

    def _scatter(self) -> None:
        rows, sampler, state = self.rows, self._sampler, self._state
        self._own.cases.y[rows] = self._value[self._unit]
        self._own.log_density[rows] = self._own_density[self._unit]
        for k, column, slopes in self._varying:
            offset = self._children[k].cases.offset
            assert offset is not None
            offset[0, rows] += slopes * (state[column] - self._start[column])
        self._terms.write(sampler.matrices, rows, state)
        for child, span, density in zip(self._children, self._spans, state[self._densities], strict=True):
            for whole, changed in zip(child.eta, state[span], strict=True):
                whole[rows] = changed
            child.log_density[rows] = density
        if self._own.factor.per_cluster:
            for position in self._child_positions:
                if position in sampler.intercepts:
                    sampler.intercepts[position].refresh()
        del self._values, self._y, self._state, self._start

    def _try(
        self, proposal: np.ndarray, hastings: np.ndarray | float | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which units accept a `proposal`, and each proposal's log acceptance ratio.

        Without `hastings` they are fresh draws, and there may be several for each unit.
        """
        own, unit, tries = self._own, self._unit, len(proposal) // len(self._value)
        proposal, old = own.factor.possible.snap(proposal), _repeated(self._state, tries)
        own_density = own.law.log_density(proposal, _repeated(self._own_eta, tries), own.shape)
        is_possible = np.isfinite(own_density) & own.factor.allows(proposal, _repeated(self._leaders, tries))
        proposal = np.where(is_possible, proposal, _repeated(self._value, tries))
        gain = np.zeros(len(proposal)) if hastings is None else own_density - self._own_density + hastings

        values, new = (
            {name: _repeated(each, tries) for name, each in self._values.items()},
            np.empty_like(old),
        )
        values[self._name] = proposal[unit]
        self._terms.build(_repeated(self.rows, tries), values, new)
        moves = new[self._columns] - old[self._columns]
        np.dot(self._slopes[self._etas], moves, out=new[self._etas])
        for k, column, slopes in self._varying:
            new[self._spans[k].start] += _repeated(slopes, tries) * moves[column]
        absorbed = self._absorb(new, gain) if own.factor.per_cluster and rng.random() < 0.5 else []
        new[self._etas] += old[self._etas]
        densities = new[self._densities]
        for k, child in enumerate(self._children):
            densities[k] = child.law.log_density(
                _repeated(self._y[k], tries), new[self._spans[k]], child.shape
            )
        differences = densities - old[self._densities]
        if self._counted is not None:
            differences *= _repeated(self._counted, tries)
        difference = differences.sum(axis=0)
        gain += difference if isinstance(unit, slice) else np.bincount(unit, difference)

        gains = gain = np.where(is_possible, np.fmax(gain, -np.inf), -np.inf)
        if tries > 1:
            picked, gain = _pick(gains.reshape(tries, -1), rng)
            proposal, own_density, new = proposal[picked], own_density[picked], new.take(picked, axis=1)
        accept = gain > -rng.standard_exponential(len(gain))
        self._value = np.where(accept, proposal, self._value)
        self._own_density = np.where(accept, own_density, self._own_density)
        self._state = np.where(accept[unit], new, self._state)
        for effects, shift in absorbed:
            effects.values[:, self._clusters] -= np.where(accept, shift, 0)
        return accept, gains

    def _absorb(self, changes: np.ndarray, gain: np.ndarray) -> list[tuple[Effects, np.ndarray]]:
        """Let random intercepts take up a cluster-level change, which a large cluster would else veto."""
        assert isinstance(self._unit, np.ndarray)
        absorbed, sizes = [], np.bincount(self._unit)
        for position, span in zip(self._child_positions, self._spans, strict=True):
            if position in self._sampler.intercepts:
                effects = self._sampler.intercepts[position].effects
                change = changes[span][: len(effects.sd)]
                shift = np.array([np.bincount(self._unit, row) / sizes for row in change])
                change -= shift[:, self._unit]
                absorbed.append((effects, shift))
        for position in self._sampler.intercepts.keys() & self._child_positions:
            gain += self._sampler.intercepts[position].prior_gain(self._clusters, absorbed)
        return absorbed
