"""The predictors of each visit's outcome in the sequential model for repeated measures."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Design, TermCode, quote
from smmissing.data.expression import Expression
from smmissing.data.terms import default_term
from smmissing.data.visits.panel import Panel
from smmissing.data.visits.wide import Wide
from smmissing.errors import IdentificationError
from smmissing.numerics.gee import solve_gee
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.scaling import whiten

MOST_LAGS = 10
# Two visits that fewer subjects have both attended say nothing of how they are related.
_FEWEST_TOGETHER = 3


def _labels(terms: Sequence[TermCode]) -> str:
    return ", ".join(":".join(term) for term in terms)


class VisitTerms:
    """Chooses the terms for `outcome` at each visit. The columns `required` are always among them.

    Attributes
    ----------
    source : Source
        The wide data, with any score that a sparse visit needed.
    expressions : tuple of Expression
        The factors that the terms name.
    repairs : dict
        What had to be simplified, with the visits at which it was.
    """

    def __init__(
        self,
        panel: Panel,
        analysis: Regression,
        wide: Wide,
        outcome: Variable,
        required: Sequence[str],
        arm: str | None,
    ) -> None:
        self.panel, self.analysis, self.wide, self.outcome, self.arm = panel, analysis, wide, outcome, arm
        source, known, visits = analysis.source, analysis.design.expressions, range(panel.n_visits)
        names = [name for name in (*required, *analysis.auxiliary) if name in wide.courses]
        self._effects = {
            name: Expression(default_term(name, source, known.values()), source) for name in names
        }
        self.formula = [[known[code] for code in term.factors] for term in analysis.design.terms]
        self.formula += [[self._effects[name]] for name in required if name in names]
        self.auxiliary = [[self._effects[name]] for name in analysis.auxiliary if name in names]
        for visit in visits:
            self._at(self.formula + self.auxiliary, visit)
        # Terms that the data call for later must see an earlier outcome on this same scale.
        lags = [Expression(code, wide.source) for code in map(self._lag, visits) if code]
        self.source, self.expressions = wide.source, (*wide.expressions.values(), *lags)
        self.repairs: dict[str, list[str]] = {}
        self._compiled: dict[str, Expression] = {}

    def _at(self, terms: Sequence[Sequence[Expression]], visit: int) -> list[TermCode]:
        return [self.wide.at_visit(factors, visit) for factors in terms]

    def repair(self, text: str, visit: int) -> None:
        self.repairs.setdefault(text, []).append(str(self.panel.labels[visit]))

    def choose(self, visit: int, seen: np.ndarray) -> tuple[TermCode, ...]:
        """The formula's terms and the last outcome, and then as much more as the subjects seen allow."""
        count, family = int(seen.sum()), self.analysis.family
        earlier = [s for s in range(visit - 1, -1, -1) if self._lag(s)]
        together = [
            s
            for s in earlier
            if (seen & ~self.outcome.missing[s :: self.panel.n_visits]).sum() >= _FEWEST_TOGETHER
        ]
        if together != earlier:
            self.repair("Earlier visits that almost no subject shares were left out of the model", visit)
        lags: list[TermCode] = [(self._lag(s),) for s in together]
        if not seen.all():
            self.require_enough(count, 4, visit)
        formula, replaced = self._estimable([(), *self._at(self.formula, visit)], visit, seen)
        terms, width = self._independent(formula + lags[:1])
        if not seen.all():
            self.require_enough(count, width + 2, visit)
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
                self.repair("For want of subjects, the auxiliaries were left out of the model", visit)
                groups[1:] = [group[:1] for group in groups[1:]]
            elif len(wider) > len(terms):
                break
        older = [code for (code,) in lags if (code,) not in terms]
        if older and self._independent(terms)[1] + 1 <= max(room, 1.5 * room - 2):
            self.repair("The older visits entered the model only through their mean", visit)
            return [*terms, (f"I(({' + '.join(older)}) / {len(older)})",)]
        if older:
            self.repair("For want of subjects, the older visits were left out of the model", visit)
        return terms

    def _slopes_by_arm(self, lags: list[TermCode], seen: np.ndarray, width: int) -> list[TermCode]:
        """Give each arm its own covariance, if every arm is large enough to show it."""
        assert self.arm is not None
        sizes = np.unique(self.source.variable(self.arm).values[seen], return_counts=True)[1]
        arm = self.wide.at_visit([self._effects[self.arm]], 0)
        return [(*arm, *lag) for lag in lags] if sizes.min() >= 10 * width else []

    def _lag(self, visit: int) -> str:
        """An earlier outcome as a predictor. Under a log link a raw one would make the mean explode."""
        name, family = self.wide.column(self.outcome.name, visit), self.analysis.family
        if name is None:
            return ""
        if family.link.name != "log" or family.name in ("binomial", "gaussian"):
            return quote(name)
        return f"np.log1p({quote(name)})" if family.discrete else f"np.log({quote(name)})"

    def require_enough(self, count: int, needed: int, visit: int) -> None:
        if count < needed:
            raise IdentificationError(
                f"{self.analysis.outcome.name!r} is observed in only {count} rows at "
                f"{self.panel.name_visit(visit)}, and imputing the rest needs at least {needed}. Drop or "
                "merge sparse visits; time= must be the scheduled visit, not the day on which it took place."
            )

    def _columns(self, terms: Sequence[TermCode]) -> tuple[list[TermCode], np.ndarray, np.ndarray]:
        """Return the distinct terms, their columns with gaps filled at random, and each column's term."""
        source, rng = self.source, np.random.default_rng(0)
        terms = list({frozenset(term): term for term in terms}.values())
        rank = {frozenset(term): k for k, term in enumerate(terms)}
        design = Design(terms, source, [*self.expressions, *self._compiled.values()])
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
        among_seen, among_all = (whiten(rows, drop_aliased=True).aliased for rows in (matrix[seen], matrix))
        lacking = {terms[term_of[k]] for k in among_seen if k not in among_all}
        sizes = dict(zip(terms, np.bincount(term_of), strict=True))
        steady = self._steady_terms()
        replaced = [
            t for t in terms if t in steady and (t in lacking or (seen.sum() < 3 * width and sizes[t] > 2))
        ]
        if seen.sum() < 2 * (width - sum(sizes[term] for term in replaced)) + 2:
            replaced = [term for term in terms if term in steady]
        if sum(sizes[term] for term in replaced) > 1:
            score = self._score([column for term in replaced for column in steady[term]], visit)
            self.source, name = self.source.with_variable(f"score_{visit + 1}", score)
            self.repair(f"For want of subjects, {_labels(replaced)} entered the model as one score", visit)
            terms = [*(term for term in terms if term not in replaced), (name,)]
        else:
            replaced = []
        rare = self._rare_terms(terms, visit, seen) if lacking else []
        return [term for term in terms if term not in rare], replaced + rare

    def _rare_terms(self, terms: list[TermCode], visit: int, seen: np.ndarray) -> list[TermCode]:
        """Return the terms that the subjects seen cannot estimate. Refuse any that many others need."""
        terms, matrix, term_of = self._columns(terms)
        observed = whiten(matrix[seen], drop_aliased=True)
        free = observed.null_space
        is_unknown = np.abs(matrix @ free) > 1e-8 * (np.abs(matrix) @ np.abs(free))
        rare = [terms[k] for k in np.unique(term_of[list(observed.aliased)][is_unknown.any(axis=0)])]
        if is_unknown.any(axis=1).mean() > 0.1:
            raise IdentificationError(
                f"The {seen.sum()} rows observed at {self.panel.name_visit(visit)} cannot estimate "
                f"{_labels(rare)}, which {self.panel.name_subjects(is_unknown.any(axis=1))} need. Drop that "
                "visit, or the term."
            )
        # A factor's other levels can be estimated, so it stays, and the prior covers the rare one.
        rare = [term for term in rare if (term_of == terms.index(term)).sum() == 1]
        if rare:
            self.repair(f"{_labels(rare)} could not be estimated, and was left out of the model", visit)
        return rare

    def _steady_terms(self) -> dict[TermCode, range]:
        """The formula's terms, with their columns, that are known and have one effect at every visit."""
        courses, terms = self.panel.courses, self.analysis.design.terms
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
        analysis = self.analysis
        X, rows = analysis.design.matrix(), analysis.complete
        offset = None if analysis.offset is None else analysis.offset[rows]
        y, penalty = analysis.outcome.observed[rows], 0.04 * analysis.family.discrete
        fit = fit_glm(X[rows], y, analysis.family, offset=offset, penalty=penalty, drop_aliased=True)
        params = fit.params
        if analysis.family.linear and not fit.whitening.aliased:
            # Allowing for the correlation removes most of the bias that dropout gives the available rows.
            layout = np.unique(self.panel.subject[rows], return_inverse=True)[1], self.panel.visit[rows]
            params = solve_gee(X[rows], y, *layout, analysis.family, "exchangeable", offset=offset).params
        return X[visit :: self.panel.n_visits, columns] @ params[columns]
