import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import smmissing as smm
from smmissing.errors import DataError
from smmissing.numerics.pooling import BootstrapImputed, Rubin, reiter_df
from smmissing.results.foreign import as_results


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 150))
    cluster = np.arange(150) // 5
    y = x + rng.normal(size=30)[cluster] + rng.normal(size=150)
    data = pd.DataFrame({"z": z, "y": y, "cluster": cluster, "t": np.exp(y), "g": np.tile(list("abc"), 50)})
    data = data.assign(level=np.digitize(y, [-0.5, 0.5]), event=rng.binomial(1, 0.6, 150), w=x + z)
    return [data.assign(x=x + 0.3 * rng.normal(size=150)) for _ in range(3)]


def instrumented(data):
    from linearmodels import IV2SLS

    return IV2SLS.from_formula("y ~ 1 + [x ~ w]", data).fit(cov_type="clustered", clusters=data.cluster)


def panel(data):
    from linearmodels import PanelOLS

    indexed = data.assign(visit=np.arange(150) % 5).set_index(["cluster", "visit"])
    return PanelOLS.from_formula("y ~ x + EntityEffects", indexed).fit()


ANALYSES = {
    "arrays": (lambda d: sm.OLS(d.y.to_numpy(), d[["x", "z"]].to_numpy()).fit(), "x1", 148),
    "cluster": (
        lambda d: smf.ols("y ~ x", d).fit(cov_type="cluster", cov_kwds={"groups": d.cluster}),
        "x",
        29,
    ),
    "gee": (lambda d: smf.gee("y ~ x", "cluster", d).fit(), "x", 29),
    "cox": (lambda d: smf.phreg("t ~ x + g", d, status=d.event.to_numpy()).fit(), "x", None),
    "mixed": (lambda d: smf.mixedlm("y ~ x", d, groups="cluster").fit(), "x", 29),
    "quantile": (lambda d: smf.quantreg("y ~ x", d).fit(), "x", 148),
    "multinomial": (lambda d: smf.mnlogit("level ~ x + z", d).fit(disp=0), "2: x", 144),
    "ordered": (lambda d: OrderedModel.from_formula("level ~ x + g", d).fit(method="bfgs", disp=0), "x", 145),
    "instrumented": (instrumented, "x", 29),
    "panel": (panel, "x", 119),
}


@pytest.mark.parametrize("kind", ANALYSES)
def test_pools_other_packages_results(frames, kind):
    analyse, name, df = ANALYSES[kind]
    fits = [analyse(frame) for frame in frames]
    params = np.array([np.ravel(fit.params, order="F") for fit in fits])
    errors = np.array(
        [np.ravel(fit.bse if hasattr(fit, "bse") else fit.std_errors, order="F") for fit in fits]
    )
    pooled = smm.pool(fits)
    assert_allclose(pooled.params, params.mean(axis=0))
    assert_allclose(pooled.bse**2, (errors**2).mean(axis=0) + 4 / 3 * params.var(axis=0, ddof=1))
    assert pooled.rubin.df_complete == (df or frames[0].event.sum() - 3)
    assert name in pooled.params.index and name in str(pooled.summary())
    assert pooled.wald_test_terms().table.loc[name, "pvalue"] == pytest.approx(pooled.pvalues[name])
    if kind != "multinomial":
        assert_allclose(as_results(fits[0]).pvalues, fits[0].pvalues, atol=1e-12)


def test_bare_estimates_own_results_and_term_order_agree(frames):
    fits = [smf.ols("y ~ x + z", frame).fit() for frame in frames]
    expected = smm.pool(fits).to_frame()
    params, covs = [fit.params for fit in fits], [fit.cov_params() for fit in fits]
    for pooled in (
        smm.pool(params, [cov.iloc[::-1, ::-1] for cov in covs], df_complete=147),
        smm.pool(np.array(params), np.array(covs), names=params[0].index, df_complete=147),
        smm.pool(pd.DataFrame(params), [fit.bse**2 for fit in fits], df_complete=147),
        smm.pool(zip(params, covs, strict=True), df_complete=147),
        smm.pool(as_results(fit) for fit in fits),
        smm.pool([*fits[:2], smf.ols("y ~ z + x", frames[2]).fit()]),
    ):
        pd.testing.assert_frame_equal(pooled.to_frame(), expected)


def test_what_cannot_be_pooled(frames):
    fits = [smf.ols("y ~ x", frame).fit() for frame in frames]
    with pytest.raises(DataError, match="at least 2"):
        smm.pool(fits[:1])
    with pytest.raises(DataError, match=r"different terms.*'z'"):
        smm.pool([*fits, smf.ols("y ~ x + z", frames[0]).fit()])
    with pytest.raises(DataError, match="other knots"):
        smm.pool([smf.ols("y ~ bs(x, df=4)", frame).fit() for frame in frames])
    with pytest.raises(DataError, match="first in fit 2"):
        smm.pool([1.0, np.nan], [1.0, 1.0])
    with pytest.raises(DataError, match="only variances"):
        smm.pool([[1, 2], [2, 2]], [[1, 1], [1, 1]]).t_test("x1 = x2")
    with pytest.raises(TypeError, match="fit"):
        smm.pool([fit.model for fit in fits])


