"""Least squares, two-stage least squares and Poisson equations, with any fixed effects partialled out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from smmissing.analysis.fit import SolvedEquations, require_spare_rows
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.data.sampling import Sampling
from smmissing.errors import IdentificationError
from smmissing.numerics.absorption import informative_rows, is_nested
from smmissing.numerics.sandwich import cluster_grams
from smmissing.numerics.scaling import gram
from smmissing.results.records import ConstantDf, Description, DfRule, Extra


@dataclass(frozen=True, eq=False)
class Absorption:
    """The level codes of the fitted rows, and which of those rows say anything about the slopes."""

    codes: Sequence[np.ndarray]
    kept: np.ndarray

    @classmethod
    def of(cls, codes: Sequence[np.ndarray], size: int, counts: np.ndarray | None = None) -> Absorption:
        kept = informative_rows(codes, counts) if codes else np.ones(size, dtype=bool)
        if not kept.any():
            raise IdentificationError(
                f"The fixed effects fit all {size} usable rows exactly, which leaves nothing to estimate "
                "slopes from. Absorb fewer or coarser effects."
            )
        return cls(codes, kept)

    @cached_property
    def rows(self) -> Rows:
        return ALL_ROWS if self.kept.all() else np.flatnonzero(self.kept)

    def count(self, clusterings: Sequence[np.ndarray] = ()) -> int:
        """Count a constant, and the levels less one of each effect that is not nested in a cluster."""
        used = [levels[self.rows] for levels in self.codes]
        free = [levels for levels in used if not any(is_nested(levels, groups) for groups in clusterings)]
        return bool(used) + sum(int(np.count_nonzero(np.bincount(levels))) - 1 for levels in free)

    @cached_property
    def size(self) -> int:
        """The number of absorbed parameters."""
        return self.count()

    @cached_property
    def share(self) -> float:
        """The effects' mean leverage."""
        return self.size / int(self.kept.sum())


@dataclass(frozen=True, eq=False)
class WithinTerms:
    cases: WithinCases
    score: np.ndarray
    curvature: np.ndarray | float

    @property
    def scores(self) -> np.ndarray:
        return self.cases.Z * self.score[:, None]

    def total(self, weights: np.ndarray) -> np.ndarray:
        return (weights * self.score) @ self.cases.Z

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return -gram(self.cases.Z, weights * self.curvature, self.cases.X)

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        """The effects enter by their degrees of freedom. In full, they would double a two-period variance."""
        cases = self.cases
        own = -self.curvature * np.einsum("ji,ji->i", inverse @ cases.Z.T, cases.X.T)
        room = np.sqrt(1 - cases.absorbed)
        return room * own + (1 - room) / cases.weights

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return cluster_grams(self.cases.Z, -weights * self.curvature, groups, other=self.cases.X)


@dataclass(frozen=True, eq=False)
class WithinCases:
    """The equations ``Z (y - X theta)``, or for counts ``Z (y - exp(offset + X theta))``.

    `absorbed` is the effects' mean leverage, and `weights` are those of the fit.
    """

    X: np.ndarray
    Z: np.ndarray
    y: np.ndarray
    offset: np.ndarray | None = None
    absorbed: float = 0.0
    weights: np.ndarray | float = 1.0
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> WithinTerms:
        if self.offset is None:
            return WithinTerms(self, self.y - self.X @ theta, 1.0)
        mean = np.exp(self.offset + self.X @ theta)
        return WithinTerms(self, self.y - mean, mean)

    def take(self, rows: np.ndarray) -> WithinCases:
        offset = None if self.offset is None else self.offset[rows]
        weights = self.weights[rows] if isinstance(self.weights, np.ndarray) else self.weights
        X = self.X.T[:, rows].T
        Z = X if self.Z is self.X else self.Z.T[:, rows].T
        return replace(self, X=X, Z=Z, y=self.y[rows], offset=offset, weights=weights)

    def checked(self) -> WithinCases:
        """Return the cases with zeros in place of those whose terms are undefined."""
        valid = np.isfinite(self.X.sum(axis=1) + self.Z.sum(axis=1) + self.y)
        if valid.all():
            return self
        X, Z = (np.where(valid[:, None], matrix, 0.0) for matrix in (self.X, self.Z))
        offset = None if self.offset is None else np.where(valid, self.offset, -np.inf)
        return replace(self, X=X, Z=Z, y=np.where(valid, self.y, 0.0), offset=offset, valid=valid)


class WithinSolution(SolvedEquations):
    """The slopes' own equations. By the Frisch-Waugh-Lovell theorem their sandwich is that of the dummies.

    Small-sample factors follow fixest (Bergé 2018).
    """

    fitted: WithinCases
    #: Gives `cases`, and computes `extras`.
    at_values: Callable[[np.ndarray, Values], WithinCases]
    statistics: Callable[[], Mapping[str, Extra]]

    def __init__(
        self,
        cases: WithinCases,
        theta: np.ndarray,
        transform: np.ndarray,
        weights: np.ndarray,
        absorption: Absorption,
        sampling: Sampling,
    ) -> None:
        self.fitted = replace(cases, absorbed=absorption.share, weights=weights)
        self.theta, self.transform, self.weights = theta, transform, weights
        self.absorption, self.sampling = absorption, sampling.take(absorption.rows)
        self.reads_other_rows = bool(absorption.codes)
        require_spare_rows(len(theta) + absorption.size, self.sampling.size)

    def cases(self, rows: np.ndarray, values: Values) -> WithinCases:
        return self.at_values(rows, values).checked()

    @cached_property
    def extras(self) -> Mapping[str, Extra]:
        return self.statistics()

    @property
    def df_resid(self) -> int:
        return self.sampling.size - len(self.theta) - self.absorption.size

    @property
    def df(self) -> DfRule | None:
        if not self.absorption.codes:
            return None
        return ConstantDf(self.sampling.df(self.df_resid if self.fitted.offset is None else np.inf))

    def model_covariance(self) -> np.ndarray:
        terms = self.fitted.at(self.theta)
        dispersion = terms.score @ terms.score / self.df_resid if self.fitted.offset is None else 1.0
        return dispersion * super().model_covariance()

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        rows, kept = self.absorption.rows, self
        if isinstance(rows, np.ndarray):
            kept, sampling = copy.copy(self), sampling.take(rows)
            kept.fitted, kept.weights = self.fitted.take(rows), self.weights[rows]
        cov = SolvedEquations.covariance(kept, cov_type, sampling)
        if sampling.has_own_variance or (sampling.groups is None and cov_type != "HC1"):
            return cov
        spare = sampling.size - len(self.theta)
        return cov * spare / (spare - self.absorption.count(sampling.clusterings))

    def describe(self, description: Description) -> Description:
        dropped = len(self.weights) - self.sampling.size
        if not dropped:
            return description
        reason = "alone in their level" + ", or in a level whose counts are all zero" * (
            self.fitted.offset is not None
        )
        note = f"{dropped} rows say nothing about the slopes and were dropped: they are {reason}."
        if description.method == "cc":
            clusters = description.clusters and self.sampling.n_clusters
            description = replace(description, nobs=self.sampling.size, clusters=clusters)
        return description.adding(notes=[note])
