import ast
import subprocess
import sys
from pathlib import Path

import pytest

import smmissing as smm


def test_every_public_name_exists_and_is_typed():
    tree = ast.parse(Path(smm.__file__).read_text())
    imported = {
        alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    assert set(smm._HOMES) <= set(smm.__all__) <= imported & set(dir(smm))
    assert all(getattr(smm, name) is not None for name in smm.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="module 'smmissing' has no attribute 'ols'"):
        _ = smm.ols


def test_importing_loads_nothing_heavy():
    code = "import sys, smmissing; print({'numpy', 'pandas', 'statsmodels'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
