"""Which names in a formula's code are columns, and which are the caller's."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.source import Source
from smmissing.errors import FormulaError


def _is_bitwise(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, (ast.BitAnd, ast.BitOr, ast.BitXor))


def _is_among(column: Any, choices: Any) -> np.ndarray:
    return pd.Index(column).isin(choices)


def _whole(column: Any) -> Any:
    return column.astype(np.int64)


class ColumnFinder(ast.NodeTransformer):
    """Give each column a private name, so that one called ``C`` or ``np`` hides no function."""

    def __init__(self, source: Source, code: str) -> None:
        self.source, self.code = source, code
        self.aliases: dict[str, str] = {}
        self.names: dict[str, Any] = {}
        self.unknown: list[str] = []

    def _column(self, name: str) -> ast.Name:
        name = self.source.variable(name).name
        return ast.Name(self.aliases.setdefault(name, f"_column{len(self.aliases)}"), ast.Load())

    def _outside(self, node: ast.Name) -> ast.Name:
        found = self.source.namespace.find([node.id])
        value = found.get(node.id)
        if isinstance(value, (np.ndarray, pd.Series, pd.DataFrame, list)) and (
            np.shape(value)[:1] == (len(self.source.frame),)
        ):
            raise FormulaError(
                f"In {self.code!r}, {node.id!r} is not a column of the data but a variable of yours with "
                f"{len(value)} rows. Put the values in the data, and name the column."
            )
        self.names.update(found)
        if not found:
            self.unknown.append(node.id)
        return node

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return self._column(node.id) if node.id in self.source else self._outside(node)

    def _elementwise(self, function: np.ufunc | Callable[..., Any], *arguments: ast.expr) -> ast.expr:
        self.names[f"_{function.__name__}"] = function
        return ast.Call(ast.Name(f"_{function.__name__}", ast.Load()), list(arguments), [])

    def _reads_column(self, node: ast.AST) -> bool:
        return any(isinstance(part, ast.Name) and part.id in self.aliases.values() for part in ast.walk(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Make ``and`` and ``or`` work row by row, as in a pandas query; the next two do the same."""
        self.generic_visit(node)
        join = partial(self._elementwise, np.logical_and if isinstance(node.op, ast.And) else np.logical_or)
        return reduce(join, node.values) if self._reads_column(node) else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        is_negated = isinstance(node.op, ast.Not) and self._reads_column(node)
        return self._elementwise(np.logical_not, node.operand) if is_negated else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        sides = [node.left, *node.comparators]
        if len(sides) > 2 and any(map(_is_bitwise, sides)):
            raise FormulaError(
                f"In {self.code!r}, put each comparison in brackets, as in (a == 1) & (b == 2)."
            )
        parts: list[ast.expr] = []
        for left, operator, right in zip(sides, node.ops, sides[1:], strict=False):
            if isinstance(operator, (ast.In, ast.NotIn)) and self._reads_column(left):
                found = self._elementwise(_is_among, left, right)
                parts.append(
                    found if isinstance(operator, ast.In) else self._elementwise(np.logical_not, found)
                )
            else:
                parts.append(ast.Compare(left, [operator], [right]))
        return reduce(partial(self._elementwise, np.logical_and), parts)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """Give ``&`` and ``|`` the integers that a column held before it was read as floats."""
        self.generic_visit(node)
        if _is_bitwise(node):
            node.left, node.right = self._as_whole(node.left), self._as_whole(node.right)
        return node

    def _as_whole(self, node: ast.expr) -> ast.expr:
        for name, alias in self.aliases.items():
            if isinstance(node, ast.Name) and node.id == alias:
                variable = self.source.variable(name)
                if variable.levels is None and not (variable.values % 1 > 0).any():
                    return self._elementwise(_whole, node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        base = node.value
        if isinstance(base, ast.Name) and isinstance(
            self.source.namespace.find([base.id]).get(base.id), ModuleType
        ):
            self._outside(base)
            return node
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name):
            return self.generic_visit(node)
        if node.func.id == "Q" and len(node.args) == 1:
            quoted = node.args[0]
            scope = self.source.namespace.find(n.id for n in ast.walk(quoted) if isinstance(n, ast.Name))
            return self._column(eval(ast.unparse(quoted), scope))
        self._outside(node.func)
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node


def columns_read(code: str, source: Source) -> tuple[str, ...]:
    """Return the raw columns on which a factor's code depends, without evaluating it."""
    return source.inputs(columns_named(code, source))


def columns_named(code: str, source: Source) -> tuple[str, ...]:
    """Return the columns that a factor's code names, derived ones included."""
    finder = ColumnFinder(source, code)
    try:
        finder.visit(source.parse(code))
    except SyntaxError as error:
        raise FormulaError(
            f"The term {code!r} cannot be read. Write a name with spaces as Q('a b')."
        ) from error
    return tuple(finder.aliases)
