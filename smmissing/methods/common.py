"""What the methods of `smmissing.glm` share: describing a fit, and checking its complete rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from smmissing.analysis.regression import Predictor, Problem
from smmissing.data.checks import require_pairs_observed
from smmissing.data.expression import Expression
from smmissing.data.source import Source
from smmissing.errors import IdentificationError
from smmissing.numerics.families import Family
from smmissing.numerics.regression import GLMFit, fit_glm
from smmissing.results.records import Description


def describe(problem: Problem, method: str, **fields: Any) -> Description:
    """The description of a fit to all of the problem's rows; `fields` add to it or replace parts."""
    family, event = problem.family, problem.outcome.event
    defaults: dict[str, Any] = {
        "title": "Linear model" if family.linear else "Generalized linear model",
        "formula": problem.formula,
        "outcome": problem.outcome.name,
        "event": None if event is None else str(event),
        "family": family.name.replace("_", " "),
        "link": family.link.name,
        "nobs": problem.nobs,
        "nobs_supplied": len(problem.source.frame),
        "nobs_complete": int(problem.complete.sum()),
        "clusters": None if problem.groups is None else int(np.count_nonzero(np.bincount(problem.groups))),
        "exponentiated": _ratio_name(family),
    }
    return Description(method=method, **{**defaults, **fields})


def result_arguments(problem: Problem) -> dict[str, Any]:
    """The keyword arguments that give a result its model, its terms and its predictions."""
    return {"model": problem.model, "terms": problem.design.term_slices, "predictor": Predictor(problem)}


def _ratio_name(family: Family) -> str | None:
    if family.name == "binomial":
        return {"logit": "odds ratio", "log": "risk ratio", "cloglog": "hazard ratio"}.get(family.link.name)
    if family.link.name == "log":
        return "rate ratio" if family.discrete else "mean ratio"
    return None


def covariance_name(cov_type: str, weighted: bool, clustered: bool) -> str:
    """What `GLMFit.covariance` computes when asked for `cov_type`."""
    if clustered:
        return f"cluster {cov_type}" if cov_type in ("HC2", "HC3") else "cluster"
    return "HC0" if weighted and cov_type == "nonrobust" else cov_type


def alpha_statistic(family: Family) -> dict[str, float | str]:
    """The summary's entry for a negative binomial's alpha."""
    if family.name != "negative_binomial":
        return {}
    return {"Alpha" if family.estimates_alpha else "Alpha (fixed)": getattr(family, "alpha", np.nan)}


def fit_complete_rows(problem: Problem, weights: np.ndarray | None) -> GLMFit:
    """Fit the analysis model to the complete rows. `weights` has a value for every row."""
    rows = slice(None) if problem.complete.all() else np.flatnonzero(problem.complete)
    return fit_glm(
        problem.design.matrix(rows),
        problem.outcome.values(rows),
        problem.family,
        None if weights is None else weights[rows],
        None if problem.offset is None else problem.offset[rows],
        names=problem.design.names,
    )


def require_complete_rows(
    source: Source, variables: Iterable[str], expressions: Iterable[Expression], n_params: int
) -> None:
    """Refuse data whose complete rows are too few, or lack a level that the other rows have."""
    counts = {name: int(source.variable(name).missing.sum()) for name in variables}
    complete = ~source.any_missing(name for name, count in counts.items() if count)
    gaps = ", ".join(f"{name!r} in {count}" for name, count in counts.items() if count)
    if gaps and complete.sum() <= n_params:
        require_pairs_observed(source, list(counts))
        raise IdentificationError(
            f"Only {complete.sum()} of {len(source)} rows are complete, too few for {n_params} coefficients "
            f"(missing: {gaps}). Use method='mi', which uses partly observed rows, or fewer variables."
        )
    if gaps and (level := find_absent_level(source, expressions, complete, ~complete)):
        raise IdentificationError(
            f"{level}, none of them complete, so this method cannot estimate its effect. "
            "Merge it with another level, or use method='mi' or 'ml'."
        )


def find_absent_level(
    source: Source, expressions: Iterable[Expression], within: np.ndarray, among: np.ndarray
) -> str | None:
    """Describe a level that some rows of `among` have, and no row of `within`."""
    for expression in expressions:
        if expression.levels is not None:
            codes, size = expression.observed + 1, len(expression.levels) + 1
            absent = np.bincount(codes, among, size) * (np.bincount(codes, within, size) == 0)
            if absent[1:].any():
                code = int(absent[1:].argmax())
                rows = source.name_rows(among & (expression.observed == code))
                return f"Level {expression.levels[code]!r} of {expression.name!r} occurs in {rows}"
    return None
