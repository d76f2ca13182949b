"""Whether imputation must condition on the sampling weights, besides being weighted by them."""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc

from smmissing.analysis.regression import Regression
from smmissing.joint.choice.score_tests import residualised
from smmissing.numerics.families import resolve_family
from smmissing.numerics.regression import fit_glm


def weights_predict_missingness(analysis: Regression) -> bool:
    """Test whether the weights say anything about who is incomplete that the fully observed terms do not.

    If they do not, weighted fits already give the population's law. Conditioning on them as well would do
    harm when they are a function of the outcome, as in a case-control study.
    """
    assert analysis.sampling.weights is not None
    if np.ptp(analysis.sampling.weights) < 1e-9 or analysis.complete.all():
        return False
    known = np.column_stack([np.ones(analysis.nobs), analysis.design.matrix(), analysis.outcome.observed])
    known = known[:, ~np.isnan(known).any(axis=0)]
    logistic = resolve_family("binomial")
    fit = fit_glm(known, analysis.complete * 1.0, logistic, penalty=0.1, drop_aliased=True)
    log_weight = np.log(analysis.sampling.weights)
    extra = residualised(log_weight[None], fit.Z.T, logistic.fisher(fit.eta))[0]
    by_row = extra * logistic.score(fit.y, fit.eta)
    return bool(
        extra.std() > 1e-4 * log_weight.std() and chdtrc(1, by_row.sum() ** 2 / (by_row @ by_row)) < 0.1
    )
