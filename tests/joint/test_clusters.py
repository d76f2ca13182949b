import numpy as np
import pandas as pd
import pytest

import smmissing as smm


def schools(slope_sd):
    rng, school = np.random.default_rng(0), np.repeat(range(60), 30)
    x, error = rng.normal(size=(2, len(school)))
    y = rng.normal(0, 0.5, 60)[school] + rng.normal(1, slope_sd, 60)[school] * x + error
    return pd.DataFrame({"school": school, "x": x, "y": y}), rng.random(len(school)) < 0.4


def slope_variance(data):
    return np.var([np.polyfit(own.x, own.y, 1)[0] for _, own in data.groupby("school")])


@pytest.mark.parametrize("column", ["y", "x"])
def test_slopes_that_vary_by_cluster_survive_imputation(column):
    full, gaps = schools(0.5)
    result = smm.ols("y ~ x", full.assign(**{column: full[column].mask(gaps)}), groups="school").fit(
        m=8, rng=0
    )
    assert "slopes of x" in result.description.helpers["Model for y"]
    assert np.mean([slope_variance(each) for each in result.imputations]) == pytest.approx(
        slope_variance(full), rel=0.2
    )
    assert result.bse["x"] > 0.95 * smm.ols("y ~ x", full, groups="school").fit("cc").bse["x"]


def test_one_mistyped_cell_leaves_a_variable_to_its_cluster():
    full, gaps = schools(0.0)
    full["budget"] = np.random.default_rng(1).normal(size=60)[full.school] + (full.index == np.argmin(gaps))
    with pytest.warns(smm.DataWarning, match="'budget' has one value in each cluster, except in 1 row"):
        result = smm.ols("y ~ budget", full.assign(budget=full.budget.mask(gaps)), groups="school").fit(m=2)
    assert result.imputations[0].budget.equals(full.budget)


def test_clusters_that_lack_a_persistent_variable_mix_quickly():
    rng, firm = np.random.default_rng(0), np.repeat(range(150), 3)
    x = rng.normal(size=150)[firm] + 0.1 * rng.normal(size=450)
    data = pd.DataFrame({"firm": firm, "x": np.where(firm < 40, np.nan, x), "y": x + rng.normal(size=450)})
    result = smm.ols("y ~ x | firm", data).fit(m=10, rng=0)
    assert result.description.statistics["Sweeps between imputations"] < 50
    assert np.mean([each.x[firm < 40].std() for each in result.imputations]) == pytest.approx(1, abs=0.2)


def test_equal_slopes_stay_equal():
    full, gaps = schools(0.0)
    result = smm.ols("y ~ x", full.assign(y=full.y.mask(gaps)), groups="school").fit(m=2, rng=0)
    assert "slopes" not in result.description.helpers["Model for y"]


def test_a_units_own_slope_does_not_turn_its_outlying_outcomes_into_wild_covariates():
    rng, (unit, period) = np.random.default_rng(0), np.divmod(np.arange(1000), 25)
    x = rng.normal(size=1000)
    y = rng.normal(0, 0.5, 40)[unit] * x + rng.normal(size=1000) + 12 * ((unit < 3) & (period < 2))
    holed = pd.DataFrame({"unit": unit, "y": y, "x": np.where((y > 6) | (rng.random(1000) < 0.3), np.nan, x)})
    result = smm.ols("y ~ x | unit", holed, groups="unit").fit(m=10, rng=0)
    assert np.mean([each.x[y > 6].abs().mean() for each in result.imputations]) < 2
