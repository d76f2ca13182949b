"""Cluster effects that may be correlated with the covariates (Mundlak 1978).

A factor's intercepts are normal about a regression on the cluster means of its complete columns, and on the
other factors' intercepts, which stand for the cluster means of the incomplete ones. Slopes then rest on
variation within clusters, as those of a fixed-effects analysis do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from smmissing.distributions.location import Location
from smmissing.joint.sampling.parameters import GibbsBlock, inverse_root
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.scaling import gram

# On a standardised or logit scale, a larger sd means only that clusters never vary within.
_LARGEST_SD = 6.0
_PRIOR_PRECISION = 1e-2
_CLUSTERS_PER_REGRESSOR = 4
# The least residual variance, as a share of the sampling variance of one cluster's effect.
_OWN_SHARE = 0.3


@dataclass
class Effects:
    """Intercepts of shape (predictors, clusters), with each predictor's regression and residual sd.

    `crossed` holds the same for each further set of levels.
    """

    values: np.ndarray
    sd: np.ndarray
    slopes: list[np.ndarray]
    crossed: list[Effects] = field(default_factory=list)

    @classmethod
    def start(cls, block: GibbsBlock, sets: Sequence[np.ndarray]) -> Effects:
        count = 1 if isinstance(block.law, Location) else len(block.law.predictors)
        crossed = [cls.start(block, [codes]) for codes in sets[1:]]
        return cls(np.zeros((count, sets[0].max() + 1)), np.full(count, 0.5), [np.zeros(0)] * count, crossed)

    @property
    def sets(self) -> list[Effects]:
        return [self, *self.crossed]

    def on_rows(self, model: SequentialModel) -> np.ndarray:
        """Return the sum of all the sets, with shape (predictors, rows)."""
        parts = [
            own.values.take(codes, axis=1) for own, codes in zip(self.sets, model.level_sets, strict=True)
        ]
        return sum(parts[1:], parts[0])


class _Point(NamedTuple):
    """Linear predictors, with each row's log density and its derivatives in one of them."""

    eta: np.ndarray
    density: np.ndarray
    score: np.ndarray
    curvature: np.ndarray


class _Quadratic(NamedTuple):
    """A log posterior's value, gradient and curvature along some directions."""

    value: float
    gradient: np.ndarray
    precision: np.ndarray


