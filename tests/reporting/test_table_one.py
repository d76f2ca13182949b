import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import smmissing as smm


@pytest.fixture(scope="module")
def data():
    return smm.datasets.load("pbc")[["age", "chol", "sex", "stage", "trt"]].astype({"stage": "category"})


def test_figures_agree_with_pandas(data):
    table = smm.table_one(data, by="sex", median="chol")
    for sex, rows in data.groupby("sex", observed=True):
        found = table.statistics.xs((sex, "chol"), level=["group", "variable"]).iloc[0]
        expected = rows.chol.describe()[["count", "mean", "std", "25%", "50%", "75%"]]
        assert_allclose(found[["n", "mean", "sd", "q1", "median", "q3"]], expected)
        shares = table.statistics.xs((sex, "stage"), level=["group", "variable"]).share
        assert_allclose(shares, rows.stage.value_counts(normalize=True).sort_index())
    ages = data.groupby("sex", observed=True).age
    assert table.std_differences["age"] == pytest.approx(np.ptp(ages.mean()) / np.sqrt(ages.var().mean()))
    shares = (data.trt.dropna() == 2).groupby(data.sex, observed=True).mean()
    assert table.std_differences["trt"] == pytest.approx(
        np.ptp(shares) / np.sqrt((shares * (1 - shares)).mean())
    )
    assert "chol, missing" in str(table) and "134 (32.1%)" in table.as_html()


def test_several_levels_differ_by_their_mahalanobis_distance(data):
    shares = pd.crosstab(data.sex, data.stage, normalize="index").to_numpy()[:, 1:]
    cov, gap = np.mean([np.diag(p) - np.outer(p, p) for p in shares], axis=0), shares[0] - shares[1]
    assert smm.table_one(data, by="sex").std_differences["stage"] == pytest.approx(
        np.sqrt(gap @ np.linalg.solve(cov, gap))
    )
    assert smm.table_one(data.assign(same=data.sex), by="sex").std_differences["same"] == np.inf


def test_complete_rows_and_weights(data):
    assert smm.table_one(data, complete=True).statistics.equals(smm.table_one(data.dropna()).statistics)
    weights = 1 + np.arange(len(data)) % 3
    weighted = smm.table_one(data, weights=weights).statistics
    repeated = smm.table_one(data.loc[data.index.repeat(weights)]).statistics
    assert_allclose(weighted[["mean", "share"]], repeated[["mean", "share"]])
    assert weighted.n.max() == len(data)


def test_imputations_are_averaged_even_when_the_groups_are_imputed(data):
    imputations = smm.impute(data, m=3, rng=0)
    table = smm.table_one(imputations, ["chol"], by="trt")
    expected = np.mean([frame.chol[frame.trt == 2].mean() for frame in imputations])
    assert table.statistics["mean"].to_dict()["trt = 2", "chol", ""] == pytest.approx(expected)
    assert "missing" not in str(table) and "106 rows lack trt" in str(smm.table_one(data, by="trt"))


def test_a_skipped_question_is_not_missing():
    data = pd.DataFrame({"smoker": [0, 0, 1, 1, 1, 1], "cigs": [None, None, 5, 10, 15, None]})
    found = smm.table_one(data, rules={"cigs": smm.only_if("smoker == 1")}).statistics.iloc[-1]
    assert (found["n"], found["missing"], found["mean"]) == (3, 1, 10)
    with pytest.raises(smm.DataError, match="numeric columns"):
        smm.table_one(data, median="age")
