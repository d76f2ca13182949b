"""Faults that show only when columns are seen together."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from smmissing.data.source import Source
from smmissing.errors import IdentificationError

_ROWS_TO_INSPECT = 1000
_FEWEST_DISTINCT = 8


def require_pairs_observed(source: Source, names: Sequence[str]) -> None:
    """Refuse variables that are never seen together: nothing in the data says how they are related."""
    incomplete = [name for name in names if source.variable(name).missing.any()]
    observed = {name: ~source.variable(name).missing for name in incomplete}
    for first, second in combinations(incomplete, 2):
        if not (observed[first] & observed[second]).any():
            raise IdentificationError(
                f"{first!r} (observed in {observed[first].sum()} rows) and {second!r} "
                f"({observed[second].sum()} rows) are never observed together, so the data cannot say how "
                "they are related. Remove one of them, or add rows that have both."
            )


def find_derived_column(source: Source, names: Sequence[str]) -> str | None:
    """Describe an incomplete column that is a function of another, such as a square stored beside its root.

    Imputed apart, the two would lose their relation. Exact linear copies count as collinearity instead.
    """
    variables = [source.variable(name) for name in names]
    numeric = {v.name: v.values for v in variables if v.levels is None or v.is_boolean}
    missing = {v.name: mask for v in variables if (mask := v.missing).any()}
    for name, lacks in missing.items():
        inputs = [other for other in missing if other != name and other in numeric]
        inputs = [other for other in inputs if not (missing[other] & ~lacks).any()]
        if not inputs:
            continue
        rows = np.flatnonzero(~lacks)[:_ROWS_TO_INSPECT]
        target = source.variable(name).values[rows]
        seen = {other: values[rows] for other, values in numeric.items() if other != name}
        seen = {other: values for other, values in seen.items() if not np.isnan(values).any()}
        for root in inputs:
            found = _explain(target, root, seen)
            if found:
                return (
                    f"Column {name!r} is a function of {found} in the {int((~lacks).sum())} rows that have "
                    f"it, and is missing wherever {root!r} is. Imputed apart, they would bias the fit. Drop "
                    f"the column and write it in the formula, as in I({root} ** 2), np.log({root}) or "
                    f"{root}:z."
                )
    return None


def _explain(target: np.ndarray, root: str, seen: dict[str, np.ndarray]) -> str | None:
    x = seen[root]
    distinct = len(np.unique(x))
    if len(x) < 3 * _FEWEST_DISTINCT or np.ptp(target) == 0 or distinct < 2 or _is_spanned(target, [x]):
        return None
    if distinct >= _FEWEST_DISTINCT and _is_smooth_function(target, x):
        return repr(root)
    for other, z in seen.items():
        if other == root or len(np.unique(target)) < _FEWEST_DISTINCT or _is_spanned(target, [x, z]):
            continue
        if _is_spanned(target, [x, z, (x - x.mean()) * (z - z.mean())]):
            return f"{root!r} and {other!r}"
    return None


def _is_spanned(target: np.ndarray, columns: list[np.ndarray]) -> bool:
    """Whether `target` is a linear function of `columns`, up to the rounding of a saved file."""
    basis = np.column_stack([column - column.mean() for column in columns])
    basis /= np.linalg.norm(basis, axis=0) + np.finfo(float).tiny
    centred = target - target.mean()
    residual = centred - basis @ np.linalg.lstsq(basis, centred, rcond=None)[0]
    return bool(residual @ residual < 1e-6 * (centred @ centred))


def _is_smooth_function(target: np.ndarray, x: np.ndarray) -> bool:
    """Whether equal x give equal targets, and the target turns at most twice as x grows."""
    order = np.lexsort((target, x))
    steps, gaps = np.diff(target[order]), np.diff(x[order])
    if (steps[gaps == 0] != 0).any():
        return False
    directions = np.sign(steps[steps != 0])
    turns = int((directions[1:] != directions[:-1]).sum())
    if len(directions) < _FEWEST_DISTINCT - 1:
        # A few steps could be chance, unless each side of them holds many rows.
        return turns == 0 and np.unique(target, return_counts=True)[1].min() >= 10
    return turns <= 2
