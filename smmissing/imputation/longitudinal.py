"""Multiple imputation for repeated measures, around a GEE or a mixed model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.longitudinal import Longitudinal, require_offset_known
from smmissing.analysis.regression import Problem
from smmissing.data.completion import Cells, decode_cells
from smmissing.data.design import Design
from smmissing.data.expression import Values
from smmissing.data.outcome import Outcome
from smmissing.data.visits.panel import Panel
from smmissing.data.visits.wide import Lengthener
from smmissing.errors import DataError
from smmissing.imputation.layout import Hidden, Layout
from smmissing.imputation.pooling import pool_imputations
from smmissing.imputation.shifts import Delta
from smmissing.joint.formula_plan import Models
from smmissing.joint.longitudinal.after_dropout import AfterDropout, Reference
from smmissing.joint.longitudinal.plan import RepeatedPlan, plan_repeated
from smmissing.joint.plan import Plan
from smmissing.methods.common import describe
from smmissing.methods.gee import require_structure_possible
from smmissing.models.details.gee import PooledGEEResults
from smmissing.models.details.mmrm import PooledMMRMResults
from smmissing.numerics.families import Family
from smmissing.numerics.gee import require_known_cov_type, solve_gee
from smmissing.numerics.repeated import RepeatedDesign

if TYPE_CHECKING:
    from smmissing.models.gee import GEE
    from smmissing.models.mmrm import MMRM

ASSUMPTIONS = {
    "mar": "",
    "jump_to_reference": "have the mean of {reference} at once (jump to reference)",
    "copy_reference": "go on as if they had always been in {reference} (copy reference)",
    "copy_increments": "keep what they had gained, and then change as {reference} does (copy increments)",
}


@dataclass(frozen=True, eq=False)
class Completed:
    """Turns completed wide columns into the long design and outcome. It holds no frame."""

    design: Design
    outcome: Outcome
    lengthen: Lengthener
    stand_in: str | None
    subject: np.ndarray
    visit: np.ndarray

    def __call__(self, values: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        long = self.lengthen(values)
        y = self.outcome.values(values=long) if self.stand_in is None else long[self.stand_in]
        return self.design.matrix(values=long), y, self.subject, self.visit


@dataclass(frozen=True, eq=False)
class _GEEAnalysis:
    completed: Completed
    family: Family
    structure: str
    offset: np.ndarray | None
    cov_type: str

    def __call__(self, values: Values, previous: Any) -> tuple[Any, ...]:
        arrays, names = self.completed(values), self.completed.design.names
        fit = solve_gee(*arrays, self.family, self.structure, offset=self.offset, names=names, tol=1e-8)
        return fit.params, fit.covariance(self.cov_type), fit.correlation.value, fit.dispersion


@dataclass(frozen=True, eq=False)
class _MMRMAnalysis:
    completed: Completed

    def __call__(self, values: Values, previous: Any) -> tuple[Any, ...]:
        X, y, subject, visit = self.completed(values)
        fit = RepeatedDesign(X, subject, visit, self.completed.design.names).fit(y)
        return fit.beta, fit.cov, fit.sigma, fit.satterthwaite


@dataclass(frozen=True, eq=False, kw_only=True)
class _LongLayout(Layout):
    """`source` has every subject and visit, in the order of `grid`, which has the formula's columns."""

    grid: Layout
    lengthen: Lengthener

    def targets(self, column: str) -> Sequence[str]:
        return self.wide.get(column, [column])

    def cells(self, plan: Plan, values: Values, number: int) -> Cells:
        grid, long = self.grid, self.lengthen(values)
        if grid.hidden is not None and (variable := grid.source.variable(grid.hidden.column)).missing.any():
            long[variable.name] = variable.values.copy()
            long[variable.name][variable.missing] = grid.reveal(Plan(grid.source, ()), long, number)[0]
        cells = {}
        for name in grid.columns:
            own, variable = self.source.variable(name), grid.source.variable(name)
            filled = long.get(name, variable.values)[own.missing]
            if own.levels is not None and variable.levels is not None:
                codes = np.array([*map(own.levels.index, variable.levels), np.nan])
                filled = codes[np.nan_to_num(filled, nan=-1).astype(int)]
            if len(filled):
                cells[name] = filled
        return decode_cells(self.source, cells)

    def reveal(self, plan: Plan, values: Values, number: int) -> NoReturn:
        assert self.hidden is not None
        raise DataError(
            f"The outcome is imputed as {self.hidden.outcome.name!r}, so shift it on that scale: "
            f"delta={{{self.hidden.outcome.name!r}: ...}}."
        )


