"""The regression and sd of random effects, with the effects integrated out of a normal likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smmissing.joint.sampling.effects import LARGEST_SD, SLOPE_PRECISION, EffectsPrior
from smmissing.joint.sampling.level_likelihood import LevelLikelihood, RowTerms
from smmissing.joint.sampling.parameters import inverse_root
from smmissing.numerics.scaling import gram, row_blocks

_WALKS = 3


class _Marginal(NamedTuple):
    """An sd with its log likelihood, and the slopes' posterior ``root @ (score + noise)`` given it."""

    sd: float
    value: float
    root: np.ndarray
    score: np.ndarray


@dataclass(frozen=True, eq=False)
class NormalLevels:
    """Effects u with log likelihood ``pull * u - curvature * u**2 / 2``, normal about their `regressors`.

    All else that is known of that regression's slopes has the same form, in `slope_pull` and `precision`.
    """

    pull: np.ndarray
    curvature: np.ndarray
    regressors: np.ndarray
    slope_pull: np.ndarray
    precision: np.ndarray

    def log_likelihood(self, values: np.ndarray, slopes: np.ndarray) -> float:
        own = (self.pull - self.curvature * values / 2) @ values
        return float(own + (self.slope_pull - self.precision @ slopes / 2) @ slopes)

    def given(self, slopes: np.ndarray, sd: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each effect's posterior mean and sd."""
        variance = sd**2 / (1 + self.curvature * sd**2)
        return variance * (self.pull + slopes @ self.regressors / sd**2), np.sqrt(variance)

    def step(
        self, sd: float, bounds: tuple[float, float] | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """Walk the sd under a flat prior within any `bounds`, and draw slopes given it: a reversible step."""
        here, information = self._marginal(sd), self.curvature.mean() + 1e-12
        for _ in range(_WALKS if bounds else 0):
            # The log of an estimated effect's whole variance has the same standard error at any sd.
            stride = 3.4 / np.sqrt(len(self.pull)) * np.exp(rng.uniform(-0.5, 1.2)) * rng.normal()
            variance = np.expm1(np.log1p(information * here.sd**2) + stride) / information
            if bounds and bounds[0] ** 2 < variance < bounds[1] ** 2:
                there = self._marginal(float(np.sqrt(variance)))
                if there.value - here.value + stride + np.log(here.sd / there.sd) > -rng.exponential():
                    here = there
        return here.root @ (here.score + rng.standard_normal(len(here.score))), here.sd

    def _marginal(self, sd: float) -> _Marginal:
        shrinkage = 1 / (1 + self.curvature * sd**2)
        pull = shrinkage * self.pull
        precision = (self.regressors * (shrinkage * self.curvature)) @ self.regressors.T + self.precision
        root = inverse_root(precision) if len(precision) else precision
        score = (self.regressors @ pull + self.slope_pull) @ root
        value = (np.log(shrinkage).sum() + sd**2 * pull @ self.pull + score @ score) / 2
        return _Marginal(sd, float(value + np.log(np.diag(root)).sum()), root, score)


class CollapsedMove:
    """Redraws the effects' regression, with its sd or the block's coefficients or both (Liu 1994).

    The proposal integrates the effects out of a normal approximation, and keeps each at its quantile of its
    own posterior. To be reversible, the approximation is about an anchor that only warm-up moves.

    `means` are the level means of the block's columns, of which the `changing` ones read imputed values.
    """

    def __init__(
        self, likelihood: LevelLikelihood, prior: EffectsPrior, means: np.ndarray, changing: np.ndarray
    ) -> None:
        self._likelihood, self._prior, self._means, self._changing = likelihood, prior, means, changing
        self._block, weights = likelihood.block, likelihood.block.cases.weights
        self.is_weighted = not np.array_equal(weights, likelihood.sums.weights)
        self._weighted_sums = likelihood.levels.under(weights) if self.is_weighted else likelihood.sums
        self._anchors: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._within_products: dict[int, np.ndarray] = {}

    def anchor(self, k: int) -> None:
        self._anchors[k] = self._block.params, self._prior.effects.values[k].copy()

    def __call__(
        self,
        k: int,
        point: RowTerms,
        regressors: np.ndarray,
        rng: np.random.Generator,
        adapt: bool,
        with_sd: bool,
        with_coefficients: bool,
    ) -> RowTerms:
        block, likelihood, prior, effects = self._block, self._likelihood, self._prior, self._prior.effects
        assert block.regression.prior is not None
        block_prior, count = block.regression.prior, len(regressors)
        free = (likelihood.positions[k] >= 0) & with_coefficients
        positions, sums = (
            likelihood.positions[k, free],
            self._weighted_sums if with_coefficients else likelihood.sums,
        )
        if with_coefficients:
            self._means[self._changing] = likelihood.levels.plain.means(block.cases.columns[self._changing])
        # The free columns are usually all, or all but the first, and then need no copy.
        is_run = free[1:].all() and with_coefficients
        columns, means = (
            block.cases.columns[slice(int(not free[0]), None) if is_run else free],
            self._means[free],
        )
        anchor_params, anchor_values = self._anchors[k]

        def params_at(slopes: np.ndarray) -> np.ndarray:
            params = block.params.copy()
            params[positions] = anchor_params[positions] + slopes[count:]
            return params

        def log_prior(slopes: np.ndarray, sd: float) -> float:
            value = (
                block_prior.evaluate(params_at(slopes))[0]
                - SLOPE_PRECISION * slopes[:count] @ slopes[:count] / 2
            )
            return value + prior.log_hyperprior(k, regressors, slopes[:count], sd)

        def moved_to(values: np.ndarray, change: np.ndarray) -> RowTerms:
            steps, by_row = values - effects.values[k], change @ columns if change.any() else None
            return point if by_row is None and not steps.any() else likelihood.moved(k, point, steps, by_row)

        # A level's part of a coefficient's change counts as its effect, whose regression then has it too.
        slopes = np.concatenate([effects.slopes[k], (block.params - anchor_params)[positions]])
        at, sd = moved_to(anchor_values, -slopes[count:]), effects.sd[k]
        gradient, curvature = likelihood.derivatives(at, sums)
        pull, precision = np.zeros(len(slopes)), SLOPE_PRECISION * np.eye(len(slopes))
        if with_coefficients:
            pull[count:] = columns @ (sums.weights * at.score) - means @ gradient
            pull[count:] += block_prior.evaluate(params_at(0 * slopes))[1][positions]
            precision[count:, count:] = block_prior.precision[positions[:, None], positions]
            precision[count:, count:] += self._within_product(k, columns, means, at, adapt)
        levels = NormalLevels(
            gradient + curvature * anchor_values,
            curvature,
            np.concatenate([regressors, means]),
            pull,
            precision,
        )

        new_slopes, new_sd = levels.step(
            sd, (prior.least_sd(k, regressors), LARGEST_SD) if with_sd else None, rng
        )
        (mean, spread), (new_mean, new_spread) = levels.given(slopes, sd), levels.given(new_slopes, new_sd)
        totals = effects.values[k] + slopes[count:] @ means
        new_totals = new_mean + (totals - mean) * new_spread / spread
        values = new_totals - new_slopes[count:] @ means
        moved = moved_to(values, (new_slopes - slopes)[count:])
        climb = (
            (moved.density - point.density) @ sums.weights
            + log_prior(new_slopes, new_sd)
            - log_prior(slopes, sd)
        )
        expected = levels.log_likelihood(new_totals, new_slopes) - levels.log_likelihood(totals, slopes)
        # Far from the mode the approximation is poor, so warm-up takes any great climb that it foresaw.
        if not (climb - expected > -rng.standard_exponential() or (adapt and climb > expected / 2 > 5)):
            return point
        block.params, effects.values[k], effects.slopes[k] = params_at(new_slopes), values, new_slopes[:count]
        effects.sd[k] = max(new_sd, prior.least_sd(k, regressors))
        return moved

    def _within_product(
        self, k: int, columns: np.ndarray, means: np.ndarray, at: RowTerms, adapt: bool
    ) -> np.ndarray:
        """Return the coefficients' information from variation within levels."""
        # In large data it hardly changes, and any fixed one gives a valid proposal.
        if adapt or not self._block.is_nearly_normal or k not in self._within_products:
            curvatures, codes = self._weighted_sums.weights * at.curvature, self._likelihood.levels.codes
            self._within_products[k] = np.zeros((len(columns), len(columns)))
            for rows in row_blocks(columns.T):
                centred = columns[:, rows] - means.take(codes[rows], 1)
                self._within_products[k] += gram(centred.T, curvatures[rows])
        return self._within_products[k]
