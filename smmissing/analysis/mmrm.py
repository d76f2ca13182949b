"""Normal outcomes with a covariance over visits, which may differ by arm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from smmissing.analysis.fit import Fit
from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.data.sampling import Sampling
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.numerics.em import FlatLikelihoodError, NoMaximumError
from smmissing.numerics.repeated import RepeatedFit, fit_repeated
from smmissing.numerics.visit_covariance import COVARIANCE_STRUCTURES, CovarianceStructure
from smmissing.results.records import Description, DfRule, Extra

if TYPE_CHECKING:
    from typing_extensions import Self

MOST_VISITS, MOST_ARM_VISITS, MOST_VISIT_COLUMNS = 40, 60, 6000
COVARIANCE_LABEL = "Covariance over visits"


@dataclass(frozen=True, eq=False)
class MMRMFit(Fit):
    """`failed` lists the structures that were tried before `structure`."""

    solution: RepeatedFit
    structure: str
    failed: Sequence[str]
    arms: Sequence[str]
    text: str

    @property
    def params(self) -> np.ndarray:
        return self.solution.beta

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        return self.solution.satterthwaite()[0]

    @property
    def extras(self) -> Mapping[str, Extra]:
        return {
            "sigma": by_arm(self.solution.sigma, len(self.arms)),
            "structure": self.structure,
            "arms": self.arms,
        }

    @property
    def df(self) -> DfRule:
        return self.solution.satterthwaite()[1]

    def describe(self, description: Description) -> Description:
        note = (
            f"The {' and '.join(map(structure_name, self.failed))} covariance could not be estimated, so the "
            f"{structure_name(self.structure)} one was used."
        )
        return description.adding(helpers={COVARIANCE_LABEL: self.text}, notes=[note] * bool(self.failed))


def by_arm(sigma: np.ndarray, n_arms: int) -> np.ndarray:
    """Return the diagonal blocks of a covariance, with shape (arms, visits, visits)."""
    n_visits = len(sigma) // n_arms
    return np.einsum("gagb->gab", sigma.reshape(n_arms, n_visits, n_arms, n_visits))


def structure_name(name: str) -> str:
    return name.replace("_", " ").replace("ar1", "AR(1)").replace("toeplitz", "Toeplitz")


@dataclass(frozen=True, eq=False, kw_only=True)
class NormalVisits(Longitudinal):
    """Fitted by REML or else by ML, with the first of `structures` that can be estimated.

    Each level of the covariate `cov_by` has its own covariance parameters.
    """

    structures: tuple[str, ...] = ("unstructured",)
    cov_by: str | None = None
    reml: bool = True

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> MMRMFit:
        X, endog, _ = self.arrays(rows, values)
        return self.fit_arrays(X, endog, rows, self.arms(rows, values), self.names)

    def arms(self, rows: Rows, values: Values) -> np.ndarray:
        """Return the value of `cov_by` in each of `rows`."""
        if self.cov_by is None:
            return np.zeros(self.nobs)[rows]
        return values.get(self.cov_by, self.source.variable(self.cov_by).values[rows])

    def fit_arrays(
        self, X: np.ndarray, endog: np.ndarray, rows: Rows, arms: np.ndarray, names: Sequence[str]
    ) -> MMRMFit:
        """Fit any design on `rows`, or name the visits that prevent it."""
        (levels, arm), steps = np.unique(arms, return_inverse=True), self.visits.steps
        subject = np.unique(self.visits.subject[rows], return_inverse=True)[1]
        cell, labels = arm * len(steps) + self.visits.visit[rows], self._arm_labels(levels)
        seen = np.zeros((subject.max() + 1, len(levels) * len(steps)))
        seen[subject, cell] = 1.0
        together = seen.T @ seen
        for tried, name in enumerate(self.structures):
            structure = COVARIANCE_STRUCTURES[name](
                np.arange(len(levels)).repeat(len(steps)), np.tile(steps, len(levels))
            )
            if (pair := structure.unknown_pair(together)) is not None:
                continue
            try:
                solution = fit_repeated(X, endog, subject, cell, structure, reml=self.reml, names=names)
            except (FlatLikelihoodError, NoMaximumError):
                continue
            return MMRMFit(solution, name, self.structures[:tried], labels, self._in_words(name))
        raise IdentificationError(self._failure(structure, together, pair, labels))

    def _arm_labels(self, codes: np.ndarray) -> list[str]:
        levels = None if self.cov_by is None else self.source.variable(self.cov_by).levels
        return [f"{code:g}" if levels is None else str(levels[int(code)]) for code in codes]

    def _failure(
        self,
        structure: CovarianceStructure,
        together: np.ndarray,
        unknown: tuple[int, int] | None,
        arms: list[str],
    ) -> str:
        labels, name = self.visits.labels, self.visits.name
        fewest = np.where(structure.same_block, together, np.inf)
        first, second = unknown or divmod(int(fewest.argmin()), len(fewest))
        early, late = labels[first % len(labels)], labels[second % len(labels)]
        where = f" with {self.cov_by} = {arms[first // len(labels)]}" * (self.cov_by is not None)
        simpler = "Give simpler structures to fall back on, as in cov_struct=['unstructured', 'ar1']"
        if unknown:
            return (
                f"No subject{where} is observed at both {name} = {early} ({together[first, first]:.0f} rows) "
                f"and {name} = {late} ({together[second, second]:.0f} rows), so their covariance is unknown. "
                f"{simpler}, merge or drop visits, and check that groups= names the subject."
            )
        return (
            f"The covariance of the {len(labels)} visits ({', '.join(self.structures)}) cannot be estimated: "
            f"it tends to a singular matrix. The fewest subjects{where}, {together[first, second]:.0f}, are "
            f"observed at {name} = {' and '.join(dict.fromkeys(map(str, (early, late))))}. {simpler}, merge "
            "or drop sparse visits, and drop any visit whose outcome is constant, copied from another, or "
            "also a covariate (the baseline)."
        )

    @property
    def cov_types(self) -> tuple[str, ...]:
        return ("nonrobust",)

    @property
    def _has_lags(self) -> bool:
        return any(name.endswith(("ar1", "toeplitz")) for name in self.structures)

    def _in_words(self, used: str | None = None) -> str:
        order = ", ".join(map(structure_name, self.structures))
        if len(self.structures) > 1:
            order = f"the first that could be estimated of: {order}"
            order = order if used is None else f"{structure_name(used)} ({order})"
        return order + f", separately for each {self.cov_by}" * (self.cov_by is not None)

    def describe(self, method: str) -> Description:
        description = super().describe(method).adding(helpers={COVARIANCE_LABEL: self._in_words()})
        return self.describe_lags(description) if self._has_lags else description

    def checked(self) -> Self:
        """Return the analysis, if its covariance has a meaning and is within the size limits."""
        for name in self.structures or [None]:
            if name not in COVARIANCE_STRUCTURES:
                raise ValueError(
                    f"cov_struct must be one of {', '.join(map(repr, COVARIANCE_STRUCTURES))}, or a list of "
                    f"them to try in order; not {name!r}."
                )
        if self._has_lags:
            self.visits.require_order("A covariance that depends on the lag")
        n_visits, n_arms, n_columns = len(self.visits.labels), self._count_arms(), len(self.names)
        if n_visits > MOST_VISITS:
            raise SizeLimitError(
                f"time {self.visits.name!r} has {n_visits:,} distinct values, and the limit is {MOST_VISITS} "
                "visits. Give the scheduled visit, not the day on which it took place."
            )
        if n_arms * n_visits > MOST_ARM_VISITS:
            raise SizeLimitError(
                f"cov_by={self.cov_by!r} has {n_arms:,} levels and there are {n_visits} visits; the limit on "
                f"their product is {MOST_ARM_VISITS}. Merge levels, or use one covariance."
            )
        if n_arms * n_visits * n_columns > MOST_VISIT_COLUMNS:
            raise SizeLimitError(
                f"The model has {n_columns:,} coefficients and {n_arms * n_visits} variances, and the limit "
                f"on their product is {MOST_VISIT_COLUMNS:,}. Merge levels, and leave the subject out of the "
                "formula."
            )
        return self

    def _count_arms(self) -> int:
        if self.cov_by is None:
            return 1
        if self.cov_by not in self.covariates:
            raise DataError(f"cov_by={self.cov_by!r} is not among the covariates, {list(self.covariates)}.")
        arms, subject = self.source.variable(self.cov_by).values, self.data.subjects[self.data.available]
        extra = len(np.unique(np.column_stack([subject, arms]), axis=0)) - len(np.unique(subject))
        if extra:
            raise DataError(
                f"cov_by={self.cov_by!r} changes within subjects, {extra} times. Give the arm to which each "
                "subject was assigned."
            )
        return len(np.unique(arms))
