"""Drawing the visits after dropout, in order, under missing at random or by reference to another arm.

Nothing that was observed depends on these values, so the sampler leaves them out. The reference-based
assumptions are those of Carpenter, Roger and Kenward (2013).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.distributions.location import Location
from smmissing.joint.sampling.outcomes import draw_covariate, draw_outcome
from smmissing.joint.sampling.parameters import GibbsBlock, Tuning
from smmissing.joint.sampling.sampler import State
from smmissing.joint.sampling.shift import full_conditional
from smmissing.joint.sequential import SequentialModel


@dataclass(frozen=True, eq=False)
class Reference:
    """After dropout, subjects outside the reference `level` of the column `arm` follow it by `assume`."""

    assume: str
    arm: str
    level: float
    arms: np.ndarray


@dataclass(frozen=True, eq=False)
class AfterDropout:
    """Finishes one imputation.

    Attributes
    ----------
    visit_of : mapping
        The visit of each target that belongs to one.
    last_seen : ndarray
        Each subject's last visit with an observed outcome, or -1.
    """

    visit_of: Mapping[str, int]
    last_seen: np.ndarray
    reference: Reference | None = None

    def __call__(
        self, chain: SequentialModel, state: State, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Redraw ``state.cells`` in place, and return the means of each discrete outcome's missing cells."""
        values = {factor.target: factor.observed for factor in chain.factors} | chain.fill(state.cells)
        reference, means = self.reference, {}
        is_other = (
            np.zeros(chain.nobs, dtype=bool) if reference is None else reference.arms != reference.level
        )
        effects = self._effects(chain, state, values)
        # The history that a subject who has left would have had in the reference arm.
        copied = {name: column - effects.get(name, 0.0) for name, column in values.items()}
        kept = np.zeros(chain.nobs)
        for position, factor in enumerate(chain.factors):
            name, rows = factor.target, factor.missing_rows
            if name not in self.visit_of:
                continue
            has_left = is_other & (self.last_seen < self.visit_of[name])
            if name in effects and reference is not None and reference.assume == "copy_increments":
                kept = np.where(has_left, kept, effects[name])
            counted = chain.counted(position) & ~(has_left & np.isnan(factor.observed))
            if not len(rows):
                continue
            inputs = values
            if reference is not None:
                inputs = {
                    key: np.where(has_left & ~counted, copied[key], column) for key, column in values.items()
                }
                inputs[reference.arm] = np.where(has_left & ~counted, reference.level, reference.arms)
            cases = factor.cases(ALL_ROWS, inputs, counted * 1.0)
            block = GibbsBlock(factor, cases, state.params[position], Tuning(), inputs)
            drawn, mean = draw_outcome(block, rng) if factor.family else (draw_covariate(block, rng), None)
            redrawn = rows[~counted[rows]]
            copied[name][redrawn] = drawn[~counted[rows]]
            values[name][redrawn] = copied[name][redrawn] + kept[redrawn] * (factor.family is not None)
            state.cells[name] = values[name][rows]
            if mean is not None and factor.family is not None and factor.family.discrete:
                means[name] = mean
        return self._with_gaps(chain, state, means)

    def _with_gaps(
        self, chain: SequentialModel, state: State, means: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The chance of a binary outcome in a gap depends on the later visits too."""
        for name, mean in means.items():
            position = chain.position(name)
            factor = chain.factors[position]
            is_gap = self.last_seen[factor.missing_rows] > self.visit_of[name]
            if is_gap.any() and factor.law.support is not None:
                means[name] = np.where(is_gap, full_conditional(chain, position, state)[1][-1], mean)
        return means

    def _effects(self, chain: SequentialModel, state: State, values: Values) -> dict[str, np.ndarray]:
        """Each subject's mean outcomes in its own arm less those in the reference arm, where they matter."""
        reference = self.reference
        if reference is None or reference.assume == "copy_reference":
            return {}
        own, other = dict(values), {**values, reference.arm: np.full(chain.nobs, reference.level)}
        outcomes = [(f, params) for f, params in zip(chain.factors, state.params, strict=True) if f.family]
        for factor, params in outcomes:
            assert isinstance(factor.law, Location)
            for path in (own, other):
                eta = factor.regression.predictors(params, factor.cases(ALL_ROWS, path, np.ones(chain.nobs)))[
                    0
                ]
                path[factor.target] = factor.law.scale.backward(eta[0])
        return {factor.target: own[factor.target] - other[factor.target] for factor, _ in outcomes}
