"""Random effects, and their normal prior about a regression on what else is known of their levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from smmissing.data.design import Rows
from smmissing.distributions.location import Location
from smmissing.joint.sampling.parameters import GibbsBlock, inverse_root
from smmissing.joint.sequential import SequentialModel

# On a standardised or logit scale, a larger sd means only that clusters never vary within.
LARGEST_SD = 6.0
SLOPE_PRECISION = 1e-2
_CLUSTERS_PER_REGRESSOR = 4
# The least residual variance, as a share of the sampling variance of one cluster's effect.
_OWN_SHARE = 0.3


@dataclass
class Effects:
    """Intercepts of shape (predictors, clusters), with each predictor's regression and residual sd.

    `crossed` holds the same for each further set of levels, and `varying` for each column's random slopes.
    """

    values: np.ndarray
    sd: np.ndarray
    slopes: list[np.ndarray]
    crossed: list[Effects] = field(default_factory=list)
    varying: dict[str, Effects] = field(default_factory=dict)

    @classmethod
    def start(cls, block: GibbsBlock, sets: Sequence[np.ndarray]) -> Effects:
        count = 1 if isinstance(block.law, Location) else len(block.law.predictors)
        crossed = [cls.start(block, [codes]) for codes in sets[1:]]
        return replace(cls.zeros(count, sets[0]), crossed=crossed)

    @classmethod
    def zeros(cls, count: int, codes: np.ndarray) -> Effects:
        return cls(np.zeros((count, codes.max() + 1)), np.full(count, 0.5), [np.zeros(0)] * count)

    def row_slopes(self, model: SequentialModel, position: int, rows: Rows) -> dict[int, np.ndarray]:
        """Return the random slopes on `rows`, by the position of their column."""
        columns = model.factors[position].varying_columns.items()
        return {k: self.varying[name].values[0, model.level_sets[0][rows]] for name, k in columns}

    @property
    def sets(self) -> list[Effects]:
        return [self, *self.crossed]

    def on_rows(self, model: SequentialModel) -> np.ndarray:
        """Return the sum of all the sets, with shape (predictors, rows)."""
        parts = [
            own.values.take(codes, axis=1) for own, codes in zip(self.sets, model.level_sets, strict=True)
        ]
        return sum(parts[1:], parts[0])


class EffectsPrior:
    """The regression of one set of `effects` on the `others`, and on the level means of complete columns.

    Unless they are shrunk, they have no regression and keep a wide sd, which makes them fixed effects.

    Parameters
    ----------
    effects : Effects
    others : sequence of Effects
        Every factor's effects for these levels, `effects` among them.
    means, constants : ndarray of shape (columns, levels)
        The level means of the complete columns that vary within levels, and of those that do not.
    n_constant : int
        The columns that are constant within levels, complete or not.
    are_slopes, is_shrunk : bool

    Attributes
    ----------
    information : dict
        For each predictor, the mean information in a level's rows about its effect.
    """

    def __init__(
        self,
        effects: Effects,
        others: Sequence[Effects],
        means: np.ndarray,
        constants: np.ndarray,
        n_constant: int,
        are_slopes: bool,
        is_shrunk: bool,
    ) -> None:
        self.effects, self.is_shrunk, self._are_slopes = effects, is_shrunk, are_slopes
        self.information: dict[int, float] = {}
        if not is_shrunk:
            effects.sd[:] = LARGEST_SD
        room = max((means.shape[1] - n_constant) // _CLUSTERS_PER_REGRESSOR - 1, 0) * is_shrunk
        pairs = [(each, j) for each in others for j in range(len(each.sd))]
        pairs *= len(pairs) - 1 <= room
        #: For each predictor, the effects and predictor behind each of its first `regressors`.
        self.sources = [
            [(each, j) for each, j in pairs if each is not effects or j != k] for k in range(len(effects.sd))
        ]
        self._basis = _new_directions(means, constants)[: room - len(self.sources[0])]
        for k, slopes in enumerate(effects.slopes):
            if len(slopes) != (size := len(self.sources[k]) + len(self._basis)):
                effects.slopes[k] = np.zeros(size)

    def regressors(self, k: int) -> np.ndarray:
        count = len(self.sources[k])
        regressors = np.concatenate([*(each.values[j : j + 1] for each, j in self.sources[k]), self._basis])
        regressors[:count] -= regressors[:count].sum(axis=1, keepdims=True) / regressors.shape[1]
        return regressors

    def least_sd(self, k: int, regressors: np.ndarray) -> float:
        """Perfectly correlated effects could move only together, so each keeps some variance of its own."""
        count = len(self.sources[k])
        shared = self.effects.slopes[k][:count] @ regressors[:count]
        return float(_OWN_SHARE / (self.information[k] + 1 / (shared @ shared / len(shared) + 1e-12))) ** 0.5

    def log_hyperprior(self, k: int, regressors: np.ndarray, slopes: np.ndarray, sd: float) -> float:
        """Flat for intercepts. For random slopes, half-t on their whole sd, however the regression splits it.

        The tail is that of the uniform shrinkage prior (Daniels 1999), under which a variance's posterior
        mean is nearly unbiased. Flat priors make the slopes of a few dozen clusters differ too much.
        """
        if not self._are_slopes:
            return 0.0
        whole = sd**2 + np.mean((slopes @ regressors) ** 2)
        return -float(len(slopes) * np.log(whole) + 3 * np.log1p(whole * self.information[k])) / 2

    def draw(self, k: int, regressors: np.ndarray, rng: np.random.Generator) -> None:
        """Draw the regression's slopes, and then its sd. Each is proposed as under a flat prior."""
        effects, values = self.effects, self.effects.values[k]
        # Effects that are yet to be drawn are all zero, and would give no sd, or any slope at all.
        if not (self.is_shrunk and values.any() and regressors.any(axis=1).all()):
            return

        def is_accepted(slopes: np.ndarray, sd: float) -> bool:
            gain = self.log_hyperprior(k, regressors, slopes, sd)
            gain -= self.log_hyperprior(k, regressors, effects.slopes[k], effects.sd[k])
            return gain >= 0 or gain > -rng.standard_exponential()

        if len(regressors):
            weighted = regressors * effects.sd[k] ** -2
            root = inverse_root(weighted @ regressors.T + SLOPE_PRECISION * np.eye(len(regressors)))
            slopes = root @ (weighted @ values @ root + rng.standard_normal(len(root)))
            if is_accepted(slopes, effects.sd[k]):
                effects.slopes[k] = slopes
        errors = values - effects.slopes[k] @ regressors
        sd = np.sqrt((errors @ errors + 1e-8) / rng.chisquare(max(len(errors) - 1, 1)))
        if sd < LARGEST_SD and is_accepted(effects.slopes[k], sd):
            effects.sd[k] = max(sd, self.least_sd(k, regressors))


def _new_directions(columns: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return orthogonal rows of mean square one that span what `columns` add to `known`, largest first."""
    if len(known):
        columns = columns - np.linalg.lstsq(known.T, columns.T, rcond=None)[0].T @ known
    if not len(columns):
        return columns
    variances, axes = np.linalg.eigh(columns @ columns.T / columns.shape[1])
    kept = np.flatnonzero(variances > 1e-8)[::-1]
    return (axes[:, kept] / np.sqrt(variances[kept])).T @ columns
