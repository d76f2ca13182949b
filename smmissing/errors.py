"""The library's exceptions and warnings."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Python's own warning filters are shared by all threads, so workers must not change them.
_IS_SILENCED = ContextVar("is_silenced", default=False)


class SmmissingError(ValueError):
    """Base of every error that smmissing raises about data, formulas or fits."""


class DataError(SmmissingError):
    """A column or argument holds values that cannot be used as they are."""


class FormulaError(SmmissingError):
    """A formula cannot be read, or would not mean what it seems to."""


class IdentificationError(SmmissingError):
    """The data cannot answer the question that was asked."""


class ConvergenceError(SmmissingError):
    """An iterative fit found no solution."""


class SizeLimitError(SmmissingError):
    """The request is past a stated size limit."""


class SmmissingWarning(UserWarning):
    """Base of every warning that smmissing gives."""


class DataWarning(SmmissingWarning):
    """The data look like a mistake, but may be meant."""


class ConvergenceWarning(SmmissingWarning):
    """A sampler or an integral stopped short of its accuracy target."""


def warn(message: str, category: type[SmmissingWarning]) -> None:
    """Give a warning at the line of the nearest caller outside this library."""
    if not _IS_SILENCED.get():
        modules = (
            str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe())
        )
        level = next((k for k, name in enumerate(modules) if name.split(".")[0] != "smmissing"), 0)
        warnings.warn(message, category, stacklevel=level + 1)


@contextmanager
def silenced() -> Iterator[None]:
    """Hide the library's warnings in this thread, for refits whose first fit has given them."""
    token = _IS_SILENCED.set(True)
    try:
        yield
    finally:
        _IS_SILENCED.reset(token)
