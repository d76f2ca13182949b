"""Pattern-mixture shifts of stored imputations. One set of random numbers serves every size of shift."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import softmax

from smmissing.joint.sampling.impute import Draw
from smmissing.joint.sampling.sampler import State
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.families import resolve_family
from smmissing.numerics.links import bounded_exp

Scale = Literal["value", "log", "log-odds", "log rate"]


@dataclass(frozen=True, eq=False)
class Shift:
    """A change to one target's imputed values.

    Attributes
    ----------
    amount : ndarray
        One for each row that lacks the target.
    level : float
        The value whose log-odds against all the others move.
    """

    target: str
    scale: Scale
    amount: np.ndarray
    level: float = 1.0


def shift_cells(
    model: SequentialModel, draw: Draw, shift: Shift, cells: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `cells`, the target's values in `draw`, as they would be under `shift`.

    A discrete value changes only if the new distribution needs it to, so the result is monotone in the shift.
    """
    if shift.scale == "value":
        return cells + shift.amount
    if shift.scale == "log":
        return cells * np.exp(shift.amount)
    position = model.position(shift.target)
    factor, means = model.factors[position], draw.means.get(shift.target)
    uniforms = rng.random((2, len(cells)))
    if factor.per_cluster:
        assert model.groups is not None
        uniforms = uniforms[:, _first_of_unit(model.groups[factor.missing_rows])]
    if shift.scale == "log rate":
        ratio = np.exp(shift.amount)
        return _rescale_counts(cells, means, ratio, uniforms[0], rng) if factor.is_whole else cells * ratio
    if means is not None:
        # For a proportion, the chance of an event is itself the shifted value.
        chance = _chance_of_event(cells, means, shift.amount)
        return (uniforms[0] < chance) * 1.0 if factor.is_whole else chance
    support, probabilities = full_conditional(model, position, draw.state)
    is_level = support == shift.level
    had_level = cells == shift.level
    has_level = uniforms[0] < _chance_of_event(had_level * 1.0, probabilities[is_level][0], shift.amount)
    others = np.cumsum(probabilities[~is_level] + 1e-300, axis=0)
    other = support[~is_level][(others[:-1] < uniforms[1] * others[-1]).sum(axis=0)]
    return np.where(has_level, shift.level, np.where(had_level, other, cells))


def _first_of_unit(groups: np.ndarray) -> np.ndarray:
    _, first, unit = np.unique(groups, return_index=True, return_inverse=True)
    return first[unit]


def _chance_of_event(drawn: np.ndarray, probability: np.ndarray, amount: np.ndarray) -> np.ndarray:
    """Return P(event under the shift | what was drawn), when both come from one uniform number."""
    before, ratio = probability.clip(1e-12, 1 - 1e-12), bounded_exp(amount)
    total = 1 - before + before * ratio
    # Events are lost in proportion as their chance falls, and non-events as theirs does.
    return np.where(amount > 0, 1 - (1 - drawn) / total, drawn * ratio / total)


def _rescale_counts(
    counts: np.ndarray,
    means: np.ndarray | None,
    ratio: np.ndarray,
    uniforms: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Thin the events, or add more at the row's own rate. Poisson and negative binomial counts stay so."""
    rate, shifted = counts, counts.copy()
    if means is not None:
        alpha = max(((counts - means) ** 2 - means).sum() / (means @ means), 1e-8)
        rate = rng.gamma(1 / alpha + counts) * means * alpha / (1 + alpha * means)
    down, up = (ratio < 1) & (counts > 0), (ratio > 1) & (rate > 0)
    if down.any():
        from scipy.stats import binom

        shifted[down] = np.maximum(binom.ppf(uniforms[down], counts[down], ratio[down]), 0)
    if up.any():
        shifted[up] += resolve_family("poisson").quantile(uniforms[up], np.log(rate[up] * (ratio[up] - 1)))
    return shifted


def full_conditional(model: SequentialModel, position: int, state: State) -> tuple[np.ndarray, np.ndarray]:
    """Return a discrete target's values, and their probabilities (values, missing rows) given the rest."""
    factor = model.factors[position]
    rows, support = factor.missing_rows, np.unique(factor.examples)
    values = model.fill(state.cells, rows)

    def log_density(k: int) -> np.ndarray:
        cases = model.factors[k].cases(rows, values, np.ones(len(rows)))
        cases = cases._replace(offset=state.offsets(model, k, rows, values))
        eta, shape = model.factors[k].regression.predictors(state.params[k], cases)
        return model.factors[k].law.log_density(cases.y, eta, shape)

    own, children = [], []
    with np.errstate(all="ignore"):
        for value in support:
            values[factor.target] = np.full(len(rows), value)
            own.append(log_density(position))
            children.append([log_density(k) for k in model.children[position]])
    evidence = np.nan_to_num(np.reshape(children, (len(support), -1, len(rows))), nan=-np.inf, neginf=-np.inf)
    # An imputed outcome need not come from its factor. Where the factor excludes it, it tells nothing.
    evidence[:, np.isinf(evidence).all(axis=0)] = 0
    if factor.per_cluster:
        assert model.groups is not None
        first = _first_of_unit(model.groups[rows])
        for k, child in enumerate(model.children[position]):
            if not model.factors[child].per_cluster:
                evidence[:, k] = [np.bincount(first, row)[first] for row in evidence[:, k]]
    return support, softmax(np.array(own) + evidence.sum(axis=1), axis=0)
