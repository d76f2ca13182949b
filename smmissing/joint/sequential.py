"""The joint distribution of the incomplete variables: a product of conditional models."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from smmissing.data.design import ALL_ROWS, Rows, Term
from smmissing.data.expression import Values
from smmissing.data.limits import Limits
from smmissing.distributions.base import Law
from smmissing.distributions.possible_values import PossibleValues
from smmissing.distributions.regression import ConditionalModel, Observations
from smmissing.joint.columns import Columns
from smmissing.joint.ties import Tie
from smmissing.numerics.families import Family


@dataclass(frozen=True, eq=False)
class Factor:
    """One conditional model: `target` given the leading ``regression.width`` of `columns`.

    Attributes
    ----------
    observed : ndarray
        The target, NaN where missing.
    offset : ndarray or None
        On the scale of the first linear predictor.
    per_cluster : bool
        Whether the target has one value per cluster, so that each cluster counts once.
    family : Family or None
        The analysis family, if the target is an outcome.
    unseen : tuple of str
        Levels of its predictors that never occur with the target, and so rest on the prior.
    skipped : ndarray or None
        Marks the rows in which the target does not exist, and which the model ignores.
    limits : Limits or None
        What is known of each missing value.
    """

    target: str
    observed: np.ndarray
    columns: Columns
    regression: ConditionalModel
    possible: PossibleValues = field(default_factory=PossibleValues)
    offset: np.ndarray | None = None
    per_cluster: bool = False
    family: Family | None = None
    unseen: tuple[str, ...] = ()
    skipped: np.ndarray | None = None
    limits: Limits | None = None

    @cached_property
    def examples(self) -> np.ndarray:
        """The observed values, with an arbitrary one from each row's limits."""
        values = self.observed if self.limits is None else np.fmax(self.observed, self.limits.start)
        return values[~np.isnan(values)]

    def allows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Mark the `values` that are possible for the missing cells at `rows`."""
        is_possible = self.possible.contains(values)
        return is_possible if self.limits is None else is_possible & self.limits.contains(values, rows)

    random_intercepts: bool = True
    random_slopes: tuple[str, ...] = ()
    unshrunk: tuple[int, ...] = ()
    #: Random slopes that are held fixed, by column. `offset` has their part at the starting values.
    row_slopes: Mapping[int, np.ndarray] = field(default_factory=dict)

    @cached_property
    def varying_columns(self) -> dict[str, int]:
        names = self.columns.names[: self.width]
        return {name: names.index(name) for name in self.random_slopes if name in names}

    @property
    def law(self) -> Law:
        return self.regression.law

    @property
    def width(self) -> int:
        return self.regression.width

    @cached_property
    def missing_rows(self) -> np.ndarray:
        return np.flatnonzero(np.isnan(self.observed))

    @cached_property
    def is_whole(self) -> bool:
        return not (self.observed % 1 > 0).any()

    @cached_property
    def terms(self) -> list[Term]:
        return self.columns.terms[: self.columns.term_of[self.width - 1] + 1]

    @cached_property
    def parents(self) -> tuple[str, ...]:
        """The raw variables that the predictors read."""
        return tuple(dict.fromkeys(name for term in self.terms for name in sorted(term.variables)))

    def cases(self, rows: Rows, values: Values, weights: np.ndarray) -> Observations:
        """Return the target and its predictors on `rows`, with `values` in place of variables."""
        y = values[self.target] if self.target in values else self.observed[rows]
        offset = None if self.offset is None else self.offset[rows]
        return Observations(y, self.columns.build(rows, values, len(self.terms)), weights, offset)

    def describe(self) -> str:
        """Return the distribution and the right-hand side, for a summary."""
        names = [term.name for term in self.terms if term.factors]
        text = f"{self.law.name}, given {' + '.join(names)}" if names else self.law.name
        if self.unseen:
            more = f" and {len(self.unseen) - 3} more levels" * (len(self.unseen) > 3)
            text += f"; never observed at {', '.join(self.unseen[:3])}{more}, assumed to be like the rest"
        return text


@dataclass(frozen=True, eq=False)
class SequentialModel:
    """Factors in an order in which each depends only on complete variables and on earlier targets.

    Attributes
    ----------
    weights : ndarray or None
        Sampling weights.
    groups : ndarray or None
        Cluster codes. With them, each row-level factor has a random intercept.
    finish : callable or None
        Given the model, a state and a generator, redraws in place every cell that is not `counted`, and
        returns the means of discrete outcomes. With it, the sampler ignores all that follows dropout.
    """

    factors: tuple[Factor, ...]
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    finish: Callable[..., dict[str, np.ndarray]] | None = None
    #: The codes of further sets of intercepts, which need not be nested in `groups`.
    crossed: tuple[np.ndarray, ...] = ()
    #: The targets that are lags or leads of one series.
    ties: tuple[Tie, ...] = ()
    #: Complete lags of the outcome, whose cluster means hold later outcomes and so must explain no effect.
    predetermined: tuple[str, ...] = ()

    @cached_property
    def tied(self) -> dict[int, np.ndarray]:
        """By position, the rows in which a tied target's value is its own factor's to model."""
        pairs = (pair for tie in self.ties for pair in zip(tie.names, tie.leads, strict=True))
        return {self.position(name): leads for name, leads in pairs}

    @property
    def level_sets(self) -> tuple[np.ndarray, ...]:
        return () if self.groups is None else (self.groups, *self.crossed)

    @property
    def nobs(self) -> int:
        return len(self.factors[0].observed)

    def position(self, target: str) -> int:
        return [factor.target for factor in self.factors].index(target)

    @cached_property
    def children(self) -> list[list[int]]:
        """For each factor, the positions of the factors that read its target."""
        return [
            [k for k, other in enumerate(self.factors) if f.target in other.parents] for f in self.factors
        ]

    @cached_property
    def leaves(self) -> list[int]:
        """The positions of the incomplete targets that no factor reads."""
        unread = (k for k in range(len(self.factors)) if not self.is_sampled(k) and k not in self.tied)
        return [k for k in unread if len(self.factors[k].missing_rows)]

    def is_sampled(self, position: int) -> bool:
        """Whether anything tells of a factor's missing values: a factor that reads them, or their limits."""
        return bool(self.children[position]) or self.factors[position].limits is not None

    @cached_property
    def first_of_cluster(self) -> np.ndarray:
        """The first row of each cluster."""
        assert self.groups is not None
        return np.unique(self.groups, return_index=True)[1]

    @cached_property
    def _informed(self) -> list[np.ndarray]:
        """For each factor, the rows in which its target, or one that depends on it, is observed."""
        informed = [~np.isnan(factor.observed) for factor in self.factors]
        for position in reversed(range(len(informed))):
            for child in self.children[position]:
                informed[position] |= informed[child]
        return informed

    def counted(self, position: int) -> np.ndarray:
        """Mark the rows in which a factor is part of the likelihood.

        Where a target that nothing reads is missing, its density integrates to one and drops out.
        """
        if self.finish is not None:
            return self._informed[position]
        if position in self.tied:
            return self.tied[position]
        factor = self.factors[position]
        counted = np.ones(self.nobs, dtype=bool) if self.is_sampled(position) else ~np.isnan(factor.observed)
        if factor.skipped is not None:
            counted &= ~factor.skipped
        if factor.per_cluster:
            counted &= np.isin(np.arange(self.nobs), self.first_of_cluster)
        return counted

    def fitting_weights(self, position: int) -> np.ndarray:
        """Return a factor's row weights, which sum to the effective sample size, as a posterior needs."""
        weights = self.counted(position).astype(float)
        if self.weights is not None:
            weights *= self.weights
            weights *= weights.sum() / (weights @ weights)
        return weights

    def fill(self, cells: Values, rows: Rows = ALL_ROWS) -> dict[str, np.ndarray]:
        """Return each incomplete target with `cells` in its missing rows."""
        filled = {}
        for factor in self.factors:
            if factor.target in cells:
                values = factor.observed.copy()
                values[factor.missing_rows] = cells[factor.target]
                filled[factor.target] = values
        for tie in self.ties:
            tie.align(filled)
        return {name: values[rows] for name, values in filled.items()}

    def with_factor(self, position: int, factor: Factor) -> SequentialModel:
        return replace(self, factors=(*self.factors[:position], factor, *self.factors[position + 1 :]))

    def take(self, rows: np.ndarray) -> SequentialModel:
        """Return the same models on the given rows."""
        columns = {id(factor.columns): factor.columns for factor in self.factors}
        taken = {key: shared.take(rows) for key, shared in columns.items()}
        factors = tuple(
            replace(
                factor,
                observed=factor.observed[rows],
                columns=taken[id(factor.columns)],
                offset=None if factor.offset is None else factor.offset[rows],
                skipped=None if factor.skipped is None else factor.skipped[rows],
                limits=None if factor.limits is None else factor.limits.take(rows),
            )
            for factor in self.factors
        )
        weights = None if self.weights is None else self.weights[rows]
        groups = None if self.groups is None else pd.factorize(self.groups[rows])[0]
        crossed = tuple(pd.factorize(codes[rows])[0] for codes in self.crossed)
        ties = tuple(tie.take(rows) for tie in self.ties)
        return replace(self, factors=factors, weights=weights, groups=groups, crossed=crossed, ties=ties)
