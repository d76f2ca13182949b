"""Results of ml and bayes for a regression, which also estimate models for covariates and for selection."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from smmissing.errors import FormulaError
from smmissing.joint.integration.likelihood import Completed, completions
from smmissing.joint.likelihood.model import JointModel
from smmissing.results import layout
from smmissing.results.base import Results
from smmissing.results.likelihood import LikelihoodResults, RatioTest
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Table


@dataclass(frozen=True, eq=False)
class Helpers:
    """The fitted models around the analysis, and each selection coefficient's fixed value or NaN."""

    covariates: Mapping[str, Results]
    selection: Results | None = None
    coefficients: Mapping[str, float] = field(default_factory=dict)


class JointResults(Results):
    """What ml and bayes share.

    Attributes
    ----------
    covariate_results : dict of Results
        The model of each incomplete covariate and each auxiliary, in the variable's own units.
    selection_results : Results or None
        The estimated selection coefficients. With several models, names are ``"variable: term"``.
    """

    def __init__(
        self, *arguments: Any, joint: JointModel, joint_cov: np.ndarray, helpers: Helpers, **rest: Any
    ) -> None:
        super().__init__(*arguments, **rest)
        self._joint_cov = joint_cov
        self._joint, self._helpers = joint, helpers
        self.covariate_results, self.selection_results = dict(helpers.covariates), helpers.selection

    def _selection(self) -> Results:
        if self.selection_results is None:
            raise AttributeError("This fit has no selection model. Ask for one with selection=.")
        return self.selection_results

    @property
    def selection_params(self) -> pd.Series:
        """The log odds of being observed, per unit of each term. Fixed coefficients are included."""
        return pd.Series(self._helpers.coefficients, dtype=float).fillna(self._selection().params)

    @property
    def selection_bse(self) -> pd.Series:
        """The standard errors of `selection_params`; NaN for a fixed coefficient."""
        return self._selection().bse.reindex(list(self._helpers.coefficients))

    def _extra_tables(self, alpha: float) -> Sequence[Table]:
        if self.selection_results is None:
            return []
        tidy = self.selection_results.to_frame(alpha)
        return [layout.coefficients(tidy, alpha, title="Selection (log odds of being observed)")]

    def _completed(self) -> Iterator[Completed]:
        """Yield the population that the fit implies: the problem's rows, with their covariates filled in.

        Each row's weights, over all that is yielded, sum to its sampling weight.
        """
        joint = self._joint
        for rows, values, weights in completions(
            joint.chain, joint.state.params, joint.problem.design.variables
        ):
            yield Completed(joint.order[rows], values, weights)


class JointLikelihoodResults(JointResults, LikelihoodResults):
    """A regression fitted by maximum likelihood.

    Attributes
    ----------
    integration_error : float
        Roughly how far numerical integration has moved the estimates, in standard errors.
    selection_test : RatioTest or None
        The test of missing at random, if the selection model leaves that open.
    """

    def __init__(
        self,
        *arguments: Any,
        fit: Callable[[JointModel], JointLikelihoodResults],
        integration_error: float,
        selection_test: RatioTest | None,
        **rest: Any,
    ) -> None:
        super().__init__(*arguments, **rest)
        self._fit, self.integration_error, self.selection_test = fit, integration_error, selection_test

    def refit(self, *, fixed: Mapping[str, Mapping[str, float]]) -> JointLikelihoodResults:
        """Fit again with other values of some selection coefficients, starting from this fit.

        Parameters
        ----------
        fixed : dict
            As for ``fit``. Coefficients that were fixed before and are not named keep their values.

        Returns
        -------
        JointLikelihoodResults
        """
        if self.selection_results is None:
            raise FormulaError("This fit has no selection model. Ask for one with selection=.")
        return self._fit(self._joint.with_fixed(fixed))

    def compare_lr_test(self, restricted: LikelihoodResults) -> RatioTest:
        """Test a smaller model that is nested in this one and fitted to the same data.

        A smaller formula comes with other default models for its covariates. So that only the formula is
        tested, it is then fitted again beside this fit's covariate models.

        Parameters
        ----------
        restricted : LikelihoodResults

        Returns
        -------
        RatioTest
            ``statistic``, ``pvalue`` and ``df``.
        """
        if isinstance(restricted, JointLikelihoodResults) and self._needs_own_helpers(restricted):
            terms = tuple(term.factors for term in restricted._joint.problem.design.terms)
            restricted = self._fit(self._joint.with_analysis(terms))
        return super().compare_lr_test(restricted)

    def _needs_own_helpers(self, other: JointLikelihoodResults) -> bool:
        mine, theirs = self._joint, other._joint
        is_chosen = any(node.may_add_terms or node.may_change_law for node in theirs.plan.nodes)
        data, other_data = self.likelihood.data, other.likelihood.data
        offsets = [
            np.sum(0 if joint.problem.offset is None else joint.problem.offset) for joint in (mine, theirs)
        ]
        return bool(
            (is_chosen or data.keys() != other_data.keys())
            and len(other.params) < len(self.params)
            and other_data.items() <= data.items()
            and set(theirs.problem.variables) <= set(mine.problem.variables)
            and [s.formula for s in mine.selections] == [s.formula for s in theirs.selections]
            and np.isclose(*offsets)
            and self._spans(other)
        )


class JointPosteriorResults(JointResults, PosteriorResults):
    """A regression's posterior sample."""
