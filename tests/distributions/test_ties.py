"""Imputing under several laws when the data cannot choose between them."""

from types import SimpleNamespace

import numpy as np
import pytest

import smmissing as smm
from smmissing.joint.choice.comparison import Standings
from tests.validation.cells import DESIGNS
from tests.validation.shapes import SHAPES
from tests.validation.study import draw_sample


def entrant(name):
    return SimpleNamespace(name=name, params=[], factor=SimpleNamespace(law=None, describe=lambda: name))


@pytest.mark.parametrize(
    ("margins", "leader", "runners_up"),
    [
        ({"b": -20}, "a", ""),
        ({"b": -2}, "a", "b"),
        ({"b": -0.1}, "a", "bb"),
        ({"b": 2}, "b", "a"),
        ({"b": -1, "c": -1.2}, "a", "bc"),
        ({"b": -0.1, "c": 20}, "c", ""),
        ({"a": -0.1}, "a", ""),
    ],
)
def test_chains_are_shared_by_nearness_to_the_leader(margins, leader, runners_up):
    standings = Standings(entrant("a"))
    for name, margin in margins.items():
        standings = standings.challenged(entrant(name), margin)
    assert standings.leader.name == leader
    assert "".join(each.name for each in standings.runners_up(4)) == runners_up


def model_of(name, rows, seed):
    shape = SHAPES[name]
    return smm.glm(shape.formula, shape.sample(rows, seed)[1])


@pytest.fixture(scope="module")
def tied():
    return model_of("drinks a week, linear", 500, 4)


def test_a_near_tie_is_printed_and_lies_between_its_laws(tied):
    result = tied.fit(rng=0, m=200)
    assert "negative binomial" in result.description.helpers["Model for x"]
    assert "lognormal count, given z, in 2 of the 4 chains" in result.description.helpers["Near tie for x"]
    slopes = result.rubin.params[:, 1].reshape(-1, 4).mean(axis=0)
    alone = tied.fit(rng=0, m=100, models={"x": smm.covariate("z", law="hurdle")})
    assert slopes[:2].mean() == pytest.approx(alone.params["x"], abs=0.25 * alone.bse["x"])
    assert slopes[2:].max() < result.params["x"] < slopes[:2].min()
    assert result.bse["x"] > alone.bse["x"]
    assert "Near tie for x" not in alone.description.helpers


def test_tied_imputations_are_possible_and_can_be_shifted_and_bootstrapped(tied):
    result = tied.fit(rng=0, m=8)
    for frame, shifted in zip(result.imputations, result.shifted({"x": 2}).imputations, strict=True):
        assert (frame.x % 1 == 0).all() and frame.x.min() == 0
        assert set(shifted.x - frame.x) == {0, 2}
    resampled = tied.fit(rng=0, cov_type="bootstrap", resamples=60)
    np.testing.assert_allclose(resampled.bse, result.bse, rtol=0.35)


@pytest.mark.parametrize(
    ("name", "rows"), [("drinks a week, linear", 4000), ("score out of ten, square", 500)]
)
def test_large_samples_and_scores_keep_one_law(name, rows):
    assert "Near tie for x" not in model_of(name, rows, 0).fit(rng=0, m=4).description.helpers


def test_rivals_with_other_terms_may_impute_a_variable_that_nothing_reads():
    data = draw_sample("equations", 200, 111)
    result = DESIGNS["equations"].model(data.observed).fit("mi", rng=111)
    helpers = result.description.helpers
    terms, rivals = (helpers[f"{line} for y"].split("given")[1] for line in ("Model", "Near tie"))
    assert terms not in rivals.split(",")
    assert result.params["mean"] == pytest.approx(data.full.y.mean(), abs=2 * result.bse["mean"])
    assert result.imputations.rhat.max() < 1.4
