"""The default terms of response and working models: flexible, bounded in the tails, and shrunk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, groupby
from typing import cast

import numpy as np
from scipy.special import ndtri

from smmissing.data.design import ALL_ROWS, Design, Rows, Term, TermCode
from smmissing.data.expression import Values
from smmissing.numerics.scaling import times, whiten
from smmissing.numerics.shrinkage import NormalScores, adaptive_ridge, ridge_basis
from smmissing.numerics.sparse import SparseProduct, side_by_side
from smmissing.weighting.stages import Study

#: The prior variance of all the terms of a kind together, over the residual variance.
_PRIOR_VARIANCE = {"main": 1.0, "curve": 0.04, "product": 0.04}
#: How many of the variables most related to the target get curves, and products with one another.
_MOST_CURVED, _MOST_CROSSED = 12, 6
_MOST_LEVELS_CROSSED = 6
_KNOTS = ndtri([0.1, 0.3, 0.5, 0.7, 0.9])
_FENCE = 4.0  # standard deviations
_ROWS_AT_ONCE = 2**13


@dataclass(frozen=True, eq=False)
class _Margin:
    """One variable's simplest coding: indicators of its `levels`, or else normal scores."""

    name: str
    values: np.ndarray
    levels: np.ndarray | None
    scores: NormalScores
    fences: tuple[float, float] | None
    order: np.ndarray | None = None

    @classmethod
    def learn(cls, study: Study, name: str, plain: Design, rows: Rows) -> _Margin:
        variable = study.source.variable(name)
        observed = variable.values[rows]
        scores = NormalScores.learn(observed)
        if variable.levels is not None or name in plain.nominal or len(scores.values) <= 2:
            return cls(name, variable.values, np.unique(observed)[1:], scores, None)
        kept = np.clip(observed, *scores.values[[0, -1]])
        for _ in range(3):
            centre, reach = kept.mean(), _FENCE * kept.std()
            kept.clip(centre - reach, centre + reach, out=kept)
        fences = (kept.min(), kept.max()) if (kept != observed).any() else None
        return cls(name, variable.values, None, scores, fences, study.order(name))

    @property
    def label(self) -> str:
        return f"rank({self.name})" if self.levels is None else self.name

    @cached_property
    def _own_scores(self) -> np.ndarray:
        """Interpolation is several times quicker on sorted values."""
        scores = np.empty(len(self.values))
        scores[self.order] = self.scores(self.values[self.order])
        return scores

    def given(self, rows: Rows, values: Values) -> np.ndarray:
        return values[self.name] if self.name in values else self.values[rows]

    def coded(self, rows: Rows, values: Values) -> np.ndarray:
        if self.levels is not None:
            return 1.0 * (self.given(rows, values) == self.levels[:, None])
        return (self.scores(values[self.name]) if self.name in values else self._own_scores[rows])[None]

    def relation(self, rows: Rows, target: np.ndarray) -> float:
        """Return how far the chi-square of its relation to the whitened `target` exceeds chance."""
        coded = self.coded(rows, {})
        columns = _whitened(coded if self.levels is not None else np.vstack([coded, coded**2]))
        degrees = len(columns) * len(target)
        return float((np.sum((columns @ target.T) ** 2) / target.shape[1] - degrees) / np.sqrt(degrees or 1))


@dataclass(frozen=True, eq=False)
class _Group:
    """Columns that are shrunk together: a term of the plain design, a curve, or a product of two margins."""

    name: str
    kind: str
    variables: frozenset[str]
    width: int
    term: Term | None = None
    is_exact: bool = False
    #: For a curve, a power of the normal scores, or 0 for a linear spline in them.
    power: int = 0
    is_winsorised: bool = False

    @classmethod
    def of(cls, term: Term, plain: Design, is_exact: bool) -> _Group:
        # A function of several variables may be undefined once they are winsorised one by one.
        is_joint = any(len(plain.expressions[code].variables) > 1 for code in term.factors)
        return cls(
            term.name, "main", term.variables, term.width, term, is_exact, 0, not (is_joint or is_exact)
        )


