"""ml and bayes when the outcome does not follow the formula or the family."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import smmissing as smm
from smmissing.errors import DataWarning, IdentificationError
from smmissing.joint.likelihood import maximum as climbing

RNG = np.random.default_rng(0)
X = RNG.normal(size=1000)
FULL = pd.DataFrame({"x": X, "visits": RNG.poisson(np.exp(2 + 0.3 * X) * RNG.gamma(1, 1, 1000))})
DATA = FULL.assign(x=FULL.x.mask(RNG.random(1000) < 0.3))
MODEL, TRUTH = smm.glm("visits ~ x", DATA, "poisson"), smm.glm("visits ~ x", FULL, "poisson").fit("cc")


@pytest.fixture(scope="module")
def maximum():
    return MODEL.fit("ml")


@pytest.fixture(scope="module")
def posterior():
    return MODEL.fit("bayes", rng=0)


def test_overdispersed_counts_keep_the_full_data_slope(maximum, posterior):
    for result in (maximum, posterior):
        assert abs(result.params.x - TRUTH.params.x) < 1.5 * TRUTH.bse.x
        assert 1 < result.bse.x / TRUTH.bse.x < 1.5
        assert "'visits'" in result.description.notes[0] and "Monte Carlo error" in str(result)
        effect = result.get_margeff()
        assert_allclose(effect.params.x, result.params.x * DATA.visits.mean(), rtol=0.03)


def test_named_models_get_the_formulas_own_likelihood(maximum):
    named = MODEL.fit("ml", models={"x": "1"})
    assert named.completions is None and named.params.x - TRUTH.params.x > 2 * TRUTH.bse.x
    assert "x" in maximum.covariate_results and maximum.llf == maximum.history[-1]
    plain = smm.glm("visits ~ x", FULL, "poisson").fit("ml")
    assert_allclose(plain.params, TRUTH.params, 1e-6)


def test_row_order_and_pickling_change_nothing(maximum):
    moved = smm.glm("visits ~ x", DATA.sample(frac=1, random_state=0), "poisson").fit("ml")
    for other in (moved, pickle.loads(pickle.dumps(maximum))):
        assert_allclose(other.params, maximum.params)
        assert_allclose(other.get_margeff().bse, maximum.get_margeff().bse)
    seen = DATA.x.notna()
    assert_allclose(maximum.completions.values(0)["x"][seen], DATA.x[seen])


def test_a_prior_combines_with_the_data_as_a_normal_one_should(posterior):
    mean, sd = posterior.params.x, posterior.bse.x
    result = MODEL.fit("bayes", priors={"x": stats.norm(mean + 2 * sd, sd)}, rng=0)
    assert_allclose([result.params.x, result.bse.x], [mean + sd, sd / np.sqrt(2)], atol=0.12 * sd)
    with pytest.raises(IdentificationError, match="too far from the data"):
        MODEL.fit("bayes", priors={"x": stats.uniform(5, 1)}, rng=0)


def test_a_curve_left_out_of_the_formula_does_not_bias_a_missing_outcome():
    rng = np.random.default_rng(1)
    full = pd.DataFrame({"x": X, "y": X + 0.5 * X**2 + rng.normal(size=1000)})
    model = smm.glm("y ~ x", full.assign(y=full.y.mask(rng.random(1000) < expit(1.5 * X - 0.5))))
    truth, result = smm.glm("y ~ x", full).fit("cc"), model.fit("ml")
    assert (
        abs(result.params.x - truth.params.x)
        < 2 * result.bse.x
        < abs(model.fit("cc").params.x - truth.params.x)
    )
    assert_allclose(model.fit("ml", models={}).params, model.fit("cc").params, 1e-6)
    with pytest.warns(DataWarning, match="likelihood-ratio"):
        result.compare_lr_test(smm.glm("y ~ 1", model.source.frame).fit("ml"))


def test_an_outcome_that_follows_the_model_is_not_simulated():
    for seed in range(1, 6):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"x": DATA.x, "y": 1 + X + rng.normal(size=1000)})
        assert smm.glm("y ~ x", data).fit("ml").completions is None


def test_a_costly_integral_is_simulated_unless_the_models_are_named(monkeypatch):
    monkeypatch.setattr(climbing, "_FEW_NODES_PER_ROW", 1)
    monkeypatch.setattr(climbing, "_LITTLE_WORK", 0)
    model = smm.logit("y ~ x", {"x": DATA.x, "y": np.random.default_rng(1).binomial(1, expit(X))})
    simulated, exact = model.fit("ml"), model.fit("ml", models={"x": "1"})
    assert "numerical integration" in simulated.description.notes[0] and exact.completions is None
    assert ((simulated.params - exact.params).abs() < 0.5 * exact.bse).all()
