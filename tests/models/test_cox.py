from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import smmissing as smm
from tests.models.survival_data import DATASETS, PBC, R, assert_near, cohort, without

PRODUCT, SMALL = "Surv(time, event) ~ x * z", cohort(150)
STRATIFIED = "Surv(months, died) ~ age + np.log(bili) + C(edema) + strata(sex)"
PROFILE = {"age": 50, "bili": 2}


def test_checks_and_curves_equal_those_of_r():
    fit = smm.cox(STRATIFIED, PBC).fit("cc")
    order = ["age", "np.log(bili)", "C(edema)", "all terms"]
    assert_allclose(fit.test_proportional_hazards().statistic[order], R["zph"], 1e-6)
    assert_allclose(fit.test_proportional_hazards("log").statistic[order], R["zph_log"], 1e-5)
    assert_allclose(fit.concordance()[:2], R["concordance"], 1e-6)
    assert_allclose(fit.llf, R["llf"])
    at = {**PROFILE, "edema": 0, "sex": "f"}
    assert_allclose(fit.survival([10, 20, 40], at).estimate, R["survival"], 1e-6)
    assert_allclose(fit.rmst(40, at).estimate, R["rmst"], 1e-6)
    assert_allclose(fit.survival([10, 20, 40], {"bili": 2}).estimate, R["standardised"], 1e-6)


def test_weights_and_late_entry_equal_those_of_r():
    model = smm.cox("Surv(entry, months, died) ~ age + np.log(bili) + strata(sex)", PBC, weights="w")
    fit = model.fit("cc", cov_type="HC0")
    assert_allclose(np.r_[fit.params, fit.bse], R["weighted"], 1e-6)
    assert_allclose(fit.concordance()["estimate"], R["weighted_concordance"], 1e-6)


def test_competing_events_equal_those_of_r():
    formula, times = "Surv(time, status) ~ age + np.log(bili)", [1000, 2000, 3000]
    by_cause = smm.cox(formula, PBC, "breslow", cause=2).fit("cc")
    assert_allclose(by_cause.cumulative_incidence(times, PROFILE).estimate, R["cif"], 1e-6)
    other = smm.cox(formula, PBC, "breslow", cause=1).fit("cc")
    parts = by_cause.rmst(times), by_cause.time_lost(times), other.time_lost(times)
    assert_allclose(sum(part.estimate for part in parts), times)
    fit = smm.cox(formula, PBC, "breslow", cause=2, subdistribution=True).fit("cc", cov_type="HC0")
    assert_allclose(np.r_[fit.params, fit.bse], R["fine_gray"], 1e-4)
    assert_allclose(fit.cumulative_incidence(times, PROFILE).estimate, R["fine_gray_cif"], 1e-4)
    with pytest.raises(TypeError, match="has no survival curve"):
        fit.survival(1000)


@pytest.mark.parametrize("at", [{"arm": [0, 1]}, {"arm": [0, 1], "x": 1, "z": 0}])
def test_errors_of_curves_are_the_infinitesimal_jackknifes(at):
    data = cohort(28).assign(exit=lambda d: d.exit.round(1) + 0.1, entry=lambda d: d.exit * d.arm / 3)

    def tables(weights):
        fit = smm.cox(
            "Surv(entry, exit, status) ~ x + z + strata(arm)", data, "breslow", cause=1, weights=weights
        ).fit("cc")
        return pd.concat([fit.cumulative_incidence(0.5, at), fit.rmst(0.6, at, contrast="ratio")])

    plain = tables(np.ones(len(data)))
    slopes = [(tables(1 + 1e-6 * row).estimate - plain.estimate) / 1e-6 for row in np.eye(len(data))]
    assert_allclose(plain.std_error, np.linalg.norm(slopes, axis=0), 1e-4)


def test_grouping_event_times_barely_moves_a_curve(monkeypatch):
    fit = smm.cox("Surv(exit, status) ~ x + z", cohort(900), cause=1).fit("cc")
    exact = pd.concat([fit.time_lost(2), fit.cumulative_incidence(2)])
    monkeypatch.setattr("smmissing.analysis.survival_curves._MOST_CELLS", 0)
    assert_allclose(pd.concat([fit.time_lost(2), fit.cumulative_incidence(2)]), exact, 1e-3)


