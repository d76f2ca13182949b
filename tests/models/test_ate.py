"""Average treatment effects."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.optimize import approx_fprime
from scipy.special import expit, logit, softmax

import smmissing as smm
from smmissing.errors import DataError, FormulaError, IdentificationError


def study(n, seed=0):
    """The effect is 1 + x / 2, and treatment depends on x and z."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + 0.87 * rng.normal(size=n)
    a = (rng.random(n) < expit(-0.3 + 0.7 * x - 0.4 * z)) * 1
    full = 1 + x + 0.5 * z + a * (1 + x / 2) + rng.normal(size=n)
    y = np.where(rng.random(n) < expit(-1.5 + 0.7 * x + 0.4 * a), np.nan, full)
    return pd.DataFrame(
        {"y": y, "full": full, "x": x, "z": z, "a": a, "u": rng.random(n), "w": 1 + rng.random(n)}
    )


DATA = study(500)


def fit(data=DATA, method="dr", outcome="y ~ x + z", treatment="a ~ x + z", model=None, **options):
    return smm.ate(outcome, treatment, data, **(model or {})).fit(method, **options)


def assert_same(first, second, scale=1.0):
    np.testing.assert_allclose(first.params * scale, second.params, rtol=1e-6)
    np.testing.assert_allclose(first.bse * scale, second.bse, rtol=1e-6)


