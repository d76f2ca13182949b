"""Workers, limits, and the advice that refusals give."""

import re
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import smmissing as smm

AIR = smm.datasets.load("airquality")
OZONE = smm.ols("Ozone ~ Solar_R + Wind", AIR)


def test_threads_do_not_touch_the_warning_filters():
    before = list(warnings.filters)
    with joblib.parallel_config(backend="threading"):
        OZONE.fit("ipw", response="Wind", cov_type="bootstrap", resamples=100, rng=0, n_jobs=2)
    assert warnings.filters == before


def test_a_backend_that_cannot_stream_results():
    with joblib.parallel_config(backend="multiprocessing"):
        parallel = OZONE.fit(m=4, rng=0, n_jobs=2)
    np.testing.assert_allclose(parallel.params, OZONE.fit(m=4, rng=0).params)


def test_a_lone_outcome_can_be_shifted():
    mean = smm.ols("Ozone ~ 1", AIR)
    assert mean.fit("ipw", delta={"Ozone": 0}).params.item() == pytest.approx(AIR.Ozone.mean())
    own = smm.estimating_equations(
        lambda rows, theta: rows[["Ozone"]].to_numpy() - theta[0], AIR, start=[0], variables=["Ozone"]
    )
    shifted = (model.fit("ipw", delta={"Ozone": 0.01}).params.item() for model in (mean, own))
    assert next(shifted) == pytest.approx(next(shifted))


def test_too_many_draws_are_refused():
    with pytest.raises(smm.SizeLimitError, match="draws"):
        OZONE.fit("bayes", draws=10**10)


def test_posterior_names_are_valid_in_netcdf():
    result = smm.ols("Ozone ~ I(Solar_R / 100)", AIR).fit("bayes", draws=300, rng=0)
    assert len(result.posterior) >= 2 and not any("/" in name for name in result.posterior)


def test_advice_does_not_lead_to_a_second_refusal():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 27))).add_prefix("x")
    data.loc[:7, "x1"] = np.nan
    model = smm.ols("x0 ~ " + " + ".join(data.columns[1:]), data)
    for method in ("ipw", "mi"):
        with pytest.raises(smm.SmmissingError) as refusal:
            model.fit(method)
        assert not re.search("method=.mi", str(refusal.value))
        assert set(re.findall(r"has (\d+) coefficients", str(refusal.value))) <= {"27"}


def test_a_risk_ratio_on_the_boundary_points_to_poisson():
    x = np.linspace(0, 1, 200)
    data = pd.DataFrame({"x": x, "y": (np.random.default_rng(0).random(200) < 1.6 * x) * 1})
    with pytest.raises(smm.SmmissingError, match=r"[Pp]oisson"):
        smm.glm("y ~ x", data, sm.families.Binomial(sm.families.links.Log())).fit("cc")
