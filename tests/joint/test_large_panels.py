"""Random effects in data so large that a poor start is many posterior sds away."""

import numpy as np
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
    assert result.description.statistics["Sweeps between imputations"] == 3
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