@pytest.mark.parametrize(("estimand", "arms"), [("ATE", 2), ("ATT", 2), ("ATO", 2), ("ATE", 3), ("ATO", 3)])
@pytest.mark.parametrize("kind", ["dr", "normalised", "horvitz-thompson"])
def test_sandwich_matches_numerical_stack(kind, estimand, arms):
    data = DATA.assign(cluster=np.arange(500) // 5, a=DATA.a + (arms - 2) * (DATA.u < 0.4))
    options = {} if kind == "dr" else {"method": "ipw", "normalize": kind == "normalised"}
    options |= {"model": {"weights": "w", "groups": "cluster"}, "treatment": "C(a) ~ x + z"}
    result = fit(data, estimand=estimand, response="a + x", cov_type="HC0", **options)
    X, Z = (np.column_stack([np.ones(500), data[names]]) for names in (["x", "z"], ["a", "x"]))
    is_in, seen, y = np.eye(arms)[data.a], data.y.notna().to_numpy(), data.y.fillna(0).to_numpy()

    def scores(theta):
        treatment, (response,), outcome = np.split(theta[:-arms].reshape(-1, 3), [arms - 1, arms])
        e, p = softmax(np.c_[np.zeros(500), X @ treatment.T], axis=1), expit(Z @ response)
        h = {"ATE": 1, "ATT": e[:, 1], "ATO": 1 / (1 / e).sum(axis=1)}[estimand]
        target = {"ATE": 1, "ATT": is_in[:, 1], "ATO": (h / (e * is_in).sum(axis=1)) ** 2}[estimand]
        parts, means = [*(X * (is_in - e)[:, [k]] for k in range(1, arms)), Z * (seen - p)[:, None]], []
        for arm, mean in enumerate(theta[-arms:]):
            own, fitted = seen * is_in[:, arm], X @ outcome[arm]
            m = {"dr": fitted, "normalised": mean, "horvitz-thompson": 0}[kind]
            parts.append(X * (own * (y - fitted))[:, None])
            means.append(own / p / e[:, arm] * h * (y - m) + target * (m - mean))
        return np.column_stack(parts + means) * data.w.to_numpy()[:, None]

    theta = np.zeros(7 * arms)
    for _ in range(8):
        jacobian = approx_fprime(theta, lambda t: scores(t).sum(axis=0))
        theta -= np.linalg.solve(jacobian, scores(theta).sum(axis=0))
    contrast = np.vstack([np.eye(arms)[1:] - np.eye(arms)[0], np.eye(arms)])
    influence = contrast @ np.linalg.solve(jacobian, scores(theta).reshape(100, 5, -1).sum(axis=1).T)[-arms:]
    np.testing.assert_allclose(result.params, contrast @ theta[-arms:], atol=1e-7)
    np.testing.assert_allclose(result.bse, np.sqrt((influence**2).sum(axis=1) * 100 / 99), rtol=1e-5)
    np.testing.assert_allclose(result.treatment_results.params, theta[: 3 * arms - 3], atol=1e-6)
    np.testing.assert_allclose(result.response_results.params, theta[3 * arms - 3 : 3 * arms], atol=1e-6)
    assert result.params.index[0] == estimand + "[1]" * (arms > 2)


def test_overlap_weights_balance_exactly_where_positivity_fails():
    data = DATA.assign(a=DATA.u < expit(8 * DATA.x))
    result = fit(data, "ipw", "full ~ x + z", estimand="ATO")
    assert result.balance().smd_after.abs().max() < 1e-6 and result.weights.max() < 1


def test_several_treatments_with_an_incomplete_confounder_and_treatment():
    data = study(1500, 3).assign(
        g=lambda d: np.where(d.a == 1, np.where(d.w > 1.5, "high", "low"), "control")
    )
    data["event"] = data.full + (data.g == "high") > 2
    options = {"outcome": "event ~ x + z", "treatment": "g ~ x + z", "model": {"family": "binomial"}}
    full = fit(data, **options)
    result = fit(
        data.assign(z=data.z.mask(data.u < 0.2), g=data.g.mask(data.u > 0.95)), m=12, rng=0, **options
    )
    assert list(result.params.index[:3]) == ["ATE[high]", "ATE[low]", "mean[control]"]
    assert ((result.params - full.params).abs() < full.bse).all()
    ratio = result.effects().estimate["low", "risk ratio"]
    assert ratio == pytest.approx(result.params["mean[low]"] / result.params["mean[control]"])
    np.testing.assert_allclose(result.propensity.sum(axis=1), 1)
    each = [fit(frame, **options).balance() for frame in result.imputations]
    pd.testing.assert_frame_equal(result.balance(), sum(each) / len(each))
    assert "high, risk ratio" in str(result) and result.treatment_results.m == 12


def test_complete_cases_are_the_fit_of_the_complete_rows():
    data = DATA.assign(z=DATA.z.mask(DATA.u < 0.2))
    result = fit(data, "cc", estimator="ipw")
    assert_same(result, fit(data.dropna(), "ipw"))
    assert (result.weights > 0).equals(data.notna().all(axis=1))


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_the_true_selection_coefficient_removes_the_bias(method):
    data = study(20_000, 4)
    data["y"] = data.full.where(data.u < expit(1.8 - 0.5 * data.full + 0.3 * data.x))
    truth, shifted = fit(data, method, "full ~ x + z"), fit(data, method, delta={"y": -0.5})
    assert ((shifted.params - truth.params).abs() < 2 * shifted.bse).all()
    assert abs(fit(data, method).params["mean[1]"] - truth.params["mean[1]"]) > 0.1


def test_hc3_of_a_randomised_trial_is_the_regressions():
    expected = smf.ols("full ~ a", DATA).fit(cov_type="HC3")
    result = fit(method="ipw", outcome="full ~ 1", treatment="a ~ 1")
    np.testing.assert_allclose(result.bse[:2], expected.bse[::-1])


@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
def test_either_model_may_be_wrong(estimand):
    data = study(30_000, 1)
    truth = 1 + data.x[data.a >= (estimand == "ATT")].mean() / 2

    def error(**options):
        result = fit(data, estimand=estimand, **options)
        return abs(result.params.iloc[0] - truth) / result.bse.iloc[0]

    assert max(error(method="ipw"), error(outcome="y ~ z"), error(treatment="a ~ z", response="1")) < 3
    assert error(outcome="y ~ z", treatment="a ~ z") > 10


@pytest.mark.parametrize("options", [{}, {"method": "ipw"}, {"response": "a + x"}])
def test_incomplete_confounders_are_imputed(options):
    data = study(6000, 2)
    data["z"] = data.z.mask(data.u < expit(data.y.fillna(0) - 2))
    data["a"] = data.a.mask(data.index % 20 == 0)
    result = fit(data, m=5, rng=0, **options)
    assert result.nobs == 6000
    assert ((result.params - [1, 1, 2]).abs() < 3 * result.bse).all()
    assert abs(fit(data.dropna()).params["mean[0]"] - 1) > 0.2
    assert "a:z" in result.description.helpers["Model for y"]
    assert result.balance().smd_after.abs().max() < 0.15
    assert not result.imputations[0][["a", "z"]].isna().any().any()


def test_delta_shifts_the_missing_outcomes():
    result = fit(method="mi", treatment="a ~ 1", outcome="y ~ 1", delta={"y": {"a == 1": -1}}, m=3, rng=0)
    change = result.params - result.shifted(None).params
    assert change["ATE"] == pytest.approx(-DATA.y[DATA.a == 1].isna().mean())


def test_ratios_have_intervals_on_the_log_scale():
    data = DATA.assign(event=DATA.full > 2)
    table = fit(data, "ipw", "event ~ 1", "a ~ 1", {"family": "binomial"}, cov_type="HC0").effects()
    risks, sizes = data.groupby("a").event.mean(), data.a.value_counts().sort_index()
    half = 1.959964 * np.sqrt(
        [((1 - risks) / (risks * sizes)).sum(), (1 / (risks * (1 - risks) * sizes)).sum()]
    )
    centre = np.array([np.log(risks).diff()[1], logit(risks).diff()[1]])
    expected = np.exp([centre, centre - half, centre + half]).T
    np.testing.assert_allclose(
        table.loc[["risk ratio", "odds ratio"], ["estimate", "conf_low", "conf_high"]], expected, rtol=1e-6
    )


@pytest.mark.parametrize("method", ["dr", "ipw"])
def test_codings_and_units_change_nothing(method):
    expected = fit(method=method)
    for a in (DATA.a == 1, DATA.a.map({0: "control", 1: "drug"})):
        assert_same(expected, fit(DATA.assign(a=a).convert_dtypes(), method, "y ~ a * x + z"))
    assert_same(
        expected,
        fit(DATA.assign(dose=DATA.a * DATA.w), method, "y ~ I(dose > 0) + x + z", "I(dose > 0) ~ x + z"),
    )
    assert_same(expected, fit(method=method, outcome="y ~ x + z + I(a * x)", response="a * (x + z)"))
    assert_same(expected, fit(DATA.assign(y=DATA.y * 1e-6, x=DATA.x * 1e9 + 1e12), method), 1e-6)
    shuffled = DATA.reindex(range(505)).sample(frac=1, random_state=0)
    result = fit(shuffled, method, model={"weights": pd.Series(100.0, range(505))})
    assert_same(expected, result)
    pd.testing.assert_series_equal(result.propensity, expected.propensity.reindex(shuffled.index))
    assert pickle.loads(pickle.dumps(result)).summary().as_text() == result.summary().as_text()


def test_bootstrap_agrees_with_the_sandwich():
    np.testing.assert_allclose(fit(cov_type="bootstrap", resamples=100, rng=0).bse, fit().bse, rtol=0.2)


def test_diagnostics():
    result = fit(study(3000), outcome="full ~ x + z")
    balance, overlap = result.balance(), result.overlap()
    assert balance.smd_before["x"] > 0.3 > 0.08 > balance.smd_after.abs().max()
    assert overlap.rows.sum() == 3000
    assert overlap.largest_weight.max() == result.weights.max()
    assert result.plot_overlap().axes[0].get_xlabel() == "Fitted probability of treatment"
    assert len(result.plot_balance().axes[0].get_yticks()) == 2


def test_a_stratum_of_controls_bars_only_the_overall_effect():
    data = DATA.assign(g=(DATA.a == 0) & (DATA.u < 0.3))
    options = {"method": "ipw", "outcome": "full ~ 1", "estimand": "ATT", "cov_type": "HC0"}
    assert_same(fit(data[~data.g], **options), fit(data, treatment="a ~ x + z + g", **options))
    with pytest.raises(IdentificationError, match=r"Positivity fails.*g.*all untreated"):
        fit(data, treatment="a ~ x + z + g")


@pytest.mark.parametrize(
    ("change", "options", "error", "match"),
    [
        (lambda d: d.assign(a=d.a + 1), {}, DataError, "Name the treated"),
        (lambda d: d.assign(a=1), {}, DataError, "two levels"),
        (lambda d: d.assign(a=d.u < expit(8 * d.x)), {}, IdentificationError, "Positivity"),
        (lambda d: d.assign(a=d.x > 0), {}, IdentificationError, "Positivity"),
        (lambda d: d.assign(y=d.y.mask(d.a == 1)), {}, IdentificationError, "Positivity"),
        (lambda d: d.assign(z=2 * d.x), {}, IdentificationError, "collinear"),
        (lambda d: d.assign(w=-d.w), {"model": {"weights": "w"}}, DataError, "negative"),
        (lambda d: d, {"treatment": "a ~ x + y"}, FormulaError, "'y'"),
        (lambda d: d, {"response": "y"}, FormulaError, "delta="),
        (
            lambda d: d,
            {"outcome": "y ~ u", "treatment": "I(u > 0.5) ~ x"},
            FormulaError,
            "varies within an arm",
        ),
        (lambda d: d.assign(a=d.x > 0), {"estimand": "ATO"}, IdentificationError, "Positivity"),
        (
            lambda d: d,
            {"treatment": "C(np.digitize(x, [-1, 1])) ~ z", "estimand": "ATT", "outcome": "y ~ z"},
            ValueError,
            "two treatments",
        ),
        (lambda d: d.assign(a=pd.qcut(d.x, 3)), {}, IdentificationError, "Positivity"),
        (lambda d: d.assign(a=pd.qcut(d.x, 3)), {"estimand": "ATO"}, IdentificationError, "Positivity"),
        (lambda d: d, {"delta": {"x": 1}}, DataError, "Only the outcome"),
        (lambda d: d, {"normalize": False}, TypeError, "no option 'normalize'"),
    ],
)
def test_refusals(change, options, error, match):
    with pytest.raises(error, match=match):
        fit(change(DATA), **options)
