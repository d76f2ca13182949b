"""The observed-data likelihood of a sequential model, with the missing values summed or integrated out.

On fixed nodes each row's likelihood is a finite mixture, for which Fisher's identity gives the gradient and
Louis' identity the information, both exactly (Louis 1982). The nodes are renewed when the parameters have
moved on.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smmissing.distributions.base import Scores
from smmissing.joint.integration.batches import Placement
from smmissing.joint.integration.nodes import Params, Section, first_sections, normalise
from smmissing.joint.integration.unknowns import Unknowns
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.newton import ascent_step

#: The integration error aimed at, in standard errors of the estimates.
ACCURACY = 5e-3
# Drift is a row's squared Hellinger distance from its weights when the nodes were placed.
_NEAR, _FAR = (4e-3, 0.15), (0.06, 0.6)  # the mean and the largest


class Completed(NamedTuple):
    """Rows with their missing values filled in. A row may recur, and all its `weights` sum to its own."""

    rows: np.ndarray
    values: dict[str, np.ndarray]
    weights: np.ndarray


def spans_of(sequential: SequentialModel) -> list[slice]:
    """Return where each factor's free parameters lie among all the model's."""
    sizes = [int(factor.regression.free.sum()) for factor in sequential.factors]
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


@dataclass
class _Point:
    theta: np.ndarray
    placement: Placement
    value: float
    gradient: np.ndarray
    drift: np.ndarray
    complete: np.ndarray | None = None
    observed: np.ndarray | None = None

    def is_at(self, theta: np.ndarray) -> bool:
        """Whether `theta` is this point, up to the rounding of a change of basis and back."""
        return bool(np.abs(theta - self.theta).max() < 1e-12)


class IntegratedLikelihood:
    """The likelihood as a function of all the factors' free parameters, whose priors must be None.

    Use it under ``np.errstate(all="ignore")``. Asking for a derivative marks a point as accepted.

    Attributes
    ----------
    jump : float
        What `loglike` adds so that it stays continuous when nodes are renewed.
    """

    def __init__(self, sequential: SequentialModel, theta: np.ndarray, accuracy: float = ACCURACY) -> None:
        self.sequential, self.spans, self.jump = sequential, spans_of(sequential), 0.0
        self._near = np.array(_NEAR) * np.sqrt(accuracy / ACCURACY)
        sections = first_sections(Unknowns(sequential, self._split(theta)), accuracy)
        self._accepted = self._last = self._placed(sections, theta)

    @property
    def error(self) -> float:
        """The integration error of a typical incomplete row, which is about that of the estimates in SEs."""
        sections = self._accepted.placement.sections
        return float(np.sqrt(sum(section.error for section in sections) / self.sequential.nobs))

    def _split(self, theta: np.ndarray) -> list[np.ndarray]:
        return [theta[span].copy() for span in self.spans]

    def _placed(self, sections: Sequence[Section], theta: np.ndarray) -> _Point:
        return self._evaluate(Placement(sections, self._split(theta)), theta)

    def _evaluate(self, placement: Placement, theta: np.ndarray) -> _Point:
        params, value, gradient = self._split(theta), 0.0, np.zeros(len(theta))
        drifts = []
        for batch in placement:
            pairs = [(self.sequential.factors[share.position].regression, share) for share in batch.shares]
            scores = [r.law.scores(s.cases.y, *r.predictors(params[s.position], s.cases)) for r, s in pairs]
            posterior, total = batch.posterior([own.log_density for own in scores])
            value += total
            for (regression, share), own in zip(pairs, scores, strict=True):
                cases, k = batch.weighted(share, posterior), share.position
                if not cases.weights.all():
                    own = Scores(*(np.where(cases.weights > 0, part, 0) for part in own[:3]))
                summed = own._replace(shape=own.shape @ cases.weights)
                gradient[self.spans[k]] += regression.total(params[k], summed, cases)[1]
            moved = np.square(np.sqrt(posterior) - batch.placed)
            drifts.append(np.bincount(batch.owner, moved, len(batch.rows))[batch.is_mixture])
        drift = np.concatenate([*drifts, [0.0]])
        return _Point(theta.copy(), placement, float(value), gradient, np.array([drift.mean(), drift.max()]))

    def _at(self, theta: np.ndarray) -> _Point:
        accepted = self._accepted
        if accepted.is_at(theta):
            return accepted
        if not self._last.is_at(theta):
            self._last = self._evaluate(accepted.placement, theta)
            # A trial that is clearly worse is not worth new nodes.
            if (self._last.drift > _FAR).any() and self._last.value > accepted.value - 3:
                self._last = self._placed(accepted.placement.sections, theta)
        return self._last

    def _accept(self, theta: np.ndarray, renew: bool = False) -> _Point:
        point = self._at(theta)
        if (point.drift > self._near * (not renew)).any():
            renewed = self._placed(point.placement.sections, theta)
            self.jump += np.nan_to_num(point.value - renewed.value, posinf=0, neginf=0)
            point = renewed
        self._accepted = self._last = point
        return point

    def loglike(self, theta: np.ndarray) -> float:
        return self._at(theta).value + self.jump

    def renew(self, theta: np.ndarray) -> None:
        """Place the nodes for `theta` itself, unless all of them are exact sums."""
        self._accept(theta, renew=bool(self.error))

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return self._accept(theta).gradient

    def _add_information(self, point: _Point, is_observed: bool) -> None:
        params, size = self._split(point.theta), len(point.theta)
        complete, lost = np.zeros((size, size)), np.zeros((size, size))
        for batch in point.placement:
            posterior = batch.posterior_at(params)
            for share in batch.shares if point.complete is None else ():
                cases, span = batch.weighted(share, posterior), self.spans[share.position]
                cases = cases if cases.weights.all() else cases.take(np.flatnonzero(cases.weights))
                regression = self.sequential.factors[share.position].regression
                complete[span, span] += regression.information(params[share.position], cases)
            if not (is_observed and batch.is_mixture.any()):
                continue
            for nodes, starts, scores in batch.scores(params, self.spans, posterior):
                root, weights = np.sqrt(posterior[nodes]), np.sqrt(batch.weights[batch.owner[nodes]])
                scores *= root * weights
                means = np.add.reduceat(scores * root, starts, axis=1)
                lost += scores @ scores.T - means @ means.T
        point.complete = complete if point.complete is None else point.complete
        point.observed = point.complete - lost if is_observed else None

    def complete_information(self, theta: np.ndarray) -> np.ndarray:
        """Return the information that the data would hold, on average, if nothing were missing."""
        point = self._accept(theta)
        if point.complete is None:
            self._add_information(point, is_observed=False)
        assert point.complete is not None
        return point.complete

    def information(self, theta: np.ndarray) -> np.ndarray:
        """Return the observed information: the complete information less the variance of the scores."""
        point = self._accept(theta)
        if point.observed is None:
            self._add_information(point, is_observed=True)
        assert point.observed is not None
        return point.observed

    def em_step(self, theta: np.ndarray) -> np.ndarray:
        """Take a Newton step on the expected complete-data likelihood, halved until it gains."""
        placement = self._accept(theta).placement
        # The complete information changes little while the nodes are still good.
        if placement.curvature is None:
            placement.curvature = self.complete_information(theta)
        step = ascent_step(placement.curvature, self.gradient(theta))
        value = self.loglike(theta)
        for _ in range(8):
            if self.loglike(theta + step) >= value:
                return theta + step
            step /= 2
        return theta

    def row_scores(self, theta: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield rows, and their weighted scores with shape (rows, parameters)."""
        params = self._split(theta)
        for batch in self._accept(theta).placement:
            posterior, total = batch.posterior_at(params), np.zeros((len(theta), len(batch.rows)))
            for nodes, starts, scores in batch.scores(params, self.spans, posterior):
                total[:, batch.owner[nodes[starts]]] = np.add.reduceat(
                    scores * posterior[nodes], starts, axis=1
                )
            for k, nodes, rows, cases in batch.shares:
                if len(rows):
                    plain = cases.take(slice(len(nodes), None))
                    total[self.spans[k], rows] += self.sequential.factors[k].regression.scores(
                        params[k], plain
                    )
            yield batch.rows, (total * batch.weights).T


def completions(sequential: SequentialModel, params: Params, names: Collection[str]) -> Iterator[Completed]:
    """Yield every row with `names` filled in, weighted by their distribution given all that the row shows."""
    with np.errstate(all="ignore"):
        placement = Placement(first_sections(Unknowns(sequential, params, names), ACCURACY), params)
    for section, part in placement.parts:
        with np.errstate(all="ignore"):
            nodes = section.nodes(params, part)
            shares = normalise(nodes.log_mass, nodes.owner, len(nodes.rows))[0]
        rows = nodes.rows[nodes.owner]
        values = {name: column for name, column in nodes.values.items() if name in names}
        yield Completed(
            rows, values, shares if sequential.weights is None else shares * sequential.weights[rows]
        )
