"""Results of inverse-probability weighted and doubly robust fits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from smmissing.data.design import Design, Rows
from smmissing.data.sampling import Sampling
from smmissing.numerics.response import Step
from smmissing.results.balance import balance_table
from smmissing.results.base import ResultParts, Results
from smmissing.results.records import Description, Estimates

if TYPE_CHECKING:
    from typing_extensions import Unpack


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

    def results(self, sampling: Sampling) -> Results:
        step = self.step
        if not sampling.is_simple or len(step.blocks) > 1 or np.ndim(step.inflation):
            cov = sampling.covariance(step.blocks)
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


class BalanceStep(NamedTuple):
    """The `rows` of `design` that are at risk, with their weights before and after one response model."""

    design: Design
    rows: Rows
    everyone: np.ndarray
    staying: np.ndarray


@dataclass(frozen=True, eq=False)
class Weighting:
    """What a result keeps of its response models: a few numbers per row, and nothing per row and column.

    Attributes
    ----------
    to_series : callable
        Spreads a number for each row of the analysis over the user's rows.
    inverse, probability, sampling : ndarray
        The inverse-probability weights, the probabilities of being observed, and the sampling weights.
    """

    to_series: Callable[[np.ndarray, str], pd.Series]
    inverse: np.ndarray
    probability: np.ndarray
    sampling: np.ndarray
    results: Mapping[str, Results]
    steps: Mapping[str, BalanceStep]

    @property
    def effective_n(self) -> float:
        total = self.inverse * self.sampling
        return float(total.sum() ** 2 / (total @ total))

    @property
    def statistics(self) -> dict[str, float | str]:
        return {
            "Response probability": f"{np.nanmin(self.probability):.3g} to {np.nanmax(self.probability):.3g}",
            "Largest weight": f"{self.inverse.max():.3g}",
            "Effective sample size": f"{self.effective_n:.0f}",
        }

    def balance(self) -> pd.DataFrame:
        tables, columns = {}, ["all", "observed", "observed_weighted", "smd_before", "smd_after"]
        for label, (design, rows, everyone, staying) in self.steps.items():
            before = everyone * (staying > 0), everyone
            tables[label] = balance_table(
                design.matrix(rows), design.names, before, (staying, everyone), ("observed", "all")
            )[columns]
        if len(tables) > 1:
            return pd.concat(tables, names=["step"])
        return next(iter(tables.values()), pd.DataFrame(columns=columns))


@dataclass(frozen=True, eq=False)
class WeightingOptions:
    """The options of ipw or dr, from which margins stack the same nuisance models."""

    method: str
    response: str | Mapping[str, str] | None = None
    cov_type: str | None = None
    by_pattern: bool | None = None
    truncate: float | None = None
    delta: Mapping[str, Any] | None = None
    working: str | Mapping[str, str] | None = None


class WeightedResults(Results):
    """A result that also has its weights, its response model and their diagnostics.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("ipw")
    >>> result.balance().columns[-2:].tolist()
    ['smd_before', 'smd_after']
    >>> figure = result.plot_weights()
    """

    def __init__(
        self,
        estimates: Estimates,
        description: Description,
        weighting: Weighting,
        options: WeightingOptions,
        **parts: Unpack[ResultParts],
    ) -> None:
        super().__init__(estimates, description, **parts)
        self.weighting, self.options = weighting, options

    @property
    def weights(self) -> pd.Series:
        """One over each row's probability of being complete, and zero for an incomplete row.

        With repeated measures, the probability is that of staying until the row's visit. It has the input's
        length and index. Sampling weights are not included.
        """
        return self.weighting.to_series(self.weighting.inverse, "weight").fillna(0.0)

    @property
    def response_probabilities(self) -> pd.Series:
        """Each row's fitted probability of being complete; NaN where that depends on an unseen value."""
        return self.weighting.to_series(self.weighting.probability, "probability")

    @property
    def effective_n(self) -> float:
        """Kish's effective sample size of the complete rows, sampling weights included."""
        return self.weighting.effective_n

    @property
    def response_results(self) -> Results | dict[str, Results] | None:
        """The response model's result: a dict by variable if sequential, None if nothing is missing."""
        results = self.weighting.results
        return dict(results) if len(results) > 1 else next(iter(results.values()), None)

    def balance(self) -> pd.DataFrame:
        """Compare the observed rows with all rows at risk, before and after weighting.

        Returns
        -------
        DataFrame
            For each column of the response model, three means and two standardised differences. A
            sequential model has these for each step.
        """
        return self.weighting.balance()

    def plot_probabilities(self, ax: Any = None) -> Any:
        """Draw the fitted probabilities of complete and of incomplete rows, and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.weights import plot_probabilities

        return plot_probabilities(self.weighting.probability, self.weighting.inverse > 0, ax=ax)

    def plot_weights(self, ax: Any = None) -> Any:
        """Draw the complete rows' weights, and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.weights import plot_weights

        weights = self.weighting.inverse
        return plot_weights(weights[weights > 0], self.effective_n, ax=ax)

    def plot_balance(self, ax: Any = None) -> Any:
        """Draw `balance`, and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.weights import plot_balance

        return plot_balance(self.balance(), ax=ax)
