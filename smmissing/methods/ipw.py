"""Inverse-probability weighting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smmissing.analysis.equations import GLMTarget, Leverage, Target
from smmissing.analysis.regression import Problem
from smmissing.errors import DataError, IdentificationError
from smmissing.methods.common import alpha_statistic, describe, require_complete_rows, result_arguments
from smmissing.numerics.sandwich import Block, Sandwich, invert, sandwich
from smmissing.results.records import Estimates
from smmissing.results.weighted import WeightedResults, Weighting, WeightingOptions
from smmissing.weighting.response import Response, fit_response
from smmissing.weighting.stages import Study

TARGET = "target"


def fit_ipw(
    problem: Problem,
    *,
    response: str | Mapping[str, str] | None = None,
    cov_type: str = "HC3",
    by_pattern: bool | None = None,
    truncate: float | None = None,
    delta: Mapping[str, Any] | None = None,
) -> WeightedResults:
    """Weight each complete row by one over its probability of being complete.

    Parameters
    ----------
    response : str or dict, optional
        The right-hand side of a logistic model for being complete, or ``{variable: right-hand side}`` for a
        sequence of them on monotone data.
    cov_type : {"HC3", "HC0"}
        The stacked sandwich, with or without a correction for leverage.
    by_pattern : bool, optional
        Model each pattern's probability on the variables seen in it. By default this is done when the data
        are not monotone and being complete clearly depends on a partly observed variable.
    truncate : float, optional
        Cap the weights at this quantile, such as 0.99, or at this value if it is above one.
    delta : dict, optional
        ``{variable: multiple}`` adds that multiple of the variable, seen or not, to the log-odds of being
        observed. A multiple is a number, ``{subgroup: number}``, or a value per row.
    """
    options = WeightingOptions(response, cov_type, by_pattern, truncate, delta)
    model, target = weigh_problem(problem, options)
    return glm_results(problem, target, weighted_estimate(model, target, cov_type), options)


def weigh_problem(problem: Problem, options: WeightingOptions) -> tuple[Response, GLMTarget]:
    """Fit a regression's response model, and then the regression with those weights."""
    require_cov_type(options.cov_type)
    design = problem.design
    require_complete_rows(problem.source, problem.variables, design.expressions.values(), len(design.names))
    model = fit_response(
        Study.of(problem),
        options.response,
        by_pattern=options.by_pattern,
        truncate=options.truncate,
        delta=options.delta,
    )
    return model, GLMTarget.solve(problem, total_weights(model))


def require_cov_type(cov_type: str) -> None:
    if cov_type not in ("HC0", "HC3"):
        raise DataError(f"For ipw and dr, cov_type must be 'HC3' or 'HC0'; got {cov_type!r}.")


def total_weights(model: Response) -> np.ndarray:
    """Sampling weight times inverse probability; zero for an incomplete row."""
    inverse = model.weights.after[-1]
    return inverse if model.study.weights is None else inverse * model.study.weights


@dataclass(frozen=True, eq=False)
class WeightedEstimate:
    """The solution of weighted or augmented equations, with what its summary should say."""

    method: str
    model: Response
    params: np.ndarray
    sandwich: Sandwich
    cov_type: str
    assumption: str
    helpers: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def estimates(self, names: Sequence[str]) -> Estimates:
        clusters = self.sandwich.n_clusters
        df = clusters - 1 if clusters else int(self.model.study.complete.sum()) - len(names)
        return Estimates(names, self.params, self.sandwich.cov, df if self.cov_type == "HC3" else np.inf)

    def weighting(self) -> Weighting:
        model, study = self.model, self.model.study
        return Weighting.of(
            study.source, model.weights, model.probability, model.fits, study.weights, study.groups
        )

    def fields(self, weighting: Weighting) -> dict[str, Any]:
        """The method's part of a `Description`."""
        return {
            "cov_type": self.cov_type if self.sandwich.n_clusters is None else f"cluster {self.cov_type}",
            "helpers": {**{label: fit.text for label, fit in self.model.fits.items()}, **self.helpers},
            "assumption": self.assumption if self.model.stages else "None: no value is missing.",
            "notes": (*self.model.notes, *self.notes),
            "statistics": weighting.statistics,
        }


def weighted_estimate(model: Response, target: Target, cov_type: str) -> WeightedEstimate:
    """The stacked sandwich of `target`, which was solved with `total_weights`."""
    study, terms = model.study, target.complete.at(target.theta)
    rows, weights = np.flatnonzero(study.complete), total_weights(model)[study.complete]
    scores = np.zeros((len(target.theta), len(study.source))).T
    scores[rows] = terms.scores if study.weights is None else terms.scores * study.weights[rows, None]
    jacobian = {TARGET: terms.jacobian(weights), **model.weights.jacobian(len(model.weights.steps), scores)}
    scores *= model.weights.after[-1][:, None]
    leverage = Leverage(invert(jacobian[TARGET]) if cov_type == "HC3" else None, study.groups, len(scores))
    leverage.add(terms, rows, weights[None])
    blocks = [*model.weights.blocks, Block(TARGET, scores, jacobian)]
    cov = stacked_sandwich(study, blocks, leverage.values).transformed(target.transform)
    assumption = f"{model.mechanism}, and the response model is right."
    return WeightedEstimate("ipw", model, target.transform @ target.theta, cov, cov_type, assumption)


def stacked_sandwich(study: Study, blocks: Sequence[Block], leverage: np.ndarray | None) -> Sandwich:
    """The last block's covariance: HC3 if there is `leverage`, else HC0 with its factor for clusters."""
    size, rows = blocks[-1].scores.shape[1], int(study.complete.sum())
    if rows <= size:
        raise IdentificationError(
            f"The model has {size} coefficients but only {rows} usable rows. Use fewer terms."
        )
    if study.groups is not None and np.ptp(study.groups[study.complete]) == 0:
        raise IdentificationError(
            f"A clustered covariance needs at least two clusters; the {rows} complete rows are all in one."
        )
    return sandwich(blocks, groups=study.groups, leverage=leverage, cluster_factor=leverage is None)


def glm_results(
    problem: Problem, target: GLMTarget, estimate: WeightedEstimate, options: WeightingOptions
) -> WeightedResults:
    weighting = estimate.weighting()
    fields = estimate.fields(weighting)
    fields["statistics"] = {**alpha_statistic(target.complete.family), **fields["statistics"]}
    description = describe(problem, estimate.method, **fields)
    estimates = estimate.estimates(problem.design.names)
    return WeightedResults(estimates, description, weighting, deepcopy(options), **result_arguments(problem))
