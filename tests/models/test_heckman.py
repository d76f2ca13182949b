import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import norm
from statsmodels.tools.numdiff import approx_fprime

import smmissing as smm
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.numerics.heckman import HeckmanLikelihood

both_methods = pytest.mark.parametrize("method", ["ml", "twostep"])


def workers(n=600, seed=0, rho=0.6):
    rng = np.random.default_rng(seed)
    x, z, v, e = rng.normal(size=(4, n))
    full = 1 + 0.5 * x + 2 * (rho * v + np.sqrt(1 - rho**2) * e)
    works = 0.3 + 0.5 * x + z + v > 0
    return pd.DataFrame({"x": x, "z": z, "works": works, "full": full, "y": np.where(works, full, np.nan)})


def fit(data, method, cov_type="nonrobust", **arguments):
    return smm.heckman("y ~ x", "x + z", data, **arguments).fit(method, cov_type=cov_type)


def test_derivatives_are_the_numerical_ones():
    data, rng = workers(200), np.random.default_rng(1)
    usable, selectors = (data.works & (data.index > 20)).to_numpy(), np.c_[np.ones(200), data.x, data.z]
    likelihood = HeckmanLikelihood(
        data.y.to_numpy()[usable],
        selectors[usable, :2],
        selectors,
        data.works.to_numpy(),
        usable,
        rng.uniform(0.5, 2, 200),
    )
    theta = rng.uniform(0.2, 0.9, 7)
    gradient = approx_fprime(theta, likelihood.loglike, centered=True)
    np.testing.assert_allclose(likelihood.gradient(theta), gradient, atol=1e-5)
    np.testing.assert_allclose(likelihood.scores(theta).sum(axis=0), gradient, atol=1e-5)
    hessian = approx_fprime(theta, likelihood.gradient, centered=True)
    np.testing.assert_allclose(likelihood.information(theta), -hessian, atol=1e-4)


@both_methods
def test_truth_and_the_unseen_outcomes_are_recovered(method):
    data = workers(20000)
    result = fit(data, method)
    assert np.abs((result.params - [1, 0.5]) / result.bse).max() < 3
    assert np.abs((result.selection_params - [0.3, 0.5, 1]) / result.selection_bse).max() < 3
    assert (result.rho, result.sigma) == (pytest.approx(0.6, abs=0.05), pytest.approx(2, abs=0.05))
    assert result.selection_test.pvalue < 1e-10
    for which, rows in [("selected", data.works), ("unselected", ~data.works), ("mean", data.index)]:
        prediction = result.get_prediction(which=which)
        assert abs((prediction.predicted - data.full)[rows].mean()) < 3 * prediction.se[rows].mean()
    np.testing.assert_allclose(fit(data, method, "HC0").bse, result.bse, rtol=0.03)
    chance = result.predict(which="probability")
    mixed = chance * result.predict(which="selected") + (1 - chance) * result.predict(which="unselected")
    np.testing.assert_allclose(mixed, result.predict(), atol=1e-9)


def test_robust_two_step_covariance_is_the_stacked_sandwich():
    data = workers()
    result, selectors = fit(data, "twostep", "HC0"), np.c_[np.ones(600), data.x, data.z]
    works, y, sign = data.works.to_numpy(), data.y.fillna(0).to_numpy(), np.where(data.works, 1, -1)

    def parts(theta):
        index = selectors @ theta[3:]
        return np.c_[selectors[:, :2], norm.pdf(index) / norm.cdf(index)], sign * norm.pdf(index) / norm.cdf(
            sign * index
        )

    def scores(theta):
        exog, probit = parts(theta)
        return np.c_[exog * (works * (y - exog @ theta[:3]))[:, None], selectors * probit[:, None]]

    theta = np.r_[result.params, result.lambda_, result.selection_params]
    bread = np.linalg.inv(approx_fprime(theta, lambda t: scores(t).sum(axis=0), centered=True))
    cov = bread @ scores(theta).T @ scores(theta) @ bread.T
    np.testing.assert_allclose(result.cov_params(), cov[:2, :2], rtol=1e-6)
    slopes = approx_fprime(theta, lambda t: parts(t)[0] @ t[:3], centered=True)
    np.testing.assert_allclose(
        result.get_prediction(which="selected").se ** 2, (slopes @ cov * slopes).sum(axis=1), rtol=1e-5
    )
    np.testing.assert_allclose(result.inverse_mills, parts(theta)[0][:, 2])


def test_ratio_test_is_against_a_separate_probit_and_regression():
    data = workers().astype({"works": int})
    apart = smf.probit("works ~ x + z", data).fit(disp=0).llf + smf.ols("y ~ x", data).fit().llf
    result = fit(data, "ml")
    assert result.selection_test.statistic == pytest.approx(2 * (result.llf - apart))
    assert result.compare_lr_test(smm.heckman("y ~ 1", "x + z", data).fit()).df == 1


