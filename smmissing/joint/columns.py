"""A design as the sampler computes with it: centred, scaled, one row of the array per column."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smmissing.data.design import ALL_ROWS, Design, Rows, Term, TermCode
from smmissing.data.expression import Values


class Part(NamedTuple):
    """The columns that change with some variables, and all the variables that they read."""

    terms: list[Term]
    positions: np.ndarray
    variables: frozenset[str]


class Columns:
    """Standardised columns of a design. An intercept comes first.

    Parameters
    ----------
    design : Design
    filled : mapping
        A value on every row for each incomplete variable, from which centres and scales are learned.
    order : sequence of tuple, optional
        The order of terms, if not patsy's. Factors can then share leading columns.
    """

    def __init__(self, design: Design, filled: Values, order: Sequence[TermCode] | None = None) -> None:
        self.design, self.terms = design, list(design.terms)
        if order is not None:
            rank = {frozenset(code): position for position, code in enumerate(order)}
            self.terms.sort(key=lambda term: (bool(term.factors), rank[frozenset(term.factors)]))
        self.names = [name for term in self.terms for name in design.names[term.columns]]
        #: For each column, the position of its term in `terms`.
        self.term_of = np.repeat(
            np.arange(len(self.terms)), [len(design.names[t.columns]) for t in self.terms]
        )
        self.has_intercept = design.has_intercept
        self._parts: dict[tuple[str, ...], Part] = {}
        self._learn_scales(design.block(self.terms, ALL_ROWS, filled))

    def _learn_scales(self, raw: np.ndarray) -> None:
        self.centre, self.scale = np.zeros(len(raw)), np.ones(len(raw))
        for k in range(self.has_intercept, len(raw)):
            column = raw[k][np.isfinite(raw[k])]
            low, high = column.min(), column.max()
            self.centre[k] = column.mean() if self.has_intercept else 0
            # Scaling an indicator by its range keeps a rare level's prior on the scale of the others'.
            is_indicator = low < high and ((column == low) | (column == high)).all()
            spread = high - low if is_indicator else np.sqrt(np.mean(np.square(column - self.centre[k])))
            self.scale[k] = spread if low < high else abs(high) or 1.0

    def __len__(self) -> int:
        return len(self.names)

    def build(self, rows: Rows, values: Values, n_terms: int | None = None) -> np.ndarray:
        """Return the columns of the first terms, with `values` in place of variables, as (columns, rows)."""
        columns = self.design.block(self.terms[:n_terms], rows, values)
        columns -= self.centre[: len(columns), None]
        columns /= self.scale[: len(columns), None]
        return columns

    def part(self, *names: str) -> Part:
        """Return what must be rebuilt when the variables `names` change."""
        if names not in self._parts:
            touched = [k for k, term in enumerate(self.terms) if not term.variables.isdisjoint(names)]
            terms = [self.terms[k] for k in touched]
            variables = frozenset(variable for term in terms for variable in term.variables)
            self._parts[names] = Part(terms, np.flatnonzero(np.isin(self.term_of, touched)), variables)
        return self._parts[names]

    def build_part(self, part: Part, rows: Rows, values: Values) -> np.ndarray:
        block = self.design.block(part.terms, rows, values)
        return (block - self.centre[part.positions, None]) / self.scale[part.positions, None]

    def to_original(self, width: int | None = None) -> np.ndarray:
        """Return the matrix that turns coefficients of these columns into those of the design's own."""
        transform = np.diag(1 / self.scale[:width])
        if self.has_intercept:
            transform[0] -= self.centre[:width] / self.scale[:width]
        return transform

    def take(self, rows: np.ndarray) -> Columns:
        taken = copy.copy(self)
        taken.design = self.design.take(rows)
        return taken


class Placed(NamedTuple):
    """Some of a design's columns: their positions there and in `SharedTerms`, and their standardisation."""

    positions: np.ndarray
    shared: np.ndarray
    centre: np.ndarray
    scale: np.ndarray


class SharedTerms:
    """The distinct terms that read the variable `name` in any of `layouts`, each to be built only once.

    Their columns are not standardised, since the layouts may differ in that. `matrices` hold each layout's
    standardised columns, by its ``id``.
    """

    def __init__(self, layouts: Sequence[Columns], name: str) -> None:
        self._terms: list[tuple[Design, Term, slice]] = []
        self._homes: list[tuple[int, int, float, float]] = []
        self._placed: dict[int, Placed] = {}
        known: dict[tuple[str, ...], range] = {}
        for layout in dict.fromkeys(layouts):
            part, shared = layout.part(name), list[int]()
            for term in part.terms:
                names = tuple(layout.design.names[term.columns])
                if names not in known:
                    own = known[names] = range(len(self), len(self) + len(names))
                    self._terms.append((layout.design, term, slice(own.start, own.stop)))
                    positions = part.positions[len(shared) :][: len(names)].tolist()
                    self._homes += [(id(layout), k, layout.centre[k], layout.scale[k]) for k in positions]
                shared += known[names]
            at = part.positions
            self._placed[id(layout)] = Placed(at, np.array(shared), layout.centre[at], layout.scale[at])
        self.variables = frozenset(variable for _, term, _ in self._terms for variable in term.variables)

    def __len__(self) -> int:
        return len(self._homes)

    def within(self, layout: Columns, width: int) -> Placed:
        """Return those among a layout's first `width` columns."""
        placed = self._placed[id(layout)]
        count = placed.positions.searchsorted(width)
        return Placed(*(each[:count] for each in placed))

    def build(self, rows: np.ndarray, values: Values, out: np.ndarray) -> None:
        """Put the columns at `values` in the first rows of `out`."""
        for design, term, span in self._terms:
            if len(term.factors) == 1 and design.expressions[term.factors[0]].levels is None:
                out[span] = design.factor(design.expressions[term.factors[0]], rows, values)
            else:
                out[span] = design.block([term], rows, values)

    def read(self, matrices: Mapping[int, np.ndarray], rows: np.ndarray) -> np.ndarray:
        columns = [matrices[key][k][rows] * scale + centre for key, k, centre, scale in self._homes]
        return np.array(columns).reshape(len(self), len(rows))

    def write(self, matrices: Mapping[int, np.ndarray], rows: np.ndarray, columns: np.ndarray) -> None:
        for key, placed in self._placed.items():
            for position, shared, centre, scale in zip(*placed, strict=True):
                matrices[key][position][rows] = (columns[shared] - centre) / scale
