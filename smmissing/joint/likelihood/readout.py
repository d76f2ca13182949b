"""A factor's parameters in the user's units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from smmissing.distributions.discrete import Discrete
from smmissing.distributions.location import Location
from smmissing.joint.sequential import Factor


@dataclass(frozen=True, eq=False)
class Readout:
    """Named quantities ``matrix @ params + shift``, exponentiated where `is_log`."""

    names: list[str]
    matrix: np.ndarray
    shift: np.ndarray
    is_log: np.ndarray

    def select(self, names: Sequence[str]) -> Readout:
        at = [self.names.index(name) for name in names]
        return Readout(list(names), self.matrix[at], self.shift[at], self.is_log[at])

    def renamed(self, names: Sequence[str]) -> Readout:
        return replace(self, names=list(names))

    def values(self, params: np.ndarray) -> np.ndarray:
        """Return the quantities for parameters along the last axis."""
        values = params @ self.matrix.T + self.shift
        values[..., self.is_log] = np.exp(values[..., self.is_log])
        return values

    def jacobian(self, params: np.ndarray) -> np.ndarray:
        return np.where(self.is_log, self.values(params), 1)[:, None] * self.matrix


def read_factor(factor: Factor) -> Readout:
    """Return a factor's coefficients, then its spread or dispersion. Other shape parameters are left out."""
    law, regression, width = factor.law, factor.regression, factor.width
    size, split = len(regression.template), regression.n_coefficients
    names, rows = [], []
    shape = np.eye(size + 1)[split:]  # its last row is the constant one
    is_multinomial = isinstance(law, Discrete) and law.name == "multinomial"
    for k, predictor in enumerate(law.predictors):
        block = np.zeros((width, size + 1))
        block[:, k * width : (k + 1) * width] = factor.columns.to_original(width) * (1 if k else law.unit)
        kept = regression.free[k * width : (k + 1) * width].copy()
        if factor.columns.has_intercept and isinstance(law, Location) and not k:
            block[0, -1] = law.scale.centre
        if factor.columns.has_intercept and isinstance(law, Discrete) and is_multinomial:
            block[0] += shape[k + 1] - shape[0]
            block[0, -1], kept[0] = np.log(law.cells.counts[k + 1] / law.cells.counts[0]), True
        is_plain = not k and not isinstance(law, Discrete)
        names += [
            n if is_plain else f"{predictor}: {n}"
            for n in np.array(factor.columns.names[:width])[kept].tolist()
        ]
        rows.append(block[kept])
    count = len(names)
    if isinstance(law, Location) and law.is_plain:
        names.append("sigma")
        rows.append(shape[:1] + np.log(law.unit) * shape[-1:])
    elif not isinstance(law, (Location, Discrete)):
        names += [name.removeprefix("log ") for name in law.shape_names]
        rows.append(shape[:-1])
    affine, free = np.vstack(rows), regression.free
    shift = affine[:, -1] + affine[:, :-1][:, ~free] @ regression.template[~free]
    return Readout(names, affine[:, :-1][:, free], shift, np.arange(len(names)) >= count)
