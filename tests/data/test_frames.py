"""Frames from Stata, SPSS, SAS and polars, and formulas that statsmodels takes."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import smmissing as smm
from smmissing.errors import DataError, FormulaError

RNG, N = np.random.default_rng(0), 150
Y, AGE, GAP = RNG.normal(size=N), RNG.integers(18, 70, N), np.arange(N) % 5 == 0
D = pd.DataFrame({"y": Y, "age": AGE, "g": RNG.choice(list("abc"), N), "i": AGE % 2, "j": AGE // 2 % 2})


def through_stata(data, labels=None, **options):
    file = io.BytesIO()
    data.to_stata(file, write_index=False, value_labels=labels)
    return pd.read_stata(io.BytesIO(file.getvalue()), **options)


def terms(formula, data):
    return smm.glm(formula, data).fit("cc").params


def test_bytes_from_sas_are_text_and_blank_ones_are_missing():
    data = D.assign(g=[b"" if gap else level.encode() + b" " for gap, level in zip(GAP, D.g, strict=True)])
    pd.testing.assert_series_equal(terms("y ~ g", data), terms("y ~ g", D[~GAP]))
    assert set(smm.glm("y ~ g", data).fit("mi", m=2, rng=0).imputations[0].g) == {b"a ", b"b ", b"c "}


def test_the_zero_of_a_sas_transport_file_is_zero():
    data = D.assign(i=D.i.replace(0, 5.397605346934028e-79))
    pd.testing.assert_series_equal(terms("y ~ I(i == 0)", data), terms("y ~ I(i == 0)", D))


def test_missing_value_objects_from_stata_are_missing():
    data = through_stata(D.assign(age=D.age.mask(GAP)), convert_missing=True)
    pd.testing.assert_series_equal(terms("y ~ age", data), terms("y ~ age", D[~GAP]))
    assert smm.glm("y ~ age", data).fit("mi", m=2, rng=0).imputations[0].age.astype(float).notna().all()


def test_a_number_with_one_label_needs_a_rule():
    data = through_stata(D.assign(age=D.age.mask(GAP, 99)), {"age": {99: "Refused"}})
    with pytest.raises(DataError, match=r"'age' holds numbers.*30 rows.*missing_codes\('Refused'\)"):
        smm.glm("y ~ age", data)
    result = smm.glm("y ~ age", data, rules={"age": smm.missing_codes("Refused")}).fit("cc")
    pd.testing.assert_series_equal(result.params, terms("y ~ age", D[~GAP]))


def test_a_scale_with_labelled_ends_is_a_factor():
    data = through_stata(D.assign(age=AGE % 7 + 1), {"age": {1: "Never", 7: "Always"}})
    assert len(terms("y ~ age", data)) == 7


@pytest.mark.parametrize("top", ["3+", ">=3", "3-5", "3 or more"])
def test_a_count_with_a_top_class_is_a_factor(top):
    assert len(terms("y ~ children", D.assign(children=np.array(["0", "1", "2", top])[AGE % 4]))) == 4


def test_the_reference_level_of_a_polars_category_ignores_row_order():
    data = pl.from_pandas(D).with_columns(pl.col("g").cast(pl.Categorical))
    for each in (data, data.reverse()):
        pd.testing.assert_series_equal(terms("y ~ g", each), terms("y ~ g", D))


def test_an_ordered_arrow_dictionary_keeps_its_order():
    data = pl.from_pandas(D).with_columns(pl.col("g").cast(pl.Enum(["c", "a", "b"])))
    names = terms("y ~ g", data.to_pandas(use_pyarrow_extension_array=True)).index
    assert list(names) == ["Intercept", "g[T.a]", "g[T.b]"]


def test_a_decimal_column_is_completed():
    prices = [None if gap else Decimal(int(age)) / 4 for gap, age in zip(GAP, AGE, strict=True)]
    data = pl.DataFrame({"y": Y, "price": pl.Series(prices, dtype=pl.Decimal(10, 2))})
    price = smm.glm("y ~ price", data).fit("mi", m=2, rng=0).imputations[0]["price"]
    assert price.null_count() == 0 and price.dtype == data["price"].dtype and price[1] == prices[1]


@pytest.mark.parametrize(
    "term",
    ["g.map({'a': 0, 'b': 1, 'c': 5})", "bs(age, knots=[40], lower_bound=0, upper_bound=80)", "I(i & j)"],
)
def test_terms_agree_with_statsmodels(term):
    pd.testing.assert_series_equal(terms(f"y ~ {term}", D), smf.ols(f"y ~ {term}", D).fit().params)


@pytest.mark.parametrize(
    "condition", ["i == 1 and not j", "30 <= age < 50 or g in ['a']", "g not in ('a', 'b')"]
)
def test_conditions_are_read_as_pandas_reads_them(condition):
    marked = D.assign(j=D.j == 1).eval(condition)
    np.testing.assert_allclose(terms(f"y ~ I({condition})", D), terms("y ~ marked", D.assign(marked=marked)))


def test_a_dotted_name_gets_a_hint_that_works():
    with pytest.raises(FormulaError, match=r"Q\('age.years'\)"):
        smm.glm("y ~ age.years", D.rename(columns={"age": "age.years"}))
