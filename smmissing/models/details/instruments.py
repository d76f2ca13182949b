"""What an instrumental-variables result adds: the first stage, and the test of over-identification."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from smmissing.errors import IdentificationError
from smmissing.numerics.pooling import Rubin
from smmissing.results import hypotheses
from smmissing.results.base import Details
from smmissing.results.records import Estimates, Table

# Staiger and Stock's (1997) rule of thumb.
_WEAK = 10


class InstrumentDetails(Details):
    """Reads the instruments' coefficients in each first stage, and then in a regression of the residuals."""

    @property
    def _names(self) -> tuple[list[str], list[str]]:
        """The endogenous columns, and the instruments."""
        analysis: Any = self.result.analysis
        first = analysis.first.names
        return [analysis.names[k] for k in analysis.endogenous], [first[k] for k in analysis.excluded]

    def _pooled(self, stage: int, df: float) -> Estimates:
        kind = "nonrobust" if self.result.cov_type == "nonrobust" else "HC1"
        slopes, covs = (
            np.array([np.asarray(each[key])[stage] for each in self.result.extras])
            for key in ("instrument slopes", f"instrument cov, {kind}")
        )
        if np.ptp(slopes, axis=0).max() == 0:
            return Estimates(self._names[1], slopes[0], covs[0], df)
        rubin = Rubin(slopes, covs, df)
        return Estimates(self._names[1], rubin.mean, rubin.total, rubin)

    @property
    def first_stage(self) -> pd.DataFrame:
        """For each endogenous column, the instruments' joint F test, and their coefficients.

        The test is robust unless the fit's errors are not. Under mi it is pooled (D1), so missing values
        lower it.
        """
        rows, df = {}, float(self.result.mean_extra("instrument df"))
        for stage, name in enumerate(self._names[0]):
            estimates = self._pooled(stage, df)
            size = len(estimates.params)
            test = hypotheses.wald_test(estimates, (np.eye(size), np.zeros(size)), True)
            rows[name] = [test.statistic, test.df_num, test.df_denom, float(test.pvalue), *estimates.params]
        labels = ["F", "df_num", "df_denom", "p_value", *(f"coef[{name}]" for name in self._names[1])]
        return pd.DataFrame.from_dict(rows, orient="index", columns=labels)

    def test_overidentification(self) -> Any:
        """Test that all the instruments point to the same coefficients.

        This is Hansen's (1982) J, or Sargan's (1958) statistic after ``cov_type="nonrobust"``. Under mi the
        over-identifying moments are pooled, and tested by D1.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        endogenous, instruments = self._names
        if len(instruments) == len(endogenous):
            raise IdentificationError(
                f"With {len(instruments)} instruments for as many endogenous columns there is no test."
            )
        residuals = self._pooled(-1, np.inf)
        unit = np.sqrt(np.diag(residuals.cov))
        # Along these contrasts, an error in the second stage's coefficients has no effect.
        contrasts = null_space(self.result.mean_extra("instrument slopes")[:-1] / unit, rcond=0).T / unit
        return hypotheses.wald_test(residuals, (contrasts, np.zeros(len(contrasts))), None)

    def _tables(self, alpha: float) -> Sequence[Table]:
        return [Table(self.first_stage.iloc[:, :4], "First stage: joint test of the instruments")]

    def _notes(self) -> Sequence[str]:
        (endogenous, instruments), strength = self._names, self.first_stage["F"]
        notes = [f"Instruments: {', '.join(instruments)}."]
        if len(instruments) > len(endogenous):
            notes[0] += (
                f" Test of over-identification: p = {float(self.test_overidentification().pvalue):.3g}."
            )
        if strength.min() < _WEAK:
            notes.append(
                f"The instruments are weak for {strength.idxmin()} (F below {_WEAK}), so estimates may be "
                "biased and the intervals too short."
            )
        return notes
