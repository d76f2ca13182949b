"""How alike two weighted samples are, column by column."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

WeightPair = tuple[np.ndarray, np.ndarray]


def balance_table(
    X: np.ndarray, names: Sequence[str], before: WeightPair, after: WeightPair, labels: tuple[str, str]
) -> pd.DataFrame:
    """Compare two samples' means, before and after weighting.

    Parameters
    ----------
    X, names
        Columns without NaN. Constant ones are left out.
    before, after
        Each row's weight in the first sample and in the second; zero where it is not a member.
    labels
        The two samples' names.

    Returns
    -------
    DataFrame
        The four means, and ``smd_before`` and ``smd_after``: the first mean less the second, over the root of
        the two samples' average variance before weighting.
    """
    shares = np.array([weights / weights.sum() for weights in (*before, *after)])
    origin = X[shares[0].argmax()]
    centred = X - origin
    means = shares @ centred
    variance = (shares[:2] @ np.square(centred, out=centred) - means[:2] ** 2).mean(axis=0)
    varies = variance > 0
    means, spread = means[:, varies], np.sqrt(variance[varies])
    columns = [*labels, *(f"{label}_weighted" for label in labels), "smd_before", "smd_after"]
    values = np.vstack([means + origin[varies], (means[::2] - means[1::2]) / spread]).T
    return pd.DataFrame(values, index=pd.Index(names, name="term")[varies], columns=columns)
