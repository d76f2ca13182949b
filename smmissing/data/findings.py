"""Something in the data that calls for a rule."""

from __future__ import annotations

from dataclasses import dataclass

from smmissing.data.rules import Rule


@dataclass(frozen=True)
class Finding:
    """What was seen in `column`, and the `rule` that would account for it, if one can be written.

    A finding that `is_certain` stops a fit. Any other is a warning.
    """

    column: str
    text: str
    rule: Rule | None
    is_certain: bool = True
    #: The columns from which it is computed.
    reads: tuple[str, ...] = ()
