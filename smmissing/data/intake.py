"""The one intake of rows: which of the user's rows a fit uses, with their weights and clusters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import numpy as np

from smmissing.data.arguments import read_names
from smmissing.data.panel import PanelSource
from smmissing.data.sample import read_sampling, read_subset, with_design_variables
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.data.survey import Survey


class DataOptions(TypedDict, total=False):
    """The keyword arguments that every analysis model takes."""

    auxiliary: str | Sequence[str] | None
    weights: Any
    groups: Any
    panel: Sequence[str] | None
    design: Survey | None
    subset: str | None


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
        design: Survey | None = None,
        subset: str | None = None,
    ) -> None:
        self.source = Source(data) if panel is None else PanelSource(data, panel)
        self._auxiliary, self.weights, self.groups = auxiliary, weights, groups
        self.design, self.condition = design, subset
        self.source, self.design_variables = with_design_variables(self.source, design)
        #: All rows count in a survey's design. `source` has those that `subset` may include.
        self.everyone = self.source
        self.source, self.subset = read_subset(self.source, subset)

    def auxiliary(self, variables: Iterable[str]) -> tuple[str, ...]:
        """Return the auxiliaries, the design's among them, that are not the analysis's own `variables`."""
        own, given = set(variables), read_names(self.source, self._auxiliary, "auxiliary")
        needed = () if self.subset is None else self.subset.variables
        return tuple(
            name for name in dict.fromkeys((*given, *needed, *self.design_variables)) if name not in own
        )

    def sample(self, needed: np.ndarray) -> tuple[np.ndarray, Sampling]:
        """Mark the `needed` rows whose weight is not zero, and return their sampling design."""
        rows = self.source.rows
        everyone = np.bincount(rows, needed, len(self.everyone)) > 0
        whole = read_sampling(self.everyone, everyone, self.weights, self.groups, self.design)
        used = needed if whole.weights is None else needed & (whole.weights[rows] != 0)
        return used, whole.take(rows[used])
