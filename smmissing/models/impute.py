"""Completed data sets for any analysis."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_groups
from smmissing.data.checks import require_pairs_observed
from smmissing.data.completion import Cells
from smmissing.data.design import Design
from smmissing.data.ruled import apply_rules
from smmissing.data.rules import Rules
from smmissing.data.screening import require_imputable, require_well_coded
from smmissing.data.source import Source
from smmissing.data.usable_columns import choose_columns
from smmissing.errors import DataError, DataWarning, IdentificationError, SizeLimitError, SmmissingError, warn
from smmissing.imputation.chained.run import completed_cells, impute_chained
from smmissing.imputation.chained.system import plan_system
from smmissing.imputation.pooling import check_m, pool_imputations
from smmissing.imputation.setup import set_up
from smmissing.joint.formula_plan import Models
from smmissing.joint.plan import read_models
from smmissing.joint.sampling.impute import FEWEST_IMPUTATIONS, imputations_for
from smmissing.methods.single_imputation import NAMES, impute_once, stored_cells
from smmissing.models.base import AnalysisModel
from smmissing.models.glm import glm
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.imputations import Imputations, Provenance

MOST_STRATA = 200


def impute(
    data: Any,
    formula: str | None = None,
    family: Any = None,
    *,
    method: str | None = None,
    columns: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    rules: Rules = None,
    m: int | None = None,
    auxiliary: str | Sequence[str] | None = None,
    models: Models = None,
    delta: Any = None,
    weights: Any = None,
    groups: Any = None,
    panel: Sequence[str] | None = None,
    offset: Any = None,
    exposure: Any = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Imputations:
    """Fill in missing values several times over, for an analysis of your own and `pool`.

    With a formula, the imputations are those of ``glm(formula, ...).fit(method="mi")``, and suit its
    products, powers and splines. Without one, they come from chained equations that find curves and
    interactions in the data. Either way, values must be missing at random given the columns used.

    Parameters
    ----------
    data : DataFrame
        A pandas or polars frame.
    formula, family : optional
        The analysis, as for `glm`. Only the formula's columns and the auxiliaries are then imputed.
    method : {"pmm", "mean", "regression", "hotdeck"}, optional
        Without a formula only. The default is the first, the chained equations. The others are improper
        single imputations, for teaching.
    columns : list of str, optional
        Without a formula only: the columns to impute and to predict from. By default, all but identifiers,
        free text, dates and empty columns.
    by : str or list of str, optional
        Complete columns, such as a trial's arm, within whose groups to impute separately.
    rules : dict, optional
        Skipped questions, derived columns, limits and codes, as for `glm`.
    m : int, optional
        The number of imputations. By default at least 20, and more when much is missing.
    groups : str or array, optional
        Each row's cluster.
    models, delta : dict, optional
        As for ``fit(method="mi")``. Without a formula, a column's model may read any other column.
    auxiliary, weights, panel, offset, exposure : optional
        With a formula only: as for `glm`.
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
    of_formula = {
        "auxiliary": auxiliary,
        "weights": weights,
        "panel": panel,
        "offset": offset,
        "exposure": exposure,
    }
    options: dict[str, Any] = {"m": m, "delta": delta, "rng": rng, "n_jobs": n_jobs, "progress": progress}
    if formula is None:
        _refuse({"family": family, **of_formula}, "needs a formula")
        source = apply_rules(Source(data), rules)
        if method in NAMES:
            _refuse(
                {"by": by, "groups": groups, "models": models, "delta": delta}, f"does not go with {method=}"
            )
        return _without_formula(
            source, method or "pmm", columns, _read_strata(source, by), groups, models, options
        )
    _refuse(
        {"method": method, "columns": columns},
        "does not go with a formula; name further columns in auxiliary=",
    )
    model = glm(
        formula, data, "gaussian" if family is None else family, groups=groups, rules=rules, **of_formula
    )
    # Empty rows are imputed too, unless one may lack its weight, ids or offset.
    is_bare = "|" not in formula and all(each is None for each in (weights, groups, panel, offset, exposure))
    needed = np.ones(len(model.source), dtype=bool) if is_bare else model.rows_needed(None)
    if by is None:
        return _with_formula(model, needed, np.ones_like(needed), models, options)
    return _in_strata(model, needed, _read_strata(model.source, by), models, options)


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise TypeError(f"The option {name!r} of impute {reason}.")


def _read_strata(source: Source, by: str | Sequence[str] | None) -> dict[str, np.ndarray]:
    """Mark the rows of each group, under a phrase that names it."""
    if by is None:
        return {}
    names = [by] if isinstance(by, str) else list(by)
    variables = [source.variable(name) for name in names]
    if (unknown := source.any_missing(names)).any():
        raise DataError(
            f"by={by!r} is missing in {source.name_rows(unknown)}. Fill it in, or leave by= out: its "
            "interactions with other columns are then found from the data."
        )
    _, first, codes = np.unique([v.values for v in variables], axis=1, return_index=True, return_inverse=True)
    if len(first) > MOST_STRATA:
        raise SizeLimitError(
            f"by={by!r} makes {len(first):,} groups; the limit is {MOST_STRATA}. Use groups=."
        )
    return {
        " where "
        + " and ".join(f"{name} is {source.column(name).iloc[row]}" for name in names): codes.ravel() == k
        for k, row in enumerate(first)
    }


