"""Which working models a doubly robust fit has, in what order, and given what."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.design import Design
from smmissing.data.terms import domain
from smmissing.distributions.base import Law
from smmissing.distributions.catalogue import ObservedVariable, plain
from smmissing.errors import FormulaError, IdentificationError
from smmissing.weighting.response import Response
from smmissing.weighting.stages import Study
from smmissing.weighting.working_models import Inputs, LawModel, MeanModel

WorkingModel = LawModel | MeanModel


def fit_working(
    response: Response,
    working: str | Mapping[str, str] | None,
) -> list[list[WorkingModel]]:
    """Fit a model for each variable of each stage, given what is observed and the variables before it.

    `working` holds the user's right-hand sides. Others are the analysis's own terms and the auxiliaries. An
    outcome comes last in its stage, so that its default model contains the analysis.
    """
    study, analysis = response.study, response.analysis
    outcome: Sequence[str] = ()
    family = offset = None
    if isinstance(analysis, Regression):
        outcome, offset = analysis.outcome.variables, analysis.offset
        family = analysis.family if analysis.scores_are_linear else None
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
        while batch:
            name = _next_ready(study, batch, written, seen)
            batch.remove(name)
            design = written.get(name) or study.default_design(seen)
            values = study.source.variable(name).values
            rows = np.flatnonzero(~study.source.any_missing([name, *design.variables]))
            observed = values[rows]
            if len(rows) < 2 or np.ptp(observed) == 0:
                raise IdentificationError(
                    f"{name!r} has at most one distinct value in the {len(rows)} rows that can fit its "
                    "working model. Remove it, or use method='ipw'."
                )
            is_binary = bool(((observed == observed.min()) | (observed == observed.max())).all())
            if family is not None and name in outcome and not any(batches) and not is_binary:
                stages[-1].append(MeanModel.fit(name, values, family, Inputs(design, None, rows), offset))
            else:
                inputs = Inputs(design, None if name in written else offset, rows)
                stages[-1].append(LawModel.fit(name, values, _law(study, name, observed, written), inputs))
            seen.append(name)
    return stages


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


def _law(study: Study, name: str, observed: np.ndarray, written: Mapping[str, Design]) -> Law:
    """Logistic, multinomial, or normal on a scale that keeps within the terms' domain."""
    expressions = [
        *study.expressions,
        *(e for design in written.values() for e in design.expressions.values()),
    ]
    boxed = any(e.is_raw and e.levels is not None and e.variables == (name,) for e in expressions)
    if boxed or study.source.variable(name).levels is not None:
        return plain(ObservedVariable(name, observed, tuple(f"{value:g}" for value in np.unique(observed))))
    return plain(ObservedVariable(name, observed, domain=domain(name, study.source, expressions)))
