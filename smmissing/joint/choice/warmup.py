"""From a plan to a chosen chain, and a state from which to sample it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from smmissing.distributions.location import Location
from smmissing.joint.build import Builder
from smmissing.joint.choice.candidates import Chooser
from smmissing.joint.choice.criterion import Fitted
from smmissing.joint.plan import Plan
from smmissing.joint.response_odds import OddsFitter, Response
from smmissing.joint.sampling.group_moves import group_moves, leverage_share
from smmissing.joint.sampling.parameters import Tuning
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sequential import SequentialModel
from smmissing.parallel import with_progress

# A misfit too small to show in this many rows is too small to matter, so larger data are sampled.
_ROWS_FOR_CHOICE, _OBSERVED_FOR_CHOICE = 6000, 3000
_ROWS_PER_CLUSTER = 30
_ROUNDS, _MOST_ADAPTING = 3, 100
_NEGLIGIBLE_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class Choice:
    """A chosen chain, and a state near its posterior.

    Attributes
    ----------
    share : float
        The largest imputed share of a variable.
    """

    model: SequentialModel
    state: State
    share: float


def _imputed_share(sampler: Sampler) -> float:
    """Return the largest share of a sampled variable that is imputed, which sets the pace of mixing.

    A number is judged by its leverage too, since a few imputed extremes can hold most of its information.
    """
    model, shares = sampler.model, [0.0]
    for position, factor in enumerate(model.factors):
        if factor.limits is not None:
            # A bracket holds much of the information of an exact value.
            shares.append((len(factor.missing_rows) - factor.limits.restricted.sum() / 2) / model.nobs)
        elif model.children[position] and len(rows := factor.missing_rows):
            counted = np.ones(model.nobs, dtype=bool) if factor.per_cluster else model.counted(position)
            shares.append(counted[rows].sum() / model.nobs)
            last = sampler.blocks[model.children[position][-1]]
            shares.append(leverage_share(last, factor.target, rows) if factor.law.support is None else 0.0)
    return float(min(max(shares), 0.99))


def warm_up(plan: Plan, rng: np.random.Generator, progress: bool | None = None) -> Choice:
    """Choose what `plan` leaves open."""
    builder = Builder(plan)
    model = builder.model()
    rows = _sample_rows(model, rng)
    with np.errstate(all="ignore"):
        filled = model.fill(builder.placeholders, rows)
        sample = model if len(rows) == model.nobs else model.take(rows)
        cells = {f.target: filled[f.target][f.missing_rows] for f in sample.factors if f.target in filled}
        params = [factor.regression.initial for factor in model.factors]
        sampler = _start(sample, State(params, [Tuning() for _ in params], cells), rng)
        share = _adapt(sampler, rng)
        opened = [k for k, node in enumerate(plan.nodes) if node.may_add_terms or node.may_change_law]
        outcomes = [k for k in opened if plan.nodes[k].is_outcome]
        fitter = OddsFitter(plan.source.variable, _outcomes(plan), rows)
        # Covariates imputed from a wrong model make a right outcome model look wrong, so it waits for them.
        pending = [k for k in opened if k not in outcomes]
        for turn in range(_ROUNDS):
            revised, doubted = {}, []
            judged = pending + outcomes * (turn > 0)
            for k in with_progress(judged, len(judged), "choosing models", progress):
                weights = sampler.blocks[k].cases.weights
                if turn < _ROUNDS - 1:
                    weights, imputed_share = _standing_in(plan, sampler, fitter, k)
                    doubted += [k] * (not turn and imputed_share > 0)
                intercepts = sampler.intercepts.get(k)
                effects = None if intercepts is None else intercepts.on_rows()
                chooser = Chooser(builder, plan.nodes[k], rows, sampler.values, weights, effects)
                if fitted := chooser.revised(model.factors[k], sampler.blocks[k].params):
                    revised[k] = fitted
            # A choice that rested on imputed rows is made again, now that they are better imputed.
            pending = [k for k in doubted if k in revised]
            if revised:
                model, state = _revised(model, sampler.state(), revised)
                sampler = settled(Sampler(model if len(rows) == model.nobs else model.take(rows), state), rng)
                share = _adapt(sampler, rng)
        state = sampler.state()
    if len(rows) < model.nobs:
        state = replace(state, cells=builder.placeholders, effects={}, is_settled=False)
    return Choice(model, state, share)


def _outcomes(plan: Plan) -> list[str]:
    return [*plan.outcomes, *(node.name for node in plan.nodes if node.is_outcome)]


def _standing_in(plan: Plan, sampler: Sampler, fitter: OddsFitter, position: int) -> tuple[np.ndarray, float]:
    """Return the row weights by which to judge a factor, and the share of them that is on imputed rows.

    Imputed values bear out the model that drew them. So the rows that have the target, and for an outcome
    its predictors too, stand for the others. Imputed rows count only where too few like them are observed.
    """
    model, block = sampler.model, sampler.blocks[position]
    factor, weights = block.factor, block.cases.weights
    needed = {factor.target, *factor.parents} if plan.nodes[position].is_outcome else {factor.target}
    imputed = [each for each in model.factors if each.target in needed]
    is_missing = np.isnan(sum((each.observed for each in imputed), np.zeros(model.nobs)))
    # Values that are known by their brackets are not missing at random.
    if not (weights @ is_missing and weights @ ~is_missing) or any(each.limits for each in imputed):
        return weights, 0.0
    children = [model.factors[k].target for k in model.children[position]]
    response = Response(is_missing, weights, dict.fromkeys([*factor.parents, *children, *_outcomes(plan)]))
    odds = fitter.fit([response], sampler.values).on_all_rows(sampler.values)[0]
    # A few huge weights would let a few rows choose the model.
    capped = np.minimum(odds, 3 * max(weights @ is_missing / (weights @ ~is_missing), 1))
    weights = weights * np.where(is_missing, 1 - capped / odds, 1 + capped)
    share = float(weights @ is_missing / weights.sum())
    return (weights, share) if share > _NEGLIGIBLE_SHARE else (weights * ~is_missing, 0.0)


def _sample_rows(model: SequentialModel, rng: np.random.Generator) -> np.ndarray:
    least_observed = min(len(factor.examples) for factor in model.factors) / model.nobs
    widest = max(len(factor.regression.initial) for factor in model.factors)
    size = int(max(_ROWS_FOR_CHOICE, max(_OBSERVED_FOR_CHOICE, 20 * widest) / least_observed))
    if size >= model.nobs:
        return np.arange(model.nobs)
    if model.groups is None:
        return np.sort(rng.choice(model.nobs, size, replace=False))
    clusters = len(model.first_of_cluster)
    chosen = rng.permutation(clusters)[: max(clusters * size // model.nobs, 300)]
    rows = np.flatnonzero(np.isin(model.groups, chosen))
    # Large clusters are sampled too, unless their rows are a series.
    kept = max(size, _ROWS_PER_CLUSTER * len(chosen))
    return rows if model.ties or len(rows) < 2 * kept else np.sort(rng.choice(rows, kept, replace=False))


def _start(model: SequentialModel, state: State, rng: np.random.Generator) -> Sampler:
    """Fit each factor to the rows that it has whole, which is far nearer than a fit to placeholders."""
    sampler = Sampler(model, state)
    missing = {factor.target: np.isnan(factor.observed) for factor in model.factors}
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


def burned_in(sampler: Sampler, rng: np.random.Generator) -> Sampler:
    """Take a chain from placeholders, and parameters fitted to a sample of the rows, to its posterior."""
    # Random effects and the slopes that they are confounded with find their levels in turn.
    for _ in range(1 + bool(sampler.intercepts)):
        _adapt(settled(sampler, rng), rng)
    return sampler


def _revised(
    model: SequentialModel, state: State, revised: dict[int, Fitted]
) -> tuple[SequentialModel, State]:
    """Put in the `revised` factors, and move any imputed value that a new distribution rules out."""
    state = state.copy()
    for position, fitted in revised.items():
        factor, law = fitted.factor, fitted.factor.law
        model = model.with_factor(position, factor)
        state.params[position], state.tunings[position] = fitted.params, Tuning()
        if factor.target in state.cells and isinstance(law, Location):
            cells = state.cells[factor.target]
            state.cells[factor.target] = np.where(
                (cells > law.scale.lower) & (cells < law.scale.upper),
                cells,
                np.clip(cells, factor.examples.min(), factor.examples.max()),
            )
        if position in state.effects and not isinstance(law, Location):
            del state.effects[position]
    return model, state


def _adapt(sampler: Sampler, rng: np.random.Generator) -> float:
    """Sweep for as long as the imputed share calls for, or the fit still improves, and return that share."""
    share, done, height = _imputed_share(sampler), 0, _log_likelihood(sampler)
    if not share and sampler.model.groups is None:
        return share
    # In equilibrium each unknown adds about one to the variance of a change in the log likelihood.
    unknowns = sum(len(each.rows) for each in sampler.updaters.values())
    unknowns += sum(own.effects.values.size for each in sampler.intercepts.values() for own in each.sets)
    noise, is_climbing = np.sqrt(unknowns + sum(len(block.params) for block in sampler.blocks)), False
    while done < _MOST_ADAPTING and (is_climbing or done < int(4 / (1 - share))):
        count = min(int(4 / (1 - share)) - done * (not is_climbing), _MOST_ADAPTING - done)
        moves = group_moves(sampler)
        for _ in range(count):
            sampler.sweep(rng, adapt=True, also=moves)
        before, height = height, _log_likelihood(sampler)
        share, done, is_climbing = _imputed_share(sampler), done + count, height - before > noise
    return share


def _log_likelihood(sampler: Sampler) -> float:
    return float(sum(np.nansum(block.log_density * block.cases.weights) for block in sampler.blocks))
