"""Reading the fits of statsmodels, linearmodels, lifelines, pyfixest and this library in one form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.splines import knots_of
from smmissing.results.base import Results
from smmissing.results.records import Description, Estimates, TermPositions


@dataclass(frozen=True, eq=False)
class ReadFit:
    """One analysis.

    Attributes
    ----------
    df : float
        The residual df, or that of the clusters.
    knots : mapping
        Those of each spline, or the constants of any other basis that is learnt from the data.
    test_df : float
        The df of the package's own tests.
    has_covariances : bool
        False if only the diagonal of `cov` is known.
    """

    names: list[str]
    params: np.ndarray
    cov: np.ndarray
    description: Description
    df: float = np.inf
    terms: TermPositions = field(default_factory=dict)
    knots: Mapping[str, np.ndarray] = field(default_factory=dict)
    test_df: float = np.inf
    has_covariances: bool = True


def read_fit(result: Any) -> ReadFit:
    """The estimates, covariance and description of any supported result."""
    if isinstance(result, Results):
        return _read_own(result)
    for attribute, read in _READERS.items():
        if hasattr(result, attribute):
            return read(result)
    hint = (
        "Call its fit() first."
        if hasattr(result, "fit")
        else "Fits of statsmodels, linearmodels, lifelines and pyfixest are read; for others, give a pair "
        "(estimates, covariance)."
    )
    raise TypeError(f"Expected a fitted result; got {type(result).__name__}. {hint}")


def _read_own(result: Results) -> ReadFit:
    estimates, description = result.estimates, result.description
    df = float(result.df.min())
    if np.isinf(df) and description.nobs:
        df = description.clusters - 1 if description.clusters else description.nobs - len(estimates.names)
    knots = {} if result.analysis is None else {e.name: e.knots for e in result.analysis.expressions}
    return ReadFit(
        list(estimates.names), estimates.params, estimates.cov, description, df, result.terms, knots
    )


def _count_clusters(groups: Any) -> int | None:
    """With two dimensions the smaller counts. A single group, as for crossed effects, is no clustering."""
    if groups is None:
        return None
    count = int(pd.DataFrame(np.asarray(groups).reshape(len(groups), -1)).nunique().min())
    return count if count > 1 else None


def _read_linearmodels(result: Any) -> ReadFit:
    # A panel result has no public record of its clusters.
    estimator = getattr(getattr(result, "_deferred_cov", None), "__self__", None)
    groups = getattr(result, "cov_config", {}).get("clusters", getattr(estimator, "_clusters", None))
    clusters = _count_clusters(groups)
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
    df = float(clusters - 1 if clusters else result.df_resid)
    use_t = getattr(result, "debiased", False) or getattr(result, "_debiased", False)
    params, cov = result.params.to_numpy(), result.cov.to_numpy()
    return ReadFit(names, params, cov, description, df, test_df=float(result.df_resid) if use_t else np.inf)


def _read_lifelines(result: Any) -> ReadFit:
    names = [": ".join(label) if isinstance(label, tuple) else str(label) for label in result.params_.index]
    cov = np.asarray(result.variance_matrix_, dtype=float)
    variances = result.summary["se(coef)"].to_numpy() ** 2
    # With robust errors, lifelines gives the model-based matrix, and keeps only the sandwich's diagonal.
    has_covariances = np.allclose(variances, np.diag(cov), rtol=1e-8, atol=0)
    clusters = _count_clusters(getattr(result, "_clusters", None))
    kind = type(result).__name__
    description = Description(
        title=kind,
        method=kind,
        formula=getattr(result, "formula", None),
        outcome=getattr(result, "duration_col", None),
        nobs=len(result.event_observed),
        clusters=clusters,
        exponentiated="hazard ratio" if kind.startswith("Cox") else None,
    )
    df = float(clusters - 1 if clusters else np.sum(result.event_observed) - len(names))
    spec = getattr(getattr(result, "regressors", None), "mappings", {})
    knots = {name: each for design in spec.values() for name, each in _learnt_bases(design).items()}
    cov = cov if has_covariances else np.diag(variances)
    params = result.params_.to_numpy()
    return ReadFit(names, params, cov, description, df, knots=knots, has_covariances=has_covariances)


def _read_pyfixest(result: Any) -> ReadFit:
    # pyfixest has no public names for its covariance, its df or its formula.
    estimates, kind = result.coef(), result._method
    description = Description(
        title=kind,
        method=kind,
        formula=result._fml,
        outcome=result._depvar,
        cov_type=result._vcov_type_detail,
        nobs=int(result._N),
        clusters=min(result._G) if result._is_clustered else None,
        exponentiated={"fepois": "rate ratio", "feglm-logit": "odds ratio"}.get(kind),
    )
    names, df = [str(name) for name in estimates.index], float(result._df_t)
    knots = _learnt_bases(result._model_spec.second_stage.rhs) if hasattr(result, "_model_spec") else {}
    test_df = df if kind == "feols" else np.inf
    return ReadFit(names, estimates.to_numpy(), result._vcov, description, df, knots=knots, test_df=test_df)


def _read_margins(margins: Any) -> ReadFit:
    fit, table = _read_statsmodels(margins.results), margins.summary_frame()
    names = [": ".join(label) if isinstance(label, tuple) else str(label) for label in table.index]
    description = replace(
        fit.description,
        title=f"Marginal effects of {fit.description.title}",
        exponentiated=None,
        heading=table.columns[0],
    )
    params, cov = table.iloc[:, 0].to_numpy(), np.asarray(margins.margeff_cov)
    return ReadFit(names, params, cov, description, fit.df, knots=fit.knots)


def _learnt_bases(design: Any) -> dict[str, np.ndarray]:
    """The knots of each spline of a patsy or formulaic design, and orthogonal polynomials' constants."""
    if hasattr(design, "factor_infos"):
        return {
            factor.name(): np.concatenate([[], *map(knots_of, info.state.get("transforms", {}).values())])
            for factor, info in design.factor_infos.items()
        }
    return {
        name: np.array(state["knots"] if "knots" in state else list(state["alpha"].values()))
        for name, state in getattr(design, "transform_state", {}).items()
        if "knots" in state or "alpha" in state
    }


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


