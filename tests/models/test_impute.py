import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.models.glm import GLM
from smmissing.numerics.separation import SeparationError
from smmissing.results.imputations import Imputations
from smmissing.results.records import Estimate


def linear(n=400, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + rng.normal(size=n)
    full = pd.DataFrame({"y": 1 + x + 0.5 * z + rng.normal(size=n), "x": x, "z": z})
    return full, full.assign(x=full.x.mask(rng.random(n) < expit(-1.5 + 0.6 * full.y)))


def ols(frame):
    design = np.c_[np.ones(len(frame)), frame.x, frame.z]
    params, (squares,) = np.linalg.lstsq(design, frame.y, rcond=None)[:2]
    return params, squares / (len(frame) - 3) * np.linalg.inv(design.T @ design)


@pytest.fixture(scope="module")
def mixed():
    rng, n = np.random.default_rng(1), 150
    z = rng.normal(size=n)

    def labels():
        return np.array(list("abc"))[np.digitize(z + rng.normal(size=n), [-0.5, 0.5])]

    columns = {
        "int": pd.array(rng.poisson(3, n), "Int64"),
        "small": pd.array(rng.poisson(3, n), "UInt8"),
        "flag": pd.array(z + rng.normal(size=n) > 0, "boolean"),
        "text": pd.array(labels(), "string"),
        "plain": pd.Series(labels(), dtype=object),
        "category": pd.Categorical(labels(), ["unused", "c", "b", "a", ""]),
        "ordered": pd.Categorical(labels(), ordered=True),
        "single": (z + rng.normal(size=n)).astype("float32"),
        "boxed": pd.Series(rng.normal(size=n), dtype=object),
        "truth": pd.Series(rng.random(n) < 0.5, dtype=object),
    }
    data = pd.DataFrame(columns).mask(rng.random((n, len(columns))) < 0.1).assign(z=z)
    data.loc[data.index[:3], "category"] = ""
    return data.set_axis(rng.integers(40, size=n))


def check_completed(data, frame, columns):
    assert frame.index.equals(data.index)
    assert frame.dtypes.equals(data.dtypes)
    for name in columns:
        kept = (data[name].notna() & (data[name].astype(str) != "")).to_numpy(bool)
        assert frame[name].notna().all() and (frame[name].astype(str) != "").all()
        assert frame[name][kept].equals(data[name][kept])


@pytest.mark.parametrize(
    "formula", [None, "z ~ int + small + flag + text + plain + category + ordered + single"]
)
def test_frames_keep_index_dtypes_and_observed_cells(mixed, formula):
    before = mixed.copy()
    options = {"auxiliary": ["boxed", "truth"]} if formula else {}
    imputations = smm.impute(mixed, formula, m=3, rng=0, **options)
    frames = list(pickle.loads(pickle.dumps(imputations)))
    check_completed(mixed, frames[0], mixed.columns)
    assert not frames[0].equals(frames[1])
    assert set(frames[0].category) == set("abc")
    frames[0].iloc[:, -1] = 0.0
    assert imputations[0].z.equals(mixed.z)
    assert mixed.equals(before)
    assert len(imputations.distributions()) > 30
    back = Imputations.from_long(imputations.to_long())
    assert back[2].equals(imputations[2])


def test_arrow_and_polars_inputs_give_the_same_numbers(mixed):
    polars = pytest.importorskip("polars")
    pytest.importorskip("pyarrow")
    data = mixed[["int", "flag", "text", "single", "z"]].reset_index(drop=True)
    expected = smm.impute(data, m=2, rng=0)[1]
    arrow = data.convert_dtypes(dtype_backend="pyarrow")
    frame = smm.impute(arrow, m=2, rng=0)[1]
    check_completed(arrow, frame, data.columns)
    assert frame["int"].tolist() == expected["int"].tolist()
    table = polars.from_pandas(data)
    completed = smm.impute(table, m=2, rng=0)[1]
    assert completed.schema == table.schema
    assert completed["text"].to_list() == expected["text"].tolist()
    table = table.with_columns(polars.col("text").cast(polars.Enum(list("abc"))))
    fitted = smm.glm("z ~ int + flag + text", table).fit(m=2, rng=0).imputations[0]
    assert fitted.schema == table.schema and fitted["int"].null_count() == 0


def test_unusable_columns_are_left_alone_and_recorded():
    data = linear(100)[1].assign(
        id=np.arange(100),
        remark=[None, *(f"remark {k}" for k in range(99))],
        day=pd.date_range("2020", periods=100).where(np.arange(100) > 3),
        nothing=np.nan,
        same=[np.nan] + [2.0] * 99,
        twice=lambda d: 2 * d.z,
    )
    data = pd.concat([data, pd.DataFrame(np.nan, data.index, ["twin", "twin"])], axis=1)
    imputations = smm.impute(data, m=2, rng=0)
    assert imputations.columns == ["x", "same"]
    assert imputations[0].drop(columns=["x", "same"]).equals(data.drop(columns=["x", "same"]))
    text = " ".join(imputations.notes)
    assert all(name in text for name in ("id", "remark", "day", "nothing", "same", "twin"))
    assert Imputations.from_long(imputations.to_long())[1].equals(imputations[1])
    assert smm.impute(data, columns=["x", "y"], m=2, rng=0).columns == ["x"]


def test_matching_recovers_the_full_data_fit():
    full, data = linear(8000)
    pooled = smm.pool(*zip(*smm.impute(data, m=5, rng=0).apply(ols), strict=True))
    assert np.abs(pooled.params - ols(full)[0]).max() < 0.03
    assert np.abs(ols(data.dropna())[0] - ols(full)[0]).max() > 0.1


def test_matching_is_proper_where_predictors_say_nothing():
    # With no information in z, the right variance of the mean is that of the observed values' mean.
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"y": rng.normal(size=300), "z": rng.integers(2, size=300)})
    data.loc[120:, "y"] = np.nan
    imputed = smm.impute(data, m=400, rng=0).imputed("y").to_numpy()
    completed = np.vstack([np.tile(data.y.dropna().to_numpy()[:, None], 400), imputed])
    total = completed.var(axis=0).mean() / 300 + completed.mean(axis=0).var()
    assert total == pytest.approx(data.y.var() / 120, rel=0.15)


