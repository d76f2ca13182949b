"""The predictors of the outcome regressions that make a GEE doubly robust."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.design import Design, TermCode
from smmissing.data.terms import default_term
from smmissing.data.visits.panel import Panel
from smmissing.data.visits.previous import design_at, read_terms, readable
from smmissing.errors import FormulaError, IdentificationError
from smmissing.numerics.families import Family, resolve_family
from smmissing.numerics.scaling import whiten
from smmissing.weighting.dropout import Dropout, at_one_visit
from smmissing.weighting.stages import right_hand_side

_SUBJECTS_PER_COEFFICIENT = 5


@dataclass(frozen=True, eq=False)
class Histories:
    """For each visit, what was known just before it. None for leading visits that no one missed."""

    columns: list[np.ndarray | None]
    family: Family
    text: str
    notes: list[str]


def read_working(working: str | Mapping[str, str] | None, outcome: tuple[str, ...]) -> list[TermCode] | None:
    """Return the terms of the option ``working``: a right-hand side, or ``{outcome: right-hand side}``."""
    if isinstance(working, Mapping):
        if len(working) != 1 or next(iter(working)) not in outcome:
            raise FormulaError(f"working must describe the outcome alone, as in {{{outcome[0]!r}: '...'}}.")
        (working,) = working.values()
    return None if working is None else read_terms(working, "working")


def find_histories(
    panel: Panel, analysis: Regression, dropout: Dropout, terms: list[TermCode] | None
) -> Histories:
    """Return the user's `terms` at each visit, or else the formula's terms and the earlier outcomes."""
    name = analysis.family.name
    family = resolve_family(name if name in ("gaussian", "binomial") else "poisson")
    columns: list[np.ndarray | None] = [None] * panel.n_visits
    default, notes = _Default(panel, analysis, family), []
    text = "the formula's terms, the auxiliaries and the earlier outcomes"
    for visit in np.flatnonzero(~dropout.seen.all(axis=0)).tolist():
        at_risk, count = dropout.at_risk[:, visit], int(dropout.seen[:, visit].sum())
        if terms is None:
            known, lags = default.at(visit, at_risk, count)
            if lags < visit:
                notes.append(f"{panel.labels[visit]} ({lags})")
        else:
            cells = at_risk[:, None] & (np.arange(panel.n_visits) == visit)
            design = design_at(panel, at_one_visit(panel, terms, visit), cells, "working")[0]
            known, text = design.matrix(), readable(right_hand_side(design))
        if count <= _independent(known).shape[1]:
            raise IdentificationError(
                f"Only {count} subjects have the outcome at {panel.name_visit(visit)}, too few for its "
                "working model. Give fewer terms in working=, drop or merge the visit, or use method='ipw'."
            )
        columns[visit] = history = np.zeros((panel.n_subjects, known.shape[1]))
        history[at_risk] = known
    if notes:
        notes = [f"For want of subjects, the working models use fewer earlier visits at {', '.join(notes)}."]
    return Histories(columns, family, f"{family.link.name} link, by visit, given {text}", notes)


def _independent(columns: np.ndarray) -> np.ndarray:
    return np.delete(columns, whiten(columns, drop_aliased=True).aliased, axis=1)


class _Default:
    """The default predictors. For normal outcomes they contain the analysis model."""

    def __init__(self, panel: Panel, analysis: Regression, family: Family) -> None:
        shape, expressions = (*panel.rows.shape, -1), analysis.design.expressions.values()
        y = analysis.outcome.observed
        if family.link.name == "log":
            y = np.log(y + np.nanmean(y) / 5)
        design = analysis.design.matrix()
        design = design if analysis.offset is None else np.column_stack([design, analysis.offset])
        self._design, self._outcome = design.reshape(shape), y.reshape(shape)
        codes = [default_term(name, panel.source, expressions) for name in analysis.auxiliary]
        self._auxiliaries = [
            Design([(), (code,)], panel.source).matrix()[:, 1:].reshape(shape) for code in codes
        ]
        self._fixed = np.ones((panel.n_subjects, 1))
        for visit in range(panel.n_visits):
            self._fixed = _independent(np.column_stack([self._fixed, self._design[:, visit]]))

    def at(self, visit: int, at_risk: np.ndarray, count: int) -> tuple[np.ndarray, int]:
        """Return the predictors of the subjects at risk, and the lags that `count` subjects allow."""
        room, rows = count / _SUBJECTS_PER_COEFFICIENT, np.flatnonzero(at_risk)
        parts = [self._fixed[rows]]
        if self._fixed.shape[1] > room:
            parts = [parts[0][:, :1], self._design[rows, visit]]
        recent = [values[rows, at] for values in self._auxiliaries for at in (max(visit - 1, 0), visit)]
        known = _independent(
            np.column_stack([*parts, *(part for part in recent if not np.isnan(part).any())])
        )
        lags = min(visit, max(int(room) - known.shape[1], 1))
        return np.column_stack([known, self._outcome[rows, visit - lags : visit, 0]]), lags
