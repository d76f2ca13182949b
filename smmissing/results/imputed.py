"""Pooled results that keep their imputations, and can be pooled again under a shift."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from smmissing.data.departure import departs
from smmissing.results.imputations import Imputations
from smmissing.results.pooled import PooledResults
from smmissing.results.records import Completions, Estimate

if TYPE_CHECKING:
    from smmissing.imputation.pooling import AnalysedImputations
    from smmissing.imputation.shifts import Departure


class ImputedResults(PooledResults):
    """The result of ``fit(method="mi")``.

    Attributes
    ----------
    imputations : Imputations
        The completed data sets.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind", smm.datasets.load("airquality")).fit("mi", m=3, rng=0)
    >>> bool(result.shifted({"Ozone": 10}).params["Intercept"] > result.params["Intercept"])
    True
    """

    imputations: Imputations
    completions: Completions
    #: The imputations before any shift, and the shift that this result was pooled under.
    unpooled: AnalysedImputations
    departure: Departure
    #: Repeats the fit with rows that were left out as empty, if a shift would give them a say.
    refit_with_empty_rows: Callable[[], ImputedResults] | None = None

    @property
    def analyses(self) -> Sequence[Estimate]:
        """What the analysis gave for each completed data set: the estimates first, then their covariance."""
        return self.completions.analyses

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
        unpooled = self.shiftable.unpooled
        result = unpooled.pool(unpooled.read(delta), n_jobs)
        result.request = self.request and self.request.changed(delta=delta)
        return result