def test_hc3_is_near_the_jackknife_and_the_same_for_clusters_of_one():
    data = cohort(80)
    fit = smm.cox(PRODUCT, data).fit("cc")
    left_out = np.array([smm.cox(PRODUCT, data.drop(k)).fit("cc").params - fit.params for k in data.index])
    assert_allclose(fit.bse, np.linalg.norm(left_out, axis=0), 0.1)
    assert_allclose(smm.cox(PRODUCT, data, groups=data.index.to_numpy()).fit("cc").bse, fit.bse, 0.03)


@pytest.mark.parametrize("method", ["mi", "ipw", "dr"])
def test_each_method_recovers_the_full_fit_and_its_curves(method):
    data = cohort(3000)
    full, options = smm.cox(PRODUCT, data).fit("cc"), {"m": 8, "rng": 0} if method == "mi" else {}
    model = smm.cox(PRODUCT, without(data, "x"))
    fit, naive = model.fit(method, **options), model.fit("cc").survival(1).iloc[0]
    assert_near(fit, full)
    truth, found = full.survival(1).estimate.item(), fit.survival(1).iloc[0]
    assert abs(found.estimate - truth) < found.std_error and abs(naive.estimate - truth) > 5 * naive.std_error
    assert abs(fit.concordance()["estimate"] - full.concordance()["estimate"]) < 0.012
    assert fit.test_proportional_hazards().p_value["all terms"] > 0.01


def test_dr_and_its_curves_are_right_when_only_the_working_model_is():
    rng, n = np.random.default_rng(0), 8000
    data = pd.DataFrame({"z": rng.normal(size=n)}).assign(x=lambda d: 1.0 * (rng.random(n) < expit(d.z)))
    own, end = rng.exponential(size=n) * np.exp(-1.2 * data.x - data.z / 2), rng.exponential(size=n)
    data = data.assign(time=np.minimum(own, end), event=own < end)
    formula = "Surv(time, event) ~ x + z"
    full, model = smm.cox(formula, data).fit("cc"), smm.cox(formula, without(data, "x"))
    fit = model.fit("dr", response="1", working={"x": "z + event + I(time * np.exp(z / 2))"})
    assert_near(fit, full)
    assert abs(fit.survival(0.5).estimate.item() - full.survival(0.5).estimate.item()) < 0.004
    assert (
        abs(model.fit("ipw", response="1").survival(0.5).estimate.item() - full.survival(0.5).estimate.item())
        > 0.05
    )


def test_imputation_uses_every_cause():
    data, formula = cohort(3000), "Surv(exit, status) ~ x * z"
    fit = smm.cox(formula, without(data, "x", "status"), cause=1).fit(m=30, rng=0)
    assert_near(fit, smm.cox(formula, data, cause=1).fit("cc"))
    assert "Model for hazard of status = 2" in fit.description.helpers


@pytest.mark.parametrize("method", ["mi", "ipw", "dr"])
def test_each_method_recovers_the_full_fit_of_fine_and_gray(method):
    data, options = cohort(3000), {"m": 8, "rng": 0} if method == "mi" else {}
    make = partial(smm.cox, "Surv(exit, status) ~ x * z", cause=1, subdistribution=True)
    full, model = make(data).fit("cc"), make(without(data, "x", "status", seed=100))
    naive = model.fit("cc")
    assert (naive.params - full.params)["x"] > 2 * naive.bse["x"]
    assert_near(model.fit(method, **options), full, 1)


def test_imputation_keeps_hazards_that_are_not_proportional():
    data, rng = cohort(1500), np.random.default_rng(2)
    early, late = rng.exponential(size=(2, len(data))) * np.exp([-data.x, data.x / 2])
    data = data.assign(time=np.where(early < 0.4, early, 0.4 + late), event=1 * (rng.random(len(data)) < 0.8))
    fit = smm.cox("Surv(time, event) ~ x + z", without(data, "x")).fit(m=8, rng=0)
    assert_near(fit, smm.cox("Surv(time, event) ~ x + z", data).fit("cc"))
    assert fit.test_proportional_hazards().p_value["x"] < 1e-6
    curve = fit.plot_proportional_hazards("x").axes[0].lines[0].get_ydata()
    assert curve[0] > 0.7 and curve[-5] < -0.1


