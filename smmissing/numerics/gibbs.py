"""Run Gibbs chains until they have mixed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import numpy as np

from smmissing.errors import SizeLimitError
from smmissing.numerics.mixing import MIN_ESS, Mixing, diagnose
from smmissing.parallel import map_seeded

Step = Callable[[np.ndarray, np.random.Generator], np.ndarray]
MOST_DRAWS = 10_000_000
_WARM_UP = 200
_MOST_THINNING = 64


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
    """Iterate `step`, which maps one draw to the next, from a dispersed `start` for each chain.

    A run that has not mixed becomes the warm-up of a longer, thinned one, so the number of draws is always
    the one that was asked for.
    """
    require_draws(draws, chains)
    states = [start(np.random.default_rng(child)) for child in seeds.spawn(chains)]
    thinning = 1
    while True:
        advance = partial(_advance, step, draws, thinning, _WARM_UP if thinning == 1 else 0)
        sample = np.array(
            map_seeded(advance, states, seeds, n_jobs=n_jobs, progress=progress, label="Chains")
        )
        mixing = diagnose(sample)
        # Too few draws cannot reach the target however far apart they are.
        if mixing.mixed or thinning >= _MOST_THINNING or chains * draws < 2 * MIN_ESS:
            return GibbsSample(sample, mixing, thinning)
        shortfall = 3 * MIN_ESS / np.nan_to_num(mixing.ess_bulk, nan=1.0).min()
        states, thinning = (
            list(sample[:, -1]),
            int(min(thinning * max(2, np.ceil(shortfall)), _MOST_THINNING)),
        )


def _advance(
    step: Step, draws: int, thinning: int, warm_up: int, state: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    kept = np.empty((draws, len(state)))
    for draw in range(draws):
        for _ in range(thinning + warm_up * (draw == 0)):
            state = step(state, rng)
        kept[draw] = state
    return kept
