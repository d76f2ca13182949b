"""The average effect of a binary treatment."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from smmissing.analysis.regression import Problem, rows_in_use
from smmissing.data.arguments import read_groups, read_names, read_weights
from smmissing.data.completion import polars_frame
from smmissing.data.design import Design, TermCode, parse_formula
from smmissing.data.expression import Expression
from smmissing.data.outcome import Outcome, compile_formula, require_in_range
from smmissing.data.source import Source
from smmissing.errors import DataError, FormulaError
from smmissing.models.options import fit_method
from smmissing.numerics.families import resolve_family
from smmissing.numerics.scaling import whiten

METHODS = {name: f"methods.ate:fit_{name}" for name in ("dr", "ipw", "mi")}


class ATE:
    """An outcome formula and a treatment formula with their data, ready to be fitted. Made by `ate`.

    Attributes
    ----------
    problem : Problem
        The outcome given the treatment and the terms of both formulas.
    confounders : Design
        The terms of both formulas that do not read the treatment.
    settings : tuple of dict
        The value of the treatment's column in each arm, if `outcome_model` reads it.
    """

    methods = METHODS

    def __init__(
        self,
        outcome_formula: str,
        treatment_formula: str,
        data: Any,
        family: Any = "gaussian",
        *,
        auxiliary: str | Sequence[str] | None = None,
        weights: Any = None,
        groups: Any = None,
    ) -> None:
        source, self.family = Source(data), resolve_family(family)
        self.polars_frame = polars_frame(data)
        self.outcome_formula, self.treatment_formula = outcome_formula, treatment_formula
        outcome, written = compile_formula(outcome_formula, source)
        require_in_range(outcome, self.family, source)
        treatment, assignment = _compile_treatment(treatment_formula, source, outcome, written)
        in_arm = _without_treatment(written, treatment)
        known = [treatment.expression, *written.expressions.values(), *assignment.expressions.values()]
        terms = _distinct([(), (treatment.name,), *in_arm, *(term.factors for term in assignment.terms)])
        design = Design(terms, source, known)
        own = outcome.variables + design.variables
        extra = tuple(name for name in read_names(source, auxiliary, "auxiliary") if name not in own)
        used = rows_in_use(source, own + extra)
        sampling, clusters = read_weights(source, weights, used), read_groups(source, groups, used)
        rows = np.flatnonzero(rows_in_use(source, own + extra, sampling))
        whole = Problem(
            outcome_formula, source, outcome, design, self.family, extra, sampling, clusters, model=self
        )
        self.problem, self.treatment = whole.take(rows), treatment.take(rows)
        self.treatment_model, self.outcome_model = assignment.take(rows), self.problem.helper_design(in_arm)
        treated = design.terms_of(treatment.variables)
        self.confounders = self.problem.helper_design(t.factors for t in design.terms if t not in treated)
        self.source, self.nobs, self.groups = self.problem.source, self.problem.nobs, self.problem.groups
        self.settings = self._settings()
        self.endog_names, self.exog_names = outcome.name, ["ATE", "mean[0]", "mean[1]"]
        for checked in (self.treatment_model, *[self.outcome_model] * (not self.settings[0])):
            matrix = checked.matrix()
            complete = matrix[~np.isnan(matrix).any(axis=1)]
            if len(complete) >= 0.9 * len(matrix) and (
                len(complete) == len(matrix) or complete.any(axis=0).all()
            ):
                whiten(complete, names=checked.names)

    def _settings(self) -> tuple[dict[str, float], dict[str, float]]:
        read = [name for name in self.treatment.variables if name in self.outcome_model.variables]
        settings: tuple[dict[str, float], dict[str, float]] = {}, {}
        for name in read:
            for arm, setting in enumerate(settings):
                values = self.problem.source.variable(name).values[self.treatment.observed == arm]
                if np.ptp(values) > 0:
                    raise FormulaError(
                        f"The outcome formula reads {name!r}, which defines the treatment "
                        f"{self.treatment.name!r} and varies within an arm. Remove it: the outcome model is "
                        "fitted in each arm."
                    )
                setting[name] = values[0]
        return settings

    def __repr__(self) -> str:
        return (
            f"<smmissing ATE {self.outcome_formula!r}, {self.treatment_formula!r}; {self.problem.nobs} rows>"
        )

    def fit(self, method: str = "dr", **options: Any) -> Any:
        """Estimate the effect. An incomplete treatment or confounder is multiply imputed.

        Parameters
        ----------
        method : {"dr", "ipw", "mi"}
            Augmented inverse-probability weighting, weighting alone, or either of them after imputing the
            outcome too.
        **options
            The method's own options, listed in the manual. Any other is a ``TypeError``.

        Returns
        -------
        EffectResults
        """
        return fit_method(self.methods, method, self, options, resample=_resample)


def _resample(model: ATE, rows: np.ndarray, groups: np.ndarray | None) -> ATE:
    from smmissing.methods.bootstrap import resample_problem

    taken = copy.copy(model)
    taken.problem = resample_problem(model.problem, rows, groups)
    for part in ("treatment", "treatment_model", "outcome_model", "confounders"):
        setattr(taken, part, getattr(model, part).take(rows))
    return taken


def _compile_treatment(
    formula: str, source: Source, outcome: Outcome, written: Design
) -> tuple[Outcome, Design]:
    left = parse_formula(formula)[0]
    if len(left) != 1 or len(left[0]) != 1:
        raise FormulaError(f"The treatment formula {formula!r} must have the form 'treatment ~ x + z'.")
    expression = Expression(left[0][0], source)
    seen = expression.observed[..., ~expression.is_undefined(expression.observed)]
    values = np.unique(seen).astype(float).tolist()
    if values != [0, 1]:
        shown = list(expression.levels or values) if len(values) > 1 else "one"
        raise DataError(
            f"The treatment {expression.name!r} must have two levels, or be 0 and 1, but its values in "
            f"{seen.shape[-1]} rows are {shown[:6]}. Name the treated, as in I({expression.name} == ...)."
        )
    treatment, assignment = compile_formula(formula, source)
    results = [
        name for name in outcome.variables if name not in written.variables and len(outcome.variables) == 1
    ]
    for name in (*results, *treatment.variables):
        if name in assignment.variables or (name in results and name in treatment.variables):
            raise FormulaError(
                f"The treatment formula reads {name!r} as a confounder or as both sides. Remove it."
            )
    return treatment, assignment


def _without_treatment(written: Design, treatment: Outcome) -> list[TermCode]:
    """Return the outcome model's terms within one arm, where a factor that is the treatment is constant."""
    is_column = treatment.expression.is_raw
    constant = {
        code
        for code, expression in written.expressions.items()
        if code == treatment.name or (is_column and expression.variables == treatment.variables)
    }
    return _distinct([(), *(tuple(c for c in term.factors if c not in constant) for term in written.terms)])


