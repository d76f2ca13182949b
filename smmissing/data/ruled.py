"""Bringing data into line with their rules: what the rules settle is filled in, and the rest is marked."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

import numpy as np
import pandas as pd

from smmissing.data.cleaning import as_polars, blanked, filled, without_codes
from smmissing.data.expression import Expression
from smmissing.data.filters import apply_only_if, compile_condition, truth
from smmissing.data.limits import Limits, values_within
from smmissing.data.names import columns_named
from smmissing.data.namespace import Namespace
from smmissing.data.recipes import Passive
from smmissing.data.rules import Between, Derived, MissingCodes, OnlyIf, Rule, Rules, list_rules
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, SmmissingError

RuleT = TypeVar("RuleT", bound=Rule)
Listed = Mapping[str, Sequence[Rule]]
# A stored column may have been computed before its inputs were rounded. This is a share of its sd.
_ROUNDING = 0.05


def _of_kind(rules: Iterable[Rule], kind: type[RuleT]) -> RuleT | None:
    return next((rule for rule in rules if isinstance(rule, kind)), None)


def apply_rules(source: Source, rules: Rules) -> Source:
    """Return the source of the user's whole frame under `rules`. Data that contradict one are an error."""
    listed = list_rules(rules)
    if not listed:
        return source
    for name, own in listed.items():
        limits = _of_kind(own, Between)
        is_bracket = limits is not None and any(isinstance(end, str) for end in (limits.lower, limits.upper))
        if name not in source and (is_bracket or _of_kind(own, Derived)):
            source = _with_empty(source, name)
    listed = {str(source.label(name)): own for name, own in listed.items()}
    source = copy.copy(_without_codes(source, listed))
    source.rules, source.rule_inputs = listed, _in_order(source, listed)
    for name in source.rule_inputs:
        own = listed[name]
        if formula := _of_kind(own, Derived):
            source = _apply_derived(source, name, formula)
        if limits := _of_kind(own, Between):
            source = _settle_limits(source, name, limits, _of_kind(own, OnlyIf))
        if skip := _of_kind(own, OnlyIf):
            source = apply_only_if(source, name, skip)
        if limits:
            source = _mark_limits(source, name, limits)
        if MissingCodes() in own:
            source = source.holding(replace(source.variable(name), misread=None))
        source.variable(name)
    if source.polars is not None:
        source.polars = as_polars(source.polars, source.frame, listed)
    return source


def flattened(source: Source) -> Source:
    """Return `source` with its columns as the rules leave them, for a model that takes them as they stand.

    A derived column is then missing wherever an input is, and so is a blank one wherever it is skipped.
    """
    for variable in map(source.variable, source.rules):
        values = np.where(variable.blank, np.nan, variable.values)
        source = source.holding(replace(variable, values=values, skipped=None, stays_blank=False))
    source = copy.copy(source)
    source.recipes, source.evidence = {}, {}
    return source


def require_flat(source: Source, names: Sequence[str]) -> None:
    """Refuse those of `names` whose rules would be broken if they were imputed as they stand."""
    gaps = {k: {v for v in source.inputs([k]) if source.variable(v).missing.any()} for k in names}
    for variable in map(source.variable, gaps):
        name = variable.name
        is_shared = name in source.recipes and any(
            gaps[name] & gaps[other] for other in gaps if other != name
        )
        is_skipped = variable.skipped is not None and (variable.blank | variable.missing).any()
        if is_shared or is_skipped or (variable.limits is not None and variable.limits.bracketed.any()):
            raise DataError(
                f"This model cannot fill in {name!r} under {list(source.rules[name])}. Complete the data "
                "first with smm.impute(data, rules=...), or leave out the column or the rows that lack it."
            )


