"""Whether a ``delta`` option departs from missing at random at all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np


def departs(delta: Any) -> bool:
    """Whether any shift in `delta` may be other than zero. A column's name may hold anything."""
    if isinstance(delta, Mapping):
        return any(departs(shift) for shift in delta.values())
    return delta is not None and (
        isinstance(delta, str) or not np.array_equal(delta, np.zeros(np.shape(delta)))
    )
