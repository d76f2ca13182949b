"""Regression on data with missing values, in the style of statsmodels."""

from importlib import import_module
from typing import TYPE_CHECKING

from smmissing import errors
from smmissing.errors import (
    ConvergenceError,
    ConvergenceWarning,
    DataError,
    DataWarning,
    FormulaError,
    IdentificationError,
    SizeLimitError,
    SmmissingError,
    SmmissingWarning,
)

__version__ = "0.4.0"

# Each name is imported when it is first used, so that a fit loads only what it needs.
_HOMES = {
    "glm": "models.glm",
    "ols": "models.glm",
    "logit": "models.glm",
    "probit": "models.glm",
    "poisson": "models.glm",
    "multinomial": "models.multinomial",
    "ordinal": "models.ordinal",
    "tobit": "models.tobit",
    "ate": "models.ate",
    "survey": "data.survey",
    "iv": "models.iv",
    "attrition_weights": "weighting.attrition",
    "quantreg": "models.quantreg",
    "lee_bounds": "sensitivity.lee",
    "cox": "models.cox",
    "aft": "models.aft",
    "kaplan_meier": "models.kaplan_meier",
    "censoring_tipping_point": "sensitivity.censoring",
    "only_if": "data.rules",
    "derived": "data.rules",
    "between": "data.rules",
    "missing_codes": "data.rules",
    "Imputations": "results.imputations",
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
    "load": "storage.files",
}

__all__ = [
    "ConvergenceError",
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "FormulaError",
    "IdentificationError",
    "SizeLimitError",
    "SmmissingError",
    "SmmissingWarning",
    "ampute",
    "ate",
    "bounds",
    "compare",
    "covariate",
    "datasets",
    "describe",
    "errors",
    "estimating_equations",
    "gee",
    "glm",
    "heckman",
    "impute",
    "little_test",
    "load",
    "logit",
    "mmrm",
    "multinomial",
    "mvn",
    "ols",
    "ordinal",
    "poisson",
    "pool",
    "probit",
    "report",
    "table",
    "tipping_point",
    "tobit",
]

if TYPE_CHECKING:
    from smmissing import datasets
    from smmissing.explore.ampute import ampute
    from smmissing.explore.describe import describe
    from smmissing.explore.little import little_test
    from smmissing.joint.plan import covariate
    from smmissing.models.ate import ate
    from smmissing.models.equations import estimating_equations
    from smmissing.models.gee import gee
    from smmissing.models.glm import glm, logit, ols, poisson, probit
    from smmissing.models.heckman import heckman
    from smmissing.models.impute import impute
    from smmissing.models.mmrm import mmrm
    from smmissing.models.multinomial import multinomial
    from smmissing.models.mvn import mvn
    from smmissing.models.ordinal import ordinal
    from smmissing.models.table import table
    from smmissing.models.tobit import tobit
    from smmissing.reporting.compare import compare
    from smmissing.reporting.report import report
    from smmissing.results.pool import pool
    from smmissing.sensitivity.bounds import bounds
    from smmissing.sensitivity.tipping import tipping_point
    from smmissing.storage.files import load
else:

    def __getattr__(name):
        if name in _HOMES:
            return getattr(import_module(f"smmissing.{_HOMES[name]}"), name)
        if name == "datasets":
            return import_module("smmissing.datasets")
        raise AttributeError(
            f"module 'smmissing' has no attribute {name!r}", name=name, obj=import_module(__name__)
        )


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
