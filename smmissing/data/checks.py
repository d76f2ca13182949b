"""Faults that show only when columns are seen together."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from smmissing.data.source import Source
from smmissing.errors import IdentificationError


def require_pairs_observed(source: Source, names: Sequence[str]) -> None:
    """Refuse variables that are never seen together: nothing in the data says how they are related."""
    incomplete = [name for name in names if source.variable(name).missing.any()]
    observed = {name: ~np.isnan(source.variable(name).provisional) for name in incomplete}
    for first, second in combinations(incomplete, 2):
        if not (observed[first] & observed[second]).any():
            raise IdentificationError(
                f"{first!r} (observed in {observed[first].sum()} rows) and {second!r} "
                f"({observed[second].sum()} rows) are never observed together, so the data cannot say how "
                "they are related. Remove one of them, or add rows that have both."
            )


def require_exact_values(source: Source, names: Sequence[str]) -> None:
    """Refuse to weight the complete rows when some brackets hold none of them."""
    for name in names:
        if (censored := source.variable(name).censored).sum() > max(5, np.sqrt(len(source)) / 4):
            raise IdentificationError(
                f"Positivity fails: {name!r} is known only by its limits in {source.name_rows(censored)}, "
                "between which it was never observed exactly, so no complete row stands for them. Use "
                "method='mi' or 'ml'."
            )
