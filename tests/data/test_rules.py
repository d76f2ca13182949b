"""Skipped, derived, bracketed and coded columns."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, stats

import smmissing as smm
from smmissing.errors import DataError, FormulaError, IdentificationError
from tests.validation import rules as studies

OPTIONS = {"mi": {"m": 8, "rng": 0}, "bayes": {"draws": 100, "chains": 2, "rng": 0}}
ZERO = {"cigs": smm.only_if("smoker == 1", otherwise=0)}
BLANK = {"cigs": smm.only_if("smoker == 1")}


def make(study, rows=400):
    return study(np.random.default_rng(1), rows)


def fit(method, formula, data, rules=None, **arguments):
    return smm.glm(formula, data, rules=rules, **arguments).fit(method, **OPTIONS.get(method, {}))


def completed(formula, data, rules, **arguments):
    return fit("mi", formula, data, rules, **arguments).imputations[0]


@pytest.mark.parametrize(
    ("study", "method"),
    [
        *((study, "mi") for study in studies.STUDIES),
        *((studies.skip_answered, method) for method in ("ml", "ipw", "dr")),
        (studies.sum_score, "ipw"),
        (studies.some_brackets, "ml"),
    ],
)
def test_estimates_are_near_those_of_the_full_data(study, method):
    formula, full, data, rules = make(study, 1500)
    result = fit(method, formula, data, rules)
    assert ((result.params - fit("cc", formula, full).params).abs() < 2 * result.bse).all()


# Skipped questions


@pytest.mark.parametrize("method", ["cc", "mi", "ml", "ipw", "dr"])
def test_a_skipped_value_is_not_missing(method):
    formula, full, _, _ = make(studies.skip)
    result = fit(method, formula, full.assign(cigs=full.cigs.where(full.smoker == 1)), ZERO)
    assert result.nobs_complete == len(full)
    np.testing.assert_allclose(result.params, fit("cc", formula, full).params, rtol=1e-6)


@pytest.mark.parametrize("study", [studies.skip, studies.skip_answered])
def test_completed_data_obey_the_filter_and_keep_every_answer(study):
    formula, _, data, _ = make(study)
    for frame in fit("mi", formula, data, ZERO).imputations:
        assert ((frame.cigs > 0) == (frame.smoker == 1)).all() and frame.cigs.notna().all()
        pd.testing.assert_frame_equal(frame.where(data.notna()), data)


def test_a_blank_follow_up_counts_as_evidence_of_a_skip():
    _, full, _, _ = make(studies.skip, 2000)
    data = full.assign(cigs=full.cigs.where(full.smoker == 1), smoker=full.smoker.mask(full.index % 2 == 0))
    assert abs(completed("y ~ age + smoker + cigs", data, ZERO).smoker.mean() - full.smoker.mean()) < 0.02


def test_a_zero_that_may_be_an_answer_or_a_skip_stays():
    formula, full, _, _ = make(studies.skip, 800)
    full = full.assign(cigs=full.cigs * (full.index % 4 > 0))
    data = full.assign(smoker=full.smoker.mask(full.index % 5 == 0), cigs=full.cigs.mask(full.index % 7 == 0))
    frame = completed(formula, data, ZERO)
    assert (frame.cigs[frame.smoker == 0] == 0).all()
    pd.testing.assert_frame_equal(frame.where(data.notna()), data)
    assert abs(frame.smoker.mean() - full.smoker.mean()) < 0.03


def test_a_column_that_stays_blank_restricts_the_fit():
    _, full, _, _ = make(studies.skip)
    result = fit("cc", "cigs ~ age", full.assign(cigs=full.cigs.where(full.smoker == 1)), BLANK)
    np.testing.assert_allclose(result.params, fit("cc", "cigs ~ age", full[full.smoker == 1]).params)


@pytest.mark.parametrize("formula", ["cigs ~ age + y", "y ~ age + cigs"])
def test_an_unknown_filter_makes_the_rows_of_the_fit_part_of_each_imputation(formula):
    _, full, data, _ = make(studies.skip, 1000)
    result = fit("mi", formula, data, BLANK)
    gap = result.params - fit("cc", formula, full[full.smoker == 1]).params
    assert (gap.abs() < 1.5 * result.bse).all()
    assert (result.imputations[0].cigs.isna() == (result.imputations[0].smoker == 0)).all()


def test_a_blank_column_beside_its_filter_asks_for_a_value():
    formula, _, data, _ = make(studies.skip)
    with pytest.raises(DataError, match="otherwise=0"):
        smm.glm(formula, data, rules=BLANK)


def test_nested_skips_with_categories_and_a_threshold():
    rng, n = np.random.default_rng(0), 500
    age = rng.integers(10, 70, n) * 1.0
    works = pd.Series(rng.choice(["no", "yes"], n)).where(age >= 18)
    sector = pd.Series(rng.choice(["farm", "mill", "shop"], n)).where(works == "yes")
    full = pd.DataFrame(
        {"y": (works == "yes") + rng.normal(size=n), "age": age, "works": works, "sector": sector}
    )
    data = full.mask((rng.random(full.shape) < 0.15) & (full.columns != "y"))
    rules = {"works": smm.only_if("age >= 18"), "sector": smm.only_if("works == 'yes'", otherwise="none")}
    result = fit("mi", "y ~ age + sector", data, rules)
    assert list(result.params.index[1:4]) == ["sector[T.mill]", "sector[T.none]", "sector[T.shop]"]
    for frame in result.imputations:
        assert (frame.works.notna() == (frame.age >= 18)).all()
        assert ((frame.sector != "none") == (frame.works == "yes")).all()
        pd.testing.assert_frame_equal(frame.where(data.notna()), data)


def test_an_auxiliary_cannot_depend_on_the_outcome():
    _, _, data, _ = make(studies.skip)
    data = data.assign(age=data.age.mask(data.index % 5 == 0))
    with pytest.raises(FormulaError, match=r"'cigs' has a value only.*'smoker'"):
        fit("mi", "smoker ~ age", data, BLANK, auxiliary="cigs")


def test_impute_takes_an_integer_filter():
    data = make(studies.skip).data.dropna(subset="smoker").astype({"smoker": int})
    frame = smm.impute(data, rules=BLANK, m=2, rng=0)[0]
    assert (frame.cigs.isna() == (frame.smoker == 0)).all() and frame.smoker.dtype == data.smoker.dtype


# Derived columns


@pytest.mark.parametrize("method", ["cc", "mi", "ml", "ipw", "dr"])
def test_a_derived_column_is_its_expression(method):
    _, _, data, _ = make(studies.ratio, 200)
    data = data[["y", "weight", "height"]]
    named = fit(method, "y ~ np.log(bmi)", data, {"bmi": smm.derived("weight / height ** 2")})
    written = fit(method, "y ~ np.log(weight / height ** 2)", data)
    np.testing.assert_allclose([named.params, named.bse], [written.params, written.bse], rtol=1e-6)


def test_derived_columns_follow_in_every_imputation():
    formula, _, data, rules = make(studies.ratio)
    for frame in fit("mi", formula, data.assign(bmi=data.bmi.round(1)), rules).imputations:
        np.testing.assert_allclose(frame.bmi, frame.weight / frame.height**2)
        assert (frame.obese == (frame.bmi >= 30)).all() and frame.notna().all(axis=None)


def test_a_derived_category_keeps_the_stored_order():
    _, _, data, _ = make(studies.ratio)
    code = "pd.cut(weight, [0, 70, 90, 999], labels=['low', 'mid', 'high'])"
    data = data.assign(band=pd.cut(data.weight, [0, 70, 90, 999], labels=["low", "mid", "high"]))
    result = fit("mi", "y ~ band", data, {"band": smm.derived(code)})
    assert list(result.params.index) == ["Intercept", "band[T.mid]", "band[T.high]"]
    frame = result.imputations[0]
    assert frame.band.equals(pd.cut(frame.weight, [0, 70, 90, 999], labels=["low", "mid", "high"]))


def test_a_sum_score_is_the_outcome_of_each_completed_frame():
    formula, _, data, rules = make(studies.sum_score)
    result = fit("mi", formula, data, rules)
    again = [fit("cc", formula, frame).params for frame in result.imputations]
    np.testing.assert_allclose(result.params, np.mean(again, axis=0), atol=1e-3)
    assert result.imputations[0].q2.isin(range(4)).all()


def test_margins_and_predictions_are_in_the_columns_that_the_formula_names():
    _, _, data, rules = make(studies.ratio)
    result = fit("mi", "y ~ bmi", data, rules)
    assert result.get_margeff().params.to_dict() == pytest.approx({"bmi": result.params["bmi"]})
    want = result.params @ [1, 25]
    for new in ({"bmi": [25]}, {"weight": [100], "height": [2]}):
        assert result.predict(pd.DataFrame(new)).item() == pytest.approx(want)


def test_estimating_equations_read_a_derived_column():
    _, full, data, rules = make(studies.ratio)
    model = smm.estimating_equations(
        lambda frame, mean: [frame.obese - mean[0]],
        data,
        variables="obese",
        start={"share": 0.5},
        auxiliary="y",
        rules=rules,
    )
    result = model.fit("mi", m=8, rng=0)
    assert result.params["share"] == pytest.approx(
        np.mean([f.obese.mean() for f in result.imputations]), 1e-3
    )
    assert abs(result.params["share"] - full.obese.mean()) < 0.04


# Limits


@pytest.mark.parametrize("study", [studies.brackets_only, studies.some_brackets, studies.top_code])
def test_imputations_lie_in_their_brackets(study):
    formula, _, data, rules = make(study)
    for frame in fit("mi", formula, data, rules).imputations:
        assert frame.income.notna().all()
        assert not ((frame.income < frame.lo) | (frame.income > frame.get("hi", np.inf))).any()
    assert frame.income[data.lo >= 70].nunique() > 10


def test_a_top_coded_outcome_gives_the_tobit_fit():
    _, _, data, rules = make(studies.top_code)
    want = smm.tobit("income ~ school", data, right=70).fit("cc").params[:2]
    np.testing.assert_allclose(fit("ml", "income ~ school", data, rules).params, want, rtol=1e-3)


def test_the_likelihood_of_a_bracketed_covariate():
    """With x normal and y linear in it, x given y is normal, so a bracket's probability is in closed form."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    edges, y = np.array([-np.inf, -1, 0, 1, np.inf]), 1 + x + rng.normal(size=400)
    lo, hi = edges[np.digitize(x, edges) - 1], edges[np.digitize(x, edges)]

    def deviance(theta):
        a, b, mean, var_x, var_e = *theta[:3], *np.exp(theta[3:])
        var_y = b * b * var_x + var_e
        given = stats.norm(mean + b * var_x / var_y * (y - a - b * mean), np.sqrt(var_x * var_e / var_y))
        return -(stats.norm.logpdf(y, a + b * mean, var_y**0.5) + np.log(given.cdf(hi) - given.cdf(lo))).sum()

    result = fit("ml", "y ~ x", pd.DataFrame({"y": y, "lo": lo, "hi": hi}), {"x": smm.between("lo", "hi")})
    np.testing.assert_allclose(result.params, optimize.minimize(deviance, [1, 1, 0, 0, 0]).x[:2], atol=1e-3)


