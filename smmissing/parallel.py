"""Seeds and parallel work for the random methods."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import TypeVar

import numpy as np

Task = TypeVar("Task")
Output = TypeVar("Output")


#: The option ``rng``.
Seed = int | np.random.Generator | None


def resolve_seed(rng: Seed) -> tuple[np.random.SeedSequence, int]:
    """Turn the `rng` option into a seed sequence, and the integer that repeats the fit as ``rng=``."""
    seed = int(rng) if isinstance(rng, Integral) else int(np.random.default_rng(rng).integers(2**53))
    return np.random.SeedSequence(seed), seed


def with_progress(
    items: Iterable[Task], total: int, label: str, progress: bool | None = None
) -> Iterable[Task]:
    """Show a bar as `items` are taken. By default only on a terminal or in a notebook, after two seconds."""
    from tqdm import tqdm

    shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else progress
    delay = 2 if progress is None else 0
    return tqdm(items, total=total, desc=label, disable=not shown, delay=delay, leave=False)


def map_seeded(
    function: Callable[[Task, np.random.Generator], Output],
    tasks: Sequence[Task],
    seeds: np.random.SeedSequence,
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
    label: str = "",
) -> list[Output]:
    """Call ``function(task, generator)`` for each task, with the same numbers for any worker count.

    Each call of this function spawns fresh streams from `seeds`.
    """
    from joblib import Parallel, delayed

    streams = [np.random.default_rng(child) for child in seeds.spawn(len(tasks))]
    calls = (delayed(function)(task, stream) for task, stream in zip(tasks, streams, strict=True))
    return list(Parallel(n_jobs=n_jobs)(with_progress(calls, len(tasks), label, progress)))
