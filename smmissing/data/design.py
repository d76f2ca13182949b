"""The right-hand side of a formula, compiled once and evaluated on any rows and values."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from keyword import iskeyword
from math import prod
from typing import Any, cast

import numpy as np
import patsy
import patsy.builtins

from smmissing.data.expression import Expression, Values
from smmissing.data.recipes import Recipe
from smmissing.data.ruled import FittedRules
from smmissing.data.source import Source
from smmissing.errors import FormulaError, SizeLimitError
from smmissing.numerics.sparse import SparseProduct, side_by_side

MOST_COLUMNS = 2000
MOST_CELLS = 400_000_000
# A table is sparse if it has this many columns for each entry of a level.
_COLUMNS_PER_ENTRY = 24
# Rows times squared sparse columns. Below this, dense products are the quicker.
_LEAST_SPARSE_WORK = 3e7
Rows = np.ndarray | slice
ALL_ROWS = slice(None)
#: A term as the code of its factors; the intercept is ``()``.
TermCode = tuple[str, ...]
#: Factors to be multiplied, with their contrast tables of shape (columns, levels + 1).
Product = tuple[tuple[str, np.ndarray | None], ...]


@dataclass(frozen=True, eq=False)
class Term:
    """Some adjacent columns of a design: sums of products of coded factors."""

    name: str
    factors: TermCode
    variables: frozenset[str]
    columns: slice
    products: tuple[Product, ...]

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @cached_property
    def entries(self) -> list[list[tuple[np.ndarray, np.ndarray] | None]] | None:
        """Each table's `_nonzero_entries`, if the term is mostly zeros."""
        found = [
            [None if table is None else _nonzero_entries(table) for _, table in product]
            for product in self.products
        ]
        shares = [
            prod(
                len(own[0]) / len(table)
                for own, (_, table) in zip(entries, product, strict=True)
                if own and table is not None
            )
            for entries, product in zip(found, self.products, strict=True)
        ]
        return found if min(shares) * _COLUMNS_PER_ENTRY <= 1 else None


def parse_formula(formula: str) -> tuple[list[TermCode], list[TermCode]]:
    """Split a formula into the terms on its left and on its right."""
    if not isinstance(formula, str):
        raise FormulaError(f"A formula must be a string such as 'y ~ x + z', not {type(formula).__name__}.")
    left, right = _parse(formula)
    return list(left), list(right)


@lru_cache(maxsize=256)
def _parse(formula: str) -> tuple[list[TermCode], list[TermCode]]:
    try:
        description = patsy.ModelDesc.from_formula(formula)
    except Exception as error:  # patsy lets tokenizer errors through
        raise FormulaError(
            f"The formula {formula!r} cannot be read: {error}\nWrite a name with spaces or symbols as "
            "Q('a b')."
        ) from error
    left, right = (
        [tuple(factor.code for factor in term.factors) for term in side]
        for side in (description.lhs_termlist, description.rhs_termlist)
    )
    return left, right


def quote(name: str) -> str:
    """Return formula code for the column `name`."""
    return name if name.isidentifier() and not iskeyword(name) else f"Q({name!r})"


@dataclass(frozen=True)
class _Described:
    """Shows patsy a factor's type and levels without any data, so that patsy chooses the coding."""

    code: str
    width: int
    #: The levels as they are printed, which tells 1 from True.
    spelling: str
    #: A user's contrast may have been changed since it was last seen, so it matches no other.
    identity: object
    levels: tuple[Any, ...] | None = field(compare=False)
    contrast: Any = field(compare=False)
    origin = None

    @classmethod
    def of(cls, own: Expression) -> _Described:
        width = len(own.observed) if own.levels is None else 0
        return cls(
            own.name,
            width,
            repr(own.levels),
            None if own.contrast is None else object(),
            own.levels,
            own.contrast,
        )

    def name(self) -> str:
        return self.code

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        if self.levels is None:
            return np.zeros((1, self.width))
        return patsy.builtins.C([], self.contrast, self.levels)


