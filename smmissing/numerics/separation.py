"""Detection of outcomes that a model predicts perfectly, so that a coefficient is infinite."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smmissing.errors import IdentificationError
from smmissing.numerics.scaling import Whitening, column_names, whiten


class SeparationError(IdentificationError):
    """Complete or quasi-complete separation, by ``columns`` (positions), of ``rows`` (a mask)."""

    columns: tuple[int, ...] = ()
    rows: np.ndarray = np.zeros(0, dtype=bool)


def check_separation(
    X: np.ndarray, y: np.ndarray, saturated: np.ndarray, whitening: Whitening, names: Sequence[str] | None
) -> None:
    """Raise if some direction of the coefficients is informed by the ``saturated`` rows alone.

    Those are the rows whose fitted mean has reached an outcome on the edge of its range.
    """
    if not saturated.any():
        return
    kept = np.delete(np.arange(X.shape[1]), whitening.aliased)
    X = X[:, kept]
    free = whiten(X[~saturated], drop_aliased=True).null_space
    if not free.size:
        return
    rows = saturated & (np.abs(X @ free) > 1e-11 * (np.abs(X) @ np.abs(free))).any(axis=1)
    involved = [j for j in np.flatnonzero(free.any(axis=1)) if np.ptp(X[:, j]) > 0]
    alone = [j for j in involved if _splits(X[:, j], y)]
    columns = kept[alone or involved].tolist()
    if np.ptp(y) == 0:
        message = f"The outcome is {y[0]:g} in all {len(y)} rows used, so there is no variation to model."
    else:
        message = (
            f"Separation: the outcome is predicted perfectly in {rows.sum()} of {len(y)} rows by "
            f"{column_names(columns, names)}, so the estimate is infinite. Remove or coarsen the term, "
            "merge rare levels, or use method='bayes' with a prior."
        )
    error = SeparationError(message)
    error.columns, error.rows = tuple(columns), rows
    raise error


def _splits(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether a threshold on this column alone divides the zeros from the other outcomes."""
    zeros, others = x[y == 0], x[y != 0]
    return bool(zeros.size and others.size and (zeros.max() <= others.min() or others.max() <= zeros.min()))
