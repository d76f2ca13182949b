"""The joint move of far-out imputed values and the slopes that they rule."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import smmissing as smm
from smmissing.joint.choice.warmup import warm_up
from smmissing.joint.formula_plan import plan_imputation
from smmissing.joint.sampling.sampler import Sampler
from smmissing.joint.sampling.stretch import Stretch, stretches
from tests.validation.shapes import SHAPES


def sampler_for(formula, data, models=None):
    plan = plan_imputation(smm.glm(formula, data).analysis(), models).plan
    choice = warm_up(plan, np.random.default_rng(0))
    return Sampler(choice.model, choice.state)


def predictive(design, y, rows):
    """The flat-prior predictive law of a linear regression at new `rows`."""
    beta, (squares,), *_ = np.linalg.lstsq(design, y, rcond=None)
    df, leverage = len(y) - len(beta), (rows @ np.linalg.inv(design.T @ design) * rows).sum(axis=1)
    return stats.t(df, rows @ beta, np.sqrt(squares / df * (1 + leverage)))


@pytest.mark.parametrize("decimals", [0, 12])
def test_stretching_alone_finds_the_exact_posterior_of_one_value(decimals):
    rng = np.random.default_rng(1)
    x = np.round(1 + np.exp(2 + 0.7 * rng.normal(size=40)), decimals)
    y = 0.15 * x + rng.normal(size=40)
    data = pd.DataFrame({"x": [np.nan, *x], "y": [9.0, *y]})
    sampler = sampler_for("y ~ x", data, {"x": smm.covariate("1", law="lognormal")})
    move, logs = Stretch(sampler, 0, np.array([0]), x.mean()), []
    with np.errstate(all="ignore"):
        for _ in range(5000):
            for block in sampler.blocks:
                block.draw(rng, adapt=False)
            move(rng)
            logs.append(np.log(sampler.values["x"][0]))
    grid = np.linspace(np.log(x.mean()), np.log(sampler.model.factors[0].possible.upper), 2000)
    density = predictive(np.ones((40, 1)), np.log(x), np.ones((1, 1))).pdf(grid)
    density *= predictive(np.c_[np.ones(40), x], y, np.c_[np.ones(2000), np.exp(grid)]).pdf(9.0)
    mean = np.average(grid, weights=density)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=density))
    assert np.mean(logs) == pytest.approx(mean, abs=0.1 * sd)
    assert np.std(logs) == pytest.approx(sd, rel=0.1)


def test_a_tail_that_rules_the_slope_mixes_quickly():
    shape = SHAPES["very skewed, linear"]
    model = smm.glm(shape.formula, shape.sample(500, 40007)[1])
    assert model.fit(rng=0, m=20).description.statistics["Sweeps between imputations"] <= 20
    assert model.fit(method="bayes", rng=0).mixed


def test_short_tails_need_no_stretch():
    shape = SHAPES["bounded, square"]
    assert not stretches(sampler_for(shape.formula, shape.sample(500, 0)[1]))
