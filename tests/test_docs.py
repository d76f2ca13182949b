"""The README, the manual, the docstrings and the examples run as written, and warn of nothing."""

import doctest
import inspect
import pkgutil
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


def public_classes():
    """The classes of the reference page, and the bases that they take from this package."""
    paths = re.findall(r"autoclass:: ([\w.]+)", (ROOT / "docs/reference.md").read_text("utf-8"))
    bases = (base for path in paths for base in pkgutil.resolve_name(path).__mro__)
    return list(dict.fromkeys(base for base in bases if base.__module__.startswith("smmissing")))


def arguments(function):
    """The named ones. Those behind ``**`` are documented by their own names, or as another function's."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD} - {"self"}


def methods_with_arguments(kind):
    members = (getattr(kind, name) for name in vars(kind) if not name.startswith("_"))
    return [member for member in members if callable(member) and arguments(member)]


def documented(function):
    """The names in the numpydoc section of parameters."""
    section = re.search(
        r"^Parameters\n-+\n(.*?)(?=^[\w ]+\n-+$|\Z)", inspect.getdoc(function) or "", re.MULTILINE | re.DOTALL
    )
    headings = re.findall(r"^(\S.*?)(?: : .*)?$", section[1] if section else "", re.MULTILINE)
    return {name.lstrip("*") for heading in headings for name in heading.split(", ")}


FUNCTIONS = [getattr(smm, name) for name in smm.__all__ if inspect.isfunction(getattr(smm, name))]
CLASSES = [kind for kind in public_classes() if methods_with_arguments(kind)]
METHODS = [method for kind in CLASSES for method in methods_with_arguments(kind)]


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


@pytest.mark.parametrize("public", FUNCTIONS + CLASSES, ids=lambda public: public.__name__)
def test_docstring_example(public):
    runner = doctest.DocTestRunner()
    outcomes = [runner.run(example) for example in doctest.DocTestFinder().find(public, globs={})]
    assert any(each.attempted for each in outcomes) and not any(each.failed for each in outcomes)


def test_every_argument_is_documented():
    lacking = {each.__qualname__: arguments(each) - documented(each) for each in FUNCTIONS + METHODS}
    assert METHODS and not {name: names for name, names in lacking.items() if names}


def test_reference_lists_every_public_name():
    listed = re.findall(r"smmissing\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"))
    assert set(smm.__all__) - {"errors"} <= set(listed)
