"""Time at risk on the scale of the Nelson-Aalen hazard, which makes a Cox model nearly a Poisson one."""

from __future__ import annotations

import numpy as np

from smmissing.numerics.survival.cox import Baseline
from smmissing.numerics.survival.risk_sets import EVENT, Spells, Timeline

_EVENTS_PER_PERIOD = 20


def crude_hazard(spells: Spells, weights: np.ndarray, is_efron: bool) -> Baseline:
    """Return the hazard of the event with no covariates."""
    return Baseline(
        Timeline(spells).place(spells), np.zeros((0, len(weights))), weights, np.zeros(0), is_efron
    )


def period_exposures(spells: Spells, weights: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut time into up to `most` periods, with fewer events at the ends, where risk sets change fastest.

    Returns the crude hazard that each row accrues in each, with shape (periods, rows), and the period of each
    row's event, or -1.
    """
    baseline, is_event = crude_hazard(spells, weights, True), spells.status == EVENT
    times = spells.stop[is_event]
    count = int(np.clip(len(times) // _EVENTS_PER_PERIOD, 1, most))
    ends = np.unique(
        np.quantile(times, (1 - np.cos(np.pi * np.arange(1, count + 1) / count)) / 2, method="lower")
    )
    period = np.searchsorted(ends, baseline.timeline.times)[baseline.slots]
    exposures = baseline.accrue(baseline.risk, (period == np.arange(len(ends))[:, None]) * baseline.jumps)
    return np.maximum(exposures, 0), np.where(is_event, np.searchsorted(ends, spells.stop), -1)
