"""The posterior of a regression's coefficients, given every observed value."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from smmissing.analysis.identification import require_identified
from smmissing.analysis.regression import Regression
from smmissing.errors import DataError, silenced
from smmissing.joint.formula_plan import Models
from smmissing.joint.likelihood.maximum import likelihood_of, robust_covariance
from smmissing.joint.likelihood.model import JointModel, Misfit, build_model, choose_model
from smmissing.joint.likelihood.priors import Priors, read_priors, set_priors, spell
from smmissing.joint.likelihood.readout import Readout
from smmissing.joint.likelihood.search import search
from smmissing.joint.likelihood.selection_models import ByCoefficient, Formulas
from smmissing.joint.likelihood.undetermined import UndeterminedError
from smmissing.joint.sampling.parameters import inverse_root
from smmissing.joint.sampling.posterior import sample_posterior
from smmissing.joint.sampling.sampler import State
from smmissing.methods.filled import FilledAnalysis
from smmissing.methods.joint import (
    JointDetails,
    JointFit,
    describe_joint,
    identification_notes,
    joint_parts,
    report_nuisance,
    selection_readout,
    widened,
)
from smmissing.numerics.gibbs import require_draws
from smmissing.numerics.mixing import Mixing
from smmissing.numerics.separation import SeparationError
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.base import Results
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Description, Estimates


def fit_bayes(
    analysis: Regression,
    *,
    models: Models = None,
    priors: Mapping[str, Any] | None = None,
    selection: Formulas | None = None,
    fixed: ByCoefficient | None = None,
    selection_priors: ByCoefficient | None = None,
    draws: int = 1000,
    chains: int = 4,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> PosteriorResults:
    """Sample the posterior of a joint model that contains the formula."""
    require_draws(draws, chains)
    require_identified(analysis, allow_separation=True)
    seeds, seed = resolve_seed(rng)
    is_at_random = not (selection or fixed or selection_priors)
    plain = (
        choose_model(analysis, models) if is_at_random else build_model(analysis, models, selection, fixed)
    )
    if isinstance(plain, Misfit):
        stated = read_priors(priors, analysis.names)
        # Under separation the completed data have no maximum, and only a prior gives an answer.
        with suppress(SeparationError):
            filled = FilledAnalysis.draw(analysis, models, rng=seed, n_jobs=n_jobs, progress=progress)
            return _from_filled(analysis, filled, plain, stated, (chains, draws), seeds.spawn(1)[0])
        plain = build_model(analysis, models, None, None)
    chosen = set_priors(plain, priors, selection_priors)
    model, is_robust = chosen.model, not analysis.sampling.is_simple
    if is_robust:
        _require_unbounded(chosen)
    coefficients = widened(model, model.position, model.coefficients)
    watched = [coefficients, *([selection_readout(model)[0]] if model.selections else [])]
    starts = _starts(plain, chosen)
    sample = sample_posterior(
        model.sequential,
        [starts[k % len(starts)] for k in range(chains)],
        chosen.others,
        lambda theta: np.concatenate([readout.values(theta) for readout in watched], axis=-1),
        seeds,
        draws=draws,
        n_jobs=n_jobs,
        progress=progress,
    )
    theta, notes = sample.draws, identification_notes(model, chosen.informed)
    if is_robust:
        theta = _calibrated(model, theta, np.random.default_rng(seeds.spawn(1)[0]))
        notes.append(
            "The draws are rescaled to the sandwich covariance, which allows for weights and clusters."
        )
    count = len(coefficients.names)
    own, rest = (
        Mixing(sample.mixing.rhat[part], sample.mixing.ess_bulk[part], sample.mixing.ess_tail[part])
        for part in (slice(count), slice(count, None))
    )

    def report(readout: Readout, description: Description) -> Results:
        values = readout.values(theta).reshape(chains * draws, -1)
        cov = np.atleast_2d(np.cov(values, rowvar=False))
        return Results(Estimates(readout.names, values.mean(axis=0), cov), description)

    def report_selection(readout: Readout, description: Description) -> Results:
        with nullcontext() if own.mixed else silenced():  # One warning is enough.
            return PosteriorResults(readout.names, readout.values(theta), description, priors={}, mixing=rest)

    description = replace(
        describe_joint(model, "bayes", notes, {}).adding(statistics={"Thinning": sample.thinning}),
        seed=seed,
        cov_type=analysis.sampling.covariance_name("nonrobust") if is_robust else None,
    )
    result = PosteriorResults(
        coefficients.names,
        coefficients.values(theta),
        description,
        priors=chosen.texts,
        mixing=own,
        **joint_parts(analysis, JointDetails),
    )
    result.joint = JointFit(
        model.at(theta.mean(axis=(0, 1))),
        np.atleast_2d(np.cov(theta.reshape(chains * draws, -1), rowvar=False)),
        report_nuisance(model, "bayes", report, report_selection),
    )
    return result


def _from_filled(
    analysis: Regression,
    filled: FilledAnalysis,
    misfit: Misfit,
    priors: Mapping[str, Any],
    shape: tuple[int, int],
    seed: np.random.SeedSequence,
) -> PosteriorResults:
    names = list(analysis.names)
    by_position = {names.index(name): prior for name, prior in priors.items()}
    draws = filled.posterior(by_position, shape[0] * shape[1], np.random.default_rng(seed))
    use = "The posterior is the mixture of the completed data's large-sample ones, with robust covariances."
    result = PosteriorResults(
        names,
        draws.reshape(*shape, -1),
        filled.describe("bayes", misfit.reason, use),
        priors={name: spell(priors[name]) if name in priors else "flat" for name in names},
        **joint_parts(analysis, JointDetails),
    )
    result.completions, result.extras = filled.completions, filled.pooled.extras
    return result


def _starts(model: JointModel, priors: Priors) -> list[State]:
    """Return states to start from. Selection slopes with no stated prior must be determined by the data."""
    held = model
    for (position, column), centre in priors.informed.items():
        held = held.holding(position, {column: centre})
    if not any(selection.estimated(held.sequential).any() for selection in model.selections):
        return [model.state]
    try:
        found = search(held)
    except UndeterminedError as error:
        if error.is_rising:  # The default prior is proper, and the data do set one limit.
            return [model.state]
        raise
    return [
        replace(model.state, params=model.adopt(held, peak.theta))
        for peak in (found.peak, found.rival)
        if peak
    ]


def _require_unbounded(priors: Priors) -> None:
    if any(
        np.isfinite(own.distribution.support()).any() for group in priors.others.values() for own in group
    ):
        raise DataError(
            "With weights or groups the draws are rescaled, which could take them past the bounds of a "
            "prior. Use priors without bounds."
        )


def _calibrated(model: JointModel, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Stretch draws from a likelihood that takes rows as independent, by the ratio of the sandwich to it."""
    mean, weights = theta.mean(axis=(0, 1)), model.sequential.weights
    # The sampler's weights sum to the effective sample size.
    scale = 1.0 if weights is None else weights.sum() / (weights @ weights)
    scaled = replace(
        model, sequential=replace(model.sequential, weights=None if weights is None else weights * scale)
    )
    prior = block_diag(
        *(f.regression.prior.precision for f in model.sequential.factors if f.regression.prior)
    )
    with np.errstate(all="ignore"):
        likelihood, basis = likelihood_of(scaled, mean), model.basis
        root = basis @ inverse_root(basis.T @ (likelihood.information(mean) + prior) @ basis)
    robust = robust_covariance(likelihood, mean, root @ root.T, prior, model.sampling)
    stretched = theta - mean
    for span in model.spans:
        own = np.transpose(np.linalg.qr(root[span].T, mode="r"))
        inverse = np.linalg.inv(own)
        values, vectors = np.linalg.eigh(inverse @ robust[span, span] @ inverse.T)
        stretch = own @ (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T @ inverse
        stretched[..., span] = stretched[..., span] @ stretch.T
    if np.isfinite(df := model.sampling.df(np.inf)):
        # A covariance from few clusters is itself uncertain, which gives Student's t.
        stretched *= np.sqrt(df / rng.chisquare(df, (*theta.shape[:2], 1)))
    return mean + stretched