class _LevelSet:
    """Samples one block's intercepts for one set of levels.

    Plain Gibbs steps stall when clusters are large, when the variance is small, or when covariates vary
    mostly between clusters. So the intercepts also move together with their regression and sd, and against
    the slopes (Yu and Meng 2011).
    """

    def __init__(
        self,
        block: GibbsBlock,
        effects: Effects,
        others: Sequence[Effects],
        codes: np.ndarray,
        counted: np.ndarray,
        is_complete: np.ndarray,
    ) -> None:
        self.block, self.effects, self.codes, self.counted = block, effects, codes, counted
        self._sizes, self._changing = np.bincount(codes), np.flatnonzero(~is_complete)
        self._information: dict[int, np.ndarray] = {}
        self._means = self._level_means(block.cases.columns)
        is_constant = np.array(
            [np.allclose(c, m[codes]) for c, m in zip(block.cases.columns, self._means, strict=True)]
        )
        room = max((len(self._sizes) - int(is_constant.sum())) // _CLUSTERS_PER_REGRESSOR - 1, 0)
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

    def evaluate(self, k: int, eta: np.ndarray, change: np.ndarray | None = None) -> _Point:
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
            curvature = np.abs(block.law.information(y, eta, block.shape, self.counted).eta[k, k])
        return _Point(eta, scores.log_density, scores.eta[k], curvature)

    def draw(self, k: int, point: _Point, rng: np.random.Generator, adapt: bool) -> _Point:
        regressors = self.regressors(k)
        if adapt or k not in self._information:
            self._information[k] = np.bincount(self.codes, point.curvature)
        point = self._draw_intercepts(k, point, self.effects.slopes[k] @ regressors, rng, adapt)
        self._draw_regression(k, regressors, rng)
        if adapt or rng.random() < 0.3:
            point = self._move_with_regression(k, point, regressors, rng, adapt)
        return self._move_against_slopes(k, point, regressors, rng, adapt)

    def _draw_intercepts(
        self, k: int, point: _Point, centre: np.ndarray, rng: np.random.Generator, adapt: bool
    ) -> _Point:
        """Propose a Newton step plus noise for each cluster, which is exact for normal errors."""
        prior, current = self.effects.sd[k] ** -2, self.effects.values[k]

        def newton(at: _Point, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            precision, pull = np.bincount(self.codes, at.curvature) + prior, prior * (values - centre)
            value = self._sums(at.density) - pull * (values - centre) / 2
            return value, values + np.clip((self._sums(at.score) - pull) / precision, -3, 3), precision

        (value, mean, precision), noise = newton(point, current), rng.standard_normal(len(current))
        proposal = mean + noise / np.sqrt(precision)
        moved = self.evaluate(k, point.eta, (proposal - current)[self.codes])
        new_value, new_mean, new_precision = newton(moved, proposal)
        gain = new_value - value + 0.5 * np.log(new_precision / precision)
        gain += 0.5 * (noise**2 - new_precision * (current - new_mean) ** 2)
        # Far from the mode the way back is unlikely, so warm-up takes any great climb.
        accept = (gain > -rng.standard_exponential(len(gain))) | (adapt & (new_value > value + 5))
        self.effects.values[k] = np.where(accept, proposal, current)
        if accept.all():
            return moved
        by_row = accept[self.codes]
        return _Point(*(np.where(by_row, new, old) for new, old in zip(moved, point, strict=True)))

    def _draw_regression(self, k: int, regressors: np.ndarray, rng: np.random.Generator) -> None:
        """Draw the regression's slopes, and then its sd under a flat prior."""
        effects, values = self.effects, self.effects.values[k]
        if len(regressors):
            weighted = regressors / effects.sd[k] ** 2
            root = inverse_root(weighted @ regressors.T + _PRIOR_PRECISION * np.eye(len(regressors)))
            effects.slopes[k] = root @ (weighted @ values @ root + rng.standard_normal(len(root)))
        errors = values - effects.slopes[k] @ regressors
        sd = np.sqrt((errors @ errors + 1e-8) / rng.chisquare(max(len(errors) - 1, 1)))
        if sd < _LARGEST_SD:
            effects.sd[k] = max(sd, self._least_sd(k, regressors))

    def _move_with_regression(
        self, k: int, point: _Point, regressors: np.ndarray, rng: np.random.Generator, adapt: bool
    ) -> _Point:
        """Redraw the regression and its sd given the standardised errors, carrying the intercepts along."""
        effects = self.effects
        errors = (effects.values[k] - effects.slopes[k] @ regressors) / effects.sd[k]
        directions, start = np.vstack([regressors, errors]), np.r_[effects.slopes[k], effects.sd[k]]
        ridge = np.r_[np.full(len(regressors), _PRIOR_PRECISION), 0.0]

        def posterior(at: _Point, step: np.ndarray) -> _Quadratic:
            now = start + step
            value = at.density @ self.counted - ridge @ now**2 / 2 if abs(now[-1]) < _LARGEST_SD else -np.inf
            precision = gram(directions.T, np.bincount(self.codes, at.curvature)) + np.diag(ridge + 1e-2)
            return _Quadratic(value, directions @ self._sums(at.score) - ridge * now, precision)

        point, step = self._step(
            k, point, posterior, lambda s: (s @ directions)[self.codes], len(start), rng, adapt
        )
        effects.values[k] += step @ directions
        effects.slopes[k], effects.sd[k] = (start + step)[:-1], abs(start[-1] + step[-1])
        effects.sd[k] = max(effects.sd[k], self._least_sd(k, regressors))
        return point

    def _move_against_slopes(
        self, k: int, point: _Point, regressors: np.ndarray, rng: np.random.Generator, adapt: bool
    ) -> _Point:
        """Redraw the block's coefficients, with each cluster's mean linear predictor held as it is."""
        block, effects, regression = self.block, self.effects, self.block.regression
        prior, free = regression.prior, regression.free[k * regression.width : (k + 1) * regression.width]
        if prior is None or not free.any():
            return point
        positions = np.cumsum(regression.free)[k * regression.width + np.flatnonzero(free)] - 1
        self._means[self._changing] = self._level_means(block.cases.columns[self._changing])
        means, tightness = self._means[free], effects.sd[k] ** -2
        # The regression takes up as much of the intercepts' change as it can. The rest is shrunk as they are.
        products = regressors @ regressors.T + 1e-6 * np.eye(len(regressors))
        taken = np.linalg.solve(products, regressors @ means.T).T
        left = (means - taken @ regressors) * (self._information[k] / (self._information[k] + tightness))
        means = taken @ regressors + left
        within = (block.cases.columns if free.all() else block.cases.columns[free]) - means.take(
            self.codes, 1
        )
        errors, weights = effects.values[k] - effects.slopes[k] @ regressors, block.cases.weights
        fixed = tightness * left @ left.T + _PRIOR_PRECISION * taken @ taken.T
        fixed += prior.precision[np.ix_(positions, positions)]

        def moved(step: np.ndarray) -> np.ndarray:
            params = block.params.copy()
            params[positions] += step
            return params

        def posterior(at: _Point, step: np.ndarray) -> _Quadratic:
            (value, gradient), slopes = prior.evaluate(moved(step))[:2], effects.slopes[k] - step @ taken
            now = errors - step @ left
            value += at.density @ weights - (tightness * now @ now + _PRIOR_PRECISION * slopes @ slopes) / 2
            pull = gradient[positions] + tightness * left @ now + _PRIOR_PRECISION * taken @ slopes
            precision = gram(within.T, weights * at.curvature) + fixed
            return _Quadratic(value, within @ (weights * at.score) + pull, precision)

        point, step = self._step(k, point, posterior, lambda s: s @ within, len(within), rng, adapt)
        block.params, effects.slopes[k] = moved(step), effects.slopes[k] - step @ taken
        effects.values[k] -= step @ means
        return point

    def _step(
        self,
        k: int,
        point: _Point,
        posterior: Callable[[_Point, np.ndarray], _Quadratic],
        change: Callable[[np.ndarray], np.ndarray],
        size: int,
        rng: np.random.Generator,
        adapt: bool,
    ) -> tuple[_Point, np.ndarray]:
        """Make a Metropolis-corrected Newton step with noise. Return the point reached, and the step."""
        here, noise = posterior(point, np.zeros(size)), rng.standard_normal(size)
        root = inverse_root(here.precision)
        step = root @ (here.gradient @ root + noise)
        moved = self.evaluate(k, point.eta, change(step))
        there = posterior(moved, step)
        if np.isfinite(there.value) and np.isfinite(there.precision).all():
            back = inverse_root(there.precision)
            miss = step + back @ (there.gradient @ back)
            gain = there.value - here.value + (noise @ noise - miss @ there.precision @ miss) / 2
            gain += np.log(np.diag(root) / np.diag(back)).sum()
            if gain > -rng.standard_exponential() or (adapt and there.value > here.value + 5 + size):
                return moved, step
        return point, np.zeros(size)


def _new_directions(columns: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return orthogonal rows of mean square one that span what `columns` add to `known`, largest first."""
    if len(known):
        columns = columns - np.linalg.lstsq(known.T, columns.T, rcond=None)[0].T @ known
    if not len(columns):
        return columns
    variances, axes = np.linalg.eigh(columns @ columns.T / columns.shape[1])
    kept = np.flatnonzero(variances > 1e-8)[::-1]
    return (axes[:, kept] / np.sqrt(variances[kept])).T @ columns


class RandomIntercepts:
    """Samples a block's intercepts, for every set of levels, and keeps their sum in the block's offset."""

    def __init__(
        self, model: SequentialModel, position: int, block: GibbsBlock, effects: Mapping[int, Effects]
    ) -> None:
        self.block, self.effects, self._model = block, effects[position], model
        layout, counted = block.factor.columns, model.counted(position).astype(float)
        terms = [layout.terms[k] for k in layout.term_of[: block.factor.width]]
        targets = {factor.target for factor in model.factors if len(factor.missing_rows)}
        is_complete = np.array([targets.isdisjoint(term.variables) for term in terms])
        self._sets = [
            _LevelSet(block, own, [each.sets[j] for each in effects.values()], codes, counted, is_complete)
            for j, (own, codes) in enumerate(zip(self.effects.sets, model.level_sets, strict=True))
        ]
        self.refresh()

    def refresh(self) -> None:
        """Pass changed intercepts on to the block."""
        offset = self.effects.on_rows(self._model)
        if self.block.factor.offset is not None:
            offset[0] += self.block.factor.offset
        self.block.cases = self.block.cases._replace(offset=offset)
        self.block.set(self.block.params)

    def draw(self, rng: np.random.Generator, adapt: bool = False) -> None:
        eta = self.block.eta
        for k in range(len(self.effects.sd)):
            point = self._sets[0].evaluate(k, eta)
            for levels in self._sets:
                point = levels.draw(k, point, rng, adapt)
            eta = point.eta
        self.refresh()

    def prior_gain(self, clusters: np.ndarray, shifts: Sequence[tuple[Effects, np.ndarray]]) -> np.ndarray:
        """Return this block's part of the log prior's gain, if `shifts` are taken from some effects."""
        levels, effects, gain = self._sets[0], self.effects, np.zeros(len(clusters))
        moves = {id(each): shift for each, shift in shifts}
        for k, (slopes, own) in enumerate(zip(effects.slopes, moves[id(effects)], strict=True)):
            errors = effects.values[k, clusters] - slopes @ levels.regressors(k)[:, clusters]
            sources = zip(slopes, levels.sources(k), strict=False)
            drift = sum(slope * moves[id(each)][j] for slope, (each, j) in sources if id(each) in moves)
            gain += own * (errors - (own - drift) / 2) / effects.sd[k] ** 2
        return gain


def random_intercepts(
    model: SequentialModel, blocks: Sequence[GibbsBlock], effects: Mapping[int, Effects]
) -> dict[int, RandomIntercepts]:
    """Return a sampler for each factor that varies within clusters, starting from any `effects` it has."""
    if model.groups is None:
        return {}
    started = {
        position: effects.get(position) or Effects.start(block, model.level_sets)
        for position, block in enumerate(blocks)
        if block.factor.random_intercepts and not block.factor.per_cluster
    }
    return {position: RandomIntercepts(model, position, blocks[position], started) for position in started}
