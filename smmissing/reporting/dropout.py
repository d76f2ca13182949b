"""Who left a study with repeated visits, by arm and visit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.visits.events import last_observed
from smmissing.data.visits.panel import MOST_VISITS
from smmissing.errors import DataError
from smmissing.margins.visits import each_level
from smmissing.models.longitudinal import LongitudinalModel
from smmissing.results.base import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ARMS = 8


@dataclass(frozen=True, eq=False)
class DropoutByArm:
    """The observed `outcomes`, with shape (subjects, visits), and the subjects of each level of `by`."""

    outcome: str
    outcomes: np.ndarray
    visits: pd.Index
    by: str | None
    arms: dict[str, np.ndarray]

    @classmethod
    def of(cls, result: Results, by: str | None) -> DropoutByArm | None:
        """Return None unless the fit is of repeated outcomes whose visits have an order."""
        whole = result.model.whole if isinstance(result.model, LongitudinalModel) else None
        if whole is None or not whole.visits.ordered or len(whole.visits.labels) > MOST_VISITS:
            if by is not None:
                raise TypeError(f"by= is for gee and mmrm, with up to {MOST_VISITS} visits in a known order.")
            return None
        panel, analysis = whole.on_grid([by] if by else [])
        by, arms = by or _find_arm(result, analysis), {"all": np.ones(panel.n_subjects, dtype=bool)}
        if by is not None:
            if not _is_arm(analysis, by):
                raise DataError(
                    f"by={by!r} must have one value for each subject, and up to {_MOST_ARMS} levels."
                )
            own, (levels, codes) = panel.cells(by)[:, 0], each_level(panel.source.variable(by))
            arms = {str(level): own == code for level, code in zip(levels, codes, strict=True)}
            arms |= {"(missing)": np.isnan(own)} if np.isnan(own).any() else {}
        return cls(
            analysis.outcome.name, analysis.outcomes, pd.Index(panel.labels, name=panel.visits.name), by, arms
        )

    @property
    def table(self) -> pd.DataFrame:
        """At each visit, count those observed, those who came back later, and those never seen again."""
        tables, visits = {}, np.arange(len(self.visits))
        for label, members in self.arms.items():
            observed = (~np.isnan(self.outcomes[members])).sum(axis=0)
            gone = (last_observed(self.outcomes[members])[:, None] < visits).sum(axis=0)
            columns = {
                "subjects": members.sum(),
                "observed": observed,
                "missed, seen later": members.sum() - observed - gone,
                "newly lost": np.diff(gone, prepend=0),
                "lost so far": gone,
                "lost so far (%)": 100 * gone / members.sum(),
            }
            tables[label] = pd.DataFrame(columns, index=self.visits)
        return tables["all"] if self.by is None else pd.concat(tables, names=[self.by])

    @property
    def sentence(self) -> str:
        counts = []
        for label, members in self.arms.items():
            lost = np.isnan(self.outcomes[members, -1])
            where = f" with {self.by} = {label}" * (self.by is not None)
            counts.append(f"{lost.sum():,} of {len(lost):,} subjects ({lost.mean():.1%}){where}")
        last = f"{self.visits.name} = {self.visits[-1]}"
        return f"The last visit ({last}) was missed by {', and by '.join(counts)}."

    def plot(self) -> Figure:
        from smmissing.plots.dropout import plot_dropout_patterns

        arms = {
            f"{self.by} = {label}" if self.by else "": self.outcomes[rows]
            for label, rows in self.arms.items()
        }
        last = {title: last_observed(outcomes) for title, outcomes in arms.items()}
        return plot_dropout_patterns(arms, last, self.visits, self.outcome)


def reference_of(result: Results) -> dict[str, object]:
    """Return the fit's option ``reference``: the arm's column, with its reference level."""
    return dict((result.request and result.request.options.get("reference")) or {})


def _is_arm(analysis: Longitudinal, name: str) -> bool:
    course, values = analysis.grid.courses.get(name), analysis.source.variable(name).values
    return (
        course is not None and course.is_constant and len(np.unique(values[~np.isnan(values)])) <= _MOST_ARMS
    )


def _find_arm(result: Results, analysis: Longitudinal) -> str | None:
    """Return the arm that the fit names, or else the one baseline factor whose effect varies by visit."""
    named = [*reference_of(result), getattr(analysis, "cov_by", None)]
    factors = [name for name in analysis.covariates if _is_arm(analysis, name)]
    crossed = analysis.design.terms_of([analysis.grid.time])
    varying = [name for name in factors if any(name in term.variables for term in crossed)]
    found = [name for name in named if name and _is_arm(analysis, name)][:1] or varying or factors
    return found[0] if len(found) == 1 else None
