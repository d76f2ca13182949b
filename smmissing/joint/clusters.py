"""What clusters change in a plan: variables that belong to a cluster, and the means of those that do not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.data.columns import Variable
from smmissing.data.source import Source

# Fewer agreements than this, expected to have failed by chance, do not show a variable to be constant.
_CONVINCING = 5


def cluster_values(variable: Variable, groups: np.ndarray) -> np.ndarray | None:
    """Return each cluster's value, NaN if unknown, when the variable is evidently constant in clusters."""
    seen = ~variable.missing
    values = np.full(groups.max() + 1, np.nan)
    values[groups[seen]] = variable.values[seen]
    if (values[groups[seen]] != variable.values[seen]).any():
        return None
    known = values[~np.isnan(values)]
    disagreement = 1 - np.square(np.unique(known, return_counts=True)[1] / len(known)).sum()
    return values if (seen.sum() - len(known)) * disagreement >= _CONVINCING else None


def cluster_context(
    source: Source, groups: np.ndarray, names: Sequence[str]
) -> tuple[Source, list[str], list[str]]:
    """Find the cluster-level variables among `names`.

    Returns a source in which their values are carried to every row of a cluster, their names, and the names
    of new variables (cluster-level too) that hold the cluster means of complete row-level numbers. A
    cluster's own variables can be related to its rows only through such means.
    """
    cluster_level, means = [], []
    for name in names:
        values = cluster_values(source.variable(name), groups)
        if values is not None:
            source = source.with_values(name, values[groups])
            cluster_level.append(name)
    if any(source.variable(name).missing.any() for name in cluster_level):
        sizes = np.bincount(groups)
        for variable in [source.variable(name) for name in names if name not in cluster_level]:
            if not variable.missing.any() and (variable.levels is None or len(variable.levels) == 2):
                mean = np.bincount(groups, variable.values) / sizes
                if mean.std() > 1e-6 * variable.values.std():
                    source, name = source.with_variable(f"mean_{variable.name}", mean[groups])
                    means.append(name)
    return source, cluster_level + means, means
