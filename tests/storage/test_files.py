import copy
import datetime
import io
import json
import pickle
import pickletools
import zipfile
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy import log1p  # noqa: F401  A formula calls it.
from pandas.testing import assert_frame_equal, assert_series_equal
from scipy import stats

import smmissing as smm
from tests.storage.fits import BAYES, MI, NAMED, people

DATA = people().assign(name="A PATIENT'S NAME")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.smm"


def reloaded(value, path, **options):
    value.save(path)
    return smm.load(path, **options)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, parts):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("method", ["cc", "mi", "dr", "ml"])
def test_unread_columns_are_in_neither_file_nor_pickle(method, path):
    y = "A PATIENT'S NAME"  # noqa: F841  The formula's y.clip finds this variable too.
    model = smm.glm("y.clip(0) ~ x" if method == "cc" else "y ~ x", DATA, weights="w", auxiliary="z")
    model.fit("ipw", response="arm")
    result = model.fit(method, **(MI if method == "mi" else {}))
    assert list(reloaded(result, path).model.source.frame) == ["y", "x", "z", "w"]
    assert b"PATIENT" not in pickle.dumps(result) + b"".join(members(path).values())


def test_a_pickle_names_no_class_of_ours():
    content = pickle.dumps(smm.glm("y ~ x", DATA).fit("mi", **MI), protocol=2)
    named = {argument for code, argument, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    assert {name for name in named if name.startswith(("smmissing", "pandas"))} == {
        "smmissing.storage.files from_pickle"
    }


def test_copies_keep_the_live_fit_and_load_opens_a_new_pickle(path):
    result = smm.glm("y ~ x", DATA).fit("mi", **MI)
    assert copy.copy(result).unpooled is result.unpooled
    assert "name" in copy.deepcopy(result).imputations[0]
    path.write_bytes(pickle.dumps({"main": result}))
    assert str(smm.load(path)["main"]) == str(result)


COLUMNS = {
    "float32": np.array([1, np.nan, np.inf], dtype="float32"),
    "nullable": pd.array([2**60 + 1, None, 3], dtype="Int64"),
    "boolean": pd.array([True, None, False], dtype="boolean"),
    "arrow": pd.array([1, None, 3], dtype="int16[pyarrow]"),
    "arrow text": pd.array(["a", None, "é"], dtype=pd.ArrowDtype(pa.string())),
    "text": ["a", None, ""],
    "string": pd.array(["a", None, "nan"], dtype="string"),
    "ordered": pd.Categorical(["low", None, "high"], ["low", "mid", "high"], ordered=True),
    "bands": pd.cut([1, np.nan, 3], [0, 2, 4]),
    "mixed": [1, "1", (2.5, True)],
    "blanks": [None, np.nan, pd.NA],
    "exact": [Decimal("1.10"), None, b"\x00"],
    "day": [datetime.date(2020, 1, 2), None, datetime.date(1900, 1, 1)],
    "moment": pd.to_datetime(["2020-01-01", None, "2021-06-01"]),
    "zoned": pd.to_datetime(["2020-01-01", None, "2021-06-01"]).tz_localize("Europe/Paris"),
    "span": pd.to_timedelta([1, None, 2], unit="D"),
    "month": pd.PeriodIndex(["2020-01", None, "2020-03"], freq="M"),
    "sparse": pd.arrays.SparseArray([0.0, 1.0, 0.0], fill_value=0.0),
    7: [1, 2, 3],
}
INDEXES = [
    pd.RangeIndex(9, 0, -3, name="row"),
    pd.Index(["a", "a", "b"]),
    pd.date_range("2020-01-01", periods=3),
    pd.CategoricalIndex(["b", "a", "b"]),
    pd.MultiIndex.from_tuples([(1, "a"), (1, "b"), (2, "a")], names=["id", None]),
]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: type(index).__name__)
def test_every_dtype_and_index_comes_back(index, path):
    data = pd.DataFrame(COLUMNS).assign(u=[1.0, np.nan, 2.0]).set_axis(index)
    imputations = smm.impute(data, method="mean", columns="u")
    loaded = reloaded(imputations, path)
    assert_frame_equal(loaded.data, data, check_exact=True)
    assert_frame_equal(loaded[0], imputations[0])
    assert str(loaded) == str(imputations)


