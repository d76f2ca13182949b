"""Results of Bayesian fits: summaries of posterior draws."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.errors import ConvergenceWarning, warn
from smmissing.numerics.mixing import MAX_RHAT, MIN_ESS, Mixing, diagnose
from smmissing.results.base import ResultParts, Results
from smmissing.results.prediction import LinearInputs, Prediction
from smmissing.results.records import Description, Estimates

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from smmissing.methods.joint import JointFit

_CELLS_AT_ONCE = 1 << 21


def credible_limits(draws: np.ndarray, alpha: float) -> np.ndarray:
    """Equal-tailed limits, shape (quantities, 2), from draws of shape (draws, quantities)."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for a 95% interval; got {alpha}.")
    return np.quantile(draws, [alpha / 2, 1 - alpha / 2], axis=0).T


class PosteriorPrediction(Prediction):
    """Posterior means, SDs and credible intervals of each row's mean; NaN where an input is missing."""

    def __init__(self, draws: np.ndarray, inputs: LinearInputs) -> None:
        index, exog, eta, link, self._exact = inputs
        self._index, self._link, self._known, self._sample = index, link, ~np.isnan(eta), draws
        self._exog, self._eta, self._departures = (
            exog[self._known],
            eta[self._known],
            draws - draws.mean(axis=0),
        )
        moments = self._reduce(lambda means: np.c_[means.mean(axis=0), means.std(axis=0, ddof=1)])
        self.predicted = self.predicted_mean = moments[0].rename(None)
        self.se = self.se_mean = moments[1].rename(None)
        self.df = self._by_row(np.full(len(self._eta), np.inf))

    def _draws(self, rows: slice) -> np.ndarray:
        if self._exact is not None:
            return self._exact(self._sample, np.flatnonzero(self._known)[rows])
        return self._mean(self._eta[rows] + self._departures @ self._exog[rows].T)

    def _reduce(self, two_columns: Callable[[np.ndarray], np.ndarray]) -> pd.DataFrame:
        """Summarise the draws of a few rows at a time, so that memory does not grow with rows times draws."""
        step, positions = max(_CELLS_AT_ONCE // len(self._departures), 1), np.flatnonzero(self._known)
        full = np.full((len(self._index), 2), np.nan)
        for start in range(0, len(positions), step):
            rows = slice(start, start + step)
            full[positions[rows]] = two_columns(self._draws(rows))
        return pd.DataFrame(full, index=self._index)

    @property
    def draws(self) -> pd.DataFrame:
        """Every draw of every row's mean: one row per row of the data, one column per draw."""
        full = np.full((len(self._index), len(self._departures)), np.nan)
        full[self._known] = self._draws(slice(None)).T
        return pd.DataFrame(full, index=self._index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The lower (column 0) and upper (column 1) credible limits of each mean.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        return self._reduce(lambda means: credible_limits(means, alpha))


class PosteriorResults(Results):
    """A posterior sample: `params` and `bse` are its means and SDs, and intervals are its quantiles.

    `t_test` and `wald_test` use the normal law with those moments.

    Parameters
    ----------
    names : sequence of str
    draws : ndarray, shape (chains, draws, parameters)
    description : Description
    priors : mapping
        A label and a text for each prior, to be printed.
    mixing : Mixing, optional
        The diagnostics of `draws`, if they are already known.
    **rest
        As for `Results`.

    Attributes
    ----------
    mixed : bool
        Whether every R-hat is at most 1.01 and every effective sample size at least 400.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.mvn(smm.datasets.load("airquality"), ["Wind", "Temp"]).fit("bayes", rng=0)
    >>> result.conf_int(0.1).loc["mean[Temp]"].round(-1).tolist()
    [80.0, 80.0]
    """

    #: The joint model around a regression.
    joint: JointFit | None = None

    def __init__(
        self,
        names: Sequence[str],
        draws: np.ndarray,
        description: Description,
        *,
        priors: Mapping[str, str],
        mixing: Mixing | None = None,
        **rest: Unpack[ResultParts],
    ) -> None:
        self.chains, self.priors, self.mixing = draws, dict(priors), mixing or diagnose(draws)
        self.mixed, notes = self.mixing.mixed, list(description.notes)
        if not self.mixed:
            notes.insert(0, _not_mixed(names, self.mixing))
            warn(notes[0], ConvergenceWarning)
        description = replace(
            description,
            helpers={**description.helpers, **{f"Prior for {name}": text for name, text in priors.items()}},
            statistics={**description.statistics, "Chains": len(draws), "Draws per chain": draws.shape[1]},
            notes=notes,
        )
        cov = np.atleast_2d(np.cov(self._pooled, rowvar=False))
        super().__init__(Estimates(names, self._pooled.mean(axis=0), cov), description, **rest)

    @property
    def _pooled(self) -> np.ndarray:
        return self.chains.reshape(-1, self.chains.shape[2])

    @property
    def draws(self) -> pd.DataFrame:
        """One column per parameter, indexed by chain and draw."""
        index = pd.MultiIndex.from_product(map(range, self.chains.shape[:2]), names=["chain", "draw"])
        return pd.DataFrame(self._pooled.copy(), index=index, columns=list(self.estimates.names))

    @property
    def posterior(self) -> dict[str, np.ndarray]:
        """Each parameter's draws with shape (chains, draws): ArviZ's ``posterior`` group.

        A slash in a name becomes the division sign, since netCDF and xarray read it as a path.
        """
        names = (name.replace("/", "\N{DIVISION SIGN}") for name in self.estimates.names)
        return {name: self.chains[:, :, at].copy() for at, name in enumerate(names)}

    @property
    def rhat(self) -> pd.Series:
        """Rank-normalised split R-hat."""
        return self._series(self.mixing.rhat)

    @property
    def ess(self) -> pd.Series:
        """The bulk effective sample size."""
        return self._series(self.mixing.ess_bulk)

    @property
    def ess_tail(self) -> pd.Series:
        """The effective sample size of the 5% and 95% quantiles, whichever is smaller."""
        return self._series(self.mixing.ess_tail)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The lower (column 0) and upper (column 1) limits of each equal-tailed credible interval.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        return pd.DataFrame(credible_limits(self._pooled, alpha), index=list(self.estimates.names))

    def predict(self, exog: Any = None, *, which: str = "mean", **inputs: Any) -> pd.Series | pd.DataFrame:
        """The posterior mean of each row's mean.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows, with the raw columns that the formula reads. The default is the model's data.
        which : {"mean", "linear"}
            The outcome's scale or the link's.
        **inputs
            ``offset`` or ``exposure`` for the new rows.
        """
        if which == "linear" or self.description.link == "identity":
            return super().predict(exog, which=which, **inputs)
        return self._predictor().by_row(self.get_prediction(exog, which=which, **inputs).predicted, which)

    def get_prediction(self, exog: Any = None, *, which: str = "mean", **inputs: Any) -> PosteriorPrediction:
        """As `predict`, with posterior SDs, credible intervals and draws.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows, with the raw columns that the formula reads. The default is the model's data.
        which : {"mean", "linear"}
            The outcome's scale or the link's.
        **inputs
            ``offset`` or ``exposure`` for the new rows.
        """
        return PosteriorPrediction(
            self._pooled, self._predictor().inputs(self.estimates.params, exog, which, **inputs)
        )

    def plot_trace(self, names: str | Sequence[str] | None = None, *, ax: Any = None) -> Any:
        """Plot each chain's draws.

        Parameters
        ----------
        names : str or list of str, optional
            The default is every parameter, or the twelve with the largest R-hat if there are more.
        ax : Axes or list of Axes, optional
            One for each parameter.

        Returns
        -------
        Figure
        """
        from smmissing.plots.chains import plot_chains

        rhat, posterior = self.rhat, dict(zip(self.estimates.names, self.posterior.values(), strict=True))
        if names is None:
            names = list(rhat.index[rhat.rank(ascending=False, method="first", na_option="top") <= 12])
        chosen = [names] if isinstance(names, str) else names
        return plot_chains({f"{name}  (R-hat {rhat[name]:.3f})": posterior[name] for name in chosen}, ax)

    def _test_columns(self) -> dict[str, pd.Series]:
        return {}

    def _extra_columns(self) -> dict[str, pd.Series]:
        return {"rhat": self.rhat, "ess_bulk": self.ess, "ess_tail": self.ess_tail}


def _not_mixed(names: Sequence[str], mixing: Mixing) -> str:
    late = [name for name, unmixed in zip(names, mixing.unmixed, strict=True) if unmixed]
    return (
        f"The chains have not mixed for {', '.join(late[:5])}{' and others' * (len(late) > 5)}: the largest "
        f"R-hat is {mixing.rhat.max():.3f} (target {MAX_RHAT}) and the smallest effective sample size "
        f"{np.minimum(mixing.ess_bulk, mixing.ess_tail).min():.0f} (target {MIN_ESS}). Do not rely on these "
        "numbers: raise draws=, or simplify the model."
    )
