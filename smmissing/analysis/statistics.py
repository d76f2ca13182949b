"""What statsmodels' results say of a regression's fit: residuals, R-squared, the likelihood and its tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import special

from smmissing.analysis.data_sets import COMPLETE_ROW_METHODS, observed_outcome, separate_fits, were_fitted
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.errors import IdentificationError
from smmissing.numerics.pooling import pool_likelihood_ratios, pool_r_squared
from smmissing.results.base import Details, Results
from smmissing.results.likelihood import RatioTest
from smmissing.results.records import Extra
from smmissing.results.weighted import WeightedResults

if TYPE_CHECKING:
    from smmissing.analysis.regression import Regression
    from smmissing.results.summary import Summary


class FittedRows(NamedTuple):
    """Rows that stand for the whole sample, the values in their gaps, and the estimates from them."""

    rows: Rows
    values: Values
    weights: np.ndarray
    params: np.ndarray


def fitted_rows(result: Results) -> Iterator[FittedRows]:
    """Yield each completed data set, or else the complete rows; nothing if the gaps were integrated over."""
    analysis, completions = result.analysis, result.completions
    assert analysis is not None
    weights = analysis.sampling.row_weights
    if completions is not None:
        for number, fit in enumerate(completions.analyses):
            rows, values = analysis.in_subset(ALL_ROWS, completions.values(number))
            yield FittedRows(rows, values, weights[rows] / weights[rows].mean(), fit.params)
    elif result.method in COMPLETE_ROW_METHODS or analysis.complete.all():
        rows = analysis.complete_rows
        weights = weights[rows] * (
            result.weighting.inverse[rows] if isinstance(result, WeightedResults) else 1
        )
        yield FittedRows(rows, {}, weights / weights.mean(), result.estimates.params)


def _require_stackable(result: Results, first: Regression) -> None:
    """D4 stacks supplied data sets as values of the first one's variables, so nothing else may differ."""
    for fit in separate_fits(result)[1:]:
        other = cast("Regression", fit.analysis)
        fixed = () if first.has_residuals else set(first.variables) - set(first.covariates)
        pairs = [[each.source.variable(name).values for each in (first, other)] for name in fixed]
        pairs += [] if first.offset is None else [[first.offset, cast("np.ndarray", other.offset)]]
        if not all(np.array_equal(one, another, equal_nan=True) for one, another in pairs):
            raise IdentificationError(
                "The supplied data sets differ in their offset, or in an outcome that is not one number, so "
                "the likelihood-ratio test cannot pool them. Use wald_test."
            )


