"""Where features meet: supplied imputations, subsets, brackets, and what each model adds to its result."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import smmissing as smm

RNG, N = np.random.default_rng(0), 180
X, Z, Q = RNG.normal(size=(3, N))
FULL = pd.DataFrame({"g": np.arange(N) // 6, "t": np.arange(N) % 6, "x": X, "z": Z, "q": Q})
FULL["y"] = X + Z + (1 + X) * RNG.normal(size=N // 6)[FULL.g] + RNG.normal(size=N)
FULL["time"], FULL["event"] = RNG.exponential(np.exp(-X / 2)), (RNG.random(N) < 0.8) * 1
FULL["arm"] = (RNG.random(N) < expit(X / 2)) * 1
GAPS = FULL.assign(z=FULL.z.where(RNG.random(N) < expit(1.5 + FULL.y / 2)))
# Each data set has its own x, and leaves other clusters out of the subpopulation.
DRAWS = {f"x{k}": X * (1 + k / 2) + k + RNG.normal(size=N) / 3 for k in range(3)}
MEMBERS = {f"member{k}": (FULL.g % (k + 4) != k) * 1 for k in range(3)}


def supplied(data):
    columns = {"x": list(DRAWS), "member": list(MEMBERS)}
    return smm.Imputations.from_columns(data.drop(columns="x").assign(**DRAWS, **MEMBERS), columns)


CASES = pytest.mark.parametrize(
    ("data", "subset", "method"), [(FULL, "member == 1", "mi"), (GAPS, None, "cc"), (GAPS, None, "ipw")]
)


def fits(make, data, method):
    """Return the pooled result, and fits that were made to each frame by hand."""
    given, options = supplied(data), {"m": 2, "rng": 0} if method == "mi" else {}
    return make(given).fit(method, **options), [make(frame).fit(method, **options) for frame in given]


@CASES
@pytest.mark.parametrize("model", [smm.cox, smm.aft])
def test_curves_are_pooled_over_supplied_data_sets(model, data, subset, method):
    result, each = fits(lambda d: model("Surv(time, event) ~ x + z", d, subset=subset), data, method)
    curves, pooled = pd.concat(fit.survival(0.5, {"x": 1}) for fit in each), result.survival(0.5, {"x": 1})
    assert pooled.estimate.item() == pytest.approx(curves.estimate.mean())
    variance = (curves.std_error**2).mean() + 4 / 3 * curves.estimate.var()
    assert pooled.std_error.item() == pytest.approx(variance**0.5)
    assert result.concordance().estimate == pytest.approx(np.mean([f.concordance().estimate for f in each]))


@CASES
def test_performance_and_balance_use_every_data_set(data, subset, method):
    result, each = fits(lambda d: smm.logit("arm ~ x", d, subset=subset, auxiliary="y"), data, method)
    areas = [fit.performance(0).apparent["AUC"] for fit in each]
    assert result.performance(0).apparent["AUC"] == pytest.approx(np.mean(areas))
    if method != "ipw":
        result, each = fits(lambda d: smm.ate("y ~ x + z", "arm ~ x + z", d, subset=subset), data, method)
        assert_allclose(result.propensity, pd.concat([f.propensity for f in each], axis=1).mean(axis=1))


def test_effects_of_clusters_are_matched_by_label():
    result, each = fits(lambda d: smm.ols("y ~ z | g", d, subset="member == 1"), FULL, "cc")
    found = result.fixed_effects["g"]
    expected = pd.concat([fit.fixed_effects["g"] for fit in each], axis=1).mean(axis=1)[found.index]
    assert_allclose(found, expected)
    rows = FULL[FULL.g.isin(found.index)]
    assert_allclose(result.predict(rows), rows.g.map(expected) + result.params["z"] * rows.z)
    result, each = fits(lambda d: smm.mixed("y ~ z + (1 | g)", d, subset="member == 1"), FULL, "cc")
    expected = pd.concat([fit.random_effects for fit in each], axis=1).mean(axis=1)
    assert_allclose(result.random_effects["Intercept"], expected[result.random_effects.index])


@pytest.mark.parametrize("data", [FULL, GAPS])
def test_a_random_slope_counts_at_every_data_sets_covariates(data):
    result = smm.mixed("y ~ x + z + (1 + x | g)", supplied(data)).fit("cc")
    columns = np.c_[np.ones(3 * data.z.count()), np.concatenate([x[data.z.notna()] for x in DRAWS.values()])]
    between = np.mean(np.sum(columns @ result.cov_re.to_numpy() * columns, axis=1))
    assert result.icc == pytest.approx(between / (between + result.scale))


def test_visit_means_average_over_every_data_sets_covariates():
    data = FULL.assign(**{f"b{k}": FULL.g % 5 + k for k in range(3)})
    data["y"] = FULL.y.mask((FULL.t >= 3) & (FULL.g % 4 == 0))
    given = smm.Imputations.from_columns(data, {"base": ["b0", "b1", "b2"]})
    result = smm.gee("y ~ base + t", given, groups="g", time="t").fit("ipw", response="1")
    assert result.means().estimate.iloc[0] == pytest.approx(result.params @ [1, 3, 0])
    with pytest.raises(smm.DataError, match="must be a variable of the formula"):
        result.get_margeff(over="arm")


def test_an_outcome_that_was_supplied_as_imputed_has_no_residual():
    assert smm.ols("x ~ z", supplied(FULL)).fit("cc").resid.isna().all()


def test_weights_offsets_and_times_may_differ_between_data_sets():
    sizes = {f"size{k}": np.where(FULL.t == k, 9.0, 1.0) for k in range(3)}
    given = smm.Imputations.from_columns(FULL.assign(**sizes), {"size": list(sizes)})
    each = [smm.ols("y ~ x", frame, weights="size").fit("cc").rsquared for frame in given]
    expected = np.tanh(np.arctanh(np.sqrt(each)).mean()) ** 2
    assert smm.ols("y ~ x", given, weights="size").fit().rsquared == pytest.approx(expected)
    for model in smm.poisson("t ~ x", given, exposure="size"), smm.cox("Surv(size, event) ~ x + z", given):
        with pytest.raises(smm.IdentificationError, match="cannot pool them"):
            model.fit().lr_test_terms()


def test_the_curve_of_the_whole_sample_is_drawn_to_its_end_in_any_unit():
    days = FULL.assign(time=1000 * FULL.time)
    figure = smm.cox("Surv(time, event) ~ x", days).fit("cc").plot_survival()
    assert max(np.max(line.get_xdata()) for line in figure.axes[0].lines) == days.time.max()


def test_residuals_are_those_of_the_rows_fitted():
    from stargazer.stargazer import Stargazer

    data = GAPS.assign(q=FULL.q.mask(FULL.index == 0))
    result = smm.ols("y ~ x + z", data, subset="q > 0").fit("cc")
    rows = data[data.q > 0].dropna()
    assert result.resid.index.equals(rows.index) and result.fittedvalues.index.equals(rows.index)
    squares = np.linalg.lstsq(np.c_[np.ones(len(rows)), rows.x, rows.z], rows.y, None)[1]
    error = np.sqrt(squares / (len(rows) - 3))
    assert f"{error.item():.3f} (df" in Stargazer([result]).render_html()


def test_an_imputed_subpopulation_counts_only_its_members():
    result = smm.ols("y ~ x", GAPS, subset="z > 0").fit(m=3, rng=0)
    assert result.nobs == round(np.mean([(frame.z > 0).sum() for frame in result.imputations]))


def test_whole_numbers_can_be_supplied():
    wide = pd.DataFrame({"a": [1, 2, 3], "p": [4, 5, 6], "q": [5, 5, 7]})
    assert smm.Imputations.from_columns(wide, {"v": ["p", "q"]})[1].v.tolist() == [5, 5, 7]
    long = pd.DataFrame({".imp": [1, 1, 2, 2], "x": [1, 2, 1, 3]})
    assert smm.Imputations.from_long(long)[1].x.tolist() == [1, 3]


@pytest.mark.filterwarnings("error")
def test_fixed_effects_take_a_covariate_that_has_only_brackets():
    data, rules = FULL.assign(x=np.nan, lo=np.floor(X), hi=np.floor(X) + 1), {"x": smm.between("lo", "hi")}
    result = smm.ols("y ~ x | g", data, rules=rules).fit(m=3, rng=0)
    full = smm.ols("y ~ x | g", FULL).fit("cc")
    assert abs(result.params["x"] - full.params["x"]) < full.bse["x"]
    with pytest.raises(smm.IdentificationError, match="no variation"):
        smm.ols("y ~ x | g", data.assign(lo=FULL.g, hi=FULL.g + 1), rules=rules).fit(m=3, rng=0)
