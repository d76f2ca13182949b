"""Cox's (1972) partial likelihood, with Breslow's or Efron's (1977) handling of ties."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import eigh

from smmissing.errors import IdentificationError
from smmissing.numerics.newton import Solution, ascent_step, maximize
from smmissing.numerics.sandwich import cluster_grams, cluster_sums
from smmissing.numerics.scaling import column_names, gram
from smmissing.numerics.separation import SeparationError
from smmissing.numerics.survival.risk_sets import HazardOverflowError, PlacedSpells, RiskSets, sum_by

_TIGHT, _LOOSE = 1e-9, 1e-3
# Where the likelihood has no maximum, every Newton step moves some log hazard ratio by 1 or more.
_SUSPECT_STEP = 0.3
_MOST_EXPECTED = 6.0


class Baseline:
    """The baseline hazard that maximises the likelihood at `theta`, with the risk sets' mean covariates.

    `Z` has shape (columns, rows), and may have no columns. Each event has a jump of its own, since under
    Efron's rule tied events leave the risk set gradually.

    Attributes
    ----------
    jumps : ndarray
        Each event's jump in the cumulative hazard, in units of exp(-level) for its slot.
    """

    def __init__(
        self, placed: PlacedSpells, Z: np.ndarray, weights: np.ndarray, theta: np.ndarray, is_efron: bool
    ) -> None:
        self.Z, self.weights, self.theta, self.timeline = Z, weights, theta, placed.timeline
        self.risk, self.slots = RiskSets(placed, theta @ Z), placed.event_slots
        self.counts = np.bincount(self.slots)
        self._has_ties = len(self.counts) < len(self.slots)
        #: The share of its slot's events that have left before each event.
        self._departed = None
        if is_efron and self._has_ties:
            order = np.arange(len(self.slots)) - (np.cumsum(self.counts) - self.counts)[self.slots]
            self._departed = order / self.counts[self.slots]
        self.event_weights = (np.bincount(self.slots, weights[placed.events]) / self.counts)[self.slots]
        self.sizes = self.at_risk(self.risk, np.ones((1, len(weights))), weights)[0]
        self.jumps = self.event_weights / self.sizes

    def at(self, theta: np.ndarray) -> Baseline:
        """Return the baseline of the same rows at other coefficients."""
        return Baseline(self.risk.placed, self.Z, self.weights, theta, self._departed is not None)

    def by_slot(self, per_event: np.ndarray) -> np.ndarray:
        """Sum an array of shape (k, events) over tied events."""
        return sum_by(self.slots, per_event, len(self.counts)) if self._has_ties else per_event

    def at_risk(self, risk: RiskSets, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sum hazard times weights times `values` over the rows of `risk` that are at risk at each event."""
        sums = risk.total(values, weights)
        sums = sums[:, self.slots] if self._has_ties else sums
        if self._departed is not None:
            events, slots = risk.placed.events, risk.placed.event_slots
            tied = sum_by(slots, values[:, events] * (weights[events] * risk.at_event), len(self.counts))
            sums -= tied[:, self.slots] * self._departed
        return sums

    def accrue(self, risk: RiskSets, per_event: np.ndarray) -> np.ndarray:
        """Sum `per_event`, of shape (k, events), over the time at risk of each row, times its hazard."""
        accrued = risk.accrue(self.by_slot(per_event))
        if self._departed is not None:
            spared = self.by_slot(per_event * self._departed)[:, risk.placed.event_slots]
            accrued[:, risk.placed.events] -= spared * risk.at_event
        return accrued

    @cached_property
    def means(self) -> np.ndarray:
        """The mean covariates of each event's risk set."""
        means = self.at_risk(self.risk, self.Z, self.weights)
        means /= self.sizes
        return means

    @cached_property
    def expected(self) -> np.ndarray:
        """Each fitted row's expected number of events."""
        return self.accrue(self.risk, self.jumps[None])[0]

    @property
    def residuals(self) -> Residuals:
        """Those of the fitted rows."""
        return Residuals(self, self.risk, self.Z)

    @property
    def log_likelihood(self) -> float:
        events, risk = self.risk.placed.events, self.risk
        relative = risk.eta[events] - risk.level[self.slots]
        return float(self.weights[events] @ relative - self.event_weights @ np.log(self.sizes))

    @property
    def gradient(self) -> np.ndarray:
        return self.Z @ (self.weights * (self.risk.placed.has_event - self.expected))

    def information(self, in_time: np.ndarray | None = None) -> np.ndarray:
        """Return the information, with each slot's share multiplied by `in_time` if that is given."""
        if in_time is None:
            expected, factor = self.expected, 1.0
        else:
            factor = in_time[self.slots]
            expected = self.accrue(self.risk, (self.jumps * factor)[None])[0]
        return gram(self.Z.T, self.weights * expected) - gram(self.means.T, self.event_weights * factor)

    def residuals_of(self, placed: PlacedSpells, Z: np.ndarray) -> Residuals:
        """Return the residuals of other rows, with the baseline hazard and the means held."""
        eta = np.clip(self.theta @ Z, self.risk.eta.min() - 20, self.risk.eta.max() + 10)
        found = Residuals(self, RiskSets(placed, eta, self.risk.level), Z)
        # Values under which a row could hardly have survived so long have next to no chance, though a working
        # model may give them some. Their hazard falls away again, so that they cannot rule an expectation.
        excess = np.log(np.maximum(found.expected / max(1.001 * self.expected.max(), _MOST_EXPECTED), 1))
        return (
            Residuals(self, RiskSets(placed, eta - 2 * excess, self.risk.level), Z) if excess.any() else found
        )


