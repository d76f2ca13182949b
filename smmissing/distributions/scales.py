"""Monotone transformations that make a skewed or bounded variable roughly normal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit


@dataclass(frozen=True)
class Scale:
    """Johnson's system: ``log(y - lower) - log(upper - y)``, less the terms whose bound is infinite.

    With no finite bound it is `y` itself. The result is then centred and scaled.
    """

    lower: float = -np.inf
    upper: float = np.inf
    centre: float = 0.0
    spread: float = 1.0

    @cached_property
    def is_linear(self) -> bool:
        return self.lower == -np.inf and self.upper == np.inf

    @property
    def name(self) -> str:
        if self.is_linear:
            return "its own scale"
        if np.isfinite([self.lower, self.upper]).all():
            return "a logit scale"
        return "the log scale" if self.lower == 0 else "a shifted log scale"

    @property
    def fitted_bounds(self) -> int:
        """The number of bounds that count as parameters, which zero does not."""
        return sum(0 < abs(bound) < np.inf for bound in (self.lower, self.upper))

    def standardised(self, y: np.ndarray) -> Scale:
        """Return the same transformation, centred and scaled on `y`."""
        raw = Scale(self.lower, self.upper).forward(y)[0]
        return replace(self, centre=float(raw.mean()), spread=float(raw.std()) or 1.0)

    @cached_property
    def _log_slope(self) -> float:
        """The part of the log Jacobian that is the same for every value."""
        width = self.upper - self.lower
        return float(np.log((width if width < np.inf else 1.0) / self.spread))

    def forward(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the transformed values and the log of the Jacobian; NaN outside the bounds."""
        if self.is_linear:
            return (y - self.centre) / self.spread, self._log_slope
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.upper == np.inf:
                raw = logs = np.log(y - self.lower)
            elif self.lower == -np.inf:
                raw = -(logs := np.log(self.upper - y))
            else:
                above, below = np.log(y - self.lower), np.log(self.upper - y)
                raw, logs = above - below, above + below
        return (raw - self.centre) / self.spread, self._log_slope - logs

    def backward(self, transformed: np.ndarray) -> np.ndarray:
        raw = self.centre + self.spread * transformed
        if self.is_linear:
            return raw
        if self.upper == np.inf:
            return self.lower + np.exp(raw)
        if self.lower == -np.inf:
            return self.upper - np.exp(-raw)
        return self.lower + (self.upper - self.lower) * expit(raw)
