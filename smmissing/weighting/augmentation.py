"""Augmented inverse-probability weighting (Robins, Rotnitzky and Zhao 1994), on any analysis's scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.fit import Cases, Leverage, SolvedEquations
from smmissing.errors import ConvergenceError
from smmissing.joint.integration.expectation import Expectation, WeightedNodes
from smmissing.numerics.lazy import scaled_rows
from smmissing.numerics.newton import find_root
from smmissing.numerics.quadrature import Rule
from smmissing.numerics.sandwich import Block, invert
from smmissing.numerics.scaling import row_blocks
from smmissing.parallel import with_progress
from smmissing.results.weighted import WeightingOptions
from smmissing.weighting.base import (
    TARGET,
    InverseWeights,
    WeightedEstimate,
    stacked_covariance,
    weighted_estimate,
)
from smmissing.weighting.flexible import FlexibleDesign
from smmissing.weighting.response import Response
from smmissing.weighting.working_sequence import WorkingModel, fit_working

_VALUES_PER_CHUNK, _MOST_PER_CHUNK = 2**19, 2**23
_VALUES_TO_KEEP = 2**25
_TRIAL_ROWS = 100
_SHARES = (1.0, 0.5, 0.25, 0.05)
_MOST_INFLATION = 2.0  # of a variance, over that under ipw


@singledispatch
def augment(
    analysis: Analysis,
    weights: InverseWeights,
    fit: SolvedEquations,
    options: WeightingOptions,
    cov_type: str,
) -> WeightedEstimate:
    """Fit the working models, and solve the augmented equations from the weighted `fit`."""
    assert isinstance(weights, Response)
    working = fit_working(weights, options.working)
    # Any share of the augmentation is consistent if the response model is right. So default working models
    # that spoil the estimate are given less weight (compare Cao, Tsiatis and Davidian 2009).
    shares, count = _SHARES if options.working is None else _SHARES[:1], len(analysis.names)
    most = _MOST_INFLATION * np.diag(weighted_estimate(weights, fit, cov_type).cov)[:count]
    for share in shares:
        estimate = _augmented_estimate(weights, working, fit, cov_type, share)
        if estimate and (share == shares[-1] or (np.diag(estimate.cov)[:count] <= most).all()):
            return estimate
    raise ConvergenceError(
        f"The augmented equations have no solution near the weighted one (largest weight "
        f"{weights.inverse.max():.3g}, {len(fit.weights)} complete rows). Simplify the working or response "
        "models, or use method='ipw' or 'mi'."
    )


def _augmented_estimate(
    model: Response,
    working: Sequence[Sequence[WorkingModel]],
    target: SolvedEquations,
    cov_type: str,
    share: float,
) -> WeightedEstimate | None:
    """Solve the equations with a `share` of the augmentation, if they can be, and stack all their scores."""
    if not model.stages:
        return weighted_estimate(model, target, cov_type)
    study = model.study
    weights = model.total
    spread = target.spread
    unit = np.sqrt(np.diag(spread) / (weights @ weights))
    terms = list(_augmentations(model, working, target, unit, share))

    def equations(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        observed = target.fitted.at(theta)
        total, jacobian = observed.total(weights), observed.jacobian(weights)
        for term in terms:
            for cells, cases, probabilities in term.chunks(with_branches=False):
                expected, multiples = cases.at(theta), (probabilities * term.multiples[cells.rows]).ravel()
                jacobian, total = jacobian + expected.jacobian(multiples), total + expected.total(multiples)
        return total, jacobian

    # The last Newton step leaves an error of about tol / sqrt(n) standard errors.
    size, is_default = len(study.source), all(term.is_default for term in terms)
    tol = min(2e-9 * size**2, 0.02 * np.sqrt(size)) if is_default else min(2e-11 * size**2, 0.1)
    with np.errstate(all="ignore"):
        solution = find_root(equations, target.theta, scale=spread, tol=tol, max_iter=40)
    if not solution.converged:
        return None
    inverse = invert(solution.information) if cov_type == "HC3" else None
    block, leverage = _target_block(model, terms, target, solution.x, inverse, share)
    fitted = [each for stage in working for each in stage]
    cov = stacked_covariance(model, target, [*(each.block for each in fitted), block], leverage)
    helpers = {m.block.name: f"{m.distribution}, {m.inputs.text}" for m in fitted}
    notes = [
        f"{m.block.name}: it was separated, and so fitted with a weak prior." for m in fitted if m.repaired
    ]
    if share < 1:
        notes.append(
            f"The working models made the estimate unstable, so they were given a weight of {share:g}."
        )
    either = share == 1 and not model.by_pattern and not (model.delta and len(fitted) > 1)
    needed = "either the response model or the working models are" if either else "the response model is"
    return WeightedEstimate(target.transform @ solution.x, cov, needed, helpers, notes)


Chunk = tuple[WeightedNodes, Cases, np.ndarray]


@dataclass(eq=False)
class _Augmentation:
    """One step's term: each row's multiple of the expected score, given what was known before that step."""

    step: int
    models: Sequence[WorkingModel]
    expectation: Expectation
    multiples: np.ndarray
    target: SolvedEquations
    fewest_cases: int
    rule: Rule | None = None
    _kept: dict[int, Chunk] = field(default_factory=dict)

    @property
    def is_default(self) -> bool:
        return all(isinstance(model.inputs.design, FlexibleDesign) for model in self.models)

    def chunk(self, rows: np.ndarray, rule: Rule) -> Chunk:
        cells = self.expectation.nodes(rows, rule)
        cases = self.target.cases(cells.positions, cells.values)
        return cells, cases, cells.probabilities(cases.valid)

    def choose_rule(self, unit: np.ndarray) -> None:
        rows = np.flatnonzero(self.multiples)
        # Evenly spaced in their multiples, trial rows include the extremes and ignore the order of the data.
        picks = np.linspace(0, len(rows) - 1, min(len(rows), _TRIAL_ROWS)).astype(int)
        trial = rows[np.argsort(self.multiples[rows])[picks]]

        def integrate(rule: Rule) -> np.ndarray:
            _, cases, probabilities = self.chunk(trial, rule)
            scores = cases.at(self.target.theta).scores.T.reshape(len(unit), *probabilities.shape)
            return np.einsum("enr,nr->re", scores, probabilities) / np.where(unit > 0, unit, np.inf)

        self.rule = self.expectation.choose_rule(len(rows), integrate, self.is_default)

    def chunks(self, with_branches: bool) -> Iterator[Chunk]:
        """Build the cells a few rows at a time. As much as fits is kept between passes."""
        rule, rows = self.rule, np.flatnonzero(self.multiples)
        assert rule is not None
        columns = sum(len(model.inputs.design.names) for model in self.models) if rule.kind == "sobol" else 0
        light, whole = (
            self.expectation.size(rule) * (len(self.target.theta) + 4 + extra) for extra in (0, columns)
        )
        worthwhile = min(self.fewest_cases // self.expectation.size(rule), _MOST_PER_CHUNK // light)
        size = max(_VALUES_PER_CHUNK // light, worthwhile, 16)
        starts = range(0, len(rows), size)
        for first in with_progress(starts, len(starts), "sandwich" if with_branches else "solving"):
            chunk = self._kept.get(first)
            if chunk is None or (with_branches and not chunk[0].branches):
                chunk = self.chunk(rows[first : first + size], rule)
                if len(rows) * whole <= _VALUES_TO_KEEP:
                    self._kept[first] = chunk
                elif (len(rows) if self.is_default else first) * light <= _VALUES_TO_KEEP:
                    # On more rows than that, default models need only one Newton pass.
                    self._kept[first] = replace(chunk[0], branches=[]), *chunk[1:]
            yield chunk


def _augmentations(
    model: Response,
    working: Sequence[Sequence[WorkingModel]],
    target: SolvedEquations,
    unit: np.ndarray,
    share: float,
) -> Iterator[_Augmentation]:
    after, sampling = model.weights.after, 1.0 if model.study.weights is None else model.study.weights
    losing = [index for index, stage in enumerate(model.stages) if stage.leavers.any()]
    for step, index in enumerate(losing):
        models = [each for stage in working[index:] for each in stage]
        deltas = {name: shift for name, shift in model.delta.items() if name in model.stages[index].variables}
        term = _Augmentation(
            step,
            models,
            Expectation(models, deltas),
            share * sampling * (after[step] - after[step + 1]),
            target,
            model.analysis.fewest_cases,
        )
        term.choose_rule(unit)
        yield term


def _target_block(
    model: Response,
    terms: Sequence[_Augmentation],
    target: SolvedEquations,
    theta: np.ndarray,
    inverse: np.ndarray | None,
    share: float,
) -> tuple[Block, np.ndarray | None]:
    """Each row's augmented score with its Jacobian, and the leverages if given the Jacobian's `inverse`."""
    study, steps = model.study, model.weights
    size, rows = len(study.source), np.flatnonzero(study.complete)
    sampling = np.ones(size) if study.weights is None else study.weights
    jacobian: dict[str, np.ndarray] = {}
    leverage = Leverage(inverse, model.analysis.sampling)

    def add(derivatives: Mapping[str, np.ndarray], sign: float = 1.0) -> None:
        for name, derivative in derivatives.items():
            jacobian[name] = jacobian.get(name, 0.0) + sign * derivative

    observed, weights = target.fitted.at(theta), model.total
    scores = np.zeros((len(theta), size))
    own, left_out = scaled_rows(observed.scores, sampling[rows]), model.left_out
    add({TARGET: observed.jacobian(weights), **model.jacobian(own)})
    leverage.add(observed, rows, weights[None])
    for part in row_blocks(own):
        scores[:, rows[part]] = own[part].T * left_out[rows[part]]
    for term in terms:
        left_out = steps.left_out(term.step) - steps.left_out(term.step + 1)
        for cells, cases, probabilities in term.chunks(with_branches=True):
            expected, multiples = cases.at(theta), probabilities * term.multiples[cells.rows]
            add({TARGET: expected.jacobian(multiples.ravel())})
            leverage.add(expected, cells.rows, multiples)
            values = expected.scores.T.reshape(len(theta), *multiples.shape)
            means = np.einsum("enr,nr->er", values, probabilities)
            # The slope of an expectation is the covariance of its integrand with the model's score.
            values = values - means[:, None]
            values *= multiples
            slopes = zip(reversed(term.models), cells.slopes(values), strict=True)
            add({each.block.name: slope[:, each.free] for each, slope in slopes})
            means *= share * sampling[cells.rows]
            add(steps.jacobian(term.step, means.T, cells.rows))
            add(steps.jacobian(term.step + 1, means.T, cells.rows), -1.0)
            scores[:, cells.rows] += means * left_out[cells.rows]
    return Block(TARGET, scores.T, jacobian), leverage.values
