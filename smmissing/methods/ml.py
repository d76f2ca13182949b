"""Maximum likelihood for a regression, from every observed value."""

from __future__ import annotations

import warnings

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Problem
from smmissing.errors import ConvergenceWarning
from smmissing.joint.formula_plan import Models
from smmissing.joint.likelihood.maximum import Peak, climb, guard_precision, robust_covariance
from smmissing.joint.likelihood.model import JointModel, build_model
from smmissing.joint.likelihood.readout import Readout, read_factor
from smmissing.joint.likelihood.search import Search, search
from smmissing.joint.likelihood.selection_models import ByCoefficient, Formulas
from smmissing.methods.common import alpha_statistic, covariance_name, result_arguments
from smmissing.methods.joint import (
    describe_joint,
    identification_notes,
    report_helpers,
    selection_readout,
    widened,
)
from smmissing.results.base import Results
from smmissing.results.formats import format_pvalue
from smmissing.results.joint import JointLikelihoodResults
from smmissing.results.likelihood import LikelihoodFit, RatioTest, fingerprint
from smmissing.results.records import Description, Estimates

_TOLERABLE_ERROR = 0.1


def fit_ml(
    problem: Problem,
    *,
    models: Models = None,
    selection: Formulas | None = None,
    fixed: ByCoefficient | None = None,
) -> JointLikelihoodResults:
    """Maximise the observed-data likelihood of a joint model that contains the formula."""
    require_identified(problem)
    model = build_model(problem, models, selection, fixed)
    return _results(model, search(model))


def _fit_from_start(model: JointModel) -> JointLikelihoodResults:
    return _results(model, Search(climb(model)))


def _results(model: JointModel, found: Search) -> JointLikelihoodResults:
    problem, peak = model.problem, found.peak
    cov, no_ratio_test = peak.cov, None
    if problem.weights is not None or problem.groups is not None:
        cov = robust_covariance(peak.likelihood, peak.theta, cov, guard_precision(peak), model.groups)
        no_ratio_test = "it has sampling weights" if problem.groups is None else "its rows are clustered"

    def estimates(readout: Readout, df: float = np.inf) -> Estimates:
        jacobian = readout.jacobian(peak.theta)
        own = jacobian @ cov @ jacobian.T
        return Estimates(readout.names, readout.values(peak.theta), (own + own.T) / 2, df)

    def report(readout: Readout, description: Description) -> Results:
        return Results(estimates(readout), description)

    test, lines = _test_at_random(model, found, cov if no_ratio_test else None)
    cautions = _cautions(model, found)
    for caution in cautions:
        warnings.warn(caution, ConvergenceWarning, stacklevel=4)
    robust = covariance_name("nonrobust", problem.weights is not None, problem.groups is not None)
    description = describe_joint(
        model,
        "ml",
        [*cautions, *identification_notes(model), *_guard_notes(model, peak)],
        lines,
        cov_type=robust if no_ratio_test else "observed information",
        statistics=_statistics(model, peak),
    )
    modelled = {factor.target: factor.observed for factor in model.chain.factors}
    return JointLikelihoodResults(
        estimates(widened(model, model.analysis, model.coefficients), _df(problem)),
        description,
        LikelihoodFit(peak.history, len(peak.theta), problem.nobs, fingerprint(modelled), no_ratio_test),
        joint=model.at(peak.theta),
        joint_cov=cov,
        helpers=report_helpers(model, "ml", report, report),
        fit=_fit_from_start,
        integration_error=peak.error,
        selection_test=test,
        **result_arguments(problem),
    )


def _df(problem: Problem) -> float:
    """Student's t allows for a variance that was estimated from few rows or clusters."""
    if problem.groups is not None:
        return int(problem.groups.max())
    outcomes = int(np.count_nonzero(~np.isnan(problem.outcome.observed)))
    return outcomes - len(problem.design.names) if problem.family.has_dispersion else np.inf


def _statistics(model: JointModel, peak: Peak) -> dict[str, float | str]:
    readout, family = read_factor(model.chain.factors[model.analysis]), model.problem.family
    values = readout.values(peak.theta[model.spans[model.analysis]])
    statistics = alpha_statistic(family)
    statistics.update(
        {readout.names[k].capitalize(): float(values[k]) for k in np.flatnonzero(readout.is_log)}
    )
    if peak.error:
        statistics["Integration error"] = f"{peak.error:.0e} SE"
    return statistics


def _test_at_random(
    model: JointModel, found: Search, robust: np.ndarray | None
) -> tuple[RatioTest | None, dict[str, str]]:
    """Test that every selection slope is zero: by likelihood ratio, or by Wald's test with a sandwich."""
    held = [
        value
        for s in model.selections
        for name, value in s.held(model.chain).items()
        if s.unseen[s.names.index(name)]
    ]
    if found.null_llf is None or any(held):
        return None, {}
    slopes = model.selection_slopes
    name, statistic = "likelihood ratio", 2 * (found.peak.llf - found.null_llf)
    if robust is not None:
        theta = found.peak.theta[slopes]
        name, statistic = "Wald", theta @ np.linalg.solve(robust[np.ix_(slopes, slopes)], theta)
    test = RatioTest.of(statistic, len(slopes))
    text = f"chi-square({test.df}) = {test.statistic:.2f}, p-value {format_pvalue(test.pvalue)}"
    return test, {f"Test of missing at random ({name})": text}


def _cautions(model: JointModel, found: Search) -> list[str]:
    cautions = []
    if found.rival is not None:
        readouts = selection_readout(model)[0], widened(model, model.analysis, model.coefficients)
        selection, analysis = (
            ", ".join(f"{n} = {v:.4g}" for n, v in zip(r.names, r.values(found.rival.theta), strict=True))
            for r in readouts
        )
        cautions.append(
            f"The likelihood has a second peak or a shoulder, only {found.peak.llf - found.rival.llf:.2f} "
            f"lower, at {analysis} (selection: {selection}). The intervals describe the highest peak alone, "
            "and are too narrow. Vary the selection coefficient with fixed=."
        )
    if found.peak.error > _TOLERABLE_ERROR:
        cautions.append(
            f"Numerical integration may have moved the estimates by {found.peak.error:.2f} standard "
            "errors. Compare with method='mi' or 'bayes', which need no integration."
        )
    return cautions


def _guard_notes(model: JointModel, peak: Peak) -> list[str]:
    notes = [
        "The counts are no more variable than Poisson ones, so a weak prior keeps alpha above zero."
        if guard.position == model.analysis
        else f"The model for {model.titles[guard.position]} has no finite maximum (separation, a rare "
        "level or a thin tail), so it keeps a weak prior."
        for guard in peak.guards
        if not model.chain.factors[guard.position].unseen
    ]
    rows = widened(model, model.analysis, model.coefficients).matrix
    pulled = rows @ peak.cov
    shares = np.sum(pulled @ guard_precision(peak) * pulled, axis=1) / np.sum(pulled * rows, axis=1)
    if names := [name for name, share in zip(model.coefficients.names, shares, strict=True) if share > 0.5]:
        notes.append(
            f"The data say little about {', '.join(names)}: a covariate is never observed in the rows "
            "concerned, so the estimate and its interval rest on a prior."
        )
    return notes