def _read_reference(
    panel: Panel, problem: Problem, assume: str, reference: Mapping[str, Any] | None
) -> Reference | None:
    if assume not in ASSUMPTIONS:
        raise ValueError(f"assume must be one of {', '.join(map(repr, ASSUMPTIONS))}, not {assume!r}.")
    if assume == "mar":
        if reference is not None:
            raise TypeError(
                "reference= needs an assumption that uses it, such as assume='jump_to_reference'."
            )
        return None
    if not isinstance(reference, Mapping) or len(reference) != 1:
        raise TypeError(f"assume={assume!r} needs the reference arm, as in reference={{'arm': 'placebo'}}.")
    if assume != "copy_reference" and not problem.family.linear:
        raise DataError(
            f"assume={assume!r} is defined for normal outcomes only. Use assume='copy_reference'."
        )
    ((arm, level),) = reference.items()
    if arm not in problem.design.variables + problem.auxiliary:
        raise DataError(f"reference names {arm!r}, which is neither a covariate nor an auxiliary. Add it.")
    cells, variable = panel.cells(arm), panel.source.variable(arm)
    if (unsteady := (cells != cells[:, :1]).any(axis=1)).any():
        raise DataError(
            f"The arm {arm!r} is missing or changes for {panel.name_subjects(unsteady)}. Give the arm to "
            "which each subject was assigned."
        )
    codes = np.unique(cells[:, 0])
    levels = list(variable.levels or codes.tolist())
    if level not in levels:
        raise DataError(f"{arm!r} has no level {level!r}. Use one of {levels[:12]}.")
    return Reference(assume, arm, codes[levels.index(level)], cells[:, 0])


class _Imputer:
    """The plan, layout and description that both models share."""

    def __init__(self, data: Longitudinal, models: Models, assume: str, reference: Any) -> None:
        self.data = data
        self.panel, self.problem = panel, problem = data.on_grid()
        require_offset_known(panel, problem, "method='mi'")
        chosen = _read_reference(panel, problem, assume, reference)
        if chosen is not None:
            panel.visits.require_order(f"assume={assume!r}")
        require_identified(problem)
        self.planned = planned = plan_repeated(panel, problem, models, None if chosen is None else chosen.arm)
        wide, seen = planned.wide, ~np.isnan(problem.outcome.observed).reshape(panel.rows.shape)
        if planned.hidden is None:
            seen = ~np.isnan(panel.cells(planned.outcome))
        last_seen = np.where(seen, np.arange(panel.n_visits), -1).max(axis=1)
        visit_of = {name: visit for names in wide.spread.values() for visit, name in enumerate(names)}
        self.plan = replace(planned.plan, finish=AfterDropout(visit_of, last_seen, chosen))
        lengthen = wide.lengthener([*(v for v in problem.incomplete if v != planned.hidden), planned.outcome])
        stand_in = planned.outcome if planned.hidden else None
        self.completed = Completed(
            problem.design, problem.outcome, lengthen, stand_in, panel.subject, panel.visit
        )
        self.assumption = None
        if chosen is not None:
            fate = ASSUMPTIONS[assume].format(reference=f"{chosen.arm} = {reference[chosen.arm]}")
            self.assumption = f"After dropping out, subjects {fate}. All else is missing at random."

    def _layout(self, planned: RepeatedPlan) -> Layout:
        panel, problem, wide = self.panel, self.problem, planned.wide
        hidden = None if planned.hidden is None else Hidden(planned.hidden, planned.outcome, problem.outcome)
        column = planned.hidden or planned.outcome
        spread = {column if name == planned.outcome else name: names for name, names in wide.spread.items()}
        return _LongLayout(
            panel.full_source(),
            panel.subject,
            panel.visit,
            spread,
            {column: problem.family},
            hidden,
            original=self.data.model.polars_frame if (panel.rows >= 0).all() else None,
            grid=Layout(panel.source, hidden=hidden, columns=problem.variables + problem.auxiliary),
            lengthen=wide.lengthener(wide.courses),
        )

    def pool(self, analyse: Any, fields: Mapping[str, Any], **options: Any) -> Any:
        panel, problem, data = self.panel, self.problem, self.data
        description = describe(
            problem,
            "mi",
            nobs_supplied=len(data.source),
            nobs_complete=int(data.available.sum()),
            clusters=None,
            assumption=self.assumption,
            notes=[*panel.notes, *self.planned.notes],
            statistics={"Subjects": panel.n_subjects, "Visits": panel.n_visits},
            **fields,
        )
        options |= {"layout": self._layout(self.planned), **data.result_arguments(problem)}
        df = panel.n_subjects - 1
        return pool_imputations(self.plan, analyse, problem.design.names, df, description, **options)


