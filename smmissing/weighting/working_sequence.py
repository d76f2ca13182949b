"""Which working models a doubly robust fit has, in what order, and given what."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.design import Design
from smmissing.data.terms import domain
from smmissing.distributions.base import Law
from smmissing.distributions.catalogue import ObservedVariable, plain
from smmissing.distributions.location import Location
from smmissing.errors import FormulaError, IdentificationError
from smmissing.numerics.shrinkage import NormalScores
from smmissing.parallel import with_progress
from smmissing.weighting.flexible import FlexibleDesign
from smmissing.weighting.response import Response
from smmissing.weighting.stages import Study
from smmissing.weighting.working_models import DistributionModel, Inputs, MeanModel

WorkingModel = DistributionModel | MeanModel


def fit_working(
    response: Response,
    working: str | Mapping[str, str] | None,
) -> list[list[WorkingModel]]:
    """Fit a model for each variable of each stage, given what is observed and the variables before it.

    `working` holds the user's right-hand sides. Others are the analysis's own terms and the auxiliaries. An
    outcome comes last in its stage, so that its default model contains the analysis.
    """
    study, analysis = response.study, response.analysis
    regression = analysis if isinstance(analysis, Regression) else None
    outcome = regression.outcome.variables if regression else ()
    if working is not None and not isinstance(working, Mapping):
        raise TypeError("working must be a dict such as {'x': 'y + z'}.")
    if not response.stages:
        return []
    names = {label: study.source.variable(label).name for label in working or {}}
    written = {
        names[k]: study.design(rhs) for k, rhs in (working or {}).items() if study.missing(names[k]).any()
    }
    batches = [list(stage.variables) for stage in response.stages]
    staged = {name for batch in batches for name in batch}
    batches[-1] += [name for name in written if name not in staged]
    # What drives the missingness must be conditioned on, or a right working model could not make up for it.
    seen = list(dict.fromkeys([*study.always, *response.reads]))
    stages: list[list[WorkingModel]] = []
    for batch in batches:
        batch.sort(key=lambda name: (name in outcome, name not in written))
        stages.append([])
        for _ in with_progress(range(len(batch)), len(batch), "working models"):
            name = _next_ready(study, batch, written, seen)
            batch.remove(name)
            explains = regression if name in outcome else None
            stages[-1].append(_fit_one(study, name, seen, written, explains, is_last=not any(batches)))
            seen.append(name)
    return stages


def _fit_one(
    study: Study,
    name: str,
    seen: Sequence[str],
    written: Mapping[str, Design],
    regression: Regression | None,
    is_last: bool,
) -> WorkingModel:
    """Fit the model for `name`, which is part of the outcome of `regression` if that is given."""
    values = study.source.variable(name).values
    rows = np.flatnonzero(
        study.source.variable(name).answered
        & ~study.source.any_missing(written[name].variables if name in written else seen)
    )
    observed = values[rows]
    if len(rows) < 2 or np.ptp(observed) == 0:
        raise IdentificationError(
            f"{name!r} has at most one distinct value in the {len(rows)} rows that can fit its working "
            "model. Remove it, or use method='ipw'."
        )

    def inputs(target: np.ndarray) -> Inputs:
        if name in written:
            return Inputs(written[name], rows)
        exact, evidence = study.terms if regression else (), np.log(len(rows))  # Schwarz's rule
        return Inputs(FlexibleDesign.learn(study, seen, rows, target, evidence=evidence, exact=exact), rows)

    is_binary = ((observed == observed.min()) | (observed == observed.max())).all()
    if regression and regression.scores_are_linear and is_last and not is_binary:
        return MeanModel.fit(name, values, regression.family, inputs(observed[None]), regression.offset)
    law = regression.distribution if regression else None
    if not (regression and isinstance(law, Law) and np.array_equal(regression.coded_outcome, values, True)):
        law = _distribution(study, name, observed, written)
    assert isinstance(law, Law)
    return DistributionModel.fit(name, values, law, inputs(_target(law, observed)))


def _next_ready(study: Study, batch: list[str], written: Mapping[str, Design], seen: list[str]) -> str:
    def lacks(name: str) -> list[str]:
        reads = written[name].variables if name in written else ()
        return [v for v in reads if v not in seen and study.missing(v).any()]

    for name in batch:
        if not lacks(name):
            return name
    needed = lacks(batch[0])[0]
    raise FormulaError(
        f"The working model for {batch[0]!r} reads {needed!r}, which is missing in "
        f"{study.source.name_rows(study.missing(needed))}. A working model may read fully observed "
        "variables, and incomplete ones that have a working model before it and do not go missing after it."
    )


def _target(law: Law, observed: np.ndarray) -> np.ndarray:
    """Return the columns whose least-squares fit shows which terms a model needs."""
    if type(law) is Location:
        return law.scale.forward(observed)[0][None]
    if len(law.predictors) == 1:
        return NormalScores.learn(observed)(observed)[None]
    return 1.0 * (observed == np.unique(observed)[1:, None])


def _distribution(study: Study, name: str, observed: np.ndarray, written: Mapping[str, Design]) -> Law:
    """Logistic, multinomial, or normal on a scale that keeps within the terms' domain."""
    expressions = [
        *study.expressions,
        *(e for design in written.values() for e in design.expressions.values()),
    ]
    boxed = any(e.is_raw and e.levels is not None and e.variables == (name,) for e in expressions)
    if boxed or study.source.variable(name).levels is not None:
        return plain(ObservedVariable(name, observed, tuple(f"{value:g}" for value in np.unique(observed))))
    return plain(ObservedVariable(name, observed, domain=domain(name, study.source, expressions)))
