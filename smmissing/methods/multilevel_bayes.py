"""Bayes for a mixed model: the mixture of the completed data sets' posteriors (Zhou and Reiter 2010)."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from smmissing.analysis.mixed import Multilevel
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.joint.formula_plan import Models
from smmissing.methods.mi import fit_mi
from smmissing.methods.options import ChainOptions
from smmissing.numerics.gibbs import require_draws
from smmissing.numerics.mixed.posterior import PRIOR_SCALE, Draws, sample_generalized, sample_linear
from smmissing.parallel import Seed, map_seeded, resolve_seed
from smmissing.results.posterior import PosteriorResults

#: The draws from each completed data set.
_DRAWS_OF_SET = 10


class MultilevelBayesOptions(ChainOptions, total=False):
    models: Models


def _draw(
    analysis: Multilevel, count: int, task: tuple[Values, np.ndarray], rng: np.random.Generator
) -> Draws:
    rows, values = analysis.in_subset(ALL_ROWS, task[0])
    (X, y, offset), random = analysis.arrays(rows, values), analysis.levels(rows, values)
    known = 0.0 if offset is None else offset
    with np.errstate(all="ignore"):
        if analysis.family.linear:
            draws = sample_linear(X, y - known, random, count, rng)
        else:
            draws = sample_generalized(X, y, known, analysis.family, random, task[1], count, rng)
    return draws._replace(effects=analysis.by_identifier(rows, draws.effects))


def fit_multilevel_bayes(
    analysis: Multilevel,
    *,
    models: Models = None,
    draws: int = 1000,
    chains: int = 4,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> PosteriorResults:
    """Impute as mi does, and sample the formula's own posterior in each completed data set."""
    require_draws(draws, chains)
    seed = resolve_seed(rng)[1]
    sets = -(-draws // _DRAWS_OF_SET) if analysis.incomplete else 1
    pooled = fit_mi(
        analysis, m=max(sets * chains, 2), models=models, rng=seed, n_jobs=n_jobs, progress=progress
    )
    tasks = [(pooled.completions.values(k), pooled.analyses[k].params) for k in range(sets * chains)]
    # The imputation has used the first streams of this seed.
    work, streams = partial(_draw, analysis.detached(), -(-draws // sets)), np.random.SeedSequence([seed, 2])
    found = map_seeded(work, tasks, streams, n_jobs=n_jobs, progress=progress, label="sampling")

    def by_chain(parts: list[np.ndarray]) -> np.ndarray:
        """A data set's draws stay together, so that the diagnostics see the error of imputation too."""
        return np.reshape(parts, (chains, -1, parts[0].shape[1]))[:, :draws]

    components = np.concatenate(by_chain([each.components for each in found]))
    extras = {
        "components": components.mean(axis=0),
        "component draws": components,
        "singular": np.zeros(len(analysis.random)),
    }
    for k in range(len(analysis.random)):
        effects = np.ma.masked_invalid([each.effects[k] for each in found])
        extras[f"effects {k}"] = effects.mean(axis=0).filled(np.nan)
    given, own = pooled.description, analysis.describe("bayes")
    note = f"The posterior is the mixture of those of {len(tasks)} data sets, completed as by method='mi'."
    description = replace(
        own,
        helpers={label: text for label, text in given.helpers.items() if label != "Fitted by"},
        assumption=given.assumption,
        notes=[note, *given.notes] if analysis.incomplete else own.notes,
        seed=seed,
    )
    unit = " error SDs" * analysis.family.linear
    priors = {
        "the coefficients": "flat",
        "the random effects": f"Cauchy with scale {PRIOR_SCALE}{unit}, on their standardised Cholesky factor",
    }
    beta = by_chain([each.beta for each in found])
    result = PosteriorResults(analysis.names, beta, description, priors=priors, **analysis.result_parts)
    result.extras, result.completions = [extras], pooled.completions if analysis.incomplete else None
    return result
