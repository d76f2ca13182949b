"""Intercurrent events for each subject, and conditional mean imputation."""

import numpy as np
import pandas as pd
import pytest

import smmissing as smm
from smmissing.analysis.events import split_at_events
from smmissing.errors import DataError, IdentificationError
from smmissing.numerics.strategies import STRATEGIES
from tests.trials import LAYOUT, trial

FORMULA = "y ~ (x + arm) * C(visit)"
OPTIONS = {"reference": {"arm": 0}, "baseline": "x"}


def with_events(n, strategies, seed=0):
    """Two in three subjects have an event. Later outcomes are 1 lower, and missing in no fixed pattern."""
    rng, data = np.random.default_rng(seed), trial(n, seed)
    first = np.where(np.arange(n) % 3, rng.integers(0, 4, n), 4)
    after = data.visit >= first[data.id]
    data["y"] = (data.full * (1 + data.arm / 4) - after).mask(rng.random(len(data)) < 0.05 + 0.4 * after)
    events = pd.DataFrame({"id": np.arange(n), "visit": first, "strategy": rng.choice(strategies, n)})
    return data, events[first < 4]


def derive(data, events, cov_by=None):
    """One subject at a time, by the block matrices of Carpenter, Roger and Kenward (2013)."""
    given, subjects = events.set_index("id"), data.query("visit == 0").set_index("id")
    first = given.visit.reindex(subjects.index, fill_value=4)
    strategy = given.strategy.reindex(subjects.index, fill_value="mar")
    before = (data.visit < data.id.map(first)) | (data.id.map(strategy) == "mar")
    fit = smm.mmrm(FORMULA, data[before], cov_by=cov_by, **LAYOUT).fit()
    sigma = [fit.cov_visits.to_numpy()[4 * arm * bool(cov_by) :][:4] for arm in (0, 1)]
    own, reference = (fit.predict(frame).to_numpy().reshape(-1, 4) for frame in (data, data.assign(arm=0)))
    y, laws = data.y.to_numpy().reshape(-1, 4).copy(), []
    for arm, a, r, d, name in zip(subjects.arm, own, reference, first, strategy, strict=True):
        A, R, in_arm = sigma[arm], sigma[0], subjects.arm.to_numpy() == arm
        returned = a - own[in_arm].mean(axis=0) + subjects.x[in_arm].mean()
        later = {
            "jump_to_reference": r,
            "copy_increments": r + (a[d - 1] - r[d - 1] if d else 0),
            "last_mean_carried_forward": np.full(4, a[d - 1]) if d else returned,
            "return_to_baseline": returned,
        }.get(name, a)
        mean, cov = np.r_[a[:d], later[d:]], A
        if name in ("jump_to_reference", "copy_increments"):
            B = R[d:, :d] @ np.linalg.inv(R[:d, :d])
            cov = np.block(
                [[A[:d, :d], A[:d, :d] @ B.T], [B @ A[:d, :d], R[d:, d:] - B @ (R[:d, :d] - A[:d, :d]) @ B.T]]
            )
        laws.append((r, R) if name == "copy_reference" else (mean, cov))
    for arm in (0, 1):
        members = np.flatnonzero((strategy == "retrieved_dropout") & (subjects.arm == arm))
        information, score = np.zeros((4, 4)), np.zeros(4)
        for i in members:
            seen, (mean, cov) = ~np.isnan(y[i]), laws[i]
            Z = np.diag(np.arange(4) >= first.iloc[i])[seen]
            weighted = Z.T @ np.linalg.inv(cov[np.ix_(seen, seen)])
            information, score = information + weighted @ Z, score + weighted @ (y[i] - mean)[seen]
        for i in members:
            laws[i] = (
                laws[i][0] + np.linalg.pinv(information) @ score * (np.arange(4) >= first.iloc[i]),
                laws[i][1],
            )
    for row, (mean, cov) in zip(y, laws, strict=True):
        m = np.isnan(row)
        row[m] = mean[m] + cov[np.ix_(m, ~m)] @ np.linalg.solve(cov[np.ix_(~m, ~m)], (row - mean)[~m])
    X = np.column_stack([np.ones(len(y)), subjects.x, subjects.arm])
    if cov_by is None:
        return np.linalg.lstsq(X, y, rcond=None)[0][2]
    W = [np.linalg.inv(sigma[arm]) for arm in subjects.arm]
    information = sum(np.kron(np.outer(x, x), w) for x, w in zip(X, W, strict=True))
    return np.linalg.solve(information, sum(np.kron(x, w @ row) for x, w, row in zip(X, W, y, strict=True)))[
        8:
    ]


