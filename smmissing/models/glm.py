"""Generalised linear models on data with missing values."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from smmissing.analysis.regression import Problem, rows_in_use
from smmissing.data.arguments import read_groups, read_names, read_offset, read_weights
from smmissing.data.checks import find_derived_column
from smmissing.data.completion import polars_frame
from smmissing.data.departure import departs
from smmissing.data.design import parse_formula
from smmissing.data.names import columns_read
from smmissing.data.outcome import compile_formula, require_in_range
from smmissing.data.source import Source
from smmissing.errors import DataError, DataWarning
from smmissing.models.options import fit_method
from smmissing.numerics.families import resolve_family

METHODS = {name: f"methods.{name}:fit_{name}" for name in ("mi", "cc", "ipw", "dr", "ml", "bayes")}
METHODS |= {name: f"methods.single_imputation:fit_{name}" for name in ("mean", "regression", "hotdeck")}
_HELPER_FORMULAS = ("response", "working", "models", "selection")


class GLM:
    """A regression formula with its data, ready to be fitted by any method. Made by `glm`."""

    methods = METHODS

    def __init__(
        self,
        formula: str,
        data: Any,
        family: Any = "gaussian",
        *,
        auxiliary: str | Sequence[str] | None = None,
        weights: Any = None,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> None:
        self.source = source = Source(data)
        #: Completed data sets are given back in this kind of frame.
        self.polars_frame = polars_frame(data)
        self.formula, self.family = formula, resolve_family(family)
        outcome, design = compile_formula(formula, source)
        require_in_range(outcome, self.family, source)
        if exposure is not None and self.family.link.name != "log":
            raise DataError(f"exposure needs the log link, not {self.family.link.name}. Use offset= instead.")
        self.endog_names, self.exog_names = outcome.name, list(design.names)
        whole = Problem(formula, source, outcome, design, self.family, model=self)
        extra = tuple(
            name for name in read_names(source, auxiliary, "auxiliary") if name not in whole.variables
        )
        self._arguments = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
        self._whole = replace(
            whole, auxiliary=extra, offset_arguments={"offset": offset, "exposure": exposure}
        )
        self._used = rows_in_use(source, whole.variables + extra)
        self._problem = self._on_rows(self._used)
        if derived := find_derived_column(source, design.variables + extra):
            warnings.warn(derived, DataWarning, stacklevel=3)

    def __repr__(self) -> str:
        problem = self._problem
        return (
            f"<smmissing GLM {self.formula!r}, {self.family.name} family, {self.family.link.name} link; "
            f"{problem.nobs} rows, {problem.complete.sum()} complete>"
        )

    def _on_rows(self, used: np.ndarray) -> Problem:
        source, arguments = self._whole.source, self._arguments
        weights = read_weights(source, arguments["weights"], used)
        if weights is not None:
            used = used & (weights != 0)
        problem = replace(
            self._whole,
            weights=None if weights is None else weights / weights[used].mean(),
            groups=read_groups(source, arguments["groups"], used),
            offset=read_offset(source, arguments["offset"], arguments["exposure"], used),
        )
        return problem if used.all() else problem.take(np.flatnonzero(used))

    def problem_with_empty_rows(self) -> Problem:
        """Return the problem on every row, unless an empty one may lack its weight, cluster or offset."""
        if any(argument is not None for argument in self._arguments.values()):
            return self._problem
        return self._whole

    def problem(self, options: Mapping[str, Any] | None = None) -> Problem:
        """Return the rows and compiled formula that a fit with these options would use.

        A row with no value in any column that the fit reads is left out, as a blank line should be.
        """
        used = self.rows_used(options)
        return self._problem if (used == self._used).all() else self._on_rows(used)

    def rows_used(self, options: Mapping[str, Any] | None = None) -> np.ndarray:
        """Mark the rows that are not blank to a fit with these options."""
        if self._used.all() or not options:
            return self._used
        source = self._whole.source
        used = self._used
        for option in _HELPER_FORMULAS:
            given = options.get(option)
            for text in given.values() if isinstance(given, Mapping) else [given]:
                if isinstance(text, str):
                    codes = {code for term in parse_formula(text)[1] for code in term}
                    used = used | rows_in_use(
                        source, (v for code in codes for v in columns_read(code, source))
                    )
        # Not at random, an empty row is evidence, unless a column that all others have shows it is blank.
        if options.get("selection") or departs(options.get("delta")):
            covariates = self._whole.design.variables + self._whole.auxiliary
            if all(source.variable(name).missing[used].any() for name in covariates):
                used = np.ones(len(source), dtype=bool)
        return used

    def fit(self, method: str = "mi", **options: Any) -> Any:
        """Fit the model. The model and the data stay as they are.

        Parameters
        ----------
        method : {"mi", "cc", "ipw", "dr", "ml", "bayes"}
            Multiple imputation, complete cases, inverse-probability weighting, doubly robust estimation,
            maximum likelihood or Bayes. For teaching there are also three improper single imputations:
            ``"mean"``, ``"regression"`` and ``"hotdeck"``.
        **options
            The method's own options, listed on its page of the manual. Any other is a ``TypeError``.
            Every method but Bayes takes ``cov_type="bootstrap"``, with ``resamples``, ``rng``, ``n_jobs``
            and ``progress``.

        Returns
        -------
        Results
        """
        return fit_method(self.methods, method, self.problem(options), options)


def glm(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    auxiliary: str | Sequence[str] | None = None,
    weights: Any = None,
    groups: Any = None,
    offset: Any = None,
    exposure: Any = None,
) -> GLM:
    """Set up a generalised linear model whose outcome or covariates may be missing.

    Parameters
    ----------
    formula : str
        A patsy formula. It sees the columns, ``np``, patsy's built-ins and the caller's names.
    data : DataFrame
        A pandas or polars frame. Only the columns that are named are read.
    family : str or statsmodels family
        ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"gamma"``, ``"inverse_gaussian"`` or
        ``"negative_binomial"``, or an instance with any of its links.
    auxiliary : list of str, optional
        Columns outside the formula that predict missingness or the missing values.
    weights : str, Series or array, optional
        Sampling weights. Their scale does not matter.
    groups : str, Series or array, optional
        Cluster identifiers.
    offset, exposure : str, Series or array, optional
        Added to the linear predictor; the exposure as its logarithm.

    Returns
    -------
    GLM
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.glm("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality"))
    >>> model.fit(method="cc").nobs
    111
    """
    return GLM(
        formula,
        data,
        family,
        auxiliary=auxiliary,
        weights=weights,
        groups=groups,
        offset=offset,
        exposure=exposure,
    )
