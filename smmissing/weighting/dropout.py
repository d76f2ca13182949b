"""Weights for dropout from a study with repeated visits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from smmissing.analysis.regression import Regression
from smmissing.data.arguments import read_shift
from smmissing.data.columns import Variable
from smmissing.data.design import ALL_ROWS, Design, TermCode, quote
from smmissing.data.names import columns_read
from smmissing.data.sampling import Sampling
from smmissing.data.terms import default_term
from smmissing.data.visits.panel import Panel
from smmissing.data.visits.previous import design_at, looks_back, readable
from smmissing.errors import DataError, IdentificationError
from smmissing.numerics.regression import GLMFit
from smmissing.numerics.response import Step, logistic_step, tilt_step
from smmissing.numerics.sandwich import Block
from smmissing.numerics.sparse import spread_rows
from smmissing.results.weighted import BalanceStep, ResponseFit, Weighting
from smmissing.weighting.base import InverseWeights
from smmissing.weighting.flexible import FlexibleDesign
from smmissing.weighting.overlap import find_cap, judge_positivity, judge_separation
from smmissing.weighting.stages import Study, right_hand_side

_REMEDY = "or use method='mi', which extrapolates"


@dataclass(frozen=True, eq=False)
class StayingModel:
    """A logistic model on the `cells` of the grid that are at risk."""

    name: str
    cells: np.ndarray
    design: Design
    step: Step
    fit: GLMFit
    names: Sequence[str]
    text: str


@dataclass(eq=False)
class Dropout(InverseWeights):
    """Each subject's probability of still being in at each visit. Made by `fit_dropout`.

    Attributes
    ----------
    seen, staying, weights : ndarray of shape (subjects, visits)
        Where the outcome is observed, the probability of that given the visit before, and the inverse of
        the cumulative probability, which is zero after dropout.
    shift : ndarray
        What the option `delta` adds to each cell's log-odds of staying in.
    """

    model_name = "dropout model"

    analysis: Regression
    panel: Panel
    seen: np.ndarray
    staying: np.ndarray
    weights: np.ndarray
    shift: np.ndarray
    delta: Mapping[str, object]
    cap: float = np.inf
    models: list[StayingModel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def at_risk(self) -> np.ndarray:
        return np.column_stack([np.ones(len(self.seen), dtype=bool), self.seen[:, :-1]])

    @property
    def probability(self) -> np.ndarray:
        """The cumulative probability; NaN where it depends on an unseen value."""
        return np.where(self.at_risk, np.cumprod(self.staying, axis=1), np.nan)

    @property
    def inverse(self) -> np.ndarray:
        return self.weights.ravel()

    @property
    def blocks(self) -> list[Block]:
        return [replace(block, rows=m.cells[m.step.rows]) for m in self.models for block in m.step.blocks]

    def jacobian(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        rows = np.flatnonzero(self.analysis.complete)
        weighted = spread_rows(scores * self.inverse[rows, None], rows, self.seen.size)
        return self.through_log_weights(weighted.reshape(*self.seen.shape, -1))

    @property
    def texts(self) -> dict[str, str]:
        texts = {model.name: model.text for model in self.models}
        added = ", ".join(f"{amount} times {name}" for name, amount in self.delta.items())
        return texts | ({"Added to the log-odds of staying in": added} if self.shift.any() else {})

    @property
    def mechanism(self) -> str:
        if self.shift.any():
            return "Dropout depends on the unseen value by exactly the stated amount (missing not at random)"
        return "Dropout depends only on what was seen before it (missing at random)"

    def diagnostics(self) -> Weighting:
        before = np.column_stack([np.ones(len(self.seen)), self.weights[:, :-1]]).ravel()
        results, steps, ones = {}, {}, np.ones(self.seen.size)
        for model in self.models:
            design, everyone = model.design, np.ones(len(model.cells), dtype=bool)
            fit = ResponseFit(
                self.analysis.outcome.name, model.text, model.names, model.step, everyone, design
            )
            results[model.name] = fit.results(Sampling(len(everyone)))
            steps[model.name] = BalanceStep(design, ALL_ROWS, before[model.cells], self.inverse[model.cells])
        return Weighting(self.panel.to_series, self.inverse, self.probability.ravel(), ones, results, steps)

    def through_log_weights(self, in_log_weights: np.ndarray) -> dict[str, np.ndarray]:
        """The derivative of some equations in each model, from that in each cell's log weight."""
        free = in_log_weights * (self.weights < self.cap)[:, :, None]
        # A visit's probability is a factor of its own weight and of all later ones.
        later = np.cumsum(free[:, ::-1], axis=1)[:, ::-1].reshape(self.seen.size, -1)
        return {m.step.name: later[m.cells[m.step.rows]].T @ m.step.gradient for m in self.models}


