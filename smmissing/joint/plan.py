"""Which variables the sequential model models, in what order, and given what."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smmissing.data.design import TermCode, parse_formula
from smmissing.data.expression import Expression
from smmissing.data.names import columns_read
from smmissing.data.source import Source
from smmissing.data.terms import default_term
from smmissing.distributions.base import Law
from smmissing.distributions.catalogue import LAWS
from smmissing.errors import FormulaError
from smmissing.joint.ruled_variables import distribution_for, filters_of, informative, modelling_order
from smmissing.joint.ties import Tie
from smmissing.numerics.families import Family


@dataclass(frozen=True)
class Covariate:
    """The user's wishes for one variable's model. Made by `covariate`."""

    terms: str | None = None
    law: str = "auto"
    bounds: tuple[float | None, float | None] = (None, None)


def covariate(
    terms: str | None = None, *, law: str = "auto", bounds: tuple[float | None, float | None] = (None, None)
) -> Covariate:
    """Describe an incomplete variable's model, for the ``models`` option. What is left out is chosen.

    Parameters
    ----------
    terms : str, optional
        The right-hand side: other covariates, never the outcome.
    law : str
        ``"auto"``, ``"plain"``, ``"normal"``, ``"lognormal"``, ``"flexible"``, ``"two_part"``,
        ``"censored"``, ``"censored_lognormal"``, ``"poisson"``, ``"negative_binomial"``,
        ``"lognormal_count"``, ``"hurdle"``, ``"ordinal"``, ``"tilted"`` or ``"multinomial"``.
    bounds : tuple
        The least and the greatest possible value; ``None`` for no bound.

    Examples
    --------
    >>> import smmissing as smm
    >>> models = {"chol": smm.covariate("age + sex", law="lognormal", bounds=(50, 2000))}
    """
    if law not in LAWS:
        raise ValueError(f"law must be one of {', '.join(map(repr, LAWS))}, not {law!r}.")
    return Covariate(terms, law, bounds)


@dataclass(frozen=True, eq=False)
class Node:
    """A factor that is yet to be built.

    Attributes
    ----------
    name : str
        The target, a variable of the plan's source.
    law : str, Family or Law
        A name from the catalogue; or for an outcome, its family or the analysis's own likelihood.
    has_default_terms : bool
        Whether `terms` are just the main effects of what comes before.
    may_add_terms, may_change_law : bool
        What the data may revise.
    may_leave_family : bool
        Whether an outcome's model may give up the family's link too, to weigh imputed covariates better.
    """

    name: str
    terms: tuple[TermCode, ...]
    law: str | Family | Law = "auto"
    has_default_terms: bool = False
    may_add_terms: bool = False
    may_change_law: bool = False
    bounds: tuple[float | None, float | None] = (None, None)
    offset: np.ndarray | None = None
    per_cluster: bool = False
    may_leave_family: bool = False
    #: Whether it has them if the plan has `groups`.
    random_intercepts: bool = True
    #: The names of design columns whose slopes vary over `groups` too.
    random_slopes: tuple[str, ...] = ()
    #: The positions, among `groups` and `crossed`, of the sets whose intercepts are fixed effects.
    unshrunk: tuple[int, ...] = ()
    #: Whether the default may not give it long-tailed errors.
    keeps_normal_errors: bool = False

    @property
    def is_outcome(self) -> bool:
        """Whether its distribution is the analysis's own."""
        return not isinstance(self.law, str)


