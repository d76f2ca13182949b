import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime

import smmissing as smm
from smmissing.data.source import Source
from smmissing.data.visits.layout import read_visits
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.numerics.repeated import RepeatedLikelihood
from smmissing.numerics.visit_covariance import COVARIANCE_STRUCTURES

FORMULA = "y ~ base + arm * C(week)"


def trial(n=120, seed=0, dropout=True):
    rng = np.random.default_rng(seed)
    base, arm = rng.normal(size=n), np.arange(n) % 2
    y = (
        (base + rng.normal(size=n))[:, None]
        + np.outer(arm, [0, 0.5, 1])
        + rng.normal(size=(n, 3)) * [0.5, 0.7, 1]
    )
    for t in (1, 2) if dropout else ():
        y[~(y[:, t - 1] + rng.normal(size=n) < 1.8), t] = np.nan
    columns = {"id": np.arange(n), "base": base, "arm": np.array(["control", "drug"])[arm]}
    return pd.DataFrame({k: v.repeat(3) for k, v in columns.items()}).assign(week=[2, 6, 10] * n, y=y.ravel())


def fit(data, formula=FORMULA, method="reml"):
    return smm.mmrm(formula, data, groups="id", time="week").fit(method)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("name", COVARIANCE_STRUCTURES)
def test_derivatives_are_the_numerical_ones_and_em_climbs(name, reml):
    rng, blocks = np.random.default_rng(0), np.repeat([0, 1], 3)
    seen = (rng.random((150, 6)) < 0.8) & (np.arange(150)[:, None] % 2 == blocks)
    structure = COVARIANCE_STRUCTURES[name](blocks, np.tile([0, 1, 3], 2))
    likelihood = RepeatedLikelihood(rng.normal(size=(150, 6, 3)) * seen[:, :, None], seen, structure, reml)
    theta = structure.nearest(np.cov(rng.normal(size=(6, 30)) + rng.normal(size=30)))
    np.testing.assert_allclose(
        likelihood.gradient(theta), approx_fprime(theta, likelihood.loglike, centered=True), atol=1e-6
    )
    hessian = approx_fprime(theta, likelihood.gradient, centered=True)
    np.testing.assert_allclose(likelihood.information(theta), -hessian, atol=1e-5)
    assert likelihood.loglike(likelihood.em_step(theta)) > likelihood.loglike(theta)


def test_complete_data_give_the_t_test_at_each_visit():
    data = trial(dropout=False)
    contrasts = fit(data, "y ~ arm * C(week)").contrasts("arm")
    for week, rows in data.groupby("week"):
        exact = stats.ttest_ind(rows.y[rows.arm == "drug"], rows.y[rows.arm == "control"])
        got = contrasts.loc[week, "drug - control"]
        np.testing.assert_allclose(
            got[["statistic", "df", "p_value"]], [exact.statistic, 118, exact.pvalue], rtol=1e-6
        )


def test_a_joint_test_of_visits_is_hotellings():
    data = trial(dropout=False)
    changes = data.pivot(index="id", columns="week", values="y").diff(axis=1).iloc[:, 1:]
    test = fit(data, "y ~ C(week)").wald_test("C(week)")
    assert 2 * test.fvalue == pytest.approx(
        120 * changes.mean() @ np.linalg.solve(changes.cov(), changes.mean())
    )
    assert test.df_denom == pytest.approx(119)


def test_ml_with_visit_means_is_the_multivariate_normal():
    data = trial()
    result, wide = (
        fit(data, "y ~ C(week)", "ml"),
        smm.mvn(data.pivot(index="id", columns="week", values="y")).fit(),
    )
    assert result.llf == pytest.approx(wide.llf)
    np.testing.assert_allclose(result.means().estimate, wide.mean, atol=1e-6)
    np.testing.assert_allclose(result.cov_visits, wide.cov, rtol=1e-5)


def test_one_visit_is_least_squares():
    data = trial().query("week == 2")
    result, ols = fit(data, "y ~ base + arm"), smf.ols("y ~ base + arm", data).fit()
    np.testing.assert_allclose(result.conf_int(), ols.conf_int(), rtol=1e-6)


def test_means_recover_the_truth_under_dropout():
    data = trial(4000)
    result = fit(data)
    means = result.means("arm")
    assert np.abs((means.estimate - data.base.mean() - [0, 0, 0, 0.5, 0, 1]) / means.std_error).max() < 3
    assert data.query("week == 10 and arm == 'drug'").y.mean() < 0.6
    held = result.means("arm", at={"base": 1}).estimate[10, "drug"]
    assert held == pytest.approx(result.predict({"base": [1], "arm": ["drug"], "week": [10]}).iloc[0])
    assert result.contrasts(reference=10, at={"arm": "control"}).estimate["2 - 10"] == pytest.approx(
        -result.params["C(week)[T.10]"]
    )


