import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import smmissing as smm

PANEL = ("firm", "year")


def series(count, years=6, seed=0):
    """x is autocorrelated and related to the firm's effect; y depends on it and on its lag."""
    rng = np.random.default_rng(seed)
    effect, x = rng.normal(size=(count, 1)), rng.normal(size=(count, years + 1))
    for t in range(1, years + 1):
        x[:, t] += 0.5 * x[:, t - 1]
    x += effect
    y = x[:, 1:] + 0.8 * x[:, :-1] - 2 * effect + rng.normal(size=(count, years))
    firm, year = np.divmod(np.arange(count * years), years)
    start = rng.choice([2002, 2004, np.nan], count)[firm]
    columns = {"firm": firm, "year": 2000 + year, "x": x[:, 1:].ravel(), "y": y.ravel(), "start": start}
    return pd.DataFrame(columns).assign(size=lambda frame: np.exp(frame.y / 4))


def blank(data, name, seed=1):
    return data.assign(**{name: data[name].mask(np.random.default_rng(seed).random(len(data)) < 0.25)})


def by_hand(data, name, k):
    earlier = data[["firm", "year", name]].assign(year=data.year + k)
    return data[["firm", "year"]].merge(earlier, how="left")[name].to_numpy()


GAPS = series(40).sample(frac=0.85, random_state=0)


def test_shifts_follow_time_and_not_the_order_of_rows():
    data = blank(GAPS, "x")
    result = smm.ols("diff(y) ~ lag(np.log(size), 2) + lead(x) + lag(diff(x, k=1))", data, panel=PANEL).fit(
        "cc"
    )
    made = data.assign(
        dy=data.y - by_hand(data, "y", 1),
        a=np.log(by_hand(data, "size", 2)),
        b=by_hand(data, "x", -1),
        c=by_hand(data, "x", 1) - by_hand(data, "x", 2),
    )
    expected = smm.ols("dy ~ a + b + c", made).fit("cc")
    assert_allclose(result.to_frame(), expected.to_frame())
    assert_allclose(result.predict(data), expected.predict(made))


def test_periods_and_text_labels_give_the_same_fit():
    other = GAPS.assign(
        year=pd.PeriodIndex(GAPS.year.astype(str), freq="Y"), firm="f" + GAPS.firm.astype(str)
    )
    first, second = (smm.ols("y ~ lag(x) | firm", data, panel=PANEL).fit("cc") for data in (GAPS, other))
    assert_allclose(first.to_frame(), second.to_frame())


@pytest.mark.parametrize(
    "formula, column",
    [
        ("y ~ x + lag(x) | firm", "x"),
        ("y ~ lead(x) + x + lag(x, 2)", "x"),
        ("y ~ lag(y) + x", "y"),
        ("diff(y) ~ diff(x)", "y"),
        ("np.log(size) ~ lag(np.log(size)) + x", "size"),
    ],
)
def test_lags_come_from_the_completed_series(formula, column):
    full = series(300)
    result = smm.ols(formula, blank(full, column), panel=PANEL, groups="firm").fit("mi", m=6, rng=0)
    again = smm.ols(formula, result.imputations[2], panel=PANEL).fit("cc")
    assert_allclose(again.params, result.analyses[2].params, rtol=1e-6)
    assert list(result.imputations[0].columns) == list(full.columns)
    target = smm.ols(formula, full, panel=PANEL).fit("cc")
    assert result.nobs == target.nobs
    assert (abs(result.params - target.params) < 2 * result.bse).all()


def test_the_lag_of_an_absent_row_is_imputed():
    full = series(300)
    data = full.sample(frac=0.8, random_state=0)
    result = smm.ols("y ~ x + lag(x) | firm", blank(data, "x"), panel=PANEL).fit("mi", m=6, rng=0)
    assert result.nobs == (data.year > 2000).sum()
    assert_allclose(result.params, [1, 0.8], atol=0.1)


def test_a_bootstrap_keeps_the_copies_of_a_unit_apart():
    model = smm.ols("y ~ x + lag(x) | firm", blank(series(80, 5), "x"), panel=PANEL, groups="firm")
    drawn, plain = model.fit(cov_type="bootstrap", resamples=30, rng=0), model.fit(m=10, rng=0)
    assert_allclose(drawn.bse, plain.bse, rtol=0.45)
    assert_allclose(drawn.replicates.mean(), plain.params, atol=0.1)


def test_never_treated_units_are_controls():
    data = series(60)
    made = data.assign(
        since=(data.year - data.start).clip(-3, 2).fillna(-1), on=1.0 * (data.year >= data.start)
    )
    for ours, theirs in [
        ("event_time(start, first=-3, last=2)", "C(since, Treatment(-1))"),
        ("treated(start)", "on"),
    ]:
        result = smm.ols(f"y ~ {ours} | firm + year", data, panel=PANEL).fit("cc")
        assert result.nobs == len(data)
        assert_allclose(result.to_frame(), smm.ols(f"y ~ {theirs} | firm + year", made).fit("cc").to_frame())


