"""The result class against statsmodels, built from statsmodels' own estimates."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from smmissing.errors import FormulaError, IdentificationError
from smmissing.numerics.families import resolve_family
from smmissing.results.base import Results
from smmissing.results.foreign import as_results
from smmissing.results.prediction import Predictor
from smmissing.results.records import Description, Estimates

RHS = "x * z + I(z ** 2) + C(g)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=80), "z": rng.normal(size=80), "g": rng.choice(list("abc"), 80)}
    )
    return frame.assign(y=frame.x + rng.normal(size=80), event=rng.binomial(1, 0.4, 80))


@pytest.fixture(scope="module", params=["t", "z"])
def theirs(request, data):
    if request.param == "t":
        return smf.ols(f"y ~ {RHS}", data).fit()
    return smf.glm(f"event ~ {RHS}", data, family=sm.families.Binomial()).fit()


def bare(names, params, cov, **options):
    return Results(
        Estimates(names, np.array(params), np.array(cov)), Description(title="T", method="m"), **options
    )


@dataclass
class LinePredictor(Predictor):
    family: object

    def linear(self, data, offset=0.0):
        return data.index, np.column_stack([np.ones(len(data)), data["x"]]), offset


def test_tables_equal_statsmodels(theirs):
    ours = pickle.loads(pickle.dumps(as_results(theirs)))
    for name in ("params", "bse", "tvalues", "pvalues"):
        pd.testing.assert_series_equal(getattr(ours, name), getattr(theirs, name))
    pd.testing.assert_frame_equal(ours.conf_int(0.1), theirs.conf_int(0.1))
    pd.testing.assert_frame_equal(ours.cov_params(), theirs.cov_params())


@pytest.mark.parametrize("text", ["x = 1", "x + 2 * z = 1, x:z", "C(g)[T.b] = C(g)[T.c] = I(z ** 2)"])
def test_hypotheses_equal_statsmodels(theirs, text):
    ours = as_results(theirs)
    assert_allclose(ours.t_test(text).summary_frame(), theirs.t_test(text).summary_frame())
    assert str(ours.t_test(text)).count("\n") == str(theirs.t_test(text)).count("\n")
    mine, expected = ours.wald_test(text), theirs.wald_test(text, scalar=True)
    assert_allclose([mine.statistic, mine.pvalue], [expected.statistic, expected.pvalue])


def test_term_tests_equal_statsmodels(theirs):
    ours, expected = as_results(theirs), theirs.wald_test_terms(scalar=True).table
    assert_allclose(ours.wald_test_terms().table, expected.astype(float))
    assert list(ours.wald_test_terms(skip_single=True).table.index) == ["C(g)"]
    assert ours.wald_test("C( g )").pvalue == pytest.approx(expected.loc["C(g)", "pvalue"])


def test_every_way_of_writing_a_hypothesis_agrees(theirs):
    ours = as_results(theirs)
    row = (ours.params.index == "I(z ** 2)").astype(float)
    forms = [
        "I(z**2)",
        " I( z** 2 ) = 0",
        ["I(z**2)"],
        {"I(z**2)": 0},
        row,
        (row, 0),
        pd.Series({"I(z ** 2)": 1}),
    ]
    assert_allclose([ours.t_test(form).pvalue for form in forms], ours.pvalues["I(z ** 2)"])


def test_names_with_commas_spaces_and_exponent_letters():
    result = bare(["mean[a]", "cov[a, b]", "g[T.a b]", "g[T.ab]", "e"], [1.0, 2, 3, 4, 5], np.eye(5))
    assert_allclose(result.t_test("cov[a,b] - mean[ a ], g[T.a b], g[T.ab], 1e-1 * e").effect, [1, 3, 4, 0.5])


@pytest.mark.parametrize("text", ["w = 0", "x * z = 0", "xx", ""])
def test_unreadable_hypotheses_list_the_coefficients(text):
    with pytest.raises(FormulaError, match="x, z"):
        bare(["x", "z"], [1.0, 2.0], np.eye(2)).t_test(text)


def test_joint_tests_ignore_units_and_redundancy_but_not_contradiction():
    scale = np.array([1e-9, 1e9])
    result = bare(["x", "z"], scale * [1, 2], np.outer(scale, scale) * [[1, 0.5], [0.5, 1]])
    test = result.wald_test("x, z, 2 * x")
    assert (test.statistic, test.df_denom) == (pytest.approx(4), 2)
    with pytest.raises(IdentificationError, match="rank 1"):
        result.wald_test("x = 0, x = 1")


def test_changing_an_answer_leaves_the_result_alone(theirs):
    ours = as_results(theirs)
    params = ours.params
    params.index.name, params.iloc[0] = "renamed", 99.0
    pd.testing.assert_series_equal(ours.params, theirs.params)


def test_exponentiated_frame(theirs):
    frame = as_results(theirs).to_frame(exponentiate=True)
    assert_allclose(frame[["conf_low", "conf_high"]], np.exp(theirs.conf_int()))
    assert_allclose(frame.std_error, np.exp(theirs.params) * theirs.bse)
    assert_allclose(frame.p_value, theirs.pvalues)
    with pytest.raises(ValueError, match="alpha"):
        as_results(theirs).conf_int(95)


@pytest.mark.parametrize("family", [sm.families.Binomial(), sm.families.Poisson()])
def test_predictions_equal_statsmodels_and_keep_missing_rows(data, family):
    fit = sm.GLM(data.event, patsy.dmatrix("x", data), family=family).fit()
    ours = bare(
        ["Intercept", "x"], fit.params, fit.cov_params(), predictor=LinePredictor(resolve_family(family))
    )
    new = pd.DataFrame({"x": [0.5, np.nan, -1.0]}, index=["b", "b", "a"])
    expected = fit.get_prediction([[1, 0.5], [1, -1]], offset=np.full(2, 0.2), transform=False).summary_frame(
        0.1
    )
    frame = ours.get_prediction(new, offset=0.2).summary_frame(0.1)
    assert frame.index.equals(new.index) and list(frame) == list(expected)
    assert frame.iloc[1].isna().all()
    assert_allclose(frame.dropna(), expected)
    assert_allclose(ours.predict(new, offset=0.2), frame["mean"])
    assert_allclose(ours.predict(new, which="linear"), fit.params.iloc[0] + fit.params.iloc[1] * new.x)


def test_an_interval_across_the_inverse_links_pole_is_unbounded():
    result = bare(["Intercept", "x"], [1.0, 1.0], np.eye(2), predictor=LinePredictor(resolve_family("gamma")))
    limits = result.get_prediction(pd.DataFrame({"x": [0.0]})).conf_int()
    assert_allclose(limits.iloc[0], [1 / 2.959964, np.inf], rtol=1e-6)
