import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import smmissing as smm
from smmissing.errors import ConvergenceError, DataError, FormulaError, IdentificationError


def sample(n=400, seed=0):
    rng = np.random.default_rng(seed)
    z, w = rng.normal(size=(2, n))
    x = 1 + 0.6 * z + 0.8 * rng.normal(size=n)
    y = rng.binomial(1, expit(x + 0.5 * z - 1))
    seen = rng.random(n) < expit(0.9 + 0.8 * z - 0.6 * y)
    columns = {"y": y, "x": np.where(seen, x, np.nan), "z": z, "w": np.exp(w / 2), "id": np.arange(n) % 40}
    return pd.DataFrame(columns)


def logistic_score(data, theta):
    X = np.column_stack([np.ones(len(data)), data.x, data.z])
    return X * (data.y.to_numpy() - expit(X @ theta))[:, None]


def moments(data, theta):
    centred = data.x - theta["mean"]
    return [centred, centred**2 - theta["variance"], np.sqrt(theta["variance"]) / theta["mean"] - theta["cv"]]


def moment_model(data, unit=1.0):
    start = {"mean": 2 * unit, "variance": 3 * unit**2, "cv": 0}
    return smm.estimating_equations(moments, data, start=start, variables=["x"], auxiliary=["y", "z"])


@pytest.mark.parametrize("design", [{}, {"weights": "w"}, {"groups": "id"}])
@pytest.mark.parametrize("cov_type", ["HC0", "HC3"])
@pytest.mark.parametrize("method", ["cc", "ipw", "dr"])
def test_a_written_score_reproduces_glm(method, cov_type, design):
    data = sample()
    model = smm.estimating_equations(
        logistic_score, data, start=[0, 0, 0], variables=["y", "x", "z"], **design
    )
    written = model.fit(method, cov_type=cov_type)
    built_in = smm.glm("y ~ x + z", data, "binomial", **design).fit(method, cov_type=cov_type)
    assert_allclose(written.params, built_in.params, 1e-5)
    assert_allclose(written.cov_params(), built_in.cov_params(), 1e-4)


@pytest.mark.parametrize("method", ["ipw", "dr", "mi"])
def test_moments_are_recovered_where_complete_cases_fail(method):
    model = moment_model(sample(8000))
    result = model.fit(method, **({"rng": 0} if method == "mi" else {}))
    assert (np.abs(result.params - 1) < 3 * result.bse).all()
    assert model.fit("cc").params["mean"] > 1 + 4 * result.bse["mean"]
    assert "Estimating equations" in result.summary().as_text()


@pytest.mark.parametrize("unit", [1e-6, 1e9])
@pytest.mark.parametrize("method", ["cc", "ipw", "dr"])
def test_units_do_not_matter(method, unit):
    data = sample()
    plain, scaled = (
        moment_model(data).fit(method),
        moment_model(data.assign(x=data.x * unit), unit).fit(method),
    )
    assert_allclose(scaled.params / [unit, unit**2, 1], plain.params, 1e-6)
    assert_allclose(scaled.bse / [unit, unit**2, 1], plain.bse, 1e-5)
    covariate = data.assign(z=data.z * unit + 1000 * unit)
    written = smm.estimating_equations(logistic_score, covariate, start=[0, 0, 0], variables=["y", "x", "z"])
    assert_allclose(
        written.fit(method).bse,
        smm.glm("y ~ x + z", covariate, "binomial").fit(method, cov_type=written.fit(method).cov_type).bse,
        1e-4,
    )


def test_a_ratio_has_its_delta_method_error_and_a_lambda_pickles():
    data = sample().dropna()
    model = smm.estimating_equations(lambda d, t: d.x - t[0] * d.w, data, start=0, variables=["x", "w"])
    result, ratio = pickle.loads(pickle.dumps(model.fit("cc", cov_type="HC0"))), data.x.sum() / data.w.sum()
    assert_allclose(result.params["theta[0]"], ratio)
    assert_allclose(result.bse, np.linalg.norm(data.x - ratio * data.w) / data.w.sum())
    assert_allclose(model.fit("mi", rng=0, cov_type="HC0").bse, result.bse)
    assert_allclose(model.fit("cc", cov_type="bootstrap", resamples=60, rng=0).bse, result.bse, 0.3)


@pytest.mark.parametrize(
    ("function", "start", "error", "match"),
    [
        (lambda d, t: (d.x - t[0]).sum(), [0], FormulaError, "not their sum"),
        (lambda d, t: d.x - d.z - t[0], [0], FormulaError, "'z'. Add it to variables"),
        (lambda d, t: (d.x - d.x.mean()) ** 2 - t[0], [0], FormulaError, "other rows"),
        (lambda d, t: np.log(d.x) - t[0], [0], DataError, "not finite"),
        (lambda d, t: (d.x <= t[0]) - 0.5, [0.5], IdentificationError, "smooth|slope is zero"),
        (lambda d, t: [d.x - t[0] - t[1]] * 2, {"a": 0, "b": 0}, IdentificationError, "'a', 'b'"),
        (lambda d, t: d.x**2 + t[0] ** 2 + 1, [1], (ConvergenceError, IdentificationError), "start"),
    ],
)
def test_bad_functions_get_an_error(function, start, error, match):
    with pytest.raises(error, match=match):
        smm.estimating_equations(function, sample(), start=start, variables="x").fit("cc")
