"""A joint move for a number's far-out imputed values and the coefficients that they rule.

Far along a tail the outcome pins an imputed value, given the slope, and a few such values pin the slope.
Drawn in turn, neither can move. Stretching the values while the slope gives way frees both.
"""

from __future__ import annotations

import numpy as np

from smmissing.joint.choice.score_tests import residualised
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sampling.sampler import Sampler
from smmissing.numerics.scaling import gram

_FAR = 2.5  # in sds of the observed values
_RULING_SHARE = 0.3
_MIRRORED = 0.3


def leverage_share(child: GibbsBlock, parent: str, rows: np.ndarray) -> float:
    """Return the share that `rows` have of the leverage of the terms in `parent`, whatever its origin."""
    _, columns, weights, _ = child.cases
    is_read = np.isin(np.arange(len(columns)), child.factor.columns.part(parent).positions)
    own = residualised(columns[is_read], columns[~is_read], weights)
    whole, part = (gram(own.T[which], weights[which]) for which in (slice(None), rows))
    return float(np.trace(np.linalg.pinv(whole, 1e-12, hermitian=True) @ part)) / len(own)


def stretches(sampler: Sampler) -> list[Stretch]:
    """Return a move for each number whose far-out imputed values rule the last model that reads it."""
    model, moves = sampler.model, []
    # With sampling weights the cells and the parameters have no joint density to be judged by.
    for position in sorted(sampler.updaters.keys() - model.tied.keys()) if model.weights is None else ():
        factor = model.factors[position]
        if factor.law.support is not None or factor.per_cluster or factor.limits is not None:
            continue
        last = sampler.blocks[model.children[position][-1]]
        if last.factor.random_slopes:
            continue
        rows = factor.missing_rows[last.cases.weights[factor.missing_rows] > 0]
        centre = float(np.nanmean(factor.observed))
        distance = np.abs(sampler.values[factor.target][rows] - centre) / np.nanstd(factor.observed)
        far = rows[np.argsort(-distance, kind="stable")[: np.count_nonzero(distance > _FAR)]]
        if len(far) and leverage_share(last, factor.target, far) > _RULING_SHARE:
            moves.append(Stretch(sampler, position, far, centre))
    return moves


class Stretch:
    """Multiplies the distances of the first few `rows` from `centre` by one factor, by Metropolis-Hastings.

    The coefficients shift as a least-squares fit to fixed targets would, which the reverse move undoes.
    """

    def __init__(self, sampler: Sampler, position: int, rows: np.ndarray, centre: float) -> None:
        self._sampler, self._rows, self._centre = sampler, rows, centre
        self._own = sampler.blocks[position]
        children = [sampler.blocks[k] for k in sampler.model.children[position]]
        self._blocks, last = [self._own, *children], children[-1]
        layouts = dict.fromkeys(child.factor.columns for child in children)
        self._parts = [(columns, columns.part(self._own.factor.target)) for columns in layouts]

        self._free = np.flatnonzero(last.regression.free[: last.regression.width])
        columns, coefficients = last.cases.columns[self._free], last.params[: len(self._free)]
        information = last.law.information(last.cases.y, last.eta, last.shape, last.cases.weights)
        weights = np.abs(information.eta[0, 0])
        self._weights, self._targets = weights[rows], coefficients @ columns[:, rows]
        weights[rows] = 0
        self._gram = gram(columns.T, weights) + 1e-9 * weights.sum() * np.eye(len(columns))
        self._pull = self._gram @ coefficients

    def __call__(self, rng: np.random.Generator) -> None:
        if rng.random() < _MIRRORED:
            # Under a square the farthest value has a twin in the other tail, with slopes of its own.
            self._try(self._rows[:1], -np.exp(0.3 * rng.standard_normal()), rng)
        rows = self._rows[: int((len(self._rows) + 1) ** np.sqrt(rng.random()))]
        size = np.exp(rng.uniform(0.7, 2.2)) / np.sqrt(self._sampler.model.nobs)
        self._try(rows, np.exp(size * rng.standard_normal()), rng)

    def _try(self, rows: np.ndarray, factor: float, rng: np.random.Generator) -> None:
        own, last, possible = self._own, self._blocks[-1], self._own.factor.possible
        if point_masses := own.law.point_masses:
            rows = rows[~np.isin(own.cases.y[rows], point_masses)]
        old = own.cases.y[rows]
        # A rounded value stands for a point drawn evenly within its step.
        point = old + possible.step * (rng.random(len(rows)) - 0.5)
        new = possible.snap(self._centre + (point - self._centre) * factor)
        if not (len(rows) and possible.contains(new).all()) or (
            point_masses and np.isin(new, point_masses).any()
        ):
            return
        kept = [(block.params, block.eta, block.shape, block.log_density) for block in self._blocks]
        before, params = self._log_posterior(), last.params.copy()
        params[: len(self._free)] -= self._least_squares()
        self._put(rows, new)
        params[: len(self._free)] += self._least_squares()
        for block in self._blocks:
            block.set(params if block is last else block.params)
        gain = self._log_posterior() - before + len(rows) * np.log(abs(factor))
        if not gain > -rng.standard_exponential():
            self._put(rows, old)
            for block, parts in zip(self._blocks, kept, strict=True):
                block.params, block.eta, block.shape, block.log_density = parts

    def _put(self, rows: np.ndarray, cells: np.ndarray) -> None:
        sampler = self._sampler
        self._own.cases.y[rows] = cells
        for columns, part in self._parts:
            values = {name: sampler.values[name][rows] for name in part.variables if name in sampler.values}
            matrix = sampler.matrices[id(columns)]
            matrix[part.positions[:, None], rows] = columns.build_part(part, rows, values)

    def _least_squares(self) -> np.ndarray:
        columns = self._blocks[-1].cases.columns[self._free[:, None], self._rows]
        weighted = columns * self._weights
        return np.linalg.solve(self._gram + weighted @ columns.T, self._pull + weighted @ self._targets)

    def _log_posterior(self) -> float:
        last = self._blocks[-1]
        assert last.regression.prior is not None
        fit = sum(block.log_density @ block.cases.weights for block in self._blocks)
        return float(fit + last.regression.prior.evaluate(last.params)[0])
