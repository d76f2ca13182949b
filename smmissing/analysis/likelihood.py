"""Regressions that are given by a likelihood. Every method, prediction and margin follows from it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from smmissing.analysis.fit import SolvedEquations
from smmissing.analysis.regression import FormulaPredictor, Regression
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.distributions.base import Law
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.errors import ConvergenceError
from smmissing.numerics.means import MeanFunction
from smmissing.numerics.newton import Solution, maximize
from smmissing.numerics.scaling import Whitening, column_names, row_blocks, whiten
from smmissing.numerics.separation import SeparationError
from smmissing.results.prediction import LinearInputs, Predictor
from smmissing.results.records import Estimates, Extra

_ROWS_AT_ONCE = 2**14
_ROWS_TO_THIN = 2000  # for each column


@dataclass(frozen=True, eq=False, kw_only=True)
class LikelihoodRegression(Regression):
    """A subclass gives the outcome's `law`, the `reporting` of its parameters, and its `means`."""

    law: Law

    @property
    @abstractmethod
    def reporting(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and shift that take the law's coefficients, then its shape, to the reported parameters.

        The coefficients are those of the design's own columns, for one linear predictor after another.
        """

    def parametrize(self, model: ConditionalModel, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the same for a model's free parameters, whose coefficients `basis` takes to the design's."""
        matrix, shift = self.reporting
        matrix = matrix @ block_diag(*[basis] * len(self.law.predictors), np.eye(len(self.law.shape_names)))
        return matrix[:, model.free], shift + matrix[:, ~model.free] @ model.template[~model.free]

    @property
    def distribution(self) -> Law:
        return self.law

    @property
    def cov_types(self) -> tuple[str, ...]:
        return "HC0", "HC1", "nonrobust"

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> MaximumLikelihood:
        X, y, offset = self.arrays(rows, values)
        whitening = whiten(X, names=self.design.names)
        weights = np.ones(len(y)) if weights is None else weights
        cases = Observations(y, whitening.apply(X).T, weights / weights.mean(), self._in_law_units(offset))
        model = ConditionalModel.start(self.law, cases, self.design.has_intercept)
        transform, shift = self.parametrize(model, whitening.transform)
        origin = np.linalg.solve(transform, shift)

        def starts() -> Iterator[np.ndarray]:
            if start is not None:
                yield np.linalg.solve(transform, start) - origin
            if len(y) > _ROWS_TO_THIN * X.shape[1]:
                # A fit to a thinned sample saves half of the passes over a large one.
                prior = Prior(model.initial, 1e-2 * np.eye(len(model.initial)))
                yield replace(model, prior=prior).maximum(cases.take(np.arange(0, len(y), 23)), tol=1.0).x
            yield model.initial

        def objective(params: np.ndarray) -> tuple[Any, Any, Any]:
            values, gradients = zip(*(searched.evaluate(params, part) for part in parts), strict=True)
            return (
                sum(values),
                sum(gradients),
                lambda: sum(searched.information(params, part) for part in parts),
            )

        law, coded = self.law_of(y)
        searched, own = replace(model, law=law), cases._replace(y=coded)
        parts = [own.take(slice(first, first + _ROWS_AT_ONCE)) for first in range(0, len(y), _ROWS_AT_ONCE)]
        with np.errstate(all="ignore"):
            for first in starts():
                solution = maximize(objective, first, tol=1e-8)
                if solution.converged:
                    break
        self._require_finite(model, cases, solution, transform, X)
        fitted = _LikelihoodCases(model, cases, origin)
        return MaximumLikelihood(self, whitening, fitted, solution, transform, weights)

    def law_of(self, y: np.ndarray) -> tuple[Law, np.ndarray]:
        """Return the law and the values `y` in whatever form is quickest to evaluate many times."""
        return self.law, y

    def fit_statistics(
        self, rows: Rows, values: Values, weights: np.ndarray, params: np.ndarray
    ) -> Mapping[str, float]:
        if self.law.support is None:
            return {}
        own, null = (each.fit(rows, values, weights).llf for each in (self, self.with_terms([()])))
        return {"prsquared": 1 - own / null}

    def _in_law_units(self, offset: np.ndarray | None) -> np.ndarray | None:
        return None if offset is None else offset / self.law.unit

    def _require_finite(
        self,
        model: ConditionalModel,
        cases: Observations,
        solution: Solution,
        transform: np.ndarray,
        X: np.ndarray,
    ) -> None:
        """At a maximum the last step is tiny.

        Towards an infinite estimate it stays long, and gains nothing.
        """
        coefficients, shape = replace(model, template=0 * model.template).unpack(solution.step)
        moves = np.abs(coefficients @ cases.columns).max(axis=0)
        if moves.max() > 5e-3 and np.isfinite(moves).all():
            sizes = np.ones(len(self.names))
            for term in self.design.terms:
                sizes[np.r_[(self.terms or {}).get(term.name, [])].astype(int)] = X[:, term.columns].std()
            sizes *= np.abs(transform @ solution.step)
            culprits = np.flatnonzero(sizes > 0.3 * sizes.max()).tolist()
            raise SeparationError(
                f"Separation: the outcome is predicted perfectly in some of the {len(X)} rows, so the "
                f"estimate of {column_names(culprits, self.names)} is infinite. Remove or coarsen the term, "
                "merge rare levels, or use method='bayes' with a prior."
            )
        if not solution.converged or np.abs(shape).max(initial=0) > 5e-3:
            raise ConvergenceError(
                f"The likelihood of {self.outcome.name!r} has no maximum on these {len(X)} rows: the terms "
                "fit it exactly, or one of its levels does not occur. Use fewer terms, or merge levels."
            )

    @property
    def predictor(self) -> Predictor:
        return MeanPredictor(self.design, self.source, None, self.offset_arguments, means=self.means)


@dataclass(frozen=True, eq=False)
class _LikelihoodTerms:
    model: ConditionalModel
    cases: Observations
    params: np.ndarray
    valid: np.ndarray | None

    @cached_property
    def scores(self) -> np.ndarray:
        scores = np.empty((len(self.params), len(self.cases.y)))
        for rows in row_blocks(self.cases.columns.T):
            scores[:, rows] = self.model.scores(self.params, self.cases.take(rows))
        if self.valid is not None:
            scores[:, ~self.valid] = 0.0
        return scores.T

    def total(self, weights: np.ndarray) -> np.ndarray:
        cases = self.cases._replace(weights=weights)
        return self.model.evaluate(self.params, cases if self.valid is None else cases.take(self.valid))[1]

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        cases = self.cases._replace(weights=weights)
        return -self.model.information(self.params, cases if self.valid is None else cases.take(self.valid))

    def leverage(self, inverse: np.ndarray) -> NoReturn:
        raise NotImplementedError

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> NoReturn:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _LikelihoodCases:
    """The working parameters are the model's own plus `origin`, so that the estimates are linear in them."""

    model: ConditionalModel
    cases: Observations
    origin: np.ndarray
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> _LikelihoodTerms:
        return _LikelihoodTerms(self.model, self.cases, theta - self.origin, self.valid)


class MaximumLikelihood(SolvedEquations):
    """The score equations of a `LikelihoodRegression`, on whitened columns."""

    fitted: _LikelihoodCases

    def __init__(
        self,
        analysis: LikelihoodRegression,
        whitening: Whitening,
        fitted: _LikelihoodCases,
        solution: Solution,
        transform: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        self._analysis, self._whitening, self.llf = analysis, whitening, solution.value
        self.fitted, self.theta, self.transform, self.weights = (
            fitted,
            solution.x + fitted.origin,
            transform,
            weights,
        )

    def cases(self, rows: np.ndarray, values: Values) -> _LikelihoodCases:
        X, y, offset = self._analysis.arrays(rows, values)
        columns = self._whitening.apply(X).T
        valid = np.isfinite(columns[-1] + y)
        cases = Observations(y, columns, np.ones(len(y)), self._analysis._in_law_units(offset))
        return replace(self.fitted, cases=cases, valid=None if valid.all() else valid)

    @property
    def extras(self) -> Mapping[str, Extra]:
        return {"llf": self.llf}


@dataclass(frozen=True, eq=False)
class MeanPredictor(FormulaPredictor):
    """Predicts a `MeanFunction`.

    With several categories there is a prediction for each row and each of them.
    """

    means: MeanFunction = field(kw_only=True)

    def _labels(self, which: str) -> tuple[str, ...]:
        categories = self.means.categories
        return categories if which == "mean" else ("",) if self.means.n_predictors == 1 else categories[1:]

    def _evaluate(self, exog: np.ndarray, offset: np.ndarray, which: str, params: np.ndarray) -> np.ndarray:
        coefficients, shape = self.means.split(params)
        eta = coefficients @ exog.T + offset
        return self.means(eta, shape).value if which == "mean" else eta

    def inputs(self, params: np.ndarray, data: Any, which: str, **given: Any) -> LinearInputs:
        """Linearise the predictions on the scale of the link, where the delta method is at its best."""
        self.require_which(which)
        index, exog, offset = self.linear(data, **given)
        means, labels = self.means, self._labels(which)
        coefficients, shape = means.split(params)
        eta = coefficients @ exog.T + offset
        value, in_eta = eta, np.eye(len(eta))[..., None] * np.ones(len(exog))
        in_shape = np.zeros((len(eta), len(shape), len(exog)))
        if which == "mean":
            with np.errstate(all="ignore"):
                value, in_eta, in_shape = means(eta, shape)
                value = means.link.apply(value if len(labels) == 1 else value.clip(1e-300, 1 - 1e-16))
                in_eta, in_shape = (
                    part / means.link.derivative(value)[:, None] for part in (in_eta, in_shape)
                )
        slopes = np.array([means.join(a[:, None] * exog.T, b) for a, b in zip(in_eta, in_shape, strict=True)])
        if labels != ("",):
            rows = index.repeat(len(labels)).to_frame(index=False)
            levels = [*(rows.iloc[:, k] for k in range(index.nlevels)), np.tile(labels, len(index))]
            index = pd.MultiIndex.from_arrays(levels, names=[*index.names, "level"])

        def exact(draws: np.ndarray, at: np.ndarray) -> np.ndarray:
            rows, category = np.divmod(at, len(labels))
            return self._evaluate(exog[rows], offset[rows], which, draws)[category, :, np.arange(len(at))].T

        link = means.link if which == "mean" else None
        return LinearInputs(
            index, slopes.transpose(2, 0, 1).reshape(len(index), -1), value.T.ravel(), link, exact
        )

    def predict(self, estimates: Estimates, data: Any, which: str, **given: Any) -> pd.Series | pd.DataFrame:
        self.require_which(which)
        index, exog, offset = self.linear(data, **given)
        with np.errstate(invalid="ignore"):
            values = self._evaluate(exog, offset, which, estimates.params)
        labels = self._labels(which)
        return pd.Series(values[0], index) if labels == ("",) else pd.DataFrame(values.T, index, list(labels))

    def by_row(self, values: pd.Series, which: str) -> pd.Series | pd.DataFrame:
        labels = self._labels(which)
        if labels == ("",):
            return values
        index = values.index[:: len(labels)].droplevel(-1)
        return pd.DataFrame(values.to_numpy().reshape(-1, len(labels)), index, list(labels))
