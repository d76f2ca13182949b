"""What ml and bayes say about their joint model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from smmissing.joint.likelihood.model import JointModel
from smmissing.joint.likelihood.readout import Readout, read_factor
from smmissing.methods.common import describe
from smmissing.results.base import Results
from smmissing.results.joint import Helpers
from smmissing.results.records import Description

#: Makes the results for some quantities, which are functions of all the model's parameters.
Report = Callable[[Readout, Description], Results]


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
        held = selection.held(model.chain)
        values.update({prefix + name: held.get(name, np.nan) for name in selection.names})
        readout = widened(model, selection.position, read_factor(model.chain.factors[selection.position]))
        names += [prefix + name for name in selection.names if name not in held]
        matrices.append(readout.matrix)
        shifts.append(readout.shift)
    return Readout(
        names, np.vstack(matrices), np.concatenate(shifts), np.zeros(len(names), dtype=bool)
    ), values


def report_helpers(model: JointModel, method: str, report: Report, report_selection: Report) -> Helpers:
    """Return the results of the covariate, auxiliary and selection models."""
    covariates = {}
    for position, factor in enumerate(model.chain.factors[: len(model.plan.nodes)]):
        if position != model.analysis:
            description = Description(
                title="Covariate model", method=method, outcome=factor.target, formula=factor.describe()
            )
            covariates[factor.target] = report(widened(model, position, read_factor(factor)), description)
    if not model.selections:
        return Helpers(covariates)
    readout, values = selection_readout(model)
    description = Description(
        title="Selection model", method=method, link="logit", exponentiated="odds ratio"
    )
    return Helpers(covariates, report_selection(readout, description), values)


def describe_joint(
    model: JointModel, method: str, notes: Sequence[str], lines: dict[str, str], **fields: Any
) -> Description:
    """Return the description of a fit, with a line for each helper model and then `lines`."""
    helpers = {
        f"Model for {factor.target}": factor.describe()
        for position, factor in enumerate(model.chain.factors[: len(model.plan.nodes)])
        if position != model.analysis
    }
    for selection in model.selections:
        held = "".join(
            f"; {name} fixed at {value:.6g}" for name, value in selection.held(model.chain).items()
        )
        helpers[f"Selection model for {selection.variable}"] = f"logistic, given {selection.formula}{held}"
    assumption = "Values are missing at random given the observed ones"
    if model.selections:
        named = " and ".join(selection.variable for selection in model.selections)
        assumption = f"Whether {named} is observed follows the selection model, all else is missing at random"
    assumption += ", and every model above is right, its distribution included."
    if not model.problem.incomplete:
        assumption = "Nothing is missing."
    notes = [*model.notes, *notes]
    return describe(
        model.problem, method, helpers={**helpers, **lines}, assumption=assumption, notes=notes, **fields
    )


def identification_notes(model: JointModel, exempt: Collection[tuple[int, int]] = ()) -> list[str]:
    """Say what the estimated selection slopes rest on. Those in `exempt` have stated priors."""
    notes = []
    for selection in model.selections:
        columns = np.flatnonzero(selection.estimated(model.chain))
        if all((selection.position, column) in exempt for column in columns):
            continue
        start = f"How observing {selection.variable} depends on unseen values is identified"
        if excluded := selection.excluded(model.chain):
            titles = dict(zip((factor.target for factor in model.chain.factors), model.titles, strict=True))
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
