"""Values as trees of JSON and arrays. A node ``{"$": kind, ...}`` stands for whatever JSON lacks."""

from __future__ import annotations

import datetime
import math
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from decimal import Decimal
from functools import cache, partial
from importlib import import_module
from types import MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np
import pandas as pd

import smmissing
from smmissing.errors import DataError
from smmissing.numerics import links
from smmissing.storage import frames
from smmissing.storage.frames import Tree

#: Libraries whose modules and functions, such as ``log`` from numpy, are stored by name.
_LIBRARIES = ("math", "numpy", "pandas", "patsy", "scipy", "smmissing", "statsmodels")
#: Scalars that are stored as their text. A subclass comes before its base.
_TEXTUAL: dict[str, tuple[type, Any]] = {
    "float": (float, float),
    "decimal": (Decimal, Decimal),
    "timestamp": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, pd.Timedelta),
}
_CONSTANTS = {"NA": pd.NA, "NaT": pd.NaT}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FAMILY_SETTINGS = ("link", "alpha", "var_power", "power")


class NotPlainError(TypeError):
    """A working object of this library, such as a sampler, which no stored result holds."""


class AbsentObject:
    """Stands for a function or object of the user's that a file only names."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise DataError(
            f"This needs your {self.__name__!r}, and a file holds no code. Give it to load: "
            f"smm.load(path, functions={{{self.__name__!r}: ...}})."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self()


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_record(kind: type) -> bool:
    return _package(kind) == "smmissing" and (is_dataclass(kind) or hasattr(kind, "_fields"))


@cache
def find_class(name: str, module: str) -> Any:
    """Return our class of that name, which is unique, from `module` or from wherever it has moved."""
    modules = [found.name for found in pkgutil.walk_packages(smmissing.__path__, "smmissing.")]
    for home in sorted(modules, key=lambda other: other != module):
        if isinstance(kind := getattr(import_module(home), name, None), type) and kind.__module__ == home:
            return kind
    raise KeyError(name)


def make_record(kind: Any, values: Mapping[str, Any]) -> Any:
    """Return a dataclass or named tuple with these values. A newer field gets its default."""
    if not is_dataclass(kind):
        return kind(**values)
    record = object.__new__(kind)  # type: ignore[arg-type]
    for field in fields(kind):
        if field.name in values or (field.default is MISSING and field.default_factory is MISSING):
            object.__setattr__(record, field.name, values[field.name])
        else:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            object.__setattr__(record, field.name, default)
    return record


class Writer:
    """Turns values into trees.

    Attributes
    ----------
    carried : dict
        The user's own functions and objects, which a tree only names.
    unwritable : list of str
        The types of any such objects that were cells of a frame.
    """

    def __init__(self) -> None:
        self.carried: dict[str, Any] = {}
        self.unwritable: list[str] = []

    def write(self, value: Any, name: str | None = None) -> Tree:
        """Return the tree of `value`, which the user knows as `name`."""
        if isinstance(value, np.generic):
            value = pd.Series([value])[0] if value.dtype.kind in "mM" else value.item()
        if value is None or isinstance(value, (bool, int, str)):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, list):
            return [self.write(each) for each in value]
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            return np.asarray(value)
        for node in (self._scalar, self._container, self._own, self._of_library):
            if (found := node(value)) is not None:
                return {"$": found[0], **found[1]}
        self.carried[key := str(len(self.carried))] = value
        return {"$": "user", "name": name or getattr(value, "__name__", type(value).__name__), "key": key}

    def _cell(self, value: Any) -> Tree:
        if type(value) is str:
            return value
        tree = self.write(value)
        if isinstance(tree, dict) and tree["$"] == "user":
            self.unwritable.append(type(value).__name__)
        return tree

    def _each(self, values: Mapping[str, Any]) -> dict[str, Tree]:
        return {name: self.write(value) for name, value in values.items()}

    def _scalar(self, value: Any) -> tuple[str, Tree] | None:
        for name, constant in _CONSTANTS.items():
            if value is constant:
                return "constant", {"name": name}
        for name, (kind, _) in _TEXTUAL.items():
            if isinstance(value, kind):
                return "text", {"type": name, "text": str(value)}
        if isinstance(value, bytes):
            return "bytes", {"hex": value.hex()}
        if isinstance(value, pd.Period):
            return "period", {"text": str(value), "freq": value.freqstr}
        if isinstance(value, pd.Interval):
            return "interval", {"parts": self.write([value.left, value.right, value.closed])}
        if isinstance(value, (slice, range)):
            return type(value).__name__, {"parts": self.write([value.start, value.stop, value.step])}
        return None

    def _container(self, value: Any) -> tuple[str, Tree] | None:
        if isinstance(value, Mapping):
            return "dict", {"items": [[self.write(key), self.write(each)] for key, each in value.items()]}
        if type(value) in _COLLECTIONS.values():
            return "collection", {"type": type(value).__name__, "items": self.write(list(value))}
        if isinstance(value, pd.DataFrame):
            return "frame", frames.write_frame(value, self._cell)
        if isinstance(value, pd.Series):
            return "series", frames.write_series(value, self._cell)
        if isinstance(value, pd.Index):
            return "index", frames.write_index(value, self._cell)
        if isinstance(value, np.ndarray):
            return "objects", {"shape": list(value.shape), "cells": [self._cell(v) for v in value.ravel()]}
        if isinstance(value, pd.api.extensions.ExtensionArray):
            return "column", frames.write_values(pd.Series(value), self._cell)
        if _package(type(value)) == "polars" and hasattr(value, "to_pandas") and len(value.shape) == 1:
            return "column", frames.write_values(value.to_pandas(), self._cell)
        return None

    def _record(self, value: Any) -> tuple[str, Tree]:
        kind = type(value)
        names = [field.name for field in fields(value)] if is_dataclass(value) else value._fields
        values = self._each({name: getattr(value, name) for name in names})
        return "record", {"name": kind.__name__, "module": kind.__module__, "fields": values}

    def _own(self, value: Any) -> tuple[str, Tree] | None:
        kind = type(value)
        if isinstance(value, links.Link):
            if getattr(links, value.name.upper(), None) == value:
                return "link", {"name": value.name}
            power = getattr(value.apply, "args", (None,))[-1]
            return ("link", {"power": power}) if power and links.power_link(power) == value else None
        if isinstance(value, type) and _package(value) == "smmissing":
            return "class", {"name": value.__name__, "module": value.__module__}
        if _is_record(kind):
            return self._record(value)
        inner = value.func if isinstance(value, partial) else value
        inner = inner.__self__ if isinstance(inner, MethodType) else inner
        if _package(inner) == "smmissing" and not isinstance(value, AbsentObject):
            raise NotPlainError(f"A {kind.__name__} cannot be stored.")
        return None

    def _of_library(self, value: Any) -> tuple[str, Tree] | None:
        kind, name = type(value), getattr(value, "__name__", None)
        if isinstance(value, ModuleType):
            return ("library", {"module": name}) if value.__name__.partition(".")[0] in _LIBRARIES else None
        for module in ("math", "numpy", "scipy.special", "patsy.builtins", "pandas"):
            if isinstance(name, str) and vars(sys.modules.get(module, math)).get(name) is value:
                return "library", {"module": module, "name": name}
        if kind.__module__.startswith("statsmodels.genmod."):
            given = {key: getattr(value, key) for key in _FAMILY_SETTINGS if hasattr(value, key)}
            if kind.__name__ != "Power":
                given.pop("power", None)
            given |= {"check_link": False} if "link" in given else {}
            return "statsmodels", {
                "module": kind.__module__,
                "name": kind.__name__,
                "given": self._each(given),
            }
        if _package(kind) == "scipy" and hasattr(value, "dist"):
            from scipy import stats

            family, name = type(value.dist), value.dist.name
            if type(getattr(stats, name, None)) is family:
                return "distribution", {
                    "name": name,
                    "given": self.write([value.args, value.kwds]),
                }
        return None


class Reader:
    """Turns trees back into values. `carried` and `named` have the user's objects, by key or by name."""

    def __init__(self, carried: Mapping[str, Any], named: Mapping[str, Any]) -> None:
        self._carried, self._named = carried, named

    def read(self, tree: Tree) -> Any:
        if isinstance(tree, list):
            return [self.read(each) for each in tree]
        return self._node(tree) if isinstance(tree, dict) else tree

    def _each(self, trees: Mapping[str, Tree]) -> dict[str, Any]:
        return {name: self.read(tree) for name, tree in trees.items()}

    def _node(self, node: Mapping[str, Tree]) -> Any:
        match node["$"]:
            case "constant":
                return _CONSTANTS[node["name"]]
            case "text":
                return _TEXTUAL[node["type"]][1](node["text"])
            case "bytes":
                return bytes.fromhex(node["hex"])
            case "period":
                return pd.Period(node["text"], node["freq"])
            case "interval":
                return pd.Interval(*self.read(node["parts"]))
            case "slice":
                return slice(*node["parts"])
            case "range":
                return range(*node["parts"])
            case "dict":
                return dict(self.read(node["items"]))
            case "collection":
                return _COLLECTIONS[node["type"]](self.read(node["items"]))
            case "frame":
                return frames.read_frame(node, self.read)
            case "series":
                return frames.read_series(node, self.read)
            case "index":
                return frames.read_index(node, self.read)
            case "objects":
                return np.fromiter(self.read(node["cells"]), dtype=object).reshape(node["shape"])
            case "column":
                return frames.read_values(node, self.read).array
            case "link":
                named = node.get("name")
                return getattr(links, named.upper()) if named else links.power_link(node["power"])
            case "class":
                return find_class(node["name"], node["module"])
            case "record" if _is_record(kind := find_class(node["name"], node["module"])):
                return make_record(kind, self._each(node["fields"]))
            case "library" if node["module"].partition(".")[0] in _LIBRARIES:
                module = import_module(node["module"])
                return getattr(module, node["name"]) if "name" in node else module
            case "statsmodels" if node["module"].startswith("statsmodels.genmod."):
                return getattr(import_module(node["module"]), node["name"])(**self._each(node["given"]))
            case "distribution":
                from scipy import stats

                arguments, keywords = self.read(node["given"])
                return getattr(stats, node["name"]).freeze(*arguments, **keywords)
            case "user" if node["key"] in self._carried:
                return self._carried[node["key"]]
            case "user":
                return self._named.get(node["name"], AbsentObject(node["name"]))
        raise KeyError(node["$"])
