"""From imputed lags and leads back to the user's own columns."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import pandas as pd

from smmissing.data.completion import Cells
from smmissing.data.expression import Values
from smmissing.data.panel import PanelSource
from smmissing.imputation.layout import Layout
from smmissing.joint.plan import Plan


@dataclass(frozen=True, eq=False)
class PanelLayout(Layout):
    """A shifted variable's values go to the rows that they come from, if the data have those rows."""

    def cells(self, plan: Plan, values: Values, number: int) -> Cells:
        assert isinstance(self.source, PanelSource)
        merged: dict[Hashable, pd.Series] = {}
        for label, cells in super().cells(plan, values, number).items():
            column, lag = self.source.shift(str(label))
            if lag:
                label, cells = (
                    self.source.label(column),
                    cells.set_axis(self.source.positions(lag)[cells.index]),
                )
            cells = pd.concat([merged[label], cells]) if label in merged else cells
            merged[label] = cells[(cells.index >= 0) & ~cells.index.duplicated()]
        return merged
