"""What the models of repeated outcomes share: choosing a method, and resampling subjects."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.arguments import read_groups
from smmissing.data.source import Source
from smmissing.models.options import fit_method


class LongitudinalModel(ABC):
    """A model of long `data`, whose bootstrap draws whole subjects."""

    methods: Mapping[str, str]
    data: Longitudinal

    @abstractmethod
    def _like(self, source: Source, **arguments: Any) -> LongitudinalModel:
        """Return the same model on other rows, with these per-row arguments."""

    @cached_property
    def _subjects(self) -> np.ndarray:
        subjects = read_groups(self.data.source, self.data.groups, needed=False)
        assert subjects is not None
        return subjects

    @property
    def groups(self) -> np.ndarray:
        """The subject of each row that has one."""
        return self._subjects[self._subjects >= 0]

    @property
    def nobs(self) -> int:
        return len(self.groups)

    def _fit(self, method: str, options: Mapping[str, Any]) -> Any:
        delta = options.get("delta")
        is_per_row = isinstance(delta, Mapping) and any(np.ndim(shift) for shift in delta.values())
        if is_per_row and options.get("cov_type") == "bootstrap":
            raise TypeError("With cov_type='bootstrap', give a shift for each row as the name of a column.")
        return fit_method(self.methods, method, self, options, resample=_resample)


def _resample(model: LongitudinalModel, rows: np.ndarray, groups: np.ndarray | None) -> LongitudinalModel:
    data, rows = model.data, np.flatnonzero(model._subjects >= 0)[rows]
    source = Source(data.source.frame.iloc[rows].reset_index(drop=True))
    source.namespace = data.source.namespace.frozen()
    arguments = {
        role: value if isinstance(value, str) else data.source.argument(value, role).array[rows]
        for role, value in {"time": data.time, **data.offset_arguments}.items()
        if value is not None
    }
    return model._like(source, groups=groups, auxiliary=data.auxiliary, **arguments)