@dataclass(frozen=True, eq=False)
class FittedRules:
    """A fit's rules, for new data. `reads` has the columns that each one needs, in their order of use."""

    rules: Listed
    reads: Mapping[str, Sequence[str]]
    namespace: Namespace

    @classmethod
    def of(cls, source: Source) -> FittedRules:
        return cls(source.rules, source.rule_inputs, source.namespace)

    def apply(self, source: Source) -> Source:
        """Blank the codes of new data, and fill in the gaps that the rules settle.

        Values that are given stay, so that a prediction may set a derived column directly.
        """
        source = copy.copy(_without_codes(source, {k: own for k, own in self.rules.items() if k in source}))
        source.namespace = self.namespace.frozen()
        for name, reads in self.reads.items():
            if not reads or not all(column in source for column in reads) or source.any_missing(reads).all():
                continue
            source = source if name in source else _with_empty(source, name)
            gaps, own = source.variable(name).missing, self.rules[name]
            if formula := _of_kind(own, Derived):
                computed = _computed(
                    Expression(formula.expression, source, may_be_undefined=True), source
                ).astype(object)
                source = source.with_column(name, source.column(name).astype(object).mask(gaps, computed))
            elif (skip := _of_kind(own, OnlyIf)) and skip.otherwise is not None:
                gaps &= truth(compile_condition(skip.condition, source)) == 0
                source = source.with_column(name, filled(source.column(name), gaps, skip.otherwise))
        return source


def _with_empty(source: Source, name: str) -> Source:
    return source.with_column(name, pd.Series(np.full(len(source), np.nan)))


def _without_codes(source: Source, listed: Listed) -> Source:
    for name, own in listed.items():
        if (rule := _of_kind(own, MissingCodes)) and rule.codes:
            source = source.with_column(name, without_codes(source.column(name), rule.codes))
    return source


def _in_order(source: Source, listed: Listed) -> dict[str, list[str]]:
    """Return the columns that each column's rules read, with every column after those that it needs."""
    reads: dict[str, list[str]] = {name: [] for name in listed}
    for name, own in listed.items():
        for rule in own:
            if isinstance(rule, (Derived, OnlyIf)):
                reads[name] += columns_named(
                    rule.expression if isinstance(rule, Derived) else rule.condition, source
                )
    try:
        return {name: reads[name] for name in TopologicalSorter(reads).static_order() if name in listed}
    except CycleError as error:
        raise FormulaError(f"The rules go round in a circle: {' <- '.join(error.args[1][::-1])}.") from error


def _computed(expression: Expression, source: Source) -> pd.Series:
    """Return the expression's values as a column."""
    if expression.levels is None:
        return pd.Series(expression.observed[0], source.index)
    column = pd.Series(pd.Categorical.from_codes(expression.observed, list(expression.levels)), source.index)
    return column.astype(object).astype("boolean") if expression.levels == (False, True) else column


def _apply_derived(source: Source, name: str, rule: Derived) -> Source:
    try:
        expression = Expression(rule.expression, source, may_be_undefined=True)
    except SmmissingError as error:
        raise type(error)(f"In the rule for {name!r}: {error}") from error
    if not expression.is_rowwise or (expression.levels is None and len(expression.observed) != 1):
        raise FormulaError(f"The rule for {name!r} must compute one value from each row's own: {rule}.")
    for column in map(source.variable, expression.columns):
        column.require_well_read()
        if column.stays_blank:
            raise DataError(
                f"{name!r} is derived from {column.name!r}, which {source.name_rows(column.blank)} "
                "skip. Give its rule a value for these, as in only_if(..., otherwise=0)."
            )
    stored, column = source.variable(name), _computed(expression, source)
    if not stored.missing.all():
        column = _like_stored(source, name, column, rule)
    source = source.with_column(name, column)
    variable = source.variable(name)
    if not variable.missing.any():
        return source
    recipe = Passive(expression)
    if variable.levels is not None or expression.levels is not None:
        keys, first = np.unique(expression.observed.ravel()[~variable.missing], return_index=True)
        recipe = Passive(expression, keys, variable.values[~variable.missing][first])
    source.recipes = {**source.recipes, name: recipe}
    return source


