"""A result taken apart into what was estimated and what can be rebuilt, and put together again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.completion import Cells
from smmissing.errors import DataError, DataWarning, SmmissingError, warn
from smmissing.models.base import AnalysisModel, Model
from smmissing.models.details.heckman import selection_parts
from smmissing.models.heckman import Heckman
from smmissing.models.imputed_data import ImputedModel
from smmissing.results.base import FittedModel, Results
from smmissing.results.combined import CombinedResults
from smmissing.results.imputations import Imputations, Provenance
from smmissing.results.records import Completions, Description, Estimate
from smmissing.results.weighted import Weighting
from smmissing.storage.frames import polars_types, to_polars
from smmissing.storage.models import StoredAnalysis, StoredModel, columns_read, only, with_names
from smmissing.storage.origin import NotStored, Origin, Unavailable

#: Attributes that are rebuilt, or stored in a form of their own.
_REBUILT = (
    "model",
    "analysis",
    "predictor",
    "completions",
    "imputations",
    "weighting",
    "origin",
    "shiftable",
)
#: Attributes that are never plain data, with those of their parts that are.
_WORKING = {
    "joint": ("nuisance", "integration_error", "selection_test"),
    "unpooled": ("seed",),
    "departure": (),
}


@dataclass(frozen=True, eq=False)
class StoredImputations:
    """The incomplete data, and each imputation's cells."""

    data: pd.DataFrame
    cells: Sequence[Cells]
    provenance: Provenance
    polars: Mapping[str, str] | None = None

    @classmethod
    def of(cls, imputations: Imputations, labels: set[Hashable] | None = None) -> StoredImputations:
        cells = [imputations.cells(k) for k in range(imputations.m)]
        data, types = imputations.data, polars_types(imputations._polars)
        if labels is not None:
            data, cells = (
                only(data, labels),
                [{c: v for c, v in each.items() if c in labels} for each in cells],
            )
        return cls(data, cells, imputations.provenance, types and {str(c): types[c] for c in data})

    def build(self) -> Imputations:
        polars, cells = to_polars(self.data, self.polars), list(self.cells)
        return Imputations(self.data, len(cells), cells.__getitem__, self.provenance, polars)


@dataclass(frozen=True, eq=False)
class StoredCompletions:
    """The first completed data set, and every one's values in the `rows` where any two differ."""

    analyses: Sequence[Estimate]
    first: Mapping[str, np.ndarray]
    rows: Mapping[str, np.ndarray]
    cells: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, completions: Completions) -> StoredCompletions:
        first, changes = dict(completions.values(0)), []
        differs = {name: np.zeros(len(column), dtype=bool) for name, column in first.items()}
        for number in range(len(completions.analyses)):
            values = completions.values(number)
            at = {name: np.flatnonzero(values[name] != column) for name, column in first.items()}
            changes.append({name: (rows, values[name][rows]) for name, rows in at.items()})
            for name, rows in at.items():
                differs[name][rows] = True
        varying = {name: np.flatnonzero(marks) for name, marks in differs.items()}
        cells = {name: np.tile(first[name][rows], (len(changes), 1)) for name, rows in varying.items()}
        for number, change in enumerate(changes):
            for name, (rows, drawn) in change.items():
                cells[name][number, np.searchsorted(varying[name], rows)] = drawn
        return cls(list(completions.analyses), first, varying, cells)

    def values(self, number: int) -> dict[str, np.ndarray]:
        values = {name: column.copy() for name, column in self.first.items()}
        for name, column in values.items():
            column[self.rows[name]] = self.cells[name][number]
        return values


@dataclass(frozen=True, eq=False)
class StoredWeighting:
    """A weighting's numbers. `positions` has the analysis's row for each of the user's, or NaN."""

    numbers: Mapping[str, Any]
    positions: pd.Series
    balance: pd.DataFrame

    @classmethod
    def of(cls, weighting: Weighting) -> StoredWeighting:
        names = [each.name for each in fields(Weighting) if each.name not in ("to_series", "steps")]
        positions = weighting.to_series(np.arange(len(weighting.inverse), dtype=float), "position")
        return cls({name: getattr(weighting, name) for name in names}, positions, weighting.balance())

    def _to_series(self, values: np.ndarray, name: str) -> pd.Series:
        positions = self.positions.fillna(-1).to_numpy(dtype=int)
        return pd.Series(np.append(values, np.nan)[positions], self.positions.index, name=name)

    def build(self) -> Weighting:
        return _LoadedWeighting(to_series=self._to_series, steps={}, table=self.balance, **self.numbers)


