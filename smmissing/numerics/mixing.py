"""Whether Markov chains have mixed (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_RHAT = 1.01
MIN_ESS = 400


@dataclass(frozen=True)
class Mixing:
    """Rank-normalised split R-hat, and bulk and tail effective sample sizes, by parameter."""

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray

    @property
    def unmixed(self) -> np.ndarray:
        """Which parameters miss either target."""
        return ~((self.rhat <= MAX_RHAT) & (np.minimum(self.ess_bulk, self.ess_tail) >= MIN_ESS))

    @property
    def mixed(self) -> bool:
        return not self.unmixed.any()


def diagnose(draws: np.ndarray) -> Mixing:
    """Diagnose draws of shape (chains, draws, parameters). A single chain is judged by its two halves."""
    from arviz_stats.base import array_stats

    if len(draws) == 1:
        half = draws.shape[1] // 2
        draws = draws[0, : 2 * half].reshape(2, half, -1)
    by_parameter = np.ascontiguousarray(draws.transpose(2, 0, 1))
    # A chain that never moved has no variance; its NaN counts as not mixed.
    with np.errstate(divide="ignore", invalid="ignore"):
        return Mixing(
            array_stats.rhat(by_parameter),
            array_stats.ess(by_parameter, method="bulk"),
            array_stats.ess(by_parameter, method="tail", prob=(0.05, 0.95)),
        )
