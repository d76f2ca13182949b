"""Marginal models for repeated outcomes, by generalised estimating equations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.arguments import read_names
from smmissing.data.completion import polars_frame
from smmissing.data.outcome import compile_formula, require_in_range
from smmissing.data.source import Source
from smmissing.data.visits.layout import read_visits
from smmissing.errors import DataError
from smmissing.models.longitudinal import LongitudinalModel
from smmissing.numerics.correlation import STRUCTURES
from smmissing.numerics.families import resolve_family

METHODS = {
    "mi": "imputation.longitudinal:fit_gee",
    **{name: f"methods.gee:fit_{name}" for name in ("cc", "ipw", "dr")},
}


class GEE(LongitudinalModel):
    """A marginal model with its long data, ready to be fitted by any method. Made by `gee`."""

    methods = METHODS

    def __init__(
        self,
        formula: str,
        data: Any,
        *,
        groups: Any,
        time: Any,
        family: Any = "gaussian",
        cov_struct: Any = "independence",
        auxiliary: str | Sequence[str] | None = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> None:
        self.polars_frame = polars_frame(data)
        self.source = source = data if isinstance(data, Source) else Source(data)
        self.formula, self.family, self.cov_struct = formula, resolve_family(family), _structure(cov_struct)
        outcome, self.design = compile_formula(formula, source)
        require_in_range(outcome, self.family, source)
        if exposure is not None and self.family.link.name != "log":
            raise DataError(f"exposure needs the log link, not {self.family.link.name}. Use offset= instead.")
        read_visits(source, groups, time, ~source.any_missing(outcome.variables))
        self.endog_names, self.exog_names = outcome.name, list(self.design.names)
        used = outcome.variables + self.design.variables
        extra = tuple(name for name in read_names(source, auxiliary, "auxiliary") if name not in used)
        arguments = {"offset": offset, "exposure": exposure}
        self.data = Longitudinal(formula, source, groups, time, self.family, extra, arguments, self)

    def _like(self, source: Source, **arguments: Any) -> GEE:
        return GEE(self.formula, source, family=self.family, cov_struct=self.cov_struct, **arguments)

    def __repr__(self) -> str:
        return (
            f"<smmissing GEE {self.formula!r}, {self.family.name} family, {self.cov_struct} working "
            f"correlation; {len(self.data.source)} rows, {self.data.available.sum()} complete>"
        )

    def fit(self, method: str = "mi", **options: Any) -> Any:
        """Fit the model. The model and the data stay as they are.

        Parameters
        ----------
        method : {"mi", "cc", "ipw", "dr"}
            Multiple imputation, the available rows, dropout weights, or doubly robust estimation.
        **options
            The method's own options, listed in the manual. Any other is a ``TypeError``.

        Returns
        -------
        GEEResults
        """
        return self._fit(method, options)


def _structure(cov_struct: Any) -> str:
    name = (cov_struct if isinstance(cov_struct, str) else type(cov_struct).__name__).lower()
    name = "ar1" if name in ("autoregressive", "ar(1)") else name
    if name not in STRUCTURES:
        raise ValueError(f"cov_struct must be one of {', '.join(map(repr, STRUCTURES))}, not {cov_struct!r}.")
    return name


def gee(
    formula: str,
    data: Any,
    *,
    groups: Any,
    time: Any,
    family: Any = "gaussian",
    cov_struct: Any = "independence",
    auxiliary: str | Sequence[str] | None = None,
    offset: Any = None,
    exposure: Any = None,
) -> GEE:
    """Set up a model for the mean of repeated outcomes, some of which may be missing.

    Parameters
    ----------
    formula : str
        The mean model, such as ``"y ~ baseline + arm * C(visit)"``.
    data : DataFrame
        One row for each subject and visit, in any order. A missed visit may be a NaN or an absent row.
    groups : str, Series or array
        The subject.
    time : str, Series or array
        The scheduled visit.
    family : str or statsmodels family
        As for `smmissing.glm`.
    cov_struct : {"independence", "exchangeable", "ar1", "unstructured"}
        The working correlation. statsmodels' classes of these kinds are accepted too.
    auxiliary : list of str, optional
        Columns outside the formula that predict dropout or the missing values.
    offset, exposure : str, Series or array, optional
        Added to the linear predictor; the exposure as its logarithm.

    Returns
    -------
    GEE
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> trial = smm.datasets.load("btheb")
    >>> model = smm.gee("bdi ~ bdi_pre + treatment + month", trial, groups="id", time="month")
    >>> model.fit(method="ipw").nobs
    280
    """
    return GEE(
        formula,
        data,
        groups=groups,
        time=time,
        family=family,
        cov_struct=cov_struct,
        auxiliary=auxiliary,
        offset=offset,
        exposure=exposure,
    )
