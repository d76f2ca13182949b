"""Nuisance formulas for repeated measures, in which ``previous(v)`` is v at the visit before."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from smmissing.data.design import Design, TermCode, parse_formula
from smmissing.data.names import columns_read
from smmissing.data.source import Source
from smmissing.data.visits.panel import Panel
from smmissing.errors import FormulaError

_QUOTED_LAG = re.compile(r"""Q\((['"])(previous\(.*?\))\1\)""")


def read_terms(text: str, option: str) -> list[TermCode]:
    """Return the terms of a right-hand side."""
    left, right = parse_formula(text)
    if left:
        raise FormulaError(f"For {option}, give only a right-hand side, without '~', in place of {text!r}.")
    return right


def readable(text: str) -> str:
    """Undo the quoting that `Lagged` adds."""
    return _QUOTED_LAG.sub(r"\2", text)


class Lagged:
    """A factor's code with each column under ``previous()`` renamed.

    Attributes
    ----------
    columns : dict
        For each name that `code` reads, the column and how many visits earlier it is taken.
    """

    def __init__(self, code: str, source: Source) -> None:
        self._source = source
        self.columns: dict[str, tuple[str, int]] = {}
        self.looks_back = False
        columns_read(code, source)
        tree = self._rename(ast.parse(code.strip(), mode="eval").body, 0)
        self.code = ast.unparse(tree) if self.looks_back else code

    def _rename(self, node: ast.AST, lag: int) -> ast.AST:
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else None
        if isinstance(node, ast.Call) and called == "previous" and len(node.args) == 1:
            if not columns_read(ast.unparse(node.args[0]), self._source):
                self._source.label(ast.unparse(node.args[0]))
            self.looks_back = True
            return self._rename(node.args[0], lag + 1)
        if called == "Q" or (isinstance(node, ast.Name) and node.id in self._source):
            (column,) = columns_read(ast.unparse(node), self._source)
            name = "previous(" * lag + column + ")" * lag
            self.columns[name] = column, lag
            return ast.parse(f"Q({name!r})", mode="eval").body if lag else node
        for field, value in ast.iter_fields(node):
            if isinstance(value, list):
                setattr(node, field, [self._rename(v, lag) if isinstance(v, ast.AST) else v for v in value])
            elif isinstance(value, ast.AST) and not (field == "func" and isinstance(value, ast.Name)):
                setattr(node, field, self._rename(value, lag))
        return node


def looks_back(term: TermCode, source: Source) -> bool:
    """Whether a term has ``previous()`` in it."""
    return any(Lagged(code, source).looks_back for code in term)


def design_at(
    panel: Panel, terms: Sequence[TermCode], rows: np.ndarray, option: str
) -> tuple[Design, Source]:
    """Compile `terms` on the marked cells of the grid alone, which give the levels. None may be missing.

    The source of those cells is returned too.
    """
    factors = {code: Lagged(code, panel.source) for term in terms for code in term}
    positions, columns = np.flatnonzero(rows), {}
    for factor in factors.values():
        for name, (column, lag) in factor.columns.items():
            unknown = panel.source.variable(column).missing[positions - lag] | (
                positions % panel.n_visits < lag
            )
            if unknown.any():
                subjects = np.bincount(positions[unknown] // panel.n_visits, minlength=panel.n_subjects) > 0
                remedy = "Remove it" if lag else f"Write previous({column}) for its last value"
                raise FormulaError(
                    f"{option} reads {name!r}, which is not known in {unknown.sum()} rows at which "
                    f"{panel.name_subjects(subjects)} could drop out. {remedy}, or use method='mi'."
                )
            columns[name] = panel.source.column(column).array[positions - lag]
    source = Source(pd.DataFrame(columns or {"row": positions}, index=panel.source.index[positions]))
    source.namespace = panel.source.namespace
    design = Design([tuple(factors[code].code for code in term) for term in terms], source)
    design.names = [readable(name) for name in design.names]
    return design, source
