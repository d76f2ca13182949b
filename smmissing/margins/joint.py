"""How margins under ml and bayes move with every parameter of the joint model."""

from __future__ import annotations

import numpy as np

from smmissing.joint.integration.batches import Batch, Placement
from smmissing.joint.integration.likelihood import ACCURACY
from smmissing.joint.integration.nodes import first_sections
from smmissing.joint.integration.unknowns import Unknowns
from smmissing.joint.likelihood.model import JointModel
from smmissing.margins.rows import Request
from smmissing.methods.joint import JointFit, widened

# This derivative only enters a standard error, so a few thousand rows give it closely enough.
_MOST_ROWS, _OBSERVED_ROWS = 4000, 50


def joint_covariance(joint: JointFit, beta: np.ndarray, request: Request, gradient: np.ndarray) -> np.ndarray:
    """Return the covariance of the coefficients and then the margins, whose `gradient` in those is given."""
    model = joint.model
    coefficients = widened(model, model.position, model.coefficients).matrix
    with np.errstate(all="ignore"):
        drift = _drift(model, request, beta)
    jacobian = np.vstack([coefficients, gradient @ coefficients + drift])
    return jacobian @ joint.cov @ jacobian.T


def _drift(model: JointModel, request: Request, beta: np.ndarray) -> np.ndarray:
    """Return the derivative through the law of the missing covariates: their covariance with the score."""
    names, params, whole = model.analysis.design.variables, model.state.params, model.sequential
    lacking = model.analysis.source.any_missing(names)[model.order]
    # The rules of integration are chosen from observed values, so each variable brings some.
    seen = [_spaced(~np.isnan(factor.observed), _OBSERVED_ROWS) for factor in whole.factors]
    rows = np.unique(np.concatenate([_spaced(lacking, _MOST_ROWS), *seen]))
    weights = np.ones(whole.nobs) if whole.weights is None else whole.weights
    unknowns = Unknowns(whole.take(rows), params, names)
    total = np.zeros((len(request.quantities), model.spans[-1].stop))
    for section, part in Placement(first_sections(unknowns, ACCURACY), params).parts:
        nodes = section.nodes(params, part)
        batch, owner = Batch(unknowns, nodes, params), nodes.owner
        shares, own = batch.posterior_at(params), rows[nodes.rows[owner]]
        given = {name: column for name, column in nodes.values.items() if name in names}
        values = np.where(shares > 0, request.evaluate(model.order[own], given, beta)[0], 0.0)
        values -= np.array([np.bincount(owner, shares * row)[owner] for row in values])
        values *= shares * weights[own]
        for at, _, scores in batch.scores(params, model.spans, shares):
            total += values[:, at] @ scores.T
    return total * weights[lacking].sum() / weights[rows[lacking[rows]]].sum() / weights.sum()


def _spaced(marks: np.ndarray, most: int) -> np.ndarray:
    rows = np.flatnonzero(marks)
    return rows[:: len(rows) // most + 1]
