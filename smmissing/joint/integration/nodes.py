"""Adaptive quadrature over each incomplete row's missing values (Naylor and Smith 1982)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from smmissing.joint.integration.unknowns import Unknowns
from smmissing.numerics.quadrature import ROUGH, TEXTURES, Rule, ladder, log_normal

NODES_AT_ONCE = 2**15
_UNITS_PER_SECTION = 2**14
_MOST_ADAPTATIONS = 30
_NEGLIGIBLE = -23.0  # log of the share of its row below which a node is dropped
# Errors of these rules cancel between rows, so they move an estimate by about this many standard errors.
_TOLERANCES = {"grid": 2e-3, "sobol": 4e-2}
_DEFENCE = 0.25
Params = Sequence[np.ndarray]


class Nodes(NamedTuple):
    """Completions of `rows`. Node i belongs to ``rows[owner[i]]``, and a row's masses sum to its integral."""

    rows: np.ndarray
    owner: np.ndarray
    values: dict[str, np.ndarray]
    log_mass: np.ndarray


class Moments(NamedTuple):
    """Each unit's log integral, its moments in the rule's coordinates, and its weights' evenness."""

    log_mass: np.ndarray
    mean: np.ndarray
    cov: np.ndarray
    evenness: np.ndarray

    def take(self, units: np.ndarray) -> Moments:
        return Moments(*(part[units] for part in self))

    def put(self, units: np.ndarray, other: Moments) -> None:
        for mine, theirs in zip(self, other, strict=True):
            mine[units] = theirs


