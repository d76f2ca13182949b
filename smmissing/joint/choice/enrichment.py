"""Fitting richer versions of one factor, and keeping those that earn their parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from smmissing.data.design import quote
from smmissing.data.expression import Values
from smmissing.distributions.base import Law
from smmissing.distributions.catalogue import tilted
from smmissing.distributions.discrete import Discrete
from smmissing.distributions.family import FamilyLaw, QuasiLaw
from smmissing.distributions.location import Location
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.distributions.ties import is_crowded
from smmissing.joint.build import Builder
from smmissing.joint.choice import score_tests
from smmissing.joint.choice.flexible import ZERO_REBATE, effective, rival_errors, spline_errors
from smmissing.joint.plan import Node
from smmissing.joint.sequential import Factor
from smmissing.numerics.families import resolve_family

_FEWEST_FOR_CHOICE = 20
_MOST_LEVELS_IN_PRODUCTS = 6
_SPREAD_REBATE = 0.8  # in log-likelihood


@dataclass(frozen=True, eq=False)
class Fitted:
    """A factor on all rows, with its fit to some of them."""

    factor: Factor
    cases: Observations
    params: np.ndarray

    @cached_property
    def merit(self) -> float:
        fit = self.factor.regression.log_density(self.params, self.cases) @ self.cases.weights
        law = self.factor.law
        bounds = 0.0
        if isinstance(law, Location):
            is_bounded = np.isfinite([law.scale.lower, law.scale.upper])
            # Fitted bounds are not drawn again, and a second one cuts off a tail that may only be thinned.
            bounds = is_bounded.sum() + is_bounded.all() - ZERO_REBATE * (law.scale.lower == 0)
        coefficients = int(self.factor.regression.free[: self.factor.regression.n_coefficients].sum())
        # A law's shape is cheap to get right and costly to get wrong, so it is charged as in a small sample.
        cost = score_tests.penalty(self.cases.weights.sum()) * (coefficients + 1.5 * bounds)
        cost += score_tests.penalty(0) * (len(self.params) - coefficients + law.charge)
        return float(np.nan_to_num(fit, nan=-np.inf) - cost)

    def predictors(self) -> tuple[np.ndarray, np.ndarray]:
        return self.factor.regression.predictors(self.params, self.cases)

    @property
    def off_heap(self) -> Fitted:
        """The same fit, on the rows that the law does not put on a heap."""
        if not (heaps := self.factor.law.heaps):
            return self
        return replace(self, cases=self.cases.take(np.flatnonzero(~np.isin(self.cases.y, heaps))))

    def merit_beside(self, smooth: Fitted) -> float:
        """Return a discrete law's merit as a density, each cell's probability spread over its width."""
        law, cases = self.factor.law, smooth.off_heap.cases
        assert isinstance(law, Discrete)
        return self.merit - law.cells.log_widths()[law.cells.locate(cases.y)] @ cases.weights


def _better(old: Fitted, new: Fitted) -> Fitted:
    return new if new.merit > old.merit else old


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
        self.is_lenient = isinstance(node.law, str) and builder.is_bent(node.name)
        self._values = {name: column[kept] for name, column in values.items()}
        self._effects = None if effects is None else effects[:, kept]
        #: Every fit made so far.
        self.tried: list[Fitted] = []

    def fit(self, factor: Factor, start: np.ndarray | None = None) -> Fitted:
        cases = effective(factor.cases(self._rows, self._values, self._weights))
        if self._effects is not None:
            offset = self._effects[: len(factor.law.predictors)].copy()
            offset[0] += 0 if cases.offset is None else cases.offset
            cases = cases._replace(offset=offset)
        self.tried.append(Fitted(factor, cases, factor.regression.fit(cases, start)))
        return self.tried[-1]

    def favour(self, fitted: Fitted) -> float:
        """Return the merit, with a rebate for a varying spread where one is to be expected."""
        law = fitted.factor.law
        is_expected = isinstance(law, Location) and law.varying_spread and self._expects_spread(law)
        return fitted.merit + _SPREAD_REBATE * is_expected

    def _expects_spread(self, law: Location) -> bool:
        """Skewed covariates seldom have a constant spread, and one that is missed biases their products."""
        return self.is_lenient and not (law.has_normal_errors and law.scale.is_linear and not law.heaps)

    def with_law(
        self, old: Fitted, law: Law, spread_columns: np.ndarray | None = None, refit: bool = True
    ) -> Fitted:
        """Change the law, starting from, and fixing redundant parameters at, the old fit's values."""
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
        assert regression.prior is not None
        kept = free[regression.free]
        prior = Prior(
            regression.prior.mean[kept],
            regression.prior.precision[np.ix_(kept, kept)],
            regression.prior.squares,
        )
        factor = replace(factor, regression=ConditionalModel(law, width, template, free, prior))
        return self.fit(factor) if refit else Fitted(factor, old.cases, factor.regression.initial)

    def with_terms(self, old: Fitted) -> Fitted:
        """Add the squares, splines and products that the fit's scores call for."""
        law, cases = old.factor.law, old.cases
        if not self._node.may_add_terms:
            return old
        eta, shape = old.predictors()
        scores = law.scores(cases.y, eta, shape).eta
        ones = np.ones(len(cases.y))
        if type(law) is Location:
            curvatures = [ones * np.exp(-2 * law.log_sd(eta, shape)), ones]
        else:
            curvatures = list(np.abs(np.diagonal(law.information(cases.y, eta, shape, ones).eta).T) + 1e-12)
        candidates = score_tests.candidate_terms(
            self._pieces(old.factor), (eta[0] - eta[0].mean()) * cases.weights
        )
        needed = []
        for own, curvature in zip(scores[:3], curvatures, strict=False):
            needed += score_tests.needed_terms(candidates, cases.columns, own, curvature, cases.weights)
        terms = tuple(term.factors for term in old.factor.terms)
        revised = tuple(dict.fromkeys((*terms, *(candidate.term for candidate in needed))))
        if revised == terms:
            return old
        plain = law.varied() if isinstance(law, Location) else law
        fitted = self.fit(self._builder.factor(self._node, self._builder.columns(revised), plain))
        return _better(old, self.enriched(fitted))

    def _pieces(self, factor: Factor) -> list[score_tests.Piece]:
        plan, pieces = self._builder.plan, []
        for name, (code,) in zip(factor.parents, plan.main_effects(factor.parents)[1:], strict=True):
            expression = self._builder.expression(code)
            known = {v: plan.source.variable(v).values[self._rows] for v in expression.variables}
            encoded = expression.evaluate({**known, **self._values})
            if expression.levels is None:
                pieces.append(score_tests.Piece(code, name, encoded[0], False))
            elif len(expression.levels) <= _MOST_LEVELS_IN_PRODUCTS:
                for k, level in list(enumerate(expression.levels))[1:]:
                    if isinstance(level, (str, int, float)):
                        pieces.append(
                            score_tests.Piece(
                                f"({quote(name)} == {level!r})", name, (encoded == k) * 1.0, True
                            )
                        )
        return pieces

    def enriched(self, fitted: Fitted) -> Fitted:
        """Give the law whatever its score tests call for, keeping its scale and link."""
        law = fitted.factor.law
        is_final = not self._node.may_change_law or (isinstance(law, Location) and not law.can_vary)
        if is_final or fitted.cases.weights.sum() < _FEWEST_FOR_CHOICE:
            return fitted
        if isinstance(law, Location):
            # Either misfit can pass for the other, so the one that explains more is mended first.
            spread, errors = self._with_spread(fitted), self._with_errors(fitted)
            if spread is not fitted and (errors is fitted or spread.merit > errors.merit):
                return self._with_errors(spread)
            return fitted if errors is fitted else self._with_spread(errors)
        if isinstance(law, Discrete):
            return self._with_statistics(fitted, law)
        is_outcome = fitted.factor.family is not None
        return self._with_dispersion(fitted, law) if is_outcome and isinstance(law, FamilyLaw) else fitted

    def misfits(self, fitted: Fitted) -> bool:
        """Whether a continuous variable's errors depart from normal ones of constant spread."""
        return score_tests.is_not_normal(*self._errors(fitted)) or bool(self._spread_columns(fitted).any())

    @staticmethod
    def _errors(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardised errors, and their weights."""
        fitted, law = fitted.off_heap, fitted.factor.law
        assert isinstance(law, Location)
        return law.standardise(fitted.cases.y, *fitted.predictors())[0], fitted.cases.weights

    @staticmethod
    def _spread_columns(fitted: Fitted, is_lenient: bool = False) -> np.ndarray:
        fitted = fitted.off_heap
        cases, (eta, shape) = fitted.cases, fitted.predictors()
        in_log_sd = fitted.factor.law.scores(cases.y, eta, shape).shape[0]
        return score_tests.spread_predictors(cases.columns, eta[0], in_log_sd, cases.weights, is_lenient)

    def _with_spread(self, fitted: Fitted) -> Fitted:
        law = fitted.factor.law
        assert isinstance(law, Location)
        is_lenient = self._expects_spread(law)
        if law.varying_spread or not (columns := self._spread_columns(fitted, is_lenient)).any():
            return fitted
        varying = self.with_law(fitted, law.varied(law.errors, varying_spread=True), columns)
        return varying if self.favour(varying) > fitted.merit else fitted

    def _with_errors(self, fitted: Fitted) -> Fitted:
        law = fitted.factor.law
        assert isinstance(law, Location)
        if not law.has_normal_errors:
            return fitted
        errors, weights = self._errors(fitted)
        if self._node.law == "flexible":
            return self.with_law(
                fitted, law.varied(spline_errors(errors, weights, law.scale), law.varying_spread)
            )
        if is_crowded(fitted.off_heap.cases.y):
            return fitted
        densities = rival_errors(errors, weights, law.scale, fitted.factor.family is None, self.is_lenient)
        rivals = [self.with_law(fitted, law.varied(density, law.varying_spread)) for density in densities]
        return reduce(_better, rivals, fitted)

    def _with_statistics(self, fitted: Fitted, law: Discrete) -> Fitted:
        target = self._builder.targets[self._node.name]
        while law.name != "multinomial" and fitted.factor.width > 1:
            richer = tilted(target, len(law.predictors) + 1)
            added = (len(richer.predictors) - len(law.predictors)) * (fitted.factor.width - 1)
            if not added or (added + len(fitted.params)) * 4 > fitted.cases.weights.sum():
                break
            trial = self.with_law(fitted, richer, refit=False)
            regression = trial.factor.regression
            gradient = regression.evaluate(trial.params, trial.cases)[1]
            if not score_tests.score_test_rejects(
                gradient, regression.information(trial.params, trial.cases), added
            ):
                break
            if (refitted := self.fit(trial.factor)).merit <= fitted.merit:
                break
            fitted, law = refitted, richer
        return fitted

    def _with_dispersion(self, fitted: Fitted, law: FamilyLaw) -> Fitted:
        """Replace an outcome's Poisson law if the counts do not follow it."""
        family, cases = law.family, fitted.cases
        if family.name != "poisson" or isinstance(law, QuasiLaw):
            return fitted
        mean = family.mean(law.at(*fitted.predictors())[1])
        excess = score_tests.dispersion_excess((cases.y - mean) / np.sqrt(mean), cases.weights)
        if not excess:
            return fitted
        target = self._builder.targets[self._node.name]
        overdispersed = replace(resolve_family("negative_binomial"), link=family.link)
        wider = QuasiLaw(family, target.observed) if excess < 0 else FamilyLaw(overdispersed, target.observed)
        fitted = self.with_law(fitted, wider)
        if not self._node.may_leave_family or self._node.offset is not None:
            return fitted
        columns = fitted.factor.columns
        free_form = self.enriched(self.fit(self._builder.factor(self._node, columns, tilted(target))))
        return free_form if excess < 0 or free_form.merit_beside(fitted) > fitted.merit else fitted

    def best_with(self, first: Factor, law: Law) -> Fitted:
        """Return the best version of `law`, starting from the terms of `first`."""
        plain = self.fit(self._builder.factor(self._node, first.columns, law, len(first.terms)))
        return _better(self.enriched(plain), self.with_terms(plain))
