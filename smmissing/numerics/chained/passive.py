"""Letting derived columns inform the draws of their inputs.

Plain passive imputation never sees that other columns may depend on a ratio or a threshold of the column that
it draws, and so weakens those relations. Here the first model only proposes values. A density-ratio model in
the derived columns then picks among them, having learnt to tell each donor's own value from such proposals
(a conditional logit; Ma and Collins 2018).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from smmissing.numerics.chained.draws import Donors, Matching

_MOST_ROWS, _MOST_PREDICTORS, _NEWTON_STEPS = 3000, 6, 4
_FEWEST_DONORS, _FITTED_PROPOSALS, _PROPOSALS = 30, 6, 30


class Reweighted:
    """Proposals from wide matching, chosen with weights ``exp(derived' slopes predictors)``.

    The slopes are fitted to the `donors`, whose `design` and `rows` are given. `derive` gives the
    derived features, of shape (features, rows), for some rows and a value in each.
    """

    def __init__(
        self,
        design: np.ndarray,
        donors: Donors,
        derive: Callable[[np.ndarray, np.ndarray], np.ndarray],
        rows: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._matching, self._derive = Matching(design, donors, rng, _FEWEST_DONORS), derive
        sample = rng.permutation(len(rows))[:_MOST_ROWS]
        design = design[:, sample]
        proposals = self._matching.draw(design, rng, (_FITTED_PROPOSALS,))
        derived = self._derived(rows[sample], np.vstack([donors.values[sample], proposals]))
        own = derived[:, 0] - derived[:, 0].mean(axis=1, keepdims=True)
        strength = np.square(design[1:] @ own.T).sum(axis=1) / (design[1:].var(axis=1) + 1e-9)
        self._terms = np.r_[0, 1 + np.argsort(-strength, kind="stable")[:_MOST_PREDICTORS]]
        features = (derived[:, None] * design[self._terms, None]).reshape(-1, *derived.shape[1:])
        weights, slopes = rng.standard_exponential(len(sample)), np.zeros(len(features))
        for _ in range(_NEWTON_STEPS):
            chances = softmax(np.tensordot(slopes, features, 1), axis=0)
            centred = features - (features * chances).sum(axis=1, keepdims=True)
            scaled = (centred * np.sqrt(chances * weights)).reshape(len(slopes), -1)
            step = np.linalg.solve(scaled @ scaled.T + np.eye(len(slopes)), centred[:, 0] @ weights - slopes)
            slopes += step / max(np.tensordot(step, centred, 1).std(), 1)
        self._slopes = slopes.reshape(len(derived), -1)

    def _derived(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (
            self._derive(np.tile(rows, len(values)), values.ravel()).reshape(-1, *values.shape).astype(float)
        )

    def draw(self, design: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return an observed value for each of `rows`, whose `design` it is."""
        values = self._matching.draw(design, rng, (_PROPOSALS,))
        scores = (self._derived(rows, values) * (self._slopes @ design[self._terms])[:, None]).sum(axis=0)
        return values[(scores + rng.gumbel(size=scores.shape)).argmax(axis=0), np.arange(len(rows))]
