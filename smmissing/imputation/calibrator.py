"""Measuring the gap in imputations' scores by hiding observed values, and closing it by a tilt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.constants import golden_ratio

from smmissing.data.sampling import Sampling
from smmissing.imputation.score_variance import Hidden, variance_and_shortfall
from smmissing.imputation.scores import Scorer
from smmissing.joint.response_odds import ResponseOdds
from smmissing.joint.sampling.impute import Draw
from smmissing.joint.sampling.redraw import Redrawer, Redrawn
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.tilting import tilted_chances, whitener_of

HIDDEN_PER_MISSING = 1.5
#: Up to this many rows, a step of the sampler costs little more than on a few.
STACKED_ROWS = 12_000
_AVERAGED, _ALTERNATIVES = 3, 3
_ROWS_FOR_GAP, _ROWS_IN_PART = 200_000, 60_000
# A gentle tilt moves a row's mean score by this many sds, and gives no candidate more than this chance.
_GENTLE_TILT, _GENTLE_CHANCE, _FEWEST_TILTED = 0.07, 0.8, 1000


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
    """The `chances` of each row's present values and of its alternatives, which `values` stacks.

    `change` is what they add to the summed scores, on average.
    """

    rows: np.ndarray
    chances: np.ndarray
    values: dict[str, np.ndarray]
    steps: list[Redrawn]
    change: np.ndarray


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
            chances = np.minimum(HIDDEN_PER_MISSING * odds, 1) * (
                share * min(_ROWS_FOR_GAP / self.model.nobs, 1)
            )
            places = self._phases + phase % 1
            sets, rows = np.divmod(np.flatnonzero(places - (places >= 1) < chances), self.model.nobs)
            if len(rows):
                picks.append((draw, sets, rows, odds[sets, rows], chances[sets, rows]))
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

    def gap(self, turn: Turn, rng: np.random.Generator) -> np.ndarray:
        """Return the whole gap in one turn, without the cost of its variances."""
        with np.errstate(all="ignore"):
            gaps = (hidden.gaps.sum(axis=0) for _, _, hidden in self._hide([turn], rng))
            return sum(gaps, np.zeros(len(self.scorer.spread)))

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
        for rows, chances, values, steps, _ in self._tilts(draw, change, rng):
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
        size = np.linalg.norm(change @ (whitener := whitener_of(self.scorer.spread)))
        enough = max(int(size * np.sqrt(self.model.nobs) / _GENTLE_TILT), _FEWEST_TILTED)
        if enough < min(len(rows) / 2, _ROWS_IN_PART):
            tried = tilt(np.sort(rng.choice(rows, enough, replace=False)), change)
            # A change that falls on a few rows, as in a rare level, needs them all.
            is_met = np.linalg.norm((tried.change - change) @ whitener) <= size / 10
            if is_met and tried.chances.max() < _GENTLE_CHANCE:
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
        copies = _ALTERNATIVES if _ALTERNATIVES * len(rows) <= STACKED_ROWS else 1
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
            chances = tilted_chances(scores, weights := self.sampling.row_weights[rows], change)
            reached = np.tensordot((chances - 1 / len(chances)) * weights, scores)
        return Tilt(rows, chances, values, steps, reached)
