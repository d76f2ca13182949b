"""Regressions that may absorb fixed effects: their rows, their identification and their predictions."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.analysis.fit import Fit
from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import FormulaPredictor, Regression
from smmissing.analysis.within import Absorption
from smmissing.data.centring import recentred
from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Design, Rows, Term
from smmissing.data.expression import Values
from smmissing.data.fixed_effects import FixedEffect, read_effects, resampled_levels
from smmissing.data.panel_checks import require_treatment_times
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.numerics.absorption import Projection, is_nested, require_variation
from smmissing.numerics.families import Family
from smmissing.results.prediction import Prediction, Predictor
from smmissing.results.records import Description, Estimates, Extra

if TYPE_CHECKING:
    from typing_extensions import Self

# Resampling the rows of levels smaller than this would distort their within variation.
_SHORT_PANEL = 30


def without_absorbed(design: Design, effects: Sequence[FixedEffect]) -> Design:
    """Drop the intercept, and those parts of a product that the effects absorb, as in ``treated * post``.

    The other terms keep their coding.
    """
    if not effects:
        return design

    def is_absorbed(term: Term) -> bool:
        if not any(set(term.factors) < set(other.factors) for other in design.terms):
            return False
        columns = design.block([term], slice(None), {})
        seen = ~np.isnan(columns).any(axis=0)
        return any(all(is_nested(e.codes[seen] + 1, own[seen]) for own in columns) for e in effects)

    reduced = copy.copy(design)
    reduced.names, reduced.terms = [], []
    for term in design.terms:
        if term.factors and not is_absorbed(term):
            start = len(reduced.names)
            reduced.names += design.names[term.columns]
            reduced.terms.append(replace(term, columns=slice(start, len(reduced.names))))
    if not reduced.names:
        raise FormulaError("A formula with fixed effects needs a term before '|', as in 'y ~ x | firm'.")
    return reduced


@dataclass(frozen=True, eq=False)
class _Unscored(Fit):
    fit: Fit

    @property
    def params(self) -> np.ndarray:
        return self.fit.params

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        return self.fit.covariance(cov_type, sampling)


@dataclass(frozen=True, eq=False, kw_only=True)
class Absorbing(Regression):
    """A regression whose `design` has no intercept if there are `effects`."""

    effects: tuple[FixedEffect, ...] = ()

    def __post_init__(self) -> None:
        """Recentring a term must not code the others afresh, for want of an intercept."""
        designs = {name: value for name, value in vars(self).items() if isinstance(value, Design)}
        super().__post_init__()
        for name, design in designs.items() if self.design is not designs["design"] else ():
            own = copy.copy(design)
            own.expressions = {c: recentred(e, self.source, self.moments) for c, e in own.expressions.items()}
            object.__setattr__(self, name, own)

    @classmethod
    def absorb(cls, formula: str, text: str | None, source: Source, **fields: Any) -> Self:
        """Compile `formula`, with the fixed effects that `text` names."""
        effects = read_effects(text, source)
        analysis = cls.compile(formula, source, effects=effects, **fields)
        require_treatment_times(source, analysis.design.expressions.values(), effects)
        if effects and not analysis.design.has_intercept:
            analysis = replace(analysis, design=analysis.with_intercept(analysis.design))
        return replace(analysis, design=without_absorbed(analysis.design, effects))

    def with_intercept(self, *designs: Design) -> Design:
        """Return one design of all the terms, with the intercept that the effects absorb."""
        terms = [term.factors for design in designs for term in design.terms]
        if self.effects:
            terms = [(), *terms]
        known = [expression for design in designs for expression in design.expressions.values()]
        return Design(list(dict.fromkeys(terms)), self.source, known)

    @property
    def designs(self) -> tuple[Design, ...]:
        return (self.design,)

    def codes(self, rows: Rows) -> list[np.ndarray]:
        return [effect.codes[rows] for effect in self.effects]

    def absorbed(self, rows: Rows, weights: np.ndarray | None) -> tuple[Absorption, Projection | None]:
        """Return the informative `rows`, and the projection on their effects. Imputations share both."""
        is_whole = rows is ALL_ROWS and weights is self.sampling.weights
        return self._all_absorbed if is_whole else self._absorbed(rows, weights)

    def _absorbed(self, rows: Rows, weights: np.ndarray | None) -> tuple[Absorption, Projection | None]:
        codes, size = self.codes(rows), self.nobs if isinstance(rows, slice) else len(rows)
        return Absorption.of(codes, size), Projection(codes, weights) if codes else None

    @cached_property
    def _all_absorbed(self) -> tuple[Absorption, Projection | None]:
        return self._absorbed(ALL_ROWS, self.sampling.weights)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_all_absorbed"}

    def net_arrays(self, rows: Rows, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """Return the design, and the outcome less the offset."""
        X, y, offset = self.arrays(rows, values)
        return X, y if offset is None else y - offset

    def fit_completed(self, values: Values, start: np.ndarray | None = None) -> Fit:
        """A row outside a subpopulation has no effect to be scored against, so nothing is calibrated."""
        fit = super().fit_completed(values, start)
        return _Unscored(fit) if self.effects and self.subset is not None else fit

    def maximum(self, rows: Rows, values: Values) -> float:
        raise IdentificationError(
            "The likelihood-ratio test does not hold with absorbed effects or instruments. Use wald_test."
        )

    def on_rows(self, used: np.ndarray, sampling: Sampling) -> Self:
        for effect in self.effects:
            effect.require_known(self.source, used)
        return super().on_rows(used, sampling)

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        return replace(super().take(rows, sampling), effects=tuple(e.take(rows) for e in self.effects))

    @property
    def resampling(self) -> Sampling:
        for effect in self.effects if self.sampling.is_independent else ():
            if self.nobs < _SHORT_PANEL * len(effect.levels):
                raise DataError(
                    f"The levels of {effect.name!r} have few rows each, so this cov_type must keep them "
                    f"whole. Give the model clusters, as in groups={effect.columns[0]!r}."
                )
        return self.sampling

    def resample(self, rows: np.ndarray, sampling: Sampling) -> Self:
        taken = super().resample(rows, sampling)
        effects = [replace(e, codes=resampled_levels(e.codes, rows, sampling)) for e in taken.effects]
        return replace(taken, effects=tuple(effects))

    @property
    def cov_types(self) -> tuple[str, ...]:
        return "nonrobust", "HC0", "HC1", "HC3"

    def df(self, sampling: Sampling, cov_type: str) -> float:
        return sampling.df(sampling.size - len(self.names))

    def describe(self, method: str) -> Description:
        description = super().describe(method)
        names = [effect.name for effect in self.effects]
        return description.adding(statistics={"Fixed effects": ", ".join(names)} if names else {})

    @property
    def extra_levels(self) -> Mapping[str, pd.Index]:
        return {effect_key(effect): effect.levels for effect in self.effects}

    @property
    def predictor(self) -> Predictor | None:
        slopes = FormulaPredictor(self.design, self.source, self.family, self.offset_arguments)
        return EffectPredictor(slopes, self.effects, self.family) if self.effects else slopes


def effect_key(effect: FixedEffect) -> str:
    """The name of an effect's estimates among a fit's extras."""
    return f"effects of {effect.name}"


def mean_effects(effect: FixedEffect, extras: Sequence[Mapping[str, Extra]]) -> pd.Series:
    """Average each level's effect over the data sets in which it had a row."""
    estimates = pd.DataFrame(np.array([each[effect_key(effect)] for each in extras]))
    return estimates.mean().set_axis(effect.levels)


