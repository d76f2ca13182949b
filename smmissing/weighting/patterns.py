"""Response models by pattern, for data that are not monotone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr

from smmissing.data.design import Design
from smmissing.errors import FormulaError, SizeLimitError
from smmissing.numerics.nonmonotone import dependence, pattern_step
from smmissing.numerics.regression import GLMFit
from smmissing.numerics.response import Step
from smmissing.weighting.stages import FEWEST_ROWS, Study, right_hand_side

MOST_PATTERNS = 20
MOST_VALUES = 100_000_000
_ROWS_PER_COEFFICIENT = 3
_SIGNIFICANCE = 0.001


@dataclass(frozen=True, eq=False)
class Patterns:
    """A fitted model by pattern. `always` is its part that every row shows; `ceiling` is `pattern_step`'s."""

    step: Step
    ceiling: np.ndarray
    always: Design
    names: list[str]
    text: str
    notes: list[str]


def find_dependence(study: Study, step: Step, fit: GLMFit) -> str | None:
    """Describe any clear evidence that being complete depends on a partly observed variable."""
    Z, complete = np.vstack([fit.Z.T, step.probability]).T, study.complete[step.rows]
    names = [v for v in study.incomplete if (~study.missing(v)[step.rows] & ~complete).sum() >= FEWEST_ROWS]
    design, strongest = study.design([(), *map(study.main_effect, names)]), {}
    for term in design.terms[1:]:
        statistics = dependence(Z, complete, design.block([term], step.rows, {}).T)
        strongest[min(term.variables)] = np.abs(statistics).max(initial=0.0)
    tests = len(design.names) - 1
    found = [name for name, z in strongest.items() if 2 * tests * ndtr(-z) < _SIGNIFICANCE]
    if not found:
        return None
    return (
        f"Being complete depends on the partly observed {', '.join(found)} (p < {_SIGNIFICANCE}), "
        "so each pattern needs its own response model."
    )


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
    names = [
        f"{label}: {name}" for label, design in zip(labels, designs, strict=True) for name in design.names
    ]
    if len(names) * len(study.source) > MOST_VALUES:
        raise SizeLimitError(
            f"Response models by pattern would have {len(names):,} coefficients on {len(study.source):,} "
            f"rows; the limit for their product is {MOST_VALUES:,}. Give a shorter response model, or use "
            "method='mi'."
        )
    pairs = [
        (design.matrix(rows), design.matrix(complete)) for design, rows in zip(designs, members, strict=True)
    ]
    weights = np.ones(len(study.source)) if study.weights is None else study.weights
    step, ceiling = pattern_step("Response model", pairs, members, complete, weights)
    terms = right_hand_side(design_for(complete))
    text = f"logit for each of {len(members)} patterns, on what it shows of {terms}"
    return Patterns(step, ceiling, design_for(np.arange(len(weights))), names, text, notes)


def _patterns(study: Study) -> list[np.ndarray]:
    """The positions of each incomplete pattern's rows, commonest first."""
    rows = np.flatnonzero(~study.complete)
    gaps = pd.DataFrame({name: study.missing(name)[rows] for name in study.incomplete})
    found = gaps.groupby(list(gaps.columns), sort=True).indices.values()
    return sorted((rows[positions] for positions in found), key=len, reverse=True)
