"""The posterior of a regression: calibration, exact cases, priors and mixing."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit

import smmissing as smm
from smmissing.distributions.regression import Prior
from smmissing.errors import ConvergenceWarning, DataError, FormulaError
from smmissing.joint.likelihood.model import build_model
from smmissing.joint.likelihood.priors import set_priors
from smmissing.joint.sampling import posterior
from smmissing.joint.sampling.posterior import Walker, _advance
from smmissing.numerics.gibbs import Schedule

RNG, N = np.random.default_rng(1), 200
Z = RNG.normal(size=N)
X = 0.5 * Z + 0.87 * RNG.normal(size=N)
FULL = pd.DataFrame({"y": 1 + X + 0.5 * Z + RNG.normal(size=N), "x": X, "z": Z})
DATA = FULL.assign(x=FULL.x.mask(RNG.random(N) < expit(FULL.y - 2.2)))
MODEL = smm.glm("y ~ x + z", DATA)
SHORT = {"draws": 30, "chains": 2, "rng": 0}
unmixed = pytest.mark.filterwarnings("ignore:The chains have not mixed")


def test_simulation_based_calibration(monkeypatch):
    """If parameters come from the prior and data from them, their ranks among the draws are uniform."""
    monkeypatch.setattr(posterior, "_WARM_UP", 24)
    rng, ranks = np.random.default_rng(0), []
    priors = {"Intercept": stats.norm(0, 0.7), "b": stats.laplace(0, 0.7)}
    for _ in range(50):
        truth = [rng.normal(0, 0.7), rng.laplace(0, 0.7), rng.normal(0, 0.7)]
        b = (rng.random(60) < expit(truth[2])) * 1.0
        y = rng.random(60) < expit(truth[0] + truth[1] * b)
        data = pd.DataFrame({"y": y, "b": np.where(rng.random(60) < 0.15 + 0.4 * y, np.nan, b)})
        problem = smm.glm("y ~ b", data, "binomial").analysis()
        chosen = set_priors(build_model(problem, {"b": "1"}, None, None), priors, None)
        nuisance = chosen.model.sequential.factors[0]
        regression = replace(nuisance.regression, prior=Prior(np.zeros(1), np.eye(1) / 0.49))
        model = chosen.model.with_factor(0, replace(nuisance, regression=regression), np.zeros(1))
        draws = _advance(model.sequential, chosen.others, Schedule(0, 2, 19), Walker(model.state), rng).trace
        ranks.append((np.c_[model.coefficients.values(draws[:, 1:]), draws[:, 0]] < truth).sum(axis=0))
    scores = stats.norm.ppf((np.array(ranks) + rng.random((50, 3))) / 20)
    assert all(stats.kstest(column, "norm").pvalue > 0.005 for column in np.transpose(scores))
    assert scores.std() == pytest.approx(1, abs=0.15)


def test_complete_data_give_students_t():
    result, plain = (
        smm.glm("y ~ x", FULL[:12]).fit("bayes", draws=2000, rng=0),
        smf.ols("y ~ x", FULL[:12]).fit(),
    )
    assert np.abs((result.conf_int() - plain.conf_int()).div(plain.bse, axis=0)).max(axis=None) < 0.12


def test_agrees_with_ml_and_reports_its_priors():
    result, ml = (
        pickle.loads(pickle.dumps(MODEL.fit("bayes", draws=500, rng=0))),
        MODEL.fit("ml", cov_type="nonrobust"),
    )
    assert result.mixed
    assert result.draws.shape == (2000, 3)
    for ours, theirs in ((result, ml), (result.covariate_results["x"], ml.covariate_results["x"])):
        assert np.abs((ours.params - theirs.params) / theirs.bse).max() < 0.3
        assert_allclose(ours.bse, theirs.bse, rtol=0.1)
    assert "Prior for x: norm(0, " in str(result.summary())
    assert sum(part.weights.sum() for part in result.joint.completed()) == pytest.approx(N)


@pytest.mark.parametrize("prior", [stats.norm(0.5, 0.2), stats.uniform(-1, 1.5), stats.t(3, 0, 0.2)])
def test_a_stated_prior_gives_the_exact_posterior(prior):
    data = FULL.assign(y=FULL.y > 1, x=10 + FULL.x)
    slope, level = np.meshgrid(np.arange(-0.4975, 3.5, 0.005), np.linspace(-1, 1, 41))
    eta = level[..., None] + slope[..., None] * (X - X.mean())
    mass = np.exp((data.y.to_numpy() * eta - np.logaddexp(0, eta)).sum(axis=2) + prior.logpdf(slope))
    mean = np.average(slope, weights=mass)
    sd = np.sqrt(np.average((slope - mean) ** 2, weights=mass))
    result = smm.glm("y ~ x", data, "binomial").fit("bayes", priors={"x": prior}, draws=500, rng=0)
    assert result.params.x == pytest.approx(mean, abs=0.12 * sd)
    assert result.bse.x == pytest.approx(sd, rel=0.12)
    assert result.draws.x.between(*prior.support()).all()


def test_separation_gives_a_finite_posterior():
    data = FULL.assign(y=FULL.y > 1, rare=(FULL.y > 1) & (np.arange(N) < 20))
    result = smm.glm("y ~ rare + x", data, "binomial").fit("bayes", draws=400, rng=0)
    assert result.mixed
    assert 0 < result.conf_int().iloc[1, 0] < result.params.iloc[1] < 10


@unmixed
def test_origins_units_and_row_order_do_not_matter():
    result = smm.glm("y ~ x * z", DATA).fit("bayes", **SHORT)
    changed = DATA.assign(x=DATA.x * 1e6, z=DATA.z + 1000).sample(frac=1, random_state=0)
    other = smm.glm("y ~ x * z", changed).fit("bayes", **SHORT)
    assert other.params["x:z"] * 1e6 == pytest.approx(result.params["x:z"], abs=0.5 * result.bse["x:z"])
    assert other.bse["x:z"] * 1e6 == pytest.approx(result.bse["x:z"], rel=0.3)


def test_clusters_widen_the_posterior():
    copies = smm.glm("y ~ x + z", pd.concat([DATA] * 4), groups=np.tile(np.arange(N), 4))
    assert_allclose(
        copies.fit("bayes", models={"x": "z"}, draws=250, rng=0).bse, MODEL.fit("ml").bse, rtol=0.2
    )


def test_a_short_run_says_so_and_a_seed_repeats_it():
    with pytest.warns(ConvergenceWarning, match="have not mixed"):
        first, second = (MODEL.fit("bayes", **SHORT) for _ in range(2))
    assert_array_equal(first.draws, second.draws)


def test_a_run_goes_on_until_it_has_mixed():
    sparse = smm.glm("y ~ x", FULL.assign(x=FULL.x.mask(FULL.y > 1.2)))
    result = sparse.fit("bayes", models={"x": "1"}, draws=300, rng=0)
    assert result.mixed
    assert result.description.statistics["Thinning"] > 1
    assert result.draws.shape == (1200, 2)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"priors": {"w": stats.norm()}}, FormulaError, "not a coefficient"),
        ({"priors": {"x": (0, 1)}}, TypeError, "frozen continuous"),
        ({"priors": {"x": stats.norm}}, TypeError, "frozen continuous"),
        ({"priors": {"x": stats.norm(0, -1)}}, DataError, "no distribution"),
        ({"draws": 2.5}, ValueError, "whole number"),
    ],
)
def test_bad_options_are_named(options, error, text):
    with pytest.raises(error, match=text):
        MODEL.fit("bayes", **options)
