"""Completed data sets, stored as their imputed cells alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from smmissing.data.cleaning import as_polars
from smmissing.data.columns import read_column
from smmissing.data.completion import Cells, complete_frame
from smmissing.data.long_form import read_columns, read_long, write_long
from smmissing.errors import DataError
from smmissing.parallel import Seed, map_seeded
from smmissing.results.records import Table
from smmissing.results.wording import labelled, printed_label

if TYPE_CHECKING:
    from smmissing.results.summary import Summary


@dataclass(frozen=True, eq=False)
class Provenance:
    """How imputations were made.

    Attributes
    ----------
    models : mapping
        A label and a text for each model.
    traces : ndarray of shape (chains, sweeps, len(trace_names)), or None
    spacing : int or None
        Sweeps from one imputation to the next.
    variables : sequence of str
        The columns that the imputation model read; empty if that is not known.
    outcomes : sequence of str
        Those of them that new rows are completed without.
    rules : mapping
        The argument ``rules``.
    """

    title: str
    models: Mapping[str, str] = field(default_factory=dict)
    assumption: str | None = None
    notes: Sequence[str] = ()
    seed: int | None = None
    traces: np.ndarray | None = None
    trace_names: Sequence[str] = ()
    spacing: int | None = None
    variables: Sequence[str] = ()
    outcomes: Sequence[str] = ()
    rules: Mapping[str, Any] = field(default_factory=dict)

    def reading(self, later: Provenance) -> Provenance:
        """Return the provenance once `later` has imputed further columns."""
        variables = list(dict.fromkeys([*self.variables, *later.variables])) if self.variables else ()
        outcomes = list(dict.fromkeys([*self.outcomes, *later.outcomes]))
        return replace(self, variables=variables, outcomes=outcomes, rules={**self.rules, **later.rules})


class Imputations(Sequence[pd.DataFrame]):
    """A sequence of independent completed frames, each made when it is asked for.

    Made by `smmissing.impute`, by ``fit(method="mi")``, by `from_long` and by `from_columns`. Each frame has
    the input's index, columns and dtypes. Only the imputed cells are stored. Any model takes one as its data.

    Attributes
    ----------
    data : DataFrame
        The incomplete data.
    provenance : Provenance
        The method, models, seed and automatic repairs.

    Examples
    --------
    >>> import smmissing as smm
    >>> imputations = smm.impute(smm.datasets.load("airquality"), m=5, rng=0)
    >>> len(imputations), imputations.columns
    (5, ['Ozone', 'Solar_R'])
    """

    def __init__(
        self,
        data: pd.DataFrame,
        m: int,
        cells: Callable[[int], Cells],
        provenance: Provenance,
        polars: Any = None,
    ) -> None:
        self.data, self.provenance = data, provenance
        self._m, self._cells, self._polars = m, cells, polars

    def __len__(self) -> int:
        return self._m

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return [self[k] for k in range(self._m)[which]]
        cells = self._cells(range(self._m)[which])
        frame = complete_frame(self.data, cells)
        return frame if self._polars is None else as_polars(self._polars, frame, cells)

    @property
    def m(self) -> int:
        """The number of imputations."""
        return self._m

    def cells(self, number: int) -> Cells:
        """Return one imputation's values: for each column, a Series indexed by the rows' positions.

        Parameters
        ----------
        number : int
            The imputation, counted from 0.
        """
        return self._cells(range(self._m)[number])

    @property
    def columns(self) -> list[Hashable]:
        """The columns that have imputed values."""
        imputed = self._cells(0)
        return [label for label in self.data.columns if label in imputed]

    @property
    def notes(self) -> list[str]:
        """What was left out or repaired."""
        return list(self.provenance.notes)

    def imputed(self, column: Hashable) -> pd.DataFrame:
        """Return one column's imputed values: a row for each imputed cell, a column for each imputation.

        Parameters
        ----------
        column : label
            A column that had missing values.
        """
        self._chosen([column])
        values = pd.DataFrame({k: self._cells(k).get(column) for k in range(self._m)})
        return values.set_axis(self.data.index[values.index])

    def apply(
        self, function: Callable[[Any], Any], *, n_jobs: int | None = None, progress: bool | None = None
    ) -> list[Any]:
        """Call `function` on each completed frame, and return the list that `smmissing.pool` takes.

        Parameters
        ----------
        function : callable
        n_jobs : int, optional
            joblib workers.
        progress : bool, optional
            Show a progress bar; by default, for long work on a terminal or in a notebook.
        """
        work, seeds = partial(self._call, function), np.random.SeedSequence(0)
        return map_seeded(work, range(self._m), seeds, n_jobs=n_jobs, progress=progress, label="analysing")

    def _call(self, function: Callable[[Any], Any], number: int, _: np.random.Generator) -> Any:
        return function(self[number])

    def to_long(self, *, imputation: str = ".imp", row: str = ".id", original: bool = True) -> pd.DataFrame:
        """Stack the data sets, as R's ``mice::as.mids`` and Stata's ``mi import flong`` read them.

        Parameters
        ----------
        imputation, row : str
            Names for two new columns: the imputation's number, from 1, and the row's, from 1.
        original : bool
            Put the incomplete data first, as imputation 0. R and Stata need them.

        Returns
        -------
        DataFrame
            Its index repeats the input's.
        """
        return write_long(self.data, [self._cells(k) for k in range(self._m)], imputation, row, original)

    @classmethod
    def from_long(cls, long: Any, *, imputation: str | None = None, row: str | None = None) -> Imputations:
        """Read stacked data sets: those from `to_long`, R's mice, Stata's flong style or SAS, or implicates.

        Parameters
        ----------
        long : DataFrame
        imputation : str, optional
            The column that numbers the imputations, with 0 for the incomplete data. By default ``.imp``,
            ``_mi_m``, ``_Imputation_`` or ``Imputation_``.
        row : str, optional
            The column that identifies the rows. By default ``.id`` or ``_mi_id``; with neither, the rows
            must be in the same order in every data set.

        Returns
        -------
        Imputations

        Examples
        --------
        >>> import smmissing as smm
        >>> long = smm.impute(smm.datasets.load("airquality"), m=5, rng=0).to_long()
        >>> smm.Imputations.from_long(long).m
        5
        """
        data, cells, notes = read_long(long, imputation, row)
        provenance = Provenance("Imputations read from long form", notes=notes)
        return cls(data, len(cells), cells.__getitem__, provenance)

    @classmethod
    def from_columns(cls, data: Any, columns: Mapping[str, Sequence[str]]) -> Imputations:
        """Read imputations that stand side by side, as plausible values and Stata's wide style do.

        Parameters
        ----------
        data : DataFrame
        columns : dict
            For each variable, the columns that hold its values, one for each imputation. They are replaced by
            one column of the variable's name. If `data` has that column already, its values are the observed
            ones.

        Returns
        -------
        Imputations

        Examples
        --------
        >>> import smmissing as smm
        >>> data = {"age": [14, 15, 15], "pv1": [480, 510, 530], "pv2": [470, 525, 520]}
        >>> smm.Imputations.from_columns(data, {"math": ["pv1", "pv2"]})[1]["math"].tolist()
        [470.0, 525.0, 520.0]
        """
        frame, cells = read_columns(data, columns)
        return cls(frame, len(cells), cells.__getitem__, Provenance("Imputations read from columns"))

    def transform(self, data: Any, *, m: int | None = None, rng: Seed = 0) -> Imputations:
        """Complete new rows from these imputations, without their outcome.

        Each missing value is drawn given the row's other columns, by regressions that are fitted to the
        completed data sets alone. A column that the new rows lack altogether is neither used nor added, and
        neither is the outcome of a formula.

        Parameters
        ----------
        data : DataFrame
        m : int, optional
            The number of completed frames; by default, one for each imputation.
        rng : int or Generator
            The seed. It is fixed by default, so that predictions can be repeated.

        Returns
        -------
        Imputations
            Of the new rows, as pandas frames.

        Examples
        --------
        >>> import smmissing as smm
        >>> data = smm.datasets.load("airquality")
        >>> completed = smm.impute(data[:100], m=5, rng=0).transform(data[100:])
        >>> completed[0].shape, int(completed[0].isna().sum().sum())
        ((53, 6), 0)
        """
        from smmissing.imputation.chained.new_rows import complete_new_rows

        return complete_new_rows(self, data, self._m if m is None else m, rng)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the imputations, with every column of `data`, to a file that `smmissing.load` opens.

        Parameters
        ----------
        path : str or path
            A file that is there is replaced.
        """
        from smmissing.storage.files import save

        save(self, path)

    def _chosen(self, columns: Any) -> list[Hashable]:
        imputed = self.columns
        wanted: list[Any] = (
            imputed if columns is None else [columns] if isinstance(columns, str) else list(columns)
        )
        for label in wanted:
            if label not in imputed:
                raise DataError(f"{label!r} has no imputed values. Those that have are {imputed}.")
        if not wanted:
            raise DataError("No value was imputed, so there is nothing to show.")
        return wanted

    def _values(self, columns: Any) -> dict[Hashable, tuple[np.ndarray, np.ndarray, tuple[Any, ...] | None]]:
        """Return each column's observed values, its imputed ones (m, cells), and its levels if it has any."""
        cells, found = [self._cells(k) for k in range(self._m)], {}
        for label in self._chosen(columns):
            parts = [self.data[label], *(each[label] for each in cells if label in each)]
            variable = read_column(str(label), pd.concat(parts, ignore_index=True))
            values, levels = variable.values, variable.levels
            distinct = np.unique(values[~np.isnan(values)])
            if levels is None and len(distinct) <= 2:
                levels = tuple(f"{value:g}" for value in distinct)
                values = np.where(np.isnan(values), np.nan, np.searchsorted(distinct, values))
            ends = np.cumsum([len(part) for part in parts[:-1]])
            observed, *drawn = (np.sort(part[~np.isnan(part)]) for part in np.split(values, ends))
            # A skipped question is imputed in more rows of some data sets. Quantiles put them on one footing.
            size = max(map(len, drawn))
            imputed = np.array([part[np.arange(size) * len(part) // size] for part in drawn if len(part)])
            found[label] = observed if len(observed) or levels else np.full(1, np.nan), imputed, levels
        return found

    def distributions(self, columns: Any = None) -> pd.DataFrame:
        """Compare observed with imputed values: moments and quantiles of numbers, and shares of levels.

        They need not agree, since the rows that lack a value may differ in other ways. Look for what the
        subject matter rules out.

        Parameters
        ----------
        columns : str or list of str, optional
            The default is every imputed column.

        Returns
        -------
        DataFrame
            Indexed by column and statistic. ``imputed`` is the average over the imputations, and ``lowest``
            and ``highest`` are the extremes among them.
        """
        tables = {}
        for label, (observed, imputed, levels) in self._values(columns).items():
            seen, drawn = _statistics(observed[None], levels).iloc[0], _statistics(imputed, levels)
            tables[label] = pd.DataFrame(
                {"observed": seen, "imputed": drawn.mean(), "lowest": drawn.min(), "highest": drawn.max()}
            )
        return pd.concat(tables, names=["column", "statistic"])

    def plot_distributions(self, columns: Any = None, *, ax: Any = None) -> Any:
        """Draw each column's observed distribution, with each imputation's. Returns the figure.

        Parameters
        ----------
        columns : str or list of str, optional
            The default is every imputed column.
        ax : matplotlib Axes or a list of them, optional
            One for each panel. The default is a new figure.
        """
        from smmissing.plots.imputations import plot_distributions

        with np.errstate(invalid="ignore"):
            return plot_distributions(self._values(columns), ax)

    def _trace_array(self) -> np.ndarray:
        if self.provenance.traces is None:
            raise DataError("These imputations come from no sampler's run, so they have no traces.")
        return self.provenance.traces

    @property
    def traces(self) -> pd.DataFrame:
        """What the sampler monitored after warm-up, indexed by chain and sweep."""
        traces = self._trace_array()
        index = pd.MultiIndex.from_product(map(range, traces.shape[:2]), names=["chain", "sweep"])
        return pd.DataFrame(
            traces.reshape(len(index), -1), index, list(self.provenance.trace_names), copy=True
        )

    @property
    def rhat(self) -> pd.Series:
        """The R-hat of each trace; NaN for one that never moves. Short traces reach 1.4 by chance."""
        from smmissing.numerics.mixing import diagnose

        return pd.Series(diagnose(self._trace_array()).rhat, list(self.provenance.trace_names), name="rhat")

    def plot_trace(self, quantities: Sequence[str] | None = None, *, ax: Any = None) -> Any:
        """Draw the Markov chains, and return the figure.

        Parameters
        ----------
        quantities : str or list of str, optional
            Columns of `traces`. The default is the eight with the highest R-hat.
        ax : matplotlib Axes or a list of them, optional
            One for each panel. The default is a new figure.
        """
        from smmissing.plots.chains import plot_chains

        rhat, traces = self.rhat, self._trace_array()
        if quantities is None:
            quantities = [name for name in rhat.index if name in rhat.nlargest(8).index]
        quantities = [quantities] if isinstance(quantities, str) else quantities
        for name in set(quantities) - set(rhat.index):
            raise DataError(f"There is no trace {name!r}. The traces are {list(rhat.index)}.")
        titles = {name: f"{name} (R-hat {rhat[name]:.2f})" for name in quantities}
        return plot_chains(
            {title: traces[..., rhat.index.get_loc(name)] for name, title in titles.items()}, ax
        )

    def summary(self) -> Summary:
        """Return the method, the counts of imputed cells, the models, and what was left out or repaired."""
        from smmissing.results.summary import Summary

        made, cells = self.provenance, self._cells(0)
        facts = {
            "Imputations:": self._m,
            "Rows:": len(self.data),
            "Seed:": made.seed,
            f"{printed_label('Sweeps between imputations')}:": made.spacing,
        }
        head = pd.DataFrame([(label, str(value)) for label, value in facts.items() if value is not None])
        counts = pd.DataFrame(
            {"imputed": pd.Series({str(c): len(cells[c]) for c in self.columns}, dtype=int)}
        )
        counts["share of rows"] = [f"{count / len(self.data):.1%}" for count in counts["imputed"]]
        notes = labelled({**made.models, "Assumption": made.assumption})
        lacking = dict.fromkeys(self.data.columns[self.data.isna().any().to_numpy()])
        if left := [str(label) for label in lacking if label not in cells]:
            notes.append(f"Not imputed: {', '.join(left)}.")
        notes += [f"Note: {note}" for note in made.notes]
        return Summary(made.title, [Table(head, header=False, index=False), Table(counts)], notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def _statistics(values: np.ndarray, levels: tuple[Any, ...] | None) -> pd.DataFrame:
    """Summarise each row of `values`."""
    if levels is not None:
        size = values.shape[1] or np.nan
        return pd.DataFrame(
            {f"share {name}": (values == k).sum(axis=1) / size for k, name in enumerate(levels)}
        )
    quantiles = np.quantile(values, [0, 0.25, 0.5, 0.75, 1], axis=1)
    spread = values.std(axis=1, ddof=1) if values.shape[1] > 1 else np.nan
    named = dict(zip(("min", "25%", "median", "75%", "max"), quantiles, strict=True))
    return pd.DataFrame({"mean": values.mean(axis=1), "sd": spread, **named})
