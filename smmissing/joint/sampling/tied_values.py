"""Metropolis-Hastings moves for the missing values of a series that several rows read, through its lags."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smmissing.distributions.regression import Observations
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sequential import SequentialModel
from smmissing.joint.ties import Tie


@dataclass(frozen=True, eq=False)
class _Batch:
    """Missing values that have one model and share no row.

    Attributes
    ----------
    leaders : ndarray
        The row in which each value is modelled.
    rows, owners, shifts : ndarray
        Every row that reads one of the values, which value that is, and through which of the tie's names.
    """

    block: GibbsBlock
    leaders: np.ndarray
    rows: np.ndarray
    owners: np.ndarray
    shifts: np.ndarray


class TiedUpdater:
    """Proposes a value once, for all the cells that hold it, and lets every model that reads them judge."""

    def __init__(
        self,
        tie: Tie,
        model: SequentialModel,
        blocks: Sequence[GibbsBlock],
        values: Mapping[str, np.ndarray],
    ) -> None:
        self._names, self._values = tie.names, values
        own = [blocks[model.position(name)] for name in tie.names]
        self._readers = [
            (block, model.counted(position))
            for position, block in enumerate(blocks)
            if not {block.factor.target, *block.factor.parents}.isdisjoint(tie.names)
        ]
        self.rows = own[0].factor.missing_rows
        # Outside the rows that it describes, an older shift's model must not meet a value that it rules out.
        for block, leads in zip(own[1:], tie.leads[1:], strict=True):
            block.cases = block.cases._replace(
                y=np.where(leads, block.cases.y, np.nanmax(block.factor.observed))
            )
            block.set(block.params)
        is_missing, self._batches = np.isnan([block.factor.observed for block in own]), []
        kinds = tie.leaders // model.nobs * (tie.phases.max() + 1) + tie.phases
        for kind in np.unique(kinds[is_missing]):
            shifts, rows = np.nonzero(is_missing & (kinds == kind))
            leaders, owners = np.unique(tie.leaders[shifts, rows], return_inverse=True)
            self._batches.append(
                _Batch(own[leaders[0] // model.nobs], leaders % model.nobs, rows, owners, shifts)
            )

    def update(self, rng: np.random.Generator, adapt: bool) -> None:
        for batch in self._batches:
            block, leaders = batch.block, batch.leaders
            law, eta = block.law, block.eta[:, leaders]
            fresh = block.factor.possible.snap(law.draw(eta, block.shape, rng))
            self._try(
                batch, fresh, block.log_density[leaders] - law.log_density(fresh, eta, block.shape), rng
            )
            walked, hastings = law.walk(block.cases.y[leaders], block.tuning.walk_size, rng)
            self._try(batch, block.factor.possible.snap(walked), hastings, rng)

    def _try(
        self, batch: _Batch, proposal: np.ndarray, hastings: np.ndarray | float, rng: np.random.Generator
    ) -> None:
        rows, owners, own = batch.rows, batch.owners, batch.block
        density = own.law.log_density(proposal, own.eta[:, batch.leaders], own.shape)
        is_possible = np.isfinite(density) & own.factor.possible.contains(proposal)
        proposal = np.where(is_possible, proposal, own.cases.y[batch.leaders])
        values = {name: column[rows] for name, column in self._values.items()}
        for shift, name in enumerate(self._names):
            values[name] = np.where(batch.shifts == shift, proposal[owners], values[name])
        gain, changes = np.zeros(len(proposal)) + hastings, []
        for block, counted in self._readers:
            factor, offset = block.factor, block.cases.offset
            y = np.where(counted[rows], values.get(factor.target, block.cases.y[rows]), block.cases.y[rows])
            columns = factor.columns.build(rows, values)
            cases = Observations(y, columns[: factor.width], y, None if offset is None else offset[..., rows])
            eta = block.regression.predictors(block.params, cases)[0]
            density = block.law.log_density(y, eta, block.shape)
            difference = np.where(counted[rows], density - block.log_density[rows], 0 * columns.sum(axis=0))
            gain += np.bincount(owners, difference)
            changes.append((y, cases.columns, eta, density))
        taken = ((gain > -rng.standard_exponential(len(gain))) & is_possible)[owners]
        for name in self._names:
            self._values[name][rows[taken]] = values[name][taken]
        for (block, _), new in zip(self._readers, changes, strict=True):
            for whole, part in zip(
                (block.cases.y, block.cases.columns, block.eta, block.log_density), new, strict=True
            ):
                whole[..., rows[taken]] = part[..., taken]