@pytest.mark.parametrize("method", ["mi", "ipw"])
def test_a_missing_status_is_imputed_or_weighted_for(method):
    data, formula = cohort(2000), "Surv(exit, status) ~ x + z"
    holed = without(data.assign(is_late=data.exit > 0.3), "status", "is_late")
    fit = smm.cox(formula, holed, cause=1).fit(method, **({"m": 8, "rng": 0} if method == "mi" else {}))
    assert_near(fit, smm.cox(formula, data, cause=1).fit("cc"))


def test_an_unknown_cause_of_a_known_death_is_never_imputed_as_censoring():
    data = cohort(400).assign(died=lambda d: 1 * (d.status > 0))
    data["status"] = data.status.mask((data.died == 1) & (data.index % 3 == 0))
    rules = {"status": smm.only_if("died == 1", otherwise=0)}
    fit = smm.cox("Surv(exit, status) ~ x + z", data, cause=1, rules=rules).fit(m=3, rng=0)
    assert all(((frame.status > 0) == (data.died == 1)).all() for frame in fit.imputations)


def test_a_missing_stratum_is_imputed():
    data = cohort(1000).assign(s=lambda d: np.where(d.x > 0, "high", "low"))
    formula = "Surv(time, event) ~ z + strata(s)"
    assert_near(smm.cox(formula, without(data, "s")).fit(m=5, rng=0), smm.cox(formula, data).fit("cc"))


def test_a_fixed_covariate_gets_one_value_over_a_subjects_rows():
    data = pd.read_csv(DATASETS / "pbcseq.csv")
    data["stop"] = data.groupby("id").day.shift(-1).fillna(data.futime)
    data["died"] = (data.status == 2) & ~data.duplicated("id", keep="last")
    holed = data.assign(age=data.age.mask((data.id % 3 == 0) | (data.day > 2000)), site=data.id % 20)
    formula = "Surv(day, stop, died) ~ age + np.log(bili) + platelet"
    for arguments in ({"groups": "id"}, {"groups": "site", "subject": "id"}):
        fit = smm.cox(formula, holed, **arguments).fit(m=3, rng=0)
        completed = fit.imputations[0]
        # A mean over later rows would count a subject's survival twice.
        assert "mean" not in fit.description.helpers["Model for age"]
        assert "Model for later bili" in fit.description.helpers
        assert completed.groupby("id").age.nunique(dropna=False).eq(1).all()
        assert completed.age[data.id % 3 > 0].equals(data.age[data.id % 3 > 0])
    with pytest.raises(smm.DataError, match="as subject="):
        smm.cox(formula, holed).fit(m=2)


def test_splitting_follow_up_changes_nothing():
    whole = SMALL.assign(id=SMALL.index, start=0.0)
    pieces = pd.concat([whole.assign(time=whole.time / 3, event=0.0), whole.assign(start=whole.time / 3)])
    first = smm.cox(PRODUCT, whole, groups="id").fit("cc")
    second = smm.cox("Surv(start, time, event) ~ x * z", pieces, subject="id").fit("cc")
    for read in (
        lambda fit: fit.to_frame(),
        lambda fit: fit.rmst(1, {"x": 1}),
        lambda fit: fit.concordance(),
    ):
        assert_allclose(read(first), read(second), 1e-6)


def test_matched_sets_are_fitted_and_imputed_but_not_weighted():
    data = cohort(3100).assign(pair=lambda d: [f"pair {k // 2}" for k in d.index])
    formula = "Surv(time, event) ~ x + z + strata(pair)"
    model = smm.cox(formula, without(data, "x"))
    assert_near(model.fit(m=4, rng=0), smm.cox(formula, data).fit("cc"))
    with pytest.raises(smm.IdentificationError, match="matched sets"):
        model.fit("ipw")


def test_codings_units_and_empty_rows_change_nothing():
    data = without(SMALL, "x")
    plain = smm.cox(PRODUCT, data)
    words = data.assign(event=np.where(data.event, "dead", "alive"), time=data.time * 1e9)
    variants = [
        smm.cox(PRODUCT, data.astype({"event": bool}).convert_dtypes()),
        smm.cox("Surv(time, event == 2) ~ 0 + x * z", data.assign(event=data.event + 1)),
        smm.cox(PRODUCT, words, cause="dead", censored="alive"),
        smm.cox(PRODUCT, data.reindex(range(160))),
    ]
    for method, options in (("cc", {}), ("ipw", {}), ("mi", {"m": 3, "rng": 0})):
        expected = plain.fit(method, **options).to_frame()
        for model in variants:
            assert_allclose(model.fit(method, **options).to_frame(), expected, 1e-5, 1e-12)


