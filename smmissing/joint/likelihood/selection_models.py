"""Selection models: logistic factors for being observed, which may read the unseen values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from smmissing.data.design import TermCode, parse_formula, quote
from smmissing.data.outcome import Outcome
from smmissing.distributions.family import Logistic
from smmissing.distributions.regression import Prior
from smmissing.errors import DataError, FormulaError
from smmissing.joint.build import Builder
from smmissing.joint.formula_plan import AnalysisPlan
from smmissing.joint.plan import Node, Plan
from smmissing.joint.sequential import Factor, SequentialModel

Formulas = Mapping[str, str]
#: A value for some coefficients of some selection models, as in ``{"y": {"y": 0.5}}``.
ByCoefficient = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Selection:
    """How one selection factor stands to the user's request.

    Attributes
    ----------
    variable, target : str
        What may be unobserved, as the user named it and as the joint model does.
    names, terms : list of str
        Each column's name, and that of its term.
    unseen, own : ndarray of bool
        The columns that read any incomplete variable, and those that read the variable itself.
    """

    variable: str
    target: str
    formula: str
    position: int
    names: list[str]
    terms: list[str]
    unseen: np.ndarray
    own: np.ndarray

    @staticmethod
    def match(
        selections: Sequence[Selection], given: ByCoefficient | None, option: str
    ) -> Iterator[tuple[Selection, dict[int, Any]]]:
        """Yield each selection model that the option names, with its values by column."""
        if given is None:
            return
        if not (isinstance(given, Mapping) and all(isinstance(part, Mapping) for part in given.values())):
            raise TypeError(
                f"{option} names a selection model and then a coefficient: {{'y': {{'y': ...}}}}."
            )
        known = {selection.variable: selection for selection in selections}
        for variable, values in given.items():
            if variable not in known:
                raise FormulaError(
                    f"{option} names {variable!r}, which has no selection model. Add one, as in "
                    f"selection={{{variable!r}: {quote(str(variable))!r}}}."
                )
            yield known[variable], {known[variable].column(name): value for name, value in values.items()}

    def column(self, name: str) -> int:
        """Find a coefficient by its name or, if it is its term's only one, by the term's."""
        wanted = "".join(str(name).split())
        for labels in (self.names, self.terms):
            found = [k for k, label in enumerate(labels) if wanted in ("".join(label.split()), label[3:-2])]
            if len(found) == 1:
                return found[0]
        raise FormulaError(
            f"The selection model for {self.variable!r} has no coefficient {name!r}. Use one of {self.names}."
        )

    def check_fixed(self, values: dict[int, Any]) -> dict[int, float]:
        for column, value in values.items():
            if not (isinstance(value, Real) and np.isfinite(float(value))):
                raise DataError(f"fixed needs a finite number for {self.names[column]!r}, not {value!r}.")
            if self.names[column] == "Intercept":
                raise FormulaError(
                    f"The intercept for observing {self.variable!r} follows from the share that is observed, "
                    "and cannot be fixed. Fix a slope."
                )
        return values

    def held(self, sequential: SequentialModel) -> dict[str, float]:
        """Return the fixed coefficients, in the user's units."""
        factor = sequential.factors[self.position]
        values = factor.regression.template / factor.columns.scale
        return {self.names[k]: float(values[k]) for k in np.flatnonzero(~factor.regression.free)}

    def estimated(self, sequential: SequentialModel) -> np.ndarray:
        """Mark the free coefficients that say how far the data are from missing at random."""
        return self.unseen & sequential.factors[self.position].regression.free

    def excluded(self, sequential: SequentialModel) -> list[str]:
        """Return the variables that are related to the unseen ones, and that this model leaves out."""
        read = sequential.factors[self.position].parents
        unseen = {f.target for f in sequential.factors if len(f.missing_rows) and f.target in read}
        tied = [
            (factor.target, *factor.parents)
            for factor in sequential.factors[: self.position]
            if unseen.intersection((factor.target, *factor.parents))
            and not factor.target.startswith(_INDICATOR)
        ]
        return [name for name in dict.fromkeys(n for names in tied for n in names) if name not in read]


_INDICATOR = "is observed: "


