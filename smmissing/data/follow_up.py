"""The ``Surv()`` and ``strata()`` parts of a survival formula."""

from __future__ import annotations

import ast
import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smmissing.data.design import ALL_ROWS, Rows, TermCode, parse_formula
from smmissing.data.expression import Expression, Values
from smmissing.data.names import columns_read
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.numerics.survival.risk_sets import CENSORED, EVENT, Spells

#: The names under which `values` may be given other stop times, statuses and strata than the data's.
STOP, STATUS, STRATUM = "~stop", "~status", "~stratum"
MOST_CAUSES = 20
_UNSUPPORTED = {
    "strata": "Write strata() as a term of its own. For an effect that differs by stratum, add x:C(s).",
    "cluster": "Pass the column as groups= instead.",
    "frailty": "For correlated rows, pass the column as groups= instead.",
    "tt": "For an effect that changes with time, split the follow-up into Surv(start, stop, event) rows.",
}


class Classes:
    """A factor whose distinct values are numbered from zero. A plain column may have any number of them.

    Attributes
    ----------
    labels : list
        The distinct values.
    observed : ndarray
        Each row's number, or -1 where it is missing.
    """

    def __init__(self, code: str, source: Source) -> None:
        self.code, self.variables = code, columns_read(code, source)
        self._raw = {name: source.variable(name).values for name in self.variables}
        is_column = len(self.variables) == 1 and code in (self.variables[0], f"Q({self.variables[0]!r})")
        self._expression = None if is_column else Expression(code, source)
        if self._expression is None:
            variable = source.variable(self.variables[0])
            numbers, levels = variable.values, variable.levels
        else:
            numbers, levels = self._numbers(self._expression.observed), self._expression.levels
        self._distinct = np.unique(numbers[~np.isnan(numbers)])
        if not len(self._distinct):
            raise DataError(f"{code!r} has no observed value in its {len(source)} rows.")
        self.labels: list[Hashable] = [
            levels[int(v)] if levels else int(v) if v.is_integer() else v for v in self._distinct.tolist()
        ]
        self.observed = self._classify(numbers)

    @property
    def is_column(self) -> bool:
        return self._expression is None

    @staticmethod
    def _numbers(encoded: np.ndarray) -> np.ndarray:
        return encoded[0] if encoded.ndim == 2 else np.where(encoded < 0, np.nan, encoded)

    def _classify(self, numbers: np.ndarray) -> np.ndarray:
        nearest = np.searchsorted(self._distinct, numbers).clip(max=len(self._distinct) - 1)
        return np.where(np.isnan(numbers), -1, nearest)

    def on(self, rows: Rows, values: Values) -> np.ndarray:
        """Return the numbers on `rows`, with `values` in place of variables."""
        if values.keys().isdisjoint(self.variables):
            return self.observed[rows]
        inputs = {name: values[name] if name in values else raw[rows] for name, raw in self._raw.items()}
        if self._expression is None:
            return self._classify(inputs[self.variables[0]])
        return self._classify(self._numbers(self._expression.evaluate(inputs)))

    def take(self, rows: np.ndarray) -> Classes:
        taken = copy.copy(self)
        taken.observed, taken._raw = self.observed[rows], {name: v[rows] for name, v in self._raw.items()}
        return taken


@dataclass(frozen=True, eq=False)
class FollowUp:
    """When each row was at risk, how that ended, and in which stratum.

    Attributes
    ----------
    name : str
        The ``Surv()`` call.
    times : tuple of str
        The code of the start, if there is one, and of the stop.
    status_of : ndarray
        The status of each class of `ending`, and then -1 for a missing one.
    causes : tuple
        The label of each status from 1: the event of interest, then any competing events.
    """

    name: str
    times: tuple[str, ...]
    time_variables: tuple[str, ...]
    start: np.ndarray | None
    stop: np.ndarray
    ending: Classes
    status_of: np.ndarray
    causes: tuple[Hashable, ...]
    strata: tuple[Classes, ...] = ()

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns that ``Surv()`` reads."""
        return tuple(dict.fromkeys(self.time_variables + self.ending.variables))

    @property
    def strata_variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for classes in self.strata for name in classes.variables))

    @property
    def status(self) -> np.ndarray:
        """Each row's status, or -1 where it is missing."""
        return self.status_of[self.ending.observed]

    def stratum(self, rows: Rows, values: Values, strata: Sequence[Classes] | None = None) -> np.ndarray:
        """Return a number for each combination of `strata`, by default all, or -1 where one is missing."""
        if STRATUM in values:
            return values[STRATUM]
        stratum = np.zeros(len(self.stop[rows]), dtype=np.intp)
        for classes in self.strata if strata is None else strata:
            own = classes.on(rows, values)
            stratum = np.where((own < 0) | (stratum < 0), -1, stratum * len(classes.labels) + own)
        return stratum

    def spells(self, rows: Rows = ALL_ROWS, values: Values | None = None) -> Spells:
        """Return the follow-up of `rows`, with `values` in place of variables."""
        values = values or {}
        return Spells(
            None if self.start is None else self.start[rows],
            values.get(STOP, self.stop[rows]),
            values[STATUS] if STATUS in values else self.status_of[self.ending.on(rows, values)],
            self.stratum(rows, values),
        )

    def take(self, rows: np.ndarray) -> FollowUp:
        return replace(
            self,
            start=None if self.start is None else self.start[rows],
            stop=self.stop[rows],
            ending=self.ending.take(rows),
            strata=tuple(classes.take(rows) for classes in self.strata),
        )

    def require_valid(self, source: Source) -> None:
        """Refuse times that are missing, negative or in the wrong order, and data without events."""
        for code, times in zip(reversed(self.times), (self.stop, self.start), strict=False):
            assert times is not None
            if np.isnan(times).any():
                raise DataError(
                    f"The time {code!r} is missing in {source.name_rows(np.isnan(times))}. A time is not "
                    "imputed: whether it is known nearly always depends on the time itself, and it decides "
                    "who is in every risk set. Give the last time at which the row was known to be free of "
                    "the event, as censored, or drop the rows."
                )
            if (times < 0).any():
                raise DataError(
                    f"The time {code!r} is negative in {source.name_rows(times < 0)}. Correct these values, "
                    "or measure time from an earlier origin."
                )
        if self.start is not None:
            is_reversed = (self.stop < self.start) | ((self.stop == self.start) & (self.status != CENSORED))
            if is_reversed.any():
                raise DataError(
                    f"The stop {self.times[1]!r} is not after the start {self.times[0]!r} in "
                    f"{source.name_rows(is_reversed)}. The order is Surv(start, stop, event), and a row is "
                    "at risk only after its start. Correct these values, or drop the rows."
                )
        self.require_events(self.status)

    def require_events(self, status: np.ndarray) -> None:
        if not (status == EVENT).any():
            raise IdentificationError(
                f"There are no events in the {len(status)} rows used: {self.ending.code!r} is never "
                f"{self.causes[0]!r}. Check its coding, or use more rows."
            )


