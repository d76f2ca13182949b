"""Survey designs: strata, primary sampling units, finite populations and replicate weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_groups, read_numbers, read_weights
from smmissing.data.design import Rows
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.numerics.sandwich import cluster_sums

KINDS = ("brr", "fay", "jk1", "jkn", "bootstrap")
MOST_REPLICATES = 5000


@dataclass(frozen=True, eq=False)
class Survey:
    """The user's description of a survey design. Made by `survey`."""

    weights: Any = None
    strata: Any = None
    psu: Any = None
    fpc: Any = None
    replicates: tuple[str, ...] = ()
    kind: str | None = None
    scales: tuple[float, ...] = ()

    def read(self, source: Source, needed: np.ndarray) -> Sampling:
        """Return the design of every row.

        One that is not `needed` may lack its entries, and is then no unit.
        """
        weights = read_weights(source, self.weights, needed)
        if self.replicates:
            return _read_replicated(self, source, weights, needed)
        size = len(source)
        strata = read_groups(source, self.strata, needed, "strata")
        strata = np.zeros(size, dtype=int) if strata is None else strata
        labels = read_groups(source, self.psu, needed, "psu")
        is_unit = (strata >= 0) & (True if labels is None else labels >= 0)
        is_unit &= needed | (labels is not None) if weights is None else ~np.isnan(weights)
        keys = np.arange(size) if labels is None else strata * (labels.max() + 1) + labels
        units = np.full(size, -1)
        units[is_unit] = pd.factorize(keys[is_unit])[0]
        first = np.flatnonzero(is_unit)[np.unique(units[is_unit], return_index=True)[1]]
        stratum_of = pd.factorize(strata[first])[0]
        fractions = self._fractions(source, is_unit, stratum_of[units], np.bincount(stratum_of))
        self._require_two_units(source, first, stratum_of, fractions)
        groups = None if labels is None else units
        return Stratified(size, weights, groups, units=units, stratum_of=stratum_of, fractions=fractions)

    def _fractions(
        self, source: Source, is_unit: np.ndarray, strata: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return the share of each stratum's PSUs that was sampled."""
        if self.fpc is None:
            return np.zeros(len(counts))
        given, population = read_numbers(source, self.fpc, "fpc", is_unit), np.zeros(len(counts))
        population[strata[is_unit]] = given[is_unit]
        faults = {
            "varies within a stratum": is_unit & ~np.isclose(given, population[strata]),
            "is less than the PSUs that were sampled": is_unit & (given < counts[strata]),
        }
        for fault, rows in faults.items():
            if rows.any():
                raise DataError(
                    f"fpc {fault} in {source.name_rows(rows)}. Give the number of PSUs in the stratum's "
                    "population, not a sampling fraction."
                )
        return np.asarray(counts / population)

    def _require_two_units(
        self, source: Source, first: np.ndarray, stratum_of: np.ndarray, fractions: np.ndarray
    ) -> None:
        is_lonely = ((np.bincount(stratum_of) == 1) & (fractions < 1))[stratum_of]
        if is_lonely.any():
            labels = (
                [] if self.strata is None else source.argument(self.strata, "strata").iloc[first[is_lonely]]
            )
            raise IdentificationError(
                f"{is_lonely.sum()} strata, {list(labels)[:5]}, have only one PSU, so their variance is "
                "unknown. Merge each with a similar stratum; or, if its PSU was taken with certainty, give "
                "it an fpc of 1. To analyse a subpopulation, keep every row and use subset=."
            )

    def predictors(self, source: Source) -> dict[str, np.ndarray | pd.Categorical]:
        """Return the design's own variables, which response and imputation models condition on."""
        found: dict[str, np.ndarray | pd.Categorical] = {}
        weights = read_weights(source, self.weights, False)
        strata = read_groups(source, self.strata, False, "strata")
        # Many small strata would be estimated badly, and a random intercept for each PSU stands in for them.
        if strata is not None and 1 <= strata.max() < 20 and np.bincount(strata[strata >= 0]).min() >= 30:
            found["stratum"] = pd.Categorical(source.argument(self.strata, "strata").where(strata >= 0))
        if weights is not None:
            logs = pd.Series(np.log(np.where(weights > 0, weights, np.nan)))
            if logs.groupby(strata if found else np.zeros(len(logs))).std().max() > 1e-6:
                found["log_weight"] = logs.to_numpy()
        return found


def survey(
    weights: Any = None,
    *,
    strata: Any = None,
    psu: Any = None,
    fpc: Any = None,
    replicates: Sequence[str] | None = None,
    kind: Literal["brr", "fay", "jk1", "jkn", "bootstrap"] | None = None,
    rho: float | None = None,
    scale: float | Sequence[float] | None = None,
) -> Survey:
    """Describe how a survey was sampled, for the ``design`` argument of any model.

    Parameters
    ----------
    weights : str, Series or array, optional
        Sampling weights.
    strata, psu : str, Series or array, optional
        Strata and primary sampling units. PSU labels may repeat across strata. By default a row is one.
    fpc : str, Series or array, optional
        The number of PSUs in the population of the row's stratum.
    replicates : list of str, optional
        In place of those three, the columns of replicate weights: whole weights, not multipliers.
    kind : {"brr", "fay", "jk1", "jkn", "bootstrap"}
        How the R replicates were made. The variance is c times the sum of their squared distances from the
        estimate, with c equal to 1 / R, 1 / (R (1 - rho)^2), (R - 1) / R, `scale` and 1 / (R - 1).
    rho : float, optional
        Fay's coefficient.
    scale : float or list of float, optional
        The c of the survey's documentation, for all replicates or for each.

    Returns
    -------
    Survey

    Examples
    --------
    >>> import smmissing as smm
    >>> design = smm.survey(strata="Month")
    >>> int(smm.ols("Ozone ~ Wind", smm.datasets.load("airquality"), design=design).fit("cc").df["Wind"])
    148
    """
    if replicates is None:
        if not (kind is None and rho is None and scale is None):
            raise TypeError(
                "kind, rho and scale describe replicate weights. Name their columns in replicates=."
            )
        return Survey(weights, strata, psu, fpc)
    if not (strata is None and psu is None and fpc is None) or weights is None:
        raise TypeError("Replicate weights go with weights=, and take the place of strata, psu and fpc.")
    if isinstance(replicates, str) or len(set(replicates)) < max(len(replicates), 2):
        raise TypeError("replicates must list two or more different columns, such as ['rep1', 'rep2', ...].")
    if (count := len(replicates)) > MOST_REPLICATES:
        raise SizeLimitError(f"There are {count:,} replicate weights; the limit is {MOST_REPLICATES:,}.")
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
    if (kind == "fay") != (rho is not None) or not 0 <= (rho or 0) < 1:
        raise ValueError("kind='fay' needs rho, from 0 up to 1, and no other kind takes it.")
    if scale is None and kind == "jkn":
        raise ValueError("kind='jkn' needs scale: for each replicate, (n - 1) / n for its stratum's n PSUs.")
    usual = {"jk1": (count - 1) / count, "bootstrap": 1 / (count - 1)}.get(
        kind, 1 / count / (1 - (rho or 0)) ** 2
    )
    scales = np.ravel(usual if scale is None else scale).astype(float)
    if len(scales) not in (1, count) or not (scales >= 0).all() or not scales.any():
        raise ValueError(f"scale must be one positive number, or one for each of the {count} replicates.")
    each = tuple(np.broadcast_to(scales, count).tolist())
    return Survey(weights, replicates=tuple(replicates), kind=kind, scales=each)


@dataclass(frozen=True, eq=False)
class Stratified(Sampling):
    """PSUs drawn within strata. Those with no row here still count, with scores of zero (Binder 1983).

    Attributes
    ----------
    units : ndarray
        Each row's PSU.
    stratum_of, fractions : ndarray
        Each PSU's stratum, and each stratum's sampling fraction.
    """

    has_own_variance = True

    units: np.ndarray = field(kw_only=True)
    stratum_of: np.ndarray = field(kw_only=True)
    fractions: np.ndarray = field(kw_only=True)

    def df(self, otherwise: float) -> float:
        return len(self.stratum_of) - len(self.fractions)

    def take(self, rows: Rows) -> Stratified:
        return self if isinstance(rows, slice) else replace(super().take(rows), units=self.units[rows])

    def meat(self, influence: np.ndarray) -> np.ndarray:
        totals, counts = (
            cluster_sums(influence, self.units, len(self.stratum_of)),
            np.bincount(self.stratum_of),
        )
        totals -= (cluster_sums(totals, self.stratum_of) / counts[:, None])[self.stratum_of]
        factors = (1 - self.fractions) * counts / np.maximum(counts - 1, 1)
        return (totals.T * factors[self.stratum_of]) @ totals

    def resample(self, rng: np.random.Generator) -> tuple[np.ndarray, Sampling]:
        """Draw one PSU fewer than each stratum has, and rescale the weights (Rao, Wu and Yue 1992)."""
        counts, order = np.bincount(self.stratum_of), np.argsort(self.stratum_of, kind="stable")
        strata = np.repeat(np.arange(len(counts)), counts - 1)
        drawn = np.bincount(
            order[(np.cumsum(counts) - counts)[strata] + rng.integers(counts[strata])], None, len(order)
        )
        shrink, scale = np.sqrt(1 - self.fractions), counts / np.maximum(counts - 1, 1)
        multiples = 1 + shrink[self.stratum_of] * (drawn * scale[self.stratum_of] - 1)
        return self.reweighted(self.row_weights * multiples[self.units])

    def covariance_name(self, cov_type: str) -> str:
        return "survey linearisation"

    @property
    def statistics(self) -> dict[str, float | str]:
        return {"Strata": len(self.fractions), "PSUs": len(self.stratum_of)}


@dataclass(frozen=True, eq=False)
class Replicated(Sampling):
    """`multiples` (replicates, rows) turn the weights into each replicate's, whose c is in `scales`."""

    has_own_variance = True

    multiples: np.ndarray = field(kw_only=True)
    scales: np.ndarray = field(kw_only=True)
    kind: str = field(kw_only=True)

    def df(self, otherwise: float) -> float:
        return len(self.scales) - 1

    def take(self, rows: Rows) -> Replicated:
        return (
            self
            if isinstance(rows, slice)
            else replace(super().take(rows), multiples=self.multiples[:, rows])
        )

    def meat(self, influence: np.ndarray) -> np.ndarray:
        """The first-order change in each replicate, for what is not refitted."""
        return self.combine(self.multiples @ influence - influence.sum(axis=0))

    def combine(self, changes: np.ndarray) -> np.ndarray:
        """Return the covariance, from each replicate's estimate less the full sample's."""
        return (changes.T * self.scales) @ changes

    def replicates(self) -> Iterator[tuple[np.ndarray, Sampling]]:
        return (self.reweighted(self.row_weights * multiples) for multiples in self.multiples)

    def resample(self, rng: np.random.Generator) -> tuple[np.ndarray, Sampling]:
        raise TypeError("Replicate weights take the place of the bootstrap. Leave out cov_type='bootstrap'.")

    def covariance_name(self, cov_type: str) -> str:
        return f"replicate weights ({self.kind})"

    @property
    def statistics(self) -> dict[str, float | str]:
        return {"Replicates": len(self.scales)}


def _read_replicated(
    design: Survey, source: Source, weights: np.ndarray | None, needed: np.ndarray
) -> Replicated:
    assert weights is not None and design.kind is not None
    is_sampled = needed & (weights > 0)
    multiples = np.zeros((len(design.replicates), len(source)))
    for row, name in zip(multiples, design.replicates, strict=True):
        np.divide(np.asarray(read_weights(source, name, needed)), weights, out=row, where=is_sampled)
    typical = np.average(multiples.mean(axis=0)[is_sampled], weights=weights[is_sampled])
    if not 0.5 < typical < 2:
        raise DataError(
            f"The replicate weights, such as {design.replicates[0]!r}, are on average {typical:.3g} times "
            "the sampling weights. They must be whole weights: if they are multipliers, multiply them by "
            "those first."
        )
    return Replicated(
        len(source), weights, multiples=multiples, scales=np.array(design.scales), kind=design.kind
    )
