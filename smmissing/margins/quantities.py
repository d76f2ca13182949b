"""Which effects and margins were asked for."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from smmissing.data.counterfactual import is_step, variable_of
from smmissing.data.design import Design, Term
from smmissing.data.expression import Expression
from smmissing.errors import DataError, FormulaError, SizeLimitError

MOST_QUANTITIES = 2000
MOST_STEPS = 50


class Setting(NamedTuple):
    """Values that every row is given: of raw variables, and of whole factors."""

    values: Mapping[str, float]
    factors: Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Quantity:
    """A mean at `at`; its slope in `variable`; or its change between two `settings`, or its value at one.

    `terms` are those that move, `smooth` the factors that carry a slope, and `spread` the variable's sd.
    The quantities of one `group` are tested together.
    """

    name: str
    group: str
    at: Mapping[str, float] = field(default_factory=dict)
    terms: Sequence[Term] = ()
    settings: tuple[Setting, ...] | None = None
    variable: str = ""
    smooth: Sequence[str] = ()
    spread: float = 1.0


def is_categorical(design: Design, name: str) -> bool:
    return name in design.nominal or variable_of(design, name).levels is not None


def is_binary(design: Design, name: str) -> bool:
    values = variable_of(design, name).values
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def readers_of(design: Design, name: str) -> list[Expression]:
    """Return the factors that read a variable which is about to be changed."""
    if name not in design.variables:
        raise FormulaError(
            f"{name!r} is not a variable of the formula's right-hand side. Name raw columns, from: "
            f"{', '.join(design.variables) or '(there are none)'}."
        )
    readers = [e for e in design.expressions.values() if name in e.variables]
    for expression in readers:
        if not expression.is_rowwise:
            raise FormulaError(
                f"The term {expression.name!r} depends on which rows are present, so {name!r} cannot be "
                "changed in it. Use center() or standardize(), or write the constant as a number."
            )
    return readers


def _code(design: Design, name: str, value: Any) -> float:
    """Return one of the user's values as the design holds it."""
    levels = variable_of(design, name).levels
    if levels is not None:
        if value not in levels:
            raise DataError(f"{name!r} has no level {value!r}. Use one of {list(levels[:12])}.")
        return float(levels.index(value))
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        raise DataError(f"{name!r} is numeric, so at= needs finite numbers for it, not {value!r}.")
    return float(value)


def read_scenarios(design: Design, at: Mapping[str, Any] | pd.DataFrame) -> dict[str, dict[str, float]]:
    """Return every combination of the values in a mapping, or every row of a frame, by its label."""
    if isinstance(at, pd.DataFrame):
        require_few(len(at))
        return dict(ChainMap(*(read_scenarios(design, row) for row in reversed(at.to_dict("records")))))
    choices = []
    for name, given in at.items():
        own = [e for e in readers_of(design, name) if e.variables == (name,)]
        options = {}
        for value in given if np.iterable(given) and not isinstance(given, str) else [given]:
            code = _code(design, name, value)
            for expression in own:
                if expression.is_undefined(expression.evaluate({name: np.array([code])})).any():
                    raise DataError(f"The term {expression.name!r} is undefined at {name}={value}.")
            options[f"{name}={f'{value:.10g}' if isinstance(value, float) else value}"] = code
        if not options:
            raise DataError(f"at= gives no value for {name!r}.")
        choices.append(options.items())
    require_few(prod(map(len, choices)))
    return {
        ", ".join(label for label, _ in chosen): dict(zip(at, (code for _, code in chosen), strict=True))
        for chosen in product(*choices)
    }


def require_few(count: int) -> None:
    if count > MOST_QUANTITIES:
        raise SizeLimitError(
            f"That makes {count:,} margins; the limit is {MOST_QUANTITIES:,}. Give fewer values in at=, or "
            "fewer variables=."
        )


def margins(scenarios: Mapping[str, Mapping[str, float]]) -> list[Quantity]:
    """Return the mean under each scenario."""
    names = [f"mean[{label}]" if label else "mean" for label in scenarios]
    return [Quantity(name, name, at) for name, at in zip(names, scenarios.values(), strict=True)]


def effects(
    design: Design, variables: Sequence[str], scenarios: Mapping[str, Mapping[str, float]], dummy: bool
) -> list[Quantity]:
    """Return the slopes and contrasts of `variables` under each scenario."""
    own = {q.name: q for name in variables for q in _effects_of(design, name, dummy)}
    if not own:
        raise FormulaError("There is no variable to take the effect of. For the mean itself, pass at={}.")
    require_few(len(own) * len(scenarios))
    quantities = []
    for label, at in scenarios.items():
        where = f" at {label}" * bool(label)
        quantities += [replace(q, name=q.name + where, group=q.group + where, at=at) for q in own.values()]
    return quantities


