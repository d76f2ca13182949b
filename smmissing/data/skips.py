"""Skip patterns: a column that is never observed at some values of another."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc, gammaln

from smmissing.data.columns import Variable
from smmissing.data.design import quote
from smmissing.data.findings import Finding
from smmissing.data.rules import OnlyIf
from smmissing.data.source import Source

# The chance of any false alarm, when values are missing completely at random.
_LEVEL = 1e-4
_MOST_CODES = 12
# A rarer level may borrow from the other levels, if these are alike.
_RARE = 0.15
# A gap at one value of a number, in a smaller share of the rows, is no more than suggestive.
_SLIGHT = 0.05
# So many levels, such as firms or countries, show how far one more is likely to differ.
_MANY_LEVELS = 10
_FEWEST_ROWS, _FEWEST_IN_RANGE, _MOST_YEARS = 8, 25, 400


@dataclass(frozen=True, eq=False)
class _Filter:
    """A column's distinct values in order. `codes` has each row's position among them, counted from one."""

    variable: Variable
    distinct: np.ndarray
    codes: np.ndarray
    sizes: np.ndarray
    is_nominal: bool

    @classmethod
    def of(cls, variable: Variable, is_nominal: bool) -> _Filter:
        known = ~(variable.missing | variable.blank)
        distinct, positions, sizes = np.unique(
            variable.values[known], return_inverse=True, return_counts=True
        )
        codes = np.zeros(len(known), dtype=np.intp)
        codes[known] = positions + 1
        return cls(variable, distinct, codes, sizes, is_nominal or variable.levels is not None)

    def label(self, position: int) -> object:
        value, levels = float(self.distinct[position]), self.variable.levels
        return levels[int(value)] if levels is not None else int(value) if value % 1 == 0 else value


class _Gap(NamedTuple):
    """The positions among a filter's values at which the target is never observed."""

    log_chance: float
    by: _Filter
    empty: np.ndarray
    is_range: bool
    is_certain: bool = True


def find_skips(
    source: Source, targets: Sequence[str], names: Sequence[str], nominal: Collection[str] = ()
) -> list[Finding]:
    """Return, for each incomplete target, the one of `names` that best shows it to be skipped."""
    variables = [
        v for v in map(source.variable, targets) if v.missing.sum() >= _FEWEST_ROWS and v.answered.any()
    ]
    if not variables:
        return []
    ends = {name: None if name in nominal else _extreme_rows(source.variable(name)) for name in names}
    filters = cache(lambda name: _Filter.of(source.variable(name), name in nominal))
    limit, found = np.log(_LEVEL / len(variables) / len(names)), []
    for target in variables:
        lacking = np.isnan(target.provisional)
        has_answer = ~lacking & ~_skipped(target)
        answered = np.flatnonzero(has_answer)
        suspects = (
            filters(name)
            for name, rows in ends.items()
            if name != target.name and (rows is None or not has_answer[rows].any(axis=1).all())
        )
        gaps = [
            gap
            for by in suspects
            for gap in _gaps(by, by.codes[answered], by.codes[lacking])
            if gap.log_chance < limit and not _may_borrow(target, gap, answered)
        ]
        if gaps:
            found.append(_describe(source, target, _clearest(gaps), lacking))
    return found


def _extreme_rows(variable: Variable) -> np.ndarray | None:
    """Return the lowest and the highest few rows of a measurement, whose gaps can lie only at its ends."""
    rows = np.flatnonzero(~(variable.missing | variable.blank))
    if variable.levels is not None or len(np.unique(variable.values[rows[:1000]])) <= _MOST_CODES:
        return None
    order = np.argpartition(variable.values[rows], [_FEWEST_ROWS - 1, len(rows) - _FEWEST_ROWS])
    return rows[np.array([order[:_FEWEST_ROWS], order[-_FEWEST_ROWS:]])]


def _clearest(gaps: Sequence[_Gap]) -> _Gap:
    """Of the filters that explain about the most, the one with the fewest values is the question asked."""
    gaps = [gap for gap in gaps if gap.is_certain] or gaps
    least = min(gap.log_chance for gap in gaps)
    near = [gap for gap in gaps if gap.log_chance <= 0.95 * least]
    return min(near, key=lambda gap: (gap.is_range, len(gap.by.distinct), gap.log_chance))


def _skipped(variable: Variable) -> np.ndarray:
    return np.zeros(len(variable.values), dtype=bool) if variable.skipped is None else variable.skipped


def _log_choose(n: np.ndarray | int, k: np.ndarray | int) -> np.ndarray:
    return np.asarray(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))