def effect_extras(
    effects: Sequence[FixedEffect], projection: Projection, estimates: Sequence[np.ndarray]
) -> dict[str, Extra]:
    """Return each level's effect, NaN if it had no row. All sets but the first have a mean of zero."""
    means = [own @ total / total.sum() for own, total in zip(estimates, projection.totals, strict=True)]
    shifts = [sum(means[1:]), *(-mean for mean in means[1:])]
    extras: dict[str, Extra] = {}
    for effect, own, total, shift in zip(effects, estimates, projection.totals, shifts, strict=True):
        known = np.where(total > 0, own + shift, np.nan)
        extras[effect_key(effect)] = np.r_[known, np.full(max(len(effect.levels) - len(own), 0), np.nan)]
    return extras


@dataclass(frozen=True, eq=False)
class EffectPredictor(Predictor):
    """Adds the estimated effects, which a fit keeps among its `extras`, to the slopes' predictions."""

    slopes: FormulaPredictor
    effects: tuple[FixedEffect, ...]
    family: Family | None = None
    extras: Sequence[Mapping[str, Extra]] = ()

    def given(self, extras: Sequence[Mapping[str, Extra]]) -> EffectPredictor:
        return replace(self, extras=extras)

    def linear(self, data: Any = None, **given: Any) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        index, exog, offset = self.slopes.linear(data, **given)
        source = Source(self.slopes.source.frame if data is None else data)
        for effect in self.effects:
            estimates = mean_effects(effect, self.extras)
            offset = offset + np.r_[estimates, np.nan][effect.locate(source, data is not None)]
        return index, exog, offset

    def prediction(self, estimates: Estimates, data: Any, which: str, **given: Any) -> Prediction:
        raise TypeError(
            "Absorbed effects have no standard errors, so neither have predictions. Use predict(), or write "
            "the effects as C() terms."
        )


def _as_recorded(variable: Variable) -> np.ndarray:
    """Return the values, with one and the same value for all the rows that have only a given bracket."""
    if (limits := variable.limits) is None:
        return variable.values
    known = pd.Series(variable.provisional).where(variable.missing)
    typical = known.groupby([limits.lower, limits.upper]).transform("first").where(known.notna())
    return np.where(variable.missing, typical, variable.values)


@require_identified.register
def _require_within_variation(analysis: Absorbing, *, allow_separation: bool = False) -> None:
    """Imputed noise would pass for variation in a term that the effects explain wherever it is observed."""
    require_identified.dispatch(Regression)(
        analysis, allow_separation=allow_separation or bool(analysis.effects)
    )
    for design in analysis.designs if analysis.effects else ():
        for term in design.terms_of(analysis.incomplete):
            seen = {name: _as_recorded(analysis.source.variable(name)) for name in term.variables}
            rows = np.flatnonzero(~np.isnan(list(seen.values())).any(axis=0))
            columns = design.block([term], rows, {name: each[rows] for name, each in seen.items()}).T
            within = Projection(analysis.codes(rows)).residuals(columns)
            require_variation(columns, within, None, design.names[term.columns])
