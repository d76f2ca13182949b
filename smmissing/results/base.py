"""The result that every model and method returns."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypedDict

import numpy as np
import pandas as pd
from statsmodels.base.wrapper import ResultsWrapper

from smmissing.results import hypotheses, layout
from smmissing.results.imputations import Imputations
from smmissing.results.postestimation import MarginsRequest, Postestimation
from smmissing.results.prediction import Prediction, Predictor
from smmissing.results.records import (
    Completions,
    Description,
    Estimates,
    Extra,
    FitRequest,
    HotellingDf,
    Table,
    TermPositions,
)

if TYPE_CHECKING:
    from smmissing.analysis.base import Analysis
    from smmissing.results.summary import Summary
    from smmissing.storage.origin import Origin


class FittedModel:
    """What a result needs of its model. Table packages read the two names."""

    def __init__(self, endog_names: str, exog_names: Sequence[str]) -> None:
        self.endog_names, self.exog_names = endog_names, list(exog_names)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        refuse_margins(result)


def refuse_margins(result: Results) -> NoReturn:
    raise TypeError(
        f"get_margeff is for regressions such as smm.glm, smm.gee and smm.heckman; this result "
        f"({layout.title(result.description)}) has no regression to take effects from."
    )


class Details:
    """What one kind of model adds to a result, whatever the method.

    A subclass's own public attributes are found on the result too. It keeps no state, and reads the result's
    `estimates`, `extras` and `analysis`, so that it is right after a bootstrap, a shift or a reload.
    """

    #: Whether it means anything to test each parameter against zero.
    is_tested: ClassVar[bool] = True
    #: Why the estimates cannot be exponentiated, if they cannot.
    no_exponent: ClassVar[str | None] = None

    def __init__(self, result: Results) -> None:
        self.result = result

    def _statistics(self) -> np.ndarray | None:
        """Return test statistics to use in place of the estimates over their errors."""
        return None

    def _limits(self, alpha: float) -> pd.DataFrame | None:
        """Return intervals to use in place of the usual ones."""
        return None

    def _tables(self, alpha: float) -> Sequence[Table]:
        """Return tables for the summary, below the coefficients."""
        return ()

    def _notes(self) -> Sequence[str]:
        """Return paragraphs for the summary's end."""
        return ()


class ResultParts(TypedDict, total=False):
    """The keyword arguments of `Results`."""

    model: FittedModel | None
    analysis: Analysis | None
    terms: TermPositions | None
    predictor: Predictor | None
    details: Sequence[type[Details]]
    extras: Sequence[Mapping[str, Extra]]


