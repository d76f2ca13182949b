"""Cross-fitted learners as the nuisance models of treatment effects and of doubly robust regression."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import smmissing as smm
from smmissing.errors import DataError, IdentificationError
from tests.validation.learners import CLASSIFIER, LEARNERS, REGRESSOR, curved_study

DATA = curved_study(2000, 0)
PLAIN = {
    "treatment": LogisticRegression(C=1e6, solver="newton-cholesky", tol=1e-10),
    "outcome": LinearRegression(),
}


def effect(data=DATA, formulas=("y ~ x + z", "a ~ x + z"), model=None, **options):
    return smm.ate(*formulas, data, **(model or {})).fit(
        **{"learners": LEARNERS, "repeats": 1, "rng": 0, **options}
    )


@pytest.mark.parametrize(
    ("estimand", "expected"), [("ATE", [3.314404794, 0.486013016]), ("ATT", [3.310407313, 0.478199715])]
)
def test_agrees_with_doubleml_on_the_same_folds(estimand, expected):
    """DoubleML 0.11.4's DoubleMLIRM."""
    data, terms = smm.datasets.load("nhefs").dropna(subset="wt82_71"), "sex + race + age + smokeyrs + wt71"
    options = {"learners": PLAIN, "folds": np.arange(len(data)) % 5, "estimand": estimand, "cov_type": "HC0"}
    result = effect(data, (f"wt82_71 ~ {terms}", f"qsmk ~ {terms}"), **options)
    np.testing.assert_allclose([result.params[estimand], result.bse[estimand]], expected, rtol=1e-6)


def test_learners_remove_the_bias_of_linear_models():
    result, linear = effect(repeats=2), smm.ate("y ~ x + z", "a ~ x + z", DATA).fit()
    assert abs(result.params["ATE"] - 1) < 2.5 * result.bse["ATE"] and linear.params["ATE"] > 1.7
    assert "Monte Carlo error" in str(result) and result.treatment_results is None
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).balance(), result.balance())


def test_the_outcome_learner_uses_an_auxiliary_that_a_poor_response_learner_misses():
    rng = np.random.default_rng(0)
    marker = DATA.full + rng.normal(size=len(DATA))
    data = DATA.assign(marker=marker, y=DATA.full.where(marker + 2 * rng.logistic(size=len(DATA)) < 3.5))
    learners = {**LEARNERS, "response": DecisionTreeClassifier(min_samples_leaf=2000)}
    result = effect(data, model={"auxiliary": "marker"}, learners=learners)
    assert (result.params - effect(data.assign(y=data.full)).params).abs().max() < 0.08
    assert (result.params - effect(data, learners=learners).params).abs().max() > 0.15


def test_the_seed_fixes_folds_and_learners_also_under_imputation():
    data = DATA[:300].assign(z=lambda d: d.z.mask(d.index % 7 == 0))
    learners = {"outcome": DecisionTreeRegressor(max_depth=3, max_features=1)}
    first, again, other = (effect(data, learners=learners, m=2, rng=seed).params for seed in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)


def test_a_row_or_its_cluster_has_no_say_in_its_own_prediction():
    data = DATA[:400].assign(site=lambda d: d.index // 10, y=lambda d: 10 * np.sin(d.site * 7.0))
    options = {"formulas": ("y ~ site", "a ~ 1"), "learners": {"outcome": DecisionTreeRegressor()}}
    assert (
        effect(data, **options).bse["ATE"]
        < 0.4 * effect(data, model={"groups": "site"}, **options).bse["ATE"]
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learners": {"propensity": CLASSIFIER}}, TypeError, "keys treatment, outcome, response"),
        ({"learners": {"treatment": DummyRegressor()}}, TypeError, "predict_proba"),
        ({"learners": {"outcome": CLASSIFIER}}, DataError, "Give a regressor"),
        ({"learners": None, "folds": 3}, TypeError, "go only with it"),
        ({"folds": 1}, DataError, "2 or more folds"),
        ({"method": "mi", "estimator": "ipw"}, TypeError, "Weighting alone"),
        ({"model": {"weights": np.arange(2000) + 1}}, DataError, "sample_weight"),
        ({"model": {"groups": np.arange(2000) // 4}, "folds": np.arange(2000) % 2}, DataError, "one fold"),
        ({"learners": {"treatment": DecisionTreeClassifier()}}, IdentificationError, "Positivity fails"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        effect(**options)


@pytest.mark.parametrize("column", ["full", "a"])
def test_doubly_robust_regression_with_either_learner_right(column):
    data, formula = DATA.assign(**{column: DATA[column].where(DATA.y.notna())}), "full ~ a + x"
    model, truth = smm.ols(formula, data, auxiliary="z"), smm.ols(formula, DATA).fit("cc")
    assert ((model.fit("cc").params - truth.params).abs() / truth.bse).max() > 2
    for learners in ((CLASSIFIER, DummyRegressor()), (DummyClassifier(), REGRESSOR)):
        result = model.fit(
            "dr", learners=dict(zip(("response", "working"), learners, strict=True)), repeats=1, rng=0
        )
        assert ((result.params - truth.params).abs() / truth.bse).max() < 1.3


def test_regression_needs_one_pattern_or_an_assumption():
    model = smm.ols("y ~ a + x", DATA.assign(a=DATA.a.mask(DATA.index % 9 == 0)))
    options = {"learners": {"response": DummyClassifier(), "working": LinearRegression()}, "rng": 0}
    with pytest.raises(IdentificationError, match="by_pattern=False"):
        model.fit("dr", **options)
    assert model.fit("dr", by_pattern=False, **options).nobs == len(DATA)
