"""Kaplan-Meier curves and restricted means, for groups that may be missing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from smmissing.analysis.linearised import Linearisation, LinearisedFit
from smmissing.analysis.survival import TimeToEvent
from smmissing.analysis.survival_curves import CurveRequest
from smmissing.data.design import ALL_ROWS, Rows
from smmissing.data.expression import Values
from smmissing.data.follow_up import STRATUM, read_follow_up, split_formula
from smmissing.data.intake import DataOptions
from smmissing.data.sampling import Sampling
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.models.base import SCORE_METHODS, StandardModel, constructor
from smmissing.models.details.survival import GroupCurves
from smmissing.models.survival import take_in
from smmissing.numerics.survival.exposure import crude_hazard
from smmissing.numerics.survival.risk_sets import CENSORED
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

MOST_GROUPS = 50
METHODS = {name: SCORE_METHODS[name] for name in ("mi", "cc", "ipw")}


@dataclass(frozen=True, eq=False, kw_only=True)
class KaplanMeier(TimeToEvent):
    """Each group is a stratum, and its parameter is the area of its curve up to the `horizon`.

    Attributes
    ----------
    groups : ndarray
        The strata that were observed.
    """

    title = "Kaplan-Meier"
    details = (GroupCurves,)

    groups: np.ndarray
    horizon: float | None

    @property
    def labels(self) -> list[tuple[Hashable, ...]]:
        """Each group's value of each grouping factor."""
        strata = self.follow_up.strata
        if not strata:
            return [()]
        codes = np.transpose(np.unravel_index(self.groups, [len(each.labels) for each in strata]))
        return [tuple(each.labels[k] for each, k in zip(strata, own, strict=True)) for own in codes]

    @property
    def names(self) -> Sequence[str]:
        factors = [each.code for each in self.follow_up.strata]
        return [":".join(map("{}[{}]".format, factors, labels)) or "all" for labels in self.labels]

    @property
    def last_times(self) -> np.ndarray:
        """The time up to which each group's curve is known: for ever, if its last rows all have events."""
        spells = self.follow_up.spells(self.complete_rows)
        ends = np.zeros(len(self.groups))
        for k, group in enumerate(self.groups):
            own = spells.take(np.flatnonzero(spells.stratum == group))
            if not len(own.stop):
                raise IdentificationError(
                    f"The group {self.names[k]} has no complete row. Merge it with another."
                )
            ends[k] = own.stop.max() if (own.status[own.stop == own.stop.max()] == CENSORED).any() else np.inf
        return ends

    def on_rows(self, used: np.ndarray, sampling: Sampling) -> Self:
        analysis = super().on_rows(used, sampling)
        ends, horizon = analysis.last_times, self.horizon
        if horizon is None:
            return replace(analysis, horizon=float(min(ends.min(), analysis.follow_up.stop.max())))
        if not 0 < horizon <= ends.min() or np.isinf(horizon):
            raise DataError(
                f"horizon must be positive and within every group's follow-up, not {horizon:g}. That of "
                f"{self.names[int(ends.argmin())]} ends at {ends.min():g}."
            )
        return analysis

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> LinearisedFit:
        weights = self.sampling.take(rows).row_weights if weights is None else weights
        if len(absent := np.setdiff1d(self.groups, self.follow_up.stratum(rows, values))):
            raise IdentificationError(
                f"The group {self.names[list(self.groups).index(absent[0])]} has no row."
            )
        if self.follow_up.start is not None:
            self._require_survivors(rows, values, weights)
        request = CurveRequest(
            np.array([self.horizon]), [{STRATUM: group} for group in self.groups], False, True
        )
        lost = request(self, rows, values, weights, None)
        if len(self.follow_up.causes) > 1:
            return LinearisedFit(lost, rows, values, weights)
        lived = Linearisation(request.times - lost.value, lambda *at: -lost.influence(*at))
        return LinearisedFit(lived, rows, values, weights)

    def _require_survivors(self, rows: Rows, values: Values, weights: np.ndarray) -> None:
        """With late entry, a curve can fall to zero for good while most subjects have yet to enter."""
        spells = self.follow_up.spells(rows, values)
        crude = crude_hazard(spells._replace(status=np.sign(spells.status)), weights, False)
        times, strata = crude.timeline.times, crude.timeline.strata
        is_emptied = (crude.by_slot(crude.jumps[None])[0, :-1] > 1 - 1e-9) & (strata[:-1] == strata[1:])
        if is_emptied.any():
            time = times[:-1][is_emptied].min()
            start, stop = self.follow_up.times
            raise IdentificationError(
                f"Everyone at risk in a group has an event at time {time:g}, before others enter, so its "
                "curve would be zero from then on. Start from a later time t: write "
                f"np.maximum({start}, t) for the start, and keep the rows with {stop} > t."
            )

    @property
    def cov_types(self) -> tuple[str, ...]:
        return "HC0", "nonrobust"

    @property
    def terms(self) -> None:
        return None

    @property
    def predictor(self) -> None:
        return None

    @property
    def means(self) -> NoReturn:
        raise TypeError("Kaplan-Meier curves have no margins. Compare groups by rmst(contrast='difference').")

    @property
    def complete_case_assumption(self) -> str:
        return "Within a group, whether a row is complete does not depend on its time or event."

    def describe(self, method: str) -> Description:
        description = super().describe(method).adding(statistics={"Horizon": f"{self.horizon:g}"})
        if len(self.follow_up.causes) > 1:
            return replace(description, title="Aalen-Johansen", heading="restricted mean time lost")
        return replace(description, heading="restricted mean")


