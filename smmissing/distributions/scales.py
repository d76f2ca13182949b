"""Monotone transformations that make a skewed or bounded variable roughly normal."""

from __future__ import annotations

from dataclasses import dataclass, replace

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

    @property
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

    def forward(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the transformed values and the log of the Jacobian; NaN outside the bounds."""
        log_spread = float(np.log(self.spread))
        if self.is_linear:
            return (y - self.centre) / self.spread, -log_spread
        with np.errstate(invalid="ignore", divide="ignore"):
            above = np.log(y - self.lower) if self.lower > -np.inf else 0.0
            below = np.log(self.upper - y) if self.upper < np.inf else 0.0
            width = self.upper - self.lower
            log_width = np.log(width) if width < np.inf else 0.0
            return np.asarray(
                above - below - self.centre
            ) / self.spread, log_width - log_spread - above - below

    def backward(self, transformed: np.ndarray) -> np.ndarray:
        raw = self.centre + self.spread * transformed
        if self.is_linear:
            return raw
        if self.upper == np.inf:
            return self.lower + np.exp(raw)
        if self.lower == -np.inf:
            return self.upper - np.exp(-raw)
        return self.lower + (self.upper - self.lower) * expit(raw)
