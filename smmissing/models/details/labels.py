"""Row labels for the tables of a summary."""

from __future__ import annotations

import pandas as pd


def flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with the levels of its index joined into one text."""
    return frame.set_axis(
        [", ".join(map(str, row)) for row in frame.index.to_frame().itertuples(index=False)]
    )
