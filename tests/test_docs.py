"""The README, the manual, the docstrings and the examples run as written, and warn of nothing."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import smmissing as smm

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if CODE.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, capsys):
    exec(compile("\n".join(CODE.findall(page.read_text("utf-8"))), str(page), "exec"), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example_runs_and_writes_what_it_says(script, capsys, tmp_path):
    described = runpy.run_path(str(script))["__doc__"]
    assert capsys.readouterr().out
    assert {file.name for file in tmp_path.iterdir()} == set(re.findall(r"\w+\.(?:tex|png|html)", described))


@pytest.mark.parametrize("name", [name for name in smm.__all__ if inspect.isfunction(getattr(smm, name))])
def test_docstring_example(name):
    (example,) = doctest.DocTestFinder().find(getattr(smm, name), globs={})
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_reference_lists_every_public_name():
    listed = re.findall(r"smmissing\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"))
    assert set(smm.__all__) - {"errors"} <= set(listed)
