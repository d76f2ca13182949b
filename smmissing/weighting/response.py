"""The response model of a weighted analysis: choosing it, fitting it and judging it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.identification import find_absent_level
from smmissing.data.arguments import read_shift
from smmissing.data.design import Design
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.numerics.response import Step, Weights, calibration_step, logistic_step, tilt_step
from smmissing.numerics.sandwich import Block
from smmissing.results.weighted import BalanceStep, ResponseFit, Weighting
from smmissing.weighting.base import InverseWeights
from smmissing.weighting.flexible import FlexibleDesign
from smmissing.weighting.overlap import find_cap, judge_positivity, judge_separation
from smmissing.weighting.patterns import find_order, fit_patterns
from smmissing.weighting.stages import (
    Stage,
    Study,
    default_stages,
    missing_together,
    right_hand_side,
    single_stage,
    written_stages,
)

_EVENT = "being complete"
_REMEDY = "restrict the analysis to the other rows, or use method='mi' or 'ml', which extrapolate"


@dataclass(eq=False)
class Response(InverseWeights):
    """A fitted response model. Made by `fit_response`.

    Attributes
    ----------
    stages : list of Stage
    weights : Weights
        With one step for each stage that loses rows.
    delta : dict
        For each variable whose own value bears on its missingness, every row's multiple of it.
    reads : list of str
        The fully observed columns that the model uses.
    fits : dict of ResponseFit
        Each model's coefficients and balance, by label.
    by_pattern : bool
    """

    analysis: Analysis
    study: Study
    stages: list[Stage]
    weights: Weights
    delta: dict[str, np.ndarray]
    reads: list[str] = field(default_factory=list)
    fits: dict[str, ResponseFit] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    by_pattern: bool = False

    @property
    def inverse(self) -> np.ndarray:
        return self.weights.after[-1]

    @property
    def left_out(self) -> np.ndarray:
        return self.weights.left_out(len(self.weights.steps))

    @property
    def blocks(self) -> list[Block]:
        return self.weights.blocks

    def jacobian(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return self.weights.jacobian(len(self.weights.steps), scores, np.flatnonzero(self.study.complete))

    @property
    def texts(self) -> dict[str, str]:
        return {label: fit.text for label, fit in self.fits.items()}

    def diagnostics(self) -> Weighting:
        sampling, results, steps = self.analysis.sampling, {}, {}
        for k, fit in enumerate(self.fits.values()):
            rows = np.flatnonzero(fit.at_risk)
            before, after = ((sampling.row_weights * self.weights.after[j])[rows] for j in (k, k + 1))
            results[fit.variables] = fit.results(sampling)
            steps[fit.variables] = BalanceStep(fit.design, rows, before, after)
        to_series = self.study.source.to_series
        return Weighting(to_series, self.inverse, self.probability, sampling.row_weights, results, steps)

    @property
    def probability(self) -> np.ndarray:
        """Each row's probability of being complete; NaN where that depends on an unseen value."""
        product = np.ones(len(self.study.source))
        for step in self.weights.steps:
            product[step.rows] *= step.probability
        losing = [stage for stage in self.stages if stage.leavers.any()]
        known = self.study.complete if self.by_pattern else losing[-2].remaining if len(losing) > 1 else True
        return np.where(known, product, np.nan)

    @property
    def mechanism(self) -> str:
        """What the model assumes about the missingness."""
        if self.delta:
            return f"Missingness depends on the unseen {' and '.join(self.delta)} exactly as delta states"
        if self.by_pattern:
            return "Each pattern's chance depends only on the values seen in it (missing at random)"
        if len(self.weights.steps) > 1:
            return "Each stage of missingness depends only on values seen before it (missing at random)"
        return "Whether a row is complete depends only on fully observed variables"


def fit_response(
    analysis: Analysis,
    response: str | Mapping[str, str] | None = None,
    *,
    by_pattern: bool | None = None,
    truncate: float | None = None,
    delta: Mapping[str, Any] | None = None,
) -> Response:
    """Fit the probability that a row is complete. The options are those of ``fit(method="ipw")``."""
    if not (response is None or isinstance(response, (str, Mapping))):
        raise TypeError("response must be a right-hand side such as 'y + z', or a dict of them by variable.")
    study = Study.of(analysis)
    notes: list[str] = []
    if isinstance(response, Mapping):
        if by_pattern:
            raise FormulaError("With by_pattern=True, give response as one right-hand side, or leave it out.")
        stages = written_stages(study, response)
    elif by_pattern or response is not None:
        stages = single_stage(study, response)
    elif study.is_monotone:
        stages = default_stages(study, missing_together(study, study.incomplete))
    else:
        batches, notes = find_order(study) if by_pattern is None else ([study.incomplete], [])
        by_pattern = batches is None
        stages = single_stage(study) if batches is None else default_stages(study, batches)
    weights = Weights.accumulate(len(study.source), [], [])
    model = Response(analysis, study, stages, weights, _read_delta(study, delta), notes=notes)
    if by_pattern and stages:
        _fit_by_pattern(model, stages[0].rhs, truncate is not None)
    else:
        _fit_in_stages(model, truncate is not None)
    if response is None and stages:
        used = {*study.always, *(name for stage in stages for name in stage.variables)}
        if unused := [name for name in study.auxiliary if name not in used]:
            notes.append(f"The response model leaves out the incomplete auxiliaries {', '.join(unused)}.")
    cap, capped = find_cap(model.inverse, truncate)
    if capped:
        model.weights = model.weights.truncated(cap)
    notes += capped
    return model


