"""Instrumental variables, by two-stage least squares."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from smmissing.analysis.absorbing import Absorbing, without_absorbed
from smmissing.analysis.within import WithinCases, WithinSolution
from smmissing.data.design import Design, Rows, TermCode, parse_formula
from smmissing.data.expression import Expression, Values
from smmissing.data.fixed_effects import outer_characters, split_effects
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.sampling import Sampling
from smmissing.errors import FormulaError, IdentificationError
from smmissing.imputation.setup import Setup, set_up
from smmissing.joint.formula_plan import Models
from smmissing.models.absorbed import AbsorbedDetails, AbsorbingModel, Demeaned
from smmissing.models.base import SCORE_METHODS, constructor
from smmissing.models.details.instruments import InstrumentDetails
from smmissing.numerics.scaling import column_names, gram, whiten
from smmissing.results.records import Extra

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


@dataclass(frozen=True, eq=False, kw_only=True)
class Instrumented(Absorbing):
    """`design` has the controls and the endogenous terms; `first` has the controls and the instruments."""

    title = "Two-stage least squares"
    details = (InstrumentDetails, AbsorbedDetails)

    first: Design

    @cached_property
    def endogenous(self) -> list[int]:
        """Positions in `design`."""
        return [k for k, name in enumerate(self.design.names) if name not in self.first.names]

    @cached_property
    def excluded(self) -> list[int]:
        """The instruments' positions in `first`."""
        return [k for k, name in enumerate(self.first.names) if name not in self.design.names]

    @property
    def designs(self) -> tuple[Design, ...]:
        return self.design, self.first

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.outcome.variables + self.design.variables + self.first.variables))

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.outcome.expression, *{**self.design.expressions, **self.first.expressions}.values()

    @property
    def own_terms(self) -> tuple[TermCode, ...]:
        return tuple(dict.fromkeys([*super().own_terms, *(t.factors for t in self.first.terms if t.factors)]))

    @property
    def complete_case_assumption(self) -> str:
        return (
            "Given the controls and the instruments, whether a row is complete depends neither on its "
            "outcome nor on its endogenous regressors."
        )

    def take(self, rows: np.ndarray, sampling: Sampling | None = None) -> Self:
        return replace(super().take(rows, sampling), first=self.first.take(rows))

    def fit(
        self, rows: Rows, values: Values, weights: np.ndarray | None, start: np.ndarray | None = None
    ) -> WithinSolution:
        demeaned, (raw_X, y) = Demeaned(self, rows, weights), self.net_arrays(rows, values)
        raw_Z, outcome = self.first.matrix(rows, values), demeaned.columns(y[:, None])
        within_X, within_Z = demeaned.columns(raw_X, self.names), demeaned.columns(raw_Z, self.first.names)
        of_X, of_Z = whiten(within_X, names=self.names), whiten(within_Z, names=self.first.names)
        X, Z = of_X.apply(within_X), of_Z.apply(within_Z)
        first_stage = np.linalg.solve(gram(Z, weights), gram(Z, weights, X))
        if np.linalg.svd(first_stage, compute_uv=False)[-1] < 1e-7:
            raise IdentificationError(
                f"Given the controls, no instrument moves {column_names(self.endogenous, self.names)} "
                f"in the {len(y)} rows used. Each endogenous term needs an instrument that predicts it."
            )
        cases = WithinCases(X, Z @ first_stage, outcome[:, 0])
        theta = np.linalg.solve(gram(cases.Z, weights, X), (demeaned.weights * cases.y) @ cases.Z)
        solution = demeaned.solution(cases, theta, of_X.transform)

        def at_values(rows: np.ndarray, values: Values) -> WithinCases:
            new_X, new_y = self.net_arrays(rows, values)
            new_Z = of_Z.apply(demeaned.changed(rows, self.first.matrix(rows, values), raw_Z, within_Z))
            new_y = demeaned.changed(rows, new_y[:, None], y[:, None], outcome)[:, 0]
            return WithinCases(
                of_X.apply(demeaned.changed(rows, new_X, raw_X, within_X)), new_Z @ first_stage, new_y
            )

        def on_instruments(column: np.ndarray, is_fitted: bool = True) -> tuple[np.ndarray, WithinSolution]:
            slopes = np.linalg.solve(gram(Z, weights), (demeaned.weights * column) @ Z)
            fit = demeaned.solution(WithinCases(Z, Z, column), slopes * is_fitted, of_Z.transform)
            return (of_Z.transform @ slopes)[self.excluded], fit

        def statistics() -> dict[str, Extra]:
            """The first stages' coefficients, and then those of the residuals on the same columns."""
            stages = [on_instruments(within_X[:, k]) for k in self.endogenous]
            stages.append(on_instruments(cases.at(theta).score, is_fitted=False))
            extras = demeaned.statistics(y, cases.y, y - raw_X @ (of_X.transform @ theta))
            extras["instrument slopes"] = np.array([slopes for slopes, _ in stages])
            extras["instrument df"] = solution.sampling.df(stages[0][1].df_resid)
            own, size = np.ix_(self.excluded, self.excluded), solution.sampling.size
            for kind in ("nonrobust", "HC1"):
                covs = np.array([fit.covariance(kind, demeaned.sampling)[own] for _, fit in stages])
                if solution.sampling.groups is None:
                    # Sargan's and Hansen's statistics spend degrees of freedom only on absorbed effects.
                    covs[-1] *= stages[0][1].df_resid / (size - demeaned.absorption.size)
                extras[f"instrument cov, {kind}"] = covs
            return extras

        solution.at_values, solution.statistics = at_values, statistics
        return solution


