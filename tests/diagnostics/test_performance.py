"""Measures of prediction, their optimism, and plots of predictions."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.metrics import brier_score_loss, r2_score, roc_auc_score

import smmissing as smm

PBC = smm.datasets.load("pbc").assign(death=lambda d: d.status == 2)
MODEL = smm.logit("death ~ age + sex + np.log(copper)", PBC)
IMPUTED = MODEL.fit(m=4, rng=0)


def test_each_completed_data_set_agrees_with_scikit_learn():
    found = IMPUTED.performance(resamples=0)
    for frame, (_, row) in zip(IMPUTED.imputations, found.each.iterrows(), strict=True):
        risk = IMPUTED.predict(frame)
        assert row["AUC"] == pytest.approx(roc_auc_score(frame.death, risk))
        assert row["Brier score"] == pytest.approx(brier_score_loss(frame.death, risk))


def test_the_calibration_plot_has_the_tenths_of_the_predictions():
    result = MODEL.fit("cc")
    expected = PBC.death.groupby(pd.qcut(result.predict(), 10), observed=True).mean()
    assert_allclose(result.performance(0).plot().axes[0].lines[-1].get_ydata(), expected)
    plt.close("all")


def test_weights_and_ties_agree_with_scikit_learn():
    result, seen = smm.logit("death ~ sex + ascites", PBC).fit("ipw"), PBC.dropna(subset="ascites")
    expected = roc_auc_score(seen.death, result.predict(seen), sample_weight=result.weights[seen.index])
    assert result.performance(0).apparent["AUC"] == pytest.approx(expected)
    result, seen = smm.poisson("copper ~ age + bili", PBC).fit("cc"), PBC.dropna(subset="copper")
    assert result.performance(0).apparent["R-squared"] == pytest.approx(
        r2_score(seen.copper, result.predict(seen))
    )


def test_the_correction_finds_the_performance_on_new_rows():
    rng, errors = np.random.default_rng(0), []
    rows = pd.DataFrame(rng.normal(size=(12000, 12))).add_prefix("x")
    formula, rows = "y ~ " + " + ".join(rows), rows.assign(y=rng.random(12000) < expit(rows.x0))
    for start in range(0, 6000, 200):
        result = smm.logit(formula, rows[start : start + 200]).fit("cc")
        found, truth = (
            result.performance(10, rng=0),
            roc_auc_score(rows.y[6000:], result.predict(rows[6000:])),
        )
        errors.append([found.apparent["AUC"] - truth, found.corrected["AUC"] - truth])
    apparent, corrected = np.mean(errors, axis=0)
    assert apparent > 0.05 and abs(corrected) < 0.03


def test_the_bootstrap_repeats_the_imputation():
    frame = IMPUTED.performance(10, rng=0).to_frame()
    assert (frame.conf_low < frame.corrected).all() and (frame.corrected < frame.conf_high).all()
    given = smm.logit("death ~ age + sex + np.log(copper)", IMPUTED.imputations).fit()
    assert_allclose(given.performance(0).apparent, frame.apparent, atol=1e-4)
    with pytest.raises(TypeError, match="resamples=0"):
        given.performance()


def test_curves_are_the_predictive_margins():
    ax = IMPUTED.plot_margins("copper", by="sex", at={"copper": [20, 200]}).axes[0]
    for line, sex in zip(ax.lines, "fm", strict=True):
        assert line.get_label() == f"sex = {sex}"
        assert_allclose(line.get_ydata(), IMPUTED.get_margeff(at={"copper": [20, 200], "sex": sex}).params)
    ax = smm.ordinal("stage ~ age", PBC).fit("cc").plot_margins("age").axes[0]
    assert_allclose(sum(line.get_ydata() for line in ax.lines), 1)
    plt.close("all")
