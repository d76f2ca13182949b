"""Results of inverse-probability weighted and doubly robust fits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.design import Design
from smmissing.data.source import Source
from smmissing.numerics.response import Step, Weights
from smmissing.numerics.sandwich import sandwich
from smmissing.results.balance import balance_table
from smmissing.results.base import Results
from smmissing.results.records import Description, Estimates


@dataclass(frozen=True, eq=False)
class ResponseFit:
    """One fitted response model, for the observation of `variables` among the rows `at_risk`.

    `names` label its coefficients, and `design` has the columns that its weights should balance.
    """

    variables: str
    text: str
    names: Sequence[str]
    step: Step
    at_risk: np.ndarray
    design: Design

    def results(self, weighted: bool, groups: np.ndarray | None) -> Results:
        step, size = self.step, len(self.at_risk)
        if weighted or groups is not None or len(step.blocks) > 1:
            cov = sandwich(step.blocks, groups=groups, cluster_factor=True, size=size).cov
        else:
            cov = np.linalg.inv(-step.blocks[0].jacobian[step.name])
        kept = np.flatnonzero(step.transform.any(axis=1)).tolist()
        transform, names = step.transform[kept], [self.names[j] for j in kept]
        description = Description(
            title="Response model",
            method="ml",
            formula=self.text,
            outcome=f"observed({self.variables})" if self.variables else "pattern",
            family="binomial",
            link="logit",
            nobs=int(self.at_risk.sum()) - step.certain,
            exponentiated="odds ratio",
        )
        return Results(Estimates(names, transform @ step.gamma, transform @ cov @ transform.T), description)


@dataclass(frozen=True, eq=False)
class Weighting:
    """What a result keeps of its response model: a few numbers per row, and nothing per row and column."""

    source: Source
    after: Sequence[np.ndarray]
    probability: np.ndarray
    sampling: np.ndarray
    results: Mapping[str, Results]
    designs: Mapping[str, tuple[Design, np.ndarray]]

    @classmethod
    def of(
        cls,
        source: Source,
        weights: Weights,
        probability: np.ndarray,
        fits: Mapping[str, ResponseFit],
        sampling: np.ndarray | None,
        groups: np.ndarray | None,
    ) -> Weighting:
        results = {fit.variables: fit.results(sampling is not None, groups) for fit in fits.values()}
        designs = {fit.variables: (fit.design, fit.at_risk) for fit in fits.values()}
        return cls(
            source,
            weights.after,
            probability,
            weights.after[0] if sampling is None else sampling,
            results,
            designs,
        )

    @property
    def effective_n(self) -> float:
        total = self.after[-1] * self.sampling
        return float(total.sum() ** 2 / (total @ total))

    @property
    def statistics(self) -> dict[str, float | str]:
        return {
            "Response probability": f"{np.nanmin(self.probability):.3g} to {np.nanmax(self.probability):.3g}",
            "Largest weight": f"{self.after[-1].max():.3g}",
            "Effective sample size": f"{self.effective_n:.0f}",
        }

    def balance(self) -> pd.DataFrame:
        tables = {}
        for k, (variables, (design, at_risk)) in enumerate(self.designs.items()):
            rows = np.flatnonzero(at_risk)
            everyone, staying = ((self.sampling * self.after[j])[rows] for j in (k, k + 1))
            before = everyone * (staying > 0), everyone
            table = balance_table(
                design.matrix(rows), design.names, before, (staying, everyone), ("observed", "all")
            )
            tables[variables] = table[["all", "observed", "observed_weighted", "smd_before", "smd_after"]]
        if len(tables) > 1:
            return pd.concat(tables, names=["step"])
        empty = pd.DataFrame(columns=["all", "observed", "observed_weighted", "smd_before", "smd_after"])
        return next(iter(tables.values()), empty)


@dataclass(frozen=True, eq=False)
class WeightingOptions:
    """The options of a weighted regression, from which its margins stack the same helper models."""

    response: Any
    cov_type: str
    by_pattern: bool | None
    truncate: float | None
    delta: Any
    working: Any = None


class WeightedResults(Results):
    """A result that also has its weights, its response model and their diagnostics."""

    def __init__(
        self,
        estimates: Estimates,
        description: Description,
        weighting: Weighting,
        options: WeightingOptions | None = None,
        **parts: Any,
    ) -> None:
        super().__init__(estimates, description, **parts)
        self._weighting, self._options = weighting, options

    @property
    def weights(self) -> pd.Series:
        """One over each row's probability of being complete, and zero for an incomplete row.

        It has the input's length and index. Sampling weights are not included.
        """
        return self._weighting.source.to_series(self._weighting.after[-1], "weight", fill=0.0)

    @property
    def response_probabilities(self) -> pd.Series:
        """Each row's fitted probability of being complete; NaN where that depends on an unseen value."""
        return self._weighting.source.to_series(self._weighting.probability, "probability")

    @property
    def effective_n(self) -> float:
        """Kish's effective sample size of the complete rows, sampling weights included."""
        return self._weighting.effective_n

    @property
    def response_results(self) -> Any:
        """The response model's result: a dict by variable if sequential, None if nothing is missing."""
        results = self._weighting.results
        return dict(results) if len(results) > 1 else next(iter(results.values()), None)

    def balance(self) -> pd.DataFrame:
        """Compare the observed rows with all rows at risk, before and after weighting.

        Returns
        -------
        DataFrame
            For each column of the response model, three means and two standardised differences. A
            sequential model has these for each step.
        """
        return self._weighting.balance()

    def plot_probabilities(self, ax: Any = None) -> Any:
        """Draw the fitted probabilities of complete and of incomplete rows, and return the figure."""
        from smmissing.plots.weights import plot_probabilities

        return plot_probabilities(self._weighting.probability, self._weighting.after[-1] > 0, ax=ax)

    def plot_weights(self, ax: Any = None) -> Any:
        """Draw the complete rows' weights, and return the figure."""
        from smmissing.plots.weights import plot_weights

        weights = self._weighting.after[-1]
        return plot_weights(weights[weights > 0], self.effective_n, ax=ax)

    def plot_balance(self, ax: Any = None) -> Any:
        """Draw `balance`, and return the figure."""
        from smmissing.plots.weights import plot_balance

        return plot_balance(self.balance(), ax=ax)
