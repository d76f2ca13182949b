"""Parameters that the data do not determine: weak priors for nuisance ones, and errors for the rest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from smmissing.distributions.location import Location
from smmissing.errors import IdentificationError
from smmissing.joint.likelihood.model import JointModel


class Guard(NamedTuple):
    """A weak normal prior on the parameters `at` of one factor, for use where they would be infinite."""

    position: int
    at: np.ndarray
    mean: np.ndarray
    precision: np.ndarray

    def pull(self, cov: np.ndarray) -> float:
        """Return the largest ratio of this prior's precision to that which `cov` stands for."""
        return float(np.abs(np.linalg.eigvals(self.precision @ cov[np.ix_(self.at, self.at)])).max())


def guards_of(model: JointModel) -> list[Guard]:
    """Return a guard for each nuisance model. In the analysis model, only an estimated alpha has one."""
    guards = []
    unseen = {selection.position: selection.unseen for selection in model.selections}
    for position, (factor, span) in enumerate(zip(model.sequential.factors, model.spans, strict=True)):
        prior, covered = factor.regression.prior, np.ones(span.stop - span.start, dtype=bool)
        assert prior is not None
        if position in unseen:
            covered = ~unseen[position][factor.regression.free]
        elif position == model.position:
            covered[: factor.width if model.analysis.family.estimates_alpha else None] = False
        if covered.any():
            at = span.start + np.flatnonzero(covered)
            guards.append(Guard(position, at, prior.mean[covered], prior.precision[np.ix_(covered, covered)]))
    return guards


class UndeterminedError(IdentificationError):
    """The likelihood is flat or, if `is_rising`, has no finite maximum. It had reached `llf`.

    `culprit` is the parameter most at fault.
    """

    llf: float
    culprit: int
    is_rising: bool


def blame(model: JointModel, direction: np.ndarray) -> np.ndarray:
    """Return each parameter's part in a direction. A selection slope with any part is the likely cause."""
    size = np.abs(direction)
    size[model.selection_slopes] *= 20
    return size


def explain(model: JointModel, theta: np.ndarray, direction: np.ndarray, is_rising: bool) -> str:
    for factor, title, params in zip(model.sequential.factors, model.titles, model.split(theta), strict=True):
        if isinstance(factor.law, Location) and factor.regression.unpack(params)[1][0] < -9:
            return (
                f"The model for {title} fits the observed rows exactly, so the likelihood has no maximum. "
                "Remove a variable that is computed from the others."
            )
    labels = []
    for position, (factor, title) in enumerate(zip(model.sequential.factors, model.titles, strict=True)):
        own = [s.names for s in model.selections if s.position == position] or [factor.columns.names]
        names = [repr(name) for name in own[0][: factor.width]] * len(factor.law.predictors)
        names += [f"the {name}" for name in factor.law.shape_names]
        labels += [f"{names[k]} in the model for {title}" for k in np.flatnonzero(factor.regression.free)]
    size = blame(model, direction)
    is_selection = size.argmax() in model.selection_slopes
    involved = dict.fromkeys(labels[k] for k in np.argsort(-size)[:3] if size[k] >= 0.3 * size.max())
    fault = "keeps rising towards an infinite value of" if is_rising else "is flat along"
    remedy = (
        "The observed data cannot show how being observed depends on the unseen values. Fix that coefficient "
        "with fixed= and vary it, give it a prior under method='bayes', or leave out of the selection model "
        "a variable that predicts the unseen one."
        if is_selection
        else "Remove or coarsen these terms, or use method='bayes' with a prior."
    )
    return f"The likelihood {fault} {', '.join(involved)}, so the data give no estimate. {remedy}"
