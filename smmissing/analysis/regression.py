"""A regression formula with its data, on the rows that one fit uses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_offset
from smmissing.data.design import Design, TermCode
from smmissing.data.outcome import Outcome
from smmissing.data.source import Source
from smmissing.errors import DataError
from smmissing.numerics.families import Family


@dataclass(frozen=True, eq=False)
class Problem:
    """What every method of `smmissing.glm` is given. Wholly empty rows and zero weights are gone.

    Attributes
    ----------
    weights : ndarray or None
        Sampling weights, scaled to a mean of one.
    groups : ndarray or None
        Cluster codes 0 to G - 1.
    offset : ndarray or None
        The offset plus the log of the exposure.
    offset_arguments : mapping
        ``offset`` and ``exposure`` as the user gave them, for predictions on new data.
    model : object
        The model that results refer to.
    """

    formula: str
    source: Source
    outcome: Outcome
    design: Design
    family: Family
    auxiliary: tuple[str, ...] = ()
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    offset: np.ndarray | None = None
    offset_arguments: Mapping[str, Any] | None = None
    model: Any = None

    @property
    def nobs(self) -> int:
        return len(self.source)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The raw columns that the formula reads."""
        return tuple(dict.fromkeys(self.outcome.variables + self.design.variables))

    @cached_property
    def incomplete(self) -> tuple[str, ...]:
        """Those of `variables` that have missing values."""
        return tuple(name for name in self.variables if self.source.variable(name).missing.any())

    @cached_property
    def complete(self) -> np.ndarray:
        """R: true where every column that the formula reads is observed."""
        return ~self.source.any_missing(self.incomplete)

    def helper_design(self, terms: str | Iterable[TermCode]) -> Design:
        """Compile a helper model's right-hand side, reusing the formula's own factors."""
        terms = terms if isinstance(terms, str) else list(terms)
        return Design(terms, self.source, [*self.design.expressions.values(), self.outcome.expression])

    def take(self, rows: np.ndarray) -> Problem:
        """Return the problem on the given positions, which may repeat. Term names and state stay."""
        return replace(
            self,
            source=self.source.take(rows),
            outcome=self.outcome.take(rows),
            design=self.design.take(rows),
            weights=None if self.weights is None else self.weights[rows] / self.weights[rows].mean(),
            groups=None if self.groups is None else pd.factorize(self.groups[rows])[0],
            offset=None if self.offset is None else self.offset[rows],
        )


@dataclass(frozen=True, eq=False)
class Predictor:
    """Turns data into a design and an offset, for predictions."""

    problem: Problem

    @property
    def family(self) -> Family:
        return self.problem.family

    def linear(
        self, data: Any = None, *, offset: Any = None, exposure: Any = None
    ) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        """Return the index, design and offset of `data`, or of the fitted data. Missing inputs give NaN."""
        problem = self.problem
        source = Source(problem.source.frame if data is None else data)
        if data is None:
            exog = np.full((len(source), len(problem.design.names)), np.nan)
            exog[problem.source.rows] = problem.design.matrix()
        else:
            exog = problem.design.on(source)
        arguments = {"offset": offset, "exposure": exposure}
        for role, fitted in (problem.offset_arguments or {}).items():
            if arguments[role] is not None or fitted is None:
                continue
            if data is not None and not (isinstance(fitted, str) and fitted in source):
                raise DataError(f"The model has an {role}, and the new data do not. Pass {role}= to predict.")
            arguments[role] = fitted
        for role, value in arguments.items():
            if isinstance(value, (int, float)):
                arguments[role] = np.full(len(source), value)
        total = read_offset(source, arguments["offset"], arguments["exposure"], needed=False)
        return source.index, exog, np.zeros(len(source)) if total is None else total


def rows_in_use(source: Source, names: Iterable[str], weights: np.ndarray | None = None) -> np.ndarray:
    """Mark the rows that have a value in any of `names`, and a weight other than zero."""
    used = ~source.all_missing(names)
    return used if weights is None else used & (weights != 0)
