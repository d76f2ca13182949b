"""Heckman's two-step and maximum-likelihood estimators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from smmissing.data.sampling import Sampling
from smmissing.errors import IdentificationError
from smmissing.models.details.heckman import SelectionFit
from smmissing.numerics.em import FlatLikelihoodError, Maximum, NoMaximumError, maximize
from smmissing.numerics.families import resolve_family
from smmissing.numerics.heckman import HeckmanLikelihood, mills
from smmissing.numerics.links import PROBIT
from smmissing.numerics.regression import GLMFit, fit_glm
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import gram, whiten
from smmissing.numerics.separation import SeparationError
from smmissing.results.likelihood import LikelihoodFit, RatioTest, fingerprint

_STARTS = (-0.8, 0.0, 0.8)


@dataclass(frozen=True, eq=False)
class SelectedSample:
    """Both equations' arrays, without gaps.

    `selectors`, `selected` and `usable` have all the rows. `usable` marks the selected rows that have the
    whole outcome equation; `exog` and `endog` hold those alone.
    """

    selectors: np.ndarray
    selected: np.ndarray
    usable: np.ndarray
    exog: np.ndarray
    endog: np.ndarray
    sampling: Sampling
    selection_names: Sequence[str]
    exog_names: Sequence[str]
    endog_name: str


class HeckmanEstimate(NamedTuple):
    fit: SelectionFit
    notes: Sequence[str]
    likelihood: LikelihoodFit | None = None


@dataclass(frozen=True)
class _Steps:
    """The probit, then least squares on the whitened design and the inverse Mills ratio.

    The outcome's least-squares fit is taken out first, and what is left is standardised.
    """

    probit: GLMFit
    endog: np.ndarray
    exog: np.ndarray  # the ratio is last
    weights: np.ndarray
    shrinkage: np.ndarray  # the share of the selection error's variance that selection removes
    coefficients: np.ndarray
    sigma: float
    scale: float
    # (beta, lambda, gamma) on the scale of the data is origin + transform @ the same here.
    origin: np.ndarray
    transform: np.ndarray

    @classmethod
    def of(cls, sample: SelectedSample) -> _Steps:
        selected, weights = sample.selected.astype(float), sample.sampling.row_weights[sample.usable]
        try:
            family = replace(resolve_family("binomial"), link=PROBIT)
            probit = fit_glm(
                sample.selectors,
                selected,
                family,
                sample.sampling.row_weights,
                names=sample.selection_names,
            )
        except SeparationError as error:
            raise SeparationError(
                f"In the selection equation, whose outcome is being observed. {error}"
            ) from error
        exog, endog = sample.exog, sample.endog
        whitening = whiten(exog, names=sample.exog_names)
        index = probit.eta[sample.usable]
        exog = np.column_stack([whitening.apply(exog), mills(index)])
        cross = gram(exog, weights)
        if np.linalg.eigvalsh(cross / np.trace(cross))[0] < 1e-13 or len(endog) <= len(cross):
            raise IdentificationError(
                f"The inverse Mills ratio is collinear with the outcome's terms in the {len(endog)} selected "
                "rows, so selection cannot be told apart from them. Add to the selection equation a "
                "variable that affects selection but not the outcome."
            )
        least_squares = np.linalg.solve(cross[:-1, :-1], (weights * endog) @ exog[:, :-1])
        residuals = endog - exog[:, :-1] @ least_squares
        scale = float(np.sqrt(np.average(residuals**2, weights=weights)))
        if scale <= 1e-13 * np.abs(endog).max():
            raise IdentificationError(
                f"The formula fits {sample.endog_name!r} exactly in all {len(endog)} selected rows. Use "
                "fewer terms."
            )
        endog, shrinkage = residuals / scale, exog[:, -1] * (exog[:, -1] + index)
        coefficients = np.linalg.solve(cross, (weights * endog) @ exog)
        variances = (endog - exog @ coefficients) ** 2 + coefficients[-1] ** 2 * shrinkage
        sigma = float(np.sqrt(np.average(variances, weights=weights)))
        origin = np.r_[whitening.transform @ least_squares, np.zeros(1 + len(probit.gamma))]
        transform = block_diag(scale * whitening.transform, scale, probit.whitening.transform)
        return cls(probit, endog, exog, weights, shrinkage, coefficients, sigma, scale, origin, transform)

    def start(self, rho: float) -> np.ndarray:
        """Parameters of the likelihood that match the selected rows' moments at this rho."""
        sigma = 1 / np.sqrt(1 - rho**2 * np.average(self.shrinkage, weights=self.weights))
        cross = gram(self.exog, self.weights)
        beta = -rho * sigma * np.linalg.solve(cross[:-1, :-1], cross[:-1, -1])
        return np.r_[beta, self.probit.gamma, np.log(sigma), np.arctanh(rho)]


def _robust(sample: SelectedSample, blocks: list[Block], cov_type: str) -> np.ndarray:
    is_scaled = cov_type == "HC1" and sample.sampling.groups is None
    cov = sample.sampling.covariance(blocks, [block.name for block in blocks])
    return cov * (sample.sampling.size / (sample.sampling.size - len(cov)) if is_scaled else 1.0)


