"""One factor of a formula, such as ``np.log(x)``, compiled to run on any values of its columns."""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping
from functools import lru_cache, reduce
from itertools import compress
from operator import or_
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.names import ColumnFinder
from smmissing.data.namespace import Portable
from smmissing.data.recipes import fill_gaps
from smmissing.data.recode import recoded, require_known_levels
from smmissing.data.source import Source
from smmissing.data.splines import SHARED, knots_of
from smmissing.errors import DataError, FormulaError, SizeLimitError, SmmissingError

MOST_LEVELS = 1500
Values = Mapping[str, np.ndarray]
_PANEL_FUNCTIONS = ("lag", "lead", "diff", "treated", "event_time")
_STATEFUL = "__patsy_stateful_transform__"
_NO_ROWS = np.empty(0, dtype=np.intp)


@lru_cache(maxsize=1024)
def _compiled(code: str) -> CodeType:
    return compile(code, "<formula>", "eval")


def _distinct(data: Any) -> list[Any]:
    """Return the values that occur, in the order of their categories if they have any, and else sorted."""
    if isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind in "bf":
        return [value for value in np.sort(pd.unique(data)).tolist() if value == value]
    coded = data if isinstance(data, pd.Categorical) else pd.Categorical(data)
    counts = np.bincount(coded.codes.astype(np.intp) + 1, minlength=len(coded.categories) + 1)
    return list(compress(coded.categories.tolist(), counts[1:]))


