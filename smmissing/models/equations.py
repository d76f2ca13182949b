"""The user's own estimating equations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.analysis.base import Analysis
from smmissing.data.arguments import read_names
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.namespace import Portable
from smmissing.errors import DataError, FormulaError
from smmissing.models.base import StandardModel, constructor
from smmissing.numerics.equations import Evaluate
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Parameters(np.ndarray):
    """The array that the user's function is given; it can also be indexed by name."""

    names: Sequence[str] = ()

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[self.names.index(key) if isinstance(key, str) else key]

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        plain = (np.asarray(value) if isinstance(value, Parameters) else value for value in inputs)
        return getattr(ufunc, method)(*plain, **options)


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatingEquations(Analysis):
    """The user's function of a frame and the parameters, which reads `named` of those `supplied`."""

    title = "Estimating equations"

    code: Portable
    parameters: tuple[str, ...]
    initial: np.ndarray
    named: tuple[str, ...]
    supplied: pd.Index

    @property
    def names(self) -> Sequence[str]:
        return self.parameters

    @property
    def variables(self) -> tuple[str, ...]:
        return self.source.inputs(self.named)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.named

    def equations(self, rows: Rows, values: Values) -> Evaluate:
        return partial(self._evaluate, self._frame(rows, values))

    def start(self, rows: Rows, values: Values) -> np.ndarray:
        self._require_usable(self._frame(rows, values))
        return self.initial

    def describe(self, method: str) -> Description:
        name = getattr(self.code["function"], "__name__", "function").strip("<>")
        return replace(super().describe(method), formula=f"{name}({', '.join(self.named)})")

    def _frame(self, rows: Rows, values: Values) -> pd.DataFrame:
        """Return the variables on `rows`, with `values` in place of some: floats, booleans or categories."""
        source = self.source
        raw = {k: values[k] if k in values else source.variable(k).values[rows] for k in self.variables}
        columns = {k: source.recipes[k](raw) if k in source.recipes else raw[k] for k in self.named}
        return pd.DataFrame({source.label(k): source.variable(k).decode(v) for k, v in columns.items()})

    def _evaluate(self, frame: pd.DataFrame, theta: np.ndarray) -> np.ndarray:
        """Call the function, and return one row per row of `frame` and one column per equation."""
        parameters, shape = theta.copy().view(Parameters), (len(frame), len(theta))
        parameters.names = self.names
        if shape[0] == shape[1] > 1:
            # A square answer would not show which way round it is.
            return self._evaluate(pd.concat([frame, frame[:1]], ignore_index=True), theta)[:-1]
        with np.errstate(all="ignore"):
            answer = self.code["function"](frame.copy(deep=False), parameters)
        if isinstance(answer, Mapping):
            answer = list(answer.values())
        if isinstance(answer, (list, tuple)) and all(np.shape(part) in ((), shape[:1]) for part in answer):
            answer = [np.broadcast_to(part, shape[0]) for part in answer]
        scores = np.atleast_2d(np.asarray(answer, dtype=float))
        if scores.shape not in (shape, shape[::-1]):
            raise FormulaError(
                f"The function returned shape {scores.shape} for {shape[0]} rows and {shape[1]} parameters. "
                "It must return one equation per parameter and one value per row, not their sum."
            )
        return scores if scores.shape == shape else scores.T

    def _require_usable(self, frame: pd.DataFrame) -> None:
        """Check, on a `frame` without gaps, that the function runs and treats each row by itself."""
        try:
            scores = self._evaluate(frame, self.initial)
        except (KeyError, AttributeError) as error:
            unlisted = [c for c in self.supplied if c not in frame and repr(c) in str(error)]
            if not unlisted:
                raise
            raise FormulaError(f"The function reads {unlisted[0]!r}. Add it to variables.") from error
        if count := int((~np.isfinite(scores).all(axis=1)).sum()):
            raise DataError(
                f"The function is not finite at start in {count} of {len(frame)} rows. Choose another start, "
                "or correct values that lie outside its domain."
            )
        # The same rows, so that no level is lost, but in another order and with some of them twice.
        order = np.r_[np.arange(len(frame))[::-1], np.argsort(scores[:, 0])[: len(frame) // 3 + 1]]
        again = self._evaluate(frame.iloc[order].reset_index(drop=True), self.initial)
        if (np.abs(again - scores[order]) > 1e-8 * np.abs(scores).max(axis=0)).any():
            raise FormulaError(
                "The function's value for a row depends on the other rows, as with x - x.mean(). Make such a "
                "mean a parameter with an equation of its own, so that it is weighted and its error counted."
            )


def _read_start(start: Any) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the parameters' names and starting values, from a dict, a Series, a sequence or a number."""
    if isinstance(start, (Mapping, pd.Series)):
        names, values = tuple(str(name) for name, _ in start.items()), [value for _, value in start.items()]
    else:
        values = list(np.ravel(start))
        names = tuple(f"theta[{j}]" for j in range(len(values)))
    numbers = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").to_numpy(dtype=float)
    if not (len(numbers) and np.isfinite(numbers).all() and len(set(names)) == len(names)):
        raise DataError(
            f"start needs one finite number for each parameter, such as {{'mean': 0}}; got {start!r}."
        )
    return names, numbers


@constructor
def estimating_equations(
    function: Callable[[pd.DataFrame, Parameters], Any],
    data: Any,
    *,
    start: Any,
    variables: str | Sequence[str],
    **arguments: Unpack[DataOptions],
) -> StandardModel[EstimatingEquations]:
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
    Model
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
    intake = Intake(data, **arguments)
    columns, (names, initial) = read_names(intake.source, variables, "variables"), _read_start(start)
    if not columns:
        raise DataError("variables must list the columns that the function reads.")
    analysis = EstimatingEquations(
        source=intake.source,
        code=Portable(function=function),
        parameters=names,
        initial=initial,
        named=columns,
        supplied=intake.source.frame.columns,
    )
    return StandardModel(analysis, intake)