def test_levels_follow_their_own_predictors():
    rng, n = np.random.default_rng(3), 6000
    z = rng.normal(size=(n, 2))
    level = (np.c_[np.zeros(n), 1.5 * z] + rng.gumbel(size=(n, 3))).argmax(axis=1)
    lacks = rng.random(n) < 0.4
    data = pd.DataFrame({"u": z[:, 0], "v": z[:, 1], "g": pd.Categorical(np.where(lacks, np.nan, level))})
    frame = smm.impute(data, m=2, rng=0)[0][lacks]
    truth = frame.groupby(level[lacks])[["u", "v"]].mean().to_numpy()
    assert np.abs(frame.groupby("g", observed=True)[["u", "v"]].mean().to_numpy() - truth).max() < 0.15


def test_copies_of_one_column_do_not_hold_each_other_still():
    full, data = linear(1000)
    inches = data.x / 2.54 + np.random.default_rng(1).normal(0, 0.01, 1000)
    imputations = smm.impute(
        data.assign(inches=inches.mask(data.index % 50 == 0), x=data.x.mask(data.index % 50 == 1)),
        m=10,
        rng=0,
    )
    assert imputations.provenance.spacing < 8
    assert np.corrcoef(imputations[0].x, imputations[0].inches)[0, 1] > 0.995
    assert np.mean([ols(frame)[0][1] for frame in imputations]) == pytest.approx(ols(full)[0][1], abs=0.07)


def test_units_and_workers_change_nothing(mixed):
    data = mixed[["int", "text", "z"]].assign(x=mixed.single.astype(float).to_numpy())
    first = smm.impute(data, m=4, rng=5)
    assert first[3].equals(smm.impute(data, m=4, rng=5, n_jobs=2)[3])
    assert first.apply(lambda d: d.x.sum(), n_jobs=2) == [frame.x.sum() for frame in first]
    rescaled = smm.impute(data.assign(x=data.x * 1e9, z=data.z + 1000), m=4, rng=5)
    np.testing.assert_allclose(rescaled[3].x, first[3].x * 1e9)


def test_with_a_formula_the_frames_are_those_of_the_fit():
    data = linear()[1].assign(other=[np.nan, 1, 2, 3] * 100)
    result = smm.glm("y ~ x + z", data).fit(m=5, rng=1, cov_type="nonrobust")
    imputations = smm.impute(data, "y ~ x + z", m=5, rng=1)
    assert imputations[4].equals(result.imputations[4]) and imputations.columns == ["x"]
    pooled = smm.pool(*zip(*imputations.apply(ols), strict=True))
    np.testing.assert_allclose(pooled.bse, result.bse, rtol=1e-8)
    assert smm.impute(data, "y ~ z", auxiliary="other", m=2, rng=1).columns == ["other"]


@pytest.mark.parametrize(
    ("outcome", "family", "is_whole"),
    [("np.log(k)", "gaussian", False), ("I(k / 7)", "gaussian", True), ("I(k > 20)", "binomial", True)],
)
def test_values_behind_a_transformed_outcome(outcome, family, is_whole):
    full = linear()[0]
    data = full.assign(k=np.ceil(np.exp(3 + full.y / 4)).where(np.arange(400) % 4 > 0).astype("Int64"))
    result = smm.glm(f"{outcome} ~ x", data, family).fit(m=3, rng=0)
    refits = [smm.glm(f"{outcome} ~ x", frame, family).fit("cc").params for frame in result.imputations]
    np.testing.assert_allclose(np.mean(refits, axis=0), result.params, rtol=1e-4)
    assert (result.imputations[0].k.dtype == "Int64") == is_whole
    check_completed(data, smm.impute(data, f"{outcome} ~ x", family, m=2, rng=0)[0], ["k"])


