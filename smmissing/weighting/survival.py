"""Response and working models for a time to an event."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.survival import TimeToEvent
from smmissing.errors import IdentificationError
from smmissing.numerics.survival.exposure import crude_hazard
from smmissing.numerics.survival.risk_sets import CENSORED, EVENT
from smmissing.results.weighted import WeightingOptions
from smmissing.weighting.base import InverseWeights
from smmissing.weighting.weigh import weigh


@weigh.register
def _weigh(analysis: TimeToEvent, options: WeightingOptions) -> InverseWeights:
    return weigh_follow_up(analysis, analysis, options)


def weigh_follow_up(analysis: Analysis, events: TimeToEvent, options: WeightingOptions) -> InverseWeights:
    """Default models also see each subject's Nelson-Aalen hazard and last status (White and Royston 2009)."""
    if analysis.incomplete and events.is_narrowly_stratified:
        raise IdentificationError(
            "Most strata have only a few rows, as matched sets do, and weights cannot stand for the rows "
            "that a small risk set has lost. Use method='mi' or 'cc'."
        )
    source, added = analysis.source, []
    for label, values in _summaries(events).items() if analysis.incomplete else ():
        if np.ptp(values) > 0:
            source, name = source.with_variable(label, values)
            added.append(name)
    informed = replace(analysis, source=source, auxiliary=(*analysis.auxiliary, *added))
    weights = weigh.dispatch(Analysis)(informed, options)
    weights.analysis = analysis
    return weights


def _summaries(analysis: TimeToEvent) -> dict[str, np.ndarray]:
    spells, first = analysis.pooled_spells(), analysis.first_row
    status = np.where(spells.status < 0, EVENT, spells.status)
    accrued = crude_hazard(spells._replace(status=status), analysis.sampling.row_weights, False).expected
    summaries = {"cumulative_hazard": np.bincount(first, accrued)[first]}
    if analysis.subjects is not None:
        summaries["last_time"] = spells.stop[analysis.last_row]
        if spells.status.min() >= CENSORED:
            for cause, label in enumerate(("subject_events", "competing_events"), EVENT):
                summaries[label] = np.bincount(first, np.minimum(status, EVENT + 1) == cause)[first]
    return summaries
