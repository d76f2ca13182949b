"""Whether the rows that get a weight can stand for the rest, in response, dropout and treatment models."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.errors import DataWarning, IdentificationError, warn
from smmissing.numerics.response import Step, count_unrepresented
from smmissing.numerics.scaling import column_names


def judge_separation(
    step: Step, names: Sequence[str], count: int, size: int, fault: str, remedy: str, who: str | None = None
) -> list[str]:
    """Refuse a model that sets apart `count` of `size` rows with no counterpart, or else note any repair.

    `who` describes those rows, if something better is known than the columns that single them out.
    """
    columns = column_names(step.separating, names)
    # A handful of rows can be separated by chance, and cannot move an estimate far.
    if count > max(5, np.sqrt(size) / 4, min(len(names) / 2, 20)):
        who = who or f"the values of {columns} single out {count} rows"
        raise IdentificationError(
            f"Positivity fails: {who} {fault}, so no weight can "
            f"stand for them. Merge or drop the term, {remedy}."
        )
    notes = []
    if step.certain:
        notes.append(
            f"{step.name}: {step.certain} rows are predicted perfectly by {columns} (a fitted probability "
            "of 1), so this model gives them weight 1."
        )
    if len(step.stranded):
        notes.append(f"{step.name}: {columns} separated it, so it was fitted with a weak prior.")
    return notes


def judge_positivity(
    probability: np.ndarray, event: str, given: Sequence[str], remedy: str, is_truncated: bool = False
) -> list[str]:
    """Refuse probabilities of `event` that leave over root n rows with no counterpart. Note half as many.

    Leaving out that many rows of one kind biases an estimate by more than its standard error.
    """
    count, limit = count_unrepresented(probability), max(5, np.sqrt(len(probability)))
    if count <= max(5, limit / 2):
        return []
    fact = (
        f"{count} rows have a fitted probability of at most {np.sort(probability)[count - 1]:.2g} of "
        f"{event}, given {', '.join(given)}, so no weighted row stands for them."
    )
    if count > limit and not is_truncated:
        raise IdentificationError(f"Positivity fails: {fact} Simplify the model, {remedy}.")
    if count > limit:
        warn(f"{fact} Truncating the weights does not remove that bias.", DataWarning)
    return [f"Weak overlap: {fact}"]


def find_cap(weights: np.ndarray, truncate: float | None) -> tuple[float, list[str]]:
    """Return the largest weight that the option `truncate` allows, and a note if it binds.

    `weights` has a row for each subject or other unit.
    """
    if truncate is None:
        if weights.max() > max(len(weights), 100):
            raise IdentificationError(
                f"One row has a weight of {weights.max():.3g}, more than the {len(weights)} units in the "
                "data, so it alone would decide the estimate. Its value is far out in the weight model: "
                "transform that term, simplify the model, or use truncate=."
            )
        return np.inf, []
    if not truncate > 0.5:
        raise ValueError(f"truncate is a quantile above 0.5, or a largest weight above 1; got {truncate}.")
    cap = float(np.quantile(weights[weights > 0], truncate)) if truncate <= 1 else truncate
    count = int((weights > cap).sum())
    note = f"{count} weights, up to {weights.max():.3g}, were truncated at {cap:.3g}, which adds bias."
    return cap, [note] * (count > 0)
