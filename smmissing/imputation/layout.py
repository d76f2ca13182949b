"""How the user's columns stand in an imputation plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from smmissing.data.completion import Cells, decode_cells, invert_outcome, outcome_function
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.data.source import Source
from smmissing.distributions.possible_values import PossibleValues
from smmissing.joint.plan import Plan
from smmissing.numerics.families import Family


@dataclass(frozen=True, eq=False)
class Hidden:
    """A `column` that is not imputed itself: the `outcome` made from it is, as the plan's `target`."""

    column: str
    target: str
    outcome: Outcome


@dataclass(frozen=True, eq=False)
class Layout:
    """Translates between the user's columns and a plan's targets. By default they have the same names.

    Attributes
    ----------
    source : Source
        The user's data, on the rows that the fit uses.
    unit, visit : ndarray or None
        For a plan with one row per subject, the plan's row and the visit of each row of `source`.
    wide : mapping
        For each column that is spread over visits, its name in the plan at each visit.
    families : mapping
        The family of an outcome column whose nodes do not state it.
    columns : tuple of str
        Columns that may be filled in without being a target, such as those known from a cluster's other rows.
    rounds_hidden : bool
        Whether to round a hidden column to its recorded precision even where that moves the outcome.
    """

    source: Source
    unit: np.ndarray | None = None
    visit: np.ndarray | None = None
    wide: Mapping[str, Sequence[str]] = field(default_factory=dict)
    families: Mapping[str, Family] = field(default_factory=dict)
    hidden: Hidden | None = None
    columns: tuple[str, ...] = ()
    rounds_hidden: bool = False

    def targets(self, column: str) -> Sequence[str]:
        """Return the plan's names for a column."""
        if self.hidden is not None and column == self.hidden.column:
            return [self.hidden.target]
        return self.wide.get(column, [column])

    def to_plan(self, column: str, per_row: np.ndarray, n_units: int) -> np.ndarray:
        """Rearrange a number for each row of the source as (targets, rows of the plan).

        A visit that has no row takes the number of the subject's previous visit, or else the next.
        """
        if self.unit is None:
            return per_row[None]
        grid = np.full((len(self.targets(column)), n_units), np.nan)
        grid[self.visit if column in self.wide else 0, self.unit] = per_row
        return pd.DataFrame(grid).ffill().bfill().to_numpy()

    def cells(self, plan: Plan, values: Values, number: int) -> Cells:
        """Return the user's missing cells, from the plan's completed `values` in imputation `number`."""
        spread = {target for targets in self.wide.values() for target in targets}
        names = dict.fromkeys([*self.columns, *self.wide, *(name for name in values if name not in spread)])
        filled = {}
        for name in names:
            if name in self.source and (missing := self.source.variable(name).missing).any():
                if self.hidden is not None and name == self.hidden.column:
                    filled[name] = self.reveal(plan, values, number)[0]
                    continue
                grid = np.array([self._completed(plan, values, target) for target in self.targets(name)])
                if self.unit is not None:
                    grid = grid[self.visit if name in self.wide else 0, self.unit]
                filled[name] = grid.ravel()[missing]
        return decode_cells(self.source, filled)

    @staticmethod
    def _completed(plan: Plan, values: Values, name: str) -> np.ndarray:
        return values[name] if name in values else plan.source.variable(name).values

    def reveal(
        self, plan: Plan, values: Values, number: int
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Return the hidden column's missing values, and the outcome as a function of them."""
        assert self.hidden is not None
        outcome, variable = self.hidden.outcome, self.source.variable(self.hidden.column)
        others = {name: self._completed(plan, values, name) for name in outcome.variables}
        function = outcome_function(outcome, self.source, variable.name, others)
        imputed, observed = values[self.hidden.target][variable.missing], variable.values[~variable.missing]
        outcomes = np.unique(outcome.observed[~np.isnan(outcome.observed)])
        is_continuous, rng = variable.levels is None and len(outcomes) > 2, np.random.default_rng(number)
        exact = invert_outcome(function, imputed, observed, is_continuous, rng)
        possible = PossibleValues.learn(observed)
        if not (is_continuous and possible.step):
            return exact, function
        if self.rounds_hidden:
            with np.errstate(all="ignore"):
                # Rounding up with this chance keeps the outcome's mean.
                down, up = possible.snap(exact, 0.0), possible.snap(exact, 1.0)
                low, high = function(down), function(up)
                is_down = (rng.random(len(exact)) > (imputed - low) / (high - low)) | ~np.isfinite(high)
                return np.where(is_down, down, up), function
        snapped = possible.snap(exact)
        return np.where(np.abs(snapped - exact) < 1e-5 * possible.step, snapped, exact), function
