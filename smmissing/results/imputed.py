"""Pooled results that keep their imputations, and can be pooled again under a shift."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from smmissing.data.departure import departs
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
    #: The `imputation.pooling.Analysis` that made this result, and the shift that it was pooled under.
    analysis: Any
    departure: Any

    #: Repeats the fit with rows that were left out as empty, if a shift would give them a say.
    refit_with_empty_rows: Callable[[], ImputedResults] | None = None

    @cached_property
    def shiftable(self) -> ImputedResults:
        """The result whose imputations are shifted: this one, unless it left out rows that shifts move."""
        return self if self.refit_with_empty_rows is None else self.refit_with_empty_rows()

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
        if self.refit_with_empty_rows is not None and not departs(delta):
            return self
        return self._under(self.shiftable.analysis.read(delta), n_jobs)

    def _under(self, departure: Any, n_jobs: int | None) -> ImputedResults:
        return self.shiftable.analysis.pool(departure, n_jobs)
