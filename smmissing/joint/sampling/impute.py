"""Running the sampler until its imputations are independent enough, and there are enough of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from smmissing.data.expression import Values
from smmissing.errors import ConvergenceWarning, SizeLimitError, warn
from smmissing.joint.choice.warmup import settled, warm_up
from smmissing.joint.plan import Plan
from smmissing.joint.sampling.outcomes import draw_outcome
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sampling.stretch import stretches
from smmissing.joint.sequential import SequentialModel
from smmissing.parallel import map_seeded

CHAINS = 4
FEWEST_IMPUTATIONS, MOST_AUTOMATIC, MOST_IMPUTATIONS = 20, 200, 10_000
#: The default m makes each standard error's Monte Carlo error about this share of it, or less.
MONTE_CARLO_TARGET = 0.05
# A run that starts too low may stop merely because its first imputations happen to agree.
_MOST_AT_FIRST = 48
_MOST_SPACING = 150
_TOLERABLE_CORRELATION = 0.2
#: Takes completed values, and its own previous answer (or None) as a warm start.
Analyse = Callable[[Values, Any], Any]


@dataclass(frozen=True, eq=False)
class Draw:
    """One imputation.

    Attributes
    ----------
    state : State
        The parameters that it was drawn under, and in ``state.cells`` the imputed values.
    means : dict
        For a discrete outcome, the mean of each imputed cell.
    analysis : object
        What the analysis returned for it.
    """

    state: State
    means: dict[str, np.ndarray]
    analysis: Any


@dataclass(frozen=True, eq=False)
class Run:
    """Imputations, with the chains that made them in turn.

    Attributes
    ----------
    chains : list of SequentialModel
        The first has the best law for every variable. Later ones may have runners-up.
    traces : ndarray of shape (chains, sweeps, len(trace_names))
        Of the chains with the best laws, since a difference between laws is no fault of mixing.
    spacing : int
        Sweeps from one imputation to the next.
    """

    chains: list[SequentialModel]
    draws: list[Draw]
    traces: np.ndarray
    trace_names: list[str]
    spacing: int
    notes: list[str] = field(default_factory=list)

    def chain_of(self, number: int) -> SequentialModel:
        """Return the chain that made an imputation."""
        return self.chains[number % len(self.chains)]


def draw_imputations(
    plan: Plan,
    seeds: np.random.SeedSequence,
    *,
    m: int | None,
    analyse: Analyse | None = None,
    needed: Callable[[list[Any]], int] | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Run:
    """Choose the plan's models and draw `m` imputations, from several chains.

    `analyse` runs in the workers on each set of completed values. Without `m`, `needed` is asked how many
    imputations the analyses so far call for.
    """
    if m is not None and m > MOST_IMPUTATIONS:
        raise SizeLimitError(
            f"m is {m:,}; the limit is {MOST_IMPUTATIONS:,}. A few hundred are always enough."
        )
    rng = np.random.default_rng(seeds.spawn(1)[0])
    choice = warm_up(plan, rng)
    starts, chain, share, notes = choice.hedged(CHAINS, rng), choice.chain, choice.share, []
    chains = [own for own, _ in starts]
    spacing = int(min(max(np.ceil(1.4 / (1 - share)), 3 * (plan.groups is not None)), 30))
    target, first_spacing = m or min(imputations_for(share), _MOST_AT_FIRST), spacing
    draws: list[Draw] = []
    traces: list[list[np.ndarray]] = []
    # One extreme row can rule an sd. If that row matters, it shows in the coefficients.
    is_checked = np.array([not name.startswith("sd of imputed") for name in _trace_names(chain)])
    while len(draws) < target:
        # The check of mixing needs a few imputations' worth of sweeps, however few are wanted.
        count = -(-max(target - len(draws), 0 if draws else FEWEST_IMPUTATIONS) // CHAINS)
        burn_in = 0 if draws else (2 if choice.state.is_settled else 3) * spacing
        work = partial(advance, burn_in, spacing, count, analyse)
        outputs = map_seeded(work, starts, seeds, n_jobs=n_jobs, progress=progress, label="imputing")
        starts = [(own, output[0]) for own, output in zip(chains, outputs, strict=True)]
        draws += [draw for batch in zip(*(output[1] for output in outputs), strict=True) for draw in batch]
        traces.append([output[2] for output in outputs])
        wanted = spacing_needed(_comparable(traces, chains)[..., is_checked], spacing)
        if wanted > spacing and spacing < _MOST_SPACING:
            spacing, draws, traces = min(wanted, _MOST_SPACING), [], []
        elif m is None and needed is not None:
            target = min(needed([draw.analysis for draw in draws]), MOST_AUTOMATIC)
    if spacing > first_spacing:
        notes.append(
            f"The sampler mixed slowly, so imputations were spaced {spacing} sweeps apart, not "
            f"{first_spacing}."
        )
    if wanted > spacing:
        notes.append(
            f"The sampler had not mixed with {spacing} sweeps between imputations. The data say very little "
            "about some missing values, and the standard errors may be too small. Use simpler models."
        )
        warn(notes[-1], ConvergenceWarning)
    return Run(chains, draws[:m], _traces_of(chain, traces, chains), _trace_names(chain), spacing, notes)


def imputations_for(share: float) -> int:
    """A standard error's Monte Carlo error is about the missing `share` over sqrt(2 (m - 1))."""
    return max(FEWEST_IMPUTATIONS, int(np.ceil(1 + (share / MONTE_CARLO_TARGET) ** 2 / 2)))


