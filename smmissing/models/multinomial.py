"""Unordered categories: multinomial logistic regression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from smmissing.analysis.likelihood import LikelihoodRegression
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.outcome import CategoricalOutcome, compile_formula
from smmissing.distributions.discrete import Discrete
from smmissing.errors import FormulaError
from smmissing.models.base import ALL_METHODS, StandardModel, constructor
from smmissing.numerics.links import LOGIT
from smmissing.numerics.means import MeanFunction, Means
from smmissing.results.records import Description, TermPositions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CategoryProbabilities(MeanFunction):
    link = LOGIT

    def __init__(self, labels: tuple[str, ...], width: int) -> None:
        super().__init__(np.eye((len(labels) - 1) * width), len(labels) - 1, width)
        self.categories = labels

    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means:
        value = softmax(np.concatenate([0 * eta[:1], eta]), axis=0)
        in_eta = -value[:, None] * value[1:]
        in_eta[np.arange(1, len(value)), np.arange(len(eta))] += value[1:]
        return Means(value, in_eta, np.empty((len(value), 0, *eta.shape[1:])))


@dataclass(frozen=True, eq=False, kw_only=True)
class Multinomial(LikelihoodRegression):
    """The log odds of each level against the first."""

    title = "Multinomial logistic regression"

    outcome: CategoricalOutcome
    law: Discrete

    @property
    def names(self) -> Sequence[str]:
        return [f"{level}: {name}" for level in self.outcome.labels[1:] for name in self.design.names]

    @property
    def terms(self) -> TermPositions:
        """A term is tested in every level's equation at once."""
        width, size = len(self.design.names), len(self.names)
        positions = np.arange(size).reshape(-1, width)
        return {name: positions[:, at].ravel() for name, at in self.design.term_slices.items()}

    @property
    def reporting(self) -> tuple[np.ndarray, np.ndarray]:
        """The law keeps the intercepts in its shape, as departures from the observed log odds."""
        size, count, counts = len(self.names), len(self.outcome.labels), self.law.cells.counts
        matrix, shift = np.eye(size, size + count), np.zeros(size)
        intercepts = slice(None, None, len(self.design.names))
        matrix[intercepts, size:] = np.eye(count)[1:] - np.eye(count)[0]
        shift[intercepts] = np.log(counts[1:] / counts[0])
        return matrix, shift

    @property
    def has_scale(self) -> bool:
        return False

    @property
    def means(self) -> MeanFunction:
        return CategoryProbabilities(self.outcome.labels, len(self.design.names))

    def describe(self, method: str) -> Description:
        description = replace(super().describe(method), link="logit", exponentiated="odds ratio")
        return description.adding(statistics={"Base level": self.outcome.labels[0]})


@constructor
def multinomial(formula: str, data: Any, **arguments: Unpack[DataOptions]) -> StandardModel[Multinomial]:
    """Set up a logistic regression for unordered categories, whose outcome or covariates may be missing.

    Parameters
    ----------
    formula : str
        The outcome's first level is the base. To choose it, write ``C(y, levels=[...]) ~ x``.
    data : DataFrame
    **arguments
        ``auxiliary``, ``weights`` and ``groups``, as for `smmissing.glm`.

    Returns
    -------
    Model
        Its coefficients are named ``"level: term"``. Predictions and margins are of each level's probability.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.multinomial("status ~ np.log(copper)", smm.datasets.load("pbc"))
    >>> list(model.fit("cc").params.index)
    ['1: Intercept', '1: np.log(copper)', '2: Intercept', '2: np.log(copper)']
    """
    intake = Intake(data, **arguments)
    outcome, design = compile_formula(formula, intake.source, CategoricalOutcome)
    if not design.has_intercept:
        raise FormulaError(f"This model needs its intercepts. Remove the 0 or -1 from {formula!r}.")
    law = Discrete.multinomial(outcome.observed[~np.isnan(outcome.observed)], outcome.labels)
    analysis = Multinomial(source=intake.source, formula=formula, outcome=outcome, design=design, law=law)
    return StandardModel(analysis, intake, ALL_METHODS)
