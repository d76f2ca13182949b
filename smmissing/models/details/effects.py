"""Results for a treatment effect: its scales, and the overlap and balance behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from smmissing.data.design import Design
from smmissing.data.expression import Values
from smmissing.numerics.response import Step
from smmissing.results import layout
from smmissing.results.balance import balance_table
from smmissing.results.base import Details, Results
from smmissing.results.hypotheses import critical_value, ratio, two_sided_pvalue
from smmissing.results.records import Table
from smmissing.results.weighted import ResponseFit
from smmissing.weighting.treatment import EffectEstimator, Weighed

_ARMS = ("untreated", "treated")


class EffectDetails(Details):
    """The effect, and the mean outcome without (``mean[0]``) and with (``mean[1]``) treatment.

    Diagnostics are computed when asked for. With imputation they describe the first completed data set.
    """

    no_exponent = "A difference of means cannot be exponentiated. effects() gives the ratios."

    @property
    def _estimator(self) -> EffectEstimator:
        assert isinstance(self.result.analysis, EffectEstimator)
        return self.result.analysis

    def _values(self) -> Values:
        return {} if self.result.completions is None else self.result.completions.values(0)

    def _notes(self) -> Sequence[str]:
        extras = self.result.extras
        repaired = [" ".join(map(str, np.ravel(each["notes"]))) for each in extras if np.size(each["notes"])]
        if not repaired or self.result.completions is None:
            return []
        return [f"Note, in {len(repaired)} of the {len(extras)} imputations: {repaired[0]}"]

    def _weigh(self) -> tuple[Weighed, np.ndarray, np.ndarray]:
        """The fitted models, the inverse-probability weights, and the sampling weights."""
        weighed, sampling = self._estimator.weigh(self._values()), self._estimator.sampling.row_weights
        weights = np.minimum(weighed.weights.values, weighed.weights.cap)
        return weighed, weights, sampling

    def effects(self, alpha: float = 0.05) -> pd.DataFrame:
        """The effect on each scale that suits the outcome.

        Returns
        -------
        DataFrame
            With the columns of `to_frame`. A binary outcome has the risk difference, risk ratio and odds
            ratio; a count or a positive one, the difference and the ratio. Ratios are tested, and their
            intervals made, on the log scale. One whose means are out of range is NaN.
        """
        family, means = self._estimator.family.name, self.result.estimates.params[1:]
        prefix = "risk " * (family == "binomial")
        with np.errstate(all="ignore"):
            scales = {f"{prefix}difference": (means, np.ones(2))}
            if family != "gaussian":
                scales[f"{prefix}ratio"] = np.log(means), 1 / means
            if family == "binomial":
                scales["odds ratio"] = logit(means), 1 / (means * (1 - means))
            centre = np.array([value[1] - value[0] for value, _ in scales.values()])
            centre[~np.isfinite(centre)] = np.nan
            rows = np.nan_to_num(
                [[0, -slope[0], slope[1]] for _, slope in scales.values()], posinf=0, neginf=0
            )
        error, df = np.sqrt(self.result.estimates.variances(rows)), self.result.estimates.df_rule.each(rows)
        half, statistic = critical_value(alpha, df) * error, ratio(centre, error)
        table = np.array([centre, centre - half, centre + half])
        with np.errstate(over="ignore"):
            table[:, 1:] = np.exp(table[:, 1:])
        columns = {
            "estimate": table[0],
            "std_error": error * np.r_[1, table[0, 1:]],
            "statistic": statistic,
            "df": df,
            "p_value": two_sided_pvalue(statistic, df),
            "conf_low": table[1],
            "conf_high": table[2],
        }
        return pd.DataFrame(columns, index=pd.Index(scales, name="effect"))

    def _tables(self, alpha: float) -> Sequence[Table]:
        ratios = self.effects(alpha).iloc[1:]
        return [layout.coefficients(ratios, alpha, "estimate", title="Ratios")] if len(ratios) else []

    @property
    def weights(self) -> pd.Series:
        """Each row's inverse-probability weight, less any sampling weight; zero if it lacks the outcome."""
        return self._estimator.source.to_series(self._weigh()[1], "weight", fill=0.0)

    @property
    def propensity(self) -> pd.Series:
        """Each row's fitted probability of treatment."""
        return self._estimator.source.to_series(self._weigh()[0].propensity, "propensity")

    def _nuisance(self, label: str, outcome: str, design: Design, step: Step) -> Results:
        everyone, estimator = np.ones(len(self._estimator.source), dtype=bool), self._estimator
        fit = ResponseFit(
            outcome, self.result.description.helpers[label], design.names, step, everyone, design
        )
        return fit.results(estimator.sampling)

    @property
    def treatment_results(self) -> Results:
        """The logistic model for treatment."""
        control, name = self._weigh()[0].control, self._estimator.treatment.name
        flipped = replace(control, gamma=-control.gamma)
        fit = self._nuisance("Treatment model", name, self._estimator.treatment_model, flipped)
        return Results(fit.estimates, replace(fit.description, title="Treatment model", outcome=name))

    @property
    def response_results(self) -> Results | None:
        """The logistic model for the outcome being observed; None if there is none."""
        step, estimator = self._weigh()[0].response, self._estimator
        if step is None or estimator.response_model is None:
            return None
        return self._nuisance("Response model", estimator.outcome.name, estimator.response_model, step)

    def balance(self) -> pd.DataFrame:
        """Compare the treated with the untreated, before and after weighting.

        Returns
        -------
        DataFrame
            For each column of either formula, four means and two standardised differences.
        """
        (weighed, weights, sampling), design = self._weigh(), self._estimator.confounders
        before = sampling * weighed.treated, sampling * ~weighed.treated
        X = design.matrix(values=self._values())
        return balance_table(X, design.names, before, (before[0] * weights, before[1] * weights), _ARMS[::-1])

    def overlap(self) -> pd.DataFrame:
        """Describe the propensities and the weights of each arm.

        Returns
        -------
        DataFrame
            The rows, the propensity's quantiles, the rows outside the other arm's range of it, the largest
            weight, and Kish's effective sample size.
        """
        weighed, weights, sampling = self._weigh()
        table = {}
        for label, rows in zip(_ARMS, (~weighed.treated, weighed.treated), strict=True):
            own, other, total = (
                weighed.propensity[rows],
                weighed.propensity[~rows],
                (weights * sampling)[rows],
            )
            quantiles = np.quantile(own, [0, 0.05, 0.5, 0.95, 1])
            table[label] = {
                "rows": len(own),
                **dict(zip(("min", "5%", "median", "95%", "max"), quantiles, strict=True)),
                "outside": int(((own < other.min()) | (own > other.max())).sum()),
                "largest_weight": weights[rows].max(),
                "effective_n": total.sum() ** 2 / (total @ total),
            }
        return pd.DataFrame.from_dict(table, orient="index")

    def plot_overlap(self, ax: Any = None) -> Any:
        """Draw the propensities of the treated and of the untreated, and return the figure."""
        from smmissing.plots.weights import plot_probabilities

        weighed, labels = self._weigh()[0], ("Treated", "Untreated")
        xlabel = "Fitted probability of treatment"
        return plot_probabilities(weighed.propensity, weighed.treated, labels=labels, xlabel=xlabel, ax=ax)

    def plot_balance(self, ax: Any = None) -> Any:
        """Draw `balance`, and return the figure."""
        from smmissing.plots.weights import plot_balance

        return plot_balance(self.balance(), ax=ax)
