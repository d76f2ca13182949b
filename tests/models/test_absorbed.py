import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import smmissing as smm
from smmissing.data.design import ALL_ROWS


def firms(count, years=3, seed=0):
    """The slope of x is 1 within firms, and negative with the firms pooled."""
    rng, n = np.random.default_rng(seed), count * years
    firm, year = np.divmod(np.arange(n), years)
    effect = rng.normal(size=count)[firm]
    x, z = 2 * effect + rng.normal(size=n), rng.normal(size=n)
    y = x + 0.5 * z - 4 * effect + 0.3 * year + rng.normal(size=n)
    counts = rng.poisson(np.exp(0.4 * x - 1.3 * effect + 0.1 * year))
    columns = {"firm": firm, "year": year, "x": x, "z": z, "y": y, "counts": counts}
    return pd.DataFrame(columns).assign(plant=rng.integers(6, size=n), w=rng.uniform(0.5, 2, n))


def blank(data, name, seed=1):
    return data.assign(**{name: data[name].mask(np.random.default_rng(seed).random(len(data)) < 0.3)})


SMALL = firms(25, 5).sample(frac=0.9, random_state=0)
SLOPES = ["x", "z"]


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1"])
def test_three_sets_of_effects_equal_their_dummies(cov_type):
    result = smm.ols("y ~ x + z | firm + C(year) + plant", SMALL).fit("cc", cov_type=cov_type)
    dummies = smf.ols("y ~ x + z + C(firm) + C(year) + C(plant)", SMALL).fit(cov_type=cov_type)
    assert_allclose(result.params, dummies.params[SLOPES], rtol=1e-8)
    assert_allclose(result.bse, dummies.bse[SLOPES], rtol=1e-8)
    assert_allclose(result.predict(SMALL), dummies.fittedvalues, atol=1e-7)
    assert_allclose(result.df, dummies.df_resid)
    assert_allclose(
        [result.mean_extra("rsquared"), result.mean_extra("llf")], [dummies.rsquared, dummies.llf]
    )


@pytest.mark.parametrize("effect", ["plant:year", "plant^year"])
def test_interacted_effects_with_weights(effect):
    result = smm.ols(f"y ~ x + z | {effect}", SMALL, weights="w").fit("cc", cov_type="HC0")
    cells = SMALL.assign(cell=SMALL.plant * 10 + SMALL.year)
    dummies = smf.wls("y ~ x + z + C(cell)", cells, weights=cells.w).fit(cov_type="HC0")
    assert_allclose([result.params, result.bse], [dummies.params[SLOPES], dummies.bse[SLOPES]], rtol=1e-8)


def test_poisson_drops_units_without_counts_and_equals_dummies():
    data = firms(40, 4).eval("counts = counts * (firm > 2)")
    kept = data[data.groupby("firm").counts.transform("sum") > 0]
    result = smm.poisson("counts ~ x + z | firm + year", data, exposure="w").fit("cc", cov_type="HC0")
    formula = "counts ~ x + z + C(firm) + C(year)"
    dummies = smf.glm(formula, kept, family=sm.families.Poisson(), exposure=kept.w).fit(
        cov_type="HC0", tol=1e-12
    )
    assert result.nobs == len(kept) < len(data) and "all zero" in str(result.summary())
    assert_allclose([result.params, result.bse], [dummies.params[SLOPES], dummies.bse[SLOPES]], rtol=1e-6)
    assert_allclose(result.predict(), dummies.fittedvalues.reindex(data.index, fill_value=0), rtol=1e-5)


def test_weighting_equals_the_weighted_dummies():
    data = blank(firms(30, 8), "x")
    absorbed, dummies = (
        smm.ols(formula, data).fit("ipw", response="y + z", cov_type="HC0")
        for formula in ("y ~ x + z | firm", "y ~ x + z + C(firm)")
    )
    assert_allclose([absorbed.params, absorbed.bse], [dummies.params[SLOPES], dummies.bse[SLOPES]], rtol=1e-7)


def test_labels_units_and_row_order_do_not_matter():
    formula = "y ~ x + z | firm + year"
    other = SMALL.assign(
        firm="f" + SMALL.firm.astype(str),
        year=pd.to_datetime((2000 + SMALL.year).astype(str)),
        x=(SMALL.x + 1e5) * 1e6,
    )[::-1]
    first, second = (smm.ols(formula, data, groups="firm").fit("cc") for data in (SMALL, other))
    assert_allclose(first.tvalues, second.tvalues, rtol=1e-7)


def test_default_errors_suit_a_two_period_panel():
    model = smm.ols("y ~ x | firm", firms(2000, 2))
    assert_allclose(model.fit("cc").bse, model.fit("cc", cov_type="nonrobust").bse, rtol=0.06)


