"""New data in the coding of the data that were fitted."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.columns import Variable
from smmissing.data.source import Source
from smmissing.errors import DataError


def recoded(source: Source, kind: Variable) -> np.ndarray:
    """Return new data's values of a variable, in the coding that the fitted data had."""
    values = recoded_where_known(source, kind)
    require_known_levels(source, kind.name, np.isnan(values), kind.levels or ())
    return values


def recoded_where_known(source: Source, kind: Variable) -> np.ndarray:
    """As `recoded`, with NaN for a level that the fit never saw."""
    variable = source.variable(kind.name)
    if variable.missing.all() or (kind.levels is None and (variable.levels is None or variable.is_boolean)):
        return variable.values
    present = ~variable.missing
    labels = np.asarray(variable.decode(variable.values[present]))
    if kind.levels is None:
        if labels.dtype.kind not in "iuf":
            raise DataError(f"Column {kind.name!r} was numeric in the fit, but now holds text. Convert it.")
        codes = labels
    else:
        position = {level: code for code, level in enumerate(kind.levels)}
        codes = pd.Series(labels, dtype=object).map(position.get).to_numpy(dtype=float, na_value=np.nan)
    values = np.full(len(source), np.nan)
    values[present] = codes
    return values


def require_known_levels(source: Source, name: str, unknown: np.ndarray, levels: tuple[Any, ...]) -> None:
    unknown = unknown & ~source.variable(name).missing
    if unknown.any():
        unseen = source.column(name).iloc[source.rows[unknown]].drop_duplicates().tolist()
        raise DataError(
            f"Column {name!r} has the level {unseen[0]!r} in {source.name_rows(unknown)}, which the fit "
            f"never saw. Use one of {list(levels[:20])}, or NaN."
        )
