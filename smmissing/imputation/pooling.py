"""Multiple imputation around any analysis: from a setup to pooled results."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import cast

import numpy as np

from smmissing.analysis.fit import Fit
from smmissing.data.completion import Cells
from smmissing.data.expression import Values
from smmissing.data.fixed_effects import resampled_levels
from smmissing.data.sampling import Sampling
from smmissing.data.usable_columns import outcome_columns
from smmissing.errors import SmmissingError
from smmissing.imputation.calibration import Calibration, calibrate
from smmissing.imputation.layout import Layout
from smmissing.imputation.setup import CompletedFit, Setup
from smmissing.imputation.shifts import Delta, Departure
from smmissing.joint.plan import Plan
from smmissing.joint.sampling.impute import (
    FEWEST_IMPUTATIONS,
    MONTE_CARLO_TARGET,
    MOST_AUTOMATIC,
    Draw,
    Run,
    draw_imputations,
    run_chain,
)
from smmissing.joint.sampling.parameters import Tuning
from smmissing.joint.sampling.sampler import State
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.gibbs import Schedule
from smmissing.numerics.pooling import Rubin
from smmissing.parallel import Seed, map_seeded, resolve_seed
from smmissing.results.imputations import Imputations, Provenance
from smmissing.results.imputed import ImputedResults
from smmissing.results.pooled import require_several
from smmissing.results.records import Description, Estimate

ASSUMPTION = "Values are missing at random given the variables in the models, and the imputation models hold."

Attempt = Estimate | SmmissingError
# Fixed batches give the same warm starts, and so the same digits, for any number of workers.
_BATCH = 5


def check_m(m: int | None) -> None:
    if m is not None:
        if not isinstance(m, Integral):
            raise TypeError(f"m must be a whole number, not {m!r}.")
        require_several(m)


def _stack(analyses: Sequence[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([each.params for each in analyses]), np.array([each.cov for each in analyses])


def _monte_carlo_share(analyses: Sequence[Estimate]) -> float:
    """Return the largest Monte Carlo error of a standard error, as a share of it."""
    rubin = Rubin(*_stack(analyses))
    return float((rubin.mcse_bse / np.sqrt(np.diag(rubin.total) + np.finfo(float).tiny)).max())


def imputations_needed(analyses: Sequence[Estimate]) -> int:
    """Return how many imputations bring every standard error's Monte Carlo error down to the target."""
    ratio = _monte_carlo_share(analyses) / MONTE_CARLO_TARGET
    return len(analyses) if ratio <= 1.05 else int(np.ceil(len(analyses) * ratio**2))


def attempt(analyse: CompletedFit, values: Values, start: np.ndarray | None) -> Attempt:
    """Return an analysis, or the error that stopped it, so that failures can be counted."""
    try:
        with np.errstate(all="ignore"):
            return analyse(values, start)
    except SmmissingError as error:
        return error


def _require_fitted(analyses: Sequence[Attempt], under: str = "") -> list[Estimate]:
    errors = [analysis for analysis in analyses if isinstance(analysis, SmmissingError)]
    if errors:
        raise type(errors[0])(
            f"The model could not be fitted to {len(errors)} of the {len(analyses)} completed data "
            f"sets{under}. Leaving those out would bias the result, so there is none. "
            f"In the first of them: {errors[0]}"
        ) from errors[0]
    return cast("list[Estimate]", analyses)