@pytest.mark.parametrize("method", ["ipw", "dr"])
def test_no_weight_stands_for_a_top_code(method):
    formula, _, data, rules = make(studies.top_code)
    with pytest.raises(IdentificationError, match="'income' is known only by its limits"):
        fit(method, formula, data, rules)


@pytest.mark.parametrize("formula", ["score ~ z", "z ~ score", "np.log(score) ~ z"])
def test_bounds_hold_for_covariates_and_outcomes(formula):
    rng = np.random.default_rng(0)
    z = rng.normal(size=300)
    data = pd.DataFrame({"z": z, "score": 50 + 8 * z + rng.normal(0, 4, 300)})
    data = data.assign(score=data.score.mask((z > 1) | (rng.random(300) < 0.2))).query("not score > 64")
    frames = fit("mi", formula, data, {"score": smm.between(1, 64)}).imputations
    assert 62 < max(frame.score.max() for frame in frames) <= 64


# Codes


@pytest.mark.parametrize(
    "convert",
    [
        lambda age: age.astype(int),
        lambda age: age.astype("Int64"),
        lambda age: age.astype("float32"),
        lambda age: age.astype(object).replace(999, "Refused").astype("category"),
        lambda age: age.astype(int).astype(str).replace("999", "Refused"),
    ],
)
def test_codes_are_missing_in_any_type(convert):
    formula, _, data, _ = make(studies.codes)
    coded = data.assign(age=convert(data.age))
    result = fit("mi", formula, coded, {"age": smm.missing_codes(-99, 999, "Refused")})
    want = fit("mi", formula, data.assign(age=data.age.mask(data.age.abs() >= 99)))
    np.testing.assert_allclose(result.params, want.params)
    assert result.imputations[0].age.between(0, 98).all()
    assert result.predict(coded).isna().sum() == len(data) - result.nobs_complete


