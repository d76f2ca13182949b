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

from smmissing.numerics.quadrature import gauss_hermite, sobol_normal

_ORDERS = (3, 4, 6, 9, 14, 24, 40)
# Errors in a row's expectation, in standard deviations of the integrand: negligible, not worth a dear
# rule, and bearable.
_EXACT, _CLOSE, _BEARABLE = 2e-4, 2e-3, 5e-3
_FEWEST_NODES, _MOST_NODES = 128, 2048
# Counts of nodes over all rows: too few to be worth saving, costly, and the whole budget.
_CHEAP_CELLS, _DEAR_CELLS, _TOTAL_CELLS = 10_000, 1_000_000, 10_000_000


class Branches(NamedTuple):
    """A variable's values, of shape (branches, cells), and their probabilities.

    `scores()` gives the log density's derivatives in each linear predictor and each shape parameter, both of
    shape (count, branches, cells). `columns` has shape (columns, cells).
    """

    values: np.ndarray
    mass: np.ndarray | float
    columns: np.ndarray
    scores: Callable[[], tuple[np.ndarray, np.ndarray]]


class Conditional(Protocol):
    """A fitted model for one variable, given observed values and the variables before it."""

    @property
    def name(self) -> str: ...

    @property
    def branching(self) -> int:
        """How many values give an exact expectation; zero if it needs quadrature."""

    @property
    def tilts_itself(self) -> bool:
        """Whether `branch` applies the tilt. If not, the branches are reweighted afterwards."""

    def branch(
        self,
        rows: np.ndarray,
        values: Mapping[str, np.ndarray],
        normal: np.ndarray | None,
        tilt: np.ndarray | None,
    ) -> Branches:
        """The values at the standard normal quantiles `normal`; if None, those of the exact rule."""


@dataclass(frozen=True, eq=False)
class NormalRule:
    """Normal nodes for each variable that needs them; if `joint`, a column for every variable."""

    nodes: np.ndarray
    weights: np.ndarray
    joint: bool = False

    def size(self, models: Sequence[Conditional]) -> int:
        """Nodes per row."""
        if self.joint:
            return len(self.weights) * prod(model.branching for model in models if model.tilts_itself)
        return prod(model.branching or len(self.weights) for model in models)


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
            weighted = weighted.reshape(len(weighted), -1, *branches.values.shape).sum(axis=1)
            in_eta, in_shape = branches.scores()
            parts = [np.einsum("ebc,bc->ec", weighted, score) @ branches.columns.T for score in in_eta]
            flat = weighted.reshape(len(weighted), -1)
            yield np.hstack([*parts, flat @ in_shape.reshape(len(in_shape), flat.shape[1]).T])


@dataclass(frozen=True, eq=False)
class Expectation:
    """The law of `models`' variables given the rest of a row, times ``exp(-tilt * variable)`` for `tilts`."""

    models: Sequence[Conditional]
    tilts: Mapping[str, np.ndarray] = field(default_factory=dict)

    def cells(self, rows: np.ndarray, rule: NormalRule) -> WeightedNodes:
        weights: np.ndarray = np.repeat(rule.weights, len(rows)) if rule.joint else np.ones(len(rows))
        values: dict[str, np.ndarray] = {}
        history = []
        for j, model in enumerate(self.models):
            positions = np.tile(rows, len(weights) // len(rows))
            normal, mass = None, np.ones((1, 1))
            if rule.joint and not model.tilts_itself:
                normal = np.repeat(rule.nodes[:, j], len(rows))[None]
            elif not model.branching:
                normal, mass = rule.nodes, rule.weights[:, None]
            tilt = self.tilts[model.name][positions] if model.name in self.tilts else None
            branches = model.branch(positions, values, normal, tilt)
            weights = (weights * mass * branches.mass).ravel()
            values = {name: np.tile(column, len(branches.values)) for name, column in values.items()}
            values[model.name] = branches.values.ravel()
            history.append(branches)
        weights = weights.reshape(-1, len(rows))
        for model in self.models:
            if model.name in self.tilts and not model.tilts_itself:
                exponent = -self.tilts[model.name][rows] * values[model.name].reshape(weights.shape)
                weights = weights * np.exp(exponent - exponent.max(axis=0))
        return WeightedNodes(rows, values, weights, history)

    def choose_rule(self, n_rows: int, integrate: Callable[[NormalRule], np.ndarray]) -> NormalRule:
        """The smallest rule that a finer one confirms, within a budget of cells.

        `integrate` gives the expectation on some trial rows, in standard deviations of the integrand.
        """
        budget = int(np.clip(_TOTAL_CELLS // max(n_rows, 1), _FEWEST_NODES, _MOST_NODES))
        dimensions = sum(not model.branching for model in self.models)
        ladder, error = [NormalRule(*gauss_hermite(order)) for order in _ORDERS], 0.0
        while len(ladder) > 2 and ladder[1].size(self.models) * max(n_rows, 100) <= _CHEAP_CELLS:
            del ladder[0]
        rule = ladder[0]
        if rule.size(self.models) <= budget or len(self.models) == 1:
            coarse = integrate(rule) if dimensions else None
            for finer in ladder[1:] if dimensions else ():
                fine = integrate(finer)
                error = np.sqrt(np.mean((fine - coarse) ** 2, axis=0)).max()
                is_dear = finer.size(self.models) * n_rows > _DEAR_CELLS
                if error < (_CLOSE if is_dear else _EXACT) or finer.size(self.models) > budget:
                    break
                rule, coarse = finer, fine
            if error < _BEARABLE:
                return rule
            # Steps and kinks defeat Gaussian rules; evenly spread points cope with them.
            grid = np.linspace(-5.5, 5.5, min(budget * len(rule.weights) // rule.size(self.models), 400))
            if dimensions == 1 and len(grid) >= 64:
                return NormalRule(grid[:, None], np.exp(-(grid**2) / 2))
        # Every point is paid for once in each model. Matching two moments needs over twice as many points.
        affordable = np.clip(_TOTAL_CELLS // (n_rows * len(self.models)), 64, 512)
        points = 2 ** int(np.log2(max(affordable, 4 * len(self.models))))
        return NormalRule(*sobol_normal(points, len(self.models)), joint=True)
