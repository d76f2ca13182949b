"""Nonlinear functions of a result's parameters, as results of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from smmissing.errors import FormulaError, silenced
from smmissing.results.base import Details, Results
from smmissing.results.hypotheses import number_names
from smmissing.results.pooled import PooledResults
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Description, DfRule, Estimates, TermPositions

#: Takes parameters along the last axis, and gives quantities along it.
Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class LinearisedDf:
    """The df of a function's contrasts are those of their gradients in the parameters."""

    rule: DfRule
    jacobian: np.ndarray

    def each(self, contrasts: np.ndarray) -> np.ndarray:
        return self.rule.each(contrasts @ self.jacobian)

    def joint(self, contrasts: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, float]:
        return self.rule.joint(contrasts @ self.jacobian, cov)


def _linearise(function: Function, params: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the Jacobian, by central differences that are small beside each error."""
    errors = np.sqrt(np.maximum(np.diag(cov), 0))
    steps = np.maximum(
        1e-4 * np.minimum(errors, np.where(params, np.abs(params), errors)), 1e-9 * np.abs(params)
    )
    moves = np.diag(np.where(steps > 0, steps, 1e-9))
    return function(params), (
        (function(params + moves) - function(params - moves)) / (2 * moves.sum(1)[:, None])
    ).T


def transformed(
    result: Results,
    function: Function,
    names: Sequence[str],
    description: Description,
    terms: TermPositions | None = None,
    details: Sequence[type[Details]] = (),
) -> Results:
    """Return `function` of each posterior draw or each imputation, or else by the delta method."""
    with np.errstate(all="ignore"):
        value, jacobian = _linearise(function, result.estimates.params, result.estimates.cov)
        if (is_undefined := ~np.isfinite(value + jacobian.sum(axis=1))).any():
            raise FormulaError(f"{names[int(is_undefined.argmax())]!r} is not defined at the estimates.")
        if isinstance(result, PosteriorResults):
            with silenced():
                draws = function(result.chains)
                return PosteriorResults(names, draws, description, priors={}, terms=terms, details=details)
        rule = LinearisedDf(result.estimates.df_rule, jacobian)
        if isinstance(result, PooledResults) and result.estimates.df is result.rubin:
            rubin = result.rubin
            each = [_linearise(function, *fit) for fit in zip(rubin.params, rubin.covs, strict=True)]
            values = np.array([own for own, _ in each])
            covs = np.array(
                [slopes @ cov @ slopes.T for (_, slopes), cov in zip(each, rubin.covs, strict=True)]
            )
            if np.isfinite(covs).all():
                return PooledResults(
                    names, values, covs, rubin.df_complete, description, terms=terms, details=details
                )
    cov = jacobian @ result.estimates.cov @ jacobian.T
    return Results(Estimates(names, value, cov, rule), description, terms=terms, details=details)


def nlcom(result: Results, expressions: str | Sequence[str] | Mapping[str, str]) -> Results:
    """Do the work of `Results.nlcom`."""
    listed = [expressions] if isinstance(expressions, str) else expressions
    labelled = dict(listed) if isinstance(listed, Mapping) else {text: text for text in listed}
    names = list(result.estimates.names)
    functions = {
        "np": np,
        "exp": np.exp,
        "log": np.log,
        "sqrt": np.sqrt,
        "abs": np.abs,
        "expit": special.expit,
    }

    def evaluate(text: str, params: np.ndarray) -> np.ndarray:
        scope = {f"_{k}_": params[..., k] for k in range(len(names))}
        try:
            value = eval(number_names(text, names), {"__builtins__": {}, **functions}, scope)
        except (NameError, SyntaxError, TypeError, AttributeError) as error:
            raise FormulaError(
                f"Cannot read {text!r} ({error}). Write it with {', '.join(functions)} and these "
                f"coefficients: {', '.join(names)}."
            ) from None
        return np.broadcast_to(value, params.shape[:-1])

    def function(params: np.ndarray) -> np.ndarray:
        return np.stack([evaluate(text, params) for text in labelled.values()], axis=-1)

    description = replace(
        result.description,
        title="Functions of the coefficients",
        heading="estimate",
        exponentiated=None,
        statistics={},
    )
    return transformed(result, function, list(labelled), description)
