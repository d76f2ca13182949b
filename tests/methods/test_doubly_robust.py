from functools import partialmethod

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, ndtr

import smmissing as smm
from smmissing.analysis.fit import SolvedEquations
from smmissing.data import sampling
from smmissing.joint.integration.expectation import Expectation
from smmissing.weighting import augmentation, flexible


def simulate(n, seed=0):
    rng = np.random.default_rng(seed)
    z, a = rng.normal(size=(2, n))
    x = 0.5 * z + 0.6 * a + 0.6 * rng.normal(size=n)
    data = pd.DataFrame({"z": z, "a": a, "x": x, "y": 1 + x + 0.5 * z + 0.7 * a + rng.normal(size=n)})
    data["count"], data["size"] = (
        rng.poisson(np.exp(0.4 * x + 0.4 * a)),
        rng.gamma(5, np.exp(0.3 * a + 0.3 * z)),
    )
    data["b"], data["positive"] = rng.binomial(1, expit(x + a)), np.exp(x)
    data["g"] = np.array(list("pqr"))[(np.outer(a, [0, 0.8, -0.8]) + rng.gumbel(size=(n, 3))).argmax(axis=1)]
    return data, rng


def with_gaps(data, rng, names, drivers="a + y", monotone=False):
    holed, gone = data.copy(), np.zeros(len(data), dtype=bool)
    for name in names:
        gone = (gone & monotone) | (rng.random(len(data)) < expit(-1.5 + 0.5 * data.eval(drivers))).to_numpy()
        holed[name] = data[name].mask(gone)
        drivers = f"a + {name}" if monotone else drivers
    return holed


@pytest.mark.parametrize(
    ("formula", "family", "gaps", "response", "working"),
    [
        ("y ~ z", "gaussian", ["y"], "a", {"y": "z + a"}),
        ("count ~ z", "poisson", ["count"], "a", {"count": "z + a"}),
        ("y ~ x * z", "gaussian", ["x"], "a + y", {"x": "y + z + a"}),
        ("y ~ np.log(positive) + z", "gaussian", ["positive"], "a + y", {"positive": "y + z + a"}),
        ("y ~ I(x > 0) + z", "gaussian", ["x"], "a + y", {"x": "y + z + a"}),
        ("y ~ g + z", "gaussian", ["g"], "a + y", {"g": "a"}),
        ("y ~ x + z", "gaussian", ["x", "y"], {"x": "a", "y": "a + x"}, {"x": "z + a", "y": "x + z + a"}),
    ],
)
def test_consistent_when_either_nuisance_model_is_wrong(formula, family, gaps, response, working):
    data, rng = simulate(10000 if "I(" in formula else 20000)
    truth = smm.glm(formula, data, family).fit("cc").params
    holed = with_gaps(data, rng, gaps, response if len(gaps) == 1 else "a", monotone=len(gaps) > 1)
    model = smm.glm(formula, holed, family)
    bad_response, bad_working = dict.fromkeys(gaps, "z"), dict.fromkeys(gaps, "z")

    def worst(response, working):
        result = model.fit("dr", response=response, working=working)
        return ((result.params - truth).abs() / result.bse).max()

    assert worst(response, bad_working) < 2.5
    assert worst(bad_response, working) < 2.5
    assert worst(bad_response, bad_working) > 5


def _finely(expectation, choose, n_rows, integrate, is_rough):
    return choose(expectation, n_rows, integrate, False)


GAMMA = sm.families.Gamma(sm.families.links.Log())
PROBIT = sm.families.Binomial(sm.families.links.Probit())


