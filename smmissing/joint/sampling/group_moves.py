"""Joint moves for a number's imputed values and the coefficients that they rule (Liu and Sabatti 2000).

Drawn in turn, such values and coefficients pin each other. Transforming the values while the coefficients
give way frees both.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg import eigh

from smmissing.distributions.location import Location
from smmissing.joint.sampling.joint_values import ridge_walks
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sampling.sampler import Moves, Sampler
from smmissing.numerics.scaling import gram

_FAR = 2.5  # in sds of the observed values
_RULING_SHARE = 0.3
_MIRRORED = 0.3
_SLOW_SHARE = 0.8


def leverage_share(child: GibbsBlock, parent: str, rows: np.ndarray) -> float:
    """Return the share that `rows` have of the leverage of the terms in `parent`, whatever its origin."""
    _, columns, weights, _ = child.cases
    is_read = np.isin(np.arange(len(columns)), child.factor.columns.part(parent).positions)
    products = gram(columns.T, weights)
    others = products[np.ix_(~is_read, ~is_read)]
    others += 1e-10 * np.diag(1 + np.diag(others))
    # Each row of this takes a term's column to its residual on the other columns.
    own = np.eye(len(columns))[is_read]
    own[:, ~is_read] = -np.linalg.solve(others, products[np.ix_(~is_read, is_read)]).T
    whole, part = own @ products @ own.T, gram((own @ columns.take(rows, axis=1)).T, weights[rows])
    return float(np.trace(np.linalg.pinv(whole, 1e-12, hermitian=True) @ part)) / len(own)


def group_moves(sampler: Sampler) -> Moves:
    """Return the moves that the sampler's imputed numbers need."""
    model, moves = sampler.model, list[GroupMove]()
    # With sampling weights the cells and the parameters have no joint density to be judged by.
    for position in sorted(sampler.updaters.keys() - model.tied.keys()) if model.weights is None else ():
        factor = model.factors[position]
        if factor.law.support is not None or factor.per_cluster or factor.limits is not None:
            continue
        last = sampler.blocks[model.children[position][-1]]
        if last.factor.random_slopes:
            continue
        rows = factor.missing_rows[last.cases.weights[factor.missing_rows] > 0]
        centre = float(factor.examples.mean())
        distance = np.abs(sampler.values[factor.target][rows] - centre) / factor.examples.std()
        far = np.flatnonzero(distance > _FAR)
        far = rows[far[np.argsort(-distance[far], kind="stable")]]
        if len(far) and leverage_share(last, factor.target, far) > _RULING_SHARE:
            moves.append(Stretch(sampler, position, far, centre))
        if type(factor.law) is Location and (directions := _slow_directions(sampler.blocks[position])).size:
            moves.append(MeanShift(sampler, position, directions))
    return [*moves, *ridge_walks(sampler)]


def _slow_directions(block: GibbsBlock) -> np.ndarray:
    """Return the combinations of a mean's coefficients that rest on imputed rows, in the others' sds."""
    regression, (_, columns, weights, _) = block.regression, block.cases
    assert regression.prior is not None and isinstance(block.law, Location)
    free, rows = np.flatnonzero(regression.free[: regression.width]), block.factor.missing_rows
    curvature = weights * np.exp(-2 * block.law.log_sd(block.eta, block.shape))
    whole = (
        gram(columns.T, curvature)[np.ix_(free, free)] + regression.prior.precision[: len(free), : len(free)]
    )
    imputed = gram(columns[free[:, None], rows].T, curvature[rows])
    shares, axes = eigh(imputed, whole + 1e-9 * np.diag(np.diag(whole)), check_finite=False)
    is_slow = shares > _SLOW_SHARE
    return axes[:, is_slow] / np.sqrt(np.maximum(1 - shares[is_slow], 1e-6))


