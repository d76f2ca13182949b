"""Blanks in a panel that must not be imputed as ordinary missing values."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from smmissing.data.expression import Expression
from smmissing.data.fixed_effects import FixedEffect
from smmissing.data.panel import PanelSource
from smmissing.data.source import Source
from smmissing.errors import DataError

_ROWS_TO_INSPECT, _CONVINCING = 3000, 20


def require_treatment_times(
    source: Source, expressions: Collection[Expression], effects: Sequence[FixedEffect]
) -> None:
    """Refuse an event time, or a time of first treatment, that is blank because a unit is never treated."""
    expressions = [each for each in expressions if _lacks_whole_numbers(source, each)]
    if isinstance(source, PanelSource):
        _require_times(source, expressions, source.units, source.times, source.panel[1])
        return
    for unit, time in permutations(effects, 2):
        if expressions and time.levels.dtype.kind in "iuf":
            _require_times(source, expressions, unit.codes, time.levels.to_numpy()[time.codes], time.name)


def _lacks_whole_numbers(source: Source, expression: Expression) -> bool:
    variables = map(source.variable, expression.variables)
    return any(each.missing.any() and not (each.values[:1000] % 1 > 0).any() for each in variables)


def _require_times(
    source: Source, expressions: Collection[Expression], units: np.ndarray, times: np.ndarray, time: str
) -> None:
    for expression in expressions:
        for variable in map(source.variable, expression.variables):
            lacks, values = variable.missing & (units >= 0), variable.values
            if (
                not lacks.any()
                or np.bincount(units[~variable.missing] + 1, minlength=len(units) + 1)[units[lacks] + 1].any()
            ):
                continue
            if variable.levels is not None:
                values = np.r_[pd.to_numeric(list(variable.levels), errors="coerce"), np.nan][
                    np.nan_to_num(values, nan=-1).astype(int)
                ]
            seen = np.flatnonzero(~variable.missing & (units >= 0))
            seen = seen[np.lexsort((times[seen], units[seen]))]
            steps, known = np.diff(values[seen])[np.diff(units[seen]) == 0], values[seen]
            is_event_time = known.min() < 0 <= known.max() and (steps >= 0).all() and steps.any()
            is_start = time in expression.variables and not steps.any() and np.isin(known, times).mean() > 0.5
            if (known % 1 == 0).all() and (is_event_time or is_start):
                raise DataError(
                    f"{variable.name!r} is blank for whole units, in {source.name_rows(lacks)}, and looks "
                    "like the timing of a treatment that they never had. That is no missing value. Give "
                    "panel=, and write event_time(start) or treated(start), where start is NaN for never; "
                    "or fill it in."
                )


def find_copied_column(source: Source, names: Sequence[str], groups: np.ndarray) -> str | None:
    """Describe an incomplete column that repeats another's values from other rows of the cluster."""
    rows = np.argsort(groups, kind="stable")[:_ROWS_TO_INSPECT]
    columns = {
        name: source.variable(name).values[rows] for name in names if source.variable(name).missing.any()
    }
    groups = groups[rows]
    follows = groups[1:] == groups[:-1]
    # A cluster and a value, as one number that can be looked up.
    pairs = {name: np.unique((groups + 1j * values)[~np.isnan(values)]) for name, values in columns.items()}
    for (name, copy), (other, original) in permutations(reversed(columns.items()), 2):
        both = follows & ~np.isnan(copy[1:] + original[:-1])
        is_next = (copy[1:] == original[:-1])[both].all() and (
            np.abs(copy - original)[1:][both] > 0
        ).sum() > _CONVINCING
        # Values that seldom repeat show a copy in any order of the rows.
        is_rare = len(np.unique(copy[~np.isnan(copy)])) > max(0.7 * (~np.isnan(copy)).sum(), 5 * _CONVINCING)
        shared = (
            len(np.intersect1d(pairs[name], pairs[other], True)) - (copy == original).sum() if is_rare else 0
        )
        if is_next or shared > 0.4 * len(pairs[name]):
            return (
                f"Column {name!r} repeats {other!r} from other rows of the same cluster, and is missing in "
                f"{source.name_rows(source.variable(name).missing)}. Imputed apart, they would disagree. "
                "Drop the copy, give panel=(unit, time), and write it in the formula, as in lag(x, 1)."
            )
    return None
