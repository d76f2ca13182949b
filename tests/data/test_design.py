import pickle

import numpy as np
import pandas as pd
import patsy
import pytest

from smmissing.data.design import Design
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError, SizeLimitError


def halve(values):
    return values / 2


@pytest.fixture
def full():
    rng = np.random.default_rng(0)
    n = 120
    return pd.DataFrame(
        {
            "x": rng.lognormal(size=n),
            "z": rng.normal(size=n),
            "g": rng.choice(["c", "a", "b"], n),
            "k": rng.integers(1, 4, n),
            "b": rng.random(n) < 0.4,
            "a b": rng.normal(size=n),
        }
    )


FORMULAS = [
    "1",
    "0 + g",
    "x * z * g",
    "g * C(k) + b",
    "C(g, Sum) * np.log(x)",
    "C(g, Treatment('b')):z + C(k, Poly)",
    "C(k, levels=[3, 1, 2])",
    "bs(x, df=5) * b + cr(z, df=3)",
    "center(x) + standardize(np.log(x)):I(center(z) ** 2)",
    "I(x > 1) + np.where(b, z, 0) + I(g == 'a')",
    "Q('a b') + halve(x) + x.clip(upper=2)",
    "g.isin(['a', 'b']) + pd.cut(x, [0, 1, 2, 100])",
    "g / z",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_design_equals_patsys(full, formula):
    expected = patsy.dmatrix(formula, full)
    design = pickle.loads(pickle.dumps(Design(formula, Source(full))))
    assert design.names == expected.design_info.column_names
    assert design.term_slices == dict(expected.design_info.term_name_slices)
    np.testing.assert_allclose(design.matrix(), expected, atol=1e-12)
    np.testing.assert_allclose(design.on(Source(full.iloc[5:9])), expected[5:9], atol=1e-12)


@pytest.mark.parametrize("formula", FORMULAS)
def test_replacing_values_equals_rebuilding(full, formula):
    source = Source(full)
    design = Design(formula, source)
    rows, donors = np.arange(10), np.arange(50, 60)
    changed = full.iloc[rows].assign(**{name: full[name].to_numpy()[donors] for name in "xgkb"})
    values = {name: source.variable(name).values[donors] for name in "xgkb"}
    (expected,) = patsy.build_design_matrices([patsy.dmatrix(formula, full).design_info], changed)
    np.testing.assert_allclose(design.matrix(rows, values), expected, atol=1e-12)


def test_missing_inputs_give_nan_where_patsy_gives_false(full):
    full.loc[:9, "x"] = np.nan
    matrix = Design("I(x > 1) + center(x) + z", Source(full)).matrix()
    assert np.isnan(matrix[:10, 1:3]).all()
    assert np.isfinite(matrix[10:]).all()
    assert matrix[10:, 2].mean() == pytest.approx(0, abs=1e-12)


def test_spline_continues_in_a_line_beyond_its_knots(full):
    design = Design("bs(z, df=4)", Source(full))
    beyond = design.matrix(np.arange(3), {"z": full.z.max() + np.arange(3.0)})
    np.testing.assert_allclose(np.diff(beyond, 2, axis=0), 0, atol=1e-10)
    assert np.abs(np.diff(beyond, axis=0)).max() > 0.1


def test_term_that_depends_on_other_rows_is_refused_on_new_data(full):
    design = Design("I(z - z.mean())", Source(full))
    np.testing.assert_allclose(design.matrix(np.arange(4))[:, 1], (full.z - full.z.mean())[:4])
    with pytest.raises(FormulaError, match="center"):
        design.on(Source(full.head()))


@pytest.mark.parametrize(("column", "value"), [("g", "new"), ("k", 9)])
def test_unseen_level_is_named(full, column, value):
    with pytest.raises(DataError, match=f"{column}.*{value}"):
        Design("g + C(k)", Source(full)).on(Source(full.head().assign(**{column: value})))


def test_identifier_as_a_factor_is_refused():
    with pytest.raises(SizeLimitError, match="absorb it"):
        Design("C(id)", Source(pd.DataFrame({"id": np.arange(5000)})))


def test_misspelt_column_gets_a_suggestion(full):
    with pytest.raises(FormulaError, match="Did you mean 'height'"):
        Design("heigth", Source(full.assign(height=1.0)))
