"""Results of Heckman's sample-selection model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.analysis.regression import FormulaPredictor
from smmissing.numerics.families import resolve_family
from smmissing.numerics.heckman import mills
from smmissing.numerics.links import PROBIT
from smmissing.numerics.pooling import Rubin
from smmissing.results import layout
from smmissing.results.base import Details, ResultParts, Results
from smmissing.results.derived import FISHER, LOG, NormalScale, scaled_frame
from smmissing.results.formats import format_pvalue
from smmissing.results.likelihood import RatioTest
from smmissing.results.prediction import Prediction, Predictor
from smmissing.results.records import Description, Estimates, Extra, Table

if TYPE_CHECKING:
    from smmissing.models.heckman import Heckman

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

    @property
    def extras(self) -> Mapping[str, Extra]:
        figures = {"rho": self.rho, "sigma": self.sigma, "statistic": self.test.statistic}
        return {"params": self.params, "cov": self.cov, "errors": np.array(self.errors), **figures}

    def report(self, model: Heckman, description: Description) -> tuple[Estimates, Description]:
        """Return the outcome equation's estimates, and the description with the test of no selection."""
        p, test = len(model.exog_names), self.test
        tested = f"chi-square(1) = {test.statistic:.2f}, p-value {format_pvalue(test.pvalue)}"
        description = description.adding(helpers={f"Test of no selection ({self.test_name})": tested})
        return Estimates(model.exog_names, self.params[:p], self.cov[:p, :p]), description


def _pooled(params: np.ndarray, covs: np.ndarray) -> Estimates:
    """Return one fit's estimates, or several imputations' by Rubin's rules."""
    if len(params) == 1:
        return Estimates([], params[0], covs[0])
    rubin = Rubin(params, covs, np.inf)
    return Estimates([], rubin.mean, rubin.total, rubin)


@dataclass(frozen=True, eq=False)
class SelectionPredictor(Predictor):
    """Predicts the outcome's mean in the population; among the selected or the unselected; or selection.

    Errors allow for both equations.
    """

    outcome: FormulaPredictor
    selection: FormulaPredictor
    extras: Sequence[Mapping[str, Extra]] = ()

    def given(self, extras: Sequence[Mapping[str, Extra]]) -> SelectionPredictor:
        return replace(self, extras=extras)

    @cached_property
    def both(self) -> Estimates:
        """The outcome's coefficients, lambda, and the probit's."""
        return _pooled(*(np.array([each[name] for each in self.extras]) for name in ("params", "cov")))

    @property
    def probit(self) -> Estimates:
        own = slice(len(self.outcome.design.names) + 1, None)
        params, covs = (np.array([each[name] for each in self.extras]) for name in ("params", "cov"))
        return replace(_pooled(params[:, own], covs[:, own, own]), names=self.selection.design.names)

    def linear(self, data: Any, **given: Any) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        return self.outcome.linear(data, **given)

    def predict(self, estimates: Estimates, data: Any, which: str, **given: Any) -> pd.Series:
        return self.prediction(estimates, data, which, **given).predicted

    def prediction(self, estimates: Estimates, data: Any, which: str, **given: Any) -> Prediction:
        if which not in _PREDICTIONS:
            raise ValueError(f"which must be one of {', '.join(map(repr, _PREDICTIONS))}; got {which!r}.")
        if which == "probability":
            return self.selection.prediction(self.probit, data, "mean", **given)
        inputs = self.inputs(estimates.params, data, "linear", **given)
        if which in ("mean", "linear"):
            return Prediction(estimates, inputs)
        probit = self.selection.inputs(self.probit.params, data, "linear", **given)
        sign, slope = 1.0 if which == "selected" else -1.0, self.both.params[len(estimates.params)]
        shift = sign * mills(sign * probit.eta)
        in_probit = -(slope * shift * (shift + probit.eta))[:, None] * probit.exog
        slopes = np.column_stack([inputs.exog, shift, in_probit])
        return Prediction(self.both, inputs._replace(exog=slopes, eta=inputs.eta + slope * shift))


