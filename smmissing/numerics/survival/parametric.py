"""What an accelerated failure time model predicts, with slopes in its linear predictor and log scale."""

from __future__ import annotations

import numpy as np

from smmissing.numerics.intervals import StandardErrors
from smmissing.numerics.links import LOG, bounded_exp
from smmissing.numerics.means import MeanFunction, Means

_NODES = 32


class MedianTime(MeanFunction):
    """The median, which unlike the mean exists under every distribution and needs little extrapolation."""

    link = LOG

    def __init__(self, layout: np.ndarray, errors: StandardErrors) -> None:
        super().__init__(layout, 1, len(layout) - 1)
        self._median = float(errors.quantile(np.array(0.5)))

    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means:
        error = self._median * np.exp(shape)
        value = bounded_exp(eta + error)
        return Means(value, value[None], (value * error)[None])


class FailureChances(MeanFunction):
    """The chance of the event by each of `times`, or with `is_area` the area under it up to each."""

    def __init__(self, layout: np.ndarray, errors: StandardErrors, times: np.ndarray, is_area: bool) -> None:
        super().__init__(layout, 1, len(layout) - 1)
        self.categories = tuple(map(repr, times.tolist()))
        self._errors, self._times, self._is_area = errors, times, is_area

    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means:
        times, scale = self._times.reshape(-1, *[1] * (eta.ndim - 1)), np.exp(shape)
        z = (np.log(np.maximum(times, 1e-300)) - eta) / scale
        chance = self._errors.cdf(z) * (times > 0)
        if not self._is_area:
            density = self._errors.density(z) * (times > 0)
            return Means(chance, -(density / scale)[:, None], -(density * z)[:, None])
        # The area is the mean of (horizon - time) over the quantiles below the horizon.
        lived, in_scale = np.zeros((2, *z.shape))
        for node, weight in zip(*_crowded_rule(), strict=True):
            error = scale * self._errors.quantile(np.clip(node * chance, 1e-300, 1 - 1e-16))
            part = weight * chance * np.minimum(bounded_exp(eta + error), times)
            lived += part
            in_scale += part * error
        return Means(times * chance - lived, -lived[:, None], -in_scale[:, None])


def _crowded_rule() -> tuple[np.ndarray, np.ndarray]:
    """Return a Gauss-Legendre rule on (0, 1), crowded towards both ends, where quantiles are steep."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    nodes, weights = (nodes + 1) / 2, weights / 2
    for _ in range(2):
        nodes, weights = nodes**2 * (3 - 2 * nodes), weights * 6 * nodes * (1 - nodes)
    return nodes, weights
