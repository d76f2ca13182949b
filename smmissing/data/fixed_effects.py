"""The part of a formula after ``|``: identifiers whose effects are absorbed."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pandas as pd

from smmissing.data.design import parse_formula
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError
from smmissing.numerics.absorption import is_nested

LevelsT = TypeVar("LevelsT", np.ndarray, np.ndarray | None)


def outer_characters(formula: str) -> Iterator[tuple[int, str]]:
    """Yield the characters that are outside quotes and brackets, and the outermost brackets."""
    depth, quote = 0, ""
    for position, character in enumerate(formula):
        if quote or character in "'\"":
            quote = "" if character == quote else quote or character
            continue
        depth -= character in ")]}"
        if depth == 0:
            yield position, character
        depth += character in "([{"


def split_effects(formula: str) -> tuple[str, str | None]:
    """Return the formula before ``|``, and the text after it if there is any."""
    if not isinstance(formula, str):
        return formula, None
    bars = [position for position, character in outer_characters(formula) if character == "|"]
    if len(bars) > 1 or (bars and "~" in formula[bars[0] :]):
        raise FormulaError(
            f"In {formula!r}, only fixed effects may follow '|', as in 'y ~ x | firm + year'. For "
            "instruments, use smmissing.iv('y ~ x + [d ~ z] | firm', data)."
        )
    return (formula[: bars[0]].strip(), formula[bars[0] + 1 :].strip()) if bars else (formula, None)


def _column_name(code: str) -> str:
    """Return the column in ``firm``, ``C(firm)`` or ``Q("firm id")``."""
    match ast.parse(code, mode="eval").body:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
        case ast.Call(ast.Name("C"), [inner], []):
            return _column_name(ast.unparse(inner))
    raise FormulaError(
        f"A fixed effect must be a column, or an interaction such as 'state:year', not {code!r}. Compute it "
        "as a column first."
    )


def _read_levels(source: Source, columns: tuple[str, ...]) -> tuple[np.ndarray, pd.Index]:
    """Return codes, with -1 where an identifier is missing, and the level of each code."""
    parts = []
    for name in columns:
        codes, levels = pd.factorize(source.argument(name, "fixed effect"))
        if levels.dtype.kind not in "iuf":
            is_blank = np.array([isinstance(level, str) and not level.strip() for level in levels] + [True])
            codes = np.where(is_blank[codes], -1, codes)
        parts.append((codes, levels))
    if len(parts) == 1:
        return parts[0][0], pd.Index(parts[0][1], name=columns[0])
    cells = pd.MultiIndex([levels for _, levels in parts], [codes for codes, _ in parts], names=columns)
    codes, levels = cells.factorize()
    return np.where(np.min([own for own, _ in parts], axis=0) < 0, -1, codes), levels.set_names(columns)


@dataclass(frozen=True, eq=False)
class FixedEffect:
    """One set of absorbed dummies: a column's levels, or the combinations of several columns' levels."""

    columns: tuple[str, ...]
    codes: np.ndarray
    levels: pd.Index

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def take(self, rows: np.ndarray) -> FixedEffect:
        return replace(self, codes=self.codes[rows])

    def require_known(self, source: Source, needed: np.ndarray) -> None:
        if (unknown := needed & (self.codes < 0)).any():
            raise DataError(
                f"The fixed effect {self.name!r} is missing in {source.name_rows(unknown)}. An identifier "
                "cannot be imputed: fill it in, or drop the rows."
            )

    def locate(self, source: Source, are_new: bool) -> np.ndarray:
        """Return the rows' codes, with -1 where the identifier is missing, or is outside a subpopulation."""
        codes, levels = _read_levels(source, self.columns)
        found = self.levels.get_indexer(levels)[codes]
        if are_new and (unseen := (codes >= 0) & (found < 0)).any():
            raise DataError(
                f"The fixed effect {self.name!r} has a level that the fit did not see in "
                f"{source.name_rows(unseen)}. Its effect is unknown: leave these rows out."
            )
        return np.where(codes < 0, -1, found)


def resampled_levels(codes: LevelsT, rows: np.ndarray, sampling: Sampling) -> LevelsT:
    """Return the `codes` of a resample, with a new level for each copy of one that lies in a cluster."""
    if codes is None or sampling.groups is None:
        return codes
    first = np.unique(rows, return_index=True)[1]
    if not is_nested(codes[first], sampling.groups[first]):
        return codes
    return pd.factorize(sampling.groups * (codes.max() + 1) + codes)[0]


def read_effects(text: str | None, source: Source) -> tuple[FixedEffect, ...]:
    """Read ``firm + state:year``. fixest's ``state^year`` means the same."""
    if text is None:
        return ()
    carets = {position for position, character in outer_characters(text) if character == "^"}
    terms = parse_formula("".join(":" if k in carets else each for k, each in enumerate(text)))[1]
    columns = [tuple(_column_name(code) for code in term) for term in terms if term]
    if not columns:
        raise FormulaError("Name the fixed effects after '|', as in 'y ~ x | firm + year'.")
    return tuple(FixedEffect(names, *_read_levels(source, names)) for names in columns)