def test_a_product_loses_the_parts_that_are_absorbed():
    data = SMALL.assign(treated=SMALL.firm % 2)
    result = smm.ols("y ~ treated * C(year, Treatment(1)) | firm + year", data).fit("cc")
    dummies = smf.ols("y ~ I(treated * (year == 0)) + C(firm) + C(year)", data[data.year < 2]).fit()
    assert [name[-2] for name in result.params.index] == list("0234")
    assert result.params.iloc[0] == pytest.approx(dummies.params.iloc[-1], abs=0.5)


@pytest.mark.parametrize(
    "formula, family", [("y ~ x + z | firm", "gaussian"), ("counts ~ x + z | firm", "poisson")]
)
def test_scores_at_other_values_give_the_change_in_the_equations(formula, family):
    """Calibration moves one row. Its unit's effect must move with it."""
    data = firms(20, 4).assign(counts=lambda frame: frame.counts + 1)
    analysis = smm.glm(formula, data, family).analysis()
    fit, rows = analysis.fit(ALL_ROWS, {}, None), np.array([5, 5])
    scores = fit.cases(rows, {"x": data.x[5] + np.array([0.0, 0.7])}).at(fit.theta).scores
    moved = data.assign(x=data.x + 0.7 * (data.index == 5))
    X, y = moved[SLOPES].to_numpy(), moved[formula.split()[0]]
    eta = pd.Series(X @ fit.params)
    if family == "poisson":
        mean = (
            np.exp(eta)
            * (y.groupby(data.firm).sum() / np.exp(eta).groupby(data.firm).sum())[data.firm].values
        )
    else:
        mean = eta + (y - eta).groupby(data.firm).transform("mean")
    assert_allclose(scores[1] - scores[0], fit.transform.T @ (X.T @ (y - mean)), atol=1e-6)


@pytest.mark.parametrize(
    "formula, column", [("y ~ x + z | firm + year", "x"), ("y ~ x + z | firm + year", "y")]
)
def test_imputation_keeps_the_within_slope_of_a_short_panel(formula, column):
    full = firms(500)
    result = smm.ols(formula, blank(full, column), groups="firm").fit("mi", m=8, rng=0)
    assert_allclose(result.params, smm.ols(formula, full).fit("cc").params, atol=0.07)


def test_imputation_with_two_large_sets_of_effects():
    data, rng = firms(300, 4), np.random.default_rng(2)
    data["boss"] = rng.integers(150, size=len(data))
    effect = rng.normal(size=150)[data.boss]
    full, formula = data.assign(x=data.x + effect, y=data.y - 2 * effect), "y ~ x | firm + boss"
    result = smm.ols(formula, blank(full, "x")).fit("mi", m=8, rng=0)
    assert_allclose(result.params, smm.ols(formula, full).fit("cc").params, atol=0.1)


def test_imputation_keeps_a_poisson_slope():
    full, formula = firms(400), "counts ~ x | firm"
    result = smm.poisson(formula, blank(full, "x"), groups="firm").fit("mi", m=8, rng=0)
    assert_allclose(result.params, smm.poisson(formula, full).fit("cc").params, atol=0.05)


def test_clusters_and_many_dummies_are_imputed_as_effects():
    full = firms(120)
    data, target = blank(full, "x"), smm.ols("y ~ x | firm", full).fit("cc").params["x"]
    completed = smm.impute(data, "y ~ x", groups="firm", m=8, rng=0)
    within = np.mean([smm.ols("y ~ x | firm", each).fit("cc").params["x"] for each in completed])
    dummies = smm.ols("y ~ x + C(firm)", data).fit("mi", m=8, rng=0).params["x"]
    assert_allclose([within, dummies], target, atol=0.12)


