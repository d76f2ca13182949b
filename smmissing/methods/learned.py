"""Doubly robust estimation whose response and working models are cross-fitted learners."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.fit import Leverage, SolvedEquations
from smmissing.analysis.identification import require_complete_rows, sound_advice
from smmissing.analysis.regression import Regression
from smmissing.errors import ConvergenceError, DataError, IdentificationError
from smmissing.methods.cc import fit_cc
from smmissing.methods.options import DoublyRobustOptions
from smmissing.methods.weighted import COV_TYPES, fit_dr
from smmissing.numerics.newton import find_root
from smmissing.numerics.sandwich import Block, invert
from smmissing.parallel import Seed
from smmissing.results.base import Results
from smmissing.results.records import Estimates
from smmissing.weighting.augmentation import augment
from smmissing.weighting.learners import CrossFitting, LearnerOptions, Split, combine_repeats, features
from smmissing.weighting.stages import Study, right_hand_side

ROLES = ("response", "working")


class LearnedOptions(DoublyRobustOptions, LearnerOptions):
    pass


def fit_dr_or_learned(
    analysis: Analysis, *, cov_type: str | None = None, rng: Seed = None, **options: object
) -> Results:
    """Fit by dr, with learners in place of the nuisance regressions if any are given."""
    own = {name: value for name, value in options.items() if name in LearnerOptions.__annotations__}
    rest = {name: value for name, value in options.items() if name not in own}
    if all(value is None for value in own.values()):
        return fit_dr(analysis, cov_type=cov_type, **rest)
    fitting, is_pooled = CrossFitting.read(analysis, ROLES, rng, **own), rest.pop("by_pattern", None) is False  # type: ignore[arg-type]
    if rest or len(fitting.learners) < len(ROLES):
        raise TypeError(
            f"With learners, give both {' and '.join(ROLES)}, and no option but folds, repeats, rng, "
            "cov_type and by_pattern=False. They learn from the fully observed columns, auxiliaries included."
        )
    if augment.dispatch(type(analysis)) is not augment.dispatch(Analysis):
        raise DataError(
            f"This model ({analysis.title}) has working models of its own, and takes no learners."
        )
    cov_type = analysis.read_cov_type(cov_type, COV_TYPES)
    return (
        _fit_learned(analysis, fitting, cov_type, is_pooled)
        if analysis.incomplete
        else fit_cc(analysis, cov_type=cov_type)
    )


def _fit_learned(analysis: Analysis, fitting: CrossFitting, cov_type: str, is_pooled: bool) -> Results:
    with sound_advice(analysis):
        require_complete_rows(analysis)
    study, complete, sampling = Study.of(analysis), analysis.complete, analysis.sampling
    partial = ~complete & ~analysis.source.all_missing(analysis.incomplete)
    if partial.any() and not is_pooled:
        raise IdentificationError(
            f"{analysis.source.name_rows(partial)} have some but not all of "
            f"{', '.join(analysis.incomplete)}. Learners use only the fully observed columns, which is right "
            "if missingness depends on those alone. Assume so with by_pattern=False, or use method='mi'."
        )
    design = study.default_design(study.always)
    X, params, covs = features(design.matrix()), [], []
    for split in fitting.splits(analysis, complete):
        probability, notes = split.probabilities("response", X, complete * 1, slice(1, 2))
        inverse = complete / probability[:, 1]
        fit = analysis.fit(analysis.complete_rows, {}, (inverse * sampling.row_weights)[complete])
        assert isinstance(fit, SolvedEquations)
        theta, cov = _augment(analysis, fit, inverse, split, X, cov_type)
        params.append(fit.transform @ theta)
        covs.append(fit.reported(cov))
    cov, error = combine_repeats(params, covs)
    unused = [name for name in analysis.auxiliary if name not in study.always]
    description = analysis.describe("dr").adding(
        helpers={f"{role.title()} model": fitting.text(role, right_hand_side(design)) for role in ROLES},
        notes=notes
        + [f"The learners leave out the incomplete auxiliaries {', '.join(unused)}."] * bool(unused),
        statistics={**fitting.statistics, "Largest weight": f"{inverse.max():.3g}", **error},
    )
    description = replace(
        description,
        cov_type=analysis.covariance_name(cov_type),
        seed=fitting.seed,
        assumption="Being complete depends only on the fully observed columns (missing at random), and both "
        "learners are close to the truth.",
    )
    df = sampling.df(complete.sum() - len(analysis.names) if cov_type == "HC3" else np.inf)
    result = Results(
        Estimates(analysis.names, np.mean(params, axis=0), cov, df), description, **analysis.result_parts
    )
    result.extras = [fit.extras]
    return result


def _augment(
    analysis: Analysis, fit: SolvedEquations, inverse: np.ndarray, split: Split, X: np.ndarray, cov_type: str
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the augmented equations from the weighted `fit`, and return the solution with its covariance.

    The expected scores are held at the weighted estimates. Their multiples have mean zero, so that has no
    first-order effect, and nor has the error of either learner.
    """
    sampling, complete, rows = analysis.sampling, analysis.complete, np.flatnonzero(analysis.complete)
    scores = np.zeros((analysis.nobs, len(fit.theta)))
    if (
        isinstance(analysis, Regression)
        and analysis.scores_are_linear
        and analysis.incomplete == analysis.outcome.variables
    ):
        mean = split.mean("working", X, analysis.outcome.observed, complete)
        cases = fit.cases(np.arange(analysis.nobs), {analysis.outcome.key: mean})
        expected = np.asarray(cases.at(fit.theta).scores)
    else:
        scores[rows] = fit.fitted.at(fit.theta).scores
        units = scores[rows].std(axis=0) + np.finfo(float).tiny
        expected = (
            np.column_stack([split.mean("working", X, column, complete) for column in (scores / units).T])
            * units
        )
    scores = expected * (sampling.row_weights * (1 - inverse))[:, None]

    def equations(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = fit.fitted.at(theta)
        return terms.total(fit.weights) + scores.sum(axis=0), terms.jacobian(fit.weights)

    with np.errstate(all="ignore"):
        solution = find_root(equations, fit.theta, scale=fit.spread)
    if not solution.converged:
        raise ConvergenceError(
            f"The augmented equations have no solution near the weighted one (largest weight "
            f"{inverse.max():.3g}). Use smoother learners, or method='mi'."
        )
    terms = fit.fitted.at(solution.x)
    jacobian = terms.jacobian(fit.weights)
    scores[rows] += terms.scores * fit.weights[:, None]
    leverage = Leverage(invert(jacobian) if cov_type == "HC3" else None, sampling)
    leverage.add(terms, rows, fit.weights[None])
    return solution.x, sampling.covariance(
        [Block("fit", scores, {"fit": jacobian})], leverage=leverage.values
    )
