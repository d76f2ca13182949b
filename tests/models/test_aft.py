import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import smmissing as smm
from tests.models.survival_data import PBC, R, assert_near, cohort, without

FORMULA, PRODUCT = "Surv(time, died) ~ age + np.log(bili)", "Surv(time, event) ~ x * z"
PROFILE = {"age": 50, "bili": 2}


@pytest.mark.parametrize("distribution", ["exponential", "loglogistic", "weibull"])
def test_the_fit_equals_that_of_r(distribution):
    fit = smm.aft(FORMULA, PBC, distribution).fit("cc", cov_type="nonrobust")
    median = fit.predict(pd.DataFrame([PROFILE]))
    assert_allclose(
        np.r_[fit.params[:3], fit.llf, fit.bse, median, fit.concordance().iloc[0]], R[distribution], 1e-6
    )


@pytest.mark.parametrize(
    ("distribution", "times"),
    [("weibull", stats.weibull_min), ("loglogistic", stats.fisk), ("lognormal", stats.lognorm)],
)
def test_curves_and_their_errors_follow_the_distribution(distribution, times):
    fit = smm.aft(FORMULA, PBC, distribution).fit("cc")

    def values(params):
        shape = np.exp(params[3] * (1 if distribution == "lognormal" else -1))
        survival = times(shape, scale=np.exp(params[:3] @ [1, 50, np.log(2)])).sf
        return np.array([survival(2000), integrate.quad(survival, 0, 9000)[0]])

    params = fit.params.to_numpy()
    slopes = np.array([(values(params + step) - values(params - step)) / 2e-6 for step in 1e-6 * np.eye(4)])
    found = pd.concat([fit.survival(2000, PROFILE), fit.rmst(9000, PROFILE)])
    assert_allclose(found.estimate, values(params), 1e-6)
    assert_allclose(found.std_error**2, np.diag(slopes.T @ fit.cov_params().to_numpy() @ slopes), 1e-4)


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize("method", ["mi", "ipw", "dr", "ml", "bayes"])
def test_each_method_recovers_the_full_fit_and_its_curve(method):
    data = cohort(800)
    options = {"mi": {"m": 8, "rng": 0}, "bayes": {"draws": 100, "chains": 2, "rng": 0}}.get(method, {})
    full, fit = smm.aft(PRODUCT, data).fit("cc"), smm.aft(PRODUCT, without(data, "x")).fit(method, **options)
    assert_near(fit, full)
    found = fit.survival(1).iloc[0]
    assert abs(found.estimate - full.survival(1).estimate.item()) < found.std_error


def test_a_missing_event_keeps_its_time():
    data = cohort(1500)
    model = smm.aft(PRODUCT, without(data.assign(is_late=data.time > 0.5), "event", "is_late"), "exponential")
    for method, options in {"mi": {"m": 8, "rng": 0}, "dr": {}}.items():
        assert_near(model.fit(method, **options), smm.aft(PRODUCT, data, "exponential").fit("cc"))
    with pytest.raises(smm.IdentificationError, match="model of the censoring"):
        model.fit("ml")


@pytest.mark.parametrize(
    ("formula", "data", "message"),
    [
        (FORMULA, PBC.assign(time=PBC.time.mask(PBC.id == 1, 0)), "zero in 1 row"),
        (FORMULA, PBC.assign(time=PBC.time.mask(PBC.id == 1, -2.5)), "negative in 1 row"),
        (FORMULA, PBC.assign(time=PBC.time.mask(PBC.id == 1)), "not imputed"),
        (FORMULA, PBC.assign(died=0), "no events"),
        (FORMULA + " + sex", PBC.assign(died=PBC.died * (PBC.sex == "f")), r"sex\[T.m\]' is infinite"),
        ("Surv(entry, months, died) ~ age", PBC, "use smm.cox"),
    ],
)
def test_bad_input_is_refused_with_its_cause(formula, data, message):
    with pytest.raises(smm.SmmissingError, match=message):
        smm.aft(formula, data).fit("cc")
