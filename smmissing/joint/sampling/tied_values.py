"""Metropolis-Hastings moves for the missing values of a series that several rows read, through its lags."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smmissing.distributions.regression import Observations
from smmissing.joint.sampling.initial_values import InitialValues
from smmissing.joint.sampling.parameters import GibbsBlock
from smmissing.joint.sequential import SequentialModel
from smmissing.joint.ties import Tie


def readers_of(model: SequentialModel, names: Sequence[str]) -> list[int]:
    """Return the positions of the factors that model or read any of `names`."""
    return [k for k, f in enumerate(model.factors) if not {f.target, *f.parents}.isdisjoint(names)]


class Reevaluated:
    """A block on some `rows`, at proposed `values`. Its target changes only where it is `counted`."""

    def __init__(
        self, block: GibbsBlock, counted: np.ndarray, rows: np.ndarray, values: Mapping[str, np.ndarray]
    ) -> None:
        self._block, self._rows, self._counted = block, rows, counted[rows]
        factor, offset, y = block.factor, block.cases.offset, block.cases.y[rows]
        self.y = np.where(self._counted, values.get(factor.target, y), y)
        self._columns = factor.columns.build(rows, values, len(factor.terms))
        cases = Observations(self.y, self._columns, y, None if offset is None else offset[..., rows])
        self.eta = block.regression.predictors(block.params, cases)[0]

    @cached_property
    def _density(self) -> np.ndarray:
        return self._block.law.log_density(self.y, self.eta, self._block.shape)

    def gain(self) -> np.ndarray:
        """Return each row's gain in log density; NaN if a term is undefined."""
        difference = self._density - self._block.log_density[self._rows]
        return np.where(self._counted, difference, 0 * self.eta[0])

    def adopt(self, taken: np.ndarray) -> None:
        block, rows = self._block, self._rows[taken]
        wholes = block.cases.y, block.cases.columns, block.eta, block.log_density
        for whole, part in zip(wholes, (self.y, self._columns, self.eta, self._density), strict=True):
            whole[..., rows] = part[..., taken]


@dataclass(frozen=True, eq=False)
class _TiedBatch:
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
        initial: Sequence[InitialValues],
    ) -> None:
        self._names, self._values = tie.names, values
        self._initial = [each for each in initial if each.name in tie.names]
        own = [blocks[model.position(name)] for name in tie.names]
        self._readers = [(blocks[k], model.counted(k)) for k in readers_of(model, tie.names)]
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
                _TiedBatch(own[leaders[0] // model.nobs], leaders % model.nobs, rows, owners, shifts)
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
        self, batch: _TiedBatch, proposal: np.ndarray, hastings: np.ndarray | float, rng: np.random.Generator
    ) -> None:
        rows, owners, own = batch.rows, batch.owners, batch.block
        density = own.law.log_density(proposal, own.eta[:, batch.leaders], own.shape)
        is_possible = np.isfinite(density) & own.factor.possible.contains(proposal)
        proposal = np.where(is_possible, proposal, own.cases.y[batch.leaders])
        values = {name: column[rows] for name, column in self._values.items()}
        for shift, name in enumerate(self._names):
            values[name] = np.where(batch.shifts == shift, proposal[owners], values[name])
        changes = [Reevaluated(block, counted, rows, values) for block, counted in self._readers]
        gain = hastings + np.bincount(owners, sum(change.gain() for change in changes))
        gain += sum(each.gain(rows, owners, values[each.name]) for each in self._initial)
        taken = ((gain > -rng.standard_exponential(len(gain))) & is_possible)[owners]
        for name in self._names:
            self._values[name][rows[taken]] = values[name][taken]
        for change in changes:
            change.adopt(taken)
        for each in self._initial:
            each.refresh()
