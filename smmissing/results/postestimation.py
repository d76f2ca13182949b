"""The methods of a result that start a further analysis. Each loads a later layer when it is called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

import pandas as pd

from smmissing.parallel import Seed

if TYPE_CHECKING:
    from smmissing.results.base import Results
    from smmissing.results.check import Check
    from smmissing.results.performance import Performance


@dataclass(frozen=True)
class MarginsRequest:
    """The arguments of `Results.get_margeff`."""

    at: str | Mapping[str, Any] | pd.DataFrame
    method: str | None
    variables: str | Sequence[str] | None
    dummy: bool
    unconditional: bool
    atexog: Mapping[int | str, Any] | None = None
    over: str | None = None
    contrast: str = "difference"


class Postestimation:
    """Margins, functions of the coefficients, and diagnostics. Every result has them."""

    @property
    def _result(self) -> Results:
        return cast("Results", self)

    def get_margeff(
        self,
        at: str | Mapping[str, Any] | pd.DataFrame = "overall",
        method: Literal["dydx", "eyex", "dyex", "eydx"] | None = None,
        *,
        variables: str | Sequence[str] | None = None,
        dummy: bool = False,
        unconditional: bool = False,
        atexog: Mapping[int | str, Any] | None = None,
        over: str | None = None,
        contrast: Literal["difference", "ratio"] = "difference",
    ) -> Results:
        """Average marginal effects or predictive margins, over the whole population.

        Every term that reads a variable moves with it. Factors, booleans and steps such as ``I(x > 0)`` give
        the change from their reference level.

        Parameters
        ----------
        at : {"overall", "mean", "median", "zero"}, dict or DataFrame
            Rows as they are, or with their numeric variables at those values. A dict such as
            ``{"age": [40, 60], "sex": "f"}`` sets every row to each combination, and gives the mean outcome
            there; with `variables` or `method` it gives the effects there.
            A frame has one scenario in each row.
        method : {"dydx", "eyex", "dyex", "eydx"}, optional
            Slopes (the default), elasticities or semi-elasticities.
        variables : str or list of str, optional
            Raw columns. The default is all those on the formula's right-hand side.
        dummy : bool
            Give the change from 0 to 1, not the slope, for numeric columns that hold just those values.
        unconditional : bool
            Let the standard errors include the sampling of the covariates, which are otherwise taken as
            fixed, as in statsmodels.
        atexog : dict, optional
            Values at which to hold some variables, by name or, as in statsmodels, by the column's position.
        over : str, optional
            A column within each of whose levels to average.
        contrast : {"difference", "ratio"}
            For factors and other binary variables, "ratio" gives marginal risk or rate ratios, which are
            tested against one on the log scale.

        Returns
        -------
        Results
            A result like any other, which also has ``margeff``, ``margeff_se`` and ``summary_frame()``.
        """
        return (self._result.origin or self._result.model).margins(
            self._result, MarginsRequest(at, method, variables, dummy, unconditional, atexog, over, contrast)
        )

    def nlcom(self, expressions: str | Sequence[str] | Mapping[str, str]) -> Results:
        """Estimate functions of the coefficients: by the delta method, or from each posterior draw.

        Parameters
        ----------
        expressions : str, list or dict
            Such as ``"-exper / (2 * I(exper ** 2))"``. They may use ``exp``, ``log``, ``sqrt``, ``abs``,
            ``expit`` and ``np``. A dict's keys name them.

        Returns
        -------
        Results

        Examples
        --------
        >>> import smmissing as smm
        >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("cc")
        >>> result.nlcom("Wind / Temp").params.round(2).tolist()
        [-1.66]
        """
        from smmissing.results.functions import nlcom

        return nlcom(self._result, expressions)

    def plot_margins(
        self,
        variable: str,
        by: str | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> Any:
        """Draw the predictive margins along a variable, with pointwise intervals.

        Parameters
        ----------
        variable : str
            A raw column of the formula. A number runs from its 1st to its 99th observed percentile.
        by : str, optional
            Another, with a curve for each level, or for its 10th, 50th and 90th percentiles.
        at : dict, optional
            Values to use for those two, or at which to hold others. The rest stay as they are in each row.
        alpha : float
            The intervals have level 1 - alpha.
        ax : matplotlib Axes, optional

        Returns
        -------
        Figure

        Examples
        --------
        >>> import smmissing as smm
        >>> result = smm.ols("Ozone ~ np.log(Wind) + Temp", smm.datasets.load("airquality")).fit("cc")
        >>> len(result.plot_margins("Wind", by="Temp").axes[0].lines)
        3
        """
        from smmissing.margins.curves import plot_margins

        return plot_margins(self._result, variable, by, at or {}, alpha, ax)

    def check(
        self, repeats: int = 20, *, rng: Seed = None, n_jobs: int | None = None, progress: bool | None = None
    ) -> Check:
        """Hide observed values in the pattern of the missing ones, fit again, and see what moves.

        A method that handles the hidden values well returns to its own estimates, up to chance. This tests
        the models for the missing values. It cannot test whether they are missing at random.

        Parameters
        ----------
        repeats : int
            How many times to hide values and refit.
        rng, n_jobs, progress
            The seed, the joblib workers, and whether to show a progress bar.

        Returns
        -------
        Check
            Print it, or read its ``flagged`` and ``to_frame()``.

        Examples
        --------
        >>> import smmissing as smm
        >>> result = smm.ols("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality")).fit(m=10, rng=0)
        >>> result.check(repeats=5, rng=0).flagged
        []
        """
        from smmissing.diagnostics.check import check

        return check(self._result, repeats, rng, n_jobs, progress)

    def performance(
        self,
        resamples: int = 200,
        *,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Performance:
        """Measure how well the model predicts, and correct that for overfitting.

        A binary outcome has the AUC and the Brier score, and others R-squared and the root mean squared
        error, with the calibration intercept and slope. A survival model has Harrell's C.

        Parameters
        ----------
        resamples : int
            Bootstrap resamples, each of which is imputed or weighted anew. With 0 there is no correction.
        rng, n_jobs, progress
            The seed, the joblib workers, and whether to show a progress bar.

        Returns
        -------
        Performance
            Its ``plot()`` is the calibration plot.

        Examples
        --------
        >>> import smmissing as smm
        >>> result = smm.logit("I(status == 2) ~ age + np.log(bili)", smm.datasets.load("pbc")).fit("cc")
        >>> round(float(result.performance(resamples=0).apparent["AUC"]), 2)
        0.83
        """
        from smmissing.diagnostics.performance import performance

        return performance(self._result, resamples, rng, n_jobs, progress)