def _with_formula(
    model: AnalysisModel, needed: np.ndarray, inside: np.ndarray, models: Models, options: Mapping[str, Any]
) -> Imputations:
    analysis = model.on_rows(needed & inside)
    setup = set_up(analysis, models)
    setup = replace(setup, layout=replace(setup.layout, rounds_hidden=True))
    imputations = pool_imputations(
        setup, analysis.describe("mi"), analysis.read_cov_type(None), **options
    ).imputations
    if unused := inside.sum() - analysis.nobs:
        notes = [
            *imputations.notes,
            f"{unused} rows that are empty or have zero weight were left as they are.",
        ]
        imputations.provenance = replace(imputations.provenance, notes=notes)
    return imputations


def _in_strata(
    model: AnalysisModel,
    needed: np.ndarray,
    strata: Mapping[str, np.ndarray],
    models: Models,
    options: Mapping[str, Any],
) -> Imputations:
    source, parts = model.source, {}
    share = max(source.variable(name).missing.mean() for name in model.whole.variables)
    m, (seeds, seed) = options["m"] or imputations_for(share), resolve_seed(options["rng"])
    for (place, rows), child in zip(strata.items(), seeds.generate_state(len(strata)), strict=True):
        delta = {
            key: shift for key, shift in (options["delta"] or {}).items() if _has_gaps(source, key, rows)
        }
        try:
            parts[place] = _with_formula(
                model, needed, rows, models, {**options, "m": m, "rng": int(child), "delta": delta}
            )
        except SmmissingError as error:
            raise type(error)(f"In the rows{place}: {error}") from error
    provenance = replace(
        next(iter(parts.values())).provenance,
        models={
            label + place: text
            for place, each in parts.items()
            for label, text in each.provenance.models.items()
        },
        notes=list(dict.fromkeys(note for each in parts.values() for note in each.notes)),
        seed=seed,
        traces=None,
        spacing=None,
    )
    return Imputations(
        source.frame, m, partial(_joined_cells, list(parts.values())), provenance, source.polars
    )


def _has_gaps(source: Source, key: str, rows: np.ndarray) -> bool:
    """Whether a shift could move anything in `rows`. A key that is not a column is judged when it is read."""
    return (
        key not in source
        or source.variable(key).missing[rows].any()
        or not source.variable(key).missing.any()
    )


def _joined_cells(parts: Sequence[Imputations], number: int) -> Cells:
    pieces: dict[Hashable, list[pd.Series]] = {}
    for part in parts:
        for label, cells in part.cells(number).items():
            pieces.setdefault(label, []).append(cells)
    return {label: pd.concat(each).sort_index() for label, each in pieces.items()}


def _without_formula(
    source: Source,
    method: str,
    columns: str | Sequence[str] | None,
    strata: Mapping[str, np.ndarray],
    groups: Any,
    models: Models,
    options: Mapping[str, Any],
) -> Imputations:
    if method not in ("pmm", *NAMES):
        raise ValueError(f"method must be one of {', '.join(map(repr, ['pmm', *NAMES]))}, not {method!r}.")
    m, wishes = options["m"], read_models(source, models)
    if method == "pmm":
        check_m(m)
    elif not (m is None or (isinstance(m, Integral) and m == 1)):
        raise TypeError(f"method={method!r} imputes once, so it has no option 'm'.")
    named = [
        *wishes,
        *(v for wish in wishes.values() if wish.terms for v in Design(wish.terms, source).variables),
    ]
    variables, notes = choose_columns(source, columns, named, groups)
    if not variables:
        raise DataError(f"No column can be imputed or used as a predictor. {' '.join(notes)}")
    names = [variable.name for variable in variables]
    require_well_coded(source, names)
    require_imputable(source, names)
    ruled = {name for key, recipe in source.recipes.items() for name in (key, *recipe.inputs)}
    constant = [
        v
        for v in variables
        if v.name not in ruled and v.limits is None and np.nanmin(v.values) == np.nanmax(v.values)
    ]
    fixed = {v.name: np.full(v.missing.sum(), np.nanmin(v.values)) for v in constant}
    names = [name for name in names if name not in fixed]
    if constant:
        notes.append(
            "Constant where observed, so not used as predictors, and any gaps get that one value: "
            f"{', '.join(fixed)}."
        )
    if method != "pmm":
        if ruled or any(variable.limits is not None for variable in variables):
            raise TypeError(
                f"method={method!r} cannot honour rules that bind its imputed values. Leave out method=."
            )
        cells, provenance = impute_once(method, [source.variable(name) for name in names], (), options["rng"])
        draws = [cells]
    else:
        system = plan_system(source, names, strata=strata, groups=read_groups(source, groups), wishes=wishes)
        if system.equations:
            notes += _unobserved_pairs(source, [name for name in names if name not in ruled])
            draws, provenance = impute_chained(source, system, **options)
        elif options["delta"]:
            raise DataError("No value is imputed, so delta would change nothing. Leave it out.")
        else:
            known = completed_cells(source, system, system.start(np.random.default_rng(0)))
            draws = [known] * (m or FEWEST_IMPUTATIONS)
            provenance = Provenance("Multiple imputation", notes=["No value had to be drawn."])
    provenance = replace(
        provenance,
        models={**provenance.models, **({"Imputed separately": ";".join(strata).strip()} if strata else {})},
        notes=[*notes, *provenance.notes],
        variables=[*names, *fixed],
        rules=source.rules,
    )
    stored = partial(stored_cells, source, [{**fixed, **draw} for draw in draws])
    return Imputations(source.frame, len(draws), stored, provenance, source.polars)


def _unobserved_pairs(source: Source, names: Sequence[str]) -> list[str]:
    """Only an analysis that uses both of such a pair is harmed, so this is no error here."""
    try:
        require_pairs_observed(source, [name for name in names if source.variable(name).limits is None])
    except IdentificationError as error:
        warn(note := f"{str(error).split(' Remove')[0]} Do not use both in one analysis.", DataWarning)
        return [note]
    return []
