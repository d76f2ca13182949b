import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

import smmissing as smm

OPTIONS = {"mi": {"m": 8, "rng": 0}, "bayes": {"draws": 400, "chains": 2, "rng": 0}}


def simulate(n, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + rng.normal(size=n)
    data = pd.DataFrame({"x": x, "z": z, "g": rng.choice(list("abc"), n), "d": rng.integers(2, size=n)})
    return data.assign(
        pos=np.exp(rng.normal(size=n)),
        w=rng.integers(1, 4, n),
        y=x + 0.5 * x**2 + z + (data.g == "b") + rng.normal(size=n),
        event=(rng.random(n) < expit(0.8 * x - 0.5 * z + 0.5 * (data.g == "b"))) * 1,
        count=rng.poisson(np.exp(0.3 * x + 0.2 * z)),
    )


def hide(data, name, logit, seed=1):
    return data.assign(
        **{name: data[name].mask(np.random.default_rng(seed).random(len(data)) < expit(logit))}
    )


FULL = simulate(400)
GAPS = hide(FULL, "x", -1 + 0.8 * FULL.z + 0.3 * FULL.y)


def by_prediction(result, data, name, low=None, high=None, weights=None):
    step = 1e-6 * data[name].abs() if low is None else None
    low, high, width = (data[name] - step, data[name] + step, 2 * step) if low is None else (low, high, 1)
    change = result.predict(data.assign(**{name: high})) - result.predict(data.assign(**{name: low}))
    return np.average(change / width, weights=weights)


@pytest.mark.parametrize("at", ["overall", "mean"])
@pytest.mark.parametrize("kind", ["dydx", "eyex", "dyex", "eydx"])
@pytest.mark.parametrize(("outcome", "family"), [("event", "Binomial"), ("count", "Poisson")])
def test_equals_statsmodels(outcome, family, kind, at):
    formula = f"{outcome} ~ x + z + d"
    theirs = (
        smf.glm(formula, FULL, family=getattr(sm.families, family)()).fit(tol=1e-12).get_margeff(at, kind)
    )
    ours = smm.glm(formula, FULL, family.lower()).fit("cc", cov_type="nonrobust").get_margeff(at, kind)
    pd.testing.assert_frame_equal(ours.summary_frame(), theirs.summary_frame(), rtol=1e-5)
    np.testing.assert_allclose(ours.margeff_cov, theirs.margeff_cov, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("method", ["cc", "ipw", "dr", "mi", "ml"])
def test_every_method_equals_statsmodels_on_complete_data(method):
    robust = {"cov_type": "HC0"} if method in ("ipw", "dr") else {"cov_type": "nonrobust"}
    theirs = smf.logit("event ~ x + d", FULL).fit(disp=0, **robust).get_margeff(dummy=True)
    ours = smm.glm("event ~ x + d", FULL, "binomial").fit(method, **robust).get_margeff(dummy=True)
    np.testing.assert_allclose(ours.margeff, theirs.margeff, rtol=1e-5)
    np.testing.assert_allclose(ours.margeff_se, theirs.margeff_se, rtol=1e-4)


def test_terms_move_together_and_respect_weights():
    formula = "event ~ x * C(g, Treatment('b')) + I(x**2) + bs(z, df=4) + np.log(pos):x"
    result = smm.glm(formula, FULL, "binomial", weights="w").fit("cc")
    found = result.get_margeff()
    for name in ("x", "z", "pos"):
        assert found.params[name] == pytest.approx(
            by_prediction(result, FULL, name, weights=FULL.w), rel=1e-5
        )
    contrast = by_prediction(result, FULL, "g", "b", "c", FULL.w)
    assert found.params["C(g, Treatment('b'))[T.c]"] == pytest.approx(contrast)
    assert found.wald_test_terms().table.loc["C(g, Treatment('b'))", "df_constraint"] == 2


def test_errors_match_a_numerical_gradient():
    result = smm.glm("count ~ x * g + I(x**2)", FULL, "poisson", exposure="pos").fit("cc")
    found, beta, columns = result.get_margeff(), result.estimates.params, []
    for j in range(len(beta)):
        beta[j] += 1e-6
        columns.append((result.get_margeff().margeff - found.margeff) / 1e-6)
        beta[j] -= 1e-6
    gradient = np.column_stack(columns)
    np.testing.assert_allclose(found.margeff_cov, gradient @ result.estimates.cov @ gradient.T, rtol=1e-3)
    assert found.params["x"] == pytest.approx(by_prediction(result, FULL, "x"), rel=1e-5)


def test_steps_give_contrasts_not_slopes():
    data = FULL.assign(k=FULL.x.round())
    result = smm.glm("y ~ k + I(k > 0) + np.where(z > 0, 1, 0)", data).fit("cc")
    found = result.get_margeff().params
    np.testing.assert_allclose(found[["k", "I(k > 0)[T.True]"]], result.params[["k", "I(k > 0)[T.True]"]])
    assert found["np.where(z > 0, 1, 0)[T.1]"] == pytest.approx(result.params.iloc[-1])
    result = smm.glm("y ~ I((k > 1) * k)", data).fit("cc")
    assert result.get_margeff().params["k"] == pytest.approx(result.params.iloc[1] * (data.k > 1).mean())
    result = smm.glm("y ~ I(k > 0) + I(k > 1)", data).fit("cc")
    np.testing.assert_allclose(result.get_margeff().params, result.params.iloc[1:].cumsum())


@pytest.mark.parametrize("method", ["ipw", "dr", "mi", "ml"])
def test_units_do_not_matter(method):
    formula = "y ~ x + I(x**2) + np.log(pos) + z"
    plain, scaled = (
        smm.glm(formula, data).fit(method, **OPTIONS.get(method, {})).get_margeff()
        for data in (GAPS, GAPS.assign(x=GAPS.x * 1e6, pos=GAPS.pos * 1e-8))
    )
    np.testing.assert_allclose(scaled.params * [1e6, 1e-8, 1], plain.params, rtol=1e-4)
    np.testing.assert_allclose(scaled.bse * [1e6, 1e-8, 1], plain.bse, rtol=1e-4)


def test_predictive_margins():
    result = smm.glm("event ~ x * g + z", FULL, "binomial").fit("cc")
    found = result.get_margeff(at={"x": [0, 1.5], "g": "b"})
    assert found.params["mean[x=1.5, g=b]"] == pytest.approx(result.predict(FULL.assign(x=1.5, g="b")).mean())
    assert found.t_test("mean[x=1.5, g=b] = mean[x=0, g=b]").effect[0] == pytest.approx(
        np.diff(found.params)[0]
    )
    slope = result.get_margeff(at={"g": "c"}, variables="x").params["x at g=c"]
    assert slope == pytest.approx(by_prediction(result, FULL.assign(g="c"), "x"), rel=1e-5)
    linear = smm.glm("y ~ x + z", FULL).fit("cc").get_margeff(at={}, unconditional=True)
    assert linear.bse["mean"] == pytest.approx(FULL.y.sem(), rel=0.01)


def test_imputations_are_pooled_by_rubins_rules():
    result = smm.glm("event ~ x + z", GAPS, "binomial").fit(
        "mi", m=5, rng=0, cov_type="nonrobust", delta={"x": 0.5}
    )
    each = [smf.logit("event ~ x + z", data).fit(disp=0).get_margeff() for data in result.imputations]
    values, variances = np.array([e.margeff for e in each]), np.array([e.margeff_se**2 for e in each])
    found = result.get_margeff()
    np.testing.assert_allclose(found.margeff, values.mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose(
        found.bse**2, variances.mean(axis=0) + 1.2 * values.var(axis=0, ddof=1), rtol=1e-3
    )


@pytest.mark.parametrize("method", ["ipw", "dr", "mi", "ml"])
def test_recovers_the_population_under_missing_at_random(method):
    full = simulate(4000, seed=2)
    data = hide(full, "x", -0.5 + full.z + 0.5 * (full.g == "b"))
    model = smm.glm("y ~ x + I(x**2) + z + g", data)
    found = model.fit(method, **OPTIONS.get(method, {})).get_margeff(unconditional=True)
    assert abs(found.params["x"] - 1) < 3 * found.bse["x"] < 0.15
    assert model.fit("cc").get_margeff().params["x"] < 0.88


def test_weighted_margin_is_the_weighted_mean_of_the_outcome():
    data = hide(FULL, "x", -0.5 + 0.5 * FULL.z)
    result = smm.glm("y ~ x + z", data).fit("ipw", response="y + z", cov_type="HC0")
    found = result.get_margeff(at={})
    mean = smm.glm("I(y + 0 * x) ~ 1", data).fit("ipw", response="y + z", cov_type="HC0")
    assert found.params["mean"] == pytest.approx(np.average(data.y, weights=result.weights))
    assert found.bse["mean"] == pytest.approx(mean.bse["Intercept"])


@pytest.mark.parametrize("method", ["dr", "mi", "ml", "bayes"])
@pytest.mark.filterwarnings("ignore::smmissing.errors.ConvergenceWarning")
def test_mean_of_a_complete_outcome_keeps_its_own_error(method):
    # The margin is nearly the outcome's mean, so the errors of coefficients and covariates must cancel.
    data = hide(FULL.assign(y=3 * FULL.x + FULL.z + FULL.pos.map(np.log)), "x", -0.5 + 0.5 * FULL.z)
    result = smm.glm("y ~ x + z", data).fit(method, **{**OPTIONS, "mi": {"m": 30, "rng": 0}}.get(method, {}))
    found = pickle.loads(pickle.dumps(result)).get_margeff(at={}, unconditional=True)
    assert found.params["mean"] == pytest.approx(data.y.mean(), abs=0.03)
    assert found.bse["mean"] == pytest.approx(data.y.sem(), rel=0.06)
    if method in ("mi", "ml", "bayes"):
        assert result.get_margeff(at={}).bse["mean"] == pytest.approx(1 / np.sqrt(len(data)), rel=0.25)


@pytest.mark.filterwarnings("ignore::smmissing.errors.ConvergenceWarning")
def test_posterior_margins_follow_the_draws():
    data = hide(FULL, "event", FULL.z - 1)
    result = smm.glm("event ~ x + z", data, "binomial").fit("bayes", **OPTIONS["bayes"])
    expected = result.get_prediction(data.assign(x=2.0)).draws.mean()
    found = result.get_margeff(at={"x": 2})
    np.testing.assert_allclose(found.draws.iloc[:, 0], expected)
    np.testing.assert_allclose(found.conf_int().iloc[0], expected.quantile([0.025, 0.975]))


@pytest.mark.parametrize("method", ["cc", "ipw", "mi"])
def test_bootstrap_errors_are_near_the_analytic_ones(method):
    model, seed = smm.glm("y ~ x + I(x**2) + z", GAPS), {"m": 100, "rng": 0} if method == "mi" else {}
    plain = model.fit(method, **seed).get_margeff()
    resampled = model.fit(method, cov_type="bootstrap", resamples=60, rng=0).get_margeff()
    np.testing.assert_allclose(resampled.params, plain.params, atol=0.04)
    np.testing.assert_allclose(resampled.bse, plain.bse, rtol=0.35)


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_clusters_and_weights_in_the_stacked_errors(method):
    formula, singles = "event ~ x + z + g", np.arange(len(GAPS))
    # Default models are shrunk by the number of rows, which repeating rows changes.
    named = {"response": "event + z + g"} | ({"working": {"x": "event + z + g"}} if method == "dr" else {})
    rows, clusters = (
        smm.glm(formula, GAPS, "binomial", weights="w", groups=groups).fit(method, **named).get_margeff()
        for groups in (None, singles)
    )
    np.testing.assert_allclose(clusters.params, rows.params)
    np.testing.assert_allclose(clusters.bse, rows.bse, rtol=0.01)
    repeated = smm.glm(formula, GAPS.loc[GAPS.index.repeat(GAPS.w)], "binomial").fit(method, **named)
    np.testing.assert_allclose(
        repeated.get_margeff().params, rows.params, atol=1e-6 if method == "ipw" else 0.01
    )


@pytest.mark.parametrize("method", ["cc", "ipw", "dr", "mi"])
def test_gee_averages_over_scheduled_visits(method):
    trial = smm.datasets.load("btheb")
    model = smm.gee("bdi ~ bdi_pre + treatment * month", trial, groups="id", time="month")
    result = model.fit(method, **OPTIONS.get(method, {}))
    rows = trial.dropna(subset="bdi") if method == "cc" else trial
    found = result.get_margeff(unconditional=True)
    assert found.params["month"] == pytest.approx(by_prediction(result, rows, "month"), rel=1e-5)
    assert found.params["treatment[T.TAU]"] == pytest.approx(
        by_prediction(result, rows, "treatment", "BtheB", "TAU")
    )


def test_heckman_averages_over_selected_and_unselected_rows():
    mroz = smm.datasets.load("mroz")
    result = smm.heckman("lwage ~ educ + exper + I(exper**2)", "educ + exper + age + kidslt6", mroz).fit()
    slope = result.params["exper"] + 2 * result.params.iloc[-1] * mroz.exper.mean()
    assert result.get_margeff().params["exper"] == pytest.approx(slope)


def test_single_imputation_and_missing_outcomes_use_every_row():
    result = smm.glm("event ~ x + g", GAPS, "binomial").fit("mean")
    assert result.get_margeff(at={}).params["mean"] == pytest.approx(GAPS.event.mean())
    result = smm.glm("event ~ x + z", hide(FULL, "event", FULL.z), "binomial").fit("cc")
    assert result.get_margeff(at={}).params["mean"] == pytest.approx(result.predict().mean())


def test_bad_requests():
    result = smm.glm("y ~ np.log(pos) + g + np.sqrt(count) + I(z - z.mean())", FULL).fit("cc")
    for options, error, text in [
        ({"variables": "np.log(pos)"}, smm.FormulaError, "raw columns"),
        ({"variables": "z"}, smm.FormulaError, "center"),
        ({"variables": "count"}, smm.DataError, "no slope"),
        ({"at": {"pos": -1}}, smm.DataError, "undefined at pos=-1"),
        ({"at": {"g": "d"}}, smm.DataError, "no level 'd'"),
        ({"at": {"pos": range(1, 3000)}}, smm.SizeLimitError, "limit"),
        ({"at": "mode"}, ValueError, "dict"),
    ]:
        with pytest.raises(error, match=text):
            result.get_margeff(**options)
    with pytest.raises(TypeError, match=r"smm\.glm"):
        smm.mvn(FULL[["x", "z"]]).fit().get_margeff()
