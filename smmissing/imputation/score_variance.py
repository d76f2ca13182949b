"""The variance of the clusters' scores that imputations fail to reproduce.

Real clusters differ in their slopes, trends and spreads more than any imputation model allows. Completed
clusters are then too alike, and Rubin's rules give errors that are too small (Robins and Wang 2000). Hidden
values show by how much: the variance of the augmented weighting estimator is computed from their true
scores, less what the model expects it to be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smmissing.data.sampling import Sampling
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.sandwich import cluster_sums
from smmissing.numerics.scaling import gram
from smmissing.numerics.tilting import whitener_of

# As shares of a contrast's variance. The least is within a standard error's Monte Carlo error.
_LEAST, _MOST = 0.1, 3.0
_MOST_OPTIMISM = 2.0


class Hidden(NamedTuple):
    """The rows that were hidden in one imputation, which may repeat.

    Attributes
    ----------
    odds, chances : ndarray
        Their odds of lacking what was hidden, and their chances of being picked.
    losses : ndarray of shape (draws, rows, equations)
        Their true scores less those of successive fresh draws, times their sampling weights.
    """

    rows: np.ndarray
    odds: np.ndarray
    chances: np.ndarray
    losses: np.ndarray

    @property
    def gaps(self) -> np.ndarray:
        """Each row's part in the gap between the true and the imputed scores of the incomplete rows."""
        return self.losses.mean(axis=0) * (self.odds / self.chances)[:, None]


def variance_and_shortfall(sampling: Sampling, scores: np.ndarray, hidden: Hidden) -> np.ndarray:
    """Return the variance of one imputation's summed `scores`, and what is missing from it.

    The second has a mean of zero if the imputation model is true, whatever the odds.
    """
    # A row that stands for many would make it erratic. The posterior of the gap allows for such rows.
    rows, odds, chances, losses = hidden = hidden._replace(odds=np.minimum(hidden.odds, 1))
    gaps, variance = cluster_sums(hidden.gaps, rows, len(scores)), sampling.meat(scores)
    across_rows = sampling.meat(scores + gaps) - variance - gram(gaps)
    # Two draws tell a row's true squared error from the model's variance.
    middle, half, weights = (losses[0] + losses[-1]) / 2, (losses[0] - losses[-1]) / 2, odds / chances
    within_rows = gram(middle, weights * odds) - gram(half, weights * (4 + 3 * odds))
    return np.array([variance, across_rows + within_rows])


def optimism(model: SequentialModel, targets: Sequence[str]) -> float:
    """Return how much larger errors are in missing rows than in hidden ones, which the effects have seen.

    This is the factor (n + k) / (n - k) of the final prediction error (Akaike 1970).
    """
    slopes = max(len(factor.varying_columns) for factor in model.factors)
    effects = (1 + slopes) * sum(codes.max() + 1 for codes in model.level_sets)
    seen = np.mean([len(factor.examples) for factor in model.factors if factor.target in targets])
    return float(min((seen + effects) / max(seen - effects, 1), _MOST_OPTIMISM))


def root_of_shortfall(variance: np.ndarray, shortfall: np.ndarray, df: float) -> np.ndarray:
    """Return a square root of `shortfall`, in the directions where it exceeds the noise of `variance`."""
    whitener = whitener_of(variance)
    shares, axes = np.linalg.eigh(whitener.T @ shortfall @ whitener)
    # Among many contrasts chance gives large shares of both signs, and the negative ones show how large.
    shares += shares.min(initial=0)
    is_material = shares > max(_LEAST, np.sqrt(2 / max(df, 1)))
    return variance @ whitener @ axes[:, is_material] * np.sqrt(np.minimum(shares[is_material], _MOST))
