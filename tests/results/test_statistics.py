"""What a statsmodels user types first."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import smmissing as smm

AIR = smm.datasets.load("airquality").assign(
    high=lambda d: (d.Ozone > 35).where(d.Ozone.notna()).astype(float), week=lambda d: d.index // 7
)
SEEN = AIR.dropna()
FORMULA = "Ozone ~ Solar_R + Wind + C(Month)"


def test_a_linear_model_has_statsmodels_statistics():
    ours, theirs = smm.ols(FORMULA, AIR).fit("cc", cov_type="nonrobust"), smf.ols(FORMULA, AIR).fit()
    for name in [
        "rsquared",
        "rsquared_adj",
        "fvalue",
        "f_pvalue",
        "llf",
        "aic",
        "bic",
        "df_resid",
        "df_model",
    ]:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name)), name
    assert ours.resid.index.equals(theirs.resid.index)
    assert_allclose(ours.resid, theirs.resid)
    assert_allclose(ours.fittedvalues, theirs.fittedvalues)
    assert not hasattr(ours, "prsquared") and "Wind" in str(ours.summary2())


@pytest.mark.parametrize(("name", "formula"), [("logit", "high ~ Solar_R + Wind"), ("poisson", FORMULA)])
def test_a_discrete_model_has_statsmodels_statistics(name, formula):
    ours, theirs = getattr(smm, name)(formula, AIR).fit("cc"), getattr(smf, name)(formula, AIR).fit(disp=0)
    assert_allclose([ours.llf, ours.aic, ours.prsquared], [theirs.llf, theirs.aic, theirs.prsquared])
    assert not hasattr(ours, "rsquared")


def test_r_squared_is_pooled_on_fishers_scale_and_weighted_under_ipw():
    model = smm.ols(FORMULA, AIR)
    result, weighted = model.fit(m=5, rng=0), model.fit("ipw")
    each = np.array([smf.ols(FORMULA, frame).fit().rsquared for frame in result.imputations])
    assert result.rsquared == pytest.approx(np.tanh(np.arctanh(each**0.5).mean()) ** 2)
    assert weighted.rsquared == pytest.approx(
        smf.wls(FORMULA, SEEN, weights=weighted.weights[SEEN.index]).fit().rsquared
    )
    assert not hasattr(result, "llf") and not hasattr(weighted, "aic")


def test_clusters_asked_for_in_statsmodels_way():
    theirs = smf.ols(FORMULA, SEEN).fit(cov_type="cluster", cov_kwds={"groups": SEEN.week})
    assert_allclose(smm.ols(FORMULA, AIR, groups="week").fit("cc", cov_type="cluster").bse, theirs.bse)
    model = smm.ols(FORMULA, AIR)
    assert_allclose(model.fit("cc", cov_type="cluster", cov_kwds={"groups": AIR.week}).bse, theirs.bse)
    assert model.fit("cc").cov_type == "HC3"
    with pytest.raises(smm.DataError, match="groups"):
        model.fit("cc", cov_type="cluster")


def test_likelihood_ratio_of_complete_cases():
    large, small = (smm.ols(formula, SEEN).fit("cc") for formula in (FORMULA, "Ozone ~ Solar_R + Wind"))
    theirs = smf.ols(FORMULA, SEEN).fit().compare_lr_test(smf.ols("Ozone ~ Solar_R + Wind", SEEN).fit())
    assert_allclose(large.compare_lr_test(small), theirs)
    assert_allclose(smm.ols(FORMULA, AIR).fit("cc").lr_test_terms().loc["C(Month)"], theirs)
    with pytest.raises(smm.IdentificationError, match="different rows"):
        smm.ols(FORMULA, AIR).fit("cc").compare_lr_test(smm.ols("Ozone ~ Wind", AIR).fit("cc"))
    with pytest.raises(smm.IdentificationError, match="not nested"):
        large.compare_lr_test(smm.ols("Ozone ~ Temp", SEEN).fit("cc"))


def test_pooled_likelihood_ratio_is_d4():
    formulas = "high ~ Solar_R + Wind + Day", "high ~ Wind"
    result, small = (smm.logit(formula, AIR).fit(m=6, rng=0) for formula in formulas)

    def ratio(frame):
        return -2 * np.diff([smf.logit(formula, frame).fit(disp=0).llf for formula in formulas]).item()

    stacked = ratio(pd.concat(list(result.imputations))) / 6
    riv = 7 / (2 * 5) * (np.mean([ratio(frame) for frame in result.imputations]) - stacked)
    statistic, test = stacked / (2 * (1 + riv)), result.compare_lr_test(small)
    assert_allclose(test, [2 * statistic, stats.f.sf(statistic, 2, 10 * (1 + 1 / riv) ** 2), 2], rtol=1e-5)


def test_nlcom_is_the_delta_method_and_agrees_with_linear_tests():
    result = smm.ols("Ozone ~ Wind + I(Wind**2) + Solar_R", AIR).fit("cc")
    (a, b), cov = result.params.iloc[1:3], result.estimates.cov[1:3, 1:3]
    gradient = np.array([-1 / (2 * b), a / (2 * b**2)])
    found = result.nlcom({"lowest": "-Wind / (2 * I(Wind**2))"})
    assert_allclose(
        [found.params.lowest, found.bse.lowest], [-a / (2 * b), np.sqrt(gradient @ cov @ gradient)], 1e-6
    )
    pooled = smm.ols(FORMULA, AIR).fit(m=5, rng=0)
    assert_allclose(
        pooled.nlcom("Wind - Solar_R").conf_int(), pooled.t_test("Wind - Solar_R").conf_int(), 1e-6
    )
    with pytest.raises(smm.FormulaError, match="Temp"):
        result.nlcom("Wind / Temp")
    with pytest.raises(smm.FormulaError, match="not defined"):
        result.nlcom("log(Wind)")


@pytest.mark.parametrize("options", [{"at": "median"}, {"at": "zero"}, {"at": "mean", "atexog": {2: 5.0}}])
def test_margins_at_statsmodels_points(options):
    formula = "high ~ Solar_R + Wind"
    theirs = smf.logit(formula, SEEN).fit(disp=0).get_margeff(**options)
    ours = smm.logit(formula, SEEN).fit("cc", cov_type="nonrobust").get_margeff(**options)
    assert_allclose([ours.margeff, ours.margeff_se], [theirs.margeff, theirs.margeff_se], 1e-4)


def test_margins_over_groups_average_within_each():
    result = smm.logit("high ~ Solar_R + Wind", SEEN).fit("cc")
    chance = result.predict()
    found = result.get_margeff(variables="Wind", over="Month")
    assert_allclose(found.params, (chance * (1 - chance) * result.params.Wind).groupby(SEEN.Month).mean())
    assert found.params.index[0] == "Wind | Month=5"


@pytest.mark.parametrize("method", ["cc", "mi", "ipw", "ml"])
def test_a_marginal_ratio_in_a_saturated_model_is_the_risk_ratio(method):
    data = SEEN.assign(hot=(SEEN.Temp > 78) * 1)
    log_link = sm.families.Binomial(sm.families.links.Log())
    options = {"cov_type": "HC0"}
    want = smm.glm("high ~ hot", data, log_link).fit(method, **options).to_frame(exponentiate=True).loc["hot"]
    got = (
        smm.logit("high ~ hot", data).fit(method, **options).get_margeff(contrast="ratio").to_frame().iloc[0]
    )
    assert_allclose(
        got[["estimate", "std_error", "statistic"]], want[["estimate", "std_error", "statistic"]], 1e-4
    )
    assert_allclose(got[["conf_low", "conf_high"]], want[["conf_low", "conf_high"]], 0.01)
