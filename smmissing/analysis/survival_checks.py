"""How well a Cox model fits, with influence functions: proportional hazards, and concordance."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from smmissing.analysis.linearised import Linearisation
from smmissing.analysis.survival import Hazard, TimeToEvent
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.errors import IdentificationError
from smmissing.numerics.survival.concordance import Ranking

#: A function of time with one or more rows.
InTime = Callable[[np.ndarray], np.ndarray]


def _efficient_scores(hazard: Hazard, in_slots: np.ndarray) -> Callable[[Rows, Values], list[np.ndarray]]:
    """Return the scores of the columns times each function of time, less what the coefficients take up."""
    baseline = hazard.baseline
    taken = [hazard.inverse_information @ baseline.information(each) for each in in_slots]

    def scores(rows: Rows, values: Values) -> list[np.ndarray]:
        residuals = hazard.residuals(rows, values)
        return [
            residuals.scores_times(g) - residuals.scores @ part
            for g, part in zip(in_slots, taken, strict=True)
        ]

    return scores


def trend_scores(
    in_time: InTime,
    analysis: TimeToEvent,
    rows: Rows,
    values: Values,
    weights: np.ndarray,
    start: np.ndarray | None,
) -> Linearisation:
    """Return the scores for a trend of each coefficient in time (Grambsch and Therneau 1994)."""
    hazard = analysis.hazard(rows, values, weights, start)
    baseline, back = hazard.baseline, np.linalg.inv(hazard.transform)
    trend = in_time(baseline.timeline.times)
    scores, cross = _efficient_scores(hazard, trend[None]), baseline.information(trend)
    cov = baseline.information(trend**2) - cross @ hazard.inverse_information @ cross
    if np.linalg.eigvals(hazard.inverse_information @ cov).real.min() < 1e-9:
        raise IdentificationError(
            f"The {len(baseline.slots)} events fall at too few times, for some term, to show whether its "
            "effect changes. Remove terms that apply to one period only."
        )
    value = weights @ scores(rows, values)[0] @ back

    def influence(rows: Rows, values: Values) -> np.ndarray:
        return scores(rows, values)[0] @ back - value / weights.sum()

    return Linearisation(value, influence, None if analysis.is_subdistribution else back.T @ cov @ back)


def coefficients_in_time(
    basis: InTime,
    columns: np.ndarray,
    analysis: TimeToEvent,
    rows: Rows,
    values: Values,
    weights: np.ndarray,
    start: np.ndarray | None,
) -> Linearisation:
    """Regress the scaled Schoenfeld residuals of some `columns` on a `basis` whose first row is constant.

    The estimates have shape (basis, columns), flattened, and include the fit's own coefficients.
    """
    hazard = analysis.hazard(rows, values, weights, start)
    baseline, in_slots = hazard.baseline, basis(hazard.baseline.timeline.times)
    at_events = in_slots[:, baseline.slots]
    projection = np.linalg.pinv(
        at_events * baseline.event_weights @ at_events.T / baseline.event_weights.sum()
    )
    scores, bread = (
        _efficient_scores(hazard, in_slots),
        hazard.inverse_information @ hazard.transform[columns].T,
    )

    def terms(rows: Rows, values: Values) -> np.ndarray:
        each = np.einsum("ab,brc->rac", projection, np.array(scores(rows, values)) @ bread)
        each[:, 0] += hazard.residuals(rows, values).scores @ bread
        return each.reshape(len(each), -1)

    change = weights @ terms(rows, values)
    value = change + np.pad(hazard.transform[columns] @ baseline.theta, (0, len(change) - len(columns)))
    return Linearisation(value, lambda rows, values: terms(rows, values) - change / weights.sum())


def concordance(
    analysis: TimeToEvent, rows: Rows, values: Values, weights: np.ndarray, start: np.ndarray | None
) -> Linearisation:
    """Return Harrell's C of the linear predictor, which is taken as fixed, within strata."""
    hazard = analysis.hazard(rows, values, weights, start)
    return ranking_concordance(
        lambda rows, values: Ranking(
            hazard.place(rows, values), hazard.baseline.theta @ hazard.columns(rows, values)
        ),
        rows,
        values,
        weights,
    )


def ranking_concordance(
    rank: Callable[[Rows, Values], Ranking], rows: Rows, values: Values, weights: np.ndarray
) -> Linearisation:
    """Return Harrell's C of any ranking of the rows, a ratio of two U-statistics."""
    fitted = rank(rows, values)
    own = fitted.against(fitted, weights)
    concordant, comparable = own @ weights
    value = concordant / comparable

    def influence(others: Rows, given: Values) -> np.ndarray:
        counts = own if others is rows and given is values else rank(others, given).against(fitted, weights)
        return (2 * (counts[0] - value * counts[1]) / comparable)[:, None]

    return Linearisation(np.array([value]), influence)
