import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm
from smmissing.data.sampling import Sampling
from smmissing.errors import IdentificationError


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 600
    cluster = rng.integers(60, size=n)
    z = rng.normal(size=n)
    x = 0.5 * z + rng.normal(size=n)
    y = 1 + x + rng.normal(size=n) + rng.normal(size=60)[cluster]
    x = np.where(rng.random(n) < expit(-1.2 + 0.3 * y), np.nan, x)
    return pd.DataFrame({"y": y, "x": x, "z": z, "cluster": cluster})


@pytest.mark.parametrize(
    ("method", "groups"), [("cc", None), ("cc", "cluster"), ("ipw", None), ("dr", None), ("ml", None)]
)
def test_it_agrees_with_the_sandwich(data, method, groups):
    model = smm.glm("y ~ x + z", data, groups=groups)
    fit = partial(model.fit, method, **({"models": {"x": "z"}} if method == "ml" else {}))
    plain, result = fit(), fit(cov_type="bootstrap", resamples=150, rng=0)
    assert result.params.equals(plain.params) and type(result) is type(plain)
    np.testing.assert_allclose(result.bse, plain.bse, rtol=0.2)
    np.testing.assert_allclose(result.bse, result.replicates.std(), rtol=0.01)
    assert "bootstrap" in str(pickle.loads(pickle.dumps(result)))


@pytest.mark.parametrize("groups", [None, "cluster"])
def test_bootstrap_then_impute_agrees_with_rubin_when_the_model_holds(data, groups):
    model = smm.glm("y ~ x + z", data, groups=groups)
    gaps = []
    # One seed's gap has a Monte Carlo error of 0.15 standard errors.
    for seed in range(4):
        rubin, result = model.fit(m=40, rng=seed), model.fit(cov_type="bootstrap", resamples=80, rng=seed)
        np.testing.assert_allclose(result.bse, rubin.bse, rtol=0.25)
        assert result.replicates.shape == (160, 3)
        gaps.append((result.params - rubin.params) / rubin.bse)
    assert (np.abs(np.mean(gaps, axis=0)) < 0.3).all()


def test_a_shift_reaches_the_resamples(data):
    model = smm.glm("np.exp(x / 4) ~ y", data)
    options = {"cov_type": "bootstrap", "resamples": 10, "rng": 0}
    delta = {"x": {"z > 0": 2.0}}
    moved = model.fit(delta=delta, **options).params - model.fit(**options).params
    plain = model.fit(rng=0)
    np.testing.assert_allclose(moved, plain.shifted(delta).params - plain.params, atol=0.015)


def test_a_cluster_drawn_twice_counts_as_two():
    groups = np.array([2, 0, 2, 1, 0, 2, 3])
    rows, drawn = Sampling(7, groups=groups).resample(np.random.default_rng(1))
    codes = drawn.groups
    assert len(set(groups[rows])) < 4 == len(set(codes))
    for code in range(4):
        members = rows[codes == code]
        assert members.tolist() == np.flatnonzero(groups == groups[members[0]]).tolist()


@pytest.mark.parametrize("method", ["ipw", "mi", "hotdeck"])
def test_workers_change_nothing_and_see_the_callers_names(data, method):
    def bend(values):
        return np.tanh(values)

    model = smm.glm("y ~ x + bend(z)", data)
    one, two = (model.fit(method, cov_type="bootstrap", resamples=20, rng=1, n_jobs=jobs) for jobs in (1, 2))
    np.testing.assert_allclose(one.replicates, two.replicates, rtol=1e-10)


def test_failed_resamples_are_reported(data):
    def fit(rare):
        frame = data.dropna().iloc[:100].assign(g=["b"] * rare + ["a"] * (100 - rare))
        return smm.glm("y ~ g", frame).fit("cc", cov_type="bootstrap", resamples=200, rng=0)

    result = fit(3)
    assert f"{200 - len(result.replicates)} of 200 bootstrap resamples" in str(result)
    with pytest.raises(IdentificationError, match="the limit is 10%"):
        fit(1)


def test_options(data):
    model = smm.glm("y ~ x", data)
    with pytest.raises(TypeError, match="cov_type='bootstrap'"):
        model.fit("cc", resamples=100)
    with pytest.raises(TypeError, match="no option 'm'"):
        model.fit(cov_type="bootstrap", m=5)
