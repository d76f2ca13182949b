"""What the models of repeated outcomes share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from smmissing.analysis.events import EventOptions
from smmissing.analysis.longitudinal import Longitudinal
from smmissing.imputation.longitudinal import set_up_visits
from smmissing.imputation.setup import set_up
from smmissing.methods.options import DropoutWeightOptions, ImputationOptions
from smmissing.models.base import AnalysisModel, Subject
from smmissing.results.base import Results

LongitudinalT = TypeVar("LongitudinalT", bound=Longitudinal)

set_up.register(Longitudinal, set_up_visits)


class VisitImputationOptions(ImputationOptions, EventOptions):
    pass


class ShiftedDropoutOptions(DropoutWeightOptions, total=False):
    delta: Mapping[str, object] | None


_NOT_TAKEN = {
    "weights": "its only weights are those for dropout. Use smm.glm with weights= and groups=",
    "design": "its only weights are those for dropout. Use smm.glm with design=",
    "subset": "it has no survey design for the other rows to count in. Pass only the members' rows",
    "panel": "groups= and time= name the subject and the visit",
}


def refuse_arguments(function: str, names: Iterable[str]) -> None:
    """Refuse keyword arguments that a model of long data lacks, with the reason if other models have them."""
    for name in names:
        reason = f": {_NOT_TAKEN[name]}" if name in _NOT_TAKEN else ""
        raise TypeError(f"smm.{function} takes no {name}={reason}.")


class LongitudinalModel(AnalysisModel[LongitudinalT]):
    """A model of long data. Each method lays out the visits itself, so every supplied row is passed on."""

    def on_rows(self, needed: np.ndarray) -> LongitudinalT:
        return self.whole

    def analysis(self, options: Mapping[str, object] | None = None) -> LongitudinalT:
        delta = (options or {}).get("delta")
        is_per_row = isinstance(delta, Mapping) and any(np.ndim(shift) for shift in delta.values())
        if is_per_row and options and options.get("cov_type") == "bootstrap":
            raise TypeError("With cov_type='bootstrap', give a shift for each row as the name of a column.")
        return self.whole

    def subject(self, result: Results) -> Subject:
        visits = {"time": self.whole.data.time, "groups": self.whole.data.groups}
        return replace(super().subject(result), naive_label="Available rows", visits=visits)
