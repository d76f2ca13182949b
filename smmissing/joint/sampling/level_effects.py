"""One factor's random effects for one set of levels, and the moves that sample them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from smmissing.data.design import Rows
from smmissing.distributions.location import Location
from smmissing.joint.sampling.collapsed import NormalLevels
from smmissing.joint.sampling.parameters import GibbsBlock, inverse_root
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.scaling import gram

# On a standardised or logit scale, a larger sd means only that clusters never vary within.
_LARGEST_SD = 6.0
_LONGEST_STEP = 3.0
_CHUNK = 20_000
_PRIOR_PRECISION = 1e-2
_CLUSTERS_PER_REGRESSOR = 4
# The least residual variance, as a share of the sampling variance of one cluster's effect.
_OWN_SHARE = 0.3


@dataclass
class Effects:
    """Intercepts of shape (predictors, clusters), with each predictor's regression and residual sd.

    `crossed` holds the same for each further set of levels, and `varying` for each column's random slopes.
    """

    values: np.ndarray
    sd: np.ndarray
    slopes: list[np.ndarray]
    crossed: list[Effects] = field(default_factory=list)
    varying: dict[str, Effects] = field(default_factory=dict)

    @classmethod
    def start(cls, block: GibbsBlock, sets: Sequence[np.ndarray]) -> Effects:
        count = 1 if isinstance(block.law, Location) else len(block.law.predictors)
        crossed = [cls.start(block, [codes]) for codes in sets[1:]]
        return replace(cls.zeros(count, sets[0]), crossed=crossed)

    @classmethod
    def zeros(cls, count: int, codes: np.ndarray) -> Effects:
        return cls(np.zeros((count, codes.max() + 1)), np.full(count, 0.5), [np.zeros(0)] * count)

    def row_slopes(self, model: SequentialModel, position: int, rows: Rows) -> dict[int, np.ndarray]:
        """Return the random slopes on `rows`, by the position of their column."""
        columns = model.factors[position].varying_columns.items()
        return {k: self.varying[name].values[0, model.level_sets[0][rows]] for name, k in columns}

    @property
    def sets(self) -> list[Effects]:
        return [self, *self.crossed]

    def on_rows(self, model: SequentialModel) -> np.ndarray:
        """Return the sum of all the sets, with shape (predictors, rows)."""
        parts = [
            own.values.take(codes, axis=1) for own, codes in zip(self.sets, model.level_sets, strict=True)
        ]
        return sum(parts[1:], parts[0])


class _RowTerms(NamedTuple):
    """Linear predictors, with each row's log density and its derivatives in one of them."""

    eta: np.ndarray
    density: np.ndarray
    score: np.ndarray
    curvature: np.ndarray


class _Anchor(NamedTuple):
    """Where a likelihood is expanded, and the share of sweeps that redraw the effects' sd from it."""

    params: np.ndarray
    values: np.ndarray
    chance: float


