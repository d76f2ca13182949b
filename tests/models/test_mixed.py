"""Mixed models against lme4, closed forms and the data before values were removed."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit

import smmissing as smm
from smmissing.numerics.families import resolve_family
from smmissing.numerics.mixed.elimination import Level
from smmissing.numerics.mixed.likelihoods import Integrated, Restricted
from tests.validation.mixed import SCENARIOS, fit_all, simulate

DATA = pd.read_csv(Path(__file__).parents[1] / "datasets" / "multilevel.csv")
GAPS = DATA.assign(x=DATA.x.mask(np.random.default_rng(0).random(len(DATA)) < 0.2))
# From lme4 1.1-31, with 21 nodes for the last: coefficients, errors, log-likelihood and sorted components.
LME4 = [
    (
        "y ~ x + (1|a) + (1|item)",
        "gaussian",
        [0.116350332, 0.0668087052],
        [0.286476244, 0.0269340373],
        -1065.6692,
        [0.37166, 0.641, 1.81789],
    ),
    (
        "y ~ x + (1 + x|ab) + (1 + x|item)",
        "gaussian",
        [0.1114364132, 0.1081742077],
        [0.1997810023, 0.0842768587],
        -946.5138,
        [0.01842, 0.03013, 0.06927, 0.07698, 0.3104, 0.81296, 0.87912],
    ),
    (
        "y ~ x + (1 + x|a/b)",
        "gaussian",
        [0.0701138107, 0.103369196],
        [0.227686626, 0.0747370229],
        -1049.6617,
        [0.01695, 0.02171, 0.04541, 0.04854, 0.18667, 0.53324, 1.56065],
    ),
    (
        "y ~ x + (1 + x||ab)",
        "gaussian",
        [0.0609677716, 0.108935771],
        [0.137280319, 0.0519745895],
        -1063.4544,
        [0.08936, 0.727, 1.56201],
    ),
    (
        "y ~ x + (1|a/b) + (1|item)",
        "gaussian",
        [0.115781852, 0.0709191337],
        [0.292328925, 0.0251771556],
        -1042.4745,
        [0.35656, 0.41025, 0.56529, 1.54301],
    ),
    (
        "s ~ x + (1|a/b)",
        "binomial",
        [0.064546251, 0.1255665325],
        [0.2224466936, 0.0438644923],
        -389.9285,
        [0.25348, 0.41011, 1.0],
    ),
    (
        "s ~ x + (1 + x|ab)",
        "binomial",
        [0.0707156452, 0.1376084133],
        [0.1453701639, 0.0495222962],
        -392.6126,
        [0.01628, 0.0707, 0.53836, 1.0],
    ),
    (
        "k ~ x + (1 + x|a) + (1|a:b)",
        "poisson",
        [-0.00930820927, 0.110510688],
        [0.110986771, 0.0216491028],
        -1102.7201,
        [-0.00197, 0.00331, 0.10095, 0.12391, 1.0],
    ),
    (
        "k ~ x + (1|ab)",
        "poisson",
        [-0.0192973809, 0.1184980285],
        [0.0797094098, 0.0128019455],
        None,
        [0.2428, 1.0],
    ),
]


@pytest.mark.parametrize(("formula", "family", "params", "bse", "llf", "components"), LME4)
def test_it_equals_lme4(formula, family, params, bse, llf, components):
    result = smm.mixed(formula, DATA, family, exposure="t" if family == "poisson" else None).fit("cc")
    assert_allclose(np.r_[result.params, result.bse], params + bse, atol=3e-5)
    assert_allclose(np.sort(result.mean_extra("components")), components, atol=3e-5)
    assert llf is None or result.llf == pytest.approx(llf, abs=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "binomial", sm.families.Binomial(sm.families.links.Probit())])
@pytest.mark.parametrize("terms", [[("ab", 1)], [("ab", 2), ("a", 1), ("half", 2)], [("ab", 2), ("item", 2)]])
def test_gradients_are_those_of_the_likelihood(family, terms):
    data, X = DATA.assign(half=DATA.a // 3), np.c_[np.ones(len(DATA)), DATA.x / 2]
    levels = [Level(pd.factorize(data[name])[0], X.T[:q]) for name, q in terms]
    if family == "gaussian" or terms[-1][0] == "item":
        likelihood, fixed = Restricted(X, data.y.to_numpy(), levels), []
    else:
        likelihood, fixed = (
            Integrated(X, data.s.to_numpy() * 1.0, 0.0, resolve_family(family), levels),
            [0.3, -0.2],
        )
    point = np.r_[fixed, np.random.default_rng(0).normal(0, 2, likelihood.roots.size)]
    slopes = [(likelihood(point + h)[0] - likelihood(point - h)[0]) / 2e-5 for h in 1e-5 * np.eye(len(point))]
    assert_allclose(likelihood(point)[1], slopes, atol=2e-3, rtol=1e-4)


def balanced(sd, seed=0):
    rng, g = np.random.default_rng(seed), np.repeat(range(12), 6)
    return pd.DataFrame({"g": g, "y": 50 + sd * rng.normal(size=12)[g] + rng.normal(size=72)})


@pytest.mark.parametrize("sd", [1, 1000])
def test_a_balanced_design_gives_the_analysis_of_variance(sd):
    data = balanced(sd)
    result, groups = smm.mixed("y ~ (1 | g)", data).fit("cc"), data.groupby("g").y
    within, between = groups.var().mean(), 6 * groups.mean().var()
    variance, table = (between - within) / 6, result.variance_components()
    assert_allclose([result.scale, result.cov_re.iloc[0, 0]], [within, variance], rtol=1e-3)
    assert_allclose([result.df.iloc[0], result.icc], [11, variance / (variance + within)], rtol=2e-3)
    assert table.std_error.iloc[0] == pytest.approx(
        np.sqrt(2 * between**2 / 11 + 2 * within**2 / 60) / 6, rel=2e-3
    )
    shrunk = (groups.mean() - data.y.mean()) * (1 - within / between)
    assert_allclose(result.random_effects.Intercept, shrunk, rtol=1e-3)
    assert_allclose(result.resid, data.y - data.y.mean() - shrunk[data.g].to_numpy(), atol=1e-3)
    new = result.predict(pd.DataFrame({"g": [3, 99]}), effects="cluster")
    assert_allclose(new, data.y.mean() + np.r_[shrunk[3], 0], rtol=1e-4)


def test_the_posterior_of_a_balanced_design_is_that_on_a_grid():
    data, ratio = balanced(0.5), np.linspace(1e-4, 10, 4000)
    groups, inflation = data.groupby("g").y, 1 + 6 * ratio**2
    squares = 60 * groups.var().mean() + 66 * groups.mean().var() / inflation
    chances = inflation**-5.5 * squares**-35.5 * stats.cauchy.pdf(ratio, scale=2.5)
    result = smm.mixed("y ~ (1 | g)", data).fit("bayes", draws=500, rng=0)
    assert result.icc == pytest.approx(np.average(ratio**2 / (1 + ratio**2), weights=chances), abs=0.015)
    assert result.scale == pytest.approx(np.average(squares / 69, weights=chances), rel=0.02)
    assert result.bse.iloc[0] ** 2 == pytest.approx(
        np.average(squares / 69 * inflation / 72, weights=chances), rel=0.15
    )


def test_a_singular_fit_says_so():
    data = balanced(0)
    result = smm.mixed("y ~ (1 | g)", data.assign(y=data.y - data.groupby("g").y.transform("mean"))).fit("cc")
    assert result.is_singular and "singular" in str(result) and result.cov_re.iloc[0, 0] == 0
    assert np.isnan(result.variance_components().conf_low.iloc[0])
    assert not smm.mixed("y ~ (1 | g)", balanced(1)).fit("cc").is_singular


def test_components_follow_the_units_and_labels_do_not_matter():
    moved = DATA.assign(y=DATA.y * 1e4, x=DATA.x / 500, a="school " + DATA.a.astype(str)).iloc[::-1]
    first, second = (smm.mixed("y ~ x + (x | a/b)", each).fit("cc") for each in (DATA, moved))
    units = np.array([1e4, 5e6] * 2)
    assert_allclose(second.cov_re, first.cov_re * np.outer(units, units), rtol=1e-4)
    assert_allclose(second.icc, first.icc, rtol=1e-4)


def test_a_population_prediction_averages_over_the_effects():
    result, new = smm.mixed("s ~ x + (1 + x | ab)", DATA, "binomial").fit("cc"), pd.DataFrame({"x": [6.0]})
    eta, sd = result.params @ [1, 6], np.sqrt(np.array([1, 6]) @ result.cov_re @ [1, 6])
    mean = integrate.quad(lambda u: expit(eta + sd * u) * stats.norm.pdf(u), -9, 9)[0]
    assert_allclose([result.predict(new)[0], result.predict(new, effects="zero")[0]], [mean, expit(eta)])
    marginal = smm.logit("s ~ x", DATA, groups="ab").fit("cc").get_prediction(new).se[0]
    assert result.get_prediction(new).se[0] == pytest.approx(marginal, rel=0.2)


@pytest.mark.parametrize("name", ["outcome", "school-level", "cluster mean"])
def test_imputation_keeps_the_structure(name):
    fits = fit_all(SCENARIOS[name], *simulate(SCENARIOS[name], np.random.default_rng(0), schools=100), seed=0)
    assert_allclose((fits["mi"].params - fits["full"].params) / fits["mi"].bse, 0, atol=1.6)
    assert_allclose(np.diag(fits["mi"].cov_re), np.diag(fits["full"].cov_re), rtol=0.25)


@pytest.mark.parametrize("formula", ["y ~ x + (1 | b) + (x | a)", "y ~ center(x) + (center(x) | a/b)"])
def test_several_levels_are_imputed(formula):
    full, result = smm.mixed(formula, DATA).fit("cc"), smm.mixed(formula, GAPS).fit(m=5, rng=0)
    assert_allclose((result.params - full.params) / full.bse, 0, atol=0.5)
    assert_allclose(np.diag(result.cov_re), np.diag(full.cov_re), rtol=0.4, atol=0.02)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_a_variable_of_the_outer_level_has_one_value_there():
    budget = np.random.default_rng(1).normal(size=12)
    data = DATA.assign(budget=np.where(DATA.a < 2, np.nan, budget[DATA.a]))
    completed = smm.mixed("y ~ budget + (1 | a/b)", data).fit(m=2, rng=0).imputations[0]
    assert (completed.groupby("a").budget.nunique() == 1).all()


@pytest.mark.parametrize(("method", "data"), [("cc", DATA), ("mi", GAPS)])
def test_the_bootstrap_draws_whole_clusters(method, data):
    model = smm.mixed("y ~ x + (x | ab)", data)
    result = model.fit(method, cov_type="bootstrap", resamples=80, rng=0)
    assert result.cov_type == "cluster bootstrap"
    assert_allclose(result.bse, smm.mixed("y ~ x + (x | ab)", DATA).fit("cc").bse, rtol=0.35)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {}, "random effects in brackets"),
        ("y ~ x | a", {}, "random effects in brackets"),
        ("y ~ x * (1 | a)", {}, "must be added"),
        ("y ~ x + (y | a)", {}, "cannot have a random slope"),
        ("y ~ x + (1 | s)", {}, "'s' has 2 clusters"),
        ("y ~ x + (1 | row)", {}, "told from the errors"),
        ("y ~ C(a) + (1 | a)", {}, "Keep one of the two"),
        ("y ~ x + (1 | a) + (x | a)", {}, "same clusters"),
        ("y ~ x + (1 | unknown)", {}, "'unknown' is missing in"),
        ("a ~ x + (1 | ab)", {}, "varies within clusters"),
        ("high ~ x + (1 | a)", {"family": "binomial"}, "clusters all but decide|varies within clusters"),
        ("s ~ x + (1 | a) + (1 | item)", {"family": "binomial"}, "crossed"),
        ("s + k ~ x + (1 | a)", {"family": "binomial"}, "each trial"),
        ("t ~ x + (1 | a)", {"family": "gamma"}, "linear, binomial or Poisson"),
        ("y ~ x + (1 | a)", {"weights": "t"}, "takes no weights"),
    ],
)
def test_what_cannot_be_fitted_is_refused(formula, options, message):
    data = DATA.assign(row=DATA.index, unknown=DATA.a.mask(DATA.index == 3), high=DATA.a % 2)
    with pytest.raises((smm.SmmissingError, TypeError), match=message):
        smm.mixed(formula, data, **options).fit("cc")


@pytest.mark.parametrize("method", ["ipw", "dr", "ml"])
def test_methods_that_work_by_row_are_refused(method):
    with pytest.raises(ValueError, match="A mixed model cannot use"):
        smm.mixed("y ~ x + (1 | a)", GAPS).fit(method)
