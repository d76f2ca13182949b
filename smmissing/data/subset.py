"""A formula compiled on some rows only, as if the others had never been supplied."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from smmissing.data.design import TermCode
from smmissing.data.names import columns_read
from smmissing.data.source import Source
from smmissing.errors import DataError


def columns_of(terms: Iterable[TermCode], source: Source) -> tuple[str, ...]:
    """The raw columns that `terms` read, each of which must have some observed value."""
    names = tuple(
        dict.fromkeys(name for term in terms for code in term for name in columns_read(code, source))
    )
    for name in names:
        if source.variable(name).is_empty:
            raise DataError(f"Column {name!r} has no observed value in its {len(source)} rows. Remove it.")
    return names


def restrict(source: Source, rows: np.ndarray, names: Iterable[str]) -> Source:
    """A source of the marked rows alone, so that levels, knots and centres are learned from them only."""
    if rows.all():
        return source
    labels = list(dict.fromkeys(source.label(name) for name in names))
    part = Source(source.frame[labels or source.frame.columns[:1]].iloc[np.flatnonzero(rows)])
    part.namespace = source.namespace
    return part
