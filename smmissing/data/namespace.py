"""The names other than columns that a formula can see."""

from __future__ import annotations

import copy
import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import patsy.builtins

from smmissing.data.splines import bs, curve

_BUILT_IN = {name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__} | {
    "np": np,
    "bs": bs,
    "curve": curve,
}
# The standard library's modules here only ever stand between two of our own frames.
_NOT_CALLERS = ("smmissing", "ast", "functools")


def _rebuild(kind: type, state: dict[str, Any]) -> Any:
    value: Any = object.__new__(kind)
    vars(value).update(state)
    return value


class _ByState:
    """Pickles one of patsy's contrasts or transforms, which refuse to, by its attributes."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self.value), vars(self.value))


class Portable(dict[str, Any]):
    """A dict that pickles even when it holds modules, lambdas, local functions or patsy's objects."""

    def __reduce__(self) -> tuple[Any, ...]:
        from joblib import wrap_non_picklable_objects

        items = {
            name: _ByState(value) if type(value).__module__.startswith("patsy.") else value
            for name, value in self.items()
        }
        return Portable, (wrap_non_picklable_objects(items, keep_wrapper=False),)


def _caller_scope() -> Mapping[str, Any]:
    """Return the names of the nearest caller outside this library."""
    frame = inspect.currentframe()
    while frame and frame.f_back and str(frame.f_globals.get("__name__")).split(".")[0] in _NOT_CALLERS:
        frame = frame.f_back
    return ChainMap(dict(frame.f_locals), frame.f_globals) if frame else {}


def _is_patsys(name: str, value: Any) -> bool:
    return value is getattr(patsy.builtins, name, None)


class Namespace:
    """Finds the caller's names, and remembers them for refits in other processes."""

    def __init__(self) -> None:
        self.remembered = Portable()
        self._is_frozen = False

    def frozen(self) -> Namespace:
        """Return a copy that knows only the names found so far, for use away from the user's call."""
        other = copy.copy(self)
        other._is_frozen = True
        return other

    def find(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the values of those `names` that exist."""
        scope = {} if self._is_frozen else _caller_scope()
        found = {}
        for name in names:
            # A caller's matrix `C` or `I` must not hide the formula function of that name.
            hides_nothing = name not in _BUILT_IN or (
                callable(scope.get(name)) and name not in ("C", "I", "Q")
            )
            if name in scope and hides_nothing and not _is_patsys(name, scope[name]):
                self.remembered[name] = scope[name]
            if name in self.remembered:
                found[name] = self.remembered[name]
            elif name in _BUILT_IN:
                found[name] = _BUILT_IN[name]
        return found
