"""Seeds and parallel work for the random methods."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from numbers import Integral
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from tqdm import tqdm

Task = TypeVar("Task")
Output = TypeVar("Output")
_TASK_BAR: ContextVar[tqdm | None] = ContextVar("task_bar", default=None)


#: The option ``rng``.
Seed = int | np.random.Generator | None


def resolve_seed(rng: Seed) -> tuple[np.random.SeedSequence, int]:
    """Turn the `rng` option into a seed sequence, and the integer that repeats the fit as ``rng=``."""
    seed = int(rng) if isinstance(rng, Integral) else int(np.random.default_rng(rng).integers(2**53))
    return np.random.SeedSequence(seed), seed


def _bar(total: int, label: str, progress: bool | None) -> tqdm:
    """By default a bar shows only on a terminal or in a notebook, after two seconds."""
    from tqdm import tqdm

    shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else progress
    layout, delay = "{l_bar}{bar}| {elapsed}<{remaining}", 2 if progress is None else 0
    return tqdm(
        total=total, desc=label, disable=not shown, delay=delay, leave=False, bar_format=layout, miniters=0
    )


def _counted(items: Iterable[Task], bar: tqdm) -> Iterator[Task]:
    with bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.update(done - bar.n)


def with_progress(
    items: Iterable[Task], total: int, label: str, progress: bool | None = None
) -> Iterable[Task]:
    """Show a bar as `items` are taken."""
    return _counted(items, _bar(total, label, progress))


def task_steps(count: int) -> Iterator[int]:
    """Yield the steps of a task of `map_seeded`, and move its bar along if that is in the same thread."""
    bar = _TASK_BAR.get()
    for step in range(count):
        yield step
        if bar is not None and not bar.disable:
            bar.update(min(1 / count, bar.total - bar.n))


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
    token = _TASK_BAR.set(bar := _bar(len(tasks), label, progress))
    try:
        return list(Parallel(n_jobs=n_jobs)(_counted(calls, bar)))
    finally:
        _TASK_BAR.reset(token)
