import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import smmissing as smm
from smmissing.numerics.families import resolve_family
from smmissing.numerics.newton import find_root, maximize
from smmissing.numerics.quadrature import gauss_hermite, sobol_normal
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.scaling import CollinearityError, whiten
from smmissing.numerics.separation import SeparationError

F, L = sm.families, sm.families.links
GAUSSIAN, LOGISTIC = resolve_family("gaussian"), resolve_family("binomial")
rng = np.random.default_rng(0)
N = 300
X = np.column_stack([np.ones(N), rng.normal(size=N), rng.random(N) < 0.4])
MU = np.exp(0.5 + 0.3 * X[:, 1] - 0.4 * X[:, 2])
BINARY, POSITIVE = 1.0 * (rng.random(N) < expit(X[:, 1] - 1)), rng.gamma(6, MU / 6)
COUNT, GROUPS = 1.0 * rng.poisson(rng.gamma(2, MU)), rng.integers(25, size=N)


def covariance(X, y, family="gaussian", cov_type="nonrobust", groups=None):
    model = smm.glm("y ~ a + b", {"y": y, "a": X[:, 1], "b": X[:, 2]}, family, groups=groups)
    return model.fit("cc", cov_type=cov_type).estimates.cov


@pytest.mark.parametrize(
    ("y", "family"),
    [
        *((BINARY, F.Binomial(link())) for link in (L.Logit, L.Probit, L.CLogLog, L.Cauchy)),
        *((POSITIVE, kind()) for kind in (F.Gaussian, F.Gamma)),
        *((POSITIVE, kind(L.Log())) for kind in (F.Gaussian, F.Gamma, F.InverseGaussian)),
        (POSITIVE + 1, F.Gamma(L.Identity())),
        (COUNT, F.Poisson()),
        (COUNT, F.NegativeBinomial(alpha=0.4)),
    ],
)
@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
def test_matches_statsmodels(y, family):
    ours, model = fit_glm(X, y, resolve_family(family)), sm.GLM(y, X, family)
    theirs = model.fit(tol=1e-13)
    assert_allclose(ours.params, theirs.params, 1e-5)
    assert_allclose(covariance(X, y, family), theirs.cov_params(), 1e-4)
    clustered = model.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": GROUPS})
    assert_allclose(covariance(X, y, family, groups=GROUPS), clustered.cov_params(), 1e-4)


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3"])
def test_robust_types_match_ols(cov_type):
    theirs = sm.OLS(POSITIVE, X).fit(cov_type=cov_type)
    assert_allclose(covariance(X, POSITIVE, "gaussian", cov_type), theirs.cov_params(), 1e-9)
    if cov_type in ("HC2", "HC3"):
        assert_allclose(
            covariance(X, POSITIVE, "gaussian", cov_type, np.arange(N)), theirs.cov_params(), 1e-8
        )


def test_clustered_hc3_is_the_jackknife():
    fit = fit_glm(X, POSITIVE, GAUSSIAN)
    moves = np.array([np.linalg.lstsq(X[g != GROUPS], POSITIVE[g != GROUPS], None)[0] for g in range(25)])
    assert_allclose(
        covariance(X, POSITIVE, "gaussian", "HC3", GROUPS),
        (moves - fit.params).T @ (moves - fit.params),
        1e-8,
    )


def test_negative_binomial_alpha_is_maximum_likelihood():
    ours = fit_glm(X, COUNT, resolve_family("negative_binomial"))
    theirs = sm.NegativeBinomial(COUNT, X).fit(disp=0, gtol=1e-9, maxiter=200)
    assert_allclose([*ours.params, ours.family.alpha], theirs.params, 1e-5)
    narrow = fit_glm(X, BINARY, resolve_family("negative_binomial"))
    assert_allclose(narrow.params, fit_glm(X, BINARY, resolve_family("poisson")).params, 1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_units_do_not_matter(scale, shift):
    for y, family, unit in [(BINARY, LOGISTIC, 1), (POSITIVE, GAUSSIAN, scale)]:
        plain = fit_glm(X, y, family)
        arrays = X * [1, scale, 1] + [0, shift, 0], y * unit + shift * family.linear, family
        moved = fit_glm(*arrays)
        assert_allclose(moved.params[1] * scale / unit, plain.params[1], 1e-5)
        assert_allclose(covariance(*arrays)[1, 1] * (scale / unit) ** 2, covariance(X, y, family)[1, 1], 1e-5)


def test_a_cubic_in_calendar_year_is_not_collinear():
    year = 2015.0 + GROUPS % 6
    raw, centred = (fit_glm(np.vander(t, 4, True), BINARY, LOGISTIC) for t in (year, year - 2018))
    assert_allclose(raw.params[3], centred.params[3], 1e-5)


def test_collinearity_names_its_columns():
    wide = np.column_stack([X, 1e6 * X[:, 1] + 3, MU])
    with pytest.raises(CollinearityError, match="'one', 'a', 'c' are"):
        whiten(wide, names=["one", "a", "b", "c", "d"])
    dropped = fit_glm(wide, BINARY, LOGISTIC, drop_aliased=True)
    assert_allclose(dropped.eta, fit_glm(wide[:, [0, 1, 2, 4]], BINARY, LOGISTIC).eta)


@pytest.mark.parametrize("tol", [1e-12, 1e-2])
@pytest.mark.parametrize(
    "family", [F.Binomial(), F.Binomial(L.Probit()), F.Binomial(L.CLogLog()), F.Poisson()]
)
def test_quasi_separation(family, tol):
    with pytest.raises(SeparationError) as caught:
        fit_glm(X, BINARY * (1 - X[:, 2]), resolve_family(family), tol=tol)
    assert caught.value.columns == (2,)
    assert np.array_equal(caught.value.rows, X[:, 2] == 1)


def test_complete_separation_a_penalty_and_a_harmless_outlier():
    y = 1.0 * (X[:, 1] > 0.2)
    with pytest.raises(SeparationError, match="by 'a',"):
        fit_glm(X, y, LOGISTIC, names=["one", "a", "b"])
    assert 3 < fit_glm(X, y, LOGISTIC, penalty=0.1).params[1] < 30
    far = fit_glm(np.vstack([X, [1, 1e4, 0]]), np.append(BINARY, 1), LOGISTIC)
    assert_allclose(far.params, fit_glm(X, BINARY, LOGISTIC).params, 1e-6)


def test_solver_crosses_a_convex_region_and_damps_a_root():
    def bump(x):
        return -np.log1p(x @ x), -2 * x / (1 + x @ x), np.array([2 * (1 - x * x) / (1 + x @ x) ** 2])

    top = maximize(bump, np.array([7.0]))
    assert top.converged and abs(top.x[0]) < 1e-9 and np.all(np.diff(top.history) > 0)
    root = find_root(lambda x: (np.arctan(x - 2), np.diag(1 / (1 + (x - 2) ** 2))), np.array([30.0]))
    assert root.converged and root.x[0] == pytest.approx(2)
    assert not find_root(lambda x: (x * x + 1, np.diag(2 * x)), np.array([3.0])).converged


@pytest.mark.parametrize(("rule", "error"), [(gauss_hermite(8, 3), 1e-8), (sobol_normal(1024, 3), 2e-3)])
def test_quadrature_gives_a_lognormal_mean(rule, error):
    nodes, weights = rule
    assert weights @ np.exp(nodes @ [0.3, 0.2, -0.4]) == pytest.approx(np.exp(0.145), rel=error)