@pytest.mark.parametrize(
    ("method", "formula", "family", "gaps", "monotone", "options"),
    [
        ("ipw", "y ~ x + z", "gaussian", ["x", "y"], True, {}),
        ("ipw", "y ~ x + z", "gaussian", ["x", "y"], False, {"by_pattern": True, "truncate": 2.5}),
        ("ipw", "y ~ z", "gaussian", ["y"], False, {"delta": {"y": 0.5}}),
        ("dr", "y ~ x * z", "gaussian", ["x", "y"], True, {}),
        ("dr", "y ~ z", "gaussian", ["x", "y"], True, {"truncate": 2.0}),
        ("dr", "y ~ x + z", "gaussian", ["x", "y"], False, {"by_pattern": True}),
        ("dr", "b ~ np.log(positive) + g", PROBIT, ["positive", "g", "b"], False, {"by_pattern": False}),
        ("dr", "y ~ z", "gaussian", ["y"], False, {"delta": {"y": 0.5}}),
        ("dr", "size ~ z", GAMMA, ["size"], False, {"delta": {"size": 0.1}}),
        ("dr", "count ~ z", "poisson", ["count"], False, {"delta": {"count": 0.3}}),
        ("dr", "y ~ x + z", "gaussian", ["x"], False, {"delta": {"x": -0.6}}),
    ],
)
def test_influence_is_the_numerical_effect_of_a_row(
    method, formula, family, gaps, monotone, options, monkeypatch
):
    """Among many copies of the data, adding or removing one row moves the estimate by that row's influence.

    That checks every block of the stacked Jacobian at once. The choice of terms and penalties is held fixed.
    """
    data, rng = simulate(250)
    holed, copies, found = with_gaps(data, rng, gaps, "a + z", monotone), 16, []
    sandwich, report = sampling.sandwich, SolvedEquations.reported

    def reported(fit, cov):
        found.append(stacks[-1].influence @ fit.transform.T)
        return report(fit, cov)

    def fixed_ridge(products, cross, size, groups, variances):
        return np.full(len(variances), 1.0), np.zeros(len(variances))

    stacks = []
    monkeypatch.setattr(flexible, "adaptive_ridge", fixed_ridge)
    monkeypatch.setattr(flexible, "_FENCE", 50)
    monkeypatch.setattr(Expectation, "choose_rule", partialmethod(_finely, Expectation.choose_rule))
    monkeypatch.setattr(sampling, "sandwich", lambda *a, **k: stacks.append(sandwich(*a, **k)) or stacks[-1])
    monkeypatch.setattr(SolvedEquations, "reported", reported)

    def fit(frame):
        auxiliary = ["a", "x"] if monotone else ["a"]
        # Copying the rows makes the one largest count look like a code for missing.
        rules = {"count": smm.missing_codes()} if "count" in formula else None
        model = smm.glm(formula, frame, family, auxiliary=auxiliary, rules=rules)
        return model.fit(method, cov_type="HC0", **options).params

    many = pd.concat([holed] * copies, ignore_index=True)
    fit(many)
    influence = found[-1]
    for row in (holed.dropna().index[0], *(holed.index[holed[name].isna()][-1] for name in gaps[:2])):
        effect = (fit(pd.concat([many, many.iloc[[row]]])) - fit(many.drop(index=row))) / 2
        assert_allclose(effect / influence.std(axis=0), influence[row] / influence.std(axis=0), atol=2e-3)


def test_hc3_divides_by_one_minus_leverage_and_single_row_clusters_agree():
    data, rng = simulate(200)
    holed = with_gaps(data, rng, ["y"], "a")
    model = smm.glm("y ~ 1", holed, auxiliary=["a"])
    assert_allclose(model.fit("dr").bse, model.fit("dr", cov_type="HC0").bse / (1 - 1 / 200))
    for method in ("ipw", "dr"):
        rows, clusters = (
            smm.glm("y ~ 1", holed, auxiliary=["a"], groups=groups).fit(method)
            for groups in (None, np.arange(200))
        )
        assert_allclose(rows.bse, clusters.bse, 1e-7)


