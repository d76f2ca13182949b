"""One estimate of treatment effects, on data whose treatment and confounders are complete or completed."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from smmissing.analysis.fit import Fit
from smmissing.analysis.treatment import TreatmentRegression
from smmissing.data.arguments import read_shift
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.data.sampling import Sampling
from smmissing.errors import IdentificationError
from smmissing.numerics.response import Step, logistic_step, tilt_step
from smmissing.numerics.sandwich import cluster_sums
from smmissing.numerics.treatment import (
    ESTIMANDS,
    TREATMENT,
    ArmMeans,
    ArmPrediction,
    ArmWeights,
    Propensities,
    regress_in_arm,
    solve_means,
)
from smmissing.results.records import Description, Extra
from smmissing.weighting.learners import CrossFitting, Split, combine_repeats, features
from smmissing.weighting.overlap import find_cap, judge_positivity, judge_separation

if TYPE_CHECKING:
    from typing_extensions import Self

_REMEDY = "or restrict the analysis to rows that could have had any of the treatments"


@dataclass(frozen=True, eq=False)
class EffectFit(Fit):
    """The arms' means and weights: from one fit, or from each repeat of cross-fitting."""

    solutions: Sequence[ArmMeans]
    weights: Sequence[ArmWeights]
    notes: list[str]
    sampling: Sampling
    is_learned: bool

    @property
    def _report(self) -> np.ndarray:
        """Takes the means to their differences from the first, followed by themselves."""
        identity = np.eye(len(self.solutions[0].means))
        return np.vstack([identity[1:] - identity[0], identity])

    @property
    def params(self) -> np.ndarray:
        return self._report @ np.mean([each.means for each in self.solutions], axis=0)

    def _combined(self, cov_type: str, sampling: Sampling) -> tuple[np.ndarray, dict[str, float | str]]:
        covs = []
        for _, blocks, shares in self.solutions:
            leverage = None
            if cov_type == "HC3" and sampling.groups is None:
                leverage = (shares / shares.sum(axis=0)).max(axis=1)
            elif cov_type == "HC3" and sampling.groups is not None:
                leverage = cluster_sums(shares, sampling.groups)[:, :, None] * np.eye(shares.shape[1])
            covs.append(self._report @ sampling.covariance(blocks, leverage=leverage) @ self._report.T)
        return combine_repeats([self._report @ each.means for each in self.solutions], covs)

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        return self._combined(cov_type, sampling)[0]

    @property
    def diagnostics(self) -> dict[str, np.ndarray]:
        return {
            "propensities": np.mean([each.propensities.values for each in self.weights], axis=0),
            "weights": np.mean([each.values for each in self.weights], axis=0),
        }

    @property
    def extras(self) -> Mapping[str, Extra]:
        """A regression's weights are computed again when they are asked for, but a learner's are too dear."""
        return {"notes": self.notes, **(self.diagnostics if self.is_learned else {})}

    def describe(self, description: Description) -> Description:
        propensities, weights = self.diagnostics.values()
        shown = propensities[:, 1] if propensities.shape[1] == 2 else propensities
        statistics = {
            "Propensity": f"{shown.min():.3g} to {shown.max():.3g}",
            "Largest weight": f"{weights.max():.3g}",
            **(self._combined("HC0", self.sampling)[1] if self.is_learned else {}),
        }
        return description.adding(notes=self.notes, statistics=statistics)


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectEstimator(TreatmentRegression):
    """How the effects are estimated. The outcome model is used if the estimator `is_augmented`.

    Attributes
    ----------
    learned : tuple of str
        Which of the three models are the learners of `cross_fitting`.
    delta : mapping
        The outcome's name, with the multiple of it that is added to the log-odds of observing it.
    """

    is_augmented: bool = True
    estimand: str = "ATE"
    normalize: bool = True
    truncate: float | None = None
    cross_fitting: CrossFitting | None = None
    learned: tuple[str, ...] = ()
    delta: Mapping[str, object] = field(default_factory=dict)

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        return replace(
            super().take(rows, sampling), cross_fitting=self.cross_fitting and self.cross_fitting.take(rows)
        )

    def propensities(self, values: Values, notes: list[str], split: Split | None = None) -> Propensities:
        design, is_in, needed = self.treatment_model, self.arms(values), ESTIMANDS[self.estimand].needed
        X, size = design.matrix(values=values), len(is_in)
        if split is not None and "treatment" in self.learned:
            learned, raised = split.probabilities("treatment", features(X), is_in.argmax(axis=1), needed)
            notes += raised
            return Propensities(learned)
        if self.treatment.is_binary:
            control, fit = logistic_step(TREATMENT, X, is_in[:, 0], self.sampling.weights)
            fitted = Propensities.binary(control, fit.Z, size)
            notes += judge_separation(
                control, design.names, len(control.stranded), size, "that are all treated", _REMEDY
            )
            if self.estimand == "ATE":
                alone = int((fitted.values[:, 1] < 1e-8).sum())
                judge_separation(control, design.names, alone, size, "that are all untreated", _REMEDY)
        else:
            fitted = Propensities.multinomial(X, is_in, self.sampling.row_weights)
        target = ESTIMANDS[self.estimand].population(fitted.values, is_in)
        if target.h.sum() < 1:
            raise IdentificationError(
                f"Positivity fails: given {', '.join(design.variables)}, hardly any of the {size} rows could "
                f"have had each treatment. Simplify the model, {_REMEDY}."
            )
        for label, chances in list(zip(self.treatment.labels, fitted.values.T, strict=True))[needed]:
            event = f"being {label}" if self.treatment.is_binary else f"the treatment {label}"
            notes += judge_positivity(chances[target.marker > 0], event, design.variables, _REMEDY)
        return fitted

    def response(
        self, values: Values, notes: list[str], split: Split | None = None
    ) -> tuple[np.ndarray, Step | None]:
        """Return one over each row's probability of having the outcome, or zero, and its logistic model."""
        y, design = self.outcomes(values), self.response_model
        seen, probability, step = ~np.isnan(y), np.ones(len(y)), None
        if design is None or seen.all():
            return seen * 1.0, None
        X = design.matrix(values=values)
        if split is not None and "response" in self.learned:
            learned, raised = split.probabilities("response", features(X), seen * 1, slice(1, 2))
            notes += raised
            return seen / learned[:, 1], None
        step, fit = logistic_step("Response model", X, seen, self.sampling.weights)
        probability[step.rows], remedy = step.probability, "or leave those rows out"
        notes += judge_separation(
            step, design.names, len(step.stranded), len(y), "that all lack the outcome", remedy
        )
        notes += judge_positivity(probability, "having the outcome", design.variables, remedy)
        for amount in self.delta.values():
            step = tilt_step(step, fit, read_shift(self.source, amount) * np.nan_to_num(y - np.nanmean(y)))
            probability[step.rows] = step.probability
        return np.where(seen, 1 / probability, 0.0), step

    def weigh(self, values: Values, notes: list[str], split: Split | None = None) -> ArmWeights:
        propensities, is_in = self.propensities(values, notes, split), self.arms(values)
        target = ESTIMANDS[self.estimand].population(propensities.values, is_in)
        weights = ArmWeights(is_in, propensities, target, *self.response(values, notes, split))
        cap, capped = find_cap(weights.values, self.truncate)
        notes += capped
        return replace(weights, cap=cap)

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> EffectFit:
        """The weights are the sampling design's, since any others are estimated here."""
        if not isinstance(rows, slice):
            return self.take(rows).fit(ALL_ROWS, values, weights)
        y, is_in = self.outcomes(values), self.arms(values)
        splits: Sequence[Split | None] = [None]
        seen = is_in & ~np.isnan(y)[:, None]
        if self.cross_fitting is not None:
            # Each completed data set gets folds of its own, so that Rubin's rules take in their noise.
            salt = (
                zlib.crc32(self.confounders.matrix(values=values).tobytes() + is_in.tobytes())
                if values
                else 0
            )
            splits = list(self.cross_fitting.splits(self, 2 * is_in.argmax(axis=1) + np.isnan(y), salt))
        solutions, weighed = [], []
        for split in splits:
            notes: list[str] = []
            weighed.append(self.weigh(values, notes, split))
            self._require_spread(seen)
            arms = range(len(self.settings) * self.is_augmented)
            predictions = [self._predict(values, y, seen[:, arm], arm, notes, split) for arm in arms]
            solutions.append(
                solve_means(y, weighed[-1], predictions, self.sampling.row_weights, normalize=self.normalize)
            )
        return EffectFit(solutions, weighed, notes, self.sampling, bool(self.learned))

    def _require_spread(self, seen: np.ndarray) -> None:
        groups = self.sampling.groups
        for own, label in zip(seen.T, self.treatment.labels, strict=True):
            units = own.sum() if groups is None else len(np.unique(groups[own]))
            if units < 2:
                raise IdentificationError(
                    f"{self.outcome.name!r} is observed in {own.sum()} {label} rows"
                    f"{f' from {units} cluster' * (groups is not None)}, too few to estimate a variance."
                )

    def _predict(
        self, values: Values, y: np.ndarray, seen: np.ndarray, arm: int, notes: list[str], split: Split | None
    ) -> ArmPrediction:
        if split is not None and "outcome" in self.learned:
            X, response = self.confounders.matrix(values=values), self.response_model
            prediction = ArmPrediction(split.mean("outcome", features(X), y, seen))
            if response is None or not (further := response.terms_of(self.auxiliary)):
                return prediction
            X = np.hstack([X, response.block(further, ALL_ROWS, values).T])
            return prediction._replace(given_auxiliaries=split.mean("outcome", features(X), y, seen))
        setting = {name: np.full(len(y), value) for name, value in self.settings[arm].items()}
        design, label = self.outcome_model, self.treatment.labels[arm]
        prediction, fit, was_separated = regress_in_arm(
            f"outcome {arm}",
            design.matrix(values={**values, **setting}),
            y,
            np.flatnonzero(seen),
            self.family,
            self.sampling.weights,
        )
        if fit.df_resid < 1:
            raise IdentificationError(
                f"The outcome model has {len(design.names)} coefficients, but {self.outcome.name!r} is "
                f"observed in only {seen.sum()} {label} rows. Use fewer terms, or method='ipw'."
            )
        if was_separated:
            notes.append(
                f"The outcome model of the {label} rows was separated, so it was fitted with a weak prior."
            )
        if fit.whitening.aliased and not setting:
            names = ", ".join(design.names[k] for k in fit.whitening.aliased)
            notes.append(
                f"The outcome model of the {label} rows leaves out {names}, which they cannot estimate."
            )
        return prediction
