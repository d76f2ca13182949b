"""Refitting a model under a departure from missing at random, by whichever means its method has."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from smmissing.data.columns import Variable
from smmissing.data.design import quote
from smmissing.data.source import Source
from smmissing.data.terms import default_term
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.imputation.shifts import Delta, Departure, read_quantity
from smmissing.models.base import Model
from smmissing.parallel import resolve_seed
from smmissing.results.imputed import ImputedResults
from smmissing.sensitivity.surface import Point, pack

METHODS = ("mi", "ipw", "dr", "ml")
#: How far a default grid may be widened: in standard deviations, log-odds, logs, and log-odds per sd.
MOST_SDS, MOST_LOG_ODDS, MOST_LOGS, MOST_TILT = 10.0, 6.0, 3.0, 3.0


@dataclass(frozen=True, eq=False)
class Axis:
    """One sensitivity parameter.

    Attributes
    ----------
    name : str
        A short name, for a table's column.
    label : str
        The parameter in words.
    step, limit : float
        A first value to try, and the largest that a default grid reaches.
    pace : callable
        An increasing function of the parameter in which estimates are nearly linear.
    is_rough : bool
        Whether imputed values change in jumps.
    is_quadratic : bool
        Whether three fits are known to give the whole curve.
    """

    variable: str
    subgroup: str | None
    name: str
    label: str
    step: float
    limit: float
    pace: Callable[[np.ndarray], np.ndarray] = np.asarray
    is_rough: bool = False
    is_quadratic: bool = False


class Refits:
    """Fits at points of the sensitivity parameters, each made once. Calling it gives the packed inference."""

    def __init__(
        self,
        model: Any,
        method: str,
        term: Any,
        targets: Sequence[tuple[str, str | None]],
        options: Mapping[str, Any],
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}.")
        if not isinstance(model, ImputedResults):
            _require_departure(model, method, options)
        self._model, self._method, self._options = model, method, dict(options)
        if isinstance(model, ImputedResults) and model.departure.shifts and "delta" not in options:
            # The tipping parameter replaces a result's own shift, which must not be dropped unnoticed.
            own = {quantity.column for quantity, _ in model.departure.shifts}
            if others := own - {variable for variable, _ in targets}:
                raise TypeError(f"This result shifts {others.pop()!r}. Pass that shift again, as delta=.")
        self._given = dict(self._options.pop("fixed" if method == "ml" else "delta", None) or {})
        if method != "ml" and (both := {variable for variable, _ in targets} & set(self._given)):
            raise TypeError(
                f"tipping_point sets the delta of {both.pop()!r} itself. Give delta only for others."
            )
        self._targets = targets
        self._subgroups: dict[str, np.ndarray] = {}
        if method == "ml":
            self._prepare_selection()
        if method == "mi" or options.get("cov_type") == "bootstrap":
            self._options["rng"] = resolve_seed(options.get("rng"))[1]
        origin = (0.0,) * len(targets)
        self.baseline: Any = model if isinstance(model, ImputedResults) else self._fit(origin)
        if isinstance(self.baseline, ImputedResults):
            self.baseline = self.baseline.shiftable
            if isinstance(model, ImputedResults):
                self.baseline = self.baseline.shifted(self._given)
        contrasts, values = self.baseline._constraints(term)
        if len(contrasts) != 1:
            raise FormulaError(
                f"{term!r} stands for {len(contrasts)} coefficients. Name one, or one contrast."
            )
        self._contrast, self.null = contrasts, float(values[0])
        self.axes = [self._axis(variable, subgroup) for variable, subgroup in targets]
        #: The largest Monte Carlo error of an interval's limit so far, in standard errors.
        self.monte_carlo = 0.0
        self.parts = {origin: self._pack(self.baseline)}
        self._results = {origin: self.baseline}

    def __call__(self, point: Point) -> np.ndarray:
        point = tuple(map(float, point))
        if point not in self.parts:
            if isinstance(self.baseline, ImputedResults):
                departure = self._departure(self._delta(point))
                result = self.baseline.unpooled.pool(departure, self._options.get("n_jobs"))
            elif self._method == "ml" and self._options.get("cov_type") != "bootstrap":
                nearest = min(self._results, key=lambda other: np.abs(np.subtract(other, point)).sum())
                result = self._results[point] = self._results[nearest].refit(fixed=self._fixed(point))
            else:
                result = self._fit(point)
            self.parts[point] = self._pack(result)
        return self.parts[point]

    def likely_side(self) -> int:
        """Guess, from two imputations, which way one parameter moves the estimate towards its null value."""
        if not isinstance(self.baseline, ImputedResults):
            return 1
        unpooled = self.baseline.unpooled
        try:
            departure = self._departure(self._delta((self.axes[0].step,)))
            pairs = zip(unpooled.refit(departure, range(2)), self.baseline.analyses, strict=False)
            moves = [after[0] - before[0] for after, before in pairs if isinstance(after, tuple)]
        except DataError:
            return -1
        return -1 if sum((self._contrast @ move).item() for move in moves) * self((0.0,))[0] > 0 else 1

    def _fit(self, point: Point) -> Any:
        departure = {"fixed": self._fixed(point)} if self._method == "ml" else {"delta": self._delta(point)}
        return self._model.fit(method=self._method, **self._options, **departure)

    def _delta(self, point: Point) -> dict[str, Any]:
        delta = dict(self._given)
        for (variable, subgroup), amount in zip(self._targets, point, strict=True):
            delta[variable] = amount if subgroup is None else {**delta.get(variable, {}), subgroup: amount}
        return delta

    def _departure(self, delta: Delta) -> Departure:
        return self.baseline.unpooled.read(delta, self._subgroups)

    def _prepare_selection(self) -> None:
        """Give each variable a selection model: by default, itself and the formula's complete variables."""
        if any(subgroup is not None for _, subgroup in self._targets):
            raise TypeError("A selection coefficient applies to all rows. For subgroups, use mi, ipw or dr.")
        selection = dict(self._options.get("selection") or {})
        for variable, _ in self._targets:
            if variable not in selection:
                analysis = self._model.analysis()
                expressions = analysis.design.expressions.values()
                complete = [name for name in analysis.variables if name not in analysis.incomplete]
                terms = [default_term(name, analysis.source, expressions) for name in complete]
                selection[variable] = " + ".join([self._selection_term(variable)[0], *terms])
        self._options["selection"] = selection

    def _selection_term(self, name: str) -> tuple[str, Variable]:
        """Return how a variable enters a selection model: a transformed outcome does so transformed."""
        outcome = self._model.analysis().outcome
        if name in outcome.variables and outcome.name != quote(name):
            return outcome.name, Variable(outcome.name, outcome.observed, outcome.expression.levels)
        return quote(name), self._model.source.variable(name)

    def _fixed(self, point: Point) -> dict[str, Any]:
        fixed = dict(self._given)
        for (name, _), amount in zip(self._targets, point, strict=True):
            term, column = self._selection_term(name)
            coefficient = term if column.levels is None else f"{term}[T.{column.levels[-1]}]"
            fixed[name] = {**fixed.get(name, {}), coefficient: amount}
        return fixed

    def _pack(self, result: Any) -> np.ndarray:
        estimates, contrast = result.estimates, self._contrast
        variance, spread = estimates.variances(contrast)[0], 0.0
        if not variance > 0:
            raise DataError("The term has no sampling variance, so nothing about it can tip.")
        if isinstance(result, ImputedResults):
            between = (contrast @ result.rubin.between @ contrast.T).item()
            spread = (1 + 1 / result.m) * between / np.sqrt(result.m - 1)
            # The estimate's own error, and that of about two standard errors.
            error = np.sqrt(between / result.m / variance + 2 * (spread / variance) ** 2)
            self.monte_carlo = max(self.monte_carlo, float(error))
        effect = (contrast @ estimates.params).item() - self.null
        return pack(effect, variance, estimates.df_rule.each(contrast)[0], spread)

    def _axis(self, variable: str, subgroup: str | None) -> Axis:
        where = "" if subgroup is None else f" where {subgroup}"
        name = "shift" if self._method == "mi" else "coefficient" if self._method == "ml" else "tilt"
        if len(self._targets) > 1:
            name = f"{name}[{subgroup if self._targets[0][0] == self._targets[1][0] else variable}]"
        if self._method == "mi":
            return self._shift_axis(variable, subgroup, name, where)
        column = (
            self._selection_term(variable)[1]
            if self._method == "ml"
            else self._model.source.variable(variable)
        )
        sd = float(np.nanstd(column.values))
        unit = (
            f"per unit of {column.name}"
            if column.levels is None
            else f"for {column.name} = {column.levels[-1]}"
        )
        label = f"Log-odds of being observed, {unit}{where}"
        return Axis(variable, subgroup, name, label, 0.5 / sd, MOST_TILT / sd)

    def _shift_axis(self, variable: str, subgroup: str | None, name: str, where: str) -> Axis:
        unpooled = self.baseline.unpooled
        quantity = read_quantity(variable, unpooled.plan, unpooled.layout)
        unit = self._departure({variable: 1.0 if subgroup is None else {subgroup: 1.0}})
        if not unit.shifts:
            raise DataError(
                f"No value of {quantity.column!r} is missing{where}, so a shift would change nothing."
            )
        shift, draw = unit.shifts[-1][1], unpooled.run.draws[0]
        observed, cells = unpooled.plan.source.variable(shift.target).values, draw.state.cells[shift.target]
        share, seen = len(cells) / len(observed), observed[~np.isnan(observed)]
        head = variable, subgroup, name, f"Shift in {quantity.label}{where}"
        if quantity.scale == "value":
            column = unpooled.layout.source.variable(quantity.column).values
            sd = float(np.nanstd(column if quantity.through_outcome else seen))
            is_linear = unpooled.setup.analysis.is_linear_in(
                unpooled.setup.translate.renamed.get(shift.target, shift.target)
            )
            return Axis(*head, sd, MOST_SDS * sd, is_quadratic=is_linear and not quantity.through_outcome)
        if quantity.scale != "log-odds":
            ratio = share / (1 - share) * cells.mean() / seen.mean()
            is_logged = quantity.family is not None and quantity.family.link.name == "log"

            def total(amounts: np.ndarray) -> np.ndarray:
                grown = np.exp(np.clip(amounts, -50, 50))
                return (np.log1p(ratio * grown) if is_logged else grown) + 1e-4 * amounts

            return Axis(*head, 0.6, MOST_LOGS, total, quantity.scale == "log rate")
        chances = draw.means.get(shift.target, np.full(len(cells), (cells == shift.level).mean()))
        odds = logit(
            np.clip(np.quantile(chances[shift.amount != 0], np.linspace(0.02, 0.98, 25)), 1e-3, 1 - 1e-3)
        )
        rate = np.clip((seen if quantity.family else seen == shift.level).mean(), 1e-3, 1 - 1e-3)

        def prevalence(amounts: np.ndarray) -> np.ndarray:
            return (
                logit((1 - share) * rate + share * expit(odds + amounts[:, None]).mean(axis=1))
                + 1e-4 * amounts
            )

        return Axis(*head, 1.5, MOST_LOG_ODDS, prevalence, True)


def _require_departure(model: Model, method: str, options: Mapping[str, Any]) -> None:
    if ("fixed" if method == "ml" else "delta") not in model.method(method).allowed(options):
        remedy = " Use method='mi', which shifts the imputed values." * ("mi" in model.methods)
        raise IdentificationError(f"Under method={method!r} this model has no sensitivity parameter.{remedy}")


def split_by(source: Source, column: str) -> list[str]:
    """Return an expression for each of a column's two values."""
    variable = source.variable(column)
    values = np.unique(variable.values[~variable.missing])
    if len(values) != 2:
        raise DataError(
            f"by needs a column with two values, but {column!r} has {len(values)}. Choose two sets of rows "
            f"instead, as in subgroup=[\"{quote(column)} == 'a'\", \"{quote(column)} != 'a'\"]."
        )
    labels = [int(v) if v % 1 == 0 else float(v) for v in values]
    subgroups = [
        f"{quote(column)} == {(v if variable.levels is None else variable.levels[int(v)])!r}" for v in labels
    ]
    return subgroups