@dataclass(frozen=True, eq=False, kw_only=True)
class _LoadedWeighting(Weighting):
    table: pd.DataFrame

    def balance(self) -> pd.DataFrame:
        return self.table.copy()


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredResult:
    """A result as plain data.

    Attributes
    ----------
    attributes : mapping
        The estimates, the description, and whatever else is plain data already.
    working : mapping
        The attributes that are left out, each with any parts that are kept.
    labels : tuple
        The model's ``endog_names`` and ``exog_names``.
    checksum : ndarray or None
        Of the design, to tell whether the rebuilt formula means what it did.
    selection : Description or None
        That of a Heckman model's selection equation.
    fits : sequence of StoredResult
        The fit to each completed data set, if those were supplied as the data.
    """

    kind: type[Results]
    attributes: Mapping[str, Any]
    working: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    labels: tuple[str, list[str]]
    model: StoredModel | None = None
    analysis: StoredAnalysis | None = None
    has_predictor: bool = False
    checksum: np.ndarray | None = None
    selection: Description | None = None
    completions: StoredCompletions | None = None
    imputations: StoredImputations | None = None
    weighting: StoredWeighting | None = None
    fits: Sequence[StoredResult] = ()

    @classmethod
    def of(cls, result: Results, labels: set[Hashable] | None = None) -> StoredResult:
        """Take `result` apart. Some of the `attributes` may prove not to be plain data.

        With the `labels` of the columns to keep, it is one of another result's `fits`, which has the model.
        """
        model, state, parts = result.model, vars(result), dict[str, Any]()
        if isinstance(model, UnbuiltModel):
            return model.stored
        attributes = {name: value for name, value in state.items() if name not in (*_REBUILT, *_WORKING)}
        working = {
            name: {part: getattr(state[name], part) for part in kept}
            for name, kept in _WORKING.items()
            if state.get(name) is not None
        }
        completions: Completions | None = result.completions
        if isinstance(completions, NotStored):
            working["completions"], completions = {"analyses": completions.analyses}, None
        if result.request is not None:
            # A fit with nothing to impute prints no seed, but one with its empty rows would use it.
            seed = working.get("unpooled", {}).get("seed", result.description.seed)
            attributes["request"] = result.request.changed(rng=seed)
        if labels is None and isinstance(model, Model):
            labels = columns_read(model, result)
            parts["model"] = stored = StoredModel.of(model, labels)
            if isinstance(stored.data, Imputations):
                parts["model"] = replace(stored, data=StoredImputations.of(stored.data, labels).build())
        labels = labels or set()
        if isinstance(result, CombinedResults):
            del attributes["fits"], attributes["given"]
            parts["fits"] = [cls.of(fit, labels) for fit in result.fits]
        elif isinstance(model, Model):
            if result.analysis is not None and isinstance(model, AnalysisModel):
                parts["analysis"] = StoredAnalysis.of(result.analysis, model)
            if isinstance(model, Heckman):
                parts["selection"] = result.selection_results.description
            parts |= {"has_predictor": result.predictor is not None, "checksum": _checksum(result)}
        return cls(
            kind=type(result),
            attributes=attributes,
            working=working,
            labels=(model.endog_names, list(model.exog_names)),
            completions=None if completions is None else StoredCompletions.of(completions),
            imputations=None
            if result.imputations is None
            else StoredImputations.of(result.imputations, labels),
            weighting=StoredWeighting.of(state["weighting"]) if "weighting" in state else None,
            **parts,
        )

    def build(self, *, runs_formulas: bool = True) -> Results:
        """Return the result. If its model cannot be made again, it keeps its numbers and says so."""
        if self.model is None:
            return self._without_model()
        reason = "Formulas are evaluated only with trusted=True."
        if runs_formulas:
            try:
                return with_names(self.model.names, partial(self._with_model, self.model.build()))
            except SmmissingError as error:
                reason = str(error)
                warn(f"Only the stored numbers of this result are available. {reason}", DataWarning)
        result, unbuilt = self._without_model(), UnbuiltModel(self, reason)
        result.__dict__.update(model=unbuilt, predictor=unbuilt, details=())
        self._link(result, unbuilt)
        return result

    def _without_model(self) -> Results:
        if not issubclass(self.kind, Results):
            raise TypeError(self.kind)
        result = object.__new__(self.kind)
        state = result.__dict__
        state.update(self.attributes, model=FittedModel(*self.labels), analysis=None, predictor=None)
        state["completions"] = self.completions
        state["imputations"] = None if self.imputations is None else self.imputations.build()
        if self.weighting is not None:
            state["weighting"] = self.weighting.build()
        if self.fits:
            state.update(fits=[fit._without_model() for fit in self.fits], given=state["imputations"])
        return result

    def _link(self, result: Results, origin: Any) -> None:
        result.origin = origin
        result.__dict__.update({name: NotStored(origin, name, known) for name, known in self.working.items()})

    def _with_model(self, model: Model) -> Results:
        result = self._without_model()
        result.model, origin = model, Origin(model, result.request, result.estimates, result.description)
        self._link(result, origin)
        if isinstance(model, ImputedModel) and isinstance(result, CombinedResults):
            result.fits = [fit._with_model(own) for fit, own in zip(self.fits, model.models, strict=True)]
            result.analysis, result.predictor = result.fits[0].analysis, result.fits[0].predictor
            result.given = model.imputations
            return result
        if self.analysis is not None and isinstance(model, AnalysisModel):
            result.analysis = self.analysis.build(model)
        if isinstance(model, Heckman) and self.selection is not None:
            result.predictor = selection_parts(model, result.extras[0], self.selection)["predictor"]
        elif self.has_predictor:
            rebuilt = result.analysis and result.analysis.predictor
            result.__dict__["predictor"] = rebuilt or NotStored(origin, "predictor")
        found = _checksum(result)
        is_same = self.checksum is None or (
            found is not None
            and found.shape == self.checksum.shape
            and bool((np.abs(found - self.checksum) <= 1e-8 * self.checksum[0]).all())
        )
        if not is_same or list(model.exog_names) != self.labels[1]:
            raise DataError(
                "The formula no longer gives the columns that were fitted. Did a function change?"
            )
        return result


class UnbuiltModel(Unavailable):
    """Keeps the record, so that saving the result again loses nothing."""

    def __init__(self, stored: StoredResult, reason: str) -> None:
        super().__init__(*stored.labels, reason)
        self.stored = stored


def _checksum(result: Results) -> np.ndarray | None:
    """Return each column's sum of absolute values, and a sum that depends on their signs and order."""
    if result.predictor is None or isinstance(result.predictor, NotStored):
        return None
    try:
        exog = np.nan_to_num(result.predictor.given(result.extras).linear(None)[1])
    except SmmissingError:  # a term such as x - x.mean(), which has no meaning on other rows
        return None
    return np.array([np.abs(exog).sum(axis=0), np.cos(np.arange(len(exog))) @ exog])
