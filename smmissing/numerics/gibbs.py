"""Running Markov chains until they have mixed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from smmissing.errors import SizeLimitError
from smmissing.numerics.mixing import Mixing, diagnose, spacing_for_posterior
from smmissing.parallel import map_seeded, task_steps

ChainState = TypeVar("ChainState")
Step = Callable[[np.ndarray, np.random.Generator], np.ndarray]
MOST_DRAWS = 10_000_000
MOST_THINNING = 64
_WARM_UP = 200
_BRANCHES = 4


class Schedule(NamedTuple):
    """Discard `burn_in` sweeps, then keep `draws` states that are `spacing` sweeps apart."""

    burn_in: int
    spacing: int
    draws: int


@dataclass(frozen=True, eq=False)
class Segment(Generic[ChainState]):
    """A stretch of one chain: its last state, a `trace` of shape (steps, quantities), and the states kept."""

    state: ChainState
    trace: np.ndarray
    kept: Sequence[ChainState] = ()


@dataclass(frozen=True, eq=False)
class Chains(Generic[ChainState]):
    """Segments of `count` chains, the sweeps between their draws, and whether that was enough.

    Segment k descends from the first segment of chain ``k % count``.
    """

    segments: list[Segment[ChainState]]
    count: int
    spacing: int
    is_mixed: bool = True

    @property
    def _rounds(self) -> list[list[Segment[ChainState]]]:
        """The segments in groups of one from each chain."""
        starts = range(0, len(self.segments) - self.count + 1, self.count)
        return [self.segments[start : start + self.count] for start in starts]

    @property
    def ends(self) -> list[ChainState]:
        return [segment.state for segment in self._rounds[-1]]

    @property
    def traces(self) -> np.ndarray:
        return np.concatenate([[segment.trace for segment in each] for each in self._rounds], axis=1)

    @property
    def kept(self) -> list[ChainState]:
        """The states kept: first those of the chains in turn, and then those of their branches."""
        first = zip(*(segment.kept for segment in self.segments[: self.count]), strict=True)
        later = (segment.kept for segment in self.segments[self.count :])
        return [state for states in (*first, *later) for state in states]

    def branched(
        self, run: Callable[[list[ChainState]], list[Segment[ChainState]]], total: int
    ) -> Chains[ChainState]:
        """Return the chains with `total` segments, of which `run` makes one from each state that it is given.

        Several continue from each end, so that more workers than chains can share them. Two such branches
        are twice as far from each other as from their parent, and need no burn-in.
        """
        segments, ends = list(self.segments), self.ends
        # A round that is not whole would put later segments out of step with their chains.
        ends = ends[len(segments) % self.count :] + ends[: len(segments) % self.count]
        while len(segments) < total:
            segments += (fresh := run((ends * _BRANCHES)[: total - len(segments)]))
            ends = [segment.state for segment in fresh]
        return replace(self, segments=segments)


def run_until_mixed(
    advance: Callable[[Schedule, ChainState, np.random.Generator], Segment[ChainState]],
    states: Sequence[ChainState],
    schedule: Schedule,
    spacing_needed: Callable[[np.ndarray, int], int],
    seeds: np.random.SeedSequence,
    *,
    most_spacing: int,
    n_jobs: int | None,
    progress: bool | None,
    label: str = "Chains",
    segments: int = 0,
    most_retuning: int = 0,
) -> Chains[ChainState]:
    """Run a chain from each of `states`, with more sweeps between draws for as long as the traces call for.

    Chains that have mixed branch into that many `segments`, and are checked again. A run that has not mixed
    becomes the burn-in of the next, with up to `most_retuning` sweeps more. The number of draws stays.
    """

    def run(plan: Schedule, starts: Sequence[ChainState]) -> list[Segment[ChainState]]:
        return map_seeded(
            partial(advance, plan), starts, seeds, n_jobs=n_jobs, progress=progress, label=label
        )

    def needed(chains: Chains[ChainState]) -> int:
        return spacing_needed(np.array([segment.trace for segment in chains.segments]), chains.spacing)

    while True:
        chains, is_last = (
            Chains(run(schedule, states), len(states), schedule.spacing),
            schedule.spacing >= most_spacing,
        )
        spacing = needed(chains)
        if segments > chains.count and (spacing <= chains.spacing or is_last):
            chains = chains.branched(partial(run, schedule._replace(burn_in=0)), segments)
            spacing = needed(chains)
        if spacing <= chains.spacing or is_last:
            return replace(chains, is_mixed=spacing <= chains.spacing)
        states, schedule = (
            chains.ends,
            Schedule(min(2 * spacing, most_retuning), min(spacing, most_spacing), schedule.draws),
        )


@dataclass(frozen=True)
class GibbsSample:
    """Draws of shape (chains, draws, parameters), `thinning` steps apart."""

    draws: np.ndarray
    mixing: Mixing
    thinning: int


def require_draws(draws: int, chains: int) -> None:
    """Check the options ``draws`` and ``chains``."""
    for name, value, least in (("draws", draws, 10), ("chains", chains, 1)):
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if draws * chains > MOST_DRAWS:
        raise SizeLimitError(
            f"{chains:,} chains of {draws:,} draws pass the limit of {MOST_DRAWS:,} in all. A few thousand "
            "are enough, since slow chains are thinned."
        )


def run_chains(
    step: Step,
    start: Callable[[np.random.Generator], np.ndarray],
    seeds: np.random.SeedSequence,
    *,
    draws: int,
    chains: int,
    n_jobs: int | None,
    progress: bool | None,
) -> GibbsSample:
    """Sample a posterior by `step`, which maps one draw to the next, from each chain's dispersed `start`."""
    require_draws(draws, chains)
    run = run_until_mixed(
        partial(_advance, step),
        [start(np.random.default_rng(child)) for child in seeds.spawn(chains)],
        Schedule(_WARM_UP, 1, draws),
        spacing_for_posterior,
        seeds,
        most_spacing=MOST_THINNING,
        n_jobs=n_jobs,
        progress=progress,
    )
    return GibbsSample(run.traces, diagnose(run.traces), run.spacing)


def _advance(
    step: Step, schedule: Schedule, state: np.ndarray, rng: np.random.Generator
) -> Segment[np.ndarray]:
    kept = np.empty((schedule.draws, len(state)))
    for draw in task_steps(schedule.draws):
        for _ in range(schedule.spacing + schedule.burn_in * (draw == 0)):
            state = step(state, rng)
        kept[draw] = state
    return Segment(state, kept)
