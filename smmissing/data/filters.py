"""The rule `only_if`: a filter question, and the follow-up that it guards."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from smmissing.data.cleaning import filled
from smmissing.data.columns import Variable
from smmissing.data.expression import Expression, Values
from smmissing.data.limits import Limits, Requirement, evenly_spread
from smmissing.data.names import columns_named
from smmissing.data.recipes import Condition, Skip
from smmissing.data.rules import OnlyIf
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError

_CANDIDATES = 200


def _conjuncts(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        yield from (part for value in node.values for part in _conjuncts(value))
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (*_conjuncts(node.left), *_conjuncts(node.right))
    else:
        yield node


def compile_condition(code: str, source: Source) -> list[Expression]:
    """Return the parts that must all be true. Whoever skips a question skips those that depend on it."""
    parts: dict[str, Expression] = {}
    for text in map(ast.unparse, _conjuncts(ast.parse(code.strip(), mode="eval").body)):
        columns = columns_named(text, source)
        for name in columns:
            source.variable(name).require_well_read()
            if source.variable(name).stays_blank and len(columns) > 1:
                raise FormulaError(
                    f"The condition {text!r} reads {name!r}, which is blank where it is skipped. Give its "
                    "rule a value for these rows, as in only_if(..., otherwise=0)."
                )
        part = Expression(text, source)
        if part.levels is None and np.isin(part.observed[np.isfinite(part.observed)], (0, 1)).all():
            part = Expression(f"({text}) == 1", source)
        if part.levels != (False, True) or not part.is_rowwise:
            raise FormulaError(
                f"The condition {text!r} must be true or false in each row, as 'smoker == 1' is."
            )
        if outer := _outer_condition(part, source):
            parts.update((each.name, each) for each in compile_condition(outer, source))
        parts[part.name] = part.as_written() if outer else part
    return list(parts.values())


def _outer_condition(part: Expression, source: Source) -> str | None:
    """Return the condition of the one column that `part` reads, if `part` is false wherever that is."""
    name, *others = part.columns
    variable = source.variable(name)
    rule = next((rule for rule in source.rules.get(name, ()) if isinstance(rule, OnlyIf)), None)
    if others or rule is None or variable.skipped is None or not variable.skipped.any():
        return None
    return rule.condition if variable.stays_blank or not part.observed[variable.skipped].any() else None


def truth(parts: Sequence[Expression]) -> np.ndarray:
    """Return 1 where all the parts are true, 0 where any is false, and -1 where that is unknown."""
    observed = np.array([part.observed for part in parts])
    return np.where((observed == 0).any(axis=0), 0, observed.min(axis=0))


def apply_only_if(source: Source, name: str, rule: OnlyIf) -> Source:
    """Fill in the rows that skip `name`, and hold an unknown filter to the answers that were recorded."""
    parts = compile_condition(rule.condition, source)
    state, condition, recorded = truth(parts), Condition(tuple(parts)), ~source.variable(name).missing
    source.variable(name).require_well_read()
    if isinstance(rule.otherwise, str) and source.variable(name).levels is None:
        raise DataError(f"Column {name!r} holds numbers, so its rule needs one too: {rule}.")
    if rule.otherwise is not None:
        source = source.with_column(
            name, filled(source.column(name), (state == 0) & ~recorded, rule.otherwise)
        )
    variable = source.variable(name)
    otherwise = _code(variable, rule)
    is_otherwise = recorded & (variable.values == otherwise)
    if (wrong := recorded & ~is_otherwise & (state == 0)).any():
        shown = source.column(name)[wrong].tolist()[0]
        raise DataError(
            f"Column {name!r} has a value in {source.name_rows(wrong)} where {rule.condition!r} is false, "
            f"{shown!r} in the first. Correct the rule or these rows. If that value means 'does not apply', "
            "give it as otherwise=, or add it to the column's smm.missing_codes()."
        )
    # With the filter unknown, a recorded zero may be an answer, or may have been filled in for a skip.
    doubtful = is_otherwise & (state < 0)
    is_answer, is_filled_in = (is_otherwise & (state == 1)).any(), (is_otherwise & (state == 0)).any()
    gaps = np.sum([source.variable(column).missing for column in condition.inputs], axis=0)
    is_ambiguous = (is_answer and is_filled_in and doubtful.any()) or (
        not is_answer and (gaps[doubtful] > 1).any()
    )
    fails = doubtful & (not is_answer and not is_ambiguous)
    holds = recorded & (state < 0) & ~(doubtful & (is_ambiguous or not is_answer))
    for part in parts:
        source = _require(source, name, Condition((part,)).holds, part.variables, holds & (part.observed < 0))
    source = _require(source, name, condition.fails, condition.inputs, fails)

    skipped, values = (state == 0) | fails, variable.values
    least = float(values[recorded & ~is_otherwise].min(initial=np.inf))
    if rule.otherwise is None or np.isnan(otherwise):
        answers = np.sort(values[recorded])
        otherwise = answers[len(answers) // 2] if len(answers) else 0.0
        values = np.where(skipped, otherwise, values)
    elif variable.levels is None and not is_answer and otherwise < least < np.inf:
        # No smoker reports zero cigarettes, so none is given zero.
        variable = replace(variable, bounds=(otherwise + 1e-6 * (least - otherwise), None))
    # Where the rows that skip cannot be told from the rest, the column's own model covers them all.
    variable = replace(variable, values=values, skipped=None if is_ambiguous else skipped)
    source = source.holding(replace(variable, stays_blank=rule.otherwise is None))
    if np.isnan(values).any() and (rule.otherwise is not None or (state < 0).any()):
        source.recipes = {**source.recipes, name: Skip(name, condition, otherwise)}
    return _with_evidence(source, name, condition, state < 0, recorded)


def conditions_of(source: Source, columns: Sequence[str]) -> list[str]:
    """Return the conditions under which an analysis's `columns` are not blank: it is about those rows."""
    conditions = []
    for variable in (source.variable(name) for name in columns if source.variable(name).stays_blank):
        rule = next(rule for rule in source.rules[variable.name] if isinstance(rule, OnlyIf))
        for other in (source.variable(k) for k in source.rule_inputs[variable.name] if k in columns):
            if len(np.unique(other.values[variable.answered & ~other.missing])) == 1:
                raise DataError(
                    f"Under {rule}, {variable.name!r} is blank in {source.name_rows(variable.blank)}, and in "
                    f"the others {other.name!r} is constant. Give the rule a value for the rows that skip "
                    "it, such as otherwise=0."
                )
        conditions += [part.name for part in compile_condition(rule.condition, source)]
    return conditions


