"""Chances of an event over time, and the areas under them, with their influence functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smmissing.analysis.linearised import Linearisation
from smmissing.analysis.survival import Hazard, TimeToEvent
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.data.follow_up import STRATUM
from smmissing.errors import IdentificationError
from smmissing.numerics.survival.cox import Residuals
from smmissing.numerics.survival.incidence import Incidence, area_readout, period_ends
from smmissing.numerics.survival.risk_sets import CENSORED, EVENT

#: Values that every row is given.
Scenario = Mapping[str, float]
# Rows times periods. Past this, event times are grouped, with an error of order 1 / periods ** 2.
_MOST_CELLS, _FEWEST_PERIODS, _CELLS_AT_ONCE = 1_000_000, 100, 2**16


@dataclass(frozen=True, eq=False)
class CurveRequest:
    """The chance of an event by each of `times`, under each of `scenarios`, averaged over the subjects.

    Attributes
    ----------
    of_any_cause : bool
        Whether competing events count too.
    is_area : bool
        Whether to give the area under that curve from zero, which is the restricted mean time lost.
    """

    times: np.ndarray
    scenarios: Sequence[Scenario]
    of_any_cause: bool
    is_area: bool = False

    def __call__(
        self, analysis: TimeToEvent, rows: Rows, values: Values, weights: np.ndarray, start: np.ndarray | None
    ) -> Linearisation:
        hazards = [analysis.hazard(rows, values, weights, start)]
        for cause in () if analysis.is_subdistribution else np.unique(hazards[0].spells.status):
            try:
                hazards += (
                    []
                    if cause in (CENSORED, EVENT)
                    else [analysis.hazard(rows, values, weights, None, cause)]
                )
            except IdentificationError as error:
                raise type(error)(
                    f"Curves need the hazard of the competing event {analysis.follow_up.causes[cause - 1]!r} "
                    f"too, and it cannot be fitted. {error} Or use subdistribution=True."
                ) from error
        curves = _Curves(self, analysis, hazards, rows, values, weights)
        return Linearisation(curves.value, curves.influence)


class _Cause:
    """One hazard summed over periods, and the derivatives of the outputs in its parts."""

    def __init__(self, hazard: Hazard, ends: np.ndarray, n_outputs: int) -> None:
        self.hazard, baseline = hazard, hazard.baseline
        self._reference, self._periods = np.median(baseline.risk.eta), len(ends)
        self._unit = np.exp(np.minimum(self._reference - baseline.risk.level, 300))
        self._rises = baseline.by_slot(baseline.jumps[None])[0] * self._unit
        self._period = np.searchsorted(ends, baseline.timeline.times)
        self.in_slots = np.zeros((n_outputs, len(baseline.timeline)))
        self.in_theta = np.zeros((n_outputs, len(baseline.theta)))

    def _slots(self, stratum: int) -> np.ndarray:
        slots = np.arange(*np.searchsorted(self.hazard.baseline.timeline.strata, [stratum, stratum + 1]))
        return slots[self._period[slots] < self._periods]

    def increments(self, stratum: int) -> np.ndarray:
        slots = self._slots(stratum)
        return np.bincount(self._period[slots], self._rises[slots], self._periods)

    def risks(self, Z: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(np.nan_to_num(self.hazard.baseline.theta @ Z) - self._reference, -300, 300))

    def add(self, outputs: slice, stratum: int, in_increments: np.ndarray, in_theta: np.ndarray) -> None:
        slots = self._slots(stratum)
        self.in_slots[outputs, slots] += in_increments[self._period[slots]].T * self._unit[slots]
        self.in_theta[outputs] += in_theta.T

    def influence(self, residuals: Residuals) -> np.ndarray:
        """Breslow's jumps vary with their risk sets, and with the coefficients (Tsiatis 1981)."""
        baseline = self.hazard.baseline
        in_jumps = self.in_slots[:, baseline.slots]
        influence = residuals.integral(in_jumps / baseline.sizes)
        if len(baseline.theta):
            in_theta = self.in_theta - (in_jumps * baseline.jumps) @ baseline.means.T
            influence += in_theta @ self.hazard.inverse_information @ residuals.scores.T
        return influence.T


