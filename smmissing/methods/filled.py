"""How ml and bayes fill in values when the outcome does not follow the formula and the family.

The formula's own likelihood would then misjudge which missing values are plausible, and bias the
coefficients. So those values are simulated under a model that the outcome does follow, as mi does, and the
formula's likelihood is used on the completed data alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import softmax

from smmissing.analysis.regression import Regression
from smmissing.errors import IdentificationError
from smmissing.joint.formula_plan import Models
from smmissing.joint.likelihood.model import canonical_order
from smmissing.methods.mi import fit_mi
from smmissing.results.imputed import ImputedResults
from smmissing.results.records import Completions, Description, Estimate

#: With half the information missing, this leaves a Monte Carlo error of a ninth of a standard error.
COMPLETIONS = 40
_PROPOSALS_PER_DRAW = 50


@dataclass(frozen=True, eq=False)
class FilledAnalysis:
    """An analysis fitted to completions of its rows, which were drawn with the rows in `order`."""

    pooled: ImputedResults
    order: np.ndarray

    @classmethod
    def draw(cls, analysis: Regression, models: Models, **options: Any) -> FilledAnalysis:
        """`options` are those of mi."""
        order = canonical_order(analysis)
        return cls(fit_mi(analysis.take(order), m=COMPLETIONS, models=models, **options), order)

    @property
    def completions(self) -> Completions:
        return _Reordered(self.pooled.completions, np.argsort(self.order))

    @property
    def error(self) -> float:
        """The largest Monte Carlo error of an estimate, in standard errors."""
        return float((self.pooled.mcse / self.pooled.bse).max())

    def describe(self, method: str, reason: str, use: str) -> Description:
        given = self.pooled.description
        note = (
            f"{reason} So the missing values were not integrated under the formula, but simulated "
            f"{COMPLETIONS} times under the models above, as by method='mi'. {use} To use the formula's own "
            "joint model, name every covariate's model in models=."
        )
        statistics = {"Monte Carlo error": f"up to {self.error:.2f} SE"}
        return replace(given, method=method, notes=[note, *given.notes], statistics=statistics)

    def posterior(self, priors: Mapping[int, Any], count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw from the mixture of the completed data's large-sample posteriors (Zhou and Reiter 2010).

        Each has the sandwich covariance (Müller 2013). `priors`, by position, enter by importance resampling.
        """
        rubin, size = self.pooled.rubin, count * (_PROPOSALS_PER_DRAW if priors else 1)
        noise, df = rng.standard_normal((-(-size // rubin.m), *rubin.params.shape)), rubin.df_complete
        if np.isfinite(df):
            noise *= np.sqrt(df / rng.chisquare(df, (*noise.shape[:2], 1)))
        units = np.sqrt(np.einsum("kii->ki", rubin.covs))
        values, axes = np.linalg.eigh(rubin.covs / units[:, None] / units[:, :, None])
        noise = np.einsum("kij,dkj->dki", axes * np.sqrt(np.maximum(values, 0))[:, None], noise)
        draws = (rubin.params + units * noise).reshape(-1, rubin.params.shape[1])
        if not priors:
            return rng.permutation(draws)[:count]
        with np.errstate(all="ignore"):
            chances = softmax(np.sum([prior.logpdf(draws[:, k]) for k, prior in priors.items()], axis=0))
        if not chances @ chances < 1 / count:
            raise IdentificationError(
                f"{self.pooled.description.outcome!r} does not follow the formula's model, and the priors "
                "lie too far from the data for the approximation that allows for that. Widen them, name "
                "every covariate's model in models= to use the formula's regardless, or use method='mi'."
            )
        return rng.choice(draws, count, p=chances)


@dataclass(frozen=True, eq=False)
class _Reordered:
    completions: Completions
    positions: np.ndarray

    @property
    def analyses(self) -> Sequence[Estimate]:
        return self.completions.analyses

    def values(self, number: int) -> dict[str, np.ndarray]:
        return {name: column[self.positions] for name, column in self.completions.values(number).items()}
