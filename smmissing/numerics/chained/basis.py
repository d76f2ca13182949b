"""Columns as predictors: main effects, the pieces of curves, and their products."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy.special import ndtri

#: A column's position, and one of its features.
Feature = tuple[int, int]
#: A product of features. The intercept is ``()``.
Term = tuple[Feature, ...]

# The features of a number. All but the first two are functions of its normal score, and so resist outliers.
LINEAR, CLIPPED, SCORE, DISTANCE, UPPER, LOWER, SQUARE, MODE = range(8)
_SCORE_KNOTS = 200
_POINT_MASS = 0.05


class Column:
    """What the observed values of a variable show: its levels, or its scale and normal scores.

    Attributes
    ----------
    distinct, counts : ndarray
        The observed values in order, and how often each occurs.
    is_discrete : bool
        Whether the features are indicators: of each level but the commonest.
    """

    def __init__(self, observed: np.ndarray, is_nominal: bool = False) -> None:
        self.distinct, self.counts = np.unique(observed, return_counts=True)
        self.is_discrete = is_nominal or len(self.distinct) <= 2
        self.centre, self.spread = observed.mean(), observed.std() or 1.0

    @cached_property
    def rarest_first(self) -> np.ndarray:
        return self.distinct[self.counts.argsort(kind="stable")]

    @cached_property
    def point_masses(self) -> np.ndarray:
        """The values that many rows share, and far more than share the next ones."""
        padded = np.r_[0, self.counts, 0]
        is_peak = self.counts > 2 * np.maximum(padded[:-2], padded[2:])
        return self.distinct[is_peak & (self.counts > max(_POINT_MASS * self.counts.sum(), 2))]

    @property
    def main(self) -> range:
        """The features of the main effect."""
        return range(len(self.distinct) - 1 if self.is_discrete else 1)

    @property
    def curves(self) -> range:
        """The features that bend the main effect."""
        return range(0) if self.is_discrete else range(SCORE, MODE + bool(len(self.point_masses)))

    @property
    def factors(self) -> range:
        """The features that enter products."""
        return self.main if self.is_discrete else range(CLIPPED, UPPER)

    @cached_property
    def _score_table(self) -> tuple[np.ndarray, np.ndarray]:
        shares = self.counts / self.counts.sum()
        scores = ndtri(shares.cumsum() - shares / 2)
        scores -= scores @ shares
        scores /= np.sqrt(scores**2 @ shares) or 1.0
        knots = np.searchsorted(scores, np.linspace(scores[0], scores[-1], _SCORE_KNOTS))
        knots = np.unique(knots) if len(scores) > _SCORE_KNOTS else np.arange(len(scores))
        return self.distinct[knots], scores[knots]

    def scores(self, values: np.ndarray) -> np.ndarray:
        """Return normal scores, by interpolation among the observed values."""
        return np.interp(values, *self._score_table)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.spread

    def features(self, which: Sequence[int], values: np.ndarray) -> np.ndarray:
        """Return some features at `values`, centred, with shape (features, rows)."""
        if self.is_discrete:
            shares = np.sort(self.counts)[which] / self.counts.sum()
            if len(self.distinct) == 2:
                # A straight line through the two values, so that a mean in between has a meaning.
                rare, common = self.rarest_first
                return ((values - common) / (rare - common) - shares[:, None]).astype(np.float32)
            return ((values == self.rarest_first[which, None]) - shares[:, None]).astype(np.float32)
        features = self._uncentred(which, values)
        features -= self._means[which, None]
        return features

    @cached_property
    def _means(self) -> np.ndarray:
        return (self._uncentred(range(MODE + 1), self.distinct) @ self.counts / self.counts.sum()).astype(
            "f4"
        )

    def _uncentred(self, which: Sequence[int], values: np.ndarray) -> np.ndarray:
        linear = self.standardised(values)
        score = self.scores(values) if max(which) >= SCORE else linear
        pieces = {
            LINEAR: lambda: linear,
            CLIPPED: lambda: linear.clip(-4, 4),
            SCORE: lambda: score,
            DISTANCE: lambda: np.abs(score),
            UPPER: lambda: np.maximum(score, 1),
            LOWER: lambda: np.minimum(score, -1),
            SQUARE: lambda: score**2,
            MODE: lambda: values == self.distinct[self.counts.argmax()],
        }
        return np.array([pieces[k]() for k in which], dtype=np.float32)


class Frame:
    """Completed columns. A feature is computed when first asked for, and then kept up to date.

    Single precision halves the time, and its rounding is far below the noise of imputation.
    """

    def __init__(self, columns: Sequence[Column], values: Sequence[np.ndarray]) -> None:
        self.columns, self.values = columns, list(values)
        self._features: list[dict[int, np.ndarray]] = [{} for _ in columns]

    def __len__(self) -> int:
        return len(self.values[0])

    def take(self, rows: np.ndarray) -> Frame:
        return Frame(self.columns, [values[rows] for values in self.values])

    def store(self, position: int, rows: np.ndarray, cells: np.ndarray) -> None:
        """Give a column new values in some rows. Arrays that were handed in or out stay as they are."""
        self.values[position] = self.values[position].copy()
        self.values[position][rows] = cells
        if kept := self._features[position]:
            features = self.columns[position].features(list(kept), cells)
            for whole, part in zip(kept.values(), features, strict=True):
                whole[rows] = part

    def main_terms(self, predictors: Iterable[int]) -> list[Term]:
        """Return an intercept and the main effects."""
        return [(), *(((position, k),) for position in predictors for k in self.columns[position].main)]

    def design(self, terms: Sequence[Term], rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the terms, with shape (terms, rows)."""
        needed = {feature for term in terms for feature in term}
        new: dict[int, list[int]] = {}
        for position, k in needed:
            if k not in self._features[position]:
                new.setdefault(position, []).append(k)
        for position, which in new.items():
            features = self.columns[position].features(which, self.values[position])
            self._features[position].update(zip(which, features, strict=True))
        taken = {(position, k): self._features[position][k][rows] for position, k in needed}
        design = np.empty((len(terms), len(self) if isinstance(rows, slice) else len(rows)), np.float32)
        for row, term in zip(design, terms, strict=True):
            row[:] = taken[term[0]] if term else 1
            for feature in term[1:]:
                row *= taken[feature]
        return design


def cross_products(design: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the weighted cross-products of a design of shape (terms, rows), in double precision."""
    products = np.zeros((len(design), len(design)))
    for first in range(0, design.shape[1], 4096):
        block = design[:, first : first + 4096]
        block = block if weights is None else block * np.sqrt(weights[first : first + 4096])
        products += block @ block.T
    return products


def ridge(size: int, rows: float) -> np.ndarray:
    """Return a penalty for each of `size` terms, the first an intercept.

    It is slight until the terms are nearly as many as the rows, and it copes with collinearity.
    """
    return np.r_[0, np.full(size - 1, 0.25 + size * min(size / rows, 2) ** 2)]


def with_ridge(products: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Add the penalty, and enough to outweigh the rounding of single precision."""
    return products + np.diag(penalty + 2e-6 * products.diagonal())


def least_squares(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the ridge coefficients of `targets`, which has shape (rows,) or (targets, rows)."""
    precision = with_ridge(cross_products(design), ridge(*design.shape))
    return np.linalg.solve(precision, design @ targets.T).T.astype(np.float32)