class Expression:
    """A factor's code, with its state learned on the rows where its columns are observed.

    Attributes
    ----------
    name : str
        The code as patsy spells it.
    variables : tuple of str
        The raw columns that it depends on.
    columns : tuple of str
        The columns that it names. They differ from `variables` where one has a recipe.
    kinds : dict of Variable
        The coding of each of those columns, without rows.
    levels : tuple or None
        Its categories, if it is categorical.
    observed : ndarray
        Its value on the source's rows: level codes with -1 where missing, or else an array of shape
        (columns, rows) with NaN where missing.
    is_column, is_raw : bool
        Whether it is just a column, perhaps under ``C()``; and whether that column has no recipe either.
    is_rowwise : bool
        Whether a row's value depends on that row alone.

    Only a derived column `may_be_undefined` at observed values, as a logarithm is at zero. It is blank there.
    """

    def __init__(self, code: str, source: Source, may_be_undefined: bool = False) -> None:
        self.name, self._may_be_undefined = code, may_be_undefined
        finder = ColumnFinder(source, code)
        try:
            self._compile(finder, source)
        except SmmissingError:
            raise
        except NameError as error:
            name = finder.unknown[0] if finder.unknown else str(error)
            raise FormulaError(
                f"The formula names {name!r}, which is neither a column nor a name of yours. "
                + ("It needs panel=(unit, time)." if name in _PANEL_FUNCTIONS else source.suggest(name))
            ) from error
        except Exception as error:  # The user's own code runs here, and may raise anything.
            for name in finder.aliases:
                source.variable(name).require_well_read()
            raise FormulaError(
                f"The term {code!r} cannot be computed: {type(error).__name__}: {error}"
            ) from error

    @property
    def contrast(self) -> Any:
        """The coding asked for in ``C()``, if any."""
        return self._coding["contrast"]

    def _compile(self, finder: ColumnFinder, source: Source) -> None:
        tree = finder.visit(source.parse(self.name))
        self.columns = tuple(finder.aliases)
        self.variables = source.inputs(self.columns)
        self.recipes = {name: source.recipes[name] for name in self.columns if name in source.recipes}
        self._aliases = finder.aliases
        self._names = Portable(finder.names)
        self.kinds = {name: source.variable(name).emptied for name in (*self.columns, *self.variables)}
        self._is_bare = isinstance(tree, ast.Name)
        is_boxed = isinstance(tree, ast.Call) and ast.unparse(tree.func) == "C" and bool(tree.args)
        self.is_column = self._is_bare or (is_boxed and isinstance(tree.args[0], ast.Name))
        self.is_raw = self.is_column and not self.recipes
        self._has_methods = {
            node.value.id
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        }
        if not self.variables:
            eval(ast.unparse(tree), dict(self._names))
            raise FormulaError(
                f"The term {self.name!r} reads no column of the data. {source.suggest(self.name)}"
            )

        present = self._present_rows(source, check_text=self._is_bare)
        values = {name: source.variable(name).provisional for name in self.columns}
        if not present.all():
            values = {name: column[present] for name, column in values.items()}
        blank = [each.blank[present] for each in map(source.variable, self.columns) if each.stays_blank]
        real = {name: column[~np.any(blank, axis=0)] for name, column in values.items()} if blank else values
        # Arrays are many times quicker than Series, which only a method call such as x.clip() needs.
        self._wants_series = False
        try:
            self._code = self._learned_code(tree, real)
            result = self._run(self._code, values)
        except (AttributeError, TypeError, ValueError):
            self._wants_series = True
            self._code = self._learned_code(tree, real)
            result = self._run(self._code, values)

        self._find_levels(result)
        encoded = self.of_columns(values) if self.is_column else self._encode(result)
        self._require_defined(encoded, present, source)
        if self._may_be_undefined and self.levels is None:
            encoded = np.where(np.isfinite(encoded), encoded, np.nan)
        self.observed = self._spread(encoded, present)
        if (bracketed := present & source.any_missing(self.columns)).any():
            self.observed = self._spread(encoded[..., ~bracketed[present]], present & ~bracketed)
        self.is_rowwise = self.is_column or self._agrees_on_subset(values, encoded)
        if not self.is_rowwise and not present.all():
            raise FormulaError(
                f"The term {self.name!r} depends on which rows are present, and {source.name_rows(~present)} "
                "lack its values. Use center() or standardize(), which learn their constants once, or write "
                "the constant as a number."
            )

    def _present_rows(self, source: Source, check_text: bool) -> np.ndarray:
        """Mark the rows that have a value, or a bracket, in each column."""
        for name in self.columns:
            variable = source.variable(name)
            if variable.is_empty:
                raise DataError(
                    f"Column {name!r} has no observed value in its {len(source)} rows. Remove it from the "
                    "model."
                )
            if name in self.recipes and not self._may_be_undefined:
                undefined = variable.missing & ~source.any_missing(self.recipes[name].inputs)
                if undefined.any():
                    raise DataError(
                        f"{name!r} is undefined in {source.name_rows(undefined)}, whose values lie outside "
                        f"the domain of {source.rules[name][-1]}. Correct these rows, or change the rule."
                    )
            if check_text:
                variable.require_well_read()
        present = ~reduce(or_, (np.isnan(source.variable(name).provisional) for name in self.columns))
        if not present.any():
            raise DataError(
                f"The columns {list(self.columns)} of {self.name!r} are never observed together in "
                f"{len(source)} rows. Remove the term."
            )
        return present

    def _learned_code(self, node: Any, values: Values) -> str:
        """Replace each stateful transform, innermost first, by one that has seen `values`."""
        if not any(hasattr(each, _STATEFUL) for each in self._names.values()):
            return node.id if self._is_bare else ast.unparse(node)
        node = copy.deepcopy(node)
        for call in reversed([child for child in ast.walk(node) if isinstance(child, ast.Call)]):
            kind = getattr(self._names.get(ast.unparse(call.func)), _STATEFUL, None)
            if kind is not None:
                transform, name, key = kind(), f"_state{len(self._names)}", f"{self.name} {call.col_offset}"
                self._names[name] = transform
                call.func = ast.Attribute(ast.Name(name, ast.Load()), "memorize_chunk", ast.Load())
                self._run(ast.unparse(call), values)
                transform.memorize_finish()
                if len(knots_of(transform)) and (shared := SHARED.get()) is not None:
                    self._names[name] = shared.setdefault(key, transform)
                call.func.attr = "transform"
        return ast.unparse(node)

    @property
    def knots(self) -> np.ndarray:
        """The knots of the factor's splines."""
        states = [state for name, state in self._names.items() if name.startswith("_state")]
        return np.concatenate([[], *map(knots_of, states)])

    def _run(self, code: str, values: Values) -> Any:
        scope = dict(self._names)
        for name, alias in self._aliases.items():
            column = self.kinds[name].decode(values[name])
            if self.kinds[name].is_text and alias in self._has_methods:
                column = np.asarray(column)  # A category's map() would give categories again.
            scope[alias] = pd.Series(column) if self._wants_series else column
        with np.errstate(all="ignore"):
            return eval(_compiled(code), scope)

    def _find_levels(self, result: Any) -> None:
        is_boxed = hasattr(result, "contrast")
        self._coding = Portable(contrast=result.contrast if is_boxed else None)
        data = result.data if is_boxed else result
        self.levels: tuple[Any, ...] | None = None
        is_category = isinstance(getattr(data, "dtype", None), pd.CategoricalDtype)
        if not (is_boxed or is_category) and np.asarray(data).dtype.kind in "iuf":
            return
        seen = _distinct(data)
        if len(seen) > MOST_LEVELS:
            raise SizeLimitError(
                f"{self.name!r} has {len(seen):,} levels; the limit is {MOST_LEVELS:,}. If it identifies "
                "units, absorb it as a fixed effect: 'y ~ x | firm'."
            )
        if is_boxed and result.levels is not None:
            seen = [level for level in result.levels if level in seen]
        elif all(isinstance(level, bool) for level in seen):
            seen = [False, True]
        elif all(isinstance(level, float) and level.is_integer() for level in seen):
            # NaN turns an integer column to floats; term names must not change with it.
            seen = [int(level) for level in seen]
        self.levels = tuple(seen)
        self._level_index = pd.Index(seen, tupleize_cols=False)
        kind = self.kinds[self.columns[0]]
        self._code_of_level = None
        if self.is_column and kind.levels is not None:
            positions = {level: k for k, level in enumerate(seen)}
            self._code_of_level = np.array([positions.get(level, -1) for level in kind.levels], dtype=np.intp)

    def _encode(self, result: Any) -> np.ndarray:
        if self.levels is None:
            return np.atleast_2d(np.asarray(result, dtype=float).T)
        data = result.data if hasattr(result, "contrast") else result
        if isinstance(data, np.ndarray) and data.dtype.kind in "bf" and self._level_index.dtype.kind in "bif":
            levels = self._level_index.to_numpy(dtype=float)
            order = np.argsort(levels)
            nearest = order[np.searchsorted(levels[order], data).clip(max=len(levels) - 1)]
            return np.where(levels[nearest] == data, nearest, -1)
        return self._level_index.get_indexer(pd.Index(data))

    def is_undefined(self, encoded: np.ndarray) -> np.ndarray:
        """Mark the rows of `encoded` that are missing, infinite or not a known level."""
        return encoded < 0 if self.levels is not None else ~np.isfinite(encoded).all(axis=0)

    def _require_defined(self, encoded: np.ndarray, present: np.ndarray, source: Source) -> None:
        if encoded.shape[-1] != present.sum():
            raise FormulaError(f"The term {self.name!r} does not give one value per row.")
        undefined = self.is_undefined(encoded)
        if undefined.any() and not self._may_be_undefined:
            mask = present.copy()
            mask[present] = undefined
            raise DataError(
                f"The term {self.name!r} is undefined in {source.name_rows(mask)}, where "
                f"{' and '.join(self.columns)} is observed but outside the term's domain. Correct these "
                "values, set them to NaN, or change the term."
            )

    def _spread(self, encoded: np.ndarray, present: np.ndarray) -> np.ndarray:
        if present.all():
            return encoded
        spread = np.full((*encoded.shape[:-1], len(present)), np.nan if self.levels is None else -1)
        spread[..., present] = encoded
        return spread

    def _agrees_on_subset(self, values: Values, encoded: np.ndarray) -> bool:
        """Catch ``x - x.mean()``, ranks and lags, by recomputing on the lowest and the highest few rows."""
        order = np.argsort(values[self.columns[0]][:2000], kind="stable")
        size = min(len(order) // 3 + 1, 50)
        for rows in (order[:size], order[-size:]):
            try:
                again = self.of_columns({name: column[rows] for name, column in values.items()})
            except ValueError:  # pd.qcut, when a subset has too few distinct values
                return False
            expected = encoded[..., rows]
            defined = np.isfinite(expected)
            again, expected = again[defined], expected[defined]
            if not np.allclose(again, expected, rtol=1e-9, atol=1e-12 * np.abs(expected).max(initial=0)):
                return False
        return True

    def evaluate(self, values: Values) -> np.ndarray:
        """Return the factor at `values` of its variables, which hold no NaN, in the form of `observed`."""
        if not self.recipes:
            return self.of_columns(values)
        computed = {name: recipe(values) for name, recipe in self.recipes.items()}
        valid = np.all([np.isfinite(column) for column in computed.values()], axis=0)
        if valid.all():
            return self.of_columns({**values, **computed})
        inputs = {name: computed.get(name, values.get(name, _NO_ROWS))[valid] for name in self.columns}
        return self._spread(self.of_columns(inputs) if valid.any() else self.observed[..., :0], valid)

    def of_columns(self, values: Values) -> np.ndarray:
        """Return the factor at `values` of the columns that it names."""
        if self.is_column:
            column = values[self.columns[0]]
            if self.levels is None:
                return column[None]
            if self._code_of_level is not None:
                return self._code_of_level[column.astype(np.intp)]
            return self._encode(column)
        return self._encode(self._run(self._code, values))

    def evaluate_source(self, source: Source) -> np.ndarray:
        """Return the factor on new data, missing where they are."""
        if not self.is_rowwise:
            raise FormulaError(
                f"The term {self.name!r} depends on which rows are present, so it would change its meaning "
                "on new data. Use center() or standardize(), or compute the column beforehand."
            )
        values = {name: recoded(source, self.kinds[name]) for name in self.columns}
        present = ~source.any_missing(self.columns)
        if not present.any():
            return self._spread(self.observed[..., :0], present)
        encoded = self.of_columns({name: column[present] for name, column in values.items()})
        if self.is_column and self.levels is not None:
            require_known_levels(source, self.columns[0], self._spread(encoded, present) < 0, self.levels)
        self._require_defined(encoded, present, source)
        return self._spread(encoded, present)

    def rebased(self, source: Source) -> Expression:
        """Return the same factor, state included, on a source in which more values are known."""
        rebased = copy.copy(self)
        known = {name: source.variable(name).values for name in self.variables}
        for name, recipe in self.recipes.items():
            source = source.with_values(name, fill_gaps(recipe, source.variable(name).values, known))
        rebased.observed = self.evaluate_source(source)
        return rebased

    def as_written(self) -> Expression:
        """Return the factor as a function of the columns that it names."""
        written = copy.copy(self)
        written.variables, written.recipes, written.is_raw = self.columns, {}, self.is_column
        return written

    def take(self, rows: np.ndarray) -> Expression:
        taken = copy.copy(self)
        taken.observed = self.observed[..., rows]
        return taken
