"""From a plan to a chosen chain, and a state from which to sample it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.joint.build import Builder
from smmissing.joint.chain import Chain
from smmissing.joint.choose import Chooser, Fitted, response_weights
from smmissing.joint.laws.location import Location
from smmissing.joint.parameters import Tuning
from smmissing.joint.plan import Plan
from smmissing.joint.sampler import Sampler, State

# A misfit too small to show in this many rows is too small to matter, so larger data are sampled.
_ROWS_FOR_CHOICE, _OBSERVED_FOR_CHOICE = 6000, 3000
_REVISIONS = 4


def missing_share(chain: Chain) -> float:
    """Return the largest missing share of a variable that is sampled, which sets the pace of mixing."""
    shares = [
        len(f.missing_rows) / chain.nobs
        for f, used in zip(chain.factors, chain.children, strict=True)
        if used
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
            revised = _revise(builder, chain, sampler, rows, contested)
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
    calm = 0
    for _ in range(40):
        before = sum(block.log_density for block in sampler.blocks)
        sampler.update_cells(rng, adapt=True)
        # A gain that chance cannot explain shows a row still climbing towards where it belongs.
        calm = 0 if np.nanmax(sum(block.log_density for block in sampler.blocks) - before) > 14 else calm + 1
        if calm == 2:
            break
    sampler.settle(rng)
    return sampler


def _resume(chain: Chain, state: State, revised: dict[int, Fitted], rng: np.random.Generator) -> Sampler:
    """Redraw the variables whose law changed, since their old values may be impossible under it."""
    for position in revised:
        if chain.factors[position].target in state.cells and isinstance(
            chain.factors[position].law, Location
        ):
            factor, law = chain.factors[position], chain.factors[position].law
            assert isinstance(law, Location)
            cells = state.cells[factor.target]
            state.cells[factor.target] = np.where(
                (cells > law.scale.lower) & (cells < law.scale.upper),
                cells,
                np.clip(cells, np.nanmin(factor.observed), np.nanmax(factor.observed)),
            )
        if position in state.effects and not isinstance(chain.factors[position].law, Location):
            del state.effects[position]
    return settled(Sampler(chain, state), rng)


def _adapt(sampler: Sampler, sweeps: int, rng: np.random.Generator) -> None:
    for _ in range(sweeps):
        sampler.sweep(rng, adapt=True)


def _revise(
    builder: Builder, chain: Chain, sampler: Sampler, rows: np.ndarray, contested: set[int]
) -> dict[int, Fitted]:
    """Return a richer factor for each position at which the completed data call for one."""
    revised = {}
    for position, (node, factor) in enumerate(zip(builder.plan.nodes, chain.factors, strict=True)):
        block = sampler.blocks[position]
        if not (node.may_add_terms or node.may_change_law) or not block.cases.weights.any():
            continue
        # Covariates imputed from a wrong law make a right outcome model look wrong, so it waits for them.
        if factor.family is not None and contested.intersection(revised):
            continue
        intercepts = sampler.intercepts.get(position)
        effects = None if intercepts is None else intercepts.effects.values[:, sampler.chain.groups]
        chooser = Chooser(builder, node, rows, sampler.values, block.cases.weights, effects)
        current = chooser.fit(factor, block.params)
        fitted = chooser.with_terms(current)
        may_contest = isinstance(node.law, str) and node.may_change_law and position not in contested
        if (
            may_contest
            and isinstance(factor.law, Location)
            and (fitted is not current or chooser.misfits(current))
        ):
            contested.add(position)
            weights = _standing_in(sampler, position)
            if weights.sum() > 0:
                fitted = Chooser(builder, node, rows, sampler.values, weights, effects).contest(factor)
        else:
            fitted = chooser.enriched(fitted)
        if fitted is not current:
            revised[position] = fitted
    return revised


def _standing_in(sampler: Sampler, position: int) -> np.ndarray:
    """Return weights under which a variable's observed rows stand for all of its rows."""
    block = sampler.blocks[position]
    is_observed, weights = ~np.isnan(block.factor.observed), block.cases.weights
    if is_observed[weights > 0].all():
        return weights
    predictors = [np.ones((1, len(weights))), block.cases.columns[block.factor.columns.has_intercept :]]
    for k in sampler.chain.children[position]:
        y, counted = sampler.blocks[k].cases.y, sampler.chain.counted(k)
        z = np.clip((y - y[counted].mean()) / (y[counted].std() or 1), -3, 3) * counted
        predictors.append(
            np.vstack([z, z * z / 2, z * z * z / 6, ~counted]) if k == len(sampler.blocks) - 1 else z[None]
        )
    return response_weights(is_observed, np.vstack(predictors), weights)
