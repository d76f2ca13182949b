"""Keeping imputed covariates near the observed ones, unless the data call for more."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.joint.plan import Plan
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sequential import SequentialModel

_STEPS = 8
_MARGIN = 0.5  # in ranges of the observed values


def near_observed(plan: Plan, sampler: Sampler, rng: np.random.Generator) -> tuple[SequentialModel, State]:
    """Return the sampler's model and state with closer bounds, on each side that no row insists on passing.

    Far out in a fitted tail nothing has tested the models, yet one value drawn there rules a slope. A row
    that stays beyond the observed values at every step is another matter: its other values put it there.
    """
    model = sampler.model
    path = []
    for _ in range(_STEPS):
        sampler.update_cells(rng)
        path.append(sampler.cells())
    state = sampler.state()
    for position in sampler.updaters:
        node, factor = plan.nodes[position], model.factors[position]
        if node.law != "auto" or factor.limits is not None or position in model.tied:
            continue
        cells, seen = np.array([step[factor.target] for step in path]), factor.examples
        stated = zip(node.bounds, plan.source.variable(node.name).bounds, strict=True)
        is_free = [ends == (None, None) for ends in stated]
        lower, upper = seen.min() - _MARGIN * np.ptp(seen), seen.max() + _MARGIN * np.ptp(seen)
        possible = factor.possible
        if is_free[0] and not (cells < seen.min()).all(axis=0).any():
            possible = replace(possible, lower=max(possible.lower, lower))
        if is_free[1] and not (cells > seen.max()).all(axis=0).any():
            possible = replace(possible, upper=min(possible.upper, upper))
        model = model.with_factor(position, replace(factor, possible=possible))
        state.cells[factor.target] = np.where(
            possible.contains(cells[-1]), cells[-1], cells[-1].clip(seen.min(), seen.max())
        )
    return model, state
