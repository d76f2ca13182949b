"""How the rows were sampled: their weights and clusters, and what those mean for a variance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NoReturn

import numpy as np
import pandas as pd

from smmissing.data.design import ALL_ROWS, Rows
from smmissing.numerics.sandwich import Block, cluster_sums, influence, sandwich
from smmissing.numerics.scaling import gram

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True, eq=False)
class Sampling:
    """The sampling design of `size` rows.

    Attributes
    ----------
    weights : ndarray or None
        Sampling weights, with a mean of one.
    groups : ndarray or None
        Cluster codes from zero, without gaps.
    """

    #: Whether `meat` is the whole story, so that there is no leverage to correct for and no further factor.
    has_own_variance: ClassVar[bool] = False

    size: int
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None

    @property
    def is_simple(self) -> bool:
        """Whether rows are independent and count equally, as a model-based variance assumes."""
        return self.weights is None and self.is_independent

    @property
    def is_independent(self) -> bool:
        return self.groups is None and not self.has_own_variance

    @property
    def has_leverage(self) -> bool:
        return not self.has_own_variance

    @property
    def statistics(self) -> dict[str, float | str]:
        """What a summary says of the design, beyond its clusters."""
        return {}

    @property
    def clusterings(self) -> tuple[np.ndarray, ...]:
        """The cluster codes of each dimension."""
        return () if self.groups is None else (self.groups,)

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(self.size) if self.weights is None else self.weights

    @cached_property
    def n_clusters(self) -> int | None:
        return None if self.groups is None else int(self.groups.max()) + 1

    @property
    def n_units(self) -> int:
        """The number of independent units: clusters, or else rows."""
        return self.n_clusters or self.size

    def df(self, otherwise: float) -> float:
        """Return the design's degrees of freedom, or `otherwise` if the rows are independent."""
        return otherwise if self.n_clusters is None else self.n_clusters - 1

    def take(self, rows: Rows) -> Self:
        """Return the design of the given positions, which may repeat."""
        if isinstance(rows, slice):
            assert rows == ALL_ROWS
            return self
        weights = None if self.weights is None else self.weights[rows] / self.weights[rows].mean()
        groups = None if self.groups is None else pd.factorize(self.groups[rows])[0]
        return replace(self, size=len(rows), weights=weights, groups=groups)

    def reweighted(self, weights: np.ndarray) -> tuple[np.ndarray, Sampling]:
        """Return the rows to which other `weights` give a say, and a design that serves to fit them."""
        rows = np.flatnonzero(weights)
        return rows, Sampling(self.size, weights, self.groups).take(rows)

    def meat(self, influence: np.ndarray) -> np.ndarray:
        """Return the variance, over samples, of the sum of each row's `influence`."""
        if self.groups is None:
            return influence.T @ influence
        totals = cluster_sums(influence, self.groups)
        return totals.T @ totals * self.n_units / max(self.n_units - 1, 1)

    def resample(self, rng: np.random.Generator) -> tuple[np.ndarray, Sampling]:
        """Return the rows of a bootstrap resample, and their design. A cluster drawn twice counts as two."""
        chosen = np.sort(rng.integers(self.n_units, size=self.n_units))
        if self.groups is None:
            return chosen, self.take(chosen)
        order, sizes = np.argsort(self.groups, kind="stable"), np.bincount(self.groups)
        groups = np.repeat(np.arange(len(sizes)), sizes[chosen])
        moves = np.cumsum(sizes)[chosen] - np.cumsum(sizes[chosen])
        rows = order[np.arange(len(groups)) + moves[groups]]
        return rows, replace(self.take(rows), groups=groups)

    def covariance(
        self,
        blocks: Sequence[Block],
        target: str | Sequence[str] | None = None,
        *,
        leverage: np.ndarray | None = None,
        root: bool = False,
        cluster_factor: bool = True,
    ) -> np.ndarray:
        """Return the sandwich of stacked equations on these rows. The arguments are those of `sandwich`.

        The factor G / (G - 1) applies only where no `leverage` corrects for few clusters.
        """
        if not self.has_leverage:
            return self.meat(np.asarray(influence(blocks, target, self.size)))
        return sandwich(
            blocks,
            target,
            groups=self.groups,
            leverage=leverage,
            root=root,
            cluster_factor=cluster_factor and leverage is None,
            size=self.size,
        ).cov

    def covariance_name(self, cov_type: str) -> str:
        """Return what the option `cov_type` amounts to under this design, for a summary."""
        if self.groups is not None:
            return f"cluster {cov_type}" if cov_type in ("HC2", "HC3") else "cluster"
        return "HC0" if self.weights is not None and cov_type == "nonrobust" else cov_type


@dataclass(frozen=True, eq=False)
class TwoWayClusters(Sampling):
    """Rows in `groups` and in `crossed` clusters at once (Cameron, Gelbach and Miller 2011)."""

    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    crossed: np.ndarray = field(kw_only=True)

    @property
    def has_leverage(self) -> bool:
        return False

    @property
    def clusterings(self) -> tuple[np.ndarray, ...]:
        return self.groups, self.crossed

    def df(self, otherwise: float) -> float:
        return int(min(self.groups.max(), self.crossed.max()))

    def take(self, rows: Rows) -> Self:
        crossed = self.crossed if isinstance(rows, slice) else pd.factorize(self.crossed[rows])[0]
        return replace(super().take(rows), crossed=crossed)

    def meat(self, influence: np.ndarray) -> np.ndarray:
        cells = pd.factorize(self.groups * (self.crossed.max() + 1) + self.crossed)[0]
        first, second, both = (gram(cluster_sums(influence, codes)) for codes in (*self.clusterings, cells))
        cov, df = first + second - both, max(self.df(np.inf), 1)
        if (np.diag(cov) <= 0).any():
            # The difference can be negative by chance. The sum is conservative.
            cov = first + second
        return cov * (df + 1) / df

    def resample(self, rng: np.random.Generator) -> NoReturn:
        raise TypeError("The bootstrap draws clusters of one kind. With two, leave out cov_type='bootstrap'.")

    def covariance_name(self, cov_type: str) -> str:
        return "two-way cluster"

    @property
    def statistics(self) -> dict[str, float | str]:
        return {"Crossed clusters": int(self.crossed.max()) + 1}
