"""Nodes with every factor's columns built on them, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from smmissing.distributions.regression import Observations
from smmissing.joint.integration.nodes import Nodes, Params, Section, normalise
from smmissing.joint.integration.unknowns import Unknowns
from smmissing.parallel import with_progress

_NUMBERS_CACHED = 60_000_000
_SCORES_AT_ONCE = 2**20


class Share(NamedTuple):
    """One factor's cases in a batch: first some of its nodes, then rows in which it reads nothing unknown."""

    position: int
    nodes: np.ndarray
    rows: np.ndarray
    cases: Observations


class Batch:
    """Some rows' nodes, with every factor's columns built on them."""

    def __init__(self, unknowns: Unknowns, nodes: Nodes, params: Params) -> None:
        sequential, self.rows, self.owner = unknowns.sequential, nodes.rows, nodes.owner
        self.factors, self.shares = sequential.factors, []
        self.weights = (
            np.ones(len(self.rows)) if sequential.weights is None else sequential.weights[self.rows]
        )
        self.is_mixture = np.bincount(self.owner, minlength=len(self.rows)) > 1
        self.placed = np.sqrt(normalise(nodes.log_mass, self.owner, len(self.rows))[0])
        self.log_weights = nodes.log_mass.copy()
        for k, factor in enumerate(sequential.factors):
            touched = unknowns.touched[k, self.rows]
            at, plain = (
                np.flatnonzero(touched[self.owner]),
                np.flatnonzero(unknowns.present[k, self.rows] & ~touched),
            )
            if not len(at) + len(plain):
                continue
            values = {
                name: np.r_[
                    nodes.values[name][at],
                    sequential.factors[sequential.position(name)].observed[self.rows[plain]],
                ]
                for name in (factor.target, *factor.parents)
                if name in nodes.values
            }
            cases = factor.cases(self.rows[np.r_[self.owner[at], plain]], values, np.empty(0))
            self.log_weights[at] -= factor.regression.log_density(params[k], cases)[: len(at)]
            self.shares.append(Share(k, at, plain, cases))
        self.size = sum(share.cases.columns.size + 3 * len(share.cases.y) for share in self.shares)

    def posterior(self, densities: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
        """Return each node's share of its row, and the log-likelihood, from each factor's log densities."""
        logs, total = self.log_weights.copy(), 0.0
        for share, density in zip(self.shares, densities, strict=True):
            logs[share.nodes] += density[: len(share.nodes)]
            total += density[len(share.nodes) :] @ self.weights[share.rows]
        logs[~np.isfinite(logs)] = -np.inf
        shares, by_row = normalise(logs, self.owner, len(self.rows))
        return shares, total + by_row @ self.weights

    def weighted(self, share: Share, posterior: np.ndarray) -> Observations:
        on_nodes = posterior[share.nodes] * self.weights[self.owner[share.nodes]]
        return share.cases._replace(weights=np.concatenate([on_nodes, self.weights[share.rows]]))

    def posterior_at(self, params: Params) -> np.ndarray:
        densities = [
            self.factors[s.position].regression.log_density(params[s.position], s.cases) for s in self.shares
        ]
        return self.posterior(densities)[0]

    def scores(
        self, params: Params, spans: Sequence[slice], posterior: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield runs of nodes that make whole rows, where each row starts in them, and the nodes' scores."""
        starts = np.flatnonzero(np.diff(self.owner, prepend=-1))
        run = starts // max(_SCORES_AT_ONCE // spans[-1].stop, 2048)
        cuts = np.r_[starts[np.flatnonzero(np.diff(run, prepend=-1))], len(self.owner)]
        for first, last in pairwise(cuts):
            scores = np.zeros((spans[-1].stop, last - first))
            for k, nodes, _, cases in self.shares:
                within = slice(*np.searchsorted(nodes, [first, last]))
                if count := within.stop - within.start:
                    at = slice(None) if count == last - first else nodes[within] - first
                    scores[spans[k], at] = self.factors[k].regression.scores(params[k], cases.take(within))
            scores[:, posterior[first:last] == 0] = 0
            yield np.arange(first, last), starts[(starts >= first) & (starts < last)] - first, scores


class Placement:
    """All the rows' nodes for one value of the parameters. Batches past a memory budget are built anew."""

    def __init__(self, sections: Sequence[Section], params: Params) -> None:
        shown = with_progress(sections, len(sections), "placing nodes")
        self.params, self.sections = params, [section.adapted(params) for section in shown]
        self.parts = [(section, part) for section in self.sections for part in section.parts()]
        self.curvature: np.ndarray | None = None
        self._cache: list[Batch] = []
        self._room = _NUMBERS_CACHED

    def __iter__(self) -> Iterator[Batch]:
        for number, (section, part) in enumerate(with_progress(self.parts, len(self.parts), "integrating")):
            if number < len(self._cache):
                yield self._cache[number]
                continue
            batch = Batch(section.unknowns, section.nodes(self.params, part), self.params)
            self._room -= batch.size
            if self._room >= 0:
                self._cache.append(batch)
            yield batch
