"""A factor's likelihood as a function of its random effects for one set of levels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from smmissing.distributions.location import Location
from smmissing.joint.sampling.parameters import GibbsBlock


class RowTerms(NamedTuple):
    """Linear predictors, with each row's log density and its derivatives in one of them.

    `curvature` is a scalar if all rows share it.
    """

    eta: np.ndarray
    density: np.ndarray
    score: np.ndarray
    curvature: np.ndarray


class LevelSums:
    """Sums values over each level's rows, under fixed `weights`."""

    def __init__(self, codes: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights
        self._matrix = sparse.csc_array((weights, codes, np.arange(len(codes) + 1))).tocsr()
        self.totals = self._matrix @ np.ones(len(codes))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self._matrix @ values if values.ndim else values * self.totals

    def means(self, columns: np.ndarray) -> np.ndarray:
        """Return level means of shape (columns, levels), which are zero in a level without weight."""
        sums = np.array([self._matrix @ column for column in columns]).reshape(-1, len(self.totals))
        return sums / np.where(self.totals > 0, self.totals, 1)


class Levels:
    """The rows' level `codes`, and the sums over them that all the factors share."""

    def __init__(self, codes: np.ndarray) -> None:
        self.codes, self.plain = codes, LevelSums(codes, np.ones(len(codes)))

    def under(self, weights: np.ndarray) -> LevelSums:
        return self.plain if (weights == 1).all() else LevelSums(self.codes, weights)


class LevelLikelihood:
    """The `counted` rows of `block`, with an intercept for each level, or else a slope of one `column`.

    Attributes
    ----------
    sums : LevelSums
        Over the counted rows, without sampling weights.
    is_quadratic : bool
        Whether the effects' conditional posterior is normal.
    """

    def __init__(self, block: GibbsBlock, levels: Levels, counted: np.ndarray, column: int | None) -> None:
        self.block, self.levels, self.column, self.sums = block, levels, column, levels.under(counted)
        self.is_quadratic = type(block.law) is Location and block.law.is_plain
        regression = block.regression
        positions = np.where(regression.free, np.cumsum(regression.free) - 1, -1)
        #: By predictor and column, the coefficient's position among the parameters, or -1 if it is fixed.
        self.positions = positions[: regression.n_coefficients].reshape(-1, regression.width)

    def at(self, k: int, eta: np.ndarray) -> RowTerms:
        law, y, shape, counted = self.block.law, self.block.cases.y, self.block.shape, self.sums.weights
        scores = law.summed_scores(y, eta, shape, counted)
        if type(law) is Location:
            # The expected information is far cheaper, and smooth where a flexible density's is not.
            curvature = np.exp(-2 * law.log_sd(eta, shape))
            if not law.has_normal_errors:
                curvature *= scores.eta[k] ** 2 @ counted / (curvature * counted).sum()
        else:
            curvature = np.abs(
                law.curvature(y, eta, shape, k) if scores.curvature is None else scores.curvature
            )
        return RowTerms(eta, scores.log_density, scores.eta[k], curvature)

    def moved(self, k: int, point: RowTerms, steps: np.ndarray, change: np.ndarray | None = None) -> RowTerms:
        """Return the rows' terms if the effects took `steps`, and predictor `k` a further `change`."""
        eta = point.eta.copy()
        eta[k] += self._scaled(steps.take(self.levels.codes))
        if change is not None:
            eta[k] += change
        return self.at(k, eta)

    def derivatives(self, at: RowTerms, sums: LevelSums | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the log likelihood's gradient and curvature in each level's effect."""
        sums = sums or self.sums
        return sums(self._scaled(at.score)), sums(self._scaled(at.curvature, 2))

    def _scaled(self, values: np.ndarray, power: int = 1) -> np.ndarray:
        return values if self.column is None else values * self.block.cases.columns[self.column] ** power
