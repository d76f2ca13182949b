"""The frozen records that a result is built from, and the protocols that plug into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from smmissing import __version__
from smmissing.errors import DataError, IdentificationError

#: For each term of a formula, the positions of its coefficients.
TermPositions = Mapping[str, slice | np.ndarray]

#: Plain data that a fit keeps beside its estimates.
Extra = np.ndarray | float | str | Sequence[str]


class DfRule(Protocol):
    """Degrees of freedom that depend on the contrast, as Barnard-Rubin's and Satterthwaite's do."""

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        """The df of each row of `contrasts`, which may have a million rows."""

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        """The covariance and denominator df for an F test of two or more independent contrasts.

        `cov` is the contrasts' usual covariance; most rules return it as it is.
        """


@dataclass(frozen=True)
class ConstantDf:
    """The same degrees of freedom for every contrast."""

    value: float

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        return np.full(len(contrasts), self.value)

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        return cov, self.value


@dataclass(frozen=True)
class HotellingDf:
    """Another rule, whose joint tests allow for a covariance matrix that is estimated on `df` degrees.

    Wald's statistic is then Hotelling's T-squared (Korn and Graubard 1990; Pustejovsky and Tipton 2018).
    """

    rule: DfRule
    df: float

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        return self.rule.each(contrasts)

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        if len(contrasts) > self.df:
            raise IdentificationError(
                f"These {len(contrasts)} constraints cannot be tested together: {self.df + 1:.0f} clusters "
                f"support only {self.df:.0f}. Test fewer at a time."
            )
        (cov, df), share = self.rule.joint(contrasts, cov), 1 - (len(contrasts) - 1) / self.df
        return cov / share, df * share


@dataclass(frozen=True, eq=False)
class Estimates:
    """Named estimates, their covariance, and their df: a number (infinite for z tests) or a rule."""

    names: Sequence[str]
    params: np.ndarray
    cov: np.ndarray
    df: float | DfRule = np.inf

    @property
    def df_rule(self) -> DfRule:
        return ConstantDf(float(self.df)) if isinstance(self.df, int | float | np.number) else self.df

    def variances(self, contrasts: np.ndarray) -> np.ndarray:
        """The variance of each row of `contrasts` times the parameters."""
        return np.maximum(np.einsum("ij,ij->i", contrasts @ self.cov, contrasts), 0.0)


class Estimate(NamedTuple):
    """What an analysis gives for one data set without gaps."""

    params: np.ndarray
    cov: np.ndarray
    extras: Mapping[str, Extra] = {}
    df: DfRule | None = None


class FitRequest(NamedTuple):
    """The arguments of ``fit`` that gave a result."""

    method: str
    options: Mapping[str, Any]

    def changed(self, **options: Any) -> FitRequest:
        return FitRequest(self.method, {**self.options, **options})


class Completions(Protocol):
    """The completed data sets behind a result."""

    @property
    def analyses(self) -> Sequence[Estimate]:
        """The fit to each."""

    def values(self, number: int) -> Mapping[str, np.ndarray]:
        """Return the analysis's incomplete variables in one of them."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a summary says about a fit. Fields left as None are not shown.

    Attributes
    ----------
    title : str
        The kind of model, such as "Generalized linear model".
    method : str
        The value of ``fit(method=...)``.
    outcome, event : str
        The outcome's name and, when it is binary, the level that counts as 1.
    nobs, nobs_supplied, nobs_complete : int
        Rows used, rows supplied, and rows with every variable of the formula observed.
    helpers : mapping
        A label and a text for each nuisance model, such as ``{"Response model": "logit, y + z"}``.
    assumption : str
        One line on what must be true of the missingness.
    notes : sequence of str
        Automatic repairs and other remarks.
    statistics : mapping
        Further entries for the head of the summary, such as ``{"Log-likelihood": -31.2}``.
    exponentiated : str
        What exp(coefficient) is, such as "odds ratio".
    heading : str
        What heads the estimates in the summary.
    version : str
        The release of smmissing that made the fit.
    """

    title: str
    method: str
    formula: str | None = None
    outcome: str | None = None
    event: str | None = None
    family: str | None = None
    link: str | None = None
    cov_type: str | None = None
    nobs: int | None = None
    nobs_supplied: int | None = None
    nobs_complete: int | None = None
    clusters: int | None = None
    helpers: Mapping[str, str] = field(default_factory=dict)
    seed: int | str | None = None
    assumption: str | None = None
    notes: Sequence[str] = ()
    statistics: Mapping[str, float | str] = field(default_factory=dict)
    exponentiated: str | None = None
    heading: str = "coef"
    version: str = __version__

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            raise DataError("This pickle was made by smmissing 0.3.0. Open it with smmissing.load(path).")
        vars(self).update(state)

    def adding(
        self,
        *,
        helpers: Mapping[str, str] | None = None,
        notes: Sequence[str] = (),
        statistics: Mapping[str, float | str] | None = None,
    ) -> Description:
        """Return the description with further entries after its own."""
        return replace(
            self,
            helpers={**self.helpers, **(helpers or {})},
            notes=[*self.notes, *notes],
            statistics={**self.statistics, **(statistics or {})},
        )


@dataclass(frozen=True, eq=False)
class Table:
    """One table of a summary. Numbers are formatted when it is shown; text is escaped.

    `header` and `index` say whether the frame's column and row labels are shown, and `rules` lists
    the rows that have a line above them.
    """

    frame: pd.DataFrame
    title: str | None = None
    header: bool = True
    index: bool = True
    rules: Sequence[int] = ()
