"""Maximum likelihood for a regression: against direct integration, closed forms and invariances."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

import smmissing as smm
from smmissing.errors import DataError, IdentificationError
from smmissing.joint.integration import batches
from smmissing.joint.integration.likelihood import IntegratedLikelihood
from smmissing.joint.likelihood import maximum
from smmissing.joint.likelihood.model import build_model


def sample(n=300, seed=1):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + 0.87 * rng.normal(size=n)
    y = 1 + x + 0.5 * z + rng.normal(size=n)
    full = pd.DataFrame({"y": y, "x": x, "z": z, "noise": rng.normal(size=n)})
    return full, full.assign(x=full.x.mask(rng.random(n) < special.expit(-0.7 + 0.8 * (y - 1))))


FULL, DATA = sample()
PLAIN = {"x": "z"}


def mixed_model(family):
    rng = np.random.default_rng(2)
    data = DATA.assign(
        g=pd.Series(rng.choice(list("abc"), len(DATA))).mask(rng.random(len(DATA)) < 0.2),
        w=np.exp(FULL.noise / 2 + FULL.x / 4).mask(rng.random(len(DATA)) < 0.15),
        y={"binomial": FULL.y > 1, "negative_binomial": rng.poisson(np.exp(FULL.y / 2))}.get(family, FULL.y),
    )
    problem = smm.glm("y ~ x * z + g + w", data, family, weights=np.exp(data.z / 4)).analysis()
    return build_model(problem, {"g": "z", "x": "z + g", "w": smm.covariate("x", law="flexible")}, None, None)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "negative_binomial"])
def test_derivatives_equal_numerical_ones(family):
    model = mixed_model(family)
    theta, directions = model.start, np.random.default_rng(0).normal(size=(3, len(model.start))) * 1e-5
    with np.errstate(all="ignore"):
        likelihood = maximum.likelihood_of(model, theta)
        gradient, information = likelihood.gradient(theta), likelihood.information(theta)
        assert_allclose(sum(s.sum(axis=0) for _, s in likelihood.row_scores(theta)), gradient, atol=1e-8)
        for step in directions:
            rise = likelihood.loglike(theta + step) - likelihood.loglike(theta - step)
            assert rise == pytest.approx(2 * gradient @ step, rel=1e-5)
            bend = likelihood.gradient(theta - step) - likelihood.gradient(theta + step)
            assert_allclose(bend, 2 * information @ step, rtol=1e-4, atol=1e-9)


def test_em_never_lowers_the_likelihood():
    model = mixed_model("gaussian")
    theta = np.concatenate([factor.regression.initial for factor in model.sequential.factors])
    with np.errstate(all="ignore"):
        likelihood = maximum.likelihood_of(model, theta)
        values = [likelihood.loglike(theta)]
        for _ in range(6):
            theta = likelihood.em_step(theta)
            values.append(likelihood.loglike(theta))
    assert (np.diff(values) > 0).all()
    result = smm.glm("y ~ x * z", DATA).fit("ml")
    assert (np.diff(result.history) >= 0).all()
    assert result.history[-1] == result.llf


def test_monotone_bivariate_normal_has_andersons_estimates():
    seen = DATA.dropna()
    slope, level = np.polyfit(seen.y, seen.x, 1)
    variance = np.var(seen.x - slope * seen.y) + slope**2 * np.var(DATA.y)
    beta = slope * np.var(DATA.y) / variance
    result = smm.glm("y ~ x", DATA).fit("ml", models={"x": "1"})
    mean = level + slope * DATA.y.mean()
    assert_allclose(result.params, [DATA.y.mean() - beta * mean, beta], rtol=1e-7)
    assert_allclose(result.covariate_results["x"].params, [mean, np.sqrt(variance)], rtol=1e-7)


@pytest.mark.parametrize("count", [1, 3, 6])
def test_closed_form_equals_quadrature(count, monkeypatch):
    rng = np.random.default_rng(count)
    x = rng.normal(size=(150, count)) + rng.normal(size=(150, 1))
    data = pd.DataFrame(x).add_prefix("x").mask(rng.random(x.shape) < 0.15)
    data[:8], names = np.nan, list(data)
    data = data.assign(y=x.mean(axis=1) + rng.normal(size=150), t=rng.normal(size=150) / 5)
    model = smm.glm("y ~ " + " + ".join(names), data, offset="t", groups=np.arange(150) // 3)
    models = {name: " + ".join(["1", *names[:k]]) for k, name in enumerate(names)}
    closed = model.fit("ml", models=models)
    monkeypatch.setattr(maximum, "closed_form", lambda chain: None)
    numerical = model.fit("ml", models=models)
    tolerance = 0.02 if count > 4 else 2e-3
    assert closed.integration_error == 0 < numerical.integration_error < tolerance
    assert np.abs((numerical.params - closed.params) / closed.bse).max() < tolerance
    assert_allclose(numerical.bse, closed.bse, rtol=tolerance)
    assert numerical.llf == pytest.approx(closed.llf, abs=5 * tolerance)


@pytest.mark.parametrize(
    ("formula", "mean", "sd"),
    [
        ("y ~ x + I(x ** 2)", lambda b, x: b[0] + b[1] * x + b[2] * x**2, 0.15),
        ("y ~ I(x > 0) + x", lambda b, x: b[0] + b[1] * (x > 0) + b[2] * x, 0.7),
    ],
)
def test_two_peaks_and_jumps_are_integrated(formula, mean, sd):
    data = DATA.assign(y=mean([0, 0.5, 1], FULL.x) + sd * FULL.noise)
    result = smm.glm(formula, data).fit("ml", models=PLAIN)
    a, b, spread = result.covariate_results["x"].params

    def density(rows, x):
        outcome = stats.norm.pdf(rows.y.to_numpy(), mean(result.params.to_numpy(), x), sigma)
        return outcome * stats.norm.pdf(x, a + b * rows.z.to_numpy(), spread)

    sigma, seen, grid = result.description.statistics["Sigma"], data.dropna(), np.arange(-6.998, 7, 0.004)
    unseen = density(data[data.x.isna()], grid[:, None]).sum(axis=0) * 0.004
    expected = np.log(density(seen, seen.x.to_numpy())).sum() + np.log(unseen).sum()
    assert result.llf == pytest.approx(expected, abs=0.03)


def test_a_product_of_two_missing_values_keeps_both_branches():
    data = FULL.assign(y=FULL.x * FULL.z + 0.3 * FULL.noise)[:150]
    data.loc[:39, ["x", "z"]] = np.nan
    result = smm.glm("y ~ x:z", data).fit("ml", models={"z": "1", "x": "z"})
    (a, b), sigma = result.params, result.description.statistics["Sigma"]
    (level, slope, spread), of_z = (result.covariate_results[name].params for name in "xz")
    # Given z, the outcome is normal.
    z, seen = np.arange(-7, 7, 0.01)[:, None], data[40:]
    given_z = stats.norm.pdf(data.y[:40], a + b * z * (level + slope * z), np.hypot(sigma, b * z * spread))
    expected = np.log((given_z * stats.norm.pdf(z, *of_z)).sum(axis=0) * 0.01).sum()
    expected += stats.norm.logpdf(seen.y, a + b * seen.x * seen.z, sigma).sum()
    expected += (
        stats.norm.logpdf(seen.x, level + slope * seen.z, spread) + stats.norm.logpdf(seen.z, *of_z)
    ).sum()
    assert result.llf == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("family", [sm.families.Gaussian(), sm.families.Gamma(sm.families.links.Log())])
def test_nothing_missing_gives_the_plain_fit(family):
    data = FULL.assign(y=np.exp(FULL.y / 3))
    plain = smf.glm("y ~ x * z", data, family=family).fit(tol=1e-12)
    assert_allclose(smm.glm("y ~ x * z", data, family).fit("ml").params, plain.params, rtol=1e-6)


def test_weights_and_clusters_give_the_sandwich():
    data = FULL.assign(y=FULL.y > 1, w=np.exp(FULL.noise / 2), g=np.arange(len(FULL)) // 5)
    weighted = smm.glm("y ~ x + z", data, "binomial", weights="w")
    assert_allclose(weighted.fit("ml").bse, weighted.fit("cc", cov_type="HC0").bse, rtol=1e-5)
    clustered = smm.glm("y ~ x + z", data, "binomial", groups="g")
    plain = [clustered.fit(method, cov_type="HC0").bse for method in ("ml", "cc")]
    assert_allclose(plain[0] * np.sqrt(299 / 297), plain[1], rtol=1e-5)
    assert_allclose(clustered.fit("ml").bse, clustered.fit("cc").bse, rtol=0.05)


def test_row_order_units_and_weight_scale_do_not_matter():
    data = DATA.assign(x=np.exp(DATA.x / 2), w=np.exp(DATA.noise / 4))
    result = smm.glm("y ~ x * z", data, weights="w").fit("ml")
    changed = data.assign(x=data.x * 1e9, y=data.y * 1e-3, z=data.z + 1000, w=100 * data.w)
    other = smm.glm("y ~ x * z", changed.sample(frac=1, random_state=0), weights="w").fit("ml")
    assert other.params["x:z"] * 1e12 == pytest.approx(result.params["x:z"], rel=1e-5)
    assert other.bse["x:z"] * 1e12 == pytest.approx(result.bse["x:z"], rel=1e-5)


def test_rebuilt_batches_equal_cached_ones(monkeypatch):
    model = mixed_model("binomial")
    factors = tuple(replace(f, regression=f.regression.without_prior()) for f in model.sequential.factors)
    with np.errstate(all="ignore"):
        cached = IntegratedLikelihood(replace(model.sequential, factors=factors), model.start)
        monkeypatch.setattr(batches, "_NUMBERS_CACHED", 0)
        rebuilt = IntegratedLikelihood(replace(model.sequential, factors=factors), model.start)
        assert_allclose(rebuilt.information(model.start), cached.information(model.start), atol=1e-9)


def test_default_model_is_unbiased_for_a_skewed_covariate():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.8, 3000)
    full = pd.DataFrame({"x": x, "y": 0.6 * x + rng.normal(size=3000)})
    model = smm.glm("y ~ x", full.assign(x=full.x.mask(rng.random(3000) < special.expit(2 * full.y - 2))))
    truth, default = smf.ols("y ~ x", full).fit().params.x, model.fit("ml")
    assert abs(default.params.x - truth) < 2 * default.bse.x
    assert abs(model.fit("ml", models={"x": "1"}).params.x - truth) > 3 * default.bse.x


def test_a_close_auxiliary_restores_the_full_data_estimate():
    result = smm.glm("y ~ x * z", DATA.assign(a=FULL.x + 0.1 * FULL.noise), auxiliary=["a"]).fit("ml")
    full = smf.ols("y ~ x * z", FULL).fit()
    assert np.abs((result.params - full.params) / full.bse).max() < 0.3


def test_no_complete_row_is_needed():
    full = sample(1500)[0][["y", "x", "z"]]
    result = smm.glm("y ~ x + z", full.mask(np.arange(1500)[:, None] % 3 == np.arange(3))).fit("ml")
    assert np.abs((result.params - [1, 1, 0.5]) / result.bse).max() < 3


def test_multinomial_estimates_are_in_the_users_units():
    levels = pd.cut(FULL.x + FULL.noise, [-9, -0.5, 0.5, 9], labels=list("abc"))
    # A row that shows only z adds nothing to either model.
    data = FULL.assign(g=levels, z=50 + 10 * FULL.z)
    data.loc[:9, ["g", "y"]] = np.nan
    own = smm.glm("y ~ g + z", data).fit("ml", models={"g": "z"}, cov_type="nonrobust").covariate_results["g"]
    plain = sm.MNLogit(levels.cat.codes[10:], sm.add_constant(data.z[10:])).fit(disp=False)
    assert list(own.params.index) == ["b: Intercept", "b: z", "c: Intercept", "c: z"]
    assert_allclose(own.params, plain.params.to_numpy().T.ravel(), rtol=1e-5)
    assert_allclose(own.bse, plain.bse.to_numpy().T.ravel(), rtol=1e-4)


def test_separation_in_a_helper_is_recorded():
    result = smm.glm("y ~ b + z", DATA.assign(b=(DATA.z > 0.3).mask(DATA.x.isna()))).fit("ml")
    assert "The model for b has no finite maximum" in result.description.notes[0]
    assert result.params.iloc[2] == pytest.approx(1, abs=0.3)


def test_a_level_without_the_covariate_gets_a_wide_interval():
    level = np.where(DATA.x.isna() & (DATA.noise > 1), "c", np.where(DATA.noise > 0, "a", "b"))
    result = smm.glm("y ~ x + z + g", DATA.assign(g=level)).fit("ml")
    known = smf.ols("y ~ x + z + g", FULL.assign(g=level)).fit()
    assert result.bse["g[T.c]"] > 1.5 * known.bse["g[T.c]"]
    assert "never observed at g = c" in result.description.helpers["Model for x"]


def test_likelihood_ratio_tests_only_the_formula():
    data = DATA.assign(y=DATA.y - 0.5 * DATA.z)
    full = smm.glm("y ~ x + z", data).fit("ml", cov_type="nonrobust")
    by_hand = 2 * (full.llf - smm.glm("y ~ x", data).fit("ml", models=PLAIN).llf)
    test = full.compare_lr_test(smm.glm("y ~ x", data).fit("ml"))
    assert (test.statistic, test.df) == (pytest.approx(by_hand, abs=1e-6), 1)
    without_x = full.compare_lr_test(smm.glm("y ~ z", data).fit("ml"))
    assert without_x.df == 1
    assert 0.5 < without_x.statistic / full.tvalues.x**2 < 1


def test_completed_rows_stand_for_the_population():
    data = DATA.assign(y=DATA.y.mask(DATA.noise > 1))
    result = pickle.loads(pickle.dumps(smm.glm("y ~ x + z", data).fit("ml", models=PLAIN)))
    parts = list(result.joint.completed())
    rows, weights = (np.concatenate([part[k] for part in parts]) for k in (0, 2))
    means = np.bincount(rows, weights * np.concatenate([part.values["x"] for part in parts]))
    assert_allclose(np.bincount(rows, weights), 1)
    assert_allclose(means[data.x.notna()], data.x.dropna())
    own = result.covariate_results["x"].params
    assert means.mean() == pytest.approx(own.Intercept + own.z * data.z.mean(), abs=1e-4)


def test_what_has_no_likelihood_is_refused():
    with pytest.raises(IdentificationError, match="fits the observed rows exactly"):
        smm.glm("y ~ x + z", DATA.assign(y=FULL.x + FULL.z)).fit("ml", models=PLAIN)
    with pytest.raises(DataError, match="not a whole number"):
        smm.glm("y ~ x", DATA.assign(y=special.expit(DATA.y)), "binomial").fit("ml", models=PLAIN)


def test_categories_with_too_many_combinations_are_integrated():
    rng = np.random.default_rng(11)
    full = pd.DataFrame({name: rng.choice(list("abcdefg"), 500) for name in ("f", "g", "h")})
    full["x"] = rng.normal(size=500)
    full["y"] = rng.normal(full.x + (full.f < "d"))
    data = full.copy()
    data.loc[:9, ["f", "g", "h", "x"]] = np.nan
    model = smm.glm("y ~ x + f + g + h", data)
    fitted, complete = model.fit("ml"), model.fit("cc")
    assert ((fitted.params - complete.params).abs() < 0.3 * complete.bse).all()
