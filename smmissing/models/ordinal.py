"""Ordered categories: the proportional-odds model and its relatives (McCullagh 1980)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from smmissing.analysis.likelihood import LikelihoodRegression
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.outcome import CategoricalOutcome, compile_formula
from smmissing.distributions.intervals import Cumulative
from smmissing.errors import FormulaError
from smmissing.models.base import ALL_METHODS, StandardModel, constructor
from smmissing.numerics.intervals import EXTREME_VALUE, LOGISTIC, NORMAL, StandardErrors
from smmissing.numerics.links import LOGIT
from smmissing.numerics.means import MeanFunction, Means
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Unpack

LINKS = {"logit": LOGISTIC, "probit": NORMAL, "cloglog": EXTREME_VALUE}


class OrderedProbabilities(MeanFunction):
    link = LOGIT

    def __init__(self, labels: tuple[str, ...], width: int, errors: StandardErrors) -> None:
        super().__init__(np.eye(width + len(labels) - 1)[:, 1:], 1, width)
        self.categories, self._errors = labels, errors

    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means:
        # Level k lies below cutpoint k and above cutpoint k - 1.
        signs = np.eye(len(shape) + 1, len(shape)) - np.eye(len(shape) + 1, len(shape), -1)
        value = np.tensordot(signs, self._errors.cdf(shape - eta), 1)
        value[-1] = np.exp(self._errors.log_tail(shape[-1] - eta[0], -1.0))
        in_cutpoints = np.einsum("ck,k...->ck...", signs, self._errors.density(shape - eta))
        return Means(value, -in_cutpoints.sum(axis=1, keepdims=True), in_cutpoints)


@dataclass(frozen=True, eq=False, kw_only=True)
class Ordinal(LikelihoodRegression):
    """``P(y <= k) = F(cutpoint[k] - x beta)``. The cutpoints take the place of the intercept."""

    title = "Ordinal regression"

    outcome: CategoricalOutcome
    link: str

    @property
    def names(self) -> Sequence[str]:
        return [*self.design.names[1:], *(f"{low}/{high}" for low, high in pairwise(self.outcome.labels))]

    @property
    def terms(self) -> Mapping[str, slice]:
        slopes = {term.name: term.columns for term in self.design.terms if term.factors}
        return {name: slice(at.start - 1, at.stop - 1) for name, at in slopes.items()}

    @property
    def reporting(self) -> tuple[np.ndarray, np.ndarray]:
        matrix = np.eye(len(self.names) + 1)[1:]
        matrix[len(self.design.names) - 1 :, 0] = -1
        return matrix, np.zeros(len(matrix))

    @property
    def has_scale(self) -> bool:
        return False

    @property
    def means(self) -> MeanFunction:
        return OrderedProbabilities(self.outcome.labels, len(self.design.names), LINKS[self.link])

    def describe(self, method: str) -> Description:
        ratio = "odds ratio" if self.link == "logit" else None
        description = replace(super().describe(method), link=self.link, exponentiated=ratio)
        return description.adding(helpers={"Levels": " < ".join(self.outcome.labels)})


@constructor
def ordinal(
    formula: str,
    data: Any,
    link: Literal["logit", "probit", "cloglog"] = "logit",
    **arguments: Unpack[DataOptions],
) -> StandardModel[Ordinal]:
    """Set up a regression for ordered categories, whose outcome or covariates may be missing.

    The model is ``P(y <= k) = F(cutpoint[k] - x beta)``, so a positive slope favours the higher levels.

    Parameters
    ----------
    formula : str
        The outcome is numeric, or an ordered categorical.
    data : DataFrame
    link : {"logit", "probit", "cloglog"}
        The default is the proportional-odds model.
    **arguments
        ``auxiliary``, ``weights`` and ``groups``, as for `smmissing.glm`.

    Returns
    -------
    Model
        Its results have the slopes, and then the cutpoints, named ``"a/b"``. Predictions and margins are of
        each level's probability.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.ordinal("stage ~ age + np.log(copper)", smm.datasets.load("pbc"))
    >>> list(model.fit("cc").params.index)
    ['age', 'np.log(copper)', '1/2', '2/3', '3/4']
    """
    if link not in LINKS:
        raise ValueError(f"link must be one of {', '.join(map(repr, LINKS))}, not {link!r}.")
    intake = Intake(data, **arguments)
    outcome, design = compile_formula(formula, intake.source, CategoricalOutcome)
    outcome.require_order(intake.source)
    if not design.has_intercept:
        raise FormulaError(f"The cutpoints are this model's intercepts. Remove the 0 or -1 from {formula!r}.")
    law = Cumulative(outcome.support, LINKS[link])
    analysis = Ordinal(
        source=intake.source, formula=formula, outcome=outcome, design=design, law=law, link=link
    )
    return StandardModel(analysis, intake, ALL_METHODS)
