"""Bounds on a mean that assume nothing about why values are missing."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from smmissing.data.design import parse_formula
from smmissing.data.expression import Expression
from smmissing.data.intake import FlatIntake
from smmissing.data.outcome import Outcome, compile_formula
from smmissing.data.rules import Rules
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, IdentificationError, SizeLimitError
from smmissing.results.bounds import BoundsResults
from smmissing.results.records import Description

MOST_GROUPS = 100


def bounds(
    formula: str,
    data: Any,
    *,
    limits: tuple[float, float] | None = None,
    reference: Any = None,
    weights: Any = None,
    groups: Any = None,
    rules: Rules = None,
) -> BoundsResults:
    """Bound a proportion, a mean or a difference between groups, whatever the missing values are.

    Parameters
    ----------
    formula : str
        ``"y ~ 1"`` or ``"y"`` for one mean; ``"y ~ arm"`` for each level's mean and their differences.
    data : DataFrame
    limits : (float, float), optional
        The least and greatest values that the outcome can take. Required unless it is binary.
    reference : optional
        The level that the others are compared with. The default is the first.
    weights : str, Series or array, optional
        Sampling weights. Their scale does not matter.
    groups : str, Series or array, optional
        Cluster identifiers.
    rules : dict, optional
        As for `glm`.

    Returns
    -------
    BoundsResults

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.bounds("y ~ 1", {"y": [1, 1, 1, 0, 0, 0, 0, 0, None, None]})
    >>> result.lower.tolist(), result.upper.tolist()
    ([0.3], [0.5])
    """
    intake = FlatIntake(data, weights=weights, groups=groups, rules=rules)
    source = intake.source
    formula = f"{formula} ~ 1" if isinstance(formula, str) and "~" not in formula else formula
    outcome, design = compile_formula(formula, source)
    intake.admit(outcome.variables + design.variables, list(design.expressions.values()))
    terms = [term for term in parse_formula(formula)[1] if term]
    if len(terms) > 1 or any(len(term) > 1 for term in terms):
        raise FormulaError(
            f"bounds takes 'y ~ 1' or one grouping variable, as in 'y ~ arm'; got {formula!r}."
        )
    level, levels = read_levels(design.expressions[terms[0][0]] if terms else None, outcome, source)
    used, sampling = intake.sample(level >= 0)
    low, high, binary = _read_limits(outcome, limits, source)
    y, level, size = outcome.observed[used], level[used], sampling.row_weights
    seen, clusters = ~np.isnan(y), sampling.groups
    labels = ["mean"] if not terms else [f"mean[{name}]" for name in levels]
    for label, count in zip(labels, np.bincount(level[seen], minlength=len(labels)), strict=True):
        if not count:
            raise IdentificationError(
                f"{outcome.name!r} has no observed value for {label}, which could be anything from {low:g} "
                f"to {high:g}. Leave out that level."
            )

    totals = np.bincount(level, size)
    share = size / totals[level]
    filled = np.array([np.where(seen, y, limit) for limit in (low, high)])
    ends = np.array([np.bincount(level, size * values) / totals for values in filled])
    response = np.bincount(level, size * seen) / totals
    observed = np.bincount(level[seen], (size * y)[seen]) / np.bincount(level[seen], size[seen])
    cov = _covariance(share * (filled - ends[:, level]), level, clusters, labels)
    rows = [
        _row(ends[:, g], np.diag(cov)[[g, len(labels) + g]], observed[g], low, high)
        for g in range(len(labels))
    ]
    table = dict(zip(labels, rows, strict=True))
    if reference is not None and reference not in levels:
        raise DataError(
            f"reference={reference!r} is not among the levels of the grouping variable, {levels}."
        )
    base = 0 if reference is None else levels.index(reference)
    for g in (g for g in range(len(labels)) if g != base):
        # A difference is least when the group is at its lower bound and the reference at its upper.
        a, b = np.array([g, len(labels) + g]), np.array([len(labels) + base, base])
        variances, mar = cov[a, a] + cov[b, b] - 2 * cov[a, b], observed[g] - observed[base]
        table[f"{labels[g]} - {labels[base]}"] = _row(
            ends.flat[a] - ends.flat[b], variances, mar, low - high, high - low
        )

    description = Description(
        title="Bounds",
        method="no assumption on the missing values",
        formula=formula,
        outcome=outcome.name,
        event=None if outcome.event is None else str(outcome.event),
        nobs=len(y),
        nobs_supplied=len(source),
        nobs_complete=int(seen.sum()),
        clusters=None if clusters is None else int(clusters.max()) + 1,
        assumption=f"none on why values are missing; each lies between {low:g} and {high:g}.",
    )
    frame = pd.DataFrame.from_dict(table, orient="index")
    return BoundsResults(frame, pd.Series(response, index=labels), binary, description)


def _row(ends: np.ndarray, variances: np.ndarray, mar: float, least: float, most: float) -> dict[str, float]:
    lower_se, upper_se = np.sqrt(variances.clip(0))
    ranges = {"lower": ends[0], "upper": ends[1], "lower_se": lower_se, "upper_se": upper_se}
    return {**ranges, "mar": mar, "least": least, "most": most}


def _covariance(
    influence: np.ndarray, level: np.ndarray, clusters: np.ndarray | None, labels: list[str]
) -> np.ndarray:
    """The covariance of every level's lower bound and then every level's upper bound."""
    unit = np.arange(len(level)) if clusters is None else clusters
    shape = (unit.max() + 1, len(labels))
    counts = (sparse.csr_array((np.ones(len(level)), (unit, level)), shape) > 0).sum(axis=0)
    if counts.min() < 2:
        raise IdentificationError(
            f"{labels[counts.argmin()]} rests on one {'row' if clusters is None else 'cluster'}, so it has "
            "no standard error. Merge that level with another, or leave it out."
        )
    inflated = influence * np.sqrt(counts / (counts - 1))[level]
    sums = sparse.hstack([sparse.csr_array((values, (unit, level)), shape) for values in inflated])
    return (sums.T @ sums).toarray()


def read_levels(factor: Expression | None, outcome: Outcome, source: Source) -> tuple[np.ndarray, list[Any]]:
    """Each row's level, or -1 for a blank row, which has neither a level nor an outcome."""
    if factor is None:
        return np.zeros(len(source), dtype=np.intp), []
    if factor.levels is not None:
        codes, levels = factor.observed, list(factor.levels)
    else:
        codes, values = pd.factorize(factor.observed[0], sort=True)
        levels = [int(value) if value.is_integer() else value for value in values.tolist()]
    if len(levels) > MOST_GROUPS:
        raise SizeLimitError(
            f"{factor.name!r} has {len(levels):,} levels, and the limit is {MOST_GROUPS}. Merge some."
        )
    if (unknown := (codes < 0) & ~np.isnan(outcome.observed)).any():
        raise DataError(
            f"{factor.name!r} is missing in {source.name_rows(unknown)}. The bounds need every row's group: "
            "fill it in, or make these rows a group of their own."
        )
    return codes, levels


def _read_limits(
    outcome: Outcome, limits: tuple[float, float] | None, source: Source
) -> tuple[float, float, bool]:
    """The outcome's range, and whether it is binary."""
    y = outcome.observed
    binary = bool(((y == 0) | (y == 1) | np.isnan(y)).all())
    if limits is None:
        if not binary:
            raise IdentificationError(
                f"{outcome.name!r} is not coded 0 and 1, and a mean has no bounds unless the values do. Give "
                "their possible range as limits=(least, greatest); the observed ones run from "
                f"{np.nanmin(y):g} to {np.nanmax(y):g}."
            )
        return 0.0, 1.0, True
    if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
        raise DataError(f"limits must be two finite numbers, the smaller first; got {limits!r}.")
    low, high = map(float, limits)
    if (outside := (y < low) | (y > high)).any():
        raise DataError(
            f"{outcome.name!r} lies outside limits=({low:g}, {high:g}) in {source.name_rows(outside)}. Widen "
            "the limits, or correct the values."
        )
    return low, high, binary and (low, high) == (0, 1)
