"""Results of Heckman's sample-selection model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.subset import LinearPredictor
from smmissing.numerics.families import resolve_family
from smmissing.numerics.heckman import mills
from smmissing.numerics.links import PROBIT
from smmissing.results import layout
from smmissing.results.base import Results
from smmissing.results.derived import FISHER, LOG, NormalScale, scaled_frame
from smmissing.results.formats import format_pvalue
from smmissing.results.likelihood import LikelihoodResults, RatioTest
from smmissing.results.prediction import Prediction
from smmissing.results.records import Description, Estimates, Table

_PLAIN = NormalScale(np.asarray, np.asarray, np.ones_like, False)
_PREDICTIONS = ("mean", "linear", "selected", "unselected", "probability")


@dataclass(frozen=True, eq=False)
class SelectionFit:
    """`params` and `cov` run over beta, lambda and gamma. `errors` are those of rho and sigma."""

    params: np.ndarray
    cov: np.ndarray
    rho: float
    sigma: float
    test: RatioTest
    test_name: str
    errors: tuple[float, float] = (np.nan, np.nan)


class HeckmanResults(Results):
    """The outcome equation's coefficients, for the whole population.

    Attributes
    ----------
    rho, sigma : float
        The correlation of the two errors, and the SD of the outcome's.
    lambda_ : float
        rho times sigma: the coefficient of the inverse Mills ratio.
    selection_results : Results
        The probit for being observed. `selection_params` and `selection_bse` are its estimates and errors.
    selection_test : RatioTest
        The chi-square test of no selection, rho = 0.
    """

    def __init__(self, fit: SelectionFit, description: Description, model: Any, *likelihood: Any) -> None:
        p, selection = len(model.exog_names), model.selection_design
        self._fit, self.rho, self.sigma, self.lambda_ = fit, fit.rho, fit.sigma, float(fit.params[p])
        self.selection_test = fit.test
        tested = f"chi-square(1) = {fit.test.statistic:.2f}, p-value {format_pvalue(fit.test.pvalue)}"
        helpers = {**description.helpers, f"Test of no selection ({fit.test_name})": tested}
        super().__init__(
            Estimates(model.exog_names, fit.params[:p], fit.cov[:p, :p]),
            replace(description, helpers=helpers),
            *likelihood,
            model=model,
            terms=model.design.term_slices,
            predictor=LinearPredictor(model.design, model.source.frame),
        )
        self.selection_results = Results(
            Estimates(selection.names, fit.params[p + 1 :], fit.cov[p + 1 :, p + 1 :]),
            replace(description, title="Selection equation", formula=None, outcome="selected", link="probit"),
            terms=selection.term_slices,
            predictor=LinearPredictor(
                selection, model.source.frame, replace(resolve_family("binomial"), link=PROBIT)
            ),
        )
        self.selection_params, self.selection_bse = self.selection_results.params, self.selection_results.bse

    @property
    def inverse_mills(self) -> pd.Series:
        """Each row's inverse Mills ratio, the mean of the selection error if it is selected."""
        return mills(self.selection_results.predict(which="linear"))

    def ancillary(self, alpha: float = 0.05) -> pd.DataFrame:
        """rho, sigma and lambda with errors and intervals; the two-step method has them for lambda alone."""
        p = len(self.estimates.names)
        values = np.array([[self.rho], [self.sigma], [self.lambda_]])
        errors = np.array([*self._fit.errors, np.sqrt(self._fit.cov[p, p])])[:, None]
        with np.errstate(divide="ignore"):  # a two-step rho may be one
            rows = list(map(partial(scaled_frame, alpha=alpha), values, errors, (FISHER, LOG, _PLAIN)))
        return pd.concat(rows)[list(rows[-1])].set_axis(["rho", "sigma", "lambda"])

    def get_prediction(self, exog: Any = None, *, which: str = "mean", **inputs: Any) -> Prediction:
        """As `predict`, with standard errors and intervals that allow for both equations."""
        if which not in _PREDICTIONS:
            raise ValueError(f"which must be one of {', '.join(map(repr, _PREDICTIONS))}; got {which!r}.")
        if which == "probability":
            return self.selection_results.get_prediction(exog, **inputs)
        index, design, mean, _ = self._linear(exog, "linear", inputs)
        if which in ("mean", "linear"):
            return Prediction(self.estimates, index, design, mean, None)
        _, selectors, selection, _ = self.selection_results._linear(exog, "linear", inputs)
        sign = 1.0 if which == "selected" else -1.0
        shift = sign * mills(sign * selection)
        slopes = np.column_stack(
            [design, shift, -(self.lambda_ * shift * (shift + selection))[:, None] * selectors]
        )
        both = Estimates([], self._fit.params, self._fit.cov)
        return Prediction(both, index, slopes, mean + self.lambda_ * shift, None)

    def predict(self, exog: Any = None, *, which: str = "mean", **inputs: Any) -> pd.Series:
        """Predict for each row; NaN where one of its inputs is missing.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows. The default is the model's data.
        which : {"mean", "selected", "unselected", "probability"}
            The outcome's unconditional mean; its mean given that the row is selected, or that it is not;
            or the probability of being selected.

        Returns
        -------
        Series
        """
        return self.get_prediction(exog, which=which, **inputs).predicted

    def _extra_tables(self, alpha: float) -> Sequence[Table]:
        ancillary = layout.coefficients(self.ancillary(alpha), alpha, title="Errors of the two equations")
        return [
            layout.coefficients(self.selection_results.to_frame(alpha), alpha, title="Selection (probit)"),
            ancillary,
        ]


class HeckmanLikelihoodResults(HeckmanResults, LikelihoodResults):
    """A fit by maximum likelihood, which adds `llf`, `aic`, `bic` and `compare_lr_test`."""