@dataclass(frozen=True, eq=False)
class FlexibleDesign:
    """A plain design on winsorised values, with curves and products of normal scores. Made by `learn`.

    `matrix` gives an intercept and whitened columns, whose coefficients have the penalties `ridge`, in rows.
    `transform` takes those coefficients to the terms' own, which `names` label.
    """

    plain: Design
    margins: dict[str, _Margin]
    groups: Sequence[_Group]
    transform: np.ndarray
    ridge: np.ndarray
    has_intercept = True

    @classmethod
    def learn(
        cls,
        study: Study,
        seen: Collection[str],
        rows: np.ndarray,
        target: np.ndarray,
        *,
        evidence: float = 2.0,
        exact: Collection[TermCode] = (),
    ) -> FlexibleDesign:
        """Choose the terms in the variables `seen`, and their penalties, by least squares on `target`.

        Parameters
        ----------
        rows
            Positions at which all of `seen` are observed.
        target
            What the model will explain, with shape (columns, rows).
        evidence
            The chi-square per column that a curve or product needs in order to stay. Two is Akaike's rule.
        exact
            Terms to be neither winsorised nor shrunk.
        """
        plain, target, size = study.default_design(seen), _whitened(target), len(rows)
        margins = {name: _Margin.learn(study, name, plain, rows) for name in seen}
        groups = [_Group.of(term, plain, term.factors in exact) for term in plain.terms[1:]]
        groups += _candidates(list(margins.values()), rows, target)
        design = cls(plain, margins, groups, np.eye(1), np.zeros(1))
        means, products, cross = design._moments(rows, target)
        basis, owner = _standardise(groups, products, size)
        if not len(owner) or not len(target):
            return replace(design, groups=[])
        products, cross = basis.T @ products @ basis, basis.T @ cross
        present, owner = np.unique(owner, return_inverse=True)
        alive, counts = [groups[k] for k in present], Counter(groups[k].kind for k in present)
        variances = [np.inf if g.is_exact else _PRIOR_VARIANCE[g.kind] / counts[g.kind] for g in alive]
        penalty, chi_square = adaptive_ridge(products, cross, size, owner, np.array(variances))
        kept = (np.array([group.kind == "main" for group in alive]) | (chi_square > evidence))[owner]
        rotation, ridge = ridge_basis(products[np.ix_(kept, kept)], penalty[owner][kept], size)
        basis = basis[:, kept] @ rotation
        member = np.repeat(np.arange(len(groups)), [group.width for group in groups])
        used = np.unique(member[basis.any(axis=1)])
        basis, means = basis[np.isin(member, used)], means[np.isin(member, used)]
        transform = np.block([[1, -means @ basis], [np.zeros((len(basis), 1)), basis]])
        # Copies of the margins let go of the normal scores that only rejected terms needed.
        ranked = {name for k in used if groups[k].term is None for name in groups[k].variables}
        margins = {name: margin if name in ranked else replace(margin) for name, margin in margins.items()}
        return cls(plain, margins, [groups[k] for k in used], transform, np.r_[0.0, ridge])

    @property
    def variables(self) -> tuple[str, ...]:
        return self.plain.variables

    @property
    def names(self) -> list[str]:
        names = ["Intercept"]
        for group in self.groups:
            own = [group.name] if group.width == 1 else [f"{group.name}[{k}]" for k in range(group.width)]
            names += own if group.term is None else self.plain.names[group.term.columns]
        return names

    @property
    def text(self) -> str:
        """The terms, with each variable's curve as one."""
        names = (f"curve({min(g.variables)})" if g.kind == "curve" else g.name for g in self.groups)
        return " + ".join(dict.fromkeys(names)) + ", shrunk" if self.groups else "1"

    @cached_property
    def terms(self) -> list[_Group]:
        return [_Group.of(self.plain.terms[0], self.plain, False), *self.groups]

    def matrix(self, rows: Rows = ALL_ROWS) -> np.ndarray:
        """Return the columns as `Design.matrix` does."""
        positions = np.arange(self.plain.nobs)[rows] if isinstance(rows, slice) else rows
        columns = np.empty((len(self.ridge), len(positions)))
        for first in range(0, len(positions), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            block = self.block(self.terms, part if rows is ALL_ROWS else positions[part], {})
            np.matmul(self.transform.T, block, out=columns[:, part])
        return columns.T

    def compact(self, rows: Rows = ALL_ROWS) -> np.ndarray:
        """Return the columns as `Design.compact` does."""
        if not self.plain.is_sparse:
            return self.matrix(rows)
        parts = [self.plain.sparse_block(terms, rows, own) for terms, own in self._runs(self.terms, rows, {})]
        parts += map(SparseProduct.of_columns, self._further(self.terms, rows, {}))
        joined, transform = side_by_side(parts), self.transform.copy()
        # Products are taken before the transform, so a column far from zero would lose its digits.
        centres = np.r_[0.0, np.nanmedian(joined.dense[1:], axis=1)]
        transform[0] += centres @ transform[joined.at]
        return times(cast("np.ndarray", replace(joined, dense=joined.dense - centres[:, None])), transform)

    def block(self, terms: Sequence[_Group], rows: Rows, values: Values) -> np.ndarray:
        """Return some terms' own columns, before `transform`, as `Design.block` does."""
        blocks = [self.plain.block(run, rows, own) for run, own in self._runs(terms, rows, values)]
        blocks += self._further(terms, rows, values)
        return (
            np.concatenate(blocks)
            if len(blocks) > 1
            else blocks[0]
            if blocks
            else self.plain.block([], rows, {})
        )

    def _runs(
        self, groups: Sequence[_Group], rows: Rows, values: Values
    ) -> Iterator[tuple[list[Term], Values]]:
        """Yield adjacent plain terms, with the values at which to evaluate them."""
        for is_winsorised, run in groupby(groups, lambda group: group.is_winsorised):
            terms, own = [group.term for group in run if group.term], dict(values)
            for name in {name for term in terms for name in term.variables} if is_winsorised else ():
                margin = self.margins.get(name)
                if margin and margin.fences:
                    # Rows that lack a variable are never used, but a term must not be evaluated at NaN.
                    own[name] = np.fmin(
                        np.fmax(margin.given(rows, values), margin.fences[0]), margin.fences[1]
                    )
            if terms:
                yield terms, own

    def _further(self, groups: Sequence[_Group], rows: Rows, values: Values) -> Iterator[np.ndarray]:
        """Yield the columns of the curves and products."""
        needed = {name for group in groups if group.term is None for name in group.variables}
        coded = {name: self.margins[name].coded(rows, values) for name in needed}
        for group in groups:
            if group.kind == "curve":
                scores = coded[min(group.variables)]
                yield scores**group.power if group.power else np.abs(scores - _KNOTS[:, None])
            elif group.kind == "product":
                first, second = (coded[name] for name in sorted(group.variables))
                yield (first[:, None] * second).reshape(group.width, -1)

    def _moments(self, rows: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the columns' means, and their centred products with themselves and with `target`."""
        origin, products, cross = self.block(self.terms, rows[:1], {}), np.zeros(()), np.zeros(())
        origin[0] = 0
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            columns = self.block(self.terms, rows[part], {})
            columns -= origin
            products, cross = products + columns @ columns.T, cross + columns[1:] @ target[:, part].T
        means = products[0, 1:] / len(rows)
        return means + origin[1:, 0], products[1:, 1:] - len(rows) * np.outer(means, means), cross


def _whitened(columns: np.ndarray) -> np.ndarray:
    """Return uncorrelated columns of mean zero and variance one, with the span of these."""
    X = np.vstack([np.ones(columns.shape[1]), columns - columns[:, :1]]).T
    return whiten(X, drop_aliased=True).apply(X).T[1:]


def _candidates(margins: list[_Margin], rows: Rows, target: np.ndarray) -> list[_Group]:
    """Return the curves and products, of the most related variables if they are many (Fan and Lv 2008)."""
    ranked = [m for m in margins if m.levels is None or 0 < len(m.levels) < _MOST_LEVELS_CROSSED]
    if len(ranked) > _MOST_CROSSED:
        ranked.sort(key=lambda margin: -margin.relation(rows, target))
    groups = []
    for margin in [margin for margin in ranked if margin.levels is None][:_MOST_CURVED]:
        for power, form in ((1, "{}"), (2, "{} ** 2"), (0, "spline({})")):
            width = 1 if power else len(_KNOTS)
            groups.append(
                _Group(form.format(margin.label), "curve", frozenset([margin.name]), width, power=power)
            )
    for pair in combinations(ranked[:_MOST_CROSSED], 2):
        width = int(np.prod([1 if margin.levels is None else len(margin.levels) for margin in pair]))
        name = ":".join(margin.label for margin in pair)
        groups.append(_Group(name, "product", frozenset(margin.name for margin in pair), width))
    return groups


def _standardise(groups: Sequence[_Group], products: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis, and each of its columns' group, in which no penalty depends on units or codings.

    Each group is whitened, after removing what earlier groups in the same variables explain. A product is
    freed only from main terms and ranks, so that it does not bring whole curves into the model.
    """
    scale = np.sqrt(np.maximum(np.diag(products), 0))
    scale[scale == 0] = np.inf
    correlations, identity = products / np.outer(scale, scale), np.eye(len(scale))
    bases: list[np.ndarray] = []
    ends = np.cumsum([group.width for group in groups], dtype=int)
    for group, end in zip(groups, ends, strict=True):
        own = identity[:, end - group.width : end]
        lower = [
            basis
            for earlier, basis in zip(groups, bases, strict=False)
            if earlier.variables <= group.variables
            and (group.kind != "product" or earlier.power == 1 or earlier.term)
        ]
        if lower:
            parents = np.hstack(lower)
            pulled = parents.T @ correlations
            own = own - parents @ np.linalg.lstsq(pulled @ parents, pulled @ own, rcond=1e-10)[0]
        variances, axes = np.linalg.eigh(own.T @ correlations @ own)
        kept = variances > (1e-11 if group.is_exact else 1e-7)
        bases.append(own @ axes[:, kept] / np.sqrt(variances[kept]))
    owner = np.repeat(np.arange(len(groups)), [basis.shape[1] for basis in bases])
    return np.hstack([identity[:, :0], *bases]) * np.sqrt(size) / scale[:, None], owner
