"""Cluster random intercepts for one factor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from smmissing.distributions.location import Location
from smmissing.joint.sampling.parameters import GibbsBlock, inverse_root

# On a standardised or logit scale, a larger sd means only that clusters never vary within.
_LARGEST_SD = 6.0


@dataclass
class Effects:
    """Intercepts of shape (predictors, clusters), and each predictor's sd."""

    values: np.ndarray
    sd: np.ndarray

    @classmethod
    def start(cls, block: GibbsBlock, clusters: int) -> Effects:
        count = 1 if isinstance(block.law, Location) else len(block.law.predictors)
        return cls(np.zeros((count, clusters)), np.full(count, 0.5))


class RandomIntercepts:
    """Samples a block's random intercepts, which it keeps in the block's offset.

    Plain Gibbs steps stall when clusters are large or the variance is small. So each sweep also rescales the
    intercepts with their sd, and trades them against the coefficients of cluster-level columns.
    """

    def __init__(
        self,
        block: GibbsBlock,
        effects: Effects,
        groups: np.ndarray,
        counted: np.ndarray,
        cluster_columns: np.ndarray,
    ) -> None:
        self.block, self.effects, self._groups = block, effects, groups
        self._counted, self._cluster_columns = counted.astype(float), cluster_columns
        self._first = np.unique(groups, return_index=True)[1]
        self._base = np.zeros((len(effects.sd), len(groups)))
        if block.factor.offset is not None:
            self._base[0] = block.factor.offset
        self.refresh()

    def refresh(self) -> None:
        """Pass changed intercepts on to the block."""
        self.block.cases = self.block.cases._replace(offset=self._base + self.effects.values[:, self._groups])
        self.block.set(self.block.params)

    def draw(self, rng: np.random.Generator) -> None:
        for k in range(len(self.effects.sd)):
            self._draw_intercepts(k, rng)
            self._draw_sd(k, rng)
            self._trade_with_coefficients(k, rng)
            self.refresh()

    def _by_cluster(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._groups, values * self._counted, len(self._first))

    def _newton(self, k: int, intercepts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each cluster's log posterior at `intercepts`, and a Newton step's mean and precision."""
        block, prior = self.block, self.effects.sd[k] ** -2
        eta = self._moved(k, intercepts)
        scores = block.law.scores(block.cases.y, eta, block.shape)
        curvature = block.law.information(block.cases.y, eta, block.shape, self._counted).eta[k, k]
        precision = np.abs(self._by_cluster(curvature)) + prior
        value = self._by_cluster(scores.log_density) - 0.5 * prior * intercepts**2
        return (
            value,
            intercepts + (self._by_cluster(scores.eta[k]) - prior * intercepts) / precision,
            precision,
        )

    def _moved(self, k: int, intercepts: np.ndarray) -> np.ndarray:
        eta = self.block.eta.copy()
        eta[k] += (intercepts - self.effects.values[k])[self._groups]
        return eta

    def _adopt(self, k: int, intercepts: np.ndarray) -> None:
        self.block.eta = self._moved(k, intercepts)
        self.effects.values[k] = intercepts

    def _draw_intercepts(self, k: int, rng: np.random.Generator) -> None:
        current = self.effects.values[k]
        value, mean, precision = self._newton(k, current)
        noise = rng.standard_normal(len(current))
        proposal = mean + noise / np.sqrt(precision)
        new_value, new_mean, new_precision = self._newton(k, proposal)
        gain = new_value - value + 0.5 * np.log(new_precision / precision)
        gain += 0.5 * (noise**2 - new_precision * (current - new_mean) ** 2)
        self._adopt(k, np.where(gain > -rng.standard_exponential(len(current)), proposal, current))

    def _draw_sd(self, k: int, rng: np.random.Generator) -> None:
        """Draw the sd under a flat prior, given the intercepts and then given their standard scores."""
        block, effects, intercepts = self.block, self.effects, self.effects.values[k]
        sd = np.sqrt((intercepts @ intercepts + 1e-8) / rng.chisquare(max(len(intercepts) - 1, 1)))
        if sd < _LARGEST_SD:
            effects.sd[k] = sd
        ratio = np.exp(rng.standard_normal() * 10 ** rng.uniform(-1.5, 0))
        before = block.law.log_density(block.cases.y, block.eta, block.shape)
        after = block.law.log_density(block.cases.y, self._moved(k, ratio * intercepts), block.shape)
        gain = (after - before) @ self._counted + np.log(ratio)
        if gain > -rng.standard_exponential() and ratio * effects.sd[k] < _LARGEST_SD:
            self._adopt(k, ratio * intercepts)
            effects.sd[k] *= ratio

    def _trade_with_coefficients(self, k: int, rng: np.random.Generator) -> None:
        """Draw along the directions that leave every linear predictor as it is."""
        block, regression = self.block, self.block.regression
        assert regression.prior is not None
        columns = self._cluster_columns[regression.free[k * regression.width + self._cluster_columns]]
        if not len(columns):
            return
        positions = np.cumsum(regression.free)[k * regression.width + columns] - 1
        levels, precision = block.cases.columns[np.ix_(columns, self._first)], self.effects.sd[k] ** -2
        root = inverse_root(
            precision * levels @ levels.T + regression.prior.precision[np.ix_(positions, positions)]
        )
        pull = (
            precision * levels @ self.effects.values[k]
            + regression.prior.evaluate(block.params)[1][positions]
        )
        change = root @ (pull @ root + rng.standard_normal(len(columns)))
        block.params = block.params.copy()
        block.params[positions] += change
        self.effects.values[k] -= change @ levels
