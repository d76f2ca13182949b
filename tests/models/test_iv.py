import numpy as np
import pandas as pd
import pytest
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose
from scipy.special import expit

import smmissing as smm


def endogenous(n, seed=0):
    """The slope of d is 1, and least squares gives about 1.5."""
    rng = np.random.default_rng(seed)
    w, z, z2, shock = rng.normal(size=(4, n))
    d = 0.8 * z + 0.4 * z2 + 0.3 * w + shock
    y = d + 0.5 * w + shock + rng.normal(size=n) * (0.6 + 0.3 * np.abs(w))
    return pd.DataFrame({"y": y, "d": d, "w": w, "z": z, "z2": z2, "firm": np.arange(n) // 5})


def blank(data, name, driver="y"):
    chance = expit(-1 + 0.8 * data[driver] / data[driver].std())
    return data.assign(**{name: data[name].mask(np.random.default_rng(1).random(len(data)) < chance)})


DATA, FORMULA = endogenous(400), "y ~ w + [d ~ z + z2]"


@pytest.mark.parametrize("ours, theirs", [("nonrobust", "unadjusted"), ("HC1", "robust")])
def test_agrees_with_linearmodels(ours, theirs):
    result = smm.iv(FORMULA, DATA).fit("cc", cov_type=ours)
    other = IV2SLS.from_formula("y ~ 1 + w + [d ~ z + z2]", DATA).fit(cov_type=theirs, debiased=True)
    assert_allclose([result.params, result.bse], [other.params, other.std_errors], rtol=1e-9)
    test = other.sargan if ours == "nonrobust" else other.wooldridge_overid
    assert float(result.test_overidentification().pvalue) == pytest.approx(test.pval)
    assert result.mean_extra("rsquared") == pytest.approx(other.rsquared)
    stage = smm.ols("d ~ w + z + z2", DATA).fit("cc", cov_type=ours).f_test("z = 0, z2 = 0")
    assert result.first_stage.loc["d", "F"] == pytest.approx(stage.statistic)


def test_two_endogenous_terms_with_effects_equal_dummies():
    terms = "w + [d + d:w ~ z + z2 + z:w]"
    absorbed = smm.iv(f"y ~ {terms} | firm", DATA).fit("cc", cov_type="HC1")
    dummies = smm.iv(f"y ~ C(firm) + {terms}", DATA).fit("cc", cov_type="HC1")
    assert_allclose(absorbed.to_frame(), dummies.to_frame().loc[absorbed.params.index], rtol=1e-6)
    assert_allclose(absorbed.first_stage, dummies.first_stage, rtol=1e-6)


@pytest.mark.parametrize("column, driver", [("d", "y"), ("y", "d"), ("z", "y"), ("w", "y")])
def test_imputation_does_not_take_the_regressor_as_exogenous(column, driver):
    full = endogenous(2500)
    result = smm.iv(FORMULA, blank(full, column, driver)).fit("mi", m=6, rng=0)
    assert_allclose(result.params, smm.iv(FORMULA, full).fit("cc").params, atol=0.06)
    assert float(result.test_overidentification().pvalue) > 0.01


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_weighting_removes_the_bias_of_complete_cases(method):
    full = endogenous(4000)
    model, target = smm.iv(FORMULA, blank(full, "d")), smm.iv(FORMULA, full).fit("cc").params
    assert_allclose(model.fit(method).params, target, atol=0.06)
    assert abs(model.fit("cc").params - target).max() > 0.15


def test_pooled_tests_allow_for_what_is_missing():
    invalid = DATA.assign(y=DATA.y + 0.6 * DATA.z2)
    full, pooled = smm.iv(FORMULA, invalid).fit("cc"), smm.iv(FORMULA, blank(invalid, "d")).fit(m=10, rng=0)
    assert 10 < pooled.first_stage.loc["d", "F"] < full.first_stage.loc["d", "F"]
    assert float(pooled.test_overidentification().pvalue) < 0.001
    assert "First stage" in str(pooled.summary())


def test_the_summary_names_weak_instruments():
    noise = np.random.default_rng(5).normal(size=len(DATA))
    assert "weak for d" in str(smm.iv("y ~ [d ~ noise]", DATA.assign(noise=noise)).fit("cc").summary())


@pytest.mark.parametrize(
    "formula, message",
    [
        ("y ~ w + d", "one bracket"),
        ("y ~ w * [d ~ z]", "must be added"),
        ("y ~ [d + w ~ z]", "2 endogenous columns and 1 instruments"),
        ("y ~ z + [d ~ z]", "0 instruments"),
        ("y ~ I(d ** 2) + [d ~ z]", "'d' is endogenous"),
        ("y ~ [d ~ y]", "cannot be an instrument"),
        ("y ~ [d ~ z + I(2 * z)]", "collinear"),
    ],
)
def test_refusals(formula, message):
    with pytest.raises(smm.SmmissingError, match=message):
        smm.iv(formula, DATA).fit("cc")
