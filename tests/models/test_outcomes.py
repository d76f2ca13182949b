"""Ordered, unordered, censored and bracketed outcomes, and counts of successes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import smmissing as smm

CUTS = np.array([-np.inf, 0, 1, 2.5, np.inf])


def simulate(n, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + rng.normal(size=n)
    latent, trials = 1 + x - 0.5 * z + rng.normal(size=n), 1 + rng.poisson(6, n)
    level, successes = np.searchsorted(CUTS, latent) - 1, rng.binomial(trials, expit(0.5 * x - 0.3 * z))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "latent": latent,
            "grade": level * 2.0 + 1,
            "kind": np.array(list("abcd"))[level],
            "capped": latent.clip(0, 3),
            "lo": CUTS[level],
            "hi": CUTS[level + 1],
            "s": successes * 1.0,
            "f": (trials - successes) * 1.0,
        }
    )


FULL = simulate(400)
MODELS = {
    "ordinal": lambda data: smm.ordinal("grade ~ x + z", data, "probit"),
    "multinomial": lambda data: smm.multinomial("kind ~ x + z", data),
    "tobit": lambda data: smm.tobit("capped ~ x + z", data, left=0, right=3),
    "interval": lambda data: smm.tobit("Interval(lo, hi) ~ x + z", data),
    "counts": lambda data: smm.glm("s + f ~ x + z", data, "binomial"),
}


@pytest.mark.parametrize("name", MODELS)
def test_methods_remove_the_bias_of_complete_cases(name):
    full = simulate(3000, 1)
    seen = {"tobit": full.capped, "counts": 6 * full.s / (full.s + full.f) - 2}.get(name, full.grade / 2 - 1)
    lost = np.random.default_rng(2).random(len(full)) < expit(seen - 1.5)
    model, target = MODELS[name](full.assign(x=full.x.mask(lost))), MODELS[name](full).fit("cc")

    def distance(method, **options):
        return ((model.fit(method, **options).params - target.params) / target.bse).abs().max()

    assert distance("cc") > 4
    assert max(distance("mi", m=10, rng=0), distance("ml"), distance("dr")) < 2.5


@pytest.mark.parametrize(
    ("name", "columns"), [("ordinal", ["grade"]), ("tobit", ["capped"]), ("interval", ["lo", "hi"])]
)
def test_imputed_outcomes_are_values_that_could_be_recorded(name, columns):
    data = FULL.copy()
    data.loc[::4, columns] = np.nan
    data.loc[1::5, "x"] = np.nan
    completed = MODELS[name](data).fit(m=2, rng=0).imputations[0]
    if name == "tobit":
        assert (completed.capped[::4].min(), completed.capped[::4].max()) == (0, 3)
    else:
        assert len(completed[columns].merge(FULL[columns].drop_duplicates())) == len(FULL)


def test_ordinal_equals_statsmodels_with_the_cutpoints_on_their_own_scale():
    theirs = OrderedModel(FULL.grade, FULL[["x", "z"]], distr="logit").fit(method="newton", disp=False)
    ours = smm.ordinal("grade ~ x + z", FULL).fit("cc", cov_type="nonrobust")
    assert_allclose(ours.params[:2], theirs.params[:2], atol=1e-5)
    assert_allclose(ours.params[2:], theirs.model.transform_threshold_params(theirs.params)[1:-1], atol=1e-5)
    assert_allclose(ours.bse[:2], theirs.bse[:2], rtol=1e-3)
    assert_allclose(ours.predict(), theirs.predict(), atol=1e-5)


def test_multinomial_margins_equal_statsmodels():
    theirs = smf.mnlogit("grade ~ x + z", FULL).fit(disp=False).get_margeff()
    ours = smm.multinomial("grade ~ x + z", FULL).fit("cc", cov_type="nonrobust").get_margeff()
    assert_allclose(ours.params, theirs.margeff.ravel(), atol=1e-7)
    assert_allclose(ours.bse, theirs.margeff_se.ravel(), rtol=1e-3)


@pytest.mark.parametrize("name", ["ordinal", "multinomial", "tobit"])
def test_margins_are_the_slopes_of_the_predictions(name):
    result = MODELS[name](FULL).fit("cc")
    up, down = (np.asarray(result.predict(FULL.assign(x=FULL.x + step))) for step in (1e-5, -1e-5))
    assert_allclose(result.get_margeff(variables="x").params, (up - down).mean(axis=0) / 2e-5, atol=1e-7)


def test_tobit_predicts_the_mean_of_the_recorded_outcome():
    result = MODELS["tobit"](FULL).fit("cc")
    latent = stats.norm(result.params.iloc[:3] @ [1, 0.4, -1], np.exp(result.params["log(scale)"]))
    expected = latent.expect(lb=0, ub=3) + 3 * latent.sf(3)
    assert result.predict(pd.DataFrame({"x": [0.4], "z": [-1.0]})).item() == pytest.approx(expected)


def test_exact_intervals_are_least_squares():
    ours = smm.tobit("Interval(latent, same) ~ x + z", FULL.assign(same=FULL.latent)).fit("cc")
    theirs = smf.ols("latent ~ x + z", FULL).fit()
    assert_allclose(ours.params, [*theirs.params, np.log(theirs.ssr / len(FULL)) / 2], atol=1e-7)


def test_tobit_in_other_units():
    plain = MODELS["tobit"](FULL).fit("cc")
    scaled = smm.tobit("capped ~ x + z", FULL.assign(capped=FULL.capped * 1e7), 0, 3e7).fit("cc")
    assert_allclose(scaled.params.iloc[:3] / 1e7, plain.params.iloc[:3], rtol=1e-6)
    assert_allclose(scaled.tvalues.iloc[:3], plain.tvalues.iloc[:3], rtol=1e-5)


def test_counts_equal_one_row_for_each_trial():
    trials = FULL.loc[FULL.index.repeat(FULL.s + FULL.f)]
    trials = trials.assign(y=(trials.groupby(level=0).cumcount() < trials.s) * 1)
    ours = MODELS["counts"](FULL).fit("cc", cov_type="nonrobust")
    theirs = smf.logit("y ~ x + z", trials).fit(disp=False)
    assert_allclose([ours.params, ours.bse], [theirs.params, theirs.bse], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: smm.ordinal("kind ~ x", FULL), "kind.*order"),
        (lambda: smm.ordinal("grade ~ 0 + x", FULL), "cutpoints"),
        (lambda: smm.ordinal("grade ~ latent", FULL), "Separation.*latent"),
        (lambda: smm.multinomial("kind ~ latent", FULL), "Separation.*latent"),
        (lambda: smm.tobit("Interval(hi, lo) ~ x", FULL), "rows"),
        (
            lambda: smm.tobit("Interval(lo, hi) ~ x", FULL.assign(hi=FULL.hi.replace(np.inf, np.nan))),
            "open end",
        ),
        (lambda: smm.tobit("capped ~ x", FULL, left=5), "capped"),
        (lambda: smm.glm("s + f ~ x", FULL.assign(f=FULL.f - 1), "binomial"), "rows"),
    ],
)
def test_refusals_name_the_cause(make, text):
    with pytest.raises(smm.SmmissingError, match=text):
        make().fit("cc")