def fit_gee(
    model: GEE,
    *,
    m: int | None = None,
    models: Models = None,
    delta: Delta = None,
    assume: str = "mar",
    reference: Mapping[str, Any] | None = None,
    cov_type: str = "HC0",
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> PooledGEEResults:
    """Impute missed visits and covariates, fit the GEE to each completed data set, and pool.

    Parameters
    ----------
    m, models, delta, rng, n_jobs, progress
        As for a regression. `models` describes baseline covariates.
    assume : {"mar", "jump_to_reference", "copy_reference", "copy_increments"}
        What becomes of subjects after their last observed visit.
    reference : dict
        The column that holds the arm, with the reference level: ``{"arm": "placebo"}``.
    cov_type : str
        For each completed data set, as for ``cc``.
    """
    require_known_cov_type(cov_type)
    imputer = _Imputer(model.data, models, assume, reference)
    require_structure_possible(model.cov_struct, imputer.panel.visits)
    analyse = _GEEAnalysis(
        imputer.completed, model.family, model.cov_struct, imputer.problem.offset, cov_type
    )
    fields = {
        "title": "Generalized estimating equations",
        "cov_type": "model-based" if cov_type == "nonrobust" else f"cluster {cov_type}",
        "helpers": {"Working correlation": model.cov_struct},
    }
    options = {"m": m, "delta": delta, "rng": rng, "n_jobs": n_jobs, "progress": progress}
    return imputer.pool(analyse, fields, results=PooledGEEResults, visits=imputer.panel.labels, **options)


def fit_mmrm(
    model: MMRM,
    *,
    m: int | None = None,
    models: Models = None,
    delta: Delta = None,
    assume: str = "mar",
    reference: Mapping[str, Any] | None = None,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> PooledMMRMResults:
    """Impute as `fit_gee` does, fit each completed data set by REML, and pool."""
    imputer = _Imputer(model.data, models, assume, reference)
    fields = {
        "title": "Mixed model for repeated measures",
        "family": None,
        "link": None,
        "cov_type": "model-based",
        "helpers": {"Covariance over visits": f"unstructured in {imputer.panel.visits.name}, by REML"},
    }
    options = {"m": m, "delta": delta, "rng": rng, "n_jobs": n_jobs, "progress": progress}
    completed = imputer.completed
    grid = imputer.panel, completed.design, completed.lengthen
    return imputer.pool(_MMRMAnalysis(completed), fields, results=PooledMMRMResults, grid=grid, **options)
