"""Promises that hold for any formula, coding, pattern and method."""

import io
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from scipy.special import expit

import smmissing as smm
from smmissing.errors import SmmissingError, SmmissingWarning

FREQUENTIST = ["cc", "ipw", "dr", "mi", "ml"]
OPTIONS = {"mi": {"m": 4, "rng": 0}, "bayes": {"draws": 100, "chains": 2, "rng": 0}}
TERMS = ["x", "z", "p", "k", "b", "g", "np.log(p)", "I(x ** 2)", "x:z", "b:z", "C(k > 1)", "center(z):g"]
FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}
CODINGS = [
    lambda d: d,
    lambda d: d.convert_dtypes(),
    lambda d: d.astype(object).where(d.notna(), None),
    lambda d: d.assign(g=d.g.astype("category")),
]
quick = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


@dataclass
class Case:
    formula: str
    family: str
    full: pd.DataFrame
    data: pd.DataFrame
    method: str

    def fit(self, data, **model):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SmmissingWarning)
            model = smm.glm(self.formula, data, self.family, **model)
            return model.fit(self.method, **OPTIONS.get(self.method, {}))

    def assume_full_rank(self):
        assume(np.linalg.matrix_rank(exog := smf.ols(self.formula, self.full).exog) == exog.shape[1])


@st.composite
def cases(draw, methods, sizes=(150, 300), most_incomplete=2):
    rng, n = np.random.default_rng(draw(st.integers(0, 999))), draw(st.sampled_from(sizes))
    z = rng.normal(size=n)
    full = pd.DataFrame(
        {
            "z": z,
            "x": 0.5 * z + rng.normal(size=n),
            "p": rng.lognormal(0.2 * z, 0.5),
            "k": rng.poisson(1.5, n) * 1.0,
            "b": (rng.random(n) < expit(z)) * 1.0,
            "g": rng.choice(["a", "b", "c"], n),
            "w": rng.uniform(1, 3, n),
        }
    )
    family, eta = draw(st.sampled_from(list(FAMILIES))), 0.3 * full.x + 0.2 * z
    outcomes = {
        "gaussian": rng.normal(eta),
        "binomial": rng.random(n) < expit(eta),
        "poisson": rng.poisson(np.exp(eta)),
    }
    full["y"] = outcomes[family] * 1.0
    terms = draw(st.lists(st.sampled_from(TERMS), min_size=1, max_size=3, unique=True))
    used = ["y", *(name for name in "xzpkbg" if any(name in t.replace("np.log", "") for t in terms))]
    data = full.copy()
    for name in draw(st.lists(st.sampled_from(used), min_size=1, max_size=most_incomplete, unique=True)):
        data[name] = data[name].mask(rng.random(n) < draw(st.sampled_from([0.02, 0.2, 0.4])))
    return Case("y ~ " + " + ".join(terms), family, full, data, draw(st.sampled_from(methods)))


def assert_equivalent(result, expected, scale=1.0, tolerance=1e-4):
    se = expected.bse.to_numpy()
    np.testing.assert_allclose((result.params.to_numpy() / scale - expected.params) / se, 0, atol=tolerance)
    np.testing.assert_allclose(result.bse.to_numpy() / scale, se, rtol=tolerance)


@settings(quick, max_examples=70)
@given(cases([*FREQUENTIST, "bayes"], sizes=(6, 25, 150), most_incomplete=3), st.sampled_from(CODINGS))
def test_a_finite_answer_or_our_own_error(case, coding):
    data = coding(case.data)
    before = data.copy(deep=True)
    if len(data) > 25:
        case.assume_full_rank()
    try:
        result = case.fit(data)
    except SmmissingError:
        # Only too few complete rows excuse a refusal.
        assert len(case.data.dropna()) < 30
    else:
        assert np.isfinite(result.params).all()
        assert (result.bse > 0).all() and np.isfinite(result.bse).all()
        assert "Rows" in str(result.summary())
    pd.testing.assert_frame_equal(data, before)


@settings(quick, max_examples=20)
@given(cases(FREQUENTIST), st.sampled_from(CODINGS), st.sampled_from([1e-5, 1e7]))
def test_units_coding_index_and_weight_scale_do_not_matter(case, coding, unit):
    case.assume_full_rank()
    expected = case.fit(case.data, weights="w")
    changed = coding(case.data.assign(x=case.data.x * unit, w=case.data.w / unit))
    result = case.fit(changed.set_axis(np.arange(len(changed))[::-1] // 2), weights="w")
    powers = [2 if "x ** 2" in name else int("x" in name.split(":")) for name in expected.params.index]
    assert_equivalent(result, expected, unit ** -np.array(powers, dtype=float))


@settings(quick, max_examples=20)
@given(cases(["cc", "ipw", "dr", "ml"]))
def test_row_order_does_not_matter(case):
    case.assume_full_rank()
    assert_equivalent(case.fit(case.data.sample(frac=1, random_state=0)), case.fit(case.data))


@settings(quick, max_examples=30)
@given(cases(FREQUENTIST))
def test_complete_data_give_the_plain_glm(case):
    case.assume_full_rank()
    expected = smf.glm(case.formula, case.full, family=FAMILIES[case.family]).fit(tol=1e-12)
    result = case.fit(case.full)
    assert list(result.params.index) == list(expected.params.index)
    np.testing.assert_allclose((result.params - expected.params) / expected.bse, 0, atol=1e-4)


AIR = smm.datasets.load("airquality").assign(Season=lambda d: np.where(d.Month > 7, "late", "early"))
CSV = AIR.to_csv(index=False)
SAVED = {
    "empty rows": (CSV.replace("\n", "\n,,,,,,\n", 9), None),
    "windows": ("\ufeff" + CSV.replace("\n", "\r\n"), None),
    "padded numbers": (CSV[: CSV.index("\n")] + CSV[CSV.index("\n") :].replace(",", " , "), None),
    "padded header": (CSV.replace(",", ", "), r"spaces around it.*columns=str\.strip"),
    "semicolons": (AIR.to_csv(index=False, sep=";"), "sep="),
    "decimal commas": (AIR.to_csv(index=False, decimal=","), "decimal=','"),
    "dots for missing": (AIR.to_csv(index=False, na_rep="."), "'.'"),
    "title row": ("Air quality in New York,,,,,,\n" + CSV, "skiprows="),
}


@pytest.mark.parametrize("name", SAVED)
def test_csv_as_people_save_it(name):
    text, cause = SAVED[name]
    formula, data = "Ozone ~ Solar_R + Wind + Season", pd.read_csv(io.BytesIO(text.encode()))
    if cause is None:
        assert_equivalent(smm.glm(formula, data).fit("ipw"), smm.glm(formula, AIR).fit("ipw"))
    else:
        with pytest.raises(SmmissingError, match=cause):
            smm.glm(formula, data).fit("ipw")


@pytest.mark.parametrize("spelling", ["Late", "late.", "\uff4cate"])
def test_a_stray_spelling_of_a_level_is_pointed_out(spelling):
    data = AIR.assign(Season=AIR.Season.mask(AIR.index == 150, spelling))
    with pytest.raises(smm.DataError, match=f"'Season' has the levels 'late' .* and '{spelling}'"):
        smm.glm("Ozone ~ Season", data)


@pytest.mark.parametrize("spelling", ["late ", "la\u200bte"])
def test_invisible_characters_make_no_new_level(spelling):
    data = AIR.assign(Season=AIR.Season.mask(AIR.index == 150, spelling))
    assert_equivalent(smm.glm("Ozone ~ Season", data).fit("cc"), smm.glm("Ozone ~ Season", AIR).fit("cc"))