@dataclass(frozen=True, eq=False)
class AnalysedImputations:
    """Imputations with the analysis of each, ready to be pooled under any shift.

    Attributes
    ----------
    run : Run or None
        None if there was nothing to impute.
    unshifted : list
        Each imputation's analysis under missing at random.
    """

    setup: Setup
    analyse: CompletedFit
    run: Run | None
    unshifted: list[Estimate]
    seed: int
    is_automatic: bool
    description: Description
    calibration: Calibration | None = None

    @property
    def plan(self) -> Plan:
        return self.setup.plan

    @property
    def layout(self) -> Layout:
        return self.setup.layout

    def values(self, departure: Departure, number: int) -> Values:
        """Return the completed targets of one imputation."""
        if self.run is None:
            return {}
        return departure.apply(self.run.model, self.run.draws[number], self.seed, number)

    def _cells(self, departure: Departure, number: int) -> Cells:
        return self.layout.cells(self.plan, self.values(departure, number), number)

    def refit(self, departure: Departure, numbers: Sequence[int]) -> list[Attempt]:
        """Analyse shifted imputations. Each starts from its own estimate, moved as the one before moved."""
        analyses, move = [], np.zeros(1)
        with np.errstate(all="ignore"):
            for number in numbers:
                before = self.unshifted[number]
                found = attempt(self.analyse, self.values(departure, number), before.params + move)
                move = np.zeros(1) if isinstance(found, SmmissingError) else found.params - before.params
                analyses.append(found)
        return analyses

    def on_resample(
        self, departure: Departure, count: int, rows: np.ndarray, sampling: Sampling, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the estimates from `count` imputations of a bootstrap resample, under the models chosen."""
        run = self.run
        assert run is not None
        start = run.draws[rng.integers(len(run.draws))].state
        model = run.model.take(rows)
        model = replace(model, groups=resampled_levels(model.groups, rows, sampling))
        filled = run.model.fill(start.cells, rows)
        cells = {f.target: filled[f.target][f.missing_rows] for f in model.factors if f.target in filled}
        state = State(start.params, [Tuning() for _ in start.params], cells, is_settled=False)
        draws = run_chain(
            model, Schedule(run.chains.spacing, run.chains.spacing, count), Draw(state), rng
        ).kept
        analyse, departure = self.analyse.take(rows, sampling), departure.take(rows)
        if self.calibration is not None:
            draws = [self.calibration.on_resample(model, analyse, rows, draw, rng) for draw in draws]
        seed, near = int(rng.integers(2**53)), self.unshifted[0].params
        values = (departure.apply(model, draw, seed, number) for number, draw in enumerate(draws))
        return np.array([analyse.fit(each, near).params for each in values])

    def _analyses(self, departure: Departure, n_jobs: int | None) -> list[Estimate]:
        if not departure.shifts:
            return self.unshifted
        from joblib import Parallel, delayed

        numbers = range(len(self.unshifted))
        batches = [numbers[first : first + _BATCH] for first in numbers[::_BATCH]]
        outputs = Parallel(n_jobs=n_jobs)(delayed(self.refit)(departure, batch) for batch in batches)
        analyses = [analysis for output in outputs for analysis in output]
        return _require_fitted(analyses, f" after shifting {departure.text}")

    def read(self, delta: Delta, subgroups: dict[str, np.ndarray] | None = None) -> Departure:
        departure = Departure.read(delta, self.plan, self.layout, subgroups)
        if departure.text and self.setup.no_shift:
            raise TypeError(self.setup.no_shift)
        return departure

    def pool(self, departure: Departure, n_jobs: int | None = None) -> ImputedResults:
        """Return the pooled result under `departure`."""
        analyses = self._analyses(departure, n_jobs)
        description = self._describe(departure, analyses)
        provenance = Provenance(
            "Multiple imputation, compatible with the formula",
            {"Formula": description.formula or "", **description.helpers},
            description.assumption,
            description.notes,
            self.seed,
            *(
                ()
                if self.run is None
                else (self.run.chains.traces, self._trace_names(self.run), self.run.chains.spacing)
            ),
        )
        provenance = replace(
            provenance,
            variables=self.setup.analysis.variables + self.setup.analysis.auxiliary,
            outcomes=outcome_columns(description.formula, self.layout.source),
            rules=self.layout.source.rules,
        )
        cells, source = partial(self._cells, departure), self.layout.source
        analysis = self.setup.analysis
        result = ImputedResults(
            analysis.names,
            *_stack(analyses),
            analysis.sampling.df(analysis.nobs - len(analysis.names)),
            description,
            df_rule=analyses[0].df,
            **analysis.result_parts,
        )
        result.imputations = Imputations(source.frame, len(analyses), cells, provenance, source.polars)
        result.completions = _Shifted(analyses, self, departure)
        result.extras, result.unpooled, result.departure = [a.extras for a in analyses], self, departure
        return result

    def _shown(self, target: str) -> str:
        """Return the outcome's name for the stand-in that a transformed outcome has in the plan."""
        node = next(node for node in self.plan.nodes if node.name == target)
        is_stand_in = (
            not isinstance(node.law, str) and target not in self.layout.source and not self.layout.wide
        )
        return (self.description.outcome or target) if is_stand_in else target

    def _trace_names(self, run: Run) -> list[str]:
        parts = [name.partition(" ~ ") for name in run.trace_names]
        return [(self._shown(target) if tilde else target) + tilde + term for target, tilde, term in parts]

    def _describe(self, departure: Departure, analyses: list[Estimate]) -> Description:
        given = self.description
        if self.run is None:
            note = "Nothing needed imputing, so this is the ordinary fit."
            return replace(given, assumption=None, notes=[*given.notes, note])
        helpers, model = dict(given.helpers), self.run.model
        for factor in model.factors:
            clusters = "; random intercepts" * (factor.random_intercepts and model.groups is not None)
            clusters += f" and slopes of {', '.join(factor.varying_columns)}" * bool(factor.varying_columns)
            helpers[f"Model for {self._shown(factor.target)}"] = factor.describe() + (
                "; one value per cluster" if factor.per_cluster else clusters
            )
        if self.calibration is not None:
            helpers["Calibration"] = "to the analysis's estimating equations, by inverse odds of response"
        assumption, notes = given.assumption or ASSUMPTION, [*given.notes, *self.run.notes]
        if departure.text:
            helpers["Shift of the imputed values"] = departure.text
        if departure.shifts and self.plan.finish is not None:
            assumption += " The imputed values then move by exactly the stated shift."
        elif departure.shifts:
            assumption = (
                "Values are missing not at random: they differ by exactly the stated shift from what the "
                "imputation models predict for similar rows, and in no other way."
            )
        share = _monte_carlo_share(analyses)
        if self.is_automatic and imputations_needed(self.unshifted) > len(analyses) >= MOST_AUTOMATIC:
            notes.append(
                f"The number of imputations stopped at its automatic limit of {MOST_AUTOMATIC}, before "
                f"the Monte Carlo error fell to {MONTE_CARLO_TARGET:.0%}. Give a larger m for more digits."
            )
        statistics = {
            "Sweeps between imputations": self.run.chains.spacing,
            "Monte Carlo error of SEs": f"up to {share:.1%}",
            **given.statistics,
        }
        return replace(
            given, helpers=helpers, seed=self.seed, assumption=assumption, notes=notes, statistics=statistics
        )


@dataclass(frozen=True, eq=False)
class _Shifted:
    """The completed data sets under one shift."""

    analyses: Sequence[Estimate]
    imputations: AnalysedImputations
    departure: Departure

    def values(self, number: int) -> Values:
        return self.imputations.setup.translate(self.imputations.values(self.departure, number))


def _finish(
    model: SequentialModel,
    calibration: Calibration | None,
    analyse: CompletedFit,
    start: np.ndarray | None,
    task: tuple[Draw, np.ndarray],
    rng: np.random.Generator,
) -> tuple[Draw, Attempt]:
    """Close one imputation's gap, and analyse it."""
    draw = task[0] if calibration is None else calibration.calibrator.moved(*task, rng)
    return draw, attempt(analyse, model.fill(draw.state.cells), start)


def _first_fit(analyse: CompletedFit, run: Run) -> Fit | None:
    """Fit one imputation, for the others to start from. A failure is reported with theirs."""
    with suppress(SmmissingError), np.errstate(all="ignore"):
        return analyse.fit(run.model.fill(run.draws[0].state.cells))
    return None


def _impute_and_analyse(
    setup: Setup,
    analyse: CompletedFit,
    m: int | None,
    seeds: np.random.SeedSequence,
    n_jobs: int | None,
    progress: bool | None,
) -> tuple[Run, Calibration | None, list[Estimate]]:
    """Return `m` calibrated and analysed imputations, or as many as the Monte Carlo error calls for."""
    run = draw_imputations(
        replace(setup.plan, outcomes=setup.complete_outcomes), seeds, m=m, n_jobs=n_jobs, progress=progress
    )
    fit = _first_fit(analyse, run)
    calibration = None if fit is None else calibrate(setup, analyse, fit, run, seeds, n_jobs, progress)
    work = partial(_finish, run.model, calibration, analyse, None if fit is None else fit.params)
    del fit  # It holds a copy of the data.
    finished: list[tuple[Draw, Attempt]] = []
    while True:
        fresh = run.draws[len(finished) : m]
        gaps = np.zeros((len(fresh), 0)) if calibration is None else calibration.gaps(len(fresh), seeds)
        tasks = list(zip(fresh, gaps, strict=True))
        finished += map_seeded(work, tasks, seeds, n_jobs=n_jobs, progress=progress, label="fitting")
        analyses = _require_fitted([analysis for _, analysis in finished])
        wanted = m or min(imputations_needed(analyses), MOST_AUTOMATIC)
        if wanted <= len(finished):
            return run.with_draws([draw for draw, _ in finished]), calibration, analyses
        run = run.extended(wanted, seeds, n_jobs, progress)


def pool_imputations(
    setup: Setup,
    description: Description,
    cov_type: str,
    *,
    m: int | None = None,
    delta: Delta = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> ImputedResults:
    """Impute, fit each completed data set, and pool by Rubin's (1987) rules.

    The number of imputations is set before any shift, so that every shift uses the same ones.
    """
    check_m(m)
    plan, analysis = setup.plan, setup.analysis
    departure = Departure.read(delta, plan, setup.layout)
    seeds, seed = resolve_seed(rng)
    analyse = CompletedFit(analysis.detached(), setup.translate, cov_type)
    if any(plan.is_incomplete(node.name) for node in plan.nodes):
        run, calibration, unshifted = _impute_and_analyse(setup, analyse, m, seeds, n_jobs, progress)
    else:
        run, calibration, unshifted = None, None, [analyse({})] * (m or FEWEST_IMPUTATIONS)
    description = replace(
        description.adding(notes=setup.notes),
        cov_type=analysis.covariance_name(cov_type),
        assumption=setup.assumption or description.assumption,
    )
    imputations = AnalysedImputations(
        setup, analyse, run, unshifted, seed, m is None, description, calibration
    )
    return imputations.pool(departure, n_jobs)
