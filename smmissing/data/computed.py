"""Columns that were computed from incomplete ones: powers, products, ratios, sums and thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from smmissing.data.columns import Variable
from smmissing.data.design import quote
from smmissing.data.findings import Finding
from smmissing.data.rules import Derived
from smmissing.data.source import Source

_ROWS_TO_INSPECT = 400
_FEWEST_ROWS, _FEWEST_DISTINCT = 24, 8
_MOST_LEVELS = 12
# Pairs are searched only around the inputs whose gaps are most like the column's.
_MOST_ROOTS = 6
#: The unexplained share of variance that the rounding of a saved file can account for.
_ROUNDING = 1e-4
Columns = Mapping[str, np.ndarray]

_OF_ONE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "{}": lambda x: x,
    "{} ** 2": np.square,
    "{} ** 3": lambda x: x**3,
    "np.log({})": np.log,
    "np.log1p({})": np.log1p,
    "np.sqrt({})": np.sqrt,
    "np.exp({})": np.exp,
    "1 / {}": np.reciprocal,
}
_OF_TWO: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "{0} * {1}": np.multiply,
    "{0} / {1}": np.divide,
    "{1} / {0}": lambda x, z: z / x,
    "{0} / {1} ** 2": lambda x, z: x / z**2,
    "{1} / {0} ** 2": lambda x, z: z / x**2,
}


def find_computed(source: Source, names: Sequence[str], filled_only: bool = False) -> list[Finding]:
    """Return the columns among `names` that follow from an incomplete one, and would be imputed apart.

    Such a column is missing wherever its input is, or holds one value there, as ``bmi >= 30`` is False.
    `filled_only` asks for the second kind alone.
    """
    variables = [v for v in map(source.variable, names) if v.name not in source.recipes and not v.stays_blank]
    numbers = {v.name: v.values for v in variables if v.levels is None or v.is_boolean}
    gaps = {name: np.flatnonzero(np.isnan(values)) for name, values in numbers.items()}
    gaps = dict(sorted(((k, rows) for k, rows in gaps.items() if len(rows)), key=lambda item: -len(item[1])))
    found: dict[str, Finding] = {}
    # Of two columns that determine each other, the later one in a file is the computed one.
    for variable in reversed(variables):
        roots = [
            k
            for k, rows in gaps.items()
            if k != variable.name and k not in found and _is_uniform(variable.values[rows])
        ]
        roots = [root for root in roots if not (filled_only and np.isnan(variable.values[gaps[root][0]]))]
        # A few inconsistent cells cannot move an estimate by much of its standard error.
        is_slight = 0 < variable.missing.sum() <= np.sqrt(len(source)) / 4
        if (
            not roots
            or is_slight
            or any(isinstance(rule, Derived) for rule in source.rules.get(variable.name, ()))
        ):
            continue
        others = {
            name: values for name, values in numbers.items() if name != variable.name and name not in found
        }
        with np.errstate(all="ignore"):
            explained = _explain(variable, roots, others)
        if explained is not None:
            code, read = explained
            found[variable.name] = _describe(source, variable, code, read, roots)
    return list(reversed(found.values()))


def _is_uniform(values: np.ndarray) -> bool:
    if np.isnan(values[0]):
        return bool(np.isnan(values[:20]).all() and np.isnan(values).all())
    return bool((values[:20] == values[0]).all() and (values == values[0]).all())


def _describe(
    source: Source, variable: Variable, code: str | None, read: Sequence[str], roots: Sequence[str]
) -> Finding:
    root = next(name for name in read if name in roots)
    lacking = source.variable(root).missing
    held = "is missing" if variable.missing[lacking].all() else "holds one value"
    text = (
        f"Column {variable.name!r} is a function of {' and '.join(map(repr, read))}, and {held} in the "
        f"{source.name_rows(lacking)} where {root!r} is missing."
    )
    return Finding(variable.name, text, None if code is None else Derived(code), reads=tuple(read))


def _sample(rows: np.ndarray) -> np.ndarray:
    positions = np.flatnonzero(rows)
    return positions[:: len(positions) // _ROWS_TO_INSPECT + 1]


def _explain(
    variable: Variable, roots: Sequence[str], others: Columns
) -> tuple[str | None, list[str]] | None:
    """Return code that gives the variable, if any is known, and the columns that it follows from."""
    values, observed = variable.values, ~variable.missing
    is_few = len(np.unique(values[_sample(observed)])) <= _MOST_LEVELS
    lacked = [root for root in roots if not (observed & np.isnan(others[root])).any()]
    for root in roots if is_few else ():
        rows = observed & ~np.isnan(others[root])
        if rows.sum() < _FEWEST_ROWS:
            continue
        # One value in a handful of rows may be chance, and then it is true information about the input.
        held = values[np.isnan(others[root])]
        is_telling = root in lacked or np.mean(values[rows] == held[0]) ** len(held) < 1e-3
        if is_telling and (code := _steps(variable, values[rows], others[root][rows], quote(root))):
            return code, [root]
        if root in lacked and (code := _indicator(values[rows], others[root][rows], quote(root))):
            return code, [root]
    rows = _sample(observed)
    if variable.levels is not None or not lacked or len(rows) < _FEWEST_ROWS or np.ptp(values[rows]) == 0:
        return None
    target = values[rows]
    seen = {name: column[rows] for name, column in others.items()}
    seen = {name: x for name, x in seen.items() if not np.isnan(x).any() and np.ptp(x) > 0}
    lacked = [root for root in lacked if root in seen]
    if not lacked:
        return None
    for code, read, column in _candidates(target, lacked[:_MOST_ROOTS], seen):
        return _linear(target, {code: column}), read
    if total := _sum_of(target, lacked, seen):
        return _linear(target, {quote(name): seen[name] for name in total}), total
    for root in lacked[:_MOST_ROOTS]:
        if _is_smooth_function(target, seen[root]):
            return None, [root]
    return None


def _unexplained(target: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return one less the squared correlation of `target` with each row of `columns`."""
    centred, target = columns - columns.mean(axis=1, keepdims=True), target - target.mean()
    share = 1 - (centred @ target) ** 2 / np.einsum("kn,kn->k", centred, centred) / (target @ target)
    return np.where(np.isfinite(share), share, 1.0)


