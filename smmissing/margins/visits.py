"""Adjusted means by visit: over the subjects, or least-squares means (Searle, Speed and Milliken 1980)."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.columns import Variable
from smmissing.data.expression import Values
from smmissing.errors import DataError, IdentificationError, SizeLimitError

_MOST_LEVELS, _MOST_COMBINATIONS = 100, 100_000
#: Gives the values of the free covariates in the rows to average over, and the number of those rows.
Weighting = Callable[["ReferenceGrid"], tuple[Values, int]]


class ReferenceGrid:
    """The covariates of an analysis, with `imputed` values, sorted by how a mean at one visit treats them.

    Attributes
    ----------
    levels : list
        Those of the column `by`.
    free : dict
        The covariates that are averaged over: all but `by`, those in `at`, and those that the visit fixes.
    """

    def __init__(
        self, analysis: Longitudinal, imputed: Values, by: str | None, at: Mapping[str, Hashable]
    ) -> None:
        self.analysis, visit = analysis, analysis.visits.visit
        variables = {name: analysis.source.variable(name) for name in analysis.covariates}
        variables = {name: replace(v, values=imputed.get(name, v.values)) for name, v in variables.items()}
        for name in [*at, *([by] if by else [])]:
            if name not in variables:
                raise DataError(f"{name!r} is not among the formula's covariates, {list(variables)}.")
        self.levels: list[Hashable] = [None]
        codes = np.zeros(1)
        if by is not None:
            self.levels, codes = each_level(variables[by])
        self._settings = [{by: code} if by else {} for code in codes]
        held = {name: self._encode(variables[name], value) for name, value in at.items()}
        self.free = {name: v for name, v in variables.items() if name not in held and name != by}
        first = np.unique(visit, return_index=True)[1]
        fixed = {
            name: v.values[first]
            for name, v in self.free.items()
            if (v.values == v.values[first][visit]).all()
        }
        self.free = {name: v for name, v in self.free.items() if name not in fixed}
        self._visits = [held | {name: values[t] for name, values in fixed.items()} for t in range(len(first))]

    def _encode(self, variable: Variable, value: Hashable) -> float:
        if variable.levels is None and variable.name not in self.analysis.design.nominal:
            return float(np.asarray(value, dtype=float))
        levels, codes = each_level(variable)
        if value not in levels:
            raise DataError(f"{variable.name!r} has no level {value!r}. Use one of {levels}.")
        return codes[levels.index(value)]

    def means(self, weighting: Weighting, params: np.ndarray) -> np.ndarray:
        """Return each mean followed by its gradient, with shape (visits, levels, 1 + coefficients)."""
        (free, size), family = weighting(self), self.analysis.family

        def average(setting: Mapping[str, float]) -> np.ndarray:
            values = {**free, **{name: np.full(size, value) for name, value in setting.items()}}
            X = self.analysis.design.matrix(np.zeros(size, dtype=int), values)
            return np.r_[family.mean(X @ params).mean(), family.link.derivative(X @ params) @ X / size]

        return np.array([[average(visit | level) for level in self._settings] for visit in self._visits])

    def factors_and_means(self) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """Return the factors, and the other covariates' means. As in emmeans, two values make a factor."""
        factors, means = {}, {}
        for name, variable in self.free.items():
            values = variable.values[self.analysis.complete] if variable.missing.any() else variable.values
            if variable.levels or name in self.analysis.design.nominal or len(np.unique(values)) <= 2:
                factors[name] = variable.values
            else:
                means[name] = float(values.mean())
        return factors, means


def _over_subjects(grid: ReferenceGrid) -> tuple[Values, int]:
    subject = grid.analysis.visits.subject
    first = np.unique(subject, return_index=True)[1]
    for name, variable in grid.free.items():
        if (variable.values != variable.values[first][subject]).any():
            raise IdentificationError(
                f"{name!r} varies within subjects and within visits, so its value at a missed visit is "
                f"not known. Hold it at one value with at={{{name!r}: ...}}, or write it in the formula "
                "as an interaction."
            )
    return {name: variable.values[first] for name, variable in grid.free.items()}, len(first)


def _as_observed(grid: ReferenceGrid) -> tuple[Values, int]:
    factors, means = grid.factors_and_means()
    known = ~np.isnan([np.zeros(grid.analysis.nobs), *factors.values()]).any(axis=0)
    size = int(known.sum())
    return {name: values[known] for name, values in factors.items()} | _held(means, size), size


def _equally(grid: ReferenceGrid) -> tuple[Values, int]:
    factors, means = grid.factors_and_means()
    levels = [np.unique(values[~np.isnan(values)]) for values in factors.values()]
    if (size := prod(map(len, levels))) > _MOST_COMBINATIONS:
        raise SizeLimitError(
            f"The factors {list(factors)} have {size:,} combinations; the limit for equal weights is "
            f"{_MOST_COMBINATIONS:,}. Hold some at one level with at=, or use weights='observed'."
        )
    return dict(zip(factors, map(np.ravel, np.meshgrid(*levels)), strict=True)) | _held(means, size), size


def _held(means: Mapping[str, float], size: int) -> dict[str, np.ndarray]:
    return {name: np.full(size, mean) for name, mean in means.items()}


WEIGHTINGS: dict[str, Weighting] = {"subjects": _over_subjects, "equal": _equally, "observed": _as_observed}


def each_level(variable: Variable) -> tuple[list[Hashable], np.ndarray]:
    """Return a column's distinct values, as the user knows them and as they are coded."""
    codes = np.unique(variable.values[~variable.missing])
    if len(codes) > _MOST_LEVELS:
        raise DataError(
            f"by={variable.name!r} has {len(codes):,} distinct values. Choose one with at= instead."
        )
    numbers = [int(code) if code.is_integer() else code for code in codes.tolist()]
    return [variable.levels[code] for code in numbers] if variable.levels else numbers, codes
