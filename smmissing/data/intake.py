"""The one intake of rows: which of the user's rows a fit uses, with their weights and clusters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import numpy as np

from smmissing.data.arguments import read_groups, read_names, read_weights
from smmissing.data.panel import PanelSource
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source


class DataOptions(TypedDict, total=False):
    """The keyword arguments that every analysis model takes."""

    auxiliary: str | Sequence[str] | None
    weights: Any
    groups: Any
    panel: Sequence[str] | None


class Intake:
    """The user's data, with the arguments that say how its rows were sampled."""

    def __init__(
        self,
        data: Any,
        *,
        auxiliary: str | Sequence[str] | None = None,
        weights: Any = None,
        groups: Any = None,
        panel: Sequence[str] | None = None,
    ) -> None:
        self.source = Source(data) if panel is None else PanelSource(data, panel)
        self._auxiliary, self.weights, self.groups = auxiliary, weights, groups

    def auxiliary(self, variables: Iterable[str]) -> tuple[str, ...]:
        """Return the auxiliary columns that are not among the analysis's own `variables`."""
        own = set(variables)
        return tuple(
            name for name in read_names(self.source, self._auxiliary, "auxiliary") if name not in own
        )

    def sample(self, needed: np.ndarray) -> tuple[np.ndarray, Sampling]:
        """Mark the `needed` rows whose weight is not zero, and return their sampling design."""
        weights = read_weights(self.source, self.weights, needed)
        used = needed if weights is None else needed & (weights != 0)
        whole = Sampling(len(used), weights, read_groups(self.source, self.groups, used))
        return used, whole.take(np.flatnonzero(used))