class HeckmanDetails(Details):
    """What a sample-selection model adds to the outcome equation, which is for the whole population.

    ``predict`` also takes ``which="selected"``, ``"unselected"`` and ``"probability"``.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.heckman("lwage ~ educ", "educ + age + kidslt6", smm.datasets.load("mroz"))
    >>> model.fit("twostep").ancillary().index.tolist()
    ['rho', 'sigma', 'lambda']
    """

    @property
    def _predictor(self) -> SelectionPredictor:
        assert isinstance(self.result.predictor, SelectionPredictor)
        return self.result.predictor.given(self.result.extras)

    @property
    def rho(self) -> float:
        """The correlation of the two errors."""
        return float(self.result.mean_extra("rho"))

    @property
    def sigma(self) -> float:
        """The SD of the outcome's error."""
        return float(self.result.mean_extra("sigma"))

    @property
    def lambda_(self) -> float:
        """rho times sigma: the coefficient of the inverse Mills ratio."""
        return float(self._predictor.both.params[len(self.result.estimates.names)])

    @property
    def selection_results(self) -> Results:
        """The probit for being observed."""
        own, fit = self._predictor, self.result.description
        description = replace(
            fit, title="Selection equation", formula=None, outcome="selected", link="probit"
        )
        return Results(
            own.probit, description, terms=own.selection.design.term_slices, predictor=own.selection
        )

    @property
    def selection_params(self) -> pd.Series:
        """Its estimates."""
        return self.selection_results.params

    @property
    def selection_bse(self) -> pd.Series:
        """Their standard errors."""
        return self.selection_results.bse

    @property
    def selection_test(self) -> RatioTest:
        """The chi-square test of no selection, rho = 0."""
        if len(self.result.extras) == 1:
            return RatioTest.of(float(self.result.mean_extra("statistic")), 1)
        return RatioTest.of(self.lambda_**2 / self.ancillary().loc["lambda", "std_error"] ** 2, 1)

    @property
    def inverse_mills(self) -> pd.Series:
        """Each row's inverse Mills ratio, the mean of the selection error if it is selected."""
        return mills(self.selection_results.predict(which="linear"))

    def ancillary(self, alpha: float = 0.05) -> pd.DataFrame:
        """rho, sigma and lambda with errors and intervals; the two-step method has them for lambda alone.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        p = len(self.result.estimates.names)
        values = np.array([[self.rho], [self.sigma], [self.lambda_]])
        figures = np.array([[each["rho"], each["sigma"]] for each in self.result.extras])
        covs = np.array([np.diag(np.square(each["errors"])) for each in self.result.extras])
        errors = np.sqrt([*np.diag(_pooled(figures, covs).cov), self._predictor.both.cov[p, p]])[:, None]
        with np.errstate(divide="ignore"):  # a two-step rho may be one
            rows = list(map(partial(scaled_frame, alpha=alpha), values, errors, (FISHER, LOG, _PLAIN)))
        return pd.concat(rows)[list(rows[-1])].set_axis(["rho", "sigma", "lambda"])

    def _tables(self, alpha: float) -> Sequence[Table]:
        ancillary = layout.coefficients(self.ancillary(alpha), alpha, title="Errors of the two equations")
        return [
            layout.coefficients(self.selection_results.to_frame(alpha), alpha, title="Selection (probit)"),
            ancillary,
        ]

    def _notes(self) -> Sequence[str]:
        if len(self.result.extras) == 1:
            return ()
        return [f"Test of no selection (pooled Wald): p-value {format_pvalue(self.selection_test.pvalue)}."]


def selection_parts(model: Heckman, extras: Mapping[str, Extra], description: Description) -> ResultParts:
    """Return the parts of a result, from the `SelectionFit.extras` of its fit."""
    equations = model.analysis if description.method == "mi" else model
    probit = replace(resolve_family("binomial"), link=PROBIT)
    predictor = SelectionPredictor(
        FormulaPredictor(equations.design, model.source, is_on_source=False),
        FormulaPredictor(equations.selection_design, model.source, probit, is_on_source=False),
    )
    terms = equations.design.term_slices
    return ResultParts(
        model=model, terms=terms, predictor=predictor, details=(HeckmanDetails,), extras=[extras]
    )