@dataclass(frozen=True, eq=False)
class Plan:
    """Nodes in the sequential model's order, with the data that they read.

    Attributes
    ----------
    expressions : tuple of Expression
        The user's compiled factors. They are reused, and they show each variable's scale and domain.
    groups : ndarray or None
        Cluster codes, if factors are to have random intercepts.
    finish : callable or None
        As for `SequentialModel`.
    outcomes : tuple of str
        Complete variables that describe the outcome, for models of who is missing.
    """

    source: Source
    nodes: tuple[Node, ...]
    expressions: tuple[Expression, ...] = ()
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    finish: Callable[..., dict[str, np.ndarray]] | None = None
    #: The codes of further sets of intercepts, which need not be nested in `groups`.
    crossed: tuple[np.ndarray, ...] = ()
    #: The targets that are lags or leads of one series.
    ties: tuple[Tie, ...] = ()
    #: The complete lags of the outcome.
    predetermined: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()
    #: The formula's factors whose dummies the intercepts replace.
    identifiers: tuple[str, ...] = ()

    def main_effects(self, names: Sequence[str]) -> tuple[TermCode, ...]:
        """Return an intercept, and each of `names` on the scale that the user's formula gives it."""
        return ((), *((default_term(name, self.source, self.expressions),) for name in names))

    def then(self, *nodes: Node) -> Plan:
        return replace(self, nodes=(*self.nodes, *nodes))

    def is_incomplete(self, name: str) -> bool:
        return bool(self.source.variable(name).missing.any())

    def reads(self, terms: Sequence[TermCode]) -> list[str]:
        """Return the variables that `terms` name."""
        return list(
            dict.fromkeys(v for term in terms for code in term for v in columns_read(code, self.source))
        )


def read_models(source: Source, models: Mapping[str, str | Covariate] | None) -> dict[str, Covariate]:
    """Return the ``models`` option by column name. A string stands for the plain law."""
    if models is not None and not isinstance(models, Mapping):
        raise TypeError("models must be a dict such as {'x': 'z + w'}.")
    for name in models or ():
        source.require_raw(name, "models")
    return {
        source.variable(name).name: wish if isinstance(wish, Covariate) else Covariate(wish, "plain")
        for name, wish in (models or {}).items()
    }


def add_variables(
    plan: Plan,
    targets: Sequence[str],
    given: Sequence[str],
    wishes: Mapping[str, Covariate],
    *,
    forbidden: Sequence[str] = (),
    cluster_level: Sequence[str] = (),
) -> Plan:
    """Append a node for each of `targets`: by default, given `given` and the targets before it.

    Those with terms of the user's come in the user's order. The rest follow, best observed first, unless a
    user's terms need them sooner. No terms may read `forbidden`. A target in `cluster_level` comes first,
    and by default sees only others of that kind.
    """
    written = {
        name: _parse(name, wish.terms) for name, wish in wishes.items() if name in targets and wish.terms
    }
    done, order = {node.name for node in plan.nodes}, []
    for name, terms in written.items():
        for needed in (*filters_of(plan.source, name), *plan.reads(terms)):
            if needed == name or needed in forbidden or (needed in written and needed not in order):
                raise FormulaError(
                    f"The model for {name!r} reads {needed!r}. Each model may read only complete covariates "
                    "and variables listed before it. Leave out the outcome: the analysis formula links to it "
                    "already."
                )
            if (
                needed not in done
                and needed not in order
                and (needed in targets or plan.is_incomplete(needed))
            ):
                order.append(needed)
        order.append(name)
    order += sorted(
        (name for name in targets if name not in order), key=lambda v: modelling_order(plan.source, v)
    )
    if not written:
        order.sort(key=lambda name: name not in cluster_level)

    for position, name in enumerate(order):
        wish, per_cluster = wishes.get(name, Covariate()), name in cluster_level
        parents = [v for v in (*given, *order[:position]) if not per_cluster or v in cluster_level]
        law = distribution_for(plan.source.variable(name), wish.law)
        node = Node(
            name,
            written.get(name) or plan.main_effects(informative(plan.source, name, parents)),
            law,
            has_default_terms=name not in written,
            may_add_terms=name not in written,
            may_change_law=law in ("auto", "flexible"),
            bounds=wish.bounds,
            per_cluster=per_cluster,
        )
        plan = plan.then(node)
    return with_evidence(plan)


def with_evidence(plan: Plan) -> Plan:
    """Add a model of whether a follow-up question was answered, for each filter that `plan` now imputes."""
    done = {node.name for node in plan.nodes}
    for name, condition in plan.source.evidence.items():
        is_imputed = done.issuperset(each for each in condition.inputs if plan.is_incomplete(each))
        if is_imputed and name not in done and len(np.unique(plan.source.variable(name).examples)) > 1:
            plan = plan.then(Node(name, ((), (condition.code,)), "auto"))
    return plan


def _parse(name: str, text: str) -> tuple[TermCode, ...]:
    left, right = parse_formula(text)
    if left:
        raise FormulaError(f"For {name!r}, give only a right-hand side, without '~', in place of {text!r}.")
    return tuple(right)
