"""Covariance structures, Kenward-Roger inference and least-squares means."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import smmissing as smm
from smmissing.errors import DataError, IdentificationError
from tests.trials import LAYOUT, trial

CASES = json.loads(Path(__file__).with_name("mmrm_structures.json").read_text("utf-8"))["cases"]
BTHEB = smm.datasets.load("btheb")


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['cov_struct']}-{case['cov_by']}")
def test_agrees_with_mmrm_and_emmeans(case):
    formula = "bdi ~ bdi_pre + drug + length + treatment * C(month)"
    covariance = {name: case[name] for name in ("cov_struct", "cov_by")}
    result = smm.mmrm(formula, BTHEB, groups="id", time="month", **covariance).fit(df="kenward_roger")
    test = result.wald_test("treatment:C(month)")
    assert result.llf == pytest.approx(case["llf"], abs=1e-5)
    np.testing.assert_allclose([test.fvalue, test.df_denom], case["f_test"], rtol=1e-4)
    for weights in ("equal", "observed"):
        last = result.means("treatment", weights=weights).loc[8, "TAU"]
        np.testing.assert_allclose(last[["estimate", "std_error", "df"]], case[weights], rtol=1e-4)


def test_kenward_roger_is_hotellings_exact_test_on_complete_data():
    data = trial(15)
    changes = data.pivot(index="id", columns="visit", values="full").diff(axis=1).iloc[:, 1:]
    t_squared = 15 * changes.mean() @ np.linalg.solve(changes.cov(), changes.mean())
    test = smm.mmrm("full ~ C(visit)", data, **LAYOUT).fit(df="kenward_roger").wald_test("C(visit)")
    np.testing.assert_allclose([test.fvalue, test.df_denom], [t_squared * 12 / (3 * 14), 12], rtol=1e-6)


def test_a_covariance_for_each_arm_gives_welchs_test():
    data = trial(40).assign(full=lambda d: d.full * (1 + 2 * d.arm))
    result = smm.mmrm("full ~ arm * C(visit)", data, cov_by="arm", **LAYOUT).fit()
    last = data.query("visit == 3")
    welch = stats.ttest_ind(last.full[last.arm == 1], last.full[last.arm == 0], equal_var=False)
    got = result.contrasts("arm").loc[3, "1 - 0"]
    np.testing.assert_allclose(got[["statistic", "p_value"]], [welch.statistic, welch.pvalue], rtol=1e-6)
    assert result.cov_visits.loc["1"].loc[3, 3] == pytest.approx(last.full[last.arm == 1].var())


def test_the_first_structure_that_can_be_estimated_is_used_and_named():
    data = trial(100).query("visit != 3 * (id % 2)")
    with pytest.raises(IdentificationError, match=r"both visit = 0.*fall back"):
        smm.mmrm("y ~ arm", data, **LAYOUT).fit()
    model = smm.mmrm(
        "y ~ arm", data, cov_struct=["unstructured", "toeplitz", "ar1", "exchangeable"], **LAYOUT
    )
    result = model.fit()
    pd.testing.assert_frame_equal(
        result.to_frame(), smm.mmrm("y ~ arm", data, cov_struct="ar1", **LAYOUT).fit().to_frame()
    )
    assert result.cov_struct == "ar1"
    assert "unstructured and Toeplitz covariance could not be estimated" in result.description.notes[0]
    singular = smm.mmrm(
        "y ~ 1", trial(3, dependence=0), cov_struct=["unstructured", "exchangeable"], **LAYOUT
    )
    assert singular.fit().cov_struct == "exchangeable"


def test_lags_count_a_visit_that_no_one_attended():
    data = trial(100).assign(y=lambda d: d.y.mask(d.visit == 2))
    cov = smm.mmrm("y ~ arm", data, cov_struct="ar1", **LAYOUT).fit().cov_visits
    working = smm.gee("y ~ arm", data, cov_struct="ar1", **LAYOUT).fit("cc").working_correlation
    for correlation in (cov / cov.loc[0, 0], working):
        assert correlation.loc[1, 3] == pytest.approx(correlation.loc[0, 1] ** 2)


def test_gee_means_are_on_the_outcomes_scale():
    data = trial(200, family="binomial")
    result = smm.gee("full ~ arm * C(visit)", data, family="binomial", **LAYOUT).fit("cc", cov_type="HC0")
    last = data.query("visit == 3").groupby("arm").full
    expected = [last.mean().diff()[1], np.sqrt((last.var(ddof=0) / last.size()).sum())]
    np.testing.assert_allclose(result.contrasts("arm").loc[3, "1 - 0"][["estimate", "std_error"]], expected)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ({"cov_struct": "un"}, {}, ValueError, "cov_struct must be one of"),
        ({"cov_struct": []}, {}, ValueError, "cov_struct must be one of"),
        ({"cov_by": "x"}, {}, DataError, "not among the covariates"),
        ({"cov_by": "visit"}, {}, DataError, "changes within subjects"),
        ({}, {"df": "kr"}, ValueError, "df must be one of"),
        ({}, {"method": "ml", "df": "kenward_roger"}, TypeError, "no option 'df'.*no options"),
    ],
)
def test_refusals(arguments, options, error, message):
    with pytest.raises(error, match=message):
        smm.mmrm("y ~ arm * C(visit)", trial(30), **LAYOUT, **arguments).fit(**options)
