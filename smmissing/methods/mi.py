"""Multiple imputation that is compatible with the analysis (Bartlett et al. 2015; Lüdtke et al. 2020)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.data.departure import departs
from smmissing.imputation.pooling import pool_imputations
from smmissing.imputation.setup import set_up
from smmissing.imputation.shifts import Delta
from smmissing.joint.formula_plan import Models
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.imputed import ImputedResults


def fit_mi(
    analysis: Analysis,
    *,
    m: int | None = None,
    models: Models = None,
    delta: Delta = None,
    cov_type: str | None = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **own_options: Any,
) -> ImputedResults:
    """Impute under a joint model that contains the analysis, fit each completed data set, and pool.

    `own_options` go to the analysis's `set_up`.
    """
    analysis.read_cov_type(cov_type)
    options: dict[str, Any] = {"m": m, "rng": resolve_seed(rng)[1], "n_jobs": n_jobs, "progress": progress}
    fit: Callable[..., ImputedResults] = partial(_impute_and_fit, models, cov_type, own_options, **options)
    refit = None
    # Under a shift, the model counts some rows that are merely empty under missing at random.
    if (model := analysis.model) is not None and analysis.has_every_row and not departs(delta):
        plain, counted = (model.rows_needed({"models": models, "delta": shift}) for shift in (0, 1))
        if counted.sum() > plain.sum():
            refit, delta = partial(_on_rows, fit, analysis, counted), None
    result = fit(analysis, delta=delta)
    result.refit_with_empty_rows = refit
    return result


def _on_rows(
    fit: Callable[[Analysis], ImputedResults], analysis: Analysis, rows: np.ndarray
) -> ImputedResults:
    assert analysis.model is not None
    return fit(analysis.model.on_rows(rows))


def _impute_and_fit(
    models: Models, cov_type: str | None, own_options: dict[str, Any], analysis: Analysis, **options: Any
) -> ImputedResults:
    if analysis.complete.all() and analysis.has_every_row:
        models = {name: wish for name, wish in (models or {}).items() if name not in analysis.auxiliary}
        analysis = replace(analysis, auxiliary=())
    setup = set_up(analysis, models, **own_options)
    analysis = setup.analysis
    return pool_imputations(setup, analysis.describe("mi"), analysis.read_cov_type(cov_type), **options)
