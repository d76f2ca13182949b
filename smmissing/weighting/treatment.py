"""One estimate of a treatment effect, on data whose treatment and confounders are complete or completed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from smmissing.analysis.fit import Fit
from smmissing.analysis.regression import Regression
from smmissing.data.design import ALL_ROWS, Design, Rows
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.data.sampling import Sampling
from smmissing.errors import IdentificationError
from smmissing.numerics.response import Step, logistic_step
from smmissing.numerics.sandwich import Block, cluster_sums
from smmissing.numerics.treatment import EFFECT_AND_MEANS, ArmRegression, ArmWeights, solve_means
from smmissing.results.records import Description, Extra
from smmissing.weighting.overlap import find_cap, judge_positivity, judge_separation

if TYPE_CHECKING:
    from typing_extensions import Self

_REMEDY = "or restrict the analysis to rows that could have had either treatment"


@dataclass(frozen=True, eq=False)
class Weighed:
    """The fitted weights of one data set.

    Attributes
    ----------
    control : Step
        The model for being untreated.
    propensity : ndarray
        The probability of treatment.
    """

    treated: np.ndarray
    propensity: np.ndarray
    weights: ArmWeights
    control: Step
    response: Step | None
    notes: list[str]


@dataclass(frozen=True, eq=False)
class EffectFit(Fit):
    """The two means, with their stacked equations and each row's share of their Jacobian."""

    means: np.ndarray
    blocks: Sequence[Block]
    shares: np.ndarray
    weighed: Weighed
    notes: list[str]

    @property
    def params(self) -> np.ndarray:
        return EFFECT_AND_MEANS @ self.means

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        leverage = None
        if cov_type == "HC3" and sampling.groups is None:
            leverage = (self.shares / self.shares.sum(axis=0)).max(axis=1)
        elif cov_type == "HC3" and sampling.groups is not None:
            leverage = cluster_sums(self.shares, sampling.groups)[:, :, None] * np.eye(2)
        return EFFECT_AND_MEANS @ sampling.covariance(self.blocks, leverage=leverage) @ EFFECT_AND_MEANS.T

    @property
    def extras(self) -> Mapping[str, Extra]:
        return {"notes": self.notes}

    def describe(self, description: Description) -> Description:
        weights, propensity = self.weighed.weights, self.weighed.propensity
        statistics = {
            "Propensity": f"{propensity.min():.3g} to {propensity.max():.3g}",
            "Largest weight": f"{min(weights.values.max(), weights.cap):.3g}",
        }
        return description.adding(notes=self.notes, statistics=statistics)


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectEstimator(Regression):
    """The effect of a binary `treatment`. The formula has it, and the terms of both the user's formulas.

    Attributes
    ----------
    outcome_model : Design
        Fitted in each arm, if the estimator `is_augmented`.
    response_model : Design or None
        None if the outcome is complete, or is imputed.
    confounders : Design
        The terms of both formulas that do not read the treatment.
    settings : tuple of dict
        The values of the treatment's column in each arm, if the outcome model reads it.
    """

    treatment: Outcome
    treatment_model: Design
    outcome_model: Design
    confounders: Design
    settings: tuple[dict[str, float], dict[str, float]]
    response_model: Design | None = None
    is_augmented: bool = True
    on_treated: bool = False
    normalize: bool = True
    truncate: float | None = None

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        return replace(
            super().take(rows, sampling),
            treatment=self.treatment.take(rows),
            treatment_model=self.treatment_model.take(rows),
            outcome_model=self.outcome_model.take(rows),
            confounders=self.confounders.take(rows),
            response_model=self.response_model and self.response_model.take(rows),
        )

    def _outcome(self, values: Values) -> np.ndarray:
        return self.outcome.values(values=values) if self.response_model is None else self.outcome.observed

    def weigh(self, values: Values) -> Weighed:
        treated, seen = self.treatment.values(values=values) == 1, ~np.isnan(self._outcome(values))
        design, size = self.treatment_model, len(treated)
        control, fit = logistic_step(
            "Treatment model", design.matrix(values=values), ~treated, self.sampling.weights
        )
        propensity = np.zeros(size)
        propensity[control.rows] = 1 - control.probability
        notes = judge_separation(
            control, design.names, len(control.stranded), size, "that are all treated", _REMEDY
        )
        if not self.on_treated:
            alone = control.certain + int((propensity < 1e-8)[control.rows].sum())
            judge_separation(control, design.names, alone, size, "that are all untreated", _REMEDY)
        response, responding, given = None, np.ones(size), list(design.variables)
        if self.response_model is not None and not seen.all():
            design = self.response_model
            response = logistic_step(
                "Response model", design.matrix(values=values), seen, self.sampling.weights
            )[0]
            responding[response.rows] = response.probability
            fault, remedy = "that all lack the outcome", "or leave those rows out"
            notes += judge_separation(response, design.names, len(response.stranded), size, fault, remedy)
            notes += judge_positivity(responding, "having the outcome", design.variables, remedy)
        notes += judge_positivity(
            (1 - propensity)[treated | (not self.on_treated)], "going untreated", given, _REMEDY
        )
        if not self.on_treated:
            notes += judge_positivity(propensity[control.rows], "being treated", given, _REMEDY)
        weights = ArmWeights.of(treated, control, fit.Z, self.on_treated, seen, response)
        cap, capped = find_cap(weights.values, self.truncate)
        return Weighed(treated, propensity, replace(weights, cap=cap), control, response, notes + capped)

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> EffectFit:
        """The weights are the sampling design's, since any others are estimated here."""
        if not isinstance(rows, slice):
            return self.take(rows).fit(ALL_ROWS, values, weights)
        weighed, groups = self.weigh(values), self.sampling.groups
        y, treated, notes = self._outcome(values), weighed.treated, list(weighed.notes)
        arms = [np.flatnonzero((treated == arm) & ~np.isnan(y)) for arm in (0, 1)]
        for own, label in zip(arms, ("untreated", "treated"), strict=True):
            units = len(own) if groups is None else len(np.unique(groups[own]))
            if units < 2:
                raise IdentificationError(
                    f"{self.outcome.name!r} is observed in {len(own)} {label} rows"
                    f"{f' from {units} cluster' * (groups is not None)}, too few to estimate a variance."
                )
        predictions = None
        if self.is_augmented:
            predictions = [
                self._predict(self.outcome_model, values, y, arms[arm], arm, notes) for arm in (0, 1)
            ]
        solved = solve_means(
            y,
            treated,
            weighed.weights,
            treated | (not self.on_treated),
            predictions,
            normalize=self.normalize,
            sampling=self.sampling.weights,
        )
        return EffectFit(*solved, weighed, notes)

    def _predict(
        self, design: Design, values: Values, y: np.ndarray, rows: np.ndarray, arm: int, notes: list[str]
    ) -> ArmRegression:
        setting = {name: np.full(len(y), value) for name, value in self.settings[arm].items()}
        label = ("untreated", "treated")[arm]
        model = ArmRegression.of(
            design.matrix(values={**values, **setting}), y, rows, self.family, self.sampling.weights
        )
        if model.fit.df_resid < 1:
            raise IdentificationError(
                f"The outcome model has {len(design.names)} coefficients, but {self.outcome.name!r} is "
                f"observed in only {len(rows)} {label} rows. Use fewer terms, or method='ipw'."
            )
        if model.was_separated:
            notes.append(
                f"The outcome model of the {label} was separated, so it was fitted with a weak prior."
            )
        if model.fit.whitening.aliased and not setting:
            names = ", ".join(design.names[k] for k in model.fit.whitening.aliased)
            notes.append(
                f"The outcome model of the {label} leaves out {names}, which those rows cannot estimate."
            )
        return model