def test_identical_fits_give_the_fit_itself(frames):
    fit = smf.ols("y ~ x + z", frames[0]).fit()
    pooled = smm.pool([fit] * 3)
    assert_allclose(pooled.conf_int(), fit.conf_int())
    assert_allclose(pooled.wald_test("x, z").pvalue, fit.f_pvalue)
    assert not (pooled.fmi.any() or pooled.riv.any() or pooled.mcse.any())


def test_a_contrast_has_the_df_of_pooling_it_alone(frames):
    fits = [smf.ols("y ~ x + z", frame).fit() for frame in frames]
    tests = [fit.t_test("x - z") for fit in fits]
    alone = smm.pool([t.effect for t in tests], [t.sd**2 for t in tests], df_complete=147)
    assert_allclose(smm.pool(fits).t_test("x - z, x").conf_int()[0], alone.conf_int().iloc[0])


def test_units_change_no_test(frames):
    plain, scaled = (
        smm.pool([smf.ols("y ~ x + z", frame.assign(x=frame.x * unit)).fit() for frame in frames])
        for unit in (1, 1e7)
    )
    assert_allclose(
        scaled.to_frame()[["df", "p_value", "fmi"]], plain.to_frame()[["df", "p_value", "fmi"]], 1e-5
    )
    assert_allclose(scaled.wald_test("x, z").pvalue, plain.wald_test("x, z").pvalue, 1e-5)


@pytest.mark.parametrize("m", [2, 3, 4, 50])
@pytest.mark.parametrize("df", [2, 6, 30, 1000])
def test_joint_df_is_positive_and_below_the_complete_data_df(m, df):
    assert all(0 < reiter_df(riv, 2, m, df) <= df for riv in (1e-9, 0.1, 1, 20))
    assert reiter_df(0.5, 2, m, 1e12) == pytest.approx(reiter_df(0.5, 2, m, np.inf))


@pytest.mark.parametrize("m", [3, 10])
def test_d1_has_its_nominal_size(m):
    rng = np.random.default_rng(m)
    covs = np.tile(np.eye(2), (m, 1, 1))
    draws = np.sqrt(1.5) * rng.normal(size=(1000, 1, 2)) + np.sqrt(0.5) * rng.normal(size=(1000, m, 2))
    rules = [Rubin(params, covs) for params in draws]
    joint = [(rule.mean, *rule.joint(np.eye(2), rule.total)) for rule in rules]
    statistic, df = np.array([(mean @ np.linalg.solve(cov, mean) / 2, df) for mean, cov, df in joint]).T
    assert 0.03 < np.mean(stats.f.sf(statistic, 2, df) < 0.05) < 0.075


def test_monte_carlo_errors_match_the_spread_over_seeds():
    rng = np.random.default_rng(1)
    rules = [Rubin(rng.normal(size=(30, 1)), rng.gamma(9, 1 / 9, size=(30, 1, 1))) for _ in range(800)]
    assert np.mean([r.mcse for r in rules]) == pytest.approx(np.std([r.mean for r in rules]), rel=0.1)
    assert np.mean([r.mcse_bse for r in rules]) == pytest.approx(
        np.std([r.total**0.5 for r in rules]), rel=0.1
    )


def test_bootstrap_rule_equals_an_analysis_of_variance():
    rng = np.random.default_rng(2)
    params = rng.normal(size=(40, 1, 1)) + 0.7 * rng.normal(size=(40, 2, 1))
    fit = smf.ols("y ~ C(b)", pd.DataFrame({"y": params.ravel(), "b": np.arange(80) // 2})).fit()
    between, within = 41 / 80 * fit.mse_model, fit.mse_resid / 2
    rule = BootstrapImputed(params)
    assert_allclose(rule.total, between - within)
    assert_allclose(rule.each(np.eye(1)), (between - within) ** 2 / (between**2 / 39 + within**2 / 40))


def test_bootstrap_covariance_stays_positive_in_any_parametrisation():
    params = np.random.default_rng(3).normal(size=(10, 2, 4))
    change = np.diag([1e-6, 1, 1, 1e6]) @ np.triu(np.ones((4, 4)))
    total = BootstrapImputed(params).total
    assert np.linalg.eigvalsh(total).min() > 0
    assert_allclose(BootstrapImputed(params @ change.T).total, change @ total @ change.T, 1e-6)
