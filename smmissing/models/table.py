"""Contingency tables with partly classified rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pandas as pd

from smmissing.data.arguments import read_names, read_numbers
from smmissing.data.checks import require_pairs_observed
from smmissing.data.columns import Variable
from smmissing.data.intake import FlatIntake
from smmissing.data.rules import Rules
from smmissing.data.source import Source
from smmissing.errors import DataError, IdentificationError, SizeLimitError
from smmissing.methods.options import ChainOptions, Method
from smmissing.models.base import Model, constructor
from smmissing.models.details.table import TableDetails
from smmissing.numerics.em import FlatLikelihoodError, Maximum, maximize
from smmissing.numerics.gibbs import run_chains
from smmissing.numerics.partial_counts import PartialCounts
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.base import Results
from smmissing.results.likelihood import LikelihoodFit, LikelihoodResults, fingerprint
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Description, Estimates

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_CELLS = 2500
_COUNT_NAMES = {"n", "count", "counts", "freq", "frequency"}


class DirichletOptions(ChainOptions, total=False):
    prior: float | None


class ContingencyTable(Model):
    """Partly classified counts, ready to be fitted. Made by `table`."""

    def __init__(
        self,
        data: Any,
        columns: str | Sequence[str] | None = None,
        *,
        counts: Any = None,
        rules: Rules = None,
    ) -> None:
        intake = FlatIntake(data, rules=rules)
        self.source = source = intake.source
        sizes = np.ones(len(source)) if counts is None else _read_counts(source, counts)
        names = read_names(
            source, _default_columns(source, counts) if columns is None else columns, "columns"
        )
        intake.admit(names)
        self.nobs_supplied = int(sizes.sum())
        used = np.flatnonzero((sizes > 0) & ~source.all_missing(names))
        if not len(used):
            raise DataError(f"None of the {len(source)} rows has both a count above zero and a level.")
        source, sizes = source.take(used), sizes[used]
        coded = {name: _code(source.variable(name)) for name in names}
        self.levels = {name: levels for name, (_, levels) in coded.items()}
        self.shape = tuple(map(len, self.levels.values()))
        if prod(self.shape) > MOST_CELLS:
            raise SizeLimitError(
                f"The table would have {prod(self.shape):,} cells, and the limit is {MOST_CELLS:,}. The "
                f"variable with most levels is {names[np.argmax(self.shape)]!r} ({max(self.shape):,}). "
                "Choose columns with columns=, or merge levels."
            )
        for name, levels in self.levels.items():
            if len(levels) < 2:
                raise IdentificationError(
                    f"Column {name!r} has fewer than two levels, {levels}, in the {len(used)} rows. Leave it "
                    "out."
                )
        require_pairs_observed(source, names)
        bases = [size + 1 for size in self.shape]
        totals = np.bincount(np.ravel_multi_index([codes + 1 for codes, _ in coded.values()], bases), sizes)
        present = np.flatnonzero(totals)
        self.codes, self.counts = np.column_stack(np.unravel_index(present, bases)) - 1, totals[present]
        self._require_complete_rows()
        self.methods = {"ml": Method(fit_ml), "bayes": Method(fit_bayes, DirichletOptions)}
        self.endog_names = ", ".join(names)
        labels = ([f"{name}={level}" for level in levels] for name, levels in self.levels.items())
        self.exog_names = [f"p[{', '.join(cell)}]" for cell in product(*labels)]

    def _require_complete_rows(self) -> None:
        complete = self.codes[(self.codes >= 0).all(axis=1)]
        if not len(complete):
            raise IdentificationError(
                f"None of the {self.counts.sum():.0f} rows is classified on all of {list(self.levels)}, so "
                "their joint table is not identified. Tabulate fewer variables."
            )
        for codes, seen, (name, levels) in zip(self.codes.T, complete.T, self.levels.items(), strict=True):
            for code in np.setdiff1d(np.arange(len(levels)), seen):
                raise IdentificationError(
                    f"The level {levels[code]!r} of {name!r} occurs only in partly classified rows "
                    f"({self.counts[codes == code].sum():.0f} of them), so nothing says how it divides among "
                    "the other variables. Merge it with another level."
                )

    @overload
    def fit(self, method: Literal["ml"] = "ml") -> LikelihoodResults: ...
    @overload
    def fit(self, method: Literal["bayes"], **options: Unpack[DirichletOptions]) -> PosteriorResults: ...
    def fit(self, method: str = "ml", **options: Any) -> Results:
        """Estimate the cell probabilities.

        Parameters
        ----------
        method : {"ml", "bayes"}
            EM with observed-information errors, or Dirichlet draws.
        **options
            For bayes: ``prior`` (the Dirichlet count in each cell), ``draws`` per chain, ``chains``,
            ``rng``, ``n_jobs`` and ``progress``.

        Returns
        -------
        Results
            With the attributes of `TableDetails`.
        """
        return self.run(method, options)


def _default_columns(source: Source, counts: Any) -> list[str]:
    taken = counts if isinstance(counts, str) else getattr(counts, "name", None)
    columns = [str(label) for label in source.frame.columns if label not in (taken, *source.limit_columns)]
    for name in columns:
        if counts is None and name.lower() in _COUNT_NAMES and source.variable(name).levels is None:
            raise DataError(
                f"Column {name!r} looks like the counts of the {len(source)} rows. Pass counts={name!r}; or, "
                "if it is a variable, list the variables with columns=."
            )
    return columns


def _read_counts(source: Source, counts: Any) -> np.ndarray:
    sizes = read_numbers(source, counts, "counts")
    if (wrong := (sizes < 0) | (sizes % 1 != 0)).any():
        raise DataError(
            f"counts is negative or fractional in {source.name_rows(wrong)}. Give numbers of cases, not "
            "sampling weights or proportions."
        )
    return sizes


def _code(variable: Variable) -> tuple[np.ndarray, list[Any]]:
    codes, values = pd.factorize(variable.values, sort=True)
    if variable.levels is not None:
        return codes, [variable.levels[int(value)] for value in values]
    return codes, [int(value) if value.is_integer() else value for value in values.tolist()]


def _maximize(model: ContingencyTable) -> tuple[PartialCounts, Maximum]:
    cells = PartialCounts(model.codes, model.counts, model.shape)
    try:
        return cells, maximize(cells, cells.start(), em_steps=100)
    except FlatLikelihoodError as error:
        first, second = (model.exog_names[at] for at in np.argsort(-np.abs(error.direction))[:2])
        raise IdentificationError(
            "The table is not identified: no fully classified row says how probability divides between "
            f"cells such as {first} and {second}. Merge levels, tabulate fewer variables, or let a prior "
            "decide with method='bayes' and prior=."
        ) from error


def _describe(model: ContingencyTable, method: str, **fields: Any) -> Description:
    return Description(
        title="Contingency table",
        method=method,
        nobs=int(model.counts.sum()),
        nobs_supplied=model.nobs_supplied,
        nobs_complete=int(model.counts[(model.codes >= 0).all(axis=1)].sum()),
        assumption="a row's levels are missing at random given those of its levels that are observed.",
        **fields,
    )


def fit_ml(model: ContingencyTable) -> LikelihoodResults:
    """Maximise the multinomial likelihood, and carry its observed information over to the probabilities."""
    cells, best = _maximize(model)
    roots = np.where(best.theta**2 * cells.total < 1e-6, 0.0, best.theta)
    p = roots**2 / (roots @ roots)
    cov = 4 * np.outer(roots, roots) * best.cov
    cov -= np.outer(p, cov.sum(axis=0))
    cov -= np.outer(cov.sum(axis=1), p)
    notes = []
    if (empty := np.flatnonzero(p == 0)).size:
        notes.append(
            f"{len(empty)} of the {len(p)} cells, such as {model.exog_names[empty[0]]}, are estimated as "
            "empty. Standard errors treat them as known to be zero; method='bayes' does not."
        )
    keys = np.ravel_multi_index(model.codes.T + 1, [size + 1 for size in model.shape])
    data = fingerprint({model.endog_names: keys * cells.total + model.counts})
    return LikelihoodResults(
        Estimates(model.exog_names, p, cov),
        _describe(model, "ml", cov_type="observed information", notes=notes),
        LikelihoodFit(best.history, len(p) - 1, int(cells.total), data),
        extras=[{"slack": cells.slack(best.theta)}],
        model=model,
        details=(TableDetails,),
    )


def fit_bayes(
    model: ContingencyTable,
    *,
    prior: float | None = None,
    draws: int = 1000,
    chains: int = 4,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> PosteriorResults:
    """Sample by data augmentation. The default prior is Jeffreys', but never worth more than two rows."""
    if prior is None:
        cells, _ = _maximize(model)
        prior = min(0.5, 2 / cells.n_cells)
    elif 0 < prior < np.inf:
        cells = PartialCounts(model.codes, model.counts, model.shape)
    else:
        raise ValueError(f"prior must be a positive count for each cell, such as 0.5; got {prior}.")
    seeds, seed = resolve_seed(rng)
    sample = run_chains(
        partial(cells.gibbs_step, prior=float(prior)),
        lambda stream: stream.dirichlet(np.ones(cells.n_cells)),
        seeds,
        draws=draws,
        chains=chains,
        n_jobs=n_jobs,
        progress=progress,
    )
    return PosteriorResults(
        model.exog_names,
        sample.draws,
        _describe(model, "bayes", seed=seed, statistics={"Thinning": sample.thinning}),
        priors={"the cells": f"Dirichlet, {prior:.3g} in each"},
        mixing=sample.mixing,
        model=model,
        details=(TableDetails,),
    )


@constructor
def table(
    data: Any, columns: str | Sequence[str] | None = None, *, counts: Any = None, rules: Rules = None
) -> ContingencyTable:
    """Set up a contingency table in which some rows are classified on only some variables.

    Parameters
    ----------
    data : DataFrame
        One row for each case, or for each count. NaN marks a level that is not known.
    columns : list of str, optional
        The variables; each distinct value is a level. The default is every column but `counts`. The table
        may have up to 2,500 cells.
    counts : str, Series or array, optional
        How many cases each row stands for.
    rules : dict, optional
        Facts about columns: see `only_if`, `derived`, `between` and `missing_codes`.

    Returns
    -------
    ContingencyTable
        Call its ``fit(method="ml")`` or ``fit(method="bayes")``.

    Examples
    --------
    >>> import smmissing as smm
    >>> data = {"a": [0, 0, 1, 1, 0, 1], "b": [0, 1, 0, 1, None, None], "n": [30, 10, 20, 40, 80, 20]}
    >>> smm.table(data, counts="n").fit().probabilities.round(3).tolist()
    [0.45, 0.15, 0.133, 0.267]
    """
    return ContingencyTable(data, columns, counts=counts, rules=rules)
