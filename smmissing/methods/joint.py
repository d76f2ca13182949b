"""What ml and bayes say about their joint model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from smmissing.analysis.regression import Regression
from smmissing.errors import FormulaError
from smmissing.joint.integration.likelihood import Completed, completions
from smmissing.joint.likelihood.model import JointModel
from smmissing.joint.likelihood.readout import Readout, read_factor
from smmissing.results import layout
from smmissing.results.base import Details, ResultParts, Results
from smmissing.results.likelihood import FilledLikelihoodResults, LikelihoodResults, RatioTest
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Description, Table

#: Makes the results for some quantities, which are functions of all the model's parameters.
Report = Callable[[Readout, Description], Results]


@dataclass(frozen=True, eq=False)
class NuisanceResults:
    """The fitted models around the analysis, and each selection coefficient's fixed value or NaN."""

    covariates: Mapping[str, Results]
    selection: Results | None = None
    coefficients: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class JointFit:
    """A joint model at its estimate, with the covariance of all its parameters.

    `refit` maximises another model's likelihood from its starting point; a posterior has none.
    """

    model: JointModel
    cov: np.ndarray
    nuisance: NuisanceResults
    refit: Callable[[JointModel], LikelihoodResults] | None = None
    integration_error: float = 0.0
    selection_test: RatioTest | None = None

    def completed(self) -> Iterator[Completed]:
        """Yield the population that the fit implies: the analysis's rows, with their covariates filled in.

        Each row's weights, over all that is yielded, sum to its sampling weight.
        """
        model = self.model
        for rows, values, weights in completions(
            model.sequential, model.state.params, model.analysis.covariates
        ):
            yield Completed(model.order[rows], values, weights)

    def comparable(self, own: LikelihoodResults, smaller: LikelihoodResults) -> LikelihoodResults:
        """Return a smaller fit beside this one's covariate models, if it came with others."""
        if smaller.joint is None or self.refit is None:
            return smaller
        mine, theirs = self.model, smaller.joint.model
        is_chosen = any(node.may_add_terms or node.may_change_law for node in theirs.plan.nodes)
        data, other_data = own.likelihood.data, smaller.likelihood.data
        offsets = [np.sum(0 if m.analysis.offset is None else m.analysis.offset) for m in (mine, theirs)]
        if (
            (is_chosen or data.keys() != other_data.keys())
            and len(smaller.params) < len(own.params)
            and other_data.items() <= data.items()
            and set(theirs.analysis.variables) <= set(mine.analysis.variables)
            and [s.formula for s in mine.selections] == [s.formula for s in theirs.selections]
            and np.isclose(*offsets)
            and own.spans(smaller)
        ):
            return self.refit(
                mine.with_analysis(tuple(term.factors for term in theirs.analysis.design.terms))
            )
        return smaller


class JointDetails(Details):
    """What ml and bayes add for a regression: the models for its covariates, and for selection."""

    result: LikelihoodResults | PosteriorResults

    @property
    def _joint(self) -> JointFit:
        joint = (self.result.own if isinstance(self.result, LikelihoodResults) else self.result).joint
        if joint is None:
            raise AttributeError(
                "This fit filled in the missing values by imputation, so it has no posterior for its "
                "covariate models. To get one, name each of them in models=."
            )
        return joint

    @property
    def covariate_results(self) -> dict[str, Results]:
        """The model of each incomplete covariate and each auxiliary, in the variable's own units."""
        return dict(self._joint.nuisance.covariates)

    @property
    def selection_results(self) -> Results | None:
        """The estimated selection coefficients. With several models, names are ``"variable: term"``."""
        return None if self.result.completions else self._joint.nuisance.selection

    def _selection(self) -> Results:
        if self.selection_results is None:
            raise AttributeError("This fit has no selection model. Ask for one with selection=.")
        return self.selection_results

    @property
    def selection_params(self) -> pd.Series:
        """The log odds of being observed, per unit of each term. Fixed coefficients are included."""
        return pd.Series(self._joint.nuisance.coefficients, dtype=float).fillna(self._selection().params)

    @property
    def selection_bse(self) -> pd.Series:
        """The standard errors of `selection_params`; NaN for a fixed coefficient."""
        return self._selection().bse.reindex(list(self._joint.nuisance.coefficients))

    def _tables(self, alpha: float) -> Sequence[Table]:
        if self.selection_results is None:
            return []
        tidy = self.selection_results.to_frame(alpha)
        return [layout.coefficients(tidy, alpha, title="Selection (log odds of being observed)")]


