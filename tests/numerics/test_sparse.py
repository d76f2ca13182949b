"""Designs with many indicator columns give the same numbers whether or not their zeros are skipped."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

import smmissing as smm
from smmissing.data import design as designs
from smmissing.numerics.scaling import gram, quadratic_forms
from smmissing.numerics.sparse import SparseProduct, spread_rows


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 1500
    x, z = rng.normal(size=(2, n))
    frame = pd.DataFrame({"x": x, "z": z, "site": rng.integers(30, size=n), "arm": rng.integers(2, size=n)})
    frame = frame.assign(y=x + z + frame.site / 30 + rng.normal(size=n), w=rng.uniform(1, 2, n))
    frame = frame.assign(count=rng.poisson(np.exp(0.3 * x + 1)), cluster=np.arange(n) % 70, year=2e5 + z)
    return frame.assign(x=frame.x.mask(rng.random(n) < 0.15 + 0.1 * (frame.y > 0)))


@pytest.mark.parametrize(
    "terms", ["x + C(site)", "0 + C(site) + z", "C(arm) * C(site)", "cr(z, df=3):C(site) - 1", "C(site, Sum)"]
)
def test_a_sparse_design_stands_in_for_the_array(data, terms):
    design, rng = smm.ols(f"y ~ {terms}", data.dropna()).fit("cc").analysis.design, np.random.default_rng(1)
    sparse, dense = design.sparse_block(design.terms, slice(None), {}), design.matrix()
    assert_allclose(np.asarray(sparse), dense, atol=1e-14)
    n, p = dense.shape
    wide, weights, rows = rng.normal(size=(p, 40)), rng.normal(size=n), rng.permutation(n)[:100]
    for operation in [
        lambda X: X @ wide[:, 0],
        lambda X: weights @ (X @ wide),
        lambda X: (X @ wide)[rows] @ wide.T[:, :3],
        lambda X: X[:, -1],
        lambda X: X.T[1:] - 1,
        lambda X: gram(X @ wide, weights, X / weights[:, None]),
        lambda X: gram(X, weights, dense[:, :2]),
        lambda X: gram(dense[:, :2], weights, X),
        lambda X: quadratic_forms(X @ wide, wide[:1].T * weights[:40]),
        lambda X: gram(X * weights[:, None] + spread_rows(X[:100], rows, n)),
    ]:
        assert_allclose(np.asarray(operation(sparse)), operation(dense), atol=1e-8)


@pytest.mark.parametrize(
    ("formula", "method", "arguments"),
    [
        ("y ~ x + z + C(site)", "cc", {}),
        ("y ~ x + year + C(site)", "cc", {"weights": "w"}),
        ("count ~ x * C(site)", "cc", {"family": "poisson", "groups": "cluster"}),
        ("y ~ x + z + C(site)", "ipw", {"weights": "w"}),
        ("y ~ x + z + C(site)", "dr", {}),
        ("y ~ x + year + C(site)", "ipw", {}),
        ("count ~ x + C(site)", "dr", {"family": "poisson", "groups": "cluster"}),
    ],
)
def test_fits_do_not_depend_on_sparsity(data, monkeypatch, formula, method, arguments):
    dense = smm.glm(formula, data, **arguments).fit(method)
    monkeypatch.setattr(designs, "_LEAST_SPARSE_WORK", 0)
    sparse = smm.glm(formula, data, **arguments).fit(method)
    assert isinstance(sparse.analysis.design.compact(), SparseProduct)
    assert_allclose(sparse.params, dense.params, rtol=1e-6, atol=1e-8)
    assert_allclose(sparse.bse, dense.bse, rtol=1e-6)


def test_learners_take_a_sparse_design(data, monkeypatch):
    def fit():
        model = smm.ols("x ~ z + C(site)", data, auxiliary="y")
        return model.fit("dr", learners={"response": LogisticRegression(), "working": Ridge()}, rng=0)

    dense = fit()
    monkeypatch.setattr(designs, "_LEAST_SPARSE_WORK", 0)
    assert_allclose(fit().bse, dense.bse, rtol=1e-6)