class _Curves:
    """A request's outputs, scenario after scenario. Each subject keeps the covariates of their first row."""

    def __init__(
        self,
        request: CurveRequest,
        analysis: TimeToEvent,
        hazards: Sequence[Hazard],
        rows: Rows,
        values: Values,
        weights: np.ndarray,
    ) -> None:
        self._request, self._analysis, times = request, analysis, request.times
        self._rows, self._values, fixed = rows, values, request.scenarios[0]
        self._are_alike = STRATUM in fixed or set(analysis.covariates) <= set(fixed)
        self._is_product = not hazards[0].baseline.theta.size
        self._counted = np.r_[1.0, np.full(len(hazards) - 1, request.of_any_cause)]
        event_times = np.concatenate([h.baseline.timeline.times[h.baseline.slots] for h in hazards])
        ends = np.unique(times)
        if request.is_area or self._is_product or not self._counted.all():
            most = len(event_times) if self._are_alike else max(_MOST_CELLS // len(weights), _FEWEST_PERIODS)
            ends = period_ends(event_times, times, most)
        self._readout = (
            area_readout(ends, times, event_times) if request.is_area else 1.0 * (ends[:, None] == times)
        )
        self.value = np.zeros(len(request.scenarios) * len(times))
        self._causes = [_Cause(hazard, ends, len(self.value)) for hazard in hazards]

        positions = np.arange(analysis.nobs)[rows]
        if self._are_alike:
            positions, values, shares = positions[:1], {name: v[:1] for name, v in values.items()}, np.ones(1)
        else:
            shares = weights * (analysis.first_row[positions] == positions)
            self._total, shares = shares.sum(), shares / shares.sum()
        for outputs, stratum, part, columns, incidence in self._parts(positions, values, shares > 0):
            self.value[outputs] += shares[part] @ incidence.chances @ self._readout
            gradients = incidence.gradients(shares[part], self._readout)
            for cause, Z, in_increments, in_log_risks in zip(self._causes, columns, *gradients, strict=True):
                cause.add(outputs, stratum, in_increments, Z @ in_log_risks)

    def _parts(
        self, rows: np.ndarray, values: Values, is_wanted: np.ndarray
    ) -> Iterator[tuple[slice, int, np.ndarray, list[np.ndarray], Incidence]]:
        """Yield the incidence of a few rows of one stratum at a time, under each scenario."""
        count, size = len(self._request.times), max(_CELLS_AT_ONCE // len(self._readout), 64)
        wanted = np.flatnonzero(is_wanted)
        for number, scenario in enumerate(self._request.scenarios):
            given = {**values, **{name: np.full(len(rows), value) for name, value in scenario.items()}}
            columns = [cause.hazard.columns(rows, given) for cause in self._causes]
            risks = np.array([cause.risks(Z) for cause, Z in zip(self._causes, columns, strict=True)])
            strata = self._analysis.follow_up.stratum(rows, given)
            order = wanted[np.argsort(strata[wanted], kind="stable")]
            present, firsts = np.unique(strata[order], return_index=True)
            for stratum, members in zip(present, np.split(order, firsts[1:]), strict=False):
                increments = np.array([cause.increments(stratum) for cause in self._causes])
                for part in np.split(members, range(size, len(members), size)):
                    incidence = Incidence(increments, risks[:, part], self._counted, self._is_product)
                    outputs = slice(number * count, (number + 1) * count)
                    yield outputs, stratum, part, [Z[:, part] for Z in columns], incidence

    def influence(self, rows: Rows, values: Values) -> np.ndarray:
        are_fitted = rows is self._rows and values is self._values
        first, *others = (
            cause.influence(
                cause.hazard.baseline.residuals if are_fitted else cause.hazard.residuals(rows, values)
            )
            for cause in self._causes
        )
        influence = sum(others, first)
        if not self._are_alike:
            positions = np.arange(self._analysis.nobs)[rows]
            is_first = self._analysis.first_row[positions] == positions
            for outputs, _, part, _, incidence in self._parts(positions, values, is_first):
                influence[part, outputs] += (
                    incidence.chances @ self._readout - self.value[outputs]
                ) / self._total
        return influence
