"""Stopping a fit whose data need a rule, with the rule to paste."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from smmissing.data.cleaning import without_codes
from smmissing.data.codes import find_codes
from smmissing.data.computed import find_computed
from smmissing.data.findings import Finding
from smmissing.data.rules import Derived, MissingCodes, OnlyIf, Rule, show_rules
from smmissing.data.skips import find_skips
from smmissing.data.source import Source
from smmissing.data.unnamed import find_unnamed_filters, find_unnamed_inputs
from smmissing.errors import DataError, DataWarning, FormulaError, warn

_MOST_DESCRIBED = 6
_ADVICE = {
    MissingCodes: "Values that are real need the rule smm.missing_codes(), with no codes.",
    OnlyIf: (
        "If the value does not exist in those rows, only_if leaves them blank, or gives them a value such as "
        "otherwise=0. If it exists but was not measured, the data cannot say what it was: leave out those "
        "rows or that column, or state smm.missing_codes(None) to impute it from the other rows."
    ),
    Derived: "Imputed apart from its inputs, a computed column would bias the fit.",
    type(None): (
        "Give a computed column the rule smm.derived('...'), or drop it and write it in the formula. To "
        "impute it all the same, state smm.missing_codes(None)."
    ),
}


def code_findings(source: Source, names: Iterable[str]) -> list[Finding]:
    """Return the codes for missing in those of `names` for which the user has stated none."""
    found = []
    for name in names:
        stated = [rule.codes for rule in source.rules.get(name, ()) if isinstance(rule, MissingCodes)]
        if (not stated or stated[0] == (None,)) and (finding := find_codes(source.variable(name))):
            found.append(finding)
    return found


def gap_findings(
    source: Source,
    names: Sequence[str],
    targets: Collection[str] | None = None,
    nominal: Collection[str] = (),
) -> list[Finding]:
    """Return the computed columns among `names`, and the skip patterns of `targets` (by default, all)."""
    names = [
        name for name in names if name not in source.limit_columns and not source.variable(name).is_empty
    ]
    unstated = [name for name in names if not _has_stated_blanks(source.rules.get(name, ()))]
    computed = {each.column: each for each in find_computed(source, names) if each.column in unstated}
    chosen = [name for name in unstated if targets is None or name in targets]
    skips = {
        each.column: each
        for each in find_skips(source, chosen, [v for v in names if v not in computed], nominal)
    }
    for name, finding in computed.items():
        # What is computed from a skipped column is skipped with it.
        if name not in skips or not any(each in skips and skips[each].is_certain for each in finding.reads):
            skips[name] = finding
    return [skips[name] for name in names if name in skips]


def all_findings(source: Source, names: Sequence[str], targets: Sequence[str]) -> list[Finding]:
    """Return what calls for a rule in `targets`, given `names`. Codes are blanked before gaps are judged."""
    found = code_findings(source, targets)
    for finding in found:
        if (
            finding.is_certain
            and isinstance(finding.rule, MissingCodes)
            and finding.column not in source.rules
        ):
            source = source.with_column(
                finding.column, without_codes(source.column(finding.column), finding.rule.codes)
            )
    return found + [each for each in gap_findings(source, names, targets) if each.column in targets]


def _has_stated_blanks(rules: Iterable[Rule]) -> bool:
    return any(isinstance(rule, Derived) or None in getattr(rule, "codes", ()) for rule in rules)


def require_well_coded(source: Source, names: Iterable[str], nominal: Collection[str] = ()) -> None:
    """Refuse unmistakable codes for missing, and warn of likely ones, or any used as a category."""
    found = code_findings(source, names)
    _act(source, [replace(each, is_certain=False) if each.column in nominal else each for each in found])


def require_imputable(
    source: Source,
    names: Sequence[str],
    targets: Collection[str] | None = None,
    nominal: Collection[str] = (),
) -> None:
    """Refuse to impute blanks that are no missing values, or columns that are computed from others.

    `nominal` names the numeric columns that are used as categories.
    """
    for name in names if targets is not None else ():
        if outside := [each for each in source.inputs([name]) if each not in names]:
            raise FormulaError(
                f"{name!r} has a value only for some values of the outcome {outside[0]!r}, so it cannot "
                "help to predict it. Leave it out."
            )
    # A bootstrap resample is not screened again: its repeated rows would make chance look telling.
    if np.bincount(source.rows).max() == 1:
        findings = gap_findings(source, names, targets, nominal)
        if targets is not None and not findings:
            unstated = [name for name in targets if not _has_stated_blanks(source.rules.get(name, ()))]
            findings = find_unnamed_filters(source, unstated, names)
        _act(source, findings if targets is None else [_with_zero(source, each) for each in findings])


def _with_zero(source: Source, finding: Finding) -> Finding:
    """Suggest a zero for a skipped covariate, since a blank would remove its rows from the fit."""
    variable = source.variable(finding.column)
    if isinstance(finding.rule, OnlyIf) and variable.levels is None and variable.examples.min() >= 0:
        return replace(finding, rule=replace(finding.rule, otherwise=finding.rule.otherwise or 0))
    return finding


def require_unfilled(source: Source, names: Sequence[str]) -> None:
    """Refuse a computed column whose value was made up where its input is missing, for any method."""
    found = find_computed(source, names, filled_only=True) or find_unnamed_inputs(source, names)
    _act(source, [each for each in found if not _has_stated_blanks(source.rules.get(each.column, ()))])


def suggested_rules(source: Source, findings: Iterable[Finding]) -> dict[str, tuple[Rule, ...]]:
    """Return the rules of the columns in `findings`, with the suggested ones added."""
    rules: dict[str, dict[type, Rule]] = {}
    for finding in findings:
        if finding.rule is not None:
            own = rules.setdefault(finding.column, {type(r): r for r in source.rules.get(finding.column, ())})
            own[type(finding.rule)] = finding.rule
    return {name: tuple(own.values()) for name, own in rules.items()}


def _act(source: Source, findings: Sequence[Finding]) -> None:
    if certain := [finding for finding in findings if finding.is_certain]:
        raise DataError(_explain(source, certain))
    if findings:
        warn(_explain(source, findings), DataWarning)


def _explain(source: Source, findings: Sequence[Finding]) -> str:
    lines = [finding.text for finding in findings[:_MOST_DESCRIBED]]
    if len(findings) > _MOST_DESCRIBED:
        lines.append(f"smm.describe(data) lists {len(findings) - _MOST_DESCRIBED} more.")
    if rules := suggested_rules(source, findings):
        lines.append(f"Check this, and pass it:\n    {show_rules(rules)}")
    return "\n".join([*lines, *dict.fromkeys(_ADVICE[type(finding.rule)] for finding in findings)])