def _call(code: str) -> tuple[str, list[str]]:
    """Return the name of the function that `code` calls, if any, and the code of its plain arguments."""
    try:
        tree = ast.parse(code.strip(), mode="eval").body
    except SyntaxError:
        return "", []
    if not isinstance(tree, ast.Call):
        return "", []
    return ast.unparse(tree.func), [] if tree.keywords else list(map(ast.unparse, tree.args))


def split_formula(formula: str) -> tuple[str, list[str], list[TermCode]]:
    """Return the ``Surv()`` call of a formula, the arguments of its ``strata()``, and its other terms."""
    left, right = parse_formula(formula)
    function, arguments = _call(left[0][0]) if len(left) == 1 and len(left[0]) == 1 else ("", [])
    if function != "Surv" or len(arguments) not in (2, 3):
        raise FormulaError(
            f"The formula {formula!r} must begin with Surv(time, event) or Surv(start, stop, event)."
        )
    strata, terms = [], []
    for term in right:
        calls = [_call(code) for code in term]
        if len(term) == 1 and calls[0][0] == "strata" and calls[0][1]:
            strata += calls[0][1]
            continue
        for code, (function, _) in zip(term, calls, strict=True):
            if function in _UNSUPPORTED:
                raise FormulaError(f"{code!r} cannot be used so. {_UNSUPPORTED[function]}")
        terms.append(term)
    return left[0][0], strata, terms


def read_follow_up(
    name: str, strata: Sequence[str], source: Source, cause: Hashable | None, censored: Hashable | None
) -> FollowUp:
    """Compile the ``Surv()`` call `name`."""
    *codes, event = _call(name)[1]
    times = [Expression(code, source) for code in codes]
    for time in times:
        if time.levels is not None or len(time.observed) != 1:
            raise DataError(f"The time {time.name!r} must be one number in each of the {len(source)} rows.")
    *start, stop = _without_rounding_error(np.concatenate([time.observed for time in times]))
    ending = Classes(event, source)
    return FollowUp(
        name,
        tuple(codes),
        tuple(variable for time in times for variable in time.variables),
        start[0] if start else None,
        stop,
        ending,
        *_read_statuses(ending, cause, censored),
        tuple(Classes(code, source) for code in dict.fromkeys(strata)),
    )


def _without_rounding_error(times: np.ndarray) -> np.ndarray:
    """Make times such as 0.1 + 0.2 and 0.3 equal, so that they are tied."""
    distinct = np.unique(times[~np.isnan(times)])
    is_new = np.diff(distinct, prepend=-np.inf) > 1e-12 * np.abs(distinct)
    if is_new.all():
        return times
    kept = distinct[is_new]
    return np.where(np.isnan(times), np.nan, kept[np.searchsorted(kept, times, "right") - 1])


def _read_statuses(
    ending: Classes, cause: Hashable | None, censored: Hashable | None
) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """Return the status of each class, and the label of each status from 1."""
    labels, code, count = ending.labels, ending.code, int((ending.observed >= 0).sum())
    found = f"The event {code!r} takes the values {labels[:8]} in {count} rows"
    if len(labels) > MOST_CAUSES + 1:
        raise DataError(f"{found}, and {len(labels) - 8} more. The order is Surv(time, event).")
    for option, value in (("cause", cause), ("censored", censored)):
        if value is not None and value not in labels:
            raise DataError(f"{found}, and never {option}={value!r}. Check its coding, or use more rows.")
    if censored is None and any(isinstance(label, str) for label in labels):
        raise DataError(
            f"{found}. Say which is the event, as in Surv(time, {code} == {labels[-1]!r}). With competing "
            "events, pass cause= and censored=."
        )
    events = [label for label in labels if label != (0 if censored is None else censored)]
    if cause is None:
        if len(events) > 1 or (censored is None and events and events[0] != 1):
            raise DataError(
                f"{found}, where 0 is censoring and 1 the event. Name the event, as in Surv(time, {code} == "
                f"{events[-1]!r}), or if the others are competing events pass cause={events[-1]!r} to cox "
                "or kaplan_meier."
            )
        cause = events[0] if events else 1
    elif cause not in events:
        raise DataError(f"cause={cause!r} is the code for censoring. Pass one of {events}, or censored=.")
    causes = (cause, *(label for label in events if label != cause))
    return np.array(
        [*(causes.index(label) + 1 if label in causes else CENSORED for label in labels), -1]
    ), causes
