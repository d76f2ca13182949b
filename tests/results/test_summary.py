import csv
import io
import pickle
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from statsmodels.iolib import summary2

import smmissing as smm
from smmissing.results.base import Results
from smmissing.results.formats import format_number
from smmissing.results.records import Description, Estimates

NAMES = ["<b>", "a_b", "50%", "=cmd", "-1+x", "[a]", "*x", r"a&b#{$^~\|", 'Q("β ≥ é")']


@pytest.fixture
def result():
    description = Description(
        title="Model <i>",
        method="ipw",
        formula="y_1 ~ <script>",
        outcome="@y",
        nobs=7,
        nobs_supplied=9,
        nobs_complete=5,
        helpers={"Response model": "100% of a_b"},
        seed=0,
        assumption="missing at random",
        notes=["π = 1 where all respond"],
        exponentiated="odds ratio",
    )
    scale = 10.0 ** np.linspace(-12, 12, len(NAMES))
    return Results(Estimates(NAMES, -scale, np.diag(scale**2), 12), description)


def test_text_states_the_facts(result):
    summary = pickle.loads(pickle.dumps(result.summary(0.1, exponentiate=True)))
    assert isinstance(summary, summary2.Summary)
    summary.add_text("My own note")
    text = " ".join(str(summary).split())
    for fact in ("supplied: 9", "complete: 5", "used: 7", "Seed: 0", "odds ratio", "[0.05", "100% of a_b"):
        assert fact in text
    assert "missing at random" in text and text.endswith("My own note")


@pytest.mark.parametrize("value", [1.234e-9, -0.0001234, 0.01234, 1.234, 1234.5, 1.234e15])
def test_numbers_keep_three_figures(value):
    assert float(format_number(value)) == pytest.approx(value, rel=5e-3, abs=0)


def test_numbers_resolve_their_standard_error():
    assert float(format_number(1 + 3e-9, error=1e-9)) - 1 == pytest.approx(3e-9, rel=0.02)


def test_names_stay_text(result):
    summary = result.summary()
    for page in (summary.as_html(), result._repr_html_(), summary.as_markdown()):
        assert "&lt;b&gt;" in page and not any(tag in page for tag in ("<b>", "<i>", "<script>"))
    assert list(pd.read_html(io.StringIO(summary.as_html()))[1].iloc[:, 0]) == NAMES
    cells = [cell for row in csv.reader(io.StringIO(summary.as_csv())) for cell in row]
    assert {"'=cmd", "'-1+x", "'@y", "-1.0000"} <= set(cells)
    assert r"a\_b" in summary.as_latex() and r"100\% of" in summary.as_latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_no_packages(result, tmp_path):
    parts = [
        result.summary().as_latex(label="tab:one"),
        smm.compare({"a_1": result, "%": result}, show=["se", "ci", "p"], stars=[0.5]).as_latex(),
        smm.describe(smm.datasets.load("pbc"), by="sex").as_latex(),
    ]
    page = "\n".join([r"\documentclass{article}\begin{document}", *parts, r"\end{document}"])
    (tmp_path / "page.tex").write_text(page, encoding="utf-8")
    run = subprocess.run(
        ["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert run.returncode == 0, run.stdout[-800:]