def _like_stored(source: Source, name: str, computed: pd.Series, rule: Derived) -> pd.Series:
    """Return `computed` in the type of the stored column, which must agree with it up to rounding."""
    stored, raw = source.variable(name), source.column(name)
    both = ~stored.missing & computed.notna().to_numpy()
    given, wanted = np.asarray(stored.decode(stored.values[both])), np.asarray(computed[both].tolist())
    wrong = both.copy()
    if given.dtype.kind in "fib" and wanted.dtype.kind in "fib":
        given, wanted = given * 1.0, wanted * 1.0
        digits = next((k for k in range(7) if np.allclose(given, given.round(k), 1e-7, 0)), 7)
        rounding = 0.5001 * 10.0**-digits
        wrong[both] = np.abs(given - wanted) > rounding + _ROUNDING * wanted.std() * (wanted % 1 != 0).any()
    else:
        wrong[both] = given.astype(object) != wanted.astype(object)
    if wrong.any():
        first = np.flatnonzero(wrong)[0]
        raise DataError(
            f"Column {name!r} differs from {rule} in {source.name_rows(wrong)}: the first holds "
            f"{raw.iloc[first]} where the rule gives {computed.iloc[first]}. Correct the rule, or drop the "
            "column so that it is computed afresh."
        )
    if stored.levels is None:
        return computed.astype(object).astype("Float64").astype(float)
    if stored.is_boolean:
        return computed.astype(object).astype("boolean")
    levels = list(dict.fromkeys([*stored.levels, *computed.dropna().unique().tolist()]))
    return computed.astype(object).astype(pd.CategoricalDtype(levels, stored.ordered))


def _ends(source: Source, rule: Between) -> tuple[np.ndarray, np.ndarray]:
    ends = []
    for end, far in ((rule.lower, -np.inf), (rule.upper, np.inf)):
        given = (
            source.numbers_with_infinity(end) if isinstance(end, str) else np.full(len(source), end, float)
        )
        ends.append(np.where(np.isnan(given), far, given))
    return ends[0], ends[1]


def _settle_limits(source: Source, name: str, rule: Between, skip: OnlyIf | None) -> Source:
    """Check the observed values, blank the top codes, and fill in the brackets that hold one value."""
    variable, (lower, upper) = source.variable(name), _ends(source, rule)
    variable.require_well_read()
    if variable.levels is not None and not variable.missing.all():
        raise DataError(f"Column {name!r} holds categories or text, so it cannot have the rule {rule}.")
    values = variable.values
    if skip is not None and isinstance(skip.otherwise, (int, float)):
        values = np.where(values == skip.otherwise, np.nan, values)
    if (crossed := lower > upper).any():
        raise DataError(
            f"The lower limit of {name!r} exceeds the upper in {source.name_rows(crossed)}: {rule}."
        )
    if (outside := (values < lower) | (values > upper)).any():
        raise DataError(
            f"Column {name!r} lies outside {rule} in {source.name_rows(outside)}. Correct these values, or "
            f"add a rule such as smm.missing_codes({values[outside][0]:g}) in a list with this one."
        )
    # A row that holds the column's greatest value as its own lower limit is top-coded; and likewise below.
    is_top = (values == lower) & (lower == np.fmax.reduce(values)) & isinstance(rule.lower, str)
    is_bottom = (values == upper) & (upper == np.fmin.reduce(values)) & isinstance(rule.upper, str)
    column = source.column(name) if variable.levels is None else pd.Series(values, source.index)
    column = blanked(column, (is_top | is_bottom) & (lower < upper))
    is_exact = variable.missing & (lower == upper)
    return source.with_column(name, filled(column, is_exact, lower[is_exact]))


def _mark_limits(source: Source, name: str, rule: Between) -> Source:
    """A limit that is the same in every row is a bound. Any other is a bracket, and tells of its row."""
    variable, ends = source.variable(name), _ends(source, rule)
    is_common = [bool((end == end[0]).all()) for end in ends]
    low, high = (
        float(end[0]) if same and np.isfinite(end[0]) else None
        for end, same in zip(ends, is_common, strict=True)
    )
    own = [np.isfinite(end) for end, same in zip(ends, is_common, strict=True) if not same]
    lows = [end for end in (low, variable.bounds[0]) if end is not None]
    variable = replace(variable, bounds=(max(lows, default=None), high))
    if own and (rows := variable.missing & np.any(own, axis=0)).any():
        start = np.full(len(source), np.nan)
        start[rows] = values_within(ends[0][rows], ends[1][rows], variable.values[variable.answered])
        variable = replace(
            variable, limits=Limits(np.where(rows, ends[0], -np.inf), np.where(rows, ends[1], np.inf), start)
        )
    return source.holding(variable)