def _distinct(terms: Sequence[TermCode]) -> list[TermCode]:
    return list({frozenset(term): term for term in terms}.values())


def ate(
    outcome_formula: str,
    treatment_formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    auxiliary: str | Sequence[str] | None = None,
    weights: Any = None,
    groups: Any = None,
) -> ATE:
    """Set up the estimation of an average treatment effect, with any variable possibly incomplete.

    Parameters
    ----------
    outcome_formula : str
        The outcome given the confounders. It is fitted in each arm, so it need not name the treatment.
    treatment_formula : str
        The treatment given the confounders, for a logistic model. The treatment is 0 and 1, boolean, or has
        two levels of which the second is the treated.
    data : DataFrame
    family : str or statsmodels family
        Of the outcome model, as for `smmissing.glm`.
    auxiliary : list of str, optional
        Columns that predict missingness or the missing values, and are not adjusted for.
    weights : str, Series or array, optional
        Sampling weights.
    groups : str, Series or array, optional
        Cluster identifiers.

    Returns
    -------
    ATE
        Call its ``fit(method=...)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.ate("wt82_71 ~ age + wt71", "qsmk ~ age + sex + wt71", smm.datasets.load("nhefs"))
    >>> list(model.fit().params.index)
    ['ATE', 'mean[0]', 'mean[1]']
    """
    return ATE(
        outcome_formula, treatment_formula, data, family, auxiliary=auxiliary, weights=weights, groups=groups
    )
