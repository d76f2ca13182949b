import ast
import subprocess
import sys
from pathlib import Path

import pytest

import smmissing as smm


def test_every_public_name_exists():
    assert all(getattr(smm, name) is not None for name in smm.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="lasso"):
        _ = smm.lasso


def test_importing_loads_nothing_heavy():
    code = "import sys, smmissing; print({'numpy', 'pandas', 'statsmodels'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


LAYERS = [
    {"errors", "parallel", "plots"},
    {"numerics", "datasets"},
    {"data"},
    {"distributions", "results"},
    {"analysis"},
    {"joint"},
    {"weighting", "imputation"},
    {"methods"},
    {"margins"},
    {"models"},
    {"explore", "sensitivity"},
    {"reporting"},
    {"storage"},
    {"diagnostics"},
]


def test_imports_point_one_way():
    root, rank = Path(smm.__file__).parent, {name: k for k, layer in enumerate(LAYERS) for name in layer}
    for path in root.glob("*/**/*.py"):
        imports = [
            node.module
            for node in ast.parse(path.read_text("utf-8")).body
            if isinstance(node, ast.ImportFrom)
        ]
        own = path.relative_to(root).parts[0]
        used = {name.split(".")[1] for name in imports if name.startswith("smmissing.")} - {own}
        assert all(rank[name] < rank[own] or name == "errors" for name in used), path
