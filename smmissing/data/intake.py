"""The one intake of rows: which of the user's rows a fit uses, with their weights and clusters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import numpy as np

from smmissing.data.arguments import read_names
from smmissing.data.expression import Expression
from smmissing.data.filters import conditions_of
from smmissing.data.panel import PanelSource
from smmissing.data.ruled import apply_rules, flattened, require_flat
from smmissing.data.rules import Rules
from smmissing.data.sample import read_sampling, read_subset, with_design_variables
from smmissing.data.sampling import Sampling
from smmissing.data.screening import require_unfilled, require_well_coded
from smmissing.data.source import Source
from smmissing.data.survey import Survey
from smmissing.data.terms import is_nominal
from smmissing.errors import DataError


class DataOptions(TypedDict, total=False):
    """The keyword arguments that every analysis model takes."""

    auxiliary: str | Sequence[str] | None
    weights: Any
    groups: Any
    panel: Sequence[str] | None
    design: Survey | None
    subset: str | None
    rules: Rules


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
        rules: Rules = None,
    ) -> None:
        self.source = apply_rules(Source(data) if panel is None else PanelSource(data, panel), rules)
        self._auxiliary, self.weights, self.groups = auxiliary, weights, groups
        self.design, self.condition = design, subset
        self.source, self.design_variables = with_design_variables(self.source, design)
        #: All rows count in a survey's design. `source` has those that `subset` may include.
        self.everyone = self.source
        self.source, self.subset = read_subset(self.source, subset)
        self._exists = np.ones(len(self.source), dtype=bool)

    def admit(self, columns: Sequence[str], expressions: Sequence[Expression] = ()) -> None:
        """Check the `columns` that the analysis names, and leave out the rows that skip one of them."""
        source = self.source
        named = source.inputs([*columns, *read_names(source, self._auxiliary, "auxiliary")])
        require_well_coded(source, named, [name for name in named if is_nominal(name, expressions)])
        require_unfilled(source, named)
        if isinstance(source, PanelSource):
            _require_plain_series(source, named)
        if conditions := conditions_of(source, columns):
            stated = [self.condition] if self.condition else []
            self.condition = " and ".join(f"({each})" for each in dict.fromkeys([*stated, *conditions]))
            kept, self.subset = read_subset(source, self.condition)
            self._exists = np.isin(source.rows, kept.rows)

    def auxiliary(self, variables: Iterable[str]) -> tuple[str, ...]:
        """Return the auxiliaries, the design's among them, that are not the analysis's own `variables`."""
        own, given = set(variables), self.source.inputs(read_names(self.source, self._auxiliary, "auxiliary"))
        needed = () if self.subset is None else self.subset.variables
        return tuple(
            name for name in dict.fromkeys((*given, *needed, *self.design_variables)) if name not in own
        )

    def sample(self, needed: np.ndarray) -> tuple[np.ndarray, Sampling]:
        """Mark the `needed` rows whose weight is not zero, and return their sampling design."""
        rows, needed = self.source.rows, needed & self._exists
        everyone = np.bincount(rows, needed, len(self.everyone)) > 0
        whole = read_sampling(self.everyone, everyone, self.weights, self.groups, self.design)
        used = needed if whole.weights is None else needed & (whole.weights[rows] != 0)
        return used, whole.take(rows[used])


class FlatIntake(Intake):
    """For a model that has its own way with gaps, and takes each column as the rules leave it."""

    def __init__(self, data: Any, **arguments: Any) -> None:
        super().__init__(data, **arguments)
        self._ruled, self.source = self.source, flattened(self.source)

    def admit(self, columns: Sequence[str], expressions: Sequence[Expression] = ()) -> None:
        require_flat(self._ruled, [*columns, *read_names(self.source, self._auxiliary, "auxiliary")])
        super().admit(columns, expressions)


def _require_plain_series(source: PanelSource, names: Sequence[str]) -> None:
    """Refuse a lag or a lead that would be imputed without the rule of its column."""
    for name in names:
        column, lag = source.shift(name)
        variable = source.variable(column)
        is_ruled = column in source.recipes or variable.skipped is not None or variable.limits is not None
        if lag and is_ruled and (variable.stays_blank or source.variable(name).missing.any()):
            raise DataError(
                f"{name} cannot be imputed under {list(source.rules.get(column, ()))}. Write the computation "
                "inside the lag, as in lag(weight / height ** 2), or complete the data first with "
                "smm.impute(data, rules=...)."
            )
