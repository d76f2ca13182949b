"""Facts about the data that their values alone do not show."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from smmissing.errors import DataError


@dataclass(frozen=True, repr=False)
class OnlyIf:
    """Made by `only_if`."""

    condition: str
    otherwise: Any = None

    def __repr__(self) -> str:
        otherwise = "" if self.otherwise is None else f", otherwise={self.otherwise!r}"
        return f"smm.only_if({self.condition!r}{otherwise})"


@dataclass(frozen=True, repr=False)
class Derived:
    """Made by `derived`."""

    expression: str

    def __repr__(self) -> str:
        return f"smm.derived({self.expression!r})"


@dataclass(frozen=True, repr=False)
class Between:
    """Made by `between`."""

    lower: float | str | None
    upper: float | str | None

    def __repr__(self) -> str:
        return f"smm.between({self.lower!r}, {self.upper!r})"


@dataclass(frozen=True, repr=False)
class MissingCodes:
    """Made by `missing_codes`. A code of None stands for the blank cells."""

    codes: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"smm.missing_codes({', '.join(map(repr, self.codes))})"


Rule = OnlyIf | Derived | Between | MissingCodes
#: The argument ``rules``: for each column, one rule or several.
Rules = Mapping[str, Rule | Sequence[Rule]] | None


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return None if pd.isna(value) else value


def only_if(condition: str, otherwise: Any = None) -> OnlyIf:
    """State that a column has a value only in some rows, as a question that others skip.

    Elsewhere its blanks are not missing values. Where the condition is unknown, its columns are imputed
    together with this one.

    Parameters
    ----------
    condition : str
        True in the rows that have a value, such as ``"smoker == 1"`` or ``"sex == 'f' and age >= 15"``.
    otherwise : number or str, optional
        The value in the other rows. By default they stay blank, and a formula that reads the column is
        fitted without them.

    Returns
    -------
    A rule, for the argument ``rules``.

    Examples
    --------
    >>> import smmissing as smm
    >>> smm.only_if("smoker == 1", otherwise=0)
    smm.only_if('smoker == 1', otherwise=0)
    """
    if not isinstance(condition, str) or np.ndim(otherwise):
        raise TypeError(
            "only_if takes a condition as text and one value: only_if('smoker == 1', otherwise=0)."
        )
    return OnlyIf(condition, _plain(otherwise))


def derived(expression: str) -> Derived:
    """State that a column is computed from others. They are imputed, and it follows (passive imputation).

    Parameters
    ----------
    expression : str
        Code as in a formula's ``I()``. The data need not have the column. If they do, its values must agree
        wherever the inputs are observed, and are computed again elsewhere.

    Returns
    -------
    A rule, for the argument ``rules``.

    Examples
    --------
    >>> import smmissing as smm
    >>> smm.derived("weight / height ** 2")
    smm.derived('weight / height ** 2')
    """
    if not isinstance(expression, str):
        raise TypeError("derived takes code as text: derived('weight / height ** 2').")
    return Derived(expression)


def between(lower: float | str | None = None, upper: float | str | None = None) -> Between:
    """State the least and the greatest value that a column can have, in all rows or in each.

    Parameters
    ----------
    lower, upper : number or str, optional
        A number, or the name of a column that holds each row's own limit: a bracket, a top code or a limit
        of detection. Both ends belong to the range. An end that is blank or infinite is open.

    Returns
    -------
    A rule, for the argument ``rules``.

    Examples
    --------
    >>> import smmissing as smm
    >>> smm.between(0, 63), smm.between("income_from", "income_to")
    (smm.between(0, 63), smm.between('income_from', 'income_to'))
    """
    for limit in (lower, upper):
        if not (limit is None or isinstance(limit, (Real, str))):
            raise TypeError(f"A limit is a number or a column's name, not {type(limit).__name__}.")
    if isinstance(lower, Real) and isinstance(upper, Real) and not float(lower) < float(upper):
        raise DataError(f"between({lower}, {upper}) holds no values. Give the lower limit first.")
    return Between(_plain(lower), _plain(upper))


def missing_codes(*codes: Any) -> MissingCodes:
    """State which of a column's values stand for a missing one.

    Parameters
    ----------
    *codes
        Numbers or labels, such as ``-99`` or ``"Refused"``. With none, every value is real, however much it
        looks like a code. ``None`` says that the blanks are missing values, however much they look like a
        skipped question.

    Returns
    -------
    A rule, for the argument ``rules``.

    Examples
    --------
    >>> import smmissing as smm
    >>> smm.missing_codes(-99, 999)
    smm.missing_codes(-99, 999)
    """
    flat = [each for code in codes for each in (code if pd.api.types.is_list_like(code) else [code])]
    return MissingCodes(tuple(map(_plain, flat)))


def list_rules(rules: Rules) -> dict[str, tuple[Rule, ...]]:
    """Check the argument ``rules``, and return each column's rules as a tuple."""
    if rules is not None and not isinstance(rules, Mapping):
        raise TypeError("rules must be a dict such as {'age': smm.missing_codes(-99)}.")
    listed = {}
    for name, given in (rules or {}).items():
        own = tuple(given) if isinstance(given, (list, tuple)) else (given,)
        if not all(isinstance(rule, Rule) for rule in own):
            raise TypeError(
                f"The rule for {name!r} must be made by only_if, derived, between or missing_codes; "
                f"got {given!r}."
            )
        kinds = [type(rule) for rule in own]
        if len(set(kinds)) < len(kinds) or (Derived in kinds and {OnlyIf, Between} & set(kinds)):
            raise DataError(
                f"The rules for {name!r} cannot be combined: {list(own)}. Give each kind once, and put the "
                "conditions and limits of a derived column on its inputs."
            )
        listed[str(name)] = own
    return listed


def show_rules(rules: Mapping[str, Sequence[Rule]]) -> str:
    """Return the argument ``rules`` as code to paste."""
    return f"rules={ {name: own[0] if len(own) == 1 else list(own) for name, own in rules.items()}!r}"


def rule_sentences(rules: Mapping[str, Sequence[Rule]], names: Collection[str]) -> list[str]:
    """Describe the rules of the columns `names`, for a paper's methods."""
    sentences = []
    for name, rule in [(key, each) for key in rules if key in names for each in rules[key]]:
        match rule:
            case OnlyIf(condition, otherwise):
                elsewhere = "left blank" if otherwise is None else f"set to {otherwise}"
                sentences.append(
                    f"The variable {name} applies only where {condition}, and was {elsewhere} elsewhere."
                )
            case Derived(expression):
                sentences.append(f"The variable {name} was computed as {expression}.")
            case Between(lower, upper) if (lower, upper) != (None, None):
                ends = [
                    f"at {word} {end}" for word, end in (("least", lower), ("most", upper)) if end is not None
                ]
                sentences.append(f"Missing values of {name} were taken to be {' and '.join(ends)}.")
            case MissingCodes(codes) if shown := [str(code) for code in codes if code is not None]:
                sentences.append(f"In {name}, {' and '.join(shown)} counted as missing.")
    return sentences
