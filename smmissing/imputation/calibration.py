"""Calibrating imputations to the analysis, so that they do not rest on the imputation model being true.

The bias of imputation is the gap between the true and the imputed scores of the analysis, summed over the
incomplete rows. Hiding observed values and imputing them again estimates it, once those rows are weighted by
their odds of being missing (Robins, Rotnitzky and Zhao 1994). Each imputation then closes a posterior draw
of the gap by the least change to its distribution: an exponential tilt along the scores (van der Laan and
Rubin 2006). The estimates are right if either the imputation model or the model of those odds is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from smmissing.analysis.fit import Fit
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.imputation.calibrator import HIDDEN_PER_MISSING, STACKED_ROWS, Calibrator, Turn
from smmissing.imputation.score_variance import optimism, root_of_shortfall
from smmissing.imputation.scores import Scorer
from smmissing.imputation.setup import CompletedFit, Setup
from smmissing.joint.response_odds import OddsFitter, Response
from smmissing.joint.ruled_variables import filters_of, is_ruled, open_rows
from smmissing.joint.sampling.impute import CHAINS, FEWEST_IMPUTATIONS, Draw, Run
from smmissing.joint.sampling.parameters import inverse_root
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.tilting import whitener_of
from smmissing.parallel import map_seeded

# A row that stands for many is hidden in this many imputations, or in more while the rows in all are cheap.
_REPEATS, _CHEAP_ROWS = 10, 100_000
_TASKS_AT_ONCE = 8
_MANY_ROWS = 10_000
_NEGLIGIBLE = 0.25  # in standard errors of the most affected contrast
# The prior sd of a gap, in standard errors for independent rows: at 1,000 rows, as a bias grows with the root
# of their number; and its cap. Clusters get the cap, since random effects leave out their trends and spreads.
# Past _MANY_ROWS a gap that matters shows by itself, and no prior is needed.
_USUAL_GAP, _WIDEST_PRIOR = 0.6, 1.25
_MOST_SCORES = 20_000_000
# Variables are hidden together if they are missing together in this share of the rows that lack either.
_TOGETHER = 0.6


@dataclass(frozen=True, eq=False)
class Calibration:
    """The gap's posterior, with mean ``shrinkage @ estimate`` and covariance ``root @ root.T``."""

    calibrator: Calibrator
    estimate: np.ndarray
    shrinkage: np.ndarray
    root: np.ndarray

    def gaps(self, count: int, seeds: np.random.SeedSequence) -> np.ndarray:
        """Draw gaps for `count` imputations. Their mean and their spread have no Monte Carlo error."""
        noise = np.random.default_rng(seeds.spawn(1)[0]).standard_normal((count, self.root.shape[1]))
        left, _, right = np.linalg.svd(noise - noise.mean(axis=0), full_matrices=False)
        # The nearest sample with unit covariance; or if it is too small for that, with the same trace.
        noise = left[:, : count - 1] @ right[: count - 1] * np.sqrt(max(count - 1, noise.shape[1]))
        return self.shrinkage @ self.estimate + noise @ self.root.T

    def on_resample(
        self,
        model: SequentialModel,
        analyse: CompletedFit,
        rows: np.ndarray,
        draw: Draw,
        rng: np.random.Generator,
    ) -> Draw:
        """Calibrate an imputation of the bootstrap resample `rows` by its own gap, shrunk alike."""
        if not self.shrinkage.any():
            return draw
        whole = self.calibrator
        scorer = whole.scorer.on_resample(analyse, rows, model.fill(draw.state.cells))
        own = replace(whole, model=model, scorer=scorer, odds=whole.odds.take(rows))
        return own.moved(draw, self.shrinkage @ own.gap(Turn(draw, rng.random(), 1.0), rng), rng)


