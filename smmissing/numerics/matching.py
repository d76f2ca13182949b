"""Chained equations by predictive mean matching, on arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack

# Variables that the others explain this well would hold each other in place, so they are drawn as a block.
_TIED_R2, _MOST_TIED = 0.9, 6
_SPIKE = 0.05


@dataclass(frozen=True, eq=False)
class Column:
    """A variable with NaN where missing. A nominal one holds the codes 0 to ``n_levels - 1``."""

    values: np.ndarray
    n_levels: int = 0

    @cached_property
    def missing(self) -> np.ndarray:
        return np.flatnonzero(np.isnan(self.values))

    @cached_property
    def observed(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.values))

    @cached_property
    def rarest_first(self) -> np.ndarray:
        return np.bincount(self.values[self.observed].astype(np.intp)).argsort(kind="stable")

    @property
    def width(self) -> int:
        return max(self.n_levels - 1, 1)

    @cached_property
    def _standardisation(self) -> tuple[float, float]:
        seen = self.values[self.observed]
        is_indicator = ((seen == seen.min()) | (seen == seen.max())).all()
        return seen.mean(), (np.ptp(seen) or 1.0) if is_indicator else seen.std()

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return predictors of shape (rows, width): a standard score, or all levels but the commonest."""
        if self.n_levels:
            return values[:, None] == self.rarest_first[:-1]
        centre, spread = self._standardisation
        return ((values - centre) / spread)[:, None]

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The observed values, the midpoints between them, and those that many rows share."""
        values, counts = np.unique(self.values[self.observed], return_counts=True)
        return values, (values[:-1] + values[1:]) / 2, values[counts > max(_SPIKE * counts.sum(), 2)]

    def moved(self, donated: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return the observed values nearest to `donated` plus `gaps`, the recipients' lead in prediction.

        Where donors run out, all of them lie to one side, and their values as they are would bias the slopes.
        A value that many rows share is a state in its own right, and stays.
        """
        values, midpoints, spikes = self._distinct
        nearest = values[np.searchsorted(midpoints, donated + gaps * self._standardisation[1])]
        return np.where(np.isin(donated, spikes), donated, nearest) if len(spikes) else nearest

    def decode(self, scores: np.ndarray) -> np.ndarray:
        """Return the values that have these standard scores."""
        centre, spread = self._standardisation
        return centre + spread * scores


