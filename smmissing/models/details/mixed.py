"""What a mixed model adds to a result: variance components, cluster effects and two kinds of prediction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import expit, logit, roots_hermitenorm

from smmissing.analysis.data_sets import completed_sets, were_fitted
from smmissing.analysis.mixed import Multilevel
from smmissing.analysis.regression import FormulaPredictor
from smmissing.data.design import ALL_ROWS
from smmissing.data.source import Source
from smmissing.models.details.labels import flattened
from smmissing.numerics.pooling import Rubin
from smmissing.results.base import Details
from smmissing.results.hypotheses import critical_value
from smmissing.results.posterior import credible_limits
from smmissing.results.prediction import LinearInputs, Prediction, Predictor
from smmissing.results.records import Estimates, Extra, Table

#: The variance of the latent error behind a binary outcome.
LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}
#: The scale of each kind of component's interval: the transform, its inverse and its slope.
_SCALES = {
    "variance": (np.log, np.exp, lambda v: 1 / v),
    "correlation": (np.arctanh, np.tanh, lambda r: 1 / (1 - r * r)),
    "ICC": (logit, expit, lambda share: 1 / (share * (1 - share))),
}


def _stacked(extras: Sequence[Mapping[str, Extra]], name: str) -> np.ndarray:
    return np.array([each[name] for each in extras], dtype=float)


def _mean_effects(extras: Sequence[Mapping[str, Extra]], term: int) -> np.ndarray:
    """An imputation in which a cluster has no member of the subpopulation says nothing of it."""
    return np.ma.masked_invalid(_stacked(extras, f"effects {term}")).mean(axis=0).filled(np.nan)


def _products(columns: np.ndarray) -> np.ndarray:
    """Return what multiplies the lower triangle of a covariance in the variance of each row's effects."""
    i, j = np.tril_indices(columns.shape[1])
    return columns[:, i] * columns[:, j] * np.where(i == j, 1.0, 2.0)