def require_dropout_only(panel: Panel, analysis: Regression, method: str) -> np.ndarray:
    """Return where the outcome is observed, refusing any other pattern than dropout."""
    panel.visits.require_order(f"method={method!r}")
    seen = ~np.isnan(analysis.outcome.observed).reshape(panel.rows.shape)
    returns = (seen[:, 1:] & ~seen[:, :-1]).any(axis=1)
    if returns.any():
        raise IdentificationError(
            f"{panel.name_subjects(returns)} missed a visit and had {analysis.outcome.name!r} observed at a "
            f"later one. method={method!r} needs monotone dropout. Use method='mi', which allows any pattern."
        )
    needed = seen | (np.arange(panel.n_visits) == 0)
    for name in analysis.design.variables:
        gaps = np.isnan(panel.cells(name)) & (needed if name in panel.courses else seen)
        if gaps.any():
            raise IdentificationError(
                f"The covariate {name!r} is missing for {panel.name_subjects(gaps.any(axis=1))}, and "
                f"method={method!r} weights only for missed visits. Use method='mi', which imputes "
                "covariates."
            )
    return seen


def default_terms(panel: Panel, analysis: Regression, at_risk: np.ndarray) -> list[TermCode]:
    """The visit, the last outcome, and the formula's terms and the auxiliaries as far as they are known."""
    source, expressions, cells = panel.source, analysis.design.expressions, np.flatnonzero(at_risk)
    visit = f"C({quote(panel.time)})"
    terms: list[TermCode] = [(), (visit,), (f"previous({analysis.outcome.name})",)]
    if analysis.family.name not in ("gaussian", "binomial"):
        # On its own scale alone, a skewed outcome's largest values would get absurd weights.
        terms.append(
            (f"previous(np.{'log1p' if analysis.family.discrete else 'log'}({analysis.outcome.name}))",)
        )
    for term in analysis.design.terms:
        if not source.any_missing(term.variables)[cells].any() and not panel.by_visit_alone(term.variables):
            is_visit = (panel.by_visit_alone(expressions[code].variables) for code in term.factors)
            codes = (
                visit if same and expressions[code].levels is not None else code
                for code, same in zip(term.factors, is_visit, strict=True)
            )
            terms.append(tuple(dict.fromkeys(codes)))
    for name in (*analysis.design.variables, *analysis.auxiliary):
        code, missing = default_term(name, source, expressions.values()), source.variable(name).missing
        if name in analysis.auxiliary and not missing[cells].any():
            terms.append((code,))
        if name not in panel.courses and not missing[cells - 1].any():
            terms.append((f"previous({code})",))
    return list(dict.fromkeys(terms))


def at_one_visit(panel: Panel, terms: Sequence[TermCode], visit: int) -> list[TermCode]:
    """Drop the factors that the visit fixes and, at the first visit, the terms that need an earlier one."""

    def reads(code: str) -> tuple[str, ...]:
        return columns_read(code, panel.source)

    if not visit:
        terms = [term for term in terms if not looks_back(term, panel.source)]
        terms = [
            t for t in terms if not any(np.isnan(panel.cells(v)[:, 0]).any() for c in t for v in reads(c))
        ]
    varying = (tuple(code for code in term if not panel.by_visit_alone(reads(code))) for term in terms)
    return list(dict.fromkeys([(), *varying]))


