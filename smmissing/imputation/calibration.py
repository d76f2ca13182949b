"""Calibrating imputations to the analysis, so that they do not rest on the imputation model being true.

The bias of imputation is the gap between the true and the imputed scores of the analysis, summed over the
incomplete rows. Hiding observed values and imputing them again estimates it, once those rows are weighted by
their odds of being missing (Robins, Rotnitzky and Zhao 1994). Each imputation then closes a posterior draw
of the gap by the least change to its distribution: an exponential tilt along the scores (van der Laan and
Rubin 2006). The estimates are right if either the imputation model or the model of those odds is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.constants import golden_ratio

from smmissing.analysis.fit import Fit
from smmissing.data.design import ALL_ROWS
from smmissing.data.expression import Values
from smmissing.data.sampling import Sampling
from smmissing.imputation.score_variance import Hidden, optimism, root_of_shortfall, variance_and_shortfall
from smmissing.imputation.scores import Scorer
from smmissing.imputation.setup import CompletedFit, Setup
from smmissing.joint.response_odds import OddsFitter, Response, ResponseOdds
from smmissing.joint.ruled_variables import filters_of, is_ruled, open_rows
from smmissing.joint.sampling.impute import CHAINS, FEWEST_IMPUTATIONS, Draw, Run
from smmissing.joint.sampling.parameters import inverse_root
from smmissing.joint.sampling.redraw import Redrawer, Redrawn
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.tilting import tilted_chances, whitener_of
from smmissing.parallel import map_seeded

# A row that stands for many is hidden in this many imputations, or in more while the rows in all are cheap.
_REPEATS, _CHEAP_ROWS = 10, 100_000
_AVERAGED, _TASKS_AT_ONCE = 3, 8
_HIDDEN_PER_MISSING, _ALTERNATIVES = 1.5, 3
# Up to this many rows, a step of the sampler costs little more than on a few.
_STACKED_ROWS = 12_000
_MANY_ROWS = 10_000
_NEGLIGIBLE = 0.25  # in standard errors of the most affected contrast
# The prior sd of a gap, in standard errors for independent rows: at 1,000 rows, as a bias grows with the root
# of their number; and its cap. Clusters get the cap, since random effects leave out their trends and spreads.
# Past _MANY_ROWS a gap that matters shows by itself, and no prior is needed.
_USUAL_GAP, _WIDEST_PRIOR = 0.6, 1.25
_ROWS_FOR_GAP, _ROWS_IN_PART = 200_000, 60_000
# A gentle tilt moves a row's mean score by this many sds, and gives no candidate more than this chance.
_GENTLE_TILT, _GENTLE_CHANCE, _FEWEST_TILTED = 0.07, 0.8, 1000
_MOST_SCORES = 20_000_000
# Variables are hidden together if they are missing together in this share of the rows that lack either.
_TOGETHER = 0.6


class Turn(NamedTuple):
    """An imputation in which a `share` of the rows are hidden: a systematic sample that starts at `phase`."""

    draw: Draw
    phase: float
    share: float


class Measurement(NamedTuple):
    """The hidden `rows` of one turn with their `gaps`, and with clusters its `variance_and_shortfall`."""

    rows: np.ndarray
    gaps: np.ndarray
    variances: np.ndarray | None


class Tilt(NamedTuple):
    """The `chances` of each row's present values and of its alternatives, which `values` stacks."""

    rows: np.ndarray
    chances: np.ndarray
    values: dict[str, np.ndarray]
    steps: list[Redrawn]