def _design_terms(design: Any, names: list[str]) -> dict[str, slice]:
    """The terms of a patsy formula; other coefficients are terms of their own."""
    if not hasattr(design, "factor_infos"):
        return {}
    owner = {name: term for term, at in design.term_name_slices.items() for name in design.column_names[at]}
    terms: dict[str, slice] = {}
    for at, name in enumerate(names):
        term = owner.get(name, name)
        terms[term] = slice(terms[term].start if term in terms else at, at + 1)
    return terms


def _read_statsmodels(result: Any) -> ReadFit:
    model: Any = getattr(result, "model", None)
    names = _statsmodels_names(result, model)
    params = np.asarray(result.params, dtype=float).ravel(order="F")
    cov = np.asarray(result.cov_params(), dtype=float).reshape(len(params), len(params))
    kind, notes = type(model).__name__, []
    clusters = _count_clusters(getattr(result, "cov_kwds", {}).get("groups", getattr(model, "groups", None)))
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
    data = getattr(model, "data", None)
    design = getattr(data, "model_spec", None) or getattr(data, "design_info", None)
    use_t = getattr(result, "use_t", False)
    test_df = float(getattr(result, "df_resid_inference", None) or result.df_resid) if use_t else np.inf
    terms, knots = _design_terms(design, names), _learnt_bases(design)
    return ReadFit(names, params, cov, description, float(df), terms, knots, test_df)


#: Each reader, under an attribute that marks its kind of result.
_READERS = {
    "margeff_cov": _read_margins,
    "cov_params": _read_statsmodels,
    "variance_matrix_": _read_lifelines,
    "tstat": _read_pyfixest,
    "std_errors": _read_linearmodels,
}


def as_results(result: Any) -> Results:
    """Any supported result as ours, with the tests and intervals that its own package gives."""
    if isinstance(result, Results):
        return result
    fit = read_fit(result)
    return Results(Estimates(fit.names, fit.params, fit.cov, fit.test_df), fit.description, terms=fit.terms)
