"""Running the chained equations, and saying what was done."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from smmissing.data.source import Source
from smmissing.errors import ConvergenceWarning, SizeLimitError, warn
from smmissing.imputation.chained.system import ChainedSampler, ChainedState, System
from smmissing.imputation.layout import Layout
from smmissing.imputation.shifts import Delta, Departure
from smmissing.joint.plan import Node, Plan
from smmissing.joint.sampling.impute import (
    CHAINS,
    FEWEST_IMPUTATIONS,
    MOST_IMPUTATIONS,
    SEGMENT,
    imputations_for,
)
from smmissing.numerics.chained.equations import Equation
from smmissing.numerics.gibbs import Schedule, Segment, run_until_mixed
from smmissing.numerics.mixing import spacing_for_imputations
from smmissing.parallel import Seed, resolve_seed, task_steps
from smmissing.results.imputations import Provenance

_MOST_SPACING = 100
_MOST_LISTED = 8


def impute_chained(
    source: Source,
    system: System,
    *,
    m: int | None,
    delta: Delta,
    rng: Seed,
    n_jobs: int | None,
    progress: bool | None,
) -> tuple[list[dict[str, np.ndarray]], Provenance]:
    """Return each imputation's values for the missing rows of each column, and how they were made."""
    if m is not None and m > MOST_IMPUTATIONS:
        raise SizeLimitError(
            f"m is {m:,}; the limit is {MOST_IMPUTATIONS:,}. A few hundred are always enough."
        )
    drawn = sorted({equation.position for equation in system.equations})
    nodes = tuple(Node(system.names[k], ()) for k in drawn)
    departure = Departure.read(delta, Plan(source, nodes), Layout(source))
    share = max(len(system.gaps[k]) for k in drawn) / len(source)
    m, (seeds, seed) = m or imputations_for(share), resolve_seed(rng)
    generator = np.random.default_rng(seeds.spawn(1)[0])
    system, state = system.prepared(generator)

    is_independent = system.is_independent
    spacing = 1 if is_independent else int(np.ceil(1.4 / (1 - min(share, 0.9))))
    # The check of mixing needs a few imputations' worth of sweeps, however few are wanted.
    count = max(m, FEWEST_IMPUTATIONS)
    chains = run_until_mixed(
        partial(_advance, system),
        [state] * CHAINS,
        Schedule(0 if is_independent else spacing, spacing, SEGMENT),
        _as_it_is if is_independent else spacing_for_imputations,
        seeds,
        most_spacing=_MOST_SPACING,
        n_jobs=n_jobs,
        progress=progress,
        label="imputing",
        segments=-(-count // SEGMENT),
    )
    notes = []
    if system.tied:
        notes.append(f"Drawn as a block, being nearly collinear: {_listed(system, system.tied)}.")
    if not chains.is_mixed:
        notes.append(
            f"The chains had not mixed with {chains.spacing} sweeps between imputations: some columns all "
            "but determine each other, or are rarely observed together. See rhat, and leave such columns out."
        )
        warn(notes[-1], ConvergenceWarning)
    elif chains.spacing > spacing:
        notes.append(
            f"The chains mixed slowly, so imputations are {chains.spacing} sweeps apart, not {spacing}."
        )

    draws = [_shifted(source, system, each, departure, generator) for each in chains.kept[:m]]
    models = {"Predictors": ", ".join(system.names)}
    for position in drawn:
        own = [equation for equation in system.equations if equation.position == position]
        models[f"Model for {system.names[position]}"] = _describe(system, own)
    assumption = "Values are missing at random given these columns."
    if departure.text:
        models["Shift of the imputed values"] = departure.text
    if departure.shifts:
        assumption = (
            "Values are missing not at random: they differ by exactly the stated shift from what these "
            "columns predict, and in no other way."
        )
    traces = [name for position in drawn for name in _trace_names(source, system, position)]
    title = "Multiple imputation by chained equations"
    return draws, Provenance(title, models, assumption, notes, seed, chains.traces, traces, chains.spacing)


def _as_it_is(traces: np.ndarray, spacing: int) -> int:
    return spacing


def _advance(
    system: System, schedule: Schedule, state: ChainedState, rng: np.random.Generator
) -> Segment[ChainedState]:
    chain, kept, trace = ChainedSampler(system, state), [], []
    for _ in range(schedule.burn_in):
        chain.sweep(rng)
    for _ in task_steps(schedule.draws):
        for _ in range(schedule.spacing):
            chain.sweep(rng)
            trace.append(_monitor(system, state := chain.state))
        kept.append(state)
    return Segment(state, np.array(trace), kept)


def _watched_levels(system: System, position: int) -> np.ndarray | None:
    column = system.columns[position]
    return column.rarest_first[:-3:-1][: len(column.main)] if column.is_discrete else None


def _trace_names(source: Source, system: System, position: int) -> list[str]:
    variable, levels = source.variable(system.names[position]), _watched_levels(system, position)
    if levels is None:
        return [f"mean of imputed {variable.name}", f"sd of imputed {variable.name}"]
    labels = [f"{level:g}" if variable.levels is None else variable.levels[int(level)] for level in levels]
    return [f"share of imputed {variable.name} = {label}" for label in labels]


def _monitor(system: System, state: ChainedState) -> list[float]:
    """Return the mean and sd of each column's imputed values, or the shares of its two commonest levels."""
    trace: list[float] = []
    for position in sorted({equation.position for equation in system.equations}):
        cells, levels = state.cells[position], _watched_levels(system, position)
        trace += [cells.mean(), cells.std()] if levels is None else [(cells == k).mean() for k in levels]
    return trace


def completed_cells(source: Source, system: System, state: ChainedState) -> dict[str, np.ndarray]:
    """Return the values for each column's missing rows, those known from a cluster's other rows included."""
    cells = {}
    drawn = {equation.position for equation in system.equations}
    for position, name in enumerate(system.names):
        missing = source.variable(name).missing
        if missing.any() and (position in drawn or position not in system.recipes):
            values = system.known[position].copy()
            values[system.gaps[position]] = state.cells[position]
            cells[name] = values[missing]
    return cells


def _shifted(
    source: Source, system: System, state: ChainedState, departure: Departure, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Shift an imputation once it is drawn, so that no other column moves with it."""
    cells = list(state.cells)
    for _, shift in departure.shifts:
        position, amounts = system.names.index(shift.target), np.zeros(len(source))
        amounts[source.variable(shift.target).missing] = shift.amount
        amount = amounts[system.gaps[position]]
        if shift.scale != "log-odds":
            cells[position] = (
                cells[position] + amount if shift.scale == "value" else cells[position] * np.exp(amount)
            )
            continue
        chain = ChainedSampler(system, state)
        for equation, memory in zip(system.equations, state.memories, strict=True):
            if equation.position == position:
                tilt = shift.level, amounts[equation.recipients]
                chain.store(equation, equation.draw(chain.frame, memory, rng, tilt)[0])
        cells[position] = np.where(amount != 0, chain.state.cells[position], cells[position])
    return completed_cells(source, system, state._replace(cells=cells))


def _listed(system: System, positions: Sequence[int]) -> str:
    return ", ".join(system.names[k] for k in positions)


def _describe(system: System, equations: Sequence[Equation]) -> str:
    first = equations[0]
    if first.is_bracketed:
        text = f"{'log' * bool(first.is_log)}normal regression, within each row's limits"
    elif (levels := first.levels(system.columns)) is None:
        text = "predictive mean matching"
    else:
        text = "logistic regression" if len(levels) <= 2 else "a sequence of logistic regressions"
    if first.written is not None:
        text += f" on {first.formula}"
    sets = dict.fromkeys(tuple(sorted({k for k, _ in term})) for each in equations for term in each.selected)
    curves = sorted(each[0] for each in sets if len(each) == 1)
    products = [" by ".join(system.names[k] for k in each) for each in sets if len(each) > 1]
    more = f" and {len(products) - _MOST_LISTED} more" * (len(products) > _MOST_LISTED)
    parts = [
        text,
        curves and f"nonlinear in {_listed(system, curves)}",
        products and f"interactions of {', '.join(products[:_MOST_LISTED])}{more}",
        first.per_cluster and "one value for each cluster",
        first.clusters and not first.per_cluster and "cluster means and random intercepts",
        any(each.random_slopes for each in equations) and "random slopes",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))
