"""Whether Markov chains have mixed (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_RHAT = 1.01
MIN_ESS = 400
_TOLERABLE_CORRELATION = 0.3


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


def spacing_for_posterior(draws: np.ndarray, spacing: int) -> int:
    """Return `spacing` if posterior `draws` that far apart meet both targets, and else a longer one."""
    # Too few draws cannot reach the target however far apart they are.
    if draws[..., 0].size < 2 * MIN_ESS or (mixing := diagnose(draws)).mixed:
        return spacing
    shortfall = 3 * MIN_ESS / np.nan_to_num(mixing.ess_bulk, nan=1.0).min()
    return int(spacing * np.clip(np.ceil(shortfall), 2, 8))


def spacing_for_imputations(traces: np.ndarray, spacing: int) -> int:
    """Return `spacing` if every trace has forgotten itself after that many sweeps, and else a longer one.

    The correlation comes from the variogram, with the variance between chains for its sill. So chains that
    disagree or drift count as correlated, even when they are short and share a start.
    """
    deviations = traces - traces.mean(axis=(0, 1))
    # A value that is rarely imputed otherwise says nothing of mixing.
    moves = (np.diff(traces, axis=1) != 0).mean(axis=(0, 1)) > 0.2
    deviations = deviations[
        ..., moves & (np.abs(deviations).max(axis=(0, 1)) > 1e-5 * np.abs(traces).max(axis=(0, 1)))
    ]
    if not deviations.size:
        return spacing
    late, early = deviations[:, spacing:], deviations[:, :-spacing]
    sill = late.var(axis=(0, 1)) + late.mean(axis=1).var(axis=0) / max(len(late) - 1, 1)
    correlation = 1 - float((np.square(late - early).mean(axis=(0, 1)) / np.maximum(2 * sill, 1e-300)).min())
    # The largest of many noisy correlations is well above the truth.
    noise = np.sqrt((2 * np.log(deviations.shape[2]) + 2) * (1 + spacing / 4) / late[..., 0].size)
    correlation = np.tanh(np.arctanh(np.clip(correlation, 0, 0.999)) - noise)
    if correlation <= _TOLERABLE_CORRELATION:
        return spacing
    return int(np.ceil(spacing * np.clip(np.log(_TOLERABLE_CORRELATION) / np.log(correlation), 2, 5)))
