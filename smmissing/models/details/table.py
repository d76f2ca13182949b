"""Results for the cell probabilities of a contingency table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np
import pandas as pd

from smmissing.errors import DataError, IdentificationError
from smmissing.results.base import Details
from smmissing.results.derived import LOG, LOGIT, derive, scaled_frame

Names = str | Sequence[str]


class Classified(Protocol):
    """A table's variables with their levels."""

    levels: dict[str, list[Any]]
    shape: tuple[int, ...]


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class TableDetails(Details):
    """Parameters ``p[a=0, b=1]``, with their margins and odds ratios.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.table(smm.datasets.load("pbc")[["sex", "hepato"]]).fit()
    >>> result.margin("hepato").estimate.round(2).tolist()
    [0.49, 0.51]
    """

    is_tested = False

    @property
    def _model(self) -> Classified:
        return cast("Classified", self.result.model)

    @property
    def probabilities(self) -> pd.Series:
        """The cell probabilities, indexed by level; ``unstack()`` lays them out as a table."""
        return pd.Series(self.result.estimates.params.copy(), index=self._cells(list(self._model.levels))[0])

    def _cells(self, names: list[str]) -> tuple[pd.Index, np.ndarray]:
        """The cells of the table of `names` alone, and which of the full table's cells each one holds."""
        levels = self._model.levels
        if not names or len(set(names) & set(levels)) < len(names):
            raise DataError(f"Name different variables of the table, from {list(levels)}; got {names}.")
        codes = dict(zip(levels, np.indices(self._model.shape).reshape(len(levels), -1), strict=True))
        index = pd.MultiIndex.from_product([levels[name] for name in names], names=names)
        cell = np.ravel_multi_index([codes[name] for name in names], [len(levels[name]) for name in names])
        members = (np.arange(len(index))[:, None] == cell).astype(float)
        return (index if len(names) > 1 else index.get_level_values(0)), members

    def _require_filled(self, index: pd.Index, members: np.ndarray, what: str) -> None:
        if (empty := members @ self.result.estimates.params == 0).any():
            raise IdentificationError(
                f"{what} has no finite estimate, because the cell {index[empty].tolist()[0]} of "
                f"{list(index.names)} is empty. Merge levels, or use method='bayes'."
            )

    def margin(self, variables: Names, *, given: Names = (), alpha: float = 0.05) -> pd.DataFrame:
        """The probabilities of some variables, summed over the others.

        Parameters
        ----------
        variables : str or list of str
        given : str or list of str, optional
            Condition on these, as in ``margin("cured", given="arm")``.
        alpha : float
            The intervals have level 1 - alpha. Under ml they are made on the logit scale.

        Returns
        -------
        DataFrame
            With the columns estimate, std_error, conf_low and conf_high.
        """
        index, members = self._cells(_listed(given) + _listed(variables))
        totals = np.ones_like(members)
        if given:
            strata, in_stratum = self._cells(_listed(given))
            self._require_filled(strata, in_stratum, "A conditional probability")
            totals = np.repeat(in_stratum, len(index) // len(strata), axis=0)

        def value(p: np.ndarray) -> np.ndarray:
            part = p @ members.T
            return part / (part + p @ (totals - members).T)

        def jacobian(p: np.ndarray) -> np.ndarray:
            return (members - value(p)[:, None] * totals) / (totals @ p)[:, None]

        return derive(self.result, value, jacobian, LOGIT, alpha).set_axis(index)

    def odds_ratio(
        self, first: str | None = None, second: str | None = None, *, given: Names = (), alpha: float = 0.05
    ) -> pd.DataFrame:
        """The odds ratios between two variables, each level against the variable's first level.

        Parameters
        ----------
        first, second : str
            They may be left out when the table has two variables.
        given : str or list of str, optional
            Give the ratios within each level of these. Other variables are summed over.
        alpha : float
            The intervals have level 1 - alpha. Under ml they are made on the log scale.

        Returns
        -------
        DataFrame
            One row for each pair of later levels; a 2 by 2 table has one row.
        """
        levels = self._model.levels
        pair = [name for name in (first, second) if name is not None] or list(levels)
        if len(pair) != 2:
            raise DataError(f"Name two of the table's variables, {list(levels)}.")
        index, members = self._cells(_listed(given) + pair)
        self._require_filled(index, members, "The odds ratio")
        grid = np.arange(len(index)).reshape(-1, *(len(levels[name]) for name in pair))
        corners = np.broadcast_arrays(grid[:, 1:, 1:], grid[:, :1, :1], grid[:, 1:, :1], grid[:, :1, 1:])
        signed = [(sign, members[cells.ravel()]) for sign, cells in zip((1, 1, -1, -1), corners, strict=True)]

        def value(p: np.ndarray) -> np.ndarray:
            return np.exp(np.clip(sum(sign * np.log(p @ cells.T) for sign, cells in signed), -700, 700))

        def jacobian(p: np.ndarray) -> np.ndarray:
            return value(p)[:, None] * sum(sign * cells / (cells @ p)[:, None] for sign, cells in signed)

        return derive(self.result, value, jacobian, LOG, alpha).set_axis(index[corners[0].ravel()])

    def _limits(self, alpha: float) -> pd.DataFrame | None:
        """Limits made on the logit scale.

        An empty cell's upper limit is where the likelihood of its staying empty falls to alpha / 2.
        """
        if not self.result.extras:  # A posterior has its own limits.
            return None
        params = self.result.estimates.params
        frame = scaled_frame(params, self.result.bse.to_numpy(), LOGIT, alpha)
        limits = frame[["conf_low", "conf_high"]].to_numpy(copy=True)
        empty = params == 0
        limits[empty, 0] = 0.0
        limits[empty, 1] = -np.expm1(
            np.log(alpha / 2) / np.maximum(self.result.mean_extra("slack")[empty], 1e-12)
        )
        return pd.DataFrame(limits, index=list(self.result.estimates.names))