@pytest.mark.parametrize("term", ["C(since)", "I(year >= start)", "C(year - start)"])
def test_a_blank_event_time_is_not_imputed(term):
    data = series(30).eval("since = year - start")
    with pytest.raises(smm.DataError, match="timing of a treatment"):
        smm.ols(f"y ~ {term} | firm + year", data)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_lag_made_by_hand_is_refused(is_shuffled):
    data = blank(series(100), "x")
    data = data.assign(last_x=by_hand(data, "x", 1)).query("year > 2000")
    data = data.sample(frac=1, random_state=0) if is_shuffled else data
    with pytest.raises(smm.DataError, match="'last_x' repeats 'x'"):
        smm.ols("y ~ x + last_x", data, groups="firm").fit("mi")


@pytest.mark.parametrize(
    "formula, data, method, message",
    [
        ("y ~ lag(x)", pd.concat([GAPS, GAPS[:1]]), "cc", "more than once"),
        ("y ~ lag(x)", GAPS.assign(year=GAPS.year / 4), "cc", "not a whole number"),
        ("y ~ lag(x)", GAPS.assign(year=GAPS.year * 2), "cc", r"write lag\(x, 2\)"),
        ("y ~ lag(x, 0.5)", GAPS, "cc", "whole numbers"),
        ("y ~ diff(standardize(x))", GAPS, "cc", "shift inside"),
        ("y ~ treated(start)", GAPS.fillna(0), "cc", "NaN for never"),
        ("y ~ lead(y)", blank(GAPS, "y"), "mi", "later value"),
        ("y ~ x + lag(x)", blank(GAPS, "x"), "ml", "same missing values"),
    ],
)
def test_refusals(formula, data, method, message):
    with pytest.raises(smm.SmmissingError, match=message):
        smm.ols(formula, data, panel=PANEL).fit(method)


@pytest.mark.parametrize("formula", ["y ~ lag(x)", "y ~ x + lag(x)"])
def test_a_lagged_series_is_not_shifted(formula):
    with pytest.raises(smm.DataError, match="other rows read them"):
        smm.ols(formula, blank(GAPS, "x"), panel=PANEL).fit("mi", delta={"x": 1})


def test_a_subpopulation_keeps_its_lags():
    made = GAPS.assign(last=by_hand(GAPS, "x", 1))
    result = smm.ols("y ~ lag(x)", GAPS, panel=PANEL, subset="year >= 2004").fit("cc")
    assert_allclose(result.to_frame(), smm.ols("y ~ last", made[made.year >= 2004]).fit("cc").to_frame())


def test_attrition_weights_restore_the_last_wave():
    full, rng = series(4000, 4), np.random.default_rng(3)
    leaves = pd.Series(rng.random(len(full)) < expit(-1.5 + 0.6 * full.x))
    stays = leaves.groupby(full.firm).cumsum() - leaves == 0
    last = full.year == 2003
    for data in (full[stays], full.assign(x=full.x.where(stays), y=full.y.where(stays))):
        weights = smm.attrition_weights("x + C(year)", data, panel=PANEL).reindex(full.index, fill_value=0)
        assert (weights[full.year == 2000] == 1).all() and (weights[~stays] == 0).all()
        assert np.average(full.x[last], weights=weights[last]) == pytest.approx(full.x[last].mean(), abs=0.12)
    assert full.x[last & stays].mean() < full.x[last].mean() - 0.4
    with pytest.raises(smm.DataError, match="come back"):
        smm.attrition_weights("x", GAPS, panel=PANEL)


def test_a_lag_before_the_first_time_is_not_missing():
    data = series(20)
    result = smm.ols("y ~ lag(x)", data, panel=PANEL).fit(m=2, rng=0)
    assert result.nobs == len(result.resid) == 100
    assert "20 rows were left out because a lag" in " ".join(result.description.notes)
    assert "were missing" not in smm.report(result).methods


@pytest.mark.parametrize("method", ["mi", "ipw"])
def test_a_subset_by_a_lag_has_no_row_of_the_first_time(method):
    data, options = blank(series(30), "y"), {"m": 2, "rng": 0} if method == "mi" else {}
    result = smm.ols("y ~ x", data, panel=PANEL, subset="lag(x) > 0").fit(method, **options)
    expected = smm.ols("y ~ x", data[by_hand(data, "x", 1) > 0], panel=PANEL).fit(method, **options)
    assert result.nobs == expected.nobs
    assert_allclose(result.params, expected.params)
