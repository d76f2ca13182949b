"""`impute` without a formula, against the same analysis of the full data."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm
from smmissing.errors import DataError


def blank(data, columns, share=0.35, seed=0):
    rng = np.random.default_rng([seed, 1])
    return data.assign(**{name: data[name].mask(rng.random(len(data)) < share) for name in columns.split()})


def normal(n, columns="x z e", seed=0):
    names = columns.split()
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n, len(names))), columns=names)


def estimates(formula, data, family="gaussian"):
    return smm.glm(formula, data, family).fit("cc").params


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("term", ["x:z", "I(x ** 2)", "x:z:b"])
def test_products_and_squares_survive(term, column):
    full = normal(4000).assign(b=np.arange(4000) % 2)
    full["y"] = 0.5 * full.x + 0.6 * full.eval(term.replace(":", "*").removeprefix("I")) + full.pop("e")
    formula = f"y ~ x + z + b + {term}"
    found = estimates(formula, smm.impute(blank(full, column), m=3, rng=0))
    assert found[term] == pytest.approx(estimates(formula, full)[term], rel=0.1)


def test_a_rare_outcome_keeps_its_odds_ratio():
    full, rng = normal(8000, "z"), np.random.default_rng(1)
    full["b"] = rng.binomial(1, expit(2 * full.z))
    full["y"] = rng.binomial(1, expit(-1 - 2.5 * full.b - full.z))
    found = estimates("y ~ b + z", smm.impute(blank(full, "b"), m=4, rng=0), "binomial")
    assert found["b"] == pytest.approx(estimates("y ~ b + z", full, "binomial")["b"], abs=0.2)


@pytest.mark.parametrize("column", ["x", "y", "x y"])
def test_cluster_effects_may_be_correlated_with_covariates(column):
    firm = np.repeat(range(600), 3)
    effect, noise = normal(600, seed=1).x.to_numpy()[firm], normal(1800)
    full = pd.DataFrame({"firm": firm, "x": 2 * effect + noise.x})
    full["y"] = full.x - 4 * effect + noise.e
    imputations = smm.impute(blank(full, column, 0.3), groups="firm", m=5, rng=0)
    assert estimates("y ~ x | firm", imputations)["x"] == pytest.approx(
        estimates("y ~ x | firm", full)["x"], abs=0.08
    )


@pytest.mark.parametrize("column", ["x", "y"])
def test_slopes_may_vary_between_clusters(column):
    school, effects = np.repeat(range(60), 30), normal(60, seed=1) / 2
    full = normal(1800, "x e").assign(school=school)
    full["y"] = effects.z.to_numpy()[school] + (1 + effects.x.to_numpy()[school]) * full.x + full.pop("e")

    def variance(data):
        slopes = [np.polyfit(part.x, part.y, 1, cov=True) for _, part in data.groupby("school")]
        return np.var([slope[0] for slope, _ in slopes]) - np.mean([cov[0, 0] for _, cov in slopes])

    imputations = smm.impute(blank(full, column, 0.4), groups="school", m=8, rng=0)
    assert 0.75 < np.mean([variance(frame) for frame in imputations]) / variance(full) < 1.3


def test_a_clusters_own_column_has_one_value_in_it():
    full = normal(600, "x e").assign(school=np.arange(600) // 6)
    full["size"] = normal(100, seed=2).x.to_numpy()[full.school]
    full["y"] = 2 * full["size"] + full.pop("e")
    data = blank(full, "size")
    data.loc[data.school < 30, "size"] = np.nan
    frame = smm.impute(data, groups="school", m=2, rng=0)[0]
    assert (frame.groupby("school")["size"].nunique() == 1).all()
    assert frame["size"][180:].equals(full["size"][180:])
    assert np.corrcoef(frame["size"][:180], full["size"][:180])[0, 1] > 0.9


@pytest.mark.parametrize("formula", [None, "y ~ x"])
def test_by_imputes_each_group_from_its_own_rows(formula):
    full = normal(600, "x e").assign(arm=["a", "b"] * 300)
    full["y"] = np.where(full.arm == "a", 10 + full.x, -10 - 2 * full.x) + full.pop("e")
    data = blank(full, "y")
    imputations = smm.impute(data, formula, by="arm", m=3, rng=0)
    np.testing.assert_allclose(
        estimates("y ~ x * arm", imputations), estimates("y ~ x * arm", full), atol=0.2
    )
    with pytest.raises(smm.SmmissingError, match="arm"):
        smm.impute(data.assign(y=data.y.where(data.arm == "a")), formula, by="arm")
    with pytest.raises(DataError, match="by='arm' is missing"):
        smm.impute(blank(data, "arm"), formula, by="arm")


def test_named_models_are_used_as_written():
    full = normal(3000).eval("y = x + z + e").drop(columns="e")
    data, lacks = blank(full, "y"), blank(full, "y").y.isna()
    imputations = smm.impute(data, models={"y": "x"}, m=2, rng=0)
    np.testing.assert_allclose(estimates("y ~ x + z", imputations[0][lacks])[1:], [1, 0], atol=0.15)
    wish = smm.covariate("x + z", law="normal", bounds=(-9, 9))
    drawn = smm.impute(data, models={"y": wish}, m=2, rng=0)[0].y[lacks]
    assert not drawn.isin(data.y).any() and drawn.std() == pytest.approx(np.sqrt(3), rel=0.1)
    with pytest.raises(TypeError, match="needs a formula"):
        smm.impute(data, models={"y": smm.covariate(law="hurdle")})
    with pytest.raises(smm.FormulaError, match="itself"):
        smm.impute(data, models={"y": "x + y"})


def test_delta_shifts_the_imputed_values_alone():
    data = blank(normal(4000, "x z").assign(b=np.arange(4000) % 2), "x b")
    plain = smm.impute(data, m=4, rng=0)
    shifted = smm.impute(data, m=4, rng=0, delta={"x": {"z > 0": -2}, "b": np.log(3)})
    np.testing.assert_allclose(shifted[1].x - plain[1].x, -2 * (data.x.isna() & (data.z > 0)))
    assert shifted.imputed("b").to_numpy().mean() == pytest.approx(0.75, abs=0.03)
    assert "not at random" in str(shifted)


def smokers(n=3000):
    rng = np.random.default_rng(0)
    full = pd.DataFrame({"smoker": rng.binomial(1, 0.4, n) * 1.0})
    full["cigs"] = full.smoker * np.ceil(rng.gamma(3, 5, n))
    full["y"] = 3 * full.smoker + 0.3 * full.cigs + rng.normal(0, 3, n)
    return full, blank(full.assign(cigs=full.cigs.where(full.smoker == 1)), "smoker cigs", 0.2)


@pytest.mark.parametrize("otherwise", [0, None])
def test_a_skipped_question_follows_its_filter(otherwise):
    full, data = smokers()
    with pytest.raises(DataError, match="only_if"):
        smm.impute(data)
    imputations = smm.impute(data, rules={"cigs": smm.only_if("smoker == 1", otherwise)}, m=4, rng=0)
    for frame in imputations:
        assert ((frame.cigs > 0) == (frame.smoker == 1)).all() and frame.smoker.notna().all()
        assert frame.cigs.isna().any() == (otherwise is None)
    found = np.mean([estimates("y ~ smoker + cigs", frame.fillna(0)) for frame in imputations], axis=0)
    np.testing.assert_allclose(found, estimates("y ~ smoker + cigs", full), rtol=0.1, atol=0.1)
    assert imputations.distributions().loc[("cigs", "max"), "imputed"] <= full.cigs.max()
    completed = imputations.transform(data[:200].drop(columns="y"))[0]
    assert ((completed.cigs > 0) == (completed.smoker == 1)).all()


def test_a_blank_follow_up_is_evidence_of_a_skip():
    full = smokers()[0]
    data = blank(
        blank(full.assign(cigs=full.cigs.where(full.smoker == 1)), "smoker", 0.4), "cigs", 0.2, seed=1
    )
    imputations = smm.impute(
        data.drop(columns="y"), rules={"cigs": smm.only_if("smoker == 1", 0)}, m=8, rng=0
    )
    assert estimates("smoker ~ 1", imputations).item() == pytest.approx(full.smoker.mean(), abs=0.02)


def test_a_derived_column_follows_its_inputs():
    full = normal(1500).eval("total = x + z").eval("y = total + e").drop(columns="e")
    data = blank(full, "x z", 0.2).eval("total = x + z")
    imputations = smm.impute(data, rules={"total": smm.derived("x + z")}, m=3, rng=0)
    for frame in (imputations[0], imputations.transform(data[["x", "z"]])[0]):
        np.testing.assert_allclose(frame.total, frame.x + frame.z, atol=1e-12)
        assert frame.total.notna().all()
    assert estimates("y ~ total", imputations)["total"] == pytest.approx(
        estimates("y ~ total", full)["total"], abs=0.04
    )


def test_a_derived_threshold_informs_its_inputs():
    noise = normal(4000)
    full = pd.DataFrame({"height": 1.7 + 0.09 * noise.x, "bmi": np.exp(3.3 + 0.16 * noise.z)})
    full = full.assign(weight=full.bmi * full.height**2, y=0.1 * full.bmi + (full.bmi >= 30) + noise.e)
    rules = {"bmi": smm.derived("weight / height ** 2"), "obese": smm.derived("(bmi >= 30) * 1")}
    imputations = smm.impute(blank(full.drop(columns="bmi"), "weight", 0.5), rules=rules, m=4, rng=0)
    expected = estimates("y ~ bmi + obese", full.assign(obese=(full.bmi >= 30) * 1))["obese"]
    assert estimates("y ~ bmi + obese", imputations)["obese"] == pytest.approx(expected, abs=0.12)


@pytest.mark.parametrize("edges", [[0, 10, 20, 40, np.inf], None])
def test_brackets_and_top_codes_are_imputed_within_their_limits(edges):
    full = normal(2000, "z e").eval("income = exp(3 + 0.5 * z + 0.5 * e)").drop(columns="e")
    if edges:
        bracket = np.digitize(full.income, edges)
        data = full.assign(income=np.nan, low=np.take(edges, bracket - 1), high=np.take(edges, bracket))
    else:
        is_top = full.income > 35
        data = full.assign(income=full.income.mask(is_top), low=np.where(is_top, 35, np.nan), high=np.nan)
    imputations = smm.impute(data, rules={"income": smm.between("low", "high")}, m=4, rng=0)
    frame, formula = imputations[0], "np.log(income) ~ z"
    assert not ((frame.income < frame.low) | (frame.income > frame.high) | frame.income.isna()).any()
    np.testing.assert_allclose(estimates(formula, imputations), estimates(formula, full), atol=0.04)


def test_years_and_factors_that_look_numeric_are_used():
    full = normal(120, "e").assign(year=np.arange(1900, 2020), engine=["4", "6", "8", "rotary"] * 30)
    full["y"] = 0.05 * (full.year - 1900) + full.pop("e")
    imputations = smm.impute(blank(full, "y", 0.4), rng=0)
    assert estimates("y ~ year", imputations)["year"] == pytest.approx(
        estimates("y ~ year", full)["year"], abs=0.005
    )
    assert "engine" in imputations.provenance.variables


@pytest.fixture(scope="module")
def applied():
    full = normal(1500).eval("x = z + 0.3 * x").eval("y = 2 * x + z + e").drop(columns="e")
    full["g"] = pd.Categorical(np.where(full.z > 0, "high", "low"))
    data = blank(full, "x g", 0.3)
    return full[1000:], data[1000:], smm.ols("y ~ x + z + g", data[:1000]).fit(m=4, rng=0)


def test_new_rows_are_completed_without_their_outcome(applied, tmp_path):
    full, new, result = applied
    completed = result.imputations.transform(new)
    frame, lacks = completed[0], new.x.isna()
    assert frame.index.equals(new.index) and frame.dtypes.equals(new.dtypes) and frame.notna().all().all()
    assert frame.x[~lacks].equals(new.x[~lacks]) and (frame.g == full.g).mean() > 0.95
    assert (frame.x - frame.z)[lacks].std() == pytest.approx(0.3, rel=0.2)
    assert result.imputations.transform(new.assign(y=-new.y))[0].x.equals(frame.x)
    result.imputations.save(tmp_path / "imputations.smm")
    assert smm.load(tmp_path / "imputations.smm").transform(new)[3].equals(completed[3])
    alone = result.imputations.transform({"x": [np.nan], "z": [2.0], "g": [None]})[0]
    assert alone.g[0] == "high" and alone.x[0] == pytest.approx(2, abs=1.2)
    with pytest.raises(DataError, match="never saw"):
        result.imputations.transform(new.assign(g="middle"))


def test_predictions_for_every_row(applied):
    full, new, result = applied
    predicted, plain = result.predict(new, impute=True), result.predict(new)
    np.testing.assert_allclose(predicted[plain.notna()], plain.dropna())
    assert (predicted - result.predict(full))[new.x.isna()].std() == pytest.approx(0.6, rel=0.2)
    assert result.predict(impute=True).notna().all()
    # Imputations made without a formula know no outcome, but the model does.
    other = smm.ols("y ~ x + z", smm.impute(new, m=2, rng=0)).fit()
    assert other.predict(new, impute=True).equals(other.predict(new.drop(columns="y"), impute=True))
    with pytest.raises(TypeError, match="needs imputations"):
        smm.ols("y ~ x", new).fit("cc").predict(new, impute=True)
