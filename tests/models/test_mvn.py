import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime

import smmissing as smm
from smmissing.errors import ConvergenceWarning, DataError, IdentificationError, SizeLimitError
from smmissing.numerics.saturated import SaturatedNormal


def dropouts(n=200, seed=0):
    rng = np.random.default_rng(seed)
    pre = rng.normal(10, 2, n)
    post = 4 + 0.7 * pre + rng.normal(size=n)
    return pd.DataFrame({"pre": pre, "post": np.where(pre + rng.normal(size=n) > 11, np.nan, post)})


def scattered(n=300, seed=1):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n, 3)) + rng.normal(size=(n, 1))
    return pd.DataFrame(values, columns=list("abc")).mask(rng.random((n, 3)) < 0.25)


def test_monotone_bivariate_normal_has_andersons_closed_form():
    data = dropouts()
    both = data.dropna()
    slope, intercept = np.polyfit(both.pre, both.post, 1)
    variance, residual = data.pre.var(ddof=0), np.mean((both.post - intercept - slope * both.pre) ** 2)
    result = smm.mvn(data).fit()
    means = [data.pre.mean(), intercept + slope * data.pre.mean()]
    np.testing.assert_allclose(
        result.params, [*means, variance, slope * variance, residual + slope**2 * variance]
    )
    gap = (data.pre.mean() - both.pre.mean()) ** 2 / both.pre.var(ddof=0)
    expected = residual * (1 + gap) / len(both) + slope**2 * variance / len(data)
    assert result.bse["mean[post]"] ** 2 == pytest.approx(expected)
    assert result.t_test("mean[pre] = mean[post]").effect[0] == pytest.approx(means[0] - means[1])
    assert (np.diff(result.history) >= 0).all()


def test_moments_jacobian_is_the_numerical_one():
    system = SaturatedNormal(scattered().to_numpy())
    theta = np.random.default_rng(0).normal(size=9) / 2
    numerical = approx_fprime(theta, system.moments, centered=True)
    np.testing.assert_allclose(system.moments_jacobian(theta), numerical, atol=1e-7)


def test_complete_data_give_the_textbook_correlation():
    data = scattered().dropna()
    result = smm.mvn(data).fit()
    pd.testing.assert_frame_equal(result.corr, data.corr())
    pd.testing.assert_frame_equal(result.cov, data.cov(ddof=0))
    row = result.correlations().loc["corr[a, c]"]
    assert row.std_error == pytest.approx((1 - row.estimate**2) / np.sqrt(len(data)))
    assert row.conf_high == pytest.approx(np.tanh(np.arctanh(row.estimate) + 1.959964 / np.sqrt(len(data))))


def test_units_dtypes_order_and_empty_rows_change_nothing():
    data = scattered()
    expected = smm.mvn(data).fit()
    other = (
        data.assign(a=1e-6 * data.a, b=1e9 * data.b + 1e12).reindex(range(320)).sample(frac=1, random_state=0)
    )
    result = pickle.loads(pickle.dumps(smm.mvn(other.astype("Float64")).fit()))
    np.testing.assert_allclose(result.correlations(), expected.correlations(), rtol=1e-6)
    assert result.bse["mean[b]"] == pytest.approx(1e9 * expected.bse["mean[b]"])
    assert (result.nobs, result.nobs_supplied) == (expected.nobs, 320)


