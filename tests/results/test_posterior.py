import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm
from smmissing.errors import ConvergenceWarning
from smmissing.numerics.gibbs import run_chains
from smmissing.parallel import map_seeded, resolve_seed
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Description

DESCRIPTION = Description(title="Test", method="bayes")


def test_predictions_summarise_the_draws():
    draws = np.random.default_rng(0).normal([0.5, 1], 0.8, (4, 500, 2))
    problem = smm.glm("y ~ x", {"y": [0, 1, 0, 1], "x": [1, 2, 3, 4]}, family="binomial").analysis()
    result = PosteriorResults(["Intercept", "x"], draws, DESCRIPTION, priors={}, predictor=problem.predictor)
    new, means = pd.DataFrame({"x": [np.nan, 2]}), expit(draws @ [1, 2]).ravel()
    frame = result.get_prediction(new).summary_frame()
    np.testing.assert_allclose(
        frame.iloc[1], [means.mean(), means.std(ddof=1), *np.quantile(means, [0.025, 0.975])]
    )
    np.testing.assert_allclose(result.predict(new), [np.nan, means.mean()])
    np.testing.assert_allclose(result.get_prediction(new).draws.iloc[1], means)


def test_chains_in_different_places_are_not_mixed():
    draws = np.random.default_rng(0).normal(size=(4, 500, 2))
    draws[0, :, 1] += 1
    with pytest.warns(ConvergenceWarning, match="not mixed for b:"):
        result = PosteriorResults(["a", "b"], draws, DESCRIPTION, priors={})
    assert result.rhat["a"] < 1.01 < result.rhat["b"]


def test_a_sticky_chain_runs_on_until_it_has_mixed():
    sample = run_chains(
        lambda x, rng: 0.95 * x + np.sqrt(1 - 0.95**2) * rng.normal(size=1),
        lambda rng: 5 * rng.normal(size=1),
        resolve_seed(0)[0],
        draws=500,
        chains=4,
        n_jobs=None,
        progress=False,
    )
    assert sample.mixing.mixed and sample.thinning > 1 and sample.draws.shape == (4, 500, 1)
    assert sample.draws.std() == pytest.approx(1, abs=0.1)


def test_seeded_tasks_do_not_depend_on_the_workers():
    seeds, seed = resolve_seed(np.random.default_rng(0))
    serial = map_seeded(lambda task, rng: task + rng.random(), range(4), seeds)
    assert serial == map_seeded(
        lambda task, rng: task + rng.random(), range(4), resolve_seed(seed)[0], n_jobs=2
    )
    assert len({value % 1 for value in serial}) == 4
