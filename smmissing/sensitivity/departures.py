"""Departures from missing at random: pattern-mixture shifts, and selection on the unseen value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from smmissing.analysis.regression import Regression
from smmissing.data.columns import Variable
from smmissing.data.design import quote
from smmissing.data.terms import default_term
from smmissing.errors import DataError, IdentificationError
from smmissing.imputation.shifts import read_quantity
from smmissing.methods.conditional_mean import ConditionalMeans
from smmissing.models.base import AnalysisModel, Model
from smmissing.parallel import resolve_seed
from smmissing.results.base import Results
from smmissing.results.imputed import ImputedResults
from smmissing.sensitivity.quantities import Tracked
from smmissing.sensitivity.refits import Axis, Refits
from smmissing.sensitivity.surface import Point

#: How far a default grid may be widened: in standard deviations, log-odds, logs, and log-odds per sd.
MOST_SDS, MOST_LOG_ODDS, MOST_LOGS, MOST_SELECTION = 10.0, 6.0, 3.0, 3.0


class Target(NamedTuple):
    """The variable and the rows to which one sensitivity parameter applies."""

    variable: str
    subgroup: str | None

    @property
    def where(self) -> str:
        return "" if self.subgroup is None else f" where {self.subgroup}"


class TippingRequest(NamedTuple):
    """The arguments of `tipping_point`. `track` reads its term against the starting fit."""

    method: str
    options: Mapping[str, object]
    targets: Sequence[Target]
    track: Callable[[Results], Tracked]

    def names(self, kind: str) -> list[str]:
        """Return a short name for each parameter."""
        first, *others = self.targets
        if not others:
            return [kind]
        return [
            f"{kind}[{t.subgroup if first.variable == others[0].variable else t.variable}]"
            for t in self.targets
        ]

    def given(self, option: str) -> dict[str, object]:
        """Return one of the options that hold something for each variable."""
        value = self.options.get(option) or {}
        if not isinstance(value, Mapping):
            raise TypeError(f"{option} must be a dict with a key for each variable, not {value!r}.")
        return dict(value)

    def delta(self, point: Point) -> dict[str, object]:
        given = self.given("delta")
        if both := {target.variable for target in self.targets} & set(given):
            raise TypeError(
                f"tipping_point sets the delta of {both.pop()!r} itself. Give delta only for others."
            )
        return _delta(given, self.targets, point)

    @property
    def origin(self) -> Point:
        return (0.0,) * len(self.targets)

    def fitter(self, model: Model, option: str) -> Callable[..., Results]:
        """Return what fits `model` with further options, of which `option` holds the departure."""
        allowed, options = model.method(self.method).allowed(self.options), dict(self.options)
        if option not in allowed:
            remedy = " Use method='mi', which shifts the imputed values." * ("mi" in model.methods)
            raise IdentificationError(
                f"Under method={self.method!r} this model has no sensitivity parameter.{remedy}"
            )
        if "rng" in allowed:
            options["rng"] = resolve_seed(options.get("rng"))[1]  # type: ignore[arg-type]
        return lambda **further: model.run(self.method, options | further)


def _delta(given: Mapping[str, object], targets: Sequence[Target], point: Point) -> dict[str, object]:
    own: dict[str, object] = {}
    for variable, _ in targets:
        amounts = {
            t.subgroup: amount for t, amount in zip(targets, point, strict=True) if t.variable == variable
        }
        own[variable] = amounts.get(None, amounts)
    return {**given, **own}


def shift_imputations(model: Model, request: TippingRequest) -> Refits:
    """Impute once, unless the bootstrap has to impute anew at every point."""
    fit = request.fitter(model, "delta")
    baseline = fit(delta=request.delta(request.origin))
    if isinstance(baseline, ImputedResults):
        return ImputationShifts(baseline, request)
    plain = {name: value for name, value in request.options.items() if name not in ("cov_type", "resamples")}
    return _Refitted(fit, request, baseline, shift_imputations(model, request._replace(options=plain)).axes)


class _Refitted(Refits):
    """Runs the whole fit again with each ``delta``."""

    def __init__(
        self, fit: Callable[..., Results], request: TippingRequest, baseline: Results, axes: Sequence[Axis]
    ) -> None:
        self._fit, self._request = fit, request
        super().__init__(baseline, request.track(baseline), axes)

    def _refit(self, point: Point) -> Results:
        return self._fit(delta=self._request.delta(point))


class ImputationShifts(Refits):
    """Shifts the stored imputations of a result, and pools them again."""

    def __init__(self, result: ImputedResults, request: TippingRequest) -> None:
        # The sensitivity parameter replaces a result's own shift, which must not be dropped unnoticed.
        others = {quantity.column for quantity, _ in result.departure.shifts} - {
            t.variable for t in request.targets
        }
        if others and "delta" not in request.options:
            raise TypeError(f"This result shifts {others.pop()!r}. Pass that shift again, as delta=.")
        self._request, self._unpooled = request, result.shiftable.unpooled
        self._subgroups: dict[str, np.ndarray] = {}
        baseline = result.shiftable.shifted(request.given("delta"))
        axes = list(map(self._axis, request.targets, request.names("shift")))
        super().__init__(baseline, request.track(baseline), axes)

    def _refit(self, point: Point) -> Results:
        departure = self._unpooled.read(self._request.delta(point), self._subgroups)
        return self._unpooled.pool(departure, self._request.options.get("n_jobs"))  # type: ignore[arg-type]

    def likely_side(self) -> int:
        """Two imputations are enough to tell, for a linear contrast."""
        if (contrast := self.tracked.contrast) is None:
            return 1
        try:
            departure = self._unpooled.read(self._request.delta((self.axes[0].step,)), self._subgroups)
            pairs = zip(self._unpooled.refit(departure, range(2)), self._unpooled.unshifted, strict=False)
            moves = [after[0] - before[0] for after, before in pairs if isinstance(after, tuple)]
        except DataError:
            return -1
        return -1 if sum((contrast @ move).item() for move in moves) * self((0.0,))[0] > 0 else 1

    def _axis(self, target: Target, name: str) -> Axis:
        (variable, subgroup), where, unpooled = target, target.where, self._unpooled
        quantity = read_quantity(variable, unpooled.plan, unpooled.layout)
        unit = unpooled.read(_delta({}, [target], (1.0,)), self._subgroups)
        if not unit.shifts:
            raise DataError(
                f"No value of {quantity.column!r} is missing{where}, so a shift would change nothing."
            )
        assert unpooled.run is not None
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


def shift_conditional_means(model: Model, request: TippingRequest) -> Refits:
    """Fit the jackknife's imputation models once, since no shift changes them."""
    assert isinstance(model, AnalysisModel)
    model.method(request.method).require_options(request.method, request.options)
    options = {name: value for name, value in request.options.items() if name != "delta"}
    imputed = ConditionalMeans.fit(model.analysis(), **options)  # type: ignore[arg-type]
    baseline, sd = imputed.results(request.delta(request.origin)), float(np.nanstd(imputed.analysis.outcomes))
    axes = []
    for target, name in zip(request.targets, request.names("shift"), strict=True):
        if not imputed.read_delta(_delta({}, [target], (1.0,))).any():
            raise DataError(
                f"No value of {target.variable!r} is missing{target.where}, so a shift would change nothing."
            )
        label = f"Shift in {target.variable}{target.where}"
        axes.append(Axis(*target, name, label, sd, MOST_SDS * sd, is_quadratic=True))
    return _Refitted(imputed.results, request, baseline, axes)


