"""Two normal regressions in shares that vary, for a variable whose very shape changes with the others."""

from __future__ import annotations

import numpy as np
from scipy.special import expit, log_expit, ndtr

from smmissing.distributions.base import Information, Scores
from smmissing.distributions.location import Location
from smmissing.distributions.scales import Scale

_SIGNS = np.array([[-1.0], [1.0]])
# Rows that the narrower part must hold, for each time that its sd goes into the other's.
_FEWEST_IN_PART = 25
# Each part's mean as a combination of the three predictors and two log sds.
_MEANS = np.array([[1.0, 0, 0, 0, 0], [1, 1, 0, 0, 0]])


class Mixture(Location):
    """Means ``eta[0]`` and ``eta[0] + eta[1]``, log sds `shape`, and log-odds ``eta[2]`` of the second."""

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        self.predictors = ("mean", "standardised gap to the second mean", "log-odds of the second")
        self.shape_names = ("log sd", "log sd of the second")
        self.name, self.is_plain = f"mixture of two normals on {scale.name}", False

    def _parts(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the log density, and each part's standardised error and posterior share."""
        transformed, log_jacobian = self.scale.forward(y)
        errors = (transformed - _MEANS[:, :3] @ eta) * np.exp(-shape)[:, None]
        logs = log_expit(_SIGNS * eta[2]) + self.errors.log_density(errors, shape[:0]) - shape[:, None]
        total = np.logaddexp(logs[0], logs[1])
        return total + log_jacobian, errors, np.exp(logs - total)

    def has_spike(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> bool:
        """Whether one part has closed in on a few rows, which raises the likelihood and means nothing."""
        rows = self._parts(y, eta, shape)[2].sum(axis=1)
        return bool(rows[shape.argmin()] < _FEWEST_IN_PART * np.exp(np.ptp(shape)))

    @staticmethod
    def _slopes(errors: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return the derivatives of each part's log density, with shape (parts, 5, rows)."""
        slopes = _MEANS[:, :, None] * (errors * np.exp(-shape)[:, None])[:, None]
        slopes[:, 2] = _SIGNS * expit(-_SIGNS * eta[2])
        slopes[[0, 1], [3, 4]] = errors**2 - 1
        return slopes

    def log_density(self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._parts(y, eta, shape)[0]

    def summed_scores(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray | None
    ) -> Scores:
        log_density, errors, shares = self._parts(y, eta, shape)
        scores = np.einsum("kr,kar->ar", shares, self._slopes(errors, eta, shape))
        return Scores(log_density, scores[:3], scores[3:] if weights is None else scores[3:] @ weights)

    def information(
        self, y: np.ndarray, eta: np.ndarray, shape: np.ndarray, weights: np.ndarray
    ) -> Information:
        """Louis' identity: the parts' mean information, less the variance of their scores."""
        _, errors, shares = self._parts(y, eta, shape)
        gap = np.diff(self._slopes(errors, eta, shape), axis=0)[0]
        total = -shares[0] * shares[1] * gap[:, None] * gap
        total[2, 2] += expit(eta[2]) * expit(-eta[2])
        for k, precision in enumerate(np.exp(-shape)):
            total += np.outer(_MEANS[k], _MEANS[k])[:, :, None] * (shares[k] * precision**2)
            total[:3, 3 + k] += _MEANS[k, :3, None] * (2 * shares[k] * errors[k] * precision)
            total[3 + k, 3 + k] += 2 * shares[k] * errors[k] ** 2
        return Information(total[:3, :3] * weights, total[:3, 3:] * weights, total[3:, 3:] @ weights)

    def quantile(self, normal: np.ndarray, eta: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Bisect between the two parts' own quantiles, in whichever tail keeps the digits."""
        means, sds, shares = _MEANS[:, :3] @ eta, np.exp(shape)[:, None], expit(_SIGNS * eta[2])
        low, high = np.sort(means + sds * normal, axis=0)
        side, tail = np.where(normal > 0, -1.0, 1.0), ndtr(-np.abs(normal))
        for _ in range(30):
            middle = (low + high) / 2
            is_past = side * ((shares * ndtr(side * (middle - means) / sds)).sum(axis=0) - tail) > 0
            low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
        return self.scale.backward((low + high) / 2)

    def draw(self, eta: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        part = (rng.random(len(eta[0])) < expit(eta[2])) * 1
        return self.scale.backward(eta[0] + part * eta[1] + rng.normal(0, np.exp(shape)[part]))

    def start(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.array([-0.6, 1.2, 0.0]), np.log([0.6, 0.8])
