"""The chance of an event by each time, from the hazards of every cause (Aalen and Johansen 1978)."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from smmissing.numerics.survival.risk_sets import bisect


def _from_the_end(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1], axis=0)[::-1]


class Incidence:
    """Cumulative incidence of the `counted` causes, for several rows, at the end of each period.

    Parameters
    ----------
    increments : ndarray of shape (causes, periods)
        The rise of each baseline cumulative hazard.
    risks : ndarray of shape (causes, rows)
        Relative hazards.
    counted : ndarray of shape (causes,)
        One for the causes that count, and zero for the others.
    is_product : bool
        Whether a period is survived with chance one minus its hazard, as in Kaplan and Meier's estimate, and
        not exp(-hazard). That needs every risk to be one.
    """

    def __init__(
        self, increments: np.ndarray, risks: np.ndarray, counted: np.ndarray, is_product: bool
    ) -> None:
        self._increments, self._risks, self._counted = increments, risks, counted
        self._is_product = is_product
        self._hazard, self._own = risks.T @ increments, (risks.T * counted) @ increments
        if is_product:
            self._survived, self._share = np.maximum(1 - self._hazard, 0), np.ones_like(self._hazard)
        else:
            self._hazard = np.maximum(self._hazard, 1e-100)
            self._survived, self._share = np.exp(-self._hazard), -np.expm1(-self._hazard) / self._hazard
        self._before = np.ones_like(self._hazard)
        np.cumprod(self._survived[:, :-1], axis=1, out=self._before[:, 1:])

    @cached_property
    def chances(self) -> np.ndarray:
        """Shape (rows, periods)."""
        return np.cumsum(self._before * self._own * self._share, axis=1)

    def gradients(self, weights: np.ndarray, readout: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of ``weights @ chances @ readout``.

        They are in the increments, with shape (causes, periods, outputs), and in each row's log risks, with
        shape (causes, rows, outputs). A hazard adds events in its own period, and thins all later ones.
        """
        chances, later = self.chances, _from_the_end(readout)
        bend, thinning = np.zeros(1), np.ones(len(readout))
        if self._is_product:
            thinning = 1 / np.where(self._survived[0] > 1e-12, self._survived[0], np.inf)
        else:
            bend = self._own / self._hazard * (self._survived - self._share)
        in_increments, in_log_risks = [], []
        for increments, risks, counted in zip(self._increments, self._risks, self._counted, strict=True):
            direct, mass = self._before * (counted * self._share + bend), weights * risks
            level = (mass @ chances)[:, None]
            to_come = _from_the_end(readout * level) - level * later
            in_increments.append((mass @ direct)[:, None] * later - thinning[:, None] * to_come)
            change = np.cumsum(increments * (direct + chances), axis=1) - chances * np.cumsum(increments)
            in_log_risks.append(mass[:, None] * (change @ readout))
        return np.array(in_increments), np.array(in_log_risks)


def period_ends(event_times: np.ndarray, times: np.ndarray, most: int) -> np.ndarray:
    """Return `times` with the event times before them; if there are over `most` of those, evenly thinned."""
    inner = np.unique(event_times[event_times < times.max()])
    if len(inner) > most:
        by_count = inner[np.linspace(0, len(inner) - 1, most // 2).astype(int)]
        inner = np.r_[by_count, np.linspace(0, times.max(), most // 2)]
    return np.union1d(inner, times)


def area_readout(ends: np.ndarray, times: np.ndarray, event_times: np.ndarray) -> np.ndarray:
    """Return the matrix that takes a curve's values at `ends` to its area from zero to each of `times`.

    Within a period the curve rises at the mean of its `event_times`, which is exact if those are all tied.
    """
    period = bisect(ends, event_times)
    period, event_times = period[period < len(ends)], event_times[period < len(ends)]
    counts = np.bincount(period, minlength=len(ends))
    after = np.bincount(period, ends[period] - event_times, len(ends)) / np.maximum(counts, 1)
    is_within = ends[:, None] <= times
    readout = is_within * after[:, None]
    readout[:-1] += (is_within * (np.diff(ends, prepend=0) - after)[:, None])[1:]
    return readout