def test_times_that_differ_by_rounding_are_tied():
    data = SMALL.assign(time=SMALL.time.round(1))
    noisy = data.assign(time=data.time * (1 + 2e-16 * (data.index % 3)))
    assert_allclose(smm.cox(PRODUCT, noisy).fit("cc").params, smm.cox(PRODUCT, data).fit("cc").params)


@pytest.mark.parametrize("wild", [60.0, 1e3, 1e6])
@pytest.mark.parametrize("outcome", ["time, event", "start, time, event"])
def test_a_hazard_that_overflows_gives_the_right_answer(wild, outcome):
    """A row whose hazard is beyond all others fails at once, and says nothing of the coefficients."""
    data, formula = SMALL.assign(start=0.0), f"Surv({outcome}) ~ x + z + strata(arm)"
    start = 0.5 if "start" in outcome else 0.0
    extra = pd.DataFrame(
        [{"x": wild, "z": 0.0, "arm": 1, "start": start, "time": start + 1e-9, "event": 1.0}]
    )
    expected, fit = (smm.cox(formula, each).fit("cc") for each in (data, pd.concat([data, extra])))
    assert_allclose(fit.to_frame(), expected.to_frame(), 1e-3, 1e-6)
    at = {"x": 0, "z": 0, "arm": 1}
    assert_allclose(fit.survival(1, at), expected.survival(1, at), 1e-3)


SPLIT = pd.concat([SMALL.assign(start=0, time=SMALL.time / 2, event=0), SMALL.assign(start=SMALL.time / 2)])


@pytest.mark.parametrize(
    ("formula", "data", "arguments", "message"),
    [
        (
            PRODUCT,
            SMALL.assign(time=SMALL.time.mask(SMALL.index == 3)),
            {},
            r"missing in 1 row \(index 3\).*not imputed",
        ),
        (PRODUCT, SMALL.assign(time=SMALL.time - 0.1), {}, "'time' is negative"),
        ("Surv(time, exit, event) ~ x", SMALL, {}, "not after the start"),
        (PRODUCT, SMALL.assign(event=SMALL.event + 1), {}, r"\[1, 2\].*cause=2"),
        (PRODUCT, SMALL.assign(event=SMALL.status), {}, r"\[0, 1, 2\]"),
        (PRODUCT, SMALL.assign(event=np.where(SMALL.event, "yes", "no")), {}, "Say which is the event"),
        (PRODUCT, SMALL.assign(event=0), {}, "no events"),
        (PRODUCT, SMALL, {"cause": 3}, "never cause=3"),
        (PRODUCT, SMALL, {"subdistribution": True}, "needs cause="),
        ("Surv(event, time) ~ x", SMALL, {}, r"The order is Surv\(time, event\)"),
        ("time ~ x", SMALL, {}, "must begin with Surv"),
        ("Surv(time, event) ~ strata(arm)", SMALL, {}, "kaplan_meier"),
        ("Surv(time, event) ~ x + x:time", SMALL, {}, "part of the outcome"),
        ("Surv(time, event) ~ x + cluster(arm)", SMALL, {}, "groups="),
        ("Surv(time, event) ~ x + arm + strata(arm)", SMALL, {}, "'arm' never differs"),
        ("Surv(time, event) ~ x + I(2 * x)", SMALL, {}, "collinear"),
        (
            "Surv(time, event) ~ x + arm",
            SMALL.assign(event=SMALL.event * SMALL.arm),
            {},
            "of 'arm' is infinite",
        ),
        ("Surv(time, event) ~ x + z", SMALL.assign(z=-SMALL.time), {}, "'z' is infinite"),
        (
            "Surv(start, time, event) ~ x",
            pd.concat([SPLIT, SPLIT.tail(1)]).reset_index(),
            {"groups": "index"},
            "overlap: 1 row",
        ),
        (PRODUCT, SMALL, {"subject": "arm"}, "overlap"),
    ],
)
def test_bad_input_is_refused_with_its_cause(formula, data, arguments, message):
    with pytest.raises(smm.SmmissingError, match=message):
        smm.cox(formula, data, **arguments).fit("cc")


