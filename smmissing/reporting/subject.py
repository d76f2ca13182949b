"""What a report needs from each kind of model: its columns, and the fit that ignores missing values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from smmissing.data.source import Source
from smmissing.explore.describe import Missingness, describe
from smmissing.models.ate import ATE
from smmissing.models.equations import EstimatingEquations
from smmissing.models.gee import GEE
from smmissing.models.glm import GLM
from smmissing.models.heckman import Heckman
from smmissing.models.mmrm import MMRM
from smmissing.models.mvn import MVN
from smmissing.results.base import Results


@dataclass(frozen=True, eq=False)
class Subject:
    """The data behind a fit. `naive` fits the rows that `naive_label` names; `visits` has time and groups."""

    source: Source
    variables: Sequence[str]
    auxiliary: Sequence[str] = ()
    naive: Callable[[], Results] | None = None
    naive_label: str = "Complete cases"
    is_weighted: bool = False
    visits: Mapping[str, Any] = field(default_factory=dict)

    def describe(self) -> Missingness:
        """Describe the fit's own columns; no other is read."""
        source, variables = self.source, list(dict.fromkeys(self.variables))
        frame = source.frame[[source.label(name) for name in dict.fromkeys([*variables, *self.auxiliary])]]
        names = {
            role: given if isinstance(given, str) else f"({role})" for role, given in self.visits.items()
        }
        frame = frame.assign(
            **{names[role]: source.argument(v, role).array for role, v in self.visits.items()}
        )
        return describe(frame, [name for name in variables if name not in names.values()], **names)


def find_subject(result: Results) -> Subject | None:
    """Return None if the result keeps no data, as a pooled list of fits does not."""
    model, plain = result.model, result.method in ("cc", "reml")
    # The two columns should differ in their method alone.
    kind = (result.cov_type or "").removeprefix("cluster ")
    same = (
        {"cov_type": kind} if kind in ("HC1", "HC2", "HC3") or (kind, result.method) == ("HC0", "mi") else {}
    )
    if isinstance(model, (GLM, EstimatingEquations)):
        whole = model.problem() if isinstance(model, GLM) else model._system({})
        naive = None if plain else partial(model.fit, "cc", **same)
        return Subject(
            model.source, whole.variables, whole.auxiliary, naive, is_weighted=whole.weights is not None
        )
    if isinstance(model, (GEE, MMRM)):
        data, is_gee = model.data, isinstance(model, GEE)
        is_plain = plain or result.method == "ml"
        naive = (
            None if is_plain else partial(model.fit, "cc", **same) if is_gee else partial(model.fit, "reml")
        )
        visits = {"time": data.time, "groups": data.groups}
        variables = data.outcome_columns + data.covariates
        return Subject(data.source, variables, data.auxiliary, naive, "Available rows", visits=visits)
    if isinstance(model, ATE):
        problem, naive = model.problem, partial(_complete_effect, model, result)
        source, is_weighted = Source(problem.source.frame), problem.weights is not None
        return Subject(source, problem.variables, problem.auxiliary, naive, is_weighted=is_weighted)
    if isinstance(model, Heckman):
        variables = model.outcome.variables + model.design.variables + model.selection_design.variables
        return Subject(
            model.source, variables, (), partial(_selected, model), "Selected rows", model.is_weighted
        )
    if isinstance(model, MVN):
        complete = ~model.source.any_missing(model.columns)
        return Subject(
            model.source, model.columns, (), lambda: MVN(model.source.frame[complete], model.columns).fit()
        )
    return None


def _design(weights: np.ndarray | None, groups: np.ndarray | None, rows: np.ndarray) -> dict[str, Any]:
    return {
        name: array[rows]
        for name, array in {"weights": weights, "groups": groups}.items()
        if array is not None
    }


def _complete_effect(model: ATE, result: Results) -> Results:
    problem = model.problem
    frame = problem.source.frame.iloc[problem.source.rows[problem.complete]]
    design = _design(problem.weights, problem.groups, problem.complete)
    complete = ATE(model.outcome_formula, model.treatment_formula, frame, model.family, **design)
    return complete.fit(result.method, estimand=result.estimates.names[0])


def _selected(model: Heckman) -> Results:
    frame = model.source.frame.iloc[np.flatnonzero(model.used)[model.usable]]
    design = _design(model.weights if model.is_weighted else None, model.groups, model.usable)
    return GLM(model.formula, frame, **design).fit("cc")
