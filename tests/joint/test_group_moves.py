"""Joint moves of imputed values and the coefficients that they rule."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import smmissing as smm
from smmissing.joint.choice.warmup import warm_up
from smmissing.joint.formula_plan import plan_imputation
from smmissing.joint.sampling.group_moves import MeanShift, Stretch, _slow_directions, group_moves
from smmissing.joint.sampling.sampler import Sampler
from tests.validation.shapes import SHAPES


def sampler_for(formula, data, models=None, **options):
    plan = plan_imputation(smm.glm(formula, data, **options).analysis(), models).plan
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
    assert not group_moves(sampler_for(shape.formula, shape.sample(500, 0)[1]))


@pytest.mark.parametrize("law", ["normal", "lognormal"])
def test_a_level_seen_once_finds_its_exact_posterior_in_few_sweeps(law):
    rng = np.random.default_rng(3)
    level, scaled = np.repeat([0, 1], 30), 1 + 0.3 * rng.normal(size=60)
    x = np.exp(scaled) if law == "lognormal" else scaled
    data = pd.DataFrame({"g": level, "x": np.where(np.arange(60) > 30, np.nan, x), "y": rng.normal(size=60)})
    # An outcome that is missing with x says nothing of it.
    data["y"] = data.y.where(data.x.notna())
    sampler = sampler_for(
        "y ~ x + g",
        data,
        {"x": smm.covariate("g", law=law, bounds=(0, 1e3) if law == "lognormal" else (-99, 99))},
    )
    means = []
    with np.errstate(all="ignore"):
        moves = [MeanShift(sampler, 0, _slow_directions(sampler.blocks[0]))]
        for _ in range(1500):
            sampler.sweep(rng, also=moves)
            means.append((np.log if law == "lognormal" else np.array)(sampler.values["x"][31:]).mean())
    sd = scaled[:30].std(ddof=1) * np.sqrt(29 / 27 * (1 + 1 / 29))
    assert np.mean(means) == pytest.approx(scaled[30], abs=0.2 * sd)
    assert np.std(means) == pytest.approx(sd, rel=0.12)
    assert np.corrcoef(means[3:], means[:-3])[0, 1] < 0.5
