"""Exponential tilting of each row's choice among candidates, to meet a target for their sum."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from smmissing.numerics.newton import maximize
from smmissing.numerics.scaling import gram

_RIDGE = 0.01


def tilted_chances(scores: np.ndarray, weights: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return the chances, nearest to equal, under which the weighted sum of `scores` rises by `change`.

    `scores` has shape (candidates, rows, equations). A slight ridge covers a change that is out of reach.
    """
    centred = scores - scores.mean(axis=0)
    flat, repeated = centred.reshape(-1, len(change)), np.tile(weights, len(scores))
    whitener = whitener_of(gram(flat, repeated) / len(scores))
    flat, change = flat @ whitener, change @ whitener
    centred = flat.reshape(*scores.shape[:2], -1)

    def objective(tilt: np.ndarray) -> tuple[float, np.ndarray, Callable[[], np.ndarray]]:
        logits = centred @ tilt
        top = logits.max(axis=0)
        chances = np.exp(logits - top)
        total = chances.sum(axis=0)
        chances /= total
        means = np.einsum("kr,kre->re", chances, centred)
        return (
            tilt @ change - weights @ (np.log(total) + top) - _RIDGE / 2 * tilt @ tilt,
            change - weights @ means - _RIDGE * tilt,
            lambda: (
                gram(flat, repeated * chances.ravel()) - gram(means, weights) + _RIDGE * np.eye(len(tilt))
            ),
        )

    return softmax(centred @ maximize(objective, np.zeros(len(change)), tol=1e-2, max_iter=20).x, axis=0)


def whitener_of(cov: np.ndarray) -> np.ndarray:
    """Return W with W' cov W the identity, leaving out the directions that have no variance."""
    unit = np.sqrt(np.diag(cov)) + 1e-300
    values, vectors = np.linalg.eigh(cov / unit / unit[:, None])
    kept = values > 1e-9
    return vectors[:, kept] / np.sqrt(values[kept]) / unit[:, None]
