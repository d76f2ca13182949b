"""Running Markov chains until they have mixed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from smmissing.errors import SizeLimitError
from smmissing.numerics.mixing import Mixing, diagnose, spacing_for_posterior
from smmissing.parallel import map_seeded

ChainState = TypeVar("ChainState")
Step = Callable[[np.ndarray, np.random.Generator], np.ndarray]
MOST_DRAWS = 10_000_000
MOST_THINNING = 64
_WARM_UP = 200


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
    """The last segment of each chain, the sweeps between its draws, and whether that was enough."""

    segments: list[Segment[ChainState]]
    spacing: int
    is_mixed: bool

    @property
    def traces(self) -> np.ndarray:
        return np.array([segment.trace for segment in self.segments])

    @property
    def kept(self) -> list[ChainState]:
        """The states kept, taken from the chains in turn."""
        return [state for turn in zip(*(each.kept for each in self.segments), strict=True) for state in turn]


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
) -> Chains[ChainState]:
    """Run a chain from each of `states`, with more sweeps between draws for as long as the traces call for.

    A run that has not mixed becomes the burn-in of the next, so the number of draws stays as scheduled.
    """
    while True:
        work = partial(advance, schedule)
        segments = map_seeded(work, states, seeds, n_jobs=n_jobs, progress=progress, label=label)
        needed = spacing_needed(np.array([segment.trace for segment in segments]), schedule.spacing)
        if needed <= schedule.spacing or schedule.spacing >= most_spacing:
            return Chains(segments, schedule.spacing, needed <= schedule.spacing)
        states = [segment.state for segment in segments]
        schedule = Schedule(0, min(needed, most_spacing), schedule.draws)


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
    for draw in range(schedule.draws):
        for _ in range(schedule.spacing + schedule.burn_in * (draw == 0)):
            state = step(state, rng)
        kept[draw] = state
    return Segment(state, kept)
