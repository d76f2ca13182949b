"""Splines for formulas, which keep working beyond the observed range."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from patsy import stateful_transform

#: Inside `shared_knots`, the splines that have been fitted, by their code.
SHARED: ContextVar[dict[str, Any] | None] = ContextVar("shared_splines", default=None)


@contextmanager
def shared_knots() -> Iterator[None]:
    """Make each spline keep the knots of the first data that it sees, so that several fits can be pooled."""
    token = SHARED.set({})
    try:
        yield
    finally:
        SHARED.reset(token)


def knots_of(transform: Any) -> np.ndarray:
    """Return the knots of a fitted stateful transform; none unless it is a spline."""
    # patsy has no public name for the knots of cr() and cc().
    return np.asarray(getattr(transform, "knots", getattr(transform, "_all_knots", ())), dtype=float)


class ExtendedSpline:
    """The basis of patsy's ``bs()``, continued in a straight line outside the observed range.

    Imputations and predictions cross the boundary knots. A line is safer there than a cubic.
    """

    def memorize_chunk(
        self,
        x: Any,
        df: int | None = None,
        knots: Any = None,
        degree: int = 3,
        include_intercept: bool = False,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> None:
        x = np.asarray(x, dtype=float).ravel()
        if degree < 0 or degree % 1 or (df is None and knots is None):
            raise ValueError("bs needs df or knots, and a whole degree of zero or more.")
        count = len(knots) if df is None else df - degree - include_intercept
        if count < 0 or (knots is not None and len(knots) != count):
            raise ValueError(f"df={df} does not suit degree={degree} and these knots.")
        inner = np.quantile(x, np.linspace(0, 1, count + 2)[1:-1]) if knots is None else np.sort(knots)
        low, high = (
            (x.min() if lower_bound is None else lower_bound),
            (x.max() if upper_bound is None else upper_bound),
        )
        self.knots = np.r_[[low] * (degree + 1), inner, [high] * (degree + 1)].astype(float)
        self._degree, self._has_intercept = int(degree), include_intercept
        if (np.diff(self.knots) < 0).any():
            raise ValueError(f"The knots of bs must lie between its bounds, {low:g} and {high:g}.")

    def memorize_finish(self) -> None:
        pass

    def transform(self, x: Any, *_: Any, **__: Any) -> np.ndarray:
        from scipy.interpolate import BSpline

        x = np.asarray(x, dtype=float).ravel()
        edges, degree = self.knots, self._degree
        spline = BSpline.construct_fast(edges, np.eye(len(edges) - degree - 1), degree)
        inside = np.clip(x, edges[0], edges[-1])
        basis = spline(inside)
        outside = np.flatnonzero(inside != x)
        if degree > 0 and len(outside):
            basis[outside] += spline(inside[outside], nu=1) * (x - inside)[outside, None]
        return basis if self._has_intercept else basis[:, 1:]


bs = stateful_transform(ExtendedSpline)


class Curve:
    """What a natural cubic spline adds to a straight line, as uncorrelated columns: write ``x + curve(x)``.

    The six knots stop short of the extremes, so the fit stays linear where data are thin.
    """

    def memorize_chunk(self, x: Any) -> None:
        x = np.asarray(x, dtype=float).ravel()
        self._centre, self._spread = x.mean(), x.std()
        self._knots = np.unique(np.quantile((x - self._centre) / self._spread, np.linspace(0.03, 0.97, 6)))
        self.knots = self._centre + self._spread * self._knots
        basis = self._basis(x[:: len(x) // 5000 + 1])
        triangle = np.linalg.qr(basis / np.sqrt(len(basis)), mode="r")
        self._whiten = np.linalg.pinv(triangle * np.sign(np.diag(triangle))[:, None])[:, 2:]

    def memorize_finish(self) -> None:
        pass

    def _basis(self, x: np.ndarray) -> np.ndarray:
        z, knots = (x - self._centre) / self._spread, self._knots[:, None]
        excess = np.maximum(z - knots, 0)
        cubes = excess * excess * excess
        slopes = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1])
        return np.vstack([np.ones_like(z), z, slopes[:-1] - slopes[-1:]]).T

    def transform(self, x: Any) -> np.ndarray:
        return self._basis(np.asarray(x, dtype=float).ravel()) @ self._whiten


curve = stateful_transform(Curve)
