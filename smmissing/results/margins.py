"""Marginal effects and predictive margins as results."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from smmissing.results.base import Results
from smmissing.results.pooled import PooledResults
from smmissing.results.posterior import PosteriorResults


class Margins(Results):
    """What ``get_margeff`` returns. It can be tested, tabulated and compared like any result."""

    def __init__(self, *arguments: Any, label: str, **rest: Any) -> None:
        super().__init__(*arguments, **rest)
        self._label = label

    @property
    def margeff(self) -> np.ndarray:
        """The estimates, under statsmodels' name. `params` has them with their labels."""
        return self.params.to_numpy()

    @property
    def margeff_se(self) -> np.ndarray:
        """Their standard errors."""
        return self.bse.to_numpy()

    @property
    def margeff_cov(self) -> np.ndarray:
        """Their covariance."""
        return self.cov_params().to_numpy()

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The estimates, tests and intervals under statsmodels' headings, spelling included."""
        limits = self.conf_int(alpha)
        columns = self.params, self.bse, self.tvalues, self.pvalues, limits[0], limits[1]
        headings = self._label, "Std. Err.", "z", "Pr(>|z|)", "Conf. Int. Low", "Cont. Int. Hi."
        return pd.DataFrame(dict(zip(headings, columns, strict=True)))


class PooledMargins(Margins, PooledResults):
    """Margins of each completed data set, pooled by Rubin's rules."""


class PosteriorMargins(Margins, PosteriorResults):
    """The posterior sample of some margins."""
