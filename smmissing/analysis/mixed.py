"""Regressions with random effects: their rows, their identification and their fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pandas as pd

from smmissing.analysis.fit import Fit, require_spare_rows
from smmissing.analysis.regression import Regression
from smmissing.data.centring import recentred
from smmissing.data.design import ALL_ROWS, Design, Rows, TermCode
from smmissing.data.expression import Expression, Values
from smmissing.data.random_terms import RandomTerm
from smmissing.data.sampling import Sampling
from smmissing.errors import DataError, FormulaError, IdentificationError, SizeLimitError
from smmissing.numerics.absorption import is_nested
from smmissing.numerics.mixed.elimination import Level, are_nested
from smmissing.numerics.mixed.fitting import (
    ConfoundedLevelError,
    MixedSolution,
    Standardised,
    fit_generalized,
    fit_linear,
)
from smmissing.numerics.mixed.likelihoods import QUADRATURE_NODES
from smmissing.numerics.regression import fit_glm
from smmissing.results.records import Description, DfRule, Extra

if TYPE_CHECKING:
    from typing_extensions import Self

FEWEST_CLUSTERS, MOST_EFFECTS, MOST_CROSSED = 3, 10, 3000


@dataclass(frozen=True, eq=False)
class MixedFit(Fit):
    """`effects` has each term's modes for every level of its identifier, NaN if it had no row."""

    solution: MixedSolution
    effects: Sequence[np.ndarray]
    counts: Mapping[str, int]

    @property
    def params(self) -> np.ndarray:
        return self.solution.beta

    def covariance(self, cov_type: str, sampling: Sampling) -> np.ndarray:
        return self.solution.cov[: len(self.params), : len(self.params)]

    @property
    def extras(self) -> Mapping[str, Extra]:
        solution = self.solution
        return {
            "components": solution.components,
            "joint cov": solution.cov,
            "singular": solution.is_singular * 1.0,
            "llf": solution.llf,
            **{f"effects {k}": each for k, each in enumerate(self.effects)},
        }

    @property
    def df(self) -> DfRule:
        return self.solution.df

    def describe(self, description: Description) -> Description:
        return _with_counts(description, self.counts)


def _with_counts(description: Description, counts: Mapping[str, int]) -> Description:
    if len(counts) == 1:
        return replace(description, clusters=min(counts.values()))
    further = {f"Levels of {name}": count for name, count in counts.items()}
    return replace(description, clusters=min(counts.values())).adding(statistics=further)


