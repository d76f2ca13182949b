"""Expectations over a sequence of conditional models, by sums and quadrature, a few rows at a time.

Each model multiplies the cells by its number of branches. The row varies fastest in every flat array, so
reshaping to (-1, parents) and summing undoes a branching.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from smmissing.numerics.quadrature import Rule, grid_rule, hermite_rule, sobol_rule

_ORDERS = (3, 4, 6, 9, 14, 24, 40)
# Errors in a row's expectation, in standard deviations of the integrand: negligible, not worth a costly
# rule, bearable, and below that of a default model itself.
_EXACT, _CLOSE, _BEARABLE, _ROUGH = 2e-4, 2e-3, 5e-3, 3e-2
_FEWEST_NODES, _MOST_NODES = 128, 2048
# Counts of nodes over all rows: too few to be worth saving, costly, and the whole budget.
_CHEAP_CELLS, _DEAR_CELLS, _TOTAL_CELLS = 10_000, 1_000_000, 10_000_000


class CellColumns(NamedTuple):
    """A model's columns on cells: ``transform.T`` times their rows' `fixed` ones above the `moving`."""

    fixed: np.ndarray
    moving: np.ndarray
    transform: np.ndarray

    def predict(self, coefficients: np.ndarray) -> np.ndarray:
        """Return ``coefficients @ columns``, with shape (predictors, cells)."""
        own, (count, size) = coefficients @ self.transform.T, self.fixed.shape
        eta = (own[:, count:] @ self.moving).reshape(len(own), -1, size)
        eta += (own[:, :count] @ self.fixed)[:, None]
        return eta.reshape(len(own), -1)

    def sums(self, weighted: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Sum `weighted` (equations, branches, cells) times `score` times each column."""
        count, size = len(weighted), self.fixed.shape[1]
        by_row = np.einsum("ekr,kr->er", weighted.reshape(count, -1, size), score.reshape(-1, size))
        moving = (self.moving[:, None] * score).reshape(len(self.moving), score.size)
        return np.hstack([by_row @ self.fixed.T, weighted.reshape(count, -1) @ moving.T]) @ self.transform


class Branches(NamedTuple):
    """A variable's values, of shape (branches, cells), and their probabilities.

    `scores()` gives the log density's derivatives in each linear predictor and each shape parameter, both of
    shape (count, branches, cells).
    """

    values: np.ndarray
    mass: np.ndarray | float
    columns: CellColumns
    scores: Callable[[], tuple[np.ndarray, np.ndarray]]


class Conditional(Protocol):
    """A fitted model for one variable, given observed values and the variables before it."""

    @property
    def name(self) -> str: ...

    @property
    def branching(self) -> int:
        """How many values give an exact expectation; zero if it needs quadrature."""

    @property
    def shifts_itself(self) -> bool:
        """Whether `branch` applies the delta. If not, the branches are reweighted afterwards."""

    def branch(
        self,
        rows: np.ndarray,
        repeats: int,
        values: Mapping[str, np.ndarray],
        normal: np.ndarray | None,
        delta: np.ndarray | None,
    ) -> Branches:
        """The values at the standard normal quantiles `normal`; if None, those of the exact rule.

        The cells are `rows`, so many times over.
        """


@dataclass(frozen=True, eq=False)
class WeightedNodes:
    """The positions `rows`, each repeated with many `values`. `weights` has shape (nodes, rows)."""

    rows: np.ndarray
    values: dict[str, np.ndarray]
    weights: np.ndarray
    branches: list[Branches]

    @property
    def positions(self) -> np.ndarray:
        return np.tile(self.rows, len(self.weights))

    def probabilities(self, valid: np.ndarray | None) -> np.ndarray:
        """`weights` on the `valid` cells, summing to one for each row that has any."""
        weights = self.weights if valid is None else self.weights * valid.reshape(self.weights.shape)
        return weights / np.maximum(weights.sum(axis=0), 1e-300)

    def slopes(self, weighted: np.ndarray) -> Iterator[np.ndarray]:
        """For each model from the last to the first, the sum over cells of `weighted` times its score.

        `weighted` has shape (equations, cells). Coefficients come by predictor, and then the shape.
        """
        for branches in reversed(self.branches):
            weighted = weighted.reshape(len(weighted), -1, *branches.values.shape)
            weighted = weighted.sum(axis=1) if weighted.shape[1] > 1 else weighted[:, 0]
            in_eta, in_shape = branches.scores()
            parts = [branches.columns.sums(weighted, score) for score in in_eta]
            flat = weighted.reshape(len(weighted), -1)
            yield np.hstack([*parts, flat @ in_shape.reshape(len(in_shape), flat.shape[1]).T])


