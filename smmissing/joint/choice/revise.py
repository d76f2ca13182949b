"""One round of choosing every factor's terms and law, in a way that is sound under missing at random.

Each factor starts simple, and score tests on completed data decide whether it needs more. A continuous
covariate's completed values are suspect if its law is wrong, so its rival laws compete on the observed rows
instead, weighted to stand for the missing ones. Whatever wins is then estimated inside the chain.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import expit

from smmissing.distributions.catalogue import smooth_rivals
from smmissing.distributions.family import Logistic
from smmissing.distributions.location import Location
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.joint.build import Builder
from smmissing.joint.choice.comparison import Standings, among_smooth, with_mixture, with_tilt
from smmissing.joint.choice.enrichment import Chooser, Fitted
from smmissing.joint.choice.score_tests import ENOUGH_FOR_TESTS
from smmissing.joint.sampling.sampler import Sampler
from smmissing.joint.sequential import Factor, SequentialModel

_DRAWS_FOR_RATIO = 16
_WILD = 5.0  # in log density, which for a normal error is 3.2 sds


def revise(
    builder: Builder,
    chain: SequentialModel,
    sampler: Sampler,
    rows: np.ndarray,
    contested: set[int],
    ties: dict[int, Standings],
    rng: np.random.Generator,
) -> dict[int, Fitted]:
    """Return a richer factor for each position at which the data call for one.

    `sampler` runs on the sample `rows` of `chain`. Positions whose laws have competed join `contested`.
    `ties` keeps the standings of each variable with too few observed values for a contest to settle its law.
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
        effects = None if intercepts is None else intercepts.on_rows()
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
        kinds = smooth_rivals(target) if may_change_kind else []
        if is_open and (is_continuous or kinds):
            is_doubted = not is_continuous or fitted is not current or node.law == "flexible"
            is_rejected = is_doubted or chooser.misfits(current)
            if is_rejected or seen < ENOUGH_FOR_TESTS:
                judge = Chooser(builder, node, rows, sampler.values, _standing_in(sampler, position), effects)
                standings = among_smooth(judge, factor, target, kinds if is_rejected else [])
                if is_rejected or _is_likelier(standings.leader, current, sampler, position, rows, rng):
                    contested.add(position)
                    for enter in (with_mixture, with_tilt) if may_change_kind else ():
                        standings = enter(standings, judge, factor, target)
                    fitted = standings.leader
                else:
                    standings = standings.led_by(current) if chooser.is_lenient else Standings(current)
                if seen < ENOUGH_FOR_TESTS and may_change_kind:
                    ties[position] = standings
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
            eta[0] += intercepts.on_rows()[0]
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
    cases = Observations(is_observed * 1.0, np.vstack(parts), weights)
    regression = ConditionalModel.start(Logistic(np.array([0.0, 1.0])), cases, has_intercept=True)
    regression = replace(regression, prior=Prior(regression.initial, np.eye(regression.width)))
    probability = expit(regression.predictors(regression.fit(cases), cases)[0][0])
    # A few huge weights would let a few rows choose the model.
    return weights * is_observed / np.maximum(probability, is_observed.mean() / 6)
