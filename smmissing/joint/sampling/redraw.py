"""Drawing values again in some rows, under the parameters of one imputation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from smmissing.joint.sampling.impute import Draw, draw_leaves
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sequential import SequentialModel


class Redrawn(NamedTuple):
    """Completed targets on the rows, and the mean of each redrawn cell of a discrete outcome."""

    values: dict[str, np.ndarray]
    means: dict[str, np.ndarray]


def redraws(
    model: SequentialModel,
    draw: Draw,
    rows: np.ndarray,
    hidden: Mapping[str, np.ndarray],
    rng: np.random.Generator,
) -> Iterator[Redrawn]:
    """Yield `draw` on `rows`, which may repeat, and then the steps of a Markov chain that starts there.

    `hidden` marks, for each target, which of `rows` to redraw it in. Use it under ``np.errstate``.
    """
    filled, taken = model.fill(draw.state.cells, rows), model.take(rows)
    factors, cells = [], {}
    for position, factor in enumerate(taken.factors):
        name, observed = factor.target, factor.observed
        if name in filled:
            is_hidden = hidden.get(name, np.zeros(len(rows), dtype=bool))
            cells[name], observed = filled[name][is_hidden], np.where(is_hidden, np.nan, filled[name])
            if not model.is_sampled(position):
                # An imputed outcome need not be possible under its factor.
                cells[name][:] = np.nanmax(model.factors[position].observed)
        offset, slopes = (
            draw.state.offsets(model, position, rows),
            draw.state.row_slopes(model, position, rows),
        )
        factors.append(
            replace(factor, observed=observed, offset=offset, row_slopes=slopes, per_cluster=False)
        )
    # These values are where they belong already, so only those that seldom take fresh ones need to walk.
    tunings = [replace(tuning, walks_always=tuning.rounds > 1) for tuning in draw.state.tunings]
    sampler = Sampler(SequentialModel(tuple(factors)), State(draw.state.params, tunings, cells))
    places = {
        name: np.cumsum(np.isnan(model.factors[model.position(name)].observed)) - 1 for name in draw.means
    }
    yield Redrawn(
        filled, {name: draw.means[name][at[rows]][hidden.get(name, [])] for name, at in places.items()}
    )
    while True:
        sampler.update_cells(rng)
        leaves, means = draw_leaves(sampler, draw, rng)
        yield Redrawn(sampler.model.fill(sampler.cells() | leaves), means)
