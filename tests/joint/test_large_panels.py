"""Random effects in data so large that a poor start is many posterior sds away."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import smmissing as smm
from smmissing.imputation.setup import set_up
from smmissing.joint.choice.warmup import burned_in, warm_up
from smmissing.joint.sampling.sampler import Sampler
from tests.benchmarks.inputs import panel, trial
from tests.models.test_absorbed import blank, firms

WITHIN = "y ~ x + w + z | unit + period"


def test_a_large_panel_mixes_at_once_and_keeps_the_within_slopes():
    result = smm.ols(WITHIN, panel(6000), groups="unit").fit(m=12, rng=0)
    assert result.description.statistics["Sweeps between imputations"] == 2
    assert ((result.params - [1, 0.5, 0.3]).abs() < 3 * result.bse).all()


def test_a_block_far_from_its_mode_is_brought_back():
    rng, plan = np.random.default_rng(0), set_up(smm.ols("y ~ x + w + z", panel(2000)).analysis(), None).plan
    with np.errstate(all="ignore"):
        choice = warm_up(plan, rng)
        sampler = burned_in(Sampler(choice.model, choice.state), rng)
        block = sampler.blocks[choice.model.position("w")]
        before = block.params
        block.set(before + 3)
        for _ in range(4):
            sampler.sweep(rng, adapt=True)
    assert block.params == pytest.approx(before, abs=0.15)


def test_the_first_imputations_owe_nothing_to_the_start():
    model = smm.ols("y ~ x + z | firm + year", blank(firms(2000, seed=4), "x"), groups="firm")
    few, many = (model.fit(m=m, rng=m) for m in (12, 80))
    assert few.params["x"] == pytest.approx(many.params["x"], abs=0.5 * many.bse["x"])


def test_a_lag_and_small_unit_effects_mix_together():
    result = smm.ols("y ~ lag(y) + arm", trial(1500), panel=("id", "visit")).fit(m=20, rng=0)
    assert result.description.statistics["Sweeps between imputations"] <= 15


@pytest.mark.parametrize("formula", ["x ~ lag(x)", "y ~ x + lag(x) | unit"])
def test_a_units_effects_inform_the_missing_start_of_its_series(formula):
    """Ignoring them took 3 to 4% off these slopes."""
    rng, units = np.random.default_rng(0), 12_000
    effect, x = rng.normal(size=(units, 1)), np.zeros((units, 13))
    for time in range(1, 13):
        x[:, time] = 0.5 * x[:, time - 1] + 0.5 * effect[:, 0] + rng.normal(size=units)
    y = x[:, -3:] + 0.7 * x[:, -4:-1] + effect + rng.normal(size=(units, 1)) + rng.normal(size=(units, 3))
    unit, time = np.divmod(np.arange(3 * units), 3)
    full = pd.DataFrame({"unit": unit, "time": time, "x": x[:, -3:].ravel(), "y": y.ravel()})
    model = partial(smm.ols, formula, panel=("unit", "time"), groups="unit")
    result = model(data=blank(full, "x")).fit(m=12, rng=0)
    assert ((result.params - model(data=full).fit("cc").params).abs() < 1.5 * result.bse).all()


@pytest.mark.parametrize(
    ("formula", "persistence", "units"),
    [("y ~ lag(y) + x + lag(x)", 0.5, 1000), ("diff(y) ~ diff(x)", 0, 6000)],
)
def test_a_complete_outcomes_lag_is_no_ordinary_covariate(formula, persistence, units):
    """Its unit mean holds later outcomes, and a difference is serially correlated without it."""
    full = firms(units, 4)
    y = full.y.to_numpy().reshape(-1, 4) @ np.triu(persistence ** np.abs(np.arange(4) - np.c_[:4]))
    model, full = partial(smm.ols, formula, panel=("firm", "year"), groups="firm"), full.assign(y=y.ravel())
    result = model(data=blank(full, "x"), auxiliary=["z", "year"]).fit(m=12, rng=0)
    assert ((result.params - model(data=full).fit("cc").params).abs() < 1.3 * result.bse).all()
