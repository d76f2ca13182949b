import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import smmissing as smm


def trial(n, seed=0):
    """The effect is 1. Treatment draws in more responders, who have low outcomes."""
    rng = np.random.default_rng(seed)
    treated, old, (error, other) = rng.integers(2, size=n), rng.integers(2, size=n), rng.normal(size=(2, n))
    responds = 0.3 + 0.6 * treated + 0.8 * error + 0.6 * other > 0
    return pd.DataFrame(
        {"y": np.where(responds, treated + 3 * old + error, np.nan), "treated": treated, "old": old}
    )


def test_the_ends_are_trimmed_means():
    y = np.random.default_rng(0).normal(size=200)
    data = pd.DataFrame({"y": y, "treated": np.arange(200) < 100})
    data.loc[[*range(10), *range(100, 137)], "y"] = np.nan
    result, treated = smm.lee_bounds("y ~ treated", data), np.sort(y[10:100])
    expected = np.array([treated[:63].mean(), treated[-63:].mean()]) - y[137:].mean()
    assert_allclose([*result.lower, *result.upper], expected)
    assert result.trimmed == pytest.approx(0.3) and "share trimmed" in str(result)
    mirrored = smm.lee_bounds("y ~ treated", data, reference=True)
    assert_allclose(mirrored.conf_int(), -result.conf_int().to_numpy()[:, ::-1])


def test_ties_are_split():
    data = {"y": [1] * 6 + [0] * 4 + [1] * 4 + [0] * 4 + [None] * 2, "arm": ["b"] * 10 + ["a"] * 10}
    result = smm.lee_bounds("y ~ arm", data)
    assert_allclose([*result.lower, *result.upper], [4 / 8 - 0.5, 6 / 8 - 0.5], atol=1e-12)


@pytest.mark.parametrize("formula", ["y ~ treated", "y ~ treated + old"])
def test_errors_match_the_spread_over_trials(formula):
    frames = pd.concat([smm.lee_bounds(formula, trial(800, seed)).to_frame() for seed in range(100)])
    assert_allclose(frames[["lower_se", "upper_se"]].mean(), frames[["lower", "upper"]].std(), rtol=0.2)
    assert frames.lower.mean() < 1 < frames.upper.mean() and frames.mar.mean() < 0.85


def test_baseline_categories_narrow_the_bounds_and_weights_count_rows():
    data = trial(2000)
    wide, narrow = (smm.lee_bounds(formula, data) for formula in ("y ~ treated", "y ~ treated + old"))
    assert (wide.lower < narrow.lower).all() and (narrow.upper < wide.upper).all()
    weighted = smm.lee_bounds("y ~ treated", data, weights=1 + data.old)
    assert_allclose(
        weighted.upper, smm.lee_bounds("y ~ treated", pd.concat([data, data[data.old == 1]])).upper
    )


@pytest.mark.parametrize(
    "formula, message",
    [("y ~ 1", "two levels"), ("y ~ I(treated + old)", "two levels"), ("y ~ treated + rare", "coarser")],
)
def test_refusals(formula, message):
    with pytest.raises(smm.SmmissingError, match=message):
        smm.lee_bounds(formula, trial(200).assign(rare=np.arange(200) < 6))
