"""The result that every model and method returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from statsmodels.base.wrapper import ResultsWrapper

from smmissing.results import hypotheses, layout
from smmissing.results.prediction import Prediction
from smmissing.results.records import Description, Estimates, ModelNames, Predictor, Table

if TYPE_CHECKING:
    from smmissing.results.margins import Margins
    from smmissing.results.summary import Summary


class Results(ResultsWrapper):
    """Estimates with their tests, intervals, predictions and summary, under statsmodels' names.

    Parameters
    ----------
    estimates : Estimates
    description : Description
    model : object, optional
        The model that was fitted; it has ``endog_names`` and ``exog_names``.
    terms : mapping of str to slice, optional
        The coefficients of each term of the formula. By default each coefficient is a term.
    predictor : Predictor, optional
        Needed for `predict` and `get_prediction`.

    Notes
    -----
    A subclass may override `conf_int`, `_test_columns`, `_extra_columns` and `_extra_tables`.
    """

    # The base class is how stargazer knows a result. Nothing is wrapped, so its forwarding is undone.
    __getattribute__ = object.__getattribute__
    __dir__ = object.__dir__
    #: The heading of the estimates in the summary.
    _label = "coef"

    def __init__(
        self,
        estimates: Estimates,
        description: Description,
        *,
        model: Any = None,
        terms: Mapping[str, slice] | None = None,
        predictor: Predictor | None = None,
    ) -> None:
        names = list(estimates.names)
        self.estimates = estimates
        self.description = description
        self.model = ModelNames(description.outcome or "y", names) if model is None else model
        self.terms = dict(terms or {name: slice(at, at + 1) for at, name in enumerate(names)})
        self.predictor = predictor

    def _series(self, values: np.ndarray) -> pd.Series:
        """A fresh Series by coefficient: table packages rename the index in place."""
        return pd.Series(np.array(values, dtype=float), index=list(self.estimates.names))

    @property
    def params(self) -> pd.Series:
        """The estimates."""
        return self._series(self.estimates.params)

    @property
    def bse(self) -> pd.Series:
        """The standard errors."""
        return self._series(np.sqrt(np.maximum(np.diag(self.estimates.cov), 0.0)))

    @property
    def df(self) -> pd.Series:
        """The degrees of freedom of each coefficient; infinite where the normal law is used."""
        return self._series(self.estimates.df_rule.each(np.eye(len(self.estimates.names))))

    @property
    def tvalues(self) -> pd.Series:
        """The estimates divided by their standard errors."""
        return self._series(hypotheses.ratio(self.estimates.params, self.bse.to_numpy()))

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-value for each coefficient being zero."""
        return self._series(hypotheses.two_sided_pvalue(self.tvalues.to_numpy(), self.df.to_numpy()))

    @property
    def use_t(self) -> bool:
        """Whether tests and intervals use Student's t."""
        return bool(np.isfinite(self.df).any())

    @property
    def method(self) -> str:
        """The method that made the fit."""
        return self.description.method

    @property
    def cov_type(self) -> str | None:
        """The kind of covariance."""
        return self.description.cov_type

    @property
    def nobs(self) -> int | None:
        """The number of rows that the fit used."""
        return self.description.nobs

    @property
    def nobs_supplied(self) -> int | None:
        """The number of rows in the data."""
        return self.description.nobs_supplied

    @property
    def nobs_complete(self) -> int | None:
        """The number of rows with every variable of the formula observed."""
        return self.description.nobs_complete

    def cov_params(self) -> pd.DataFrame:
        """The covariance matrix of the estimates."""
        names = list(self.estimates.names)
        return pd.DataFrame(self.estimates.cov.copy(), index=names, columns=names)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The lower (column 0) and upper (column 1) limits of each 1 - `alpha` interval."""
        half = hypotheses.critical_value(alpha, self.df.to_numpy()) * self.bse
        return pd.DataFrame({0: self.params - half, 1: self.params + half})

    def _constraints(self, hypothesis: Any) -> hypotheses.Constraints:
        return hypotheses.read_constraints(hypothesis, list(self.estimates.names), self.terms)

    def t_test(self, r_matrix: Any) -> Any:
        """Estimate and test linear combinations of the coefficients, one at a time.

        Parameters
        ----------
        r_matrix : str, array or tuple
            Equations such as ``"x = z, I(z**2) = 0"``, a matrix L for L params = 0, or ``(L, q)``.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        return hypotheses.t_test(self.estimates, self._constraints(r_matrix))

    def wald_test(self, r_matrix: Any, *, use_f: bool | None = None, scalar: bool = True) -> Any:
        """Test linear hypotheses jointly.

        Parameters
        ----------
        r_matrix : str, array or tuple
            As for `t_test`. The name of a term, such as ``"C(stage)"``, tests all its coefficients.
        use_f : bool, optional
            F or chi-square. The default is F where the denominator df is finite.
        scalar : bool
            Accepted as in statsmodels; the statistic is always a number.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        return hypotheses.wald_test(self.estimates, self._constraints(r_matrix), use_f)

    def f_test(self, r_matrix: Any) -> Any:
        """`wald_test` in its F form."""
        return self.wald_test(r_matrix, use_f=True)

    def wald_test_terms(self, *, skip_single: bool = False, scalar: bool = True) -> Any:
        """Test each term of the formula, with all the columns of a factor or spline together.

        Parameters
        ----------
        skip_single : bool
            Leave out the terms that have one coefficient.
        scalar : bool
            Accepted as in statsmodels; the statistics are always numbers.

        Returns
        -------
        statsmodels.stats.contrast.WaldTestResults
        """
        from statsmodels.stats.contrast import WaldTestResults

        use_f, identity, rows = self.use_t, np.eye(len(self.estimates.names)), {}
        for term, columns in self.terms.items():
            contrasts = identity[columns]
            if len(contrasts) > skip_single:
                test = hypotheses.wald_test(self.estimates, (contrasts, np.zeros(len(contrasts))), use_f)
                df = [test.df_num, test.df_denom] if use_f else [test.df_denom]
                rows[term] = [test.statistic, float(test.pvalue), *df]
        labels = ["statistic", "pvalue", "df_constraint", "df_denom"][: 3 + use_f]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=labels)
        return WaldTestResults(None, "F" if use_f else "chi2", None, table=table)

    def _linear(
        self, data: Any, which: str, inputs: Mapping[str, Any]
    ) -> tuple[pd.Index, np.ndarray, np.ndarray, Any]:
        """The index, design and linear predictor of `data`, and the family if means are wanted."""
        if self.predictor is None:
            raise TypeError(f"This result ({layout.title(self.description)}) has no formula to predict from.")
        if which not in ("mean", "linear"):
            raise ValueError(f"which must be 'mean' or 'linear'; got {which!r}.")
        index, exog, offset = self.predictor.linear(data, **inputs)
        eta = exog @ self.estimates.params + (0.0 if offset is None else offset)
        return index, exog, eta, self.predictor.family if which == "mean" else None

    def predict(
        self, exog: Any = None, *, which: Literal["mean", "linear"] = "mean", **inputs: Any
    ) -> pd.Series:
        """Predict the mean of each row; NaN where one of its inputs is missing.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows, with the raw columns that the formula reads. The default is the model's data.
        which : {"mean", "linear"}
            The outcome's scale or the link's.
        **inputs
            ``offset`` or ``exposure`` for the new rows.

        Returns
        -------
        Series
            With the index of the rows.
        """
        index, _, eta, family = self._linear(exog, which, inputs)
        if family is not None:
            known = ~np.isnan(eta)
            eta[known] = family.mean(eta[known])
        return pd.Series(eta, index=index)

    def get_prediction(
        self, exog: Any = None, *, which: Literal["mean", "linear"] = "mean", **inputs: Any
    ) -> Prediction:
        """As `predict`, with standard errors and intervals: see ``summary_frame()`` of the answer."""
        return Prediction(self.estimates, *self._linear(exog, which, inputs))

    def get_margeff(
        self,
        at: str | Mapping[str, Any] = "overall",
        method: Literal["dydx", "eyex", "dyex", "eydx"] | None = None,
        *,
        variables: str | Sequence[str] | None = None,
        dummy: bool = False,
        unconditional: bool = False,
    ) -> Margins:
        """Average marginal effects or predictive margins, over the whole population.

        Every term that reads a variable moves with it. Factors, booleans and steps such as ``I(x > 0)`` give
        the change from their reference level.

        Parameters
        ----------
        at : {"overall", "mean"} or dict
            Rows as they are, or with their numeric variables at the means. A dict such as
            ``{"age": [40, 60], "sex": "f"}`` sets every row to each combination, and gives the mean outcome
            there; with `variables` or `method` it gives the effects there.
        method : {"dydx", "eyex", "dyex", "eydx"}, optional
            Slopes (the default), elasticities or semi-elasticities.
        variables : str or list of str, optional
            Raw columns. The default is all those on the formula's right-hand side.
        dummy : bool
            Give the change from 0 to 1, not the slope, for numeric columns that hold just those values.
        unconditional : bool
            Let the standard errors include the sampling of the covariates, which are otherwise taken as
            fixed, as in statsmodels.

        Returns
        -------
        Margins
            A result like any other, which also has ``margeff``, ``margeff_se`` and ``summary_frame()``.
        """
        from smmissing.margins.estimate import get_margeff

        return get_margeff(self, at, method, variables, dummy, unconditional)

    def _test_columns(self) -> dict[str, pd.Series]:
        """The tidy frame's columns between the standard error and the interval."""
        return {"statistic": self.tvalues, "df": self.df, "p_value": self.pvalues}

    def _extra_columns(self) -> dict[str, pd.Series]:
        """The method's own columns, after the interval."""
        return {}

    def _extra_tables(self, alpha: float) -> Sequence[Table]:
        """The method's own tables, below the coefficients."""
        return ()

    def to_frame(self, alpha: float = 0.05, *, exponentiate: bool = False) -> pd.DataFrame:
        """One row per coefficient.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        exponentiate : bool
            Give exp of the estimates and limits, with delta-method errors. Tests are unchanged.

        Returns
        -------
        DataFrame
            With the columns estimate, std_error, statistic, df, p_value, conf_low and conf_high,
            followed by the method's own.
        """
        estimate, error, limits = self.params, self.bse, self.conf_int(alpha)
        if exponentiate:
            with np.errstate(over="ignore"):
                estimate, limits = np.exp(estimate), np.exp(limits)
            error = estimate * error
        columns = {
            "estimate": estimate,
            "std_error": error,
            **self._test_columns(),
            "conf_low": limits.iloc[:, 0],
            "conf_high": limits.iloc[:, 1],
            **self._extra_columns(),
        }
        return pd.DataFrame(columns).rename_axis("term")

    def summary(self, alpha: float = 0.05, *, exponentiate: bool = False) -> Summary:
        """The coefficient table, with the rows used, the helper models and the assumption.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        exponentiate : bool
            Show odds ratios, rate ratios or the like.

        Returns
        -------
        Summary
            Prints as text; has ``as_html``, ``as_latex``, ``as_markdown`` and ``as_csv``.
        """
        from smmissing.results.summary import Summary

        label = (self.description.exponentiated or f"exp({self._label})") if exponentiate else self._label
        tables = [
            layout.head(self.description),
            layout.coefficients(self.to_frame(alpha, exponentiate=exponentiate), alpha, label),
            *self._extra_tables(alpha),
        ]
        notes = layout.notes(self.description)
        if exponentiate:
            notes.append(
                "Estimates and intervals are exponentiated; standard errors are by the delta method."
            )
        return Summary(layout.title(self.description), tables, notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