def test_a_step_function_is_integrated_accurately():
    data, rng = simulate(500)
    holed = with_gaps(data, rng, ["y"], "a")
    result = smm.glm("I(y > 1) ~ 1", holed).fit("dr", response="a", working={"y": "a + z"})
    seen = holed.dropna()
    working = sm.OLS(seen.y, sm.add_constant(seen[["a", "z"]])).fit()
    chance = ndtr((working.predict(sm.add_constant(holed[["a", "z"]])) - 1) / working.resid.std(ddof=0))
    expected = np.mean(result.weights * (holed.y > 1) + (1 - result.weights) * chance)
    assert abs(result.params.iloc[0] - expected) < 0.005 * result.bse.iloc[0]


def test_chunks_change_nothing(monkeypatch):
    data, rng = simulate(300)
    model = smm.glm("b ~ x + g", with_gaps(data, rng, ["x", "g"]), "binomial", groups=np.arange(300) // 5)
    whole = model.fit("dr")
    monkeypatch.setattr(augmentation, "_VALUES_PER_CHUNK", 1)
    monkeypatch.setattr(augmentation, "_VALUES_TO_KEEP", 0)
    assert_allclose(model.fit("dr").cov_params(), whole.cov_params(), 1e-8)


def test_many_incomplete_variables_use_joint_points(monkeypatch):
    data, rng = simulate(1500)
    names = [f"v{j}" for j in range(8)]
    data[names] = data[["a"]].to_numpy() + rng.normal(size=(1500, 8))
    holed, rules, choose = data.copy(), [], Expectation.choose_rule
    holed.loc[rng.random(1500) < expit(data.a - 1), [*names, "g"]] = np.nan
    monkeypatch.setattr(Expectation, "choose_rule", lambda *parts: rules.append(choose(*parts)) or rules[-1])
    formula = "y ~ g + " + " + ".join(names)
    result = smm.glm(formula, holed, auxiliary=["a"]).fit("dr", response="1")
    assert rules[0].kind == "sobol"
    assert ((result.params - smm.glm(formula, data).fit("cc").params).abs() < 2.5 * result.bse).all()


@pytest.mark.parametrize("term", ["np.sqrt(count)", "bs(x, df=4)", "np.log(positive + size - 0.3)", "C(b)"])
def test_nodes_keep_to_a_terms_domain(term):
    data, rng = simulate(1500)
    holed = with_gaps(data, rng, ["count", "x", "positive", "b"])
    result = smm.glm(f"y ~ {term} + z", holed, auxiliary=["a"]).fit("dr")
    truth = smm.glm(f"y ~ {term} + z", data).fit("cc").params
    assert (np.abs(result.params - truth) < 3 * result.bse).all()


def test_a_separated_working_model_is_repaired_and_recorded():
    data, rng = simulate(400)
    holed = with_gaps(data.assign(b=data.a > 0), rng, ["b"])
    result = smm.glm("y ~ b + z", holed, auxiliary=["a"]).fit("dr", working={"b": "a + y + z"})
    truth = smm.glm("y ~ b + z", data.assign(b=data.a > 0)).fit("cc").params
    assert "weak prior" in result.description.notes[0] and (np.abs(result.params - truth) < result.bse).all()


def test_the_inverse_link_has_no_pole_among_the_nodes():
    model = smm.glm("Ozone ~ Solar_R + Wind + Temp", smm.datasets.load("airquality"), "gamma")
    weighted = model.fit("ipw")
    assert (np.abs(model.fit("dr").params - weighted.params) < weighted.bse).all()


def test_exact_relations_give_the_full_data_answer():
    data, rng = simulate(400)
    holed = with_gaps(data, rng, ["x"]).assign(copy=2 * data.x, exact=1 + data.x + data.z)
    result, whole = (
        smm.glm("y ~ x + z", holed, auxiliary="copy").fit("dr"),
        smm.glm("y ~ x + z", data).fit("dr"),
    )
    assert_allclose(result.params, whole.params, 1e-6)
    assert_allclose(result.bse, whole.bse, 1e-5)
    assert_allclose(smm.glm("exact ~ x + z", holed).fit("dr").params, 1)