def fit(data, events, method="conditional_mean", cov_by=None, **options):
    model = smm.mmrm(FORMULA, data, cov_by=cov_by, **LAYOUT)
    return model.fit(method, assume=events, **{**OPTIONS, **options})


def effects(result):
    return result.contrasts("arm")[["estimate", "std_error"]]


@pytest.mark.parametrize(
    ("strategy", "cov_by"), [("copy_increments", None), *((name, "arm") for name in STRATEGIES)]
)
def test_each_strategy_matches_an_independent_derivation(strategy, cov_by):
    data, events = with_events(60, [strategy], seed=3)
    events = events.assign(visit=events.visit.clip(lower=strategy == "retrieved_dropout"))
    expected = derive(data, events, cov_by)
    np.testing.assert_allclose(effects(fit(data, events, cov_by=cov_by)).estimate, expected, atol=1e-6)


def test_the_jackknife_repeats_the_whole_analysis_without_each_subject():
    data, events = with_events(30, list(STRATEGIES)[:-1])
    left_out = np.array([derive(data[data.id != i], events[events.id != i]) for i in range(30)])
    result = fit(data, events)
    np.testing.assert_allclose(effects(result).std_error, np.sqrt(29 * left_out.var(axis=0)), rtol=1e-5)
    assert result.cov_type == "jackknife" and not result.use_t


def test_a_shift_is_that_of_the_completed_data():
    data = trial(40)
    model, delta = smm.mmrm(FORMULA, data, **LAYOUT), {"y": {"arm == 1": -2}}
    wide = data.pivot(index="id", columns="visit", values="y")
    X = data.query("visit == 0").assign(one=1)[["one", "x", "arm"]].to_numpy()
    shift = -2 * wide[3].isna().to_numpy() * X[:, 2]
    estimates = []
    for used in np.arange(40) != np.arange(41)[:, None]:
        at_random = smm.mmrm(FORMULA, data[used[data.id]], **LAYOUT).fit().contrasts("arm").estimate.iloc[-1]
        estimates.append(at_random + np.linalg.lstsq(X[used], shift[used], rcond=None)[0][2])
    expected = [estimates[-1], np.sqrt(39 * np.var(estimates[:-1]))]
    np.testing.assert_allclose(
        effects(model.fit("conditional_mean", delta=delta)).iloc[-1], expected, rtol=1e-5
    )


def test_at_random_it_is_the_mixed_model_whatever_the_formula():
    model = smm.mmrm("y ~ x + arm * visit", trial(40), cov_struct="ar1", **LAYOUT)
    np.testing.assert_allclose(model.fit("conditional_mean").params, model.fit().params, atol=1e-7)


@pytest.mark.parametrize("strategies", np.array_split(list(STRATEGIES), 3))
def test_multiple_imputation_is_centred_on_the_conditional_means(strategies):
    data, events = with_events(600, strategies)
    imputed = fit(data, events, "mi", m=12, rng=0)
    gap = effects(imputed).estimate - derive(data, events)
    assert (gap.abs() < 0.4 * effects(imputed).std_error).all()
    for completed in (imputed.imputations[0].y, imputed.shifted({"y": 5}).imputations[0].y):
        assert completed.notna().all() and (completed == data.y)[data.y.notna()].all()


def test_retrieved_dropouts_recover_the_treatment_policy_effect():
    data, events = with_events(1500, ["retrieved_dropout"])
    after = data.visit >= data.id.map(events.set_index("id").visit)
    full = data.full - 5 * after * data.arm
    data["y"] = full.where(data.y.notna())
    truth = effects(smm.mmrm(FORMULA, data.assign(y=full), **LAYOUT).fit())
    assert (effects(fit(data, events, "mi", m=5, rng=0)) - truth).estimate.abs().max() < 0.12
    assert (effects(smm.mmrm(FORMULA, data, **LAYOUT).fit()) - truth).estimate.abs().max() > 0.3


