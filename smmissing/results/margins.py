"""Marginal effects and predictive margins as results."""

from __future__ import annotations

import numpy as np
import pandas as pd

from smmissing.results.base import Details
from smmissing.results.hypotheses import critical_value, ratio


class Margins(Details):
    """What the answer of ``get_margeff`` adds to a result.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("cc")
    >>> result.get_margeff().summary_frame()["dy/dx"].round(2).tolist()
    [-3.06, 1.84]
    """

    @property
    def margeff(self) -> np.ndarray:
        """The estimates, under statsmodels' name. `params` has them with their labels."""
        return self.result.params.to_numpy()

    @property
    def margeff_se(self) -> np.ndarray:
        """Their standard errors."""
        return self.result.bse.to_numpy()

    @property
    def margeff_cov(self) -> np.ndarray:
        """Their covariance."""
        return self.result.cov_params().to_numpy()

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The estimates, tests and intervals under statsmodels' headings, spelling included.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        limits = self.result.conf_int(alpha)
        columns = (
            self.result.params,
            self.result.bse,
            self.result.tvalues,
            self.result.pvalues,
            limits[0],
            limits[1],
        )
        headings = (
            self.result.description.heading,
            "Std. Err.",
            "z",
            "Pr(>|z|)",
            "Conf. Int. Low",
            "Cont. Int. Hi.",
        )
        return pd.DataFrame(dict(zip(headings, columns, strict=True)))


class Ratios(Details):
    """Estimates whose tests and intervals are made on the log scale."""

    no_exponent = "These estimates are ratios already."

    def _log_errors(self) -> pd.Series:
        return self.result.bse / self.result.params

    def _statistics(self) -> np.ndarray:
        return ratio(np.log(self.result.estimates.params), self._log_errors().to_numpy())

    def _limits(self, alpha: float) -> pd.DataFrame:
        factor = np.exp(critical_value(alpha, self.result.df.to_numpy()) * self._log_errors())
        return pd.DataFrame({0: self.result.params / factor, 1: self.result.params * factor})
