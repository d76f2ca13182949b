"""The record of a simulated design, and the pieces that designs share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit


@dataclass(frozen=True)
class Design:
    name: str
    description: str
    #: (rng, n) -> the full data, and a mask of the missing rows for each incomplete column.
    simulate: Callable
    #: data -> the model to fit.
    model: Callable
    truth: dict

    def draw(self, rng, n):
        """Return one data set before and after its values go missing."""
        full, gaps = self.simulate(rng, n)
        return full, full.assign(**{name: full[name].mask(gap) for name, gap in gaps.items()})


def chance(rng, log_odds):
    return rng.random(np.shape(log_odds)) < expit(log_odds)
