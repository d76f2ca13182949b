import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import smmissing as smm
from smmissing.errors import DataError, DataWarning, FormulaError, IdentificationError

BOTH = pytest.mark.parametrize("method", ["ipw", "dr"])
TRUTH = np.array([1, 1, 0.5])


def full(n=400, seed=1):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + 0.87 * rng.normal(size=n)
    return pd.DataFrame({"y": 1 + x + 0.5 * z + rng.normal(size=n), "x": x, "z": z}), rng


def sample(n=400, seed=1, slope=0.8):
    data, rng = full(n, seed)
    return data.assign(x=data.x.mask(rng.random(n) < expit(-0.7 + slope * (data.y - 1))))


def nonmonotone(n, seed=0):
    """Each pattern's chance depends on the other, partly observed, variable."""
    data, rng = full(n, seed)
    no_x, no_y, u = expit(0.6 * data.y - 2.2), expit(-0.7 * data.x - 2), rng.random(n)
    return data.assign(x=data.x.mask(u < no_x), y=data.y.mask(u > 1 - no_y))


def said(result):
    return " ".join(result.summary().as_text().split())


def errors(result, truth=TRUTH):
    return np.abs(result.params.to_numpy() - truth) / result.bse.to_numpy()


def test_cc_equals_statsmodels_intervals_included():
    data = sample()
    ours, theirs = (
        smm.glm("y ~ x + z", data).fit("cc", cov_type="nonrobust"),
        smf.ols("y ~ x + z", data).fit(),
    )
    assert_allclose(ours.conf_int(), theirs.conf_int())
    assert (ours.nobs, ours.nobs_supplied) == (theirs.nobs, 400)


@BOTH
def test_nothing_or_one_value_missing_is_the_plain_fit(method):
    data = full()[0]
    plain = smf.ols("y ~ x + z", data).fit(cov_type="HC3")
    result = smm.glm("y ~ x + z", data).fit(method, response="y + z")
    assert_allclose(result.params, plain.params)
    assert_allclose(result.bse, plain.bse)
    assert result.response_results is None and result.balance().empty
    for row in (3, data.y.idxmax()):
        model = smm.glm("y ~ x + z", data.assign(x=data.x.mask(data.index == row)))
        one, dropped = model.fit(method), model.fit("cc")
        assert (
            errors(one, plain.params.to_numpy()).max() < errors(dropped, plain.params.to_numpy()).max() + 0.02
        )
    assert "weak prior" in said(one)


