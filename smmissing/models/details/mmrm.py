"""Results of the mixed model for repeated measures: means and contrasts by visit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.columns import Variable
from smmissing.data.design import Design
from smmissing.data.visits.layout import Visits
from smmissing.errors import DataError, IdentificationError
from smmissing.results.base import Details
from smmissing.results.hypotheses import critical_value, ratio, two_sided_pvalue
from smmissing.results.records import Table

_MOST_LEVELS = 100


class _Rows(NamedTuple):
    """Rows with every covariate known, to average over."""

    design: Design
    variables: Mapping[str, Variable]
    subject: np.ndarray
    visit: np.ndarray


class VisitMeans(Details):
    """Estimated means and contrasts by visit. Under mi they are over all subjects."""

    @property
    def _analysis(self) -> Longitudinal:
        assert isinstance(self.result.analysis, Longitudinal)
        return self.result.analysis

    @property
    def _visits(self) -> Visits:
        return self._analysis.visits

    def _rows(self) -> Iterator[_Rows]:
        analysis, completions = self._analysis, self.result.completions
        variables = {name: analysis.source.variable(name) for name in analysis.covariates}
        layout = self._visits.subject, self._visits.visit
        if completions is None or not analysis.source.any_missing(variables).any():
            yield _Rows(analysis.design, variables, *layout)
            return
        for number in range(min(len(completions.analyses), 20)):
            values = completions.values(number)
            filled = {name: replace(v, values=values.get(name, v.values)) for name, v in variables.items()}
            yield _Rows(analysis.design, filled, *layout)

    @property
    def cov_visits(self) -> pd.DataFrame:
        """The covariance of a subject's outcomes given the covariates, averaged over any imputations."""
        labels = pd.Index(self._visits.labels, name=self._visits.name)
        return pd.DataFrame(self.result.mean_extra("sigma"), index=labels, columns=labels)

    def _tables(self, alpha: float) -> Sequence[Table]:
        return [Table(self.cov_visits.rename(index=str, columns=str), "Covariance over visits")]

    def means(
        self, by: str | None = None, *, at: Mapping[str, Any] | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The mean at each visit had no one missed it, averaged over all subjects' baseline covariates.

        Parameters
        ----------
        by : str, optional
            A column, such as the treatment, to set to each of its levels in turn for every subject.
        at : dict, optional
            Other columns to hold at one value. Required for a covariate that varies within subjects and
            within visits.
        alpha : float
            The intervals have level 1 - alpha.

        Returns
        -------
        DataFrame
            Indexed by visit and level, with the columns of `to_frame`.
        """
        levels, rows = self._average_design(by, at or {})
        labels, name = self._visits.labels, self._visits.name
        index = (
            pd.MultiIndex.from_product([labels, levels], names=[name, by])
            if by
            else pd.Index(labels, name=name)
        )
        return self._linear_frame(rows, index, alpha)

    def contrasts(
        self,
        by: str | None = None,
        *,
        reference: Any = None,
        at: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Differences of `means`: between the levels of `by` at each visit, or else between visits.

        Parameters
        ----------
        by, at, alpha
            As for `means`.
        reference : optional
            The level, or without `by` the visit, that is subtracted. The default is the first.

        Returns
        -------
        DataFrame
            With the columns of `to_frame`. P-values are not adjusted for multiplicity.
        """
        visits = self._visits
        levels, rows = self._average_design(by, at or {})
        if by is None:
            if reference is None:
                visits.require_order("The change from the first visit")
            levels, rows = list(visits.labels), rows.swapaxes(0, 1)
        if reference is not None and reference not in levels:
            raise DataError(
                f"reference={reference!r} is not among the levels of {by or visits.name!r}, {levels}."
            )
        base = 0 if reference is None else levels.index(reference)
        names = [f"{level} - {levels[base]}" for level in levels if level != levels[base]]
        index = (
            pd.MultiIndex.from_product([visits.labels, names], names=[visits.name, by])
            if by
            else pd.Index(names, name=visits.name)
        )
        return self._linear_frame(np.delete(rows - rows[:, [base]], base, axis=1), index, alpha)

    def _linear_frame(self, rows: np.ndarray, index: pd.Index, alpha: float) -> pd.DataFrame:
        rows = rows.reshape(len(index), -1)
        estimate, error = rows @ self.result.estimates.params, np.sqrt(self.result.estimates.variances(rows))
        statistic, df = ratio(estimate, error), self.result.estimates.df_rule.each(rows)
        half = critical_value(alpha, df) * error
        tests = {"statistic": statistic, "df": df, "p_value": two_sided_pvalue(statistic, df)}
        limits = {"conf_low": estimate - half, "conf_high": estimate + half}
        return pd.DataFrame({"estimate": estimate, "std_error": error, **tests, **limits}, index=index)

    def _average_design(self, by: str | None, at: Mapping[str, Any]) -> tuple[list[Any], np.ndarray]:
        """The levels of `by`, and the subjects' mean design row with shape (visits, levels, columns)."""
        levels, designs = zip(*(_average_design(rows, by, at) for rows in self._rows()), strict=True)
        return levels[0], np.mean(designs, axis=0)


def _average_design(rows: _Rows, by: str | None, at: Mapping[str, Any]) -> tuple[list[Any], np.ndarray]:
    variables = rows.variables
    for name in [*at, *([by] if by else [])]:
        if name not in variables:
            raise DataError(f"{name!r} is not among the formula's covariates, {list(variables)}.")
    subject_rows, visit_rows = (
        np.unique(codes, return_index=True)[1] for codes in (rows.subject, rows.visit)
    )
    fixed = {name: _encode(variables[name], value, name in rows.design.nominal) for name, value in at.items()}
    by_visit = {}
    for name, variable in variables.items():
        values = variable.values
        if name in fixed or name == by or (values == values[subject_rows][rows.subject]).all():
            continue
        if (values != values[visit_rows][rows.visit]).any():
            raise IdentificationError(
                f"{name!r} varies within subjects and within visits, so its value at a missed visit is "
                f"not known. Hold it at one value with at={{{name!r}: ...}}, or write it in the formula "
                "as an interaction."
            )
        by_visit[name] = values[visit_rows]
    levels, settings = ([None], [{}]) if by is None else _each_level(variables[by])

    def average(setting: Mapping[str, float]) -> np.ndarray:
        values = {name: variable.values[subject_rows] for name, variable in variables.items()}
        values |= {name: np.full(len(subject_rows), value) for name, value in setting.items()}
        return rows.design.matrix(subject_rows, values).mean(axis=0)

    visits = [{name: values[t] for name, values in by_visit.items()} for t in range(len(visit_rows))]
    return levels, np.array([[average(fixed | visit | level) for level in settings] for visit in visits])


def _each_level(variable: Variable) -> tuple[list[Any], list[dict[str, float]]]:
    codes = np.unique(variable.values[~variable.missing])
    if len(codes) > _MOST_LEVELS:
        raise DataError(
            f"by={variable.name!r} has {len(codes):,} distinct values. Choose one with at= instead."
        )
    numbers = [int(code) if code.is_integer() else code for code in codes.tolist()]
    return list(variable.levels or numbers), [{variable.name: code} for code in codes]


def _encode(variable: Variable, value: Any, nominal: bool) -> float:
    if variable.levels is None and not nominal:
        return float(value)
    levels, settings = _each_level(variable)
    if value not in levels:
        raise DataError(f"{variable.name!r} has no level {value!r}. Use one of {levels}.")
    return settings[levels.index(value)][variable.name]
