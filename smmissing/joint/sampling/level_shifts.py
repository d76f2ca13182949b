"""A joint move for clusters in which a variable is never observed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from smmissing.distributions.base import jumps
from smmissing.distributions.location import Location
from smmissing.joint.sampling.initial_values import InitialValues
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sampling.random_intercepts import RandomIntercepts
from smmissing.joint.sampling.tied_values import Reevaluated, readers_of
from smmissing.joint.sequential import SequentialModel

# With a smaller share of the missing values in such clusters, their slow drift does not show.
_LEAST_SHARE = 0.03


class LevelShift:
    """Moves all of a cluster's values of one series together, while the intercepts take up the change.

    Single values and their intercept pin each other, so by themselves they would only creep.
    """

    def __init__(
        self,
        names: Sequence[str],
        rows: np.ndarray,
        model: SequentialModel,
        blocks: Sequence[GibbsBlock],
        intercepts: Mapping[int, RandomIntercepts],
        values: Mapping[str, np.ndarray],
        initial: Sequence[InitialValues],
    ) -> None:
        self._initial = [each for each in initial if each.name in names]
        self._names, self._rows, self._values = names, rows, values
        self._own = blocks[model.position(names[0])]
        self._clusters, self._owners = np.unique(model.level_sets[0][rows], return_inverse=True)
        self._readers = [(blocks[k], model.counted(k), intercepts.get(k)) for k in readers_of(model, names)]
        self._counts = [model.counted(model.position(name))[rows] for name in names]

    def __call__(self, rng: np.random.Generator) -> None:
        self._try(True, rng)
        # A persistent series is held together by its lags, and hardly by its intercept.
        if len(self._names) > 1:
            self._try(False, rng)

    def _try(self, is_absorbed: bool, rng: np.random.Generator) -> None:
        law, possible, rows, owners = self._own.law, self._own.factor.possible, self._rows, self._owners
        assert isinstance(law, Location)
        values = {name: column[rows] for name, column in self._values.items()}
        steps, gain = jumps(len(self._clusters), 0.5, rng)[owners], np.zeros(len(self._clusters))
        for name, counts in zip(self._names, self._counts, strict=True):
            scaled, log_jacobian = law.scale.forward(values[name])
            moved = possible.snap(law.scale.backward(scaled + steps))
            hastings = counts * (log_jacobian - law.scale.forward(moved)[1])
            gain += np.bincount(owners, np.where(possible.contains(moved), hastings, -np.inf))
            values[name] = np.where(possible.contains(moved), moved, values[name])
        changes, shifts = [], []
        for block, counted, intercepts in self._readers:
            change = Reevaluated(block, counted, rows, values)
            if intercepts is not None and is_absorbed:
                drift = (change.eta - block.eta[:, rows])[: len(intercepts.effects.sd)]
                if isinstance(block.law, Location):
                    drift -= (
                        block.law.scale.forward(change.y)[0] - block.law.scale.forward(block.cases.y[rows])[0]
                    )
                sizes = np.maximum(np.bincount(owners, counted[rows]), 1)
                shift = np.array([np.bincount(owners, own * counted[rows]) / sizes for own in drift])
                change.eta[: len(shift)] -= shift[:, owners]
                shifts.append((intercepts.effects, shift))
            gain += np.bincount(owners, change.gain())
            changes.append(change)
        absorbing = [
            intercepts for _, _, intercepts in self._readers if intercepts is not None and is_absorbed
        ]
        gain += sum(intercepts.prior_gain(self._clusters, shifts) for intercepts in absorbing)
        gain += sum(each.gain(rows, owners, values[each.name], shifts) for each in self._initial)
        accept = gain > -rng.standard_exponential(len(gain))
        taken = accept[owners]
        for name in self._names:
            self._values[name][rows[taken]] = values[name][taken]
        for change in changes:
            change.adopt(taken)
        for each in self._initial:
            each.refresh()
        for intercepts, (effects, shift) in zip(absorbing, shifts, strict=True):
            assert intercepts.block.cases.offset is not None
            effects.values[:, self._clusters[accept]] -= shift[:, accept]
            intercepts.block.cases.offset[:, rows[taken]] -= shift[:, owners[taken]]


def level_shifts(
    model: SequentialModel,
    blocks: Sequence[GibbsBlock],
    intercepts: Mapping[int, RandomIntercepts],
    values: Mapping[str, np.ndarray],
    initial: Sequence[InitialValues],
) -> list[LevelShift]:
    """Return a move for each sampled continuous series that whole clusters lack."""
    if model.groups is None:
        return []
    series: list[tuple[str, ...]] = [
        (model.factors[k].target,) for k in intercepts if model.children[k] and k not in model.tied
    ]
    series += [
        tie.names for tie in model.ties if (model.groups[tie.leaders % model.nobs] == model.groups).all()
    ]
    moves = []
    for names in series:
        factors = [model.factors[model.position(name)] for name in names]
        lacks = np.isnan([factor.observed for factor in factors]).all(axis=0)
        rows = np.flatnonzero(np.bincount(model.groups, ~lacks)[model.groups] == 0)
        is_plain = type(factors[0].law) is Location and factors[0].limits is None
        has_slopes = any(model.factors[k].varying_columns for k in readers_of(model, names))
        if is_plain and not has_slopes and len(rows) > _LEAST_SHARE * len(factors[0].missing_rows):
            moves.append(LevelShift(names, rows, model, blocks, intercepts, values, initial))
    return moves