class LevelEffects:
    """Samples one block's intercepts for one set of levels.

    Plain Gibbs steps stall when clusters are large, when the variance is small, or when covariates vary
    mostly between clusters. So their regression, its sd and the block's slopes are also drawn with the
    intercepts integrated out (Liu 1994). With a `column`, the effects are that column's random slopes. Unless
    they are shrunk, they have no regression and keep a wide sd, which makes them fixed effects.
    """

    def __init__(
        self,
        block: GibbsBlock,
        effects: Effects,
        others: Sequence[Effects],
        codes: np.ndarray,
        counted: np.ndarray,
        is_complete: np.ndarray,
        column: int | None = None,
        is_shrunk: bool = True,
    ) -> None:
        self._column, self._is_shrunk = column, is_shrunk
        if not is_shrunk:
            effects.sd[:] = _LARGEST_SD
        self.block, self.effects, self.codes, self.counted = block, effects, codes, counted
        self._sizes, self._changing = np.bincount(codes), np.flatnonzero(~is_complete)
        self._information: dict[int, np.ndarray] = {}
        self._anchors: dict[int, _Anchor] = {}
        self._is_weighted = not np.array_equal(block.cases.weights, counted)
        self._within_products: dict[int, np.ndarray] = {}
        self._sweeps = 0
        self._means = self._level_means(block.cases.columns)
        is_constant = np.array(
            [_is_level_mean(c, m, codes) for c, m in zip(block.cases.columns, self._means, strict=True)]
        )
        #: The columns whose coefficients the effects can replace exactly.
        self._twins = np.flatnonzero(is_constant) if column is None else np.array([column])
        between = (
            0.0
            if column is not None
            else _between_share(block.cases.columns, self._means, self._sizes, ~is_constant)
        )
        #: Plain steps are slow to move a slope in proportion as its column varies between levels.
        self._chance_against_slopes = between**2
        room = max((len(self._sizes) - int(is_constant.sum())) // _CLUSTERS_PER_REGRESSOR - 1, 0) * is_shrunk
        count = sum(len(each.sd) for each in others) - 1
        #: Every factor's effects, this one's among them, if there are clusters enough to regress on them.
        self._others = others if count <= room else ()
        self._basis = _new_directions(
            self._means[is_complete & ~is_constant], self._means[is_complete & is_constant]
        )[: room - count * bool(self._others)]
        for k, slopes in enumerate(effects.slopes):
            if len(slopes) != (size := len(self.regressors(k))):
                effects.slopes[k] = np.zeros(size)

    def _level_means(self, columns: np.ndarray) -> np.ndarray:
        means = [np.bincount(self.codes, column) / self._sizes for column in columns]
        return np.reshape(means, (-1, len(self._sizes)))

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes, values * self.counted)

    def _scaled(self, values: np.ndarray, power: int = 1) -> np.ndarray:
        return values if self._column is None else values * self.block.cases.columns[self._column] ** power

    def _derivatives(self, at: _RowTerms) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density's gradient and curvature in each level's effect."""
        return self._sums(self._scaled(at.score)), np.bincount(self.codes, self._scaled(at.curvature, 2))

    def sources(self, k: int) -> list[tuple[Effects, int]]:
        """Return the effects and predictor behind each of the first `regressors`."""
        pairs = [(each, j) for each in self._others for j in range(len(each.sd))]
        return [(each, j) for each, j in pairs if each is not self.effects or j != k]

    def regressors(self, k: int) -> np.ndarray:
        others = [each.values[j] - each.values[j].mean() for each, j in self.sources(k)]
        return np.vstack([*others, self._basis])

    def _least_sd(self, k: int, regressors: np.ndarray) -> float:
        """Perfectly correlated effects could move only together, so each keeps some variance of its own."""
        count = len(self.sources(k))
        shared = np.mean((self.effects.slopes[k][:count] @ regressors[:count]) ** 2)
        return float(np.sqrt(_OWN_SHARE / (self._information[k].mean() + 1 / (shared + 1e-12))))

    def _log_prior(self, k: int, regressors: np.ndarray, slopes: np.ndarray, sd: float) -> float:
        """Flat for intercepts. For random slopes, half-t on their whole sd, however the regression splits it.

        The tail is that of the uniform shrinkage prior (Daniels 1999), under which a variance's posterior
        mean is nearly unbiased. Flat priors make the slopes of a few dozen clusters differ too much.
        """
        if self._column is None:
            return 0.0
        whole = sd**2 + np.mean((slopes @ regressors) ** 2)
        return -float(len(slopes) * np.log(whole) + 3 * np.log1p(whole * self._information[k].mean())) / 2

    def evaluate(self, k: int, eta: np.ndarray, change: np.ndarray | None = None) -> _RowTerms:
        block, y = self.block, self.block.cases.y
        if change is not None:
            eta = eta.copy()
            eta[k] += change
        scores = block.law.summed_scores(y, eta, block.shape, self.counted)
        if type(block.law) is Location:
            # The expected information is far cheaper, and smooth where a flexible density's is not.
            curvature = self.counted * np.exp(-2 * block.law.log_sd(eta, block.shape))
            if not block.law.has_normal_errors:
                curvature *= scores.eta[k] ** 2 @ self.counted / curvature.sum()
        else:
            curvature = self.counted * np.abs(block.law.curvature(y, eta, block.shape, k))
        return _RowTerms(eta, scores.log_density, scores.eta[k], curvature)

    def draw(self, k: int, point: _RowTerms, rng: np.random.Generator, adapt: bool) -> _RowTerms:
        regressors = self.regressors(k)
        if adapt or k not in self._information:
            self._information[k] = self._derivatives(point)[1]
        point = self._draw_intercepts(k, point, self.effects.slopes[k] @ regressors, rng, adapt)
        self._draw_regression(k, regressors, rng)
        self._trade_with_twins(k, regressors, rng)
        if adapt or k not in self._anchors:
            shrinkage = np.mean(1 / (1 + self._information[k] * self.effects.sd[k] ** 2))
            # Plain steps are slow for effects that are much shrunk, and that matters unless they vanish.
            chance = float(0.2 + 4 * shrinkage**2 * (1 - shrinkage))
            self._anchors[k] = _Anchor(self.block.params, self.effects.values[k].copy(), chance)
        # The dearer moves are made as often as they are needed, and always at the start.
        is_new, self._sweeps = self._sweeps < 2 * len(self.effects.sd), self._sweeps + 1
        chance, move = rng.random() * (not is_new), partial(self._move_collapsed, k, rng=rng, adapt=adapt)
        with_sd = self._is_shrunk and chance < self._anchors[k].chance
        with_coefficients = self._column is None and chance <= self._chance_against_slopes
        # Sampling weights count for the coefficients, but not for the effects' variance.
        if with_sd and self._is_weighted:
            point, with_sd = move(point, with_sd=True, with_coefficients=False), False
        if with_sd or with_coefficients:
            point = move(point, with_sd=with_sd, with_coefficients=self._column is None)
        return point

    def approximation(self, k: int) -> Callable[[np.random.Generator], None]:
        """Return a step for predictor `k`'s effects and their regression, under a normal likelihood.

        It reads no row, so the many steps that a variance needs to find its level are cheap.
        """
        gradient, curvature = self._derivatives(self.evaluate(k, self.block.eta))
        effects, self._information[k] = self.effects, curvature
        start = effects.values[k].copy()
        pull = gradient + curvature * start

        def step(rng: np.random.Generator) -> None:
            regressors, prior = self.regressors(k), effects.sd[k] ** -2
            precision, noise = curvature + prior, rng.standard_normal(len(pull))
            centre = effects.slopes[k] @ regressors
            drawn = (pull + prior * centre + noise * np.sqrt(precision)) / precision
            effects.values[k] = drawn.clip(start - _LONGEST_STEP, start + _LONGEST_STEP)
            # Effects that are yet to be drawn are all zero, and would get any slope at all.
            if regressors.any(axis=1).all():
                self._draw_regression(k, regressors, rng)

        return step

    def _free(self, k: int) -> np.ndarray:
        """Return each column's position among the block's parameters, or -1 if its coefficient is fixed."""
        regression = self.block.regression
        own = slice(k * regression.width, (k + 1) * regression.width)
        return np.where(regression.free[own], np.cumsum(regression.free)[own] - 1, -1)

    def _trade_with_twins(self, k: int, regressors: np.ndarray, rng: np.random.Generator) -> None:
        """Draw along the directions that leave every linear predictor as it is."""
        block, effects, prior = self.block, self.effects, self.block.regression.prior
        twins = self._twins[self._free(k)[self._twins] >= 0]
        if prior is None or not len(twins):
            return
        if self._column is None:
            changing = np.intersect1d(twins, self._changing)
            self._means[changing] = self._level_means(block.cases.columns[changing])
        levels = self._means[twins] if self._column is None else np.ones((1, len(self._sizes)))
        positions, weighted = self._free(k)[twins], levels / effects.sd[k] ** 2
        root = inverse_root(weighted @ levels.T + prior.precision[np.ix_(positions, positions)])
        pull = weighted @ (effects.values[k] - effects.slopes[k] @ regressors)
        change = root @ (
            (pull + prior.evaluate(block.params)[1][positions]) @ root + rng.standard_normal(len(twins))
        )
        block.params = block.params.copy()
        block.params[positions] += change
        effects.values[k] -= change @ levels

    def _draw_intercepts(
        self, k: int, point: _RowTerms, centre: np.ndarray, rng: np.random.Generator, adapt: bool
    ) -> _RowTerms:
        """Propose a Newton step plus noise for each cluster, which is exact for normal errors."""
        prior, current = self.effects.sd[k] ** -2, self.effects.values[k]

        def newton(at: _RowTerms, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            (gradient, curvature), pull = self._derivatives(at), prior * (values - centre)
            precision = curvature + prior
            value = self._sums(at.density) - pull * (values - centre) / 2
            return (
                value,
                values + np.clip((gradient - pull) / precision, -_LONGEST_STEP, _LONGEST_STEP),
                precision,
            )

        (value, mean, precision), noise = newton(point, current), rng.standard_normal(len(current))
        proposal = mean + noise / np.sqrt(precision)
        moved = self._moved(k, point, proposal)
        new_value, new_mean, new_precision = newton(moved, proposal)
        gain = new_value - value + 0.5 * np.log(new_precision / precision)
        gain += 0.5 * (noise**2 - new_precision * (current - new_mean) ** 2)
        # Far from the mode the way back is unlikely, so warm-up takes any great climb.
        accept = (gain > -rng.standard_exponential(len(gain))) | (adapt & (new_value > value + 5))
        self.effects.values[k] = np.where(accept, proposal, current)
        if accept.all():
            return moved
        by_row = accept[self.codes]
        return _RowTerms(*(np.where(by_row, new, old) for new, old in zip(moved, point, strict=True)))

    def _draw_regression(self, k: int, regressors: np.ndarray, rng: np.random.Generator) -> None:
        """Draw the regression's slopes, and then its sd. Each is proposed as under a flat prior."""
        if not self._is_shrunk:
            return
        effects, values = self.effects, self.effects.values[k]

        def is_accepted(slopes: np.ndarray, sd: float) -> bool:
            gain = self._log_prior(k, regressors, slopes, sd)
            gain -= self._log_prior(k, regressors, effects.slopes[k], effects.sd[k])
            return gain >= 0 or gain > -rng.standard_exponential()

        if len(regressors):
            weighted = regressors / effects.sd[k] ** 2
            root = inverse_root(weighted @ regressors.T + _PRIOR_PRECISION * np.eye(len(regressors)))
            slopes = root @ (weighted @ values @ root + rng.standard_normal(len(root)))
            if is_accepted(slopes, effects.sd[k]):
                effects.slopes[k] = slopes
        errors = values - effects.slopes[k] @ regressors
        sd = np.sqrt((errors @ errors + 1e-8) / rng.chisquare(max(len(errors) - 1, 1)))
        if sd < _LARGEST_SD and is_accepted(effects.slopes[k], sd):
            effects.sd[k] = max(sd, self._least_sd(k, regressors))

    def _moved(
        self, k: int, point: _RowTerms, values: np.ndarray, change: np.ndarray | float = 0
    ) -> _RowTerms:
        """Return the rows' terms if the effects had other `values`, and the predictor a further `change`."""
        return self.evaluate(
            k, point.eta, self._scaled((values - self.effects.values[k])[self.codes]) + change
        )

    def _move_collapsed(
        self,
        k: int,
        point: _RowTerms,
        rng: np.random.Generator,
        adapt: bool,
        *,
        with_sd: bool,
        with_coefficients: bool,
    ) -> _RowTerms:
        """Redraw the effects' regression, with its sd or the block's coefficients or both.

        The proposal integrates the effects out of a normal approximation about the anchor, and keeps each at
        its quantile of its own posterior. For normal errors it is exact.
        """
        block, effects, anchor, prior = (
            self.block,
            self.effects,
            self._anchors[k],
            self.block.regression.prior,
        )
        assert prior is not None
        regressors, free = self.regressors(k), (self._free(k) >= 0) & with_coefficients
        positions, count = self._free(k)[free], len(regressors)
        weights = block.cases.weights if with_coefficients else self.counted
        if with_coefficients:
            self._means[self._changing] = self._level_means(block.cases.columns[self._changing])
        columns = block.cases.columns[int(not free[0]) :] if free[1:].all() else block.cases.columns[free]
        columns, means = columns[: len(positions)], self._means[free]

        def params_at(slopes: np.ndarray) -> np.ndarray:
            params = block.params.copy()
            params[positions] = anchor.params[positions] + slopes[count:]
            return params

        def log_prior(slopes: np.ndarray, sd: float) -> float:
            value = (
                prior.evaluate(params_at(slopes))[0] - _PRIOR_PRECISION * slopes[:count] @ slopes[:count] / 2
            )
            return value + self._log_prior(k, regressors, slopes[:count], sd)

        # A level's part of a coefficient's change counts as its effect, whose regression then has it too.
        slopes, sd = np.r_[effects.slopes[k], (block.params - anchor.params)[positions]], effects.sd[k]
        at = self._moved(k, point, anchor.values, -slopes[count:] @ columns)
        scores, curvatures = weights * at.score, weights * at.curvature
        gradient = np.bincount(self.codes, self._scaled(scores))
        curvature = np.bincount(self.codes, self._scaled(curvatures, 2))
        precision = _PRIOR_PRECISION * np.eye(len(slopes))
        precision[count:, count:] = prior.precision[np.ix_(positions, positions)]
        if with_coefficients:
            precision[count:, count:] += self._within_product(k, columns, means, curvatures, adapt)
        pull = columns @ scores - means @ gradient + prior.evaluate(params_at(0 * slopes))[1][positions]
        levels = NormalLevels(
            gradient + curvature * anchor.values,
            curvature,
            np.vstack([regressors, means]),
            np.r_[np.zeros(count), pull],
            precision,
        )

        bounds = (self._least_sd(k, regressors), _LARGEST_SD) if with_sd else None
        new_slopes, new_sd = levels.step(sd, bounds, rng)
        (mean, spread), (new_mean, new_spread) = levels.given(slopes, sd), levels.given(new_slopes, new_sd)
        totals = effects.values[k] + slopes[count:] @ means
        new_totals = new_mean + (totals - mean) * new_spread / spread
        values = new_totals - new_slopes[count:] @ means
        moved = self._moved(k, point, values, (new_slopes - slopes)[count:] @ columns)
        climb = (
            (moved.density - point.density) @ weights + log_prior(new_slopes, new_sd) - log_prior(slopes, sd)
        )
        expected = levels.log_likelihood(new_totals, new_slopes) - levels.log_likelihood(totals, slopes)
        # Far from the mode the approximation is poor, so warm-up takes any great climb that it foresaw.
        if not (climb - expected > -rng.standard_exponential() or (adapt and climb > expected / 2 > 5)):
            return point
        block.params, effects.values[k], effects.slopes[k] = params_at(new_slopes), values, new_slopes[:count]
        effects.sd[k] = max(new_sd, self._least_sd(k, regressors))
        return moved

    def _within_product(
        self, k: int, columns: np.ndarray, means: np.ndarray, curvatures: np.ndarray, adapt: bool
    ) -> np.ndarray:
        """Return the coefficients' information from variation within levels."""
        # In large data it hardly changes, and any fixed one gives a valid proposal.
        if adapt or not self.block.is_nearly_normal or k not in self._within_products:
            self._within_products[k] = np.zeros((len(columns), len(columns)))
            for rows in (slice(first, first + _CHUNK) for first in range(0, len(curvatures), _CHUNK)):
                centred = columns[:, rows] - means.take(self.codes[rows], 1)
                self._within_products[k] += gram(centred.T, curvatures[rows])
        return self._within_products[k]


