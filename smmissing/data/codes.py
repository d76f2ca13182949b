"""Values that look like codes for a missing one, such as -999, or 8 and 9 on a scale of 1 to 5."""

from __future__ import annotations

import numpy as np

from smmissing.data.columns import MISSING_WORDS, Variable
from smmissing.data.findings import Finding
from smmissing.data.rules import MissingCodes

_REPEATED = [float(digit * n) for digit in "789" for n in range(2, 10)]
_NINES = [float("9" * n + last) for n in range(1, 9) for last in "5678"]
_LARGE = np.array([*_REPEATED, *_NINES, 99.9, 999.9, 9999.9, 99.99, 999.99])
_SMALL = np.array([7.0, 8.0, 9.0, *range(-9, 0)])
# "NA" may be North America, and a refusal may be kept as a category on purpose.
_PERHAPS_MISSING = {"na", "n/a", "?", "refused", "don't know", "dont know", "do not know", "no answer"}
_MOST_SCALE_POINTS = 11


def find_codes(variable: Variable) -> Finding | None:
    """Return the values of a column that are probably no values at all."""
    if variable.levels is not None:
        return None if variable.misread else _find_words(variable)
    values = variable.values[variable.answered]
    if not len(values):
        return None
    if not any(abs(end).round(3) in _LARGE or end in _SMALL for end in (values.min(), values.max())):
        return None
    distinct, counts = np.unique(values.round(3), return_counts=True)
    is_large = np.isin(np.abs(distinct), _LARGE)
    for is_code in (
        is_large | np.isin(distinct, _SMALL),
        is_large | np.isin(distinct, _SMALL[_SMALL < 0]),
        is_large,
    ):
        if (real := np.flatnonzero(~is_code)).size and (
            found := _judge(variable, distinct, counts, real[0], real[-1])
        ):
            return found
    return None


def _judge(
    variable: Variable, distinct: np.ndarray, counts: np.ndarray, first: int, last: int
) -> Finding | None:
    """Judge the values outside positions `first` to `last`, all of which have the look of codes."""
    # An age of 88 or a score of 7 is real when the other values lead up to it.
    step = max(np.diff(distinct[first : last + 1]).max(initial=0), 1.0)
    while last + 1 < len(distinct) and distinct[last + 1] - distinct[last] <= step:
        last += 1
    while first > 0 and distinct[first] - distinct[first - 1] <= (
        1 if distinct[first - 1] < 0 <= distinct[first] else step
    ):
        first -= 1
    real, sizes = distinct[first : last + 1], counts[first : last + 1]
    outside = np.r_[:first, last + 1 : len(distinct)]
    if not len(outside) or len(real) < 2 or sizes.sum() < 10:
        return None
    codes, span = distinct[outside], np.ptp(real)
    gaps = np.maximum(codes - real[-1], real[0] - codes)
    is_large, is_repeated = np.abs(codes) > 10, counts[outside] > 1
    has_wrong_sign = (codes < 0) & (real[0] >= 0)
    is_scale = (
        len(real) <= _MOST_SCALE_POINTS and (np.diff(real) == 1).all() and real[0] <= 1 and sizes[-1] >= 5
    )
    # The rarer a value, the further out it must lie: an outlier recurs when rows are resampled or matched.
    reach = span * np.maximum(10 / counts[outside] ** 1.5, 1)
    certain = is_large & ((gaps > reach) | (is_repeated & has_wrong_sign))
    certain |= ~is_large & is_repeated & has_wrong_sign & (gaps > 3 * span)
    # A point mass stands out from a tail, whose values come singly.
    stands_out = (counts[outside] >= (3 if is_scale else 5)) & (
        is_large | (counts[outside] < counts.sum() / 3)
    )
    likely = stands_out & np.where(
        codes > 0, is_scale | (is_large & (gaps > span / 4)), has_wrong_sign & (gaps > 1)
    )
    if not (certain | likely).any():
        return None
    listed = outside[certain | likely | (is_large & (gaps > span))]
    total = int(counts[listed].sum())
    rule = MissingCodes(tuple(int(code) if code % 1 == 0 else code for code in distinct[listed].tolist()))
    shown = ", ".join(map(str, rule.codes))
    text = (
        f"Column {variable.name!r} holds {shown} in {total} row{'s' * (total > 1)}, "
        f"{'far outside' if certain.any() else 'apart from'} its other values ({real[0]:g} to {real[-1]:g})."
    )
    return Finding(variable.name, text, rule, bool(certain.any()))


def _find_words(variable: Variable) -> Finding | None:
    spelt = {
        level: level.casefold().replace("\u2019", "'")
        for level in variable.levels or ()
        if isinstance(level, str)
    }
    words = [level for level, plain in spelt.items() if plain in (MISSING_WORDS | _PERHAPS_MISSING) - {"-"}]
    if not words:
        return None
    count = np.isin(variable.values, [(variable.levels or ()).index(word) for word in words]).sum()
    text = f"Column {variable.name!r} has the level {', '.join(map(repr, words))} in {count} rows."
    is_certain = any(spelt[word] in (".", "nan", "<na>", "#n/a") for word in words)
    return Finding(variable.name, text, MissingCodes(tuple(words)), is_certain)
