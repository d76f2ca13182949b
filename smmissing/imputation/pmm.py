"""Imputation without a formula: chained equations with predictive mean matching."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from smmissing.data.checks import find_derived_column, require_pairs_observed
from smmissing.data.columns import Variable
from smmissing.data.design import MOST_CELLS, MOST_COLUMNS
from smmissing.data.source import Source
from smmissing.errors import ConvergenceWarning, DataWarning, IdentificationError, SizeLimitError, warn
from smmissing.joint.sampling.impute import (
    CHAINS,
    FEWEST_IMPUTATIONS,
    MOST_IMPUTATIONS,
    imputations_for,
)
from smmissing.numerics.matching import ChainedEquations, Column, random_donors
from smmissing.numerics.mixing import spacing_for_imputations as spacing_needed
from smmissing.numerics.scaling import whiten
from smmissing.parallel import map_seeded, resolve_seed
from smmissing.results.imputations import Provenance

_MOST_SPACING = 100
#: Each column's values in its missing rows.
Draw = list[np.ndarray]


def as_columns(variables: Sequence[Variable]) -> list[Column]:
    """Return the variables as arrays. Ordered levels count as scores, and so do two levels."""
    columns = [
        Column(v.values, 0 if v.levels is None or v.ordered or len(v.levels) < 3 else len(v.levels))
        for v in variables
    ]
    width, size = 1 + sum(column.width for column in columns), len(variables[0].values)
    if width > MOST_COLUMNS or width * size > MOST_CELLS:
        raise SizeLimitError(
            f"The columns make {width:,} predictors for {size:,} rows; the limits are {MOST_COLUMNS:,} "
            f"predictors and {MOST_CELLS:,} cells. Choose fewer through columns=."
        )
    return columns


def impute_pmm(
    source: Source,
    variables: Sequence[Variable],
    m: int | None,
    rng: Any,
    n_jobs: int | None,
    progress: bool | None,
) -> tuple[list[dict[str, np.ndarray]], Provenance]:
    """Return each imputation's cells by variable, and how they were made. Every variable must vary."""
    if m is not None and m > MOST_IMPUTATIONS:
        raise SizeLimitError(
            f"m is {m:,}; the limit is {MOST_IMPUTATIONS:,}. A few hundred are always enough."
        )
    names, columns = [variable.name for variable in variables], as_columns(variables)
    incomplete = [k for k, column in enumerate(columns) if len(column.missing)]
    share = max(len(columns[k].missing) for k in incomplete) / len(source)
    m = m or imputations_for(share)
    seeds, seed = resolve_seed(rng)
    tied, notes = _inspect(source, names, columns, np.random.default_rng(seeds.spawn(1)[0]))

    first_spacing = spacing = 1 if len(incomplete) == 1 else int(min(np.ceil(2 / (1 - share)), 20))
    count = -(-max(m, FEWEST_IMPUTATIONS) // CHAINS)
    states: list[Draw | None] = [None] * CHAINS
    while True:
        burn_in = 0 if len(incomplete) == 1 else 2 * spacing
        work = partial(_run_chain, columns, tied, burn_in, spacing, count)
        outputs = map_seeded(work, states, seeds, n_jobs=n_jobs, progress=progress, label="imputing")
        states, traces = [draws[-1] for draws, _ in outputs], np.array([trace for _, trace in outputs])
        wanted = spacing if len(incomplete) == 1 else spacing_needed(traces, spacing)
        if wanted <= spacing or spacing == _MOST_SPACING:
            break
        spacing = min(wanted, _MOST_SPACING)
    if wanted > spacing:
        notes.append(
            f"The chains had not mixed with {spacing} sweeps between imputations: some columns all but "
            "determine each other, or are rarely observed together. See rhat, and leave such columns out."
        )
        warn(notes[-1], ConvergenceWarning)
    elif spacing > first_spacing:
        notes.append(
            f"The chains mixed slowly, so imputations are {spacing} sweeps apart, not {first_spacing}."
        )

    draws = [draw for batch in zip(*(draws for draws, _ in outputs), strict=True) for draw in batch][:m]
    return [{names[k]: draw[k] for k in incomplete} for draw in draws], Provenance(
        "Chained equations with predictive mean matching",
        {"Predictors, as main effects": ", ".join(names)},
        "Values are missing at random given these columns. Later analyses use only their main effects: for "
        "products, powers or splines of incomplete columns, give the formula.",
        notes,
        seed,
        traces,
        [name for k in incomplete for name in _trace_names(variables[k], columns[k])],
        spacing,
    )


def _inspect(
    source: Source, names: list[str], columns: list[Column], rng: np.random.Generator
) -> tuple[list[int], list[str]]:
    """Return the variables to draw as a block, and notes on how the columns depend on each other."""
    notes = []
    try:
        require_pairs_observed(source, names)
    except IdentificationError as error:
        notes.append(f"{str(error).split(' Remove')[0]} Do not use both in one analysis.")
        warn(notes[-1], DataWarning)
    if derived := find_derived_column(source, names):
        notes.append(derived)
        warn(derived, DataWarning)
    chain = ChainedEquations(columns, random_donors(columns, rng))
    complete = [k for k, column in enumerate(columns) if not len(column.missing)]
    if complete:
        owner = np.r_[-1, np.concatenate([np.full(columns[k].width, k) for k in complete])]
        kept = np.concatenate([[0], *(chain.frame.spans[k] for k in complete)])
        aliased = whiten(chain.frame.matrix[:, kept], drop_aliased=True).aliased
        if aliased and len(kept) < len(source):
            listed = ", ".join(names[k] for k in np.unique(owner[list(aliased)]))
            notes.append(f"Collinear with earlier columns, which a slight ridge allows for: {listed}.")
    if len(chain.order) == 1:
        return [], notes
    for _ in range(3):
        chain.sweep(rng)
    if tied := chain.find_tied():
        notes.append(f"Drawn as a block, being nearly collinear: {', '.join(names[k] for k in tied)}.")
    return tied, notes


def _run_chain(
    columns: list[Column],
    tied: list[int],
    burn_in: int,
    spacing: int,
    count: int,
    state: Draw | None,
    rng: np.random.Generator,
) -> tuple[list[Draw], np.ndarray]:
    chain = ChainedEquations(columns, state or random_donors(columns, rng), tied)
    draws, trace = [], []
    for _ in range(burn_in):
        chain.sweep(rng)
    for _ in range(count):
        for _ in range(spacing):
            chain.sweep(rng)
            trace.append(_monitor(columns, chain.frame.cells))
        draws.append(list(chain.frame.cells))
    return draws, np.array(trace)


def _trace_names(variable: Variable, column: Column) -> list[str]:
    if variable.levels is None or not column.n_levels:
        return [f"mean of imputed {variable.name}", f"sd of imputed {variable.name}"]
    return [f"share of imputed {variable.name} = {variable.levels[k]}" for k in column.rarest_first[:-3:-1]]


def _monitor(columns: list[Column], cells: Draw) -> list[float]:
    """Return the mean and sd of each variable's imputed values, or the shares of its two commonest levels."""
    trace: list[float] = []
    for column, imputed in zip(columns, cells, strict=True):
        if column.n_levels and len(imputed):
            trace += [
                np.count_nonzero(imputed == level) / len(imputed) for level in column.rarest_first[:-3:-1]
            ]
        elif len(imputed):
            deviations = imputed - (mean := imputed.sum() / len(imputed))
            trace += [mean, np.sqrt(deviations @ deviations / len(imputed))]
    return trace
