"""The default response and working models of ipw and dr, where no simple model is true."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, ndtri
from scipy.stats import rankdata

import smmissing as smm
from smmissing.weighting.flexible import FlexibleDesign
from smmissing.weighting.stages import Study
from smmissing.weighting.working_models import Inputs

BOTH = pytest.mark.parametrize("method", ["ipw", "dr"])


def linear(n, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + 0.87 * rng.normal(size=n)
    return pd.DataFrame({"y": 1 + x + 0.5 * z + rng.normal(size=n), "x": x, "z": z}), rng


def distance(result, full):
    """The worst coefficient's distance from the full-data fit, in that fit's standard errors."""
    return ((result.params - full.params) / full.bse).abs().max()


@BOTH
@pytest.mark.parametrize("mechanism", ["ranks of a heavy tail", "two thresholds", "a product"])
def test_the_default_follows_what_a_linear_model_misses(method, mechanism):
    data, rng = linear(6000)
    if mechanism == "ranks of a heavy tail":
        data["y"] = np.sinh(0.8 * data.y)
    chance = {
        "ranks of a heavy tail": expit(-0.7 + ndtri(rankdata(data.y) / 6001)),
        "two thresholds": np.where((data.y - 1).abs() > 1.7, 0.65, 0.1),
        "a product": expit(-1 + 0.7 * np.tanh(data.y - 1) * data.z * 2),
    }[mechanism]
    full = smm.glm("y ~ x + z", data).fit("cc")
    model = smm.glm("y ~ x + z", data.assign(x=data.x.mask(rng.random(6000) < chance)))
    result = model.fit(method)
    assert ((result.params - full.params) / result.bse).abs().max() < 2.5
    assert distance(model.fit("ipw", response="y + z", truncate=1000), full) > 2 * distance(result, full)


@BOTH
def test_missingness_that_depends_on_another_incomplete_variable(method):
    data, rng = linear(6000)
    no_y = rng.random(6000) < expit(-1.2 + 0.5 * data.x)
    no_z = rng.random(6000) < expit(-1.2 + np.where(no_y, 0, data.y - 1))
    model = smm.glm("y ~ x + z", data.assign(y=data.y.mask(no_y), z=data.z.mask(no_z)))
    full, result = smm.glm("y ~ x + z", data).fit("cc"), model.fit(method)
    assert list(result.response_results) == ["y", "z"] and "partly observed y" in result.description.notes[0]
    assert distance(result, full) < 3 and distance(model.fit(method, by_pattern=False), full) > 6


def test_default_weights_balance_what_drives_missingness():
    data, rng = linear(2000)
    result = smm.glm("y ~ x + z", data.assign(x=data.x.mask(rng.random(2000) < expit(data.y - 2)))).fit("ipw")
    assert result.weights.sum() == pytest.approx(2000)
    assert abs(result.balance().smd_after["y"]) < 0.005 < 0.2 < abs(result.balance().smd_before["y"])


@BOTH
def test_intervals_cover_with_nearly_as_many_auxiliaries_as_rows(method):
    covered = 0
    for seed in range(25):
        data, rng = linear(30, seed)
        noise = pd.DataFrame(rng.normal(size=(30, 24))).add_prefix("a")
        data = data.assign(x=data.x.mask(rng.random(30) < 0.3)).join(noise)
        low, high = smm.glm("y ~ x + z", data, auxiliary=list(noise)).fit(method).conf_int().loc["x"]
        covered += low < 1 < high
        assert high - low < 6
    assert covered >= 21


def test_dr_converges_on_skewed_counts():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=300)
        x = rng.negative_binomial(0.5, 0.3, 300)
        data = pd.DataFrame(
            {"y": rng.negative_binomial(1, 1 / (1 + np.exp(1 + 0.2 * x + 0.3 * z))), "x": x, "z": z}
        )
        data["x"] = data.x.mask(rng.random(300) < expit(-1.5 + 0.6 * np.log1p(data.y)))
        result = smm.glm("y ~ x + z", data, "poisson").fit("dr")
        assert abs(result.params.x - 0.2) < 0.25


@BOTH
def test_follow_up_time_enters_the_default_models(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    time = rng.exponential(np.exp(-x))
    data = pd.DataFrame({"x": x, "years": time.clip(max=1), "event": 1 * (time < 1)})
    full = smm.glm("event ~ x", data, "poisson", exposure="years").fit("cc")
    data["x"] = data.x.mask(rng.random(6000) < np.where(data.years < 0.3, 0.7, 0.1))
    model = smm.glm("event ~ x", data, "poisson", exposure="years")
    assert distance(model.fit(method), full) < 2.5 < distance(model.fit("ipw", response="event"), full)


@BOTH
def test_the_order_of_levels_and_of_terms_does_not_matter(method):
    data, rng = linear(500)
    data["g"] = pd.Categorical(rng.choice(list("abc"), 500))
    data["x"] = data.x.mask(rng.random(500) < expit(-1 + (data.y - 1) * (data.g == "a")))
    first = smm.glm("y ~ x + z + g", data).fit(method)
    second = smm.glm("y ~ g + z + x", data.assign(g=data.g.cat.reorder_categories(list("cab")))).fit(method)
    assert_allclose(second.weights, first.weights, 1e-6)
    assert_allclose(second.params[["x", "z"]], first.params[["x", "z"]], 1e-6)


def test_flexible_columns_are_whitened_and_bounded():
    data, _ = linear(400)
    data.loc[0, "z"] = 1e9
    study, rows = Study.of(smm.glm("y ~ x + z", data).analysis()), np.arange(400)
    Z = FlexibleDesign.learn(study, ["x", "z"], rows, data.y.to_numpy()[None]).matrix()
    assert_allclose(Z.T @ Z / 400, np.eye(Z.shape[1]), atol=1e-6)
    slopes = np.linalg.lstsq(Z, data.y, rcond=None)[0]
    assert np.std(data.y - Z @ slopes) < 1.05


def test_a_node_at_which_a_working_term_is_undefined_gets_no_weight():
    data = pd.DataFrame({"y": [1.0, 2, 3], "x": [1.0, 2, 4], "z": [0.0, 1, 1]})
    design = Study.of(smm.glm("y ~ x + z", data).analysis()).design("np.log(x - z)")
    columns, is_defined = Inputs(design, np.arange(3)).at_nodes(
        np.arange(3), 1, {"x": np.array([1.0, 0.5, 2])}
    )
    assert is_defined.tolist() == [True, False, True] and np.isfinite(columns.predict(np.ones((1, 2)))).all()


def test_a_poor_default_working_model_cannot_cost_much_precision():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 8000))
    y = x + 0.5 * x * z + rng.normal(size=8000)
    model = smm.ols(
        "y ~ x * z", {"y": y, "z": z, "x": np.where(rng.random(8000) < expit(y - 0.5), np.nan, x)}
    )
    result = model.fit("dr")
    assert (result.bse < 1.42 * model.fit("ipw").bse).all() and "unstable" in result.description.notes[-1]
    assert result.description.assumption.endswith("the response model is right.")
