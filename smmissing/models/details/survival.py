"""What the results of Cox models and of Kaplan-Meier curves add."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

from smmissing.analysis.survival import TimeToEvent
from smmissing.analysis.survival_checks import InTime, coefficients_in_time, concordance, trend_scores
from smmissing.analysis.survival_curves import CurveRequest
from smmissing.data.follow_up import STRATUM
from smmissing.errors import FormulaError
from smmissing.margins.statistics import estimate_statistic
from smmissing.models.details.curves import At, Contrast, Curves, Scenarios
from smmissing.numerics.survival.exposure import crude_hazard
from smmissing.numerics.survival.risk_sets import EVENT
from smmissing.results import hypotheses
from smmissing.results.derived import LOGIT, scaled_frame
from smmissing.results.records import Estimates

if TYPE_CHECKING:
    from smmissing.models.kaplan_meier import KaplanMeier

Transform = Literal["km", "rank", "identity", "log"]


class StepCurves(Curves):
    """Curves from the Breslow or Nelson-Aalen hazards of the fit's own analysis."""

    @property
    def _events(self) -> TimeToEvent:
        assert isinstance(self.result.analysis, TimeToEvent)
        return self.result.analysis

    def _estimate(self, request: CurveRequest, scenarios: Scenarios) -> Estimates:
        return estimate_statistic(self.result, request)


