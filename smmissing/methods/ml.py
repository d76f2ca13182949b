"""Full-information maximum likelihood (FIML) for a regression (Ibrahim, Chen and Lipsitz 1999)."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Regression
from smmissing.errors import ConvergenceWarning, warn
from smmissing.joint.formula_plan import Models
from smmissing.joint.likelihood.maximum import Peak, climb, guard_precision, is_affordable, robust_covariance
from smmissing.joint.likelihood.model import JointModel, Misfit, build_model, choose_model, is_named
from smmissing.joint.likelihood.readout import Readout, read_factor
from smmissing.joint.likelihood.search import Search, search
from smmissing.joint.likelihood.selection_models import ByCoefficient, Formulas
from smmissing.methods.filled import FilledAnalysis
from smmissing.methods.joint import (
    JointFit,
    JointMaximumDetails,
    describe_joint,
    identification_notes,
    joint_parts,
    report_nuisance,
    selection_readout,
    widened,
)
from smmissing.results.base import Results
from smmissing.results.formats import format_pvalue
from smmissing.results.likelihood import (
    FilledLikelihoodResults,
    LikelihoodFit,
    LikelihoodResults,
    RatioTest,
    fingerprint,
)
from smmissing.results.records import Description, Estimates

_TOLERABLE_ERROR = 0.1

_FEW_CLUSTERS = 200


def fit_ml(
    analysis: Regression,
    *,
    models: Models = None,
    selection: Formulas | None = None,
    fixed: ByCoefficient | None = None,
    cov_type: str | None = None,
    progress: bool | None = None,
) -> LikelihoodResults:
    """Maximise the observed-data likelihood of a joint model that contains the formula."""
    # Unless clusters are many, the plain sandwich is too small.
    is_few = (analysis.sampling.n_clusters or np.inf) <= _FEW_CLUSTERS
    cov_type = analysis.read_cov_type(cov_type, ["HC0", "HC1", "nonrobust", *["HC3"] * is_few])
    require_identified(analysis)
    if selection or fixed:
        selected = build_model(analysis, models, selection, fixed)
        return _results(selected, search(selected), cov_type)
    model = choose_model(analysis, models)
    if isinstance(model, Misfit):
        reason = model.reason
    elif is_named(model.plan, models) or is_affordable(model):
        return _fit_from_start(cov_type, model)
    else:
        reason = "The rows lack too many values at once for numerical integration."
    filled = FilledAnalysis.draw(
        analysis,
        models,
        cov_type=cov_type if cov_type in analysis.cov_types else None,
        rng=0,
        progress=progress,
    )
    use = "The estimates average the completed data's maxima, and their errors follow Rubin's rules."
    result = FilledLikelihoodResults(
        filled.pooled.estimates,
        replace(filled.describe("ml", reason, use), seed=None),
        filled.error,
        partial(_fit_own_model, analysis, models, cov_type),
        **joint_parts(analysis, JointMaximumDetails),
    )
    result.completions, result.extras = filled.completions, filled.pooled.extras
    return result


def _fit_own_model(analysis: Regression, models: Models, cov_type: str) -> LikelihoodResults:
    return _fit_from_start(cov_type, build_model(analysis, models, None, None))


def _fit_from_start(cov_type: str, model: JointModel) -> LikelihoodResults:
    return _results(model, Search(climb(model)), cov_type)


def _results(model: JointModel, found: Search, cov_type: str) -> LikelihoodResults:
    analysis, peak = model.analysis, found.peak
    sampling, cov, no_ratio_test = analysis.sampling, peak.cov, None
    is_robust = cov_type != "nonrobust" or not sampling.is_simple
    if is_robust:
        cov = robust_covariance(
            peak.likelihood, peak.theta, cov, guard_precision(peak), model.sampling, cov_type == "HC3"
        )
        cov *= (
            analysis.nobs / (analysis.nobs - len(analysis.names))
            if cov_type == "HC1" and not sampling.has_own_variance
            else 1.0
        )
    if not sampling.is_simple:
        no_ratio_test = "it has sampling weights" if sampling.groups is None else "its rows are clustered"

    def estimates(readout: Readout, df: float = np.inf) -> Estimates:
        jacobian = readout.jacobian(peak.theta)
        own = jacobian @ cov @ jacobian.T
        return Estimates(readout.names, readout.values(peak.theta), (own + own.T) / 2, df)

    def report(readout: Readout, description: Description) -> Results:
        return Results(estimates(readout), description)

    test, lines = _test_at_random(model, found, cov if no_ratio_test else None)
    cautions = _cautions(model, found)
    for caution in cautions:
        warn(caution, ConvergenceWarning)
    notes = [*cautions, *identification_notes(model), *_guard_notes(model, peak)]
    description = replace(
        describe_joint(model, "ml", notes, lines).adding(statistics=_statistics(model, peak)),
        cov_type=sampling.covariance_name(cov_type) if is_robust else "observed information",
    )
    modelled = {factor.target: factor.observed for factor in model.sequential.factors}
    result = LikelihoodResults(
        estimates(widened(model, model.position, model.coefficients), _df(analysis)),
        description,
        LikelihoodFit(peak.history, len(peak.theta), analysis.nobs, fingerprint(modelled), no_ratio_test),
        **joint_parts(analysis, JointMaximumDetails),
    )
    nuisance, refit = report_nuisance(model, "ml", report, report), partial(_fit_from_start, cov_type)
    result.joint = JointFit(model.at(peak.theta), cov, nuisance, refit, peak.error, test)
    return result


def _df(analysis: Regression) -> float:
    """Student's t allows for a variance that was estimated from few rows or clusters."""
    outcomes = int(np.count_nonzero(~np.isnan(analysis.outcome.observed)))
    return analysis.sampling.df(
        outcomes - len(analysis.names)
        if analysis.family.has_dispersion and analysis.distribution is analysis.family
        else np.inf
    )


def _statistics(model: JointModel, peak: Peak) -> dict[str, float | str]:
    readout, family = read_factor(model.sequential.factors[model.position]), model.analysis.family
    values = readout.values(peak.theta[model.spans[model.position]])
    statistics = dict(family.statistics)
    if model.analysis.distribution is family:
        statistics |= {
            readout.names[k].capitalize(): float(values[k]) for k in np.flatnonzero(readout.is_log)
        }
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
        for name, value in s.held(model.sequential).items()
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
        readouts = selection_readout(model)[0], widened(model, model.position, model.coefficients)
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
        if guard.position == model.position
        else f"The model for {model.titles[guard.position]} has no finite maximum (separation, a rare "
        "level or a thin tail), so it keeps a weak prior."
        for guard in peak.guards
        if not model.sequential.factors[guard.position].unseen
    ]
    rows = widened(model, model.position, model.coefficients).matrix
    pulled = rows @ peak.cov
    shares = np.sum(pulled @ guard_precision(peak) * pulled, axis=1) / np.sum(pulled * rows, axis=1)
    if names := [name for name, share in zip(model.coefficients.names, shares, strict=True) if share > 0.5]:
        notes.append(
            f"The data say little about {', '.join(names)}: a covariate is never observed in the rows "
            "concerned, so the estimate and its interval rest on a prior."
        )
    return notes
