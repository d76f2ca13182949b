import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

from smmissing.errors import DataError
from smmissing.numerics.families import resolve_family

F, L = sm.families, sm.families.links
BINARY_LINKS = [L.Logit, L.Probit, L.CLogLog, L.LogLog, L.Cauchy, L.Log, L.LogC, L.Identity]
FAMILIES = [
    *(F.Binomial(link(), check_link=False) for link in BINARY_LINKS),
    F.Binomial(L.CDFLink(stats.logistic)),
    *(F.Gaussian(link()) for link in (L.Identity, L.Log, L.InversePower)),
    *(F.Poisson(link()) for link in (L.Log, L.Sqrt, L.Identity)),
    *(F.Gamma(link, check_link=False) for link in (L.Log(), L.InversePower(), L.Power(0.3))),
    *(F.InverseGaussian(link()) for link in (L.InverseSquared, L.Log)),
    *(F.NegativeBinomial(link, alpha=0.6) for link in (L.Log(), L.NegativeBinomial(0.6))),
]
MU, H = np.array([0.15, 0.4, 0.6, 0.9]), 1e-5


def slope(function, at):
    return (function(at + H) - function(at - H)) / (2 * H)


@pytest.mark.parametrize("theirs", FAMILIES, ids=lambda f: type(f).__name__ + type(f.link).__name__)
def test_kernels_match_statsmodels_and_their_numerical_derivatives(theirs):
    family = pickle.loads(pickle.dumps(resolve_family(theirs)))
    y = np.array([0.0, 1, 1, 0]) if family.discrete else np.array([0.3, 0.2, 1.4, 0.8])
    eta, scale, link = theirs.link(MU), 0.7 if family.has_dispersion else 1.0, family.link
    close = {"rtol": 1e-5, "atol": 1e-7}
    assert_allclose(link.apply(MU), eta, **close)
    assert_allclose(family.mean(eta), MU, **close)
    assert_allclose(family.variance(MU), theirs.variance(MU), **close)
    assert_allclose(link.derivative(eta), slope(link.mean, eta), **close)
    assert_allclose(link.second_derivative(eta), slope(link.derivative, eta), **close)
    assert_allclose(family.log_density(y, eta, scale), theirs.loglike_obs(y, MU, scale=scale), **close)
    assert_allclose(family.score(y, eta), slope(lambda e: family.log_density(y, e), eta), **close)
    assert_allclose(family.curvature(y, eta), -slope(lambda e: family.score(y, e), eta), **close)
    assert_allclose(family.fisher(eta), theirs.weights(MU), **close)
    apart = family.log_density(y, eta, scale), family.score(y, eta), family.curvature(y, eta)
    for together, alone in zip(family.expansion(y, eta, scale), apart, strict=True):
        assert_allclose(together, alone, **close)


@pytest.mark.parametrize("name", ["gaussian", "gamma", "inverse_gaussian", "negative_binomial"])
def test_dispersion_derivatives(name):
    family = resolve_family(name)
    y, eta, at = np.array([1.0, 2, 5, 1]), family.link.apply(3 * MU), np.log(0.6)

    def call(method, log_value, eta=eta):
        if family.estimates_alpha:
            return getattr(family.with_alpha(np.exp(log_value)), method)(y, eta)
        return getattr(family, method)(y, eta, np.exp(log_value))

    assert_allclose(call("dispersion_score", at), slope(lambda v: call("log_density", v), at), 1e-6)
    assert_allclose(call("dispersion_curvature", at), -slope(lambda v: call("dispersion_score", v), at), 1e-6)
    assert_allclose(
        call("dispersion_cross", at), -slope(lambda e: call("dispersion_score", at, e), eta), 1e-6
    )


def test_quantiles_match_scipy():
    rng = np.random.default_rng(0)
    u, mu = rng.random(500), np.exp(rng.normal(1, 3, 500))
    expected = {
        "gaussian": stats.norm.ppf(u, mu, 0.5),
        "poisson": stats.poisson.ppf(u, mu),
        "gamma": stats.gamma.ppf(u, 4, scale=mu / 4),
        "negative_binomial": stats.nbinom.ppf(u, 1, 1 / (1 + mu)),
    }
    for name, values in expected.items():
        family = resolve_family(name)
        assert_allclose(family.quantile(u, family.link.apply(mu), 0.25), values, 1e-8)
    grid = (np.arange(2000) + 0.5) / 2000
    draws = resolve_family("inverse_gaussian").quantile(grid, 0.25, 0.1)
    assert_allclose([draws.mean(), draws.var()], [2, 0.8], 0.01)
    assert resolve_family("binomial").quantile(grid, special.logit(0.3)).mean() == pytest.approx(0.3)


def test_tails_stay_accurate_and_invalid_means_are_impossible():
    far = np.array([12.0, 40.0])
    probit, cloglog = (resolve_family(F.Binomial(link())) for link in (L.Probit, L.CLogLog))
    assert_allclose(probit.log_density(0.0, far), special.log_ndtr(-far))
    assert_allclose(probit.score(0.0, far), -np.exp(stats.norm.logpdf(far) - special.log_ndtr(-far)))
    assert_allclose(cloglog.log_density(0.0, far), -np.exp(far))
    assert_allclose(cloglog.log_density(1.0, -far), -far, 1e-6)
    assert resolve_family("binomial").log_density(0.0, 800.0) == -800
    extreme = resolve_family("binomial").expansion(np.array([0.0, 1, 1]), np.array([800.0, -800, 800]))
    assert_allclose(extreme, [[-800, -800, 0], [-1, 1, 0], [0, 0, 0]], atol=1e-12)
    assert resolve_family("gamma").log_density(1.0, -0.5) == -np.inf
    assert resolve_family(F.Binomial(L.Log())).log_density(1.0, 0.5) == -np.inf


def test_names_and_fixed_alpha():
    assert resolve_family("Negative Binomial").estimates_alpha
    assert not resolve_family(F.NegativeBinomial(alpha=2)).estimates_alpha
    assert resolve_family("poisson") == resolve_family(F.Poisson()) != resolve_family(F.Gamma(L.Log()))
    with pytest.raises(DataError, match="Unknown family"):
        resolve_family(F.Tweedie())
