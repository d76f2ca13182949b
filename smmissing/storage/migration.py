"""The one migration: pickles of version 0.3.0, which held its own classes, as stored records."""

from __future__ import annotations

import pickle
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from smmissing.data.completion import decode_cells
from smmissing.data.design import ALL_ROWS, Design, Term
from smmissing.errors import DataError, DataWarning, silenced, warn
from smmissing.methods.joint import JointDetails, JointMaximumDetails
from smmissing.models.details.effects import EffectDetails
from smmissing.models.details.heckman import HeckmanDetails, SelectionFit
from smmissing.models.details.moments import MomentDetails
from smmissing.models.details.table import TableDetails
from smmissing.models.details.visit_means import VisitMeans
from smmissing.models.gee import GEEDetails
from smmissing.models.mmrm import VisitCovariance
from smmissing.results.base import Details, Results
from smmissing.results.imputed import ImputedResults
from smmissing.results.likelihood import LikelihoodResults
from smmissing.results.margins import Margins
from smmissing.results.pooled import PooledResults
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Estimate
from smmissing.results.weighted import BalanceStep, WeightedResults, Weighting, WeightingOptions
from smmissing.storage.frames import polars_types
from smmissing.storage.old_imputations import OldDraws
from smmissing.storage.old_models import CALLS, analysis_of, request_of
from smmissing.storage.old_objects import Old, read_old, source_of
from smmissing.storage.plain import find_class, make_record
from smmissing.storage.results import StoredCompletions, StoredImputations, StoredResult, StoredWeighting

_RENAMED = {
    "_PooledDf": "PooledDf",
    "Helpers": "NuisanceResults",
    "Column": "DescribedColumn",
    "Visits": "VisitGrid",
}
_DETAILS: dict[str, tuple[type[Details], ...]] = {
    "ATE": (EffectDetails,),
    "GEE": (GEEDetails,),
    "MMRM": (VisitMeans, VisitCovariance),
    "Heckman": (HeckmanDetails,),
    "MVN": (MomentDetails,),
    "ContingencyTable": (TableDetails,),
}
#: A result's class today, by an attribute that only its method has. The first that applies is taken.
_KINDS: dict[str, type[Results]] = {
    "refit_with_empty_rows": ImputedResults,
    "rubin": PooledResults,
    "_chains": PosteriorResults,
    "likelihood": LikelihoodResults,
    "_weighting": WeightedResults,
    "estimates": Results,
}
_SAME = (
    *("estimates", "description", "terms", "rubin", "replicates", "priors", "mixing", "mixed"),
    *("likelihood", "history", "llf", "aic", "bic"),
)


def open_pickle(content: bytes) -> Any:
    """Return what a pickle holds, whether it is of this release or of 0.3.0."""
    try:
        return pickle.loads(content)
    except (ImportError, AttributeError, DataError):
        # Only later pickles name the storage package.
        if b"smmissing.storage" in content:
            raise
    return _Migration().convert(read_old(content))