def fit_dropout(
    panel: Panel,
    analysis: Regression,
    seen: np.ndarray,
    terms: list[TermCode] | None,
    truncate: float | None,
    delta: Mapping[str, object] | None,
) -> Dropout:
    """Fit one pooled model for staying in after the first visit, and one for the first if any missed it."""
    dropout = Dropout(
        analysis,
        panel,
        seen,
        np.ones(seen.shape),
        seen * 1.0,
        _read_delta(panel, analysis, seen, delta or {}),
        delta or {},
    )
    first = np.broadcast_to(np.arange(panel.n_visits) == 0, seen.shape)
    later = dropout.at_risk & ~first
    default = default_terms(panel, analysis, later)
    if not seen[:, 0].all():
        _add_model(
            dropout,
            panel,
            "First-visit model",
            at_one_visit(panel, default + (terms or []), 0),
            first,
            terms is None,
        )
    if not seen[later].all():
        _add_model(dropout, panel, "Dropout model", terms or default, later, terms is None)
    read = [readable(name) for model in dropout.models for name in model.design.variables]
    unused = [v for v in analysis.auxiliary if v not in read and f"previous({v})" not in read]
    if terms is None and dropout.models and unused:
        dropout.notes.append(f"The dropout model leaves out the incomplete auxiliaries {', '.join(unused)}.")
    probability = dropout.probability
    for visit, at_risk in enumerate(dropout.at_risk.T):
        event = f"staying until {panel.name_visit(visit)}"
        dropout.notes += judge_positivity(
            probability[at_risk, visit], event, list(dict.fromkeys(read)), _REMEDY
        )
    if dropout.shift.any():
        dropout.models = [_shifted(dropout, model) for model in dropout.models]
    weights = np.divide(1.0, dropout.probability, out=np.zeros(seen.shape), where=seen)
    dropout.cap, notes = find_cap(weights, truncate)
    dropout.weights = np.minimum(weights, dropout.cap)
    dropout.notes += notes
    return dropout


def _add_model(
    dropout: Dropout, panel: Panel, name: str, terms: list[TermCode], at_risk: np.ndarray, is_default: bool
) -> None:
    (design, source), stays = design_at(panel, terms, at_risk, "response"), dropout.seen[at_risk]
    step, fit = logistic_step(name, design.matrix(), stays)
    fault, names, text = "in which everyone drops out", design.names, right_hand_side(design)
    dropout.notes += judge_separation(step, names, len(step.stranded), len(stays), fault, _REMEDY)
    if is_default and design.variables:
        own, expressions = tuple(term.factors for term in design.terms if term.factors), design.expressions
        study = Study(source, design.variables, (), own, tuple(expressions.values()))
        # Shrinking the effects of the visit and of other factors would unbalance them.
        factors = {code for code, e in expressions.items() if e.levels or len(np.unique(e.observed)) <= 2}
        exact = [term for term in own if factors.issuperset(term)]
        # Rows that are certain to stay keep their probability of one.
        rows, certain = np.arange(len(stays))[step.rows], step.certain
        flexible = FlexibleDesign.learn(study, design.variables, rows, 1.0 * stays[None, rows], exact=exact)
        is_open = np.bincount(rows, minlength=len(stays)) > 0
        step, fit = logistic_step(name, flexible.matrix(), stays, None, is_open, flexible.ridge)
        step = replace(step, transform=flexible.transform @ step.transform, certain=certain)
        names, text = list(map(readable, flexible.names)), flexible.text
    cells = np.flatnonzero(at_risk)
    dropout.staying.flat[cells[step.rows]] = step.probability
    dropout.models.append(StayingModel(name, cells, design, step, fit, names, f"logit, {readable(text)}"))


def _shifted(dropout: Dropout, model: StayingModel) -> StayingModel:
    """Refit with the sensitivity parameter, as in Rotnitzky, Robins and Scharfstein (1998)."""
    step = tilt_step(model.step, model.fit, dropout.shift[model.cells])
    dropout.staying.flat[model.cells[step.rows]] = step.probability
    return replace(model, step=step)


def _read_delta(
    panel: Panel, analysis: Regression, seen: np.ndarray, delta: Mapping[str, object]
) -> np.ndarray:
    if not isinstance(delta, Mapping):
        raise TypeError("delta must be a dict such as {'y': 0.1} or {'y': {\"arm == 'active'\": 0.1}}.")
    shift, outcome = np.zeros(seen.size), analysis.outcome
    for name, amount in delta.items():
        variable = Variable(name, outcome.observed) if name == outcome.name else panel.source.variable(name)
        if (
            len(variable.levels or ()) > 2
            or variable.missing[seen.ravel()].any()
            or not variable.missing.any()
        ):
            raise DataError(
                f"delta names {name!r}, but it must be a number or have two levels, and be missing at missed "
                f"visits and no others. Name the outcome, {outcome.name!r}."
            )
        centred = np.where(seen.ravel(), variable.values - np.nanmean(variable.values), 0.0)
        shift += read_shift(panel.full_source(), amount) * centred
    return shift