def _movable(setup: Setup) -> tuple[str, ...]:
    """Return the targets to calibrate: none if the user has named every model."""
    plan = setup.plan
    if plan.finish is not None or setup.translate.lengthen is not None:
        return ()
    named = [node.law != "auto" for node in plan.nodes if isinstance(node.law, str)]
    if named and all(named):
        return ()
    # A filter cannot be hidden apart from the answers that give it away.
    filters = {name for node in plan.nodes for name in filters_of(plan.source, node.name)}
    filters.update(name for condition in plan.source.evidence.values() for name in condition.inputs)
    return tuple(
        node.name
        for node in plan.nodes
        if plan.is_incomplete(node.name)
        and not node.per_cluster
        and node.name not in filters
        and not any(node.name in tie.names for tie in plan.ties)
        and (node.law == "auto" if isinstance(node.law, str) else node.may_add_terms)
    )


def _responses(
    setup: Setup, model: SequentialModel, targets: Sequence[str], completed: Values
) -> dict[tuple[str, ...], Response]:
    """Group the `targets` that go missing together, and return what each group's odds of that rest on."""
    source, analysis = setup.plan.source, setup.analysis
    groups: dict[tuple[str, ...], np.ndarray] = {}
    for name in targets:
        own = source.variable(name).missing
        joined = next((k for k, v in groups.items() if (own & v).sum() > _TOGETHER * (own | v).sum()), ())
        if any(is_ruled(source.variable(each)) for each in (name, *joined)):
            joined = ()
        groups[(*joined, name)] = own | groups.pop(joined, False)
    read = [name for factor in model.factors for name in (factor.target, *factor.parents)]
    variables = [source.variable(name) for name in dict.fromkeys([*analysis.variables, *read])]
    variables = [v for v in variables if v.name in completed or not v.missing.any()]
    variables = [v for v in variables if v.name not in source.evidence]
    weights = {
        names: analysis.sampling.row_weights * open_rows(source, names[0], completed) for names in groups
    }
    return {
        names: Response(missing, weights[names], [v.name for v in variables if v.name not in names])
        for names, missing in groups.items()
        if weights[names] @ missing and weights[names] @ ~missing
    }


def calibrate(
    setup: Setup,
    analyse: CompletedFit,
    fit: Fit,
    run: Run,
    seeds: np.random.SeedSequence,
    n_jobs: int | None,
    progress: bool | None,
) -> Calibration | None:
    """Estimate the gap in the imputations of `run`, of which `fit` is the first's, or return None."""
    if (scorer := Scorer.of(setup, analyse, fit)) is None:
        return None
    movable, model = _movable(setup), run.model
    completed = model.fill(run.draws[0].state.cells)
    targets = [name for name in movable if name not in setup.analysis.auxiliary]
    if not targets or not (responses := _responses(setup, model, targets, completed)):
        return None
    outcomes = {name for name in setup.analysis.variables if name not in setup.analysis.covariates}
    outcomes |= {node.name for node in setup.plan.nodes if node.is_outcome}
    odds = OddsFitter(setup.plan.source.variable, outcomes).fit(list(responses.values()), completed)
    calibrator, sampling = (
        Calibrator(model, scorer, movable, list(responses), odds),
        analyse.analysis.sampling,
    )
    unexplained = _unexplained(model, run.draws[:CHAINS])
    draws, first_phase = run.draws[:FEWEST_IMPUTATIONS], np.random.default_rng(seeds.spawn(1)[0]).random()
    hidden = HIDDEN_PER_MISSING * odds.is_missing.sum()
    share = min(max(_REPEATS, _CHEAP_ROWS / hidden) / len(draws), 1)
    # In large data the first few imputations are enough to show that there is no gap.
    few = len(draws) // 3 if model.nobs > _MANY_ROWS else len(draws)
    places = np.argsort(np.arange(len(draws)) % 3, kind="stable") / len(draws)
    turns = [Turn(draw, first_phase + place, share) for draw, place in zip(draws, places, strict=True)]
    size = max(int(STACKED_ROWS / (share * hidden)), 1)
    total = np.zeros((model.nobs, len(scorer.spread)), order="F")
    variances = []
    for first, last in dict.fromkeys([(0, few), (few % len(turns), len(turns))]):
        batches = [turns[start : min(start + size, last)] for start in range(first, last, size)]
        for wave in (
            batches[start : start + _TASKS_AT_ONCE] for start in range(0, len(batches), _TASKS_AT_ONCE)
        ):
            found = map_seeded(
                calibrator.measure, wave, seeds, n_jobs=n_jobs, progress=progress, label="calibrating"
            )
            for rows, gaps, own in chain.from_iterable(found):
                if own is not None:
                    variances.append(own)
                for whole, part in zip(total.T, gaps.T, strict=True):
                    whole += np.bincount(rows, part, len(whole))
        # In place, since the gaps can be the largest array of all.
        total -= (mean := total.mean(axis=0))
        noise = sampling.meat(unexplained(total)) / last**2
        total += mean
        if (calibration := _shrunk(calibrator, total.sum(axis=0) / last, noise, last == len(turns))) is None:
            break
    if not variances:
        return calibration
    variance, shortfall = np.mean(variances, axis=0)
    root = root_of_shortfall(variance, shortfall * optimism(model, targets), sampling.df(np.inf))
    if not root.size:
        return calibration
    calibration = calibration or Calibration(calibrator, 0 * variance[0], 0 * variance, root[:, :0])
    return replace(calibration, root=np.hstack([calibration.root, root]))


