"""The user's estimating function with its data: how it is called, and what it must return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.namespace import Portable
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError


class Parameters(np.ndarray):
    """The array that the user's function is given; it can also be indexed by name."""

    names: Sequence[str] = ()

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[self.names.index(key) if isinstance(key, str) else key]

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        plain = (np.asarray(value) if isinstance(value, Parameters) else value for value in inputs)
        return getattr(ufunc, method)(*plain, **options)


@dataclass(frozen=True, eq=False)
class System:
    """What every method of `smmissing.estimating_equations` is given, on the rows that a fit uses."""

    code: Portable
    source: Source
    names: tuple[str, ...]
    start: np.ndarray
    variables: tuple[str, ...]
    auxiliary: tuple[str, ...] = ()
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    model: Any = None

    @property
    def nobs(self) -> int:
        return len(self.source)

    @cached_property
    def complete(self) -> np.ndarray:
        return ~self.source.any_missing(self.variables)

    def take(self, rows: np.ndarray) -> System:
        """Return the system on the given positions, which may repeat."""
        return replace(
            self,
            source=self.source.take(rows),
            weights=None if self.weights is None else self.weights[rows] / self.weights[rows].mean(),
            groups=None if self.groups is None else pd.factorize(self.groups[rows])[0],
        )

    def frame(self, rows: np.ndarray | slice, values: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """Return the variables on `rows`, with `values` in place of some: floats, booleans or categories."""
        variables = [self.source.variable(name) for name in self.variables]
        return pd.DataFrame(
            {
                self.source.label(v.name): v.decode(values[v.name] if v.name in values else v.values[rows])
                for v in variables
            }
        )

    def evaluate(self, frame: pd.DataFrame, theta: np.ndarray) -> np.ndarray:
        """Call the function, and return one row per row of `frame` and one column per equation."""
        parameters, shape = theta.copy().view(Parameters), (len(frame), len(theta))
        parameters.names = self.names
        if shape[0] == shape[1] > 1:
            # A square answer would not show which way round it is.
            return self.evaluate(pd.concat([frame, frame[:1]], ignore_index=True), theta)[:-1]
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

    def require_usable(self, frame: pd.DataFrame) -> None:
        """Check, on a `frame` without gaps, that the function runs and treats each row by itself."""
        try:
            scores = self.evaluate(frame, self.start)
        except (KeyError, AttributeError) as error:
            unlisted = [c for c in self.source.frame.columns if c not in frame and repr(c) in str(error)]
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
        again = self.evaluate(frame.iloc[order].reset_index(drop=True), self.start)
        if (np.abs(again - scores[order]) > 1e-8 * np.abs(scores).max(axis=0)).any():
            raise FormulaError(
                "The function's value for a row depends on the other rows, as with x - x.mean(). Make such a "
                "mean a parameter with an equation of its own, so that it is weighted and its error counted."
            )


def read_start(start: Any) -> tuple[tuple[str, ...], np.ndarray]:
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
