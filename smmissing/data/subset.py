"""A formula compiled on some rows only, as if the others had never been supplied."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.design import Design, TermCode
from smmissing.data.names import columns_read
from smmissing.data.source import Source
from smmissing.errors import DataError


def columns_of(terms: Iterable[TermCode], source: Source) -> tuple[str, ...]:
    """The raw columns that `terms` read, each of which must have some observed value."""
    names = tuple(
        dict.fromkeys(name for term in terms for code in term for name in columns_read(code, source))
    )
    for name in names:
        if source.variable(name).missing.all():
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


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """Turns data into a design, for a model with no offset. Without a family, the mean is linear."""

    design: Design
    frame: pd.DataFrame
    family: Any = None

    def linear(self, data: Any = None, **inputs: Any) -> tuple[pd.Index, np.ndarray, None]:
        if inputs:
            raise TypeError(f"This model's predictions take no {', '.join(inputs)}.")
        source = Source(self.frame if data is None else data)
        return source.index, self.design.on(source), None
