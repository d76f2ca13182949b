"""Clustered errors after imputation, when clusters differ in ways that the imputation model leaves out."""

import numpy as np
import pandas as pd
import pytest

import smmissing as smm
from smmissing.data.sampling import Sampling
from smmissing.imputation.score_variance import Hidden, root_of_shortfall, variance_and_shortfall


@pytest.mark.parametrize(("common_sd", "own_sd"), [(0, 1), (0.5, 1), (0, 2)])
def test_the_shortfall_is_what_weighting_would_add_to_rubins_variance(common_sd, own_sd):
    """The model takes the scores to be independent and standard normal."""
    rng, clusters, size, share = np.random.default_rng(0), 40_000, 6, 0.3
    groups = np.arange(clusters * size) // size
    true = rng.normal(0, common_sd, clusters)[groups] + rng.normal(0, own_sd, len(groups))
    is_seen = rng.random(len(groups)) > share
    completed = np.where(is_seen, true, rng.normal(size=len(groups)))
    rows = np.flatnonzero(is_seen & (rng.random(len(groups)) < 0.6))
    losses = (true[rows] - rng.normal(size=(3, len(rows))))[..., None]
    hidden = Hidden(rows, np.full(len(rows), share / (1 - share)), np.full(len(rows), 0.6), losses)
    within, shortfall = variance_and_shortfall(
        Sampling(len(groups), None, groups), completed[:, None], hidden
    )

    between = len(groups) * share / (1 - share)
    weighted = np.square(np.bincount(groups, true * is_seen / (1 - share))).sum()
    assert (within + between + shortfall).item() == pytest.approx(weighted, rel=0.02)


def test_only_a_material_shortfall_is_kept():
    axes = np.random.default_rng(0).normal(size=(3, 3))
    root = root_of_shortfall(axes @ axes.T, axes * [-0.2, 0.25, 1.0] @ axes.T, 500)
    np.testing.assert_allclose(root @ root.T, axes * [0, 0, 0.8] @ axes.T, atol=1e-9)


def trending_panel(units, periods=8):
    """Each unit has its own trend in x and in the error."""
    rng, (unit, period) = np.random.default_rng(0), np.divmod(np.arange(units * periods), periods)
    x, error = rng.normal(size=(2, units))[:, unit] * (period - 3.5) + rng.normal(size=(2, len(unit)))
    full = pd.DataFrame({"unit": unit, "period": period, "x": x, "y": 0.3 * x + error})
    return full, full.assign(x=full.x.mask(rng.random(len(full)) < 0.4))


@pytest.mark.parametrize(
    ("formula", "units"), [("y ~ x | unit + period", 300), ("y ~ x | unit", 3000), ("y ~ x + C(unit)", 100)]
)
def test_imputing_does_not_shrink_a_clustered_error(formula, units):
    full, holed = trending_panel(units)
    result = smm.ols(formula, holed, groups="unit").fit(m=40, rng=0)
    expected = smm.ols(formula, full, groups="unit").fit("cc")
    assert 0.95 < result.bse["x"] / expected.bse["x"] < 1.35
    assert result.params["x"] == pytest.approx(expected.params["x"], abs=1.5 * expected.bse["x"])


def test_the_exported_imputations_carry_that_variance():
    result = smm.ols("y ~ x | unit", trending_panel(200)[1], groups="unit").fit(m=10, rng=0)
    by_hand = smm.ols("y ~ x | unit", result.imputations, groups="unit").fit()
    np.testing.assert_allclose(by_hand.bse, result.bse)
