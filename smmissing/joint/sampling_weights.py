"""Whether imputation must condition on the sampling weights, besides being weighted by them."""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc

from smmissing.analysis.regression import Problem
from smmissing.joint.choice.score_tests import residualised
from smmissing.numerics.families import resolve_family
from smmissing.numerics.regression import fit_glm


def weights_predict_missingness(problem: Problem) -> bool:
    """Test whether the weights say anything about who is incomplete that the fully observed terms do not.

    If they do not, weighted fits already give the population's law. Conditioning on them as well would do
    harm when they are a function of the outcome, as in a case-control study.
    """
    assert problem.weights is not None
    if np.ptp(problem.weights) < 1e-9 or problem.complete.all():
        return False
    known = np.column_stack([np.ones(problem.nobs), problem.design.matrix(), problem.outcome.observed])
    known = known[:, ~np.isnan(known).any(axis=0)]
    logistic = resolve_family("binomial")
    fit = fit_glm(known, problem.complete * 1.0, logistic, penalty=0.1, drop_aliased=True)
    log_weight = np.log(problem.weights)
    extra = residualised(log_weight[None], fit.Z.T, logistic.fisher(fit.eta))[0]
    by_row = extra * logistic.score(fit.y, fit.eta)
    return bool(
        extra.std() > 1e-4 * log_weight.std() and chdtrc(1, by_row.sum() ** 2 / (by_row @ by_row)) < 0.1
    )
