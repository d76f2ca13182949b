"""Reading the fits of statsmodels, linearmodels and this library in one form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from smmissing.results.base import Results
from smmissing.results.records import Description, Estimates, TermPositions


@dataclass(frozen=True, eq=False)
class Fit:
    """One analysis. `df` is its residual df, or that of its clusters; `knots` are by spline."""

    names: list[str]
    params: np.ndarray
    cov: np.ndarray
    description: Description
    df: float = np.inf
    terms: TermPositions = field(default_factory=dict)
    knots: Mapping[str, np.ndarray] = field(default_factory=dict)


def read_fit(result: Any) -> Fit:
    """The estimates, covariance and description of any supported result."""
    if isinstance(result, Results):
        return _read_own(result)
    if hasattr(result, "cov_params"):
        return _read_statsmodels(result)
    if hasattr(result, "params") and hasattr(result, "cov"):
        return _read_linearmodels(result)
    hint = "Call its fit() first." if hasattr(result, "fit") else "It needs params and cov_params()."
    raise TypeError(f"Expected a fitted result; got {type(result).__name__}. {hint}")


def _read_own(result: Results) -> Fit:
    estimates, description = result.estimates, result.description
    df = float(result.df.min())
    if np.isinf(df) and description.nobs:
        df = description.clusters - 1 if description.clusters else description.nobs - len(estimates.names)
    return Fit(list(estimates.names), estimates.params, estimates.cov, description, df, result.terms)


def _read_linearmodels(result: Any) -> Fit:
    config = getattr(result, "cov_config", {})
    clusters = len(np.unique(config["clusters"])) if config.get("clusters") is not None else None
    dependent = getattr(result.model, "dependent", None)
    outcomes = getattr(dependent, "cols", None) or getattr(dependent, "vars", [None])
    description = Description(
        title=type(result.model).__name__,
        method=type(result.model).__name__,
        outcome=outcomes[0],
        nobs=int(result.nobs),
        clusters=clusters,
    )
    names = [str(name) for name in result.params.index]
    df = clusters - 1 if clusters else result.df_resid
    return Fit(names, result.params.to_numpy(), result.cov.to_numpy(), description, float(df))


def _count_clusters(result: Any, model: Any) -> int | None:
    groups = getattr(result, "cov_kwds", {}).get("groups", getattr(model, "groups", None))
    if groups is None:
        return None
    return int(pd.DataFrame(np.asarray(groups).reshape(len(groups), -1)).nunique().min())


def _statsmodels_names(result: Any, model: Any) -> list[str]:
    params = result.params
    if np.ndim(params) == 2:
        # A multinomial fit has a column for each outcome level after the first.
        levels = list(getattr(model, "_ynames_map", {}).values())[1:] or pd.DataFrame(params).columns
        return [f"{level}: {name}" for level in levels for name in model.exog_names]
    if isinstance(params, pd.Series):
        return [str(name) for name in params.index]
    names = getattr(getattr(model, "data", None), "param_names", None) or []
    return list(names) if len(names) == len(params) else [f"x{at + 1}" for at in range(len(params))]


def _design_terms(model: Any, names: list[str]) -> tuple[dict[str, slice], dict[str, np.ndarray]]:
    """The terms and spline knots of a patsy formula; other coefficients are terms of their own."""
    data = getattr(model, "data", None)
    design = getattr(data, "model_spec", None) or getattr(data, "design_info", None)
    if design is None or not hasattr(design, "factor_infos"):
        return {}, {}
    knots = {
        factor.name(): transform._all_knots
        for factor, info in design.factor_infos.items()
        for transform in info.state.get("transforms", {}).values()
        if hasattr(transform, "_all_knots")
    }
    owner = {name: term for term, at in design.term_name_slices.items() for name in design.column_names[at]}
    terms: dict[str, slice] = {}
    for at, name in enumerate(names):
        term = owner.get(name, name)
        terms[term] = slice(terms[term].start if term in terms else at, at + 1)
    return terms, knots


def _read_statsmodels(result: Any) -> Fit:
    model: Any = getattr(result, "model", None)
    names = _statsmodels_names(result, model)
    params = np.asarray(result.params, dtype=float).ravel(order="F")
    cov = np.asarray(result.cov_params(), dtype=float).reshape(len(params), len(params))
    kind, notes = type(model).__name__, []
    clusters = _count_clusters(result, model)
    df = clusters - 1 if clusters else getattr(result, "df_resid", np.inf)
    if kind == "PHReg" and not clusters:
        df = np.sum(model.status) - len(params)
    if kind == "MixedLM":
        notes.append("Variance parameters are ratios to the residual variance, as in MixedLM's params.")
    family = getattr(model, "family", None)
    link = type(family.link).__name__.lower() if family else None
    ratios = {"Logit": "odds ratio", "PHReg": "hazard ratio", "Poisson": "rate ratio"}
    outcome = getattr(model, "endog_names", None)
    description = Description(
        title=kind,
        method=kind,
        formula=getattr(model, "formula", None),
        outcome=outcome if isinstance(outcome, str) else None,
        family=type(family).__name__.lower() if family else None,
        link=link,
        cov_type=getattr(result, "cov_type", None),
        nobs=len(model.endog) if hasattr(model, "endog") else None,
        clusters=clusters,
        notes=notes,
        exponentiated="odds ratio" if link == "logit" else ratios.get(kind),
    )
    return Fit(names, params, cov, description, float(df), *_design_terms(model, names))


def as_results(result: Any) -> Results:
    """Any supported result as ours, with the tests and intervals that its own package gives."""
    if isinstance(result, Results):
        return result
    fit = read_fit(result)
    use_t = any(getattr(result, flag, False) for flag in ("use_t", "debiased", "_debiased"))
    df = (getattr(result, "df_resid_inference", None) or result.df_resid) if use_t else np.inf
    return Results(Estimates(fit.names, fit.params, fit.cov, float(df)), fit.description, terms=fit.terms)
