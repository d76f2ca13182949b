"""Results pooled over imputations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from smmissing.errors import DataError
from smmissing.numerics.pooling import Rubin
from smmissing.results.base import Results
from smmissing.results.records import Description, Estimates, Predictor


def require_several(m: int) -> None:
    """Refuse a single imputation, whose standard errors would ignore what is missing."""
    if m < 2:
        raise DataError(
            f"Pooling needs at least 2 imputations to measure how they vary; got {m}. Use m=20 or more."
        )


class PooledResults(Results):
    """Estimates pooled by Rubin's rules, with Barnard-Rubin df and D1 joint tests.

    Parameters
    ----------
    names : sequence of str
    params, covs : array
        Each imputation's estimates (m, p) and their covariance (m, p, p).
    df_complete : float
        The degrees of freedom that the analysis would have with nothing missing; may be infinite.
    description : Description
    imputations : object, optional
        The completed data, kept as the attribute of that name.
    model, terms, predictor
        As for `Results`.
    """

    def __init__(
        self,
        names: Sequence[str],
        params: np.ndarray,
        covs: np.ndarray,
        df_complete: float,
        description: Description,
        *,
        imputations: Any = None,
        model: Any = None,
        terms: Mapping[str, slice] | None = None,
        predictor: Predictor | None = None,
    ) -> None:
        require_several(len(params))
        self.rubin = Rubin(np.asarray(params, dtype=float), np.asarray(covs, dtype=float), float(df_complete))
        self.imputations = imputations
        super().__init__(
            Estimates(names, self.rubin.mean, self.rubin.total, self.rubin),
            replace(description, statistics={"Imputations": len(params), **description.statistics}),
            model=model,
            terms=terms,
            predictor=predictor,
        )

    @property
    def m(self) -> int:
        """The number of imputations."""
        return self.rubin.m

    @property
    def riv(self) -> pd.Series:
        """The relative increase in each variance that is due to missing values."""
        return self._series(self.rubin.riv)

    @property
    def fmi(self) -> pd.Series:
        """The fraction of missing information about each coefficient."""
        return self._series(self.rubin.fmi)

    @property
    def mcse(self) -> pd.Series:
        """The Monte Carlo error of each estimate: how much it would vary with another seed."""
        return self._series(self.rubin.mcse)

    @property
    def mcse_bse(self) -> pd.Series:
        """The Monte Carlo error of each standard error."""
        return self._series(self.rubin.mcse_bse)

    def _extra_columns(self) -> dict[str, pd.Series]:
        return {"fmi": self.fmi}