def after_filters(source: Source, names: Sequence[str]) -> Source:
    """Return a source in which each follow-up question among `names` is missing wherever its filter is.

    Weighting needs this order: whether such a row has an answer depends on the filter's unseen value.
    """
    for name in names:
        if isinstance(recipe := source.recipes.get(name), Skip):
            unknown = source.any_missing(recipe.filters)
            source = source.with_values(name, np.where(unknown, np.nan, source.variable(name).values))
    return source


def _code(variable: Variable, rule: OnlyIf) -> float:
    """Return the value `otherwise` in the variable's coding; NaN if there is none."""
    if rule.otherwise is None:
        return np.nan
    if variable.levels is not None:
        return variable.levels.index(rule.otherwise) if rule.otherwise in variable.levels else np.nan
    return float(rule.otherwise)


def _require(
    source: Source,
    answer: str,
    holds: Callable[[Values], np.ndarray],
    inputs: Sequence[str],
    rows: np.ndarray,
) -> Source:
    """Restrict the missing ones of `inputs`, in the marked rows, to values for which `holds` is true."""
    variables = {name: source.variable(name) for name in inputs}
    if (several := rows & (np.sum([v.missing for v in variables.values()], axis=0) > 1)).any():
        raise DataError(
            f"{answer!r} has a value in {source.name_rows(several)} that lack more than one of its filter's "
            f"columns, {', '.join(inputs)}. Fill in one of these, or blank {answer!r} there."
        )
    for name, variable in variables.items():
        if not len(at := np.flatnonzero(rows & variable.missing)):
            continue
        others = {other: v.values for other, v in variables.items() if other != name}
        limits = variable.limits or Limits.unrestricted(len(source))
        requirement = Requirement(name, holds, rows & variable.missing, others)
        limits = replace(limits, requirements=(*limits.requirements, requirement), start=limits.start.copy())
        known = variable.provisional[~np.isnan(variable.provisional)]
        candidates = np.unique(known)
        if len(candidates) > _CANDIDATES:
            candidates = np.quantile(known, np.linspace(0, 1, _CANDIDATES), method="nearest")
        allowed = limits.contains(candidates, at[:, None]).cumsum(axis=1)
        if not allowed[:, -1].all():
            stuck = np.isin(np.arange(len(source)), at[allowed[:, -1] == 0])
            raise DataError(
                f"In {source.name_rows(stuck)}, no value of {name!r} agrees with {answer!r} and the other "
                "columns that it guards. Correct the rules or these rows."
            )
        limits.start[at] = candidates[
            (allowed > (evenly_spread(len(at)) * allowed[:, -1])[:, None]).argmax(axis=1)
        ]
        source = source.holding(replace(variable, limits=limits))
    return source


def _with_evidence(
    source: Source, name: str, condition: Condition, unknown: np.ndarray, recorded: np.ndarray
) -> Source:
    """Add a variable for whether the follow-up was answered, in the rows whose filter is unknown.

    If some of these rows have an answer, a blank in the others suggests a skip. An imputation that ignored
    this would let too many through the filter, so the answer's presence is modelled too.
    """
    if not (recorded & unknown).any():
        return source
    label = next((key for key, other in source.evidence.items() if other.code == condition.code), None)
    if label is None:
        source, label = source.with_variable(f"{name}_recorded", np.zeros(len(source)))
    values = np.fmax(source.variable(label).values, recorded & unknown)
    source = source.holding(Variable(label, values, skipped=~unknown))
    source.evidence = {**source.evidence, label: condition}
    return source
