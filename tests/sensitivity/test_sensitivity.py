import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import smmissing as smm
from smmissing.errors import DataError, FormulaError
from smmissing.joint.sampling.shift import full_conditional
from tests import trials


def trial(family="gaussian", n=400, shift=0.0, seed=0):
    """Rows of the second arm that lack y have their linear predictor moved by `shift`."""
    rng = np.random.default_rng(seed)
    z, arm = rng.normal(size=n), rng.integers(2, size=n)
    lacks = rng.random(n) < expit(-0.8 + 0.5 * z)
    eta = 0.2 + 0.7 * arm + 0.4 * z + shift * lacks * arm
    y = {
        "gaussian": lambda: eta + rng.normal(size=n),
        "binomial": lambda: rng.binomial(1, expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negative_binomial": lambda: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, n)),
    }[family]()
    full = pd.DataFrame({"y": y * 1.0, "arm": arm, "z": z})
    return full, full.assign(y=full.y.mask(lacks))


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_zero_shift_is_the_ordinary_fit_and_shifts_reuse_the_draws(family):
    model = smm.glm("y ~ arm + z", trial(family)[1], family)
    plain = model.fit(rng=3)
    assert model.fit(rng=3, delta={"y": 0}).to_frame().equals(plain.to_frame())
    shifted = model.fit(rng=3, delta={"y": {"arm == 1": -1}})
    again = pickle.loads(pickle.dumps(plain)).shifted({"y": -1.0 * model.source.frame.arm})
    assert again.to_frame().equals(shifted.to_frame())
    change = shifted.imputations[2].y - plain.imputations[2].y
    assert (change[model.source.frame.arm == 0] == 0).all() and change.max() == 0 > change.min()
    refits = [smm.glm("y ~ arm + z", frame, family).fit("cc").params for frame in shifted.imputations]
    np.testing.assert_allclose(np.mean(refits, axis=0), shifted.params, atol=1e-4)
    assert "by -1 where arm == 1" in str(shifted) and "not at random" in str(shifted)


@pytest.mark.parametrize(
    ("family", "shift"),
    [("gaussian", -1.5), ("binomial", -1.5), ("binomial", 1.5), ("poisson", -1), ("negative_binomial", 0.7)],
)
def test_the_true_shift_recovers_the_truth(family, shift):
    full, data = trial(family, 12000, shift)
    truth = smm.glm("y ~ arm + z", full, family).fit("cc")
    plain = smm.glm("y ~ arm + z", data, family).fit(m=5, rng=0)
    shifted = plain.shifted({"y": {"arm == 1": shift}})
    assert abs(shifted.params - truth.params)["arm"] < 2 * truth.bse["arm"]
    assert abs(plain.params - truth.params)["arm"] > 6 * truth.bse["arm"]
    assert shifted.bse["arm"] == pytest.approx(truth.bse["arm"], rel=0.6)


def test_a_level_of_a_covariate_moves_by_its_full_conditional_odds():
    rng, n = np.random.default_rng(1), 12000
    z, lacks = rng.normal(size=n), rng.random(n) < 0.4
    # Among the rows that lack g, the odds of "b" are e times higher given both y and z.
    effect = np.array([0.0, 1.0, -0.5])
    level = (np.c_[np.zeros(n), 0.5 * z + lacks, -z] + rng.gumbel(size=(n, 3))).argmax(axis=1)
    data = pd.DataFrame({"y": effect[level] + rng.normal(size=n), "z": z, "g": np.array(list("abc"))[level]})
    result = smm.glm("y ~ g + z", data.assign(g=data.g.mask(lacks))).fit(m=4, rng=0, models={"g": "z"})
    run = result.unpooled.run
    probabilities = full_conditional(run.model, 0, run.draws[0].state)[1]
    direct = np.exp(np.c_[0 * z, 0.5 * z, -z] - (data.y.to_numpy()[:, None] - effect) ** 2 / 2)[lacks]
    assert np.abs(probabilities.T - direct / direct.sum(axis=1, keepdims=True)).mean() < 0.04
    for amount in (-1, 1):
        drawn = result.shifted({"g[b]": amount}).imputations[0].g[lacks]
        tilted = probabilities * np.exp([[0], [amount], [0]])
        expected = (tilted / tilted.sum(axis=0)).mean(axis=1)
        np.testing.assert_allclose(drawn.value_counts(normalize=True).sort_index(), expected, atol=0.02)


def test_a_two_valued_covariate_and_a_cluster_level_one():
    rng = np.random.default_rng(2)
    cluster = np.repeat(np.arange(300), 4)
    w = np.where(rng.random(300) < 0.4, np.nan, rng.integers(1, 3, 300))[cluster]
    data = pd.DataFrame({"w": w, "y": rng.normal(size=1200) + rng.normal(size=300)[cluster], "c": cluster})
    result = smm.glm("y ~ w", data, groups="c").fit(m=200, rng=0)
    before, after = (r.imputations.imputed("w") for r in (result, result.shifted({"w": 1.5})))
    # Each cluster's log-odds move by 1.5. They differ, so those of the pooled share move a little less.
    assert logit((after == 2).to_numpy().mean()) - logit((before == 2).to_numpy().mean()) == pytest.approx(
        1.5, abs=0.2
    )
    assert (after.groupby(cluster[after.index]).nunique() == 1).all().all()


def test_scales_of_a_transformed_outcome():
    data = trial()[1].assign(y=lambda d: np.exp(d.y))
    result = smm.glm("np.log(y) ~ arm + z", data).fit(m=3, rng=0)
    plain = result.imputations.imputed("y")
    np.testing.assert_allclose(result.shifted({"y": 2}).imputations.imputed("y"), plain + 2)
    np.testing.assert_allclose(result.shifted({"np.log(y)": 1}).imputations.imputed("y"), plain * np.e)
    with pytest.raises(DataError, match=r"outside the range.*np.log\(y\)"):
        result.shifted({"y": -2})


def test_rows_that_are_empty_count_under_a_shift():
    data = trial()[1]
    model = smm.glm("y ~ 1", data)
    plain, shifted = model.fit(rng=0), model.fit(rng=0, delta={"y": 2})
    assert model.fit(rng=0, delta={"y": 0}).to_frame().equals(plain.to_frame())
    assert plain.shifted({"y": 2}).to_frame().equals(shifted.to_frame())
    expected = data.y.mean() + 2 * data.y.isna().mean()
    assert shifted.params.iloc[0] == pytest.approx(expected, abs=4 * shifted.mcse.iloc[0])
    tipping = smm.tipping_point(plain, "Intercept", "y")
    assert tipping.sign == smm.tipping_point(model, "Intercept", "y", rng=0).sign
    assert tipping.sign == pytest.approx(-data.y.mean() / data.y.isna().mean(), rel=0.1)


def test_a_blank_row_needs_no_weight():
    data = trial()[1].assign(w=1.0)
    result = smm.glm("y ~ 1", data.reindex(range(401)), weights="w").fit(rng=0)
    assert result.params.iloc[0] == pytest.approx(data.y.mean())


def test_bad_shifts():
    data = trial()[1].assign(g=[None, "a", "b", "c"] * 100, x=[np.nan, 1.0, 2.0, 4.0, 3.0] * 80)
    model = smm.glm("y ~ arm + g + np.log(x)", data)
    for delta, message in [({"arm": 1}, "imputes no value"), ({"g": 1}, r"g\[c\]"), ({"x": -3}, "outside")]:
        with pytest.raises(DataError, match=message):
            model.fit(m=2, rng=0, delta=delta)
    with pytest.raises(TypeError, match="dict"):
        model.fit(delta=1)


def test_linear_curve_and_tipping_values_are_exact():
    result = smm.glm("y ~ arm + z", trial()[1]).fit(rng=0)
    tipping = smm.tipping_point(result, "arm", "y", subgroup="arm == 1")
    assert len(tipping.table) == 25 and tipping.table["shift"].min() < tipping.sign < tipping.significance < 0
    for _, row in tipping.table.iloc[::8].iterrows():
        exact = result.shifted({"y": {"arm == 1": row["shift"]}}).to_frame().loc["arm"]
        np.testing.assert_allclose(row[["estimate", "conf_low"]], exact[["estimate", "conf_low"]], atol=1e-4)
    assert result.shifted({"y": {"arm == 1": tipping.significance}}).pvalues["arm"] == pytest.approx(
        0.05, 1e-3
    )
    assert result.shifted({"y": {"arm == 1": tipping.sign}}).params["arm"] == pytest.approx(0, abs=1e-6)
    assert f"significance is lost at {tipping.significance:.4g}" in " ".join(str(tipping).split())
    assert pickle.loads(pickle.dumps(tipping)).table.equals(tipping.table)


def test_units_null_values_and_results_that_are_not_significant():
    data = trial()[1]

    def tip(frame, term):
        return smm.tipping_point(smm.glm("y ~ arm + z", frame), term, "y", subgroup="arm == 1", rng=0)

    plain = tip(data, "arm")
    assert tip(data.assign(y=data.y * 1e-6), "arm").sign == pytest.approx(plain.sign * 1e-6, rel=1e-4)
    null = plain.at_zero["estimate"] - 0.1
    near = tip(data, f"arm = {null}")
    assert near.table["shift"].min() < near.sign < 0 < near.significance < near.table["shift"].max()
    assert "gained" in str(near)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_discrete_curves_are_within_monte_carlo_error_of_exact_ones(family):
    result = smm.glm("y ~ arm + z", trial(family, 1000)[1], family).fit(rng=0)
    quick, exact = (
        smm.tipping_point(
            result, "arm", "y", subgroup="arm == 1", grid=np.linspace(-3, 1, 9), exact=is_exact
        ).table
        for is_exact in (False, True)
    )
    assert exact.estimate[0] == pytest.approx(result.shifted({"y": {"arm == 1": -3}}).params["arm"])
    assert ((quick.conf_low - exact.conf_low).abs() / exact.std_error).max() < 0.2


def test_two_dimensions():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    result = smm.glm("y ~ arm + z", trial()[1]).fit(rng=0)
    tipping = smm.tipping_point(result, "arm", "y", by="arm", points=11)
    assert len(tipping.table) == 121
    second, first = next(iter(tipping.significance.dropna().items()))
    assert result.shifted({"y": {"arm == 0": first, "arm == 1": second}}).pvalues["arm"] == pytest.approx(
        0.05, 0.01
    )
    assert tipping.plot().axes[0].get_ylabel() == "Shift in y where arm == 1"
    curve = smm.tipping_point(result, "arm", "y", subgroup="arm == 1")
    assert tipping.tipping.loc["shift[arm == 1]", "significance"] == pytest.approx(curve.significance, 1e-3)
    assert len(curve.plot().axes[0].get_legend().get_texts()) == 5
    pyplot.close("all")


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_tilts(method):
    model = smm.glm("y ~ arm + z", trial()[1])
    tipping = smm.tipping_point(model, "arm = 0.3", "y", method=method, subgroup="arm == 1")
    at_tip = model.fit(method, delta={"y": {"arm == 1": tipping.significance}})
    assert at_tip.conf_int().loc["arm", 0] == pytest.approx(0.3, abs=0.001)
    assert tipping.at_zero["estimate"] == pytest.approx(model.fit(method).params["arm"])


def test_a_fixed_selection_coefficient():
    model = smm.glm("y ~ arm + z", trial()[1])
    tipping = smm.tipping_point(model, "Intercept", "y", method="ml")
    at_tip = model.fit("ml", selection={"y": "y + arm + z"}, fixed={"y": {"y": tipping.sign}})
    assert at_tip.params["Intercept"] == pytest.approx(0, abs=0.002)
    assert tipping.at_zero["estimate"] == pytest.approx(model.fit("ml").params["Intercept"], abs=1e-5)


def test_repeated_measures():
    model = smm.gee("bdi ~ bdi_pre + treatment", smm.datasets.load("btheb"), groups="id", time="month")
    result, arm = model.fit(m=6, rng=0), "treatment == 'TAU'"
    tipping = smm.tipping_point(result, "treatment", "bdi", subgroup=arm)
    assert result.shifted({"bdi": {arm: tipping.sign}}).params["treatment[T.TAU]"] == pytest.approx(
        0, abs=1e-3
    )


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (smm.mmrm, {"method": "conditional_mean", "assume": "jump_to_reference", "reference": {"arm": 0}}),
        (
            smm.mmrm,
            {"method": "mi", "m": 3, "rng": 0, "assume": "jump_to_reference", "reference": {"arm": 0}},
        ),
        (smm.mmrm, {"method": "ipw"}),
        (smm.gee, {"method": "ipw"}),
    ],
)
def test_the_last_visits_difference_from_any_fit(make, options):
    def last(fit):
        return fit.contrasts("arm").loc[3]

    model = make("y ~ x + arm * C(visit)", trials.trial(100), **trials.LAYOUT)
    # Weights only move the mean within the range of the observed outcomes, and cannot reach 0.4.
    null = 0.75 if options["method"] == "ipw" else 0.4
    tipping = smm.tipping_point(model.fit(**options), last, "y", subgroup="arm == 1", null=null)
    at_tip = last(model.fit(**options, delta={"y": {"arm == 1": tipping.significance}})).iloc[0]
    assert at_tip["conf_low"] == pytest.approx(null, abs=0.02)
    assert ("jump to reference" in " ".join(str(tipping).split())) == ("assume" in options)


