"""The regression and sd of random effects, with the effects integrated out of a normal likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smmissing.joint.sampling.parameters import inverse_root

_WALKS = 3


class _Marginal(NamedTuple):
    """An sd with its log likelihood, and the slopes' posterior ``root @ (score + noise)`` given it."""

    sd: float
    value: float
    root: np.ndarray
    score: np.ndarray


@dataclass(frozen=True, eq=False)
class NormalLevels:
    """Effects u with log likelihood ``pull * u - curvature * u**2 / 2``, normal about their `regressors`.

    All else that is known of that regression's slopes has the same form, in `slope_pull` and `precision`.
    """

    pull: np.ndarray
    curvature: np.ndarray
    regressors: np.ndarray
    slope_pull: np.ndarray
    precision: np.ndarray

    def log_likelihood(self, values: np.ndarray, slopes: np.ndarray) -> float:
        own = (self.pull - self.curvature * values / 2) @ values
        return float(own + (self.slope_pull - self.precision @ slopes / 2) @ slopes)

    def given(self, slopes: np.ndarray, sd: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each effect's posterior mean and sd."""
        variance = sd**2 / (1 + self.curvature * sd**2)
        return variance * (self.pull + slopes @ self.regressors / sd**2), np.sqrt(variance)

    def step(
        self, sd: float, bounds: tuple[float, float] | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """Walk the sd under a flat prior within any `bounds`, and draw slopes given it: a reversible step."""
        here, information = self._marginal(sd), self.curvature.mean() + 1e-12
        for _ in range(_WALKS if bounds else 0):
            # The log of an estimated effect's whole variance has the same standard error at any sd.
            stride = 3.4 / np.sqrt(len(self.pull)) * np.exp(rng.uniform(-0.5, 1.2)) * rng.normal()
            variance = np.expm1(np.log1p(information * here.sd**2) + stride) / information
            if bounds and bounds[0] ** 2 < variance < bounds[1] ** 2:
                there = self._marginal(float(np.sqrt(variance)))
                if there.value - here.value + stride + np.log(here.sd / there.sd) > -rng.exponential():
                    here = there
        return here.root @ (here.score + rng.standard_normal(len(here.score))), here.sd

    def _marginal(self, sd: float) -> _Marginal:
        shrinkage = 1 / (1 + self.curvature * sd**2)
        pull = shrinkage * self.pull
        precision = (self.regressors * (shrinkage * self.curvature)) @ self.regressors.T + self.precision
        root = inverse_root(precision) if len(precision) else precision
        score = (self.regressors @ pull + self.slope_pull) @ root
        value = (np.log(shrinkage).sum() + sd**2 * pull @ self.pull + score @ score) / 2
        return _Marginal(sd, float(value + np.log(np.diag(root)).sum()), root, score)