def _selection_axis(target: Target, name: str, column: Variable) -> Axis:
    sd = float(np.nanstd(column.values))
    unit = (
        f"per unit of {column.name}" if column.levels is None else f"for {column.name} = {column.levels[-1]}"
    )
    label = f"Log-odds of being observed, {unit}{target.where}"
    return Axis(*target, name, label, 0.5 / sd, MOST_SELECTION / sd)


def _outcome_or_column(model: Model, name: str) -> Variable:
    if name in model.source or not isinstance(model, AnalysisModel) or name != model.endog_names:
        return model.source.variable(name)
    outcome = model.analysis().outcome
    return Variable(name, outcome.observed, outcome.expression.levels)


def shift_response(model: Model, request: TippingRequest) -> Refits:
    """Add a multiple of the variable to the log-odds of being observed, and weight again."""
    fit, columns = (
        request.fitter(model, "delta"),
        [_outcome_or_column(model, t.variable) for t in request.targets],
    )
    axes = list(map(_selection_axis, request.targets, request.names("coefficient"), columns))
    return _Refitted(fit, request, fit(delta=request.delta(request.origin)), axes)


class SelectionCoefficients(Refits):
    """Holds the variable's coefficient in a selection model, and maximises the likelihood again."""

    def __init__(self, model: Model, request: TippingRequest) -> None:
        self._fit, self._request = request.fitter(model, "fixed"), request
        if any(target.subgroup is not None for target in request.targets):
            raise TypeError("A selection coefficient applies to all rows. For subgroups, use mi, ipw or dr.")
        assert isinstance(model, AnalysisModel)
        analysis = model.analysis()
        self._columns = {
            target.variable: _as_selected(analysis, target.variable) for target in request.targets
        }
        # By default a variable is selected on itself and on the formula's complete variables.
        complete = [name for name in analysis.variables if name not in analysis.incomplete]
        terms = [
            default_term(name, analysis.source, analysis.design.expressions.values()) for name in complete
        ]
        default = {name: " + ".join([term, *terms]) for name, (term, _) in self._columns.items()}
        self._selection = default | request.given("selection")
        self._fitted: dict[Point, Results] = {}
        baseline, columns = self._refit(request.origin), [column for _, column in self._columns.values()]
        axes = list(map(_selection_axis, request.targets, request.names("coefficient"), columns))
        super().__init__(baseline, request.track(baseline), axes)

    def _refit(self, point: Point) -> Results:
        fixed = self._request.given("fixed")
        for (name, (term, column)), amount in zip(self._columns.items(), point, strict=True):
            coefficient = term if column.levels is None else f"{term}[T.{column.levels[-1]}]"
            fixed[name] = {**fixed.get(name, {}), coefficient: amount}  # type: ignore[dict-item]
        if not self._fitted or self._request.options.get("cov_type") == "bootstrap":
            self._fitted[point] = self._fit(selection=self._selection, fixed=fixed)
        else:
            nearest = min(self._fitted, key=lambda other: np.abs(np.subtract(other, point)).sum())
            self._fitted[point] = self._fitted[nearest].refit(fixed=fixed)
        return self._fitted[point]


def _as_selected(analysis: Regression, name: str) -> tuple[str, Variable]:
    """Return how a variable enters a selection model: a transformed outcome does so transformed."""
    outcome = analysis.outcome
    if name in outcome.variables and outcome.name != quote(name):
        return outcome.name, Variable(outcome.name, outcome.observed, outcome.expression.levels)
    return quote(name), analysis.source.variable(name)


#: The kind of departure that each method of fitting allows.
DEPARTURES: dict[str, Callable[[Model, TippingRequest], Refits]] = {
    "mi": shift_imputations,
    "conditional_mean": shift_conditional_means,
    "ipw": shift_response,
    "dr": shift_response,
    "ml": SelectionCoefficients,
}