class Frame:
    """Completed predictors, an intercept first, with their cross-products kept up to date."""

    def __init__(self, columns: Sequence[Column], cells: Sequence[np.ndarray]) -> None:
        self.columns, self.cells = columns, list(cells)
        ends = np.cumsum([1, *(column.width for column in columns)])
        self.spans = [np.arange(start, stop) for start, stop in pairwise(ends)]
        self.matrix = np.ones((len(columns[0].values), ends[-1]))
        for column, span, imputed in zip(columns, self.spans, cells, strict=True):
            values = column.values.copy()
            values[column.missing] = imputed
            self.matrix[:, span] = column.encode(values)
        self.products = self.matrix.T @ self.matrix

    def split(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that lack a variable, and the cross-products of the rows that have it."""
        lacking = self.matrix[self.columns[position].missing]
        return lacking, self.products - lacking.T @ lacking

    def store(
        self, position: int, cells: np.ndarray, lacking: np.ndarray, observed_products: np.ndarray
    ) -> None:
        """Adopt a variable's new `cells`, given what `split` returned."""
        column, span = self.columns[position], self.spans[position]
        self.cells[position] = cells
        lacking[:, span] = self.matrix[column.missing[:, None], span] = column.encode(cells)
        self.products[span] = observed_products[span] + lacking[:, span].T @ lacking
        self.products[:, span] = self.products[span].T

    def others(self, positions: Sequence[int]) -> np.ndarray:
        """Return the predictors that belong to none of the variables at `positions`."""
        kept = np.ones(self.matrix.shape[1], dtype=bool)
        for position in positions:
            kept[self.spans[position]] = False
        return np.flatnonzero(kept)


def regress(
    products: np.ndarray, predictors: np.ndarray, target: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return ridge coefficients, the Cholesky factor of their precision, and the residual sum of squares.

    The ridge is slight until the predictors are nearly as many as the rows. It also copes with collinearity.
    """
    size = len(predictors)
    ridge = np.r_[0, np.full(size - 1, 0.25 + size * (size / products[0, 0]) ** 2)]
    precision, cross = products[predictors[:, None], predictors], products[predictors, target]
    precision[np.diag_indices(size)] += ridge
    root = lapack.dpotrf(precision)[0]
    coefficients = lapack.dpotrs(root, cross)[0]
    return coefficients, root, max(products[target, target] - coefficients @ cross, 0.0)


def match(donors: np.ndarray, recipients: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each recipient's predicted mean, the position of a donor with a similar one.

    Donors are first resampled, since which values occur near a mean is itself uncertain. A recipient then
    takes one of the nearest, or of all those that it ties with.
    """
    resample = rng.integers(len(donors), size=len(donors))
    # Single precision restores the ties between equal rows that rounding breaks.
    means, wanted = donors.astype(np.float32)[resample], recipients.astype(np.float32)
    order, queue = means.argsort(), wanted.argsort()
    means, wanted = means[order], wanted[queue]
    count = min(int(np.clip(np.sqrt(len(means)) / 2, 3, 10)), len(means))
    first = np.searchsorted((means[:-count] + means[count:]) / 2, wanted)
    last = first + count
    low, high = np.searchsorted(means, wanted, "left"), np.searchsorted(means, wanted, "right")
    is_tied = high - low >= count
    first, last = np.where(is_tied, low, first), np.where(is_tied, high, last)
    chosen = np.empty(len(wanted), dtype=np.intp)
    chosen[queue] = resample[order[first + (rng.random(len(wanted)) * (last - first)).astype(np.intp)]]
    return chosen


class ChainedEquations:
    """One Markov chain on the missing values.

    Parameters
    ----------
    columns : sequence of Column
    cells : sequence of ndarray
        Each column's current values in its missing rows.
    tied : sequence of int
        Variables to draw as a block: each without the later ones, in rows that lack those.
    """

    def __init__(
        self, columns: Sequence[Column], cells: Sequence[np.ndarray], tied: Sequence[int] = ()
    ) -> None:
        self.frame = Frame(columns, cells)
        incomplete = [k for k, column in enumerate(columns) if len(column.missing)]
        self.order = [k for k in incomplete if k not in tied] + list(tied)
        self._groups = {k: list(self._recipients(k, tied)) for k in incomplete}

    def _recipients(self, position: int, tied: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield sets of a variable's missing cells, each with the predictors that it may use."""
        columns, rows = self.frame.columns, self.frame.columns[position].missing
        later = np.array(tied[list(tied).index(position) + 1 :] if position in tied else [], dtype=int)
        pattern = sum((np.isnan(columns[k].values[rows]) << bit for bit, k in enumerate(later)), 0 * rows)
        for code in np.unique(pattern):
            unknown = later[(code >> np.arange(len(later))) & 1 == 1]
            yield np.flatnonzero(pattern == code), self.frame.others([position, *unknown])

    def sweep(self, rng: np.random.Generator) -> None:
        for position in self.order:
            lacking, products = self.frame.split(position)
            cells = np.empty(len(lacking))
            for which, predictors in self._groups[position]:
                cells[which] = self._draw(position, which, predictors, products, rng)
            self.frame.store(position, cells, lacking, products)

    def _draw(
        self,
        position: int,
        which: np.ndarray,
        predictors: np.ndarray,
        products: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        column, span = self.frame.columns[position], self.frame.spans[position]
        donors, recipients = column.observed, column.missing[which]
        if not column.n_levels:
            means = self._means(products, predictors, span[0], rng)
            chosen = donors[match(means[donors], means[recipients], rng)]
            return column.moved(column.values[chosen], means[recipients] - means[chosen])
        # Levels have no order to match on, so each is decided in turn: this one, or one of the commoner ones?
        drawn, open_cells = np.full(len(which), float(column.rarest_first[-1])), np.arange(len(which))
        for level, target in zip(column.rarest_first[:-1], span, strict=True):
            means, has_level = self._means(products, predictors, target, rng), column.values[donors] == level
            takes_level = has_level[match(means[donors], means[recipients[open_cells]], rng)]
            drawn[open_cells[takes_level]], open_cells = level, open_cells[~takes_level]
            if not len(open_cells):
                break
            settled, donors = self.frame.matrix[donors[has_level]], donors[~has_level]
            products = products - settled.T @ settled
        return drawn

    def _means(
        self, products: np.ndarray, predictors: np.ndarray, target: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return every row's predicted mean, under coefficients drawn from their posterior."""
        estimate, root, squares = regress(products, predictors, target)
        sd = np.sqrt(squares / rng.chisquare(max(products[0, 0] - len(predictors), products[0, 0] / 2)))
        coefficients = np.zeros(self.frame.matrix.shape[1])
        coefficients[predictors] = (
            estimate + sd * lapack.dtrtrs(root, rng.standard_normal(len(predictors)))[0]
        )
        return self.frame.matrix @ coefficients

    def find_tied(self) -> list[int]:
        """Return the incomplete variables that the others all but determine, best observed first."""
        explained = {}
        for position in self.order:
            products, predictors = self.frame.split(position)[1], self.frame.others([position])
            span, count = self.frame.spans[position], products[0, 0]
            total = (products[span, span] - products[0, span] ** 2 / count).sum()
            residual = sum(regress(products, predictors, target)[2] for target in span)
            explained[position] = 1 - residual / total * count / max(count - len(predictors), 1)
        tied = sorted((k for k in explained if explained[k] > _TIED_R2), key=explained.__getitem__)[
            -_MOST_TIED:
        ]
        return sorted(tied, key=lambda k: (len(self.frame.columns[k].missing), k)) if len(tied) > 1 else []


def random_donors(columns: Sequence[Column], rng: np.random.Generator) -> list[np.ndarray]:
    """Return an observed value, drawn at random, for every missing cell."""
    return [column.values[rng.choice(column.observed, len(column.missing))] for column in columns]
