"""From a plan to a chosen chain, and a state from which to sample it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.joint.build import Builder
from smmissing.joint.chain import Chain
from smmissing.joint.choose import Fitted
from smmissing.joint.laws.location import Location
from smmissing.joint.parameters import Tuning
from smmissing.joint.plan import Plan
from smmissing.joint.revise import revise
from smmissing.joint.sampler import Sampler, State

# A misfit too small to show in this many rows is too small to matter, so larger data are sampled.
_ROWS_FOR_CHOICE, _OBSERVED_FOR_CHOICE = 6000, 3000
_REVISIONS = 4


def missing_share(chain: Chain) -> float:
    """Return the largest missing share of a variable that is sampled, which sets the pace of mixing."""
    shares = [
        (len(f.missing_rows) if f.per_cluster else chain.counted(k)[f.missing_rows].sum()) / chain.nobs
        for k, f in enumerate(chain.factors)
        if chain.children[k]
    ]
    return max(shares, default=0.0)


def warm_up(plan: Plan, rng: np.random.Generator) -> tuple[Chain, State]:
    """Choose what `plan` leaves open. Return the chain, with a state near its posterior."""
    builder = Builder(plan)
    chain = builder.chain()
    rows = _sample_rows(chain, rng)
    sweeps = (
        int(min(4 / (1 - missing_share(chain)), 100))
        if missing_share(chain) or plan.groups is not None
        else 0
    )
    contested: set[int] = set()
    with np.errstate(all="ignore"):
        filled = chain.fill(builder.placeholders, rows)
        sample = chain if len(rows) == chain.nobs else chain.take(rows)
        cells = {f.target: filled[f.target][f.missing_rows] for f in sample.factors if f.target in filled}
        params = [factor.regression.initial for factor in chain.factors]
        sampler = _start(sample, State(params, [Tuning() for _ in params], cells), rng)
        for _ in range(_REVISIONS):
            _adapt(sampler, sweeps, rng)
            revised = revise(builder, chain, sampler, rows, contested, rng)
            if not revised:
                break
            state = sampler.state()
            for position, fitted in revised.items():
                chain = chain.with_factor(position, fitted.factor)
                state.params[position], state.tunings[position] = fitted.params, Tuning()
            sampler = _resume(chain if len(rows) == chain.nobs else chain.take(rows), state, revised, rng)
        else:
            _adapt(sampler, sweeps, rng)
        state = sampler.state()
    if len(rows) < chain.nobs:
        state = replace(state, cells=builder.placeholders, effects={}, is_settled=False)
    return chain, state


def _sample_rows(chain: Chain, rng: np.random.Generator) -> np.ndarray:
    least_observed = 1 - max(len(factor.missing_rows) for factor in chain.factors) / chain.nobs
    widest = max(len(factor.regression.initial) for factor in chain.factors)
    size = int(max(_ROWS_FOR_CHOICE, max(_OBSERVED_FOR_CHOICE, 20 * widest) / least_observed))
    if size >= chain.nobs:
        return np.arange(chain.nobs)
    if chain.groups is None:
        return np.sort(rng.choice(chain.nobs, size, replace=False))
    clusters = len(chain.first_of_cluster)
    chosen = rng.permutation(clusters)[: max(clusters * size // chain.nobs, 300)]
    return np.flatnonzero(np.isin(chain.groups, chosen))


def _start(chain: Chain, state: State, rng: np.random.Generator) -> Sampler:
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
    for _ in range(40):
        sampler.update_cells(rng, adapt=True)
        before, density = density, np.asarray(sum(block.log_density for block in sampler.blocks))
        # A gain that chance cannot explain shows a row still climbing towards where it belongs.
        calm = 0 if np.nanmax(density - before) > 14 else calm + 1
        if calm >= (8 if np.nanmin(density) < np.nanmean(density) - 20 - 3 * np.nanstd(density) else 2):
            break
    sampler.settle(rng)
    return sampler


def _resume(chain: Chain, state: State, revised: dict[int, Fitted], rng: np.random.Generator) -> Sampler:
    """Redraw the variables whose law changed, since their old values may be impossible under it."""
    for position in revised:
        factor, law = chain.factors[position], chain.factors[position].law
        if factor.target in state.cells and isinstance(law, Location):
            cells = state.cells[factor.target]
            state.cells[factor.target] = np.where(
                (cells > law.scale.lower) & (cells < law.scale.upper),
                cells,
                np.clip(cells, np.nanmin(factor.observed), np.nanmax(factor.observed)),
            )
        if factor.target in state.cells and law.is_count:
            state.cells[factor.target] = np.maximum(state.cells[factor.target], np.nanmin(factor.observed))
        if position in state.effects and not isinstance(law, Location):
            del state.effects[position]
    return settled(Sampler(chain, state), rng)


def _adapt(sampler: Sampler, sweeps: int, rng: np.random.Generator) -> None:
    for _ in range(sweeps):
        sampler.sweep(rng, adapt=True)