def _candidates(
    target: np.ndarray, roots: Sequence[str], seen: Columns
) -> Iterator[tuple[str, list[str], np.ndarray]]:
    """Yield the simple functions of one or two columns that give `target`, the simplest first."""
    names, matrix = list(seen), np.array(list(seen.values()))
    for root in roots:
        columns = np.array([function(seen[root]) for function in _OF_ONE.values()])
        shares = _unexplained(target, columns)
        best = 0 if shares[0] < 1e-12 else int(shares.argmin())
        if shares[best] < _ROUNDING and _is_rounding(target, columns[best][None]):
            yield list(_OF_ONE)[best].format(quote(root)), [root], columns[best]
    for root in roots:
        for pattern, function in _OF_TWO.items():
            columns = function(seen[root], matrix)
            best = int((shares := _unexplained(target, columns)).argmin())
            if shares[best] < 10 * _ROUNDING and _is_rounding(target, columns[best][None]):
                yield pattern.format(quote(root), quote(names[best])), [root, names[best]], columns[best]


def _fit(target: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares slopes on the rows of `columns`, and the residuals."""
    centred = columns - columns.mean(axis=1, keepdims=True)
    scale = np.linalg.norm(centred, axis=1)
    slopes = np.linalg.lstsq((centred / scale[:, None]).T, target - target.mean(), rcond=1e-7)[0] / scale
    return slopes, target - target.mean() - slopes @ centred


def _is_rounding(target: np.ndarray, columns: np.ndarray) -> bool:
    """Whether a linear function of `columns` gives every row. A correlation can come from one far row."""
    bulk = np.subtract(*np.quantile(np.unique(target), [0.75, 0.25]))
    return bool(np.abs(_fit(target, columns)[1]).max() < 0.04 * min(bulk, target.std()))


def _sum_of(target: np.ndarray, roots: Sequence[str], seen: Columns) -> list[str]:
    """Return the columns of which `target` is a sum or a mean, or else a difference."""
    for names in (list(roots), list(seen)):
        if not 1 < len(names) < len(target) / 2:
            continue
        columns = np.array([seen[name] for name in names])
        slopes, residuals = _fit(target, columns)
        if residuals.std() ** 2 < _ROUNDING * target.var():
            kept = np.abs(slopes) * columns.std(axis=1) > 0.01 * target.std()
            chosen = [name for name, keep in zip(names, kept, strict=True) if keep]
            # An item is its total less the other items, but it is the total that was computed.
            is_item = (slopes[kept] < 0).any() and (kept.sum() > 2 or target.min() >= 0)
            is_even = kept.sum() == 2 or np.ptp(slopes[kept]) < 0.02 * np.abs(slopes[kept]).max()
            if set(chosen) & set(roots) and is_even and not is_item and _is_rounding(target, columns[kept]):
                return chosen
    return []


def _linear(target: np.ndarray, parts: Columns) -> str:
    """Return code for the linear function of `parts` that gives `target`, in as few digits as will do."""
    columns = np.array(list(parts.values()))
    exact, residuals = _fit(target, columns)
    if (code := next(iter(parts))).startswith("np.log(") and abs(exact[0] * np.log(10) - 1) < 0.01:
        return _linear(target, {code.replace("log", "log10", 1): columns[0] / np.log(10)})
    tolerance = 2 * np.abs(residuals).max() + 1e-7 * target.std()
    for digits in (1, 2, 3, 4, 6, 8, 12):
        slopes = np.array([float(f"{slope:.{digits}g}") for slope in exact])
        rest = target - slopes @ columns
        shift = 0.0 if np.abs(rest).max() <= tolerance else float(f"{rest.mean():.{digits}g}")
        if np.abs(rest - shift).max() <= tolerance:
            break
    ranked = sorted(zip(slopes, parts, strict=True), key=lambda pair: pair[0] < 0)
    terms = [code if slope == 1 else f"{slope:.12g} * {code}" for slope, code in ranked]
    return " + ".join([*terms, *[f"{shift:.12g}"] * (shift != 0)]).replace("-1 * ", "-").replace("+ -", "- ")


def _steps(variable: Variable, target: np.ndarray, x: np.ndarray, name: str) -> str | None:
    """Return code for `target` if each of its values takes up one stretch of `x`, as a banded age does."""
    sample = slice(None, None, len(x) // _ROWS_TO_INSPECT + 1)
    for rows in (sample, slice(None)):
        order = np.lexsort((target[rows], x[rows]))
        ordered, at = target[rows][order], x[rows][order]
        cuts = np.flatnonzero(np.diff(ordered)) + 1
        if len(x) < _FEWEST_ROWS or len(cuts) >= len(np.unique(ordered)) or (at[cuts] == at[cuts - 1]).any():
            return None
    sizes = np.diff([0, *cuts, len(ordered)])
    if not len(cuts) or len(np.unique(x)) <= len(sizes) or np.sort(sizes)[:-1].sum() < _FEWEST_DISTINCT:
        return None
    labels = np.asarray(variable.decode(ordered[[0, *cuts]])).tolist()
    labels = [int(label) if isinstance(label, float) and label % 1 == 0 else label for label in labels]
    tests = [_threshold(name, at[cut - 1], at[cut]) for cut in cuts]
    if labels in ([0, 1], [1, 0]):
        return tests[0] if labels[1] else tests[0].replace(" >= ", " < ").replace(" > ", " <= ")
    if not all(isinstance(label, (str, int, float)) for label in labels):
        labels = [str(label) for label in labels]
    if len(tests) == 1:
        return f"np.where({tests[0]}, {labels[1]!r}, {labels[0]!r})"
    return f"np.select([{', '.join(tests[::-1])}], {labels[:0:-1]}, {labels[0]!r})"


def _indicator(target: np.ndarray, x: np.ndarray, name: str) -> str | None:
    """Return code for `target` if it is the dummy of one of the few values of `x`."""
    marked = x[target == 1]
    if len(marked) < _FEWEST_DISTINCT or (target != (x == marked[0])).any():
        return None
    return f"{name} == {marked[0]:g}" if 2 < len(np.unique(x)) <= _MOST_LEVELS else None


def _threshold(name: str, below: float, above: float) -> str:
    """Return a test that `above` passes and `below` fails, at the roundest number between them."""
    for power in range(15, -15, -1):
        for step in (5 * 10.0**power, 10.0**power):
            edge = float(f"{np.floor(above / step + 1e-9) * step:.12g}")
            if below <= edge <= above:
                return f"{name} {'>' if edge == below else '>='} {edge:.12g}"
    return f"{name} >= {above!r}"


def _is_smooth_function(target: np.ndarray, x: np.ndarray) -> bool:
    """Whether equal x give equal targets, and the target turns at most twice as x grows."""
    order = np.lexsort((target, x))
    steps, gaps = np.diff(target[order]), np.diff(x[order])
    directions = np.sign(steps[steps != 0])
    if (steps[gaps == 0] != 0).any() or len(directions) < _FEWEST_DISTINCT - 1:
        return False
    return int((directions[1:] != directions[:-1]).sum()) <= 2 * (len(directions) >= 2 * _FEWEST_DISTINCT)
