import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import smmissing as smm
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.numerics.partial_counts import PartialCounts

COUNTS = pd.DataFrame(
    {
        "a": ["no", "no", "yes", "yes", "no", "yes", None, None],
        "b": [0, 1, 0, 1, None, None, 0, 1],
        "n": [100, 50, 75, 75, 30, 60, 28, 60],
    }
)


def direct(free):
    p = np.r_[free, 1 - free.sum()]
    return COUNTS.n @ np.log(np.r_[p, p[0] + p[1], p[2] + p[3], p[0] + p[2], p[1] + p[3]])


def test_both_margins_missing_agrees_with_direct_maximisation():
    best = optimize.minimize(lambda x: -direct(x), [0.25] * 3, method="Nelder-Mead", tol=1e-10)
    result = smm.table(COUNTS, counts="n").fit()
    np.testing.assert_allclose(result.params.iloc[:3], best.x, atol=1e-6)
    np.testing.assert_allclose(
        result.estimates.cov[:3, :3], np.linalg.inv(-approx_hess(best.x, direct)), rtol=1e-4
    )
    assert result.llf == pytest.approx(-best.fun)
    assert (result.nobs, result.nobs_complete) == (478, 300)


def test_rows_give_what_counts_do():
    rows = COUNTS.loc[COUNTS.index.repeat(COUNTS.n), ["a", "b"]].sample(frac=1, random_state=0)
    result = pickle.loads(pickle.dumps(smm.table(rows.convert_dtypes()).fit()))
    pd.testing.assert_frame_equal(result.to_frame(), smm.table(COUNTS, counts="n").fit().to_frame())
    assert result.t_test("p[a=no, b=1] = p[a=yes, b=0]").effect[0] == pytest.approx(
        -np.diff(result.params)[1]
    )


def test_derivatives_are_the_numerical_ones():
    rng = np.random.default_rng(0)
    codes = np.unique(rng.integers(-1, [2, 3, 2], (60, 3)), axis=0)
    cells, theta = PartialCounts(codes, rng.integers(1, 9, len(codes)), (2, 3, 2)), rng.uniform(0.2, 0.4, 12)
    np.testing.assert_allclose(
        cells.gradient(theta), approx_fprime(theta, cells.loglike, centered=True), atol=1e-5
    )
    np.testing.assert_allclose(
        cells.information(theta), -approx_fprime(theta, cells.gradient, centered=True), atol=1e-4
    )


def test_one_margin_missing_has_woolfs_odds_ratio_and_binomial_margins():
    result = smm.table(COUNTS.head(6), counts="n").fit()
    ratio = result.odds_ratio().iloc[0]
    assert ratio.estimate == pytest.approx(2)
    assert ratio.std_error / 2 == pytest.approx(np.sqrt(1 / 100 + 1 / 50 + 2 / 75))
    np.testing.assert_allclose(
        result.margin("a").loc["yes"].iloc[:2], [210 / 390, np.sqrt(210 * 180 / 390**3)]
    )
    np.testing.assert_allclose(
        result.margin("b", given="a").loc["no", 1].iloc[:2], [1 / 3, np.sqrt(2 / 9 / 150)]
    )


def test_odds_ratios_within_strata():
    data = pd.concat([COUNTS.head(4).assign(c=0), COUNTS.head(4).assign(c=1, n=[10, 20, 30, 15])])
    ratios = smm.table(data, counts="n").fit().odds_ratio("a", "b", given="c")
    np.testing.assert_allclose(ratios.estimate, [2, 0.25])


def test_an_empty_cell_has_an_upper_limit_and_no_odds_ratio():
    result = smm.table(COUNTS.head(4).assign(n=[100, 0, 75, 75]), counts="n").fit()
    assert result.params["p[a=no, b=1]"] == 0
    assert result.conf_int().loc["p[a=no, b=1]", 1] == pytest.approx(stats.beta(1, 250).ppf(0.975))
    assert "estimated as empty" in result.summary().as_text()
    with pytest.raises(IdentificationError, match=r"\('no', 1\)"):
        result.odds_ratio()


def test_posterior_of_a_monotone_table_is_a_product_of_betas():
    result = smm.table(COUNTS.head(6), counts="n").fit(method="bayes", rng=0)
    for row, exact in [
        (result.margin("a").loc["yes"], stats.beta(211, 181)),
        (result.margin("b", given="a").loc["no", 1], stats.beta(50.5, 100.5)),
    ]:
        np.testing.assert_allclose(
            row, [exact.mean(), exact.std(), *exact.interval(0.95)], atol=0.15 * exact.std()
        )
    assert result.odds_ratio().estimate.iloc[0] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("method", ["ml", "bayes"])
def test_unidentified_tables_are_refused(method):
    with pytest.raises(IdentificationError, match="never observed together"):
        smm.table(COUNTS.tail(4), counts="n").fit(method)
    with pytest.raises(IdentificationError, match="'yes' of 'a' occurs only in partly"):
        smm.table(COUNTS.drop([2, 3]), counts="n").fit(method)
    cube = pd.DataFrame(np.indices((2, 2, 2)).reshape(3, -1).T, columns=list("abc")).assign(
        n=np.arange(11, 19)
    )
    cube.loc[6:, "c"] = np.nan
    with pytest.raises(IdentificationError, match=r"p\[a=1, b=1, c=.\] and p\[a=1, b=1, c=.\]"):
        smm.table(cube, counts="n").fit(method)


def test_bad_input_is_named():
    with pytest.raises(DataError, match="counts='n'"):
        smm.table(COUNTS)
    with pytest.raises(DataError, match="fractional"):
        smm.table(COUNTS, ["a", "b"], counts=COUNTS.n / 7)
    with pytest.raises(SizeLimitError, match=r"2,500.*'id'"):
        smm.table({"id": np.arange(3000), "b": np.arange(3000) % 2})
