import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import smmissing as smm
from smmissing.errors import DataError, IdentificationError
from smmissing.numerics.pooling import (
    BootstrapImputed,
    Rubin,
    pool_likelihood_ratios,
    pool_r_squared,
    reiter_df,
)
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


@pytest.mark.parametrize("kind", ["PooledOLS", "PanelOLS", "two-way"])
def test_linearmodels_fits_get_their_clusters_df(frames, kind):
    import linearmodels

    def analyse(data):
        if kind == "two-way":
            clusters = data[["cluster"]].assign(market=np.arange(150) % 7)
            return linearmodels.IV2SLS.from_formula("y ~ 1 + x", data).fit(
                cov_type="clustered", clusters=clusters
            )
        indexed = data.assign(visit=np.arange(150) % 5).set_index(["cluster", "visit"])
        model = getattr(linearmodels, kind).from_formula("y ~ 1 + x", indexed)
        return model.fit(cov_type="clustered", cluster_entity=True)

    assert smm.pool(map(analyse, frames)).rubin.df_complete == (6 if kind == "two-way" else 29)


def assert_rubins_rules(pooled, estimates, errors):
    assert_allclose(pooled.params, np.mean(estimates, axis=0))
    assert_allclose(
        pooled.bse**2, np.mean(np.square(errors), axis=0) + 4 / 3 * np.var(estimates, axis=0, ddof=1)
    )


def test_lifelines_fits_keep_their_own_errors(frames):
    from lifelines import CoxPHFitter, WeibullAFTFitter

    given = {"duration_col": "t", "event_col": "event", "formula": "x + z"}
    for make, options in (
        (WeibullAFTFitter, {}),
        (CoxPHFitter, {}),
        (CoxPHFitter, {"cluster_col": "cluster"}),
    ):
        fits = [make().fit(frame, **given, **options) for frame in frames]
        pooled = smm.pool(fits)
        assert_rubins_rules(pooled, [fit.params_ for fit in fits], [fit.standard_errors_ for fit in fits])
        assert_allclose(as_results(fits[0]).pvalues, fits[0].summary["p"])
    assert pooled.rubin.df_complete == 29 and pooled.description.exponentiated == "hazard ratio"
    with pytest.raises(DataError, match="only variances"):
        pooled.wald_test("x = z")
    with pytest.raises(DataError, match="other knots"):
        smm.pool([CoxPHFitter().fit(frame, "t", "event", formula="bs(x, df=4)") for frame in frames])


def test_pyfixest_fits_keep_their_own_errors(frames):
    import pyfixest

    fits = [pyfixest.feols("y ~ x + z", frame, vcov={"CRV1": "cluster"}) for frame in frames]
    assert_rubins_rules(smm.pool(fits), [fit.coef() for fit in fits], [fit.se() for fit in fits])
    assert smm.pool(fits).rubin.df_complete == 29
    assert_allclose(as_results(fits[0]).conf_int(), fits[0].confint())
    with pytest.raises(DataError, match="other knots"):
        smm.pool([pyfixest.feols("y ~ bs(x, df=4)", frame) for frame in frames])


@pytest.mark.parametrize(
    ("model", "outcome", "name"), [(smf.logit, "event", "z"), (smf.mnlogit, "level", "level=2: z")]
)
def test_marginal_effects_are_pooled(frames, model, outcome, name):
    effects = [model(f"{outcome} ~ x + z", frame).fit(disp=0).get_margeff() for frame in frames]
    tables = np.array([each.summary_frame() for each in effects])
    assert_rubins_rules(smm.pool(effects), tables[..., 0], tables[..., 1])
    assert name in str(smm.compare([effects[0], smm.pool(effects)]))


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("empty", ["a", "c"])
def test_a_level_that_is_empty_in_some_fits_is_refused(frames, empty):
    data = [frame.astype({"g": "category"}) for frame in frames]
    fits = [smf.ols("y ~ x + g", each).fit() for each in (data[0], data[1][data[1].g != empty], data[2])]
    with pytest.raises(DataError, match=r"g\[T.c\] cannot be estimated in 1 of the 3 fits"):
        smm.pool(fits)


def test_own_splines_with_other_knots_are_refused(frames):
    with pytest.raises(DataError, match=r"bs\(x, df=4\) has other knots"):
        smm.pool([smm.ols("y ~ bs(x, df=4)", frame).fit("cc") for frame in frames])


def test_a_single_group_is_no_clustering(frames):
    crossed = {"groups": np.ones(150), "re_formula": "0", "vc_formula": {"cluster": "0 + C(cluster)"}}
    pooled = smm.pool([smf.mixedlm("y ~ x", frame, **crossed).fit() for frame in frames])
    assert pooled.rubin.df_complete == 148 and "compatible" not in str(pooled)


def test_joint_tests_cannot_outnumber_the_clusters():
    rng, terms = np.random.default_rng(0), [f"x{k}" for k in range(9)]
    data = pd.DataFrame(rng.normal(size=(400, 10)), columns=["y", *terms]).assign(clinic=np.arange(400) // 50)
    copies = [data.assign(x0=data.x0 + 0.3 * rng.normal(size=400)) for _ in range(5)]
    pooled = smm.pool(
        smf.ols("y ~ " + " + ".join(terms), each).fit(cov_type="cluster", cov_kwds={"groups": each.clinic})
        for each in copies
    )
    assert pooled.wald_test(terms[:3]).pvalue > 0.05
    for count in (8, 9):
        with pytest.raises(IdentificationError, match="outnumber the clusters"):
            pooled.wald_test(terms[:count])


def test_nested_rules_equal_an_analysis_of_variance():
    rng = np.random.default_rng(0)
    params = rng.normal(size=(5, 1, 2)) + 2 * rng.normal(size=(5, 4, 2))
    rule = Rubin(params.reshape(20, 2), np.tile(np.eye(2), (20, 1, 1)), nests=5)
    between, within = (
        6 / 5 * params.mean(axis=1).var(axis=0, ddof=1),
        3 / 4 * params.var(axis=1, ddof=1).mean(axis=0),
    )
    assert_allclose(np.diag(rule.total), total := 1 + between + within)
    assert_allclose(rule.each(np.eye(2)), total**2 / (between**2 / 4 + within**2 / 15))
    assert_allclose(rule.mcse, params.mean(axis=1).std(axis=0, ddof=1) / np.sqrt(5))
    assert 4 < rule.joint(np.eye(2), rule.total)[1] < 200


def test_d4_and_r_squared_agree_with_r():
    # chl ~ age + bmi + hyp against chl ~ age in five imputations of mice's nhanes, with mitml's
    # testModels(method="D4") and mice's pool.r.squared.
    statistics = np.array([8.69136691663, 20.7413681243, 13.3129193412, 10.4140900479, 5.06743883287])
    assert_allclose(pool_likelihood_ratios(statistics, 9.70419713072, 2), (1.97566676325, 22.7636056088))
    assert pool_likelihood_ratios(np.full(5, 6.0), 6.0, 2) == (3, np.inf)
    values = np.array([0.395217146435, 0.581687110668, 0.554280407463, 0.443175938646, 0.271406146424])
    assert pool_r_squared(values) == pytest.approx(0.453215019944)