@dataclass(frozen=True, eq=False, kw_only=True)
class Multilevel(Regression):
    """`design` has the fixed effects. `random` has the terms with most clusters first."""

    random: tuple[RandomTerm, ...] = ()

    def __post_init__(self) -> None:
        design = self.design
        super().__post_init__()
        if self.design is not design:
            known = [recentred(each, self.source, self.moments) for each in self._random_expressions]
            terms = [
                Design([t.factors for t in each.design.terms], self.source, known) for each in self.random
            ]
            random = (replace(each, design=own) for each, own in zip(self.random, terms, strict=True))
            object.__setattr__(self, "random", tuple(random))

    @property
    def _random_expressions(self) -> list[Expression]:
        return [each for term in self.random for each in term.design.expressions.values()]

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(v for each in self.expressions[1:] for v in each.variables))

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.outcome.variables + self.covariates))

    @property
    def expressions(self) -> tuple[Expression, ...]:
        further = {e.name: e for e in self._random_expressions if e.name not in self.design.expressions}
        return *super().expressions, *further.values()

    @property
    def all_terms(self) -> list[TermCode]:
        designs = [self.design, *(each.design for each in self.random)]
        return list({frozenset(t.factors): t.factors for each in designs[::-1] for t in each.terms}.values())

    @property
    def extra_levels(self) -> Mapping[str, pd.Index]:
        return {f"effects {k}": term.clusters.levels for k, term in enumerate(self.random)}

    def on_rows(self, used: np.ndarray, sampling: Sampling) -> Self:
        for term in self.random:
            if (unknown := used & (term.clusters.codes < 0)).any():
                raise DataError(
                    f"The cluster {term.clusters.name!r} is missing in {self.source.name_rows(unknown)}. An "
                    "identifier cannot be imputed: fill it in, or drop the rows."
                )
        return super().on_rows(used, sampling)

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        random = tuple(RandomTerm(each.design.take(rows), each.clusters.take(rows)) for each in self.random)
        return replace(super().take(rows, sampling), random=random)

    def codes(self, rows: Rows = ALL_ROWS) -> list[np.ndarray]:
        """Return each term's clusters from zero. In a resample, each copy of a cluster is a new one."""
        copies = 0 if self.sampling.groups is None else self.sampling.groups[rows]
        return [
            pd.factorize(t.clusters.codes[rows] + copies * len(t.clusters.levels))[0] for t in self.random
        ]

    def _counts(self, codes: Sequence[np.ndarray]) -> dict[str, int]:
        return {t.clusters.name: int(own.max()) + 1 for t, own in zip(self.random, codes, strict=True)}

    def levels(self, rows: Rows, values: Values) -> Standardised:
        """Return the random part of the model on `rows`, if they can support it."""
        pairs = zip(self.random, self.codes(rows), strict=True)
        levels = [Level(codes, term.design.matrix(rows, values).T) for term, codes in pairs]
        self._require_support(levels)
        return Standardised(levels, [term.design.names for term in self.random])

    def _require_support(self, levels: Sequence[Level]) -> None:
        names, size = [term.clusters.name for term in self.random], len(levels[0].codes)
        for name, level in zip(names, levels, strict=True):
            width = sum(len(other.columns) for own, other in zip(names, levels, strict=True) if own == name)
            if width > MOST_EFFECTS:
                raise SizeLimitError(f"{name!r} has {width} random effects; the limit is {MOST_EFFECTS}.")
            if level.count < max(FEWEST_CLUSTERS, width + 1):
                raise IdentificationError(
                    f"{name!r} has {level.count} clusters in the rows used, too few to estimate how they "
                    "vary. Make it a fixed term of the formula."
                )
            # Counts have a known variance, so each row may have an effect of its own.
            if level.count * width >= size + (self.family.name == "poisson"):
                raise IdentificationError(
                    f"{name!r} has {level.count * width} random effects for {size} rows, so they cannot be "
                    "told from the errors. Check that it names the clusters, or drop a random slope."
                )
        for i, j in combinations(range(len(levels)), 2):
            shared = set(self.random[i].design.names) & set(self.random[j].design.names)
            if shared and levels[i].count == levels[j].count and is_nested(levels[i].codes, levels[j].codes):
                raise IdentificationError(
                    f"{names[i]!r} and {names[j]!r} make the same clusters, and both have the random effect "
                    f"{min(shared)!r}. Remove one, as in (1 | g) + (0 + x | g)."
                )
        if are_nested([level.codes for level in levels]):
            return
        if not self.family.linear:
            raise FormulaError(
                f"The clusters {list(dict.fromkeys(names))} are crossed, which only the linear model allows. "
                "If one lies within another and its labels repeat, write (1 | outer/inner). Otherwise make "
                "one a fixed term, or use smm.glm with groups=[...]."
            )
        if (count := sum(len(level.columns) * level.count for level in levels[1:])) > MOST_CROSSED:
            raise SizeLimitError(
                f"Beside {names[0]!r} there are {count:,} crossed random effects; the limit is "
                f"{MOST_CROSSED:,}. Use smm.glm with groups=[...], or with absorbed effects."
            )

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Say which term a numerical refusal is about."""
        try:
            yield
        except ConfoundedLevelError as error:
            term = self.random[error.position]
            raise IdentificationError(
                f"The fixed effects already give each level of {term.clusters.name!r} its own coefficient, "
                f"so nothing is left for the random effects {term.design.names}. Keep one of the two."
            ) from None

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> MixedFit:
        (X, y, offset), random = self.arrays(rows, values), self.levels(rows, values)
        require_spare_rows(len(self.names), len(y))
        known = 0.0 if offset is None else offset
        with self.named_errors(), np.errstate(all="ignore"):
            if self.family.linear:
                solution = fit_linear(X, y - known, random, self.names)
            else:
                start = fit_glm(X, y, self.family, offset=offset, names=self.names).params
                solution = fit_generalized(X, y, known, self.family, random, start)
        counts = self._counts([level.codes for level in random.levels])
        return MixedFit(solution, self.by_identifier(rows, solution.effects), counts)

    def by_identifier(self, rows: Rows, effects: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Rearrange the `effects` (q, clusters) of `codes` to follow each identifier's own levels."""
        arranged = []
        for term, codes, own in zip(self.random, self.codes(rows), effects, strict=True):
            position = np.full(len(term.clusters.levels), -1)
            position[term.clusters.codes[rows]] = codes
            arranged.append(np.where(position < 0, np.nan, own[:, position]))
        return arranged

    def maximum(self, rows: Rows, values: Values) -> NoReturn:
        raise IdentificationError(
            "Mixed models have no likelihood-ratio test here: REML cannot compare fixed effects, and the "
            "test ignores how few the clusters are. Use wald_test, and variance_components() for intervals."
        )

    @property
    def resampling(self) -> Sampling:
        codes = self.codes()
        if not all(is_nested(each, codes[-1]) for each in codes):
            raise TypeError("The bootstrap draws whole clusters, and these are crossed. Leave out cov_type.")
        return Sampling(self.nobs, None, codes[-1])

    @property
    def cov_types(self) -> tuple[str, ...]:
        return ("nonrobust",)

    def covariance_name(self, cov_type: str) -> str:
        return cov_type

    @property
    def complete_case_assumption(self) -> str:
        return (
            "Given the covariates and the cluster's complete rows, whether a row is complete depends neither "
            "on its outcome nor on the random effects."
        )

    def describe(self, method: str) -> Description:
        if self.family.linear:
            criterion = "REML"
        elif sum(len(term.design.names) for term in self.random) == 1:
            criterion = f"maximum likelihood, by adaptive quadrature with {QUADRATURE_NODES} nodes"
        else:
            criterion = "maximum likelihood, by Laplace's approximation"
        description = self.describe_family(super().describe(method))
        description = description.adding(helpers={"Fitted by": f"{criterion}; Satterthwaite's df"})
        return _with_counts(description, self._counts(self.codes()))
