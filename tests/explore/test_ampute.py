import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import smmissing as smm
from smmissing.errors import DataError


@pytest.fixture(scope="module")
def data():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(20_000, 3)), columns=list("xyz"))


@pytest.mark.parametrize(
    ("mechanism", "slopes"), [("mcar", [0, 0, 0]), ("mar", [0, 0, 1.5]), ("MNAR", [1.5, 0, 0])]
)
def test_rate_and_mechanism_are_as_asked(data, mechanism, slopes):
    predictors = "z" if mechanism == "mar" else None
    amputed = smm.ampute(data, "x", rate=0.2, mechanism=mechanism, predictors=predictors, strength=1.5, rng=1)
    assert_allclose(amputed.isna().mean(), [0.2, 0, 0], atol=0.01)
    assert_allclose(
        sm.Logit(amputed.x.isna(), sm.add_constant(data)).fit(disp=0).params[1:], slopes, atol=0.08
    )
    assert amputed.fillna(data).equals(data)


@pytest.mark.parametrize("mechanism", ["mcar", "mar", "mnar"])
def test_monotone(data, mechanism):
    amputed = smm.ampute(data, ["z", "y"], rate=0.4, mechanism=mechanism, monotone=True, rng=2)
    assert smm.describe(amputed).order == ["x", "z", "y"]
    assert amputed[["z", "y"]].isna().mean().mean() == pytest.approx(0.4, abs=0.01)
    amputed = smm.ampute(data, rate={"y": 0.1, "z": 0.5}, mechanism=mechanism, monotone=True, rng=2)
    assert_allclose(amputed.isna().mean(), [0, 0.1, 0.5], atol=0.01)


def test_seed_units_and_index(data):
    first = smm.ampute(data, mechanism="mar", rng=3)
    assert_allclose(first.isna().mean(), [0, 0.3, 0.3], atol=0.01)
    second = smm.ampute((data * 1e9 + 5).set_axis([7] * len(data)), mechanism="mar", rng=3)
    assert (first.isna().to_numpy() == second.isna().to_numpy()).all() and set(second.index) == {7}


def test_dtypes_survive():
    frame = pd.DataFrame(
        {"b": [True, False] * 20, "c": pd.Categorical(list("ab") * 20), "i": pd.array(range(40))}
    )
    amputed = smm.ampute(frame, mechanism="mnar", rng=0)
    assert [str(dtype) for dtype in amputed.dtypes] == ["boolean", "category", "Int64"]
    assert amputed.isna().any().all() and not frame.isna().any().any()


def test_requests_that_would_not_be_what_they_say(data):
    with pytest.raises(DataError, match="complete predictors"):
        smm.ampute(data, ["x", "y"], mechanism="mar", predictors="x")
    with pytest.raises(DataError, match="'z' is missing"):
        smm.ampute(smm.ampute(data, "z", rng=0), "x", mechanism="mar", predictors="z")
    with pytest.raises(TypeError, match="mcar"):
        smm.ampute(data, "x", predictors="z")
    with pytest.raises(ValueError, match="share"):
        smm.ampute(data, rate=30)
