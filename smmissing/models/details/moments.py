"""Results for means, covariances and correlations."""

from __future__ import annotations

import numpy as np
import pandas as pd

from smmissing.results.base import Details
from smmissing.results.derived import FISHER, derive


class MomentDetails(Details):
    """Parameters ``mean[a]`` and ``cov[a, b]``, as vectors and matrices.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.mvn(smm.datasets.load("airquality"), ["Ozone", "Temp"]).fit()
    >>> result.correlations().estimate.round(2).tolist()
    [0.7]
    """

    @property
    def _columns(self) -> list[str]:
        return [name[5:-1] for name in self.result.estimates.names if name.startswith("mean[")]

    @property
    def mean(self) -> pd.Series:
        """The means."""
        return pd.Series(self.result.estimates.params[: len(self._columns)].copy(), index=self._columns)

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance matrix of the variables."""
        return self._symmetric(self.result.estimates.params[len(self._columns) :], 0)

    @property
    def corr(self) -> pd.DataFrame:
        """The correlation matrix of the variables."""
        return self._symmetric(self.correlations()["estimate"].to_numpy(), 1)

    def _symmetric(self, triangle: np.ndarray, above: int) -> pd.DataFrame:
        columns = self._columns
        matrix, upper = np.eye(len(columns)), np.triu_indices(len(columns), above)
        matrix[upper] = matrix.T[upper] = triangle
        return pd.DataFrame(matrix, index=columns, columns=columns)

    def correlations(self, alpha: float = 0.05) -> pd.DataFrame:
        """Each correlation with its standard error and interval.

        Under ml, tests and intervals are made on Fisher's z scale.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.

        Returns
        -------
        DataFrame
            One row for each pair, labelled ``corr[a, b]``.
        """
        columns = self._columns
        position = np.zeros((len(columns), len(columns)), dtype=int)
        position[np.triu_indices(len(columns))] = np.arange(len(columns), len(self.result.estimates.names))
        a, b = np.triu_indices(len(columns), 1)
        shared, first, second = position[a, b], position[a, a], position[b, b]

        def value(params: np.ndarray) -> np.ndarray:
            return params[..., shared] / np.sqrt(params[..., first] * params[..., second])

        def jacobian(params: np.ndarray) -> np.ndarray:
            slopes, pairs = np.zeros((len(a), len(params))), np.arange(len(a))
            slopes[pairs, shared] = 1 / np.sqrt(params[first] * params[second])
            for variance in (first, second):
                slopes[pairs, variance] = -0.5 * value(params) / params[variance]
            return slopes

        labels = [f"corr[{columns[i]}, {columns[j]}]" for i, j in zip(a, b, strict=True)]
        return derive(self.result, value, jacobian, FISHER, alpha).set_axis(labels)