class GroupCurves(StepCurves):
    """One curve for each group. The parameters are restricted means, which no one tests against zero.

    Examples
    --------
    >>> import smmissing as smm
    >>> pbc = smm.datasets.load("pbc").assign(years=lambda d: d.time / 365.25)
    >>> result = smm.kaplan_meier("Surv(years, status == 2) ~ sex", pbc, horizon=10).fit("cc")
    >>> result.rmst().estimate.round(1).tolist()
    [7.3, 6.4]
    """

    is_tested = False
    no_exponent = "These estimates are restricted mean times, which are not exponentiated."

    @property
    def _analysis(self) -> KaplanMeier:
        return cast("KaplanMeier", self.result.analysis)

    def _scenarios(self, at: At) -> Scenarios:
        if at is not None:
            raise TypeError("Kaplan-Meier curves are for the formula's groups, so they take no at=.")
        analysis = self._analysis
        labels = pd.DataFrame(analysis.labels, columns=[each.code for each in analysis.follow_up.strata])
        return Scenarios(labels, [{STRATUM: group} for group in analysis.groups], analysis.last_times)

    def rmst(
        self, horizon: Any = None, at: At = None, *, contrast: Contrast = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The area under `survival` up to `horizon`, by default the model's.

        Parameters
        ----------
        horizon : number or array, optional
            The time up to which the area is taken.
        at : dict or DataFrame, optional
            The covariates of each curve, as for `survival`.
        contrast : {"difference", "ratio"}, optional
            Compare each curve with the first.
        alpha : float
            The intervals have level 1 - alpha.
        """
        return super().rmst(
            self._analysis.horizon if horizon is None else horizon, at, contrast=contrast, alpha=alpha
        )


def concordance_row(found: Estimates, alpha: float) -> pd.Series:
    """Return a C index with an interval that is made on the logit scale."""
    return scaled_frame(found.params, np.sqrt(np.diag(found.cov)), LOGIT, alpha).iloc[0].rename("C index")


class CoxDetails(StepCurves):
    """Curves, and checks of the model.

    Examples
    --------
    >>> import smmissing as smm
    >>> pbc = smm.datasets.load("pbc").assign(years=lambda d: d.time / 365.25)
    >>> result = smm.cox("Surv(years, status == 2) ~ age + sex", pbc).fit("cc")
    >>> round(float(result.concordance()["estimate"]), 2)
    0.61
    """

    def concordance(self, alpha: float = 0.05) -> pd.Series:
        """Harrell's C index within strata: estimate, std_error, conf_low and conf_high.

        It is the apparent one, on the data that were fitted.

        Parameters
        ----------
        alpha : float
            The intervals have level 1 - alpha.
        """
        return concordance_row(estimate_statistic(self.result, concordance), alpha)

    def test_proportional_hazards(self, transform: Transform = "km") -> pd.DataFrame:
        """Test whether each term's effect has a trend in time (Grambsch and Therneau 1994).

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            The scale of time: by default one minus the Kaplan-Meier curve, as in R's ``cox.zph``.

        Returns
        -------
        DataFrame
            A chi-square statistic, its df and p_value, for each term and for ``"all terms"``. Imputations are
            pooled by the D1 test of the scores.
        """
        found = estimate_statistic(self.result, partial(trend_scores, self._time_scale(transform)))
        identity, rows = np.eye(len(found.params)), {}
        for term, columns in [*self.result.terms.items(), ("all terms", slice(None))]:
            count = len(contrasts := identity[columns])
            test = hypotheses.wald_test(found, (contrasts, np.zeros(count)), True)
            rows[term] = float(np.squeeze(test.statistic)) * count, count, float(test.pvalue)
        return pd.DataFrame(rows.values(), pd.Index(rows, name="term"), ["statistic", "df", "p_value"])

    def plot_proportional_hazards(
        self, terms: str | Sequence[str] | None = None, *, alpha: float = 0.05, ax: Any = None
    ) -> Any:
        """Draw how coefficients change over time, and return the figure.

        Each curve is a natural spline through the scaled Schoenfeld residuals, with pointwise intervals.

        Parameters
        ----------
        terms : str or list of str, optional
            Terms or coefficients. By default each gets a panel.
        alpha : float
            The intervals have level 1 - alpha.
        ax : matplotlib Axes, optional
            Where to draw a single coefficient. The default is a new figure.
        """
        from smmissing.plots.survival import plot_effects

        follow_up, names, columns = self._events.follow_up, self.result.params.index, self._columns(terms)
        event_times, scale = follow_up.stop[follow_up.status == EVENT], self._time_scale("km")
        knots = np.unique(
            np.quantile(scale(event_times), np.linspace(0, 1, 4 if len(event_times) > 50 else 2))
        )
        if len(knots) < 2:
            raise FormulaError(
                f"All {len(event_times)} events fall at one time, so no effect can be seen to change."
            )
        spline = CubicSpline(knots, np.c_[np.ones(len(knots)), np.eye(len(knots))[:, 1:]], bc_type="natural")
        found = estimate_statistic(
            self.result, partial(coefficients_in_time, lambda t: spline(scale(t)).T, columns)
        )
        times, curves = np.unique(np.quantile(event_times, np.linspace(0, 1, 40))), {}
        for name, own in zip(names[columns], np.eye(len(columns)), strict=True):
            contrasts = np.kron(spline(scale(times)), own)
            half = hypotheses.critical_value(alpha, found.df_rule.each(contrasts)) * np.sqrt(
                found.variances(contrasts)
            )
            value = contrasts @ found.params
            curves[name] = pd.DataFrame(
                {"estimate": value, "conf_low": value - half, "conf_high": value + half}, times
            )
        return plot_effects(curves, self.result.params.to_dict(), event_times, follow_up.times[-1], ax)

    def _columns(self, terms: str | Sequence[str] | None) -> np.ndarray:
        names = list(self.result.estimates.names)
        known = {**{name: slice(k, k + 1) for k, name in enumerate(names)}, **self.result.terms}
        chosen = []
        for term in names if terms is None else [terms] if isinstance(terms, str) else terms:
            if (position := hypotheses.find_name(term, list(known))) is None:
                raise FormulaError(f"There is no term {term!r}. Choose from {', '.join(known)}.")
            chosen += np.arange(len(names))[list(known.values())[position]].tolist()
        return np.array(list(dict.fromkeys(chosen)))

    def _time_scale(self, transform: Transform) -> InTime:
        """Return a function of time, standardised over the events, that is the same in every imputation."""
        analysis = self._events
        rows = analysis.complete_rows if self.result.method == "cc" else slice(None)
        spells = analysis.follow_up.spells(rows)
        crude = crude_hazard(
            spells._replace(stratum=0 * spells.status), analysis.sampling.row_weights[rows], False
        )
        times, stops = crude.timeline.times, np.sort(spells.stop)
        failed = 1 - np.cumprod(np.r_[1, 1 - crude.by_slot(crude.jumps[None])[0, :-1]])
        scales: dict[str, InTime] = {
            "km": lambda t: np.interp(t, times, failed),
            "rank": lambda t: np.searchsorted(stops, t) + np.searchsorted(stops, t, "right") + 0.0,
            "identity": np.asarray,
            "log": np.log,
        }
        if transform not in scales or (transform == "log" and times[0] == 0):
            raise ValueError(
                f"transform must be one of {', '.join(scales)} (log for positive times), not {transform!r}."
            )
        at_events = scales[transform](times)
        return lambda t: (scales[transform](t) - at_events.mean()) / (at_events.std() or 1.0)
