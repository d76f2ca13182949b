"""Means, contrasts and responder rates by visit, for models of repeated outcomes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Literal, cast

import numpy as np
import pandas as pd

from smmissing.analysis.data_sets import completed_sets
from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.expression import Expression, Values
from smmissing.errors import DataError
from smmissing.margins.visits import WEIGHTINGS, ReferenceGrid, each_level
from smmissing.numerics.pooling import Rubin
from smmissing.results.base import Details
from smmissing.results.hypotheses import critical_value, ratio, two_sided_pvalue
from smmissing.results.pooled import PooledResults
from smmissing.results.records import Estimates

MeanWeights = Literal["subjects", "equal", "observed"]
#: Imputed covariates matter only through their distribution, which this many data sets give closely enough.
_MOST_COMPLETIONS = 20


class VisitMeans(Details):
    """Estimated means and contrasts by visit. Under mi they are over all subjects.

    Examples
    --------
    >>> import smmissing as smm
    >>> trial = smm.datasets.load("btheb")
    >>> result = smm.mmrm("bdi ~ treatment * C(month)", trial, groups="id", time="month").fit()
    >>> result.contrasts("treatment", reference="TAU").estimate.round(1).tolist()
    [-4.8, -4.0, -3.1, -2.0]
    """

    @property
    def _analysis(self) -> Longitudinal:
        assert isinstance(self.result.analysis, Longitudinal)
        return self.result.analysis

    def means(
        self,
        by: str | None = None,
        *,
        at: Mapping[str, Hashable] | None = None,
        weights: MeanWeights = "subjects",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """The mean at each visit had no one missed it, adjusted for the covariates.

        Parameters
        ----------
        by : str, optional
            A column, such as the treatment, to set to each of its levels in turn.
        at : dict, optional
            Other columns to hold at one value.
        weights : {"subjects", "equal", "observed"}
            The default averages the predictions over all subjects. The others are least-squares means:
            numeric covariates are at their means, and the levels of factors count equally, or as often as
            they occur in the analysed rows.
        alpha : float
            The intervals have level 1 - alpha.

        Returns
        -------
        DataFrame
            Indexed by visit and level, with the columns of `to_frame`.
        """
        levels, means = self._means(by, at or {}, weights)
        return self._frame(means, self._index(by, levels), alpha)

    def contrasts(
        self,
        by: str | None = None,
        *,
        reference: Hashable = None,
        at: Mapping[str, Hashable] | None = None,
        weights: MeanWeights = "subjects",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Differences of `means`: between the levels of `by` at each visit, or else between visits.

        Parameters
        ----------
        by, at, weights, alpha
            As for `means`.
        reference : optional
            The level, or without `by` the visit, that is subtracted. The default is the first.

        Returns
        -------
        DataFrame
            With the columns of `to_frame`. P-values are not adjusted for multiplicity.
        """
        visits = self._analysis.visits
        levels, means = self._means(by, at or {}, weights)
        if by is None:
            if reference is None:
                visits.require_order("The change from the first visit")
            levels, means = list(visits.labels), means.swapaxes(0, 1)
        names, differences = _differences(levels, reference, by or visits.name)
        index = self._index(by, names) if by else pd.Index(names, name=visits.name)
        return self._frame(differences @ means, index, alpha)

    def responders(
        self, condition: str, by: str, *, reference: Hashable = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The share of each arm that meets a condition at each visit, and the arms' differences.

        Each completed data set gives plain proportions, which are pooled by Rubin's rules.

        Parameters
        ----------
        condition : str
            An expression in the model's columns, such as ``"score <= baseline / 2"``.
        by : str
            The column that holds the arm.
        reference, alpha
            As for `contrasts`.

        Returns
        -------
        DataFrame
            Indexed by visit and by level or difference, with the columns of `to_frame`.
        """
        analysis, completions = self._analysis, self.result.completions
        if completions is None or not isinstance(self.result, PooledResults):
            raise TypeError(
                "Responder rates need outcomes that were drawn by method='mi', with its default cov_type. Or "
                "fit smm.gee to the condition itself, with family='binomial', and use contrasts()."
            )
        source, n_visits = analysis.source, len(analysis.visits.labels)
        responds, arm = Expression(condition, source), source.variable(by)
        if responds.levels != (False, True):
            raise DataError(f"The condition {condition!r} must be true or false, such as 'y <= 10'.")
        levels, codes = each_level(arm)
        names, differences = _differences(levels, reference, by)
        rows, shares, variances = np.vstack([np.eye(len(levels)), differences]), [], []
        for number in range(len(completions.analyses)):
            values = _completed(analysis, completions.values(number), (by, *responds.variables))
            met = (responds.evaluate(values) == 1).reshape(-1, n_visits)
            members = values[by].reshape(-1, n_visits, 1) == codes
            shares.append((members & met[:, :, None]).sum(axis=0) / members.sum(axis=0))
            variances.append(np.diag((shares[-1] * (1 - shares[-1]) / members.sum(axis=0)).ravel()))
        rubin = Rubin(np.reshape(shares, (len(shares), -1)), np.array(variances))
        contrasts = np.kron(np.eye(n_visits), rows)
        index = self._index(by, [*levels, *names])
        return _tidy(
            Estimates([], rubin.mean, rubin.total, rubin),
            contrasts @ rubin.mean,
            contrasts,
            index,
            alpha,
            rubin,
        )

    def _index(self, by: str | None, levels: list[Hashable]) -> pd.Index:
        labels, name = self._analysis.visits.labels, self._analysis.visits.name
        return (
            pd.MultiIndex.from_product([labels, levels], names=[name, by])
            if by
            else pd.Index(labels, name=name)
        )

    def _frame(self, means: np.ndarray, index: pd.Index, alpha: float) -> pd.DataFrame:
        means = means.reshape(len(index), -1)
        return _tidy(self.result.estimates, means[:, 0], means[:, 1:], index, alpha)

    def _covariates(self) -> Iterator[tuple[Longitudinal, Values]]:
        completions = self.result.completions
        are_known = completions is None or set(completions.values(0)).isdisjoint(self._analysis.covariates)
        for fit, values in completed_sets(self.result, 1 if are_known else _MOST_COMPLETIONS):
            yield cast("Longitudinal", fit.analysis), values

    def _means(
        self, by: str | None, at: Mapping[str, Hashable], weights: MeanWeights
    ) -> tuple[list[Hashable], np.ndarray]:
        """The levels of `by`, and each mean followed by its gradient, with shape (visits, levels, 1 + p)."""
        if weights not in WEIGHTINGS:
            raise ValueError(f"weights must be one of {', '.join(map(repr, WEIGHTINGS))}, not {weights!r}.")
        grids = [ReferenceGrid(*each, by, at) for each in self._covariates()]
        means = [grid.means(WEIGHTINGS[weights], self.result.estimates.params) for grid in grids]
        return grids[0].levels, np.mean(means, axis=0)


def _completed(analysis: Longitudinal, imputed: Values, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    values = {name: imputed.get(name, analysis.source.variable(name).values) for name in names}
    for name, column in values.items():
        if np.isnan(column).any():
            raise DataError(
                f"{name!r} is not imputed as it stands, and is missing in {np.isnan(column).sum()} rows. "
                "Make it the formula's outcome, without a transformation, or one of its covariates."
            )
    return values


def _differences(levels: list[Hashable], reference: Hashable, name: str) -> tuple[list[Hashable], np.ndarray]:
    """Return the names of each level's difference from the `reference`, and the matrix that gives them."""
    if reference is not None and reference not in levels:
        raise DataError(f"reference={reference!r} is not among the levels of {name!r}, {levels}.")
    base, identity = 0 if reference is None else levels.index(reference), np.eye(len(levels))
    names: list[Hashable] = [f"{level} - {levels[base]}" for level in levels if level != levels[base]]
    return names, np.delete(identity - identity[base], base, axis=0)


def _tidy(
    estimates: Estimates,
    value: np.ndarray,
    gradient: np.ndarray,
    index: pd.Index,
    alpha: float,
    rubin: Rubin | None = None,
) -> pd.DataFrame:
    error, df = np.sqrt(estimates.variances(gradient)), estimates.df_rule.each(gradient)
    statistic, half = ratio(value, error), critical_value(alpha, df) * error
    tests = {"statistic": statistic, "df": df, "p_value": two_sided_pvalue(statistic, df)}
    limits = {"conf_low": value - half, "conf_high": value + half}
    frame = pd.DataFrame({"estimate": value, "std_error": error, **tests, **limits}, index=index)
    if rubin is None:
        return frame
    return frame.assign(mcse=np.sqrt(Estimates([], value, rubin.between / rubin.m).variances(gradient)))
