"""What each row's likelihood sums or integrates over, and its integrand."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from smmissing.data.expression import Values
from smmissing.distributions.location import Location
from smmissing.distributions.regression import Observations
from smmissing.joint.integration.brackets import scores_within
from smmissing.joint.sequential import Factor, SequentialModel
from smmissing.numerics.quadrature import DETAILED, ROUGH, SMOOTH, STEPPED

# The most combinations of discrete values that are summed, by the number of continuous values beside them.
_MOST_COMBINATIONS = np.array([1024, 128, 32, 16, 8, 4])
_ROWS_TO_PROBE = 12


class Unknowns:
    """Sorts each row's missing values into those that are summed over, and those that are integrated.

    An integrated value is the quantile, under its own model, of a normal score. Discrete values are
    integrated too when they have too many combinations. A distribution with point masses has both: its parts
    are summed over, which leaves each a smooth integrand.

    Parameters
    ----------
    sequential : SequentialModel
    params : list of ndarray
        Rough parameters, which show how far a count can reach.
    kept : collection of str
        Variables to be filled in even where nothing that was observed depends on them.

    Attributes
    ----------
    present, touched, summed, drawn : ndarray of bool, shape (factors, rows)
        Where a factor is in the likelihood, where it reads an unknown value, and where its own target
        is summed over or integrated.
    """

    def __init__(
        self, sequential: SequentialModel, params: Sequence[np.ndarray], kept: Collection[str] = ()
    ) -> None:
        self.sequential, factors = sequential, sequential.factors
        missing = np.array([np.isnan(factor.observed) for factor in factors])
        self.present = ~missing
        # A missing value that nothing observed depends on integrates to one.
        for k in reversed(range(len(factors))):
            self.present[k] |= self.present[sequential.children[k]].any(axis=0) | (factors[k].target in kept)
            if (limits := factors[k].limits) is not None:
                self.present[k] |= limits.restricted
            if (skipped := factors[k].skipped) is not None:
                self.present[k] &= ~skipped
        unknown = missing & self.present
        self.touched = unknown.copy()
        for k, children in enumerate(sequential.children):
            self.touched[children] |= unknown[k]
        self.touched &= self.present
        self.positions = [k for k in range(len(factors)) if unknown[k].any()]
        self.supports = {k: s for k in self.positions if (s := self._support(k, params[k])) is not None}
        self._sizes = {k: len(heaps) + 1 for k in self.positions if (heaps := factors[k].law.point_masses)}
        self._sizes |= {k: len(support) for k, support in self.supports.items()}
        self._choose_sums(unknown)
        self.drawn = unknown & ~(self.summed & np.isin(np.arange(len(factors)), list(self.supports))[:, None])
        self.dimensions = self.drawn.sum(axis=0)
        self.texture = np.full(sequential.nobs, SMOOTH, dtype=np.int8)
        for k in np.flatnonzero(self.drawn.any(axis=1)).tolist():
            self.texture[self.drawn[k]] = np.maximum(self.texture[self.drawn[k]], self._texture(k))
            self.texture[self.drawn[k] & ~self.summed[k] & bool(factors[k].law.point_masses)] = STEPPED
        # A product of two unknown values can be right on either branch of a hyperbola.
        for k, factor in enumerate(factors):
            for variables in {term.variables for term in factor.terms if len(term.variables) > 1}:
                shared = self.drawn[[j for j in self.positions if factors[j].target in variables]]
                self.texture[(shared.sum(axis=0) > 1) & self.present[k] & (self.texture < ROUGH)] = ROUGH

    def _choose_sums(self, unknown: np.ndarray) -> None:
        continuous = unknown[[k for k in self.positions if k not in self.supports]].sum(axis=0)
        limit = _MOST_COMBINATIONS.take(continuous, mode="clip")
        total = np.ones(self.sequential.nobs)
        for k, size in self._sizes.items():
            total[unknown[k]] *= size
        limit[total > limit] = _MOST_COMBINATIONS[-1]
        self.summed, self.combinations = np.zeros_like(unknown), np.ones(self.sequential.nobs, dtype=np.intp)
        for k, size in sorted(self._sizes.items(), key=lambda item: item[1]):
            self.summed[k] = unknown[k] & (self.combinations * size <= limit)
            self.combinations[self.summed[k]] *= size

    def _support(self, position: int, params: np.ndarray) -> np.ndarray | None:
        factor = self.sequential.factors[position]
        if not factor.law.is_count:
            return factor.law.support
        rows = factor.missing_rows
        cases = factor.cases(rows, stand_ins(self.sequential, rows, factor.parents), np.empty(0))
        reach = factor.law.quantile(np.full(len(rows), 6.0), *factor.regression.predictors(params, cases))
        top = 2 * np.nanmax(np.r_[reach, factor.examples]) + 10
        return np.arange(top) if top <= _MOST_COMBINATIONS[0] else None

    def _texture(self, position: int) -> int:
        """Judge the integrand by the variable's distribution, and by curves and steps in its terms."""
        factor, law = self.sequential.factors[position], self.sequential.factors[position].law
        if law.is_count or law.support is not None or (factor.limits and factor.limits.requirements):
            return STEPPED
        texture = DETAILED if isinstance(law, Location) and not law.has_normal_errors else SMOOTH
        levels = np.unique(np.quantile(factor.examples, np.linspace(0, 1, 33), method="nearest"))
        rows = np.linspace(0, self.sequential.nobs - 1, _ROWS_TO_PROBE).astype(np.intp).repeat(len(levels))
        for child in (self.sequential.factors[k] for k in self.sequential.children[position]):
            values = stand_ins(self.sequential, rows, child.parents)
            values[factor.target] = np.tile(levels, _ROWS_TO_PROBE)
            columns = child.cases(rows, values, np.empty(0)).columns
            steps = np.diff(columns.reshape(len(columns), _ROWS_TO_PROBE, -1), axis=2)
            lengths = np.linalg.norm(steps, axis=0)
            if ((lengths == 0).any(axis=1) & lengths.any(axis=1)).any():
                return STEPPED
            if (np.linalg.norm(steps.sum(axis=2), axis=0) < (1 - 1e-9) * lengths.sum(axis=1)).any():
                texture = ROUGH
        return texture

    def realise(
        self, params: Sequence[np.ndarray], rows: np.ndarray, combinations: np.ndarray, scores: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the values at normal `scores`, of shape (units, points, dimensions), and the log integrand.

        A unit is one of `rows` with the number of one of its discrete `combinations`. The integrand leaves
        out the densities of the integrated values, for which the scores' own density stands.
        """
        size = scores.shape[1]
        values, digits = {}, {}
        for k in self.positions:
            column = self.sequential.factors[k].observed[rows]
            if (summed := self.summed[k, rows]).any():
                rest, digits[k] = np.divmod(combinations, self._sizes[k])
                if k in self.supports:
                    column[summed] = self.supports[k][digits[k][summed]]
                combinations = np.where(summed, rest, combinations)
            values[self.sequential.factors[k].target] = column.repeat(size).reshape(-1, size)
        total, axis = np.zeros((len(rows), size)), np.zeros(len(rows), dtype=np.intp)
        for k, factor in enumerate(self.sequential.factors):
            if len(units := np.flatnonzero(self.drawn[k, rows])):
                normal = scores[units, :, axis[units]].ravel()
                cases = _cases(factor, rows, values, units, size)
                eta, shape = factor.regression.predictors(params[k], cases)
                is_split, own = self.summed[k, rows[units]], rows[units].repeat(size)
                if factor.limits is not None:
                    at = factor.limits.bracketed[own] & ~is_split.repeat(size)
                    ends, log_chance = (
                        (factor.limits.lower[own[at]], factor.limits.upper[own[at]]),
                        0 * normal,
                    )
                    normal[at], log_chance[at] = scores_within(
                        factor.law, normal[at], *ends, eta[:, at], shape
                    )
                    total[units] += log_chance.reshape(-1, size)
                drawn = np.empty(len(normal)) if is_split.all() else factor.law.quantile(normal, eta, shape)
                if is_split.any():
                    split, at = units[is_split], is_split.repeat(size)
                    parts = digits[k][split].repeat(size)
                    drawn[at], log_chance = factor.law.quantile_within(parts, normal[at], eta[:, at], shape)
                    total[split] += log_chance.reshape(-1, size)
                is_possible = np.isfinite(drawn) & factor.allows(drawn, own)
                if not is_possible.all():
                    drawn[~is_possible] = factor.examples.max()
                    total[units] += np.where(is_possible, 0, -np.inf).reshape(-1, size)
                values[factor.target][units] = drawn.reshape(-1, size)
                axis[units] += 1
            if len(units := np.flatnonzero(self.touched[k, rows] & ~self.drawn[k, rows])):
                cases = _cases(factor, rows, values, units, size)
                total[units] += factor.regression.log_density(params[k], cases).reshape(-1, size)
                if factor.limits is not None:
                    is_possible = factor.limits.contains(cases.y, rows[units].repeat(size))
                    total[units] += np.where(is_possible, 0, -np.inf).reshape(-1, size)
        total[~np.isfinite(total)] = -np.inf
        return {name: column.ravel() for name, column in values.items()}, total


def _cases(factor: Factor, rows: np.ndarray, values: Values, units: np.ndarray, size: int) -> Observations:
    read = {name: values[name][units].ravel() for name in (factor.target, *factor.parents) if name in values}
    return factor.cases(rows[units].repeat(size), read, np.empty(0))


def stand_ins(sequential: SequentialModel, rows: np.ndarray, names: Collection[str]) -> dict[str, np.ndarray]:
    """Return the incomplete ones of `names` on `rows`, with arbitrary observed values where it is missing."""
    values = {}
    for factor in sequential.factors:
        if factor.target in names and len(factor.missing_rows):
            column, seen = factor.observed[rows], factor.examples
            values[factor.target] = np.where(np.isnan(column), seen[rows % len(seen)], column)
    return values
