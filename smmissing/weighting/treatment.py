"""One estimate of a treatment effect, on data whose treatment and confounders are complete or completed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smmissing.data.design import Design
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.errors import IdentificationError
from smmissing.numerics.families import Family
from smmissing.numerics.response import Step, logistic_step
from smmissing.numerics.treatment import ArmRegression, ArmWeights, solve_means
from smmissing.weighting.overlap import find_cap, judge_positivity, judge_separation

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
class EffectFit:
    """Estimates the effect from completed values. It holds no frame, so it is cheap to send to a worker.

    Attributes
    ----------
    outcome_model : Design or None
        None for weighting alone.
    response_model : Design or None
        None if the outcome is complete, or is imputed.
    settings : tuple of dict
        The values of the treatment's column in each arm, if the outcome model reads it.
    outcome_target : str or None
        The imputed variable that is the outcome itself.
    known : mapping
        Values of incomplete columns that are known without being imputed.
    """

    outcome: Outcome
    treatment: Outcome
    family: Family
    treatment_model: Design
    outcome_model: Design | None
    response_model: Design | None
    settings: tuple[dict[str, float], dict[str, float]]
    sampling: np.ndarray | None
    groups: np.ndarray | None
    on_treated: bool
    normalize: bool
    cov_type: str
    truncate: float | None
    outcome_target: str | None
    known: Values

    def __call__(self, values: Values, previous: Any = None) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Return the estimates, their covariance, and notes of any repair."""
        return self.estimate(values, self.weigh(values))

    def _outcome(self, values: Values) -> np.ndarray:
        if self.response_model is None and self.outcome_target and self.outcome_target in values:
            return values[self.outcome_target]
        return (
            self.outcome.observed if self.response_model is not None else self.outcome.values(values=values)
        )

    def weigh(self, values: Values) -> Weighed:
        values = {**self.known, **values}
        treated, seen = self.treatment.values(values=values) == 1, ~np.isnan(self._outcome(values))
        design, size = self.treatment_model, len(treated)
        control, fit = logistic_step("Treatment model", design.matrix(values=values), ~treated, self.sampling)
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
            response = logistic_step("Response model", design.matrix(values=values), seen, self.sampling)[0]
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

    def estimate(self, values: Values, weighed: Weighed) -> tuple[np.ndarray, np.ndarray, list[str]]:
        values = {**self.known, **values}
        y, treated, notes = self._outcome(values), weighed.treated, list(weighed.notes)
        arms = [np.flatnonzero((treated == arm) & ~np.isnan(y)) for arm in (0, 1)]
        for rows, label in zip(arms, ("untreated", "treated"), strict=True):
            units = len(rows) if self.groups is None else len(np.unique(self.groups[rows]))
            if units < 2:
                raise IdentificationError(
                    f"{self.outcome.name!r} is observed in {len(rows)} {label} rows"
                    f"{f' from {units} cluster' * (self.groups is not None)}, too few to estimate a variance."
                )
        predictions = None
        if self.outcome_model is not None:
            predictions = [
                self._predict(self.outcome_model, values, y, arms[arm], arm, notes) for arm in (0, 1)
            ]
        params, cov = solve_means(
            y,
            treated,
            weighed.weights,
            treated | (not self.on_treated),
            predictions,
            normalize=self.normalize,
            sampling=self.sampling,
            groups=self.groups,
            corrected=self.cov_type == "HC3",
        )
        return params, cov, notes

    def _predict(
        self, design: Design, values: Values, y: np.ndarray, rows: np.ndarray, arm: int, notes: list[str]
    ) -> ArmRegression:
        setting = {name: np.full(len(y), value) for name, value in self.settings[arm].items()}
        label = ("untreated", "treated")[arm]
        model = ArmRegression.of(
            design.matrix(values={**values, **setting}), y, rows, self.family, self.sampling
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
