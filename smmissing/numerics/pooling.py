"""Rules for combining the analyses of several imputed data sets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from smmissing.errors import IdentificationError


def _quadratic(contrasts: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.maximum(np.einsum("ij,ij->i", contrasts @ matrix, contrasts), 0.0)


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """`part / whole`, which is zero where the part is."""
    with np.errstate(divide="ignore"):
        return np.divide(part, whole, out=np.zeros(np.shape(part)), where=part != 0)


def _centred(params: np.ndarray) -> np.ndarray:
    """Deviations from the mean over the first axis; exactly zero when all entries agree."""
    shifted = params - params[0]
    return shifted - shifted.mean(axis=0)


def barnard_rubin_df(missing_share: np.ndarray, m: np.ndarray | int, df_complete: float) -> np.ndarray:
    """Barnard and Rubin's (1999) df, from the share of the total variance that is between imputations.

    With no such variance the imputations changed nothing, and the complete-data df stands.
    """
    with np.errstate(divide="ignore"):
        inverse = missing_share**2 / (m - 1)
        if np.isfinite(df_complete):
            inverse = inverse + (df_complete + 3) / ((df_complete + 1) * df_complete * (1 - missing_share))
        return np.where(missing_share > 0, 1 / inverse, df_complete)


def reiter_df(riv: float, count: int, m: float, df_complete: float) -> float:
    """The denominator df of the D1 test of `count` constraints with average variance increase `riv`.

    Reiter's (2007) expansion needs count (m - 1) > 4 and more than four observed-data df. Elsewhere the
    large-sample df of Li, Raghunathan and Rubin (1991) is combined with the observed-data df
    harmonically, as Barnard and Rubin do for one constraint.
    """
    if riv == 0:
        return df_complete
    t = count * (m - 1)
    adjusted = df_complete * (1 - 2 / (df_complete + 3))
    if t > 4:
        a = riv * t / (t - 2)
        c1, c2 = adjusted - 2 * (1 + a), adjusted - 4 * (1 + a)
        if np.isfinite(df_complete) and c2 > 0:
            first = c1 / ((1 + a) ** 2 * c2)
            second = (
                8 * c1 / ((1 + a) * c2**2) + 4 / ((1 + a) * c2) + 4 / (c2 * c1) + 16 * c1 / c2**3 + 8 / c2**2
            )
            return 4 + 1 / (1 / c2 + a**2 * (first + second) / (t - 4))
        large_sample = 4 + (t - 4) * (1 + 1 / a) ** 2
    else:
        large_sample = t * (1 + 1 / count) * (1 + 1 / riv) ** 2 / 2
    return 1 / (1 / large_sample + (1 + riv) / adjusted)


@dataclass(frozen=True, eq=False)
class Rubin:
    """Rubin's rules for m estimates (m, p) and their covariances (m, p, p).

    It is also the degrees-of-freedom rule of the pooled result. With `nests`, the estimates come in that many
    equal runs, each within one earlier imputation, and the nested rules apply (Shen 2000; Rubin 2003).
    """

    params: np.ndarray
    covs: np.ndarray
    df_complete: float = np.inf
    nests: int | None = None

    @property
    def m(self) -> int:
        return len(self.params)

    @property
    def mean(self) -> np.ndarray:
        return self.params[0] + (self.params - self.params[0]).mean(axis=0)

    @property
    def within(self) -> np.ndarray:
        return self.covs.mean(axis=0)

    @property
    def between(self) -> np.ndarray:
        deviations = _centred(self.params)
        return deviations.T @ deviations / (self.m - 1)

    @property
    def _parts(self) -> list[tuple[np.ndarray, int]]:
        """What imputation adds to the covariance, as independent mean squares with their df."""
        if self.nests is None:
            return [((1 + 1 / self.m) * self.between, self.m - 1)]
        nested, df = self.params.reshape(self.nests, self.m // self.nests, -1), self.m - self.nests
        inside = _centred(nested.swapaxes(0, 1)).reshape(self.m, -1)
        outer = Rubin(nested.mean(axis=1), self.covs[: self.nests])
        return [*outer._parts, ((1 - self.nests / self.m) * inside.T @ inside / df, df)]

    @property
    def _added(self) -> np.ndarray:
        return np.sum([part for part, _ in self._parts], axis=0)

    def _effective_m(self, size: Callable[[np.ndarray], np.ndarray]) -> np.ndarray | int:
        """One more than Satterthwaite's df of the added variance, as measured by `size`."""
        if self.nests is None:
            return self.m
        spread = np.sum([size(part) ** 2 / df for part, df in self._parts], axis=0)
        return 1 + np.maximum(_share(size(self._added) ** 2, spread), 1.0)

    @property
    def total(self) -> np.ndarray:
        return self.within + self._added

    @property
    def riv(self) -> np.ndarray:
        """The relative increase in each variance that is due to missing values."""
        return _share(np.diag(self._added), np.diag(self.within))

    @property
    def fmi(self) -> np.ndarray:
        """The fraction of missing information, with the adjustment for finite df."""
        share = _share(np.diag(self._added), np.diag(self.total))
        df = barnard_rubin_df(share, self._effective_m(np.diag), self.df_complete)
        return np.where(share > 0, share + (1 - share) * 2 / (df + 3), 0.0)

    @property
    def mcse(self) -> np.ndarray:
        """The Monte Carlo standard error of each estimate."""
        return np.sqrt(np.diag(self._parts[0][0]) / ((self.nests or self.m) + 1))

    @property
    def mcse_bse(self) -> np.ndarray:
        """The Monte Carlo standard error of each standard error, by the delta method.

        The between variance is taken as a scaled chi-square, which is steadier than a jackknife at small m.
        """
        within = np.diagonal(self.covs, axis1=1, axis2=2)
        added = 2 * np.diag(self._added) ** 2 / (self._effective_m(np.diag) - 1)
        variance = within.var(axis=0, ddof=1) / self.m + added
        return _share(np.sqrt(variance), 2 * np.sqrt(np.diag(self.total)))

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        """The Barnard-Rubin df of each contrast."""
        added = _quadratic(contrasts, self._added)
        share = _share(added, added + _quadratic(contrasts, self.within))
        return barnard_rubin_df(share, self._effective_m(partial(_quadratic, contrasts)), self.df_complete)

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        """The covariance and denominator df of the D1 test."""
        self._require_testable(contrasts)
        within = contrasts @ self.within @ contrasts.T

        def increase(added: np.ndarray) -> np.ndarray:
            return np.trace(np.linalg.solve(within, contrasts @ added @ contrasts.T)) / len(contrasts)

        riv, m = max(float(increase(self._added)), 0.0), float(self._effective_m(increase))
        return (1 + riv) * within, reiter_df(riv, len(contrasts), m, self.df_complete)

    def _require_testable(self, contrasts: np.ndarray) -> None:
        """An average of singular covariances has full rank, but knows no more than each of them."""
        count, rank = len(contrasts), _rank(contrasts @ self.covs[0] @ contrasts.T)
        if count > self.df_complete and _rank(self.covs[0]) < len(self.covs[0]):
            rank = min(rank, int(self.df_complete))
        if rank < count:
            raise IdentificationError(
                f"These {count} constraints cannot be tested together: a completed data set supports only "
                f"{rank}. They outnumber the clusters, or concern a fixed quantity. Test fewer at a time."
            )


