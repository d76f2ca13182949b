"""Sampling a joint model's posterior by data augmentation, until the chains have mixed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from smmissing.joint.choice.warmup import settled
from smmissing.joint.likelihood.priors import Stated
from smmissing.joint.sampling.group_moves import group_moves
from smmissing.joint.sampling.parameters import GibbsBlock, inverse_root, learn_shapes
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sampling.slice_sampling import SlicedBlock
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.gibbs import MOST_THINNING, GibbsSample, Schedule, Segment, run_until_mixed
from smmissing.numerics.mixing import diagnose, spacing_for_posterior
from smmissing.parallel import task_steps

_WARM_UP, _RETUNINGS = 120, 4
_DISPERSION = 3.0  # of the starts, in sds of the posterior given completed data
Others = Mapping[int, Sequence[Stated]]


@dataclass(frozen=True, eq=False)
class Walker:
    """One chain between runs. `directions` is None until it has warmed up."""

    state: State
    directions: dict[int, np.ndarray] | None = None


def _disperse(block: GibbsBlock, rng: np.random.Generator) -> None:
    """Move a block well away from its mode, but not past a wall of its posterior."""
    regression, cases = block.regression, block.cases
    noise = _DISPERSION * rng.standard_normal(len(block.params))
    step = inverse_root(regression.information(block.params, cases)) @ noise
    floor = regression.evaluate(block.params, cases)[0] - noise @ noise
    for _ in range(10):
        if regression.evaluate(block.params + step, cases)[0] > floor:
            block.set(block.params + step)
            return
        step /= 2


class _Sweeper:
    """A sampler in which the factors with priors that are not normal take their own kind of step."""

    def __init__(self, sampler: Sampler, others: Others, directions: Mapping[int, np.ndarray]) -> None:
        self.sampler = sampler
        self.sliced = {k: SlicedBlock(sampler.blocks[k], own, directions.get(k)) for k, own in others.items()}
        self._steps = [self.sliced.get(k, block) for k, block in enumerate(sampler.blocks)]
        self._find_moves()

    def sweep(self, rng: np.random.Generator, adapt: bool = False) -> None:
        for step in self._steps:
            step.draw(rng, adapt)
        self.sampler.update_cells(rng, adapt, self._moves)

    def _find_moves(self) -> None:
        # A group move shifts coefficients, and knows only their normal priors.
        self._moves = [] if self.sliced else group_moves(self.sampler)

    def warm_up(self, rng: np.random.Generator) -> None:
        blocks = [block for k, block in enumerate(self.sampler.blocks) if k not in self.sliced]
        for _ in range(_RETUNINGS - 1):
            learn_shapes(blocks, partial(self.sweep, rng, adapt=True), _WARM_UP // _RETUNINGS)
            for sliced in self.sliced.values():
                sliced.tune()
            self._find_moves()
        for _ in range(_WARM_UP // _RETUNINGS):
            self.sweep(rng, adapt=True)


def _advance(
    model: SequentialModel, others: Others, schedule: Schedule, walker: Walker, rng: np.random.Generator
) -> Segment[Walker]:
    """Run one chain, whose trace holds all the parameters."""
    with np.errstate(all="ignore"):
        sampler = Sampler(model, walker.state)
        if walker.directions is None:
            for block in settled(sampler, rng).blocks:
                _disperse(block, rng)
            sampler.update_cells(rng)
        sweeper = _Sweeper(sampler, others, walker.directions or {})
        if walker.directions is None:
            sweeper.warm_up(rng)
        draws = np.empty((schedule.draws, sum(len(block.params) for block in sampler.blocks)))
        for draw in task_steps(len(draws)):
            for _ in range(schedule.spacing):
                sweeper.sweep(rng)
            np.concatenate([block.params for block in sampler.blocks], out=draws[draw])
    directions = {k: sliced.directions for k, sliced in sweeper.sliced.items()}
    return Segment(Walker(sampler.state(), directions), draws)


def sample_posterior(
    model: SequentialModel,
    states: Sequence[State],
    others: Others,
    watched: Callable[[np.ndarray], np.ndarray],
    seeds: np.random.SeedSequence,
    *,
    draws: int,
    n_jobs: int | None,
    progress: bool | None,
) -> GibbsSample:
    """Run a chain from each of `states`, until the `watched` functions of the parameters have mixed."""
    run = run_until_mixed(
        partial(_advance, model, others),
        [Walker(replace(state, is_settled=True)) for state in states],
        Schedule(0, 1, draws),
        lambda traces, spacing: spacing_for_posterior(watched(traces), spacing),
        seeds,
        most_spacing=MOST_THINNING,
        n_jobs=n_jobs,
        progress=progress,
    )
    return GibbsSample(run.traces, diagnose(watched(run.traces)), run.spacing)
