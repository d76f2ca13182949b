"""Linear models for a latent outcome that is censored, or is seen only between two columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smmissing.analysis.likelihood import LikelihoodRegression
from smmissing.distributions.base import Law
from smmissing.distributions.intervals import IntervalCensored


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentRegression(LikelihoodRegression):
    """Its law is of ``(latent - centre) / law.unit``, with the log of the error's scale as its one shape."""

    centre: float

    @property
    def names(self) -> Sequence[str]:
        return [*self.design.names, "log(scale)"]

    @property
    def terms(self) -> Mapping[str, slice]:
        return self.design.term_slices

    def law_of(self, y: np.ndarray) -> tuple[Law, np.ndarray]:
        return self.law.looked_up(y) if isinstance(self.law, IntervalCensored) else (self.law, y)

    @property
    def reporting(self) -> tuple[np.ndarray, np.ndarray]:
        width, unit = len(self.design.names), self.law.unit
        shift = np.r_[self.centre, np.zeros(width - 1), np.log(unit)]
        return np.diag(np.r_[np.full(width, unit), 1.0]), shift
