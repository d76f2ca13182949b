"""From a plan to factors: compiled columns, a distribution, the possible values and a weak prior."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Design, TermCode
from smmissing.data.expression import Expression, Values
from smmissing.data.terms import domain, is_nominal
from smmissing.distributions.base import Law
from smmissing.distributions.catalogue import FOR_CATEGORIES, LAWS, ObservedVariable, outside_family
from smmissing.distributions.family import law_of_family
from smmissing.distributions.possible_values import PossibleValues
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.joint.columns import Columns
from smmissing.joint.plan import Node, Plan
from smmissing.joint.ruled_variables import modelled_values
from smmissing.joint.sequential import Factor, SequentialModel
from smmissing.numerics.families import Family

MOST_PARAMETERS = 3000
MOST_INCOMPLETE_LEVELS = 200
# Prior sds, on standardised columns and a standardised, log or logit scale.
_COVARIATE_SD, _OUTCOME_SD, _JOINT_SD, _SHAPE_SD = 4.0, 10.0, 20.0, 15.0
_ROWS_FOR_PRIOR = 20_000


class Builder:
    """Builds a plan's factors, and rebuilds one when the data call for other terms or another law."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._known = {expression.name: expression for expression in plan.expressions}
        written = [node.terms for node in plan.nodes if not node.has_default_terms and node.terms]
        for terms in written:
            self._design(terms)
        self._users = tuple(self._known.values())
        self.targets = {node.name: self._target(node) for node in plan.nodes}
        #: Arbitrary observed values for each incomplete target's missing rows, valid in every term.
        self.placeholders = {name: cells for name in self.targets if len(cells := self._placeholders(name))}
        self._filled = {name: self._fill(name) for name in self.placeholders}
        self._mend_placeholders()

    def _design(self, terms: tuple[TermCode, ...]) -> Design:
        design = Design(terms, self.plan.source, self._known.values())
        self._known.update(design.expressions)
        return design

    def expression(self, code: str) -> Expression:
        if code not in self._known:
            self._known[code] = Expression(code, self.plan.source)
        return self._known[code]

    def is_bent(self, name: str) -> bool:
        """Whether a written model has `name` in a power, product or other function, where its shape tells."""
        return any(
            name in expression.variables and (len(term) > 1 or not expression.is_raw)
            for node in self.plan.nodes
            if not node.has_default_terms
            for term in node.terms
            for expression in map(self.expression, term)
        )

    def _target(self, node: Node) -> ObservedVariable:
        variable = self.plan.source.variable(node.name)
        observed = variable.examples
        if len(observed) == 0 or np.ptp(observed) == 0:
            raise IdentificationError(
                f"{node.name!r} has at most one distinct value in the {len(observed)} rows where it is "
                "observed, so nothing can be learned about its missing values. Remove it from the model, or "
                "fill it in."
            )
        if variable.levels is None and not is_nominal(node.name, self._users):
            target = ObservedVariable(
                node.name,
                observed,
                domain=domain(node.name, self.plan.source, self._users),
                is_outcome=node.is_outcome,
            )
            return (
                replace(target, reach=_within_bounds(node, target, variable))
                if node.law == "auto"
                else target
            )
        distinct = np.unique(observed)
        if len(distinct) > MOST_INCOMPLETE_LEVELS:
            raise SizeLimitError(
                f"{node.name!r} has {len(distinct):,} levels and needs a model of its own; the limit for "
                f"that is {MOST_INCOMPLETE_LEVELS}. Merge levels, or leave it out."
            )
        labels = tuple(
            f"{v:g}" if variable.levels is None else str(variable.levels[int(v)]) for v in distinct
        )
        return ObservedVariable(node.name, observed, labels, variable.ordered)

    def _placeholders(self, name: str) -> np.ndarray:
        variable, observed = self.plan.source.variable(name), self.targets[name].observed
        missing = variable.missing
        node = next(node for node in self.plan.nodes if node.name == name)
        slots = (
            self.plan.groups[missing]
            if node.per_cluster and self.plan.groups is not None
            else np.arange(missing.sum())
        )
        cells = observed[slots % len(observed)]
        if variable.limits is None:
            return cells
        _, first, unit = np.unique(slots, return_index=True, return_inverse=True)
        return np.where(variable.limits.restricted[missing], variable.limits.start[missing], cells)[first][
            unit
        ]

    def _fill(self, name: str) -> np.ndarray:
        variable = self.plan.source.variable(name)
        values = modelled_values(variable).copy()
        values[variable.missing] = self.placeholders[name]
        return values

    def _mend_placeholders(self) -> None:
        """Redraw placeholders that leave a term of several variables undefined, as ``np.log(x - z)``."""
        rng, source = np.random.default_rng(0), self.plan.source
        shared = [
            e for e in self._users if len(e.variables) > 1 and not self._filled.keys().isdisjoint(e.variables)
        ]
        for _ in range(500):
            faulty = None
            for expression in shared:
                inputs = {v: self._filled.get(v, source.variable(v).values) for v in expression.variables}
                if any(np.isnan(values).any() for values in inputs.values()):
                    continue
                if (undefined := expression.is_undefined(expression.evaluate(inputs))).any():
                    faulty = expression.name, undefined
                    for name in self._filled.keys() & inputs.keys():
                        missing = source.variable(name).missing
                        redrawn = undefined[missing]
                        self.placeholders[name][redrawn] = rng.choice(
                            self.targets[name].observed, redrawn.sum()
                        )
                        self._filled[name] = self._fill(name)
            if faulty is None:
                return
        assert faulty is not None
        raise DataError(
            f"The term {faulty[0]!r} is undefined in {source.name_rows(faulty[1])} whatever observed value "
            "fills the gap. Correct these rows, or compute the term as a column and impute that."
        )

    def model(self) -> SequentialModel:
        """Return the model that the choice starts from. Default factors share the longest one's columns."""
        nodes = self.plan.nodes
        longest = max((node.terms for node in nodes if node.has_default_terms), key=len, default=None)
        shared = None if longest is None else self.columns(longest)
        factors = []
        for node in nodes:
            is_prefix = (
                longest is not None and node.has_default_terms and longest[: len(node.terms)] == node.terms
            )
            columns = shared if is_prefix and shared else self.columns(node.terms)
            factors.append(self.factor(node, columns, self._first_law(node), len(node.terms)))
        plan = self.plan
        return SequentialModel(
            tuple(factors),
            plan.weights,
            plan.groups,
            plan.finish,
            plan.crossed,
            plan.ties,
            plan.predetermined,
        )

    def columns(self, terms: tuple[TermCode, ...]) -> Columns:
        return Columns(self._design(terms), self._filled, terms)

    def _first_law(self, node: Node) -> Law:
        target = self.targets[node.name]
        if isinstance(node.law, Law):
            return node.law
        if not isinstance(node.law, str):
            if node.may_leave_family and (law := outside_family(target, node.law, node.offset is not None)):
                return law
            return law_of_family(
                node.law, target.observed, centred=() in node.terms, adaptive=node.may_change_law
            )
        if target.labels and node.law not in FOR_CATEGORIES:
            raise DataError(f"{node.name!r} holds categories, so its law= must be one of {FOR_CATEGORIES}.")
        return LAWS[node.law](target)

    def factor(self, node: Node, columns: Columns, law: Law, n_terms: int | None = None) -> Factor:
        """Return the factor with `law`, on the first `n_terms` terms of `columns`."""
        width = len(columns) if n_terms is None else int((columns.term_of < n_terms).sum())
        size = len(law.predictors) * width + len(law.shape_names)
        if size > MOST_PARAMETERS:
            raise SizeLimitError(
                f"The model for {node.name!r} would have {size:,} parameters; the limit is "
                f"{MOST_PARAMETERS:,}. Merge levels, or give it fewer terms through models=."
            )
        variable = self.plan.source.variable(node.name)
        observed = modelled_values(variable)
        offset = None if node.offset is None else node.offset / law.unit
        rows = (
            ALL_ROWS
            if len(observed) <= _ROWS_FOR_PRIOR
            else slice(None, None, len(observed) // _ROWS_FOR_PRIOR)
        )
        matrix = columns.build(rows, {name: values[rows] for name, values in self._filled.items()}, n_terms)
        y = self._filled.get(node.name, observed)[rows]
        cases = Observations(y, matrix, np.ones(len(y)), None if offset is None else offset[rows])
        regression = ConditionalModel.start(law, cases, columns.has_intercept)
        unseen = {} if node.is_outcome else self._unseen_levels(variable, columns, width, law)
        regression = replace(regression, prior=_weak_prior(regression, node, columns, matrix, unseen))
        family = node.law if isinstance(node.law, Family) else None
        possible = self._possible(node, law)
        return Factor(
            node.name,
            observed,
            columns,
            regression,
            possible,
            offset,
            node.per_cluster,
            family,
            tuple(unseen),
            variable.skipped,
            variable.limits,
            node.random_intercepts,
            node.random_slopes,
            node.unshrunk,
        )

    def _unseen_levels(
        self, target: Variable, columns: Columns, width: int, law: Law
    ) -> dict[str, np.ndarray]:
        """Return a prior for each level that is never seen with the target, as a draw from among the others.

        Each is the level's columns less their mean over the rest, in sds of the other levels' means.
        `require_imputable` has refused the levels for which that would not do.
        """
        contrasts, is_seen = {}, ~np.isnan(target.provisional)
        if target.skipped is not None:
            is_seen &= ~target.skipped
        for k, term in enumerate(columns.terms[: columns.term_of[width - 1] + 1]):
            expression = columns.design.expressions[term.factors[0]] if len(term.factors) == 1 else None
            if expression is None or expression.levels is None:
                continue
            count = partial(np.bincount, minlength=len(expression.levels) + 1)
            codes, values = expression.observed + 1, target.provisional[is_seen]
            seen = count(codes[is_seen])[1:]
            if seen.all() or not seen.any():
                continue
            means = (
                count(codes[is_seen], values - values.mean())[1:][seen > 0] / seen[seen > 0] / values.std()
            )
            # A standard deviation is about twice as long on the scale of log-odds.
            sd = np.sqrt((means @ means + 1) / len(means)) * (1 if law.support is None else 2)
            table, own = term.products[0][0][1], np.flatnonzero(columns.term_of == k)
            assert table is not None
            for level in np.flatnonzero(seen == 0):
                label = f"{term.name} = {expression.levels[level]}"
                contrasts[label] = np.zeros(width)
                contrast = table[:, level] - table[:, :-1] @ seen / seen.sum()
                contrasts[label][own] = contrast / columns.scale[own] / sd
        return contrasts

    def _possible(self, node: Node, law: Law) -> PossibleValues:
        given = [
            -np.inf if node.bounds[0] is None else node.bounds[0],
            np.inf if node.bounds[1] is None else node.bounds[1],
        ]
        variable = self.plan.source.variable(node.name)
        outside = ((variable.values < given[0]) | (variable.values > given[1])) & variable.answered
        if outside.any():
            raise DataError(
                f"{node.name!r} lies outside its bounds {node.bounds} in "
                f"{self.plan.source.name_rows(outside)}. Widen the bounds, or correct these values."
            )
        if law.support is not None and not isinstance(node.law, Family):
            return PossibleValues()
        if isinstance(node.law, Law):
            return PossibleValues(*given)
        target = self.targets[node.name]
        return target.reach or _within_bounds(node, target, variable)


def _within_bounds(node: Node, target: ObservedVariable, variable: Variable) -> PossibleValues:
    """Return the values that the data, the user's bounds and the formula's terms allow."""
    learned = PossibleValues.learn(target.observed)
    if len(np.unique(target.observed)) == 2:
        learned = replace(learned, lower=target.observed.min(), upper=target.observed.max())
    if node.law == "plain":
        # The user asked for the plain model, which coarse rounding or an unstated bound would change.
        learned = PossibleValues(
            origin=learned.origin, step=learned.step * (learned.step < target.observed.std() / 4)
        )
    lower, upper = (
        next(end for end in ends if end is not None)
        for ends in zip(node.bounds, variable.bounds, (learned.lower, learned.upper), strict=True)
    )
    return replace(learned, lower=max(lower, target.domain[0]), upper=min(upper, target.domain[1]))


def _weak_prior(
    regression: ConditionalModel, node: Node, columns: Columns, matrix: np.ndarray, unseen: Values
) -> Prior:
    """Shrink just enough that separation, rare levels and collinearity do no harm.

    Where a variable is in several terms, a prior on each coefficient would depend on the variable's origin.
    Those terms get only Zellner's prior, which is on the linear predictor as a whole.
    """
    is_outcome = node.is_outcome
    terms = [columns.terms[k] for k in columns.term_of[: regression.width]]
    uses = Counter(name for term in set(terms) for name in term.variables)
    is_shrunk = [
        bool(term.factors)
        and (
            node.has_default_terms
            or term.factors not in node.terms
            or all(uses[v] == 1 for v in term.variables)
        )
        for term in terms
    ]
    ridge = np.where(is_shrunk, (_OUTCOME_SD if is_outcome else _COVARIATE_SD) ** -2, 0)
    joint = matrix @ matrix.T / matrix.shape[1] / _JOINT_SD**2
    joint[np.diag_indices_from(joint)] += ridge + 1e-14
    for contrast in unseen.values():
        joint += np.outer(contrast, contrast)
    split = regression.n_coefficients
    precision = np.eye(len(regression.template)) / _SHAPE_SD**2
    precision[:split, :split] = np.kron(np.eye(len(regression.law.predictors)), joint)
    if "log sd" in regression.law.predictors:
        spread = np.arange(regression.width, 2 * regression.width)
        precision[spread, spread] += 1.0
    free = regression.free
    return Prior(regression.initial, precision[np.ix_(free, free)], 1e-8 if is_outcome else 1e-2)
