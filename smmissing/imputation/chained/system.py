"""Which equations impute a frame, in what order, and under which rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from smmissing.data.columns import Variable
from smmissing.data.design import MOST_CELLS, MOST_COLUMNS, Design
from smmissing.data.limits import Limits
from smmissing.data.recipes import Condition, Passive, Recipe, Skip
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, IdentificationError, SizeLimitError
from smmissing.joint.clusters import cluster_values
from smmissing.joint.plan import Covariate
from smmissing.numerics.chained.basis import SCORE, Column, Frame
from smmissing.numerics.chained.cluster_effects import Clusters
from smmissing.numerics.chained.draws import Donors
from smmissing.numerics.chained.equations import Equation, FilterEvidence, Memory

# Columns that the others explain this well would hold each other in place, so they are drawn as a block.
_TIED_R2, _MOST_TIED = 0.9, 6
_WARM_UP, _MOST_DERIVED = 3, 4
_IS_LOG = {"normal": False, "lognormal": True}


class ChainedState(NamedTuple):
    """One imputation: each column's values in its missing rows, with what each equation remembers."""

    cells: Sequence[np.ndarray]
    memories: Sequence[Memory]


@dataclass(frozen=True, eq=False)
class System:
    """Chained equations on some columns.

    Attributes
    ----------
    known : list of ndarray
        Each column's values, with NaN in the rows `gaps`.
    recipes : mapping
        By position, how a derived or skipped column follows from the others.
    tied : sequence of int
        The columns that are drawn as a block.
    """

    names: Sequence[str]
    columns: Sequence[Column]
    known: Sequence[np.ndarray]
    gaps: Sequence[np.ndarray]
    equations: Sequence[Equation]
    recipes: Mapping[int, Recipe] = field(default_factory=dict)
    tied: Sequence[int] = ()

    def start(self, rng: np.random.Generator) -> ChainedState:
        """Return observed values drawn at random, or values within a row's limits."""
        drawn = [values.copy() for values in self.known]
        for equation in self.equations:
            rows, limits = equation.recipients, equation.limits
            cells = rng.choice(equation.donors.values, len(rows))
            if limits is not None:
                cells = np.where(np.isnan(limits.start[rows]), cells, limits.start[rows])
            drawn[equation.position][rows] = cells
        state = [values[rows] for values, rows in zip(drawn, self.gaps, strict=True)]
        return ChainedState(state, [Memory()] * len(self.equations))

    def prepared(self, rng: np.random.Generator) -> tuple[System, ChainedState]:
        """Return the system with its terms chosen on provisional imputations, and a state to go on from."""
        system, chain = self, ChainedSampler(self, self.start(rng))
        is_alone = self.is_independent
        for is_last in (True,) if is_alone else (False, True):
            for _ in range(0 if is_alone else _WARM_UP):
                chain.sweep(rng)
            revised = [equation.revised(chain.frame, rng) for equation in system.equations]
            system = replace(system, equations=[equation for equation, _ in revised])
            if not is_last:
                explained = {each.position: share for each, share in revised if share > _TIED_R2}
                tied = sorted(explained, key=explained.__getitem__)[-_MOST_TIED:]
                system = system._blocked(sorted(tied, key=lambda k: (len(self.gaps[k]), k)))
            chain = ChainedSampler(
                system, ChainedState(chain.state.cells, [Memory()] * len(system.equations))
            )
        if not is_alone:
            chain.sweep(rng)
        return system, chain.state

    def like(self, other: System, rng: np.random.Generator) -> System:
        """Return the system with the terms of `other`, prepared on another imputation of the same rows."""
        system = self._blocked(other.tied)
        is_same = [(e.position, e.predictors) for e in system.equations] == [
            (e.position, e.predictors) for e in other.equations
        ]
        widths = [[len(column.main) for column in each.columns] for each in (self, other)]
        if not is_same or widths[0] != widths[1]:
            return self.prepared(rng)[0]
        equations = [
            replace(own, selected=each.selected, donors=replace(own.donors, is_raw=each.donors.is_raw))
            for own, each in zip(system.equations, other.equations, strict=True)
        ]
        return replace(system, columns=other.columns, equations=equations)

    @property
    def is_independent(self) -> bool:
        """Whether a sweep owes nothing to the one before."""
        is_simple = not any(each.clusters or each.is_bracketed for each in self.equations)
        return is_simple and len({each.position for each in self.equations}) == 1

    def _blocked(self, tied: Sequence[int]) -> System:
        """Draw each tied column without the later ones, in the rows that lack those."""
        if len(tied) < 2:
            return self
        equations = [each for each in self.equations if each.position not in tied]
        for rank, position in enumerate(tied):
            own = (each for each in self.equations if each.position == position)
            equations += [part for each in own for part in self._by_pattern(each, tied[rank + 1 :])]
        return replace(self, equations=equations, tied=tied)

    def _by_pattern(self, equation: Equation, later: Sequence[int]) -> Iterator[Equation]:
        if not later or equation.written or equation.per_cluster:
            yield equation
            return
        lacks = np.array([np.isnan(self.known[k][equation.recipients]) for k in later])
        for pattern in np.unique(lacks, axis=1).T:
            unknown = self.following([k for k, lacked in zip(later, pattern, strict=True) if lacked])
            yield replace(
                equation,
                recipients=equation.recipients[(lacks == pattern[:, None]).all(axis=0)],
                predictors=[k for k in equation.predictors if k not in unknown],
                selected=[term for term in equation.selected if not any(k in unknown for k, _ in term)],
                random_slopes=(),
            )

    def following(self, positions: Sequence[int]) -> set[int]:
        """Return `positions`, with the columns that are computed from them."""
        names = {self.names[k] for k in positions}
        return {*positions, *(k for k, recipe in self.recipes.items() if not names.isdisjoint(recipe.inputs))}

    def derived_from(self, position: int) -> list[int]:
        """Return the derived columns that read a column, if they vary."""
        derived = sorted(k for k in self.following([position]) if isinstance(self.recipes.get(k), Passive))
        return [k for k in derived if len(self.columns[k].distinct) > 1][:_MOST_DERIVED]

    def derived_features(
        self, position: int, frame: Frame, rows: np.ndarray, cells: np.ndarray
    ) -> np.ndarray:
        """Return the main effects of a column and of those derived from it, were it `cells` in `rows`."""
        features = []
        for k in (position, *self.derived_from(position)):
            column, values = self.columns[k], cells
            if k != position:
                inputs = {name: frame.values[self.names.index(name)][rows] for name in self.recipes[k].inputs}
                values = self.computed(k, inputs | {self.names[position]: cells})
            features.append(
                column.features(column.main[-_MOST_DERIVED:] if column.is_discrete else [SCORE], values)
            )
        return np.vstack(features)

    def computed(self, position: int, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Apply a column's recipe. As a predictor, a ratio that is undefined at a draw says nothing."""
        values = self.recipes[position](inputs)
        return np.where(np.isfinite(values), values, self.columns[position].rarest_first[-1])


class ChainedSampler:
    """One Markov chain on the missing values.

    A skipped question is drawn in every row that might have it, and the frame shows it only where it applies.
    """

    def __init__(self, system: System, state: ChainedState) -> None:
        self.system, self.memories = system, list(state.memories)
        self._drawn = {}
        for name, known, rows, cells in zip(
            system.names, system.known, system.gaps, state.cells, strict=True
        ):
            self._drawn[name] = known.copy() if len(rows) else known
            self._drawn[name][rows] = cells
        self.frame = Frame(system.columns, [values.copy() for values in self._drawn.values()])
        self._follow(list(system.recipes))

    @property
    def state(self) -> ChainedState:
        cells = [values[rows] for values, rows in zip(self._drawn.values(), self.system.gaps, strict=True)]
        return ChainedState(cells, list(self.memories))

    def store(self, equation: Equation, cells: np.ndarray) -> None:
        """Adopt an equation's draw, and update what follows from it."""
        position, system = equation.position, self.system
        self._drawn[system.names[position]][equation.recipients] = cells
        if position not in system.recipes:
            self.frame.store(position, equation.recipients, cells)
        self._follow([k for k in system.following([position]) if k in system.recipes])

    def _follow(self, positions: Sequence[int]) -> None:
        for position in positions:
            recipe, rows = self.system.recipes[position], self.system.gaps[position]
            inputs = {name: self._drawn[name][rows] for name in recipe.inputs}
            self.frame.store(position, rows, self.system.computed(position, inputs))

    def sweep(self, rng: np.random.Generator) -> None:
        for k, equation in enumerate(self.system.equations):
            cells, self.memories[k] = equation.draw(self.frame, self.memories[k], rng)
            self.store(equation, cells)


def plan_system(
    source: Source,
    names: Sequence[str],
    *,
    strata: Mapping[str, np.ndarray] | None = None,
    groups: np.ndarray | None = None,
    wishes: Mapping[str, Covariate] | None = None,
    training: np.ndarray | None = None,
) -> System:
    """Return an equation for each incomplete column in each stratum, with main effects alone so far.

    `strata` marks the rows of each, under a phrase that names it. Only the `training` rows are learnt from.
    """
    variables = [source.variable(name) for name in names]
    training = np.ones(len(source), dtype=bool) if training is None else training
    per_cluster = [None if groups is None else cluster_values(variable, groups) for variable in variables]
    known = [
        v.values if each is None else each[groups] for v, each in zip(variables, per_cluster, strict=True)
    ]
    recipes = {k: source.recipes[name] for k, name in enumerate(names) if name in source.recipes}
    columns = [_column(variable, training) for variable in variables]
    _require_within_limits(columns, len(source))
    gaps = [np.flatnonzero(np.isnan(values)) for values in known]
    system, equations = System(names, columns, known, gaps, (), recipes), []
    clusters = None if groups is None else Clusters(groups)
    for position, variable in enumerate(variables):
        if position in recipes and not isinstance(recipes[position], Skip):
            continue
        lacks = np.isnan(known[position])
        usable = training & (variable.answered | (variable.missing & ~lacks))
        bracketed = np.zeros_like(lacks) if variable.limits is None else variable.limits.bracketed & lacks
        is_numeric = variable.levels is None and bracketed.any()
        own = system.following([position])
        is_input = bool(system.derived_from(position))
        for place, inside in (strata or {"": np.ones(len(source), dtype=bool)}).items():
            if not (lacks & inside).any():
                continue
            fitted = np.flatnonzero(inside & (usable | (bracketed & training & is_numeric)))
            if groups is not None and per_cluster[position] is not None:
                fitted = np.sort(fitted[np.unique(groups[fitted], return_index=True)[1]])
            if not len(fitted):
                raise IdentificationError(
                    f"{variable.name!r} has no observed value{place}, so it cannot be imputed in "
                    f"{source.name_rows(lacks & inside)}. Leave it out through columns=, or merge groups."
                )
            values = np.where(lacks, variable.provisional, known[position])[fitted]
            equation = Equation(
                position,
                [k for k in range(len(names)) if k not in own],
                fitted,
                np.flatnonzero(lacks & inside),
                Donors(values, Column(values, _is_nominal(variable))),
                limits=_limits(variable, bool(is_numeric)),
                derive=partial(system.derived_features, position) if is_input else None,
                follow_ups=_follow_ups(source, names, variable.name),
                is_bracketed=bool(is_numeric),
                is_whole=bool(usable.any() and (known[position][usable] % 1 == 0).all()),
                clusters=clusters,
                per_cluster=per_cluster[position] is not None,
            )
            wish = (wishes or {}).get(variable.name)
            equations.append(equation if wish is None else _as_wished(equation, wish, source, names))
    return replace(system, equations=equations)


def _is_nominal(variable: Variable) -> bool:
    return variable.levels is not None and not variable.ordered


def _limits(variable: Variable, is_bracketed: bool) -> Limits | None:
    """A bracketed column that shows no negative value is given none."""
    if is_bracketed and variable.limits is not None and variable.examples.min() >= 0:
        return replace(variable.limits, lower=variable.limits.lower.clip(0))
    return variable.limits


def _follow_ups(source: Source, names: Sequence[str], name: str) -> list[FilterEvidence]:
    found = []
    for label, condition in source.evidence.items():
        if name in condition.inputs and set(condition.inputs) <= set(names):
            recorded = source.variable(label)
            passes = partial(_passes, condition, {each: names.index(each) for each in condition.inputs}, name)
            found.append(FilterEvidence(recorded.answered, recorded.values == 1, passes))
    return found


def _passes(
    condition: Condition,
    positions: Mapping[str, int],
    name: str,
    frame: Frame,
    rows: np.ndarray,
    cells: np.ndarray,
) -> np.ndarray:
    return condition.holds({each: frame.values[k][rows] for each, k in positions.items()} | {name: cells})


def _column(variable: Variable, training: np.ndarray) -> Column:
    values = variable.provisional[training]
    values = values[~np.isnan(values)]
    # A column computed from one that is known only by its brackets has no value to learn a scale from.
    return Column(values if len(values) else np.zeros(1), _is_nominal(variable))


def _require_within_limits(columns: Sequence[Column], size: int) -> None:
    width = 1 + sum(len(column.main) for column in columns)
    if width > MOST_COLUMNS or width * size > MOST_CELLS:
        raise SizeLimitError(
            f"The columns make {width:,} predictors for {size:,} rows; the limits are {MOST_COLUMNS:,} "
            f"predictors and {MOST_CELLS:,} cells. Choose fewer through columns=."
        )


def _as_wished(equation: Equation, wish: Covariate, source: Source, names: Sequence[str]) -> Equation:
    """Return the equation with the user's terms, distribution and bounds."""
    variable, size = source.variable(names[equation.position]), len(source)
    ends = np.array([wish.bounds, variable.bounds], dtype=float)
    lower, upper = np.fmax.reduce(ends[:, 0], initial=-np.inf), np.fmin.reduce(ends[:, 1], initial=np.inf)
    if (outside := ((variable.values < lower) | (variable.values > upper)) & variable.answered).any():
        raise DataError(
            f"{variable.name!r} is outside its bounds {wish.bounds} in {source.name_rows(outside)}. Correct "
            "these values, or widen the bounds."
        )
    if wish.terms:
        design = Design(wish.terms, source)
        if variable.name in design.variables:
            raise FormulaError(f"The model for {variable.name!r} reads {variable.name!r} itself.")
        positions = {name: names.index(name) for name in design.variables if name in names}
        equation = replace(
            equation, written=partial(_standardised_design, design, positions), formula=wish.terms
        )
    if wish.law in ("auto", "plain"):
        return equation
    if wish.law not in _IS_LOG or variable.levels is not None:
        raise TypeError(
            f"law={wish.law!r} for {variable.name!r} needs a formula. Without one, values are drawn from "
            "donors, or numbers by law='normal' or 'lognormal'."
        )
    if _IS_LOG[wish.law] and (negative := (variable.values <= 0) & variable.answered).any():
        raise DataError(
            f"{variable.name!r} is not positive in {source.name_rows(negative)}, so it cannot be lognormal. "
            "Leave out law=."
        )
    limits = variable.limits or Limits.unrestricted(size)
    limits = replace(limits, lower=limits.lower.clip(lower), upper=limits.upper.clip(None, upper))
    return replace(equation, is_bracketed=True, limits=limits, is_log=_IS_LOG[wish.law])


def _standardised_design(design: Design, positions: Mapping[str, int], frame: Frame) -> np.ndarray:
    """Return an intercept, and the user's other terms on the scale that the ridge expects."""
    values = {name: frame.values[position] for name, position in positions.items()}
    block = design.block([term for term in design.terms if term.factors], slice(None), values)
    if not np.isfinite(block).all():
        raise DataError(
            f"The terms {list(design.expressions)} are undefined at some imputed values. Write terms that "
            "are defined over the whole range of their columns."
        )
    block -= block.mean(axis=1, keepdims=True)
    is_indicator = (np.abs(np.ptp(block, axis=1) - 1) < 1e-12) | (np.ptp(block, axis=1) == 0)
    block /= np.where(is_indicator, 1, block.std(axis=1))[:, None]
    return np.vstack([np.ones(len(frame)), block]).astype(np.float32)
