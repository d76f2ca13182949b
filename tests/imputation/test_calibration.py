"""Calibration of imputations to the analysis, against the fit to the full data."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import smmissing as smm
from smmissing.imputation import calibration, calibrator, pooling
from smmissing.numerics.tilting import tilted_chances


def is_calibrated(result):
    return "Calibration" in result.description.helpers


def three_way(n=3000):
    """A product of three variables, which no candidate model has; y is missing by two of them."""
    rng = np.random.default_rng(0)
    x, z, w = rng.normal(size=(3, n))
    full = pd.DataFrame({"x": x, "z": z, "w": w, "y": x * z * (w > 0) * np.sign(x) + rng.normal(size=n) / 2})
    full["weight"], full["site"] = rng.uniform(0.5, 2, n), np.arange(n) % 100
    return full, full.assign(y=full.y.mask(rng.random(n) < expit(z + w - 0.5)))


def test_tilted_chances_move_the_weighted_sum_by_the_change():
    rng = np.random.default_rng(0)
    scores, weights, change = (
        rng.normal(size=(4, 500, 3)) * [1, 100, 0],
        rng.uniform(1, 2, 500),
        [40, -900, 0],
    )
    chances = tilted_chances(scores, weights, np.array(change, dtype=float))
    moved = np.einsum("kr,r,kre->e", chances - 1 / 4, weights, scores)
    np.testing.assert_allclose(moved, change, rtol=0.02)
    np.testing.assert_allclose(tilted_chances(scores, weights, np.zeros(3)), 1 / 4)


def product_equations(frame, theta):
    design = np.array([np.ones(len(frame)), frame.x, frame.z, frame.x * frame.z])
    return design * (frame.y.to_numpy() - theta @ design)


def product_data(n=3000):
    rng = np.random.default_rng(1)
    x, z, noise = rng.normal(size=(3, n))
    full = pd.DataFrame({"x": x, "z": z, "y": x + z + x * z + noise})
    return full, full.assign(x=full.x.mask(rng.random(n) < expit(0.4 * full.y - 0.8)))


@pytest.mark.parametrize("design", [{}, {"weights": "weight"}, {"groups": "site"}])
def test_calibration_removes_the_bias_of_a_wrong_outcome_model(design, monkeypatch):
    full, data = three_way()
    target, model = smm.glm("y ~ z + w", full, **design).fit("cc"), smm.glm("y ~ z + w", data, **design)
    monkeypatch.setattr("smmissing.joint.choice.score_tests.needed_terms", lambda *arguments: [])
    result = model.fit(m=12, rng=0)
    assert is_calibrated(result)
    assert ((result.params - target.params).abs() < 2.2 * result.bse).all()
    monkeypatch.setattr(pooling, "calibrate", lambda *arguments: None)
    plain = model.fit(m=12, rng=0)
    assert ((plain.params - target.params).abs() / plain.bse).max() > 3


def test_own_equations_keep_a_product_unless_every_model_is_named():
    full, data = product_data()
    target = smm.glm("y ~ x * z", full).fit("cc").params["x:z"]
    model = smm.estimating_equations(product_equations, data, start=np.zeros(4), variables=["y", "x", "z"])
    result, named = model.fit(m=8, rng=0), model.fit(m=8, rng=0, models={"x": "y + z"})
    assert result.params.iloc[3] == pytest.approx(target, abs=0.08)
    assert not is_calibrated(named)
    assert named.params.iloc[3] < target - 0.15


def test_calibrated_imputations_are_possible_and_can_be_shifted_and_resampled(monkeypatch):
    monkeypatch.setattr("smmissing.joint.choice.score_tests.needed_terms", lambda *arguments: [])
    data = three_way(1500)[1]
    model = smm.glm("y ~ z + w", data.assign(y=data.y.round(1)))
    result = model.fit(m=8, rng=0)
    assert is_calibrated(result)
    first = result.imputations[0].y
    assert first.equals(first.round(1))
    shifted = model.fit(m=8, rng=0, delta={"y": 1}).imputations[0].y
    np.testing.assert_allclose(shifted - first, data.y.isna(), atol=1e-9)
    resampled = model.fit(cov_type="bootstrap", resamples=25, rng=0)
    assert ((resampled.params - result.params).abs() < result.bse).all()


def test_a_right_model_is_left_alone_when_one_gap_depends_on_another_incomplete_column():
    moved = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        a, b, noise = rng.multivariate_normal([0, 0, 0], [[1, 0.7, 0], [0.7, 1, 0], [0, 0, 1]], 1500).T
        lacks_a = rng.random(1500) < 0.3
        data = pd.DataFrame({"y": a + b + noise, "a": np.where(lacks_a, np.nan, a), "b": b})
        data.loc[~lacks_a & (rng.random(1500) < expit(2 * a - 1)), "b"] = np.nan
        model = smm.glm("y ~ a + b", data)
        result, exact = model.fit(m=12, rng=0), model.fit("ml", models={"a": "1", "b": "a"})
        moved.append((result.params - exact.params) / exact.bse)
    assert np.abs(np.mean(moved, axis=0)).max() < 0.4


def test_large_data_are_calibrated_in_parts_to_the_same_effect(monkeypatch):
    monkeypatch.setattr("smmissing.joint.choice.score_tests.needed_terms", lambda *arguments: [])
    model = smm.glm("y ~ z + w", three_way()[1])
    whole = model.fit(m=20, rng=0)
    monkeypatch.setattr(calibrator, "_ROWS_IN_PART", 400)
    monkeypatch.setattr(calibration, "_MANY_ROWS", 1000)
    for module in (calibration, calibrator):
        monkeypatch.setattr(module, "STACKED_ROWS", 100)
    parts = model.fit(m=20, rng=0)
    assert is_calibrated(parts)
    assert ((parts.params - whole.params).abs() < 0.6 * whole.bse).all()


@pytest.mark.parametrize(("term", "is_sampled"), [("z", True), ("rare", False)])
def test_a_small_gap_is_closed_in_a_sample_of_rows_unless_it_falls_on_a_few(term, is_sampled):
    rng, n = np.random.default_rng(0), 12_000
    data = pd.DataFrame({"site": np.arange(n) // 8, "z": rng.normal(size=n), "rare": np.arange(n) % 401 == 0})
    y = data.z * rng.normal(1, 0.4, n // 8)[data.site] + rng.normal(size=n)
    data = data.assign(rare=data.rare * 1.0, y=y.mask(rng.random(n) < 0.5))
    result = smm.ols("y ~ z + rare | site", data, groups="site").fit(m=20, rng=0)
    own, draws = result.unpooled.calibration.calibrator, result.unpooled.run.draws
    # Scores are minus the influences on the slopes.
    change = -0.7 * result.bse * (result.bse.index == term)
    moved = [own.moved(draw, change.to_numpy(), rng) for draw in draws * 2]
    after = np.mean(
        [own.scorer.analyse.fit(own.model.fill(each.state.cells)).params for each in moved], axis=0
    )
    np.testing.assert_allclose((after - result.params + change) / result.bse, 0, atol=0.25)
    changed = np.mean(
        [new.state.cells["y"] != old.state.cells["y"] for new, old in zip(moved, draws * 2, strict=True)]
    )
    assert (changed < 0.5) == is_sampled


@pytest.mark.parametrize(("family", "tolerance"), [("gaussian", 1e-8), ("poisson", 0.05)])
def test_profiled_scores_are_the_change_in_the_score_with_the_dummies_refitted(family, tolerance):
    rng, level = np.random.default_rng(0), np.arange(120) // 4
    x, weights = rng.normal(size=120), rng.uniform(0.5, 2, 120)
    data = pd.DataFrame({"level": level, "x": x, "y": rng.poisson(np.exp(2 + 0.3 * x)), "w": weights})
    fit = smm.glm("y ~ C(level) + x", data, family, weights="w").analysis().fit_completed({})
    slope, row = fit.params[-1], np.array([7])
    to_influence = np.linalg.solve(fit.fitted.at(fit.theta).jacobian(fit.weights), fit.transform[-1:].T)
    # Scaled so that it gives the slope's own score.
    scores = fit.profiled([level], to_influence / (fit.transform[-1] @ to_influence))
    change = fit.weights[7] * (scores(row, {"x": x[row] + 0.5}) - scores(row, {"x": x[row]})).item()

    x[7] += 0.5
    law = sm.families.Gaussian() if family == "gaussian" else sm.families.Poisson()
    means = sm.GLM(data.y, np.eye(30)[level], law, offset=slope * x, var_weights=weights).fit().mu
    assert change == pytest.approx(fit.weights * x @ (data.y - means), rel=tolerance)
