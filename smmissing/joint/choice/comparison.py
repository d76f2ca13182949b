"""The contest between rival laws for one number, which often ends in a near tie."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from smmissing.distributions.base import Law
from smmissing.distributions.catalogue import ObservedVariable, lognormal, tilted
from smmissing.distributions.discrete import Discrete
from smmissing.distributions.location import Location
from smmissing.distributions.mixture import Mixture
from smmissing.distributions.scales import Scale
from smmissing.distributions.ties import is_crowded
from smmissing.joint.choice.enrichment import Chooser, Fitted
from smmissing.joint.choice.flexible import best_scale
from smmissing.joint.sequential import Factor

# A mixture's parts are too loosely known in fewer rows for each column, and its chains mix badly.
_ROWS_PER_COLUMN_FOR_MIXTURE, _ENOUGH_FOR_MIXTURE = 60, 1000
_CLEAR_WIN = 0.005  # in log-likelihood per row
# A count that stops although this many rows should lie beyond it is a score, at the end of its scale.
_TOO_MANY_UNSEEN = 2.5
# Laws differ most in the tails, where a few rows carry large weights. So a lead is less sure than it looks.
_NOISE = 2.0


@dataclass(frozen=True, eq=False)
class Standings:
    """The best fit so far, and each other one with its penalised log-likelihood less the best's."""

    leader: Fitted
    behind: tuple[tuple[Fitted, float], ...] = ()

    def challenged(self, rival: Fitted, margin: float) -> Standings:
        """Enter a fit that is `margin` ahead of the leader."""
        if not margin > 0:
            return Standings(self.leader, (*self.behind, (rival, margin)))
        passed = ((self.leader, 0.0), *self.behind)
        return Standings(rival, tuple((fitted, gap - margin) for fitted, gap in passed))

    def led_by(self, fitted: Fitted) -> Standings:
        """Put `fitted` level with the leader, and first, because other evidence favours it."""
        return Standings(fitted, ((self.leader, 0.0), *self.behind))

    def runners_up(self, chains: int) -> list[Fitted]:
        """Share up to half of `chains` among the other laws, by how near they came to the leader."""
        law = self.leader.factor.law
        # The ends of a score are real, and any other law might impute past them.
        if isinstance(law, Discrete) and law.cells.basis is None:
            return []
        distinct: dict[tuple[str, int], tuple[Fitted, float]] = {}
        for fitted, gap in sorted(((self.leader, 1.0), *self.behind), key=lambda entry: -entry[1]):
            distinct.setdefault((fitted.factor.describe(), len(fitted.params)), (fitted, gap))
        others = list(distinct.values())[1:]
        odds = np.cumsum([0.0, *(np.exp(gap / _NOISE) for _, gap in others)])
        count = min(round(chains * odds[-1] / (1 + odds[-1])), chains // 2)
        return [others[np.searchsorted(odds[1:], odds[-1] * (k + 0.5) / count)][0] for k in range(count)]


def among_smooth(judge: Chooser, factor: Factor, target: ObservedVariable, rivals: list[Law]) -> Standings:
    """Rank every version of `rivals` and, for a continuous variable, of its laws on other scales."""
    if isinstance(factor.law, Location):
        rivals = [*rivals, *_scaled_rivals(judge, factor, target)]
    leader = max((judge.best_with(factor, law) for law in rivals), key=lambda rival: rival.merit)
    top = judge.favour(leader)
    return Standings(leader, tuple((each, min(judge.favour(each) - top, 0.0)) for each in judge.tried))


def _scaled_rivals(judge: Chooser, factor: Factor, target: ObservedVariable) -> list[Law]:
    """Return normal laws on the formula's scale, the variable's own, and the best of the others."""
    assert isinstance(factor.law, Location)
    scales, cases = [factor.law.scale], judge.fit(factor).cases
    if np.ptp(cases.y) > 0:
        scales += [Scale().standardised(target.observed), best_scale(cases, np.unique(target.observed))]
    # Errors that are not normal may still be additive in the logarithm, as in a gamma or power law.
    if target.observed.min() > 0 and np.isfinite(scales[-1].lower):
        scales.append(lognormal(target).scale)
    return [Location(scale) for scale in {(scale.lower, scale.upper): scale for scale in scales}.values()]


def with_mixture(standings: Standings, judge: Chooser, factor: Factor, target: ObservedVariable) -> Standings:
    best = standings.leader
    law, count = best.factor.law, best.cases.weights.sum()
    is_small = count < min(_ROWS_PER_COLUMN_FOR_MIXTURE * factor.width, _ENOUGH_FOR_MIXTURE)
    if type(law) is not Location or law.is_plain or is_small or is_crowded(target.observed):
        return standings
    mixture = Mixture(Scale().standardised(target.observed))
    mixed = judge.best_with(factor, mixture)
    if mixture.has_spike(mixed.cases.y, *mixed.predictors()):
        return standings
    return standings.challenged(mixed, mixed.merit - best.merit - _CLEAR_WIN * max(count, 500))


def with_tilt(standings: Standings, judge: Chooser, factor: Factor, target: ObservedVariable) -> Standings:
    """A tilt reaches little past the observed values, which the likelihood hardly sees. So it pays more."""
    smooth = standings.leader
    law, observed = smooth.factor.law, target.observed
    is_short = not law.is_count and bool(np.abs(observed - observed.mean()).max() < 4 * observed.std())
    if law.heaps and not (is_short or is_crowded(observed[~np.isin(observed, law.heaps)])):
        return standings
    if type(law) is Location and law.has_normal_errors and not is_crowded(observed):
        return standings
    tilt = judge.best_with(factor, tilted(target))
    if law.is_count and _expected_beyond(smooth) > _TOO_MANY_UNSEEN:
        return Standings(tilt)
    # Only with short tails is a cell charged as little as Akaike would.
    rebate = (0.5 if is_short else -0.3) * len(tilt.factor.law.shape_names)
    rebate -= _CLEAR_WIN * smooth.cases.weights.sum() * (is_short or law.is_count)
    return standings.challenged(tilt, tilt.merit_beside(smooth) + rebate - smooth.merit)


def _expected_beyond(counts: Fitted) -> float:
    """Return how many of the rows a law for counts expects to see just above their maximum."""
    y, weights = counts.cases.y, counts.cases.weights
    (eta, shape), law = counts.predictors(), counts.factor.law
    chances = sum(np.exp(law.log_density(np.full(len(y), y.max() + k), eta, shape)) for k in range(1, 9))
    # The largest values' weights tell how much less often than others they are seen.
    return float(chances @ weights / weights[y >= np.sort(y)[-min(10, len(y))]].mean())
