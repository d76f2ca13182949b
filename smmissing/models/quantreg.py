"""Quantile regression, at one quantile or at several together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from smmissing.analysis.fit import SolvedEquations, require_spare_rows
from smmissing.analysis.regression import FormulaPredictor, Regression
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.sampling import Sampling
from smmissing.errors import DataError, IdentificationError
from smmissing.methods.options import Method
from smmissing.models.base import SCORE_METHODS, StandardModel, constructor
from smmissing.numerics.quantiles import density_bandwidth, fit_quantile
from smmissing.numerics.scaling import gram, whiten
from smmissing.plots.quantiles import plot_quantiles
from smmissing.results.base import Details, MarginsRequest, Results
from smmissing.results.prediction import Prediction, Predictor
from smmissing.results.records import Description, Estimates, Extra

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Rows expected beyond a quantile. With fewer, its estimate is an extreme value, far from normal.
_FEWEST_BEYOND = 5


class QuantileDetails(Details):
    """The coefficients as functions of the quantile.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.quantreg("Temp ~ Wind", smm.datasets.load("airquality"), q=[0.25, 0.75]).fit("cc")
    >>> result.by_quantile().index.tolist()[-1]
    (0.75, 'Wind')
    """

    def by_quantile(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `to_frame`, indexed by quantile and term.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        analysis = self.result.analysis
        assert isinstance(analysis, QuantileRegression)
        index = pd.MultiIndex.from_product([analysis.quantiles, analysis.design.names], names=["q", "term"])
        return self.result.to_frame(alpha).set_axis(index)

    def plot_quantiles(
        self, terms: str | Sequence[str] | None = None, *, alpha: float = 0.05, ax: Any = None
    ) -> Any:
        """Plot each coefficient against the quantile, with pointwise intervals.

        Parameters
        ----------
        terms : str or list of str, optional
            By default, all but the intercept.
        alpha : float
            The intervals have level 1 - alpha.
        ax : matplotlib Axes or a list of them, optional
            One for each term.

        Returns
        -------
        matplotlib Figure
        """
        frame = self.by_quantile(alpha)
        names = list(frame.index.unique("term"))
        if terms is None:
            terms = [name for name in names if name != "Intercept"] or names
        terms = [terms] if isinstance(terms, str) else terms
        if unknown := [name for name in terms if name not in names]:
            raise DataError(f"There is no coefficient {unknown[0]!r}. The coefficients are {names}.")
        return plot_quantiles({name: frame.xs(name, level="term").sort_index() for name in terms}, ax)


@dataclass(frozen=True, eq=False)
class QuantileTerms:
    """Subgradients of the check loss. Their Jacobian is Powell's (1991) kernel estimate."""

    cases: QuantileCases
    #: Of shape (quantiles, cases), in bandwidths.
    residuals: np.ndarray

    @cached_property
    def signs(self) -> np.ndarray:
        return self.cases.quantiles[:, None] - (self.residuals < -1e-6)

    @property
    def densities(self) -> np.ndarray:
        return np.exp(-(self.residuals**2) / 2) / (np.sqrt(2 * np.pi) * self.cases.bandwidths[:, None])

    @property
    def scores(self) -> np.ndarray:
        return (self.signs[:, None] * self.cases.Z.T).reshape(-1, len(self.cases.y)).T

    def total(self, weights: np.ndarray) -> np.ndarray:
        return ((self.signs * weights) @ self.cases.Z).ravel()

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        return -block_diag(*(gram(self.cases.Z, weights * density) for density in self.densities))

    def leverage(self, inverse: np.ndarray) -> np.ndarray:
        raise NotImplementedError("A quantile's estimate does not depend on how far a residual is from zero.")

    def shares(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self.leverage(weights)


@dataclass(frozen=True, eq=False)
class QuantileCases:
    Z: np.ndarray
    y: np.ndarray
    quantiles: np.ndarray
    bandwidths: np.ndarray
    valid: np.ndarray | None = None

    def at(self, theta: np.ndarray) -> QuantileTerms:
        residuals = self.y - theta.reshape(len(self.quantiles), -1) @ self.Z.T
        return QuantileTerms(self, residuals / self.bandwidths[:, None])


class QuantileSolution(SolvedEquations):
    """Each quantile's whitened coefficients in turn. The sandwich holds even if the formula is not true."""

    fitted: QuantileCases

    def __init__(
        self,
        analysis: QuantileRegression,
        rows: Rows,
        values: Values,
        weights: np.ndarray,
        start: np.ndarray | None,
    ) -> None:
        (X, y, _), quantiles = analysis.arrays(rows, values), np.array(analysis.quantiles)
        self._analysis, self._whitening, self.weights = (
            analysis,
            whiten(X, names=analysis.design.names),
            weights,
        )
        Z = self._whitening.apply(X)
        starts = [None] * len(quantiles) if start is None else start.reshape(len(quantiles), -1)
        weighted = Z * weights[:, None], y * weights
        params = np.array(
            [
                fit_quantile(*weighted, q, None if near is None else self._whitening.inverse @ near)
                for q, near in zip(quantiles, starts, strict=True)
            ]
        )
        residuals = y - params @ Z.T
        bandwidths = np.array(
            [density_bandwidth(r, q, weights) for r, q in zip(residuals, quantiles, strict=True)]
        )
        on_fit = (np.abs(residuals) <= 1e-6 * bandwidths[:, None] + 1e-12 * np.abs(y).max()).sum(axis=1)
        if (is_tied := on_fit - X.shape[1] > max(len(y) / 5, 10)).any() or not bandwidths.all():
            raise IdentificationError(
                f"{on_fit[is_tied.argmax()]} of the {len(y)} values of {analysis.outcome.name!r} lie on "
                f"the fit of quantile {quantiles[is_tied.argmax()]:g}, so it has no density there and no "
                "standard errors. Choose another quantile, or a model for a discrete or censored outcome."
            )
        self.theta, self.transform = params.ravel(), block_diag(*[self._whitening.transform] * len(quantiles))
        self.fitted = QuantileCases(Z, y, quantiles, bandwidths)

    def cases(self, rows: np.ndarray, values: Values) -> QuantileCases:
        X, y, _ = self._analysis.arrays(rows, values)
        valid = np.isfinite(X.sum(axis=1) + y)
        Z, y = self._whitening.apply(np.where(valid[:, None], X, 0.0)), np.where(valid, y, 0.0)
        return replace(self.fitted, Z=Z, y=y, valid=None if valid.all() else valid)

    def model_covariance(self) -> np.ndarray:
        """For errors that have one distribution in all rows."""
        q, density = self.fitted.quantiles, self.fitted.at(self.theta).densities.mean(axis=1)
        shared = (np.minimum.outer(q, q) - np.outer(q, q)) / np.outer(density, density)
        return np.kron(shared, np.linalg.inv(gram(self.fitted.Z)))

    def n_parameters(self, sampling: Sampling) -> int:
        return self.fitted.Z.shape[1]

    @property
    def extras(self) -> Mapping[str, Extra]:
        """Koenker and Machado's (1999) pseudo R²."""
        if len(self.fitted.quantiles) > 1:
            return {}
        (q,), y, order = self.fitted.quantiles, self.fitted.y, np.argsort(self.fitted.y)
        null = y[order[np.searchsorted(np.cumsum(self.weights[order]), q * self.weights.sum())]]
        losses = [self.weights @ (r * (q - (r < 0))) for r in (y - self.fitted.Z @ self.theta, y - null)]
        return {"prsquared": float(1 - losses[0] / losses[1])}


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantileRegression(Regression):
    """Conditional quantiles that are linear in the design (Koenker and Bassett 1978)."""

    title = "Quantile regression"
    details = (QuantileDetails,)

    quantiles: tuple[float, ...]
    #: Whether the user listed the quantiles, which then label the coefficients.
    is_listed: bool

    def _labelled(self, names: Sequence[str]) -> list[str]:
        return [f"{q:g}: {name}" for q in self.quantiles for name in names] if self.is_listed else list(names)

    @property
    def names(self) -> Sequence[str]:
        return self._labelled(self.design.names)

    @property
    def terms(self) -> Mapping[str, slice]:
        width, spans = len(self.design.names), self.design.term_slices
        starts = range(0, width * len(self.quantiles), width)
        shifted = [
            slice(start + span.start, start + span.stop) for start in starts for span in spans.values()
        ]
        return dict(zip(self._labelled(list(spans)), shifted, strict=True))

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> QuantileSolution:
        weights = self.sampling.take(rows).row_weights if weights is None else weights
        require_spare_rows(len(self.design.names), len(weights))
        extreme = min(self.quantiles, key=lambda q: min(q, 1 - q))
        if min(extreme, 1 - extreme) * len(weights) < _FEWEST_BEYOND:
            raise IdentificationError(
                f"Fewer than {_FEWEST_BEYOND} of the {len(weights)} usable rows lie beyond quantile "
                f"{extreme:g}, too few for standard errors. Choose a more central quantile."
            )
        return QuantileSolution(self, rows, values, weights, start)

    @property
    def cov_types(self) -> tuple[str, ...]:
        return "HC0", "HC1", "nonrobust"

    def df(self, sampling: Sampling, cov_type: str) -> float:
        return sampling.df(sampling.size - len(self.design.names))

    def describe(self, method: str) -> Description:
        quantiles = ", ".join(f"{q:g}" for q in self.quantiles)
        return super().describe(method).adding(statistics={"Quantile": quantiles})

    @property
    def predictor(self) -> Predictor:
        single = FormulaPredictor(self.design, self.source, self.family)
        return QuantilesPredictor(single, self.quantiles) if self.is_listed else single


@dataclass(frozen=True, eq=False)
class QuantilesPredictor(Predictor):
    """Gives one column for each quantile."""

    single: FormulaPredictor
    quantiles: tuple[float, ...]

    def linear(self, data: Any) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        return self.single.linear(data)

    def predict(self, estimates: Estimates, data: Any, which: str, **given: Any) -> pd.DataFrame:
        index, exog, _ = self.linear(data, **given)
        params = estimates.params.reshape(len(self.quantiles), -1)
        return pd.DataFrame(exog @ params.T, index=index, columns=list(self.quantiles))

    def prediction(self, estimates: Estimates, data: Any, which: str, **given: Any) -> Prediction:
        raise TypeError("get_prediction is for one quantile. Fit that one, as in q=0.5.")


class QuantileModel(StandardModel[QuantileRegression]):
    def method(self, name: str) -> Method:
        if name == "dr":
            raise ValueError(
                "method='dr' cannot be used with quantreg: its equations are steps, which the augmentation "
                "cannot integrate. Use 'mi', 'cc' or 'ipw'."
            )
        return super().method(name)

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        if len(self.whole.quantiles) > 1:
            raise TypeError("get_margeff is for one quantile. Fit that one, as in q=0.5.")
        return super().margins(result, request)


@constructor
def quantreg(
    formula: str, data: Any, q: float | Sequence[float] = 0.5, **arguments: Unpack[DataOptions]
) -> QuantileModel:
    """Set up a quantile regression whose outcome or covariates may be missing.

    Parameters
    ----------
    formula : str
    data : DataFrame
    q : float or list of float
        The quantile. A list fits all of them on the same imputations, with one joint covariance; the
        coefficients are then named as in ``"0.25: x"``, and ``plot_quantiles()`` draws them.
    **arguments
        ``auxiliary``, ``weights``, ``groups`` and the rest, as for `glm`.

    Returns
    -------
    Model
        Its ``fit`` has the methods mi, cc and ipw.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.quantreg("Ozone ~ Solar_R + Wind + Temp", smm.datasets.load("airquality"), q=0.75)
    >>> round(float(model.fit("cc").params["Temp"]), 3)
    2.116
    """
    quantiles = np.atleast_1d(q)
    is_valid = (
        quantiles.dtype.kind == "f" and quantiles.ndim == 1 and ((quantiles > 0) & (quantiles < 1)).all()
    )
    if not is_valid or not 0 < len(quantiles) == len({f"{each:g}" for each in quantiles}):
        raise DataError(f"q must be a number between 0 and 1, or a list of distinct ones; got {q!r}.")
    intake = Intake(data, **arguments)
    analysis = QuantileRegression.compile(
        formula, intake.source, quantiles=tuple(quantiles.tolist()), is_listed=np.ndim(q) > 0
    )
    if len(np.unique(analysis.outcome.observed[~np.isnan(analysis.outcome.observed)])) == 2:
        raise DataError(f"The outcome {analysis.outcome.name!r} has only two values. Use logit, or ols.")
    return QuantileModel(
        analysis, intake, {name: each for name, each in SCORE_METHODS.items() if name != "dr"}
    )