# All rules


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        (
            {"cigs": smm.only_if("age > 60")},
            DataError,
            r"'cigs' has a value in \d+ rows.*'age > 60' is false",
        ),
        ({"cigs": smm.only_if("age")}, FormulaError, "true or false"),
        ({"cigs": smm.only_if("smoker = 1")}, FormulaError, "cannot be read"),
        ({"cigs": smm.only_if("smoker == 1 & age > 0")}, FormulaError, "brackets"),
        ({"cigs": smm.only_if("smoekr == 1")}, FormulaError, "Did you mean 'smoker'"),
        ({"cigs": smm.only_if("smoker == 1", "none")}, DataError, "'cigs' holds numbers"),
        ({"cigz": smm.missing_codes(9)}, DataError, "Did you mean 'cigs'"),
        ({"y": smm.derived("2 * age")}, DataError, r"'y' differs from .* in \d+ rows"),
        ({"a": smm.derived("b + age"), "b": smm.derived("a")}, FormulaError, "circle"),
        ({"a": smm.derived("age - age.mean()")}, FormulaError, "each row's own"),
        ({"age": smm.between(40, 60)}, DataError, r"'age' lies outside .* in \d+ rows"),
        ({"cigs": smm.between("y", "age")}, DataError, "lower limit of 'cigs' exceeds"),
        ({"y": [smm.derived("age"), smm.between(0, 1)]}, DataError, "cannot be combined"),
        ({"age": (0, 100)}, TypeError, "must be made by"),
    ],
)
def test_wrong_rules_are_refused(rules, error, message):
    with pytest.raises(error, match=message):
        smm.glm("y ~ age", make(studies.skip).data, rules=rules)