class Results(Postestimation, ResultsWrapper):
    """Estimates with their tests, intervals, predictions and summary, under statsmodels' names.

    Parameters
    ----------
    estimates : Estimates
    description : Description
    model : Model, optional
        The model that was fitted.
    analysis : Analysis, optional
        The analysis on the rows that the fit used.
    terms : mapping of str to slice, optional
        The coefficients of each term of the formula. By default each coefficient is a term.
    predictor : Predictor, optional
        Needed for `predict` and `get_prediction`.
    details : sequence of Details classes
        The model's own attributes, such as a treatment effect's ``effects``.
    extras : sequence of dict
        Further estimates, from the one fit or from each completed data set.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("cc")
    >>> result.conf_int(0.1).loc["Wind"].round(1).tolist()
    [-4.6, -1.6]
    >>> result.to_frame().columns[:2].tolist()
    ['estimate', 'std_error']
    """

    # The base class is how stargazer knows a result. Nothing is wrapped, so its forwarding is undone.
    __getattribute__ = object.__getattribute__

    #: The completed data sets, if the fit imputed.
    completions: Completions | None = None
    imputations: Imputations | None = None
    #: The estimates from each resample, if the covariance is a bootstrap's.
    replicates: pd.DataFrame
    #: How to make the fit again.
    request: FitRequest | None = None
    #: What a loaded result has in place of its fit's inner state.
    origin: Origin | None = None

    def __init__(
        self,
        estimates: Estimates,
        description: Description,
        *,
        model: FittedModel | None = None,
        analysis: Analysis | None = None,
        terms: TermPositions | None = None,
        predictor: Predictor | None = None,
        details: Sequence[type[Details]] = (),
        extras: Sequence[Mapping[str, Extra]] = (),
    ) -> None:
        names = list(estimates.names)
        self.estimates, self.description = estimates, description
        self.model = FittedModel(description.outcome or "y", names) if model is None else model
        self.terms = dict(terms or {name: slice(at, at + 1) for at, name in enumerate(names)})
        self.analysis, self.predictor, self.details, self.extras = analysis, predictor, details, extras

    def __getattr__(self, name: str) -> Any:
        for kind in vars(self).get("details", ()):
            if name in _added_by(kind):
                return getattr(kind(self), name)
        raise AttributeError(f"This result has no attribute {name!r}.", name=name, obj=self)

    def __dir__(self) -> list[str]:
        return [*object.__dir__(self), *(name for kind in self.details for name in _added_by(kind))]

    @property
    def parts(self) -> ResultParts:
        """What another result for the same parameters would share with this one."""
        return ResultParts(
            model=self.model,
            analysis=self.analysis,
            terms=self.terms,
            predictor=self.predictor,
            details=self.details,
            extras=self.extras,
        )

    def mean_extra(self, name: str) -> np.ndarray:
        """Return one of the `extras`, averaged over any imputations.

        Parameters
        ----------
        name : str
            Its key.
        """
        return np.asarray([each[name] for each in self.extras], dtype=float).mean(axis=0)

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
        for kind in self.details:
            if (statistics := kind(self)._statistics()) is not None:
                return self._series(statistics)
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
        """The lower (column 0) and upper (column 1) limits of each 1 - `alpha` interval.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        for kind in self.details:
            if (limits := kind(self)._limits(alpha)) is not None:
                return limits
        half = hypotheses.critical_value(alpha, self.df.to_numpy()) * self.bse
        return pd.DataFrame({0: self.params - half, 1: self.params + half})

    def _constraints(self, hypothesis: Any) -> hypotheses.Constraints:
        return hypotheses.read_constraints(hypothesis, list(self.estimates.names), self.terms)

    @property
    def _tested(self) -> Estimates:
        """What joint tests use. A covariance that is corrected for few clusters gets a corrected test too."""
        clusters = self.description.clusters
        if clusters is None or self.cov_type not in ("cluster HC2", "cluster HC3", "cluster bootstrap"):
            return self.estimates
        return replace(self.estimates, df=HotellingDf(self.estimates.df_rule, clusters - 1))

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
        return hypotheses.wald_test(self._tested, self._constraints(r_matrix), use_f)

    def f_test(self, r_matrix: Any) -> Any:
        """`wald_test` in its F form.

        Parameters
        ----------
        r_matrix : str, array or tuple
            The constraints, as for `wald_test`.
        """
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
                test = hypotheses.wald_test(self._tested, (contrasts, np.zeros(len(contrasts))), use_f)
                df = [test.df_num, test.df_denom] if use_f else [test.df_denom]
                rows[term] = [test.statistic, float(test.pvalue), *df]
        labels = ["statistic", "pvalue", "df_constraint", "df_denom"][: 3 + use_f]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=labels)
        return WaldTestResults(None, "F" if use_f else "chi2", None, table=table)

    def _predictor(self) -> Predictor:
        if self.predictor is None:
            raise TypeError(f"This result ({layout.title(self.description)}) has no formula to predict from.")
        return self.predictor.given(self.extras)

    def predict(
        self, exog: Any = None, *, which: str = "mean", impute: bool = False, **inputs: Any
    ) -> pd.Series | pd.DataFrame:
        """Predict the mean of each row; NaN where one of its inputs is missing.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows, with the raw columns that the formula reads. The default is the model's data.
        which : {"mean", "linear"}
            The outcome's scale or the link's.
        impute : bool
            Answer for incomplete rows too, by averaging over `Imputations.transform` of them. Their outcome
            is never used.
        **inputs
            ``offset`` or ``exposure`` for the new rows.

        Returns
        -------
        Series
            With the index of the rows.
        """
        if impute:
            from smmissing.imputation.chained.new_rows import predict_imputed

            return predict_imputed(self, exog, which, inputs)
        return self._predictor().predict(self.estimates, exog, which, **inputs)

    def get_prediction(self, exog: Any = None, *, which: str = "mean", **inputs: Any) -> Prediction:
        """As `predict` but for ``impute``, with errors and intervals: see its ``summary_frame()``.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows, with the raw columns that the formula reads. The default is the model's data.
        which : {"mean", "linear"}
            The outcome's scale or the link's.
        **inputs
            ``offset`` or ``exposure`` for the new rows.
        """
        return self._predictor().prediction(self.estimates, exog, which, **inputs)

    def _test_columns(self) -> dict[str, pd.Series]:
        """The tidy frame's columns between the standard error and the interval."""
        if not all(kind.is_tested for kind in self.details):
            return {}
        return {"statistic": self.tvalues, "df": self.df, "p_value": self.pvalues}

    def _extra_columns(self) -> dict[str, pd.Series]:
        """The method's own columns, after the interval."""
        return {}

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
        """The coefficient table, with the rows used, the nuisance models and the assumption.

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

        label = self.description.heading
        if exponentiate:
            for reason in filter(None, (kind.no_exponent for kind in self.details)):
                raise ValueError(reason)
            label = self.description.exponentiated or f"exp({label})"
        tables = [
            layout.head(self.description),
            layout.coefficients(self.to_frame(alpha, exponentiate=exponentiate), alpha, label),
            *(table for kind in self.details for table in kind(self)._tables(alpha)),
        ]
        notes = layout.notes(self.description) + [n for kind in self.details for n in kind(self)._notes()]
        notes += layout.abbreviations(self._extra_columns())
        if exponentiate:
            notes.append(
                "Estimates and intervals are exponentiated; standard errors are by the delta method."
            )
        return Summary(layout.title(self.description), tables, notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result, with the columns that the fit read, to a file that `smmissing.load` opens.

        Parameters
        ----------
        path : str or path
            A file that is there is replaced.
        """
        from smmissing.storage.files import save

        save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        from smmissing.storage.files import reduce_result

        return reduce_result(self)

    # Without these two, a copy would go through the stored form.
    def __copy__(self) -> Results:
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Results:
        memo[id(self)] = copied = object.__new__(type(self))
        copied.__dict__.update(copy.deepcopy(vars(self), memo))
        return copied

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def _added_by(kind: type[Details]) -> list[str]:
    return [name for name in dir(kind) if not name.startswith("_") and not hasattr(Details, name)]
