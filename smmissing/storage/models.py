"""A model is stored as its public call and the columns that it read, and is made again from those."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import pandas as pd

import smmissing
from smmissing.analysis.base import Analysis
from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.design import Design, TermCode
from smmissing.errors import DataError, silenced
from smmissing.models.base import AnalysisModel, Model
from smmissing.results.base import Results
from smmissing.storage.frames import polars_types, to_polars

Made = TypeVar("Made")
_WORD, _QUOTED = re.compile(r"[^\W\d]\w*"), re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`""")


def with_names(names: Mapping[str, Any], make: Callable[[], Made]) -> Made:
    """Call `make` from a scope that has only `names`, since formulas see the names of their caller."""
    with silenced():
        made: Made = eval("__make__()", {**names, "__name__": "stored", "__make__": make})
    return made


def _words(value: Any) -> Iterator[str]:
    """Yield whatever could be a column's name in an argument."""
    if isinstance(value, str):
        yield value
        yield from _WORD.findall(unicodedata.normalize("NFKC", _QUOTED.sub(" ", value)))
        for quoted in _QUOTED.findall(value):
            yield quoted[1:-1] if quoted[0] == "`" or "\\" not in quoted else ast.literal_eval(quoted)
    elif isinstance(value, Mapping):
        yield from _words([*value, *value.values()])
    elif isinstance(value, (list, tuple, set)):
        yield from (word for each in value for word in _words(each))
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _words([getattr(value, each.name) for each in fields(value)])


def columns_read(model: Model, result: Results) -> set[Hashable]:
    """Return the labels of the columns that `result` rests on. Other fits of the model may have read more."""
    analysis, source = result.analysis, model.source
    own = [*source.narrowed().frame] if analysis is None else [*analysis.variables, *analysis.auxiliary]
    options = result.request.options if result.request else {}
    named = _words([list(each.values()) for each in (model.call.arguments, options)])
    return {source.label(name) for name in (*own, *named) if name in source}


def only(frame: pd.DataFrame, labels: set[Hashable]) -> pd.DataFrame:
    return frame.loc[:, [label in labels for label in frame.columns]]


@dataclass(frozen=True, eq=False)
class StoredModel:
    """The call of a public function. `names` are those of the user's that its formulas found."""

    function: str
    arguments: Mapping[str, Any]
    data: Any
    names: Mapping[str, Any] = field(default_factory=dict)
    polars: Mapping[str, str] | None = None

    @classmethod
    def of(cls, model: Model, labels: set[Hashable]) -> StoredModel:
        source, arguments = model.source, dict(model.call.arguments)
        # In x.clip(), a variable of the user's that has the column's name was found, and not used.
        names = {
            name: value
            for name, value in source.namespace.remembered.items()
            if name not in source or callable(value) or isinstance(value, ModuleType)
        }
        types = polars_types(source.polars)
        types = types and {name: kind for name, kind in types.items() if name in labels}
        data = arguments.pop("data") if "data" in arguments else only(source.frame, labels)
        return cls(model.call.function, arguments, data, names, types)

    def build(self) -> Model:
        function = getattr(smmissing, self.function)
        model: Model = with_names(self.names, partial(function, data=self.data, **self.arguments))
        with_names(self.names, partial(model.source.namespace.find, self.names))
        model.source.polars = to_polars(model.source.frame, self.polars)
        return model


@dataclass(frozen=True, eq=False)
class StoredAnalysis:
    """How a fit's analysis differs from its model's.

    Attributes
    ----------
    rows : ndarray or None
        Marks the model's rows that it used.
    grid : list of str or None
        If it has a row for every scheduled visit, the columns of those rows.
    settings, designs : mapping
        The fields that the method set: plain values, and the terms of nuisance models.
    """

    nobs: int
    rows: np.ndarray | None = None
    grid: list[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    designs: Mapping[str, list[TermCode]] = field(default_factory=dict)

    @classmethod
    def of(cls, analysis: Analysis, model: AnalysisModel) -> StoredAnalysis:
        settings, designs, rows, grid = {}, {}, None, None
        for name in (each.name for each in fields(analysis)):
            value, before = getattr(analysis, name), getattr(model.whole, name, None)
            if isinstance(value, Design) and before is None:
                designs[name] = [term.factors for term in value.terms]
            elif _is_setting(value) and not (_is_setting(before) and value == before):
                settings[name] = value
        if isinstance(analysis, Longitudinal):
            if analysis.panel is not None:
                grid = [str(name) for name in analysis.source.frame if name in model.source]
        else:
            rows = _rows(analysis, model)
        return cls(analysis.nobs, rows, grid, settings, designs)

    def build(self, model: AnalysisModel) -> Analysis:
        for analysis in self._candidates(model):
            rows = None if self.rows is None else _rows(analysis, model)
            if analysis.nobs == self.nobs and (
                rows is None or self.rows is None or np.array_equal(rows, self.rows)
            ):
                known = analysis.expressions
                designs = {
                    name: Design(terms, analysis.source, known) for name, terms in self.designs.items()
                }
                return replace(analysis, **self.settings, **designs)  # type: ignore[arg-type]
        raise DataError(f"The model no longer has the {self.nobs} rows that were fitted.")

    def _candidates(self, model: AnalysisModel) -> Iterator[Analysis]:
        usual = model.analysis()
        if isinstance(usual, Longitudinal):
            usual = replace(usual, auxiliary=self.settings.get("auxiliary", usual.auxiliary))
            yield usual.available() if self.grid is None else usual.on_grid(self.grid)[1]
            return
        yield usual
        yield usual.available()
        if self.rows is not None:
            yield model.on_rows(self.rows)


def _rows(analysis: Analysis, model: Model) -> Any:
    """Mark the model's rows that the analysis has. None if it has a frame of its own."""
    is_shared = analysis.source.frame is model.source.frame
    return np.isin(model.source.rows, analysis.source.rows) if is_shared else None


def _is_setting(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (tuple, list)):
        return all(map(_is_setting, value))
    return isinstance(value, (bool, int, float, str))