def test_long_form_in_any_order_and_without_the_original():
    imputations = smm.impute(linear(60)[1], m=3, rng=0)
    long = imputations.to_long(imputation="m", row="id")
    assert long.m.tolist() == np.repeat(range(4), 60).tolist() and long.id.tolist() == [*range(1, 61)] * 4
    shuffled = Imputations.from_long(long.sample(frac=1, random_state=0), imputation="m", row="id")
    assert shuffled[1].sort_index().equals(imputations[1])
    assert Imputations.from_long(imputations.to_long(original=False))[2].equals(imputations[2])
    with pytest.raises(DataError, match="each value of 'id' once"):
        Imputations.from_long(long.iloc[1:], imputation="m", row="id")
    with pytest.raises(DataError, match="'y' differs"):
        Imputations.from_long(long.assign(y=long.y + long.m), imputation="m", row="id")
    with pytest.raises(DataError, match="already called 'x'"):
        imputations.to_long(row="x")


def test_diagnostics():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    data = linear()[1].assign(g=[None, "a", "b", "c"] * 100)
    imputations = smm.impute(data, m=20, rng=0)
    table = imputations.distributions()
    assert table.loc[("x", "mean"), "observed"] == pytest.approx(data.x.mean())
    assert table.loc[("x", "mean"), "imputed"] == pytest.approx(imputations.imputed("x").to_numpy().mean())
    last = imputations.traces["mean of imputed x"].iloc[-1]
    assert last == pytest.approx(imputations.imputed("x").mean().iloc[-1])
    assert imputations.rhat.max() < 1.3
    assert len(imputations.plot_distributions().axes) == 2 and len(imputations.plot_trace().axes) == 4
    pyplot.close("all")


def test_baselines_are_what_they_say_and_are_labelled():
    data = linear()[1]
    lacks = data.x.isna()
    frames = {name: smm.impute(data, method=name, rng=0) for name in ("mean", "regression", "hotdeck")}
    np.testing.assert_allclose(frames["mean"][0].x[lacks], data.x.mean())
    design = np.c_[np.ones(400), data.y, data.z]
    line = design[lacks] @ np.linalg.lstsq(design[~lacks], data.x[~lacks], rcond=None)[0]
    np.testing.assert_allclose(frames["regression"][0].x[lacks], line.clip(max=data.x.max()), atol=0.02)
    assert frames["hotdeck"][0].x.isin(data.x.dropna()).all()
    for name, imputations in frames.items():
        result = smm.glm("y ~ x + z", data).fit(
            name, cov_type="nonrobust", **({"rng": 0} if name == "hotdeck" else {})
        )
        np.testing.assert_allclose(result.cov_params(), ols(result.imputations[0])[1])
        assert "improper" in result.method and "improper" in str(imputations) and len(imputations) == 1


def test_nothing_missing_gives_the_plain_fit():
    full = linear()[0].assign(extra=[np.nan, 1, 2, 3] * 100)
    result = smm.glm("y ~ x + z", full, auxiliary="extra").fit(cov_type="nonrobust")
    np.testing.assert_allclose(result.cov_params(), ols(full)[1])
    assert (result.df == 397).all() and (result.fmi == 0).all() and "ordinary fit" in str(result)


def test_failed_analyses_are_counted(monkeypatch):
    calls = []

    def estimate(*arguments):
        calls.append(arguments)
        if len(calls) in (2, 9):
            raise SeparationError("Separation by 'x'.")
        return Estimate(np.zeros(2), np.eye(2))

    monkeypatch.setattr(GLM, "estimate", estimate)
    with pytest.raises(IdentificationError, match=r"2 of the \d+ completed data sets.*Separation by 'x'"):
        smm.glm("y ~ x", linear()[1]).fit(rng=0)


def test_the_summary_says_when_m_stopped_at_its_limit(monkeypatch):
    monkeypatch.setattr("smmissing.imputation.pooling.MONTE_CARLO_TARGET", 0.001)
    result = smm.glm("x ~ y", linear(60)[1]).fit(rng=0)
    assert result.m == 200 and "automatic limit of 200" in " ".join(result.description.notes)


def test_bad_requests():
    data = linear(60)[1]
    with pytest.raises(TypeError, match="needs a formula"):
        smm.impute(data, weights="z")
    with pytest.raises(TypeError, match="imputes once"):
        smm.impute(data, method="mean", m=5)
    with pytest.raises(DataError, match="at least 2"):
        smm.impute(data, m=1)
    with pytest.raises(SizeLimitError, match="10,000"):
        smm.impute(data, m=10**6)
    with pytest.raises(DataError, match="read as text"):
        smm.impute(data.assign(w=["1.5", "2.5", "."] * 20))
    with pytest.raises(DataError, match="derived"):
        smm.impute(data.assign(square=data.x**2), m=2, rng=0)