def normalise(logs: np.ndarray, owner: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each entry's share of its owner's total, and the log totals. `owner` is sorted."""
    top = np.full(count, -np.inf)
    starts = np.flatnonzero(np.diff(owner, prepend=-1))
    top[owner[starts]] = np.maximum.reduceat(logs, starts)
    masses = np.exp(logs - np.where(np.isfinite(top), top, 0)[owner])
    totals = np.bincount(owner, masses, count)
    return masses / np.maximum(totals, 1)[owner], top + np.log(totals)


@dataclass(frozen=True, eq=False)
class Section:
    """Rows that integrate equally many values, with a rule fitted to each of their discrete combinations.

    Attributes
    ----------
    mean, root : ndarray
        For each unit, a rule's point t stands for the normal scores ``mean + root @ t``.
    level : ndarray
        Each unit's rule on the ladder.
    correction : ndarray
        What the next finer rule adds to each unit's log integral.
    error : float
        The sum of the squared errors of the rows' log integrals and first two moments.
    """

    unknowns: Unknowns
    rows: np.ndarray
    texture: int
    tolerance: float
    mean: np.ndarray
    root: np.ndarray
    level: np.ndarray
    correction: np.ndarray
    error: float = 0.0

    @property
    def dimensions(self) -> int:
        return self.mean.shape[1]

    @property
    def rules(self) -> tuple[Rule, ...]:
        return ladder(self.dimensions, self.texture)

    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each unit's position in `rows`, and the number of its combination."""
        counts = self.unknowns.combinations[self.rows]
        owner = np.arange(len(counts)).repeat(counts)
        return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]

    def _evaluate(
        self, params: Params, units: np.ndarray, levels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Rule, np.ndarray, dict[str, np.ndarray], np.ndarray]]:
        """Yield positions in `units` with their rule, its points, the values there and their log masses."""
        owner, combinations = self._units()
        for level in np.unique(levels):
            rule, alike = self.rules[level], np.flatnonzero(levels == level)
            for part in np.array_split(alike, min(-(-len(alike) * len(rule) // NODES_AT_ONCE), len(alike))):
                chosen = units[part]
                rows, root = self.rows[owner[chosen]], self.root[chosen]
                points = rule.for_rows(rows)
                scores = self.mean[chosen, None] + np.einsum("uab,upb->upa", root, points)
                values, logs = self.unknowns.realise(params, rows, combinations[chosen], scores)
                logs += rule.log_volumes + log_normal(scores)
                logs += np.log(np.einsum("uaa->ua", root)).sum(axis=1)[:, None]
                yield part, rule, points, values, logs

    def _moments(self, params: Params, units: np.ndarray, finer: int = 0) -> tuple[Moments, Moments]:
        """Return the moments of `units`, and those by which to move their rules."""
        count, d = len(units), self.dimensions
        found, guide = (
            Moments(np.empty(count), np.empty((count, d)), np.empty((count, d, d)), np.empty(count))
            for _ in range(2)
        )
        for part, rule, points, _, logs in self._evaluate(params, units, self.level[units] + finer):
            own = rule.log_volumes + log_normal(points)
            moments = _weigh(points, logs, own)
            found.put(part, moments)
            guide.put(part, moments)
            # In several dimensions a few points that take all the weight show nothing of the shape.
            uneven = np.flatnonzero((moments.evenness < 0.25) & (rule.kind != "hermite" and d > 1))
            for power in 0.5 ** np.arange(1, 16 * (not finer)):
                if not len(uneven):
                    break
                tempered = own[uneven] + power * (logs[uneven] - own[uneven])
                moments = _weigh(points[uneven], tempered, own[uneven])
                guide.put(part[uneven], moments)
                uneven = uneven[moments.evenness < 0.25]
        return found, guide

    def adapted(self, params: Params) -> Section:
        """Return the section with each rule matched to its integrand at `params`, and made fine enough."""
        if not self.dimensions:
            return self
        section = replace(self, mean=self.mean.copy(), root=self.root.copy(), level=self.level.copy())
        units = np.arange(len(self.level))
        moments, guide = section._moments(params, units)
        for _ in range(_MOST_ADAPTATIONS):
            if not len(units := section._move(units, guide)):
                break
            found, guide = section._moments(params, units)
            moments.put(units, found)
        correction, errors = section._refine(params, moments)
        return replace(section, correction=correction, error=float(errors @ errors))

    def _move(self, units: np.ndarray, guide: Moments) -> np.ndarray:
        """Match the rules of `units` to these moments where they differ, and return the units that moved."""
        identity, shift, first = np.eye(self.dimensions), guide.mean, self.rules[0]
        if self.texture >= ROUGH and self.dimensions == 1:
            # A grid that closed in on one peak could lose another, so it only ever widens.
            moved = np.abs(shift[:, 0]) + 3 * np.sqrt(guide.cov[:, 0, 0]) > 0.8 * first.points.max()
            self.root[units[moved]] *= 1.3
            return units[moved]
        # When few points carry the weight, the rule must stay wide enough to find what lies between them.
        slack = 0.1 * identity + 0.15 * shift[:, :, None] * shift[:, None]
        cov = guide.cov + np.clip(1 - guide.evenness, 1e-6, 1)[:, None, None] * slack
        if self.texture == ROUGH:
            # Part of the rule stays with the variables' own models, which cover every peak.
            inverse = np.linalg.inv(self.root[units])
            gap = -np.einsum("uab,ub->ua", inverse, self.mean[units]) - shift
            spread = inverse @ inverse.transpose(0, 2, 1) + (1 - _DEFENCE) * gap[:, :, None] * gap[:, None]
            shift, cov = shift + _DEFENCE * gap, (1 - _DEFENCE) * cov + _DEFENCE * spread
        misfit = np.maximum(np.abs(shift).max(axis=1), np.abs(cov - identity).max(axis=(1, 2)))
        moved = misfit > (0.45 if first.kind == "sobol" or self.texture >= ROUGH else 0.12)
        units = units[moved]
        self.mean[units] += np.einsum("uab,ub->ua", self.root[units], shift[moved])
        self.root[units] = self.root[units] @ np.linalg.cholesky(cov[moved])
        return units

    def _refine(self, params: Params, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """Raise each unit's level until the next one agrees. Return its corrections and the errors."""
        owner = self._units()[0]
        limits = np.array([_TOLERANCES.get(rule.kind, self.tolerance) for rule in self.rules])
        correction, errors = np.zeros(len(owner)), np.zeros(len(owner))
        units = np.flatnonzero(normalise(moments.log_mass, owner, len(self.rows))[0] > 1e-7)
        while len(units):
            coarse, fine = moments.take(units), self._moments(params, units, finer=1)[0]
            moments.put(units, fine)
            correction[units] = np.nan_to_num(fine.log_mass - coarse.log_mass, posinf=0, neginf=0)
            gaps = [
                np.abs(correction[units]),
                np.abs(fine.mean - coarse.mean).max(axis=1),
                np.abs(fine.cov - coarse.cov).max(axis=(1, 2)) / 2,
            ]
            shares = normalise(moments.log_mass, owner, len(self.rows))[0]
            errors[units] = np.max(gaps, axis=0) * shares[units]
            levels = self.level[units]
            units = units[(errors[units] > limits[levels]) & (levels + 2 < len(self.rules))]
            self.level[units] += 1
        return correction, errors

    def parts(self) -> list[slice]:
        """Cut `rows` into runs whose nodes can be held at once."""
        sizes = np.array([len(rule) for rule in self.rules])[self.level]
        part = (np.cumsum(np.bincount(self._units()[0], sizes)) - 1) // NODES_AT_ONCE
        cuts = [*np.flatnonzero(np.diff(part, prepend=-1)), len(part)]
        return [slice(first, last) for first, last in pairwise(cuts)]

    def nodes(self, params: Params, part: slice) -> Nodes:
        """Return the nodes of one of `parts`, for the `params` to which the section was adapted."""
        owner, rows = self._units()[0], self.rows[part]
        units = np.arange(*np.searchsorted(owner, [part.start, part.stop]))
        pieces = [
            (owner[units[at]].repeat(len(rule)), values, (logs + self.correction[units[at], None]).ravel())
            for at, rule, _, values, logs in self._evaluate(params, units, self.level[units])
        ]
        owners, values, logs = zip(*pieces, strict=True)
        owner, log_mass = np.concatenate(owners) - part.start, np.concatenate(logs)
        order = np.argsort(owner, kind="stable")
        kept = order[normalise(log_mass[order], owner[order], len(rows))[0] > np.exp(_NEGLIGIBLE)]
        joined = {name: np.concatenate([piece[name] for piece in values])[kept] for name in values[0]}
        return Nodes(rows, owner[kept], joined, log_mass[kept])


def _weigh(points: np.ndarray, logs: np.ndarray, own: np.ndarray) -> Moments:
    """Return the moments of `points` under the log masses `logs`, where `own` are the rule's log weights."""
    top = logs.max(axis=1, keepdims=True)
    # With no possible point, the rule's own weights leave it where it is.
    masses = np.exp(np.where(np.isfinite(top), logs - top, own))
    totals = masses.sum(axis=1)
    shares = masses / totals[:, None]
    mean = np.einsum("up,upa->ua", shares, points)
    centred = points - mean[:, None]
    cov = (centred * shares[:, :, None]).transpose(0, 2, 1) @ centred
    evenness = 1 / np.einsum("up,up->u", shares * shares, np.exp(-own))
    return Moments(top[:, 0] + np.log(totals), mean, cov, evenness)


def first_sections(unknowns: Unknowns, accuracy: float) -> list[Section]:
    """Group the rows, with rules on their models' own scales. `accuracy` is in standard errors."""
    kinds, sections = len(TEXTURES) * unknowns.dimensions + unknowns.texture, []
    for kind in np.unique(kinds):
        rows, (d, texture) = np.flatnonzero(kinds == kind), divmod(int(kind), len(TEXTURES))
        # Gauss-Hermite errors may all have one sign, and then grow with the rows faster than the noise.
        tolerance = accuracy * min(np.sqrt(len(kinds)) / len(rows), 0.4)
        part = np.cumsum(unknowns.combinations[rows]) // _UNITS_PER_SECTION
        for members in np.split(rows, np.flatnonzero(np.diff(part)) + 1):
            count = int(unknowns.combinations[members].sum())
            mean, root = np.broadcast_to(0.0, (count, d)), np.broadcast_to(np.eye(d), (count, d, d))
            level, correction = np.broadcast_to(np.int8(0), count), np.broadcast_to(0.0, count)
            sections.append(Section(unknowns, members, texture, tolerance, mean, root, level, correction))
    return sections