def test_a_tipping_point_that_was_not_reached_is_refused_as_a_delta():
    model = smm.gee("y ~ x + arm * C(visit)", trials.trial(100), **trials.LAYOUT)
    with pytest.raises(smm.DataError, match="delta must be finite"):
        model.fit("ipw", delta={"y": {"arm == 1": np.nan}})


def test_a_responder_rate():
    data = trials.trial(200)
    result = smm.gee("y ~ x + arm * C(visit)", data, **trials.LAYOUT).fit(m=4, rng=0)

    def gain(fit):
        return fit.responders("y > x", "arm").loc[3, "1 - 0"]

    rates = [
        frame.query("visit == 3").eval("r = y > x").groupby("arm").r.mean() for frame in result.imputations
    ]
    assert gain(result)["estimate"] == pytest.approx(np.mean([rate[1] - rate[0] for rate in rates]))
    tipping = smm.tipping_point(result, gain, "y", subgroup="arm == 1")
    assert abs(gain(result.shifted({"y": {"arm == 1": tipping.significance}}))["conf_low"]) < 0.02


def test_a_ratio_and_a_margin():
    data = trial("binomial", 1000)[1]
    model = smm.ate("y ~ z", "arm ~ z", data, "binomial")
    tipping = smm.tipping_point(
        model, lambda fit: fit.effects().loc["risk ratio"], "y", method="ipw", subgroup="arm == 1"
    )
    at_tip = model.fit("ipw", delta={"y": {"arm == 1": tipping.significance}}).effects()
    assert tipping.null == 1 and at_tip.conf_low["risk ratio"] == pytest.approx(1, abs=0.002)
    model = smm.glm("y ~ arm + z", data, "binomial")
    tipping = smm.tipping_point(
        model, lambda fit: fit.get_margeff(variables="arm"), "y", method="ipw", subgroup="arm == 1"
    )
    at_tip = model.fit("ipw", delta={"y": {"arm == 1": tipping.significance}}).get_margeff(variables="arm")
    assert at_tip.pvalues["arm"] == pytest.approx(0.05, abs=0.002)
    with pytest.raises(FormulaError, match="2 rows"):
        smm.tipping_point(model, lambda fit: fit.get_margeff(), "y", method="ipw")


def test_a_search_that_finds_nothing_says_where_it_stopped():
    data = trial(n=1000)[0]
    data.loc[:5, "y"] = np.nan
    tipping = smm.tipping_point(smm.glm("y ~ arm + z", data), "arm", "y", rng=0)
    assert np.isnan(tipping.significance) and "widened to its limit" in str(tipping)
    model = smm.glm("np.log(y) ~ arm + z", trial()[1].assign(y=lambda d: d.y + 8))
    assert "outside the range" in " ".join(smm.tipping_point(model, "Intercept", "y", rng=0).notes)


def test_bad_tipping_requests():
    model = smm.glm("y ~ arm + C(z > 0) * arm", trial()[1])
    with pytest.raises(FormulaError, match="Cannot read"):
        smm.tipping_point(model, "dose", "y")
    with pytest.raises(DataError, match="two values"):
        smm.tipping_point(model, "arm", "y", by="z")
    with pytest.raises(TypeError, match="reuses only"):
        smm.tipping_point(model.fit("cc"), "arm", "y")
    with pytest.raises(ValueError, match="method must be"):
        smm.tipping_point(model, "arm", "y", method="cc")
