"""The candidates for one variable's model, each grown for as long as the criterion rises.

A number has two: a regression on a fitted scale with flexible errors and spread, and a density-ratio model.
An outcome's family and formula come first, and stay unless they are beaten.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from smmissing.data.design import quote
from smmissing.data.expression import Expression, Values
from smmissing.data.terms import default_term
from smmissing.distributions import catalogue
from smmissing.distributions.base import Law
from smmissing.distributions.discrete import Discrete
from smmissing.distributions.family import FamilyLaw
from smmissing.distributions.location import Location
from smmissing.distributions.regression import ConditionalModel, Prior
from smmissing.distributions.scales import Scale
from smmissing.distributions.ties import has_point_mass_at_end, is_crowded, is_lumpy, is_open_count
from smmissing.joint.build import Builder
from smmissing.joint.choice import score_tests
from smmissing.joint.choice.criterion import Fitted, better, penalty
from smmissing.joint.choice.flexible import best_scale, effective, spline_errors
from smmissing.joint.plan import Node
from smmissing.joint.sequential import Factor
from smmissing.numerics.families import Family, resolve_family

_FEWEST_FOR_CHOICE = 20
_MOST_LEVELS_IN_PRODUCTS = 6
_ROWS_PER_PARAMETER = 4


def _overshoots(fitted: Fitted) -> bool:
    """Whether a covariate's model for counts expects several observed rows beyond the largest.

    The variable is then a score at the end of its scale, and the model would impute impossible values.
    """
    law, (y, _, weights, _) = fitted.factor.law, fitted.cases
    if not law.is_count or fitted.factor.family is not None:
        return False
    eta, shape = fitted.predictors()
    beyond = sum(np.exp(law.log_density(np.full(len(y), y.max() + k), eta, shape)) for k in range(1, 9))
    # The largest values' weights tell how much less often than others they are seen.
    return bool(beyond @ weights / weights[np.argsort(y)[-10:]].mean() > 2.5)


class Chooser:
    """Revises one node's factor, on the rows that `weights` select.

    Parameters
    ----------
    builder : Builder
    node : Node
    rows : ndarray
        Positions, among the plan's rows, of the sample in use.
    values : mapping
        Completed values of the incomplete targets on that sample.
    weights : ndarray
        A weight for each of `rows`.
    effects : ndarray, optional
        Random intercepts on `rows`, of shape (predictors, rows).
    """

    def __init__(
        self,
        builder: Builder,
        node: Node,
        rows: np.ndarray,
        values: Values,
        weights: np.ndarray,
        effects: np.ndarray | None,
    ) -> None:
        kept = np.flatnonzero(weights)
        self._builder, self._node, self._rows, self._weights = builder, node, rows[kept], weights[kept]
        self._target = builder.targets[node.name]
        self._values = {name: column[kept] for name, column in values.items()}
        self._effects = None if effects is None else effects[:, kept]

    def revised(self, factor: Factor, params: np.ndarray) -> Fitted | None:
        """Return a better model than `factor`, if there is one."""
        if len(self._rows) < _FEWEST_FOR_CHOICE:
            return None
        current = self._fit(factor, params)
        best = self._grown(current)
        if self._node.may_change_law:
            for law in self._regressions(current):
                rival = self._grown(self._fit_law(factor, law))
                best = best if _overshoots(rival) else better(best, rival)
            if laws := self._density_ratios(best):
                start = reduce(better, (self._fit_law(factor, law) for law in laws))
                best = better(best, self._grown(start))
        return None if best is current else best

    def _regressions(self, current: Fitted) -> list[Law]:
        """Return the parametric rivals of the first model."""
        law, family, observed = current.factor.law, self._node.law, self._target.observed
        if isinstance(family, Family):
            if type(law) is not FamilyLaw:
                return []
            if family.name == "poisson" and observed.max() > 1:
                return [FamilyLaw(replace(resolve_family("negative_binomial"), link=family.link), observed)]
            is_amount = self._node.may_leave_family and family.link.name == "log" and not family.discrete
            return [catalogue.lognormal(self._target)] if is_amount and observed.min() > 0 else []
        if type(law) is not Location:
            if self._may_change_kind and has_point_mass_at_end(observed):
                return [catalogue.two_part(self._target)]
            return (
                [catalogue.poisson(self._target)] if self._may_change_kind and is_open_count(observed) else []
            )
        scales = [
            Scale().standardised(observed),
            best_scale(current.cases, np.union1d(observed, current.cases.y)),
        ]
        # Errors that are not normal may still be additive in the logarithm, as in a gamma distribution.
        if observed.min() > 0 and np.isfinite(scales[-1].lower):
            scales.append(catalogue.lognormal(self._target).scale)
        distinct = {(scale.lower, scale.upper): scale for scale in scales}
        distinct[law.scale.lower, law.scale.upper] = law.scale
        if law.is_plain:
            del distinct[law.scale.lower, law.scale.upper]
        return [Location(scale) for scale in distinct.values()]

    @property
    def _may_change_kind(self) -> bool:
        """Random intercepts and offsets do not carry over from one kind of model to another."""
        node = self._node
        is_open = node.law == "auto" or (node.may_leave_family and node.offset is None)
        return is_open and self._effects is None and not self._target.labels

    def _density_ratios(self, best: Fitted) -> list[Discrete]:
        """Return the simplest density-ratio models not yet tried, unless a textbook model fits."""
        law = best.factor.law
        is_textbook = law.is_plain if isinstance(law, Location) else law.name.startswith("poisson")
        is_binary = len(np.unique(self._target.observed)) == 2
        is_amount = self._node.is_outcome and not (law.is_count or is_lumpy(self._target.observed))
        if not self._may_change_kind or is_textbook or is_binary or is_amount:
            return []
        firsts = [first for first in ("value", "rank") if (first,) != law.predictors[:1]]
        return [catalogue.density_ratio(self._target, (first,)) for first in firsts]

    def _fit(self, factor: Factor, start: np.ndarray | None = None) -> Fitted:
        cases = effective(factor.cases(self._rows, self._values, self._weights))
        if self._effects is not None:
            offset = self._effects[: len(factor.law.predictors)].copy()
            offset[0] += 0 if cases.offset is None else cases.offset
            cases = cases._replace(offset=offset)
        solution = factor.regression.maximum(cases, start)
        return Fitted(factor, cases, solution.x, solution.converged)

    def _fit_law(self, factor: Factor, law: Law) -> Fitted:
        return self._fit(self._builder.factor(self._node, factor.columns, law, len(factor.terms)))

    def _extended(self, old: Fitted, law: Law, spread_columns: np.ndarray | None = None) -> Factor:
        """Return the factor with a richer `law`, starting from, and fixing redundant parameters at, `old`."""
        factor = self._builder.factor(self._node, old.factor.columns, law, len(old.factor.terms))
        regression, before = factor.regression, old.factor.regression
        template, free = regression.template.copy(), regression.free.copy()
        coefficients, shape = before.unpack(old.params)
        for name, row in zip(old.factor.law.predictors, coefficients, strict=True):
            template[law.predictors.index(name) * len(row) :][: len(row)] = row
        if law.shape_names[: len(shape)] == old.factor.law.shape_names:
            template[regression.n_coefficients :][: len(shape)] = shape
        width = regression.width
        if isinstance(law, Location) and law.varying_spread:
            free[width : 2 * width] &= (
                before.free[width : 2 * width] if spread_columns is None else spread_columns
            )
        prior, kept = regression.prior, free[regression.free]
        assert prior is not None
        prior = Prior(prior.mean[kept], prior.precision[np.ix_(kept, kept)], prior.squares)
        return replace(factor, regression=ConditionalModel(law, width, template, free, prior))

    def _grown(self, fitted: Fitted) -> Fitted:
        """Add the terms, and then the freedom of shape, that raise the criterion."""
        if fitted.merit == -np.inf:
            return fitted
        terms = tuple(term.factors for term in fitted.factor.terms)
        needed = tuple(dict.fromkeys((*terms, *self._needed_terms(fitted))))
        if needed == terms:
            return self._reshaped(fitted)
        law = fitted.factor.law
        plain = law.varied() if isinstance(law, Location) else law
        wider = self._fit(self._builder.factor(self._node, self._builder.columns(needed), plain))
        return better(self._reshaped(fitted), self._reshaped(wider))

    def _needed_terms(self, fitted: Fitted) -> list[tuple[str, ...]]:
        """Return the squares, splines and products that the fit's scores call for."""
        law, cases = fitted.factor.law, fitted.cases
        if not self._node.may_add_terms:
            return []
        eta, shape = fitted.predictors()
        ones = np.ones(len(cases.y))
        if type(law) is Location:
            curvatures = [ones * np.exp(-2 * law.log_sd(eta, shape)), ones]
        else:
            curvatures = list(np.abs(np.diagonal(law.information(cases.y, eta, shape, ones).eta).T) + 1e-12)
        candidates = score_tests.candidate_terms(
            self._pieces(fitted.factor), (eta[0] - eta[0].mean()) * cases.weights
        )
        return [
            candidate.term
            for scores, curvature in zip(law.scores(cases.y, eta, shape).eta[:3], curvatures, strict=False)
            for candidate in score_tests.needed_terms(
                candidates, cases.columns, scores, curvature, cases.weights
            )
        ]

    def _pieces(self, factor: Factor) -> list[score_tests.Piece]:
        source, pieces = self._builder.plan.source, []
        # Only a factor that was compiled from its own name can be written into a further term.
        written = [each for each in self._builder.plan.expressions if type(each) is Expression]
        for name in factor.parents:
            code = default_term(name, source, written)
            expression = self._builder.expression(code)
            known = {v: source.variable(v).values[self._rows] for v in expression.variables}
            encoded = expression.evaluate({**known, **self._values})
            if expression.levels is None:
                pieces.append(score_tests.Piece(code, name, encoded[0], False))
            elif len(expression.levels) <= _MOST_LEVELS_IN_PRODUCTS:
                pieces += [
                    score_tests.Piece(f"({quote(name)} == {level!r})", name, (encoded == k) * 1.0, True)
                    for k, level in enumerate(expression.levels)
                    if k and isinstance(level, (str, int, float))
                ]
        return pieces

    def _reshaped(self, fitted: Fitted) -> Fitted:
        law = fitted.factor.law
        if not self._node.may_change_law or fitted.merit == -np.inf:
            return fitted
        if isinstance(law, Discrete):
            return self._with_statistics(fitted)
        if not isinstance(law, Location):
            return fitted
        # Either misfit can pass for the other, so the one that explains more is mended first.
        spread, errors = self._with_spread(fitted), self._with_errors(fitted)
        if spread is not fitted and better(errors, spread) is spread:
            return self._with_errors(spread)
        return fitted if errors is fitted else self._with_spread(errors)

    def _with_spread(self, fitted: Fitted) -> Fitted:
        law, rest = fitted.factor.law, fitted.off_point_masses
        assert isinstance(law, Location)
        if law.varying_spread:
            return fitted
        in_log_sd = law.scores(rest.cases.y, *rest.predictors()).shape[0]
        columns = score_tests.spread_predictors(rest.cases.columns, in_log_sd, rest.cases.weights)
        if not columns.any():
            return fitted
        return better(fitted, self._fit(self._extended(fitted, law.varied(law.errors, True), columns)))

    def _with_errors(self, fitted: Fitted) -> Fitted:
        law, rest = fitted.factor.law, fitted.off_point_masses
        assert isinstance(law, Location)
        errors, weights = law.standardise(rest.cases.y, *rest.predictors())[0], rest.cases.weights
        is_named = self._node.law == "flexible"
        is_worth_trying = score_tests.is_not_normal(errors, weights) and not is_crowded(rest.cases.y)
        is_worth_trying &= not self._node.keeps_normal_errors
        if not law.has_normal_errors or not (is_named or is_worth_trying):
            return fitted
        flexible = law.varied(spline_errors(errors, weights, law.scale), law.varying_spread)
        rival = self._fit(self._extended(fitted, flexible))
        return rival if is_named else better(fitted, rival)

    def _with_statistics(self, fitted: Fitted) -> Fitted:
        """Let the predictors act on further summaries of the value, where a score test promises a gain."""
        count, added = fitted.cases.weights.sum(), fitted.factor.width - 1
        for name in catalogue.STATISTICS if added and fitted.factor.law.name != "multinomial" else ():
            present = fitted.factor.law.predictors
            if name in present or (added + len(fitted.params)) * _ROWS_PER_PARAMETER > count:
                continue
            richer = catalogue.density_ratio(self._target, (*present, name))
            if richer.predictors == present:
                continue
            factor = self._extended(fitted, richer)
            regression = factor.regression
            gradient = regression.evaluate(regression.initial, fitted.cases)[1]
            gain = gradient @ np.linalg.solve(
                regression.information(regression.initial, fitted.cases), gradient
            )
            if gain / 2 > 0.8 * penalty(count) * added:
                fitted = better(fitted, self._fit(factor))
        return fitted
