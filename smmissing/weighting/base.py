"""Inverse-probability weights for any analysis, and the sandwich that allows for estimating them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.fit import Leverage, SolvedEquations, require_spare_rows
from smmissing.errors import IdentificationError
from smmissing.numerics.lazy import scaled_rows
from smmissing.numerics.sandwich import Block, invert
from smmissing.results.weighted import Weighting

TARGET = "target"


class InverseWeights(ABC):
    """Fitted models for being observed, which give each complete row of `analysis` a weight."""

    analysis: Analysis
    notes: list[str]
    #: What the summary calls the models.
    model_name = "response model"

    @property
    @abstractmethod
    def inverse(self) -> np.ndarray:
        """One over each row's probability of being complete; zero for an incomplete row."""

    @property
    @abstractmethod
    def blocks(self) -> list[Block]:
        """The models' own estimating equations."""

    @abstractmethod
    def jacobian(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Return the derivative of the complete rows' summed and weighted `scores` in each model."""

    @property
    @abstractmethod
    def texts(self) -> dict[str, str]:
        """Each model in words, by its label."""

    @property
    @abstractmethod
    def mechanism(self) -> str:
        """What the models assume about the missingness."""

    @abstractmethod
    def diagnostics(self) -> Weighting:
        """Return what a result keeps."""

    @property
    def left_out(self) -> np.ndarray:
        """What stands for `inverse` in the sandwich's scores, where it may allow for overfitting."""
        return self.inverse

    @property
    def total(self) -> np.ndarray:
        """Sampling weight times inverse probability, on the complete rows."""
        return (self.inverse * self.analysis.sampling.row_weights)[self.analysis.complete]

    def solve(self) -> SolvedEquations:
        """Fit the analysis to the complete rows with these weights."""
        fit = self.analysis.fit(self.analysis.complete_rows, {}, self.total)
        assert isinstance(fit, SolvedEquations)
        return fit


@dataclass(frozen=True, eq=False)
class WeightedEstimate:
    """The solution of weighted or augmented equations. `needed` says which models must be right."""

    params: np.ndarray
    cov: np.ndarray
    needed: str
    helpers: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    #: The fit to report, if augmenting has replaced the weighted one.
    fit: SolvedEquations | None = None


def weighted_estimate(weights: InverseWeights, fit: SolvedEquations, cov_type: str) -> WeightedEstimate:
    """Stack the weighted equations below those of the response models (Robins, Rotnitzky and Zhao 1994)."""
    sampling, terms = weights.analysis.sampling, fit.fitted.at(fit.theta)
    rows = np.flatnonzero(weights.analysis.complete)
    scores = terms.scores if sampling.weights is None else scaled_rows(terms.scores, sampling.weights[rows])
    jacobian = {TARGET: terms.jacobian(fit.weights), **weights.jacobian(scores)}
    block = Block(TARGET, scaled_rows(scores, weights.left_out[rows]), jacobian, rows)
    leverage = Leverage(invert(jacobian[TARGET]) if cov_type == "HC3" else None, sampling)
    leverage.add(terms, rows, fit.weights[None])
    cov = stacked_covariance(weights, fit, [block], leverage.values)
    return WeightedEstimate(fit.params, cov, f"the {weights.model_name} is")


def stacked_covariance(
    weights: InverseWeights, fit: SolvedEquations, blocks: Sequence[Block], leverage: np.ndarray | None
) -> np.ndarray:
    """Return the covariance of the last of `blocks`: HC3 if there is `leverage`, and else HC0."""
    sampling, complete = weights.analysis.sampling, weights.analysis.complete
    require_spare_rows(len(fit.theta), int(complete.sum()))
    if sampling.groups is not None and np.ptp(sampling.groups[complete]) == 0:
        raise IdentificationError(
            f"A clustered covariance needs at least two clusters; the {complete.sum()} complete rows are all "
            "in one."
        )
    stack = [*weights.blocks, *blocks]
    return fit.reported(sampling.covariance(stack, leverage=leverage, cluster_factor=fit.has_cluster_factor))
