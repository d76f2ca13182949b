"""The order in which a weighted analysis loses its rows, and what is known at each stage."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.regression import Regression
from smmissing.data.design import Design, TermCode
from smmissing.data.expression import Expression
from smmissing.data.filters import after_filters
from smmissing.data.source import Source
from smmissing.data.terms import default_term
from smmissing.errors import DataError, FormulaError

#: Fewer rows than this on either side say nothing about how a variable bears on missingness.
FEWEST_ROWS = 10


@dataclass(frozen=True, eq=False)
class Study:
    """What response and working models are built from, whatever the analysis is.

    Attributes
    ----------
    variables : tuple of str
        The columns that a complete row has.
    terms : tuple of tuple
        The analysis's own terms, its outcome among them, which default nuisance models reuse.
    expressions : tuple of Expression
        The compiled factors of those terms.
    """

    source: Source
    variables: tuple[str, ...]
    auxiliary: tuple[str, ...] = ()
    terms: tuple[TermCode, ...] = ()
    expressions: tuple[Expression, ...] = ()
    weights: np.ndarray | None = None
    _compiled: dict[str, Expression] = field(default_factory=dict, init=False)
    _orders: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, analysis: Analysis) -> Study:
        source, auxiliary = after_filters(analysis.source, analysis.variables), analysis.auxiliary
        if isinstance(analysis, Regression) and analysis.offset is not None and np.ptp(analysis.offset) > 0:
            source, name = source.with_variable("offset", analysis.offset)
            auxiliary += (name,)
        return cls(
            source,
            analysis.variables,
            auxiliary,
            analysis.own_terms,
            analysis.expressions,
            analysis.sampling.weights,
        )

    def missing(self, name: str) -> np.ndarray:
        return self.source.variable(name).missing

    @cached_property
    def always(self) -> tuple[str, ...]:
        """The variables and auxiliaries that every row has."""
        return tuple(name for name in self.variables + self.auxiliary if not self.missing(name).any())

    @cached_property
    def incomplete(self) -> tuple[str, ...]:
        """The variables with missing values, best observed first."""
        return self.by_gaps(name for name in self.variables if name not in self.always)

    @cached_property
    def complete(self) -> np.ndarray:
        return ~self.source.any_missing(self.incomplete)

    @cached_property
    def is_monotone(self) -> bool:
        return not any((self.missing(a) & ~self.missing(b)).any() for a, b in pairwise(self.incomplete))

    def order(self, name: str) -> np.ndarray:
        """Return the positions that sort a variable."""
        if name not in self._orders:
            self._orders[name] = np.argsort(np.nan_to_num(self.source.variable(name).values))
        return self._orders[name]

    def by_gaps(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=lambda name: np.count_nonzero(self.missing(name))))

    def design(self, terms: str | Sequence[TermCode]) -> Design:
        """Compile a nuisance model's right-hand side, each factor once."""
        design = Design(terms, self.source, [*self.expressions, *self._compiled.values()])
        self._compiled.update(design.expressions)
        return design

    def main_effect(self, name: str) -> TermCode:
        return (default_term(name, self.source, self.expressions),)

    def default_design(self, seen: Collection[str]) -> Design:
        """An intercept, the analysis's terms that read only `seen`, and each other variable of `seen`."""
        reads = {expression.name: expression.variables for expression in self.expressions}
        terms = [term for term in self.terms if all(v in seen for code in term for v in reads[code])]
        covered = {name for term in terms for code in term for name in reads[code]}
        return self.design([(), *terms, *(self.main_effect(name) for name in seen if name not in covered)])


@dataclass(frozen=True, eq=False)
class Stage:
    """Rows `at_risk` go on if they have `variables`; `remaining` marks all rows still in afterwards.

    `rhs` is the user's response model for this stage, if any.
    """

    variables: tuple[str, ...]
    at_risk: np.ndarray
    remaining: np.ndarray
    rhs: str | None = None

    @property
    def leavers(self) -> np.ndarray:
        return self.at_risk & ~self.remaining


def single_stage(study: Study, rhs: str | None = None) -> list[Stage]:
    """One stage from all rows to the complete rows."""
    everyone = np.ones(len(study.source), dtype=bool)
    return [Stage(study.incomplete, everyone, study.complete, rhs)] if study.incomplete else []


def default_stages(study: Study, batches: Sequence[tuple[str, ...]]) -> list[Stage]:
    """A stage for each of the `batches` of variables, and before them for incomplete auxiliaries.

    An auxiliary gets a stage so that later models can use it. A complete row that lacks it stays in, and is
    not at risk afterwards.
    """
    waiting = list(study.by_gaps(name for name in study.auxiliary if name not in study.always))
    stages: list[Stage] = []
    at_risk = remaining = np.ones(len(study.source), dtype=bool)
    for batch in batches:
        goes_on = ~study.source.any_missing(batch)
        for name in waiting.copy():
            has = ~study.missing(name)
            if (batch is batches[-1] or has[goes_on].all()) and _can_inform(has[at_risk], goes_on[at_risk]):
                remaining = remaining & (has | goes_on)
                stages.append(Stage((name,), at_risk, remaining))
                at_risk = at_risk & has
                waiting.remove(name)
        remaining = remaining & goes_on
        stages.append(Stage(batch, at_risk, remaining))
        at_risk = at_risk & goes_on
    return stages


def _can_inform(has: np.ndarray, goes_on: np.ndarray) -> bool:
    """Whether an auxiliary is seen in enough rows of both kinds, and does not itself mark the leavers."""
    enough = min((has & goes_on).sum(), (has & ~goes_on).sum()) >= FEWEST_ROWS
    return bool(enough and goes_on[has].mean() >= goes_on.mean() / 2)


def missing_together(study: Study, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Group neighbours that are missing in the same rows."""
    batches: list[tuple[str, ...]] = []
    for name in names:
        if batches and np.array_equal(study.missing(name), study.missing(batches[-1][0])):
            batches[-1] += (name,)
        else:
            batches.append((name,))
    return batches


def written_stages(study: Study, response: Mapping[str, str]) -> list[Stage]:
    """The stages of a sequential model ``{variable: right-hand side}``."""
    source = study.source
    written = {source.variable(name).name: rhs for name, rhs in response.items()}
    listed = [name for name in written if study.missing(name).any()]
    names = study.by_gaps(dict.fromkeys([*listed, *study.incomplete]))
    for first, second in pairwise(names):
        if (out_of_turn := study.missing(first) & ~study.missing(second)).any():
            raise DataError(
                f"A sequential response model needs monotone data, but {second!r} is observed without "
                f"{first!r} in {source.name_rows(out_of_turn)}. Use by_pattern=True, one right-hand side for "
                "being complete, or method='mi'."
            )
    stages = []
    at_risk = np.ones(len(source), dtype=bool)
    for batch in missing_together(study, names) if study.incomplete else []:
        if not (at_risk & ~study.complete).any():
            raise FormulaError(
                f"response has a model for {batch[0]!r}, which is missing in rows that are otherwise "
                "complete and which no later step can use. Remove it."
            )
        remaining = ~study.missing(batch[0])
        rhs = next((written[name] for name in batch if name in written), None)
        stages.append(Stage(batch, at_risk, remaining | study.complete, rhs))
        at_risk = remaining
    return stages


def right_hand_side(design: Design) -> str:
    """A design as the text of a formula."""
    terms = [term.name for term in design.terms if term.factors]
    return " + ".join(terms if design.has_intercept else ["0", *terms]) or "1"
