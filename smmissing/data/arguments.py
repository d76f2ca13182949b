"""Per-row arguments: sampling weights, clusters, offset and exposure.

Each reader takes `needed`, the rows that a fit uses. Elsewhere a value may be missing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.columns import read_column
from smmissing.data.expression import Expression
from smmissing.data.source import Source
from smmissing.errors import DataError


def _label(value: Any, role: str) -> str:
    return f"{role} {value!r}" if isinstance(value, str) else role


def _refuse(source: Source, mask: np.ndarray, label: str, fault: str, remedy: str) -> None:
    if mask.any():
        raise DataError(f"{label} is {fault} in {source.name_rows(mask)}. {remedy}")


def read_numbers(source: Source, value: Any, role: str, needed: np.ndarray | bool = True) -> np.ndarray:
    """Return one finite number per row."""
    label = _label(value, role)
    variable = read_column(value if isinstance(value, str) else role, source.argument(value, role))
    variable.require_well_read()
    if variable.levels is not None and not variable.is_boolean:
        raise DataError(f"{label} holds categories or text in {len(source)} rows. Convert it to numbers.")
    _refuse(source, variable.missing & needed, label, "missing", "Fill these in, or drop the rows.")
    return variable.values


def read_weights(source: Source, value: Any, needed: np.ndarray | bool = True) -> np.ndarray | None:
    """Return sampling weights as given: not negative, and not all zero."""
    if value is None:
        return None
    weights, label = read_numbers(source, value, "weights", needed), _label(value, "weights")
    _refuse(source, weights < 0, label, "negative", "Sampling weights must be zero or more.")
    if not (weights > 0).any():
        raise DataError(f"{label} is zero in all {len(source)} rows. Give some rows a positive weight.")
    return weights


def read_offset(
    source: Source, offset: Any, exposure: Any, needed: np.ndarray | bool = True
) -> np.ndarray | None:
    """Return the offset plus the log of the exposure."""
    total = None if offset is None else read_numbers(source, offset, "offset", needed)
    if exposure is None:
        return total
    amount = read_numbers(source, exposure, "exposure", needed)
    remedy = "Its logarithm is needed: correct these values, or drop the rows."
    _refuse(source, (amount <= 0) & needed, _label(exposure, "exposure"), "zero or negative", remedy)
    return np.log(np.where(amount > 0, amount, np.nan)) + (0 if total is None else total)


def read_groups(
    source: Source, value: Any, needed: np.ndarray | bool = True, role: str = "groups"
) -> np.ndarray | None:
    """Return cluster codes 0, 1, ..., with -1 where an id is missing on a row that is not needed."""
    if value is None:
        return None
    codes, ids = pd.factorize(source.argument(value, role))
    if ids.dtype.kind not in "iuf":
        blank = np.array([isinstance(label, str) and not label.strip() for label in ids.tolist()] + [True])
        codes = np.where(blank[codes], -1, (np.cumsum(~blank) - 1)[codes])
    _refuse(
        source, (codes < 0) & needed, _label(value, role), "missing", "Fill in the ids, or drop the rows."
    )
    return codes


def read_names(source: Source, names: str | Iterable[str] | None, role: str) -> tuple[str, ...]:
    """Return checked column names from one name or several."""
    if names is None:
        return ()
    variables = [source.variable(name) for name in ([names] if isinstance(names, str) else names)]
    for variable in variables:
        variable.require_well_read()
        if variable.is_empty:
            raise DataError(
                f"Column {variable.name!r} has no observed value in its {len(source)} rows. Remove it from "
                f"{role}."
            )
    return tuple(dict.fromkeys(variable.name for variable in variables))


def read_subgroup(source: Source, subgroup: Any) -> np.ndarray:
    """Mark the rows chosen by an expression such as ``"arm == 'active'"``, or by a boolean per row."""
    if not isinstance(subgroup, str):
        return read_numbers(source, subgroup, "subgroup") != 0
    expression = Expression(subgroup, source)
    if expression.levels != (False, True):
        raise DataError(f'The subgroup {subgroup!r} must be true or false on each row, such as "arm == 1".')
    remedy = "Define it by fully observed columns."
    _refuse(source, expression.observed < 0, f"The subgroup {subgroup!r}", "unknown", remedy)
    if not expression.observed.any():
        raise DataError(
            f"The subgroup {subgroup!r} holds none of the {len(source)} rows. Check its spelling."
        )
    return expression.observed == 1


def read_shift(source: Source, shift: Any, subgroups: dict[str, np.ndarray] | None = None) -> np.ndarray:
    """Return a sensitivity shift per row, from a number, ``{subgroup: number}`` or a per-row argument.

    `subgroups` holds those already read from `source`, and gains the new ones.
    """
    if isinstance(shift, dict):
        if not all(np.isfinite(amount).all() for amount in shift.values()):
            raise DataError(f"delta must be finite, not {shift}.")
        known = {} if subgroups is None else subgroups
        known.update({rows: read_subgroup(source, rows) for rows in shift if rows not in known})
        return sum((amount * known[rows] for rows, amount in shift.items()), np.zeros(len(source)))
    if isinstance(shift, str) or np.ndim(shift):
        return read_numbers(source, shift, "delta")
    if not np.isfinite(shift):
        raise DataError(f"delta must be finite, not {shift}.")
    return np.full(len(source), float(shift))