def hold(factor: Factor, values: Mapping[int, float]) -> Factor:
    """Return the factor with the coefficients of some columns fixed, in the user's units."""
    regression = factor.regression
    template, free = regression.template.copy(), regression.free.copy()
    for column, value in values.items():
        template[column], free[column] = value * factor.columns.scale[column], False
    assert regression.prior is not None
    kept = free[regression.free]
    prior = Prior(regression.prior.mean[kept], regression.prior.precision[np.ix_(kept, kept)])
    return replace(factor, regression=replace(regression, template=template, free=free, prior=prior))


def _target(planned: AnalysisPlan, outcome: Outcome, variable: str) -> str:
    source = planned.plan.source
    assert planned.outcome is not None
    if "".join(variable.split()) == "".join(outcome.name.split()) or variable == planned.hidden:
        name = planned.outcome
    else:
        name = source.variable(variable).name
    if not source.variable(name).missing.any():
        raise DataError(f"selection names {variable!r}, which has no missing value. Remove it.")
    if name not in [node.name for node in planned.plan.nodes]:
        raise FormulaError(
            f"selection names {variable!r}, which is neither in the formula nor an auxiliary. "
            "Add it to auxiliary=."
        )
    return name


def _terms(planned: AnalysisPlan, outcome: Outcome, variable: str, text: str) -> tuple[TermCode, ...]:
    """Parse a right-hand side, in which a transformed outcome stands for the joint model's variable."""
    left, terms = parse_formula(text)
    if left:
        raise FormulaError(
            f"For {variable!r}, give only a right-hand side, without '~', in place of {text!r}."
        )
    assert planned.outcome is not None
    if planned.hidden is not None:
        terms = [tuple(code.replace(outcome.name, planned.outcome) for code in term) for term in terms]
    targets = [node.name for node in planned.plan.nodes]
    for name in planned.plan.reads(terms):
        if name == planned.hidden:
            raise FormulaError(
                f"The selection model for {variable!r} reads {name!r}, but the formula models "
                f"{outcome.name!r}. Write {outcome.name} there too."
            )
        if name not in targets and (missing := planned.plan.source.variable(name).missing).any():
            raise DataError(
                f"The selection model for {variable!r} reads {name!r}, which is missing in "
                f"{planned.plan.source.name_rows(missing)} and has no model. Add it to auxiliary=."
            )
    return tuple(terms)


def build_selections(
    planned: AnalysisPlan, outcome: Outcome, formulas: Formulas | None
) -> tuple[tuple[Selection, ...], list[Factor]]:
    """Return the ``selection`` option's models, and their factors, which follow the plan's."""
    if formulas is not None and not isinstance(formulas, Mapping):
        raise TypeError("selection must be a dict such as {'y': 'y + z'}.")
    if not formulas:
        return (), []
    plan: Plan = planned.plan
    targets = {variable: _target(planned, outcome, str(variable)) for variable in formulas}
    if len(set(targets.values())) < len(targets):
        raise FormulaError(f"selection has two models for one variable among {list(targets)}. Remove one.")
    for variable, text in formulas.items():
        is_observed = ~plan.source.variable(targets[variable]).missing
        source, name = plan.source.with_variable(_INDICATOR + targets[variable], is_observed * 1.0)
        plan = replace(plan, source=source).then(
            Node(name, _terms(planned, outcome, variable, text), "plain")
        )

    def spelled(label: str) -> str:
        return label if planned.hidden is None else label.replace(str(planned.outcome), outcome.name)

    builder, selections, factors = Builder(plan), [], []
    for position, (variable, text) in enumerate(formulas.items(), len(planned.plan.nodes)):
        node = plan.nodes[position]
        columns = builder.columns(node.terms)
        factors.append(builder.factor(node, columns, Logistic(np.array([0.0, 1.0]))))
        terms = [columns.terms[k] for k in columns.term_of]
        own = np.array([targets[variable] in term.variables for term in terms])
        unseen = np.array([any(map(plan.is_incomplete, term.variables)) for term in terms])
        is_outcome = [planned.outcome in term.variables for term in terms]
        names, term_names = (
            [spelled(label) if swap else label for label, swap in zip(labels, is_outcome, strict=True)]
            for labels in (columns.names, [term.name for term in terms])
        )
        selections.append(
            Selection(variable, targets[variable], text, position, names, term_names, unseen, own)
        )
    return tuple(selections), factors
