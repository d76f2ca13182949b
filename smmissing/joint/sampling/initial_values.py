"""Where each cluster's lagged series starts, for its effects to be regressed on (Wooldridge 2005)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.joint.sampling.effects import Effects, EffectsPrior
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sequential import SequentialModel

# Regressions that are drawn one at a time need not quite fit one normal distribution.
_LEAST_EIGENVALUE = 0.02


class InitialValues:
    """The standardised start of the variable `name` in each cluster, in the form of `effects`.

    Attributes
    ----------
    readers : list of EffectsPrior
        The priors of all the clusters' effects, which bear on a missing start, just as it bears on them.
    """

    def __init__(self, model: SequentialModel, name: str, blocks: Sequence[GibbsBlock]) -> None:
        position, self.name, self._codes = model.position(name), name, model.level_sets[0]
        self._block, self._counted = blocks[position], model.counted(position)
        self.effects, self.readers = Effects.zeros(1, self._codes), list[EffectsPrior]()
        self._rows = np.flatnonzero(self._counted)
        self._sizes = np.bincount(self._codes, self._counted).clip(1)
        self.refresh()

    def refresh(self) -> None:
        values = self._block.cases.y[self._rows]
        self._sd = values.std() or 1.0
        sums = np.bincount(self._codes[self._rows], (values - values.mean()) / self._sd, len(self._sizes))
        self.effects.values[0] = sums / self._sizes

    def gain(
        self,
        rows: np.ndarray,
        owners: np.ndarray,
        values: np.ndarray,
        shifts: Sequence[tuple[Effects, np.ndarray]] = (),
    ) -> np.ndarray | float:
        """Return the gain in the effects' log prior for each of `owners`, if its `rows` took other `values`.

        Any `shifts` are taken from the effects in the same move. Their own gain is not counted here.
        """
        parts = [(prior, k) for prior in self.readers for k in range(len(prior.effects.sd))]
        moves = np.where(self._counted[rows], values - self._block.cases.y[rows], 0.0)
        if not (parts and parts[0][0].sources[0] and moves.any()):
            return 0.0
        clusters = np.zeros(owners.max() + 1, dtype=np.intp)
        clusters[owners] = self._codes[rows]
        change = np.bincount(owners, moves) / (self._sd * self._sizes[clusters])

        # Each effect's regression on the others gives a row of their joint precision, in units of their sds.
        places = {(id(prior.effects), k): at for at, (prior, k) in enumerate(parts)}
        sds = np.array([prior.effects.sd[k] for prior, k in parts])
        precision, pull, errors = np.eye(len(parts)), np.zeros(len(parts)), []
        for at, (prior, k) in enumerate(parts):
            slopes = prior.effects.slopes[k] / sds[at]
            errors.append((prior.effects.values[k] / sds[at] - slopes @ prior.regressors(k))[clusters])
            for slope, (source, j) in zip(slopes, prior.sources[k], strict=False):
                if source is self.effects:
                    pull[at] = slope
                elif (other := places.get((id(source), j))) is not None:
                    precision[at, other] = -slope * sds[other]
        sizes, axes = np.linalg.eigh((precision + precision.T) / 2)
        drift = axes @ (pull @ axes / np.maximum(sizes, _LEAST_EIGENVALUE))
        slope = drift @ np.array(errors) - drift @ pull * change / 2
        for effects, shift in shifts:
            slope -= sum(own * (pull / sds)[places[id(effects), k]] for k, own in enumerate(shift))
        return slope * change
