"""Reading the arguments that say how rows were sampled, and which of them the analysis is about."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_groups, read_weights
from smmissing.data.columns import read_column
from smmissing.data.expression import Expression
from smmissing.data.sampling import Sampling, TwoWayClusters
from smmissing.data.source import Source
from smmissing.data.survey import Survey
from smmissing.errors import DataError


def read_sampling(
    source: Source, needed: np.ndarray, weights: Any, groups: Any, design: Survey | None
) -> Sampling:
    """Return the design of all the rows of `source`. Those that are not `needed` may lack its entries."""
    if design is not None:
        if weights is not None or groups is not None:
            raise TypeError(
                "design= has its own weights and PSUs, so it does not go with weights= or groups=."
            )
        return design.read(source, needed)
    sizes = read_weights(source, weights, needed)
    used = needed if sizes is None else needed & (sizes != 0)
    is_listed = isinstance(groups, list | tuple) and len(groups) != len(source.frame)
    codes = [read_groups(source, each, used) for each in (groups if is_listed else [groups])]
    if len(codes) == 1:
        return Sampling(len(source), sizes, codes[0])
    if len(codes) != 2 or codes[0] is None or codes[1] is None:
        raise DataError(
            f"groups has {len(codes)} entries. Give one column, a list of two for two-way clusters, or a "
            f"value for each of the {len(source.frame)} rows."
        )
    return TwoWayClusters(len(source), sizes, codes[0], crossed=codes[1])


def with_design_variables(source: Source, design: Survey | None) -> tuple[Source, tuple[str, ...]]:
    """Return a source that also holds a survey's strata and log weights, with their names."""
    if design is not None and not isinstance(design, Survey):
        raise TypeError("design must be made by smm.survey(weights=..., strata=..., psu=...).")
    names = []
    for name, column in ({} if design is None else design.predictors(source)).items():
        variable = read_column(name, pd.Series(column))
        source, name = source.with_variable(name, variable.values, variable.levels)
        names.append(name)
    return source, tuple(names)


def read_subset(source: Source, subset: str | None) -> tuple[Source, Expression | None]:
    """Return the rows that meet the condition `subset`; or all rows with the condition, if it reads a gap."""
    if subset is None:
        return source, None
    if not isinstance(subset, str):
        raise TypeError('subset must be a condition on the columns, such as "age >= 20".')
    condition = Expression(f"I({subset.strip()})", source)
    if condition.levels != (False, True):
        raise DataError(f'The subset {subset!r} must be true or false on each row, such as "age >= 20".')
    if not (condition.observed == 1).any():
        raise DataError(f"The subset {subset!r} holds none of the {len(source)} rows. Check its spelling.")
    condition.name = subset
    # A lag that falls before the panel's first time is not missing, so its row is no possible member.
    if not (exists := source.in_scope(condition.variables)).all():
        return read_subset(source.take(np.flatnonzero(exists)), subset)
    is_blank = source.frame.isna().all(axis=1).to_numpy()[source.rows]
    if ((condition.observed < 0) & ~is_blank).any():
        return source, condition
    return source.take(np.flatnonzero(condition.observed == 1)), None
