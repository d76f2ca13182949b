import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import smmissing as smm
from smmissing.errors import DataError

VALUES = [f"pv{k}" for k in range(5)]


@pytest.fixture(scope="module")
def pupils():
    rng, n = np.random.default_rng(0), 300
    data = pd.DataFrame(
        {"x": rng.normal(size=n), "g": rng.choice(list("abc"), n), "school": np.arange(n) // 10}
    )
    ability = data.x + rng.normal(size=n)
    data["passed"] = (ability + rng.logistic(size=n) > 0) * 1
    return data.assign(**{name: ability + 0.5 * rng.normal(size=n) for name in VALUES})


@pytest.fixture(scope="module")
def plausible(pupils):
    return smm.Imputations.from_columns(pupils, {"math": VALUES})


def test_a_model_pools_its_fit_to_each_data_set(pupils, plausible):
    result = smm.ols("math ~ x + g", plausible).fit(cov_type="nonrobust")
    expected = smm.pool(smf.ols(f"{name} ~ x + g", pupils).fit() for name in VALUES)
    assert_allclose(result.to_frame(), expected.to_frame(), rtol=1e-6)
    assert result.wald_test("g").pvalue == pytest.approx(expected.wald_test("g").pvalue)
    assert_allclose(result.predict(), result.predict(pupils))
    assert result.m == 5 and result.rubin.nests is None and result.nobs_complete == 0
    assert "5 completed data sets were supplied" in smm.report(result).as_html()


def test_margins_are_pooled_too(plausible):
    result = smm.logit("passed ~ math + g", plausible).fit(cov_type="nonrobust")
    effects = [smf.logit("passed ~ math + g", frame).fit(disp=0).get_margeff() for frame in plausible]
    expected, margins = smm.pool(effects), result.get_margeff()
    assert margins.margeff[margins.params.index.get_loc("math")] == pytest.approx(
        expected.params["math"], rel=1e-5
    )
    assert margins.bse["math"] == pytest.approx(expected.bse["math"], rel=1e-4)
    # No one data set may stand for the others.
    assert result.predict().isna().all()


def test_measures_of_fit_use_every_data_set(plausible):
    result, fits = (
        smm.ols("x ~ math + g", plausible).fit(),
        [smf.ols("x ~ math + g", each).fit() for each in plausible],
    )
    expected = np.tanh(np.mean([np.arctanh(fit.rsquared**0.5) for fit in fits])) ** 2
    assert result.rsquared == pytest.approx(expected) == smm.ols("x ~ math + g", plausible).fit("ml").rsquared
    each = [fit.compare_lr_test(smf.ols("x ~ g", plausible[0]).fit())[0] for fit in fits]
    stacked = (
        smf.ols("x ~ math + g", long := pd.concat(plausible))
        .fit()
        .compare_lr_test(smf.ols("x ~ g", long).fit())[0]
        / 5
    )
    test = result.compare_lr_test(smm.ols("x ~ g", plausible).fit())
    assert test.statistic == pytest.approx(stacked / (1 + 6 / 4 * (np.mean(each) - stacked)))
    assert not hasattr(result, "aic")


def test_splines_share_their_knots(plausible):
    result = smm.ols("x ~ bs(math, df=4)", plausible).fit("cc")
    grid = pd.DataFrame({"math": [-1.0, 0.0, 2.0]})
    assert_allclose(result.predict(grid), np.mean([fit.predict(grid) for fit in result.fits], axis=0))


def test_values_still_missing_are_imputed_within_each(pupils):
    holed = pupils.assign(x=pupils.x.mask(np.arange(300) % 3 == 0))
    model = smm.ols("math ~ x", smm.Imputations.from_columns(holed, {"math": VALUES}), groups="school")
    result = model.fit(m=3, rng=0)
    estimates = np.array(
        [smf.ols("math ~ x", frame).fit().params["x"] for frame in result.imputations]
    ).reshape(5, 3)
    added = 6 / 5 * estimates.mean(axis=1).var(ddof=1) + 2 / 3 * estimates.var(axis=1, ddof=1).mean()
    assert result.params["x"] == pytest.approx(estimates.mean())
    assert result.bse["x"] ** 2 == pytest.approx(result.rubin.within[1, 1] + added)
    assert result.df["x"] < 29 and result.get_margeff().bse["x"] == pytest.approx(result.bse["x"])
    assert_allclose(smm.compare(model, {"cc": {}, "mi": {"m": 3}}, rng=0).params["mi"], result.params)
    with pytest.raises(ValueError, match="not 'bayes'"):
        model.fit("bayes")


@pytest.mark.parametrize(
    ("number", "row"), [("_mi_m", "_mi_id"), ("_Imputation_", None), (".imp", "household")]
)
def test_long_forms_of_other_programs(plausible, number, row):
    long = plausible.to_long(imputation=number, row="row", original=number == "_mi_m").reset_index(drop=True)
    if row:
        long[row] = long.row + 1000 * (row == "household")
    if number == "_mi_m":
        long["_mi_miss"] = np.where(long[number] == 0, 1, np.nan)
    read = smm.Imputations.from_long(long.drop(columns="row"), row=row if row == "household" else None)
    assert read[3].reset_index(drop=True)[list(plausible.data)].equals(plausible[3])
    assert set(read.data) - set(plausible.data) == {row} & {"household"}


def test_columns_beside_the_observed_one():
    data = pd.DataFrame({"g": ["a", None, "b"], "g1": ["a", "a", "b"], "g2": [None, "b", None]})
    read = smm.Imputations.from_columns(data, {"g": ["g1", "g2"]})
    assert [frame.g.tolist() for frame in read] == [list("aab"), list("abb")]
    with pytest.raises(DataError, match="other values"):
        smm.Imputations.from_columns(data.assign(g1="b"), {"g": ["g1", "g2"]})
    with pytest.raises(DataError, match="one column for each imputation"):
        smm.Imputations.from_columns(data, {"u": ["g1", "g2"], "v": ["g"]})
