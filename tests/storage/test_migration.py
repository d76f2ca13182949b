"""Files that earlier releases wrote, against what those releases showed. fits.py made them."""

import gzip
import json
import lzma
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

import smmissing as smm
from tests.storage.fits import FILES, VIEWS, numbers

OLD, NEW = (json.loads(gzip.decompress((FILES / f"{n}.json.gz").read_bytes())) for n in ("0.3.0", "format-1"))
PICKLE = lzma.decompress((FILES / "0.3.0.pickle.xz").read_bytes())


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    path = tmp_path_factory.mktemp("old") / "fits.pickle"
    path.write_bytes(PICKLE)
    with warnings.catch_warnings():
        # The pickle names modules of NumPy 1.
        warnings.filterwarnings("ignore", "numpy.core", DeprecationWarning)
        return smm.load(path)


def assert_shows(result, expected, without=()):
    for name in expected.keys() - {"summary", *without}:
        shown = VIEWS[name](result)
        if name == "margins" and any("smmissing" in note for note in result.get_margeff().description.notes):
            # The nuisance models have changed since, as the note says.
            estimates, errors = np.array(expected[name])
            np.testing.assert_allclose((shown.estimate - estimates) / errors, 0, atol=0.2)
            np.testing.assert_allclose(shown.std_error, errors, rtol=0.2)
        else:
            np.testing.assert_allclose(numbers(shown), expected[name], rtol=1e-5, atol=1e-9, err_msg=name)
    figures = [word for word in expected["summary"].split() if word.lstrip("-").replace(".", "", 1).isdigit()]
    assert figures and set(figures) <= set(str(result).split())


@pytest.mark.parametrize("kind", OLD)
def test_a_pickle_of_the_old_release_opens_whole(opened, kind):
    assert_shows(opened[kind], OLD[kind])


@pytest.mark.parametrize(
    "kind", ["glm ipw", "glm ml", "arguments", "gee mi", "heckman ml", "table ml", "pmm"]
)
def test_an_old_pickle_can_be_saved_in_the_new_format(opened, kind, tmp_path):
    opened[kind].save(tmp_path / "fit.smm")
    assert_shows(smm.load(tmp_path / "fit.smm"), OLD[kind])


@pytest.mark.parametrize("kind", NEW)
def test_the_first_format_still_opens(kind):
    assert_shows(smm.load(FILES / f"format-1 {kind}.smm".replace(" ", "-")), NEW[kind])


def test_an_old_fit_keeps_its_version_and_can_be_reported_and_fitted_again(opened):
    result = opened["glm mi"]
    assert result.description.version == "0.3.0"
    text = " ".join(smm.report(result).as_markdown().split())
    assert "Complete cases" in text and "smmissing 0.3.0" in text
    np.testing.assert_allclose(result.model.fit("cc").params, opened["glm cc"].params)
    with pytest.raises(smm.DataError, match=r"0\.3\.0.*make a new fit"):
        result.shifted({"x": 1.0})


def test_an_old_selection_model_refits(opened):
    result = opened["selection"]
    fresh = result.model.fit("ml", selection={"y": "y + z"}, fixed={"y": {"y": 1.0}})
    np.testing.assert_allclose(result.refit(fixed={"y": {"y": 1.0}}).params, fresh.params, rtol=1e-4)


def test_pickle_itself_points_to_load():
    with pytest.raises(smm.DataError, match=r"smmissing\.load"):
        pickle.loads(PICKLE)


def test_the_old_long_form_is_read(opened):
    imputations = smm.Imputations.from_long(pd.read_csv(FILES / "0.3.0-long.csv"))
    assert len(imputations) == 3
    for found, expected in zip(imputations, opened["pmm"], strict=True):
        np.testing.assert_array_equal(numbers(found), numbers(expected))
