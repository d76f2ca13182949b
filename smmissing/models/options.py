"""Choosing a model's method by name, and checking its options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

_BOOTSTRAP_OPTIONS = ("cov_type", "resamples", "rng", "n_jobs", "progress")


def fit_method(
    methods: Mapping[str, str], name: str, data: Any, options: Mapping[str, Any], **resampling: Any
) -> Any:
    """Fit `data` by the method `name`, inside a bootstrap if ``cov_type`` asks for one.

    `resampling` may hold the ``resample`` function of `methods.bootstrap.bootstrap`, if `data` is no Problem.
    """
    fit = find_method(methods, name, options)
    if not _is_bootstrap(name, options):
        return fit(data, **options)
    from smmissing.methods.bootstrap import bootstrap

    rest = {option: value for option, value in options.items() if option != "cov_type"}
    return bootstrap(fit, option_names(fit), data, **resampling, **rest)


def find_method(methods: Mapping[str, str], name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """Import the function for the method `name`, given as ``"module:function"``, and check `options`."""
    if name not in methods:
        raise ValueError(f"method must be one of {', '.join(map(repr, methods))}, not {name!r}.")
    module, function = methods[name].split(":")
    fit = getattr(import_module(f"smmissing.{module}"), function)
    require_options(fit, name, options)
    return fit


def _is_bootstrap(method: str, options: Mapping[str, Any]) -> bool:
    return options.get("cov_type") == "bootstrap" and method != "bayes"


def option_names(fit: Callable[..., Any]) -> list[str]:
    """Return the keyword-only arguments of `fit`."""
    return [p.name for p in inspect.signature(fit).parameters.values() if p.kind is p.KEYWORD_ONLY]


def allowed_options(fit: Callable[..., Any], method: str, options: Mapping[str, Any]) -> list[str]:
    """Return the options of `fit`, and those of the bootstrap if `options` ask for it."""
    return list(dict.fromkeys([*option_names(fit), *_BOOTSTRAP_OPTIONS * _is_bootstrap(method, options)]))


def require_options(fit: Callable[..., Any], method: str, options: Mapping[str, Any]) -> None:
    """Raise a TypeError that lists the real options, if `fit` lacks one of `options`."""
    allowed = allowed_options(fit, method, options)
    for option in options:
        if option not in allowed:
            hint = " It goes with cov_type='bootstrap'." * (option == "resamples" and method != "bayes")
            raise TypeError(
                f"method={method!r} has no option {option!r}.{hint} Its options are: {', '.join(allowed)}."
            )
