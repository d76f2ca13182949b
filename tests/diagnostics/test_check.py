"""Hiding more values to check a fit."""

import doctest

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm
from smmissing.diagnostics.check import Amputation
from smmissing.results.postestimation import Postestimation

rng, N = np.random.default_rng(0), 1500
X = rng.normal(size=N)
FULL = pd.DataFrame({"x": X, "y": rng.poisson(np.exp(1 + 0.4 * X) * rng.gamma(1, size=N))})
HOLED = FULL.assign(x=FULL.x.mask(rng.random(N) < expit(-2 + np.log1p(FULL.y))))
MODEL = smm.poisson("y ~ x", HOLED)


def test_hidden_values_follow_the_real_gaps_and_ignore_their_own_size():
    amputation, seen = Amputation.of(HOLED, rng), HOLED.dropna()
    hidden = np.mean([amputation.apply(HOLED, rng).x.isna()[seen.index] for _ in range(50)], axis=0)
    for rows in (seen.y < 2, seen.y > 5):
        assert hidden[rows].mean() == pytest.approx(expit(-2 + np.log1p(seen.y[rows])).mean(), abs=0.07)
    assert abs(smm.ols("h ~ x + C(y.clip(0, 12))", seen.assign(h=hidden)).fit("cc").params["x"]) < 0.02


def test_a_poor_named_model_is_flagged_in_the_direction_of_its_bias():
    """The counts are overdispersed, so imputing under the Poisson likelihood overstates the slope."""
    poor = MODEL.fit(models={"x": smm.covariate("1", law="normal")}, m=10, rng=0)
    found = poor.check(repeats=10, rng=0)
    assert "x" in found.flagged and "likely to bias" in str(found)
    assert found.shift["x"] > 0 and poor.params["x"] > smm.poisson("y ~ x", FULL).fit("cc").params["x"] + 0.1
    assert found.to_frame()["cc"].equals(MODEL.fit("cc").params)


def test_complete_cases_are_flagged_and_weighting_is_not():
    assert "Intercept" in MODEL.fit("cc").check(rng=0).flagged
    found = MODEL.fit("ipw").check(rng=0)
    assert not found.flagged and "cannot test whether values are missing at random" in str(found)


def test_a_fit_that_cannot_be_checked_says_why():
    with pytest.raises(smm.DataError, match="nothing to check"):
        smm.poisson("y ~ x", FULL).fit("cc").check()
    with pytest.raises(TypeError, match="delta"):
        MODEL.fit("ipw", delta={"x": 0.1}).check()
    with pytest.raises(TypeError, match="repeats a fit"):
        smm.pool([1.0, 1.2], [0.1, 0.1]).check()


def test_examples_in_the_docstrings():
    outcomes = [doctest.DocTestRunner().run(each) for each in doctest.DocTestFinder().find(Postestimation)]
    assert sum(each.attempted for each in outcomes) and not any(each.failed for each in outcomes)
