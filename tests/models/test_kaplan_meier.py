import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import smmissing as smm
from tests.models.survival_data import PBC, R, assert_near, cohort, without

FORMULA, TIMES = "Surv(months, died) ~ hepato", [10, 20, 40]


def test_curves_and_restricted_means_equal_those_of_r():
    fit = smm.kaplan_meier(FORMULA, PBC, horizon=40).fit("cc")
    table = fit.survival(TIMES)[["estimate", "std_error", "conf_low"]]
    assert_allclose(table.T, [R["km"], R["km_se"], R["km_low"]], 1e-6)
    assert_allclose([fit.params, fit.bse], [R["km_rmst"], R["km_rmst_se"]], 1e-6)
    difference = fit.rmst(contrast="difference").iloc[0]
    assert_allclose(difference[:2], [np.diff(R["km_rmst"])[0], np.hypot(*R["km_rmst_se"])], 1e-6)
    assert fit.t_test("hepato[1] = hepato[0]").pvalue == pytest.approx(difference.p_value)


def test_competing_events_equal_those_of_r():
    fit = smm.kaplan_meier("Surv(months, status) ~ hepato", PBC, cause=2).fit("cc")
    assert_allclose(fit.cumulative_incidence(TIMES).iloc[:, :2].T, [R["aj"], R["aj_se"]], 1e-6)
    assert_allclose(fit.params, fit.time_lost(fit.analysis.horizon).estimate)


def test_without_censoring_the_curve_is_the_share_alive():
    data = cohort(50).assign(event=1)
    fit = smm.kaplan_meier("Surv(time, event) ~ 1", data).fit()
    assert fit.params["all"] == pytest.approx(data.time.mean())
    assert_allclose(fit.survival([0, 0.5, 99]).estimate, [1, (data.time > 0.5).mean(), 0], atol=1e-12)


@pytest.mark.parametrize("method", ["mi", "ipw"])
def test_an_incomplete_group_is_imputed_or_weighted_for(method):
    data, formula = (
        cohort(2000).assign(group=lambda d: np.where(d.x > 0, "a", "b")),
        "Surv(time, event) ~ group",
    )
    full = smm.kaplan_meier(formula, data, horizon=1).fit("cc")
    model = smm.kaplan_meier(formula, without(data, "group"), horizon=1, auxiliary="z")
    assert_near(model.fit(method, **({"m": 8, "rng": 0} if method == "mi" else {})), full)
    assert (model.fit("cc").params - full.params).min() > 0.04


def test_a_curve_ends_with_its_follow_up_and_may_have_no_events():
    data = cohort(200).assign(
        time=lambda d: d.time.clip(0, 1 + d.arm), event=lambda d: d.event * d.arm * (d.time < 2)
    )
    fit = smm.kaplan_meier("Surv(time, event) ~ arm", data).fit("cc")
    assert fit.analysis.horizon == 1 and fit.params.iloc[0] == 1
    assert fit.survival(1.5).isna().to_numpy().tolist() == [[True] * 4, [False] * 4]
    with pytest.raises(smm.DataError, match=r"arm\[0\] ends at 1"):
        smm.kaplan_meier("Surv(time, event) ~ arm", data, horizon=1.5)
    with pytest.raises(smm.SizeLimitError, match="200 curves"):
        smm.kaplan_meier("Surv(time, event) ~ x", data)


def test_the_plot_has_the_curves_and_the_numbers_at_risk():
    fit = smm.kaplan_meier("Surv(months, died) ~ sex", PBC).fit("cc")
    (axes,) = fit.plot_survival().axes
    pyplot.close("all")
    times, heights = axes.lines[0].get_data()
    assert_allclose(heights, fit.survival(times).estimate["f"])
    women = [str((PBC.months[PBC.sex == "f"] >= tick).sum()) for tick in axes.get_xticks()]
    assert [text.get_text() for text in axes.texts][1 : len(women) + 2] == ["sex = f", *women]


def test_a_risk_set_that_empties_before_others_enter_is_refused():
    data = cohort(100).assign(start=lambda d: 0.9 * d.time, event=1)
    with pytest.raises(smm.IdentificationError, match="before others enter"):
        smm.kaplan_meier("Surv(start, time, event) ~ 1", data).fit("cc")