@lru_cache(maxsize=32)
def _coded(terms: tuple[tuple[_Described, ...], ...]) -> tuple[list[str], list[Term]]:
    """Return patsy's names for the columns, and the terms without their variables."""
    termlist = list(dict.fromkeys(patsy.Term(term) for term in terms))
    (info,) = patsy.design_matrix_builders([termlist], lambda: iter([{}]), patsy.EvalEnvironment([]))
    coded = []
    for term, subterms in info.term_codings.items():
        products = tuple(
            tuple((f.name(), _contrast_table(subterm.contrast_matrices.get(f))) for f in subterm.factors)
            for subterm in subterms
        )
        codes = tuple(factor.name() for factor in term.factors)
        coded.append(Term(term.name(), codes, frozenset(), info.term_slices[term], products))
    return info.column_names, coded


class Design:
    """A design matrix that can be rebuilt, in part, for other values of its variables.

    Parameters
    ----------
    terms : str or sequence of tuple
        A right-hand side, or its terms as tuples of factor code.
    source : Source
    known : iterable of Expression
        Factors already compiled on the same rows, to be reused.

    Attributes
    ----------
    names : list of str
        Column names, as patsy gives them.
    terms : list of Term
    expressions : dict of Expression
    variables : tuple of str
        The raw columns that the design reads.
    raw : dict
        Their values, and those of the columns that are derived from them.
    """

    def __init__(
        self, terms: str | Sequence[TermCode], source: Source, known: Iterable[Expression] = ()
    ) -> None:
        if isinstance(terms, str):
            left, right = parse_formula(terms)
            if left:
                raise FormulaError(f"Give only a right-hand side, without '~', in place of {terms!r}.")
            terms = right
        if not terms:
            raise FormulaError("The formula has no terms. Write '1' for an intercept alone.")
        compiled = {expression.name: expression for expression in known}
        codes = dict.fromkeys(code for term in terms for code in term)
        self.expressions = {code: compiled.get(code) or Expression(code, source) for code in codes}
        self.variables = tuple(dict.fromkeys(v for e in self.expressions.values() for v in e.variables))
        self.nobs = len(source)
        self._require_within_limits(terms)
        read = (name for e in self.expressions.values() for name in (*e.variables, *e.columns))
        self.raw = {name: source.variable(name).provisional for name in read}
        self._recipes: Mapping[str, Recipe] = {}
        self._rules = FittedRules.of(source)
        self._code_terms(terms)

    def _require_within_limits(self, terms: Sequence[TermCode]) -> None:
        widths = {
            code: len(e.observed) if e.levels is None else max(len(e.levels) - 1, 1)
            for code, e in self.expressions.items()
        }
        sizes = {term: prod(widths[code] for code in term) for term in terms}
        columns = sum(sizes.values())
        if columns > MOST_COLUMNS or columns * self.nobs > MOST_CELLS:
            raise SizeLimitError(
                f"The design would have {columns:,} columns and {self.nobs:,} rows, most of them from "
                f"{':'.join(max(sizes, key=sizes.__getitem__))!r}; the limits are {MOST_COLUMNS:,} columns "
                f"and {MOST_CELLS:,} cells. Merge levels. If it identifies units, absorb it as a fixed "
                "effect: 'y ~ x | firm'."
            )

    def _code_terms(self, terms: Sequence[TermCode]) -> None:
        described = {code: _Described.of(expression) for code, expression in self.expressions.items()}
        try:
            names, coded = _coded(tuple(tuple(described[code] for code in term) for term in terms))
        except (patsy.PatsyError, ValueError, TypeError) as error:
            raise FormulaError(f"The terms {list(self.expressions)} cannot be coded: {error}") from error
        self.names = list(names)
        self.terms = [
            replace(
                term,
                variables=frozenset(v for code in term.factors for v in self.expressions[code].variables),
            )
            for term in coded
        ]

    @property
    def term_slices(self) -> dict[str, slice]:
        return {term.name: term.columns for term in self.terms}

    @property
    def has_intercept(self) -> bool:
        return any(not term.factors for term in self.terms)

    @cached_property
    def nominal(self) -> frozenset[str]:
        """The raw columns that are used as categories, numbers under ``C()`` included."""
        return frozenset(
            e.variables[0] for e in self.expressions.values() if e.is_raw and e.levels is not None
        )

    def terms_of(self, names: Collection[str]) -> list[Term]:
        """Return the terms that read any of the raw columns `names`."""
        return [term for term in self.terms if not term.variables.isdisjoint(names)]

    def matrix(self, rows: Rows = ALL_ROWS, values: Values | None = None) -> np.ndarray:
        """Return the design on `rows`, NaN where a column's variable is missing or outside its domain.

        `values` replaces variables, one value for each of `rows` and none of them NaN. The result has
        shape (rows, columns) and is column-major.
        """
        return self.block(self.terms, rows, values or {}).T

    def block(self, terms: Sequence[Term], rows: Rows, values: Values) -> np.ndarray:
        """Return only the columns of `terms`, as for `matrix` but with shape (columns, rows)."""
        return multiply_out(terms, *self._factors(terms, rows, values))

    @property
    def is_sparse(self) -> bool:
        """Whether indicator columns are so many that it pays to skip their zeros."""
        if self.nobs * len(self.names) ** 2 < _LEAST_SPARSE_WORK:
            return False
        width = sum(term.width for term in self.terms if term.entries)
        return self.nobs * width**2 >= _LEAST_SPARSE_WORK and 2 * width > len(self.names)

    def compact(self, rows: Rows = ALL_ROWS, values: Values | None = None) -> np.ndarray:
        """Return `matrix`, or if the design `is_sparse` a `SparseProduct` that stands in for it."""
        if not self.is_sparse:
            return self.matrix(rows, values)
        return cast("np.ndarray", self.sparse_block(self.terms, rows, values or {}))

    def sparse_block(self, terms: Sequence[Term], rows: Rows, values: Values) -> SparseProduct:
        """Return only the columns of `terms`, with shape (rows, columns)."""
        factors, size = self._factors(terms, rows, values)
        return side_by_side([part for term in terms for part in _sparse_products(term, factors, size)])

    def _factors(self, terms: Sequence[Term], rows: Rows, values: Values) -> tuple[Values, int]:
        factors: dict[str, np.ndarray] = {}
        for term in terms:
            for code in term.factors:
                if code not in factors:
                    factors[code] = self.factor(self.expressions[code], rows, values)
        size = len(range(self.nobs)[rows]) if isinstance(rows, slice) else len(rows)
        if not isinstance(rows, slice) and rows.dtype == bool:
            size = int(rows.sum())
        return factors, size

    def factor(self, expression: Expression, rows: Rows, values: Values) -> np.ndarray:
        """Return one factor on `rows`, with `values` as for `matrix`."""
        if not any(name in values for name in expression.variables):
            return take_rows(expression.observed, rows)
        inputs = {
            name: values[name] if name in values else self.raw[name][rows] for name in expression.variables
        }
        return expression.evaluate(inputs)

    def on(self, source: Source) -> np.ndarray:
        """Return the design for new data, with the state and levels of the fitted data."""
        source = self._rules.apply(source)
        factors = {code: expression.evaluate_source(source) for code, expression in self.expressions.items()}
        return multiply_out(self.terms, factors, len(source)).T

    def as_written(self) -> Design:
        """Return the design as a function of the columns that its formula names, derived ones included.

        Margins change those columns. `inputs` gives them from the raw columns that are imputed.
        """
        written = copy.copy(self)
        written.expressions = {code: e.as_written() for code, e in self.expressions.items()}
        written._recipes = {name: r for e in self.expressions.values() for name, r in e.recipes.items()}
        reads = {code: e.columns for code, e in self.expressions.items()}
        written.variables = tuple(dict.fromkeys(name for names in reads.values() for name in names))
        written.terms = [
            replace(term, variables=frozenset(name for code in term.factors for name in reads[code]))
            for term in self.terms
        ]
        return written

    def inputs(self, rows: np.ndarray, values: Values) -> dict[str, np.ndarray]:
        """Return every column that the design reads on `rows`, with `values` in place of raw ones."""
        inputs = {name: values[name] if name in values else raw[rows] for name, raw in self.raw.items()}
        return inputs | {k: self._recipes[k](inputs) for k in self.changed_by(values) if k in self._recipes}

    def changed_by(self, values: Values) -> list[str]:
        """Return the columns of `inputs` that `values` replace, or that follow from those."""
        reads = {name: self._recipes[name].inputs if name in self._recipes else [name] for name in self.raw}
        return [name for name, inputs in reads.items() if not values.keys().isdisjoint(inputs)]

    def take(self, rows: np.ndarray) -> Design:
        """Return the same columns on the given positions, which may repeat."""
        taken = copy.copy(self)
        taken.expressions = {code: expression.take(rows) for code, expression in self.expressions.items()}
        taken.raw = {name: values[rows] for name, values in self.raw.items()}
        taken.nobs = len(rows)
        return taken