def _rank(cov: np.ndarray) -> int:
    unit = np.sqrt(np.abs(np.diag(cov))) + np.finfo(float).tiny ** 0.25
    return int((np.linalg.eigvalsh(cov / np.outer(unit, unit)) > 1e-13 * len(cov)).sum())


def pool_likelihood_ratios(statistics: np.ndarray, stacked: float, count: int) -> tuple[float, float]:
    """Return the F statistic and denominator df of the D4 test of `count` constraints (Chan and Meng 2022).

    `statistics` has each imputation's likelihood-ratio statistic. `stacked` is that of one fit of each model
    to all the completed data sets stacked, with every row given a weight of 1 / m.
    """
    m = len(statistics)
    riv = max((m + 1) / (count * (m - 1)) * (float(np.mean(statistics)) - stacked), 0.0)
    return stacked / (count * (1 + riv)), count * (m - 1) * (1 + 1 / riv) ** 2 if riv > 1e-12 else np.inf


def pool_r_squared(values: np.ndarray) -> float:
    """Average each imputation's R-squared on Fisher's z scale (Harel 2009), where all of them have one."""
    if np.min(values) < 0 or np.max(values) >= 1:
        return float(np.mean(values))
    return float(np.tanh(np.arctanh(np.sqrt(values)).mean()) ** 2)


@dataclass(frozen=True, eq=False)
class BootstrapImputed:
    """Von Hippel and Bartlett's (2021) rule for estimates (resamples, imputations of each, p).

    A one-way analysis of variance splits the spread into sampling and imputation parts. It is also the
    degrees-of-freedom rule of the pooled result.
    """

    params: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.params.mean(axis=(0, 1))

    def _parts(self) -> tuple[np.ndarray, np.ndarray]:
        """The weighted mean squares between and within resamples, whose difference is the covariance."""
        resamples, each, size = self.params.shape
        between = _centred(self.params.mean(axis=1))
        within = _centred(self.params.swapaxes(0, 1)).reshape(-1, size)
        return (
            (1 + 1 / resamples) * between.T @ between / (resamples - 1),
            within.T @ within / (resamples * (each - 1) * each),
        )

    @property
    def total(self) -> np.ndarray:
        """The covariance of the mean, with the sampling part cut off at zero in every direction."""
        between, within = self._parts()
        resamples = len(self.params)
        # Whitening first makes the cut independent of the covariates' units and origins.
        unit = np.sqrt(np.diag(between + within))
        unit = np.where(unit > 0, unit, 1.0)
        spread, axes = np.linalg.eigh((between + within) / np.outer(unit, unit))
        varies = spread > 1e-14
        whiten = axes[:, varies] / np.sqrt(spread[varies]) / unit[:, None]
        floor = within / resamples
        values, vectors = np.linalg.eigh(whiten.T @ (between - within - floor) @ whiten)
        back = (axes[:, varies] * np.sqrt(spread[varies]) * unit[:, None]) @ vectors
        return between - within - (back * np.minimum(values, 0.0)) @ back.T

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        """Satterthwaite's df of each contrast."""
        resamples, each, _ = self.params.shape
        between, within = (_quadratic(contrasts, part) for part in self._parts())
        spread = between**2 / (resamples - 1) + within**2 / (resamples * (each - 1))
        df = _share(_quadratic(contrasts, self.total) ** 2, spread)
        return np.where(spread > 0, np.maximum(df, 1.0), resamples - 1)

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        """Hotelling's test, as the covariance is estimated with the contrasts' average df."""
        count = len(contrasts)
        df = float(self.each(np.linalg.solve(np.linalg.cholesky(cov), contrasts)).mean())
        denominator = max(df - count + 1, 1.0)
        return cov * df / denominator, denominator
