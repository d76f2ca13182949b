"""The terms of a formula that are written ``(1 + x | school)``, as in lme4."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from smmissing.data.design import Design, parse_formula
from smmissing.data.expression import Expression
from smmissing.data.fixed_effects import FixedEffect, outer_characters, read_effects
from smmissing.data.source import Source
from smmissing.errors import FormulaError


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """Columns whose coefficients vary, correlated with each other, over the levels of `clusters`."""

    design: Design
    clusters: FixedEffect


def _positions(text: str, mark: str) -> list[int]:
    return [position for position, character in outer_characters(text) if character == mark]


def split_random(formula: str) -> tuple[str, list[str]]:
    """Return the formula of the fixed effects, and the text inside each random term's brackets."""
    if not isinstance(formula, str):
        parse_formula(formula)
    fixed = formula
    found: list[str] = []
    for start, end in reversed(list(zip(_positions(formula, "("), _positions(formula, ")"), strict=False))):
        before, inside, after = fixed[:start].rstrip(), fixed[start + 1 : end], fixed[end + 1 :].lstrip()
        is_call = before[-1:].isalnum() or before.endswith("_")
        if is_call or not _positions(inside, "|"):
            continue
        if "~" not in before or before[-1] not in "~+" or after[:1] not in ("", "+", "-"):
            raise FormulaError(
                f"In {formula!r}, the random term ({inside}) must be added to the other terms."
            )
        # A lone "+" goes with the term. After "~" an intercept stands in, which a later "0 +" still removes.
        fixed = f"{before[:-1]} {after}" if before[-1] == "+" else f"{before} 1 {after}"
        found.insert(0, inside)
    if not found or _positions(fixed, "|"):
        raise FormulaError(
            f"The formula {formula!r} needs its random effects in brackets, as in 'y ~ x + (1 | school)' or "
            "'y ~ x + (1 + x | school)'."
        )
    return fixed.strip(), found


def read_random_terms(texts: Iterable[str], source: Source, known: Iterable[Expression]) -> list[RandomTerm]:
    """Compile each ``terms | clusters``. ``a/b`` is ``a`` and ``a:b``, and ``||`` separates the terms."""
    found, known = [], list(known)
    for text in texts:
        bar = _positions(text, "|")[0]
        is_split = text[bar + 1 : bar + 2] == "|"
        if not text[:bar].strip():
            raise FormulaError(f"The random term ({text}) names no effect. Write (1 {text.strip()}).")
        design = Design(text[:bar], source, known)
        known += design.expressions.values()
        parts = [Design([term.factors], source, known) for term in design.terms] if is_split else [design]
        if sum(len(part.names) for part in parts) > len(design.names):
            raise FormulaError(
                f"In ({text}), '||' cannot separate a factor's levels. Use '|', or 0/1 columns."
            )
        for clusters in read_effects(text[bar + 1 + is_split :], source):
            found += [RandomTerm(part, clusters) for part in parts]
    return found
