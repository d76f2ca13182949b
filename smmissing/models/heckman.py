"""Heckman's model for an outcome that is seen only in a self-selected sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_weights
from smmissing.data.counterfactual import Filled, values_on
from smmissing.data.design import Design, TermCode, parse_formula
from smmissing.data.intake import FlatIntake, Intake
from smmissing.data.outcome import Outcome, compile_formula
from smmissing.data.rules import Rules
from smmissing.data.screening import require_well_coded
from smmissing.data.source import Source
from smmissing.data.subset import columns_of, restrict
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.joint.formula_plan import Models
from smmissing.margins.estimate import get_margeff
from smmissing.margins.population import Population
from smmissing.margins.rows import WeightedRows
from smmissing.methods.mi import fit_mi
from smmissing.methods.options import CovarianceOptions, Method, RandomOptions
from smmissing.models.base import Model, Subject, constructor
from smmissing.models.details.heckman import selection_parts
from smmissing.models.glm import glm
from smmissing.models.heckman_estimators import ESTIMATORS, SelectedSample
from smmissing.models.heckman_imputation import COV_TYPES, SelectionAnalysis
from smmissing.numerics.families import resolve_family
from smmissing.numerics.means import LinkMean
from smmissing.parallel import Seed
from smmissing.results.base import MarginsRequest, Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.likelihood import LikelihoodResults
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Unpack


class HeckmanImputationOptions(CovarianceOptions, RandomOptions, total=False):
    estimator: str
    m: int | None
    models: Models


class Heckman(Model):
    """An outcome equation and a selection equation with their data. Made by `heckman`.

    Attributes
    ----------
    selectors, selected, usable : ndarray
        On the rows of the selection equation, which `used` marks. `usable` marks the selected rows that have
        the whole outcome equation; `outcome` and `design` hold those alone.
    """

    def __init__(self, formula: str, selection: str, intake: Intake) -> None:
        self.methods = {
            "ml": Method(partial(_fit_complete, "ml"), CovarianceOptions),
            "twostep": Method(partial(_fit_complete, "twostep"), CovarianceOptions),
            "mi": Method(_fit_imputed, HeckmanImputationOptions),
        }
        self.formula, self.selection, self.source, self._intake = formula, selection, intake.source, intake
        source = self.source
        outcome_columns, covariates = (columns_of(side, source) for side in parse_formula(formula))
        indicator, terms = parse_formula(selection)
        predictors = columns_of(terms, source)
        if shared := [name for name in predictors if name in outcome_columns and name not in covariates]:
            raise FormulaError(
                f"The selection equation reads the outcome {shared[0]!r}, which unselected rows lack. Remove "
                "it: the model lets selection depend on the outcome through rho."
            )
        # A row that skips the outcome, or one of its covariates, is still part of the selection equation.
        intake.admit(predictors)
        require_well_coded(source, [*covariates, *outcome_columns * (not indicator)])
        for name in outcome_columns + covariates + predictors:
            if source.variable(name).limits is not None:
                raise DataError(f"heckman cannot use the brackets of {name!r}. Leave out that rule.")
        measured = ~source.any_missing(outcome_columns)
        selected = _read_indicator(indicator, source) if indicator else measured.astype(float)
        used = ~source.any_missing(predictors) & ~np.isnan(selected)
        blank = source.all_missing(outcome_columns + covariates + predictors)
        sizes = read_weights(source, intake.weights, used)
        counted = ~blank & (sizes is None or sizes != 0)
        self.notes = _left_out(
            source, counted & ~used, predictors + columns_of(indicator, source), "left out"
        )
        used, self.sampling = intake.sample(used)
        usable = used & (selected == 1) & measured & ~source.any_missing(covariates)
        unusable = used & (selected == 1) & ~usable
        self.notes += _left_out(
            source, unusable, outcome_columns + covariates, "used in the selection equation only"
        )
        self.selected, self.usable, self.nobs = selected[used] == 1, usable[used], int(used.sum())
        self.used, self._indicator = used, np.where(counted, selected, np.nan)
        lacks = source.any_missing(predictors) | ((selected == 1) & measured & source.any_missing(covariates))
        #: Whether ml and twostep would leave out some of what a row says, for want of a covariate.
        self.lacks_covariates = bool((lacks & ~np.isnan(self._indicator)).any())
        self._require_both_kinds(source, predictors, ~used & counted & (selected == 0))

        self.selection_design = Design(terms, restrict(source, used, predictors))
        self.selectors = self.selection_design.matrix()
        self.outcome, self.design = compile_formula(
            formula, restrict(source, usable, outcome_columns + covariates)
        )
        self.endog_names, self.exog_names = self.outcome.name, list(self.design.names)
        if len(pd.unique(self.outcome.observed)) <= 2:
            raise DataError(
                f"The outcome {self.endog_names!r} has at most two values in its {usable.sum()} selected "
                "rows, but this model needs a continuous one. Use smm.glm with selection=, or smm.bounds."
            )
        self.excluded = [name for name in predictors if name not in covariates]

    @cached_property
    def analysis(self) -> SelectionAnalysis:
        """Both equations on every row that is known to be selected or not, for mi."""
        whole = SelectionAnalysis.compile(self.formula, self.selection, self.source, self._indicator)
        whole = replace(whole, auxiliary=self._intake.auxiliary(whole.variables + whole.outcome.variables))
        return whole.on_rows(*self._intake.sample(~np.isnan(self._indicator)))

    def _require_both_kinds(self, source: Source, predictors: Sequence[str], lost: np.ndarray) -> None:
        if not self.usable.any():
            raise IdentificationError(
                f"None of the {len(source)} rows is selected and has every variable of both equations."
            )
        if self.selected.all() and lost.any():
            lacking = [name for name in predictors if source.variable(name).missing[lost].any()]
            raise IdentificationError(
                f"All {lost.sum()} unselected rows lack one of {lacking}. The selection equation can use "
                "only variables that are known whether or not the outcome is."
            )
        if self.selected.all():
            raise IdentificationError(
                f"The outcome is observed in all {self.nobs} rows, so there is no selection to model. "
                "Include the unselected rows with NaN as their outcome, or name an indicator: "
                "selection='works ~ x + z'."
            )

    def describe(self, method: str, cov_type: str, notes: Sequence[str]) -> Description:
        """What the summary says about a fit."""
        helpers, notes = {"Selection": self.selection}, [*self.notes * (method != "mi"), *notes]
        if self.excluded:
            helpers["Excluded from the outcome equation"] = ", ".join(self.excluded)
        else:
            notes.append(
                "There is no exclusion restriction: every variable of the selection equation is also in the "
                "outcome's. The correction then rests on normality and the form of the equations alone, and "
                "is fragile."
            )
        return Description(
            title="Heckman selection model",
            method=method,
            formula=self.formula,
            outcome=self.endog_names,
            cov_type=cov_type,
            nobs=self.nobs,
            nobs_supplied=len(self.source),
            nobs_complete=int(self.usable.sum()),
            clusters=self.sampling.n_clusters,
            helpers=helpers,
            assumption="the errors of the two equations are jointly normal, whatever the covariates.",
            notes=notes,
            statistics={"Rows selected": int(self.selected.sum())},
        )

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        """Average over selected and unselected rows alike. The design lacks the latter."""
        if result.completions is not None:
            return get_margeff(result, self.analysis.population(result.completions), request)
        design, values = self.design, values_on(self.design, self.source.take(np.flatnonzero(self.used)))
        rows = np.flatnonzero(~np.isnan(sum(values.values(), np.zeros(self.nobs))))
        cases = WeightedRows(np.arange(self.nobs), values, self.sampling.row_weights).take(rows)
        cases = cases.take(
            np.isfinite(Filled(design, cases.rows, cases.values).columns(design.terms)).all(axis=0)
        )
        count = len(cases.rows)
        text = f"all {count} rows" if count == self.nobs else f"the {count} rows whose covariates are known"
        text += ", selected or not. The outcome is the one that would be seen without selection"
        population = Population(
            design,
            LinkMean(resolve_family("gaussian"), len(design.names)),
            None,
            self.sampling,
            lambda: [[cases]],
            text,
        )
        return get_margeff(result, population, request)

    def subject(self, result: Results) -> Subject:
        variables = self.outcome.variables + self.design.variables + self.selection_design.variables
        frame, selected = (
            self.source.frame.iloc[np.flatnonzero(self.used)[self.usable]],
            np.flatnonzero(self.usable),
        )
        sampling = self.sampling.take(selected)

        def naive() -> Results:
            model = glm(self.formula, frame, weights=sampling.weights, groups=sampling.groups)
            return model.fit("cc", cov_type="nonrobust")

        return Subject(self.source, variables, (), naive, "Selected rows", sampling.weights is not None)

    @overload
    def fit(self, method: Literal["ml"], **options: Unpack[CovarianceOptions]) -> LikelihoodResults: ...
    @overload
    def fit(self, method: Literal["twostep"], **options: Unpack[CovarianceOptions]) -> Results: ...
    @overload
    def fit(self, method: Literal["mi"], **options: Unpack[HeckmanImputationOptions]) -> ImputedResults: ...
    @overload
    def fit(self, method: None = None, **options: Any) -> Results: ...
    def fit(self, method: str | None = None, **options: Any) -> Results:
        """Fit both equations. The model and the data stay as they are.

        Parameters
        ----------
        method : {"ml", "twostep", "mi"}, optional
            The first two leave out rows that lack a covariate. The default is mi if there are any, else ml.
        **options
            ``cov_type``: ``"nonrobust"`` (the default), ``"HC0"`` or ``"HC1"``. With `weights` the covariance
            is always a sandwich, and with `groups` a clustered one. Under mi, ``estimator`` is ``"ml"`` (the
            default) or ``"twostep"``, and ``m``, ``models``, ``rng``, ``n_jobs`` and ``progress`` are as for
            `glm`.

        Returns
        -------
        Results
            With the attributes of `HeckmanDetails`.
        """
        return self.run(method or ("mi" if self.lacks_covariates else "ml"), options)


def _fit_complete(method: str, model: Heckman, *, cov_type: str | None = None) -> Results:
    cov_type = cov_type or "nonrobust"
    if cov_type not in COV_TYPES:
        raise ValueError(f"cov_type must be 'nonrobust', 'HC0' or 'HC1', not {cov_type!r}.")
    arrays = model.selected, model.usable, model.design.matrix(), model.outcome.observed, model.sampling
    names = model.selection_design.names, model.exog_names, model.endog_names
    fit, notes, likelihood = ESTIMATORS[method](SelectedSample(model.selectors, *arrays, *names), cov_type)
    description = model.describe(method, model.sampling.covariance_name(cov_type), notes)
    parts = selection_parts(model, fit.extras, description)
    if likelihood is None:
        return Results(*fit.report(model, description), **parts)
    return LikelihoodResults(*fit.report(model, description), likelihood, **parts)


def _fit_imputed(
    model: Heckman,
    *,
    estimator: str = "ml",
    cov_type: str | None = None,
    m: int | None = None,
    models: Models = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> ImputedResults:
    if estimator not in ESTIMATORS:
        raise ValueError(f"estimator must be 'ml' or 'twostep', not {estimator!r}.")
    analysis = replace(model.analysis, estimator=estimator, description=model.describe("mi", "", []))
    result = fit_mi(
        analysis, cov_type=cov_type, m=m, models=models, rng=rng, n_jobs=n_jobs, progress=progress
    )
    result.model, result.predictor = model, selection_parts(model, {}, result.description)["predictor"]
    return result


def _read_indicator(left: Sequence[TermCode], source: Source) -> np.ndarray:
    if len(left) > 1 or len(left[0]) != 1:
        raise FormulaError("The selection equation takes one indicator on its left, as in 'works ~ x + z'.")
    values = Outcome(left[0][0], source).observed
    if (wrong := (values != 0) & (values != 1) & ~np.isnan(values)).any():
        raise DataError(
            f"The indicator {left[0][0]!r} is not 0 or 1 in {source.name_rows(wrong)}. Code selected rows as "
            "1."
        )
    return values


def _left_out(source: Source, rows: np.ndarray, names: Sequence[str], fate: str) -> list[str]:
    lacking = ", ".join(name for name in names if source.variable(name).missing[rows].any())
    condition = "That is unbiased only if lacking these is unrelated to the errors of the equations."
    return [f"{rows.sum()} rows that lack {lacking} were {fate}. {condition}"] if rows.any() else []


@constructor
def heckman(
    formula: str,
    selection: str,
    data: Any,
    *,
    auxiliary: str | Sequence[str] | None = None,
    weights: Any = None,
    groups: Any = None,
    rules: Rules = None,
) -> Heckman:
    """Set up a linear regression whose outcome is observed only in a self-selected sample.

    Parameters
    ----------
    formula : str
        The outcome equation. Its covariates may be missing in unselected rows.
    selection : str
        The right-hand side of the probit for the outcome being observed. It should hold a variable that
        `formula` does not. With an indicator on its left, as in ``"works ~ x + z"``, outcomes are ignored
        where that is 0.
    data : DataFrame
        Selected and unselected rows.
    auxiliary : list of str, optional
        Further columns from which to impute covariates.
    weights : str, Series or array, optional
        Sampling weights. Their scale does not matter.
    groups : str, Series or array, optional
        Cluster identifiers.
    rules : dict, optional
        As for `glm`, but without brackets.

    Returns
    -------
    Heckman
        Call its ``fit()``.

    Examples
    --------
    >>> import smmissing as smm
    >>> mroz = smm.datasets.load("mroz")
    >>> selection = "educ + exper + expersq + nwifeinc + age + kidslt6 + kidsge6"
    >>> round(smm.heckman("lwage ~ educ + exper + expersq", selection, mroz).fit().rho, 4)
    0.0266
    """
    return Heckman(
        formula, selection, FlatIntake(data, auxiliary=auxiliary, weights=weights, groups=groups, rules=rules)
    )