@dataclass(frozen=True, eq=False)
class Calibrator:
    """Measures and moves the scores of imputations from `model`.

    Attributes
    ----------
    movable : tuple of str
        The targets that may be drawn again.
    sets : list of tuple
        The targets that are hidden together.
    odds : ResponseOdds
        The rows' odds of lacking each set.
    """

    model: SequentialModel
    scorer: Scorer
    movable: tuple[str, ...]
    sets: list[tuple[str, ...]]
    odds: ResponseOdds

    @property
    def sampling(self) -> Sampling:
        return self.scorer.analyse.analysis.sampling

    def _scorer_of(self, draw: Draw) -> Scorer:
        return (
            self.scorer if self.scorer.is_shared else self.scorer.refitted(self.model.fill(draw.state.cells))
        )

    def _missing(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {f.target: np.isnan(f.observed[rows]) for f in self.model.factors if f.target in self.movable}

    def _hide(self, turns: Sequence[Turn], rng: np.random.Generator) -> Iterator[tuple[Draw, Scorer, Hidden]]:
        """Hide values in each of `turns`, draw them again, and yield what that does to their scores."""
        picks = []
        for draw, phase, share in turns:
            odds = self.odds(self.model.fill(draw.state.cells))
            # Rows that stand for few others are sampled, and so are all those of very large data.
            chances = np.minimum(_HIDDEN_PER_MISSING * odds, 1) * (
                share * min(_ROWS_FOR_GAP / self.model.nobs, 1)
            )
            places = self._phases + phase % 1
            sets, rows = np.divmod(np.flatnonzero(places - (places >= 1) < chances), self.model.nobs)
            picks += [(draw, sets, rows, odds[sets, rows], chances[sets, rows])] * bool(len(rows))
        if not picks:
            return
        sets, first = np.concatenate([pick[1] for pick in picks]), 0
        hidden = {name: sets == number for number, names in enumerate(self.sets) for name in names}
        chain = Redrawer(self.model, [(draw, rows) for draw, _, rows, *_ in picks], hidden)
        chain.forget(rng)
        versions = [chain.start, *(chain.step(rng).values for _ in range(_AVERAGED))]
        shared = [self.scorer(chain.rows, each) for each in versions] if self.scorer.is_shared else []
        for draw, _, rows, odds, chances in picks:
            scorer, at, first = self._scorer_of(draw), slice(first, first + len(rows)), first + len(rows)
            true, *fresh = [scores[at] for scores in shared] or [
                scorer(rows, {name: column[at] for name, column in each.items()}) for each in versions
            ]
            losses = (true - np.array(fresh)) * self.sampling.row_weights[rows, None]
            yield draw, scorer, Hidden(rows, odds, chances, losses)

    def measure(self, turns: Sequence[Turn], rng: np.random.Generator) -> list[Measurement]:
        measurements = []
        with np.errstate(all="ignore"):
            for draw, scorer, hidden in self._hide(turns, rng):
                variances = None
                if self.sampling.groups is not None:
                    scores = scorer.of_all_rows(self.model.fill(draw.state.cells))
                    scores *= self.sampling.row_weights[:, None]
                    variances = variance_and_shortfall(self.sampling, scores, hidden)
                measurements.append(Measurement(hidden.rows, hidden.gaps, variances))
        return measurements

    @cached_property
    def _phases(self) -> np.ndarray:
        """Evenly spread numbers in [0, 1), by which the rows take turns to be hidden."""
        return (np.arange(len(self.sets) * self.model.nobs) * golden_ratio % 1).reshape(len(self.sets), -1)

    @cached_property
    def _incomplete(self) -> np.ndarray:
        return np.flatnonzero(np.any(list(self._missing(np.arange(self.model.nobs)).values()), axis=0))

    def moved(self, draw: Draw, change: np.ndarray, rng: np.random.Generator) -> Draw:
        """Return an imputation whose summed scores exceed those of `draw` by `change`, on average."""
        cells = {name: own.copy() for name, own in draw.state.cells.items()}
        means = {name: own.copy() for name, own in draw.means.items()}
        for rows, chances, values, steps in self._tilts(draw, change, rng):
            chosen = (np.cumsum(chances[:-1], axis=0) < rng.random(len(rows))).sum(axis=0)
            for name, is_missing in self._missing(rows).items():
                at = self.model.factors[self.model.position(name)].missing_rows.searchsorted(rows[is_missing])
                cells[name][at] = np.choose(chosen, values[name].reshape(len(chances), -1))[is_missing]
                if name in means:
                    candidates = np.concatenate([means[name][at], *(step.means[name] for step in steps)])
                    means[name][at] = np.choose(chosen[is_missing], candidates.reshape(len(chances), -1))
        return replace(draw, state=replace(draw.state, cells=cells), means=means)

    def _tilts(self, draw: Draw, change: np.ndarray, rng: np.random.Generator) -> Iterator[Tilt]:
        """Spread the change over a sample of the incomplete rows if it hardly tilts them, else over all."""
        rows, tilt = self._incomplete, partial(self._tilt, draw, self._scorer_of(draw), rng)
        size = np.linalg.norm(change @ whitener_of(self.scorer.spread)) * np.sqrt(self.model.nobs)
        if (enough := max(int(size / _GENTLE_TILT), _FEWEST_TILTED)) < min(len(rows) / 2, _ROWS_IN_PART):
            tried = tilt(np.sort(rng.choice(rows, enough, replace=False)), change)
            # A change that falls on a few rows, as in a rare level, needs them all.
            if tried.chances.max() < _GENTLE_CHANCE:
                yield tried
                return
        # Like parts, each small enough to hold with its alternatives.
        count = len(rows) // _ROWS_IN_PART + 1
        part = (rows * golden_ratio % 1 * count).astype(int)
        yield from (tilt(rows[part == number], change / count) for number in range(count))

    def _tilt(
        self, draw: Draw, scorer: Scorer, rng: np.random.Generator, rows: np.ndarray, change: np.ndarray
    ) -> Tilt:
        # The alternatives come from one step on copies of the rows, or from several steps on many rows.
        copies = _ALTERNATIVES if _ALTERNATIVES * len(rows) <= _STACKED_ROWS else 1
        with np.errstate(all="ignore"):
            stacked = np.tile(rows, copies)
            chain = Redrawer(self.model, [(draw, stacked)], self._missing(stacked))
            steps = [chain.step(rng) for _ in range(_ALTERNATIVES // copies)]
            values = {
                name: np.concatenate([own[: len(rows)], *(step.values[name] for step in steps)])
                for name, own in chain.start.items()
            }
            scores = scorer(np.tile(rows, _ALTERNATIVES + 1), values)
            scores = scores.reshape(_ALTERNATIVES + 1, len(rows), -1)
            return Tilt(rows, tilted_chances(scores, self.sampling.row_weights[rows], change), values, steps)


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
        gaps = (each.gaps.sum(axis=0) for each in own.measure([Turn(draw, rng.random(), 1.0)], rng))
        return own.moved(draw, self.shrinkage @ sum(gaps, np.zeros_like(self.estimate)), rng)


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
    hidden = _HIDDEN_PER_MISSING * odds.is_missing.sum()
    share = min(max(_REPEATS, _CHEAP_ROWS / hidden) / len(draws), 1)
    # In large data the first few imputations are enough to show that there is no gap.
    few = len(draws) // 3 if model.nobs > _MANY_ROWS else len(draws)
    places = np.argsort(np.arange(len(draws)) % 3, kind="stable") / len(draws)
    turns = [Turn(draw, first_phase + place, share) for draw, place in zip(draws, places, strict=True)]
    size = max(int(_STACKED_ROWS / (share * hidden)), 1)
    total = np.zeros((model.nobs, len(scorer.spread)), order="F")
    variances = []
    for first, last in dict.fromkeys([(0, few), (few % len(turns), len(turns))]):
        batches = [turns[start : min(start + size, last)] for start in range(first, last, size)]
        for wave in (
            batches[start : start + _TASKS_AT_ONCE] for start in range(0, len(batches), _TASKS_AT_ONCE)
        ):
            for batch in map_seeded(
                calibrator.measure, wave, seeds, n_jobs=n_jobs, progress=progress, label="calibrating"
            ):
                variances += [each.variances for each in batch if each.variances is not None]
                rows = np.concatenate([np.zeros(0, dtype=np.intp), *(each.rows for each in batch)])
                for k, whole in enumerate(total.T if batch else ()):
                    whole += np.bincount(
                        rows, np.concatenate([each.gaps[:, k] for each in batch]), len(whole)
                    )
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
