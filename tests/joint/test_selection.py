"""Selection models, for values that are not missing at random."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import smmissing as smm
from smmissing.errors import ConvergenceWarning, DataError, FormulaError, IdentificationError

RNG, N = np.random.default_rng(0), 1000
Z = RNG.normal(size=N)
X = 0.5 * Z + RNG.normal(size=N)
Y = 1 + X + 0.5 * Z + RNG.normal(size=N)
B = (RNG.random(N) < expit(X)) * 1.0
TRUTH = [1, 1, 0.5]


def observe(values, log_odds, seed=1):
    return np.where(np.random.default_rng(seed).random(N) < expit(log_odds), values, np.nan)


DATA = pd.DataFrame({"y": observe(Y, 1.8 - Y), "x": X, "z": Z, "b": observe(B, 1.5 - B), "c": X > 0})
MODEL = smm.glm("y ~ x + z", DATA)


def distance(result, truth=TRUTH):
    return np.abs((result.params - truth) / result.bse).max()


def test_a_zero_coefficient_gives_the_ordinary_fit():
    model = smm.glm("y ~ x * z", DATA.assign(x=observe(X, 1 + Z, 2)))
    ordinary, held = model.fit("ml"), model.fit("ml", selection={"y": "y + z"}, fixed={"y": {"y": 0}})
    assert_allclose(held.params, ordinary.params, atol=1e-4)
    assert_allclose(held.bse, ordinary.bse, rtol=1e-3)
    assert held.selection_test is None


def test_the_true_coefficient_recovers_the_truth():
    zero = MODEL.fit("ml", selection={"y": "y"}, fixed={"y": {"y": 0}})
    true = MODEL.fit("ml", selection={"y": "y"}, fixed={"y": {"y": -1}})
    assert distance(true) < 2.5 < 5 < distance(zero)
    assert true.selection_params.to_dict() == pytest.approx({"Intercept": 1.8, "y": -1}, abs=0.2)
    assert_allclose(zero.refit(fixed={"y": {"y": -1}}).params, true.params, atol=1e-4)


def test_an_estimated_coefficient_and_its_test():
    result = MODEL.fit("ml", selection={"y": "y + z"})
    assert distance(result) < 2.5
    assert abs(result.selection_params.y + 1) < 2.5 * result.selection_bse.y
    null = result.refit(fixed={"y": {"y": 0}})
    assert result.selection_test == pytest.approx(result.compare_lr_test(null), rel=1e-4)
    assert "by leaving x out" in result.description.notes[0]
    assert "Selection (log odds of being observed)" in str(result.summary())


def test_identification_by_distribution_alone_is_stated():
    result = smm.glm("y ~ x + z", DATA.assign(y=observe(Y, 4 - 3 * Y + 2 * X))).fit(
        "ml", selection={"y": "y + x + z"}
    )
    assert "by the assumed distribution alone" in result.description.notes[-1]


def test_a_transformed_outcome_is_named_by_its_expression():
    model = smm.glm("np.log(y) ~ x + z", DATA.assign(y=np.exp(DATA.y)))
    logged = model.fit("ml", selection={"y": "np.log(y)"}, fixed={"y": {"np.log(y)": -1}})
    assert_allclose(
        logged.params, MODEL.fit("ml", selection={"y": "y"}, fixed={"y": {"y": -1}}).params, atol=1e-4
    )
    assert list(logged.selection_params.index) == ["Intercept", "np.log(y)"]
    with pytest.raises(FormulaError, match=r"Write np.log\(y\) there too"):
        model.fit("ml", selection={"y": "y"})


@pytest.mark.filterwarnings("ignore:The likelihood has a second peak")
def test_two_variables_each_missing_by_both():
    data = DATA.assign(y=observe(Y, 1.8 - 0.8 * Y + 0.4 * X), x=observe(X, 1.5 + X - 0.3 * Y, 2))
    result = smm.glm("y ~ x + z", data).fit("ml", models={"x": "z"}, selection={"x": "x + y", "y": "x + y"})
    truth = pd.Series({"x: x": 1, "x: y": -0.3, "y: x": 0.4, "y: y": -0.8})
    assert distance(result) < 3
    assert ((result.selection_params - truth) / result.selection_bse).abs().max() < 3
    assert result.selection_test.df == 4


def test_a_binary_outcome_matches_its_closed_form():
    # In each group, missing = observed zeros times their odds + observed ones times theirs.
    counts = pd.crosstab(DATA.c, DATA.b.fillna(2)).to_numpy()
    odds = np.linalg.solve(counts[:, :2], counts[:, 2])
    result = smm.glm("b ~ c", DATA, "binomial").fit("ml", selection={"b": "b"})
    assert_allclose(result.selection_params, [-np.log(odds[0]), np.log(odds[0] / odds[1])], rtol=1e-5)


@pytest.mark.parametrize("method", ["ml", "bayes"])
@pytest.mark.parametrize(("formula", "selection"), [("b ~ 1", "b"), ("b ~ c", "b + c")])
def test_a_flat_likelihood_is_refused(formula, selection, method):
    with pytest.raises(IdentificationError, match=r"flat along 'b'.*fixed="):
        smm.glm(formula, DATA, "binomial").fit(method, selection={"b": selection})


def test_censoring_has_no_finite_estimate():
    with pytest.raises(IdentificationError, match="infinite value of 'y'"):
        smm.glm("y ~ x", DATA.assign(y=np.where(Y < 2, Y, np.nan))[:300]).fit("ml", selection={"y": "y"})


def test_a_second_peak_is_reported():
    rng = np.random.default_rng(5)
    x = rng.normal(size=200)
    data = pd.DataFrame({"x": x, "y": x + rng.normal(size=200)})
    model = smm.glm("y ~ x", data.assign(y=data.y.where(rng.random(200) < expit(1 + x))))
    with pytest.warns(ConvergenceWarning, match="second peak"):
        result = model.fit("ml", selection={"y": "y + x"})
    assert result.selection_test.pvalue > 0.05


def test_bayes_agrees_with_ml_under_a_tight_prior():
    prior = {"y": {"y": stats.norm(-1, 0.01)}}
    result = MODEL.fit("bayes", selection={"y": "y"}, selection_priors=prior, draws=250, rng=0)
    held = MODEL.fit("ml", selection={"y": "y"}, fixed={"y": {"y": -1}})
    assert distance(held, result.params) < 0.25
    assert_allclose(result.bse, held.bse, rtol=0.12)
    assert result.selection_params.y == pytest.approx(-1, abs=0.005)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"selection": "y"}, TypeError, "must be a dict"),
        ({"selection": {"x": "x"}}, DataError, "no missing value"),
        ({"selection": {"b": "b"}}, FormulaError, "auxiliary="),
        ({"selection": {"y": "y + b"}}, DataError, "has no model"),
        ({"selection": {"y": "y ~ z"}}, FormulaError, "right-hand side"),
        ({"fixed": {"y": {"y": 1}}}, FormulaError, "no selection model"),
        ({"selection": {"y": "y"}, "fixed": {"y": 1}}, TypeError, "then a coefficient"),
        ({"selection": {"y": "y"}, "fixed": {"y": {"z": 1}}}, FormulaError, "no coefficient 'z'"),
        ({"selection": {"y": "y"}, "fixed": {"y": {"y": np.inf}}}, DataError, "finite number"),
        ({"selection": {"y": "y"}, "fixed": {"y": {"Intercept": 1}}}, FormulaError, "cannot be fixed"),
    ],
)
def test_bad_requests_are_named(options, error, text):
    with pytest.raises(error, match=text):
        MODEL.fit("ml", **options)