def test_tables_columns_and_layouts_that_say_the_same_agree():
    data, events = with_events(30, ["jump_to_reference", "copy_increments"])
    given = events.set_index("id")
    after = data.visit >= data.id.map(given.visit)
    expected = effects(fit(data, events))
    for other in (
        fit(data.assign(plan=data.id.map(given.strategy).where(after)), "plan"),
        fit(
            data.assign(plan=data.id.map(given.strategy).where(after, "mar")).convert_dtypes(),
            "plan",
        ),
        fit(
            data[data.y.notna() | (data.visit == 0)][::-1],
            events[::-1].assign(visit=events.visit - 0.5),
        ),
    ):
        np.testing.assert_allclose(effects(other), expected, rtol=1e-5)
    hidden = data.assign(y=data.y.mask(after))
    discarded = effects(fit(data, events, after_event="discard"))
    np.testing.assert_allclose(discarded, effects(fit(hidden, events)), rtol=1e-6)
    at_dropout = effects(fit(hidden, "copy_increments"))
    everyone = pd.DataFrame({"id": range(30), "visit": None, "strategy": "copy_increments"})
    for other in (
        fit(hidden, everyone),
        fit(hidden.assign(plan="copy_increments"), "plan"),
    ):
        np.testing.assert_allclose(effects(other), at_dropout, rtol=1e-6)


def test_the_summary_counts_each_strategy_and_a_resample_follows_the_table():
    data, events = with_events(60, ["jump_to_reference", "last_mean_carried_forward"])
    result, counts = fit(data, events), events.strategy.value_counts()
    assert f"{counts['jump_to_reference']} subjects have the mean of arm = 0" in result.description.assumption
    assert "kept in the analysis" in result.description.notes[0]
    analysis = smm.mmrm(FORMULA, data, **LAYOUT).analysis()
    resample = analysis.resample(*analysis.resampling.resample(np.random.default_rng(0)))
    resample, _, read = split_at_events(resample, events, {"arm": 0}, "x", "keep")
    original = resample.source.frame.x[::4].map(data.groupby("x").id.first())
    assert list(read.subjects.strategy) == list(original.map(events.set_index("id").strategy).fillna("mar"))


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (lambda e: e.drop(columns="visit"), {}, DataError, "needs the columns 'id', 'visit' and 'strategy'"),
        (lambda e: e.assign(strategy="J2R"), {}, DataError, "'J2R'"),
        (lambda e: pd.concat([e, e[:1]]), {}, DataError, "repeated id in 2 rows"),
        (lambda e: e.astype({"id": str}), {}, DataError, "not in the data"),
        (lambda e: e.assign(visit="week 1"), {}, DataError, "none of"),
        (lambda e: e, {"reference": None}, TypeError, "needs the reference arm"),
        (lambda e: e.assign(strategy="return_to_baseline"), {"baseline": None}, DataError, "Give baseline="),
        (
            lambda e: e.assign(strategy="retrieved_dropout"),
            {"after_event": "discard"},
            IdentificationError,
            "has 0",
        ),
        (lambda e: e, {"after_event": "drop"}, ValueError, "after_event must be"),
        (lambda e: e, {"delta": {"x": 1}}, DataError, "Only the outcome"),
        (lambda e: "strategy", {}, ValueError, "assume must be one of"),
    ],
)
def test_refusals(change, options, error, message):
    data, events = with_events(40, ["jump_to_reference"])
    with pytest.raises(error, match=message):
        fit(data, change(events), **options)


def test_conditional_means_refuse_an_incomplete_covariate():
    data, events = with_events(40, ["mar"])
    with pytest.raises(IdentificationError, match=r"'x' is unknown for 1 subject.*method='mi'"):
        fit(data.assign(x=data.x.mask(data.id == 0)), events)
