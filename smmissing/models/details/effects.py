"""Results for treatment effects: their scales, and the overlap and balance behind them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from smmissing.analysis.data_sets import completed_sets
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.errors import DataError
from smmissing.models.details.labels import flattened
from smmissing.numerics.treatment import TREATMENT
from smmissing.plots.canvas import plain
from smmissing.results import layout
from smmissing.results.balance import balance_table
from smmissing.results.base import Details, Results
from smmissing.results.hypotheses import critical_value, ratio, two_sided_pvalue
from smmissing.results.pooled import PooledResults
from smmissing.results.records import Description, Estimates, Table
from smmissing.results.weighted import ResponseFit
from smmissing.weighting.treatment import EffectEstimator

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class _Weighed(NamedTuple):
    """One data set, with its propensities and weights."""

    estimator: EffectEstimator
    values: Values
    is_in: np.ndarray
    propensities: np.ndarray
    weights: np.ndarray


def _average(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    first, *others = frames
    if not others:
        return first
    return pd.concat([first, *others]).groupby(level=list(range(first.index.nlevels)), sort=False).mean()


class EffectDetails(Details):
    """The effects, and the mean outcome under each treatment.

    Diagnostics are computed when asked for, and are averaged over any imputations.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ate("death ~ age", "qsmk ~ age", smm.datasets.load("nhefs"), family="binomial").fit()
    >>> round(float(result.effects().loc["risk ratio", "estimate"]), 2)
    0.97
    """

    no_exponent = "A difference of means cannot be exponentiated. effects() gives the ratios."

    @property
    def _estimator(self) -> EffectEstimator:
        assert isinstance(self.result.analysis, EffectEstimator)
        return self.result.analysis

    def _data_sets(self) -> Iterator[tuple[EffectEstimator, Values]]:
        for fit, values in completed_sets(self.result, len(self.result.extras)):
            estimator = fit.analysis
            assert isinstance(estimator, EffectEstimator)
            rows = np.flatnonzero(estimator.members(ALL_ROWS, values))
            yield estimator.take(rows), {name: column[rows] for name, column in values.items()}

    def _weighed(self) -> Iterator[_Weighed]:
        for (estimator, values), extras in zip(self._data_sets(), self.result.extras, strict=True):
            if estimator.learned:
                fitted = np.asarray(extras["propensities"]), np.asarray(extras["weights"])
            else:
                weights = estimator.weigh(values, [])
                fitted = weights.propensities.values, weights.values
            yield _Weighed(estimator, values, estimator.arms(values), *fitted)

    def _notes(self) -> Sequence[str]:
        extras = self.result.extras
        repaired = [" ".join(map(str, np.ravel(each["notes"]))) for each in extras if np.size(each["notes"])]
        if not repaired or self.result.completions is None:
            return []
        return [f"Note, in {len(repaired)} of the {len(extras)} imputations: {repaired[0]}"]

    def _by_treatment(self, table: Callable[[int], pd.DataFrame]) -> pd.DataFrame:
        """Stack a table for each treatment against the first, if there are several."""
        labels = self._estimator.treatment.labels
        tables = {labels[arm]: table(arm) for arm in range(1, len(labels))}
        return tables[labels[1]] if len(tables) == 1 else pd.concat(tables, names=["treatment"])

    def effects(self, alpha: float = 0.05) -> pd.DataFrame:
        """The effect on each scale that suits the outcome, for each treatment against the first.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.

        Returns
        -------
        DataFrame
            With the columns of `to_frame`. A binary outcome has the risk difference, risk ratio and odds
            ratio; a count or a positive one, the difference and the ratio. Ratios are tested, and their
            intervals made, on the log scale. One whose means are out of range is NaN.
        """
        return self._by_treatment(lambda arm: self._effects(arm, alpha))

    def _effects(self, arm: int, alpha: float) -> pd.DataFrame:
        estimates, family = self.result.estimates, self._estimator.family.name
        pair = len(estimates.names) // 2 + np.array([0, arm])
        means, prefix = estimates.params[pair], "risk " * (family == "binomial")
        with np.errstate(all="ignore"):
            scales = {f"{prefix}difference": (means, np.ones(2))}
            if family != "gaussian":
                scales[f"{prefix}ratio"] = np.log(means), 1 / means
            if family == "binomial":
                scales["odds ratio"] = logit(means), 1 / (means * (1 - means))
            centre = np.array([value[1] - value[0] for value, _ in scales.values()])
            centre[~np.isfinite(centre)] = np.nan
            rows = np.zeros((len(scales), len(estimates.names)))
            rows[:, pair] = np.nan_to_num(
                [slope * [-1, 1] for _, slope in scales.values()], posinf=0, neginf=0
            )
        error, df = np.sqrt(estimates.variances(rows)), estimates.df_rule.each(rows)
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
        ratios = self._by_treatment(lambda arm: self._effects(arm, alpha).iloc[1:])
        return (
            [layout.coefficients(flattened(ratios), alpha, "estimate", title="Ratios")] if len(ratios) else []
        )

    def _per_row(self, read: Callable[[_Weighed], np.ndarray]) -> pd.DataFrame:
        index = self._estimator.source.frame.index
        frame = _average(pd.DataFrame(read(each), each.estimator.source.rows) for each in self._weighed())
        return frame.reindex(range(len(index))).set_axis(index)

    @property
    def weights(self) -> pd.Series:
        """Each row's balancing weight, less any sampling weight; zero if it lacks the outcome."""
        return self._per_row(lambda each: each.weights)[0].fillna(0.0).rename("weight")

    @property
    def propensity(self) -> pd.Series | pd.DataFrame:
        """Each row's fitted probability of treatment; with several treatments, of each."""
        treatment, frame = self._estimator.treatment, self._per_row(lambda each: each.propensities)
        return (
            frame[1].rename("propensity") if treatment.is_binary else frame.set_axis(treatment.labels, axis=1)
        )

    def _pooled(self, fit: Callable[[EffectEstimator, Values], Results]) -> Results:
        first, *others = fits = [fit(*each) for each in self._data_sets()]
        if not others or any(each.estimates.names != first.estimates.names for each in others):
            return first
        params, covs = (
            np.array([getattr(each.estimates, name) for each in fits]) for name in ("params", "cov")
        )
        return PooledResults(first.estimates.names, params, covs, np.inf, first.description)

    @property
    def treatment_results(self) -> Results | None:
        """The logistic or multinomial model for treatment; None if a learner took its place."""
        return None if "treatment" in self._estimator.learned else self._pooled(self._treatment_results)

    def _treatment_results(self, estimator: EffectEstimator, values: Values) -> Results:
        fitted, treatment, sampling = (
            estimator.propensities(values, []),
            estimator.treatment,
            estimator.sampling,
        )
        (block,), own = fitted.blocks, estimator.treatment_model.names
        cov = (
            np.linalg.inv(-block.jacobian[TREATMENT]) if sampling.is_simple else sampling.covariance([block])
        )
        names = (
            own
            if treatment.is_binary
            else [f"{level}: {name}" for level in treatment.labels[1:] for name in own]
        )
        kept = np.flatnonzero(fitted.transform.any(axis=1))
        transform = fitted.transform[kept]
        description = Description(
            title=TREATMENT,
            method="ml",
            formula=self.result.description.helpers[TREATMENT],
            outcome=treatment.name,
            nobs=len(block.scores),
            exponentiated="odds ratio",
        )
        estimates = Estimates(
            [names[k] for k in kept], transform @ fitted.gamma, transform @ cov @ transform.T
        )
        return Results(estimates, description)

    @property
    def response_results(self) -> Results | None:
        """The logistic model for the outcome being observed; None if there is none."""
        is_absent = self._estimator.response_model is None or "response" in self._estimator.learned
        return None if is_absent else self._pooled(self._response_results)

    def _response_results(self, estimator: EffectEstimator, values: Values) -> Results:
        step, design = estimator.response(values, [])[1], estimator.response_model
        assert step is not None and design is not None
        text, everyone = (
            self.result.description.helpers["Response model"],
            np.ones(estimator.nobs, dtype=bool),
        )
        return ResponseFit(estimator.outcome.name, text, design.names, step, everyone, design).results(
            estimator.sampling
        )

    def balance(self) -> pd.DataFrame:
        """Compare each treatment's rows with the control's, before and after weighting.

        Returns
        -------
        DataFrame
            For each column of either formula, four means and two standardised differences.
        """
        labels = ("treated", "untreated") if self._estimator.treatment.is_binary else ("own", "first")

        def table(each: _Weighed) -> pd.DataFrame:
            design, before = each.estimator.confounders, each.is_in.T * each.estimator.sampling.row_weights
            X, after = design.matrix(values=each.values), before * each.weights
            return self._by_treatment(
                lambda arm: balance_table(
                    X, design.names, (before[arm], before[0]), (after[arm], after[0]), labels
                )
            )

        return _average(map(table, self._weighed()))

    def overlap(self) -> pd.DataFrame:
        """Describe the propensities and the weights of each arm.

        Returns
        -------
        DataFrame
            The rows, the propensity's quantiles, the rows outside the other arms' range of it, the largest
            weight, and Kish's effective sample size. With several treatments, the propensity is for the arm's
            own.
        """
        return _average(map(_overlap, self._weighed()))

    def plot_overlap(self, ax: Axes | None = None, *, level: Hashable = None) -> Figure:
        """Draw the probability of treatment, or of `level`, in those who had it and in the others.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        level : optional
            A level of the treatment. The default is the last.
        """
        from smmissing.plots.weights import plot_probabilities

        treatment = self._estimator.treatment
        if level is not None and level not in treatment.levels:
            raise DataError(f"level={level!r} is not among the treatments, {list(treatment.levels)}.")
        arm = len(treatment.levels) - 1 if level is None else treatment.levels.index(level)
        frame = self._per_row(
            lambda each: np.column_stack([each.propensities[:, arm], each.is_in[:, arm]])
        ).dropna()
        is_usual, name = treatment.is_binary and arm == 1, str(treatment.levels[arm])
        labels = ("Treated", "Untreated") if is_usual else (name, "Others")
        xlabel = f"Fitted probability of {'treatment' if is_usual else plain(name)}"
        figure: Figure = plot_probabilities(
            frame[0].to_numpy(), frame[1].to_numpy() > 0.5, labels=labels, xlabel=xlabel, ax=ax
        )
        return figure

    def plot_balance(self, ax: Axes | None = None) -> Figure:
        """Draw `balance`, and return the figure.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        from smmissing.plots.weights import plot_balance

        figure: Figure = plot_balance(self.balance(), ax=ax)
        return figure


def _overlap(each: _Weighed) -> pd.DataFrame:
    table, treatment = {}, each.estimator.treatment
    for arm, (label, rows) in enumerate(zip(treatment.labels, each.is_in.T, strict=True)):
        propensity = each.propensities[:, 1 if treatment.is_binary else arm]
        own, other = propensity[rows], propensity[~rows]
        total = (each.weights * each.estimator.sampling.row_weights)[rows]
        quantiles = np.quantile(own, [0, 0.05, 0.5, 0.95, 1])
        table[label] = {
            "rows": len(own),
            **dict(zip(("min", "5%", "median", "95%", "max"), quantiles, strict=True)),
            "outside": int(((own < other.min()) | (own > other.max())).sum()),
            "largest_weight": each.weights[rows].max(),
            "effective_n": total.sum() ** 2 / (total @ total),
        }
    return pd.DataFrame.from_dict(table, orient="index")