def _shrunk(
    calibrator: Calibrator, estimate: np.ndarray, noise: np.ndarray, is_final: bool
) -> Calibration | None:
    """Return the gap, shrunk towards zero by how clearly it shows above `noise`, or None if it is negligible.

    In a sample of modest size a gap that matters can pass for chance. So a normal prior, as wide as gaps are
    in real data, sets a floor under the share that is kept.
    """
    spread = calibrator.scorer.spread
    whitener = whitener_of(spread)
    variances, axes = np.linalg.eigh(whitener.T @ noise @ whitener)
    variances, whitener = np.maximum(variances, 0), whitener @ axes
    squares = np.square(estimate @ whitener)
    # The size that chance gives, and in the end one standard deviation more.
    chance = variances.sum() + is_final * np.sqrt(2 * variances @ variances)
    shown = 1 - (chance / squares.sum()) ** 2 if squares.sum() > max(chance, _NEGLIGIBLE**2) else 0.0
    model = calibrator.model
    usual = _USUAL_GAP**2 * model.nobs / 1000 if model.groups is None else np.inf
    prior = min(usual, _WIDEST_PRIOR**2) * (model.nobs <= _MANY_ROWS)
    kept = np.maximum(shown, prior / (prior + variances + 1e-12))
    if not (shown or (kept**2 * squares + kept * variances).max(initial=0) > _NEGLIGIBLE**2):
        return None
    back = spread @ whitener
    return Calibration(calibrator, estimate, back * kept @ whitener.T, back * np.sqrt(kept * variances))


def _unexplained(model: SequentialModel, draws: Sequence[Draw]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that takes from the rows' gaps what the model's mean scores in `draws` predict.

    Fitting the model removes that part from their sum (Newey 1985). Where the scores are too many to hold,
    the gap seems noisier than it is, and is shrunk more.
    """
    sizes = [len(params) for params in draws[0].state.params]
    if model.nobs * sum(sizes) > _MOST_SCORES or model.nobs <= 2 * sum(sizes):
        return lambda gaps: gaps
    scores = np.zeros((sum(sizes), model.nobs))
    for draw in draws:
        completed = model.fill(draw.state.cells)
        for position, total in enumerate(np.split(scores, np.cumsum(sizes[:-1], dtype=int))):
            factor = model.factors[position]
            cases = factor.cases(ALL_ROWS, completed, model.fitting_weights(position))
            cases = cases._replace(offset=draw.state.offsets(model, position, ALL_ROWS, completed))
            with np.errstate(all="ignore"):
                own = factor.regression.scores(draw.state.params[position], cases)
                own *= cases.weights
            own[:, cases.weights == 0] = 0
            total += own
    scores -= scores.mean(axis=1, keepdims=True)
    products = scores @ scores.T
    products[np.diag_indices_from(products)] *= 1 + 1e-9
    root, spare = inverse_root(products + 1e-300 * np.eye(len(scores))), 1 - len(scores) / model.nobs
    return lambda gaps: (gaps - scores.T @ (root @ (root.T @ (scores @ gaps)))) / np.sqrt(spare)
