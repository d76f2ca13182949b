"""Cluster effects that may be correlated with the covariates (Mundlak 1978).

A factor's intercepts are normal about a regression on the cluster means of its complete columns, and on the
other factors' intercepts, which stand for the cluster means of the incomplete ones. Slopes then rest on
variation within clusters, as those of a fixed-effects analysis do.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from smmissing.data.design import ALL_ROWS
from smmissing.joint.sampling.effects import Effects
from smmissing.joint.sampling.initial_values import InitialValues
from smmissing.joint.sampling.level_effects import LevelEffects
from smmissing.joint.sampling.level_likelihood import LevelLikelihood, Levels
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sequential import SequentialModel

_SETTLING_STEPS = 30


class RandomIntercepts:
    """Samples a block's intercepts for every set of levels, and any slopes. Their sum is in its offset."""

    def __init__(
        self,
        model: SequentialModel,
        position: int,
        block: GibbsBlock,
        effects: Mapping[int, Effects],
        initial: Sequence[InitialValues],
        levels: Sequence[Levels],
    ) -> None:
        self.block, self.effects, self._model, self._position = block, effects[position], model, position
        layout, counted = block.factor.columns, model.counted(position).astype(float)
        terms = [layout.terms[k] for k in layout.term_of[: block.factor.width]]
        targets = {factor.target for factor in model.factors if len(factor.missing_rows)}
        targets.update(model.predetermined)
        is_complete = np.array([targets.isdisjoint(term.variables) for term in terms])
        families = [[each.sets[j] for each in effects.values()] for j in range(len(model.level_sets))]
        families[0] += [each.effects for each in initial]
        families[0] += [slopes for each in effects.values() for slopes in each.varying.values()]
        self.sets = [
            LevelEffects(
                LevelLikelihood(block, levels[j], counted, None),
                own,
                families[j],
                is_complete,
                is_shrunk=j not in block.factor.unshrunk,
            )
            for j, own in enumerate(self.effects.sets)
        ]
        self.sets += [
            LevelEffects(
                LevelLikelihood(block, levels[0], counted, k),
                self.effects.varying[name],
                families[0],
                is_complete,
            )
            for name, k in block.factor.varying_columns.items()
        ]
        for each in initial:
            each.readers += [own.prior for own in self.sets if own.likelihood.levels is levels[0]]
        self.refresh()

    def on_rows(self) -> np.ndarray:
        """Return what all the effects add to the linear predictors."""
        total = self.effects.on_rows(self._model)
        for k, slopes in self.effects.row_slopes(self._model, self._position, ALL_ROWS).items():
            total[0] += slopes * self.block.cases.columns[k]
        return total

    def refresh(self) -> None:
        """Pass changed effects on to the block."""
        self._set_offset()
        self.block.set(self.block.params)

    def _set_offset(self) -> None:
        offset = self.on_rows()
        if self.block.factor.offset is not None:
            offset[0] += self.block.factor.offset
        self.block.cases = self.block.cases._replace(offset=offset)

    def draw(self, rng: np.random.Generator, adapt: bool = False) -> None:
        eta = self.block.eta
        for k in range(len(self.effects.sd)):
            point = self.sets[0].likelihood.at(k, eta)
            for levels in (each for each in self.sets if k < len(each.effects.sd)):
                point = levels.draw(k, point, rng, adapt)
            eta = point.eta
        self._set_offset()
        self.block.eta, self.block.log_density = eta, point.density

    def prior_gain(self, clusters: np.ndarray, shifts: Sequence[tuple[Effects, np.ndarray]]) -> np.ndarray:
        """Return this block's part of the log prior's gain, if `shifts` are taken from some effects."""
        prior, effects, gain = self.sets[0].prior, self.effects, np.zeros(len(clusters))
        moves = {id(each): shift for each, shift in shifts}
        for k, (slopes, own) in enumerate(zip(effects.slopes, moves[id(effects)], strict=True)):
            errors = effects.values[k, clusters] - slopes @ prior.regressors(k)[:, clusters]
            sources = zip(slopes, prior.sources[k], strict=False)
            drift = sum(slope * moves[id(each)][j] for slope, (each, j) in sources if id(each) in moves)
            gain += own * (errors - (own - drift) / 2) / effects.sd[k] ** 2
        return gain


def random_intercepts(
    model: SequentialModel,
    blocks: Sequence[GibbsBlock],
    effects: Mapping[int, Effects],
    initial: Sequence[InitialValues],
) -> dict[int, RandomIntercepts]:
    """Return a sampler for each factor that varies within clusters, starting from any `effects` it has."""
    if model.groups is None:
        return {}
    started = {
        position: effects.get(position) or Effects.start(block, model.level_sets)
        for position, block in enumerate(blocks)
        if block.factor.random_intercepts and not block.factor.per_cluster
    }
    for position, own in started.items():
        names = model.factors[position].varying_columns
        own.varying = {name: own.varying.get(name) or Effects.zeros(1, model.groups) for name in names}
    levels = [Levels(codes) for codes in model.level_sets]
    return {
        position: RandomIntercepts(model, position, blocks[position], started, initial, levels)
        for position in started
    }


def settle_intercepts(intercepts: Collection[RandomIntercepts], rng: np.random.Generator) -> None:
    """Move the first set of effects, with their variances and regressions, to suit the current parameters."""
    steps = [each.sets[0].approximation(k) for each in intercepts for k in range(len(each.effects.sd))]
    for step in steps * _SETTLING_STEPS:
        step(rng)
    for each in intercepts:
        each.refresh()
