"""Reads a pickle of version 0.3.0 into bare attribute holders, so that none of its classes need exist."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

from smmissing.data.namespace import Portable
from smmissing.data.source import Source
from smmissing.storage.models import with_names

#: Families and links are the same as they were.
_UNCHANGED = ("smmissing.numerics.distributions", "smmissing.numerics.links")


class Old:
    """An object of 0.3.0: its class's name and its attributes. A named tuple has its items in `arguments`."""

    arguments_given: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Any:
        made = object.__new__(cls)
        made.arguments_given = arguments
        return made

    def __init__(self, *arguments: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The {self.kind} of 0.3.0 has no {name!r}.")

    @property
    def kind(self) -> str:
        return type(self).__name__

    def _cells(self) -> None:
        """Imputations pickle a method of this name, bound to what made them."""

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arguments_given"}


def _from_state(kind: Any, state: Mapping[str, Any]) -> Any:
    """One of patsy's objects, which 0.3.0 pickled by its attributes."""
    value = object.__new__(kind)
    vars(value).update(state)
    return value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "smmissing" or module in _UNCHANGED:
            return super().find_class(module, name)
        if module == "smmissing.data.namespace" and name != "Namespace":
            return Portable if name == "Portable" else _from_state
        return type(name, (Old,), {"home": module})


def read_old(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


def names_of(source: Any) -> dict[str, Any]:
    """Return the user's names that the formulas on an old source found."""
    return dict(source.namespace._remembered)


def source_of(old: Any) -> Source:
    """Return an old source as one of today's."""
    source, names = Source(old.frame), names_of(old)
    with_names(names, lambda: source.namespace.find(names))
    return source if old._is_whole else source.take(old.rows)
