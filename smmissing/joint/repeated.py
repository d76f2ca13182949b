"""The plan of a chain for repeated measures: baseline covariates, and then one visit after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smmissing.data.checks import find_derived_column, require_pairs_observed
from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Design, TermCode, quote
from smmissing.data.expression import Expression
from smmissing.data.panel import Panel
from smmissing.data.problem import Problem
from smmissing.data.terms import default_term
from smmissing.data.wide import Wide
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.joint.analysis import Models
from smmissing.joint.plan import Covariate, Node, Plan, add_variables, read_models
from smmissing.numerics.gee import solve_gee
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.scaling import whiten

MOST_LAGS = 10
# Two visits that fewer subjects have both attended say nothing of how they are related.
_FEWEST_TOGETHER = 3


@dataclass(frozen=True, eq=False)
class RepeatedPlan:
    """A plan on wide data.

    Attributes
    ----------
    outcome : str
        The variable of `wide` that is imputed for the outcome: a column, or a stand-in for a transformed one.
    hidden : str or None
        The column behind such a stand-in.
    """

    plan: Plan
    wide: Wide
    outcome: str
    hidden: str | None
    notes: Sequence[str]


def plan_repeated(panel: Panel, problem: Problem, models: Models, arm: str | None = None) -> RepeatedPlan:
    """Return the chain for mi. With `arm`, it has the linear form that reference-based imputation needs."""
    require_pairs_observed(problem.source, problem.variables)
    if derived := find_derived_column(problem.source, problem.design.variables + problem.auxiliary):
        raise DataError(derived)
    planner = _Planner(panel, problem, read_models(problem.source, models), arm)
    planner.add_baseline()
    for visit in range(panel.n_visits):
        planner.add_covariates(visit)
        planner.add_outcome(visit)
    notes = [
        f"{text} at {panel.visits.name} = {', '.join(visits)}." for text, visits in planner.repairs.items()
    ]
    return RepeatedPlan(planner.plan, planner.wide, planner.outcome.name, planner.hidden, notes)


def _choose_outcome(panel: Panel, problem: Problem) -> tuple[Variable, str | None]:
    """Return what is imputed for the outcome, and the column that it hides if it is not one."""
    outcome, source = problem.outcome, problem.source
    varying = [v for v in outcome.variables if v not in panel.courses and v not in problem.design.variables]
    if not varying:
        raise FormulaError(
            f"The outcome {outcome.name!r} reads no column of its own that varies over visits."
        )
    raw = source.variable(varying[-1])
    if np.array_equal(raw.values, outcome.observed, equal_nan=True):
        return Variable(raw.name, raw.values), None
    if (raw.missing == np.isnan(outcome.observed)).all():
        return Variable(source.with_variable("outcome", outcome.observed)[1], outcome.observed), raw.name
    if not problem.family.linear or raw.levels is not None or outcome.event is not None:
        raise DataError(
            f"The columns of the outcome {outcome.name!r} are missing in different rows. Compute it as a column, "
            "and name its parts in auxiliary=."
        )
    # A change from a missing baseline is unknown, but the later measurement is not.
    return raw, None


def _labels(terms: Sequence[TermCode]) -> str:
    return ", ".join(":".join(term) for term in terms)


class _Planner:
    def __init__(
        self, panel: Panel, problem: Problem, wishes: Mapping[str, Covariate], arm: str | None
    ) -> None:
        self.panel, self.problem, self.wishes, self.arm = panel, problem, wishes, arm
        self.outcome, self.hidden = _choose_outcome(panel, problem)
        source, own = problem.source, self.hidden or self.outcome.name
        known = problem.design.expressions
        parts = [v for v in problem.outcome.variables if v != own and v not in problem.design.variables]
        extra = [v for v in (*parts, *problem.auxiliary) if v not in panel.courses or panel.courses[v].base]
        self.covariates = [*problem.design.variables, *extra]
        self._check_wishes(own)
        self.wide = Wide(panel, [*map(source.variable, self.covariates), self.outcome])
        self.formula = [[known[code] for code in term.factors] for term in problem.design.terms]
        effects = {v: Expression(default_term(v, source, known.values()), source) for v in self.covariates}
        self.formula += [[effects[v]] for v in (*parts, *([arm] if arm else [])) if v in effects]
        self.auxiliary = [[effects[v]] for v in problem.auxiliary if v in effects]
        self.effects = effects
        for visit in range(panel.n_visits):
            self._at(self.formula + self.auxiliary, visit)
        # Terms that the data call for later must see an earlier outcome on this same scale.
        lags = [
            Expression(code, self.wide.source)
            for code in map(self._outcome_code, range(panel.n_visits))
            if code
        ]
        self.plan = Plan(self.wide.source, (), (*self.wide.expressions.values(), *lags))
        self.repairs: dict[str, list[str]] = {}
        self._compiled: dict[str, Expression] = {}

    def _check_wishes(self, own: str) -> None:
        for name, wish in self.wishes.items():
            if name not in (*self.covariates, own):
                raise FormulaError(
                    f"models names {name!r}, which is neither in the formula nor an auxiliary."
                )
            if name not in self.panel.courses and (wish.terms or (name == own and wish.law != "auto")):
                raise FormulaError(
                    f"models gives a model for {name!r}, which varies over visits and so is modelled on the earlier "
                    f"ones. Give it only {'' if name == own else 'a law or '}bounds, through smmissing.covariate."
                )

    def _at(self, terms: Sequence[Sequence[Expression]], visit: int) -> list[TermCode]:
        return [self.wide.at_visit(factors, visit) for factors in terms]

    def _repair(self, text: str, visit: int) -> None:
        self.repairs.setdefault(text, []).append(str(self.panel.labels[visit]))

    def _varying(self, visit: int) -> list[str]:
        """The wide columns of the covariates that follow no rule, at one visit."""
        columns = (self.wide.column(name, visit) for name in self.covariates if name in self.wide.spread)
        return [column for column in columns if column is not None]

    def add_baseline(self) -> None:
        baseline, visits = self.wide.baseline, range(self.panel.n_visits)
        complete = [v for visit in visits for v in self._varying(visit) if not self.plan.is_incomplete(v)]
        given = [v for v in baseline if not self.plan.is_incomplete(v)] + complete[
            : self.panel.n_subjects // 20
        ]
        targets = [v for v in baseline if self.plan.is_incomplete(v)]
        wishes = {name: wish for name, wish in self.wishes.items() if name in baseline}
        later = [name for names in self.wide.spread.values() for name in names if name not in complete]
        self.plan = add_variables(self.plan, targets, given, wishes, forbidden=later)

    def add_covariates(self, visit: int) -> None:
        """Model each incomplete covariate at this visit on the baseline and on the two visits before."""
        wishes = {}
        for name in (name for name in self.covariates if name in self.wide.spread):
            course, cells = self.wide.courses[name][visit], self.panel.cells(name)[:, visit]
            if course.base is not None:
                wishes[course.base] = self.wishes.get(name, Covariate())
            elif np.isnan(cells).all() and name not in self.problem.auxiliary:
                raise IdentificationError(
                    f"{name!r} varies over visits, but is observed in none of the {len(cells)} rows at "
                    f"{self.panel.name_visit(visit)}. Fill it in, drop that visit, or remove it from the formula."
                )
            elif np.isnan(cells).any() and not np.isnan(cells).all():
                self._repair(f"Missing values of {name} were set to its one observed value", visit)
        targets = [name for name in wishes if self.plan.is_incomplete(name)]
        given = self.wide.baseline + [name for name in wishes if name not in targets]
        for earlier in range(visit - 1, max(visit - 3, -1), -1):
            outcome = self.wide.column(self.outcome.name, earlier)
            given += self._varying(earlier) + ([outcome] if outcome else [])
        self.plan = add_variables(self.plan, targets, given, wishes)

    def add_outcome(self, visit: int) -> None:
        name, family = self.wide.column(self.outcome.name, visit), self.problem.family
        seen = ~self.outcome.missing[visit :: self.panel.n_visits]
        if name is None:
            if not seen.all():
                self._require_enough(int(seen.sum()), 8, visit)
                self._repair("Missing outcomes were set to the one value that was observed", visit)
            return
        if (
            seen.all()
            and not any(self.plan.is_incomplete(node.name) for node in self.plan.nodes)
            and not self.arm
        ):
            return
        terms = self._terms(visit, seen)
        offset = None if self.problem.offset is None else self.problem.offset[visit :: self.panel.n_visits]
        bounds = self.wishes.get(self.outcome.name, Covariate()).bounds
        is_open = self.arm is None or not family.linear
        self.plan = self.plan.then(Node(name, terms, family, False, is_open, is_open, bounds, offset))

    def _terms(self, visit: int, seen: np.ndarray) -> tuple[TermCode, ...]:
        """The formula's terms and the last outcome, and then as much more as the subjects seen allow."""
        count, family = int(seen.sum()), self.problem.family
        earlier = [s for s in range(visit - 1, -1, -1) if self._outcome_code(s)]
        together = [
            s
            for s in earlier
            if (seen & ~self.outcome.missing[s :: self.panel.n_visits]).sum() >= _FEWEST_TOGETHER
        ]
        if together != earlier:
            self._repair("Earlier visits that almost no subject shares were left out of the model", visit)
        lags = [(self._outcome_code(s),) for s in together]
        if not seen.all():
            self._require_enough(count, 4, visit)
        formula, replaced = self._estimable([(), *self._at(self.formula, visit)], visit, seen)
        terms, width = self._independent(formula + lags[:1])
        if not seen.all():
            self._require_enough(count, width + 2, visit)
        room = count / (5 if family.discrete else 3)
        groups = [self._at(self.auxiliary, visit)]
        for s, lag in list(zip(together, lags, strict=True))[:MOST_LAGS]:
            groups.append([lag, *self._at(self.formula + self.auxiliary, s)])
        groups = [[term for term in group if term not in replaced] for group in groups]
        wider, width = self._independent(terms + [term for group in groups for term in group])
        if width > room or len(lags) > MOST_LAGS:
            terms = self._within(terms, groups, lags, room, visit)
        else:
            terms = wider
            if self.arm is not None and family.linear:
                terms += self._slopes_by_arm(lags, seen, width)
        return tuple(terms)

    def _within(
        self,
        terms: list[TermCode],
        groups: list[list[TermCode]],
        lags: list[TermCode],
        room: float,
        visit: int,
    ) -> list[TermCode]:
        """Add `groups` in turn while they fit. The outcomes that are left over enter through their mean."""
        for group in groups:
            wider, width = self._independent(terms + group)
            if width + 1 <= room:
                terms = wider
            elif len(wider) > len(terms) and group is groups[0]:
                self._repair("For want of subjects, the auxiliaries were left out of the model", visit)
                groups[1:] = [group[:1] for group in groups[1:]]
            elif len(wider) > len(terms):
                break
        older = [code for (code,) in lags if (code,) not in terms]
        if older and self._independent(terms)[1] + 1 <= max(room, 1.5 * room - 2):
            self._repair("The older visits entered the model only through their mean", visit)
            return [*terms, (f"I(({' + '.join(older)}) / {len(older)})",)]
        if older:
            self._repair("For want of subjects, the older visits were left out of the model", visit)
        return terms

    def _slopes_by_arm(self, lags: list[TermCode], seen: np.ndarray, width: int) -> list[TermCode]:
        """Give each arm its own covariance, if every arm is large enough to show it."""
        assert self.arm is not None
        sizes = np.unique(self.plan.source.variable(self.arm).values[seen], return_counts=True)[1]
        arm = self.wide.at_visit([self.effects[self.arm]], 0)
        return [(*arm, *lag) for lag in lags] if sizes.min() >= 10 * width else []

    def _outcome_code(self, visit: int) -> str:
        """An earlier outcome as a predictor. Under a log link a raw one would make the mean explode."""
        name, family = self.wide.column(self.outcome.name, visit), self.problem.family
        if name is None:
            return ""
        if family.link.name != "log" or family.name in ("binomial", "gaussian"):
            return quote(name)
        return f"np.log1p({quote(name)})" if family.discrete else f"np.log({quote(name)})"

    def _require_enough(self, count: int, needed: int, visit: int) -> None:
        if count < needed:
            raise IdentificationError(
                f"{self.problem.outcome.name!r} is observed in only {count} rows at {self.panel.name_visit(visit)}, "
                f"and imputing the rest needs at least {needed}. Drop or merge sparse visits; time= must be the "
                "scheduled visit, not the day on which it took place."
            )

    def _columns(self, terms: Sequence[TermCode]) -> tuple[list[TermCode], np.ndarray, np.ndarray]:
        """Return distinct terms in their order, their columns with gaps filled at random, and each one's term."""
        source, rng = self.plan.source, np.random.default_rng(0)
        terms = list({frozenset(term): term for term in terms}.values())
        rank = {frozenset(term): k for k, term in enumerate(terms)}
        design = Design(terms, source, [*self.plan.expressions, *self._compiled.values()])
        self._compiled.update(design.expressions)
        filled = {}
        for variable in map(source.variable, design.variables):
            if (missing := variable.missing).any():
                filled[variable.name] = np.where(
                    missing, rng.choice(variable.values[~missing], len(source)), variable.values
                )
        ordered = sorted(design.terms, key=lambda term: rank[frozenset(term.factors)])
        widths = [term.columns.stop - term.columns.start for term in ordered]
        matrix = np.nan_to_num(design.block(ordered, ALL_ROWS, filled).T, posinf=0, neginf=0)
        return terms, matrix, np.repeat(np.arange(len(terms)), widths)

    def _independent(self, terms: Sequence[TermCode]) -> tuple[list[TermCode], int]:
        """Drop the terms that add nothing to those before them, and count the coefficients left."""
        terms, matrix, term_of = self._columns(terms)
        kept = np.delete(term_of, whiten(matrix, drop_aliased=True).aliased)
        return [terms[k] for k in np.unique(kept)], len(kept)

    def _estimable(
        self, terms: list[TermCode], visit: int, seen: np.ndarray
    ) -> tuple[list[TermCode], list[TermCode]]:
        """Borrow from the other visits for baseline terms that this one is too sparse for.

        Such terms, like a site that no one attended, give way to their share of the formula's fit to all
        visits. Returns the terms to use, and those that were replaced.
        """
        terms, width = self._independent(terms)
        if seen.all():
            return terms, []
        terms, matrix, term_of = self._columns(terms)
        lost = set(whiten(matrix[seen], drop_aliased=True).aliased) - set(
            whiten(matrix, drop_aliased=True).aliased
        )
        lacking, sizes = (
            {terms[term_of[k]] for k in lost},
            dict(zip(terms, np.bincount(term_of), strict=True)),
        )
        steady = self._steady_terms()
        replaced = [
            t for t in terms if t in steady and (t in lacking or (seen.sum() < 3 * width and sizes[t] > 2))
        ]
        if seen.sum() < 2 * (width - sum(sizes[term] for term in replaced)) + 2:
            replaced = [term for term in terms if term in steady]
        if sum(sizes[term] for term in replaced) > 1:
            score = self._score([column for term in replaced for column in steady[term]], visit)
            source, name = self.plan.source.with_variable(f"score_{visit + 1}", score)
            self.plan = replace(self.plan, source=source)
            self._repair(f"For want of subjects, {_labels(replaced)} entered the model as one score", visit)
            terms = [*(term for term in terms if term not in replaced), (name,)]
        else:
            replaced = []
        rare = self._rare_terms(terms, visit, seen) if lacking else []
        return [term for term in terms if term not in rare], replaced + rare

    def _rare_terms(self, terms: list[TermCode], visit: int, seen: np.ndarray) -> list[TermCode]:
        """Return the terms that no subject seen at this visit can estimate. Refuse any that many others need."""
        terms, matrix, term_of = self._columns(terms)
        observed = whiten(matrix[seen], drop_aliased=True)
        free = observed.null_space
        is_unknown = np.abs(matrix @ free) > 1e-8 * (np.abs(matrix) @ np.abs(free))
        rare = [terms[k] for k in np.unique(term_of[list(observed.aliased)][is_unknown.any(axis=0)])]
        if is_unknown.any(axis=1).mean() > 0.1:
            raise IdentificationError(
                f"The {seen.sum()} rows observed at {self.panel.name_visit(visit)} cannot estimate {_labels(rare)}, "
                f"which {self.panel.name_subjects(is_unknown.any(axis=1))} need. Drop that visit, or the term."
            )
        if rare:
            self._repair(f"{_labels(rare)} could not be estimated, and was left out of the model", visit)
        return rare

    def _steady_terms(self) -> dict[TermCode, range]:
        """The formula's terms, with their columns, that are known and have one effect at every visit."""
        courses, terms = self.panel.courses, self.problem.design.terms
        constant = {
            name
            for name, course in courses.items()
            if course.is_constant and name != self.arm and not np.isnan(self.panel.cells(name)).any()
        }
        crossed = {name for term in terms if not term.variables <= constant for name in term.variables}
        return {
            term.factors: range(term.columns.start, term.columns.stop)
            for term in terms
            if term.factors and term.variables <= constant - crossed
        }

    def _score(self, columns: list[int], visit: int) -> np.ndarray:
        problem = self.problem
        X, rows = problem.design.matrix(), problem.complete
        offset = None if problem.offset is None else problem.offset[rows]
        y, penalty = problem.outcome.observed[rows], 0.04 * problem.family.discrete
        fit = fit_glm(X[rows], y, problem.family, offset=offset, penalty=penalty, drop_aliased=True)
        params = fit.params
        if problem.family.linear and not fit.whitening.aliased:
            # Allowing for the correlation removes most of the bias that dropout gives the available rows.
            layout = np.unique(self.panel.subject[rows], return_inverse=True)[1], self.panel.visit[rows]
            params = solve_gee(X[rows], y, *layout, problem.family, "exchangeable", offset=offset).params
        return X[visit :: self.panel.n_visits, columns] @ params[columns]
