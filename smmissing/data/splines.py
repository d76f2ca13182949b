"""patsy's B-splines, made to work beyond their boundary knots."""

from __future__ import annotations

from typing import Any

import numpy as np
from patsy import stateful_transform
from patsy.splines import BS


class ExtendedSpline(BS):
    """The basis of ``bs()``, continued in a straight line outside the observed range.

    Imputations and predictions cross the boundary knots. A line is safer there than a cubic.
    """

    def transform(
        self,
        x: Any,
        df: Any = None,
        knots: Any = None,
        degree: int = 3,
        include_intercept: bool = False,
        **_: Any,
    ) -> np.ndarray:
        from scipy.interpolate import BSpline

        x = np.asarray(x, dtype=float).ravel()
        edges = self._all_knots
        spline = BSpline.construct_fast(edges, np.eye(len(edges) - degree - 1), degree)
        inside = np.clip(x, edges[0], edges[-1])
        basis = spline(inside)
        outside = np.flatnonzero(inside != x)
        if degree > 0 and len(outside):
            basis[outside] += spline(inside[outside], nu=1) * (x - inside)[outside, None]
        return basis if include_intercept else basis[:, 1:]


bs = stateful_transform(ExtendedSpline)
