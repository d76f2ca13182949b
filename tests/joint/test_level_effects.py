"""Long chains on random intercepts."""

import numpy as np
import pandas as pd
import pytest

from tests.joint.test_group_moves import sampler_for


def chain(sampler, read, sweeps):
    rng, draws = np.random.default_rng(0), []
    with np.errstate(all="ignore"):
        for _ in range(sweeps):
            sampler.sweep(rng)
            draws.append(read())
    return np.array(draws)


@pytest.mark.parametrize("effect_sd", [0.15, 1.0])
def test_a_normal_hierarchy_has_its_exact_posterior(effect_sd):
    rng, clusters, size = np.random.default_rng(1), 30, 4
    x = rng.normal(size=(clusters, 1)) + rng.normal(size=(clusters, size))
    y = 0.5 * x + rng.normal(0, effect_sd, (clusters, 1)) + rng.normal(size=x.shape)
    data = pd.DataFrame({"cluster": np.arange(x.size) // size, "x": x.ravel(), "y": y.ravel()})
    # One more row in each cluster lacks y, and leaves the cluster's mean of x as it was.
    data = pd.concat([data, pd.DataFrame({"cluster": range(clusters), "x": x.mean(axis=1), "y": np.nan})])
    sampler = sampler_for("y ~ x", data, groups="cluster")
    (block,), effects = sampler.blocks, sampler.intercepts[0].effects
    assert block.law.is_plain
    draws = chain(sampler, lambda: (effects.sd[0], np.exp(block.params[-1])), 3000)

    # With the means of x as regressors, the sums of squares within and between clusters are independent.
    y = block.law.scale.forward(y.ravel())[0].reshape(x.shape)
    within = np.polyfit(*((v - v.mean(axis=1, keepdims=True)).ravel() for v in (x, y)), 1, full=True)[1]
    between = np.polyfit(x.mean(axis=1), y.mean(axis=1), 1, full=True)[1]
    taus, sigmas = np.meshgrid(np.linspace(0.002, 2, 500), np.linspace(0.3, 1.5, 300))
    of_mean = taus**2 + sigmas**2 / size
    log_mass = -(x.size - clusters) * np.log(sigmas) - within / sigmas**2 / 2
    log_mass -= ((clusters - 2) * np.log(of_mean) + between / of_mean) / 2
    mass = np.exp(log_mass - log_mass.max())
    for drawn, grid in zip(draws.T, (taus, sigmas), strict=True):
        mean = np.average(grid, weights=mass)
        spread = np.sqrt(np.average((grid - mean) ** 2, weights=mass))
        assert (drawn.mean(), drawn.std()) == pytest.approx((mean, spread), abs=0.15 * spread)


@pytest.mark.parametrize("seed", range(3))
def test_clusters_that_do_not_differ_give_no_wild_draw(seed):
    """Effects near zero have steep regressions on each other, which must not outlast a change of scale."""
    rng = np.random.default_rng(seed)
    x, w, error = rng.normal(size=(3, 150))
    data = pd.DataFrame({"cluster": np.arange(150) // 5, "x": x, "w": w, "y": 0.5 * x + 0.3 * w + error})
    data[["x", "w"]] = data[["x", "w"]].mask(rng.random((150, 2)) < 0.25)
    sampler = sampler_for("y ~ x + w", data, groups="cluster")
    log_sds = chain(sampler, lambda: [block.params[-1] for block in sampler.blocks], 1500)
    assert ((log_sds.max(axis=0) - log_sds.mean(axis=0)) / log_sds.std(axis=0)).max() < 5
