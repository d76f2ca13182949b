import pickle

import numpy as np
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

import smmissing as smm
from smmissing.errors import FormulaError, IdentificationError

FORMULA = "Ozone ~ Solar_R + Wind + C(Month)"


@pytest.fixture(scope="module")
def air():
    return smm.datasets.load("airquality")


@pytest.fixture(scope="module")
def model(air):
    return smm.glm(FORMULA, air)


@pytest.fixture(scope="module")
def comparison(model):
    return smm.compare(model, ["cc", "ipw", "mi"], rng=0, m=5)


def test_columns_are_the_models_fits(model, comparison):
    assert_allclose(comparison.params["mi"], model.fit("mi", rng=0, m=5).params)
    assert_allclose(comparison.bse["ipw"], model.fit("ipw").bse)
    assert list(comparison.table.loc["Rows supplied"]) == ["153"] * 3
    assert comparison.table.loc["Rows used", "cc"] == "111"
    assert list(comparison.table.loc["Imputations"]) == ["", "", "5"]
    frame = pickle.loads(pickle.dumps(comparison)).to_frame().set_index(["method", "term"])
    assert frame.loc[("cc", "Wind"), "estimate"] == comparison["cc"].params["Wind"]


def test_each_column_can_have_its_own_options(model):
    both = smm.compare(model, {"cc": {}, "robust": {"method": "cc", "cov_type": "HC3"}})
    assert_allclose(both.bse["robust"], model.fit("cc", cov_type="HC3").bse)


def test_the_bootstrap_reaches_every_method_and_baselines_are_called_improper(model):
    options = {"cov_type": "bootstrap", "resamples": 50, "rng": 0}
    table = smm.compare(model, ["cc", "mean"], **options)
    assert_allclose(table.bse["cc"], model.fit("cc", **options).bse)
    assert "(improper)" in str(table)


def test_mistakes_are_errors(model, comparison):
    with pytest.raises(TypeError, match="seed"):
        smm.compare(model, ["cc", "mi"], seed=0)
    with pytest.raises(ValueError, match="'mice'"):
        smm.compare(model, ["cc", "mice"])
    with pytest.raises(TypeError, match="one list"):
        smm.compare(comparison["cc"], comparison["mi"])
    with pytest.raises(FormulaError, match="Temp"):
        smm.compare(comparison.results, terms=["Temp"])


def test_a_method_that_cannot_be_fitted_says_why(air):
    model = smm.glm(
        FORMULA,
        air.assign(Solar_R=air.Solar_R.where(air.Month != 9)),
        rules={"Solar_R": smm.missing_codes(None)},
    )
    table = smm.compare(model, ["cc", "mi"], rng=0, m=3)
    assert list(table.results) == ["mi"] and "Month" in table.errors["cc"]
    assert "cc was not fitted" in str(table) and "not fitted" in list(table.table["cc"])
    assert table.to_frame().set_index("method").loc["cc", "error"] == table.errors["cc"]
    with pytest.raises(IdentificationError):
        smm.compare(model, ["cc"])


def test_styles_with_statsmodels_results(air):
    fits = [smf.ols(f"np.log(Ozone) ~ {rhs}", air).fit() for rhs in ("Wind", "Wind + C(Month)")]
    table = smm.compare(
        fits, exponentiate=True, stars=True, terms={"Wind": "wind", "C(Month)": "month"}
    ).table
    low, high = np.exp(fits[0].conf_int().loc["Wind"])
    ratio = np.exp(fits[0].params["Wind"])
    assert list(table.iloc[:3, 0]) == [f"{ratio:.3f}***", f"[{low:.3f}, {high:.3f}]", ""]
    assert list(table.index[:3]) == ["wind", "", "month[T.6]"]


def test_forest_plot_draws_the_estimates(comparison):
    ax = Figure().subplots()
    assert comparison.plot(ax) is ax.figure
    assert_allclose(ax.lines[2].get_xdata(), comparison.params["mi"].drop("Intercept"))


def test_summary_col(comparison):
    table = summary_col(list(comparison.results.values()), model_names=list(comparison.results)).tables[0]
    assert table.loc["Wind", "mi"] == f"{comparison['mi'].params['Wind']:.4f}"


def test_stargazer(comparison):
    from stargazer.stargazer import Stargazer

    table = Stargazer(list(comparison.results.values()))
    for page in (table.render_html(), table.render_latex()):
        assert f"({comparison['mi'].bse['Wind']:.3f})" in page and "111" in page


def test_maketables(comparison):
    from maketables import ETable

    page = ETable(list(comparison.results.values())).make(type="tex")
    assert f"{comparison['mi'].params['Wind']:.3f}" in page and "Ozone" in page
    assert comparison["mi"].params.index.name is None