@pytest.mark.parametrize(
    ("formula", "count"),
    [("y ~ x | firm", 1200), ("y ~ x | firm + boss", 600), ("y ~ x + C(firm) + C(boss)", 150)],
)
def test_calibration_adds_no_bias_in_a_short_panel(formula, count):
    """The named model is true and is not calibrated. Scoring rows against their own effects added 3 to 9%."""
    true, changes = {"x": smm.covariate(law="normal")}, []
    for seed in range(4):
        boss = np.random.default_rng(seed + 20).integers(count // 2, size=3 * count)
        model = smm.ols(formula, blank(firms(count, seed=seed).assign(boss=boss), "x", seed + 10))
        default, named = (model.fit(m=12, rng=0, models=models).params["x"] for models in (None, true))
        changes.append(default - named)
    assert abs(np.mean(changes)) < 0.55 / np.sqrt(count)


def test_the_bootstrap_draws_whole_units():
    with pytest.raises(smm.DataError, match="groups='firm'"):
        smm.ols("y ~ x | firm", SMALL).fit("cc", cov_type="bootstrap")
    model = smm.ols("y ~ x | firm", firms(150, 2), groups="firm")
    assert_allclose(
        model.fit("cc", cov_type="bootstrap", resamples=150, rng=0).bse, model.fit("cc").bse, rtol=0.2
    )


def test_subpopulations_and_surveys():
    full = firms(150, 4)
    target = smm.ols("y ~ x | firm", full[full.z > -1]).fit("cc")
    inside = smm.ols("y ~ x | firm", full, subset="z > -1").fit("cc")
    assert_allclose(inside.predict().dropna(), target.predict().dropna())
    imputed = smm.ols("y ~ x | firm", blank(full, "z"), subset="z > -1").fit("mi", m=4, rng=0)
    assert_allclose(imputed.params, target.params, atol=0.08)
    design = smm.survey(weights="w", psu="firm")
    absorbed, dummies = (
        smm.ols(f, SMALL, design=design).fit("cc") for f in ("y ~ x | firm", "y ~ x + C(firm)")
    )
    assert absorbed.bse["x"] == pytest.approx(dummies.bse["x"])


def test_centring_an_incomplete_term_keeps_the_coding():
    data = blank(SMALL, "x")
    centred, plain = (
        smm.iv(f"y ~ C(plant) + {x} + [z ~ w] | firm", data).fit("cc") for x in ("center(x)", "x")
    )
    assert_allclose(centred.params, plain.params)


def test_margins_that_need_no_effects():
    result = smm.ols("y ~ x + I(x ** 2) | firm", SMALL).fit("cc")
    assert result.get_margeff().params["x"] == pytest.approx(result.params @ [1, 2 * SMALL.x.mean()])
    with pytest.raises(TypeError, match="depend on the absorbed effects"):
        result.get_margeff(at={"x": [0, 1]})
    with pytest.raises(smm.DataError, match="level that the fit did not see"):
        result.predict(SMALL.assign(firm=99))


BAD = SMALL.assign(
    size=SMALL.firm * 1.5,
    age=(SMALL.firm + SMALL.year).mask(SMALL.z > 1),
    twin=SMALL.x + SMALL.year + SMALL.firm,
    gap=SMALL.firm.mask(SMALL.z > 1),
    never=1.0 * (SMALL.counts == 0) * (SMALL.z > 0),
)


@pytest.mark.parametrize(
    "formula, family, method, message",
    [
        ("I(y > 0) ~ x | firm", "binomial", "cc", "incidental parameter"),
        ("y ~ x + size | firm", "gaussian", "cc", "no variation in 'size'"),
        ("y ~ x + age | firm + year", "gaussian", "mi", "no variation in 'age'"),
        ("y ~ x + twin | firm + year", "gaussian", "cc", "'x', 'twin' are exactly collinear"),
        ("y ~ x | gap", "gaussian", "cc", "'gap' is missing in"),
        ("y ~ x | firm:year", "gaussian", "cc", "fit all"),
        ("y ~ 1 | firm", "gaussian", "cc", "needs a term"),
        ("y ~ x | np.log(w)", "gaussian", "cc", "must be a column"),
        ("y ~ x | firm | z ~ w", "gaussian", "cc", "smmissing.iv"),
        ("y ~ x | firm", "gaussian", "ml", "absorbed effects"),
        ("counts ~ x + never | firm", "poisson", "cc", "'never' runs off"),
    ],
)
def test_refusals(formula, family, method, message):
    with pytest.raises(ValueError, match=message):
        smm.glm(formula, BAD, family).fit(method)


def test_a_bar_inside_a_term_is_no_fixed_effect():
    assert len(smm.ols("y ~ I((x > 0) | (z > 0))", SMALL).fit("cc").params) == 2


def test_a_long_tailed_covariate_is_imputed_near_its_own_unit():
    """One far value would hold much of the variation within units, and pull the slope towards zero."""
    rng, unit = np.random.default_rng(0), np.arange(600) // 6
    x = rng.normal(size=100)[unit] + 0.1 * rng.standard_t(2.5, 600)
    data = pd.DataFrame({"unit": unit, "x": np.where(rng.random(600) < 0.3, np.nan, x)})
    result = smm.ols("y ~ x | unit", data.assign(y=x + rng.normal(size=600)), groups="unit").fit(m=2, rng=0)
    assert result.description.helpers["Model for x"].startswith("normal")
