"""Response and working models for a time to an event."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.fit import SolvedEquations
from smmissing.analysis.linearised import Linearisation, LinearisedFit
from smmissing.analysis.survival import TimeToEvent
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.errors import IdentificationError
from smmissing.numerics.links import bounded_exp
from smmissing.numerics.newton import maximize
from smmissing.numerics.scaling import gram, times, whiten
from smmissing.numerics.survival.exposure import crude_hazard
from smmissing.numerics.survival.risk_sets import CENSORED, EVENT
from smmissing.results.weighted import WeightingOptions
from smmissing.weighting.augmentation import augment
from smmissing.weighting.base import InverseWeights, WeightedEstimate
from smmissing.weighting.weigh import weigh

_MOST_PERIODS = 16
# In rows. It keeps a small sample's weights near the inverse probabilities, and fades in a large one.
_RAKING_RIDGE = 30.0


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


@augment.register
def _augment(
    analysis: TimeToEvent,
    weights: InverseWeights,
    fit: SolvedEquations,
    options: WeightingOptions,
    cov_type: str,
) -> WeightedEstimate:
    """Score every row against doubly robust risk sets. A `fit` of further statistics is left as it is."""
    if len(fit.theta) == len(analysis.names) and not isinstance(fit, LinearisedFit):
        refit = analysis.fit(
            analysis.complete_rows, {}, risk_set_weights(analysis, weights, options), fit.params
        )
        assert isinstance(refit, SolvedEquations)
        fit = refit
    return augment.dispatch(Analysis)(analysis, weights, fit, options, cov_type)


def risk_set_weights(analysis: TimeToEvent, weights: InverseWeights, options: WeightingOptions) -> np.ndarray:
    """Return weights for the complete rows under which risk sets are right if either of dr's models is.

    Augmenting each risk set itself (Qi, Wang and Prentice 2005) can make a late one negative. So the inverse
    probabilities are raked instead, to the augmented sums over risk sets in each period of time.
    """
    rows, total = analysis.complete_rows, weights.total
    if options.method != "dr" or not analysis.incomplete:
        return total
    hazard = analysis.hazard(rows, {}, total)
    count = len(hazard.baseline.slots)
    n_periods = min(int(np.sqrt(count) / 3) + 1, _MOST_PERIODS)
    periods = 1.0 * (np.arange(count) * n_periods // count == np.arange(n_periods)[:, None])

    def summands(rows: Rows, values: Values) -> np.ndarray:
        own = hazard.residuals(rows, values)
        competes = own.risk.placed.spells.status > EVENT
        accrued = own.accrue(periods)
        by_period = own.observed(periods) - accrued, accrued
        return np.vstack(
            [*by_period, own.scores.T, own.Z, own.Z * own.expected, competes, own.Z * competes]
        ).T

    observed = summands(rows, {})
    centre = total @ observed / total.sum()
    observed -= centre
    basis = whiten(observed, drop_aliased=True).transform
    del observed
    if 3 * basis.shape[1] > len(total):
        return total

    def influence(rows: Rows, values: Values) -> np.ndarray:
        own = summands(rows, values)
        own -= centre
        return times(own, basis / total.sum())

    means = Linearisation(np.zeros(basis.shape[1]), influence)
    fit = LinearisedFit(means, rows, {}, total)
    target = augment.dispatch(Analysis)(analysis, weights, fit, options, "HC0")
    whitened = fit.fitted.influence * total.sum()
    return _rake(total, whitened, target.params, analysis.sampling.row_weights.sum())


def _rake(weights: np.ndarray, Z: np.ndarray, means: np.ndarray, size: float) -> np.ndarray:
    """Tilt `weights` towards giving whitened columns these `means`, and scale them to a sum of `size`."""
    centred, shares = Z - means, weights / weights.sum()

    def objective(tilt: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        tilted = len(Z) * shares * bounded_exp(centred @ tilt)
        ridge = _RAKING_RIDGE * np.eye(len(tilt))
        return (
            -tilted.sum() - tilt @ ridge @ tilt / 2,
            -tilted @ centred - ridge @ tilt,
            gram(centred, tilted) + ridge,
        )

    tilted = shares * bounded_exp(centred @ maximize(objective, np.zeros(len(means)), tol=1e-6).x)
    return size * tilted / tilted.sum()
