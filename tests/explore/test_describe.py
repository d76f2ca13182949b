import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import smmissing as smm
from smmissing.errors import DataError


@pytest.fixture(scope="module")
def pbc():
    return smm.datasets.load("pbc")


@pytest.fixture(scope="module")
def trial():
    return smm.datasets.load("btheb")


def test_counts_equal_pandas(pbc):
    found, absent = pickle.loads(pickle.dumps(smm.describe(pbc))), pbc.isna()
    assert found.variables["missing"].to_dict() == absent.sum().to_dict()
    assert found.rows["rows"].to_dict() == absent.sum(axis=1).value_counts().to_dict()
    patterns = found.patterns.set_index(found.incomplete)["rows"]
    assert patterns.to_dict() == absent[found.incomplete].value_counts().to_dict()
    assert_allclose(found.coverage, (1 - absent).T @ (1 - absent) / 418)
    assert found.percent_missing == pytest.approx(100 * absent.to_numpy().mean())


def test_patterns_of_many_variables():
    absent = np.random.default_rng(0).random((300, 70)) < 0.01
    found = smm.describe(pd.DataFrame(np.where(absent, np.nan, 1.0)))
    assert sorted(found.patterns["rows"]) == sorted(np.unique(absent, axis=0, return_counts=True)[1])


def test_monotone_order(pbc):
    assert smm.describe(pbc, ["trig", "age", "chol", "trt"]).order == ["age", "trt", "chol", "trig"]
    assert smm.describe(pbc, ["chol", "copper"]).order is None


def test_standardised_differences(pbc):
    table = smm.describe(pbc, "status ~ np.log(chol) + age").comparison
    age, male = pbc.age.groupby(pbc.chol.isna()), (pbc.sex == "m").groupby(pbc.chol.isna()).mean()
    assert_allclose(table.loc["age", "std_difference"], np.diff(age.mean()) / age.var().mean() ** 0.5)
    assert_allclose(table.loc["sex = m", "std_difference"], np.diff(male) / (male * (1 - male)).mean() ** 0.5)
    assert "id" not in table.index


def test_auxiliaries_are_related_and_available():
    rng = np.random.default_rng(0)
    x, good, twin, noise = rng.normal(size=(4, 500))
    lost = rng.random(500) < 0.3
    data = pd.DataFrame({"x": x, "good": 1e9 + x + good, "twin": x + twin, "noise": noise})
    data.loc[lost, ["x", "twin"]] = np.nan
    found = smm.describe(data, ["x"])
    assert found.auxiliary == ["good"]
    expected = [data.good.corr(data.x), abs(np.corrcoef(x + good, lost)[0, 1]), 1]
    assert_allclose(found.auxiliaries.iloc[0, 2:].astype(float), expected, 1e-5)


def test_dtypes_blanks_and_polars_agree(pbc):
    import polars

    data = pbc.assign(sex=pbc.sex.mask(pbc.age > 70))
    for other in (data.convert_dtypes(), data.fillna({"sex": " "}), polars.from_pandas(data)):
        assert str(smm.describe(other)) == str(smm.describe(data))


def test_awkward_columns_are_counted_not_refused():
    data = pd.DataFrame(
        {
            "day": pd.to_datetime(["2020-01-01", None, "2020-01-03", "2020-01-04"]),
            "rows": [1.0, np.inf, 2.0, np.nan],
            "dots": ["1.5", ".", "2.5", "3"],
            "empty": np.nan,
        }
    )
    found = smm.describe(data)
    assert list(found.variables["missing"]) == [1, 1, 0, 4]
    assert all(word in str(found) for word in ("infinite", "looks numeric", "wholly empty"))
    assert "Nothing is missing" in str(smm.describe(data.dots))


def test_groups_are_descriptions_of_their_rows(pbc):
    found = smm.describe(pbc, ["chol", "age"], by="trt")
    assert [part.nobs for part in found.by_group.values()] == [158, 154, 106]
    assert_allclose(
        found.percent_by_group.loc["chol"], 100 * pbc.chol.isna().groupby(pbc.trt, dropna=False).mean()
    )
    assert "(missing)" in found.as_html()


def test_an_absent_row_is_a_missed_visit(trial):
    full = smm.describe(trial, time="month", groups="id", by="treatment")
    expected = 100 * trial.bdi.isna().groupby([trial.month, trial.treatment]).mean().unstack()
    assert_allclose(full.visits["bdi"], expected)
    short = trial[trial.bdi.notna() | (trial.month == 2)].sample(frac=1, random_state=0)
    found = smm.describe(short, time="month", groups="id", by="treatment")
    pd.testing.assert_frame_equal(found.visits, full.visits)
    assert list(found.follow_up.sum()) == [52, 45, 0, 3] and found.n_absent == 117
    with pytest.raises(DataError, match="repeat in 1 row"):
        smm.describe(pd.concat([trial, trial[:1]]), time="month", groups="id")


def test_plots_draw_the_tables(pbc, trial):
    left, right = Figure().subplots(1, 2)
    assert smm.describe(pbc).plot_patterns(left, most=3) is left.figure
    assert [label.get_text() for label in left.get_xticklabels()] == ["276", "91", "28", "23 in others"]
    smm.describe(trial, time="month").plot_visits(right)
    assert_allclose(right.lines[0].get_xydata(), [[2, 3], [3, 27], [5, 42], [8, 48]])


def test_long_free_text_is_counted():
    notes = [f"note {number}" for number in range(25_000)] + [" ", None]
    assert smm.describe(pd.DataFrame({"note": notes})).n_missing == 2


def test_a_survey_design_weights_the_shares_and_the_comparison():
    rng, n = np.random.default_rng(0), 300
    data = pd.DataFrame({"z": rng.normal(size=n), "w": rng.uniform(1, 5, n), "psu": np.arange(n) // 10})
    data["x"] = np.where(rng.random(n) < data.w / 8, np.nan, 1.0)
    design = smm.survey(weights="w", psu="psu")
    found = smm.describe(data, ["x", "z"], design=design)
    assert found.variables.weighted_percent["x"] == pytest.approx(
        100 * data.w[data.x.isna()].sum() / data.w.sum()
    )
    fit = smm.glm("z ~ gap", data.assign(gap=data.x.isna() * 1), design=design).fit("cc")
    row = found.comparison.loc["z"]
    assert row.mean_incomplete - row.mean_complete == pytest.approx(fit.params["gap"])
    assert row.se_difference == pytest.approx(fit.bse["gap"])
    assert "weighted %" in found.as_text()
