"""One chained equation: a column's model given other columns, and its draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np

from smmissing.numerics.chained.basis import Column, Frame, Term, least_squares
from smmissing.numerics.chained.cluster_effects import (
    Clusters,
    draw_cluster_effects,
    spread_terms,
    varying_slopes,
)
from smmissing.numerics.chained.draws import BracketedNormal, Donors, Matching, SequentialLogits
from smmissing.numerics.chained.passive import Reweighted
from smmissing.numerics.chained.selection import choose_terms

# A number with this few values gets a regression for each, if every slope has this many rows.
_FEW_VALUES, _ROWS_PER_SLOPE = 8, 20
_ROWS_TO_CHOOSE_ON = 10_000
# The commonest levels of a nominal column have cluster effects, and guide the choice of terms.
_MOST_TARGETS = 8
_ATTEMPTS, _STEPS_TO_COMPARE = 50, 15

Sampler = Matching | Reweighted | SequentialLogits | BracketedNormal
#: A level, and what to add to its log-odds for each recipient.
LevelShift = tuple[float, np.ndarray]


class Allowed(Protocol):
    """What each row's missing value may be."""

    @property
    def lower(self) -> np.ndarray: ...
    @property
    def upper(self) -> np.ndarray: ...
    @property
    def start(self) -> np.ndarray: ...
    def contains(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class FilterEvidence:
    """A question that a filter guards, as evidence about the filter in the rows `unknown` that lack it.

    A row with an answer passed the filter. So a row without one passed it less often than its other columns
    suggest, by the chance that those who pass leave the question blank.
    """

    unknown: np.ndarray
    answered: np.ndarray
    passes: Callable[[Frame, np.ndarray, np.ndarray], np.ndarray]

    def chance_of_blank(self, frame: Frame, rows: np.ndarray, cells: np.ndarray) -> float:
        """Estimate that chance from `cells`, drawn for `rows` without regard to any answer."""
        passed = (self.passes(frame, rows, cells) & self.unknown[rows]).sum()
        return float(np.clip(1 - self.answered[rows].sum() / max(passed, 1), 0.02, 1))


class Memory(NamedTuple):
    """What a chain keeps of an equation from one sweep to the next."""

    slopes: np.ndarray | None = None
    ratios: Sequence[np.ndarray | None] = (None,) * _MOST_TARGETS


@dataclass(frozen=True, eq=False)
class Equation:
    """The model of the column at `position`, fitted to the rows `fitted` and drawn for `recipients`.

    Attributes
    ----------
    selected : sequence of Term
        Curves and products, beside the main effects of `predictors`.
    written : callable or None
        Gives the terms of the user's `formula` on all rows, in place of both.
    derive : callable or None
        Gives features of the columns that are derived from this one, in some rows and at some values of it.
    is_bracketed : bool
        Whether to draw from a normal regression within `limits`: of the logarithm if `is_log` (None leaves
        that to `revised`), and rounded if `is_whole`. Recipients with a bracket are among the `fitted` rows.
    per_cluster : bool
        Whether the column has one value in each cluster. `fitted` then has one row of each.
    random_slopes : list of int
        Positions in the design.
    """

    position: int
    predictors: Sequence[int]
    fitted: np.ndarray
    recipients: np.ndarray
    donors: Donors
    selected: Sequence[Term] = ()
    written: Callable[[Frame], np.ndarray] | None = None
    formula: str | None = None
    limits: Allowed | None = None
    derive: Callable[[Frame, np.ndarray, np.ndarray], np.ndarray] | None = None
    follow_ups: Sequence[FilterEvidence] = ()
    is_bracketed: bool = False
    is_log: bool | None = None
    is_whole: bool = False
    clusters: Clusters | None = None
    per_cluster: bool = False
    random_slopes: Sequence[int] = ()

    def levels(self, columns: Sequence[Column]) -> np.ndarray | None:
        """Return the values in the order in which they are decided, unless the column is continuous."""
        column = self.donors.column
        if self.is_bracketed:
            return None
        if column.is_discrete:
            return column.rarest_first
        slopes = (len(column.distinct) - 1) * (1 + sum(len(columns[k].main) for k in self.predictors))
        is_few = len(column.distinct) <= _FEW_VALUES and len(self.fitted) >= _ROWS_PER_SLOPE * slopes
        return column.distinct if is_few else None

    @cached_property
    def _indicators(self) -> np.ndarray:
        levels = self.donors.column.rarest_first[-1 - _MOST_TARGETS : -1]
        return (self.donors.values == levels[:, None]).astype(np.float32)

    def _targets(self, frame: Frame) -> np.ndarray:
        """Return the column as one or more numbers, with shape (targets, fitted rows)."""
        if self.is_bracketed:
            values = frame.values[self.position][self.fitted]
            return Column(values).scores(values).astype(np.float32)[None]
        return self._indicators if self.donors.column.is_discrete else self.donors.target[None]

    def terms(self, frame: Frame) -> list[Term]:
        return [*frame.main_terms(self.predictors), *self.selected]

    def designs(
        self, frame: Frame, memory: Memory, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, Memory]:
        """Return the design of the fitted rows and of the recipients, with any cluster effects drawn anew."""
        terms, clusters = self.terms(frame), self.clusters
        if clusters is None and self.written is None:
            return frame.design(terms, self.fitted), frame.design(terms, self.recipients), memory
        design = frame.design(terms) if self.written is None else self.written(frame)
        if clusters is not None and self.per_cluster:
            design = clusters.means(design)
        elif clusters is not None:
            n_main, slopes = len(design) - len(self.selected), list(self.random_slopes)
            spreads = spread_terms(design[slopes], clusters)
            design, means = np.vstack([design, spreads]), clusters.means(design[1:n_main])
            drawn = [
                draw_cluster_effects(design, means, slopes, self.fitted, target, clusters, ratio, rng)
                for target, ratio in zip(self._targets(frame), memory.ratios, strict=False)
            ]
            effects = [effect / (effect.std() or np.float32(1)) for effect, _ in drawn]
            design = np.vstack(
                [design[:n_main], spreads, *effects, design[n_main : len(design) - len(spreads)]]
            )
            memory = memory._replace(ratios=[ratio for _, ratio in drawn])
        return design.take(self.fitted, axis=1), design.take(self.recipients, axis=1), memory

    def fit(
        self, frame: Frame, design: np.ndarray, rng: np.random.Generator, start: np.ndarray | None = None
    ) -> Sampler:
        """Return the model under one draw of its parameters."""
        if self.is_bracketed:
            return BracketedNormal(design, frame.values[self.position][self.fitted], bool(self.is_log), rng)
        if (levels := self.levels(frame.columns)) is not None:
            n_main = len(design) - len(self.selected)
            return SequentialLogits(design, self.donors.values, levels, n_main, rng, start)
        if self.derive is None or self.written is not None or self.per_cluster:
            return Matching(design, self.donors, rng)
        return Reweighted(design, self.donors, partial(self.derive, frame), self.fitted, rng)

    def draw(
        self, frame: Frame, memory: Memory, rng: np.random.Generator, shift: LevelShift | None = None
    ) -> tuple[np.ndarray, Memory]:
        """Fit the model again, and return new values for the recipients."""
        design, wanted, memory = self.designs(frame, memory, rng)
        model = self.fit(frame, design, rng, memory.slopes)
        slopes = model.slopes if isinstance(model, SequentialLogits) else None
        return self.draw_from(model, frame, wanted, rng, shift), memory._replace(slopes=slopes)

    def draw_from(
        self,
        model: Sampler,
        frame: Frame,
        wanted: np.ndarray,
        rng: np.random.Generator,
        shift: LevelShift | None = None,
    ) -> np.ndarray:
        """Return values for the recipients, whose design is `wanted`."""
        rows, limits = self.recipients, self.limits
        attempt = partial(self._attempt, model, wanted, shift, rng)
        cells = attempt(slice(None), limits)
        if limits is not None:
            free = attempt(slice(None), None) if self.follow_ups and not self.is_bracketed else cells
            blanks = [each.chance_of_blank(frame, rows, free) for each in self.follow_ups]
            # Rejection sampling. A row that runs out of attempts keeps a value that is known to be allowed.
            refused = np.arange(len(rows))
            for _ in range(_ATTEMPTS):
                at, tried = rows[refused], cells[refused]
                chance = limits.contains(tried, at) * 1.0
                for each, blank in zip(self.follow_ups, blanks, strict=True):
                    chance[each.passes(frame, at, tried) & each.unknown[at] & ~each.answered[at]] *= blank
                if not len(refused := refused[rng.random(len(at)) >= chance]):
                    break
                cells[refused] = attempt(refused, limits)
            outside = ~limits.contains(cells, rows) & ~np.isnan(limits.start[rows])
            cells[outside] = limits.start[rows[outside]]
        if self.clusters is not None and self.per_cluster:
            _, first, cluster = np.unique(self.clusters.codes[rows], return_index=True, return_inverse=True)
            cells = cells[first][cluster]
        return cells

    def _attempt(
        self,
        model: Sampler,
        wanted: np.ndarray,
        shift: LevelShift | None,
        rng: np.random.Generator,
        which: np.ndarray | slice,
        limits: Allowed | None,
    ) -> np.ndarray:
        """Draw for some of the recipients, within `limits` if the model can see to that."""
        design, rows = wanted[:, which], self.recipients[which]
        if isinstance(model, Matching):
            return model.draw(design, rng)
        if isinstance(model, Reweighted):
            return model.draw(design, rows, rng)
        if isinstance(model, SequentialLogits):
            levels = model.levels[:, None]
            odds = 1.0 if shift is None else np.exp((levels == shift[0]) * shift[1][which].clip(-200, 200))
            return model.draw(design, rng, odds if limits is None else odds * limits.contains(levels, rows))
        assert limits is not None
        lower, upper = limits.lower[rows], limits.upper[rows]
        cells = model.draw(design, rng, lower, upper)
        whole = cells.round().clip(np.ceil(lower), np.floor(upper))
        is_defined = (whole + model.shift > 0) | (not model.is_log)
        return np.where(self.is_whole & (whole >= lower) & is_defined, whole, cells)

    def _with_scale(self, frame: Frame, design: np.ndarray, rng: np.random.Generator) -> Equation:
        """Choose between a bracketed column and its logarithm, by the likelihood of what was recorded."""
        assert self.limits is not None
        values, is_open = frame.values[self.position][self.fitted], np.isin(self.fitted, self.recipients)
        lower, upper = (
            np.where(is_open, end[self.fitted], values) for end in (self.limits.lower, self.limits.upper)
        )
        if lower.min() < 0 or values.max() <= 0:
            return replace(self, is_log=False)
        likelihoods = []
        for is_log in (False, True):
            for _ in range(_STEPS_TO_COMPARE):
                model = BracketedNormal(design, values, is_log, rng)
                values[is_open] = model.draw(design[:, is_open], rng, lower[is_open], upper[is_open])
            likelihoods.append(model.log_likelihood(design, lower, upper))
        return replace(self, is_log=likelihoods[1] > likelihoods[0])

    def revised(self, frame: Frame, rng: np.random.Generator) -> tuple[Equation, float]:
        """Choose the terms, the scale and the random slopes. Also return the share of variance explained."""
        if len(self.donors.column.distinct) < 2:
            return self, 0.0
        plain, size = replace(self, selected=(), random_slopes=()), len(self.fitted)
        if self.clusters is not None and not self.per_cluster:
            design = frame.design(plain.terms(frame)) if self.written is None else self.written(frame)
            own, target = self.clusters.take(self.fitted), self._targets(frame)[-1]
            slopes = varying_slopes(design.take(self.fitted, axis=1), len(design), target, own)
            plain = replace(plain, random_slopes=slopes)
        sample = np.sort(rng.permutation(size)[: max(_ROWS_TO_CHOOSE_ON, min(size // 5, 50_000))])
        part, column = frame.take(self.fitted[sample]), self.donors.column
        forced = plain.designs(frame, Memory(), rng)[0]
        if self.is_bracketed and self.is_log is None:
            plain = plain._with_scale(frame, forced, rng)
        forced = forced.take(sample, axis=1)
        targets = plain._targets(frame)[:, sample]
        if self.written is None and not self.per_cluster:
            guides = targets
            if not column.is_discrete:
                guides = np.vstack([targets, np.abs(targets - least_squares(forced, targets) @ forced)])
            worth = 4 * (size - column.counts.max()) / len(targets) if column.is_discrete else size
            selected = choose_terms(part, self.predictors, forced, guides, min(worth, size))
            plain = replace(plain, selected=selected)
        design = np.vstack([forced, part.design(plain.selected)])
        fitted = least_squares(design, targets) @ design
        spare = max(len(sample) - len(design), 1) / len(sample)
        explained = 1 - np.square(targets - fitted).mean(axis=1).sum() / spare / (
            targets.var(axis=1).sum() + 1e-9
        )
        if column.is_discrete or self.is_bracketed:
            return plain, explained
        # Sums and cluster effects are additive on the raw scale. Both scales are judged in normal scores.
        other = replace(plain, donors=replace(self.donors, is_raw=not self.donors.is_raw))
        if self.clusters is not None:
            design[: len(forced)] = replace(other, selected=()).designs(frame, Memory(), rng)[0][:, sample]
        errors = [
            np.abs(column.scores(donors.nearest(means)) - column.scores(donors.values[sample])).mean()
            * (1 + 0.02 * donors.is_raw)
            for donors, means in (
                (self.donors, fitted[0]),
                (other.donors, least_squares(design, other.donors.target[sample]) @ design),
            )
        ]
        return (other if errors[1] < errors[0] else plain), explained
