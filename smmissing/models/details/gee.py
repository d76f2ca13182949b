"""Results of generalised estimating equations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.visits.panel import Panel
from smmissing.numerics.correlation import correlation_matrix
from smmissing.results.balance import balance_table
from smmissing.results.base import Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.weighted import WeightedResults, Weighting


class GEEResults(Results):
    """A marginal model's estimates, with its working covariance.

    Attributes
    ----------
    scale : float
        The dispersion; 1 for the binomial, Poisson and negative binomial families.
    """

    def __init__(
        self, *arguments: Any, correlation: tuple[str, Any], scale: float, visits: Sequence[Any], **rest: Any
    ) -> None:
        super().__init__(*arguments, **rest)
        self.scale, self._correlation, self._visits = scale, correlation, list(visits)

    @property
    def working_correlation(self) -> pd.DataFrame:
        """The estimated working correlation of the visits."""
        matrix = correlation_matrix(*self._correlation, len(self._visits))
        return pd.DataFrame(matrix, index=self._visits, columns=self._visits)


class PooledGEEResults(ImputedResults):
    """GEE estimates pooled over imputations."""

    model: Any

    def __init__(self, *arguments: Any, visits: Sequence[Any], **rest: Any) -> None:
        super().__init__(*arguments, **rest)
        self._visits = list(visits)

    @property
    def scale(self) -> float:
        """The dispersion, averaged over the imputations."""
        return float(np.mean([analysis[3] for analysis in self.analyses]))

    @property
    def working_correlation(self) -> pd.DataFrame:
        """The working correlation of the visits, averaged over the imputations."""
        value = np.mean([analysis[2] for analysis in self.analyses], axis=0)
        matrix = correlation_matrix(self.model.cov_struct, value, len(self._visits))
        return pd.DataFrame(matrix, index=self._visits, columns=self._visits)


@dataclass(frozen=True, eq=False)
class DropoutWeighting(Weighting):
    """Weights on the grid: ``after`` has those of the visit before and of the visit itself.

    Each design holds only the cells that its mask marks.
    """

    panel: Panel

    def balance(self) -> pd.DataFrame:
        tables = {}
        for label, (design, at_risk) in self.designs.items():
            everyone, staying = (weights[at_risk] for weights in self.after)
            before = everyone * (staying > 0), everyone
            table = balance_table(
                design.matrix(), design.names, before, (staying, everyone), ("observed", "all")
            )
            tables[label] = table[["all", "observed", "observed_weighted", "smd_before", "smd_after"]]
        if not tables:
            return super().balance()
        return pd.concat(tables, names=["step"]) if len(tables) > 1 else next(iter(tables.values()))


class WeightedGEEResults(GEEResults, WeightedResults):
    """GEE estimates with dropout weights. ``response_results`` is a dict if a first visit was missed."""

    _weighting: DropoutWeighting

    @property
    def weights(self) -> pd.Series:
        """One over the probability of staying until each row's visit, and zero for a missed visit."""
        return self._weighting.panel.to_series(self._weighting.after[-1], "weight").fillna(0.0)

    @property
    def response_probabilities(self) -> pd.Series:
        """The fitted probability of staying until each row's visit; NaN after the first missed one."""
        return self._weighting.panel.to_series(self._weighting.probability, "probability")
