"""The ``delta`` option of multiple imputation: what each entry means, and applying it to a draw."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smmissing.data.arguments import read_shift
from smmissing.errors import DataError
from smmissing.imputation.layout import Layout
from smmissing.joint.plan import Node, Plan
from smmissing.joint.sampling.impute import Draw
from smmissing.joint.sampling.shift import Scale, Shift, shift_cells
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.families import Family
from smmissing.results.hypotheses import find_name

Delta = Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class ShiftTarget:
    """What a key of ``delta`` moves.

    Attributes
    ----------
    column : str
        The user's column.
    nodes : list of Node
        Its incomplete targets in the plan.
    label : str
        The quantity in words, such as "the log-odds of smoker = 1".
    through_outcome : bool
        Whether the shift is in the units of a hidden column, and reaches the target through its transform.
    """

    column: str
    nodes: list[Node]
    scale: Scale
    label: str
    level: float = 1.0
    family: Family | None = None
    through_outcome: bool = False


def read_quantity(key: str, plan: Plan, layout: Layout) -> ShiftTarget:
    """Read a column's name, ``np.log(column)``, ``column[level]``, or a transformed outcome's name."""
    source, hidden, key = layout.source, layout.hidden, str(key)
    column, level, in_logs, is_outcome = key, None, False, False
    if key not in source:
        if hidden is not None and find_name(key, [hidden.outcome.name]) is not None:
            column, is_outcome = hidden.column, True
        elif match := re.fullmatch(r"np\.log\((.+)\)", key):
            column, in_logs = match[1].strip(), True
        elif match := re.fullmatch(r"(.+?)\[(?:T\.)?(.+)\]", key):
            column, level = re.sub(r"^C\((.+)\)$", r"\1", match[1]), match[2]
    source.require_raw(column, "delta")
    variable = source.variable(column)
    column = variable.name
    nodes = [n for n in plan.nodes if n.name in layout.targets(column) and plan.is_incomplete(n.name)]
    if not nodes:
        raise DataError(
            f"delta names {column!r}, of which this fit imputes no value, so a shift would change nothing. "
            "Name a variable of the model that has missing values."
        )
    family = layout.families.get(column, nodes[0].law if isinstance(nodes[0].law, Family) else None)
    is_hidden = hidden is not None and column == hidden.column
    name = hidden.outcome.name if hidden is not None and is_hidden else column
    seen = np.unique(variable.values[~variable.missing])
    labels = [f"{v:g}" if variable.levels is None else str(variable.levels[int(v)]) for v in seen]
    is_nominal = variable.levels is not None or any(
        e.is_raw and e.levels is not None and e.variables == (nodes[0].name,) for e in plan.expressions
    )
    if family is not None and family.discrete:
        if in_logs or level is not None:
            raise DataError(f"For the {family.name} outcome, write delta={{{column!r}: ...}}, not {key!r}.")
        if family.name != "binomial":
            return ShiftTarget(column, nodes, "log rate", f"the log rate of {name}", family=family)
        event = f" = {labels[-1]}" * (not is_hidden and len(seen) == 2)
        return ShiftTarget(column, nodes, "log-odds", f"the log-odds of {name}{event}", family=family)
    if family is None and (is_nominal or len(seen) == 2):
        level = labels[-1] if level is None and len(seen) == 2 else level
        if level not in labels or in_logs:
            raise DataError(
                f"{column!r} has the levels {labels[:8]}, so a shift moves the log-odds of one of them. "
                f"Name it, as in delta={{'{column}[{labels[-1]}]': 1.0}}."
            )
        return ShiftTarget(
            column, nodes, "log-odds", f"the log-odds of {column} = {level}", seen[labels.index(level)]
        )
    if level is not None:
        raise DataError(f"{column!r} is used as a number and has no levels. Write delta={{{column!r}: ...}}.")
    if in_logs and seen[0] < 0:
        raise DataError(f"{column!r} has negative values, so {key!r} cannot be shifted. Shift {column!r}.")
    if variable.levels is not None and is_hidden:
        is_outcome = True
    label = name if is_outcome else f"the logarithm of {column}" if in_logs else column
    scale: Scale = "log" if in_logs else "value"
    return ShiftTarget(
        column, nodes, scale, label, family=family, through_outcome=is_hidden and not is_outcome
    )


@dataclass(frozen=True, eq=False)
class Departure:
    """A ``delta`` option, read against a plan.

    Attributes
    ----------
    shifts : list
        Those that move something, each with its quantity.
    text : str
        The shifts in words.
    """

    plan: Plan
    layout: Layout
    shifts: Sequence[tuple[ShiftTarget, Shift]] = ()
    text: str = ""

    @classmethod
    def read(
        cls, delta: Delta, plan: Plan, layout: Layout, subgroups: dict[str, np.ndarray] | None = None
    ) -> Departure:
        if delta is not None and not isinstance(delta, Mapping):
            raise TypeError("delta must be a dict such as {'y': -2} or {'y': {\"arm == 'active'\": -2}}.")
        shifts, phrases = [], []
        for key, given in (delta or {}).items():
            quantity = read_quantity(key, plan, layout)
            amounts = read_shift(layout.source, given, subgroups)
            grid = layout.to_plan(quantity.column, amounts, len(plan.source))
            if not np.isfinite(grid).all():
                raise DataError(f"The delta of {key!r} must be finite, not {given}.")
            for node in quantity.nodes:
                per_row = grid[list(layout.targets(quantity.column)).index(node.name)]
                amount = per_row[plan.source.variable(node.name).missing]
                if amount.any():
                    shifts.append((quantity, Shift(node.name, quantity.scale, amount, quantity.level)))
            phrases.append(f"{quantity.label} {shift_in_words(given)}")
        return cls(plan, layout, shifts, "; ".join(phrases))

    def take(self, rows: np.ndarray) -> Departure:
        """Return the same shifts on a resample of the plan's rows."""
        shifts = []
        for quantity, shift in self.shifts:
            missing = self.plan.source.variable(shift.target).missing
            amount = shift.amount[(np.cumsum(missing) - 1)[rows[missing[rows]]]]
            shifts += [(quantity, replace(shift, amount=amount))] * bool(amount.any())
        layout, hidden = self.layout, self.layout.hidden
        if hidden is not None:
            hidden = replace(hidden, outcome=hidden.outcome.take(rows))
            layout = replace(layout, source=layout.source.take(rows), hidden=hidden)
        return Departure(replace(self.plan, source=self.plan.source.take(rows)), layout, shifts, self.text)

    def apply(self, model: SequentialModel, draw: Draw, seed: int, number: int) -> dict[str, np.ndarray]:
        """Return the completed targets of imputation `number`, shifted."""
        cells = dict(draw.state.cells)
        for quantity, shift in self.shifts:
            rng = np.random.default_rng(
                [seed, number, model.position(shift.target), int(shift.level) % 2**32]
            )
            if quantity.through_outcome:
                raw, function = self.layout.reveal(self.plan, model.fill(cells), number)
                with np.errstate(all="ignore"):
                    change = function(shift_cells(model, draw, shift, raw, rng)) - function(raw)
                shift = replace(shift, scale="value", amount=change)
            factor, before = model.factors[model.position(shift.target)], cells[shift.target]
            shifted = shift_cells(model, draw, shift, before, rng)
            # A value that has limits of its own was partly observed, and is not shifted.
            is_held = factor.limits is not None and factor.limits.restricted[factor.missing_rows]
            cells[shift.target] = np.where(is_held, before, shifted)
            if shift.scale == "value":
                self._require_usable(quantity, shift.target, cells[shift.target])
        return model.fill(cells)

    def _require_usable(self, quantity: ShiftTarget, target: str, cells: np.ndarray) -> None:
        outside = ~np.isfinite(cells)
        for expression in self.plan.expressions:
            if expression.variables == (target,):
                outside |= expression.is_undefined(expression.evaluate({target: cells}))
        if quantity.family is not None:
            outside |= quantity.family.outside(cells)
        if outside.any():
            hidden = self.layout.hidden
            key = hidden.outcome.name if hidden and quantity.through_outcome else f"np.log({quantity.column})"
            raise DataError(
                f"The shift takes {outside.sum()} imputed values of {quantity.column!r} outside the range "
                "in which the model is defined. "
                f"Use a smaller shift, or another scale: delta={{{key!r}: ...}}."
            )


def shift_in_words(shift: Any) -> str:
    if isinstance(shift, dict):
        return " and ".join(f"by {amount:+g} where {rows}" for rows, amount in shift.items())
    if isinstance(shift, str):
        return f"by the column {shift}"
    return "by an amount for each row" if np.ndim(shift) else f"by {shift:+g}"
