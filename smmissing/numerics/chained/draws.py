"""Drawing a column from a design: by matching, by a sequence of logistic regressions, or within brackets.

The first two fit to rows with exponential weights, the Bayesian bootstrap (Rubin 1981). That carries the
uncertainty of the fit into the imputations without assuming that the model is true.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special, stats

from smmissing.numerics.chained.basis import Column, cross_products, ridge, with_ridge

_MOST_NEWTON_STEPS = 30
# The prior variance of a selected curve or product, on the log-odds scale, is one over this.
_SELECTED_PENALTY = 2.0


@dataclass(frozen=True, eq=False)
class Donors:
    """Observed `values`, to be predicted as normal scores or, if `is_raw`, as they are."""

    values: np.ndarray
    column: Column
    is_raw: bool = False

    def scaled(self, values: np.ndarray) -> np.ndarray:
        return (self.column.standardised if self.is_raw else self.column.scores)(values)

    @cached_property
    def target(self) -> np.ndarray:
        return self.scaled(self.values).astype(np.float32)

    @cached_property
    def _midpoints(self) -> np.ndarray:
        grid = self.scaled(self.column.distinct)
        return (grid[1:] + grid[:-1]) / 2

    def nearest(self, scaled: np.ndarray) -> np.ndarray:
        """Return the observed value nearest to each of some on the scale of `target`."""
        return self.column.distinct[np.searchsorted(self._midpoints, scaled)]


class Matching:
    """Predictive mean matching within strata of predicted spread.

    The mean alone would miss a column that enters an analysis as a square or a product: given the outcome,
    its spread then varies, and it may have two modes. A recipient has at least the `fewest` nearest donors.
    """

    def __init__(self, design: np.ndarray, donors: Donors, rng: np.random.Generator, fewest: int = 3) -> None:
        size = len(donors.values)
        weights = rng.standard_exponential(size, np.float32)
        weights /= weights.mean()
        precision = with_ridge(cross_products(design, weights), ridge(*design.shape))
        mean = np.linalg.solve(precision, design @ (weights * donors.target)).astype(np.float32)
        self._donors, self._means = donors, mean @ design
        spread = np.linalg.solve(precision, design @ (weights * np.abs(donors.target - self._means)))
        self._slopes = np.array([mean, spread], dtype=np.float32)
        # Systematic resampling: each donor stands in the pool about as often as its weight says.
        counts = np.diff((weights.cumsum(dtype=float) + rng.random()).astype(np.intp), prepend=0)
        pool = np.repeat(np.arange(size), counts)
        spreads = (self._slopes[1] @ design)[pool] + _jitter(len(pool), rng)
        strata = max(int(np.cbrt(size) / 1.2), 1) if size >= 50 else 1
        strata = max(min(strata, size // (4 * fewest)), 1)
        self._cuts = np.sort(spreads)[np.arange(1, strata) * len(pool) // strata]
        self._range = self._means.min() - 1.0, self._means.max() + 1.0
        keys = self._keys(self._means[pool], spreads, rng)
        order = keys.argsort()
        self._pool, keys = pool[order], keys[order]
        self._count = min(int(max(min(np.sqrt(size / strata) / 2, 10), fewest)), len(pool))
        self._borders = (keys[: -self._count] + keys[self._count :]) / 2

    def _keys(self, means: np.ndarray, spreads: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Lay the strata end to end, so that one search finds the nearest means in a stratum."""
        low, high = self._range
        strata = np.searchsorted(self._cuts, spreads)
        return means.clip(low, high) + _jitter(len(means), rng) + 3.0 * float(high - low) * strata

    def draw(self, design: np.ndarray, rng: np.random.Generator, repeats: tuple[int, ...] = ()) -> np.ndarray:
        """Return an observed value for each row of `design`, in an array of shape (*repeats, rows).

        Where donors run out, all of them lie to one side, so a donor's value is moved by the recipient's
        lead in prediction (Schenker and Taylor 1996). A point mass is a state in its own right, and stays.
        """
        means, spreads = self._slopes @ design
        keys = self._keys(means, spreads + _jitter(len(means), rng), rng)
        ranks = rng.integers(self._count, size=(*repeats, len(keys)))
        chosen = self._pool[np.searchsorted(self._borders, keys) + ranks]
        donors = self._donors
        donated, moved = donors.values[chosen], donors.target[chosen] + means - self._means[chosen]
        return np.where(np.isin(donated, donors.column.point_masses), donated, donors.nearest(moved))


def _jitter(size: int, rng: np.random.Generator) -> np.ndarray:
    """Noise that breaks ties at random, and hides the rounding of equal rows."""
    return 1e-3 * rng.random(size)


