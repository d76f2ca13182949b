import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import smmissing as smm
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.results.bounds import imbens_manski


def trial(n=400, seed=0):
    rng = np.random.default_rng(seed)
    arm = np.arange(n) % 2
    full = (rng.random(n) < 0.4 + 0.2 * arm).astype(float)
    y = np.where(rng.random(n) < 0.1 + 0.3 * full, np.nan, full)
    return pd.DataFrame({"arm": np.array(["a", "b"])[arm], "full": full, "y": y})


def test_a_proportion_has_manskis_range_and_implies_the_true_response_rates():
    data = trial()
    result = pickle.loads(pickle.dumps(smm.bounds("y", data)))
    row = result.to_frame().loc["mean"]
    expected = [
        (data.y == 1).mean(),
        1 - (data.y == 0).mean(),
        data.y.fillna(0).sem(),
        data.y.fillna(1).sem(),
    ]
    np.testing.assert_allclose(row.iloc[:5], [*expected, data.y.mean()])
    implied = result.implied(data.y.isna().sum() + 1)
    truth = implied.loc[(implied.value - data.full.mean()).abs().idxmin()]
    rates = data.y.notna().groupby(data.full).mean()
    np.testing.assert_allclose([truth.response_if_0, truth.response_if_1], rates)
    np.testing.assert_allclose(
        implied.query("mar")[["response_if_0", "response_if_1"]], data.y.notna().mean()
    )


def test_bounds_on_a_difference_contain_the_truth_and_are_attained():
    data = trial().assign(y=lambda d: 2 + 5 * d.y, full=lambda d: 2 + 5 * d.full)
    result = smm.bounds("y ~ arm", data, limits=(0, 10), reference="b")
    a, b = data.query("arm == 'a'"), data.query("arm == 'b'")
    row = result.to_frame().loc["mean[a] - mean[b]"]
    assert row.lower < a.full.mean() - b.full.mean() < row.upper
    assert row.lower == pytest.approx(a.y.fillna(0).mean() - b.y.fillna(10).mean())
    assert row.upper_se == pytest.approx(np.hypot(a.y.fillna(10).sem(), b.y.fillna(0).sem()))
    assert "mean of the missing" in str(result)
    assert len(result.plot().axes[0].get_yticks()) == 3
    assert len(result.plot_implied().axes[0].lines) == 3


def test_the_critical_value_runs_from_two_sided_to_one_sided():
    values = imbens_manski(np.array([0, 0.5, 50]), 0.05)
    np.testing.assert_allclose(values[[0, 2]], norm.ppf([0.975, 0.95]))
    assert norm.cdf(values[1] + 0.5) - norm.cdf(-values[1]) == pytest.approx(0.95)
    data = trial()
    half = norm.ppf(0.975) * data.full.sem()
    np.testing.assert_allclose(
        smm.bounds("full", data).conf_int().iloc[0], data.full.mean() + np.array([-half, half])
    )


def test_weights_clusters_and_codings_agree():
    data = trial().assign(id=np.arange(400), w=np.arange(400) % 3)
    weighted = smm.bounds("y ~ arm", data.reindex(range(410)), weights="w")
    repeated = data.loc[data.index.repeat(data.w)].assign(y=lambda d: d.y.map({0: "no", 1: "yes"}))
    clustered = smm.bounds("y ~ arm", repeated, groups="id")
    pd.testing.assert_frame_equal(weighted.to_frame().iloc[:, :5], clustered.to_frame().iloc[:, :5])


def test_requests_without_bounds_are_refused():
    data = trial()
    with pytest.raises(IdentificationError, match="limits="):
        smm.bounds("I(y + 1)", data)
    with pytest.raises(DataError, match="outside limits"):
        smm.bounds("y", data, limits=(0, 0.5))
    with pytest.raises(DataError, match="'arm' is missing"):
        smm.bounds("y ~ arm", data.assign(arm=data.arm.mask(data.index < 9)))
    with pytest.raises(FormulaError, match="one grouping variable"):
        smm.bounds("y ~ arm + full", data)