def test_imputation_does_not_hide_an_infinite_estimate():
    data = without(SMALL.assign(rare=1.0 * ((SMALL.event == 0) & (SMALL.arm == 1))), "rare")
    with pytest.raises(smm.IdentificationError, match="'rare'"):
        smm.cox("Surv(time, event) ~ x + rare", data).fit(m=2, rng=0)


@pytest.mark.parametrize(
    ("times", "at", "message"),
    [
        (1e5, None, "past the end of follow-up"),
        (-1, None, "not negative"),
        (5, {"chol": 1}, "'chol', which is not a variable"),
        (5, {"sex": "x"}, "no stratum"),
        (5, {"edema": 2}, "never saw"),
        (5, {"bili": -1}, "undefined"),
        (5, {"age": np.nan}, "missing"),
    ],
)
def test_curves_that_the_data_cannot_give_are_refused(times, at, message):
    with pytest.raises(smm.SmmissingError, match=message):
        smm.cox(STRATIFIED, PBC).fit("cc").survival(times, at)


def test_a_frame_gives_a_curve_for_each_row():
    fit = smm.cox(PRODUCT, SMALL).fit("cc")
    each = fit.survival([1.0, 0.5], SMALL)
    assert each.index[1] == (SMALL.x[0], SMALL.z[0], 0.5)
    assert_allclose(each.estimate.groupby("time").mean(), fit.survival([0.5, 1.0]).estimate)


def test_the_likelihood_ratio_test_of_imputations_is_near_the_wald_test():
    fit = smm.cox("Surv(time, event) ~ x + z + arm", without(cohort(600), "x")).fit(
        m=40, rng=0, cov_type="nonrobust"
    )
    assert fit.lr_test_terms().statistic["arm"] == pytest.approx(fit.tvalues["arm"] ** 2, rel=0.25)


def test_a_shift_and_the_bootstrap_reach_the_curves():
    model = smm.cox("Surv(time, event) ~ x + z", without(cohort(300), "x"))
    fit = model.fit(m=4, rng=0)
    assert (
        fit.shifted({"x": 1}).survival(1, {"x": 0}).estimate.item()
        > fit.survival(1, {"x": 0}).estimate.item() + 0.05
    )
    resampled = model.fit("cc", cov_type="bootstrap", resamples=60, rng=0)
    assert_allclose(resampled.bse, model.fit("cc").bse, 0.3)
    assert resampled.survival(1).equals(model.fit("cc").survival(1))


@pytest.mark.parametrize("model", [smm.cox, smm.aft])
def test_performance_corrects_the_c_index_for_optimism(model):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 5)), columns=list("abcde"))
    fit = model("Surv(time, event) ~ z + a + b + c + d + e", cohort(60).join(noise)).fit("cc")
    found = fit.performance(resamples=20, rng=0).to_frame().loc["C index"]
    assert found["apparent"] == pytest.approx(fit.concordance()["estimate"])
    assert 0.01 < found["optimism"] < 0.1


@pytest.mark.parametrize(("centres", "size"), [(160, 25), (40, 100)])
def test_imputation_is_unbiased_with_a_stratum_for_each_centre(centres, size):
    """Each centre's own Nelson-Aalen hazard cost 6% of the slope, and calibration added 4%."""
    formula, errors = "Surv(time, event) ~ x + z + strata(centre)", []
    for rng in map(np.random.default_rng, range(4)):
        n, centre = centres * size, np.arange(centres * size) // size
        level, shape = rng.normal(size=centres)[centre], rng.lognormal(0, 0.3, centres)[centre]
        z, end = rng.normal(size=n), rng.exponential(2, n)
        x = 0.6 * level + 0.3 * z + 1.3 * rng.normal(size=n)
        time = (rng.exponential(size=n) * np.exp(-0.5 * x - 0.3 * z - 0.7 * level)) ** shape
        full = pd.DataFrame(
            {"time": time.clip(max=end), "event": time < end, "x": x, "z": z, "centre": centre}
        )
        imputed = smm.cox(formula, full.assign(x=full.x.mask(rng.random(n) < 0.3))).fit(m=12, rng=0)
        errors.append(imputed.params["x"] - smm.cox(formula, full).fit("cc").params["x"])
    assert abs(np.mean(errors)) < 0.013
