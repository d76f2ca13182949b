import docx
import numpy as np
import openpyxl
import pytest
import statsmodels.formula.api as smf

import smmissing as smm
from tests.models.test_absorbed import firms

DATA = firms(40).assign(instrument=lambda frame: frame.x + frame.w)


@pytest.fixture(scope="module")
def fits():
    return {
        "pooled": smf.ols("y ~ x + C(year)", DATA).fit(),
        "within": smm.ols("y ~ x + z | firm", DATA, groups="firm").fit("cc"),
        "=1+1": smm.iv("y ~ [x ~ instrument] | firm + year", DATA).fit("cc", cov_type="HC1"),
    }


def test_rows_below_the_estimates(fits):
    table = smm.compare(
        fits,
        indicate={"Controls": ["z", "C(year)"]},
        rows={"Sample": ["a", "b", "c"], "Mean": {"within": 0.5}, "Slopes": lambda fit: len(fit.params)},
        decimals=2,
    ).table
    expected = {
        "Controls": ["Yes", "Yes", "No"],
        "firm fixed effects": ["No", "Yes", "Yes"],
        "year fixed effects": ["No", "No", "Yes"],
        "R²": [f"{fit.rsquared:.2f}" for fit in fits.values()],
        "First-stage F": ["", "", f"{fits['=1+1'].first_stage.F.iloc[0]:.1f}"],
        "Standard errors": ["nonrobust", "cluster HC3", "HC1"],
        "Sample": ["a", "b", "c"],
        "Mean": ["", "0.50", ""],
        "Slopes": ["4", "2", "1"],
    }
    assert {name: list(table.loc[name]) for name in expected} == expected
    assert "z" not in table.index and table.loc["x", "within"] == f"{fits['within'].params['x']:.2f}"


def test_statistics_are_chosen_and_renamed(fits):
    table = smm.compare(fits, terms="x", statistics={"Rows used": "N", "Within R²": "R² within"}).table
    assert list(table.index) == ["x", "", "N", "R² within"]
    with pytest.raises(ValueError, match="no row 'N'"):
        smm.compare(fits, statistics=["N"])
    with pytest.raises(ValueError, match="one value for each"):
        smm.compare(fits, rows={"Sample": ["a"]})


def test_coefficients_with_one_label_share_a_row():
    fits = [smm.ols(formula, DATA).fit("cc") for formula in ("y ~ x + w", "y ~ z")]
    shared = smm.compare(fits, terms={"x": "Dose", "z": "Dose"})
    assert shared.params.to_numpy().tolist() == [[fits[0].params["x"], fits[1].params["z"]]]
    with pytest.raises(ValueError, match="two coefficients"):
        smm.compare(fits, terms={"x": "Dose", "w": "Dose"})


def test_booktabs_with_a_caption(fits):
    comparison = smm.compare(fits, stars=True, decimals=3)
    latex = comparison.as_latex("tab:x", caption="50% & more", booktabs=True)
    assert r"\caption{50\% \& more}" in latex and r"\toprule" in latex and r"\hline" not in latex
    assert rf"${fits['within'].params['x']:.3f}$\rlap{{$^{{***}}$}}" in latex


def test_word_and_excel_hold_the_cells_and_no_formula(fits, tmp_path):
    comparison = smm.compare(fits, title="=cmd")
    comparison.to_docx(tmp_path / "table.docx")
    comparison.to_excel(tmp_path / "table.xlsx")
    words = [
        [cell.text for cell in row.cells] for row in docx.Document(tmp_path / "table.docx").tables[0].rows
    ]
    assert np.array_equal(np.array(words)[1:, 1:], comparison.table)
    rows = list(openpyxl.load_workbook(tmp_path / "table.xlsx").active.rows)
    assert not any(cell.data_type == "f" for row in rows for cell in row)
    values = {row[0].value: [cell.value for cell in row[1:]] for row in rows}
    assert values["x"][1] == round(fits["within"].params["x"], 3) and values["Rows used"] == [120] * 3


def test_other_packages_show_our_fit_statistics(fits):
    from maketables import ETable
    from stargazer.stargazer import Stargazer
    from statsmodels.iolib.summary2 import summary_col

    data = DATA.assign(z=DATA.z.mask(DATA.w > 1.7))
    for fit in (fits["within"], smm.ols("y ~ x + z", data).fit("mi", m=3, rng=0)):
        counts = {"N": lambda result: str(result.nobs)}
        pages = Stargazer([fit]).render_latex(), ETable([fit]).make(type="tex")
        for page in (*pages, summary_col([fit], float_format="%.3f", info_dict=counts).as_text()):
            # maketables drops trailing zeros.
            assert str(round(fit.rsquared, 3)) in page and "120" in page