class JointMaximumDetails(JointDetails):
    """What ml adds besides.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.ols("Ozone ~ Wind", smm.datasets.load("airquality"))
    >>> result = model.fit("ml", selection={"Ozone": "Ozone + Wind"}, fixed={"Ozone": {"Ozone": 0}})
    >>> bool(result.refit(fixed={"Ozone": {"Ozone": -0.01}}).params["Intercept"] > result.params["Intercept"])
    True
    """

    @property
    def integration_error(self) -> float:
        """Roughly how far numerical integration has moved the estimates, in standard errors."""
        result = self.result
        return result.error if isinstance(result, FilledLikelihoodResults) else self._joint.integration_error

    @property
    def selection_test(self) -> RatioTest | None:
        """The test of missing at random, if the selection model leaves that open."""
        return None if self.selection_results is None else self._joint.selection_test

    def refit(self, *, fixed: Mapping[str, Mapping[str, float]]) -> LikelihoodResults:
        """Fit again with other values of some selection coefficients, starting from this fit.

        Parameters
        ----------
        fixed : dict
            As for ``fit``. Coefficients that were fixed before and are not named keep their values.

        Returns
        -------
        LikelihoodResults
        """
        if self.selection_results is None or self._joint.refit is None:
            raise FormulaError("This fit has no selection model. Ask for one with selection=.")
        result, request = self._joint.refit(self._joint.model.with_fixed(fixed)), self.result.request
        if request is not None:
            before = request.options.get("fixed") or {}
            merged = {name: {**before.get(name, {}), **fixed.get(name, {})} for name in {**before, **fixed}}
            result.request = request.changed(fixed=merged)
        return result


def joint_parts(analysis: Regression, details: type[JointDetails]) -> ResultParts:
    parts = analysis.result_parts
    parts["details"] = (*parts["details"], details)
    return parts


def widened(model: JointModel, position: int, readout: Readout) -> Readout:
    """Return one factor's readout as a function of all the parameters."""
    matrix = np.zeros((len(readout.names), model.spans[-1].stop))
    matrix[:, model.spans[position]] = readout.matrix
    return replace(readout, matrix=matrix)


def selection_readout(model: JointModel) -> tuple[Readout, dict[str, float]]:
    """Return the estimated selection coefficients, and every coefficient's fixed value or NaN."""
    names, matrices, shifts, values = [], [], [], {}
    for selection in model.selections:
        prefix = f"{selection.variable}: " * (len(model.selections) > 1)
        held = selection.held(model.sequential)
        values.update({prefix + name: held.get(name, np.nan) for name in selection.names})
        readout = widened(
            model, selection.position, read_factor(model.sequential.factors[selection.position])
        )
        names += [prefix + name for name in selection.names if name not in held]
        matrices.append(readout.matrix)
        shifts.append(readout.shift)
    return Readout(
        names, np.vstack(matrices), np.concatenate(shifts), np.zeros(len(names), dtype=bool)
    ), values


def report_nuisance(
    model: JointModel, method: str, report: Report, report_selection: Report
) -> NuisanceResults:
    """Return the results of the covariate, auxiliary and selection models."""
    covariates = {}
    for position, factor in enumerate(model.sequential.factors[: len(model.plan.nodes)]):
        if position != model.position:
            description = Description(
                title="Covariate model", method=method, outcome=factor.target, formula=factor.describe()
            )
            covariates[factor.target] = report(widened(model, position, read_factor(factor)), description)
    if not model.selections:
        return NuisanceResults(covariates)
    readout, values = selection_readout(model)
    description = Description(
        title="Selection model", method=method, link="logit", exponentiated="odds ratio"
    )
    return NuisanceResults(covariates, report_selection(readout, description), values)


def describe_joint(
    model: JointModel, method: str, notes: Sequence[str], lines: dict[str, str]
) -> Description:
    """Return the description of a fit, with a line for each nuisance model and then `lines`."""
    helpers = {
        f"Model for {factor.target}": factor.describe()
        for position, factor in enumerate(model.sequential.factors[: len(model.plan.nodes)])
        if position != model.position
    }
    for selection in model.selections:
        held = "".join(
            f"; {name} fixed at {value:.6g}" for name, value in selection.held(model.sequential).items()
        )
        helpers[f"Selection model for {selection.variable}"] = f"logistic, given {selection.formula}{held}"
    assumption = "Values are missing at random given the observed ones"
    if model.selections:
        named = " and ".join(selection.variable for selection in model.selections)
        assumption = f"Whether {named} is observed follows the selection model, all else is missing at random"
    assumption += ", and every model above is right, its distribution included."
    if not model.analysis.incomplete:
        assumption = "Nothing is missing."
    notes = [*model.notes, *notes]
    description = model.analysis.describe(method).adding(helpers={**helpers, **lines}, notes=notes)
    return replace(description, assumption=assumption)


def identification_notes(model: JointModel, exempt: Collection[tuple[int, int]] = ()) -> list[str]:
    """Say what the estimated selection slopes rest on. Those in `exempt` have stated priors."""
    notes = []
    for selection in model.selections:
        columns = np.flatnonzero(selection.estimated(model.sequential))
        if all((selection.position, column) in exempt for column in columns):
            continue
        start = f"How observing {selection.variable} depends on unseen values is identified"
        if excluded := selection.excluded(model.sequential):
            titles = dict(
                zip((factor.target for factor in model.sequential.factors), model.titles, strict=True)
            )
            listed = ", ".join(titles.get(name, name) for name in excluded)
            notes.append(
                f"{start} by the assumed distribution, and by leaving {listed} out of its selection model."
            )
        else:
            notes.append(
                f"{start} by the assumed distribution alone, since its selection model leaves out no related "
                "variable. Skewness would pass for selection: fix the coefficient with fixed= and vary it."
            )
    return notes
