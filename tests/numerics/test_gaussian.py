import numpy as np
import pytest
from scipy.stats import multivariate_normal
from statsmodels.tools.numdiff import approx_fprime

from smmissing.errors import ConvergenceError
from smmissing.numerics import gaussian
from smmissing.numerics.em import FlatLikelihoodError, maximize
from smmissing.numerics.gaussian import GaussianSystem


def make(n=300, weighted=True):
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(n), rng.normal(size=n)]
    variables = rng.normal(size=(n, 4)) @ np.triu(np.full((4, 4), 0.6)) + 0.5 * design[:, [1]]
    variables[rng.random((n, 4)) < 0.3] = np.nan
    mask = np.tri(4, 6, 1, dtype=bool)
    mask[2, 1] = mask[3, 3] = False
    weights = rng.uniform(0.5, 2, n) if weighted else None
    system = GaussianSystem(design, variables, mask, weights)
    return system, design, variables, system.start() + 0.3 * rng.normal(size=mask.sum() + 4)


def moments(system, design, theta):
    coefficients, log_sd = system.unpack(theta)
    total = np.linalg.inv(np.eye(4) - coefficients[:, 2:])
    return design @ (total @ coefficients[:, :2]).T, total * np.exp(2 * log_sd) @ total.T


def row_loglikes(system, design, variables, theta):
    means, cov = moments(system, design, theta)
    out = np.zeros(len(design))
    for seen in np.unique(~np.isnan(variables), axis=0):
        rows = (np.isnan(variables) != seen).all(axis=1)
        if seen.any():
            out[rows] = multivariate_normal(cov=cov[seen][:, seen]).logpdf((variables - means)[rows][:, seen])
    return out * system.weights


@pytest.mark.parametrize("batch_entries", [1 << 21, 20])
def test_likelihood_and_derivatives_match_the_direct_ones(monkeypatch, batch_entries):
    monkeypatch.setattr(gaussian, "_BATCH_ENTRIES", batch_entries)
    system, design, variables, theta = make()
    assert system.loglike(theta) == pytest.approx(row_loglikes(system, design, variables, theta).sum())
    scores = approx_fprime(theta, lambda t: row_loglikes(system, design, variables, t), centered=True)
    np.testing.assert_allclose(system.scores(theta), scores, atol=1e-6)
    np.testing.assert_allclose(system.gradient(theta), scores.sum(axis=0), atol=1e-5)
    hessian = approx_fprime(theta, system.gradient, centered=True)
    np.testing.assert_allclose(system.information(theta), -hessian, atol=1e-4)


def test_conditional_law_is_the_normal_regression():
    system, design, variables, theta = make()
    means, cov = moments(system, design, theta)
    filled, covariances, pattern = system.conditional(theta)
    for i in range(20):
        lost = np.isnan(variables[i])
        slope = np.linalg.solve(cov[~lost][:, ~lost], cov[~lost]).T
        np.testing.assert_allclose(filled[i, 2:], means[i] + slope @ (variables[i] - means[i])[~lost])
        np.testing.assert_allclose(covariances[pattern[i]], cov - slope @ cov[~lost], atol=1e-12)


def test_em_never_lowers_the_likelihood_and_newton_finishes_it():
    system, _, _, theta = make()
    best = maximize(system, system.start())
    values = []
    for _ in range(150):
        values.append(system.loglike(theta))
        theta = system.em_step(theta)
    assert np.diff(values).min() > -1e-9
    assert np.diff(best.history).min() >= 0
    np.testing.assert_allclose(best.theta, theta, atol=1e-6)


def test_drawn_cross_products_have_the_moments_of_drawn_rows():
    system, _, _, theta = make(weighted=False)
    rng = np.random.default_rng(1)
    means, covariances, pattern = system.conditional(theta)
    values, vectors = np.linalg.eigh(covariances)
    roots = (vectors * np.sqrt(values.clip(0))[:, None])[pattern]
    rows = means[:, 2:] + np.einsum("nab,snb->sna", roots, rng.normal(size=(1000, len(means), 4)))
    direct = rows.transpose(0, 2, 1) @ rows
    drawn = np.array([system.draw_cross_product(system._quadratic(theta), rng)[2:, 2:] for _ in range(1000)])
    assert np.abs((drawn.mean(axis=0) - direct.mean(axis=0)) / direct.std(axis=0)).max() < 0.15
    np.testing.assert_allclose(drawn.std(axis=0), direct.std(axis=0), rtol=0.1)


def test_a_ridge_and_an_unbounded_likelihood_are_errors():
    values = np.random.default_rng(2).normal(size=(100, 2))
    apart = values.copy()
    apart[:50, 0] = apart[50:, 1] = np.nan
    system = GaussianSystem(np.ones((100, 1)), apart, np.tri(2, 3, dtype=bool))
    with pytest.raises(FlatLikelihoodError):
        maximize(system, system.start())
    system = GaussianSystem(np.ones((100, 1)), values[:, [0, 0]], np.tri(2, 3, dtype=bool))
    with pytest.raises(ConvergenceError):
        maximize(system, system.start())
