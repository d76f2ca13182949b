"""Data on which a sampler or a choice of models can fool itself."""

import numpy as np
import pandas as pd
import pytest

import smmissing as smm
from smmissing.joint.sampling.missing_values import _pick


def full_fit(formula, full, *family, **options):
    return smm.glm(formula, full, *family, **options).fit("cc").params


def test_person_time_is_part_of_the_outcome():
    rng = np.random.default_rng(1)
    x = rng.normal(size=4000)
    time = rng.exponential(1 / (0.003 * np.exp(x)))
    full = pd.DataFrame({"years": np.minimum(time, 300), "event": (time <= 300) * 1, "x": x})
    model = smm.glm(
        "event ~ x", full.assign(x=full.x.mask(rng.random(4000) < 0.4)), "poisson", exposure="years"
    )
    target = full_fit("event ~ x", full, "poisson", exposure="years")["x"]
    assert model.fit(m=8, rng=0).params["x"] == pytest.approx(target, abs=0.05)


def test_an_outlying_outcome_does_not_drag_its_covariate():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 1000))
    data = pd.DataFrame({"x": np.where(rng.random(1000) < 0.3, np.nan, x), "y": x + noise})
    data.loc[0, ["x", "y"]] = np.nan, 300
    imputations = smm.glm("y ~ x", data).fit(m=12, rng=0).imputations
    assert max(abs(frame.x[0]) for frame in imputations) < 4


def test_a_filter_question_moves_with_its_follow_up():
    rng = np.random.default_rng(0)
    smokes = rng.random(600) < 0.35
    cigs = np.where(smokes, rng.poisson(12, 600) + 1.0, 0)
    data = pd.DataFrame({"y": 3 * smokes + rng.normal(size=600) / 2, "smoker": smokes * 1.0, "cigs": cigs})
    lacking = rng.random(600) < 0.3
    data.loc[lacking, ["smoker", "cigs"]] = np.nan
    data.loc[smokes & (rng.random(600) < 0.15), "cigs"] = np.nan
    for frame in smm.glm("y ~ smoker + cigs", data).fit(m=4, rng=0).imputations:
        assert (frame.smoker == smokes)[lacking].mean() > 0.95
        assert ((frame.cigs > 0) == smokes)[lacking].mean() > 0.9


def test_the_seed_does_not_choose_the_models_and_imputations_stay_near_the_observed_values():
    data = smm.datasets.load("pbc")
    model = smm.glm("np.log(bili) ~ age + chol + copper", data)
    first, second = (model.fit(m=12, rng=seed) for seed in range(2))
    for name in ("chol", "copper"):
        assert (
            first.description.helpers[f"Model for {name}"] == second.description.helpers[f"Model for {name}"]
        )
        assert max(frame[name].max() for frame in first.imputations) < 2 * data[name].max()


def test_a_level_with_no_observed_value_varies_as_the_other_levels_do():
    rng = np.random.default_rng(2)
    site = np.arange(160) % 20
    x = 3 * rng.normal(size=20)[site] + rng.normal(size=160)
    full = pd.DataFrame({"site": site, "is_last": site == 19, "x": x, "y": rng.normal(size=160)})
    data = full.assign(x=full.x.mask(full.is_last | (rng.random(160) < 0.6)))
    result = smm.glm("y ~ x + C(site)", data).fit(m=30, rng=0, models={"x": "C(site)"})
    means = [frame.x[full.is_last].mean() for frame in result.imputations]
    assert np.std(means) == pytest.approx(full.groupby("site").x.mean().std(), rel=0.5)


def test_parts_of_a_known_total_mix_quickly_and_match_the_exact_likelihood():
    rng = np.random.default_rng(0)
    a, c, noise = rng.normal(size=(3, 300))
    data = pd.DataFrame({"y": a + c + 0.02 * noise, "a": a, "c": c})
    data[["a", "c"]] = data[["a", "c"]].mask(rng.random((300, 2)) < 0.3)
    models = {"a": "1", "c": "a"}
    result = smm.ols("y ~ a + c", data).fit(m=60, rng=0, models=models)
    assert result.description.statistics["Sweeps between imputations"] <= 4
    # Where both are missing, their difference is as free as in the population.
    both = data[["a", "c"]].isna().all(axis=1)
    differences = np.array([(frame.a - frame.c)[both] for frame in result.imputations])
    assert differences.std(axis=0, ddof=1).mean() == pytest.approx(np.std(a - c), rel=0.12)
    exact = smm.ols("y ~ a + c", data).fit("ml", models=models)
    assert ((result.params - exact.params).abs() < 0.4 * exact.bse).all()


def test_picking_among_several_tries_leaves_the_target_unchanged():
    rng, target = np.random.default_rng(0), np.array([0.7, 0.25, 0.05, 0.0])
    now, tries = rng.choice(4, 100_000, p=target), rng.integers(4, size=(3, 100_000))
    with np.errstate(divide="ignore"):
        picked, gain = _pick(np.log(target[tries] / target[now]), rng)
    moved = np.where(gain > -rng.standard_exponential(len(now)), tries.take(picked), now)
    np.testing.assert_allclose(np.bincount(moved, minlength=4) / len(now), target, atol=0.005)
    assert (moved != now).mean() > 0.25
