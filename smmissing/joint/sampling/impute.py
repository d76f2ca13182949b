"""Drawing imputations from a sequential model, far enough apart to be independent."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from smmissing.distributions.location import Location
from smmissing.errors import ConvergenceWarning, SizeLimitError, warn
from smmissing.joint.choice.plausible import near_observed
from smmissing.joint.choice.warmup import burned_in, settled, warm_up
from smmissing.joint.plan import Plan
from smmissing.joint.sampling.group_moves import group_moves
from smmissing.joint.sampling.outcomes import OutcomeModel, draw_outcome, fit_outcome_model
from smmissing.joint.sampling.parameters import learn_shapes
from smmissing.joint.sampling.sampler import Sampler, State
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.gibbs import Chains, Schedule, Segment, run_until_mixed
from smmissing.numerics.mixing import spacing_for_imputations
from smmissing.parallel import map_seeded, task_steps

CHAINS = 4
#: The imputations in one task for a worker.
SEGMENT = 5
FEWEST_IMPUTATIONS, MOST_AUTOMATIC, MOST_IMPUTATIONS = 20, 200, 10_000
#: The default m makes each standard error's Monte Carlo error about this share of it, or less.
MONTE_CARLO_TARGET = 0.05
# A run that starts too low may stop merely because its first imputations happen to agree.
_MOST_AT_FIRST = 48
_MOST_SPACING, _MOST_RETUNING, _FEWEST_TO_LEARN = 150, 40, 4


@dataclass(frozen=True, eq=False)
class Draw:
    """One imputation.

    Attributes
    ----------
    state : State
        The parameters that it was drawn under, and in ``state.cells`` the imputed values.
    means : dict
        For a discrete outcome, the mean of each imputed cell.
    outcome_models : dict
        For an outcome that was not drawn from its factor, what it was drawn from.
    """

    state: State
    means: dict[str, np.ndarray] = field(default_factory=dict)
    outcome_models: dict[str, OutcomeModel | None] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Run:
    """Imputations from the sequential `model`, and the Markov chains that gave them."""

    model: SequentialModel
    draws: list[Draw]
    chains: Chains[Draw]
    notes: list[str]

    @property
    def trace_names(self) -> list[str]:
        return _trace_names(self.model)

    def extended(
        self, m: int, seeds: np.random.SeedSequence, n_jobs: int | None, progress: bool | None
    ) -> Run:
        """Return the run continued until it has at least `m` imputations."""
        size = len(self.chains.segments[0].trace) // self.chains.spacing
        work = partial(run_chain, self.model, Schedule(0, self.chains.spacing, size))
        run = partial(map_seeded, work, seeds=seeds, n_jobs=n_jobs, progress=progress, label="imputing")
        chains = self.chains.branched(run, -(-m // size))
        return replace(self, draws=chains.kept, chains=chains)

    def with_draws(self, draws: list[Draw]) -> Run:
        """Return the finished run with calibrated `draws`. The chains' own would double its memory."""
        segments = [Segment(draws[0], segment.trace) for segment in self.chains.segments]
        return replace(self, draws=draws, chains=replace(self.chains, segments=segments))


