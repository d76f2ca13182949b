"""Results pooled over imputations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from smmissing.errors import DataError
from smmissing.numerics.pooling import Rubin
from smmissing.results.base import ResultParts, Results
from smmissing.results.records import Description, DfRule, Estimates

if TYPE_CHECKING:
    from typing_extensions import Unpack


def require_several(m: int) -> None:
    """Refuse a single imputation, whose standard errors would ignore what is missing."""
    if m < 2:
        raise DataError(
            f"Pooling needs at least 2 imputations to measure how they vary; got {m}. Use m=20 or more."
        )


@dataclass(frozen=True, eq=False)
class PooledDf:
    """Barnard and Rubin's df, from each contrast's own df in a completed data set."""

    rubin: Rubin
    complete: DfRule

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        complete, df = self.complete.each(contrasts).round(1), np.empty(len(contrasts))
        for value in np.unique(complete):
            df[complete == value] = replace(self.rubin, df_complete=value).each(contrasts[complete == value])
        return df

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        return replace(self.rubin, df_complete=self.complete.joint(contrasts, cov)[1]).joint(contrasts, cov)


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
    df_rule : DfRule, optional
        Each contrast's own complete-data df, in place of `df_complete`.
    nests : int, optional
        The number of earlier imputations, if these were made within each of them in turn.
    **parts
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
        df_rule: DfRule | None = None,
        nests: int | None = None,
        **parts: Unpack[ResultParts],
    ) -> None:
        require_several(len(params))
        self.rubin = Rubin(
            np.asarray(params, dtype=float), np.asarray(covs, dtype=float), float(df_complete), nests
        )
        rule = self.rubin if df_rule is None else PooledDf(self.rubin, df_rule)
        super().__init__(
            Estimates(names, self.rubin.mean, self.rubin.total, rule),
            replace(description, statistics={"Imputations": len(params), **description.statistics}),
            **parts,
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
