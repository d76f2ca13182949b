"""Multiple imputation against known truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm
from smmissing.errors import DataError, FormulaError
from smmissing.joint.choice.score_tests import spread_predictors
from smmissing.numerics.mixing import spacing_for_imputations
from tests.validation.shapes import SHAPES


def gap(result, full, formula, **model):
    """The worst coefficient's distance from the full-data fit, in the result's standard errors."""
    target = smm.glm(formula, full, **model).fit(method="cc").params
    return ((result.params - target).abs() / result.bse).max()


def covariates(n, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    return rng, z, 0.5 * z + rng.normal(size=n)


def test_product_term_is_covered():
    errors, covered = [], []
    for seed in range(60):
        rng, z, x = covariates(500, seed)
        y = x + z + 0.5 * x * z + rng.normal(size=500)
        data = pd.DataFrame(
            {"y": y, "z": z, "x": np.where(rng.random(500) < expit(-0.9 + 0.8 * y), np.nan, x)}
        )
        result = smm.glm("y ~ x * z", data).fit(m=10, rng=seed)
        low, high = result.conf_int().loc["x:z"]
        errors.append(result.params["x:z"] - 0.5)
        covered.append(low < 0.5 < high)
    assert abs(np.mean(errors)) < 3 * np.std(errors) / np.sqrt(60)
    assert sum(covered) >= 53


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("normal, product", "normal, given z"),
        ("lognormal, log", "normal on the log scale"),
        ("lognormal, linear", "normal on the log scale"),
        ("costs with zeros, linear", "logistic for 0, and otherwise normal on the log scale"),
        ("overdispersed count, linear", "density ratio"),
        ("skewed error, product", "flexible errors"),
        ("count, product", "Poisson"),
        ("bounded, square", "logit scale"),
        ("varying spread, product", "varying spread"),
        ("wavy mean, product", "curve(z)"),
        ("logistic, square", "flexible errors"),
        ("weibull, product", "flexible errors on the log scale"),
        ("detection limit, square", "logistic for -0.5"),
        ("top-coded, log", "logistic for 2.5"),
        ("zero-inflated count, product", "commonest value"),
    ],
)
def test_default_follows_the_covariates_shape(name, law):
    shape = SHAPES[name]
    full, data = shape.sample(4000, seed=0)
    result = smm.glm(shape.formula, data).fit(m=20, rng=0)
    assert law in result.description.helpers["Model for x"]
    assert gap(result, full, shape.formula) < 2.2
    assert gap(smm.glm(shape.formula, data).fit(method="cc"), full, shape.formula) > 5


@pytest.mark.parametrize("rows", [500, 2500])
def test_hidden_subgroups_do_not_bias_a_product(rows):
    shape = SHAPES["two subgroups, product"]
    full, data = shape.sample(rows, seed=0)
    assert gap(smm.glm(shape.formula, data).fit(m=20, rng=0), full, shape.formula) < 2.2


def test_modes_whose_shares_shift_need_more_than_flexible_errors():
    shape = SHAPES["shifting modes, square"]
    full, data = shape.sample(4000, seed=0)
    model = smm.glm(shape.formula, data)
    result, named = (model.fit(m=20, rng=0, models=m) for m in (None, {"x": smm.covariate(law="flexible")}))
    assert gap(result, full, shape.formula) < 2.2 < gap(named, full, shape.formula)


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("costs with zeros, linear", "two_part"),
        ("overdispersed count, linear", "negative_binomial"),
        ("length of stay, linear", "lognormal_count"),
        ("zero-inflated count, product", "hurdle"),
        ("detection limit, square", "censored"),
        ("top-coded, log", "censored_lognormal"),
    ],
)
def test_sampling_and_integrating_a_long_tail_agree(name, law):
    shape, models = SHAPES[name], {"x": smm.covariate("z", law=law)}
    model = smm.glm(shape.formula, shape.sample(1000, seed=2)[1])
    # Rubin's rules estimate the model's own variance, which in a long tail can be well above the sandwich.
    same = {"models": models, "cov_type": "nonrobust"}
    imputed, fitted = model.fit(m=60, rng=0, **same), model.fit("ml", **same)
    assert ((fitted.params - imputed.params).abs() < 0.4 * fitted.bse).all()
    np.testing.assert_allclose(fitted.bse, imputed.bse, rtol=0.25)


@pytest.mark.parametrize("seed", range(4))
def test_a_score_whose_top_is_mostly_missing_is_no_poisson_count(seed):
    shape = SHAPES["score out of ten, square"]
    data = shape.sample(500, seed)[1]
    result = smm.glm(shape.formula, data).fit(m=20, rng=0)
    assert max(frame.x.max() for frame in result.imputations) == data.x.max() <= 10


def test_a_density_ratio_reaches_missing_values_beyond_the_observed_ones_unless_told_not_to():
    shape = SHAPES["gamma with zeros, product"]
    full, data = shape.sample(600, seed=0)
    data.loc[full.x.nlargest(3).index, "x"] = np.nan
    model, top = smm.glm(shape.formula, data.assign(site=np.arange(600) % 30), groups="site"), data.x.max()

    def largest(**wish):
        result = model.fit(m=5, rng=0, models={"x": smm.covariate(**wish)})
        assert "density ratio" in result.description.helpers["Model for x"]
        return max(frame.x.max() for frame in result.imputations)

    assert largest() > top + 1 >= largest(bounds=(0, top + 1))
    assert largest(law="tilted") <= top


def test_one_row_far_out_in_a_tail_earns_no_varying_spread():
    rng = np.random.default_rng(0)
    x, errors, weights = rng.normal(size=400), rng.normal(size=400), np.ones(400)
    x[0], errors[0] = 40, 3
    columns = np.vstack([weights, x])
    assert not spread_predictors(columns, errors**2 - 1, weights).any()
    assert spread_predictors(columns, errors**2 * np.exp(x.clip(max=3)) - 1, weights)[1]


def test_a_missing_value_far_beyond_the_observed_ones_is_reached():
    shape = SHAPES["costs with zeros, linear"]
    full, data = shape.sample(2000, seed=1)
    result = smm.glm(shape.formula, data).fit(m=20, rng=0)
    assert full.x.max() > 4 * data.x.max()
    assert result.description.helpers["Model for y"] == "normal, given x + z"
    assert np.mean([frame.x.max() for frame in result.imputations]) == pytest.approx(full.x.max(), rel=0.15)


def test_named_normal_model_is_used_and_is_biased_on_a_bounded_covariate():
    shape = SHAPES["bounded, square"]
    full, data = shape.sample(4000, seed=0)
    result = smm.glm(shape.formula, data).fit(m=20, rng=0, models={"x": "z"})
    assert result.description.helpers["Model for x"] == "normal, given z"
    assert gap(result, full, shape.formula) > 3


def test_selection_on_the_outcome_is_not_mistaken_for_skew():
    kept = 0
    for seed in range(10):
        rng, z, x = covariates(600, seed)
        y = 2 * x + z + rng.normal(size=600)
        data = pd.DataFrame({"y": y, "z": z, "x": np.where(rng.random(600) < expit(3 * y), np.nan, x)})
        kept += (
            smm.glm("y ~ x + z", data).fit(m=2, rng=0).description.helpers["Model for x"] == "normal, given z"
        )
    assert kept >= 8


def test_imputations_are_possible_values():
    data = smm.datasets.load("pbc")
    models = {"platelet": smm.covariate(bounds=(50, 730)), "copper": smm.covariate("age", law="lognormal")}
    result = smm.glm("albumin ~ age + platelet + copper + C(stage) + protime", data).fit(
        m=5, rng=0, models=models
    )
    assert result.description.helpers["Model for copper"] == "normal on the log scale, given age"
    for frame in result.imputations:
        assert frame.platelet.between(50, 730).all()
        assert (frame.copper > 0).all()
        assert (frame[["platelet", "copper"]] % 1 == 0).all().all()
        assert (frame.protime == frame.protime.round(1)).all()
        assert set(frame.stage) == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("models", "error", "message"),
    [
        ({"Solar_R": "Ozone"}, FormulaError, "Leave out the outcome"),
        ({"Month": "Wind"}, FormulaError, "neither in the formula"),
        ({"Solar_R": smm.covariate(bounds=(50, None))}, DataError, "outside its bounds"),
        ({"Solar_R": smm.covariate(law="censored")}, DataError, "needs a point mass at an end of 'Solar_R'"),
    ],
)
def test_impossible_models_are_refused(models, error, message):
    with pytest.raises(error, match=message):
        smm.glm("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality")).fit(models=models)


OUTCOMES = {
    "overdispersed": ("poisson", lambda r, x: r.negative_binomial(1, 1 / (1 + np.exp(0.5 + 0.4 * x)))),
    "zero-heavy": ("poisson", lambda r, x: r.poisson(np.exp(1 + 0.4 * x)) * (r.random(len(x)) < 0.5)),
    "amount": ("poisson", lambda r, x: 100 * np.exp(0.4 * x + 0.7 * r.normal(size=len(x)))),
    "skewed, unequal": ("gaussian", lambda r, x: x + np.exp(0.3 * x) * (r.exponential(size=len(x)) - 1)),
    "binary": ("gaussian", lambda r, x: r.random(len(x)) < expit(x)),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_misshapen_missing_outcome_agrees_with_complete_cases(name):
    family, draw = OUTCOMES[name]
    rng, z, x = covariates(1500, 1)
    y = pd.Series(draw(rng, x) * 1.0)
    model = smm.glm("y ~ x + z", pd.DataFrame({"y": y.mask(rng.random(1500) < 0.4), "x": x, "z": z}), family)
    imputed, complete = (
        model.fit(method, cov_type="HC0", **o) for method, o in [("mi", {"m": 60, "rng": 0}), ("cc", {})]
    )
    assert ((imputed.params - complete.params).abs() < 0.45 * complete.bse).all()
    np.testing.assert_allclose(imputed.bse, complete.bse, rtol=0.2)
    if (y % 1 == 0).all():
        assert (imputed.imputations[0].y % 1 == 0).all()
    assert (imputed.imputations[0].y >= 0).all() == (y >= 0).all()


@pytest.mark.parametrize("name", ["zero-heavy", "amount", "binary"])
def test_misshapen_outcome_does_not_bias_an_imputed_covariate(name):
    family, draw = OUTCOMES[name]
    rng, z, x = covariates(4000, 2)
    full = pd.DataFrame({"y": draw(rng, x) * 1.0, "x": x, "z": z})
    data = full.assign(x=full.x.mask(rng.random(4000) < 0.7 * full.y.rank(pct=True)))
    result = smm.glm("y ~ x + z", data, family).fit(m=20, rng=0, cov_type="HC0")
    assert gap(result, full, "y ~ x + z", family=family) < 2.2


def test_sampling_weights_enter_the_imputation():
    rng, z, x = covariates(4000, 3)
    w = np.exp(0.7 * rng.normal(size=4000))
    full = pd.DataFrame({"y": x * (1 + np.log(w)) + z + rng.normal(size=4000), "x": x, "z": z, "w": w})
    data = full.assign(y=full.y.mask(rng.random(4000) < expit(2 * np.log(w) - 1)))
    model = smm.glm("y ~ x + z", data, weights="w")
    assert gap(model.fit(m=20, rng=0), full, "y ~ x + z", weights="w") < 2.2
    assert gap(model.fit(method="cc"), full, "y ~ x + z", weights="w") > 5


def clustered(seed, clusters=60, size=10):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(clusters), size)
    w, x = rng.normal(size=clusters)[g], rng.normal(size=len(g))
    y = x + 0.5 * w + rng.normal(size=clusters)[g] + rng.normal(size=len(g))
    return rng, pd.DataFrame({"y": y, "x": x, "w": w, "g": g})


def test_cluster_level_variable_has_one_value_per_cluster():
    rng, full = clustered(0)
    data = full.assign(w=full.w.mask((full.g % 4 == 0) | (rng.random(600) < 0.1)))
    result = smm.glm("y ~ x + center(w)", data, groups="g").fit(m=10, rng=0)
    for frame in result.imputations:
        assert (frame.groupby("g").w.nunique(dropna=False) == 1).all()
        assert frame.w[full.g % 4 != 0].equals(full.w[full.g % 4 != 0])
    assert result.df.max() < 59


def test_imputed_outcomes_keep_their_clustering():
    rng, full = clustered(1)
    data = full.assign(y=full.y.mask(rng.random(600) < 0.5))
    imputed = smm.glm("y ~ x + w", data, groups="g").fit(m=20, rng=0)
    assert imputed.bse["w"] == pytest.approx(
        smm.glm("y ~ x + w", full, groups="g").fit(method="cc").bse["w"], rel=0.15
    )


def test_paired_difference_uses_either_column():
    rng = np.random.default_rng(4)
    full = pd.DataFrame(rng.multivariate_normal([0, 1], [[1, 0.7], [0.7, 1]], 900), columns=["pre", "post"])
    lose = rng.integers(2, size=900)
    data = full.assign(
        post=full.post.mask((lose == 0) & (full.pre > 0)), pre=full.pre.mask((lose == 1) & (full.post < 0.5))
    )
    result = smm.glm("I(post - pre) ~ 1", data).fit(rng=0)
    expected = smm.mvn(data).fit().t_test("mean[post] = mean[pre]")
    assert result.params.iloc[0] == pytest.approx(np.squeeze(expected.effect), abs=0.4 * result.bse.iloc[0])


def test_m_grows_until_the_monte_carlo_error_is_small():
    rng, z, x = covariates(400, 5)
    data = pd.DataFrame(
        {"y": x + z + rng.normal(size=400), "z": z, "x": np.where(rng.random(400) < 0.7, np.nan, x)}
    )
    result = smm.glm("y ~ x + z", data).fit(rng=0)
    assert result.m > 20
    assert (result.mcse_bse / result.bse).max() < 0.055


@pytest.mark.parametrize(("correlation", "is_slow"), [(0.3, False), (0.95, True)])
def test_mixing_check_tells_slow_chains_from_quick_ones(correlation, is_slow):
    traces = np.random.default_rng(6).normal(size=(4, 60, 8))
    for sweep in range(1, 60):
        traces[:, sweep, 0] = (
            correlation * traces[:, sweep - 1, 0] + np.sqrt(1 - correlation**2) * traces[:, sweep, 0]
        )
    assert (spacing_for_imputations(traces, 3) > 3) == is_slow
