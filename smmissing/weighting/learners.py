"""Nuisance models by scikit-learn estimators, with cross-fitting (Chernozhukov et al. 2018)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from textwrap import shorten
from typing import TYPE_CHECKING, Protocol, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from smmissing.analysis.base import Analysis
from smmissing.data.arguments import read_groups
from smmissing.data.survey import Replicated
from smmissing.errors import DataError, IdentificationError
from smmissing.parallel import Seed, resolve_seed

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

FOLDS, REPEATS = 5, 3
#: Learned probabilities are raised to this, or to a tenth of their class's share if that is less.
LEAST_PROBABILITY = 0.01
#: A learner's noise puts a few rows below that. More than this share shows a real lack of overlap.
_MOST_RAISED = 0.15


class Learner(Protocol):
    """A scikit-learn estimator. Those for probabilities also have ``predict_proba``."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> object: ...

    def predict(self, X: np.ndarray) -> np.ndarray: ...


class LearnerOptions(TypedDict, total=False):
    learners: Mapping[str, Learner] | None
    folds: int | str | ArrayLike | None
    repeats: int | None


@dataclass(frozen=True, eq=False)
class CrossFitting:
    """The option ``learners``, with the number of `folds` or else each row's fold."""

    learners: Mapping[str, Learner]
    folds: int | np.ndarray
    repeats: int
    seed: int

    @classmethod
    def read(
        cls,
        analysis: Analysis,
        roles: Sequence[str],
        rng: Seed,
        learners: Mapping[str, Learner] | None = None,
        folds: int | str | ArrayLike | None = None,
        repeats: int | None = None,
    ) -> CrossFitting:
        if not isinstance(learners, Mapping) or not learners or not set(learners) <= set(roles):
            raise TypeError(
                f"learners must be a dict of scikit-learn estimators, under the keys {', '.join(roles)}. "
                "folds and repeats go only with it."
            )
        for role, learner in learners.items():
            needed = "predict" if role in ("outcome", "working") else "predict_proba"
            if isinstance(learner, type) or not all(
                hasattr(learner, name) for name in ("get_params", needed)
            ):
                raise TypeError(f"The {role} learner must be an estimator with {needed}(), not {learner!r}.")
        if isinstance(analysis.sampling, Replicated):
            raise DataError(
                "Learners cannot be refitted to replicate weights. Give the strata and PSUs instead."
            )
        given = FOLDS if folds is None else folds
        labels = None if isinstance(given, Integral) else read_groups(analysis.source, given, role="folds")
        count = given if labels is None else len(np.unique(labels))
        repeats = repeats if repeats is not None else REPEATS if labels is None else 1
        if not (
            isinstance(count, Integral) and isinstance(repeats, Integral) and count >= 2 and repeats >= 1
        ):
            raise DataError(
                f"Cross-fitting needs 2 or more folds and 1 or more repeats, not {count} and {repeats}."
            )
        groups = analysis.sampling.groups
        if (
            labels is not None
            and groups is not None
            and len(set(zip(groups, labels, strict=True))) > groups.max() + 1
        ):
            raise DataError("folds puts one cluster's rows in different folds. Give each cluster one fold.")
        return cls(dict(learners), int(count) if labels is None else labels, repeats, resolve_seed(rng)[1])

    def take(self, rows: np.ndarray) -> CrossFitting:
        return self if isinstance(self.folds, int) else replace(self, folds=self.folds[rows])

    def text(self, role: str, features: str) -> str:
        return f"{shorten(repr(self.learners[role]), 200)}, on {features}"

    @property
    def statistics(self) -> dict[str, float | str]:
        count = self.folds if isinstance(self.folds, int) else len(np.unique(self.folds))
        return {"Folds": count, "Repeats of cross-fitting": self.repeats}

    def splits(self, analysis: Analysis, strata: np.ndarray, salt: int = 0) -> Iterator[Split]:
        """Yield each repeat's folds, which keep clusters whole and share out `strata` evenly.

        Another `salt` gives other folds under the same seed.
        """
        sampling, rng = analysis.sampling, np.random.default_rng([self.seed, salt])
        units = analysis.source.rows if sampling.groups is None else sampling.groups
        _, first, unit = np.unique(units, return_index=True, return_inverse=True)
        for _ in range(self.repeats):
            order = np.lexsort((rng.random(len(first)), strata[first]))
            folds = np.argsort(order)[unit] % self.folds if isinstance(self.folds, int) else self.folds
            yield Split(self.learners, folds, sampling.weights, int(rng.integers(2**31)))