class GroupMove(ABC):
    """Transforms the values in `rows` by Metropolis-Hastings.

    The last model that reads them shifts its coefficients as a least-squares fit to fixed targets would,
    which the reverse move undoes.
    """

    def __init__(self, sampler: Sampler, position: int, rows: np.ndarray) -> None:
        self._sampler, self._rows = sampler, rows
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

    @abstractmethod
    def __call__(self, rng: np.random.Generator) -> None: ...

    def _points(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A rounded value stands for a point drawn evenly within its step."""
        return self._own.cases.y[rows] + self._own.factor.possible.step * (rng.random(len(rows)) - 0.5)

    def _try(
        self,
        rows: np.ndarray,
        points: np.ndarray,
        log_jacobian: float,
        params: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        """Propose `points` for `rows`, with `params` for their own model."""
        own, last, possible = self._own, self._blocks[-1], self._own.factor.possible
        old, new = own.cases.y[rows], possible.snap(points)
        if not (len(rows) and possible.contains(new).all()) or np.isin(new, own.law.point_masses).any():
            return
        kept = [(block.params, block.eta, block.shape, block.log_density) for block in self._blocks]
        before, shifted = self._log_posterior(), last.params.copy()
        shifted[: len(self._free)] -= self._least_squares()
        self._put(rows, new)
        shifted[: len(self._free)] += self._least_squares()
        for block in self._blocks:
            block.set(shifted if block is last else params if block is own else block.params)
        if not self._log_posterior() - before + log_jacobian > -rng.standard_exponential():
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
        ends = (self._own, self._blocks[-1])
        priors = sum(each.regression.prior.evaluate(each.params)[0] for each in ends if each.regression.prior)
        return float(priors + sum(block.log_density @ block.cases.weights for block in self._blocks))


class Stretch(GroupMove):
    """Multiplies the distances of the first few `rows` from `centre` by one factor.

    Far along a tail the outcome pins an imputed value, given the slope, and a few such values pin the slope.
    """

    def __init__(self, sampler: Sampler, position: int, rows: np.ndarray, centre: float) -> None:
        super().__init__(sampler, position, rows)
        self._centre = centre

    def __call__(self, rng: np.random.Generator) -> None:
        if rng.random() < _MIRRORED:
            # Under a square the farthest value has a twin in the other tail, with slopes of its own.
            self._stretch(self._rows[:1], -np.exp(0.3 * rng.standard_normal()), rng)
        rows = self._rows[: int((len(self._rows) + 1) ** np.sqrt(rng.random()))]
        size = np.exp(rng.uniform(0.7, 2.2)) / np.sqrt(self._sampler.model.nobs)
        self._stretch(rows, np.exp(size * rng.standard_normal()), rng)

    def _stretch(self, rows: np.ndarray, factor: float, rng: np.random.Generator) -> None:
        rows = rows[~np.isin(self._own.cases.y[rows], self._own.law.point_masses)]
        points = self._centre + (self._points(rows, rng) - self._centre) * factor
        self._try(rows, points, len(rows) * np.log(abs(factor)), self._own.params, rng)


class MeanShift(GroupMove):
    """Moves a regression's coefficients along some `directions`, and its imputed values with their means.

    The mean of a level that is seldom observed could else only creep, along with that level's values.
    """

    def __init__(self, sampler: Sampler, position: int, directions: np.ndarray) -> None:
        super().__init__(sampler, position, sampler.model.factors[position].missing_rows)
        self._directions = directions

    def __call__(self, rng: np.random.Generator) -> None:
        own, rows, directions = self._own, self._rows, self._directions
        assert isinstance(own.law, Location)
        # The slowest direction is last, and has a move of its own.
        for chosen in [directions[:, -1:]] + [directions] * (directions.shape[1] > 1):
            size = 2.4 * np.exp(rng.uniform(-1.2, 0.2)) / np.sqrt(chosen.shape[1])
            params = own.params.copy()
            params[: len(chosen)] += chosen @ rng.normal(0, size, chosen.shape[1])
            slopes = own.regression.unpack(params)[0][0] - own.regression.unpack(own.params)[0][0]
            scaled, log_slope = own.law.scale.forward(self._points(rows, rng))
            points = own.law.scale.backward(scaled + slopes @ own.cases.columns[:, rows])
            self._try(rows, points, float(np.sum(log_slope - own.law.scale.forward(points)[1])), params, rng)
