"""Generalised estimating equations by available rows, dropout weights and augmentation."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.optimize import approx_fprime
from scipy.special import expit

import smmissing as smm
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.numerics.correlation import STRUCTURES, correlation_matrix
from tests.trials import FORMULA, LAYOUT, TRUTH, errors_in_se, trial

DATA, LARGE = trial(300), trial(20_000, 3)
RESPONSE = "previous(y) + arm"


def fit(data=DATA, method="ipw", formula=FORMULA, cov_struct="exchangeable", family="gaussian", **options):
    return smm.gee(formula, data, **LAYOUT, family=family, cov_struct=cov_struct).fit(method, **options)


def assert_same(first, second, scale=1.0):
    np.testing.assert_allclose(first.params * scale, second.params, rtol=1e-6)
    np.testing.assert_allclose(first.bse * scale, second.bse, rtol=1e-6)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_inverse_correlation_matches_dense_algebra(structure):
    rng = np.random.default_rng(0)
    subject, visit = np.nonzero((rng.random((60, 5)) < 0.7) | (np.arange(5) == 2))
    correlation = STRUCTURES[structure](subject, visit, np.ones(len(visit)))
    correlation.update(0.7 * (rng.normal(size=60)[subject] + rng.normal(size=len(visit))), 1)
    matrix = correlation_matrix(structure, correlation.value, np.arange(5))[np.ix_(visit, visit)]
    columns = rng.normal(size=(len(visit), 2))
    expected = np.linalg.solve(matrix * (subject[:, None] == subject), columns)
    np.testing.assert_allclose(correlation.solve(columns), expected, atol=1e-10)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_available_rows_match_statsmodels(family):
    data = trial(120, 1, family).assign(t=lambda d: 1.0 + d.id % 3)
    rows, exposure = data.dropna(), {"exposure": "t"} if family == "poisson" else {}
    theirs = smf.gee(
        FORMULA,
        "id",
        rows,
        family=getattr(sm.families, family.title())(),
        cov_struct=sm.cov_struct.Exchangeable(),
        offset=np.log(rows.t) if exposure else None,
    )
    model = smm.gee(
        FORMULA, data, **LAYOUT, family=family, cov_struct=sm.cov_struct.Exchangeable(), **exposure
    )
    for ours, kind in (("HC0", "robust"), ("nonrobust", "naive"), ("HC3", "bias_reduced")):
        expected, result = theirs.fit(cov_type=kind, ctol=1e-9), model.fit("cc", cov_type=ours)
        np.testing.assert_allclose(result.params, expected.params, atol=1e-6)
        np.testing.assert_allclose(result.bse, expected.bse, rtol=1e-5)
    np.testing.assert_allclose(result.predict()[rows.index], expected.fittedvalues, atol=1e-5)


@pytest.mark.parametrize("structure", ["ar1", "unstructured"])
@pytest.mark.parametrize("method", ["cc", "ipw"])
def test_working_correlation_finds_the_true_one(structure, method):
    data = trial(5000, 2, dependence=0.8 * (method == "ipw"))
    found = fit(data, method, cov_struct=structure).working_correlation
    assert found.loc[0, 1] == pytest.approx(0.72, abs=0.03)
    assert found.loc[0, 2] == pytest.approx(0.72**2 if structure == "ar1" else 0.552, abs=0.035)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_weights_on_the_residuals_are_unbiased(structure):
    assert errors_in_se(fit(LARGE, cov_struct=structure)).max() < 3


def test_weights_inside_the_covariance_are_biased():
    data = LARGE
    result = fit(data)
    assert errors_in_se(fit(data, "cc", cov_struct="independence")).max() > 4
    X = np.column_stack([np.ones(len(data)), data.x, data.arm, data.visit, data.arm * data.visit])
    root, y = np.sqrt(result.weights.to_numpy()).reshape(-1, 4), data.y.fillna(0).to_numpy().reshape(-1, 4)
    seen = root > 0
    padded = np.where(seen[:, :, None] & seen[:, None], result.working_correlation.to_numpy(), np.eye(4))
    inverse, X = np.linalg.inv(padded) * root[:, :, None] * root[:, None], X.reshape(-1, 4, 5)
    left = X.transpose(0, 2, 1) @ inverse
    naive = np.linalg.solve((left @ X).sum(axis=0), (left @ y[:, :, None]).sum(axis=0)).ravel()
    assert (np.abs(naive - TRUTH) / result.bse).max() > 4


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_either_model_may_be_wrong(family):
    data = trial(8000, 4, family)
    for options in ({"response": "C(visit)"}, {"working": {"y": "arm"}}, {}):
        assert errors_in_se(fit(data, "dr", family=family, **options)).max() < 3.2
    assert errors_in_se(fit(data, "dr", family=family, response="C(visit)", working="arm")).max() > 3.2


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_sandwich_matches_numerical_stack(method):
    """Three visits, so that the working models form a sequence; every equation is written out here."""
    data = DATA[DATA.visit < 3]
    options = {"working": "previous(y) + x"} if method == "dr" else {}
    result = fit(data, method, "y ~ x + visit", response=RESPONSE, cov_type="HC0", **options)
    y, x, arm = (data[name].to_numpy().reshape(-1, 3) for name in ("y", "x", "arm"))
    seen, y, one = ~np.isnan(y), np.nan_to_num(y), np.ones(len(y))
    X = np.stack([np.ones_like(x), x, np.ones_like(x) * np.arange(3)], axis=2)
    Z, H = (np.stack([np.column_stack([one, y[:, t], v[:, 0]]) for t in (0, 1)], axis=1) for v in (arm, x))
    inverse = np.linalg.inv(result.working_correlation)

    def scores(theta):
        gamma, a, b, c, beta = theta.reshape(5, 3)
        p = expit(Z @ gamma)
        w = seen / np.cumprod(np.column_stack([one, p]), axis=1)
        m11, m22, m21 = H[:, 0] @ a, H[:, 1] @ b, H[:, 0] @ c
        second = m11 + w[:, 1] * (y[:, 1] - m11)
        third = m21 + w[:, 1] * (m22 - m21) + w[:, 2] * (y[:, 2] - m22)
        residuals = (
            w * (y - X @ beta) if method == "ipw" else np.column_stack([y[:, 0], second, third]) - X @ beta
        )
        parts = [
            (Z * (seen[:, :2] * (seen[:, 1:] - p))[:, :, None]).sum(axis=1),
            H[:, 0] * (seen[:, 1] * (y[:, 1] - m11))[:, None],
            H[:, 1] * (seen[:, 2] * (y[:, 2] - m22))[:, None],
            H[:, 0] * (seen[:, 1] * (m22 - m21))[:, None],
            np.einsum("ntp,nt->np", X, residuals @ inverse),
        ]
        return np.hstack(parts)

    theta = np.zeros(15)
    for _ in range(10):
        jacobian = approx_fprime(theta, lambda t: scores(t).sum(axis=0))
        theta -= np.linalg.solve(jacobian, scores(theta).sum(axis=0))
    influence = np.linalg.solve(jacobian, scores(theta).T)[-3:]
    np.testing.assert_allclose(result.params, theta[-3:], atol=1e-7)
    np.testing.assert_allclose(result.bse, np.sqrt((influence**2).sum(axis=1)), rtol=1e-5)
    np.testing.assert_allclose(result.response_results.params, theta[:3], atol=1e-6)
    assert list(result.response_results.params.index) == ["Intercept", "previous(y)", "arm"]


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_a_missed_first_visit_is_weighted_for(method):
    data = trial(5000, 5)
    never = np.random.default_rng(0).random(5000).repeat(4) < expit(-1.5 + data.x)
    result = smm.gee("y ~ arm * visit", data.assign(y=data.y.mask(never)), **LAYOUT, auxiliary="x").fit(
        method
    )
    assert errors_in_se(result, TRUTH.drop("x")).max() < 3
    assert list(result.response_results) == ["First-visit model", "Dropout model"]


@pytest.mark.parametrize("method", ["cc", "ipw", "dr"])
def test_layout_types_and_units_change_nothing(method):
    data = DATA.assign(age=40 + DATA.x.round(1) ** 2 + DATA.visit / 12, dose=DATA.arm * DATA.visit**2)
    formula = "y ~ center(age) + dose + C(arm) + visit"
    expected, before = fit(data, method, formula), data.copy()
    assert_same(expected, fit(data.dropna().sample(frac=1, random_state=0), method, formula))
    recoded = data.assign(id="s" + data.id.astype(str), arm=data.arm == 1).convert_dtypes()
    assert_same(expected, fit(recoded.set_axis([0] * len(data)), method, formula))
    assert_same(expected, fit(data.reindex(range(len(data) + 3)).assign(note=None), method, formula))
    assert_same(expected, fit(data.assign(y=data.y * 1e9), method, formula), 1e9)
    by_series = smm.gee(
        formula, data, groups=data.id[::-1], time=data.visit.to_numpy(), cov_struct="exchangeable"
    )
    assert_same(expected, by_series.fit(method))
    assert pickle.loads(pickle.dumps(expected)).summary().as_text() == expected.summary().as_text()
    pd.testing.assert_frame_equal(data, before)


def test_bootstrap_resamples_subjects():
    data = DATA.dropna().sample(frac=1, random_state=0)
    result = fit(data, "cc", cov_type="bootstrap", resamples=80, rng=0)
    np.testing.assert_allclose(result.bse, fit(data, "cc").bse, rtol=0.25)


def test_weights_follow_the_input():
    data = DATA.dropna().sample(frac=1, random_state=1)
    result = fit(data, response=RESPONSE)
    pd.testing.assert_series_equal(result.weights, fit(response=RESPONSE).weights[data.index])
    np.testing.assert_allclose(result.weights * result.response_probabilities, 1)
    balance = result.balance().loc["previous(y)"]
    assert abs(balance.smd_after) < abs(balance.smd_before) / 2
    assert fit(truncate=2.0).weights.max() == 2


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_nothing_missing_gives_the_plain_fit(method):
    data = DATA.assign(y=DATA.full)
    assert_same(fit(data, "cc", cov_type="HC3"), fit(data, method))


def test_two_visits_and_a_text_outcome():
    data = trial(400, 6, "binomial").query("visit < 2")
    worded = data.assign(y=data.y.map({0: "no", 1: "yes"}))
    for options in ({}, {"response": "previous(y) + C(visit)"}):
        assert_same(*(fit(each, "dr", family="binomial", **options) for each in (data, worded)))


def test_a_covariate_unknown_after_dropout():
    data = DATA.assign(z=np.where(DATA.y.isna(), np.nan, np.random.default_rng(0).normal(size=len(DATA))))
    result = fit(data, formula="y ~ z + visit", cov_struct="independence")
    assert "previous(z)" in result.response_results.params
    rows = data.dropna()
    np.testing.assert_allclose(
        result.params, smf.wls("y ~ z + visit", rows, weights=result.weights[rows.index]).fit().params
    )
    for method in ("ipw", "dr"):
        with pytest.raises(IdentificationError, match="'z' varies over visits"):
            fit(data, method, "y ~ z + visit")


@pytest.mark.parametrize(
    ("change", "options", "error", "match"),
    [
        (lambda d: pd.concat([d, d[:1]]), {"method": "cc"}, DataError, "repeat a subject and a visit"),
        (lambda d: d.assign(y=d.full.mask(d.index == 1)), {}, IdentificationError, "1 subject.*method='mi'"),
        (lambda d: d.assign(x=d.x.mask(d.id < 3)), {"method": "dr"}, IdentificationError, "'x'.*3 subjects"),
        (lambda d: d, {"response": "y"}, FormulaError, r"previous\(y\)"),
        (lambda d: d, {"response": "previous(nil)"}, DataError, "nil"),
        (lambda d: d.assign(id=d.id.mask(d.index == 0)), {}, DataError, "'id' is missing"),
        (
            lambda d: d.assign(y=d.y.mask((d.arm == 1) & (d.visit > 1))),
            {"response": "arm * C(visit)"},
            IdentificationError,
            "Positivity",
        ),
        (
            lambda d: d.assign(visit=d.visit.map(dict(enumerate("badc")))),
            {},
            DataError,
            "order of the visits",
        ),
        (lambda d: d.assign(z=2 * d.x), {"formula": "y ~ x + z"}, IdentificationError, "collinear"),
        (
            lambda d: d.assign(g=np.where(d.y.isna(), "c", d.arm.map({0: "a", 1: "b"}))),
            {"formula": "y ~ g", "method": "cc"},
            IdentificationError,
            "Level 'c'",
        ),
        (lambda d: d, {"working": "x"}, TypeError, "no option 'working'"),
        (lambda d: d, {"cov_struct": "toeplitz"}, ValueError, "cov_struct"),
    ],
)
def test_refusals(change, options, error, match):
    with pytest.raises(error, match=match):
        fit(change(DATA), **options)


def test_the_true_selection_coefficient_removes_the_bias_of_dropout():
    data, rng = trial(6000), np.random.default_rng(1)
    stays = (rng.logistic(size=len(data)) < 2.2 - 0.6 * data.full) | (data.visit == 0)
    data["y"] = data.full.where(stays.groupby(data.id).cummin())
    assert errors_in_se(fit(data, "ipw", delta={"y": -0.6})).max() < 3 < errors_in_se(fit(data, "ipw")).max()


def test_rules_give_codes_and_bounds():
    data = DATA.assign(y=DATA.y.clip(-1.5, 2))
    rules = {"y": [smm.missing_codes(-99), smm.between(-1.5, 2)]}
    for make in (smm.gee, smm.mmrm):
        completed = (
            make(FORMULA, data.fillna(-99), rules=rules, **LAYOUT).fit("mi", m=2, rng=0).imputations[0]
        )
        assert completed.y.between(-1.5, 2).all() and completed.y[data.y.isna()].nunique() > 50


@pytest.mark.parametrize("model", [smm.gee, smm.mmrm])
@pytest.mark.parametrize(
    ("name", "reason"),
    [("weights", "Use smm.glm"), ("design", "Use smm.glm"), ("subset", "members' rows"), ("wieghts", "")],
)
def test_the_sampling_arguments_of_other_models_are_refused_with_a_remedy(model, name, reason):
    with pytest.raises(TypeError, match=f"takes no {name}=.*{reason}"):
        model("bdi ~ month", smm.datasets.load("btheb"), groups="id", time="month", **{name: "bdi_pre"})
