"""Multiple imputation of repeated measures, at random and by reference to another arm."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm
from smmissing.data.expression import Expression
from smmissing.data.visits.wide import Wide
from smmissing.errors import DataError, IdentificationError
from tests.trials import FORMULA, LAYOUT, TRUTH, errors_in_se, trial

DATA = trial(200)
BY_VISIT = "y ~ x + arm * C(visit)"


def gee(data=DATA, formula=FORMULA, family="gaussian", auxiliary=None, m=4, **options):
    model = smm.gee(formula, data, **LAYOUT, family=family, auxiliary=auxiliary)
    return model.fit(m=m, rng=0, **options)


def uniform(data, seed=0):
    return np.random.default_rng(seed).random(len(data))


def by_subject(data, column, missing):
    return data[column].mask(pd.Series(missing).groupby(data.id).transform("first"))


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_dropout_gaps_and_a_missing_baseline_are_repaired(family):
    data = trial(2000, 1, family)
    data["x"] = by_subject(data, "x", uniform(data) < expit(-2 + 2 * (data.y <= 0)))
    data["y"] = data.y.mask((uniform(data, 1) < 0.15) & (data.visit == 2) & data.y.shift(-1).notna())
    result = gee(data, family=family, m=8)
    assert (
        errors_in_se(result).max()
        < 3.2
        < errors_in_se(smm.gee(FORMULA, data, **LAYOUT, family=family).fit("cc")).max()
    )
    completed = result.imputations[0]
    assert (completed.groupby("id").x.nunique() == 1).all()
    pd.testing.assert_series_equal(completed.y[data.y.notna()], data.y.dropna())
    assert family == "gaussian" or (completed.y % 1 == 0).all()


def test_mmrm_agrees_with_reml_and_mixes_at_once():
    model = smm.mmrm("y ~ (x + arm) * C(visit)", trial(600, 2), **LAYOUT)
    reml, result = model.fit(), model.fit("mi", m=40, rng=0)
    for table in (lambda r: r.contrasts("arm"), lambda r: r.means("arm"), lambda r: r.to_frame()):
        ours, theirs = table(result), table(reml)
        assert ((ours.estimate - theirs.estimate).abs() < 0.35 * theirs.std_error).all()
        np.testing.assert_allclose(ours.std_error, theirs.std_error, rtol=0.12)
    np.testing.assert_allclose(result.cov_visits, reml.cov_visits, atol=0.04)
    assert result.imputations.provenance.spacing <= 2


def test_nothing_missing_gives_the_plain_fit_with_its_df():
    model = smm.mmrm(BY_VISIT, DATA.assign(y=DATA.full), **LAYOUT)
    pd.testing.assert_frame_equal(model.fit("mi").contrasts("arm"), model.fit().contrasts("arm"), rtol=1e-3)


def test_an_auxiliary_and_a_time_varying_covariate():
    data, rng = trial(1500, 3, dependence=0), np.random.default_rng(0)
    z = data.x + rng.normal(size=len(data))
    full = data.full + z
    proxy = full + 0.5 * rng.normal(size=len(data))
    data = data.assign(
        z=z.mask(uniform(data) < expit(proxy - 3)), y=full.mask(uniform(data, 1) < expit(proxy - 2))
    )
    truth, formula = pd.concat([TRUTH, pd.Series({"z": 1.0})]), FORMULA + " + z"
    assert errors_in_se(gee(data.assign(proxy=proxy), formula, auxiliary="proxy", m=10), truth).max() < 3.2
    assert errors_in_se(gee(data, formula), truth).max() > 4


@pytest.mark.parametrize("assume", ["jump_to_reference", "copy_reference", "copy_increments"])
def test_reference_based_means_are_the_known_ones(assume):
    """Half of each arm leaves after the second visit, at random; the effect is 0.5 a visit."""
    data = trial(12_000, 4)
    data["y"] = data.full.mask((data.id % 2 == 0) & (data.visit > 1))
    # A column that restates the arm must follow it to the reference.
    data["dose"] = data.arm * data.visit
    result = gee(data, "y ~ x + arm + C(visit) + dose", assume=assume, reference={"arm": 0})
    sigma = 0.3 + 0.7 * 0.6 ** np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    carried = sigma[2:, :2] @ np.linalg.solve(sigma[:2, :2], [0, 0.5])
    expected = {"jump_to_reference": [0, 0], "copy_reference": carried, "copy_increments": [0.5, 0.5]}[assume]
    completed = pd.concat(result.imputations).query("id % 2 == 0 and visit > 1")
    error = (completed.y - completed.full).groupby([completed.arm, completed.visit]).mean()
    np.testing.assert_allclose(error[0], 0, atol=0.06)
    np.testing.assert_allclose(error[1] + [1.0, 1.5], expected, atol=0.06)
    assert "arm = 0" in result.description.assumption


def test_copy_reference_for_a_binary_outcome():
    data = trial(3000, 5, "binomial")
    data["y"] = data.full.mask(data.id % 2 == 0)
    result = gee(data, family="binomial", assume="copy_reference", reference={"arm": 0})
    last = pd.concat(result.imputations).query("visit == 3")
    assert last.query("id % 2 == 0 and arm == 1").y.mean() == pytest.approx(
        last.query("arm == 0").full.mean(), abs=0.05
    )


@pytest.mark.parametrize("absent", [False, True])
def test_delta_by_arm_and_visit(absent):
    result = gee(DATA.dropna() if absent else DATA, "y ~ arm * C(visit)")
    shifted = result.shifted({"y": {"(arm == 1) & (visit == 3)": -2}})
    expected = 0 * result.params
    expected["arm:C(visit)[T.3]"] = -2 * DATA.query("arm == 1 and visit == 3").y.isna().mean()
    np.testing.assert_allclose(shifted.params - result.params, expected, atol=1e-8)


def test_tipping_point():
    model = smm.mmrm(FORMULA, DATA, **LAYOUT)
    tipping = smm.tipping_point(model, "arm:visit", "y", subgroup="arm == 1", m=3, rng=0)
    result = model.fit("mi", m=3, rng=0, delta={"y": {"arm == 1": tipping.significance}})
    assert result.pvalues["arm:visit"] == pytest.approx(0.05, abs=0.002)


def test_layout_types_and_units_change_nothing():
    data = DATA.assign(age=40 + DATA.id % 9 + DATA.visit / 2, g=np.where(DATA.x > 0, "hi", "lo"))
    data = data.assign(g=data.g.mask(data.id % 10 == 0), age=data.age.mask(data.id % 11 == 0))
    formula = "y ~ g + center(age) + arm * visit"

    def check(changed, scale=1.0):
        result = smm.mmrm(formula, changed, **LAYOUT).fit("mi", m=3, rng=0)
        np.testing.assert_allclose(
            result.to_frame().iloc[:, :2] / scale, expected.to_frame().iloc[:, :2], rtol=1e-4
        )
        return result

    expected = smm.mmrm(formula, data, **LAYOUT).fit("mi", m=3, rng=0)
    completed = check(data.dropna(subset="y").sample(frac=1, random_state=0)).imputations[0]
    completed = completed.sort_values(["id", "visit"], ignore_index=True).drop(columns="full")
    pd.testing.assert_frame_equal(completed, expected.imputations[0].drop(columns="full"))
    assert (completed.groupby("id").age.diff().dropna() == 0.5).all()
    typed = data.convert_dtypes().set_axis([7] * len(data))
    assert (check(typed).imputations[0].dtypes == typed.dtypes).all()
    check(data.assign(y=data.y * 1e6), 1e6)
    again = pickle.loads(pickle.dumps(expected))
    pd.testing.assert_frame_equal(again.means("arm", at={"age": 44}), expected.means("arm", at={"age": 44}))


@pytest.mark.parametrize("outcome", ["np.log(w)", "I(y - x)"])
def test_completed_data_reproduce_a_transformed_outcome(outcome):
    data = DATA.assign(w=np.exp(DATA.y), x=DATA.x.mask(DATA.id % 8 == 0))
    result = gee(data, f"{outcome} ~ x + arm * visit")
    refit = smm.gee(f"{outcome} ~ x + arm * visit", result.imputations[1], **LAYOUT).fit("cc")
    np.testing.assert_allclose(refit.params, result.analyses[1][0], atol=1e-5)


def test_many_visits_use_fewer_lags():
    rng, n, visits = np.random.default_rng(0), 60, 16
    y = rng.normal(size=(n, 1)) + rng.normal(size=(n, visits))
    y[np.arange(visits) > rng.integers(3, 30, size=(n, 1))] = np.nan
    data = pd.DataFrame(
        {"id": np.arange(n).repeat(visits), "visit": np.tile(np.arange(visits), n), "y": y.ravel()}
    )
    result = gee(data, "y ~ visit", m=10)
    assert errors_in_se(result, 0).max() < 3
    assert "only through their mean" in " ".join(result.description.notes)


def test_a_site_that_misses_a_visit_borrows_from_the_others():
    data = DATA.assign(site=DATA.id % 20)
    data["y"] = (data.y + data.site / 5).mask((data.site == 7) & (data.visit == 3))
    model = smm.mmrm(FORMULA + " + C(site)", data, **LAYOUT)
    reml, result = model.fit(), model.fit("mi", m=10, rng=0)
    sites = pd.Series({f"C(site)[T.{site}]": site / 5 for site in range(1, 20)})
    assert errors_in_se(result, pd.concat([TRUTH, sites])).max() < 3
    assert (result.bse < 1.3 * reml.bse).all()
    assert "C(site) entered the model as one score" in " ".join(result.description.notes)


@pytest.mark.parametrize(
    ("change", "options", "error", "match"),
    [
        (lambda d: pd.concat([d, d[:1]]), {}, DataError, "repeat a subject and a visit"),
        (
            lambda d: d.assign(y=d.full.mask((d.visit == 3) & (d.id > 2))),
            {},
            IdentificationError,
            "only 3 rows",
        ),
        (lambda d: d.assign(y=d.y.mask((d.visit == 3) & (d.arm == 1))), {}, IdentificationError, "visit = 3"),
        (lambda d: d, {"assume": "jump_to_reference"}, TypeError, "reference"),
        (lambda d: d, {"reference": {"arm": 0}}, TypeError, "assume="),
        (lambda d: d, {"assume": "copy_reference", "reference": {"arm": 2}}, DataError, "no level 2"),
        (lambda d: d, {"assume": "copy_reference", "reference": {"visit": 0}}, DataError, "changes"),
    ],
)
def test_refusals(change, options, error, match):
    with pytest.raises(error, match=match):
        gee(change(DATA), **options)


def test_factors_at_one_visit_are_named_by_code_that_gives_them():
    """The imputation model builds curves and products from those names."""
    data = trial(60).assign(wage=lambda d: np.exp(d.full), group=lambda d: d.arm.map({0: "a", 1: "b"}))
    data = data.assign(
        **{"age now": 40 + 5 * data.x + data.visit, "dose": data.visit**2 * (1 + 2 * data.arm)}
    )
    formula = "y ~ np.log(wage) + np.sqrt(Q('age now')) + dose + I(x * visit) + group"
    panel, analysis = smm.gee(formula, data, **LAYOUT).analysis().on_grid()
    wide = Wide(panel, map(panel.source.variable, analysis.covariates))
    codes = wide.at_visit(analysis.design.expressions.values(), 2)
    assert "np.log(wage_2)" in codes and len(codes) == 5
    for code in codes:
        np.testing.assert_allclose(Expression(code, wide.source).observed, wide.expressions[code].observed)
