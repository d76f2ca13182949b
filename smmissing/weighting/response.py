"""The response model of a weighted analysis: choosing it, fitting it and judging it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.identification import find_absent_level
from smmissing.data.arguments import read_shift
from smmissing.data.design import Design
from smmissing.errors import DataError, DataWarning, FormulaError, IdentificationError, warn
from smmissing.numerics.response import Step, Weights, count_unrepresented, logistic_step, tilt_step
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import column_names
from smmissing.results.weighted import BalanceStep, ResponseFit, Weighting
from smmissing.weighting.base import InverseWeights
from smmissing.weighting.patterns import find_dependence, fit_patterns
from smmissing.weighting.stages import (
    Stage,
    Study,
    default_stages,
    right_hand_side,
    single_stage,
    written_stages,
)


@dataclass(eq=False)
class Response(InverseWeights):
    """A fitted response model. Made by `fit_response`.

    Attributes
    ----------
    stages : list of Stage
    weights : Weights
        With one step for each stage that loses rows.
    delta : dict
        For each tilted variable, every row's multiple of it.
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
    def blocks(self) -> list[Block]:
        return self.weights.blocks

    def jacobian(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return self.weights.jacobian(len(self.weights.steps), scores)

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
            return "Each step of dropout depends only on values seen before it (missing at random)"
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
    if truncate is not None and not truncate > 0.5:
        raise ValueError(f"truncate is a quantile above 0.5, or a largest weight above 1; got {truncate}.")
    study = Study.of(analysis)
    if isinstance(response, Mapping):
        if by_pattern:
            raise FormulaError("With by_pattern=True, give response as one right-hand side, or leave it out.")
        stages = written_stages(study, response)
    elif by_pattern:
        stages = single_stage(study)
    else:
        stages = default_stages(study) if response is None else single_stage(study, response)
    model = Response(
        analysis, study, stages, Weights.accumulate(len(study.source), [], []), _read_delta(study, delta)
    )
    if by_pattern and stages:
        _fit_by_pattern(model, response, truncate)
    elif stages:
        evidence = _fit_in_stages(model, truncate, by_pattern is None and response is None)
        if evidence:
            model = Response(
                analysis, study, single_stage(study), model.weights, model.delta, notes=[evidence]
            )
            _fit_by_pattern(model, None, truncate)
    if response is None and stages:
        used = {*study.always, *(name for stage in model.stages for name in stage.variables)}
        if unused := [name for name in study.auxiliary if name not in used]:
            model.notes.append(
                f"The response model leaves out the incomplete auxiliaries {', '.join(unused)}."
            )
    if truncate is not None:
        _truncate(model, truncate)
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


def _fit_in_stages(model: Response, truncate: float | None, may_switch: bool) -> str | None:
    """Fit a logistic model for each stage. Return instead any evidence that patterns need their own."""
    study, remaining = model.study, []
    steps: list[Step] = []
    seen, reached = list(study.always), np.ones(len(study.source))
    losing = [stage for stage in model.stages if stage.leavers.any()]
    for stage in model.stages:
        if stage in losing:
            label = "Response model" + f" for {', '.join(stage.variables)}" * (len(losing) > 1)
            design = study.default_design(seen) if stage.rhs is None else _written(study, stage)
            step, fit = logistic_step(label, design.matrix(), stage.remaining, study.weights, stage.at_risk)
            if may_switch and not steps and not study.is_monotone:
                evidence = find_dependence(study, step, fit)
                if evidence:
                    return evidence
            reached[step.rows] *= step.probability
            _judge_separation(model, stage, step, design)
            _judge_positivity(model, np.where(stage.at_risk, reached, np.nan), design, truncate)
            tilted = [name for name in stage.variables if name in model.delta]
            if tilted:
                shift = np.sum(
                    [model.delta[name] * study.source.variable(name).values for name in tilted], axis=0
                )
                step = tilt_step(step, fit, shift)
            steps.append(step)
            remaining.append(stage.remaining)
            model.weights = Weights.accumulate(len(reached), steps, remaining)
            model.reads += [name for name in design.variables if not study.missing(name).any()]
            model.fits[label] = ResponseFit(
                ", ".join(stage.variables),
                f"logit, {right_hand_side(design)}" + "".join(f" + delta * {name}" for name in tilted),
                design.names,
                step,
                stage.at_risk,
                design,
            )
        seen += stage.variables
    return None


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


def _fit_by_pattern(model: Response, rhs: Any, truncate: float | None) -> None:
    study = model.study
    if model.delta:
        raise IdentificationError(
            " ".join([*model.notes, "delta cannot be combined with a response model by pattern."])
            + " Use method='mi', or by_pattern=False if being complete depends only on fully observed values."
        )
    patterns = fit_patterns(study, rhs)
    # Only the fully observed variables can show which incomplete rows have no complete row like them.
    design = patterns.always
    overall = logistic_step("overall", design.matrix(), study.complete, study.weights)[0]
    _judge_separation(model, model.stages[0], overall, design, record=False)
    bound = patterns.ceiling.copy()
    bound[overall.rows] = np.minimum(
        bound[overall.rows], np.where(study.complete[overall.rows], 1, overall.probability)
    )
    _judge_positivity(model, bound, design, truncate)
    model.weights = Weights.accumulate(len(bound), [patterns.step], [study.complete])
    model.by_pattern, model.reads = True, list(design.variables)
    model.notes += patterns.notes
    model.fits["Response model"] = ResponseFit(
        "", patterns.text, patterns.names, patterns.step, model.stages[0].at_risk, design
    )


def _judge_separation(model: Response, stage: Stage, step: Step, design: Design, record: bool = True) -> None:
    source, columns = model.study.source, column_names(step.separating, design.names)
    # A handful of rows can be separated by chance, and cannot move an estimate far.
    if len(step.stranded) > max(5, np.sqrt(len(source)) / 4, min(len(design.names) / 2, 20)):
        stranded = np.isin(np.arange(len(source)), step.stranded)
        level = find_absent_level(
            source, design.expressions.values(), stage.at_risk & stage.remaining, stranded
        )
        raise IdentificationError(
            "Positivity fails. "
            f"{level or f'The values of {columns} single out {source.name_rows(stranded)}'}, none with "
            f"{', '.join(stage.variables)} observed, so no weight can stand for them. Merge or drop the "
            "term, restrict the analysis to the other rows, or use method='mi' or 'ml', which extrapolate."
        )
    if step.certain and record:
        model.notes.append(
            f"{step.name}: {step.certain} rows, set apart by {columns}, all respond and get probability 1."
        )
    if len(step.stranded) and record:
        model.notes.append(f"{step.name}: {columns} separated it, so it was fitted with a weak prior.")


def _judge_positivity(
    model: Response, probability: np.ndarray, design: Design, truncate: float | None
) -> None:
    """Leaving out more than root n rows of one kind biases an estimate by more than its standard error."""
    count, limit = count_unrepresented(probability), max(5, np.sqrt(len(probability)))
    if count <= max(5, limit / 2):
        return
    edge = np.sort(probability)[count - 1]
    fact = (
        f"{model.study.source.name_rows(probability <= edge)} have a fitted probability of at most "
        f"{edge:.2g} of being complete, given {', '.join(design.variables)}, so no complete row stands for "
        "them."
    )
    if count > limit and truncate is None:
        raise IdentificationError(
            f"Positivity fails: {fact} Use method='mi' or 'ml', which extrapolate, or restrict the analysis "
            "to the rows that could be complete."
        )
    if count > limit:
        warn(f"{fact} Truncating the weights does not remove that bias.", DataWarning)
    model.notes.append(f"Weak overlap: {fact}")


def _truncate(model: Response, truncate: float) -> None:
    weights = model.weights.after[-1][model.study.complete]
    cap = float(np.quantile(weights, truncate)) if truncate <= 1 else truncate
    if count := int((weights > cap).sum()):
        model.weights = model.weights.truncated(cap)
        model.notes.append(
            f"{count} weights, up to {weights.max():.3g}, were truncated at {cap:.3g}, which adds bias."
        )