@set_up.register
def _set_up_instrumented(analysis: Instrumented, models: Models) -> Setup:
    """The outcome is modelled given the instruments too, so no regressor is taken as exogenous.

    An endogenous regressor's model also gets those terms of the first stage that are known before it.
    """
    setup = set_up.dispatch(Absorbing)(analysis, models)
    plan, nodes = setup.plan, []
    for node in plan.nodes:
        if node.has_default_terms and node.name not in analysis.first.variables + analysis.auxiliary:
            known = set(plan.reads(node.terms))
            stage = [term.factors for term in analysis.first.terms if term.variables <= known]
            terms = tuple({frozenset(term): term for term in (*node.terms, *stage)}.values())
            node = replace(node, terms=terms, has_default_terms=terms == node.terms)
        nodes.append(node)
    return replace(setup, plan=replace(plan, nodes=tuple(nodes)))


def _split_instruments(formula: str) -> tuple[str, str]:
    """Return the second stage's formula, and the first stage's right-hand side."""
    marks = [position for position, character in outer_characters(formula) if character in "[]"]
    spans = [(a, b) for a, b in zip(marks[::2], marks[1::2], strict=False) if "~" in formula[a:b]]
    if len(spans) != 1 or "~" not in formula[: spans[0][0]]:
        raise FormulaError(
            f"The formula {formula!r} must have one bracket of endogenous terms and their instruments, as in "
            "'y ~ w + [d1 + d2 ~ z1 + z2]'."
        )
    ((start, end),) = spans
    before, after, (endogenous, _, instruments) = (
        formula[:start],
        formula[end + 1 :],
        formula[start + 1 : end].partition("~"),
    )
    if before.rstrip()[-1] not in "~+" or after.lstrip()[:1] not in ("", "+", "-"):
        raise FormulaError(
            f"In {formula!r}, the bracket must be added to the other terms. Write a product inside it, as in "
            "'[d + d:w ~ z + z:w]'."
        )
    return f"{before}{endogenous}{after}", f"{before.partition('~')[2]}{instruments}{after}"


def _require_instruments(analysis: Instrumented) -> None:
    exogenous = {term.name for term in analysis.first.terms}
    for term in analysis.design.terms:
        users = [each.name for each in analysis.first.terms if term.variables <= each.variables]
        if term.name not in exogenous and term.factors and users:
            raise FormulaError(
                f"{term.name!r} is endogenous, but {users[0]!r} reads it and would be exogenous. Move that "
                "term to the left of '~' in the bracket, and give it an instrument."
            )
    if not 0 < len(analysis.endogenous) <= len(analysis.excluded):
        raise IdentificationError(
            f"The model has {len(analysis.endogenous)} endogenous columns and {len(analysis.excluded)} "
            "instruments that are not also controls. It needs at least one of the former, and no fewer of "
            "the latter."
        )
    if analysis.outcome.name in analysis.first.expressions:
        raise FormulaError(f"The outcome {analysis.outcome.name!r} cannot be an instrument. Remove it.")


@constructor
def iv(formula: str, data: Any, **arguments: Unpack[DataOptions]) -> AbsorbingModel[Instrumented]:
    """Set up an instrumental-variables regression in which any variable may be missing.

    The estimator is two-stage least squares. Its results also have ``first_stage``, with the F statistic of
    the instruments, and ``test_overidentification()``.

    Parameters
    ----------
    formula : str
        ``"y ~ controls + [endogenous ~ instruments]"``, as in linearmodels. Fixed effects follow ``|``.
    data : DataFrame
    **arguments
        ``auxiliary``, ``weights``, ``groups``, ``panel`` and the rest, as for `glm`.

    Returns
    -------
    Model
        Its ``fit`` has the methods mi, cc, ipw and, without fixed effects, dr.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.iv("lwage ~ exper + black + IQ + [educ ~ nearc4]", smm.datasets.load("card"))
    >>> round(float(model.fit("cc").first_stage.loc["educ", "F"]))
    15
    """
    intake, (stages, effects) = Intake(data, **arguments), split_effects(formula)
    second, first = _split_instruments(stages)
    analysis = Instrumented.absorb(second, effects, intake.source, first=None)
    terms = parse_formula(first)[1]
    design = Design([(), *terms] if effects else terms, intake.source, analysis.design.expressions.values())
    analysis = replace(analysis, formula=formula, first=without_absorbed(design, analysis.effects))
    _require_instruments(analysis)
    methods = {name: method for name, method in SCORE_METHODS.items() if name != "dr" or not effects}
    return AbsorbingModel(analysis, intake, methods)