@BOTH
def test_units_order_and_index_do_not_matter(method):
    data = sample()
    plain = smm.glm("y ~ x + z", data).fit(method)
    moved = data.assign(x=data.x * 1e-6, y=data.y * 1e9, z=data.z * 1e13 + 1.7e18).sample(
        frac=1, random_state=0
    )
    result = smm.glm("y ~ x + z", moved.set_axis(moved.index // 2)).fit(method)
    assert_allclose(result.params.iloc[1:] * [1e-15, 1e4], plain.params.iloc[1:], 1e-7)
    assert_allclose(result.bse.iloc[1:] * [1e-15, 1e4], plain.bse.iloc[1:], 1e-7)
    assert result.weights.index.equals(moved.index // 2)
    assert_allclose(result.weights, plain.weights[moved.index], 1e-7)


def test_weights_response_results_and_balance():
    data = sample()
    result = pickle.loads(pickle.dumps(smm.glm("y ~ x + z", data).fit("ipw", response="y + z")))
    logit = smf.logit("seen ~ y + z", data.assign(seen=data.x.notna() * 1)).fit(disp=0)
    assert_allclose(result.response_results.params, logit.params, 1e-6)
    assert_allclose(result.response_results.bse, logit.bse, 1e-6)
    assert_allclose(result.response_probabilities, logit.predict(), 1e-6)
    assert_allclose(result.weights, data.x.notna() / logit.predict(), 1e-6)
    row = result.balance().loc["y"]
    means = [data.y.mean(), data.dropna().y.mean(), np.average(data.y, weights=result.weights)]
    assert_allclose(row.iloc[:3], means)
    assert abs(row.smd_after) < 0.1 < abs(row.smd_before)
    assert "Effective sample size" in said(result)


@pytest.mark.parametrize("plot", ["plot_probabilities", "plot_weights", "plot_balance"])
def test_plots(plot):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = getattr(smm.glm("y ~ x + z", sample()).fit("ipw"), plot)()
    assert figure.axes[0].has_data() and figure.axes[0].get_xlabel()
    pyplot.close(figure)


@BOTH
def test_positivity_is_judged_on_all_rows(method):
    model = smm.glm("y ~ x + z", sample(slope=4))
    with pytest.raises(IdentificationError, match=r"Positivity fails: \d+ rows"):
        model.fit(method)
    with pytest.warns(DataWarning, match="does not remove"):
        model.fit(method, truncate=0.99)
    data, rng = full()
    sparse = smm.glm("y ~ x + z", data.assign(x=data.x.mask(rng.random(400) < 0.9))).fit(method)
    assert errors(sparse).max() < 3


@pytest.mark.parametrize("method", ["cc", "ipw", "dr"])
def test_data_that_the_complete_rows_cannot_speak_for(method):
    data = sample()
    level = np.where(data.x.isna() & (data.z > 1), "a", np.where(data.z > 0, "b", "c"))
    with pytest.raises(IdentificationError, match="Level 'a' of 'g'"):
        smm.glm("y ~ x + g", data.assign(g=level)).fit(method)
    lacks_z = data.x.notna() & (data.index % 2 == 0)
    ragged = data.assign(z=data.z.mask(lacks_z), y=data.y.mask(data.x.notna() & ~lacks_z))
    with pytest.raises(IdentificationError, match="Only 0 of 400 rows"):
        smm.glm("y ~ x + z", ragged).fit(method)
    with pytest.raises(IdentificationError, match=r"Separation.*'I\(z > 0\)"):
        smm.glm("b ~ x + I(z > 0)", data.assign(b=(data.z > 0) & (data.y > 1)), "binomial").fit(method)


@BOTH
def test_levels_of_an_auxiliary_where_all_or_none_respond(method):
    data = sample()
    responds, leaves = data.x.notna() & (data.index < 60), data.x.isna() & (data.index < 90)
    result = smm.glm("y ~ x + z", data.assign(site=np.where(responds, "a", "b")), auxiliary="site").fit(
        method
    )
    assert (result.weights[responds] == 1).all() and "weight 1" in said(result)
    rest = smm.glm("y ~ x + z", data[~responds]).fit(method)
    assert_allclose(result.weights[~responds], rest.weights, 0.02)
    with pytest.raises(IdentificationError, match="Level 'a' of 'site'"):
        smm.glm("y ~ x + z", data.assign(site=np.where(leaves, "a", "b")), auxiliary="site").fit(method)
    rare = data.assign(site=np.where(leaves & (leaves.cumsum() <= 2), "a", "b"))
    repaired = smm.glm("y ~ x + z", rare, auxiliary="site").fit(method)
    assert "weak prior" in said(repaired) and errors(repaired).max() < 3


@BOTH
@pytest.mark.parametrize("intermittent", [0, 0.05])
def test_dropout_that_depends_on_an_incomplete_auxiliary(method, intermittent):
    data, rng = full(10000)
    no_x = rng.random(10000) < expit(-1.5 + data.z)
    no_y = no_x | (rng.random(10000) < expit(-1 + data.x))
    data = data.assign(y=data.y.mask(no_y), x=data.x.mask(no_x | (rng.random(10000) < intermittent)))
    assert errors(smm.glm("y ~ 1", data, auxiliary=["z", "x"]).fit(method), 1).max() < 3
    assert errors(smm.glm("y ~ 1", data, auxiliary=["z"]).fit(method), 1).max() > 6


@BOTH
def test_non_monotone_data_get_a_model_by_pattern_only_when_they_need_it(method):
    model = smm.glm("y ~ x + z", nonmonotone(5000))
    default = model.fit(method)
    assert_allclose(default.params, model.fit(method, by_pattern=True).params)
    assert errors(default).max() < 3 < errors(model.fit(method, by_pattern=False)).max()
    assert "partly observed" in said(default)
    data, rng = full(5000)
    plain = data.assign(**{v: data[v].mask(rng.random(5000) < expit(data.z - 2)) for v in "xy"})
    model = smm.glm("y ~ x + z", plain)
    assert_allclose(model.fit(method).params, model.fit(method, by_pattern=False).params)


def test_rare_patterns_are_pooled_and_weights_truncated():
    data = nonmonotone(1000)
    data.loc[:5, ["x", "y"]] = np.nan
    model = smm.glm("y ~ x + z", data)
    result = model.fit("ipw", by_pattern=True)
    assert "1 rare patterns with 6 rows" in " ".join(result.description.notes)
    cap = result.weights[result.weights > 0].quantile(0.95)
    for truncate in (0.95, cap):
        capped = model.fit("ipw", by_pattern=True, truncate=truncate)
        assert_allclose(capped.weights, result.weights.clip(upper=cap))


@BOTH
def test_the_true_delta_recovers_the_truth_and_none_changes_nothing(method):
    data, rng = full(20000)
    data["arm"] = np.arange(20000) % 2
    data["y"] = data.y.where(rng.random(20000) < expit(1 + 0.3 * data.z + 0.7 * data.arm * data.y))
    model = smm.glm("y ~ x + z", data, auxiliary=["arm"])
    options = {"response": "x + z + arm"} | ({"working": {"y": "(x + z) * arm"}} if method == "dr" else {})
    plain, tilted = model.fit(method, **options), model.fit(method, delta={"y": {"arm == 1": 0.7}}, **options)
    assert errors(tilted).max() < 3 < errors(plain).max()
    assert_allclose(
        model.fit(method, delta={"y": 0.7 * data.arm.to_numpy()}, **options).params, tilted.params
    )
    for nothing in (0, 1e-9):
        same = model.fit(method, delta={"y": nothing}, **options)
        assert_allclose(same.params, plain.params, 1e-7)
        assert_allclose(same.bse, plain.bse, 1e-7)


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"response": "x + z"}, FormulaError, "reads 'x', which is missing"),
        ({"response": {"x": "z", "y": "z + x"}}, DataError, "needs monotone data"),
        ({"cov_type": "HC1"}, DataError, "one of HC3, HC0"),
        ({"delta": {"z": 1}}, DataError, "not an incomplete variable"),
        ({"delta": {"y": 1}, "by_pattern": True}, IdentificationError, "by pattern"),
        ({"truncate": 0.01}, ValueError, "quantile"),
        ({"working": {"x": "y", "y": "x"}}, FormulaError, "working model for '.' reads '.'"),
    ],
)
def test_bad_options(options, error, match):
    with pytest.raises(error, match=match):
        smm.glm("y ~ x + z", nonmonotone(300)).fit("dr", **options)
