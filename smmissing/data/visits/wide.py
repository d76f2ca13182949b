"""Long data with one row per subject, on which a formula's factors can be evaluated visit by visit."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from smmissing.data.columns import Variable
from smmissing.data.design import TermCode, quote
from smmissing.data.expression import Expression, Values
from smmissing.data.source import Source
from smmissing.data.visits.panel import Course, Panel, as_column, rearranged


class AtVisit(Expression):
    """A factor of the long formula at one visit, with its state and levels, as a function of wide columns."""

    def __init__(
        self, name: str, long: Expression, visit: int, courses: Mapping[str, Course], wide: Wide
    ) -> None:
        vars(self).update(vars(long))
        self._long, self._visit, self._courses = long.take(np.arange(0)), visit, courses
        self.name = name
        self.variables = tuple(dict.fromkeys(c.base for c in courses.values() if c.base is not None))
        self.columns = self.variables
        self.is_raw = long.is_raw and all(wide.is_copy(column, visit) for column in courses)
        self.observed = long.observed[..., visit :: wide.n_visits].copy()
        gained = self.is_undefined(self.observed) & ~wide.source.any_missing(self.variables)
        if gained.any():
            inputs = {column: wide.source.variable(column).values[gained] for column in self.variables}
            self.observed[..., gained] = self.evaluate(inputs)

    def evaluate(self, values: Values) -> np.ndarray:
        inputs = {
            name: c.at(self._visit, values[c.base or self.variables[0]]) for name, c in self._courses.items()
        }
        return self._long.evaluate(inputs)


class _Substitute(ast.NodeTransformer):
    """Puts `codes` in place of the columns that they stand for."""

    def __init__(self, codes: Mapping[str, str]) -> None:
        self._codes = codes

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.parse(self._codes.get(node.id, node.id), mode="eval").body

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) == "Q" and isinstance(node.args[0], ast.Constant):
            return self.visit_Name(ast.Name(str(node.args[0].value)))
        return self.generic_visit(node)


def _as_given(variable: Variable, values: np.ndarray) -> list[object]:
    return [variable.levels[int(v)] if variable.levels and not np.isnan(v) else v for v in values.tolist()]


class Wide:
    """A baseline column keeps its name, and one that varies over visits becomes one column for each.

    Parameters
    ----------
    panel : Panel
    variables : iterable of Variable
        On the rows of the panel.

    Attributes
    ----------
    courses : dict
        For each variable, how it follows from the wide columns at each visit. A variable with one observed
        value at a visit is taken to have that value there, and one with none is NaN.
    spread : dict
        The wide names of each variable that follows no rule; a visit at which it is constant has no column.
    """

    def __init__(self, panel: Panel, variables: Iterable[Variable]) -> None:
        self.n_visits, self.labels, self._long = panel.n_visits, panel.labels, panel.source
        self.courses: dict[str, list[Course]] = {}
        self.spread: dict[str, list[str]] = {}
        self.expressions: dict[str, Expression] = {}
        columns: dict[str, object] = {}
        origins = {variable.name: variable for variable in variables}
        for variable in origins.values():
            cells, course = variable.values.reshape(panel.rows.shape), panel.courses.get(variable.name)
            if course is None:
                self._spread_out(variable, cells, columns, panel.source)
                continue
            self.courses[variable.name] = [course] * self.n_visits
            if course.base is not None:
                base = panel.source.variable(course.base)
                columns[course.base] = as_column(base, panel.cells(course.base)[:, 0])
        origins |= {wide: origins[name] for name, names in self.spread.items() for wide in names}
        self.source = rearranged(panel.source, pd.DataFrame(columns, index=panel.ids), origins)

    def _spread_out(
        self, variable: Variable, cells: np.ndarray, columns: dict[str, object], long: Source
    ) -> None:
        self.spread[variable.name], self.courses[variable.name] = [], []
        for label, values in zip(self.labels, cells.T, strict=True):
            name = re.sub(r"\W", "_", f"{variable.name}_{label}")
            while name in long or name in columns:
                name += "_"
            self.spread[variable.name].append(name)
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            course = Course(
                name if low < high else None, np.full((1, self.n_visits), 0.0 if low < high else low)
            )
            if low < high:
                columns[name] = as_column(variable, values)
            if low < high and variable.levels is not None:
                # The wide column keeps only the levels that occur at its visit.
                codes = np.unique(values[~np.isnan(values)])
                course = replace(
                    course, table=np.outer(codes, np.ones(self.n_visits)), keys=np.arange(len(codes))
                )
            self.courses[variable.name].append(course)

    @property
    def baseline(self) -> list[str]:
        """The wide columns that have one value per subject."""
        bases = (courses[0].base for name, courses in self.courses.items() if name not in self.spread)
        return list(dict.fromkeys(base for base in bases if base is not None))

    def column(self, name: str, visit: int) -> str | None:
        """The wide column that a variable is read from at a visit; None if it is the same for everyone."""
        return self.courses[name][visit].base

    def is_copy(self, name: str, visit: int) -> bool:
        """Whether a variable at a visit is a wide column as it stands."""
        course = self.courses[name][visit]
        return name in self.spread or (course.keys is None and not course.table[0, visit])

    def _code(self, name: str, visit: int) -> str:
        """Return formula code for a variable at a visit, in the wide columns."""
        course, variable = self.courses[name][visit], self._long.variable(name)
        values = _as_given(variable, course.table[:, visit])
        if course.base is None:
            return repr(values[0])
        base = quote(course.base)
        if self.is_copy(name, visit):
            return base
        if course.keys is None:
            return f"I({base} + {values[0]!r})"
        conditions = (
            f"{base} == {key!r}" for key in _as_given(self._long.variable(course.base), course.keys)
        )
        return f"np.select([{', '.join(conditions)}], {values!r}, {values[0]!r})"

    def at_visit(self, factors: Iterable[Expression], visit: int) -> TermCode:
        """Return a term at one visit, less the factors that are then the same for everyone."""
        codes = []
        for long in factors:
            courses = {name: self.courses[name][visit] for name in long.variables}
            bases = [course.base for course in courses.values() if course.base is not None]
            if not bases:
                continue
            if all(c.base == name and self.is_copy(name, visit) for name, c in courses.items()):
                code = long.name
            elif long.is_raw and long.variables[0] in self.spread:
                is_boxed = long.levels is not None and self.source.variable(bases[0]).levels is None
                code = f"C({quote(bases[0])})" if is_boxed else quote(bases[0])
            else:
                # The imputation model may build further terms from this code, so it must be able to run.
                written = _Substitute({name: self._code(name, visit) for name in courses})
                code = ast.unparse(written.visit(ast.parse(long.name.strip(), mode="eval")))
            if code not in self.expressions:
                self.expressions[code] = AtVisit(code, long, visit, courses, self)
            codes.append(code)
        return tuple(codes)

    def lengthener(self, names: Iterable[str], fixed: Values) -> Lengthener:
        """Return what turns completed wide columns back into the long variables `names`.

        Where the long values in `fixed` are not NaN, they stand in place of anything imputed.
        """
        courses = {name: self.courses[name] for name in names}
        bases = {course.base for each in courses.values() for course in each if course.base is not None}
        return Lengthener(
            courses, {base: self.source.variable(base).values for base in bases}, fixed, len(self.source)
        )


class Lengthener:
    """Gives long variables from completed wide ones. It holds no frame, so it is cheap to pickle."""

    def __init__(self, courses: Mapping[str, list[Course]], known: Values, fixed: Values, size: int) -> None:
        self._courses, self._known, self._fixed, self._size = courses, known, fixed, size

    def __call__(self, values: Values) -> dict[str, np.ndarray]:
        wide: dict[str | None, np.ndarray] = {None: np.empty(self._size)}
        wide.update((name, values.get(name, known)) for name, known in self._known.items())
        long = {
            name: np.column_stack(
                [course.at(visit, wide[course.base]) for visit, course in enumerate(each)]
            ).ravel()
            for name, each in self._courses.items()
        }
        return long | {name: np.where(np.isnan(v), long[name], v) for name, v in self._fixed.items()}