@dataclass(frozen=True, eq=False)
class Split:
    """Predicts each fold from the others. A learner without a ``random_state`` gets `seed`."""

    learners: Mapping[str, Learner]
    folds: np.ndarray
    weights: np.ndarray | None
    seed: int

    def _fitted(
        self, role: str, X: np.ndarray, y: np.ndarray, usable: np.ndarray
    ) -> Iterator[tuple[np.ndarray, BaseEstimator]]:
        from sklearn.base import clone, is_classifier
        from sklearn.utils.validation import has_fit_parameter

        template = clone(self.learners[role])
        unseeded = [
            k for k, value in template.get_params().items() if k.endswith("random_state") and value is None
        ]
        template.set_params(**dict.fromkeys(unseeded, self.seed))
        if self.weights is not None and not has_fit_parameter(template, "sample_weight"):
            raise DataError(f"The {role} learner takes no sample_weight, so it cannot use sampling weights.")
        for fold in np.unique(self.folds):
            train = usable & (self.folds != fold)
            if train.sum() < 2 or (
                is_classifier(template) and len(np.unique(y[train])) < len(np.unique(y[usable]))
            ):
                raise IdentificationError(
                    f"Without one of the folds, the {train.sum()} rows for the {role} learner lack a level "
                    "or are too few. Merge rare levels, or use more folds."
                )
            weights = {} if self.weights is None else {"sample_weight": self.weights[train]}
            yield self.folds == fold, clone(template).fit(X[train], y[train], **weights)

    def mean(self, role: str, X: np.ndarray, y: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """Learn the mean of `y` from the `usable` rows, and predict it on all."""
        is_classifier, predicted = hasattr(self.learners[role], "predict_proba"), np.empty(len(y))
        if is_classifier and not np.isin(y[usable], (0, 1)).all():
            raise DataError(
                f"The {role} learner is a classifier, but must predict a number. Give a regressor."
            )
        for rows, learner in self._fitted(role, X, y, usable):
            if is_classifier:
                predicted[rows] = learner.predict_proba(X[rows]) @ np.unique(y[usable])
            else:
                predicted[rows] = learner.predict(X[rows])
        return predicted

    def probabilities(
        self, role: str, X: np.ndarray, codes: np.ndarray, needed: slice
    ) -> tuple[np.ndarray, list[str]]:
        """Return each row's probability of each code, and a note if any `needed` one had to be raised."""
        shares = np.bincount(codes) / len(codes)
        predicted, least = np.empty((len(codes), len(shares))), np.minimum(LEAST_PROBABILITY, shares / 10)
        for rows, learner in self._fitted(role, X, codes, np.ones(len(codes), dtype=bool)):
            predicted[rows] = learner.predict_proba(X[rows])
        count = int((predicted < least)[:, needed].any(axis=1).sum())
        fact = f"{role} learner gives {count} of the {len(codes)} rows a probability under {least.max():.2g}"
        if count > _MOST_RAISED * len(codes):
            raise IdentificationError(
                f"Positivity fails: the {fact}, so no weighted row stands for them. Use a smoother or "
                "calibrated learner, or restrict the analysis to rows that could have gone either way."
            )
        return np.clip(predicted, least, 1 - least.min()), [f"The {fact}, which was raised to that."] * bool(
            count
        )


def features(X: np.ndarray) -> np.ndarray:
    """Return the columns of a design that vary."""
    varying = X[:, np.ptp(X, axis=0) > 0]
    if not varying.shape[1]:
        raise DataError(
            "A learner has no fully observed column to learn from. Add one, or leave out learners=."
        )
    return varying


def combine_repeats(
    params: Sequence[np.ndarray], covs: Sequence[np.ndarray]
) -> tuple[np.ndarray, dict[str, float | str]]:
    """Return the covariance of the mean over repeats, and a summary's entry for its Monte Carlo error."""
    within = np.mean(covs, axis=0)
    if len(params) == 1:
        return within, {}
    between = np.atleast_2d(np.cov(params, rowvar=False)) / len(params)
    share = np.sqrt(np.diag(between) / np.diag(within + between)).max()
    return within + between, {"Monte Carlo error": f"up to {share:.2f} SE"}