def test_no_complete_row_is_needed():
    rng = np.random.default_rng(2)
    values = rng.normal(size=(3000, 3)) + rng.normal(size=(3000, 1))
    result = smm.mvn(pd.DataFrame(values).mask(np.arange(3000)[:, None] % 3 == np.arange(3))).fit()
    assert result.nobs_complete == 0
    assert np.abs((result.params - [0, 0, 0, 2, 1, 1, 2, 1, 2]) / result.bse).max() < 3


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda d: d.assign(b=d.b.where(d.a.isna())),
            IdentificationError,
            "'a'.*'b'.*never observed together",
        ),
        (lambda d: d.assign(d=d.a - 2 * d.c), IdentificationError, r"\['a', 'c', 'd'\] are collinear"),
        (lambda d: d.dropna().assign(d=lambda e: e.b), IdentificationError, r"\['b', 'd'\] are collinear"),
        (lambda d: d.assign(d=d.b.notna()), IdentificationError, "'d' has one value in the .* have 'b'"),
        (lambda d: d.assign(d=1.0), IdentificationError, "'d' has one value"),
        (lambda d: d.assign(d=np.nan), DataError, "'d' has no observed value"),
        (lambda d: d.assign(d="text"), DataError, "'d' holds categories"),
        (lambda d: d.dropna().assign(a=lambda e: e.a.head(3)), IdentificationError, "'a'.* 3 "),
        (lambda d: pd.DataFrame(np.eye(81)), SizeLimitError, "limit is 80"),
    ],
)
def test_unusable_columns_are_named(change, error, message):
    with pytest.raises(error, match=message):
        smm.mvn(change(scattered())).fit()


def test_posterior_of_a_complete_variable_is_the_known_one():
    data = dropouts(40)
    result = smm.mvn(data).fit(method="bayes", rng=0)
    n, variance = len(data), data.pre.var(ddof=0)
    # The second variable's likelihood is its regression on the first, which says nothing of this margin.
    exact = stats.invgamma(n / 2, scale=(n + 1) * variance / 2)
    assert stats.kstest(result.draws["cov[pre, pre]"].iloc[::4], exact.cdf).pvalue > 0.01
    assert result.bse["mean[pre]"] == pytest.approx(np.sqrt(exact.mean() / n), rel=0.05)
    likelihood = smm.mvn(data).fit()
    assert abs(result.mean["post"] - likelihood.mean["post"]) < 0.2 * likelihood.bse["mean[post]"]
    assert result.mixed and result.posterior["mean[pre]"].shape == (4, 1000)
    assert "inverse Wishart" in result.summary().as_text()
    assert len(result.plot_trace().axes) == 5


def test_a_short_run_says_so_and_repeats_from_its_printed_seed():
    model = smm.mvn(scattered())
    with pytest.warns(ConvergenceWarning, match="have not mixed"):
        first = model.fit(method="bayes", draws=20, chains=2)
        second = model.fit(method="bayes", draws=20, chains=2, rng=first.description.seed)
    pd.testing.assert_frame_equal(first.draws, second.draws)
    assert "have not mixed" in first.summary().as_text()
    with pytest.raises(TypeError, match="draws"):
        model.fit(method="ml", draws=20)


def test_littles_statistic_is_the_sum_over_patterns():
    data = scattered().dropna(how="all")
    fit = smm.mvn(data).fit()
    statistic, df = 0.0, -3
    for _, rows in data.groupby(data.isna() @ [1, 2, 4]):
        gap = (rows.mean() - fit.mean).dropna()
        statistic += len(rows) * gap @ np.linalg.solve(fit.cov.loc[gap.index, gap.index], gap)
        df += len(gap)
    test = smm.little_test(data)
    assert (test.statistic, test.df) == (pytest.approx(statistic), df)
    assert "not a test of missing at random" in str(test)


def test_little_sees_missingness_that_depends_on_a_category():
    data = scattered(600).assign(site=np.tile(list("xyz"), 200))
    assert smm.little_test(data).pvalue > 0.05
    assert smm.little_test(data.assign(a=data.a.mask((data.site == "y") & (data.index < 400)))).pvalue < 1e-6
    with pytest.raises(IdentificationError, match="no patterns to compare"):
        smm.little_test(data.dropna())
    with pytest.raises(SizeLimitError, match="'id' alone has 600 levels"):
        smm.little_test(data.assign(id=[f"p{i}" for i in range(600)]))