def test_the_order_of_rules_and_the_kind_of_frame_do_not_matter():
    formula, _, data, rules = make(studies.ratio)
    data = data.drop(columns="bmi")
    before, want = data.copy(), fit("mi", formula, data, rules)
    result = fit("mi", formula, pl.from_pandas(data), dict(reversed(rules.items())))
    np.testing.assert_allclose(result.params, want.params)
    np.testing.assert_allclose(result.imputations[0]["bmi"], want.imputations[0].bmi)
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.parametrize("study", [studies.skip_answered, studies.ratio, studies.brackets_only])
def test_rules_survive_saving_resampling_and_clusters(study):
    formula, _, data, rules = make(study, 300)
    result = fit("mi", formula, data, rules, groups=np.arange(300) // 3)
    loaded = pickle.loads(pickle.dumps(result))
    np.testing.assert_allclose(loaded.get_margeff().params, result.get_margeff().params)
    resampled = smm.glm(formula, data, rules=rules).fit("mi", cov_type="bootstrap", resamples=20, rng=0)
    assert (np.abs(np.log(resampled.bse / result.bse)) < 0.7).all()


def test_a_model_of_visits_takes_columns_as_the_rules_leave_them():
    plain = smm.datasets.load("btheb")
    data = plain.assign(first=plain.bdi // 2, second=(plain.bdi - plain.bdi // 2).fillna(-9)).drop(
        columns="bdi"
    )
    rules = {"bdi": smm.derived("first + second"), "second": smm.missing_codes(-9)}
    fits = [
        smm.mmrm("bdi ~ treatment * C(month)", frame, groups="id", time="month", rules=own).fit()
        for frame, own in ((data, rules), (plain, None))
    ]
    np.testing.assert_allclose(fits[0].params, fits[1].params)
    with pytest.raises(DataError, match="cannot fill in 'cigs'"):
        smm.mvn(make(studies.skip).data, rules=ZERO)


def test_describe_counts_skips_apart_and_codes_as_missing():
    _, _, data, _ = make(studies.skip)
    rules = {**BLANK, "age": smm.missing_codes(-1)}
    counts = smm.describe(data.assign(age=data.age.mask(data.index < 7, -1)), rules=rules).variables
    skipped = (data.smoker == 0).sum()
    assert counts.loc["cigs"].tolist()[:3] == [data.cigs.count(), skipped, data.cigs.isna().sum() - skipped]
    assert counts.loc["age", "missing"] == 7
