"""A normal regression whose values beyond a limit are all recorded alike, as below a detection limit."""

from __future__ import annotations

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from smmissing.distributions.base import Information, Scores
from smmissing.distributions.bins import MOST_CELLS
from smmissing.distributions.location import Location
from smmissing.distributions.possible_values import PossibleValues
from smmissing.distributions.scales import Scale
from smmissing.distributions.ties import is_lumpy, is_well_filled


class Censored(Location):
    """Values at or beyond the two `limits` are recorded as the two `codes`. An open end is infinite."""

    def __init__(self, scale: Scale, limits: tuple[float, float], codes: tuple[float, float]) -> None:
        super().__init__(scale)
        self._limits, self._codes = limits, codes
        self.point_masses = tuple(code for code in codes if np.isfinite(code))
        self.name += ", censored at " + " and ".join(f"{code:g}" for code in self.point_masses)
        self.is_plain = False

    def _side(self, y: np.ndarray) -> np.ndarray:
        """Return 1 for a value censored from below, -1 for one from above, and otherwise 0."""
        return (y <= self._limits[0]) * 1.0 - (y >= self._limits[1])

    def _parts(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the log density, its slope in the standardised error, that error, and the side."""
        side = self._side(y)
        error, _, log_jacobian = self.standardise(y.clip(*self._limits), eta, shape)
        height, tail = self.errors.log_density(error, shape[1:]), log_ndtr(side * error)
        slope = np.where(side, side * np.exp(height - tail), -error)
        return np.where(side, tail, height + log_jacobian), slope, error, side

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._parts(y, eta, shape)[0]

    def summed_scores(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray | None
    ) -> Scores:
        log_density, slope, error, side = self._parts(y, eta, shape)
        in_log_sd = (-slope * error - (side == 0))[None]
        in_mean = -slope[None] * np.exp(-shape[0])
        return Scores(log_density, in_mean, in_log_sd if weights is None else in_log_sd @ weights)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        _, slope, error, side = self._parts(y, eta, shape)
        curvature, precision = np.where(side, slope * (error + slope), 1.0), np.exp(-shape[0])
        twist = weights * (curvature * error - slope)
        in_eta, cross = weights * curvature * precision**2, twist * precision
        return Information(in_eta[None, None], cross[None, None], np.array([[twist @ error]]))

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        latent = super().quantile(normal, eta, shape)
        side = self._side(latent)
        return np.where(side > 0, self._codes[0], np.where(side < 0, self._codes[1], latent))

    def _off_point_masses(
        self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        limits = np.array(self._limits)[:, None]
        low, high = np.where(np.isinf(limits), limits, self.standardise(limits, eta, shape)[0])
        # Each probability is taken from its nearer tail, which keeps the digits.
        chance = np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))
        below, above = ndtr(low) + chance * ndtr(normal), ndtr(-high) + chance * ndtr(-normal)
        errors = np.copysign(ndtri(np.minimum(below, above)), below - above)
        inside = np.nextafter(self._limits, self._limits[::-1])
        return super().quantile(errors, eta, shape).clip(*inside), np.log(chance)

    def walk(
        self, y: np.ndarray, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Fresh draws take rows on and off the point masses; a walk moves only between the limits."""
        moved, hastings = super().walk(y.clip(*self._limits), size, rng)
        stays = (self._side(y) != 0) | (self._side(moved) != 0)
        return np.where(stays, y, moved), np.where(stays, 0, hastings)


def censored_laws(observed: np.ndarray) -> list[Censored]:
    """Normal models, on the variable's own scale and the log scale, censored at each well filled end."""
    distinct, counts = np.unique(observed, return_counts=True)
    is_filled = is_well_filled(counts[[0, -1]], len(observed))
    codes = np.where(is_filled, distinct[[0, -1]], [-np.inf, np.inf])
    rest = observed[~np.isin(observed, codes)]
    inner, is_mass = np.unique(rest), is_filled & (counts[[0, -1]] > 1.5 * np.quantile(counts, 0.85))
    if not is_mass.any() or len(inner) <= 10 or (len(inner) > MOST_CELLS and is_lumpy(rest)):
        return []
    # The code may lie well past the limit, as half a detection limit does. No draw is rounded on to it.
    gaps = PossibleValues.learn(rest).step or np.abs(inner[[2, -3]] - inner[[0, -1]])
    low, high = np.where(is_filled, np.clip(inner[[0, -1]] + gaps * np.array([-0.5, 0.5]), *codes), codes)
    scales = [Scale(), Scale(lower=0.0)] if (low if is_filled[0] else inner[0]) > 0 else [Scale()]
    return [Censored(scale.standardised(rest), (low, high), (codes[0], codes[1])) for scale in scales]
