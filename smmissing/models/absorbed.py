"""Linear and Poisson regression with absorbed fixed effects: ``y ~ x | firm + year``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy.special import gammaln, xlogy

from smmissing.analysis.absorbing import Absorbing, effect_extras, effect_key, mean_effects
from smmissing.analysis.identification import require_identified
from smmissing.analysis.within import Absorption, WithinCases, WithinSolution
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.data.fixed_effects import split_effects
from smmissing.data.intake import Intake
from smmissing.errors import FormulaError
from smmissing.imputation.setup import Setup, regression_setup, set_up
from smmissing.joint.formula_plan import Models, plan_imputation
from smmissing.methods.options import Method
from smmissing.models.base import SCORE_METHODS, StandardModel
from smmissing.numerics.absorption import Projection, fit_poisson, require_variation
from smmissing.numerics.families import Family
from smmissing.numerics.scaling import gram, whiten
from smmissing.results.base import Details, MarginsRequest, Results
from smmissing.results.records import Description, Extra

AbsorbingT = TypeVar("AbsorbingT", bound=Absorbing)


class AbsorbedDetails(Details):
    """The absorbed effects."""

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """Each set's estimated effects, by level. All sets but the first have a mean of zero."""
        assert isinstance(self.result.analysis, Absorbing)
        return {e.name: mean_effects(e, self.result.extras) for e in self.result.analysis.effects}


class Demeaned:
    """Columns of the fitted rows less their fixed effects, and the same for other values of one row.

    With effects, the latter needs a fit to all the rows.
    """

    def __init__(self, analysis: Absorbing, rows: Rows, weights: np.ndarray | None) -> None:
        self.absorption, self.projection = analysis.absorbed(rows, weights)
        self.sampling = analysis.sampling.take(rows)
        self.weights = np.ones(self.sampling.size) if weights is None else weights
        self._analysis = analysis

    def columns(self, raw: np.ndarray, names: Any = None) -> np.ndarray:
        """Return the residuals of `raw`. With `names`, they must vary."""
        if self.projection is None:
            return raw
        within = self.projection.residuals(raw)
        within[~self.absorption.kept] = 0.0
        if names is not None:
            require_variation(raw, within, self.weights, names)
        return within

    def solution(self, cases: WithinCases, theta: np.ndarray, transform: np.ndarray) -> WithinSolution:
        return WithinSolution(cases, theta, transform, self.weights, self.absorption, self.sampling)

    def changed(self, rows: np.ndarray, new: np.ndarray, raw: np.ndarray, within: np.ndarray) -> np.ndarray:
        """Return deviations from the other rows' effects, scaled so that their products are a row's share."""
        if self.projection is None:
            return new
        room = np.sqrt(np.maximum(1 - self.projection.leverages[rows], 1e-12))[:, None]
        return (within[rows] / room + room * (new - raw[rows])) * self.absorption.kept[rows, None]

    def statistics(self, y: np.ndarray, within: np.ndarray, residuals: np.ndarray) -> dict[str, Extra]:
        """Return the R² of the kept rows, and the effects. `residuals` still hold those."""
        extras: dict[str, Extra] = {}
        weights = self.weights * self.absorption.kept
        if self.projection is not None:
            residuals, estimates = self.projection.split(residuals)
            extras = effect_extras(self._analysis.effects, self.projection, estimates)
            extras["absorbed"] = float(self.absorption.size)
            extras["rsquared_within"] = float(1 - weights @ residuals**2 / (weights @ within**2))
        is_centred = self.projection is not None or self._analysis.design.has_intercept
        total = weights @ (y - is_centred * np.average(y, weights=weights)) ** 2
        return {"rsquared": float(1 - weights @ residuals**2 / total), **extras}


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbedLinear(Absorbing):
    """The within estimator."""

    title = "Linear model with fixed effects"
    details = (AbsorbedDetails,)

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> WithinSolution:
        demeaned, (raw, y) = Demeaned(self, rows, weights), self.net_arrays(rows, values)
        within, outcome = demeaned.columns(raw, self.names), demeaned.columns(y[:, None])
        whitening = whiten(within, names=self.names)
        X = whitening.apply(within)
        theta = np.linalg.solve(gram(X, weights), (demeaned.weights * outcome[:, 0]) @ X)
        cases = WithinCases(X, X, outcome[:, 0])
        solution = demeaned.solution(cases, theta, whitening.transform)

        def at_values(rows: np.ndarray, values: Values) -> WithinCases:
            new_X, new_y = self.net_arrays(rows, values)
            Z = whitening.apply(demeaned.changed(rows, new_X, raw, within))
            return WithinCases(Z, Z, demeaned.changed(rows, new_y[:, None], y[:, None], outcome)[:, 0])

        def statistics() -> dict[str, Extra]:
            size, errors = int(demeaned.absorption.kept.sum()), cases.at(theta).score
            variance = np.average(errors**2, weights=demeaned.weights * demeaned.absorption.kept)
            llf = -size / 2 * (np.log(2 * np.pi * max(variance, np.finfo(float).tiny)) + 1)
            return {
                "llf": float(llf),
                **demeaned.statistics(y, cases.y, y - raw @ (whitening.transform @ theta)),
            }

        solution.at_values, solution.statistics = at_values, statistics
        return solution

    def describe(self, method: str) -> Description:
        return self.describe_family(super().describe(method))


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbedPoisson(Absorbing):
    """Poisson pseudo-likelihood, whose slopes are consistent in short panels too (Wooldridge 1999)."""

    title = "Poisson model with fixed effects"
    details = (AbsorbedDetails,)

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> WithinSolution:
        (raw, y, offset), codes = self.arrays(rows, values), self.codes(rows)
        absorption, known = Absorption.of(codes, len(y), y), 0.0 if offset is None else offset
        weights = np.ones(len(y)) if weights is None else weights
        kept = weights * absorption.kept
        fit = fit_poisson(raw, y, known, codes, kept, self.names, 1e-16 if start is None else 1e-9)
        within = fit.within * absorption.kept[:, None]
        whitening, mean = whiten(within, names=self.names), np.exp(fit.eta)
        X, theta = whitening.apply(within), whitening.inverse @ fit.params
        cases = WithinCases(X, X, y, fit.eta - X @ theta)
        sampling = self.sampling.take(rows)
        solution = WithinSolution(cases, theta, whitening.transform, weights, absorption, sampling)

        def at_values(at: np.ndarray, values: Values) -> WithinCases:
            """A row's share of the conditional likelihood's score, given the other rows of its unit."""
            new_X, new_y, _ = self.arrays(at, values)
            move, expected = new_X - raw[at], kept[at] * mean[at]
            total = expected / np.maximum(fit.projection.leverages[at], 1e-300)
            rest = np.maximum(total - expected, 1e-12 * total + 1e-300)
            counts = np.maximum(total - kept[at] * y[at], 0.0)
            with np.errstate(all="ignore"):
                own = mean[at] * np.exp(move @ fit.params)
                deviations = (within[at] * (total / rest)[:, None] + move) * absorption.kept[at, None]
                Z, whole = whitening.apply(deviations), rest + kept[at] * own
                return WithinCases(Z, Z, new_y * rest / whole, np.log(counts * own / whole) - Z @ theta)

        def statistics() -> dict[str, Extra]:
            scaled = kept * sampling.size / weights.sum()
            null = np.exp(known) * (kept @ y) / (kept * np.exp(known)).sum()
            llf, llnull = (float(scaled @ (xlogy(y, m) - m - gammaln(y + 1))) for m in (mean, null))
            # A singleton's effect fits its count exactly, so it too can be predicted for.
            is_positive = np.all([np.bincount(levels, y)[levels] > 0 for levels in codes], axis=0)
            eta = np.where(absorption.kept, fit.eta, np.log(np.where(y > 0, y, 1.0)))
            projection = Projection(codes, 1.0 * (absorption.kept | (is_positive & (y > 0))))
            estimates = projection.split(eta - known - raw @ fit.params)[1]
            effects = effect_extras(self.effects, projection, estimates)
            for effect, levels in zip(self.effects, codes, strict=True):
                is_zero = (np.bincount(levels, y) == 0) & (np.bincount(levels) > 0)
                np.asarray(effects[effect_key(effect)])[np.flatnonzero(is_zero)] = -np.inf
            return {"llf": llf, "prsquared": 1 - llf / llnull, "absorbed": float(absorption.size), **effects}

        solution.at_values, solution.statistics = at_values, statistics
        return solution

    def describe(self, method: str) -> Description:
        return self.describe_family(super().describe(method))