def test_absent_rows_order_dtypes_and_units_change_nothing():
    data, formula = trial(), "y ~ center(base) + arm * C(week)"
    expected = fit(data, formula)
    other = data.dropna().sample(frac=1, random_state=0).assign(id=lambda d: "s" + d.id.astype(str))
    for frame in (
        other.convert_dtypes(),
        data.reindex(range(400)),
        data.assign(base=data.base.mask(data.y.isna())),
    ):
        result = pickle.loads(pickle.dumps(fit(frame, formula)))
        pd.testing.assert_frame_equal(result.to_frame(), expected.to_frame(), rtol=1e-6)
        pd.testing.assert_frame_equal(result.means("arm"), expected.means("arm"), rtol=1e-6)
    rescaled = fit(data.assign(y=1e-6 * data.y + 1, base=1e15 * data.base + 1.7e18)).contrasts("arm")
    np.testing.assert_allclose(
        rescaled[["statistic", "df"]], expected.contrasts("arm")[["statistic", "df"]], rtol=1e-5
    )


def test_rows_lost_to_a_missing_covariate_are_reported():
    data = trial()
    result = fit(data.assign(base=data.base.mask(data.id < 5)))
    assert (
        f"{data.query('id < 5').y.count()} rows with an outcome were left out because they lack base"
        in result.description.notes[0]
    )


def test_likelihood_ratio_tests_need_nested_ml_fits_of_the_same_data():
    data = trial()
    full, small = fit(data, method="ml"), fit(data, "y ~ base + arm * week", "ml")
    statistic, pvalue, df = full.compare_lr_test(small)
    assert (statistic, df) == (pytest.approx(2 * (full.llf - small.llf)), 2)
    assert pvalue == pytest.approx(stats.chi2.sf(statistic, 2))
    assert full.aic == pytest.approx(-2 * full.llf + 2 * 13)
    for larger, smaller, message in [
        (small, full, "not nested"),
        (full, fit(data, "y ~ I(base ** 2)", "ml"), "not nested"),
        (full, fit(data.iloc[3:], "y ~ base", "ml"), "different data"),
        (fit(data), fit(data, "y ~ base"), "restricted likelihoods"),
    ]:
        with pytest.raises(IdentificationError, match=message):
            larger.compare_lr_test(smaller)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda d: pd.concat([d, d.iloc[[3]]]), DataError, "2 rows.*subject 1 at week = 2"),
        (lambda d: d.assign(id=d.id.mask(d.index == 0)), DataError, "'id' is missing in 1 row"),
        (lambda d: d.assign(week=d.week + d.id / 200), SizeLimitError, "limit is 40 visits"),
        (
            lambda d: d.assign(y=d.y.mask(d.week == 2 + 8 * (d.id % 4 < 2))),
            IdentificationError,
            "both week = 2",
        ),
        (lambda d: d.assign(y=d.y.where(d.week > 2, 0)), IdentificationError, "singular"),
        (
            lambda d: d.assign(y=d.y.mask((d.week == 10) & (d.arm == "drug"))),
            IdentificationError,
            r"T.drug\]:C\(week\)\[T.10",
        ),
        (lambda d: d.assign(y=np.nan), DataError, "'y' has no observed value"),
    ],
)
def test_bad_layouts_are_named(change, error, message):
    with pytest.raises(error, match=message):
        fit(change(trial()))


@pytest.mark.parametrize(
    ("labels", "order"),
    [
        (["week 10", "week 2", "week 1"], ["week 1", "week 2", "week 10"]),
        (["V-10", "V-2"], ["V-2", "V-10"]),
        (["day 7", "day -7", "day 0"], ["day -7", "day 0", "day 7"]),
        (["12 months", "1 month", "3 months"], ["1 month", "3 months", "12 months"]),
        (pd.Categorical(["post", "pre"], ["pre", "post"]), ["pre", "post"]),
        (pd.Categorical(["Week 2", "Week 10"], ordered=True), ["Week 2", "Week 10"]),
        (
            pd.Categorical(["Week 4", "Week 2", "Week 10"], ["Week 4", "Week 2", "Week 10"]),
            ["Week 2", "Week 4", "Week 10"],
        ),
        (
            pd.Categorical(["1 day left", "2 days left"], ["2 days left", "1 day left"], True),
            ["2 days left", "1 day left"],
        ),
        (pd.Categorical(["Baseline", "Week 2", "Week 10"], ordered=True), None),
        (["pre", "post"], None),
        (["week 2", "month 1"], None),
    ],
)
def test_text_visits_are_ordered_only_when_their_order_is_plain(labels, order):
    visits = read_visits(Source({"id": 1, "visit": labels}), "id", "visit")
    assert [visits.labels[code] for code in visits.visit] == list(labels)
    if order:
        assert visits.ordered and list(visits.labels) == order
    else:
        with pytest.raises(DataError, match="order of the visits"):
            visits.require_order("AR(1)")
