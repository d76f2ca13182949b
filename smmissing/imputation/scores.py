"""The row scores of an analysis, to which its imputations are calibrated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from smmissing.analysis.fit import Fit, RowScores, SolvedEquations
from smmissing.analysis.regression import Regression
from smmissing.data.expression import Values
from smmissing.imputation.setup import CompletedFit, Setup

# With this many rows in a level, one row's values hardly move its dummy.
_LARGE_LEVEL = 100


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores rows at the estimates of `fit`, which is `analyse` on one completed data set.

    Attributes
    ----------
    chosen : ndarray or None
        With an effect for each level, the other coefficients. Scores are then influences on those.
    levels : tuple of ndarray
        Each row's level in every set of effects that is written as dummies.
    """

    analyse: CompletedFit
    fit: SolvedEquations
    chosen: np.ndarray | None = None
    levels: tuple[np.ndarray, ...] = ()

    @classmethod
    def of(cls, setup: Setup, analyse: CompletedFit, fit: Fit) -> Scorer | None:
        """Return None if the fit has no scores that a row could be judged by."""
        if not isinstance(fit, SolvedEquations) or type(fit).cases is SolvedEquations.cases:
            return None
        analysis = setup.analysis
        terms = analysis.design.expressions if isinstance(analysis, Regression) else {}
        if not (identifiers := [name for name in setup.plan.identifiers if name in terms]):
            return cls(analyse, fit, np.arange(len(fit.transform)) if fit.reads_other_rows else None)
        # A level's few rows could show no gap. A multinomial coefficient is named "level: term".
        starts = ("Intercept", *(f"{name}[" for name in identifiers))
        chosen = np.flatnonzero([not name.rpartition(": ")[2].startswith(starts) for name in analysis.names])
        levels = tuple(terms[name].observed.astype(np.intp) for name in identifiers)
        scorer = cls(analyse, fit, chosen, levels)
        is_coarse = analysis.nobs > _LARGE_LEVEL * max(map(np.max, levels))
        return scorer if len(chosen) and (is_coarse or fit.reads_other_rows or scorer._profiled) else None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_profiled"}

    def refitted(self, completed: Values) -> Scorer:
        fit = self.analyse.fit(completed, self.fit.params)
        assert isinstance(fit, SolvedEquations)
        return replace(self, fit=fit)

    def on_resample(self, analyse: CompletedFit, rows: np.ndarray, completed: Values) -> Scorer:
        levels = tuple(codes[rows] for codes in self.levels)
        return replace(self, analyse=analyse, levels=levels).refitted(completed)

    @property
    def is_shared(self) -> bool:
        """Whether it serves other imputations too.

        Not if a row is scored against its level's other rows. Their imputed values have seen the row's
        observed one, and only in their own imputation is a fresh draw its equal.
        """
        return self.chosen is None

    @cached_property
    def _to_influence(self) -> np.ndarray:
        jacobian = self.fit.fitted.at(self.fit.theta).jacobian(self.fit.weights)
        return np.linalg.solve(jacobian.T, self.fit.transform[self.chosen].T)

    @cached_property
    def _profiled(self) -> RowScores | None:
        return self.fit.profiled(self.levels, self._to_influence) if self.levels else None

    @cached_property
    def spread(self) -> np.ndarray:
        """The rough covariance of the summed scores."""
        spread = self.fit.spread
        return spread if self.chosen is None else self._to_influence.T @ spread @ self._to_influence

    def __call__(self, rows: np.ndarray, targets: Values) -> np.ndarray:
        values = self.analyse.translate.take(rows)(targets)
        if self._profiled:
            return self._profiled(rows, values)
        scores = self.fit.cases(rows, values).at(self.fit.theta).scores
        return np.asarray(scores if self.chosen is None else scores @ self._to_influence)

    def of_all_rows(self, completed: Values) -> np.ndarray:
        """Return the terms of the sandwich. Unless the scorer is shared, it was fitted to `completed`."""
        if self.fit.reads_other_rows or self._profiled:
            return np.asarray(self.fit.fitted.at(self.fit.theta).scores @ self._to_influence)
        return self(np.arange(self.analyse.analysis.nobs), completed)