def take_rows(values: np.ndarray, rows: Rows) -> np.ndarray:
    """Return ``values[..., rows]``, by the quickest route and with each column's values adjacent."""
    if isinstance(rows, slice):
        return values[..., rows]
    return values.compress(rows, axis=-1) if rows.dtype == bool else values.take(rows, axis=-1)


def _contrast_table(contrast: Any) -> np.ndarray | None:
    """Append a column of NaN, which the missing code -1 picks."""
    if contrast is None:
        return None
    table = np.column_stack([contrast.matrix.T, np.full(contrast.matrix.shape[1], np.nan)])
    return np.ascontiguousarray(table)


def _nonzero_entries(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each level's entries and their columns, with shape (most entries of a level, levels + 1)."""
    count = np.count_nonzero(table[:, :-1], axis=0).max(initial=1)
    columns = np.argsort(table == 0, axis=0, kind="stable")[:count]
    return np.take_along_axis(table, columns, axis=0), columns


def _sparse_products(term: Term, factors: Values, size: int) -> Iterator[SparseProduct]:
    if term.entries is None:
        yield SparseProduct.of_columns(multiply_out([term], factors, size))
        return
    for product, entries in zip(term.products, term.entries, strict=True):
        values, positions, width = np.ones((1, size)), np.zeros((1, size), dtype=int), 1
        for (code, table), own in zip(product, entries, strict=True):
            coded, columns = factors[code], np.arange(len(factors[code] if table is None else table))[:, None]
            step = len(columns)
            if own:
                coded, columns = (part.take(coded, axis=1) for part in own)
            shape = len(coded) * len(values), size
            values = (coded[:, None] * values).reshape(shape)
            positions, width = (width * columns[:, None] + positions).reshape(shape), width * step
        yield SparseProduct.of_entries(values, positions, width)


def multiply_out(terms: Sequence[Term], factors: Values, size: int) -> np.ndarray:
    """Return the columns of `terms` from their evaluated `factors`, with shape (columns, size)."""
    columns, end = np.empty((sum(term.width for term in terms), size)), 0
    with np.errstate(invalid="ignore"):
        for product in (product for term in terms for product in term.products):
            start, end = (
                end,
                end + prod(len(factors[code] if table is None else table) for code, table in product),
            )
            _fill(columns[start:end], product, factors)
    return columns


def _fill(out: np.ndarray, product: Product, factors: Values) -> None:
    if len(product) == 1 and product[0][1] is not None:
        product[0][1].take(factors[product[0][0]], axis=1, out=out, mode="wrap")
        return
    coded = [factors[code] if table is None else table.take(factors[code], axis=1) for code, table in product]
    block = coded[0] if coded else np.ones((1, 1))
    for factor in coded[1:]:
        # patsy's order: the first factor varies fastest.
        block = (factor[:, None] * block).reshape(len(factor) * len(block), out.shape[1])
    out[:] = block
