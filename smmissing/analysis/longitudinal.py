"""A formula for repeated outcomes, with its long data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from smmissing.analysis.regression import Predictor, Problem
from smmissing.data.arguments import read_offset
from smmissing.data.design import parse_formula
from smmissing.data.outcome import compile_formula
from smmissing.data.source import Source
from smmissing.data.subset import columns_of
from smmissing.data.visits.panel import Panel
from smmissing.errors import IdentificationError
from smmissing.numerics.families import Family


@dataclass(frozen=True, eq=False)
class Longitudinal:
    """What the methods for repeated measures are given.

    Attributes
    ----------
    offset_arguments : mapping
        ``offset`` and ``exposure`` as the user gave them.
    model : object
        The model that results refer to.
    """

    formula: str
    source: Source
    groups: Any
    time: Any
    family: Family
    auxiliary: tuple[str, ...] = ()
    offset_arguments: Mapping[str, Any] = field(default_factory=dict)
    model: Any = None

    @cached_property
    def outcome_columns(self) -> tuple[str, ...]:
        return columns_of(parse_formula(self.formula)[0], self.source)

    @cached_property
    def covariates(self) -> tuple[str, ...]:
        return columns_of(parse_formula(self.formula)[1], self.source)

    @cached_property
    def available(self) -> np.ndarray:
        """Marks the supplied rows that have the outcome and every covariate."""
        return ~self.source.any_missing(self.outcome_columns + self.covariates)

    @cached_property
    def offset(self) -> np.ndarray | None:
        offset, exposure = (self.offset_arguments.get(role) for role in ("offset", "exposure"))
        return read_offset(self.source, offset, exposure, ~self.source.any_missing(self.outcome_columns))

    def on_grid(self, further: Iterable[str] = ()) -> tuple[Panel, Problem]:
        """Return the data and the formula with a row for every subject and visit. `further` adds columns."""
        own = tuple(v for v in self.outcome_columns if v not in self.covariates) or self.outcome_columns
        names = [*self.outcome_columns, *self.covariates, *self.auxiliary, *further]
        key = self.source.with_variable("offset", np.zeros(len(self.source)))[1]
        extra = {} if self.offset is None else {key: self.offset}
        panel = Panel(self.source, self.groups, self.time, own, names, extra)
        outcome, design = compile_formula(self.formula, panel.source)
        offset = panel.source.variable(key).values if extra else None
        problem = Problem(
            self.formula,
            panel.source,
            outcome,
            design,
            self.family,
            self.auxiliary,
            None,
            panel.subject,
            offset,
        )
        return panel, problem

    def result_arguments(self, problem: Problem) -> dict[str, Any]:
        """The keyword arguments that give a result its model, its terms and its predictions."""
        supplied = replace(problem, source=self.source, offset_arguments=self.offset_arguments)
        return {"model": self.model, "terms": problem.design.term_slices, "predictor": _OnSupplied(supplied)}


class _OnSupplied(Predictor):
    """Predicts for the supplied rows by default, although the design was compiled on others."""

    def linear(
        self, data: Any = None, *, offset: Any = None, exposure: Any = None
    ) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        if data is None:
            fitted, data = self.problem.offset_arguments or {}, self.problem.source.frame
            offset = fitted.get("offset") if offset is None else offset
            exposure = fitted.get("exposure") if exposure is None else exposure
        return super().linear(data, offset=offset, exposure=exposure)


def require_offset_known(panel: Panel, problem: Problem, purpose: str) -> None:
    """Refuse an offset that is unknown at a missed visit."""
    if problem.offset is not None and (unknown := np.isnan(problem.offset)).any():
        raise IdentificationError(
            f"{purpose} needs the offset or exposure of every visit, but it is unknown in "
            f"{panel.source.name_rows(unknown)}. Give missed visits a row with the planned value, or use "
            "method='ipw' with cov_struct='independence'."
        )
