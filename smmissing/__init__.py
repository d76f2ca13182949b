"""Regression on data with missing values, in the style of statsmodels."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "glm": "models.glm",
    "ate": "models.ate",
    "gee": "models.gee",
    "mmrm": "models.mmrm",
    "mvn": "models.mvn",
    "table": "models.table",
    "heckman": "models.heckman",
    "estimating_equations": "models.equations",
    "impute": "models.impute",
    "covariate": "joint.plan",
    "pool": "results.pool",
    "describe": "explore.describe",
    "little_test": "explore.little",
    "ampute": "explore.ampute",
    "tipping_point": "sensitivity.tipping",
    "bounds": "sensitivity.bounds",
    "compare": "reporting.compare",
    "report": "reporting.report",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"smmissing.{_HOMES[name]}"), name)
    if name in ("datasets", "errors"):
        return import_module(f"smmissing.{name}")
    raise AttributeError(name)
