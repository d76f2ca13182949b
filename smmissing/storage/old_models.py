"""The public call, and the options of ``fit``, behind a model and a result of version 0.3.0."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from smmissing.joint.plan import covariate
from smmissing.results.records import FitRequest
from smmissing.storage.frames import polars_types
from smmissing.storage.models import StoredAnalysis, StoredModel
from smmissing.storage.old_objects import names_of

_WORKING = "Working model for "


def _call(function: str, model: Any, source: Any, **arguments: Any) -> StoredModel:
    given = {name: value for name, value in arguments.items() if value is not None}
    polars = polars_types(getattr(model, "polars_frame", None))
    return StoredModel(function, given, source.frame, names_of(source), polars)


def _sampling(size: int, rows: np.ndarray, weights: Any, groups: Any) -> dict[str, np.ndarray]:
    """Spread the weights and clusters of the rows that were used over all rows."""
    spread = {}
    for name, values in {"weights": weights, "groups": groups}.items():
        if values is not None:
            spread[name] = np.zeros(size, dtype=values.dtype)
            spread[name][rows] = values
    return spread


def _glm(model: Any) -> StoredModel:
    own = {"formula": model.formula, "family": model.family, "auxiliary": model._whole.auxiliary}
    return _call("glm", model, model.source, **own, **model._arguments)


def _equations(model: Any) -> StoredModel:
    whole = model._whole
    start = dict(zip(whole.names, whole.start.tolist(), strict=True))
    own = {"function": whole.code["function"], "start": start, "variables": whole.variables}
    sampling = {"auxiliary": whole.auxiliary, "weights": model._weights, "groups": model._groups}
    stored = _call("estimating_equations", model, model.source)
    return StoredModel(stored.function, own | sampling, stored.data, stored.names)


def _ate(model: Any) -> StoredModel:
    problem = model.problem
    sampling = _sampling(len(problem.source.frame), problem.source.rows, problem.weights, problem.groups)
    formulas = {"outcome_formula": model.outcome_formula, "treatment_formula": model.treatment_formula}
    own = {"family": model.family, "auxiliary": problem.auxiliary}
    return _call("ate", model, problem.source, **formulas, **own, **sampling)


def _visits(data: Any) -> dict[str, Any]:
    return {"formula": data.formula, "groups": data.groups, "time": data.time, "auxiliary": data.auxiliary}


def _gee(model: Any) -> StoredModel:
    own = {"family": model.family, "cov_struct": model.cov_struct, **(model.data.offset_arguments or {})}
    return _call("gee", model, model.data.source, **_visits(model.data), **own)


def _mmrm(model: Any) -> StoredModel:
    return _call("mmrm", model, model.data.source, **_visits(model.data))


def _heckman(model: Any) -> StoredModel:
    sampling = _sampling(
        len(model.used), model.used, model.weights if model.is_weighted else None, model.groups
    )
    return _call("heckman", model, model.source, formula=model.formula, selection=model.selection, **sampling)


def _mvn(model: Any) -> StoredModel:
    return _call("mvn", model, model.source, columns=model.columns)


def _table(model: Any) -> StoredModel:
    """The old model kept its counts alone."""
    pairs = zip(model.levels.items(), model.codes.T, strict=True)
    data = pd.DataFrame({name: pd.Categorical.from_codes(codes, levels) for (name, levels), codes in pairs})
    return StoredModel("table", {"columns": list(model.levels), "counts": model.counts}, data)


CALLS: dict[str, Callable[[Any], StoredModel]] = {
    "GLM": _glm,
    "EstimatingEquations": _equations,
    "ATE": _ate,
    "GEE": _gee,
    "MMRM": _mmrm,
    "Heckman": _heckman,
    "MVN": _mvn,
    "ContingencyTable": _table,
}


def analysis_of(result: Any) -> StoredAnalysis | None:
    """Return the rows and settings of an old result's fit."""
    model, description = result.model, result.description
    if model.kind in ("GEE", "MMRM"):
        if description.method not in ("mi", "ipw", "dr"):
            return StoredAnalysis(description.nobs)
        grid = (
            result._weighting.panel.source
            if description.method != "mi"
            else result.analysis.layout.grid.source
        )
        return StoredAnalysis(
            len(grid.rows), grid=[name for name in grid.frame if name in model.data.source._labels]
        )
    if model.kind == "ATE":
        fit = result._estimator
        settings = {name: getattr(fit, name) for name in ("normalize", "truncate")}
        settings["estimand"] = "ATT" if fit.on_treated else "ATE"
        settings["is_augmented"] = fit.outcome_model is not None
        designs = (
            {"response_model": [t.factors for t in fit.response_model.terms]} if fit.response_model else {}
        )
        return StoredAnalysis(model.nobs, settings=settings, designs=designs)
    if model.kind == "GLM":
        source = result.predictor.problem.source
        return StoredAnalysis(len(source.rows), np.isin(np.arange(len(source.frame)), source.rows))
    return StoredAnalysis(description.nobs) if model.kind == "EstimatingEquations" else None


def _terms(terms: Any) -> str:
    return " + ".join(":".join(term) or "1" for term in terms)


def request_of(result: Any) -> FitRequest | None:
    """Return options that name the nuisance models which 0.3.0 fitted, since its defaults are gone."""
    method, state = result.description.method, result.state()
    if "_joint" in state:
        joint, fixed = result._joint, dict[str, dict[str, float]]()
        for selection in joint.selections:
            prefix = f"{selection.variable}: " * (len(joint.selections) > 1)
            values = {name: result._helpers.coefficients[prefix + name] for name in selection.names}
            fixed[selection.variable] = {name: value for name, value in values.items() if not np.isnan(value)}
        models = {
            node.name: covariate(
                None if node.has_default_terms else _terms(node.terms),
                law="auto" if node.may_change_law else node.law,
                bounds=node.bounds,
            )
            for node in joint.plan.nodes
            if isinstance(node.law, str) and not (node.has_default_terms and node.may_change_law)
        }
        options: dict[str, Any] = {
            "models": models,
            "selection": {s.variable: s.formula for s in joint.selections},
        }
        options["fixed"] = {name: values for name, values in fixed.items() if values}
        is_plain = result.description.cov_type == "observed information"
        options |= {"cov_type": "nonrobust"} if is_plain else {}
        options |= {"rng": result.description.seed} if method == "bayes" else {}
        return FitRequest(method, {name: value for name, value in options.items() if value != {}})
    if "_weighting" not in state:
        return None
    options = {k: v for k, v in result._options.state().items() if v is not None} if result._options else {}
    options["cov_type"] = "HC3" if "HC3" in result.description.cov_type else options.get("cov_type", "HC0")
    designs = {name: _terms(t.factors for t in d.terms) for name, (d, _) in result._weighting.designs.items()}
    if len(designs) == 1 and "" not in designs and result.model.kind != "GEE":
        options.setdefault("response", next(iter(designs.values())))
    working = {
        label.removeprefix(_WORKING): text.partition(", ")[2]
        for label, text in result.description.helpers.items()
        if label.startswith(_WORKING)
    }
    return FitRequest(method, {"working": working, **options} if working else options)
