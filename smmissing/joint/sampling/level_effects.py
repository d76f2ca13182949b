"""The moves that sample one factor's random effects for one set of levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy.constants import golden_ratio

from smmissing.joint.sampling.collapsed import CollapsedMove
from smmissing.joint.sampling.effects import Effects, EffectsPrior
from smmissing.joint.sampling.level_likelihood import LevelLikelihood, RowTerms
from smmissing.joint.sampling.parameters import inverse_root
from smmissing.numerics.scaling import gram

_LONGEST_STEP = 3.0


class LevelEffects:
    """Samples the `effects` that a `likelihood` reads.

    Plain Gibbs steps stall when clusters are large, when the variance is small, or when covariates vary
    mostly between clusters. So their regression, its sd and the block's slopes are also drawn with the
    effects integrated out, as often as that is needed.
    """

    def __init__(
        self,
        likelihood: LevelLikelihood,
        effects: Effects,
        others: Sequence[Effects],
        is_complete: np.ndarray,
        is_shrunk: bool = True,
    ) -> None:
        self.likelihood, self.effects = likelihood, effects
        columns, levels, column = likelihood.block.cases.columns, likelihood.levels, likelihood.column
        means = levels.plain.means(columns)
        is_constant = _are_level_means(columns, means, levels.codes)
        self.prior = EffectsPrior(
            effects,
            others,
            means[is_complete & ~is_constant],
            means[is_complete & is_constant],
            int(is_constant.sum()),
            column is not None,
            is_shrunk,
        )
        self._collapsed = CollapsedMove(likelihood, self.prior, means, np.flatnonzero(~is_complete))
        #: The columns whose coefficients the effects can replace exactly, and their values by level.
        self._twins = np.flatnonzero(is_constant) if column is None else np.array([column])
        self._twin_values = means[self._twins] if column is None else np.ones((1, means.shape[1]))
        self._changing_twins = np.flatnonzero(~is_complete[self._twins] & (column is None))
        #: Plain steps are slow to move a slope in proportion as its column varies between levels.
        self._rate_for_slopes = -1.0
        if column is None:
            self._rate_for_slopes = _between_share(columns, means, levels.plain.totals, ~is_constant) ** 2
        self._rates_for_sd: dict[int, float] = {}
        self._phases = np.zeros(len(effects.sd))

    def draw(self, k: int, point: RowTerms, rng: np.random.Generator, adapt: bool) -> RowTerms:
        prior, collapsed, regressors = self.prior, self._collapsed, self.prior.regressors(k)
        derivatives = self.likelihood.derivatives(point)
        if is_tuning := adapt or k not in self._rates_for_sd:
            prior.information[k] = float(derivatives[1].mean())
        # As in chained equations, the regression comes first: other effects have moved since its last draw.
        prior.draw(k, regressors, rng)
        point = self._draw_effects(k, point, derivatives, self.effects.slopes[k] @ regressors, rng, adapt)
        self._trade_with_twins(k, regressors, rng)
        if is_tuning:
            shrinkage = float(np.mean(1 / (1 + derivatives[1] * self.effects.sd[k] ** 2)))
            # Plain steps are slow for effects that are much shrunk, and that matters unless they vanish.
            self._rates_for_sd[k] = 0.1 + 2 * shrinkage**2 * (1 - shrinkage)
            collapsed.anchor(k)
        # The dearer moves come at even intervals, from the first sweep on, and twice as often in warm-up.
        phase, self._phases[k] = self._phases[k] / (1 + adapt), (self._phases[k] + golden_ratio) % 1
        with_sd = prior.is_shrunk and phase < self._rates_for_sd[k]
        with_coefficients = phase <= self._rate_for_slopes or (
            adapt and with_sd and self._rate_for_slopes >= 0
        )
        # Sampling weights count for the coefficients, but not for the effects' variance.
        if with_sd and with_coefficients and collapsed.is_weighted:
            point, with_sd = collapsed(k, point, regressors, rng, adapt, True, False), False
        if with_sd or with_coefficients:
            point = collapsed(k, point, regressors, rng, adapt, with_sd, with_coefficients)
        return point

    def approximation(self, k: int) -> Callable[[np.random.Generator], None]:
        """Return a step for predictor `k`'s effects and their regression, under a normal likelihood.

        It reads no row, so the many steps that a variance needs to find its level are cheap.
        """
        likelihood, effects = self.likelihood, self.effects
        gradient, curvature = likelihood.derivatives(likelihood.at(k, likelihood.block.eta))
        self.prior.information[k], start = float(curvature.mean()), effects.values[k].copy()
        pull, lowest, highest = gradient + curvature * start, start - _LONGEST_STEP, start + _LONGEST_STEP

        def step(rng: np.random.Generator) -> None:
            self.prior.draw(k, regressors := self.prior.regressors(k), rng)
            centre, prior = effects.slopes[k] @ regressors, effects.sd[k] ** -2
            precision, noise = curvature + prior, rng.standard_normal(len(pull))
            drawn = (pull + prior * centre + noise * np.sqrt(precision)) / precision
            effects.values[k] = np.minimum(np.maximum(drawn, lowest), highest)

        return step

    def _draw_effects(
        self,
        k: int,
        point: RowTerms,
        derivatives: tuple[np.ndarray, np.ndarray],
        centre: np.ndarray,
        rng: np.random.Generator,
        adapt: bool,
    ) -> RowTerms:
        """Propose a Newton step plus noise for each level, which is exact for normal errors."""
        likelihood, prior, errors = self.likelihood, self.effects.sd[k] ** -2, self.effects.values[k] - centre
        precision, noise = derivatives[1] + prior, rng.standard_normal(len(errors))
        longest = np.inf if likelihood.is_quadratic else _LONGEST_STEP
        steps = ((derivatives[0] - prior * errors) / precision).clip(-longest, longest)
        steps += noise / np.sqrt(precision)
        moved = likelihood.moved(k, point, steps)
        if not likelihood.is_quadratic:
            gradient, curvature = likelihood.derivatives(moved)
            back = ((gradient - prior * (errors + steps)) / (curvature + prior)).clip(-longest, longest)
            climb = likelihood.sums(moved.density - point.density) - prior * steps * (errors + steps / 2)
            gain = (
                np.log((curvature + prior) / precision) + noise**2 - (curvature + prior) * (steps + back) ** 2
            )
            # Far from the mode the way back is unlikely, so warm-up takes any great climb.
            accept = (climb + gain / 2 > -rng.standard_exponential(len(gain))) | (adapt & (climb > 5))
            steps, rows = np.where(accept, steps, 0), np.flatnonzero(~accept.take(likelihood.levels.codes))
            for new, old in zip(moved, point, strict=True):
                if new.ndim:
                    new[..., rows] = old[..., rows]
        self.effects.values[k] += steps
        return moved

    def _trade_with_twins(self, k: int, regressors: np.ndarray, rng: np.random.Generator) -> None:
        """Draw along the directions that leave every linear predictor as it is."""
        block, effects = self.likelihood.block, self.effects
        prior, positions = block.regression.prior, self.likelihood.positions[k, self._twins]
        if prior is None or not (is_free := positions >= 0).any():
            return
        if len(changing := self._changing_twins):
            self._twin_values[changing] = self.likelihood.levels.plain.means(
                block.cases.columns[self._twins[changing]]
            )
        positions, levels = positions[is_free], self._twin_values[is_free]
        weighted = levels * effects.sd[k] ** -2
        root = inverse_root(weighted @ levels.T + prior.precision[positions[:, None], positions])
        pull = weighted @ (effects.values[k] - effects.slopes[k] @ regressors)
        change = root @ (
            (pull + prior.evaluate(block.params)[1][positions]) @ root + rng.standard_normal(len(root))
        )
        block.params = block.params.copy()
        block.params[positions] += change
        effects.values[k] -= change @ levels


def _between_share(columns: np.ndarray, means: np.ndarray, sizes: np.ndarray, chosen: np.ndarray) -> float:
    """Return the largest share of variance that a combination of the `chosen` columns has between levels."""
    centre = means[chosen] @ sizes / sizes.sum()
    total = (columns @ columns.T)[np.ix_(chosen, chosen)] - sizes.sum() * np.outer(centre, centre)
    between = gram(means[chosen].T - centre, sizes)
    return float(
        np.linalg.eigvals(np.linalg.pinv(total, 1e-10, hermitian=True) @ between).real.max(initial=0)
    )


def _are_level_means(columns: np.ndarray, means: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Mark the columns that are constant within levels. A few rows settle that for most columns."""
    is_constant = np.isclose(columns[:, :200], means[:, codes[:200]]).all(axis=1)
    is_constant[is_constant] = [np.allclose(columns[k], means[k, codes]) for k in np.flatnonzero(is_constant)]
    return is_constant