def _between_share(columns: np.ndarray, means: np.ndarray, sizes: np.ndarray, chosen: np.ndarray) -> float:
    """Return the largest share of variance that a combination of the `chosen` columns has between levels."""
    centre = means[chosen] @ sizes / sizes.sum()
    total = (columns @ columns.T)[np.ix_(chosen, chosen)] - sizes.sum() * np.outer(centre, centre)
    between = gram(means[chosen].T - centre, sizes)
    return float(
        np.linalg.eigvals(np.linalg.pinv(total, 1e-10, hermitian=True) @ between).real.max(initial=0)
    )


def _new_directions(columns: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return orthogonal rows of mean square one that span what `columns` add to `known`, largest first."""
    if len(known):
        columns = columns - np.linalg.lstsq(known.T, columns.T, rcond=None)[0].T @ known
    if not len(columns):
        return columns
    variances, axes = np.linalg.eigh(columns @ columns.T / columns.shape[1])
    kept = np.flatnonzero(variances > 1e-8)[::-1]
    return (axes[:, kept] / np.sqrt(variances[kept])).T @ columns


def _is_level_mean(column: np.ndarray, means: np.ndarray, codes: np.ndarray) -> bool:
    """Whether a column is constant within levels. A few rows settle that for most columns."""
    return all(np.allclose(column[rows], means[codes[rows]]) for rows in (slice(200), slice(None)))