@dataclass(frozen=True, eq=False)
class Expectation:
    """The distribution of `models`' variables given the rest of a row, times ``exp(-delta * variable)``."""

    models: Sequence[Conditional]
    deltas: Mapping[str, np.ndarray] = field(default_factory=dict)

    def nodes(self, rows: np.ndarray, rule: Rule) -> WeightedNodes:
        """Place nodes by `rule`: on each continuous variable in turn or, if it is Sobol's, on all at once."""
        is_joint = rule.kind == "sobol"
        weights: np.ndarray = np.repeat(rule.weights, len(rows)) if is_joint else np.ones(len(rows))
        values: dict[str, np.ndarray] = {}
        history = []
        for j, model in enumerate(self.models):
            repeats = len(weights) // len(rows)
            normal, mass = None, np.ones((1, 1))
            if is_joint and not model.shifts_itself:
                normal = np.repeat(rule.points[:, j], len(rows))[None]
            elif not model.branching:
                normal, mass = rule.points, rule.weights[:, None]
            delta = np.tile(self.deltas[model.name][rows], repeats) if model.name in self.deltas else None
            branches = model.branch(rows, repeats, values, normal, delta)
            weights = (weights * mass * branches.mass).ravel()
            if len(branches.values) > 1:
                values = {name: np.tile(column, len(branches.values)) for name, column in values.items()}
            values[model.name] = branches.values.ravel()
            history.append(branches)
        weights = weights.reshape(-1, len(rows))
        for model in self.models:
            if model.name in self.deltas and not model.shifts_itself:
                exponent = -self.deltas[model.name][rows] * values[model.name].reshape(weights.shape)
                weights = weights * np.exp(exponent - exponent.max(axis=0))
        return WeightedNodes(rows, values, weights, history)

    def size(self, rule: Rule) -> int:
        """Return the number of nodes for each row."""
        if rule.kind == "sobol":
            return len(rule) * prod(model.branching for model in self.models if model.shifts_itself)
        return prod(model.branching or len(rule) for model in self.models)

    def choose_rule(self, n_rows: int, integrate: Callable[[Rule], np.ndarray], is_rough: bool) -> Rule:
        """Return the smallest rule that a finer one confirms, within a budget of nodes.

        `integrate` gives the expectation on some trial rows, in standard deviations of the integrand.
        `is_rough` says that the models are only approximations, which do not repay a fine rule.
        """
        budget = int(np.clip(_TOTAL_CELLS // max(n_rows, 1), _FEWEST_NODES, _MOST_NODES))
        dimensions = sum(not model.branching for model in self.models)
        ladder, error = [hermite_rule(order) for order in _ORDERS], 0.0
        while len(ladder) > 2 and self.size(ladder[1]) * max(n_rows, 100) <= _CHEAP_CELLS:
            del ladder[0]
        if is_rough and self.size(ladder[0]) * n_rows > _DEAR_CELLS:
            ladder.insert(0, hermite_rule(2))
        rule, budget = ladder[0], _FEWEST_NODES if is_rough else budget
        if self.size(rule) <= budget or len(self.models) == 1:
            coarse = integrate(rule) if dimensions else None
            for finer in ladder[1:] if dimensions else ():
                fine = integrate(finer)
                error = np.sqrt(np.mean((fine - coarse) ** 2, axis=0)).max()
                tolerance = _CLOSE if self.size(finer) * n_rows > _DEAR_CELLS else _EXACT
                if error < (_ROUGH if is_rough else tolerance) or self.size(finer) > budget:
                    break
                rule, coarse = finer, fine
            if error < (_ROUGH if is_rough else _BEARABLE):
                return rule
            # Steps and kinks defeat Gaussian rules; evenly spread points cope with them.
            points = min(budget * len(rule) // self.size(rule), 400)
            if dimensions == 1 and points >= 64:
                return grid_rule(points, 5.5, 1)
        # Every point is paid for once in each model. Matching two moments needs over twice as many points.
        affordable = 64 if is_rough else np.clip(_TOTAL_CELLS // (n_rows * len(self.models)), 64, 512)
        return sobol_rule(2 ** int(np.log2(max(affordable, 4 * len(self.models)))), len(self.models))