def test_objects_in_the_data_are_refused_and_the_old_file_stays(path):
    path.write_text("before")
    imputations = smm.impute(DATA.assign(thing=object()), method="mean", columns="x")
    with pytest.raises(smm.DataError, match="objects of type object"):
        imputations.save(path)
    assert path.read_text() == "before"


def test_polars_frames_stay_polars(path):
    data = pl.from_pandas(DATA).with_columns(
        pl.col("sick").cast(pl.Int8), pl.col("g").cast(pl.Enum(["b", "a"]))
    )
    result = smm.glm("y ~ sick + g", data, weights=data["w"]).fit("mi", **MI)
    loaded = reloaded(result, path)
    expected = result.imputations[1].select("y", "sick", "g")
    assert loaded.imputations[1].equals(expected) and loaded.imputations[1].schema == expected.schema
    assert_series_equal(loaded.predict(), result.predict())


@pytest.mark.parametrize(
    "family",
    [
        sm.families.NegativeBinomial(alpha=0.3),
        sm.families.Poisson(sm.families.links.Power(0.4), check_link=False),
    ],
)
def test_families_arrays_series_and_the_users_constants(family, path):
    knots = [-0.5, 0.5]
    data = DATA.assign(count=DATA.y.round()).rename(columns={"x": "body mass"})
    formula = "count ~ Q('body mass') + bs(z, knots=knots, degree=1) + log1p(w)"
    model = smm.glm(formula, data, family, offset=data.arm.to_numpy() / 9, groups=data.site[::-1])
    result = model.fit("cc")
    result.save(path)
    knots = [0.0, 0.1]  # noqa: F841  The stored ones count, and not those of whoever loads.
    loaded = smm.load(path)
    assert_series_equal(loaded.predict(), result.predict())
    assert_series_equal(loaded.model.fit("cc").bse, result.bse)


@pytest.mark.parametrize("method", ["cc", "ipw", "mi"])
def test_a_fit_to_supplied_imputations(method, path):
    given = smm.impute(DATA, columns=["x", "z"], **MI)
    result = smm.ols("y ~ bs(x, df=4) + z", given).fit(method, **(MI if method == "mi" else {}))
    loaded, margins = reloaded(result, path), result.get_margeff()
    assert str(loaded) == str(result) and str(loaded.get_margeff()) == str(margins)
    assert_series_equal(loaded.predict(), result.predict())
    assert smm.report(loaded).as_markdown().count("|") == smm.report(result).as_markdown().count("|")
    assert b"PATIENT" not in pickle.dumps([result, loaded, margins])
    assert str(reloaded(margins, path)) == str(margins)


def test_priors_are_stored(path):
    priors = {"x": stats.norm(0, scale=0.1)}
    with pytest.warns(smm.ConvergenceWarning):
        result = smm.glm("sick ~ x + z", DATA, "binomial").fit("bayes", priors=priors, models=NAMED, **BAYES)
    assert str(reloaded(result, path).get_margeff()) == str(result.get_margeff())


def test_the_users_function_is_asked_for_and_checked(path):
    def bend(values):
        return values**2

    result = smm.glm("y ~ bend(z)", DATA).fit("cc")
    with pytest.warns(smm.DataWarning, match=r"functions=.'bend'"):
        bare = reloaded(result, path)
    assert str(bare) == str(result)
    with pytest.raises(smm.DataError, match=r"functions=.'bend'"):
        bare.predict()
    bare.save(path)
    with pytest.warns(smm.DataWarning, match="no longer gives the columns"):
        smm.load(path, functions={"bend": np.abs})
    for whole in (smm.load(path, functions={"bend": bend}), pickle.loads(pickle.dumps(result))):
        assert_series_equal(whole.predict(DATA[:5]), result.predict(DATA[:5]))


def test_estimating_equations_load_without_their_function(path):
    def centred(data, theta):
        return data.y - theta

    result = smm.estimating_equations(centred, DATA, start=[0], variables="y").fit("mi", **MI)
    loaded = reloaded(result, path)
    assert str(loaded) == str(result)
    with pytest.raises(smm.DataError, match="'centred'"):
        loaded.shifted({"y": 1})
    whole = smm.load(path, functions={"centred": centred})
    assert_series_equal(whole.shifted({"y": 1}).params, result.shifted({"y": 1}).params)