def _traces_of(
    chain: SequentialModel, batches: list[list[np.ndarray]], chains: list[SequentialModel]
) -> np.ndarray:
    """Return the whole traces of those `chains` that have the laws of `chain`."""
    return np.array(
        [np.concatenate([batch[k] for batch in batches]) for k, own in enumerate(chains) if own is chain]
    )


def _comparable(batches: list[list[np.ndarray]], chains: list[SequentialModel]) -> np.ndarray:
    """Return the traces of the chains that share their laws with another, moved to the leader's level.

    Other laws have other means, which is no fault of mixing. A lone chain has nothing to be compared with.
    """
    alike = [
        _traces_of(chain, batches, chains)
        for chain in dict.fromkeys(chains)
        if chains.count(chain) > 1 and _trace_names(chain) == _trace_names(chains[0])
    ]
    return np.concatenate([own - own.mean(axis=(0, 1)) for own in alike]) + alike[0].mean(axis=(0, 1))


def advance(
    burn_in: int,
    spacing: int,
    count: int,
    analyse: Analyse | None,
    start: tuple[SequentialModel, State],
    rng: np.random.Generator,
) -> tuple[State, list[Draw], np.ndarray]:
    """Run one chain for `count` more imputations."""
    draws: list[Draw] = []
    (chain, state), trace = start, []
    with np.errstate(all="ignore"):
        sampler = Sampler(chain, state)
        if not state.is_settled:
            settled(sampler, rng)
        moves = stretches(sampler)
        for _ in range(burn_in):
            sampler.sweep(rng, adapt=True, also=moves)
        for _ in range(count):
            for _ in range(spacing):
                sampler.sweep(rng, also=moves)
                trace.append(_monitor(sampler))
            draws.append(_complete(sampler, analyse, draws[-1].analysis if draws else None, rng))
    return sampler.state(), draws, np.array(trace)


def _complete(sampler: Sampler, analyse: Analyse | None, previous: Any, rng: np.random.Generator) -> Draw:
    state, means = sampler.state(), {}
    for position, factor in enumerate(sampler.chain.factors):
        if sampler.chain.children[position] or not len(factor.missing_rows):
            continue
        if factor.family is None or factor.per_cluster:
            state.cells[factor.target] = sampler.draw_leaf(position, rng)
        else:
            state.cells[factor.target], mean = draw_outcome(sampler.blocks[position], rng)
            if factor.family.discrete:
                means[factor.target] = mean
    if sampler.chain.finish is not None:
        means = sampler.chain.finish(sampler.chain, state, rng)
    state.tunings = []
    return Draw(state, means, analyse(sampler.chain.fill(state.cells), previous) if analyse else None)


def _trace_names(chain: SequentialModel) -> list[str]:
    names = []
    for factor, children in zip(chain.factors, chain.children, strict=True):
        if not children:
            names += [f"{factor.target} ~ {name}" for name in factor.columns.names[: factor.width]]
        elif len(factor.missing_rows):
            names += [f"mean of imputed {factor.target}", f"sd of imputed {factor.target}"]
    return names


def _monitor(sampler: Sampler) -> np.ndarray:
    """Return the standardised coefficients of the last factors, and the imputed values' means and sds."""
    parts = []
    for block, children in zip(sampler.blocks, sampler.chain.children, strict=True):
        if not children:
            parts.append(block.regression.unpack(block.params)[0][0])
        elif len(block.factor.missing_rows):
            cells = block.cases.y[block.factor.missing_rows]
            mean = cells.sum() / len(cells)
            cells -= mean
            parts.append(np.array([mean, np.sqrt(cells @ cells / len(cells))]))
    return np.concatenate(parts)


def spacing_needed(traces: np.ndarray, spacing: int) -> int:
    """Return `spacing` if every trace has forgotten itself after that many sweeps, and else a longer one.

    Deviations are from the mean of all chains, so chains that disagree or drift count as correlated.
    """
    deviations = traces - traces.mean(axis=(0, 1))
    # A value that is rarely imputed otherwise says nothing of mixing.
    moves = (np.diff(traces, axis=1) != 0).mean(axis=(0, 1)) > 0.2
    deviations = deviations[
        ..., moves & (np.abs(deviations).max(axis=(0, 1)) > 1e-9 * np.abs(traces).max(axis=(0, 1)))
    ]
    if not deviations.size:
        return spacing
    late, early = deviations[:, spacing:], deviations[:, :-spacing]
    correlation = float((2 * (late * early).sum(axis=(0, 1)) / (late**2 + early**2).sum(axis=(0, 1))).max())
    # The largest of many noisy correlations is well above the truth.
    noise = np.sqrt((2 * np.log(deviations.shape[2]) + 2) * (1 + spacing / 4) / late[..., 0].size)
    if np.arctanh(min(correlation, 0.999)) - noise <= 1.5 * _TOLERABLE_CORRELATION:
        return spacing
    return int(
        np.ceil(spacing * np.clip(np.log(_TOLERABLE_CORRELATION) / np.log(min(correlation, 0.999)), 1.5, 5))
    )
