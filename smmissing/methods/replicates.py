"""Replicate weights around a method: each replicate fits the response and working models again."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.data.survey import Replicated
from smmissing.errors import SmmissingError, silenced
from smmissing.methods.options import Method
from smmissing.results.base import Results
from smmissing.results.likelihood import LikelihoodResults
from smmissing.results.pooled import PooledResults
from smmissing.results.posterior import PosteriorResults


def replicate(method: Method, analysis: Analysis, design: Replicated, **options: Any) -> Results:
    """Return the method's fit, with the covariance of its estimates over the replicates.

    Under mi each completed data set has been refitted already. ml and bayes keep the first-order covariance.
    """
    result = method.fit(analysis, **options)
    if isinstance(result, PooledResults | LikelihoodResults | PosteriorResults):
        return result
    changes = []
    for number, (rows, sampling) in enumerate(design.replicates(), 1):
        try:
            with silenced():
                changes.append(method.fit(analysis.resample(rows, sampling), **options).estimates.params)
        except SmmissingError as error:
            raise type(error)(
                f"The model cannot be fitted with replicate weight {number}. {error}"
            ) from error
    result.estimates = replace(
        result.estimates, cov=design.combine(np.array(changes) - result.estimates.params)
    )
    return result
