import pytest

import smmissing as smm
from smmissing.errors import DataError

ROWS = {
    "airquality": 153,
    "brandsma": 4106,
    "btheb": 400,
    "card": 3010,
    "jtrain": 471,
    "mroz": 753,
    "nhanes2009": 8591,
    "nhefs": 1629,
    "pbc": 418,
}


@pytest.mark.parametrize("name", smm.datasets.CREDITS)
def test_data_sets_have_their_rows_gaps_and_credit(name):
    data = smm.datasets.load(name)
    assert len(data) == ROWS[name]
    assert data.isna().any().any()
    assert "From the" in data.attrs["credit"]


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(DataError, match="nhefs"):
        smm.datasets.load("titanic")
