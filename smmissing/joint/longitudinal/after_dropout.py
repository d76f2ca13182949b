"""Drawing the visits after dropout or an intercurrent event, in order, under each subject's strategy.

Nothing that the model was fitted to depends on these values, so the sampler leaves them out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smmissing.analysis.events import Events
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.distributions.location import Location
from smmissing.joint.sampling.outcomes import draw_covariate, draw_outcome
from smmissing.joint.sampling.parameters import GibbsBlock, Tuning
from smmissing.joint.sampling.sampler import State
from smmissing.joint.sampling.shift import full_conditional
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.strategies import expected_residuals


class _NormalVisit(NamedTuple):
    """One visit's linear regression, at one draw of its parameters."""

    model: SequentialModel
    position: int
    params: np.ndarray

    @property
    def name(self) -> str:
        return self.model.factors[self.position].target

    def predict(self, values: Values) -> tuple[np.ndarray, float]:
        """Return each subject's mean given `values`, and the residual standard deviation."""
        factor = self.model.factors[self.position]
        assert isinstance(factor.law, Location)
        cases = factor.cases(ALL_ROWS, values, np.ones(self.model.nobs))
        eta, shape = factor.regression.predictors(self.params, cases)
        return factor.law.scale.backward(eta[0]), factor.law.unit * np.exp(shape[0])


def _mean_path(visits: list[_NormalVisit], values: Values) -> np.ndarray:
    """Return the means given the covariates alone."""
    path = dict(values)
    for visit in visits:
        path[visit.name] = visit.predict(path)[0]
    return np.column_stack([path[visit.name] for visit in visits])


def _regressions(visits: list[_NormalVisit], values: Values) -> np.ndarray:
    """Return the inverse Cholesky factor of each subject's covariance, by moving one outcome at a time."""
    rows = np.zeros((visits[0].model.nobs, len(visits), len(visits)))
    for t, visit in enumerate(visits):
        mean, sd = visit.predict(values)
        rows[:, t, t] = 1 / sd
        for s, earlier in enumerate(visits[:t]):
            rows[:, t, s] = (
                mean - visit.predict({**values, earlier.name: values[earlier.name] + sd})[0]
            ) / sd**2
    return rows


@dataclass(frozen=True, eq=False)
class AfterDropout:
    """Finishes one imputation.

    Attributes
    ----------
    visit_of : mapping
        The visit of each target that belongs to one.
    last_seen : ndarray
        Each subject's last visit with an outcome that the model was fitted to, or -1.
    kept : ndarray of shape (subjects, visits)
        The outcomes that were measured after an event, and NaN elsewhere.
    baseline : ndarray or None
        The observed values of the column to which subjects return.
    """

    visit_of: Mapping[str, int]
    last_seen: np.ndarray
    events: Events
    kept: np.ndarray
    baseline: np.ndarray | None

    def __call__(
        self, chain: SequentialModel, state: State, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Redraw ``state.cells`` in place, and return the means of each discrete outcome's missing cells."""
        values = {factor.target: factor.observed for factor in chain.factors} | chain.fill(state.cells)
        events, means = self.events, {}
        visits = [
            _NormalVisit(chain, position, state.params[position])
            for position, factor in enumerate(chain.factors)
            if events.departs and factor.family is not None and factor.family.linear
        ]
        in_reference = events.subjects.in_reference & events.subjects.after
        has_left = events.subjects.departed & ~(in_reference & (events.arms == events.reference)[:, None])
        own, offsets = self._offsets(visits, values, in_reference[:, -1:])
        # Less its offsets, a history is that of an ordinary subject in the arm whose regressions it follows.
        moved = {name: column - offsets.get(name, 0.0) for name, column in values.items()}
        for position, factor in enumerate(chain.factors):
            name, rows = factor.target, factor.missing_rows
            if name not in self.visit_of or not len(rows):
                continue
            visit = self.visit_of[name]
            left = has_left[:, visit] & np.isnan(factor.observed)
            counted = chain.counted(position) & ~left
            inputs = {key: np.where(left, moved[key], column) for key, column in values.items()}
            inputs |= self._in_arm(left & in_reference[:, visit])
            cases = factor.cases(ALL_ROWS, inputs, counted * 1.0)
            block = GibbsBlock(factor, cases, state.params[position], Tuning(), inputs)
            drawn, mean = draw_outcome(block, rng) if factor.family else (draw_covariate(block, rng), None)
            redrawn, offset = ~counted[rows], offsets.get(name, np.zeros(chain.nobs))
            values[name][rows[redrawn]] = (drawn + (offset * left)[rows])[redrawn]
            moved[name], state.cells[name] = values[name] - offset, values[name][rows]
            if mean is not None and factor.family is not None and factor.family.discrete:
                means[name] = mean
        if not np.isnan(self.kept).all():
            given_kept = self._given_kept(visits, values, own, in_reference, rng)
            for each, column in zip(visits, given_kept.T, strict=True):
                if len(rows := chain.factors[each.position].missing_rows):
                    state.cells[each.name] = column[rows]
        return self._with_gaps(chain, state, means)

    def _in_arm(self, in_reference: np.ndarray | bool) -> dict[str, np.ndarray]:
        events = self.events
        return (
            {} if events.arm is None else {events.arm: np.where(in_reference, events.reference, events.arms)}
        )

    def _offsets(
        self, visits: list[_NormalVisit], values: Values, follows_reference: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the own arm's means, and each strategy's means less those of the arm that it follows."""
        if not visits:
            return np.zeros(self.kept.shape), {}
        start = self.events.baseline
        baseline = values.get(start, self.baseline) if isinstance(start, str) else start or 0.0
        assert baseline is not None
        own, reference = _mean_path(visits, values), _mean_path(visits, {**values, **self._in_arm(True)})
        offsets = self.events.subjects.means(own, reference, baseline) - np.where(
            follows_reference, reference, own
        )
        return own, {visit.name: column for visit, column in zip(visits, offsets.T, strict=True)}

    def _given_kept(
        self,
        visits: list[_NormalVisit],
        values: Values,
        own: np.ndarray,
        in_reference: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Condition the draws on the `kept` outcomes, by a regression on their gap from the draws."""
        drawn = np.column_stack([values[visit.name] for visit in visits])
        by_arm = (_regressions(visits, {**values, **self._in_arm(flag)}) for flag in (True, False))
        regressions = np.where(in_reference[:, :, None], *by_arm)
        known = np.where(np.arange(len(visits)) <= self.last_seen[:, None], drawn, self.kept)
        drawn = drawn + self.events.subjects.retrieved_offsets(known - own, regressions, rng)
        return drawn + expected_residuals(known - drawn, regressions)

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
