"""Intervals and joint tests with ten clusters."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import smmissing as smm
from tests.validation.few_clusters import simulate, study

DATA = simulate(np.random.default_rng(0))


def test_intervals_cover():
    assert study("cc", 150).min() >= 0.9


def test_a_joint_test_is_hotellings():
    result = smm.ols("y ~ x + w + z", DATA, groups="cluster").fit("cc")
    slopes = result.params.iloc[1:]
    squared = slopes @ np.linalg.solve(result.cov_params().iloc[1:, 1:], slopes)
    assert result.wald_test(np.eye(4)[1:]).pvalue == pytest.approx(stats.f.sf(squared * 7 / 27, 3, 7))


@pytest.mark.parametrize("method", ["cc", "ipw", "dr", "ml", "mi"])
def test_more_constraints_than_the_clusters_support_are_refused(method):
    model = smm.ols("y ~ x + C(level)", DATA.assign(level=DATA.index % 11), groups="cluster")
    result = model.fit(method, **({"m": 3, "rng": 0} if method == "mi" else {}))
    with pytest.raises(ValueError, match="cannot be tested together"):
        result.wald_test("C(level)")


@pytest.mark.parametrize(
    ("model", "formula"),
    [
        (smm.ols, "y ~ x + C(unit)"),
        (smm.ols, "y ~ 0 + C(unit) + C(time) + x"),
        (smm.iv, "y ~ C(unit) + [x ~ z]"),
    ],
)
def test_the_default_is_the_jackknife_beside_the_clusters_own_dummies(model, formula):
    rng, (unit, time) = np.random.default_rng(0), np.divmod(np.arange(120), 6)
    z, x, error = rng.normal(size=(3, 120)) + rng.normal(size=(3, 20))[:, unit]
    data = pd.DataFrame({"unit": unit, "time": time, "z": z, "x": 1e4 * (x + z), "y": x * error})
    result = model(formula, data, groups="unit").fit("cc")
    without = np.array([model(formula, data[unit != k]).fit("cc").params["x"] for k in range(20)])
    assert result.bse["x"] == pytest.approx(np.linalg.norm(without - result.params["x"]), rel=1e-8)
