"""Inputs that break other packages, under every method of glm."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import smmissing as smm
from smmissing.errors import (
    DataError,
    FormulaError,
    IdentificationError,
    SmmissingError,
)

OPTIONS = {
    "cc": {},
    "ipw": {},
    "dr": {},
    "mi": {"m": 8, "rng": 0},
    "ml": {},
    "bayes": {"chains": 2, "rng": 0},
}
WEIGHTING, FILLING = ["cc", "ipw", "dr"], ["mi", "ml", "bayes"]
every_method = pytest.mark.parametrize("method", OPTIONS)
frequentist = pytest.mark.parametrize("method", [*WEIGHTING, "mi", "ml"])


def simulate(n=400, seed=1, missing=lambda y: expit(-0.7 + 0.8 * (y - 1))):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + 0.87 * rng.normal(size=n)
    y = 1 + x + 0.5 * z + rng.normal(size=n)
    full = pd.DataFrame({"y": y, "x": x, "z": z})
    return full, full.assign(x=np.where(rng.random(n) < missing(y), np.nan, x))


FULL, D = simulate()
RNG = np.random.default_rng(2)
LEVEL = np.array(["a", "b", "c"])[RNG.integers(3, size=400)]
GAP, WEIGHT = RNG.random(400) < 0.2, RNG.uniform(1, 3, 400)


def fit(method, data=D, formula="y ~ x + z", **model):
    before = data.copy(deep=True) if isinstance(data, pd.DataFrame) else None
    result = smm.glm(formula, data, **model).fit(method=method, **OPTIONS[method])
    if before is not None:
        pd.testing.assert_frame_equal(data, before)
    return result


@pytest.fixture(scope="module")
def clean():
    return {method: fit(method) for method in OPTIONS}


def assert_same(result, expected, scale=1.0, terms=slice(None), tolerance=1e-6):
    se = expected.bse.to_numpy()[terms]
    gap = (result.params.to_numpy() / scale - expected.params.to_numpy())[terms]
    np.testing.assert_allclose(gap / se, 0, atol=tolerance)
    np.testing.assert_allclose((result.bse.to_numpy() / scale)[terms], se, rtol=tolerance)


def assert_near_full_data(result, formula, full=FULL, within=3):
    expected = smm.glm(formula, full).fit(method="cc").params
    assert list(result.params.index) == list(expected.index)
    assert (np.abs(result.params - expected) < within * result.bse).all()


# Units


@every_method
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-6, 1e9), (1e9, 1e-3)])
def test_units_rescale_exactly(method, clean, x_unit, y_unit):
    result = fit(method, D.assign(x=D.x * x_unit, y=D.y * y_unit))
    assert_same(result, clean[method], y_unit / np.array([1, x_unit, 1]))


@every_method
def test_origins_leave_slopes_alone(method, clean):
    result = fit(method, D.assign(x=D.x + 1000, z=1.7e18 + D.z * 1e16))
    assert_same(result, clean[method], np.array([1, 1, 1e-16]), slice(1, None))


@frequentist
def test_origin_leaves_a_product_alone(method):
    moved = fit(method, D.assign(x=D.x + 1000), "y ~ x * z")
    assert_same(moved, fit(method, formula="y ~ x * z"), terms=[1, 3], tolerance=1e-4)


def test_datetime_column_says_how_to_make_a_number():
    with pytest.raises(DataError, match=r"'z'.*400 rows.*dt\.days"):
        smm.glm("y ~ x + z", D.assign(z=pd.date_range("2020", periods=400)))


# Types and codes


@every_method
def test_binary_outcome_codings_agree(method):
    event = pd.Series(D.y > 1).mask(GAP)
    expected = fit(method, D.assign(y=event.astype(float)), family="binomial")
    words = event.map({False: "no", True: "yes"})
    for coded, name in [(event.astype("boolean"), "True"), (words.astype("category"), "yes")]:
        result = fit(method, D.assign(y=coded), family="binomial")
        assert_same(result, expected)
        assert name in str(result.summary())


@pytest.mark.parametrize(("family", "y"), [("binomial", (D.y > 1) + 1), ("poisson", D.y.round())])
def test_outcome_outside_its_family_is_refused(family, y):
    with pytest.raises(DataError, match=r"'y'.*\d+ rows"):
        smm.glm("y ~ x + z", D.assign(y=y), family)


def as_polars(data):
    return pytest.importorskip("polars").from_pandas(data)


CONVERSIONS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda d: d.astype(object).where(d.notna(), None),
    "polars": as_polars,
}


@pytest.mark.parametrize("method", [*WEIGHTING, "mi", "ml"])
def test_dtypes_give_the_same_numbers(method):
    data = D.assign(g=pd.Series(LEVEL).mask(GAP), b=pd.Series(WEIGHT > 2, dtype="boolean"))
    expected = fit(method, data, "y ~ x + z + g + b")
    for name, convert in CONVERSIONS.items():
        converted = convert(data)
        result = fit(method, converted, "y ~ x + z + g + b")
        assert_same(result, expected)
        if method == "mi" and name != "polars":
            assert result.imputations[0].notna().all().all()
            assert (result.imputations[0].dtypes == converted.dtypes).all()


@every_method
def test_incomplete_levels_keep_their_names(method):
    full = FULL.assign(g=LEVEL, k=np.searchsorted(["a", "b", "c"], LEVEL[::-1]) + 1)
    result = fit(method, full.assign(g=full.g.mask(GAP), k=full.k.mask(GAP)), "y ~ z + g + C(k)")
    assert list(result.params.index) == list(smf.ols("y ~ z + g + C(k)", full).fit().params.index)
    if method == "mi":
        assert set(result.imputations[0].g) == {"a", "b", "c"}
        assert set(result.imputations[0].k) == {1, 2, 3}


@frequentist
def test_unused_category_and_blank_text_change_nothing(method):
    g = pd.Series(LEVEL).mask(GAP)
    expected = fit(method, FULL.assign(g=g), "y ~ z + g")
    for coded in (pd.Categorical(g, ["unused", "a", "b", "c"]), g.fillna(""), g.fillna("  ")):
        assert_same(fit(method, FULL.assign(g=coded), "y ~ z + g"), expected)


@pytest.mark.parametrize("token", [".", "NA ", "1,5"])
def test_numbers_read_as_text_name_the_token(token):
    text = D.x.round(1).astype(str).where(D.x.notna(), token)
    with pytest.raises(DataError, match=rf"'x'.*'{token}'.*144 rows"):
        smm.glm("y ~ x + z", D.assign(x=text))
    assert len(smm.glm("y ~ C(x)", D.assign(x=text)).exog_names) == text.nunique()


def test_levels_that_differ_by_outer_spaces_or_unicode_form_are_one():
    spelt = np.where(
        GAP, np.char.replace(np.char.add(LEVEL, " "), "c", "e\u0301"), np.char.replace(LEVEL, "c", "\xe9")
    )
    result = fit("cc", D.assign(g=spelt), "y ~ g")
    assert list(result.params.index) == ["Intercept", "g[T.b]", "g[T.\xe9]"]
    np.testing.assert_allclose(result.params, fit("cc", D.assign(g=LEVEL), "y ~ g").params)


@pytest.mark.parametrize("stray", ["A", "a."])
def test_a_stray_level_is_refused_unless_asked_for(stray):
    data = D.assign(g=np.where(GAP, stray, LEVEL))
    with pytest.raises(DataError, match=rf"'g'.*'a'.*'{stray}'"):
        smm.glm("y ~ g", data)
    assert len(fit("mi", data, "y ~ x + C(g)").params) == 5


@pytest.mark.parametrize("code", [-99, -999, 9999])
def test_codes_for_missing_need_a_rule(code):
    with pytest.raises(DataError, match=rf"(?s)'x' holds {code} in 144 rows.*missing_codes\({code}\)"):
        fit("cc", D.fillna(code))
    assert_same(fit("cc", D.fillna(code), rules={"x": smm.missing_codes(code)}), fit("cc", D))
    assert fit("cc", D.fillna(code), rules={"x": smm.missing_codes()}).nobs == 400


def test_infinity_is_not_missing():
    with pytest.raises(DataError, match=r"'x' is infinite in 144 rows"):
        smm.glm("y ~ x", D.fillna(np.inf))


# Formulas


@every_method
@pytest.mark.parametrize("formula", ["y ~ I(x > 0) + z", "np.where(x > 0, 1, 0) ~ y + z"])
def test_missingness_comes_from_raw_columns(method, formula):
    result = fit(method, formula=formula)
    assert result.nobs_complete == 256
    if method == "cc":
        np.testing.assert_allclose(result.params, smf.ols(formula, D.dropna()).fit().params)
    else:
        assert_near_full_data(result, formula)


@every_method
@pytest.mark.parametrize("term", ["center(x)", "bs(x, df=4)", "cr(x, df=4, constraints='center')"])
def test_stateful_terms_are_learned_once(method, term):
    result = fit(method, formula=f"y ~ {term} + z")
    new = pd.DataFrame({"x": [-1.0, 0.0, 1.0, 9.0], "z": 0.0})
    predicted = result.predict(new)
    np.testing.assert_allclose(predicted[:3], [0, 1, 2], atol=0.7 if method == "cc" else 0.5)
    assert np.isfinite(predicted[3])
    assert result.predict(new.iloc[[1]]).iloc[0] == pytest.approx(predicted[1])


def test_term_that_changes_with_the_rows_points_to_center():
    with pytest.raises(FormulaError, match="center"):
        smm.glm("y ~ I(x - x.mean()) + z", D)


@every_method
@pytest.mark.parametrize("formula", ["y ~ np.log(x) + z", "y ~ np.sqrt(x) + z"])
def test_draws_stay_in_the_domain(method, formula):
    result = fit(method, D.assign(x=np.exp(D.x)), formula)
    assert_near_full_data(result, formula, FULL.assign(x=np.exp(FULL.x)), within=5)
    if method == "mi":
        assert all((frame.x > 0).all() for frame in result.imputations)


def test_observed_values_outside_the_domain_are_refused():
    with pytest.raises(DataError, match=rf"np.log\(x\).*{(D.x <= 0).sum()} rows"):
        smm.glm("y ~ np.log(x)", D)


@every_method
def test_awkward_names_and_the_callers_functions(method, clean):
    def same(values):
        return values

    data = D.rename(columns={"y": "größe", "x": "x val", "z": "C"})
    result = smm.glm("größe ~ Q('x val') + same(I(C))", data).fit(method=method, **OPTIONS[method])
    assert_same(result, clean[method])
    restored = pickle.loads(pickle.dumps(result))
    pd.testing.assert_series_equal(restored.predict(data), result.predict(data))


def test_ambiguous_columns_are_refused():
    with pytest.raises(DataError, match="2 columns are called 'z'"):
        smm.glm("y ~ x + z", pd.concat([D, D.z], axis=1))
    local = D.z.to_numpy()  # noqa: F841 (the formula reads it)
    with pytest.raises(FormulaError, match="'local' is not a column"):
        smm.glm("y ~ x + local", D)


@pytest.mark.parametrize("derived", [D.x**2, np.exp(D.x), D.x * D.z])
def test_stored_function_of_an_incomplete_column(derived):
    model = smm.glm("y ~ x + made + z", D.assign(made=derived))
    for method in FILLING:
        with pytest.raises(DataError, match=r"'made': smm.derived"):
            model.fit(method=method)


@every_method
@pytest.mark.parametrize("formula", ["x ~ 1", "x ~ 0 + g"])
def test_means(method, formula):
    result = fit(method, D.assign(g=LEVEL), formula, auxiliary=["y", "z"])
    assert_near_full_data(result, formula, FULL.assign(g=LEVEL), within=6 if method == "cc" else 2.5)


# Rows and weights


@every_method
def test_any_index(method, clean):
    index = pd.MultiIndex.from_arrays([LEVEL, np.arange(400)[::-1] // 7])
    result = fit(method, D.set_axis(index))
    assert_same(result, clean[method])
    assert result.predict().index.equals(index)
    if method in ("ipw", "dr"):
        assert result.weights.index.equals(index)
    if method == "mi":
        assert result.imputations[0].index.equals(index)


@pytest.mark.parametrize("method", [*WEIGHTING, "ml"])
def test_row_order(method, clean):
    assert_same(fit(method, D.sample(frac=1, random_state=0)), clean[method])


@frequentist
def test_series_align_by_label_and_weight_scale_is_irrelevant(method):
    data = D.assign(w=WEIGHT, cluster=np.arange(400) // 8)
    shuffled = data.sample(frac=1, random_state=0)
    expected = fit(method, data, weights="w", groups="cluster")
    assert_same(fit(method, data, weights=100 * shuffled.w, groups=shuffled.cluster), expected)


@pytest.mark.parametrize("role", ["weights", "groups", "exposure", "offset"])
def test_missing_row_arguments_are_refused(role):
    with pytest.raises(DataError, match=rf"{role} 'w' is missing in {GAP.sum()} rows"):
        smm.glm("y ~ x", D.assign(y=D.y.abs().round(), w=np.where(GAP, np.nan, 2)), "poisson", **{role: "w"})


def test_negative_weights_are_refused():
    with pytest.raises(DataError, match="negative in 400 rows"):
        smm.glm("y ~ x", D, weights=-WEIGHT)


@every_method
def test_misspelt_keyword(method):
    with pytest.raises(TypeError, match="covtype"):
        smm.glm("y ~ x", D).fit(method=method, covtype="HC3")


# Patterns and identification


@frequentist
def test_nothing_missing_is_the_plain_glm(method):
    np.testing.assert_allclose(fit(method, FULL).params, smf.ols("y ~ x + z", FULL).fit().params, rtol=1e-7)


@every_method
def test_one_value_missing(method):
    assert_near_full_data(fit(method, FULL.assign(x=FULL.x.mask(FULL.index == 3))), "y ~ x + z", within=0.4)


@every_method
def test_empty_rows_and_unused_columns(method, clean):
    padded = D.reindex(range(-5, 420)).assign(empty=np.nan, note=[f"case {k}" for k in range(425)])
    result = fit(method, padded)
    assert_same(result, clean[method])
    np.testing.assert_allclose(result.df, clean[method].df)


def test_column_without_values_is_refused():
    with pytest.raises(DataError, match="'x' has no observed value"):
        smm.glm("y ~ x + z", D.assign(x=np.nan))


@every_method
def test_no_complete_row(method):
    full = simulate(900)[0]
    data = full.mask(np.arange(900)[:, None] % 3 == np.arange(3))
    if method in WEIGHTING:
        with pytest.raises(IdentificationError, match="complete"):
            fit(method, data)
    else:
        assert_near_full_data(fit(method, data), "y ~ x + z", full)


@every_method
def test_pair_never_observed_together(method):
    with pytest.raises(IdentificationError, match=r"'x'.*'z'.*never observed together"):
        fit(method, D.assign(z=D.z.where(D.x.isna())))


@every_method
def test_level_seen_only_in_incomplete_rows(method):
    data = D.assign(g=np.where(D.x.isna() & GAP, "rare", LEVEL))
    if method in WEIGHTING:
        with pytest.raises(IdentificationError, match="rare"):
            fit(method, data, "y ~ x + z + g")
    else:
        assert 0.1 < fit(method, data, "y ~ x + z + g").bse["g[T.rare]"] < 3


@pytest.mark.parametrize("method", ["ipw", "dr", "mi", "ml"])
def test_response_probabilities_near_zero(method):
    full, data = simulate(missing=lambda y: expit(4 * (y - 1)))
    if method in WEIGHTING:
        with pytest.raises(IdentificationError, match="rows"):
            fit(method, data)
    else:
        assert_near_full_data(fit(method, data), "y ~ x + z", full)


def test_ninety_percent_missing_agrees_with_ml():
    model = smm.glm("y ~ x + z", simulate(1000, missing=lambda y: expit(2.3 + 0.5 * (y - 1)))[1])
    imputed, likelihood = model.fit(method="mi", m=40, rng=0), model.fit(method="ml")
    assert (np.abs(imputed.params - likelihood.params) < 0.6 * likelihood.bse).all()
    np.testing.assert_allclose(imputed.bse, likelihood.bse, rtol=0.35)


@frequentist
@pytest.mark.parametrize("incomplete", [False, True])
def test_separation_in_the_analysis_model(method, incomplete):
    event = (D.y > 1) * 1
    sure = pd.Series(GAP & (event == 1), dtype=float).mask(incomplete & (WEIGHT > 2.5))
    with pytest.raises(IdentificationError, match="sure"):
        fit(method, D.assign(y=event, sure=sure), "y ~ x + sure", family="binomial")


@every_method
def test_separation_in_a_helper_model(method):
    data = D.assign(
        x=FULL.x.where(GAP, D.x), g=GAP * 1, b=pd.Series(FULL.z > 0, dtype=float).mask(WEIGHT > 2.8)
    )
    data.loc[GAP, "b"] = (FULL.z[GAP] > 0) * 1.0
    result = fit(method, data, "y ~ x + z + g + b")
    assert abs(result.params["x"] - 0.95) < 0.2
    assert np.isfinite(result.bse).all()


@every_method
@pytest.mark.parametrize("copy", [2 * D.z, D.x - D.z])
def test_exact_collinearity(method, copy):
    with pytest.raises(IdentificationError, match=r"'z', 'copy'"):
        fit(method, D.assign(copy=copy), "y ~ x + z + copy")


@pytest.mark.parametrize("method", ["dr", *FILLING])
def test_strong_auxiliary_is_kept(method):
    proxy = FULL.x + 0.1 * np.random.default_rng(3).normal(size=400)
    result = fit(method, D.assign(proxy=proxy), auxiliary=["proxy"])
    assert result.params["x"] == pytest.approx(0.950, abs=0.025)


@every_method
def test_more_coefficients_than_rows(method):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 10)), columns=list("yabcdefghi"))
    wide.loc[0, "a"] = np.nan
    with pytest.raises(SmmissingError, match="coefficients"):
        fit(method, wide, "y ~ " + " + ".join("abcdefghi"))


# Results


def test_few_imputations():
    model = smm.glm("y ~ x + z", D)
    result = model.fit(m=3, rng=0)
    half_width = np.diff(result.conf_int(), axis=1).ravel() / 2
    np.testing.assert_allclose(half_width, stats.t.ppf(0.975, result.df) * result.bse)
    # With m imputations the df are at most (m - 1) over the squared share of variance between them.
    assert (result.df < 2 * (1 + 1 / result.riv) ** 2).all()
    with pytest.raises(DataError, match="at least 2"):
        model.fit(m=1)


def test_imputed_frames_are_independent(clean):
    frames = list(clean["mi"].imputations)
    assert len({frame.x.sum() for frame in frames}) == len(frames)
    frames[0].loc[:, "z"] = 0.0
    assert frames[1].z.equals(D.z)
    assert clean["mi"].imputations[0].z.equals(D.z)


@every_method
def test_predict_keeps_rows_and_refuses_new_levels(method):
    data = D.assign(g=LEVEL)
    result = fit(method, data, "y ~ x + g")
    assert result.predict(data).isna().equals(data.x.isna())
    with pytest.raises(DataError, match="'new'"):
        result.predict(data.assign(g="new"))


@every_method
def test_names_stay_text(method):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        summary = fit(method, D.rename(columns={"x": "<b>a_b 50%"}), "y ~ Q('<b>a_b 50%') + z").summary()
    assert "<b>" not in summary.as_html()
    assert "a_b" not in summary.as_latex()
    assert "50%" not in summary.as_latex()
