"""What the columns that a model does not name show about those that it does.

They are read through a source of their own, so that a stored result does not hold them.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.computed import find_computed
from smmissing.data.findings import Finding
from smmissing.data.skips import find_skips
from smmissing.data.source import Source
from smmissing.errors import DataError

_SAMPLE_ROWS, _MOST_COLUMNS, _MOST_LEVELS = 1000, 300, 6
#: A filter must account for this share of the rows.
_LARGE = 0.15
# Such a column only restates which values are missing.
_RESPONSE_FLAG = (
    r"(?i)miss|obs|seen|respon|complete|impute|flag|select|sampl|phase|censor|lost|drop|^r$|^r_|_na$"
)


def _sample(source: Source, names: Sequence[str]) -> tuple[slice, list[tuple[Hashable, Any]]]:
    """Return some rows of `source`, and the frame's other columns on them, with their labels."""
    rows, frame = slice(None, None, len(source) // _SAMPLE_ROWS + 1), source.frame
    known = {*names, *source.rules, *source.limit_columns}
    others = ((label, column) for label, column in frame.items() if str(label) not in known)
    return rows, [
        (label, column.array.take(source.rows[rows])) for label, column in islice(others, _MOST_COLUMNS)
    ]


def _beside(source: Source, names: Iterable[str], labels: Iterable[Hashable]) -> tuple[Source, list[str]]:
    """Return a source of `names` and of those `labels` that can be read, and the names of the latter."""
    joined, readable = Source(source.frame).take(source.rows), []
    for name in map(str, labels):
        with suppress(DataError):
            if not joined.variable(name).misread:
                readable.append(name)
    for name in names:
        joined = joined.holding(source.variable(name))
    joined.rules = source.rules
    return joined, readable


def find_unnamed_filters(source: Source, targets: Sequence[str], names: Sequence[str]) -> list[Finding]:
    """Return skip patterns whose filter is none of `names`. As it may mark nonresponse, none is sure."""
    targets = [name for name in targets if source.variable(name).missing.mean() > _LARGE]
    if not targets:
        return []
    (rows, sample), suspects = _sample(source, names), []
    answers = [~np.isnan(source.variable(name).provisional[rows]) for name in targets]
    for label, column in sample:
        with suppress(TypeError):
            codes, levels = column.factorize()
            if 1 < len(levels) <= _MOST_LEVELS and not re.search(_RESPONSE_FLAG, str(label)):
                sizes = np.bincount(codes + 1)[1:]
                empty = (sizes[np.bincount(codes + 1, seen)[1:] == 0].sum() for seen in answers)
                if max(empty) > _LARGE * len(codes):
                    suspects.append(label)
    if not suspects:
        return []
    joined, filters = _beside(source, targets, suspects)
    return (
        [replace(each, is_certain=False) for each in find_skips(joined, targets, filters)] if filters else []
    )


def find_unnamed_inputs(source: Source, names: Sequence[str]) -> list[Finding]:
    """Return those of `names` that are a threshold of another column, and constant where it is missing."""
    head = {name: source.variable(name).values[:_SAMPLE_ROWS] for name in names if name not in source.recipes}
    few = [name for name, values in head.items() if len(pd.unique(values)) <= _MOST_LEVELS]
    if not few or len(source.frame.columns) <= len(names):
        return []
    rows, sample = _sample(source, names)
    gaps, own = (
        [(label, np.asarray(column.isna())) for label, column in sample],
        [source.variable(name).values[rows] for name in few],
    )
    suspects = [label for label, gap in gaps if gap.any() and any(np.ptp(values[gap]) == 0 for values in own)]
    if not suspects:
        return []
    joined, inputs = _beside(source, few, suspects)
    return [each for each in find_computed(joined, [*inputs, *few], filled_only=True) if each.column in few]
