"""The values that an imputation of a numeric variable may take."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_FINEST_LATTICE = 1e5
_MOST_RANGES = 6


@dataclass(frozen=True)
class PossibleValues:
    """Bounds, and the lattice ``origin + k * step`` if the values are recorded on one."""

    lower: float = -np.inf
    upper: float = np.inf
    origin: float = 0.0
    step: float = 0.0

    @classmethod
    def learn(cls, observed: np.ndarray) -> PossibleValues:
        """Infer a plausible range, a sign, the bound of a share, and the precision of recording."""
        low, high = observed.min(), observed.max()
        lower = max(low - _reach(-observed), 0.0 if low >= 0 else -np.inf)
        upper = min(high + _reach(observed), 0.0 if high <= 0 else _whole(observed) if low >= 0 else np.inf)
        return cls(lower, upper, float(low), _lattice_step(np.unique(observed)))

    def contains(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.lower) & (values <= self.upper)

    def snap(self, values: np.ndarray, nudge: np.ndarray | float = 0.5) -> np.ndarray:
        """Round to the lattice. With a uniform `nudge`, rounding is random and keeps the mean."""
        if not self.step:
            return values
        snapped = self.origin + self.step * np.floor((values - self.origin) / self.step + nudge)
        # Sums of 0.1 must come out as the 0.3 that a file would hold.
        return np.round(snapped, min(6 - int(np.log10(self.step)), 22)) if self.step < 1 else snapped


def _reach(observed: np.ndarray) -> float:
    """Return how far above the observed values an imputation may lie: one range, or more for a long tail.

    Without a limit, an outlying outcome could drag its covariate as far as it takes to explain it.
    """
    median, shoulder, top = np.quantile(observed, [0.5, 0.9, 1])
    span = top - observed.min()
    # The tail goes on lengthening at the rate that it has shown.
    return float(
        np.clip(
            (top - shoulder) ** 2 / max(shoulder - median, 1e-9 * span, 1e-300), span, _MOST_RANGES * span
        )
    )


def _whole(observed: np.ndarray) -> float:
    """Return 1 for a proportion, 100 for a percentage that crowds up to it, and otherwise infinity."""
    if 0.8 < observed.max() <= 1:
        return 1.0
    return 100.0 if observed.max() <= 100 and (observed >= 97).sum() >= 3 else np.inf


def _lattice_step(distinct: np.ndarray) -> float:
    """Return the largest step of which all gaps are multiples, or 0."""
    if len(distinct) < 2:
        return 0.0
    distances = distinct - distinct[0]
    span, smallest = distances[-1], np.diff(distinct).min()
    for divisor in range(1, 21):
        count = np.round(span * divisor / smallest)
        if count > _FINEST_LATTICE:
            break
        multiples = distances * (count / span)
        if np.abs(multiples - np.round(multiples)).max() < 1e-4:
            return float(f"{span / count:.12g}")
    return 1.0 if (distinct % 1 == 0).all() else 0.0
