"""The step that integrates random effects out, against the posterior of a normal hierarchy on a grid."""

import numpy as np
import pytest
from scipy import stats

from smmissing.joint.sampling.collapsed import NormalLevels


@pytest.mark.parametrize(("count", "true_sd"), [(12, 1.0), (60, 0.1)])
def test_the_sd_and_slope_have_their_exact_posterior(count, true_sd):
    rng = np.random.default_rng(count)
    curvature, z = rng.uniform(1, 6, count), rng.normal(size=count)
    estimates = 0.7 * z + rng.normal(0, np.sqrt(true_sd**2 + 1 / curvature))
    sds, slopes = np.meshgrid(np.linspace(0.005, 3.995, 400), np.linspace(-2, 3, 300))
    spreads = np.sqrt(sds[..., None] ** 2 + 1 / curvature)
    mass = np.exp(stats.norm.logpdf(estimates, slopes[..., None] * z, spreads).sum(axis=-1))
    mass *= stats.norm.pdf(slopes, 0.5, 0.5)

    levels = NormalLevels(curvature * estimates, curvature, z[None], np.array([2.0]), np.array([[4.0]]))
    draws = [(0.0, 1.0)]
    for _ in range(3000):
        slope, sd = levels.step(draws[-1][1], (0, 4), rng)
        draws.append((slope[0], sd))
    for drawn, grid in zip(np.transpose(draws[20:]), (slopes, sds), strict=True):
        mean = np.average(grid, weights=mass)
        spread = np.sqrt(np.average((grid - mean) ** 2, weights=mass))
        assert (drawn.mean(), drawn.std()) == pytest.approx((mean, spread), abs=0.12 * spread)