def two_step(sample: SelectedSample, cov_type: str) -> HeckmanEstimate:
    """Fit the probit, then regress the selected outcomes on their terms and the inverse Mills ratio."""
    steps, notes = _Steps.of(sample), []
    probit, exog, slope = steps.probit, steps.exog, steps.coefficients[-1]
    sigma = max(steps.sigma, abs(slope))
    if sigma > steps.sigma:
        notes.append(
            f"The two-step rho is {slope / steps.sigma:.3f}. It was set to {np.sign(slope):.0f}, and sigma "
            "to the size of lambda. The model may be wrong, or only weakly identified."
        )
    cross, selectors = gram(exog, steps.weights), probit.Z[sample.usable]
    drift = slope * gram(exog, steps.weights * steps.shrinkage, selectors)
    if cov_type == "nonrobust" and sample.sampling.is_simple:
        bread = np.linalg.inv(np.block([[cross, -drift], [np.zeros(drift.T.shape), probit.information]]))
        cov = (
            bread
            @ block_diag(gram(exog, sigma**2 - slope**2 * steps.shrinkage), probit.information)
            @ bread.T
        )
    else:
        residuals = steps.weights * (steps.endog - exog @ steps.coefficients)
        drift[-1] -= (residuals * steps.shrinkage) @ selectors
        first = probit.Z * (sample.sampling.row_weights * probit.family.score(probit.y, probit.eta))[:, None]
        blocks = [
            Block("outcome", exog * residuals[:, None], {"outcome": -cross, "probit": drift}, sample.usable),
            Block("probit", first, {"probit": -probit.information}),
        ]
        cov = _robust(sample, blocks, cov_type)
    last = len(cross) - 1
    fit = SelectionFit(
        params=steps.origin + steps.transform @ np.r_[steps.coefficients, probit.gamma],
        cov=steps.transform @ cov @ steps.transform.T,
        rho=float(slope / sigma),
        sigma=float(steps.scale * sigma),
        test=RatioTest.of(slope**2 / cov[last, last], 1),
        test_name="Wald",
    )
    return HeckmanEstimate(fit, notes)


def _best_of_starts(likelihood: HeckmanLikelihood, steps: _Steps, notes: list[str]) -> Maximum:
    """The likelihood is not concave in rho, so climb from several values of it."""
    found, edge = [], -np.inf
    for rho in _STARTS:
        try:
            found.append(maximize(likelihood, steps.start(rho)))
        except (FlatLikelihoodError, NoMaximumError) as error:
            edge = max(edge, likelihood.loglike(error.theta))
    edge = max([edge, *(peak.llf for peak in found if abs(np.tanh(peak.theta[-1])) > 0.9999)])
    found = [peak for peak in found if abs(np.tanh(peak.theta[-1])) <= 0.9999]
    if not found:
        raise IdentificationError(
            "The likelihood has no maximum with rho inside (-1, 1), so the data do not fit a normal "
            "selection model. Transform a skewed outcome, add a variable that affects selection only, or "
            "use method='twostep'."
        )
    best = max(found, key=lambda peak: peak.llf)
    rivals = [peak for peak in found if abs(peak.theta[-1] - best.theta[-1]) > 1e-2]
    if rivals:
        rival = max(rivals, key=lambda peak: peak.llf)
        notes.append(
            f"The likelihood has another maximum, at rho = {np.tanh(rival.theta[-1]):.3f}, lower by "
            f"{best.llf - rival.llf:.2f} in log-likelihood. The intervals describe the higher one only."
        )
    if edge > best.llf + 1e-3:
        notes.append(
            f"The log-likelihood is higher by {edge - best.llf:.2f} as rho tends to 1 or -1, where the model "
            "is degenerate. These estimates are its best interior maximum."
        )
    return best


def maximum_likelihood(sample: SelectedSample, cov_type: str) -> HeckmanEstimate:
    """Maximise the likelihood of both equations."""
    steps = _Steps.of(sample)
    likelihood = HeckmanLikelihood(
        steps.endog,
        steps.exog[:, :-1],
        steps.probit.Z,
        sample.selected,
        sample.usable,
        sample.sampling.row_weights,
    )
    notes: list[str] = []
    best = _best_of_starts(likelihood, steps, notes)
    theta, cov, p = best.theta, best.cov, len(sample.exog_names)
    if cov_type == "nonrobust" and sample.sampling.is_simple:
        test, refusal = RatioTest.of(2 * (best.llf - likelihood.loglike(steps.start(0.0))), 1), None
    else:
        cov = _robust(sample, [Block("ml", likelihood.scores(theta), {"ml": -np.linalg.inv(cov)})], cov_type)
        test, refusal = RatioTest.of(theta[-1] ** 2 / cov[-1, -1], 1), "a fit has a sandwich covariance"
    sigma, rho = np.exp(theta[-2]), np.tanh(theta[-1])
    lambda_slopes = np.r_[np.zeros(len(theta) - 2), rho * sigma, (1 - rho**2) * sigma]
    jacobian = steps.transform @ np.insert(np.eye(len(theta))[:-2], p, lambda_slopes, axis=0)
    fit = SelectionFit(
        params=steps.origin + steps.transform @ np.insert(theta[:-2], p, rho * sigma),
        cov=jacobian @ cov @ jacobian.T,
        rho=float(rho),
        sigma=float(steps.scale * sigma),
        test=test,
        test_name="Wald" if refusal else "likelihood ratio",
        errors=(
            float((1 - rho**2) * np.sqrt(cov[-1, -1])),
            float(steps.scale * sigma * np.sqrt(cov[-2, -2])),
        ),
    )
    history = best.history - steps.weights.sum() * np.log(steps.scale)
    data = fingerprint({sample.endog_name: sample.endog, "the rows selected": sample.selected + 1.0})
    maximum = LikelihoodFit(history, len(theta), sample.sampling.size, data, refusal)
    return HeckmanEstimate(fit, notes, maximum)


ESTIMATORS = {"ml": maximum_likelihood, "twostep": two_step}
