"""Little's test of missing completely at random."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from smmissing.data.arguments import read_names
from smmissing.data.checks import require_pairs_observed
from smmissing.data.source import Source
from smmissing.errors import IdentificationError
from smmissing.models.mvn import NormalSample, require_few_variables
from smmissing.results.records import Table

if TYPE_CHECKING:
    from smmissing.results.summary import Summary


@dataclass(frozen=True, repr=False)
class LittleTest:
    """The chi-square `statistic`, its `df` and `pvalue`, from `nobs` rows in `n_patterns` patterns."""

    statistic: float
    df: int
    pvalue: float
    nobs: int
    n_patterns: int

    def summary(self) -> Summary:
        """The test, with what it does and does not show."""
        from smmissing.results.formats import format_pvalue
        from smmissing.results.summary import Summary

        row = {
            "chi-square": f"{self.statistic:.2f}",
            "df": self.df,
            "p-value": format_pvalue(self.pvalue),
            "rows": self.nobs,
            "patterns": self.n_patterns,
        }
        notes = [
            "Null hypothesis: values are missing completely at random (MCAR), so every pattern of missing "
            "values has the same means. A small p-value is evidence against MCAR. A large one does not show "
            "it.",
            "This is not a test of missing at random (MAR). No test on the observed data can tell MAR from "
            "missing not at random, whichever way this one comes out.",
        ]
        title = "Little's test of missing completely at random"
        return Summary(title, [Table(pd.DataFrame([row]), index=False)], notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def little_test(data: Any, columns: Sequence[str] | None = None) -> LittleTest:
    """Test whether values are missing completely at random (Little 1988).

    The test compares the observed means of each pattern of missing values with the overall means, at the
    maximum-likelihood covariance. It is not a test of missing at random, which the data cannot check.

    Parameters
    ----------
    data : DataFrame
    columns : list of str, optional
        The default is all of them. A categorical column enters as an indicator for each level but the first.

    Returns
    -------
    LittleTest

    Examples
    --------
    >>> import smmissing as smm
    >>> test = smm.little_test(smm.datasets.load("airquality"))
    >>> round(test.statistic, 1), test.df
    (35.1, 14)
    """
    source = Source(data)
    names = read_names(source, source.frame.columns if columns is None else columns, "columns")
    variables = [source.variable(name) for name in names]
    widths = {v.name: 1 if v.levels is None else len(v.levels) - 1 for v in variables}
    widest = max(widths, key=widths.__getitem__)
    culprit = f" {widest!r} alone has {widths[widest] + 1:,} levels." if widths[widest] > 1 else ""
    require_few_variables(sum(widths.values()), f"Choose some with columns=.{culprit}")
    require_pairs_observed(source, names)
    numeric = {}
    for variable in variables:
        if variable.levels is None or len(variable.levels) <= 2:
            numeric[variable.name] = variable.values
            continue
        for code, level in enumerate(variable.levels[1:], 1):
            numeric[f"{variable.name}[{level}]"] = np.where(variable.missing, np.nan, variable.values == code)
    sample = NormalSample(numeric)
    if sample.nobs == sample.nobs_complete:
        raise IdentificationError(
            f"All {sample.nobs} rows that have a value are complete, so there are no patterns to compare. "
            "Include an incomplete column and at least one other."
        )
    system, best = sample.maximize()
    statistic, df = system.little(best.theta)
    return LittleTest(
        statistic, df, float(special.chdtrc(df, statistic)), sample.nobs, len(system.data.totals)
    )