def draw_imputations(
    plan: Plan,
    seeds: np.random.SeedSequence,
    *,
    m: int | None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Run:
    """Choose the plan's models and draw at least `m` imputations, or as many as its gaps seem to call for."""
    if m is not None and m > MOST_IMPUTATIONS:
        raise SizeLimitError(
            f"m is {m:,}; the limit is {MOST_IMPUTATIONS:,}. A few hundred are always enough."
        )
    model, state, share = _start(plan, progress)
    # A sweep keeps about the imputed share of a parameter's last deviation (Schafer 1997, section 3.5).
    # Random effects, which read the imputed values too, keep as much again of the rest.
    kept = share if plan.groups is None else 1 - (1 - share) ** 2
    spacing = int(np.clip(np.ceil(np.log(0.2) / np.log(max(kept, 0.01))), 2, 30))
    # The check of mixing needs a few imputations' worth of sweeps, however few are wanted. A level that is
    # never observed can rest at its start for longer.
    fewest = FEWEST_IMPUTATIONS if any(factor.unseen for factor in model.factors) else 3 * CHAINS
    count = max(m or min(imputations_for(share), _MOST_AT_FIRST), fewest)
    size = min(-(-count // CHAINS), SEGMENT)
    # One extreme row can rule an sd. If that row matters, it shows in the coefficients.
    is_checked = np.array([not name.startswith("sd of imputed") for name in _trace_names(model)])
    chains = run_until_mixed(
        partial(run_chain, model),
        [Draw(state)] * CHAINS,
        Schedule(-(-spacing // 2), spacing, size),
        lambda traces, spacing: spacing_for_imputations(traces[..., is_checked], spacing),
        seeds,
        most_spacing=_MOST_SPACING,
        n_jobs=n_jobs,
        progress=progress,
        label="imputing",
        segments=-(-count // size),
        most_retuning=_MOST_RETUNING,
    )
    notes, cause = [], _pinned_level(model)
    if not chains.is_mixed:
        cause = f"Successive imputations were still correlated when {chains.spacing} MCMC iterations apart"
    if cause:
        notes.append(
            f"{cause}, so the standard errors may be too small. The data say very little about some missing "
            "values. Look for a variable that is rarely observed in some group, and give it fewer predictors "
            "in models=."
        )
        warn(notes[-1], ConvergenceWarning)
    return Run(model, chains.kept, chains, notes)


def _start(plan: Plan, progress: bool | None) -> tuple[SequentialModel, State, float]:
    """Return the chosen model, a state in its posterior, and the largest imputed share of a variable."""
    # A fixed stream makes the choice of models a function of the data alone.
    rng = np.random.default_rng(0)
    choice = warm_up(plan, rng, progress)
    with np.errstate(all="ignore"):
        sampler = Sampler(choice.model, choice.state)
        if choice.state.is_settled:
            return *near_observed(plan, sampler, rng), choice.share
        return choice.model, burned_in(sampler, rng).state(), choice.share


def _pinned_level(model: SequentialModel) -> str | None:
    """Name a level whose imputed values and coefficient pin each other too firmly for a trace to show it."""
    for factor, children in zip(model.factors, model.children, strict=True):
        if children and not (type(factor.law) is Location and model.weights is None):
            terms = tuple(f"{term.name} = " for term in model.factors[children[-1]].terms)
            for level in (level for level in factor.unseen if level.startswith(terms)):
                return f"{factor.target!r} is never observed at {level}, where its imputations hardly vary"
    return None


def imputations_for(share: float) -> int:
    """A standard error's Monte Carlo error is about the missing `share` over sqrt(2 (m - 1))."""
    return max(FEWEST_IMPUTATIONS, int(np.ceil(1 + (share / MONTE_CARLO_TARGET) ** 2 / 2)))


def run_chain(
    model: SequentialModel, schedule: Schedule, start: Draw, rng: np.random.Generator
) -> Segment[Draw]:
    """Run one chain for more imputations."""
    draws, trace = [], []
    with np.errstate(all="ignore"):
        sampler = Sampler(model, start.state)
        if not start.state.is_settled:
            settled(sampler, rng)
        moves = group_moves(sampler)
        tune, learning = partial(sampler.sweep, rng, adapt=True, also=moves), schedule.burn_in // 2
        # A chain that needs a long burn-in repays better proposals.
        if learning := learning * (learning >= _FEWEST_TO_LEARN):
            learn_shapes([block for block in sampler.blocks if not block.is_nearly_normal], tune, learning)
        for _ in range(schedule.burn_in - learning):
            tune()
        for sweep in task_steps(schedule.draws * schedule.spacing):
            sampler.sweep(rng, also=moves)
            trace.append(_monitor(sampler))
            if (sweep + 1) % schedule.spacing == 0:
                draws.append(_complete(sampler, rng))
    return Segment(Draw(sampler.state()), np.array(trace), draws)


def _complete(sampler: Sampler, rng: np.random.Generator) -> Draw:
    draw, model = Draw(sampler.state()), sampler.model
    for position in model.leaves:
        if model.factors[position].family is not None:
            draw.outcome_models[model.factors[position].target] = fit_outcome_model(
                sampler.blocks[position], rng
            )
    cells, means = draw_leaves(sampler, draw, rng)
    draw.state.cells.update(cells)
    # Only the tuning of the missing values' proposals is needed again, and the rest is large.
    draw.state.tunings = [replace(tuning, root=np.empty((0, 0))) for tuning in draw.state.tunings]
    return replace(draw, means=means if model.finish is None else model.finish(model, draw.state, rng))


def draw_leaves(
    sampler: Sampler, draw: Draw, rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return missing values for the targets that no factor reads, and the means of discrete outcomes."""
    cells, means = {}, {}
    for position in sampler.model.leaves:
        block, name = sampler.blocks[position], sampler.model.factors[position].target
        if block.factor.family is None or block.factor.per_cluster:
            cells[name] = sampler.draw_leaf(position, rng)
        else:
            cells[name], mean = draw_outcome(block, rng, draw.outcome_models[name])
            if block.factor.family.discrete:
                means[name] = mean
    return cells, means


def _trace_names(model: SequentialModel) -> list[str]:
    names = []
    for factor, children in zip(model.factors, model.children, strict=True):
        if not children:
            names += [f"{factor.target} ~ {name}" for name in factor.columns.names[: factor.width]]
        elif len(factor.missing_rows):
            names += [f"mean of imputed {factor.target}", f"sd of imputed {factor.target}"]
    return names


def _monitor(sampler: Sampler) -> np.ndarray:
    """Return the standardised coefficients of the last factors, and the imputed values' means and sds."""
    parts = []
    for block, children in zip(sampler.blocks, sampler.model.children, strict=True):
        if not children:
            parts.append(block.regression.unpack(block.params)[0][0])
        elif len(block.factor.missing_rows):
            cells = block.cases.y[block.factor.missing_rows]
            mean = cells.sum() / len(cells)
            cells -= mean
            parts.append(np.array([mean, np.sqrt(cells @ cells / len(cells))]))
    return np.concatenate(parts)
