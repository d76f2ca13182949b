"""From imputed lags and leads back to the user's own columns."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import pandas as pd

from smmissing.data.completion import Cells
from smmissing.data.expression import Values
from smmissing.data.panel import PanelSource
from smmissing.errors import DataError
from smmissing.imputation.layout import Layout
from smmissing.joint.plan import Plan


@dataclass(frozen=True, eq=False)
class PanelLayout(Layout):
    """A shifted variable's values go to the rows that they come from, if the data have those rows."""

    def targets(self, column: str) -> Sequence[str]:
        """Only a sensitivity shift asks for these."""
        assert isinstance(self.source, PanelSource)
        for name in self.columns:
            series, lag = self.source.shift(name)
            if lag and column in (name, series) and self.source.variable(name).missing.any():
                raise DataError(
                    f"The imputed values of {series!r} cannot be shifted, since other rows read them through "
                    f"{name}. Shift another variable, or fit a formula without that term."
                )
        return super().targets(column)

    def cells(self, plan: Plan, values: Values, number: int) -> Cells:
        assert isinstance(self.source, PanelSource)
        merged: dict[Hashable, pd.Series] = {}
        for label, cells in Layout(**vars(self)).cells(plan, values, number).items():
            column, lag = self.source.shift(str(label))
            if lag:
                label, cells = (
                    self.source.label(column),
                    cells.set_axis(self.source.positions(lag)[cells.index]),
                )
            cells = pd.concat([merged[label], cells]) if label in merged else cells
            merged[label] = cells[(cells.index >= 0) & ~cells.index.duplicated()]
        return merged
