"""From a plan to a chosen chain, and a state from which to sample it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from smmissing.distributions.location import Location
from smmissing.joint.build import Builder
from smmissing.joint.choice.comparison import Standings
from smmissing.joint.choice.enrichment import Fitted
from smmissing.joint.choice.revise import revise
from smmissing.joint.plan import Plan
from smmissing.joint.sampling.parameters import Tuning
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sampling.stretch import leverage_share, stretches
from smmissing.joint.sequential import SequentialModel

# A misfit too small to show in this many rows is too small to matter, so larger data are sampled.
_ROWS_FOR_CHOICE, _OBSERVED_FOR_CHOICE = 6000, 3000
_REVISIONS = 4


@dataclass(frozen=True, eq=False)
class Choice:
    """A chosen chain, and a state near its posterior.

    Attributes
    ----------
    share : float
        The largest imputed share of a variable.
    ties : dict
        By position, the standings of a factor whose law the data may have left in doubt.
    """

    chain: SequentialModel
    state: State
    share: float
    ties: dict[int, Standings]


def _imputed_share(sampler: Sampler) -> float:
    """Return the largest share of a sampled variable that is imputed, which sets the pace of mixing.

    A number is judged by its leverage too, since a few imputed extremes can hold most of its information.
    """
    chain, shares = sampler.chain, [0.0]
    for position, factor in enumerate(chain.factors):
        if factor.limits is not None:
            # A bracket holds much of the information of an exact value.
            shares.append((len(factor.missing_rows) - factor.limits.restricted.sum() / 2) / chain.nobs)
        elif chain.children[position] and len(rows := factor.missing_rows):
            counted = np.ones(chain.nobs, dtype=bool) if factor.per_cluster else chain.counted(position)
            shares.append(counted[rows].sum() / chain.nobs)
            last = sampler.blocks[chain.children[position][-1]]
            shares.append(leverage_share(last, factor.target, rows) if factor.law.support is None else 0.0)
    return float(min(max(shares), 0.99))


def warm_up(plan: Plan, rng: np.random.Generator) -> Choice:
    """Choose what `plan` leaves open."""
    builder = Builder(plan)
    chain = builder.chain()
    rows = _sample_rows(chain, rng)
    contested: set[int] = set()
    ties: dict[int, Standings] = {}
    with np.errstate(all="ignore"):
        filled = chain.fill(builder.placeholders, rows)
        sample = chain if len(rows) == chain.nobs else chain.take(rows)
        cells = {f.target: filled[f.target][f.missing_rows] for f in sample.factors if f.target in filled}
        params = [factor.regression.initial for factor in chain.factors]
        sampler = _start(sample, State(params, [Tuning() for _ in params], cells), rng)
        for _ in range(_REVISIONS):
            share = _adapt(sampler, rng)
            revised = revise(builder, chain, sampler, rows, contested, ties, rng)
            if not revised:
                break
            chain, state = _revised(chain, sampler.state(), revised)
            sampler = settled(Sampler(chain if len(rows) == chain.nobs else chain.take(rows), state), rng)
        else:
            share = _adapt(sampler, rng)
        state = sampler.state()
    if len(rows) < chain.nobs:
        state = replace(state, cells=builder.placeholders, effects={}, is_settled=False)
    # A leader that later tests enriched has left its rivals behind.
    ties = {k: tie for k, tie in ties.items() if tie.leader.factor is chain.factors[k] and state.is_settled}
    return Choice(chain, state, share, ties)


def _sample_rows(chain: SequentialModel, rng: np.random.Generator) -> np.ndarray:
    least_observed = min(len(factor.examples) for factor in chain.factors) / chain.nobs
    widest = max(len(factor.regression.initial) for factor in chain.factors)
    size = int(max(_ROWS_FOR_CHOICE, max(_OBSERVED_FOR_CHOICE, 20 * widest) / least_observed))
    if size >= chain.nobs:
        return np.arange(chain.nobs)
    if chain.groups is None:
        return np.sort(rng.choice(chain.nobs, size, replace=False))
    clusters = len(chain.first_of_cluster)
    chosen = rng.permutation(clusters)[: max(clusters * size // chain.nobs, 300)]
    return np.flatnonzero(np.isin(chain.groups, chosen))


def _start(chain: SequentialModel, state: State, rng: np.random.Generator) -> Sampler:
    """Fit each factor to the rows that it has whole, which is far nearer than a fit to placeholders."""
    sampler = Sampler(chain, state)
    missing = {factor.target: np.isnan(factor.observed) for factor in chain.factors}
    for block in sampler.blocks:
        names = (block.factor.target, *block.factor.parents)
        whole = ~np.any([missing[name] for name in names if name in missing], axis=0) * block.cases.weights
        block.settle(block.cases._replace(weights=whole) if whole.sum() > 2 * len(block.params) + 5 else None)
    return settled(sampler, rng)


def settled(sampler: Sampler, rng: np.random.Generator) -> Sampler:
    """Move the missing values to suit the parameters, and then the parameters to suit them."""
    calm, density = 0, sum(block.log_density for block in sampler.blocks)
    imputed = np.concatenate([np.zeros(0, dtype=np.intp), *(u.rows for u in sampler.updaters.values())])
    for _ in range(120):
        sampler.update_cells(rng, adapt=True)
        before, density = density, np.asarray(sum(block.log_density for block in sampler.blocks))
        # A gain that chance cannot explain shows a row still climbing towards where it belongs.
        calm = 0 if np.nanmax(density - before) > 14 else calm + 1
        is_wild = density[imputed] < np.nanmean(density) - 15 - 3 * np.nanstd(density)
        if calm >= (25 if is_wild.any() else 2):
            break
    sampler.settle(rng)
    return sampler


def _revised(
    chain: SequentialModel, state: State, revised: dict[int, Fitted]
) -> tuple[SequentialModel, State]:
    """Put in the `revised` factors, and move any imputed value that a new law rules out."""
    state = deepcopy(state)
    for position, fitted in revised.items():
        factor, law = fitted.factor, fitted.factor.law
        chain = chain.with_factor(position, factor)
        state.params[position], state.tunings[position] = fitted.params, Tuning()
        if factor.target in state.cells and isinstance(law, Location):
            cells = state.cells[factor.target]
            state.cells[factor.target] = np.where(
                (cells > law.scale.lower) & (cells < law.scale.upper),
                cells,
                np.clip(cells, factor.examples.min(), factor.examples.max()),
            )
        if factor.target in state.cells and law.is_count:
            state.cells[factor.target] = np.maximum(state.cells[factor.target], factor.examples.min())
        if position in state.effects and not isinstance(law, Location):
            del state.effects[position]
    return chain, state


def _adapt(sampler: Sampler, rng: np.random.Generator) -> float:
    """Sweep for as long as the imputed share calls for, and return that share."""
    share, done = _imputed_share(sampler), 0
    while (share or sampler.chain.groups is not None) and done < (needed := int(min(4 / (1 - share), 100))):
        moves = stretches(sampler)
        for _ in range(needed - done):
            sampler.sweep(rng, adapt=True, also=moves)
        share, done = _imputed_share(sampler), needed
    return share
