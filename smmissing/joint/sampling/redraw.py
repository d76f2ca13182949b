"""Drawing values again in some rows, under the parameters of their imputations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from smmissing.joint.sampling.impute import Draw, draw_leaves
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sequential import Factor, SequentialModel


class Redrawn(NamedTuple):
    """Completed targets on the rows, and the mean of each redrawn cell of a discrete outcome."""

    values: dict[str, np.ndarray]
    means: dict[str, np.ndarray]


class Redrawer:
    """A Markov chain on some cells, with fixed parameters. Use it under ``np.errstate(all="ignore")``.

    The rows of several imputations are stacked, since a step on few rows costs as much as one on many. Each
    row then keeps its own imputation's linear predictors, but the slopes and shapes are their averages.

    Parameters
    ----------
    model : SequentialModel
    parts : sequence of tuple
        Imputations, each with its rows, which may repeat.
    hidden : mapping
        For each target, which of the stacked rows to redraw it in.

    Attributes
    ----------
    rows : ndarray
        The stacked rows.
    start : dict
        The imputations' own values on them.
    """

    def __init__(
        self,
        model: SequentialModel,
        parts: Sequence[tuple[Draw, np.ndarray]],
        hidden: Mapping[str, np.ndarray],
    ) -> None:
        self._model, self._parts, self._draw = model, parts, _averaged([draw for draw, _ in parts])
        self.rows = np.concatenate([rows for _, rows in parts])
        self._filled = [model.fill(draw.state.cells, rows) for draw, rows in parts]
        self.start = {name: np.concatenate([each[name] for each in self._filled]) for name in self._filled[0]}
        factors, cells = [], {}
        for position, factor in enumerate(model.take(self.rows).factors):
            name, observed = factor.target, factor.observed
            if name in self.start:
                is_hidden = hidden.get(name, np.zeros(len(self.rows), dtype=bool))
                cells[name], observed = (
                    self.start[name][is_hidden],
                    np.where(is_hidden, np.nan, self.start[name]),
                )
                if not model.is_sampled(position):
                    # An imputed outcome need not be possible under its factor.
                    cells[name][:] = model.factors[position].examples[0]
            factors.append(
                self._with_effects(position, replace(factor, observed=observed, per_cluster=False))
            )
        # These values are where they belong already, so only those that seldom take fresh ones need to walk.
        state = self._draw.state
        tunings = [replace(tuning, walks_always=tuning.rounds > 1) for tuning in state.tunings]
        self._sampler = Sampler(SequentialModel(tuple(factors)), State(state.params, tunings, cells))
        if len(parts) > 1:
            self._restore_predictors()

    def _with_effects(self, position: int, factor: Factor) -> Factor:
        """Hold a factor's random effects fixed, as an offset and slopes on the rows."""
        if position not in self._parts[0][0].state.effects:
            return factor
        pairs = zip(self._parts, self._filled, strict=True)
        offsets = [
            np.asarray(draw.state.offsets(self._model, position, rows, own)) for (draw, rows), own in pairs
        ]
        slopes = [draw.state.row_slopes(self._model, position, rows) for draw, rows in self._parts]
        stacked = {column: np.concatenate([each[column] for each in slopes]) for column in slopes[0]}
        return replace(factor, offset=np.concatenate(offsets, axis=-1), row_slopes=stacked)

    def _restore_predictors(self) -> None:
        bounds = np.cumsum([0, *(len(rows) for _, rows in self._parts)])
        for position, block in enumerate(self._sampler.blocks):
            average = block.regression.unpack(block.params)[0]
            for (draw, _), first, last in zip(self._parts, bounds, bounds[1:], strict=False):
                own = block.regression.unpack(draw.state.params[position])[0]
                block.eta[:, first:last] += (own - average) @ block.cases.columns[:, first:last]
            block.log_density = block.law.log_density(block.cases.y, block.eta, block.shape)

    def forget(self, rng: np.random.Generator) -> None:
        """Go on until one more step takes all but a few of the hidden values from their start."""
        updaters = self._sampler.updaters
        stays = {k: np.clip(1 - self._sampler.blocks[k].tuning.freshness, 0.1, 0.7) for k in updaters}
        steps = {k: int(np.log(0.05) / np.log(share)) for k, share in stays.items()}
        for step in range(max(steps.values(), default=0)):
            self._sampler.update_cells(rng, only=[k for k in updaters if steps[k] > step])

    def step(self, rng: np.random.Generator) -> Redrawn:
        self._sampler.update_cells(rng)
        leaves, means = draw_leaves(self._sampler, self._draw, rng)
        return Redrawn(self._sampler.model.fill(self._sampler.cells() | leaves), means)


def _averaged(draws: Sequence[Draw]) -> Draw:
    """Return the first imputation with the mean parameters of all."""
    first = draws[0]
    if len(draws) == 1:
        return first
    params = [np.mean(each, axis=0) for each in zip(*(draw.state.params for draw in draws), strict=True)]
    outcome_models = dict(first.outcome_models)
    for name, model in outcome_models.items():
        if model is not None:
            models = [each for draw in draws if (each := draw.outcome_models[name]) is not None]
            outcome_models[name] = replace(
                model,
                params=np.mean([each.params for each in models], axis=0),
                errors=np.mean([each.errors for each in models], axis=0),
            )
    return replace(first, state=replace(first.state, params=params), outcome_models=outcome_models)