def _gaps(by: _Filter, answered: np.ndarray, lacking: np.ndarray) -> Iterator[_Gap]:
    """Yield the sets of values without an answer, with their hypergeometric chance of having none."""
    seen, unseen = (np.bincount(codes, minlength=len(by.distinct) + 1)[1:] for codes in (answered, lacking))
    empty, total = (seen == 0) & (unseen > 0), int(seen.sum() + unseen.sum())
    if not empty.any() or not seen.any():
        return

    def chance(count: np.ndarray | int) -> np.ndarray:
        return _log_choose(int(unseen.sum()), count) - _log_choose(total, count)

    if by.is_nominal or len(by.distinct) <= _MOST_CODES:
        # Each level must tell by itself, since among many small ones some are empty by chance.
        telling = empty & (unseen >= _FEWEST_ROWS)
        if telling.any():
            search = np.log(len(by.distinct))
            together = chance(int(unseen[empty].sum())) + _log_choose(len(empty), int(empty.sum()))
            if chance(unseen[telling].max()) + search < np.log(0.01):
                is_certain = by.is_nominal or len(empty) == 2 or unseen[empty].sum() > _SLIGHT * total
                yield _Gap(float(together), by, np.flatnonzero(empty), False, bool(is_certain))
        return
    first, last = np.flatnonzero(seen)[[0, -1]]
    for side, edge, inner in (
        (np.arange(first), first - 1, slice(first, None)),
        (np.arange(last + 1, len(seen)), last + 1, slice(last, None, -1)),
    ):
        if (count := int(unseen[side].sum())) < _FEWEST_ROWS:
            continue
        # A filter makes a sharp edge, where a chance of response that fades away makes none.
        near = np.searchsorted(np.cumsum((seen + unseen)[inner]), min(count, 40)) + 1
        is_sharp = (
            seen[inner][:near].sum()
            >= 0.75 * seen.sum() / (total - count) * (seen + unseen)[inner][:near].sum()
        )
        if is_sharp and seen[inner][:near].sum() >= _FEWEST_ROWS:
            is_large = count >= max(_RARE * total, _FEWEST_IN_RANGE)
            # Filters ask for an age or a year. A cut in a measurement may be no more than a steep slope.
            is_whole = np.ptp(by.distinct) <= _MOST_YEARS and not (by.distinct % 1).any()
            if len(side) == 1 and by.distinct[edge] == 0:
                yield _Gap(float(chance(count)), by, side, False, count > _SLIGHT * total)
            elif is_whole and count >= _FEWEST_IN_RANGE:
                yield _Gap(float(chance(count)), by, side, True, is_large)
            elif is_large and not _fades(seen[inner], unseen[inner], int(near)):
                yield _Gap(float(chance(count)), by, side, True, False)


def _fades(seen: np.ndarray, unseen: np.ndarray, near: int) -> bool:
    """Whether answers are rarer at the first `near` values than at the rest, by Fisher's exact test."""
    answers, gaps, size = int(seen.sum()), int(unseen.sum()), int((seen + unseen)[:near].sum())
    counts = np.arange(unseen[:near].sum(), min(gaps, size) + 1)
    ways = _log_choose(gaps, counts) + _log_choose(answers, size - counts)
    return bool(np.exp(ways - _log_choose(answers + gaps, size)).sum() < 0.05)


def _may_borrow(target: Variable, gap: _Gap, answered: np.ndarray) -> bool:
    """Whether the other values of the filter show what the target would be at the empty ones."""
    by, codes = gap.by, gap.by.codes[answered]
    values, codes = target.provisional[answered][codes > 0], codes[codes > 0]
    sizes = np.bincount(codes)
    count = np.count_nonzero(sizes)
    if by.is_nominal and count >= _MANY_LEVELS:
        return True
    if gap.is_range or count < 2 or by.sizes[gap.empty].sum() > _RARE * by.sizes.sum():
        return False
    if not by.is_nominal:
        # A number has a trend to follow, unless its empty value is the zero that says "none".
        return not (len(gap.empty) == 1 and by.distinct[gap.empty[0]] == 0)
    scores = (
        [values] if target.levels is None else [(values == k) * 1.0 for k in np.unique(values)[:_MOST_CODES]]
    )
    for score in scores:
        score = score - score.mean()
        between = (np.bincount(codes, score) ** 2 / np.maximum(sizes, 1)).sum()
        within, spare = score @ score - between, len(score) - count
        is_large = between - (count - 1) * within / max(spare, 1) > 0.02 * (score @ score)
        if spare < 1 or (
            is_large
            and fdtrc(count - 1, spare, between / (count - 1) * spare / max(within, 1e-12 * between))
            < 1e-3 / len(scores)
        ):
            return False
    return True


def _describe(source: Source, target: Variable, gap: _Gap, lacking: np.ndarray) -> Finding:
    by, name = gap.by, quote(gap.by.variable.name)
    others = np.setdiff1d(np.arange(len(by.distinct)), gap.empty)
    if (
        not by.is_nominal
        and len(others) > 1
        and (gap.empty.max() < others[0] or gap.empty.min() > others[-1])
    ):
        is_low = gap.empty[0] < others[0]
        edge = by.label(others[0] if is_low else others[-1])
        where, condition = (
            (f"{name} < {edge}", f"{name} >= {edge}") if is_low else (f"{name} > {edge}", f"{name} <= {edge}")
        )
        if is_low and len(gap.empty) == 1:
            where, condition = f"{name} == {by.label(0)}", f"{name} > {by.label(0)}"
    else:
        without, having = ([by.label(k) for k in positions] for positions in (gap.empty, others))
        where = f"{name} == {without[0]!r}" if len(without) == 1 else f"{name} is one of {without[:8]}"
        if len(having) <= len(without):
            condition = f"{name} == {having[0]!r}" if len(having) == 1 else f"{name} in {having}"
        else:
            condition = f"{name} != {without[0]!r}" if len(without) == 1 else f"{name} not in {without}"
    rows = lacking & np.isin(by.codes, gap.empty + 1)
    stated = next((rule for rule in source.rules.get(target.name, ()) if isinstance(rule, OnlyIf)), None)
    rule = (
        OnlyIf(condition)
        if stated is None
        else replace(stated, condition=f"({stated.condition}) and {condition}")
    )
    return Finding(
        target.name,
        f"Column {target.name!r} is never observed where {where}: {source.name_rows(rows)}.",
        rule,
        gap.is_certain,
    )