@both_methods
def test_weights_and_clusters_match_repeated_rows(method):
    data = workers().assign(id=np.arange(600), w=np.arange(600) % 3)
    weighted = fit(data, method, weights=100 * data.w)
    repeated = fit(data.loc[data.index.repeat(data.w)], method, groups="id")
    np.testing.assert_allclose(weighted.params, repeated.params, rtol=1e-6)
    np.testing.assert_allclose(weighted.cov_params() * 400 / 399, repeated.cov_params(), rtol=1e-5)


@both_methods
def test_codings_units_and_empty_rows_change_nothing(method):
    data = workers()
    expected = fit(data, method)
    wages = data.assign(wage=np.exp(data.y).fillna(0), x2=data.x.where(data.works)).reindex(range(620))
    result = pickle.loads(pickle.dumps(smm.heckman("np.log(wage) ~ x2", "works ~ x + z", wages).fit(method)))
    np.testing.assert_allclose(result.to_frame(), expected.to_frame(), rtol=1e-6)
    assert not result.description.notes and len(result.inverse_mills) == 620
    rescaled = fit(data.assign(y=1e9 * data.y, x=1e-6 * data.x, z=1e15 * data.z + 1.7e18), method)
    np.testing.assert_allclose(
        [*rescaled.tvalues, rescaled.rho], [*expected.tvalues, expected.rho], rtol=1e-6
    )


def test_a_selected_row_without_its_outcome_equation_stays_in_the_probit():
    data = workers()
    result = smm.heckman("y ~ x2", "x + z", data.assign(x2=data.x.mask(data.index < 200))).fit("twostep")
    np.testing.assert_allclose(result.selection_params, fit(data, "twostep").selection_params)
    assert "lack x2 were used in the selection equation only" in result.description.notes[0]


@both_methods
def test_weak_and_absent_identification_are_stated(method):
    data = workers()
    assert (
        "no exclusion restriction" in smm.heckman("y ~ x + z", "x + z", data).fit(method).description.notes[0]
    )
    for formula, selection, frame, error, message in [
        ("y ~ x", "1", data, IdentificationError, "collinear"),
        ("y ~ I(z > 0)", "I(z > 0)", data, IdentificationError, "collinear"),
        ("full ~ x", "x + z", data, IdentificationError, "no selection to model"),
        (
            "y ~ x",
            "x + z",
            data.assign(z=data.z.where(data.works)),
            IdentificationError,
            r"lack one of \['z'\]",
        ),
        ("y ~ x", "x + works", data, IdentificationError, "selection equation.*works"),
        ("y ~ x", "y + z", data, FormulaError, "reads the outcome"),
        ("I(y > 0) ~ x", "x + z", data, DataError, "continuous"),
    ]:
        with pytest.raises(error, match=message):
            smm.heckman(formula, selection, frame).fit(method)


def test_rho_on_the_boundary_is_an_error():
    with pytest.raises(IdentificationError, match="no maximum with rho inside"):
        fit(workers(rho=1), "ml")


def _with_gaps(n=2500):
    """Covariates of both equations go missing, more often at high outcomes."""
    rng = np.random.default_rng(7)
    x, z, u, v = rng.normal(size=(4, n))
    y = np.where(0.4 + 0.5 * x + z + 0.6 * u + 0.8 * v > 0, 1 + x + u, np.nan)
    full, chance = pd.DataFrame({"y": y, "x": x, "z": z}), 0.05 + 0.5 * (y > 1.8)
    return full, full.assign(x=full.x.mask(rng.random(n) < chance), z=full.z.mask(rng.random(n) < 0.15))


@pytest.mark.parametrize("estimator", ["ml", "twostep"])
def test_imputation_recovers_the_fit_with_every_covariate(estimator):
    full, data = _with_gaps()
    target, model = smm.heckman("y ~ x", "x + z", full).fit(estimator), smm.heckman("y ~ x", "x + z", data)
    result = model.fit(estimator=estimator, m=8, rng=0)
    assert (result.method, result.nobs) == ("mi", len(data.dropna(how="all")))
    assert (abs(result.params - target.params) < 1.5 * result.bse).all()
    assert (abs(model.fit(estimator).params - target.params) > 3 * result.bse).any()
    assert abs(result.selection_params - target.selection_params).max() < 0.08
    assert result.rho == pytest.approx(target.rho, abs=0.15) and result.selection_test.pvalue < 1e-6
    assert (result.selection_bse > target.selection_bse * 0.95).all()
    assert result.imputations[0].dropna(how="all").isna().any().tolist() == [True, False, False]
    assert result.get_margeff().params["x"] == pytest.approx(result.params["x"])
    for which in ("selected", "probability"):
        assert abs(result.predict(full, which=which) - target.predict(full, which=which)).mean() < 0.05
    assert pickle.loads(pickle.dumps(result)).summary().as_text() == result.summary().as_text()


def test_imputation_of_nothing_is_the_plain_fit():
    model = smm.heckman("y ~ x", "x + z", _with_gaps(400)[0])
    np.testing.assert_allclose(model.fit("mi").ancillary(), model.fit().ancillary())
