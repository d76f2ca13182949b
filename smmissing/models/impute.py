"""Completed data sets for any analysis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from smmissing.data.source import Source
from smmissing.data.usable_columns import choose_columns
from smmissing.errors import DataError
from smmissing.imputation.pmm import impute_pmm
from smmissing.imputation.pooling import check_m, pool_imputations
from smmissing.imputation.setup import set_up
from smmissing.joint.formula_plan import Models
from smmissing.joint.sampling.impute import FEWEST_IMPUTATIONS
from smmissing.methods.single_imputation import NAMES, impute_once, stored_cells
from smmissing.models.glm import glm
from smmissing.parallel import Seed
from smmissing.results.imputations import Imputations, Provenance


def impute(
    data: Any,
    formula: str | None = None,
    family: Any = None,
    *,
    method: str | None = None,
    columns: str | Sequence[str] | None = None,
    m: int | None = None,
    auxiliary: str | Sequence[str] | None = None,
    models: Models = None,
    delta: Any = None,
    weights: Any = None,
    groups: Any = None,
    offset: Any = None,
    exposure: Any = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Imputations:
    """Fill in missing values several times over, for an analysis of your own and `pool`.

    With a formula, the imputations are those of ``glm(formula, ...).fit(method="mi")``, and suit its
    products, powers and splines. Without one, they come from chained equations with predictive mean matching,
    and suit main effects. Either way, values must be missing at random given the columns used.

    Parameters
    ----------
    data : DataFrame
        A pandas or polars frame.
    formula, family : optional
        The analysis, as for `glm`. Only the formula's columns and the auxiliaries are then imputed.
    method : {"pmm", "mean", "regression", "hotdeck"}, optional
        Without a formula only. The last three are improper single imputations, for teaching.
    columns : list of str, optional
        Without a formula only: the columns to impute and to predict from. By default, all but identifiers,
        free text, dates and empty columns.
    m : int, optional
        The number of imputations. By default at least 20, and more when much is missing.
    auxiliary, weights, groups, offset, exposure, models, delta : optional
        With a formula only: as for `glm` and its ``fit(method="mi")``.
    rng : int or Generator, optional
    n_jobs : int, optional
        joblib workers. The numbers do not depend on it.
    progress : bool, optional
        Show a progress bar; by default, for long work on a terminal or in a notebook.

    Returns
    -------
    Imputations
        A sequence of completed frames, with diagnostics.

    Examples
    --------
    >>> import smmissing as smm
    >>> imputations = smm.impute(smm.datasets.load("airquality"), m=5, rng=0)
    >>> int(imputations[0].isna().sum().sum())
    0
    """
    if isinstance(data, str):
        raise TypeError("impute takes the data first, and then the formula: impute(data, 'y ~ x').")
    of_model: dict[str, Any] = {
        "auxiliary": auxiliary,
        "weights": weights,
        "groups": groups,
        "offset": offset,
        "exposure": exposure,
    }
    if formula is None:
        _refuse({"family": family, "models": models, "delta": delta, **of_model}, "needs a formula")
        return _without_formula(data, method or "pmm", columns, m, rng, n_jobs, progress)
    _refuse(
        {"method": method, "columns": columns},
        "does not go with a formula; name further columns in auxiliary=",
    )
    model = glm(formula, data, "gaussian" if family is None else family, **of_model)
    # Empty rows are imputed too, unless one may lack its weight, cluster or offset.
    is_bare = all(of_model[name] is None for name in ("weights", "groups", "offset", "exposure"))
    analysis = model.on_rows(np.ones(len(model.source), dtype=bool)) if is_bare else model.analysis()
    setup = set_up(analysis, models)
    setup = replace(setup, layout=replace(setup.layout, rounds_hidden=True))
    imputations = pool_imputations(
        setup,
        analysis.describe("mi"),
        "nonrobust",
        m=m,
        delta=delta,
        rng=rng,
        n_jobs=n_jobs,
        progress=progress,
    ).imputations
    if unused := len(model.source) - analysis.nobs:
        notes = [
            *imputations.notes,
            f"{unused} rows that are empty or have zero weight were left as they are.",
        ]
        imputations.provenance = replace(imputations.provenance, notes=notes)
    return imputations


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise TypeError(f"The option {name!r} of impute {reason}.")


def _without_formula(
    data: Any, method: str, columns: Any, m: int | None, rng: Seed, n_jobs: int | None, progress: bool | None
) -> Imputations:
    if method not in ("pmm", *NAMES):
        raise ValueError(f"method must be one of {', '.join(map(repr, ['pmm', *NAMES]))}, not {method!r}.")
    if method == "pmm":
        check_m(m)
    elif not (m is None or (isinstance(m, Integral) and m == 1)):
        raise TypeError(f"method={method!r} imputes once, so it has no option 'm'.")
    source = Source(data)
    variables, notes = choose_columns(source, columns)
    if not variables:
        raise DataError(f"No column can be imputed or used as a predictor. {' '.join(notes)}")
    varying = [v for v in variables if np.nanmin(v.values) < np.nanmax(v.values)]
    constant = [v for v in variables if v not in varying]
    fixed = {v.name: np.full(v.missing.sum(), np.nanmin(v.values)) for v in constant}
    if constant:
        notes.append(
            "Constant where observed, so not used as predictors, and any gaps get that one value: "
            f"{', '.join(fixed)}."
        )
    if method != "pmm":
        cells, provenance = impute_once(method, varying, (), rng)
        draws = [cells]
    elif any(v.missing.any() for v in varying):
        draws, provenance = impute_pmm(source, varying, m, rng, n_jobs, progress)
    else:
        draws = [{}] * (m or FEWEST_IMPUTATIONS)
        provenance = Provenance("Multiple imputation", notes=["No column that varies has missing values."])
    stored = partial(stored_cells, source, [{**fixed, **draw} for draw in draws])
    provenance = replace(provenance, notes=[*notes, *provenance.notes])
    return Imputations(source.frame, len(draws), stored, provenance, source.polars)