class RandomEffects(Details):
    """The random part of a mixed model, in the units of the outcome or of its link.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.mixed("bdi ~ month + (1 | id)", smm.datasets.load("btheb")).fit("cc")
    >>> result.variance_components().estimate.round(1).tolist()
    [97.7, 25.5, 0.8]
    """

    @property
    def _analysis(self) -> Multilevel:
        return cast("Multilevel", self.result.analysis)

    def _blocks(self) -> Iterator[tuple[str, list[str], np.ndarray]]:
        """Yield each term's clusters and columns, and where its covariance is among the components."""
        start = 0
        for term in self._analysis.random:
            q = len(term.design.names)
            at = np.zeros((q, q), dtype=int)
            at[np.tril_indices(q)] = np.arange(start, start := start + q * (q + 1) // 2)
            yield term.clusters.name, term.design.names, np.maximum(at, at.T)

    @property
    def cov_re(self) -> pd.DataFrame:
        """The covariance of the random effects. With several levels, labels start with the level's name."""
        from scipy.linalg import block_diag

        blocks, components = list(self._blocks()), self.result.mean_extra("components")
        is_one = len({level for level, _, _ in blocks}) == 1
        labels = [name if is_one else f"{level}: {name}" for level, names, _ in blocks for name in names]
        return pd.DataFrame(block_diag(*(components[at] for _, _, at in blocks)), labels, labels)

    @property
    def scale(self) -> float:
        """The variance of the errors; 1 for a binary outcome or a count."""
        return float(self.result.mean_extra("components")[-1])

    @property
    def is_singular(self) -> bool:
        """Whether a variance is zero or a correlation is perfect; under mi, in most completed data sets."""
        return bool((self.result.mean_extra("singular") > 0.5).any())

    def _shares(self) -> dict[str, np.ndarray]:
        """Return the weights on the components that give each level's variance, averaged over the rows."""
        products = []
        for fit, values in completed_sets(self.result, 20 if self._analysis.incomplete else 1):
            analysis = cast("Multilevel", fit.analysis)
            rows = ALL_ROWS if fit.completions else analysis.complete_rows
            members = analysis.in_subset(rows, values)
            products.append([_products(t.design.matrix(*members)).mean(axis=0) for t in analysis.random])
        shares: dict[str, np.ndarray] = {}
        for k, (level, _, at) in enumerate(self._blocks()):
            own = shares.setdefault(level, np.zeros(len(self.result.mean_extra("components"))))
            own[at.min() : at.max() + 1] = np.mean([each[k] for each in products], axis=0)
        return shares

    def _quantities(self, components: np.ndarray) -> dict[tuple[str, str, str], np.ndarray]:
        """Return all that is reported, by level, kind and label, for each row of `components`."""
        found: dict[tuple[str, str, str], np.ndarray] = {}
        family = self._analysis.family
        for level, names, at in self._blocks():
            variances = components[:, np.diag(at)].T
            found |= {(level, "variance", name): each for name, each in zip(names, variances, strict=True)}
            for i, j in zip(*np.tril_indices(len(names), -1), strict=True):
                correlation = components[:, at[i, j]] / np.sqrt(variances[i] * variances[j])
                found[level, "correlation", f"{names[j]} with {names[i]}"] = correlation
        if family.linear:
            found["Residual", "variance", ""] = components[:, -1]
        if family.name != "poisson":
            parts = {level: components @ share for level, share in self._shares().items()}
            total = sum(parts.values()) + components[:, -1] * LATENT_VARIANCES.get(family.link.name, 1.0)
            found |= {(level, "ICC", ""): part / total for level, part in parts.items()}
        return found

    def variance_components(self, alpha: float = 0.05) -> pd.DataFrame:
        """Each variance, correlation and intraclass correlation, with its standard error and interval.

        Covariances are pooled by Rubin's rules. Intervals are made on the log, Fisher's z and logit scales,
        and are NaN for a term that is singular. Under bayes they are the posterior's quantiles.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        with np.errstate(all="ignore"):
            table = (
                self._posterior(alpha) if "component draws" in self.result.extras[0] else self._wald(alpha)
            )
        frame = pd.DataFrame(table.values(), columns=["estimate", "std_error", "conf_low", "conf_high"])
        return frame.set_axis(pd.MultiIndex.from_tuples(table, names=["level", "kind", "term"]))

    def _posterior(self, alpha: float) -> dict[tuple[str, str, str], list[float]]:
        draws = self._quantities(self.result.mean_extra("component draws"))
        return {
            k: [v.mean(), v.std(ddof=1), *credible_limits(v[:, None], alpha)[0]] for k, v in draws.items()
        }

    def _wald(self, alpha: float) -> dict[tuple[str, str, str], list[float]]:
        extras, p = list(self.result.extras), len(self.result.estimates.names)
        extras *= 2 if len(extras) == 1 else 1
        rubin = Rubin(_stacked(extras, "components"), _stacked(extras, "joint cov")[:, p:, p:])
        # Derivatives by a complex step need no step size.
        points, table = rubin.mean + 1e-100j * np.eye(len(rubin.mean)), {}
        singular = {
            b[0] for b, s in zip(self._blocks(), self.result.mean_extra("singular"), strict=True) if s == 1
        }
        for key, values in self._quantities(points).items():
            estimate, gradient = values[0].real, values.imag * 1e100
            error, (to, back, slope) = np.sqrt(gradient @ rubin.total @ gradient), _SCALES[key[1]]
            half = (
                critical_value(alpha, rubin.each(np.nan_to_num(gradient)[None]))[0] * error * slope(estimate)
            )
            limits = [error, back(to(estimate) - half), back(to(estimate) + half)]
            table[key] = [estimate, *([np.nan] * 3 if key[0] in singular else limits)]
        return table

    @property
    def icc(self) -> float | pd.Series:
        """The share of the unexplained variance that lies between clusters; a Series for several levels.

        Random slopes count at their average over the rows (Johnson 2014). A binary outcome's is on its
        latent scale.
        """
        if self._analysis.family.name == "poisson":
            raise AttributeError("A count's intraclass correlation depends on its mean. See cov_re.")
        shares = self.variance_components().estimate.xs("ICC", level="kind").droplevel("term").rename("icc")
        return float(shares.iloc[0]) if len(shares) == 1 else shares

    @property
    def random_effects(self) -> pd.DataFrame | dict[str, pd.DataFrame]:
        """Each cluster's predicted effects. With several levels, a frame for each."""
        parts: dict[str, list[pd.DataFrame]] = {}
        for k, term in enumerate(self._analysis.random):
            frame = pd.DataFrame(
                _mean_effects(self.result.extras, k).T, term.clusters.levels, term.design.names
            )
            parts.setdefault(term.clusters.name, []).append(frame.dropna())
        frames = {level: pd.concat(own, axis=1) for level, own in parts.items()}
        return frames.popitem()[1] if len(frames) == 1 else frames

    @property
    def fittedvalues(self) -> pd.Series:
        """Each fitted row's predicted mean, with its cluster's effects; NaN where a covariate is missing."""
        return self.result.predict(effects="cluster")[were_fitted(self.result)]

    @property
    def _n_parameters(self) -> int:
        count = len(self.result.estimates.names) + len(self.result.mean_extra("components"))
        return count - (not self._analysis.family.linear)

    @property
    def aic(self) -> float:
        """Akaike's criterion, under cc. A linear model's is REML's, and compares only random parts."""
        return float(-2 * self.result.llf + 2 * self._n_parameters)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, by the number of rows, as `aic` otherwise."""
        return float(-2 * self.result.llf + np.log(self.result.nobs or 1) * self._n_parameters)

    def _tables(self, alpha: float) -> Sequence[Table]:
        labels = ["estimate", "std err", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
        frame = flattened(self.variance_components(alpha)).set_axis(labels, axis=1)
        return [Table(frame.rename(index=lambda label: label.removesuffix(", ")), "Random effects")]

    def _notes(self) -> Sequence[str]:
        m, notes = len(self.result.extras), []
        for (level, names, _), share in zip(self._blocks(), self.result.mean_extra("singular"), strict=True):
            where = f" in {share * m:.0f} of the {m} completed data sets" * bool(share < 1)
            what = (
                "a variance is zero or a correlation is perfect" if len(names) > 1 else "the variance is zero"
            )
            notes += [f"The fit is singular{where}: among the effects of {level!r}, {what}."] * bool(share)
        return notes


@dataclass(frozen=True, eq=False)
class MixedPredictor(Predictor):
    """Predicts with ``effects="population"`` (averaged over clusters), ``"cluster"`` or ``"zero"``."""

    analysis: Multilevel
    fixed: FormulaPredictor
    extras: Sequence[Mapping[str, Extra]] = ()

    def given(self, extras: Sequence[Mapping[str, Extra]]) -> MixedPredictor:
        return replace(self, extras=extras)

    def linear(self, data: Any = None, **given: Any) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        return self.fixed.linear(data, **given)

    def _columns(self, data: Any) -> list[np.ndarray]:
        designs = (FormulaPredictor(term.design, self.analysis.source) for term in self.analysis.random)
        return [each.linear(data)[1] for each in designs]

    def _cluster_part(self, data: Any) -> np.ndarray:
        source, parts = Source(self.analysis.source.frame if data is None else data), []
        for k, (term, columns) in enumerate(zip(self.analysis.random, self._columns(data), strict=True)):
            # A cluster that the fit did not see has the mean effect.
            effects = np.c_[np.nan_to_num(_mean_effects(self.extras, k)), np.zeros(columns.shape[1])]
            parts.append((columns * effects.T[term.clusters.locate(source, False)]).sum(axis=1))
        return np.sum(parts, axis=0)

    def _averaged(self, eta: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the link of the mean over normal effects, with its slopes in `eta` and `variance`."""
        link = self.analysis.family.link
        if link.name == "log":
            return eta + variance / 2, np.ones(eta.shape), np.full(eta.shape, 0.5)
        (nodes, weights), sd, sums = roots_hermitenorm(101), np.sqrt(np.maximum(variance, 0)), 0.0
        for node, weight in zip(nodes, weights / weights.sum(), strict=True):
            at = eta + sd * node
            sums += weight * np.array([link.mean(at), link.derivative(at), link.second_derivative(at) / 2])
        mean, slope, bend = np.asarray(sums)
        average = link.apply(mean)
        return average, slope / link.derivative(average), bend / link.derivative(average)

    def _inputs(
        self, params: np.ndarray, data: Any, which: str, effects: str = "population", **given: Any
    ) -> tuple[LinearInputs, np.ndarray | None]:
        """Also return the slopes in the variance components, if there are any."""
        if effects not in ("population", "cluster", "zero"):
            raise ValueError(f"effects must be 'population', 'cluster' or 'zero', not {effects!r}.")
        inputs = self.fixed.inputs(params, data, which, **given)
        if effects == "cluster":
            return inputs._replace(eta=inputs.eta + self._cluster_part(data)), None
        if effects == "zero" or which == "linear" or self.analysis.family.linear:
            return inputs, None
        products = np.hstack([_products(columns) for columns in self._columns(data)])
        with np.errstate(all="ignore"):
            variance = products @ _stacked(self.extras, "components").mean(axis=0)[:-1]
            eta, in_eta, in_variance = self._averaged(inputs.eta, variance)

        def exact(draws: np.ndarray, rows: np.ndarray) -> np.ndarray:
            linear = inputs.eta[rows] + (draws - params) @ inputs.exog[rows].T
            variances = _stacked(self.extras, "component draws")[0, :, :-1] @ products[rows].T
            return self.analysis.family.link.mean(self._averaged(linear, variances)[0])

        averaged = inputs._replace(exog=inputs.exog * in_eta[:, None], eta=eta, exact=exact)
        return averaged, products * in_variance[:, None]

    def inputs(self, params: np.ndarray, data: Any, which: str, **given: Any) -> LinearInputs:
        """What an interval is made from."""
        self._require_errors(given)
        return self._inputs(params, data, which, **given)[0]

    @staticmethod
    def _require_errors(given: Mapping[str, Any]) -> None:
        if given.get("effects") == "cluster":
            raise TypeError(
                "Predictions for a cluster have no standard errors here. Use predict(effects='cluster'), or "
                "get_prediction() for the population."
            )

    def predict(self, estimates: Estimates, data: Any, which: str, **given: Any) -> pd.Series:
        index, _, eta, link, _ = self._inputs(estimates.params, data, which, **given)[0]
        with np.errstate(invalid="ignore"):
            return pd.Series(eta if link is None else link.mean(eta), index=index)

    def prediction(self, estimates: Estimates, data: Any, which: str, **given: Any) -> Prediction:
        self._require_errors(given)
        inputs, in_components = self._inputs(estimates.params, data, which, **given)
        if in_components is None:
            return Prediction(estimates, inputs)
        # The components' errors are their regression on the coefficients' errors, and an independent rest.
        p, joint = len(estimates.params), _stacked(self.extras, "joint cov").mean(axis=0)[:-1, :-1]
        regression = np.linalg.solve(joint[:p, :p], joint[:p, p:]).T
        between = np.cov(_stacked(self.extras, "components")[:, :-1].T, ddof=len(self.extras) > 1)
        cov = np.zeros(joint.shape)
        cov[:p, :p], cov[p:, p:] = estimates.cov, joint[p:, p:] - regression @ joint[:p, p:] + between
        exog, df = (
            np.c_[inputs.exog + in_components @ regression, in_components],
            estimates.df_rule.each(np.eye(p)),
        )
        return Prediction(Estimates([], np.zeros(len(cov)), cov, float(df.min())), inputs._replace(exog=exog))