def both_levels(quantities: Sequence[Quantity]) -> list[Quantity]:
    """Replace each change by the two means that it compares."""
    for quantity in quantities:
        if quantity.settings is None:
            raise FormulaError(
                f"{quantity.variable!r} is continuous, so it has no two levels to take the ratio of. Name "
                "other variables=; or take margins at two of its values with at=, and then their nlcom."
            )
    return [replace(each, settings=(setting,)) for each in quantities for setting in each.settings or ()]


def _effects_of(design: Design, name: str, dummy: bool) -> Iterator[Quantity]:
    readers, terms = readers_of(design, name), design.terms_of([name])
    if is_categorical(design, name):
        raw = next((e for e in readers if e.is_raw and e.levels is not None), None)
        levels = (raw.levels if raw else variable_of(design, name).levels) or ()
        settings = {level: Setting({name: _code(design, name, level)}, {}) for level in levels}
        yield from _contrasts(raw.name if raw else name, settings, _reference(design, raw), terms)
        return
    if dummy and is_binary(design, name):
        yield Quantity(name, name, {}, terms, (Setting({name: 0.0}, {}), Setting({name: 1.0}, {})))
        return
    steps = [expression for expression in readers if is_step(design, expression, name)]
    if smooth := [expression.name for expression in readers if expression not in steps]:
        moving = [term for term in terms if not set(term.factors).isdisjoint(smooth)]
        spread = float(np.nanstd(variable_of(design, name).values)) or 1.0
        yield Quantity(name, name, {}, moving, variable=name, smooth=smooth, spread=spread)
    if len(steps) > 1 and not smooth and all(e.variables == (name,) for e in steps):
        yield from _bands(design, name, steps)
    else:
        for expression in steps:
            yield from _jumps(design, expression)


def _jumps(design: Design, expression: Expression) -> Iterator[Quantity]:
    """Contrast the values of a step such as ``I(x > 0)``, which has no slope."""
    code, observed = expression.name, expression.observed
    if expression.levels is not None:
        held = {level: float(k) for k, level in enumerate(expression.levels)}
    else:
        held = {f"{value:.10g}": float(value) for value in np.unique(observed[~np.isnan(observed)])}
        if len(held) > MOST_STEPS or len(observed) > 1:
            raise SizeLimitError(
                f"The term {code!r} has no slope, and {len(held):,} values to contrast; the limit is "
                f"{MOST_STEPS}. Make it a column of the data, or leave its variable out with variables=."
            )
    settings = {level: Setting({}, {code: value}) for level, value in held.items()}
    terms = [term for term in design.terms if code in term.factors]
    yield from _contrasts(code, settings, _reference(design, expression), terms)


def _bands(design: Design, name: str, steps: Sequence[Expression]) -> Iterator[Quantity]:
    """Contrast the bands into which several steps cut one variable: they cannot move one at a time."""
    values = variable_of(design, name).values
    values = np.unique(values[~np.isnan(values)])
    codes = np.vstack([expression.evaluate({name: values}) for expression in steps])
    first = np.r_[0, np.flatnonzero(np.diff(codes, axis=1).any(axis=0)) + 1]
    bands = zip(values[first], values[np.r_[first[1:], 0] - 1], strict=True)
    settings = {f"{a:.6g}" + f" to {b:.6g}" * bool(b > a): Setting({name: a}, {}) for a, b in bands}
    yield from _contrasts(name, settings, 0, design.terms_of([name]))


def _reference(design: Design, expression: Expression | None) -> int:
    """Return the position of the level that the formula's coding leaves out, or else of the first."""
    for term in design.terms:
        for code, table in (factor for factors in term.products for factor in factors):
            if expression and code == expression.name and table is not None:
                left_out = np.flatnonzero(~table[:, :-1].any(axis=0))
                if len(left_out) == 1 and np.isin(table[:, :-1], (0, 1)).all():
                    return int(left_out[0])
    return 0


def _contrasts(
    group: str, settings: Mapping[Any, Setting], reference: int, terms: Sequence[Term]
) -> Iterator[Quantity]:
    base = list(settings.values())[reference]
    for level, setting in settings.items():
        if setting is not base:
            yield Quantity(f"{group}[T.{level}]", group, {}, terms, (base, setting))
