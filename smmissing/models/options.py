"""Choosing a model's method by name, and checking its options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def find_method(methods: Mapping[str, str], name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """Import the function for the method `name`, given as ``"module:function"``, and check `options`."""
    if name not in methods:
        raise ValueError(f"method must be one of {', '.join(map(repr, methods))}, not {name!r}.")
    module, function = methods[name].split(":")
    fit = getattr(import_module(f"smmissing.{module}"), function)
    require_options(fit, name, options)
    return fit


def option_names(fit: Callable[..., Any]) -> list[str]:
    """Return the keyword-only arguments of `fit`."""
    return [p.name for p in inspect.signature(fit).parameters.values() if p.kind is p.KEYWORD_ONLY]


def require_options(fit: Callable[..., Any], method: str, options: Mapping[str, Any]) -> None:
    """Raise a TypeError that lists the real options, if `fit` lacks one of `options`."""
    allowed = option_names(fit)
    for option in options:
        if option not in allowed:
            raise TypeError(
                f"method={method!r} has no option {option!r}. Its options are: {', '.join(allowed)}."
            )
