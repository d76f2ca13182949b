"""Which names in a formula's code are columns, and which are the caller's."""

from __future__ import annotations

import ast
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.source import Source
from smmissing.errors import FormulaError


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
    """Return the raw columns that a factor's code names, without evaluating it."""
    finder = ColumnFinder(source, code)
    try:
        finder.visit(source.parse(code))
    except SyntaxError as error:
        raise FormulaError(
            f"The term {code!r} cannot be read. Write a name with spaces as Q('a b')."
        ) from error
    return tuple(finder.aliases)