class SequentialLogits:
    """Decides each of `levels` in turn by a logistic regression: this one, or a later one?

    Terms after the first `n_main` were selected, and are shrunk more. `start` has the `slopes` of a similar
    fit.
    """

    def __init__(
        self,
        design: np.ndarray,
        values: np.ndarray,
        levels: np.ndarray,
        n_main: int,
        rng: np.random.Generator,
        start: np.ndarray | None = None,
    ) -> None:
        weights = rng.standard_exponential(len(values), np.float32) + np.float32(1e-6)
        self.levels, self.slopes = levels, np.zeros((len(levels) - 1, len(design)), np.float32)
        for k, level in enumerate(levels[:-1]):
            has_level = values == level
            share = has_level.mean()
            # A rare level informs its slopes as would far fewer rows.
            penalty = 0.25 + (ridge(len(design), 4 * share * (1 - share) * len(values)) - 0.25) / 4
            penalty[n_main:] += _SELECTED_PENALTY
            penalty[0] = 0
            self.slopes[k, 0] = special.logit(share)
            first = self.slopes[k] if start is None else start[k]
            self.slopes[k] = _logistic(design, has_level, weights, penalty, first)
            if k < len(levels) - 2:
                rest = np.flatnonzero(~has_level)
                design, values, weights = design.take(rest, axis=1), values[rest], weights[rest]

    def chances(self, design: np.ndarray) -> np.ndarray:
        """Return each level's probability, with shape (levels, rows)."""
        odds, ones = (self.slopes @ design).astype(float).clip(-30, 30), np.ones((1, design.shape[1]))
        return np.vstack([special.expit(odds), ones]) * np.vstack(
            [ones, special.expit(-odds).cumprod(axis=0)]
        )

    def draw(
        self, design: np.ndarray, rng: np.random.Generator, weights: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Return a level for each row of `design`, its chances multiplied by `weights` (levels, rows)."""
        ends = (self.chances(design) * weights).cumsum(axis=0)
        return self.levels[(ends[:-1] <= rng.random(design.shape[1]) * ends[-1]).sum(axis=0)]


def _logistic(
    design: np.ndarray, events: np.ndarray, weights: np.ndarray, penalty: np.ndarray, slopes: np.ndarray
) -> np.ndarray:
    """Maximise a penalised logistic likelihood, to a small fraction of a standard error.

    `fit_glm` would refuse separation, and would spend most of its time on digits that are not needed here.
    """
    signs = np.where(events, 1, -1).astype(np.float32)

    def assess(slopes: np.ndarray) -> tuple[np.ndarray, float]:
        right = special.expit(signs * (slopes @ design)).clip(1e-30)
        return right, float(penalty @ slopes**2 / 2 - (weights * np.log(right)).sum(dtype=float))

    (right, loss), precision = assess(slopes), None
    for _ in range(_MOST_NEWTON_STEPS):
        score = design @ (weights * signs * (1 - right)) - penalty * slopes
        if precision is not None and score @ (step := np.linalg.solve(precision, score)) < 0.5:
            return (slopes + step).astype(np.float32)
        precision = with_ridge(cross_products(design, weights * right * (1 - right)), penalty + 1e-6)
        step = np.linalg.solve(precision, score).astype(np.float32)
        for _ in range(_MOST_NEWTON_STEPS):
            right, new_loss = assess(slopes + step)
            if new_loss <= loss + 0.1:
                break
            step /= 2
        slopes, loss = slopes + step, new_loss
    return slopes


class BracketedNormal:
    """A normal regression of `values`, or of their logarithm, drawn from its posterior.

    No donor lies beyond a top code, so matching cannot serve there. With the bracketed rows among `values`,
    at their present draws, this is data augmentation for interval regression (Chib 1992).
    """

    def __init__(
        self, design: np.ndarray, values: np.ndarray, is_log: bool, rng: np.random.Generator
    ) -> None:
        has_zero = is_log and values.min() <= 0
        self.is_log, self.shift = is_log, float(np.quantile(values[values > 0], 0.05)) if has_zero else 0.0
        size, target = len(values), self._scaled(values)
        centre, spread = target.mean(), target.std() or 1.0
        target = ((target - centre) / spread).astype(np.float32)
        precision = with_ridge(cross_products(design), ridge(*design.shape))
        slopes = np.linalg.solve(precision, design @ target)
        squares = np.square(target - slopes @ design).sum() + 1e-6
        self._sd = spread * np.sqrt(squares / rng.chisquare(max(size - len(design), size / 2)))
        noise = np.linalg.solve(np.linalg.cholesky(precision).T, rng.standard_normal(len(design)))
        self._slopes, self._centre = spread * slopes + self._sd * noise, centre

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(values.clip(0) + self.shift) if self.is_log else values

    def _scores(self, design: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (self._scaled(values) - self._centre - self._slopes @ design) / self._sd

    def draw(
        self, design: np.ndarray, rng: np.random.Generator, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """Return a value within each row's limits."""
        low, high = self._scores(design, lower), self._scores(design, upper)
        with np.errstate(invalid="ignore"):
            scores = stats.truncnorm.ppf(rng.random(len(low)), low, high)
        cells = self._centre + self._slopes @ design + self._sd * scores
        cells = np.exp(cells) - self.shift if self.is_log else cells
        return np.where(low < high, cells, lower).clip(lower, upper)

    def log_likelihood(self, design: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
        """Return that of what was recorded: a bracket, or a value where the two ends are equal."""
        low, high = self._scores(design, lower), self._scores(design, upper)
        exact = lower == upper
        jacobian = self._scaled(lower[exact]).sum() if self.is_log else 0.0
        chances = special.ndtr(high[~exact]) - special.ndtr(low[~exact])
        densities = stats.norm.logpdf(low[exact]).sum() - exact.sum() * np.log(self._sd) - jacobian
        return float(densities + np.log(chances + 1e-12).sum())