class _Migration:
    """Converts each old object once, so that those which were shared stay shared."""

    def __init__(self) -> None:
        self._converted: dict[int, Any] = {}

    def convert(self, old: Any) -> Any:
        if type(old) in (list, tuple):
            return type(old)(map(self.convert, old))
        if isinstance(old, dict):
            return {key: self.convert(value) for key, value in old.items()}
        if not isinstance(old, Old):
            return old
        if id(old) not in self._converted:
            self._converted[id(old)] = self._object(old)
        return self._converted[id(old)]

    def _object(self, old: Any) -> Any:
        if "estimates" in vars(old):
            return self._result(old).build()
        if old.kind == "Imputations":
            return self._imputations(old).build()
        if old.home.startswith("smmissing.models.") and old.kind in CALLS:
            return CALLS[old.kind](old).build()
        if old.kind == "Source":
            return source_of(old)
        kind, state = find_class(_RENAMED.get(old.kind, old.kind), old.home), self.convert(old.state())
        if old.kind == "Description":
            state["version"] = "0.3.0"
        if old.kind == "Missingness":
            state["_source"] = None
        if is_dataclass(kind):
            return make_record(kind, state)
        if issubclass(kind, tuple):
            return kind(*self.convert(old.arguments_given))
        made = object.__new__(kind)
        vars(made).update(state)
        return made

    def _imputations(self, old: Any) -> StoredImputations:
        make = old._cells
        if not isinstance(make, partial):
            cells = make.__self__
        elif isinstance(method := cast("Any", make.func), type):
            with silenced():
                source = source_of(make.args[0])
                cells = [decode_cells(source, draw) for draw in make.args[1]]
        else:
            cells = list(map(OldDraws(method.__self__, make.args[0]).cells, range(old._m)))
        return StoredImputations(old.data, cells, self.convert(old.provenance), polars_types(old._polars))

    def _result(self, old: Any) -> StoredResult:
        state, model = old.state(), old.model
        attributes = {name: self.convert(state[name]) for name in _SAME if name in state}
        kind = next(kind for name, kind in _KINDS.items() if name in state)
        if kind is PooledResults and "departure" in state:
            kind = ImputedResults
        elif old.kind == "_PooledSeparately":
            kind = find_class(old.kind, old.home)
        attributes |= {"chains": old._chains} if kind is PosteriorResults else {}
        attributes |= {"details": (), "extras": ()}
        stored = StoredResult(
            kind=kind, attributes=attributes, labels=(model.endog_names, list(model.exog_names))
        )
        if "_label" in state:
            attributes["details"] = (Margins,)
            attributes["description"] = replace(attributes["description"], heading=old._label)
        if model.kind not in CALLS:
            return stored

        analyses = tuple(
            self._estimate(model, each) for each in state.get("analyses", state.get("_analyses", ()))
        )
        attributes["details"] = _DETAILS.get(model.kind, ())
        attributes["extras"] = [each.extras for each in analyses] or self._extras(old)
        attributes["request"] = request = request_of(old)
        parts: dict[str, Any] = {"model": CALLS[model.kind](model), "analysis": analysis_of(old)}
        if model.kind == "Heckman":
            parts["selection"] = self.convert(old.selection_results.description)
        if "_joint" in state:
            attributes["details"] = (JointMaximumDetails if kind is LikelihoodResults else JointDetails,)
            known = {name: self.convert(state.get(name)) for name in ("integration_error", "selection_test")}
            parts["working"] = {"joint": {"nuisance": self.convert(old._helpers), **known}}
        if request is not None and kind is WeightedResults:
            attributes["options"] = WeightingOptions(request.method, **request.options)
            parts["weighting"] = self._weighting(old._weighting)
        if kind is ImputedResults:
            parts["working"] = {"unpooled": {"seed": old.analysis.seed}, "departure": {}}
        if state.get("imputations") is not None:
            try:
                parts |= self._completed(old, analyses)
            except DataError as error:
                warn(f"This result has lost its imputations, and so its margins. {error}", DataWarning)
                parts["working"] = {**parts.get("working", {}), "completions": {"analyses": analyses}}
        return replace(stored, has_predictor=old.predictor is not None, **parts)

    def _completed(self, old: Any, analyses: tuple[Estimate, ...]) -> dict[str, Any]:
        imputations = self._imputations(old.imputations)
        if analyses:
            completions = StoredCompletions.of(OldDraws(old.analysis, old.departure, analyses))
            return {"imputations": imputations, "completions": completions}
        supplied, (cells,) = old.imputations._cells.args
        source = source_of(supplied)
        first = {name: source.variable(name).values for name in cells}
        rows = {name: np.flatnonzero(np.isnan(values)) for name, values in first.items()}
        single = [Estimate(old.estimates.params, old.estimates.cov)]
        completions = StoredCompletions(single, first, rows, {name: v[None] for name, v in cells.items()})
        return {"imputations": imputations, "completions": completions}

    def _estimate(self, model: Any, analysis: tuple[Any, ...]) -> Estimate:
        params, cov, *rest = analysis
        if model.kind == "MMRM":
            return Estimate(params, cov, _unstructured(rest[0]), self.convert(rest[1]))
        names = {"GEE": ("correlation", "scale"), "ATE": ("notes",)}.get(model.kind, ())
        return Estimate(params, cov, dict(zip(names, rest, strict=False)))

    def _extras(self, old: Any) -> list[Any]:
        if old.model.kind == "Heckman":
            return [make_record(SelectionFit, self.convert(old._fit.state())).extras]
        if old.model.kind == "GEE":
            return [{"scale": old.scale, "correlation": old._correlation[1]}]
        if old.model.kind == "MMRM":
            return [_unstructured(old.cov_visits.to_numpy())]
        if old.model.kind == "ATE":
            return [{"notes": []}]
        return [{"slack": old._slack}] if "_slack" in vars(old) else []

    def _weighting(self, old: Any) -> StoredWeighting:
        panel, steps = vars(old).get("panel"), {}
        source = source_of(old.source if panel is None else panel.source)
        for k, (label, (design, at_risk)) in enumerate(old.designs.items()):
            weights = old.after if panel else [old.sampling * each for each in old.after[k : k + 2]]
            steps[label] = BalanceStep(
                _design(design),
                ALL_ROWS if panel else np.flatnonzero(at_risk),
                *(w[at_risk] for w in weights),
            )
        numbers = {"inverse": old.after[-1], "probability": old.probability.ravel(), "sampling": old.sampling}
        numbers["results"] = self.convert(old.results)
        balance = Weighting(to_series=source.to_series, steps=steps, **numbers).balance()
        if panel is None:
            return StoredWeighting(numbers, source.to_series(np.arange(len(source), dtype=float)), balance)
        positions, present = np.full(len(panel.supplied.frame), np.nan), panel.rows >= 0
        positions[panel.rows[present]] = np.flatnonzero(present)
        return StoredWeighting(numbers, pd.Series(positions, panel.supplied.frame.index), balance)


def _unstructured(sigma: np.ndarray) -> dict[str, Any]:
    return {"sigma": sigma[None], "structure": "unstructured", "arms": ["0"]}


def _design(old: Any) -> Design:
    """Return an old design with the values of its factors, which is enough for its matrix."""
    design = object.__new__(Design)
    vars(design).update(old.state(), terms=[Term(**term.state()) for term in old.terms])
    return design