@constructor
def kaplan_meier(
    formula: str,
    data: Any,
    *,
    horizon: float | None = None,
    cause: Hashable | None = None,
    censored: Hashable | None = None,
    subject: Any = None,
    **arguments: Unpack[DataOptions],
) -> StandardModel[KaplanMeier]:
    """Set up survival curves for groups that may be missing in some rows.

    Parameters
    ----------
    formula : str
        ``Surv(time, event) ~ group``, with the outcome as for `smmissing.cox`. Several factors give a curve
        for each combination, and ``~ 1`` gives one curve.
    data : DataFrame
    horizon : float, optional
        The end of the restricted means. By default, the last time at which every group's curve is known.
    cause, censored, subject
        As for `smmissing.cox`. With competing events the curves are Aalen and Johansen's.
    **arguments
        ``auxiliary``, ``weights``, ``groups`` and the like, as for `smmissing.glm`.

    Returns
    -------
    Model
        Its methods are mi, cc and ipw. The parameters are the groups' restricted mean survival times, or with
        competing events the mean times lost to `cause`. Results also have ``survival``,
        ``cumulative_incidence``, ``rmst`` and their plots.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.kaplan_meier("Surv(time, status == 2) ~ hepato", smm.datasets.load("pbc"), horizon=3650)
    >>> model.fit("cc").params.round().to_dict()
    {'hepato[0]': 3087.0, 'hepato[1]': 2189.0}
    """
    outcome, strata, terms = split_formula(formula)
    intake, subjects = take_in(data, subject, arguments)
    factors = [*strata, *(code for term in terms for code in term)]
    follow_up = read_follow_up(outcome, factors, intake.source, cause, censored)
    groups = np.setdiff1d(follow_up.stratum(ALL_ROWS, {}), [-1])
    if len(groups) > MOST_GROUPS:
        raise SizeLimitError(
            f"{' and '.join(factors)} would give {len(groups):,} curves; the limit is {MOST_GROUPS}. Cut a "
            "number into groups, as in I(age > 60), or use smm.cox."
        )
    analysis = KaplanMeier.of(
        formula, intake.source, follow_up, [], subjects=subjects, groups=groups, horizon=horizon
    )
    return StandardModel(analysis, intake, METHODS)
