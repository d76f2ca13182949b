"""Pooled results that keep their imputations, and can be pooled again under a shift."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from smmissing.results.pooled import PooledResults


class ImputedResults(PooledResults):
    """The result of ``fit(method="mi")``.

    Attributes
    ----------
    imputations : Imputations
        The completed data sets.
    analyses : list
        What the analysis gave for each of them: the estimates, their covariance, and anything further.
    """

    analyses: list[Any]
    #: The `methods.imputed.Analysis` that made this result, and the shift that it was pooled under.
    analysis: Any
    departure: Any

    def shifted(self, delta: Mapping[str, Any] | None, *, n_jobs: int | None = None) -> ImputedResults:
        """Pool the same imputations under another shift, without running the sampler again.

        Parameters
        ----------
        delta : dict or None
            As for ``fit(method="mi", delta=...)``, which gives the same numbers for the same seed. It
            replaces any shift that this result has.
        n_jobs : int, optional
            Workers for the analyses.

        Returns
        -------
        ImputedResults
        """
        return self.analysis.pool(delta, n_jobs=n_jobs)