class FitStatistics(Details):
    """Measures of a regression's fit.

    One that has no meaning for this model or method is an AttributeError.

    Examples
    --------
    >>> import smmissing as smm
    >>> air = smm.datasets.load("airquality")
    >>> larger, smaller = (smm.ols(f, air).fit("cc") for f in ("Temp ~ Wind + Month", "Temp ~ Wind"))
    >>> round(float(larger.compare_lr_test(smaller).statistic), 1)
    24.9
    """

    @property
    def _analysis(self) -> Regression:
        return cast("Regression", self.result.analysis)

    def _each(self, name: str) -> np.ndarray:
        result = self.result
        if result.extras and name in result.extras[0]:
            return np.array([each[name] for each in result.extras], dtype=float)
        found = [
            cast("Regression", fit.analysis).fit_statistics(*data).get(name)
            for fit in separate_fits(result)
            for data in fitted_rows(fit)
        ]
        if not found or found[0] is None:
            raise AttributeError(f"{name} is not defined for this model under method={result.method!r}.")
        return np.array(found, dtype=float)

    @property
    def fittedvalues(self) -> pd.Series | pd.DataFrame:
        """The predicted mean of each row that was fitted; NaN where a covariate is missing."""
        return self.result.predict()[were_fitted(self.result)]

    @property
    def resid(self) -> pd.Series:
        """The outcome less `fittedvalues`; NaN where either is missing."""
        fitted = self.result.fittedvalues
        if isinstance(fitted, pd.DataFrame) or not self._analysis.has_residuals:
            raise AttributeError("This model's outcome is not one number, so it has no residuals.")
        return observed_outcome(self.result)[were_fitted(self.result)] - fitted.to_numpy()

    @property
    def df_model(self) -> int:
        """The number of coefficients in the formula's terms, less any intercept."""
        positions = np.arange(len(self.result.estimates.names))
        return sum(len(positions[at]) for term, at in self.result.terms.items() if term != "Intercept")

    @property
    def df_resid(self) -> int:
        """The rows that were fitted, less the parameters. Tests and intervals use `df`."""
        result = self.result
        rows = result.nobs_complete if isinstance(result, WeightedResults) else result.nobs
        return int((rows or 0) - self._n_parameters)

    @property
    def _n_parameters(self) -> float:
        first: Mapping[str, Extra] = next(iter(self.result.extras), {})
        return len(self.result.estimates.names) + cast("float", first.get("absorbed", 0))

    @property
    def rsquared(self) -> float:
        """The share of a linear model's variance that is explained; pooled on Fisher's z scale under mi."""
        return pool_r_squared(self._each("rsquared"))

    @property
    def rsquared_adj(self) -> float:
        """The same, adjusted for the number of parameters."""
        has_mean = self._analysis.design.has_intercept or self._n_parameters > len(
            self.result.estimates.names
        )
        inflation = (self.df_resid + self._n_parameters - has_mean) / self.df_resid
        return pool_r_squared(1 - (1 - self._each("rsquared")) * inflation)

    @property
    def rsquared_within(self) -> float:
        """The share that is explained of what absorbed fixed effects leave."""
        return pool_r_squared(self._each("rsquared_within"))

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo R-squared, of a model for categories or counts."""
        return pool_r_squared(self._each("prsquared"))

    def _overall_test(self) -> tuple[float, float]:
        slopes = [at for term, at in self.result.terms.items() if term != "Intercept"]
        try:
            identity = np.eye(len(self.result.estimates.names))
            test = self.result.f_test(np.vstack([identity[at] for at in slopes]))
        except ValueError:  # There is no slope, or there are more than the clusters can test.
            return np.nan, np.nan
        return float(test.statistic), float(test.pvalue)

    @property
    def fvalue(self) -> float:
        """Wald's F statistic for all the slopes being zero, with the fit's own covariance."""
        return self._overall_test()[0]

    @property
    def f_pvalue(self) -> float:
        """Its p-value."""
        return self._overall_test()[1]

    @property
    def llf(self) -> float:
        """The log-likelihood of the complete rows, under cc."""
        if self.result.method != "cc" or self._analysis.sampling.weights is not None:
            raise AttributeError("Weighted and imputed data have no likelihood. Use method='cc' or 'ml'.")
        return float(self._each("llf")[0])

    @property
    def aic(self) -> float:
        """Akaike's criterion. As in statsmodels, a GLM's dispersion is not counted."""
        return -2 * self.llf + 2 * self._n_parameters

    @property
    def bic(self) -> float:
        """Schwarz's criterion."""
        return -2 * self.llf + float(np.log(self.result.nobs or 1)) * self._n_parameters

    def summary2(self, alpha: float = 0.05) -> Summary:
        """The same as ``summary``, which is already of statsmodels' second kind.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        return self.result.summary(alpha)

    def compare_lr_test(self, restricted: Results) -> RatioTest:
        """Test a smaller model that is nested in this one, by likelihood ratio.

        Under mi the smaller formula is fitted to this result's own imputations, and the test is D4 (Chan and
        Meng 2022). Unlike `wald_test`, it needs the outcome to follow its family.

        Parameters
        ----------
        restricted : Results
            A fit of the same kind of model to the same data.

        Returns
        -------
        RatioTest
            ``statistic``, ``pvalue`` and ``df``. Under mi, ``statistic / df`` is the F statistic.
        """
        own, small = self._analysis, restricted.analysis
        if type(small) is not type(own) or restricted.description.family != self.result.description.family:
            raise IdentificationError("A likelihood-ratio test needs two fits of one model and family.")
        small = cast("Regression", small)
        is_imputed = self.result.completions is not None
        rows, others = (
            each.source.rows[slice(None) if is_imputed else each.complete] for each in (own, small)
        )
        if is_imputed and small.model is not None and np.isin(others, rows).all() and len(others) < len(rows):
            small = small.model.on_rows(np.isin(small.model.source.rows, rows))
        elif not np.array_equal(rows, others):
            raise IdentificationError(
                f"The two fits use different rows, {len(rows)} and {len(others)}. Fit both to the same "
                "rows, or use wald_test."
            )
        return self._ratio_test(small, own, self._maxima)

    def lr_test_terms(self) -> pd.DataFrame:
        """Test each term of the formula by likelihood ratio, as `compare_lr_test` does.

        A term that is part of a product is left out, since dropping it alone would depend on the coding.

        Returns
        -------
        DataFrame
            By term, the ``statistic``, ``pvalue`` and ``df``.
        """
        own = self._analysis
        own = own if self.result.completions is not None else own.take(np.flatnonzero(own.complete))
        terms, tests, maxima = [term.factors for term in own.design.terms], {}, lru_cache(2)(self._maxima)
        for term in own.design.terms:
            if term.factors and not any(set(term.factors) < set(other) for other in terms):
                smaller = own.with_terms([other for other in terms if other != term.factors])
                tests[term.name] = self._ratio_test(smaller, own, maxima)
        return pd.DataFrame(tests.values(), index=list(tests))

    def _maxima(self, analysis: Regression) -> np.ndarray:
        """Return each data set's greatest log-likelihood, and after imputations their stack's, per copy."""
        completions = self.result.completions
        if completions is None:
            return np.array([analysis.maximum(analysis.complete_rows, {})])
        filled = [completions.values(number) for number in range(len(completions.analyses))]
        rows = np.tile(np.arange(analysis.nobs), len(filled))
        stack = {name: np.concatenate([values[name] for values in filled]) for name in filled[0]}
        each = [analysis.maximum(ALL_ROWS, values) for values in filled]
        return np.array([*each, analysis.maximum(rows, stack) / len(filled)])

    def _ratio_test(
        self, small: Regression, own: Regression, maxima: Callable[[Regression], np.ndarray]
    ) -> RatioTest:
        result = self.result
        if result.method not in ("cc", "mi") or not own.sampling.is_simple or own.subset is not None:
            raise IdentificationError(
                "The likelihood-ratio test holds for independent, unweighted rows under cc, mi or ml. Use "
                "wald_test."
            )
        count, completions = len(own.names) - len(small.names), result.completions
        if count <= 0 or not own.spans(small):
            raise IdentificationError(
                "The fit given is not nested in this one. Call compare_lr_test on the larger model."
            )
        if completions is None:
            return RatioTest.of(2 * float(maxima(own)[0] - maxima(small)[0]), count)
        _require_stackable(result, own)
        ratios = 2 * (maxima(own) - maxima(small))
        ratio, df = pool_likelihood_ratios(ratios[:-1], ratios[-1], count)
        pvalue = special.chdtrc(count, count * ratio) if np.isinf(df) else special.fdtrc(count, df, ratio)
        return RatioTest(float(count * ratio), float(pvalue), count)
