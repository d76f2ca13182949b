"""Results of maximum likelihood: information criteria and likelihood-ratio tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from smmissing.errors import DataWarning, IdentificationError, warn
from smmissing.numerics.scaling import spans
from smmissing.results.base import ResultParts, Results
from smmissing.results.records import Description, Estimates

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from smmissing.methods.joint import JointFit


class RatioTest(NamedTuple):
    """A chi-square test. It unpacks as statsmodels' ``compare_lr_test`` does."""

    statistic: float
    pvalue: float
    df: int

    @classmethod
    def of(cls, statistic: float, df: int) -> RatioTest:
        statistic = max(float(statistic), 0.0)
        return cls(statistic, float(special.chdtrc(df, statistic)), int(df))


def fingerprint(modelled: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Digest the observed values of each variable whose density is in a likelihood, in any row order."""
    return {name: int(pd.util.hash_array(x[~np.isnan(x)] + 0.0).sum()) for name, x in modelled.items()}


@dataclass(frozen=True, eq=False)
class LikelihoodFit:
    """A maximised likelihood.

    Attributes
    ----------
    history : ndarray
        The log-likelihood after each step, on the scale of the data. The last is the maximum.
    n_params : int
        All free parameters, those of nuisance models included.
    sample_size : int
        The n of BIC.
    data : mapping
        From `fingerprint`.
    no_ratio_test : str, optional
        Why likelihood-ratio tests do not hold for this fit, such as "it has sampling weights".
    """

    history: np.ndarray
    n_params: int
    sample_size: int
    data: Mapping[str, int]
    no_ratio_test: str | None = None


class LikelihoodResults(Results):
    """A fit by maximum likelihood. Other keywords are those of `Results`.

    Attributes
    ----------
    llf : float
        The log-likelihood of the observed data, with all constants.
    aic, bic : float
        These count every parameter, those of nuisance models included.
    history : ndarray
        The log-likelihood after each step.

    Examples
    --------
    >>> import smmissing as smm
    >>> air = smm.datasets.load("airquality")
    >>> larger, smaller = (smm.ols(f, air).fit("ml") for f in ("Temp ~ Wind + Month", "Temp ~ Wind"))
    >>> round(float(larger.compare_lr_test(smaller).statistic), 1)
    24.9
    """

    #: The joint model around a regression.
    joint: JointFit | None = None

    def __init__(
        self, estimates: Estimates, description: Description, fit: LikelihoodFit, **rest: Unpack[ResultParts]
    ) -> None:
        self.likelihood, self.history, self.llf = fit, fit.history, float(fit.history[-1])
        self.aic = -2 * self.llf + 2 * fit.n_params
        self.bic = -2 * self.llf + float(np.log(fit.sample_size)) * fit.n_params
        criteria = {"Log-likelihood": self.llf, "AIC": self.aic, "BIC": self.bic}
        statistics = {**description.statistics, **{name: f"{value:.2f}" for name, value in criteria.items()}}
        super().__init__(estimates, replace(description, statistics=statistics), **rest)

    @property
    def own(self) -> LikelihoodResults:
        """The maximum of the formula's own likelihood: this fit, unless its missing values were simulated."""
        return self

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
        if not isinstance(restricted, LikelihoodResults):
            raise TypeError("A likelihood-ratio test needs two fits by method='ml'.")
        restricted = restricted.own
        if self.joint is not None:
            restricted = self.joint.comparable(self, restricted)
        full, small = self.likelihood, restricted.likelihood
        if reason := full.no_ratio_test or small.no_ratio_test:
            raise IdentificationError(f"The likelihood-ratio test does not hold: {reason}. Use wald_test.")
        differing = sorted({name for name, _ in set(full.data.items()) ^ set(small.data.items())})
        if differing:
            raise IdentificationError(
                f"The two likelihoods are of different data: they differ in {differing}. Both fits must "
                "model the same values of the same variables, incomplete covariates included. Use wald_test."
            )
        df, statistic = full.n_params - small.n_params, 2 * (self.llf - restricted.llf)
        if df <= 0 or statistic < -1e-4 or not self.spans(restricted):
            raise IdentificationError(
                f"The fit given ({small.n_params} parameters, log-likelihood {restricted.llf:.2f}) is not "
                f"nested in this one ({full.n_params}, {self.llf:.2f}). Call compare_lr_test on the larger "
                "model, or compare aic."
            )
        return RatioTest.of(statistic, df)

    def spans(self, other: LikelihoodResults) -> bool:
        """Whether this regression can match the other's, as far as their rows can be lined up.

        Parameters
        ----------
        other : LikelihoodResults
            A fit to the same data.
        """
        kinds = {(r.description.title, r.description.family, r.description.link) for r in (self, other)}
        if len(kinds) > 1 or self.predictor is None or other.predictor is None:
            return len(kinds) == 1
        (index, exog, _), (other_index, other_exog, _) = (
            p.linear(None) for p in (self.predictor, other.predictor)
        )
        if not index.equals(other_index):
            return True
        return spans(exog, other_exog)


class FilledLikelihoodResults(LikelihoodResults):
    """A fit whose missing values were simulated, and not integrated under the formula's own joint model.

    The log-likelihood and all that goes with it are those of that model at its own maximum, which `own_model`
    finds when it is first needed. `error` is the Monte Carlo error of the estimates, in standard errors.
    """

    def __init__(
        self,
        estimates: Estimates,
        description: Description,
        error: float,
        own_model: Callable[[], LikelihoodResults],
        **rest: Unpack[ResultParts],
    ) -> None:
        Results.__init__(self, estimates, description, **rest)
        self.error, self.own_model = error, own_model

    @cached_property
    def own(self) -> LikelihoodResults:
        return self.own_model()

    likelihood = property(attrgetter("own.likelihood"))
    history = property(attrgetter("own.history"))
    llf = property(attrgetter("own.llf"))
    aic = property(attrgetter("own.aic"))
    bic = property(attrgetter("own.bic"))

    def compare_lr_test(self, restricted: LikelihoodResults) -> RatioTest:
        """Test a smaller model under the formula's own likelihood, with a warning that it may not hold.

        Parameters
        ----------
        restricted : LikelihoodResults
            A fit of the smaller model to the same data.
        """
        test = self.own.compare_lr_test(restricted)
        warn(
            f"The likelihood-ratio test assumes that {self.description.outcome!r} follows the formula's "
            "model, which this fit did not rely on. Use wald_test.",
            DataWarning,
        )
        return test
