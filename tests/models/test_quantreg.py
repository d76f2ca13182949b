import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.special import expit
from scipy.stats import norm

import smmissing as smm
from smmissing.numerics import quantiles


def fanning(n, seed=0):
    """The slope of x at quantile q is 1 + 0.4 times the normal quantile."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0, 4, n), rng.normal(size=n)
    y = x + 0.5 * z + (0.5 + 0.4 * x) * rng.normal(size=n)
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": rng.uniform(0.5, 2, n)})


DATA = fanning(300)


@pytest.mark.parametrize("q", [0.1, 0.5, 0.8])
def test_weighted_estimates_solve_the_linear_program(q):
    X, w = np.c_[np.ones(len(DATA)), DATA.x, DATA.z], DATA.w.to_numpy()
    dual = linprog(-DATA.y, A_eq=X.T, b_eq=np.zeros(3), bounds=np.c_[(q - 1) * w, q * w])
    result = smm.quantreg("y ~ x + z", DATA, q, weights="w").fit("cc")
    assert_allclose(result.params, -dual.eqlin.marginals, atol=1e-7)


def test_setting_rows_aside_changes_nothing():
    rng, n = np.random.default_rng(0), 12_000
    X = np.c_[np.ones(n), rng.lognormal(size=n), np.arange(n) < 7]
    y = X[:, 1] * (1 + rng.standard_cauchy(n))
    assert_allclose(quantiles.fit_quantile(X, y, 0.9), quantiles._interior_point(X, y, 0.9), atol=1e-6)


def test_errors_match_the_asymptotic_sandwich():
    data, q = fanning(20_000), 0.75
    X = np.c_[np.ones(len(data)), data.x, data.z]
    bread = np.linalg.inv(X.T * (norm.pdf(norm.ppf(q)) / (0.5 + 0.4 * data.x.to_numpy())) @ X)
    expected = np.sqrt(q * (1 - q) * np.diag(bread @ X.T @ X @ bread))
    assert_allclose(smm.quantreg("y ~ x + z", data, q).fit("cc").bse, expected, rtol=0.08)


def test_units_do_not_matter():
    other = DATA.assign(y=DATA.y * 1e-6, x=DATA.x * 1e9)
    first, second = (smm.quantreg("y ~ x + z", data, 0.3).fit("cc") for data in (DATA, other))
    assert_allclose(first.tvalues, second.tvalues, rtol=1e-5)


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "nonrobust"])
def test_several_quantiles_are_the_single_fits_with_a_joint_covariance(cov_type):
    joint = smm.quantreg("y ~ x + z", DATA, [0.25, 0.75]).fit("cc", cov_type=cov_type)
    single = smm.quantreg("y ~ x + z", DATA, 0.75).fit("cc", cov_type=cov_type)
    assert_allclose(joint.by_quantile().loc[0.75], single.to_frame())
    assert_allclose(joint.predict()[0.75], single.predict())
    assert joint.cov_params().loc["0.25: x", "0.75: x"] > 0
    assert float(joint.t_test("0.75: x = 0.25: x").pvalue) < 0.01


def test_the_plot_draws_each_coefficient():
    result = smm.quantreg("y ~ x + z", DATA, [0.75, 0.25, 0.5]).fit("cc")
    line = result.plot_quantiles("x", ax=Figure().subplots()).axes[0].lines[0]
    assert_allclose(line.get_ydata(), result.params[["0.25: x", "0.5: x", "0.75: x"]])


@pytest.mark.parametrize("method, column, driver", [("mi", "x", "y"), ("mi", "y", "x"), ("ipw", "x", "y")])
def test_missing_values_leave_the_fan(method, column, driver):
    full = fanning(3000)
    chance = expit(-1 + (full[driver] - 2) / full[driver].std())
    data = full.assign(**{column: full[column].mask(np.random.default_rng(1).random(len(full)) < chance)})
    options = {"m": 8, "rng": 0} if method == "mi" else {}
    result = smm.quantreg("y ~ x + z", data, [0.2, 0.8]).fit(method, **options)
    target = smm.quantreg("y ~ x + z", full, [0.2, 0.8]).fit("cc")
    assert (abs(result.params - target.params) < 2.2 * result.bse).all()


@pytest.mark.parametrize(
    "formula, q, message",
    [
        ("y ~ x", 50, "between 0 and 1"),
        ("y ~ x", [0.5, 0.5], "distinct"),
        ("y ~ x", 0.999, "beyond quantile"),
        ("I(y > 1) ~ x", 0.5, "two values"),
        ("np.maximum(y, 2) ~ z", 0.2, "no density"),
    ],
)
def test_refusals(formula, q, message):
    with pytest.raises(smm.SmmissingError, match=message):
        smm.quantreg(formula, DATA, q).fit("cc")