def _read_delta(study: Study, delta: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    if delta is not None and not isinstance(delta, Mapping):
        raise TypeError("delta must be a dict such as {'y': 0.5}.")
    shifts = {}
    for label, shift in (delta or {}).items():
        variable = study.source.variable(label)
        values = read_shift(study.source, shift)
        # Rows that are wholly empty are left out unless a shift gives them a say.
        was_emptied = not values.any() and study.source.column(label).isna().any()
        if variable.name not in study.incomplete and not was_emptied:
            raise DataError(
                f"delta names {label!r}, which is not an incomplete variable of the analysis. "
                f"Those are: {', '.join(study.incomplete) or 'none'}."
            )
        if variable.levels is not None and len(variable.levels) > 2:
            raise DataError(
                f"delta needs a number or two levels, but {label!r} has {len(variable.levels)} levels."
            )
        if values.any():
            shifts[variable.name] = values
    return shifts


def _fit_in_stages(model: Response, is_truncated: bool) -> None:
    """Fit a logistic model for each stage."""
    study, remaining = model.study, []
    steps: list[Step] = []
    seen, reached = list(study.always), np.ones(len(study.source))
    losing = [stage for stage in model.stages if stage.leavers.any()]
    for stage in model.stages:
        if stage in losing:
            label = "Response model" + f" for {', '.join(stage.variables)}" * (len(losing) > 1)
            design = study.default_design(seen) if stage.rhs is None else _written(study, stage)
            step, fit = logistic_step(label, design.compact(), stage.remaining, study.weights, stage.at_risk)
            model.notes += _judge_separation(study, stage, step, design)
            names, text = design.names, right_hand_side(design)
            if stage.rhs is None:
                # Rows that are certain to stay keep their probability of one.
                rows, certain = np.arange(len(reached))[step.rows], step.certain
                flexible = FlexibleDesign.learn(study, seen, rows, 1.0 * stage.remaining[None, rows])
                is_open = np.bincount(rows, minlength=len(reached)) > 0
                step, fit = logistic_step(
                    label, flexible.compact(), stage.remaining, study.weights, is_open, flexible.ridge
                )
                step = replace(step, transform=flexible.transform @ step.transform, certain=certain)
                names, text = flexible.names, flexible.text
            reached[step.rows] *= step.probability
            at_risk = np.where(stage.at_risk, reached, np.nan)
            model.notes += judge_positivity(at_risk, _EVENT, design.variables, _REMEDY, is_truncated)
            shifted = [name for name in stage.variables if name in model.delta]
            shifts = [model.delta[name] * study.source.variable(name).values for name in shifted]
            if stage.rhs is None:
                step = calibration_step(step, fit, np.sum(shifts, axis=0) if shifts else None)
            elif shifts:
                step = tilt_step(step, fit, np.sum(shifts, axis=0))
            steps.append(step)
            remaining.append(stage.remaining)
            model.reads += [name for name in design.variables if not study.missing(name).any()]
            text = f"logit, {text}" + "".join(f" + delta * {name}" for name in shifted)
            model.fits[label] = ResponseFit(
                ", ".join(stage.variables), text, names, step, stage.at_risk, design
            )
        seen += stage.variables
    model.weights = Weights.accumulate(len(reached), steps, remaining)


def _written(study: Study, stage: Stage) -> Design:
    design = study.design(stage.rhs or "1")
    for name in design.variables:
        if (gaps := study.missing(name) & stage.at_risk).any():
            raise FormulaError(
                f"The response model reads {name!r}, which is missing in {study.source.name_rows(gaps)} that "
                "it must cover. Remove it, give a dict of sequential models for monotone data, or use "
                "by_pattern=True. To let missingness depend on an unseen value, use delta=."
            )
    return design


def _fit_by_pattern(model: Response, rhs: str | None, is_truncated: bool) -> None:
    study = model.study
    if model.delta:
        raise IdentificationError(
            " ".join([*model.notes, "delta cannot be combined with a response model by pattern."])
            + " Use method='mi', or by_pattern=False if being complete depends only on fully observed values."
        )
    patterns = fit_patterns(study, rhs)
    # Only the fully observed variables can show which incomplete rows have no complete row like them.
    design = patterns.always
    overall = logistic_step("overall", design.compact(), study.complete, study.weights)[0]
    _judge_separation(study, model.stages[0], overall, design)
    bound = patterns.ceiling.copy()
    bound[overall.rows] = np.minimum(
        bound[overall.rows], np.where(study.complete[overall.rows], 1, overall.probability)
    )
    model.notes += judge_positivity(bound, _EVENT, design.variables, _REMEDY, is_truncated)
    model.weights = Weights.accumulate(len(bound), [patterns.step], [study.complete])
    model.by_pattern, model.reads = True, list(design.variables)
    model.notes += patterns.notes
    model.fits["Response model"] = ResponseFit(
        "", patterns.text, patterns.names, patterns.step, model.stages[0].at_risk, design
    )


def _judge_separation(study: Study, stage: Stage, step: Step, design: Design) -> list[str]:
    source, who = study.source, None
    if len(step.stranded):
        stranded = np.isin(np.arange(len(source)), step.stranded)
        staying = stage.at_risk & stage.remaining
        who = find_absent_level(source, design.expressions.values(), staying, stranded)
    fault = f"that all lack {' or '.join(stage.variables)}"
    return judge_separation(step, design.names, len(step.stranded), len(source), fault, _REMEDY, who)
