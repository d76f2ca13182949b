"""Response models for data that are not monotone: in stages if some order allows, or else by pattern."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import ndtri

from smmissing.data.design import Design
from smmissing.errors import FormulaError, SizeLimitError
from smmissing.numerics.nonmonotone import dependence, pattern_step
from smmissing.numerics.response import Step
from smmissing.numerics.shrinkage import NormalScores
from smmissing.weighting.flexible import FlexibleDesign
from smmissing.weighting.stages import FEWEST_ROWS, Study, right_hand_side

MOST_PATTERNS = 20
MOST_VALUES = 100_000_000
_ROWS_PER_COEFFICIENT = 3
# A needless stage costs little, while a needless model by pattern costs precision.
_FOR_A_STAGE, _FOR_PATTERNS = 0.2, 0.001


@dataclass(frozen=True, eq=False)
class Patterns:
    """A fitted model by pattern. `always` is its part that every row shows; `ceiling` is `pattern_step`'s."""

    step: Step
    ceiling: np.ndarray
    always: Design
    names: list[str]
    text: str
    notes: list[str]


def find_order(study: Study) -> tuple[list[tuple[str, ...]] | None, list[str]]:
    """Put first the variables whose observed values bear on whether others are missing, and say so.

    Return the batches of variables in that order, or None if two bear on each other. A model for each batch,
    given those before it, is a randomised monotone one (Robins and Gill 1997).
    """
    first: list[str] = []
    waiting = list(study.incomplete)
    while len(waiting) > 1:
        statistics = _dependences(study, first, waiting)
        tails = 4 * len(waiting) * (len(waiting) - 1)  # Bonferroni
        limit, strict = -ndtri(np.array([_FOR_A_STAGE, _FOR_PATTERNS]) / tails)
        bears, suffers = statistics.max(axis=1), statistics.max(axis=0)
        if bears.max() < limit:
            break
        k = int(np.where(bears < limit, -np.inf, bears - suffers).argmax())
        # Selection on being observed induces a weaker dependence in the other direction.
        if suffers[k] > max(strict, bears[k] / 2):
            other = waiting[statistics[:, k].argmax()]
            return None, [
                f"Missingness depends on the partly observed {waiting[k]} and {other}, in no one order, so "
                "each pattern has its own response model."
            ]
        first.append(waiting.pop(k))
    note = (
        f"Missingness may depend on the partly observed {', '.join(first)}, so the response model has stages."
    )
    return [*((name,) for name in first), tuple(waiting)], [note] * bool(first)


def _dependences(study: Study, first: list[str], waiting: list[str]) -> np.ndarray:
    """Return z statistics for each variable's values (rows) against each one's missingness (columns)."""
    rows = np.flatnonzero(~study.source.any_missing(first))
    gaps = np.array([study.missing(name)[rows] for name in waiting], dtype=float)
    Z = FlexibleDesign.learn(study, [*study.always, *first], rows, gaps).compact(rows)
    statistics = np.zeros((len(waiting), len(waiting)))
    for k, name in enumerate(waiting):
        values, design = study.source.variable(name).values[rows], study.design([(), study.main_effect(name)])
        if name in design.nominal:
            columns = design.matrix(rows).T[1:]
        else:
            columns = NormalScores.learn(values[gaps[k] == 0])(values) ** np.array([[1], [2]])
        is_testable = gaps @ (1 - gaps[k]) >= FEWEST_ROWS
        if is_testable.any() and len(columns):
            columns[:, gaps[k] == 1] = np.nan
            statistics[k, is_testable] = dependence(Z, gaps[is_testable], columns)
    return statistics


def fit_patterns(study: Study, rhs: str | None) -> Patterns:
    """Model each pattern on the terms that it shows, from `rhs` or by default. Rare patterns are pooled."""
    written = None if rhs is None else study.design(rhs)
    everything = dict.fromkeys([*study.always, *study.variables, *(written.variables if written else ())])
    if written and (gaps := [v for v in written.variables if (study.missing(v) & study.complete).any()]):
        raise FormulaError(
            f"The response model reads {gaps[0]!r}, which is missing in "
            f"{study.source.name_rows(study.missing(gaps[0]) & study.complete)} that are complete. Remove it."
        )

    def design_for(rows: np.ndarray) -> Design:
        seen = [name for name in everything if not study.missing(name)[rows].any()]
        if written is None:
            return study.default_design(seen)
        return study.design([(), *(term.factors for term in written.terms if term.variables <= set(seen))])

    members: list[np.ndarray] = []
    complete, designs, rare = np.flatnonzero(study.complete), [], []
    for rows in _patterns(study):
        design = design_for(rows) if len(members) < MOST_PATTERNS and len(rows) >= FEWEST_ROWS else None
        if design is not None and len(rows) >= _ROWS_PER_COEFFICIENT * len(design.names):
            members.append(rows)
            designs.append(design)
        else:
            rare.append(rows)
    labels = [
        f"without {', '.join(v for v in study.incomplete if study.missing(v)[rows[0]])}" for rows in members
    ]
    notes = []
    if rare:
        pooled = np.concatenate(rare)
        members.append(pooled)
        designs.append(design_for(pooled) if len(pooled) >= FEWEST_ROWS else study.design([()]))
        labels.append("rare patterns")
        notes.append(
            f"{len(rare)} rare patterns with {len(pooled)} rows in all were pooled, and share the "
            f"response model {right_hand_side(designs[-1])}."
        )
    flexible = []
    for rows, design in zip(members, designs, strict=True) if written is None else ():
        both = np.r_[rows, complete]
        flexible.append(FlexibleDesign.learn(study, design.variables, both, 1.0 * study.complete[None, both]))
    models: list[Design | FlexibleDesign] = [*(flexible or designs)]
    names = [f"{label}: {name}" for label, model in zip(labels, models, strict=True) for name in model.names]
    if len(names) * len(study.source) > MOST_VALUES:
        raise SizeLimitError(
            f"Response models by pattern would have {len(names):,} coefficients on {len(study.source):,} "
            f"rows; the limit for their product is {MOST_VALUES:,}. Give a shorter response model, or use "
            "method='mi'."
        )
    pairs = [(m.matrix(rows), m.matrix(complete)) for m, rows in zip(models, members, strict=True)]
    weights = np.ones(len(study.source)) if study.weights is None else study.weights
    ridges = [model.ridge for model in flexible] or None
    step, ceiling = pattern_step("Response model", pairs, members, complete, weights, ridges)
    if flexible:
        step = replace(step, transform=block_diag(*(model.transform for model in flexible)) @ step.transform)
    terms = right_hand_side(design_for(complete)) + ", with curves and products, shrunk" * bool(flexible)
    text = f"logit for each of {len(members)} patterns, on what it shows of {terms}"
    return Patterns(step, ceiling, design_for(np.arange(len(weights))), names, text, notes)


def _patterns(study: Study) -> list[np.ndarray]:
    """The positions of each incomplete pattern's rows, commonest first."""
    rows = np.flatnonzero(~study.complete)
    gaps = pd.DataFrame({name: study.missing(name)[rows] for name in study.incomplete})
    found = gaps.groupby(list(gaps.columns), sort=True).indices.values()
    return sorted((rows[positions] for positions in found), key=len, reverse=True)
