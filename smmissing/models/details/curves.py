"""Survival curves, cumulative incidence and restricted means: what every survival model's result shows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from smmissing.analysis.data_sets import separate_fits
from smmissing.analysis.survival import TimeToEvent
from smmissing.analysis.survival_curves import CurveRequest, Scenario
from smmissing.data.design import Rows
from smmissing.data.expression import Values
from smmissing.data.follow_up import STRATUM
from smmissing.data.recode import recoded
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, SizeLimitError
from smmissing.margins.statistics import fitted_data, pooled_over_fits
from smmissing.results.base import Details
from smmissing.results.hypotheses import critical_value, ratio, two_sided_pvalue
from smmissing.results.records import Estimates

At: TypeAlias = Mapping[str, Any] | pd.DataFrame | None
Contrast = Literal["difference", "ratio"] | None
MOST_POINTS, _POINTS_AT_ONCE = 5000, 400
# Rows times points. Influence functions are worked out for this many at a time.
_CELLS_AT_ONCE, _CELLS_IN_PLOT = 5_000_000, 2_000_000
# A curve over several strata stops when those that are no longer followed hold this share of the rows.
_SHARE_ENDED = 0.1


class Scenarios(NamedTuple):
    """The curves that were asked for: a row of `labels`, coded values and a last known time for each."""

    labels: pd.DataFrame
    values: Sequence[Scenario]
    last_times: np.ndarray

    def take(self, chosen: np.ndarray) -> Scenarios:
        return Scenarios(self.labels.iloc[chosen], [self.values[k] for k in chosen], self.last_times[chosen])

    @property
    def names(self) -> list[str]:
        rows = self.labels.to_dict("records") or [{}]
        return [", ".join(f"{name} = {value}" for name, value in row.items()) or "all" for row in rows]


class Curves(Details):
    """Chances over time, at given values of some covariates and averaged over the others.

    Examples
    --------
    >>> import smmissing as smm
    >>> pbc = smm.datasets.load("pbc").assign(years=lambda d: d.time / 365.25)
    >>> result = smm.cox("Surv(years, status == 2) ~ age + sex", pbc).fit("cc")
    >>> result.survival(5, at={"sex": ["f", "m"]}).estimate.round(2).tolist()
    [0.71, 0.64]
    """

    _is_step: ClassVar[bool] = True

    @property
    @abstractmethod
    def _events(self) -> TimeToEvent: ...

    @abstractmethod
    def _estimate(self, request: CurveRequest, scenarios: Scenarios) -> Estimates:
        """Return the request's outputs, scenario after scenario."""

    def survival(
        self, times: Any, at: At = None, *, contrast: Contrast = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The chance of being free of the event, and of any that competes with it.

        Parameters
        ----------
        times : number or array
            Within the follow-up. A curve that is not followed so long has NaN.
        at : dict or DataFrame, optional
            Values of raw columns, such as ``{"arm": ["a", "b"]}``, for a curve at each combination; or a
            frame with a row for each curve. Columns that are left out keep each subject's own values, and the
            curve is averaged over the whole sample (standardised).
        contrast : {"difference", "ratio"}, optional
            Compare each curve with the first.
        alpha : float
            The pointwise intervals have level 1 - alpha. They are made on the log(-log) scale.

        Returns
        -------
        DataFrame
            Indexed by the values of `at` and the time, with estimate, std_error, conf_low and conf_high, and
            for a contrast its p_value.
        """
        return self._table(times, self._scenarios(at), True, False, contrast, alpha)

    def cumulative_incidence(
        self, times: Any, at: At = None, *, contrast: Contrast = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The chance of having had the event, allowing for those that compete with it. See `survival`.

        Parameters
        ----------
        times : number or array
            Within the follow-up.
        at : dict or DataFrame, optional
            The covariates of each curve, as for `survival`.
        contrast : {"difference", "ratio"}, optional
            Compare each curve with the first.
        alpha : float
            The intervals have level 1 - alpha.
        """
        return self._table(times, self._scenarios(at), False, False, contrast, alpha)

    def rmst(
        self, horizon: Any, at: At = None, *, contrast: Contrast = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The restricted mean survival time: the area under `survival` up to `horizon`.

        Parameters
        ----------
        horizon : number or array
            The time up to which the area is taken.
        at : dict or DataFrame, optional
            The covariates of each curve, as for `survival`.
        contrast : {"difference", "ratio"}, optional
            Compare each curve with the first.
        alpha : float
            The intervals have level 1 - alpha.
        """
        return self._table(horizon, self._scenarios(at), True, True, contrast, alpha)

    def time_lost(
        self, horizon: Any, at: At = None, *, contrast: Contrast = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The restricted mean time lost to the event: the area under `cumulative_incidence`.

        Parameters
        ----------
        horizon : number or array
            The time up to which the area is taken.
        at : dict or DataFrame, optional
            The covariates of each curve, as for `survival`.
        contrast : {"difference", "ratio"}, optional
            Compare each curve with the first.
        alpha : float
            The intervals have level 1 - alpha.
        """
        return self._table(horizon, self._scenarios(at), False, True, contrast, alpha)

    def plot_survival(self, at: At = None, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw `survival` with its intervals and the numbers at risk, and return the figure.

        Parameters
        ----------
        at : dict or DataFrame, optional
            The covariates of each curve, as for `survival`.
        alpha : float
            The intervals have level 1 - alpha.
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        return self._plot(self._scenarios(at), True, alpha, ax)

    def plot_cumulative_incidence(self, at: At = None, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw `cumulative_incidence` with its intervals and the numbers at risk, and return the figure.

        Parameters
        ----------
        at : dict or DataFrame, optional
            The covariates of each curve, as for `survival`.
        alpha : float
            The intervals have level 1 - alpha.
        ax : matplotlib Axes, optional
            Where to draw. The default is a new figure.
        """
        return self._plot(self._scenarios(at), False, alpha, ax)

    def _scenarios(self, at: At) -> Scenarios:
        analysis = self._events
        if isinstance(at, pd.DataFrame):
            labels = at[[name for name in at if name in analysis.covariates] or list(at)].drop_duplicates()
        elif at is None or isinstance(at, Mapping):
            choices = [
                dict.fromkeys(v if np.iterable(v) and not isinstance(v, str) else [v])
                for v in (at or {}).values()
            ]
            labels = pd.DataFrame(product(*choices), columns=list(at or ()))
        else:
            raise TypeError(f"at must be a dict such as {{'age': [40, 60]}} or a data frame, not {at!r}.")
        coded = _read_values(labels, analysis)
        values = [{name: column[k] for name, column in coded.items()} for k in range(len(labels))]
        # Only the strata bear on how long a curve is followed.
        strata = [
            tuple((k, v) for k, v in each.items() if k in analysis.follow_up.strata_variables)
            for each in values
        ]
        last_times = {each: self._last_time(dict(each)) for each in set(strata)}
        return Scenarios(labels, values, np.array([last_times[each] for each in strata]))

    def _used(self) -> Iterator[tuple[Rows, Values]]:
        return ((data.rows, data.values) for data in fitted_data(self.result))

    def _last_time(self, scenario: Scenario) -> float:
        follow_up, (rows, values) = self._events.follow_up, next(self._used())
        spells = follow_up.spells(rows, values)
        given = {**values, **{name: np.full(len(spells.stop), value) for name, value in scenario.items()}}
        ends = pd.Series(spells.stop).groupby(spells.stratum).max().reindex(follow_up.stratum(rows, given))
        return float(np.quantile(ends.fillna(-1), _SHARE_ENDED, method="lower"))

    def _table(
        self,
        times: Any,
        scenarios: Scenarios,
        is_survival: bool,
        is_area: bool,
        contrast: Contrast,
        alpha: float,
    ) -> pd.DataFrame:
        times, count = _read_times(times, scenarios), len(scenarios.values)
        if contrast not in (None, "difference", "ratio") or (contrast and count < 2):
            raise ValueError("contrast is 'difference' or 'ratio', and needs two or more curves to compare.")
        if is_survival and self._events.is_subdistribution:
            raise TypeError(
                "A Fine-Gray model describes one cause only, and so has no survival curve. Use "
                "cumulative_incidence or time_lost."
            )
        # Influence functions take memory, and a covariance needs more rows than outputs.
        most = max(min(_CELLS_AT_ONCE // self._events.nobs, _POINTS_AT_ONCE, self._n_fitted - 1), 2)
        first, size, frames = int(bool(contrast)), most - bool(contrast), []
        for curves in np.split(np.arange(first, count), range(size, count - first, size)):
            own, step = scenarios.take(np.r_[[0] * first, curves].astype(int)), most // (len(curves) + first)
            for part in np.split(np.arange(len(times)), range(step, len(times), step)):
                frame = self._frame(
                    CurveRequest(times[part], own.values, is_survival, is_area), own, contrast, alpha
                )
                frames.append(frame.set_axis((curves[:, None] * len(times) + part).ravel()))
        table = pd.concat(frames).sort_index()
        curves, part = np.divmod(table.index.to_numpy(), len(times))
        levels = [pd.Index(scenarios.labels[name].iloc[curves]) for name in scenarios.labels]
        return table.set_index([*levels, pd.Index(times[part], name="horizon" if is_area else "time")])

    @property
    def _n_fitted(self) -> int:
        return self._events.nobs if self.result.method == "mi" else int(self._events.complete.sum())

    def _frame(
        self, request: CurveRequest, scenarios: Scenarios, contrast: Contrast, alpha: float
    ) -> pd.DataFrame:
        found = pooled_over_fits(self.result, lambda fit: type(self)(fit)._estimate(request, scenarios))
        times = np.tile(request.times, len(scenarios.values))
        whole, count = times if request.is_area else np.ones(len(times)), len(request.times)
        lost = np.where(times > scenarios.last_times.repeat(count), np.nan, found.params.clip(0, whole))
        value = whole - lost if request.of_any_cause else lost
        if contrast:
            frame = _compared(found, value, count, contrast, alpha)
        else:
            frame = _bounded(found, value, whole, request.of_any_cause, alpha)
        return frame.where(frame["estimate"].notna())

    def _plot(self, scenarios: Scenarios, is_survival: bool, alpha: float, ax: Any) -> Any:
        from smmissing.plots.survival import plot_curves

        follow_up, count = self._events.follow_up, len(scenarios.values)
        end = min(scenarios.last_times.max(), follow_up.stop.max())
        most = int(
            min(max(_CELLS_IN_PLOT // (self._events.nobs * count), 40), 300, MOST_POINTS // count - count - 2)
        )
        times = np.unique(follow_up.stop[(follow_up.status != 0) & (follow_up.stop <= end)])
        is_step = self._is_step and len(times) <= most
        times = times if is_step else np.linspace(0, end, min(most, 100))
        times = np.unique(np.r_[0, times, np.minimum(scenarios.last_times, end).clip(0)])
        table = self._table(times, scenarios, is_survival, False, None, alpha)
        curves = {
            name: table.iloc[k * len(times) : (k + 1) * len(times)].set_axis(times)
            for k, name in enumerate(scenarios.names)
        }
        label = "Survival" if is_survival else "Cumulative incidence"
        if len(follow_up.causes) > 1:
            label = (
                "Free of any event"
                if is_survival
                else f"{label} of {follow_up.ending.code} = {follow_up.causes[0]}"
            )
        return plot_curves(
            curves, lambda ticks: self._at_risk(ticks, scenarios), (follow_up.times[-1], label), is_step, ax
        )

    def _at_risk(self, times: np.ndarray, scenarios: Scenarios) -> dict[str, np.ndarray]:
        """Count the fitted rows, averaged over imputations; by curve, if the curves divide up the rows."""
        counts, views = [], map(type(self), separate_fits(self.result))
        for analysis, (rows, values) in ((view._events, each) for view in views for each in view._used()):
            spells = analysis.follow_up.spells(rows, values)
            members = np.ones((len(scenarios.values) + 1, len(spells.stop)), dtype=bool)
            for own, scenario in zip(members, scenarios.values, strict=False):
                for name, value in scenario.items():
                    if name == STRATUM:
                        own &= spells.stratum == value
                    elif _is_grouping(analysis, name):
                        own &= (
                            values[name] if name in values else analysis.source.variable(name).values[rows]
                        ) == value
            is_at_risk = spells.stop[:, None] >= times
            if spells.start is not None:
                is_at_risk &= (spells.start[:, None] < times) | (spells.start[:, None] == 0)
            counts.append(members @ (1.0 * is_at_risk))
        *by_curve, everyone = np.mean(counts, axis=0)
        if members[:-1].sum(axis=0).max() > 1 or members[:-1].all():
            return {"all": everyone}
        return dict(zip(scenarios.names, by_curve, strict=True))


def _is_grouping(analysis: TimeToEvent, name: str) -> bool:
    variable = analysis.source.variable(name)
    return variable.levels is not None or len(np.unique(variable.values[~variable.missing])) <= 12


def _read_values(labels: pd.DataFrame, analysis: TimeToEvent) -> dict[str, np.ndarray]:
    """Return the columns of `at` as the analysis codes them."""
    for name in labels:
        if name not in analysis.covariates:
            raise FormulaError(
                f"at names {name!r}, which is not a variable of the formula's right-hand side. Name raw "
                f"columns, from: {', '.join(analysis.covariates)}."
            )
    if not len(labels) or labels.isna().any(axis=None):
        raise DataError("at has no value, or a missing one. Leave a column out to average over it.")
    if labels.empty:
        return {}
    given = Source(labels)
    for expression in analysis.design.expressions.values():
        if not expression.is_rowwise and not set(expression.variables).isdisjoint(labels):
            raise FormulaError(
                f"The term {expression.name!r} depends on which rows are present, so its columns cannot be "
                "set. Use center() or standardize(), or write the constant as a number."
            )
        if set(expression.variables) <= set(labels):
            expression.evaluate_source(given)
    for classes in analysis.follow_up.strata:
        if (
            classes.is_column
            and (name := classes.variables[0]) in labels
            and not labels[name].isin(classes.labels).all()
        ):
            raise DataError(
                f"at gives {name!r} a value that is no stratum. Use one of {classes.labels[:20]}."
            )
    return {name: recoded(given, analysis.source.variable(name)) for name in labels}


def _read_times(times: Any, scenarios: Scenarios) -> np.ndarray:
    times = pd.unique(np.asarray(times, dtype=float).ravel())
    if not len(times) or not (np.isfinite(times) & (times >= 0)).all():
        raise DataError("Give one or more times, which are finite and not negative.")
    if times.max() > scenarios.last_times.max():
        raise DataError(
            f"The time {times.max():g} is past the end of follow-up, {scenarios.last_times.max():g}, so the "
            "data say nothing of it. Use an earlier one, or smm.aft, which extrapolates."
        )
    if (count := len(times) * len(scenarios.values)) > MOST_POINTS:
        raise SizeLimitError(f"That is {count:,} points on the curves; the limit is {MOST_POINTS:,}.")
    return times


def _bounded(
    found: Estimates, value: np.ndarray, whole: np.ndarray, is_survival: bool, alpha: float
) -> pd.DataFrame:
    """Return intervals made on the complementary log-log scale of the share of `whole` that is lost."""
    error = np.sqrt(np.maximum(np.diag(found.cov), 0))
    half = critical_value(alpha, found.df_rule.each(np.eye(len(value)))) * error
    with np.errstate(all="ignore"):
        free = value / whole if is_survival else 1 - value / whole
        power = np.exp(half / whole / (free * -np.log(free)))
        limits = np.where((free > 0) & (free < 1), [free**power, free ** (1 / power)], np.nan_to_num(free))
    low, high = whole * (limits if is_survival else 1 - limits[::-1])
    return pd.DataFrame({"estimate": value, "std_error": error, "conf_low": low, "conf_high": high})


def _compared(
    found: Estimates, value: np.ndarray, n_times: int, contrast: Contrast, alpha: float
) -> pd.DataFrame:
    """Compare later curves with the first. A ratio is tested, and given its interval, on the log scale."""
    contrasts = np.eye(len(value))[n_times:] - np.tile(
        np.eye(n_times, len(value)), (len(value) // n_times - 1, 1)
    )
    with np.errstate(all="ignore"):
        scaled = np.log(value) if contrast == "ratio" else value
        effect = scaled[n_times:] - np.resize(scaled[:n_times], len(value) - n_times)
        if contrast == "ratio":
            effect[~np.isfinite(effect)] = np.nan
            contrasts /= np.where(value > 0, value, np.inf)
        error, df = np.sqrt(found.variances(contrasts)), found.df_rule.each(contrasts)
        half, p_value = critical_value(alpha, df) * error, two_sided_pvalue(ratio(effect, error), df)
        estimate, low, high = (
            np.exp(x) if contrast == "ratio" else x for x in (effect, effect - half, effect + half)
        )
    error = error * estimate if contrast == "ratio" else error
    return pd.DataFrame(
        {"estimate": estimate, "std_error": error, "conf_low": low, "conf_high": high, "p_value": p_value}
    )