def test_an_untrusted_file_has_no_formula_evaluated(path):
    calls = []

    def noted(values):
        calls.append(1)
        return values

    result = smm.glm("y ~ noted(z)", DATA).fit("mi", **MI)
    result.save(path)
    calls.clear()
    loaded = smm.load(path, functions={"noted": noted}, trusted=False)
    assert not calls and str(loaded) == str(result)
    assert_series_equal(loaded.imputations[0].y, result.imputations[0].y)
    for refused in (loaded.predict, loaded.get_margeff, lambda: loaded.shifted({"y": 1})):
        with pytest.raises(smm.DataError, match="trusted=True"):
            refused()
    path.write_bytes(pickle.dumps(result))
    with pytest.raises(smm.DataError, match="is a pickle"):
        smm.load(path, trusted=False)


def test_shifts_and_refits_after_loading_are_those_before(path):
    model = smm.glm("y ~ x + z", DATA)
    result = model.fit("mi", m=3, rng=np.random.default_rng(1)).shifted({"y": {"arm == 1": 1.0}})
    assert str(reloaded(result, path).shifted({"x": -1})) == str(result.shifted({"x": -1}))
    full, small = (
        smm.glm(formula, DATA).fit("ml", models=NAMED) for formula in ("y ~ x + z + arm", "y ~ x + z")
    )
    assert reloaded(full, path).compare_lr_test(reloaded(small, path)) == full.compare_lr_test(small)


def as_if_defaults_had_changed(result, path, **options):
    stale = copy.copy(result)
    stale.request = result.request.changed(**options)
    return reloaded(stale, path)


def test_a_fit_that_cannot_be_repeated_is_not_shifted(path):
    result = smm.glm("y ~ x + z", DATA).fit("mi", **MI)
    loaded = as_if_defaults_had_changed(result, path, m=4)
    assert str(loaded.get_margeff()) == str(result.get_margeff())
    with pytest.raises(smm.DataError, match="gives other numbers"):
        smm.tipping_point(loaded, "x", "y")


@pytest.mark.parametrize(
    ("method", "options", "note"),
    [("ipw", {"response": "whole"}, "stored weights"), ("ml", {"models": {"x": "1"}}, "estimated anew")],
)
def test_margins_outlive_a_change_of_nuisance_models(method, options, note, path):
    result = smm.glm("sick ~ x + z", DATA, "binomial").fit(method)
    found, expected = as_if_defaults_had_changed(result, path, **options).get_margeff(), result.get_margeff()
    assert note in " ".join(found.description.notes)
    np.testing.assert_allclose((found.params - expected.params) / expected.bse, 0, atol=0.05)
    np.testing.assert_allclose(found.bse, expected.bse, rtol=0.15)


def test_the_version_is_that_of_the_fit(path):
    result = smm.glm("y ~ z", DATA).fit("cc")
    assert result.description.version == smm.__version__
    result.description = replace(result.description, version="0.3.5")
    assert reloaded(result, path).description.version == "0.3.5"


def test_damaged_and_newer_files(path):
    smm.glm("y ~ z", DATA).fit("cc").save(path)
    whole, parts = path.read_bytes(), members(path)
    flipped = whole[:200] + bytes(20) + whole[220:]
    for content in (b"", b"y,x\n1,2\n", b"case,x\n1,2\n", whole[:-50], flipped, pickle.dumps(DATA)[:300]):
        path.write_bytes(content)
        with pytest.raises(smm.DataError, match="damaged"):
            smm.load(path)
    objects = io.BytesIO()
    np.save(objects, np.array([{}]))
    for changed in ({"record.json": b"{}"}, {"arrays/0.npy": objects.getvalue()}):
        rewrite(path, parts | changed)
        with pytest.raises(smm.DataError, match="damaged"):
            smm.load(path)
    rewrite(path, {"record.json": json.dumps({"format": 99, "written_by": "7.0"})})
    with pytest.raises(smm.DataError, match=r"smmissing 7\.0.*Upgrade"):
        smm.load(path)
