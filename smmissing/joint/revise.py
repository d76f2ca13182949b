"""One round of choosing every factor's terms and law, in a way that is sound under missing at random.

Each factor starts simple, and score tests on completed data decide whether it needs more. A continuous
covariate's completed values are suspect if its law is wrong, so its rival laws compete on the observed rows
instead, weighted to stand for the missing ones. Whatever wins is then estimated inside the chain.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import expit

from smmissing.joint.build import Builder
from smmissing.joint.chain import Chain, Factor
from smmissing.joint.choose import Chooser, Fitted
from smmissing.joint.flexible import best_scale
from smmissing.joint.laws.base import Law
from smmissing.joint.laws.catalogue import Target, lognormal, smooth_rivals, tilted
from smmissing.joint.laws.family import Logistic
from smmissing.joint.laws.location import Location
from smmissing.joint.laws.lumps import is_crowded
from smmissing.joint.laws.mixture import Mixture
from smmissing.joint.laws.scales import Scale
from smmissing.joint.misfit import ENOUGH_FOR_TESTS
from smmissing.joint.regression import Cases, Prior, Regression
from smmissing.joint.sampler import Sampler

_DRAWS_FOR_RATIO = 16
# A mixture's parts are too loosely known in fewer rows for each column, and its chains mix badly.
_ROWS_PER_COLUMN_FOR_MIXTURE, _ENOUGH_FOR_MIXTURE = 60, 1000
_CLEAR_WIN = 0.005  # in log-likelihood per row
# A count that stops although this many rows should lie beyond it is a score, at the end of its scale.
_TOO_MANY_UNSEEN = 2.5
_WILD = 5.0  # in log density, which for a normal error is 3.2 sds


def revise(
    builder: Builder,
    chain: Chain,
    sampler: Sampler,
    rows: np.ndarray,
    contested: set[int],
    rng: np.random.Generator,
) -> dict[int, Fitted]:
    """Return a richer factor for each position at which the data call for one.

    `sampler` runs on the sample `rows` of `chain`. Positions whose laws have competed join `contested`.
    """
    revised: dict[int, Fitted] = {}
    for position, (node, factor) in enumerate(zip(builder.plan.nodes, chain.factors, strict=True)):
        block = sampler.blocks[position]
        if not (node.may_add_terms or node.may_change_law) or not block.cases.weights.any():
            continue
        # Covariates imputed from a wrong law make a right outcome model look wrong, so it waits for them.
        if factor.family is not None and contested.intersection(revised):
            continue
        intercepts = sampler.intercepts.get(position)
        effects = None if intercepts is None else intercepts.effects.values[:, sampler.chain.groups]
        chooser = Chooser(
            builder, node, rows, sampler.values, _without_stragglers(sampler, position), effects
        )
        current = chooser.fit(factor, block.params)
        fitted = chooser.with_terms(current)
        seen = np.count_nonzero(block.cases.weights[~np.isnan(block.factor.observed)])
        is_open = bool(factor.family is None and node.may_change_law and position not in contested and seen)
        is_continuous, target = isinstance(factor.law, Location), builder.targets[node.name]
        # Random intercepts do not carry over from one kind of law to another.
        may_change_kind = is_open and node.law == "auto" and effects is None
        if is_open and (is_continuous or (may_change_kind and smooth_rivals(target))):
            is_doubted = not is_continuous or fitted is not current or node.law == "flexible"
            is_rejected = is_doubted or chooser.misfits(current)
            if is_rejected or seen < ENOUGH_FOR_TESTS:
                judge = Chooser(builder, node, rows, sampler.values, _standing_in(sampler, position), effects)
                winner = _contest(judge, factor, target, may_change_kind and is_rejected)
                if is_rejected or _is_likelier(winner, current, sampler, position, rows, rng):
                    contested.add(position)
                    fitted = winner
                    if may_change_kind:
                        fitted = _or_tilt(_or_mixture(winner, judge, factor, target), judge, factor, target)
        else:
            fitted = chooser.enriched(fitted)
        if fitted is not current:
            revised[position] = fitted
    return revised


def _without_stragglers(sampler: Sampler, position: int) -> np.ndarray:
    """Return a factor's weights, less the wild rows whose imputed predictors may still be on their way.

    A richer law would take in such a row, and the predictor would never reach its far tail.
    """
    block = sampler.blocks[position]
    is_imputed = np.zeros(len(block.log_density), dtype=bool)
    for factor in sampler.chain.factors:
        is_imputed[factor.missing_rows] |= factor.target in block.factor.parents
    typical = np.median(block.log_density[block.cases.weights > 0])
    return block.cases.weights * ~(is_imputed & (block.log_density < typical - _WILD))


def _scaled_rivals(judge: Chooser, factor: Factor, target: Target) -> list[Law]:
    """Return normal laws on the formula's scale, the variable's own, and the best of the others."""
    assert isinstance(factor.law, Location)
    scales, cases = [factor.law.scale], judge.fit(factor).cases
    if np.ptp(cases.y) > 0:
        scales += [Scale().standardised(target.observed), best_scale(cases, np.unique(target.observed))]
    # Errors that are not normal may still be additive in the logarithm, as in a gamma or power law.
    if target.observed.min() > 0 and np.isfinite(scales[-1].lower):
        scales.append(lognormal(target).scale)
    return [Location(scale) for scale in {(scale.lower, scale.upper): scale for scale in scales}.values()]


def _contest(judge: Chooser, factor: Factor, target: Target, may_change_kind: bool) -> Fitted:
    """Return the best smooth law for a number, of its present kind or, if allowed, of any."""
    rivals = smooth_rivals(target) if may_change_kind else []
    if isinstance(factor.law, Location):
        rivals += _scaled_rivals(judge, factor, target)
    return max((judge.best_with(factor, law) for law in rivals), key=lambda rival: rival.merit)


def _or_mixture(best: Fitted, judge: Chooser, factor: Factor, target: Target) -> Fitted:
    law, count = best.factor.law, best.cases.weights.sum()
    is_small = count < min(_ROWS_PER_COLUMN_FOR_MIXTURE * factor.width, _ENOUGH_FOR_MIXTURE)
    if type(law) is not Location or law.is_plain or is_small or is_crowded(target.observed):
        return best
    mixture = Mixture(Scale().standardised(target.observed))
    mixed = judge.best_with(factor, mixture)
    is_better = mixed.merit > best.merit + _CLEAR_WIN * max(count, 500)
    return mixed if is_better and not mixture.has_spike(mixed.cases.y, *mixed.predictors()) else best


def _or_tilt(smooth: Fitted, judge: Chooser, factor: Factor, target: Target) -> Fitted:
    """A tilt reaches little past the observed values, which the likelihood hardly sees. So it pays more."""
    law, observed = smooth.factor.law, target.observed
    is_short = not law.is_count and bool(np.abs(observed - observed.mean()).max() < 4 * observed.std())
    if law.heaps and not (is_short or is_crowded(observed[~np.isin(observed, law.heaps)])):
        return smooth
    if type(law) is Location and law.has_normal_errors and not is_crowded(observed):
        return smooth
    tilt = judge.best_with(factor, tilted(target))
    if law.is_count and _expected_beyond(smooth) > _TOO_MANY_UNSEEN:
        return tilt
    # Only with short tails is a cell charged as little as Akaike would.
    rebate = (0.5 if is_short else -0.3) * len(tilt.factor.law.shape_names)
    rebate -= _CLEAR_WIN * smooth.cases.weights.sum() * (is_short or law.is_count)
    return tilt if tilt.merit_beside(smooth) + rebate > smooth.merit else smooth


def _expected_beyond(counts: Fitted) -> float:
    """Return how many of the rows a law for counts expects to see just above their maximum."""
    y, weights = counts.cases.y, counts.cases.weights
    (eta, shape), law = counts.predictors(), counts.factor.law
    chances = sum(np.exp(law.log_density(np.full(len(y), y.max() + k), eta, shape)) for k in range(1, 9))
    # The largest values' weights tell how much less often than others they are seen.
    return float(chances @ weights / weights[y >= np.sort(y)[-min(10, len(y))]].mean())


def _is_likelier(
    rival: Fitted,
    current: Fitted,
    sampler: Sampler,
    position: int,
    rows: np.ndarray,
    rng: np.random.Generator,
) -> bool:
    """Whether `rival` has the higher observed-data likelihood, which no weighting can mislead.

    A missing row's likelihood ratio is the mean ratio of the two densities over its current imputations.
    """
    if rival.factor.describe() == current.factor.describe():
        return False
    block, updater = sampler.blocks[position], sampler.updaters.get(position)
    intercepts, weights = sampler.intercepts.get(position), block.cases.weights

    def predictors(factor: Factor, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        eta, shape = factor.regression.predictors(params, factor.cases(rows, sampler.values, weights))
        if intercepts is not None:
            eta[0] += intercepts.effects.values[0, sampler.chain.groups]
        return eta, shape

    new, old = predictors(rival.factor, rival.params), predictors(current.factor, current.params)
    ratios = []
    for _ in range(_DRAWS_FOR_RATIO if updater else 1):
        y = block.cases.y
        ratios.append(np.exp(rival.factor.law.log_density(y, *new) - current.factor.law.log_density(y, *old)))
        if updater:
            updater.update(rng, adapt=False)
    # A row whose few imputations all fall outside the rival's range is unlikely under it, not impossible.
    gain = np.log(np.maximum(np.nan_to_num(ratios, posinf=1e30).mean(axis=0), 0.1)) @ weights
    return bool(gain > 1.0)


def _standing_in(sampler: Sampler, position: int) -> np.ndarray:
    """Return weights under which a variable's observed rows stand for all of its rows."""
    block = sampler.blocks[position]
    is_observed, weights = ~np.isnan(block.factor.observed), block.cases.weights
    if is_observed[weights > 0].all():
        return weights
    parts = [np.ones((1, len(weights))), block.cases.columns[block.factor.columns.has_intercept :]]
    for k in sampler.chain.children[position]:
        y, counted = sampler.blocks[k].cases.y, sampler.chain.counted(k)
        z = np.clip((y - y[counted].mean()) / (y[counted].std() or 1), -3, 3) * counted
        is_outcome = sampler.blocks[k].factor.family is not None
        parts.append(np.vstack([z, z * z / 2, z * z * z / 6, ~counted]) if is_outcome else z[None])
    cases = Cases(is_observed * 1.0, np.vstack(parts), weights)
    regression = Regression.start(Logistic(np.array([0.0, 1.0])), cases, has_intercept=True)
    regression = replace(regression, prior=Prior(regression.initial, np.eye(regression.width)))
    probability = expit(regression.predictors(regression.fit(cases), cases)[0][0])
    # A few huge weights would let a few rows choose the model.
    return weights * is_observed / np.maximum(probability, is_observed.mean() / 6)