@set_up.register
def _set_up_absorbing(analysis: Absorbing, models: Models) -> Setup:
    pooled = replace(analysis, design=analysis.with_intercept(*analysis.designs))
    planned = plan_imputation(pooled, models, analysis.effects)
    require_identified(analysis)
    return regression_setup(analysis, planned)


class AbsorbingModel(StandardModel[AbsorbingT]):
    """Refuses what would depend on the effects themselves, which a few rows each cannot estimate."""

    def method(self, name: str) -> Method:
        if self.whole.effects and name in ("dr", "ml", "bayes"):
            raise ValueError(
                f"method={name!r} cannot be used with absorbed effects: it fills in each row by itself, "
                "while the effects tie a unit's rows together. Use 'mi', 'cc' or 'ipw'."
            )
        return super().method(name)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        allowed = ("dydx", "dyex") if self.whole.family.linear else ("eydx", "eyex")
        is_level = isinstance(request.at, Mapping) and request.method is None and request.variables is None
        if self.whole.effects and (is_level or (request.method or "dydx") not in allowed):
            raise TypeError(
                "These margins depend on the absorbed effects, which have no standard errors. Use "
                f"method={allowed[0]!r} or {allowed[1]!r}, which do not."
            )
        return super().margins(result, request)


def absorbed_model(formula: str, intake: Intake, family: Family, offsets: Mapping[str, Any]) -> Any:
    """Return what `glm` does for a formula with fixed effects."""
    if not family.linear and (family.name, family.link.name) != ("poisson", "log"):
        raise FormulaError(
            f"Fixed effects cannot be absorbed in the {family.name} family with the {family.link.name} link: "
            "with few rows for each level the slopes would be biased (the incidental parameter problem). Use "
            "a linear or Poisson model, or write a few large levels as a C() term."
        )
    kind = AbsorbedLinear if family.linear else AbsorbedPoisson
    analysis = kind.absorb(*split_effects(formula), intake.source, family=family, offset_arguments=offsets)
    methods = {name: method for name, method in SCORE_METHODS.items() if name != "dr"}
    return AbsorbingModel(replace(analysis, formula=formula), intake, methods)
