"""The user's own estimating equations on data with missing values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from smmissing.analysis.regression import rows_in_use
from smmissing.data.arguments import read_groups, read_names, read_weights
from smmissing.data.design import parse_formula
from smmissing.data.equations import System, read_start
from smmissing.data.namespace import Portable
from smmissing.data.source import Source
from smmissing.data.subset import columns_of
from smmissing.errors import DataError
from smmissing.models.options import fit_method

METHODS = {name: f"methods.equations:fit_{name}" for name in ("mi", "cc", "ipw", "dr")}


class EstimatingEquations:
    """An estimating function with its data, ready to be fitted. Made by `estimating_equations`."""

    methods = METHODS

    def __init__(self, system: System, weights: Any, groups: Any) -> None:
        self.source, self.endog_names, self.exog_names = system.source, "equations", list(system.names)
        self._whole, self._weights, self._groups = replace(system, model=self), weights, groups
        self._system({})

    def __repr__(self) -> str:
        system = self._system({})
        return (
            f"<smmissing estimating equations for {', '.join(system.names)}; "
            f"{system.nobs} rows, {system.complete.sum()} complete>"
        )

    def _system(self, options: Mapping[str, Any]) -> System:
        """The system on the rows that have a weight, and a value in some column that the fit reads."""
        source, names = self.source, [*self._whole.variables, *self._whole.auxiliary]
        for given in map(options.get, ("response", "working", "models")):
            for text in given.values() if isinstance(given, Mapping) else [given]:
                names += columns_of(parse_formula(text)[1], source) if isinstance(text, str) else ()
        used = rows_in_use(source, names)
        # Not at random, an empty row is evidence, unless a column that everyone else has shows it blank.
        if options.get("delta") and all(source.variable(name).missing[used].any() for name in names):
            used[:] = True
        weights = read_weights(source, self._weights, used)
        used = used if weights is None else used & (weights != 0)
        system = replace(self._whole, weights=weights, groups=read_groups(source, self._groups, used))
        return system.take(np.flatnonzero(used))

    def fit(self, method: str = "mi", **options: Any) -> Any:
        """Solve the equations. The model and the data stay as they are.

        Parameters
        ----------
        method : {"mi", "cc", "ipw", "dr"}
        **options
            As for `smmissing.glm`, except that every covariance is a sandwich: ``cov_type`` is HC0 by
            default under cc and mi.

        Returns
        -------
        Results
        """
        return fit_method(METHODS, method, self._system(options), options, resample=_resample)


def _resample(system: System, rows: np.ndarray, groups: np.ndarray | None) -> System:
    return replace(system.take(rows), groups=groups)


def estimating_equations(
    function: Callable[[Any, Any], Any],
    data: Any,
    *,
    start: Any,
    variables: str | Sequence[str],
    auxiliary: str | Sequence[str] | None = None,
    weights: Any = None,
    groups: Any = None,
) -> EstimatingEquations:
    """Set up the estimator that solves ``sum(function(data, theta)) = 0`` when no value is missing.

    Parameters
    ----------
    function : callable
        Takes a frame of `variables` with no missing values, and the parameters as an array that can also be
        indexed by name. Returns a list with one array per equation, or a matrix with one row per row of the
        frame. It must be smooth in the parameters, and treat each row by itself.
    data : DataFrame
    start : dict or sequence
        Starting values. A dict or a Series also names the parameters.
    variables : list of str
        The columns that `function` reads. A row is complete when it has them all.
    auxiliary, weights, groups
        As for `smmissing.glm`.

    Returns
    -------
    EstimatingEquations
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> def moments(data, theta):
    ...     return [data.Ozone - theta["mean"], (data.Ozone - theta["mean"]) ** 2 - theta["variance"]]
    >>> model = smm.estimating_equations(
    ...     moments, smm.datasets.load("airquality"), start={"mean": 0, "variance": 1}, variables=["Ozone"]
    ... )
    >>> print(model.fit(method="cc").params["mean"].round(2))
    42.13
    """
    if not callable(function):
        raise TypeError("function must be a callable of (data, theta). For a formula, use smmissing.glm.")
    source = Source(data)
    read = read_names(source, variables, "variables")
    if not read:
        raise DataError("variables must list the columns that the function reads.")
    extra = tuple(name for name in read_names(source, auxiliary, "auxiliary") if name not in read)
    system = System(Portable(function=function), source, *read_start(start), read, extra)
    return EstimatingEquations(system, weights, groups)