@dataclass(frozen=True, eq=False)
class Residuals:
    """Score residuals (Lin and Wei 1989) as estimating functions, with the baseline hazard profiled out.

    A row's own information is its hazard times the squared distance of its covariates from the risk set's
    mean, accrued over its time at risk. That gives the hat values of the equivalent Poisson regression.
    """

    baseline: Baseline
    risk: RiskSets
    Z: np.ndarray

    def accrue(self, per_event: np.ndarray) -> np.ndarray:
        """Integrate a function of time, of shape (k, events), against each row's cumulative hazard."""
        return self.baseline.accrue(self.risk, per_event * self.baseline.jumps)

    @cached_property
    def expected(self) -> np.ndarray:
        """Each row's expected number of events."""
        return self.accrue(np.ones((1, 1)))[0]

    @cached_property
    def _expected_means(self) -> np.ndarray:
        return self.accrue(self.baseline.means)

    def observed(self, per_event: np.ndarray) -> np.ndarray:
        """Return the mean of `per_event` over each row's tied events, or zero if it has no event."""
        baseline, placed = self.baseline, self.risk.placed
        at_slot = np.zeros((len(per_event), len(baseline.counts) + 1))
        np.divide(baseline.by_slot(per_event), baseline.counts, out=at_slot[:, 1:])
        slots = np.zeros(len(self.risk.eta), dtype=np.intp)
        slots[placed.events] = placed.event_slots + 1
        return at_slot.take(slots, axis=1)

    def integral(self, per_event: np.ndarray) -> np.ndarray:
        """Integrate a function of time, of shape (k, events), against each row's martingale."""
        return self.observed(per_event) - self.accrue(per_event)

    def scores_times(self, in_time: np.ndarray) -> np.ndarray:
        """Return the scores of the covariates times a function of time, which has a value for each slot."""
        factor = in_time[self.baseline.slots]
        return (self.Z * self.integral(factor[None]) - self.integral(self.baseline.means * factor)).T

    @cached_property
    def scores(self) -> np.ndarray:
        scores = self.Z * (self.risk.placed.has_event - self.expected)
        scores -= self.observed(self.baseline.means)
        scores += self._expected_means
        return scores.T

    def total(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.scores

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        baseline, cross = self.baseline, gram(self.Z.T, weights, self._expected_means.T)
        at_risk = baseline.at_risk(self.risk, np.ones((1, len(weights))), weights)[0]
        squares = gram(self.Z.T, weights * self.expected) + gram(baseline.means.T, at_risk * baseline.jumps)
        return cross + cross.T - squares

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        symmetric, means = (inverse + inverse.T) / 2, self.baseline.means
        pulled = symmetric @ self.Z
        squares = self.expected * np.einsum("ji,ji->i", pulled, self.Z)
        squares += self.accrue(np.einsum("ji,ji->i", symmetric @ means, means)[None])[0]
        return 2 * np.einsum("ji,ji->i", pulled, self._expected_means) - squares

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        cross = cluster_grams(self.Z.T, weights, groups, other=self._expected_means.T)
        shares = cross + cross.transpose(0, 2, 1) - cluster_grams(self.Z.T, weights * self.expected, groups)
        for j, mean in enumerate(self.baseline.means):
            shares[:, j] -= cluster_sums((self.accrue(self.baseline.means * mean) * weights).T, groups)
        return shares


def fit_cox(
    placed: PlacedSpells,
    Z: np.ndarray,
    weights: np.ndarray,
    is_efron: bool,
    start: np.ndarray | None,
    named: Callable[[np.ndarray], str],
) -> Baseline:
    """Maximise the partial likelihood on whitened columns. `named` names the terms in a direction of theta.

    With a `start` from similar data, an error far below Monte Carlo noise is allowed.
    """

    def at(theta: np.ndarray) -> Baseline:
        return Baseline(placed, Z, weights, theta, is_efron)

    def objective(theta: np.ndarray) -> tuple[float, object, object]:
        try:
            baseline = at(theta)
        except HazardOverflowError:
            return -np.inf, None, None
        return baseline.log_likelihood, lambda: baseline.gradient, baseline.information

    def last_step(solution: Solution) -> tuple[np.ndarray, bool]:
        step = ascent_step(solution.information, solution.gradient)
        return step, not solution.converged or np.ptp(step @ Z) > _SUSPECT_STEP

    n_events, zero = len(placed.events), np.zeros(len(Z))
    with np.errstate(all="ignore"):
        # The last Newton step leaves an error of about tol / sqrt(events) standard errors.
        tol = _LOOSE if start is not None else np.clip(1e-12 * n_events**2, _TIGHT, _LOOSE)
        solution = maximize(
            objective, start if start is not None and np.ptp(start @ Z) < 100 else zero, tol=tol
        )
        if np.linalg.eigvalsh(solution.information)[0] < 1e-7 * weights[placed.events].sum():
            _require_contrast(at(zero), named)
        if not last_step(solution)[1]:
            return at(solution.x)
        solution = maximize(objective, zero, tol=_TIGHT)
        step, is_suspect = last_step(solution)
        # A wild covariate can make a last step look long too, but then the information has settled.
        if solution.converged and np.isfinite(objective(solution.x)[0]):
            fitted = at(solution.x)
            if not is_suspect or step @ fitted.information() @ step > 0.8 * step @ solution.gradient:
                return fitted
    raise SeparationError(
        f"The hazard ratio of {named(step)} is infinite or zero: each of the {n_events} events falls to a "
        "row at the extreme of its risk set, as when a level has no events. Merge rare levels, remove or "
        "coarsen the term, or make it a stratum."
    )


def _require_contrast(origin: Baseline, named: Callable[[np.ndarray], str]) -> None:
    shares, directions = eigh(origin.information())
    if shares[0] < 1e-12 * origin.event_weights.sum():
        raise IdentificationError(
            f"{named(directions[:, 0])} never differs among the rows at risk at any of the "
            f"{len(origin.slots)} events, so the baseline hazard absorbs its effect. That is so for a "
            "function of the strata or of time alone. Remove it."
        )


def name_direction(direction: np.ndarray, spreads: np.ndarray, names: Sequence[str]) -> str:
    """Name the columns that a `direction` of the coefficients mostly moves."""
    sizes = np.abs(direction) * spreads
    return column_names(np.flatnonzero(sizes >= 0.05 * sizes.max()).tolist(), names)
